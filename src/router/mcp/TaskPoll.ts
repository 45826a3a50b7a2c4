/** One poll of a backend's task. The router responds to the input requests that it does not pass to the caller. */
import * as DateTime from "effect/DateTime"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Result from "effect/Result"
import { repairResult } from "../../client/Results.ts"
import { makeLenientCheck } from "../../client/Validation.ts"
import { BoundedMap } from "../../internal/BoundedMap.ts"
import * as Ids from "../../internal/Ids.ts"
import type { InputRequest } from "../../protocol/InputRequest.ts"
import type { JsonObject } from "../../protocol/Json.ts"
import * as McpError from "../../protocol/McpError.ts"
import * as Task from "../../protocol/Task.ts"
import { toFailedState } from "../../server/input/Tasks.ts"

type Response = Effect.Effect<JsonObject, McpError.McpError>

/**
 * Returns the task. A task that cannot continue is returned as failed, and any error is transient. `createdAt` is from
 * the task's creation, because a backend can report another one in each poll.
 */
export type PollTask = (
  taskId: string,
  createdAt: string | undefined,
  sendRequest: (method: string, params: JsonObject) => Response
) => Response

const MAX_HANDLED_REQUESTS = 10_000

const checkTask = makeLenientCheck(Task.Task)

/** `resolveInRouter` returns undefined for an input request that the caller must respond to. */
export const make = (
  backendName: string,
  resolveInRouter: (inputRequest: InputRequest) => Response | undefined
): PollTask => {
  /**
   * The digests of the input requests that the router is resolving or has resolved. Without them a poll would sample
   * again, since a backend may list a request until some time after `tasks/update`.
   */
  const handledRequests = new BoundedMap<string, true>({ maxEntries: MAX_HANDLED_REQUESTS })

  return Effect.fnUntraced(function* (taskId, createdAt, sendRequest) {
    const now = DateTime.formatIso(yield* DateTime.now)
    const failTask = (error: McpError.McpError): Response =>
      Effect.as(Effect.ignore(sendRequest("tasks/cancel", { taskId })), {
        taskId,
        createdAt: now,
        lastUpdatedAt: now,
        ttlMs: null,
        ...toFailedState(McpError.reportAfterStart(error))
      })
    const failWithDetail = (detail: string): Response => failTask(McpError.outcomeUnknown(`${backendName}: ${detail}`))

    const response = yield* Effect.result(sendRequest("tasks/get", { taskId }))
    if (Result.isFailure(response)) {
      const { reason } = response.failure
      return yield* reason._tag === "Peer" && reason.code === McpError.Code.InvalidParams
        ? failWithDetail("The backend no longer has the task")
        : response.failure
    }
    const validation = checkTask(response.success)
    if (Result.isFailure(validation)) return yield* failWithDetail(`The task is invalid (${validation.failure})`)
    const task = validation.success
    if ((task.status === "completed" && !task.result) || (task.status === "failed" && !task.error))
      return yield* failWithDetail(`The task is ${task.status} and has no result or error`)
    if (task.status === "completed") return { ...task, result: task.result && repairResult("tools/call", task.result) }
    if (Task.isFinal(task)) return { ...task, result: undefined }

    const getDigest = (key: string): string => Ids.computeDigest(JSON.stringify([taskId, createdAt, key]))
    const inputRequests = Object.entries(task.inputRequests ?? {})
    const callerRequests = new Map<string, InputRequest>()
    const routerResponses = new Map<string, Response>()
    for (const [key, inputRequest] of inputRequests) {
      const routerResponse = resolveInRouter(inputRequest)
      if (routerResponse === undefined) callerRequests.set(key, inputRequest)
      else if (!handledRequests.has(getDigest(key))) routerResponses.set(key, routerResponse)
    }
    if (callerRequests.size === inputRequests.length) return task
    if (routerResponses.size > 0) {
      const digests = routerResponses.keys().map(getDigest).toArray()
      for (const digest of digests) handledRequests.set(digest, true)
      const failedTask = yield* Effect.matchEffect(Effect.all(Object.fromEntries(routerResponses)), {
        onFailure: failTask,
        onSuccess: (inputResponses) => Effect.as(sendRequest("tasks/update", { taskId, inputResponses }), undefined)
      }).pipe(
        Effect.onExit((exit) =>
          Effect.sync(() => {
            const isDelivered = Exit.isSuccess(exit) && exit.value === undefined
            if (!isDelivered) for (const digest of digests) handledRequests.delete(digest)
          })
        )
      )
      if (failedTask !== undefined) return failedTask
    }
    return callerRequests.size === 0
      ? { ...task, status: "working", inputRequests: undefined }
      : { ...task, inputRequests: Object.fromEntries(callerRequests) }
  })
}
