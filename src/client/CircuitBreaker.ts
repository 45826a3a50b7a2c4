/**
 * An endpoint's circuit breaker and health check. Effect's `CircuitBreaker` is not used: it opens a scope and accesses
 * a store twice for each call, and has no synchronous `admits`, which load balancing needs.
 */
import * as Cause from "effect/Cause"
import * as Clock from "effect/Clock"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Fiber from "effect/Fiber"
import * as FiberSet from "effect/FiberSet"
import * as Option from "effect/Option"
import type * as Schedule from "effect/Schedule"
import type * as Scope from "effect/Scope"
import * as Backoff from "../internal/Backoff.ts"
import * as Defaults from "../internal/ResilienceDefaults.ts"
import type { Send } from "./Call.ts"
import * as ClientError from "./ClientError.ts"

type EndRequest = ReturnType<Breaker["begin"]>
type RequestExit = Exit.Exit<unknown, ClientError.ClientError>

const GATEWAY_TIMEOUT = 504

const getError = (exit: RequestExit): ClientError.ClientError | undefined =>
  Exit.isSuccess(exit) ? undefined : Option.getOrUndefined(Cause.findErrorOption(exit.cause))

const getHealth = (exit: RequestExit): Health => {
  if (Exit.isSuccess(exit)) return "up"
  const error = getError(exit)
  if (error === undefined) return undefined
  return ClientError.isOutage(error) ? "down" : error.outcome === "answered" ? "up" : undefined
}

const isTimeoutError = (exit: RequestExit): boolean => {
  const reason = getError(exit)?.reason
  return reason?._tag === "Timeout" || (reason?._tag === "Http" && reason.status === GATEWAY_TIMEOUT)
}

/**
 * Wraps `send` to report each outcome to `breaker`. One slow tool may cause a timeout, so a timeout counts as an outage
 * only if the endpoint responds to no other request and fails `ping`. `ping` must have a timeout. The caller must check
 * `breaker.admits` before it sends a request.
 */
export const observeRequests = Effect.fnUntraced(function* (
  breaker: Breaker,
  send: Send,
  ping: Effect.Effect<unknown, ClientError.ClientError>
): Effect.fn.Return<Send, never, Scope.Scope> {
  const fork = yield* FiberSet.makeRuntime()
  let responseCount = 0
  let pingFiber: Fiber.Fiber<Health> | undefined

  /** Concurrent timeouts share one ping. */
  const checkHealth = Effect.suspend(() => {
    if (pingFiber === undefined || pingFiber.pollUnsafe() !== undefined) {
      pingFiber = fork(Effect.map(Effect.exit(ping), getHealth))
    }
    return Fiber.join(pingFiber)
  })

  const reportHealth = (endRequest: EndRequest, health: Health): Effect.Effect<void> | undefined => {
    if (health === "up") responseCount++
    const reportEffect = endRequest(health)
    return Effect.isEffect(reportEffect) ? reportEffect : undefined
  }

  const reportTimeout = (
    endRequest: EndRequest,
    method: string,
    responseCountAtStart: number
  ): Effect.Effect<void> | undefined => {
    const hasResponded = (): boolean => responseCount > responseCountAtStart
    if (hasResponded()) return reportHealth(endRequest, undefined)
    if (method === "ping") return reportHealth(endRequest, "down")
    // The caller receives its timeout error without waiting for the ping.
    fork(
      Effect.flatMap(
        checkHealth,
        (health) => reportHealth(endRequest, hasResponded() ? undefined : health) ?? Effect.void
      )
    )
    return undefined
  }

  return (method, params, call) => {
    const endRequest = breaker.begin()
    const responseCountAtStart = responseCount
    return Effect.onExitPrimitive(send(method, params, call), (exit) => {
      const { expiry } = call.deadline
      return Exit.isFailure(exit) && (expiry === "idle" || expiry === "total" || isTimeoutError(exit))
        ? reportTimeout(endRequest, method, responseCountAtStart)
        : reportHealth(endRequest, getHealth(exit))
    })
  }
})

/** The options of the built-in circuit breaker. */
export interface Options {
  /** The number of consecutive outages that opens the circuit. @default 5 */
  readonly threshold?: number | undefined
  /**
   * The open duration after each consecutive failure. When the schedule ends, the circuit stays open permanently.
   * @default exponential, from 500 ms to 10 seconds
   */
  readonly recovery?: Schedule.Schedule<unknown> | undefined
}

/** The state of a circuit. `half-open` allows a probe request. */
export type State = "closed" | "open" | "half-open"

/** The endpoint health that a request's outcome indicates. Undefined if inconclusive, such as after a cancellation. */
export type Health = "up" | "down" | undefined

/** The circuit breaker of one endpoint. */
export interface Breaker {
  /** Returns the current state, for `status`. */
  readonly state: () => State
  /** Whether a new request is allowed. Must have no side effects. */
  readonly admits: () => boolean
  /** Called when a request is sent. The returned function is called once, when that request ends. */
  readonly begin: () => (health: Health) => Effect.Effect<void> | void
}

/** Makes a custom circuit breaker for `endpoint`. */
export type Policy = (endpoint: string) => Breaker

export const make = Effect.fnUntraced(function* (
  endpoint: string,
  options: Options | Policy | false = {}
): Effect.fn.Return<Breaker> {
  if (typeof options === "function") return options(endpoint)
  const clock = yield* Clock.Clock
  const { recovery = Backoff.makeCappedSchedule(Defaults.breaker.delay), threshold = Defaults.breaker.threshold } =
    options || {
      threshold: Infinity
    }
  const backoff = Backoff.make(recovery)
  let failureCount = 0
  let openMs = 0
  let openUntil: number | undefined
  let probeCount = 0

  const allowsRequest = (): boolean => openUntil === undefined || clock.currentTimeMillisUnsafe() >= openUntil

  const closeCircuit = (): void => {
    failureCount = 0
    openUntil = undefined
    backoff.reset()
  }

  const openCircuit = Effect.flatMap(backoff.next, (delayMs = Infinity) => {
    const isFinal = delayMs === Infinity && openUntil !== Infinity
    openMs = delayMs
    openUntil = clock.currentTimeMillisUnsafe() + delayMs
    return isFinal
      ? Effect.logWarning(`${endpoint}: The circuit stays open, because the breaker.recovery schedule has ended`)
      : Effect.void
  })

  const recordHealth: EndRequest = (health) => {
    if (health === "up") return closeCircuit()
    return health === "down" && ++failureCount >= threshold ? openCircuit : undefined
  }

  /** Ignores a request that started before the circuit opened. */
  const endRequest: EndRequest = (health) => (openUntil === undefined ? recordHealth(health) : undefined)

  const endProbe: EndRequest = (health) => {
    probeCount--
    return recordHealth(health)
  }

  const beginRequest: Breaker["begin"] = () => {
    if (openUntil === undefined) return endRequest
    probeCount++
    // Allows one probe for each open period, and not one at a time, because a probe may be a call that runs for minutes.
    openUntil = clock.currentTimeMillisUnsafe() + openMs
    return endProbe
  }

  return {
    state: () => (openUntil === undefined ? "closed" : probeCount > 0 || allowsRequest() ? "half-open" : "open"),
    admits: allowsRequest,
    begin: beginRequest
  }
})
