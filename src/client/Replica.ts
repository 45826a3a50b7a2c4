/** One endpoint of a service: its session, which is opened on demand and reopened after a failure, and its health. */
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import * as Ids from "../internal/Ids.ts"
import { InFlightCounter } from "../internal/InFlightCounter.ts"
import type { Version } from "../protocol/Revision.ts"
import type * as ResolvedEndpoint from "./ResolvedEndpoint.ts"
import type { Candidate } from "./LoadBalancer.ts"
import * as CircuitBreaker from "./CircuitBreaker.ts"
import { type CallEndpoint, type Send, withRecovery } from "./Call.ts"
import * as ClientError from "./ClientError.ts"
import * as Dialer from "./connection/Dialer.ts"
import { withObservedCodec } from "./connection/FrameObserver.ts"
import * as ReconnectingResource from "./connection/ReconnectingResource.ts"
import type { Settings, TransportName } from "./connection/Channel.ts"
import type { Session } from "./connection/Session.ts"
import type { Watchdog } from "./Deadline.ts"

/** The state of one endpoint. */
export interface EndpointStatus {
  /** The id that `onEndpoint` reports and `prefer` accepts. */
  readonly id: string
  /** The address, without credentials. */
  readonly endpoint: string
  /** Whether the endpoint is currently connected. */
  readonly connected: boolean
  /** Whether the connection has a session, in which the server can hold state. */
  readonly hasSession: boolean
  /** The protocol version of the last connection. */
  readonly protocol: Version | undefined
  /** The transport of the last connection. */
  readonly transport: TransportName | undefined
  /** The state of the circuit breaker. */
  readonly breaker: CircuitBreaker.State
  /** The number of calls in flight. */
  readonly inFlight: number
  /** The number of connections after the first. For a child process, the restarts, including those that failed. */
  readonly restarts: number
  /** The description of the last connection error or outage. */
  readonly lastError: string | undefined
  /** The id of the child process. */
  readonly pid: number | undefined
  /** The last lines of the child process's stderr. */
  readonly stderr: ReadonlyArray<string>
}

export interface Replica extends CallEndpoint, Candidate {
  weight: number
  readonly allowsRequest: () => boolean
  readonly getSession: Effect.Effect<Session, ClientError.ClientError>
  readonly getCurrentSession: () => Session | undefined
  readonly disconnect: Effect.Effect<void>
  readonly getStatus: () => EndpointStatus
  /** Identifies the running child process. An id is never reused. */
  readonly getProcessId: () => string | undefined
  /** Identifies the open session, if the server can hold state in it. An id is never reused. */
  readonly getSessionId: () => string | undefined
  /** Waits until no call is in flight. */
  readonly awaitIdle: Effect.Effect<void>
}

export interface Options {
  readonly settings: Settings
  readonly watchdog: Watchdog
  readonly breaker: CircuitBreaker.Options | CircuitBreaker.Policy | false | undefined
  readonly connectTimeoutMs: number
  readonly totalTimeoutMs: number
}

/** Maps a handshake error to the outcome `not-run`, because the caller's request was never sent. */
const toConnectError = (error: ClientError.ClientError): ClientError.ClientError => {
  const { _tag } = error.reason
  if (_tag === "Unauthorized" || _tag === "Closed" || _tag === "Unusable" || _tag === "Unreachable") return error
  const detail = `The handshake failed: ${error.detail}`
  const isTransient = ClientError.isTransient(error)
  const reason =
    _tag === "Http" && isTransient ? error.reason : ({ _tag: isTransient ? "Unreachable" : "Unusable" } as const)
  return ClientError.copyWithChanges(error, { reason, detail, outcome: "not-run" })
}

