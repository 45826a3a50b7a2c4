/** Runs a call to its final result: responds to `input_required` results and polls tasks. */
import { hash } from "node:crypto"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Result from "effect/Result"
import * as Schedule from "effect/Schedule"
import * as Schema from "effect/Schema"
import type * as SchemaValidation from "../protocol/SchemaValidation.ts"
import * as Json from "../protocol/Json.ts"
import { quoteText } from "../protocol/McpError.ts"
import * as Task from "../protocol/Task.ts"
import * as InputHandlers from "./InputHandlers.ts"
import type { Call, Send } from "./Call.ts"
import * as ClientError from "./ClientError.ts"
import * as LegacyTasks from "./connection/LegacyTasks.ts"
import * as Validation from "./Validation.ts"

type JsonObject = Json.JsonObject
type RequestEffect<A> = Effect.Effect<A, ClientError.ClientError>

const MAX_ROUND_TRIPS = 100
/** The maximum number of input requests in one round trip, or in one poll of a task. */
const MAX_INPUT_REQUESTS = 100
const MAX_TASK_INPUT_REQUESTS = 10_000
const POLL_MS = { min: 50, default: 500, max: 60_000 }

/** Waits between two polls of a task. A test client overrides `PollSleep`, because a test clock advances only manually. */
export const PollSleep = Context.Reference<(delayMs: number) => Effect.Effect<void>>("narrows/PollSleep", {
  defaultValue: () => Effect.sleep
})

// `InputHandlers` validates the params of each request.
const InputRequests = Schema.Record(
  Schema.String,
  Schema.Struct({ method: Schema.String, params: Schema.optional(Schema.Unknown) })
)

const checkInputRequired = Validation.makeLenientCheck(
  Schema.Struct({ inputRequests: Schema.optional(InputRequests), requestState: Schema.optional(Schema.String) })
)
const checkTask = Validation.makeLenientCheck(Task.Task)

const isComplete = ({ resultType }: JsonObject): boolean => (resultType ?? "complete") === "complete"

const makeResponseError = (call: Call, result: JsonObject, detail: string): ClientError.ClientError =>
  call.makeError({ _tag: "InvalidResponse", result }, "unknown", detail)

const validateResult = <A>(
  check: SchemaValidation.Validate<A>,
  description: string,
  result: JsonObject,
  call: Call
): RequestEffect<A> =>
  Effect.fromResult(
    Result.mapError(check(result), (reason) =>
      makeResponseError(call, result, `The ${description} is invalid (${reason})`)
    )
  )

