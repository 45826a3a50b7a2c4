/**
 * Assembles a client. A call passes through these layers, in order:
 *
 *     deadline and span → round trips and tasks → header refresh → retry → load balancer → breaker → session → channel
 *
 * Round trips are outside retry, so that a retry repeats only the failed round trip.
 */
import * as Clock from "effect/Clock"
import type * as Context from "effect/Context"
import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as Schedule from "effect/Schedule"
import * as Scope from "effect/Scope"
import * as Stream from "effect/Stream"
import type * as Tracer from "effect/Tracer"
import { version } from "../config/Package.ts"
import * as Backoff from "../internal/Backoff.ts"
import * as Defaults from "../internal/ResilienceDefaults.ts"
import * as Codec from "../protocol/Codec.ts"
import type { JsonObject } from "../protocol/Json.ts"
import type * as JsonRpc from "../protocol/JsonRpc.ts"
import * as Mcp from "../protocol/Mcp.ts"
import * as Revision from "../protocol/Revision.ts"
import * as Cache from "./Cache.ts"
import { Call, type RequestOptions, type RunRequest, type Send } from "./Call.ts"
import * as ClientError from "./ClientError.ts"
import * as ClientSpan from "./ClientSpan.ts"
import type { Settings } from "./connection/Channel.ts"
import { type Expiry, makeWatchdog, type Watchdog } from "./Deadline.ts"
import * as InputHandlers from "./InputHandlers.ts"
import { makeBudgets } from "./MessageQueues.ts"
import * as Lists from "./Lists.ts"
import * as LoadBalancer from "./LoadBalancer.ts"
import * as Notifications from "./Notifications.ts"
import { type Options, streamEndpoints, type Target, toMillis } from "./Options.ts"
import * as ReplicaPool from "./ReplicaPool.ts"
import * as Retry from "./Retry.ts"
import * as RoundTrips from "./RoundTrips.ts"
import * as ToolMetadataCache from "./ToolMetadataCache.ts"

type RequestEffect<A> = Effect.Effect<A, ClientError.ClientError>

interface RunnerOptions {
  readonly watchdog: Watchdog
  readonly makeError: ClientError.ErrorFactory
  readonly timeoutMs: number
  readonly totalTimeoutMs: number
}

const NO_OPTIONS: RequestOptions = {}

const makeExpiryError = (method: string, call: Call, expiry: Expiry): ClientError.ClientError => {
  const outcome = call.isSent || call.mayHaveRun ? "unknown" : "not-run"
  if (expiry === "closed") return call.makeError("Closed", outcome, "The client was closed")
  const { idleMs, totalMs } = call.deadline
  const timeoutDescription =
    expiry === "idle" ? `made no progress within timeout (${idleMs} ms)` : `exceeded totalTimeout (${totalMs} ms)`
  return call.makeError("Timeout", outcome, `${method} ${timeoutDescription}`)
}

/** Fails with `error` once the call's listeners have finished. A call that may have run never fails as `not-run`. */
const failCall = (call: Call, error: ClientError.ClientError): RequestEffect<never> =>
  Effect.flatMap(call.awaitListeners(error), () =>
    Effect.fail(
      call.mayHaveRun && error.outcome === "not-run"
        ? ClientError.copyWithChanges(error, { outcome: "unknown" })
        : error
    )
  )

