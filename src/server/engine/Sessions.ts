/**
 * The lifecycle of an HTTP session and of the writers of its response streams. However a session ends,
 * `releaseSessions` frees its resources on every replica.
 */
import type * as Cause from "effect/Cause"
import * as Effect from "effect/Effect"
import * as Fiber from "effect/Fiber"
import * as Schema from "effect/Schema"
import type * as Scope from "effect/Scope"
import { BoundedMap } from "../../internal/BoundedMap.ts"
import * as Ids from "../../internal/Ids.ts"
import { ShortLivedMap } from "../../internal/ShortLivedMap.ts"
import * as Timers from "../../internal/Timers.ts"
import * as Json from "../../protocol/Json.ts"
import type { RequestId } from "../../protocol/JsonRpc.ts"
import * as Mcp from "../../protocol/Mcp.ts"
import * as McpError from "../../protocol/McpError.ts"
import type { ClientContext } from "../../protocol/RequestMeta.ts"
import * as Revision from "../../protocol/Revision.ts"
import type { StreamKey } from "../../store/EventStore.ts"
import type { Handshake, Session, Update } from "../../store/SessionStore.ts"
import type { StoreError } from "../../store/StoreError.ts"
import type { Caller, ConnectionInfo, SessionControl } from "../Request.ts"
import type { EngineServices } from "./EngineServices.ts"
import * as ErrorMapping from "./ErrorMapping.ts"

/** A task that copies one response stream to the `EventStore`. */
export interface StreamWriter {
  readonly key: StreamKey
  readonly run: Effect.Effect<void>
  /** Waits until the store has all events appended so far. */
  readonly awaitStored: Effect.Effect<void>
}

/** This replica's running `StreamWriter`s, which other replicas probe during a replay. */
export interface StreamWriterRegistry {
  /** Runs `writer`. Requires a dedicated fiber, which is interrupted if the session ends or the server closes. */
  readonly runWriter: (writer: StreamWriter) => Effect.Effect<void>
  /** Interrupts the writers of these sessions, and drops their streams. */
  readonly abandon: (sessionIds: ReadonlySet<string | undefined>) => void
  /**
   * Waits until the store has all events that `replica` has sent. Returns false if `replica` no longer writes the
   * stream.
   */
  readonly flushWriter: (replica: string, key: StreamKey) => Effect.Effect<boolean, McpError.McpError>
}

interface WriterEntry extends StreamWriter {
  readonly fiber: Fiber.Fiber<unknown, unknown>
  isAbandoned: boolean
}

const makeStreamWriterRegistry = Effect.fnUntraced(function* ({
  cluster,
  stores
}: Pick<EngineServices, "cluster" | "stores">): Effect.fn.Return<StreamWriterRegistry, never, Scope.Scope> {
  const writerByStream = new ShortLivedMap<string, WriterEntry>()
  yield* Effect.addFinalizer(() => Fiber.interruptAll([...writerByStream.values()].map(({ fiber }) => fiber)))

  const flushRemoteWriter = cluster.registerProcedure(
    "catchUp",
    Schema.Struct({ group: Schema.String, stream: Schema.String }),
    ({ group, stream }) => {
      const entry = writerByStream.get(stream)
      return entry?.key.group === group
        ? Effect.as(entry.awaitStored, { isLive: true })
        : Effect.succeed({ isLive: false })
    }
  )

  return {
    runWriter: ({ key, run, awaitStored }) =>
      Effect.withFiber((fiber) => {
        const entry: WriterEntry = { key, run, awaitStored, fiber, isAbandoned: false }
        writerByStream.set(key.stream, entry)
        return Effect.onExit(run, () => {
          writerByStream.delete(key.stream)
          // A local write may have completed after another replica dropped the session's streams.
          return entry.isAbandoned ? Effect.ignore(stores.events.drop(key.group)) : Effect.void
        })
      }),
    abandon: (sessionIds) => {
      for (const entry of writerByStream.values()) {
        if (!sessionIds.has(entry.key.group)) continue
        entry.isAbandoned = true
        entry.fiber.interruptUnsafe()
      }
    },
    flushWriter: (replica, key) =>
      flushRemoteWriter(replica, key).pipe(
        Effect.map(({ isLive }) => isLive === true),
        Effect.catchTag("ReplicaGone", () => Effect.succeed(false))
      )
  }
})

