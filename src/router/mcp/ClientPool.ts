/** The instances of an upstream, by isolation key. Each is a client whose child process or session may hold state. */
import * as Clock from "effect/Clock"
import * as Deferred from "effect/Deferred"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as FiberSet from "effect/FiberSet"
import * as Latch from "effect/Latch"
import type * as Scope from "effect/Scope"
import { hasChild, type McpBackend } from "../../config/Backend.ts"
import { InFlightCounter } from "../../internal/InFlightCounter.ts"
import * as McpError from "../../protocol/McpError.ts"
import type { CallerIdentity } from "../Upstream.ts"

/** The key of the instance that fetches the catalog. All anonymous callers also share this instance. */
export const DEFAULT_KEY = "home"

const SESSION_KEY_PREFIX = "session "

export const toSessionKey = (sessionId: string): string => SESSION_KEY_PREFIX + sessionId

export const parseSessionKey = (key: string): string | undefined =>
  key.startsWith(SESSION_KEY_PREFIX) ? key.slice(SESSION_KEY_PREFIX.length) : undefined

/** Returns the key of a caller's instance under `isolate`. The upstream's `owner` uses the default instance. */
export const getIsolationKey = (
  { isolate }: McpBackend,
  owner: string | undefined,
  { principal, sessionId }: CallerIdentity
): string => {
  if (isolate === "session" && sessionId !== undefined) return toSessionKey(sessionId)
  return isolate === "shared" || principal === undefined || principal.id === owner
    ? DEFAULT_KEY
    : `caller ${principal.id}`
}

export interface ClientPool<A> {
  /**
   * Opens the instance for `callerId` if needed, within `timeout`. The instance is in use until the scope closes.
   */
  readonly get: (
    key: string,
    timeout?: Duration.Duration,
    callerId?: string
  ) => Effect.Effect<A, McpError.McpError, Scope.Scope>
  /** Like `get`, for one request: the instance is in use until `request` ends. */
  readonly use: <B, E>(
    key: string,
    timeout: Duration.Duration | undefined,
    callerId: string | undefined,
    request: (instance: A) => Effect.Effect<B, E>
  ) => Effect.Effect<B, E | McpError.McpError>
  /** Waits until no request of `use` is in flight. */
  readonly awaitIdle: Effect.Effect<void>
  /** Removes the instance from the pool, and closes it once it is no longer in use. */
  readonly end: (key: string) => Effect.Effect<void>
  /** The open instances by key, oldest first. */
  readonly openInstances: ReadonlyMap<string, A>
}

interface Entry<A> {
  readonly key: string
  readonly callerId: string | undefined
  readonly instance: Deferred.Deferred<A, McpError.McpError>
  /** Open while `useCount` is 0. */
  readonly idleLatch: Latch.Latch
  /** Opened to close the instance. */
  readonly stoppingLatch: Latch.Latch
  /** Open once the instance has been closed. */
  readonly closedLatch: Latch.Latch
  useCount: number
  lastUsedAt: number
}

/**
 * A pool of at most `maxInstances` instances besides the default. When full, its least recently used idle instance is
 * evicted, which `RcMap` cannot do.
 */
