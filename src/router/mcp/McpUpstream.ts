/** An MCP server as an upstream. */
import { mkdir } from "node:fs/promises"
import * as Effect from "effect/Effect"
import * as FiberSet from "effect/FiberSet"
import * as Latch from "effect/Latch"
import * as Option from "effect/Option"
import * as Result from "effect/Result"
import type * as Scope from "effect/Scope"
import * as Stream from "effect/Stream"
import * as Struct from "effect/Struct"
import * as Client from "../../client/Client.ts"
import * as ClientError from "../../client/ClientError.ts"
import type * as ClientCredentials from "../../client/Credentials.ts"
import * as Backoff from "../../internal/Backoff.ts"
import { type Endpoint, hasChild, listensOnPort, type McpBackend } from "../../config/Backend.ts"
import * as CallerVariable from "../../config/CallerVariable.ts"
import type { JsonObject } from "../../protocol/Json.ts"
import type { Notification } from "../../protocol/JsonRpc.ts"
import type * as Mcp from "../../protocol/Mcp.ts"
import { type McpError, unavailable } from "../../protocol/McpError.ts"
import * as Revision from "../../protocol/Revision.ts"
import type { RequestContext } from "../../server/feature/RequestContext.ts"
import type { Caller } from "../../server/Request.ts"
import { Sampler } from "../../server/Sampler.ts"
import { InFlightCounter } from "../../internal/InFlightCounter.ts"
import type { OwnedUpstream, Ownership } from "../owners/Ownership.ts"
import type { ListOverrides, OnChange, UpstreamCatalog } from "../UpstreamCatalog.ts"
import type { CallerIdentity, Method, Upstream } from "../Upstream.ts"
import * as NotificationForwarder from "./NotificationForwarder.ts"
import * as Credentials from "./Credentials.ts"
import * as CatalogSync from "./CatalogSync.ts"
import * as ClientPool from "./ClientPool.ts"
import * as ReplicatedLists from "./ReplicatedLists.ts"
import * as RequestForwarder from "./RequestForwarder.ts"
import * as RootsSync from "./RootsSync.ts"
import * as StateTracker from "./StateTracker.ts"

/** The dependencies that all upstreams of a backend share. */
export interface Dependencies {
  readonly policies: Client.Options
  readonly onChange: OnChange
  readonly notifySession: NotificationForwarder.NotifySession
  /** Shared by all backends of a router, so that it outlives a config change. */
  readonly stateTracker: StateTracker.StateTracker
  /** Waits until no stopping backend holds the port that a child of this backend listens on. */
  readonly awaitPortRelease: Effect.Effect<void>
  /** Undefined if the router has no replicas. */
  readonly ownership?: Ownership | undefined
}

export interface Options extends Dependencies {
  readonly backend: McpBackend
  /** Emits the backend's current endpoints, and again after each change. */
  readonly endpoints: Stream.Stream<ReadonlyArray<Endpoint>>
  /** The id of the caller whose account or `credentials.callers` entry this upstream uses. */
  readonly owner: string | undefined
  /** Sends the token of the account of `owner`. */
  readonly auth?: ClientCredentials.Credentials | undefined
  /** The backend's shared upstream. Set only if `owner` is set. */
  readonly sharedUpstream: McpUpstream | undefined
  readonly catalog: UpstreamCatalog
}

interface Instance extends RequestForwarder.Destination {
  readonly roots: RootsSync.RootsSync | undefined
  /** Returns the ids of the child processes and upstream sessions that serve this instance. */
  readonly listStateIds: () => StateTracker.StateIds
}

export interface McpUpstream extends Upstream {
  /** Waits until the default instance is connected, and keeps it open until the scope closes. */
  readonly acquireConnectedDefault: Effect.Effect<Instance, McpError, Scope.Scope>
}

/** The network transports on which a session is one connection, so that one replica receives all of its calls. */
const CONNECTION_TRANSPORTS: ReadonlySet<string> = new Set(["websocket", "sse"])

/** A child that listens on a port can run only once, so all clients except its owner only connect to its URL. */
const omitCommand = (endpoint: Endpoint): Endpoint =>
  listensOnPort(endpoint) ? Struct.omit(endpoint, ["command", "args", "env", "cwd"]) : endpoint

const expandCaller = (endpoint: Endpoint, callerId: string | undefined): Endpoint =>
  "command" in endpoint ? CallerVariable.expand(endpoint, callerId) : endpoint