export const make = Effect.fnUntraced(function* (
  id: string,
  endpoint: ResolvedEndpoint.Endpoint,
  resolvedEndpoint: ResolvedEndpoint.ResolvedEndpoint,
  options: Options
): Effect.fn.Return<Replica, never, Scope.Scope> {
  const { connectTimeoutMs, settings, watchdog } = options
  const { makeError, label } = resolvedEndpoint
  const dialer = yield* Dialer.make(endpoint, resolvedEndpoint, yield* withObservedCodec(settings, resolvedEndpoint))
  const breaker = yield* CircuitBreaker.make(label, options.breaker)
  const inFlight = new InFlightCounter()
  let connectionCount = 0
  let attemptCount = 0
  let lastSession: Session | undefined
  let lastSessionId: string | undefined
  let lastError: string | undefined

  const makeClosedError = (): ClientError.ClientError => makeError("Closed", "not-run", "The connection was closed")
  const recordError = (error: ClientError.ClientError): Effect.Effect<void> =>
    Effect.sync(() => void (lastError = error.detail))

  const openSession = Effect.suspend(() => {
    attemptCount++
    return watchdog.enforceDeadline(
      watchdog.makeDeadline(connectTimeoutMs, options.totalTimeoutMs),
      dialer.dial,
      (expiry) =>
        expiry === "closed"
          ? makeClosedError()
          : makeError("Unusable", "not-run", `There was no response within connectTimeout (${connectTimeoutMs} ms)`)
    )
  }).pipe(
    Effect.mapError(toConnectError),
    Effect.tapError(recordError),
    Effect.map((session) => {
      if (connectionCount++ > 0) settings.onReconnect()
      lastSessionId = Ids.generate()
      return (lastSession = session)
    })
  )

  const sessions = yield* ReconnectingResource.make({
    open: openSession,
    awaitFailure: (session) => Effect.tapError(session.awaitFailure, recordError),
    restart: "command" in endpoint && !("url" in endpoint) ? settings.restart : undefined,
    makeClosedError
  })

  const sendOnce: Send = (method, params, call) => {
    const session = sessions.getCurrent()
    return session === undefined
      ? Effect.flatMap(sessions.get, (openedSession) => openedSession.send(method, params, call))
      : session.send(method, params, call)
  }

  const sendRequest = withRecovery(sendOnce, (error, method, params, call) => {
    if (ClientError.isOutage(error)) lastError = error.detail
    if (error.reason._tag !== "SessionExpired") return Effect.fail(error)
    // The request did not run, and the expired session is closing. Retries once, so a second expiry is an error.
    return Effect.flatMap(Effect.yieldNow, () => sendOnce(method, params, call))
  })

  const pingTimeoutMs = Math.min(settings.timeoutMs, Duration.toMillis(settings.probeTimeout))
  const ping = Effect.suspend(() =>
    watchdog.enforceDeadline(
      watchdog.makeDeadline(pingTimeoutMs, options.totalTimeoutMs),
      Effect.flatMap(sessions.get, (session) => session.ping),
      (expiry) =>
        expiry === "closed"
          ? makeClosedError()
          : makeError("Timeout", "not-run", `A ping received no response within ${pingTimeoutMs} ms`)
    )
  )

  return {
    id,
    endpoint: label,
    weight: endpoint.weight ?? 1,
    get busy() {
      return inFlight.count
    },
    makeError,
    send: options.breaker === false ? sendRequest : yield* CircuitBreaker.observeRequests(breaker, sendRequest, ping),
    addCall: () => {
      inFlight.increment()
    },
    removeCall: () => {
      inFlight.decrement()
    },
    allowsRequest: () => breaker.admits(),
    getSession: sessions.get,
    getCurrentSession: sessions.getCurrent,
    disconnect: Effect.andThen(sessions.reset, dialer.stopChild),
    awaitIdle: inFlight.awaitIdle,
    getProcessId: () => dialer.launcher?.getProcessId(),
    getSessionId: () => (sessions.getCurrent()?.hasSession === true ? lastSessionId : undefined),
    getStatus: () => ({
      id,
      endpoint: label,
      connected: sessions.getCurrent() !== undefined,
      hasSession: sessions.getCurrent()?.hasSession === true,
      protocol: lastSession?.server.protocol,
      transport: lastSession?.transport,
      breaker: breaker.state(),
      inFlight: inFlight.count,
      restarts: Math.max(0, (dialer.launcher === undefined ? connectionCount : attemptCount) - 1),
      lastError,
      pid: dialer.launcher?.getPid(),
      stderr: dialer.launcher?.getTail() ?? []
    })
  }
})