/** Makes the outermost layer of a call, which applies its deadline and span and determines its final `outcome`. */
const makeRunner = (send: Send, { makeError, timeoutMs, totalTimeoutMs, watchdog }: RunnerOptions): RunRequest => {
  const budgets = makeBudgets()

  const makeCall = (options: RequestOptions, context: Context.Context<never>, span?: Tracer.Span): Call => {
    const deadline = watchdog.makeDeadline(
      toMillis("timeout", options.timeout, timeoutMs),
      toMillis("totalTimeout", options.totalTimeout, totalTimeoutMs)
    )
    const call = new Call(options, deadline, context, makeError, budgets)
    call.span = span
    return call
  }

  const runCall = <A>(
    method: string,
    params: JsonObject | undefined,
    call: Call,
    readResult: (result: JsonObject, call: Call) => RequestEffect<A>
  ): RequestEffect<A> => {
    const response = Effect.matchEffect(
      Effect.suspend(() => send(method, params, call)),
      { onSuccess: (result) => readResult(result, call), onFailure: (error) => failCall(call, error) }
    )
    return watchdog.enforceDeadline(
      call.deadline,
      Effect.onExitPrimitive(response, () => {
        call.end()
        return undefined
      }),
      (expiry) => makeExpiryError(method, call, expiry)
    )
  }

  return (method, params, options = NO_OPTIONS, readResult) =>
    Effect.withFiber(({ cache, context }) =>
      cache.span === undefined || !cache.tracerEnabled
        ? runCall(method, params, makeCall(options, context), readResult)
        : ClientSpan.traceCall(method, params, (tracedParams, span) =>
            runCall(method, tracedParams, makeCall(options, context, span), readResult)
          )
    )
}

export interface Engine {
  readonly makeError: ClientError.ErrorFactory
  readonly request: RunRequest
  readonly pool: ReplicaPool.ReplicaPool
  readonly lists: Lists.Lists
  readonly tools: ToolMetadataCache.ToolMetadataCache
  readonly notifications: Notifications.Notifications
  /** Applies the call timeout to an operation that is not a call, and interrupts it when the client closes. */
  readonly withTimeout: <A>(
    operation: string,
    effect: Effect.Effect<A, ClientError.ClientError>
  ) => Effect.Effect<A, ClientError.ClientError>
  readonly setLogLevel: (level: Mcp.LogLevel) => void
}