export interface Sessions {
  readonly open: (caller: Caller) => Effect.Effect<string, McpError.McpError>
  /** Reports another caller's session as unknown, so that its existence is not disclosed. */
  readonly load: (id: string, connectionInfo: ConnectionInfo) => Effect.Effect<Session, McpError.McpError>
  readonly getControl: (id: string, session: Session) => SessionControl
  /** Records that this replica has the session's GET stream, and closes the stream on any other replica. */
  readonly claimGetStream: (id: string, session: Session) => Effect.Effect<void, McpError.McpError>
  readonly cancel: (id: string, requestId: RequestId) => Effect.Effect<void, McpError.McpError>
  readonly notifyRootsChanged: (id: string) => Effect.Effect<void, McpError.McpError>
  readonly end: (id: string) => Effect.Effect<void, McpError.McpError>
  /** Returns the session ids of `principalIds` that this replica has opened or served, idle sessions included. */
  readonly listIdsByOwner: (principalIds: ReadonlyArray<string>) => ReadonlyArray<string>
  readonly streamWriters: StreamWriterRegistry
}

/** The log level of a session until its client sends `logging/setLevel`. */
export const DEFAULT_LOG_LEVEL = "info"

/** Returns the protocol version, capabilities, client info and log level of a stored session. */
export const getSessionClientContext = ({ handshake, logLevel }: Session): ClientContext => ({
  revision: Revision.negotiate(handshake.version),
  capabilities: handshake.capabilities,
  clientInfo: handshake.clientInfo,
  logLevel: logLevel ?? DEFAULT_LOG_LEVEL
})

const failAsUnavailable = (cause: Cause.Cause<StoreError>): Effect.Effect<never, McpError.McpError> =>
  ErrorMapping.mapToUnavailable(Effect.failCause(cause))

const MAX_SHARED_HANDSHAKES = 256
const MAX_SWEEP_MS = 10_000

