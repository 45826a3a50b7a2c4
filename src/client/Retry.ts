/**
 * Retries a request only if the retry cannot duplicate a side effect. A policy cannot override that rule: it decides
 * only whether and when to retry a request that is safe to retry.
 */
import * as Clock from "effect/Clock"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import * as Schedule from "effect/Schedule"
import * as Defaults from "../internal/ResilienceDefaults.ts"
import type { JsonObject } from "../protocol/Json.ts"
import * as Mcp from "../protocol/Mcp.ts"
import { type Call, type Send, withRecovery } from "./Call.ts"
import * as ClientError from "./ClientError.ts"

/** The options of the built-in retry policy. */
export interface Options {
  /** The maximum number of retries of one request. @default 4, or no limit if `schedule` is set */
  readonly times?: number | undefined
  /**
   * The delay before each retry. Retries stop when the schedule ends. A longer `Retry-After` takes precedence.
   * @default exponential, from 100 ms
   */
  readonly schedule?: Schedule.Schedule<unknown, ClientError.ClientError> | undefined
  /**
   * Each request adds `ratio` retries to the budget, up to `reserve` retries.
   * @default { ratio: 0.2, reserve: 100 }
   */
  readonly budget?:
    | {
        /** The fraction of a retry that each request adds to the budget. */
        readonly ratio: number
        /** The maximum number of retries in the budget. */
        readonly reserve: number
      }
    | undefined
}

/** A failed request that is safe to retry. */
export interface Failure {
  /** The MCP method of the request. */
  readonly method: string
  /** The error of the last attempt. */
  readonly error: ClientError.ClientError
  /** The number of failed attempts, starting at 1. */
  readonly attempt: number
  /** Whether a replica that has not failed this request is available, to which the next attempt would fail over. */
  readonly hasSpare: boolean
}

/** A custom retry policy. Returns the delay before the next attempt, or undefined to stop. */
export type Policy = (failure: Failure) => Duration.Input | undefined

/** Returns the delay in milliseconds before the next attempt of one request, or undefined to stop. */
type GetRetryDelay = (failure: Failure) => Effect.Effect<number | undefined>

interface RetryDecider {
  readonly onRequest: () => void
  readonly start: Effect.Effect<GetRetryDelay>
}

interface Dependencies {
  /** Whether the tool's annotations allow this `tools/call` to be repeated. */
  readonly isRepeatable: (params: JsonObject | undefined) => Effect.Effect<boolean>
  /** Whether a replica is available that has not failed this request. */
  readonly hasSpare: (call: Call) => boolean
}

const IDEMPOTENT_METHODS: ReadonlySet<string> = new Set([
  ...Object.values(Mcp.listMethod),
  "server/discover",
  "ping",
  "prompts/get",
  "resources/read",
  "resources/directory/read",
  "skills/list",
  "skills/get",
  "completion/complete",
  "tasks/get",
  "tasks/update",
  "tasks/cancel"
])

const DEFAULT_SCHEDULE: NonNullable<Options["schedule"]> = Schedule.jittered(Schedule.exponential(Defaults.retry.delay))

/**
 * Fails over to another replica immediately. After all replicas have failed, follows the schedule within the budget.
 */
const makeBudgetedDecider = ({
  budget = Defaults.retry.budget,
  schedule,
  times = schedule === undefined ? Defaults.retry.times : Infinity
}: Options): RetryDecider => {
  let remainingBudget = budget.reserve
  return {
    onRequest: () => void (remainingBudget = Math.min(budget.reserve, remainingBudget + budget.ratio)),
    start: Effect.map(Schedule.toStep(schedule ?? DEFAULT_SCHEDULE), (step) => {
      let retryCount = 0
      return Effect.fnUntraced(function* ({ error, hasSpare }: Failure) {
        if (hasSpare) return 0
        if (retryCount++ >= times || remainingBudget < 1) return undefined
        const nextStep = yield* Effect.option(step(yield* Clock.currentTimeMillis, error))
        if (Option.isNone(nextStep)) return undefined
        remainingBudget--
        return Duration.toMillis(nextStep.value[1])
      })
    })
  }
}

const makeCustomDecider = (policy: Policy): RetryDecider => ({
  onRequest: () => {},
  start: Effect.succeed((failure) =>
    Effect.sync(() => {
      const delay = policy(failure)
      return delay === undefined ? undefined : Duration.toMillis(delay)
    })
  )
})

export const make = (
  options: Options | Policy | false = {},
  { hasSpare, isRepeatable }: Dependencies
): ((send: Send) => Send) => {
  if (options === false) return (send) => send
  const decider = typeof options === "function" ? makeCustomDecider(options) : makeBudgetedDecider(options)

  const isSafeToRetry = (method: string, params: JsonObject | undefined, call: Call): Effect.Effect<boolean> => {
    // `idempotent` applies to the caller's request, and not to the polls of its task.
    const idempotent = method.startsWith("tasks/") ? undefined : call.options.idempotent
    if (idempotent !== undefined) return Effect.succeed(idempotent)
    return method === "tools/call" ? isRepeatable(params) : Effect.succeed(IDEMPOTENT_METHODS.has(method))
  }

  const retryAfterFailure = Effect.fnUntraced(function* (
    send: Send,
    method: string,
    params: JsonObject | undefined,
    call: Call,
    firstError: ClientError.ClientError
  ) {
    const getRetryDelay = yield* decider.start
    const failedEndpoints = (call.failedEndpoints = new Set())
    let error = firstError
    for (let attempt = 1; ; attempt++) {
      const isTransient = ClientError.isTransient(error)
      if (!isTransient && error.reason._tag !== "Unusable") return yield* error
      if (error.outcome !== "not-run") {
        call.mayHaveRun = true
        if (!(yield* isSafeToRetry(method, params, call))) return yield* error
      }
      if (call.currentEndpoint !== undefined) failedEndpoints.add(call.currentEndpoint)
      const isFailover = hasSpare(call)
      if (!isFailover && !isTransient) return yield* error
      const policyDelayMs = yield* getRetryDelay({ method, error, attempt, hasSpare: isFailover })
      if (policyDelayMs === undefined) return yield* error
      const retryAfterMs = !isFailover && error.reason._tag === "Http" ? (error.reason.retryAfterMs ?? 0) : 0
      const delayMs = Math.max(policyDelayMs, retryAfterMs)
      if (delayMs >= call.deadline.remainingMs) return yield* error
      if (delayMs > 0) yield* Effect.sleep(delayMs)
      if (!isFailover) failedEndpoints.clear()
      const result = yield* Effect.result(Effect.suspend(() => send(method, params, call)))
      if (result._tag === "Success") return result.success
      error = result.failure
    }
  })

  return (send) => {
    const sendWithRetries = withRecovery(send, (error, method, params, call) =>
      retryAfterFailure(send, method, params, call, error)
    )
    return (method, params, call) => {
      decider.onRequest()
      call.failedEndpoints = undefined
      return sendWithRetries(method, params, call)
    }
  }
}