export const make = Effect.fnUntraced(function* (
  options: Target & Options
): Effect.fn.Return<Engine, never, Scope.Scope> {
  const { auth, name, restart = Backoff.makeCappedSchedule(Defaults.restart.delay) } = options
  const timeoutMs = toMillis("timeout", options.timeout, 60_000)
  const totalTimeoutMs = toMillis("totalTimeout", options.totalTimeout, 30 * 60_000)
  const watchdog = yield* makeWatchdog
  // Credentials may identify a different user on the next request, and a cache hit does not consult them.
  const cache = Cache.make(yield* Clock.Clock, auth === undefined ? "private" : "public")
  let logLevel = options.logLevel

  const makeError: ClientError.ErrorFactory = (reason, outcome, detail) => {
    const [firstReplica, secondReplica] = pool.listReplicas()
    const errorFactory =
      firstReplica !== undefined && secondReplica === undefined
        ? firstReplica.makeError
        : ClientError.makeErrorFactory(name ?? "MCP service")
    return errorFactory(reason, outcome, detail)
  }

  const tools = yield* ToolMetadataCache.make(Effect.suspend(() => lists.list("tools", { fresh: true })))

  const onNotification = ({ method, params }: JsonRpc.Notification): void => {
    switch (method) {
      case "notifications/tools/list_changed":
        tools.invalidate()
        return cache.invalidate(Mcp.listMethod.tools)
      case "notifications/prompts/list_changed":
        return cache.invalidate(Mcp.listMethod.prompts)
      case "notifications/resources/list_changed":
        cache.invalidate(Mcp.listMethod.resources)
        return cache.invalidate(Mcp.listMethod.resourceTemplates)
      case "notifications/resources/updated":
        return cache.invalidate("resources/read", String(params?.uri))
    }
  }

  // Finalizers run in reverse order: calls end first, then watchers, then the connections on which both send
  // cancellations.
  const connectionScope = yield* Scope.fork(yield* Effect.scope)
  const notifications = yield* Notifications.make({ restart, onNotification })
  yield* Effect.addFinalizer(() => watchdog.close)

  const settings: Settings = {
    service: name,
    clientInfo: options.clientInfo ?? { name: "narrows", version },
    capabilities: { ...InputHandlers.getCapabilities(options), ...options.capabilities },
    handlers: options,
    auth: auth && {
      headers: (request) => auth.headers(request),
      renew: (rejection) => watchdog.pauseIdleTimeouts(auth.renew(rejection))
    },
    codec: yield* Codec.Codec,
    limits: {
      maxMessageBytes: options.maxMessageBytes ?? Codec.defaultLimits.maxMessageBytes,
      maxDepth: options.maxDepth ?? Codec.defaultLimits.maxDepth,
      maxBatch: Codec.defaultLimits.maxBatch
    },
    probeTimeout: toMillis("probeTimeout", options.probeTimeout, 3000),
    restart,
    resume: options.restart ?? Schedule.upTo(Schedule.spaced("250 millis"), { times: 3 }),
    timeoutMs,
    logLevel: () => logLevel,
    getParamHeaders: tools.getParamHeaders,
    requiresTask: tools.requiresTask,
    onNotification: notifications.publish,
    onGap: notifications.reportGap,
    onReconnect: () => {
      tools.invalidate()
      cache.invalidate()
    }
  }

  const pool: ReplicaPool.ReplicaPool = yield* ReplicaPool.make({
    settings,
    watchdog,
    makeError,
    totalTimeoutMs,
    connectTimeoutMs: toMillis("connectTimeout", options.connectTimeout, 30_000),
    breaker: options.breaker,
    strategy: yield* LoadBalancer.make(options.balance)
  }).pipe(Scope.provide(connectionScope))

  const withRetry = Retry.make(options.retry, {
    hasSpare: pool.hasSpare,
    isRepeatable: options.trustAnnotations === false ? () => Effect.succeed(false) : tools.isRepeatable
  })
  const send = RoundTrips.make(settings, tools.refreshOnMismatch(withRetry(pool.send)))
  const request = makeRunner(send, { watchdog, makeError, timeoutMs, totalTimeoutMs })

  const lists: Lists.Lists = Lists.make({
    request,
    cache,
    makeError,
    onTools: tools.store,
    sendsHeaderParams: () =>
      pool.listReplicas().some((replica) => {
        const session = replica.getCurrentSession()
        return session?.transport === "http" && Revision.find(session.server.protocol)?.stateless === true
      })
  })

  const firstListReceived = Deferred.makeUnsafe<void>()
  yield* Stream.runForEach(streamEndpoints(options), (endpoints) =>
    Effect.map(pool.update(endpoints), (hasChanged) => {
      if (hasChanged) settings.onReconnect()
      notifications.setReplicas(pool.listReplicas())
      Deferred.doneUnsafe(firstListReceived, Effect.void)
    })
  ).pipe(
    // A defect fails `make` if the first list has not arrived. A later defect is logged.
    Effect.catchDefect((defect) =>
      Deferred.doneUnsafe(firstListReceived, Effect.die(defect))
        ? Effect.void
        : Effect.logError(`The endpoints of ${name ?? "a service"} are no longer updated`, defect)
    ),
    Effect.ensuring(Deferred.succeed(firstListReceived, undefined)),
    Effect.forkScoped({ startImmediately: true })
  )
  yield* Deferred.await(firstListReceived)

  return {
    makeError,
    request,
    pool,
    lists,
    tools,
    notifications,
    withTimeout: (operation, effect) =>
      Effect.suspend(() =>
        watchdog.enforceDeadline(watchdog.makeDeadline(timeoutMs, totalTimeoutMs), effect, (expiry) =>
          expiry === "closed"
            ? makeError("Closed", "not-run", "The client was closed")
            : makeError("Timeout", "not-run", `${operation} took longer than timeout (${timeoutMs} ms)`)
        )
      ),
    setLogLevel: (level) => {
      logLevel = level
    }
  }
})