/** Creates a `cwd` that contains `${caller}`, because the operator cannot know every caller in advance. */
const createCallerDirectory = (
  { endpoints: [endpoint], name }: McpBackend,
  callerId: string | undefined
): Effect.Effect<unknown, McpError> => {
  if (endpoint === undefined || !("command" in endpoint) || !CallerVariable.hasPlaceholder(endpoint.cwd))
    return Effect.void
  const { cwd = "" } = CallerVariable.expand(endpoint, callerId)
  return Effect.tryPromise({ try: () => mkdir(cwd, { recursive: true, mode: 0o700 }), catch: String }).pipe(
    Effect.tapError((reason) => Effect.logWarning(`${name}: ${reason}`)),
    Effect.mapError(() => unavailable(`${name}: The directory cwd could not be created`))
  )
}

const matchResourceUpdate =
  (uri: string) =>
  ({ method, params }: Notification): Result.Result<string, void> => {
    const updatedUri = method === "notifications/resources/updated" ? params?.uri : undefined
    const isBelow = typeof updatedUri === "string" && `${updatedUri}/`.startsWith(uri.endsWith("/") ? uri : `${uri}/`)
    return isBelow ? Result.succeed(updatedUri) : Result.failVoid
  }

export const make = Effect.fnUntraced(function* (options: Options): Effect.fn.Return<McpUpstream, never, Scope.Scope> {
  const { backend, sharedUpstream, owner, stateTracker, catalog } = options
  const { name, timeouts } = backend
  const { restart = Backoff.makeCappedSchedule("250 millis") } = options.policies
  const isRemote = !hasChild(backend)
  const hasPort = backend.endpoints.some(listensOnPort)
  const auth = options.auth ?? (yield* Credentials.resolveOAuth(backend, owner))
  const sampler =
    backend.sampling === "client" ? undefined : Option.getOrUndefined(yield* Effect.serviceOption(Sampler))
  const staleLatch = Latch.makeUnsafe()
  const forwardRequest = RequestForwarder.make({ backend, sampler, onOutage: () => void staleLatch.openUnsafe() })
  const ownedRequests = new InFlightCounter()
  const toMcpError = (error: ClientError.ClientError): McpError => RequestForwarder.toMcpError(name, error)

  // A remote server on a modern protocol version has no per-client state, so one client serves all callers.
  let isStateless = false
  // Nor has a remote server on a legacy version that issues no session id, so its calls need no owning replica.
  let isSessionless = false
  const updateSessionless = (endpoints: ReadonlyArray<Client.EndpointStatus>): void => {
    if (endpoints.some(({ connected }) => connected))
      isSessionless = isRemote && !endpoints.some(({ hasSession }) => hasSession)
  }
  const updateStateless = (endpoints: ReadonlyArray<Client.EndpointStatus>): void => {
    updateSessionless(endpoints)
    isStateless = isRemote && endpoints.every(({ protocol }) => Revision.find(protocol)?.stateless === true)
  }

  // A new replica's protocol version is unknown until the next listing.
  const resetStateless = Effect.sync(() => (isStateless = false))

  const overridesByKey = new Map<string, ListOverrides>()
  const makeOverridesListener =
    (key: string) =>
    (overrides: ListOverrides, kind: Mcp.Kind): void => {
      if (Object.keys(overrides).length > 0) overridesByKey.set(key, overrides)
      else if (overridesByKey.get(key) === overrides) overridesByKey.delete(key)
      options.onChange(kind)
      if (owned !== undefined) fork(owned.publishLists(key))
    }

  const fork = yield* FiberSet.makeRuntime()
  const { changedDefaultLists, recordListing, remoteOverridesByKey, setRemoteOverrides } = ReplicatedLists.make(
    catalog,
    options.onChange
  )
  const publishDefaultLists = Effect.suspend(() =>
    owned !== undefined && recordListing() ? owned.publishLists(ClientPool.DEFAULT_KEY) : Effect.void
  )

  const openInstance = Effect.fnUntraced(function* (
    key: string,
    requesterId: string | undefined
  ): Effect.fn.Return<Instance, McpError, Scope.Scope> {
    const callerId = key === ClientPool.DEFAULT_KEY ? owner : requesterId
    yield* createCallerDirectory(backend, callerId)
    yield* options.awaitPortRelease
    const isConnectOnly = hasPort && (key !== ClientPool.DEFAULT_KEY || sharedUpstream !== undefined)
    const owningInstance = isConnectOnly
      ? yield* sharedUpstream?.acquireConnectedDefault ?? acquireConnectedDefault
      : undefined
    const roots = backend.roots ? RootsSync.make() : undefined
    const client = yield* Client.make({
      ...options.policies,
      name,
      auth,
      endpoints: Stream.map(
        key === ClientPool.DEFAULT_KEY ? Stream.tap(options.endpoints, () => resetStateless) : options.endpoints,
        (endpoints) =>
          endpoints.map((endpoint) =>
            Credentials.applyCredentials(
              backend,
              owner,
              isConnectOnly ? omitCommand(endpoint) : expandCaller(endpoint, callerId)
            )
          )
      ),
      balance: backend.balance,
      capabilities: RequestForwarder.declaredCapabilities,
      roots: roots?.handleRequestOutsideCall,
      connectTimeout: timeouts.connect,
      timeout: timeouts.call,
      totalTimeout: timeouts.total
    })
    if (key === ClientPool.DEFAULT_KEY) {
      // A call can arrive before the first listing has ended.
      if (isRemote && options.ownership !== undefined)
        yield* client.server.pipe(
          Effect.andThen(client.status),
          Effect.map(updateSessionless),
          Effect.ignore,
          Effect.forkScoped
        )
      const afterListing = Effect.andThen(Effect.map(client.status, updateStateless), publishDefaultLists)
      yield* Effect.forkScoped(CatalogSync.syncCatalog(client, catalog, restart, staleLatch, afterListing))
    } else {
      yield* Effect.forkScoped(CatalogSync.syncInstanceCatalog(client, catalog, restart, makeOverridesListener(key)), {
        startImmediately: true
      })
    }
    const notificationForwarder = NotificationForwarder.make(options.notifySession, ClientPool.parseSessionKey(key))
    yield* Effect.forkScoped(Stream.runForEach(client.notifications, notificationForwarder.forwardNotification), {
      startImmediately: true
    })
    const listStateIds =
      owningInstance === undefined
        ? client.listStateIds
        : () => [...owningInstance.client.listProcessIds(), ...client.listStateIds()]
    return { client, roots, notificationForwarder, listStateIds }
  })

  const pool: ClientPool.ClientPool<Instance> = yield* ClientPool.make(backend, openInstance)
  const getReportedInstance = (): Instance | undefined =>
    pool.openInstances.get(ClientPool.DEFAULT_KEY) ?? pool.openInstances.values().next().value
  const acquireDefault = pool.get(ClientPool.DEFAULT_KEY)
  const acquireConnectedDefault: McpUpstream["acquireConnectedDefault"] = Effect.tap(acquireDefault, ({ client }) =>
    Effect.mapError(client.server, toMcpError)
  )
  const getInstanceKey = (caller: Caller): string =>
    isStateless ? ClientPool.DEFAULT_KEY : ClientPool.getIsolationKey(backend, owner, caller)

  /** The default instance also supplies the catalog, so only its child or session is ended. */
  const discardState = (key: string): Effect.Effect<void> => {
    if (key !== ClientPool.DEFAULT_KEY) return pool.end(key)
    // A child that listens on a port also serves the sessions of other callers.
    return hasPort ? Effect.void : (pool.openInstances.get(key)?.client.endSession ?? Effect.void)
  }

  // A token exchange needs the caller's own token, which is not sent between replicas.
  const owned: OwnedUpstream | undefined =
    options.ownership === undefined || backend.stateless === true || backend.credentials.tokenExchange !== undefined
      ? undefined
      : yield* options.ownership({
          backend,
          credentialOwner: owner,
          stateTracker,
          isOpen: (key) => pool.openInstances.has(key),
          close: discardState,
          getChangedLists: (key) =>
            key === ClientPool.DEFAULT_KEY ? changedDefaultLists : (overridesByKey.get(key) ?? {}),
          onRemoteLists: setRemoteOverrides
        })

  /** Returns the isolation key if calls from several replicas can share the state of the caller's instance. */
  const getOwnedKey = (caller: CallerIdentity): string | undefined => {
    // A stdio client has started this process for itself.
    if (owned === undefined || isStateless || isSessionless || caller.via === "stdio") return undefined
    const key = ClientPool.getIsolationKey(backend, owner, caller)
    const isConnectionBound = ClientPool.parseSessionKey(key) !== undefined && CONNECTION_TRANSPORTS.has(caller.via)
    return isConnectionBound ? undefined : key
  }

  const requestLocally = (method: Method, params: JsonObject, ctx: RequestContext) =>
    pool.use(getInstanceKey(ctx.caller), timeouts.call, ctx.caller.principal?.id, (instance) => {
      const { caller } = ctx
      const tracking = stateTracker.trackRequest(name, caller, backend.isolate === "session")
      const response =
        instance.roots === undefined ||
        method === "completion/complete" ||
        method.startsWith("tasks/") ||
        params.requestState !== undefined
          ? forwardRequest(instance, method, params, ctx)
          : Effect.flatMap(instance.roots.syncBeforeCall(instance.client, ctx), () =>
              forwardRequest(instance, method, params, ctx)
            )
      const { listStateIds } = instance
      return StateTracker.attachNotice(response, { backendName: name, method, caller, tracking, listStateIds })
    })

  const watchLocally = Effect.fnUntraced(function* (uri: string, caller: Caller) {
    const { client } = yield* pool.get(getInstanceKey(caller), timeouts.call, caller.principal?.id)
    const notifications = yield* client.listen
    const subscribe = client.subscribe(uri)
    const retrySubscribe = Effect.retry(subscribe, { while: ClientError.isOutage, schedule: restart })
    yield* subscribe.pipe(
      Effect.catchIf(ClientError.isOutage, () => Effect.forkScoped(retrySubscribe)),
      Effect.mapError(toMcpError)
    )
    return Stream.filterMap(notifications, matchResourceUpdate(uri))
  })

  // A child process may become idle after the first listing. A remote server stays connected for its notifications.
  yield* catalog.awaitActivated.pipe(
    Effect.andThen(acquireDefault),
    Effect.andThen(isRemote ? Effect.never : catalog.awaitLoaded),
    Effect.scoped,
    Effect.tapError((error) => catalog.recordFailure(error.message)),
    Effect.retry(restart),
    Effect.ignore,
    Effect.forkScoped
  )

  return {
    catalog,
    acquireConnectedDefault,
    hasListOverrides: () => overridesByKey.size + remoteOverridesByKey.size > 0,
    listInstanceListings: () =>
      [...overridesByKey.values(), ...remoteOverridesByKey.values()].flatMap(({ tools }) =>
        tools === undefined ? [] : [{ tools, instructions: catalog.getState().instructions }]
      ),
    getListOverrides: (caller) => {
      if (isStateless) return undefined
      const key = ClientPool.getIsolationKey(backend, owner, caller)
      return overridesByKey.get(key) ?? (getOwnedKey(caller) === undefined ? undefined : remoteOverridesByKey.get(key))
    },
    awaitIdle: Effect.andThen(ownedRequests.awaitIdle, pool.awaitIdle),
    request: (method, params, ctx) => {
      const key = getOwnedKey(ctx.caller)
      if (owned === undefined || key === undefined) return requestLocally(method, params, ctx)
      const runLocally = Effect.suspend(() => requestLocally(method, params, ctx))
      return ownedRequests.runScoped(owned.request(key, method, params, ctx, runLocally))
    },
    watchResource: (uri, caller) => {
      const key = getOwnedKey(caller)
      const subscribe = watchLocally(uri, caller)
      return owned === undefined || key === undefined ? subscribe : owned.watchResource(key, uri, caller, subscribe)
    },
    onSessionEnded: (sessionId) =>
      Effect.suspend(() => {
        stateTracker.deleteSession(name, sessionId)
        const key = ClientPool.toSessionKey(sessionId)
        setRemoteOverrides(key, {})
        return Effect.andThen(pool.end(key), owned?.onSessionEnded(sessionId) ?? Effect.void)
      }),
    closeCallerInstance: (callerId) =>
      Effect.suspend(() => {
        stateTracker.deleteCaller(name, callerId)
        const caller = { via: "http", http: undefined, view: undefined, principal: { id: callerId } }
        const key = ClientPool.getIsolationKey(backend, owner, caller)
        return key === ClientPool.DEFAULT_KEY && callerId !== owner ? Effect.void : pool.end(key)
      }),
    onRootsChanged: (sessionId) =>
      Effect.forEach(
        backend.roots ? [...pool.openInstances.values()] : [],
        ({ client, roots }) => roots?.onRootsChanged(client, sessionId) ?? Effect.void,
        { discard: true }
      ),
    getActivity: Effect.suspend(() =>
      Effect.map(getReportedInstance()?.client.status ?? Effect.succeed([]), (endpoints) => ({
        instances: pool.openInstances.size,
        endpoints
      }))
    ),
    listOtherInstances: (limit) =>
      Effect.forEach(
        [...pool.openInstances].filter(([, instance]) => instance !== getReportedInstance()).slice(-limit),
        ([key, { client }]) =>
          Effect.map(client.status, (endpoints) => ({
            label: ClientPool.parseSessionKey(key) === undefined ? key : "one session",
            endpoints
          }))
      )
  }
})