export const make = Effect.fnUntraced(function* (
  services: Pick<
    EngineServices,
    "activeWork" | "catalog" | "changeLog" | "cluster" | "listeners" | "settings" | "stores"
  >
): Effect.fn.Return<Sessions, never, Scope.Scope> {
  const { activeWork, catalog, changeLog, cluster, listeners, settings, stores } = services
  const store = stores.sessions
  const scope = yield* Effect.scope
  const streamWriters = yield* makeStreamWriterRegistry(services)

  // Most sessions belong to a few kinds of client, so interning handshakes reduces the memory per session.
  const handshakes = new BoundedMap<string, Handshake>({ maxEntries: MAX_SHARED_HANDSHAKES })
  const internHandshake = (handshake: Handshake, text: string): Handshake => {
    const sharedHandshake = handshakes.get(text) ?? handshake
    handshakes.set(text, sharedHandshake)
    return sharedHandshake
  }

  // Keyed by session id. A digest has a fixed size, whereas a principal's id can have any length.
  const ownerDigests = new BoundedMap<string, string>({ maxEntries: settings.maxSessions })
  const recordOwner = (id: string, owner: string | undefined): void => {
    if (owner !== undefined && !ownerDigests.has(id)) ownerDigests.set(id, Ids.computeDigest(owner))
  }

  const releaseLocally = (ids: ReadonlyArray<string>): Effect.Effect<void> =>
    Effect.suspend(() => {
      const endedIds = new Set<string | undefined>(ids)
      const error = McpError.outcomeUnknown("The session ended before the call finished")
      streamWriters.abandon(endedIds)
      for (const id of ids) ownerDigests.delete(id)
      for (const work of activeWork.listWork()) if (endedIds.has(work.sessionId)) work.stop?.(error)
      const notifyProviders = Effect.forEach(ids, catalog.notifySessionEnded, { discard: true })
      return Effect.asVoid(Effect.forkIn(notifyProviders, scope, { startImmediately: true }))
    })

  const announceEnded = cluster.registerAnnouncement("sessionsEnded", Schema.Array(Schema.String), releaseLocally)

  const releaseSessions = (ids: ReadonlyArray<string>): Effect.Effect<void> =>
    ids.length === 0
      ? Effect.void
      : releaseLocally(ids).pipe(
          Effect.andThen(announceEnded(ids)),
          Effect.andThen(Effect.forEach(ids, stores.events.drop, { concurrency: 64, discard: true })),
          // If dropping fails, the stored events expire by their TTL.
          Effect.ignore
        )

  const announceListening = cluster.registerAnnouncement("listening", Schema.String, (id) =>
    Effect.sync(() => listeners.findBySession(id)?.close())
  )

  const announceCancel = cluster.registerAnnouncement(
    "cancel",
    Schema.Struct({ id: Schema.String, requestId: Mcp.RequestId }),
    ({ id, requestId }) => Effect.sync(() => void activeWork.cancel(id, requestId))
  )

  const notifyRootsChangedLocally = (id: string): Effect.Effect<void> =>
    Effect.asVoid(Effect.forkIn(catalog.notifyRootsChanged(id), scope, { startImmediately: true }))

  const announceRootsChanged = cluster.registerAnnouncement("rootsChanged", Schema.String, notifyRootsChangedLocally)

  // The `sessionsEnded` announcement can be lost in an outage, so renewal also closes the stream of an ended session.
  const renewSession = (id: string): Effect.Effect<void, StoreError> =>
    Effect.flatMap(store.touch(id, settings.sessionIdle), (session) =>
      session === undefined && listeners.findBySession(id) !== undefined ? releaseLocally([id]) : Effect.void
    )

  // A session with a running call or an open stream is not idle.
  const sweep = Effect.gen(function* () {
    const activeIds = new Set([...activeWork.listWork()].flatMap((work) => work.sessionId ?? []))
    yield* Effect.forEach(activeIds, renewSession, { concurrency: 256, discard: true })
    yield* releaseSessions(yield* store.expire)
    yield* stores.events.expire
    yield* stores.tasks.expire
  })
  yield* Timers.sleepUnref(Math.min(MAX_SWEEP_MS, settings.sessionIdle / 3)).pipe(
    Effect.andThen(Effect.ignore(sweep)),
    Effect.forever({ disableYield: true }),
    Effect.forkScoped({ startImmediately: true })
  )

  const updateSession = (id: string, change: Update): Effect.Effect<void, McpError.McpError> =>
    ErrorMapping.mapToUnavailable(store.update(id, change))

  const setSubscription = Effect.fnUntraced(function* (sessionId: string, uri: string, isOn: boolean) {
    yield* updateSession(sessionId, { _tag: isOn ? "Subscribe" : "Unsubscribe", uri })
    const listener = listeners.findBySession(sessionId)
    if (listener !== undefined) yield* isOn ? listener.subscribe(uri) : listener.unsubscribe(uri)
    yield* ErrorMapping.mapToUnavailable(changeLog.publish({ _tag: "Subscription", sessionId, uri, isOn }))
  })

  /**
   * Concurrent requests, on any replica, have all read the same `count`, so the limit is checked again after the write.
   */
  const subscribeToResource = Effect.fnUntraced(function* (sessionId: string, uri: string, count: number) {
    yield* listeners.validateSubscription(count, uri)
    yield* setSubscription(sessionId, uri, true)
    const session = yield* ErrorMapping.mapToUnavailable(store.touch(sessionId, settings.sessionIdle))
    const otherCount = session?.subscriptions.filter((otherUri) => otherUri !== uri).length ?? 0
    yield* Effect.tapError(listeners.validateSubscription(otherCount, uri), () =>
      setSubscription(sessionId, uri, false)
    )
  })

  return {
    streamWriters,
    open: Effect.fnUntraced(function* ({ capabilities, clientInfo, principal, profile, revision, view }) {
      const handshake: Handshake = {
        version: revision.version,
        capabilities,
        clientInfo,
        owner: principal?.id,
        view: view ?? profile
      }
      const text = Json.stringify(handshake)
      if (Buffer.byteLength(text) > settings.maxHandshakeBytes) {
        return yield* McpError.httpRejection(
          413,
          `The handshake is larger than maxHandshakeBytes (${settings.maxHandshakeBytes})`
        )
      }
      const id = Ids.generate()
      const limits = { ttlMs: settings.sessionIdle, max: settings.maxSessions }
      yield* releaseSessions(
        yield* ErrorMapping.mapToUnavailable(store.create(id, internHandshake(handshake, text), limits))
      )
      recordOwner(id, handshake.owner)
      return id
    }),
    load: (id, { principal, profile, view }) =>
      Effect.matchCauseEffect(store.touch(id, settings.sessionIdle), {
        onFailure: failAsUnavailable,
        onSuccess: (session) => {
          if (
            session === undefined ||
            session.handshake.owner !== principal?.id ||
            session.handshake.view !== (view ?? profile)
          )
            return Effect.fail(McpError.sessionNotFound())
          recordOwner(id, session.handshake.owner)
          return Effect.succeed(session)
        }
      }),
    listIdsByOwner: (principalIds) => {
      const digests = new Set<string | undefined>(principalIds.map((principalId) => Ids.computeDigest(principalId)))
      return [...ownerDigests.keys()].filter((id) => digests.has(ownerDigests.get(id)))
    },
    getControl: (id, { subscriptions }) => ({
      setLevel: (level) => updateSession(id, { _tag: "SetLevel", level }),
      subscribe: (uri) =>
        subscriptions.includes(uri) ? Effect.void : subscribeToResource(id, uri, subscriptions.length),
      unsubscribe: (uri) => (subscriptions.includes(uri) ? setSubscription(id, uri, false) : Effect.void)
    }),
    claimGetStream: (id, { hasOpenedStream }) =>
      hasOpenedStream ? announceListening(id) : updateSession(id, { _tag: "Listened" }),
    cancel: (id, requestId) =>
      Effect.suspend(() => (activeWork.cancel(id, requestId) ? Effect.void : announceCancel({ id, requestId }))),
    notifyRootsChanged: (id) => Effect.andThen(notifyRootsChangedLocally(id), announceRootsChanged(id)),
    end: (id) => Effect.andThen(ErrorMapping.mapToUnavailable(store.delete(id)), releaseSessions([id]))
  }
})