export const make = (inputContext: InputHandlers.InputContext, send: Send): Send => {
  const handleInputRequests = Effect.fnUntraced(function* (inputRequests: typeof InputRequests.Type, call: Call) {
    const entries = Object.entries(inputRequests)
    if (entries.length > MAX_INPUT_REQUESTS) {
      return yield* makeResponseError(
        call,
        inputRequests,
        `The server sent more than ${MAX_INPUT_REQUESTS} input requests at once`
      )
    }
    // Sequential, because a handler may prompt the user.
    const responses = yield* Effect.forEach(entries, ([key, request]) =>
      Effect.mapBoth(
        call.deadline.pauseIdleTimeout(
          InputHandlers.handleInputRequest(inputContext, call.options.onQuestion, request)
        ),
        {
          onSuccess: (response) => [key, response] as const,
          onFailure: (error) =>
            call.makeError(
              { _tag: "Unanswered", error },
              "answered",
              `The server's input request failed: ${error.message}`
            )
        }
      )
    )
    return Object.fromEntries(responses)
  })

  const pollTask = Effect.fnUntraced(function* (createdTask: Task.Task, call: Call) {
    const { taskId } = createdTask
    // Stores hashes, because the server controls the length of each key.
    const handledKeys = new Set<string>()
    // A task survives server restarts, so transient errors are retried until the call times out.
    const getTask = Effect.retry(
      Effect.suspend(() => send("tasks/get", { taskId }, call)),
      { while: ClientError.isTransient, schedule: Schedule.spaced("1 second") }
    )
    // The creation response may have a final status without the result, so the task is polled at least once.
    let statusMessage: string | undefined
    for (let task = createdTask; ;) {
      if (task.statusMessage && task.statusMessage !== statusMessage)
        yield* call.options.onTaskStatus?.((statusMessage = task.statusMessage)) ?? Effect.void
      const pendingInputRequests = Object.entries(task.inputRequests ?? {}).filter(
        ([key]) => !handledKeys.has(hash("sha256", key))
      )
      if (pendingInputRequests.length > 0) {
        const inputResponses = yield* handleInputRequests(Object.fromEntries(pendingInputRequests), call)
        for (const [key] of pendingInputRequests) handledKeys.add(hash("sha256", key))
        if (handledKeys.size > MAX_TASK_INPUT_REQUESTS) {
          return yield* makeResponseError(
            call,
            task,
            `The task sent more than ${MAX_TASK_INPUT_REQUESTS} input requests`
          )
        }
        yield* send("tasks/update", { taskId, inputResponses }, call)
      } else if (!Task.isFinal(task)) {
        const waitMs = Math.min(Math.max(task.pollIntervalMs ?? POLL_MS.default, POLL_MS.min), POLL_MS.max)
        yield* call.deadline.pauseIdleTimeout(PollSleep.use((sleep) => sleep(waitMs)))
      }
      task = yield* validateResult(checkTask, "task", yield* getTask, call)
      if (Task.isFinal(task)) return task
    }
  })

  const awaitTaskResult = Effect.fnUntraced(function* (createdTask: Task.Task, call: Call) {
    const cancelTask = Effect.suspend(() => send("tasks/cancel", { taskId: createdTask.taskId }, call)).pipe(
      Effect.timeout("2 seconds"),
      Effect.ignore
    )
    const task = yield* Effect.suspend(() => call.options.onTask?.(createdTask) ?? Effect.void).pipe(
      Effect.andThen(pollTask(createdTask, call)),
      // A JSON-RPC error concerns the poll, for example an expired task, so the outcome of the call is unknown.
      Effect.mapError((error) =>
        error.reason._tag === "Peer" ? ClientError.copyWithChanges(error, { outcome: "unknown" }) : error
      ),
      Effect.onError(() => (call.options.task === "await" ? Effect.void : cancelTask))
    )
    if (task.status === "cancelled") return yield* call.makeError("TaskCancelled", "answered", "The task was cancelled")
    if (task.status === "failed" && task.error !== undefined)
      return yield* ClientError.fromPeer(call.makeError, task.error)
    if (task.status === "completed" && task.result !== undefined) return task.result
    return yield* makeResponseError(call, task, `The task is ${task.status} and has no result or error`)
  })

  const completeCall = Effect.fnUntraced(function* (
    method: string,
    params: JsonObject | undefined,
    call: Call,
    firstResult: JsonObject
  ) {
    call.mayHaveRun = true
    let result = firstResult
    for (let roundTrip = 1; result.resultType === "input_required"; roundTrip++) {
      if (call.options.inputRequired === "return") return result
      if (roundTrip > MAX_ROUND_TRIPS)
        return yield* makeResponseError(call, result, `The call needs more than ${MAX_ROUND_TRIPS} round trips`)
      const { inputRequests = {}, requestState } = yield* validateResult(
        checkInputRequired,
        "input_required result",
        result,
        call
      )
      const hasInputRequests = Object.keys(inputRequests).length > 0
      if (!hasInputRequests && requestState === undefined) {
        return yield* makeResponseError(call, result, "The input_required result has no inputRequests or requestState")
      }
      // `requestState` without input requests means "retry", so the delay grows with each round trip.
      if (!hasInputRequests) yield* call.deadline.pauseIdleTimeout(Effect.sleep(Math.min((roundTrip - 1) * 50, 1000)))
      const inputResponses = hasInputRequests ? yield* handleInputRequests(inputRequests, call) : undefined
      result = yield* send(method, { ...params, inputResponses, requestState }, call)
    }
    if (result.resultType === "task") {
      const task = yield* validateResult(checkTask, "task", result, call)
      call.taskEndpointId = call.currentEndpoint?.id
      call.taskCreatedAt = task.createdAt
      return call.options.task === "return" && !LegacyTasks.isAdapted(call)
        ? { ...task, resultType: "task" }
        : yield* awaitTaskResult(task, call)
    }
    if (isComplete(result)) return result
    return yield* makeResponseError(
      call,
      result,
      `The result has the unknown type ${quoteText(Json.stringify(result.resultType))}`
    )
  }, Effect.mapError(ClientError.reportAfterStart))

  return (method, params, call) =>
    Effect.flatMap(
      call.options.task === "await"
        ? Effect.succeed<JsonObject>({ ...params, resultType: "task" })
        : send(method, params, call),
      (result) =>
        isComplete(result)
          ? call.awaitListeners(result)
          : Effect.flatMap(completeCall(method, params, call, result), (finalResult) =>
              call.awaitListeners(finalResult)
            )
    )
}