export const make = Effect.fnUntraced(function* <A>(
  backend: McpBackend,
  createInstance: (key: string, callerId: string | undefined) => Effect.Effect<A, McpError.McpError, Scope.Scope>
): Effect.fn.Return<ClientPool<A>, never, Scope.Scope> {
  const capacity = backend.maxInstances ?? (hasChild(backend) ? 64 : 10_000)
  const idleTimeoutMs = Duration.toMillis(backend.idleTimeout)
  const clock = yield* Clock.Clock
  // An instance outlives the request that first needed it, and must not keep that request's span.
  const fork = yield* FiberSet.makeRuntime()
  const entries = new Map<string, Entry<A>>()
  /** The idle entries other than the default instance, least recently used first. */
  const evictableEntries = new Set<Entry<A>>()
  /** The entries that count towards `capacity`. An entry is removed when it closes or a successor awaits it. */
  const countedEntries = new Set<Entry<A>>()
  /** The entries that are being closed and have no successor. */
  const closingEntries = new Set<Entry<A>>()
  const openInstances = new Map<string, A>()
  const requests = new InFlightCounter()
  let isClosed = false
  yield* Effect.addFinalizer(() => Effect.sync(() => (isClosed = true)))

  const failUnavailable = (reason: string): Exit.Exit<never, McpError.McpError> =>
    Exit.fail(McpError.unavailable(`${backend.name}: ${reason}`))

  const removeEntry = (entry: Entry<A>): void => {
    evictableEntries.delete(entry)
    if (entries.get(entry.key) !== entry) return
    entries.delete(entry.key)
    openInstances.delete(entry.key)
  }

  const holdUntilIdleTimeout = Effect.fnUntraced(function* (entry: Entry<A>) {
    const instance = yield* createInstance(entry.key, entry.callerId)
    if (entries.get(entry.key) === entry) openInstances.set(entry.key, instance)
    yield* Deferred.succeed(entry.instance, instance)
    while (true) {
      yield* entry.idleLatch.await
      const remainingMs = entry.lastUsedAt + idleTimeoutMs - clock.currentTimeMillisUnsafe()
      if (remainingMs <= 0 && entry.useCount === 0) break
      yield* Effect.sleep(remainingMs)
    }
    removeEntry(entry)
    closingEntries.add(entry)
    yield* Effect.logInfo(`${backend.name}: Closing an instance after idleTimeout (${idleTimeoutMs} ms)`)
  })

  const releaseCapacity = (entry: Entry<A>): void => {
    countedEntries.delete(entry)
    closingEntries.delete(entry)
  }

  const runEntry = (entry: Entry<A>, predecessor: Entry<A> | undefined): Effect.Effect<void> =>
    // The previous child exits first, so that maxInstances also limits the number of processes, and its port is free.
    (predecessor?.closedLatch.await ?? Effect.void).pipe(
      Effect.andThen(Effect.raceFirst(entry.stoppingLatch.await, holdUntilIdleTimeout(entry))),
      Effect.onExit((exit) => {
        removeEntry(entry)
        return Exit.isFailure(exit) && !Exit.hasInterrupts(exit)
          ? Deferred.failCause(entry.instance, exit.cause)
          : Deferred.done(entry.instance, failUnavailable("The backend has been stopped"))
      }),
      Effect.scoped,
      Effect.ensuring(
        Effect.suspend(() => {
          releaseCapacity(entry)
          return entry.closedLatch.open
        })
      ),
      Effect.ignore
    )

  const stopEntry = (entry: Entry<A>): void => {
    removeEntry(entry)
    if (entry.useCount > 0) return
    if (countedEntries.has(entry)) closingEntries.add(entry)
    entry.stoppingLatch.openUnsafe()
  }

  const acquireEntry = (key: string, callerId: string | undefined): Effect.Effect<Entry<A>, McpError.McpError> => {
    if (isClosed) return failUnavailable("The backend has been stopped")
    const existingEntry = entries.get(key)
    if (existingEntry !== undefined) {
      if (existingEntry.useCount++ === 0) existingEntry.idleLatch.closeUnsafe()
      evictableEntries.delete(existingEntry)
      return Effect.succeed(existingEntry)
    }
    const isFull = key !== DEFAULT_KEY && countedEntries.size >= capacity
    const closingEntry =
      closingEntries.values().find((candidate) => candidate.key === key) ??
      (isFull ? closingEntries.values().find((candidate) => countedEntries.has(candidate)) : undefined)
    const evictedEntry = isFull && closingEntry === undefined ? evictableEntries.values().next().value : undefined
    const predecessor = closingEntry ?? evictedEntry
    if (isFull && predecessor === undefined) {
      return failUnavailable(`The backend has reached maxInstances (${capacity}), and every instance is in use`)
    }
    const entry: Entry<A> = {
      key,
      callerId,
      instance: Deferred.makeUnsafe(),
      idleLatch: Latch.makeUnsafe(),
      stoppingLatch: Latch.makeUnsafe(),
      closedLatch: Latch.makeUnsafe(),
      useCount: 1,
      lastUsedAt: 0
    }
    entries.set(key, entry)
    if (key !== DEFAULT_KEY) countedEntries.add(entry)
    if (predecessor !== undefined) releaseCapacity(predecessor)
    if (evictedEntry !== undefined) stopEntry(evictedEntry)
    fork(runEntry(entry, predecessor))
    if (evictedEntry === undefined) return Effect.succeed(entry)
    const message = `${backend.name}: Evicting the least recently used idle instance at maxInstances (${capacity})`
    return Effect.as(Effect.logWarning(message), entry)
  }

  const releaseEntry = (entry: Entry<A>): void => {
    if (--entry.useCount > 0) return
    if (entries.get(entry.key) !== entry) return stopEntry(entry)
    entry.lastUsedAt = clock.currentTimeMillisUnsafe()
    if (entry.key !== DEFAULT_KEY) evictableEntries.add(entry)
    entry.idleLatch.openUnsafe()
  }

  const awaitInstance = ({ instance }: Entry<A>, timeout?: Duration.Duration): Effect.Effect<A, McpError.McpError> =>
    timeout === undefined || Deferred.isDoneUnsafe(instance)
      ? Deferred.await(instance)
      : Effect.timeoutOrElse(Deferred.await(instance), {
          duration: timeout,
          orElse: () =>
            failUnavailable(`The backend did not start within timeouts.call (${Duration.toMillis(timeout)} ms)`)
        })

  const beginRequest = (entry: Entry<A>): Entry<A> => {
    requests.increment()
    return entry
  }

  const endRequest = (entry: Entry<A>): Effect.Effect<void> => {
    releaseEntry(entry)
    requests.decrement()
    return Effect.void
  }

  return {
    use: (key, timeout, callerId, request) =>
      Effect.acquireUseRelease(
        Effect.suspend(() => Effect.mapEager(acquireEntry(key, callerId), beginRequest)),
        (entry) => Effect.flatMap(awaitInstance(entry, timeout), request),
        endRequest
      ),
    awaitIdle: requests.awaitIdle,
    get: (key, timeout, callerId) =>
      Effect.flatMap(
        Effect.acquireRelease(
          Effect.suspend(() => acquireEntry(key, callerId)),
          (entry) => Effect.sync(() => releaseEntry(entry))
        ),
        (entry) => awaitInstance(entry, timeout)
      ),
    end: (key) =>
      Effect.suspend(() => {
        const entry = entries.get(key)
        if (entry === undefined) return Effect.void
        stopEntry(entry)
        return entry.useCount === 0 ? entry.closedLatch.await : Effect.void
      }),
    openInstances
  }
})
