/** Sends the task methods for a backend's tasks to its upstream, and rewrites their results. */
import * as Effect from "effect/Effect"
import type { JsonObject } from "../protocol/Json.ts"
import { catchAsMcpError } from "../server/engine/ErrorMapping.ts"
import type { BackendTask, BackendTasks, TaskReference } from "../server/feature/Feature.ts"
import type { RequestContext } from "../server/feature/RequestContext.ts"
import { AWAIT_TASK_METHOD, type Upstream } from "./Upstream.ts"

// The client or `TaskPoll` has validated the task, and `RequestForwarder` has added the `endpoint` of a new task.
const toTask = (result: JsonObject): BackendTask => result as JsonObject & BackendTask

const toParams = ({ createdAt, endpoint, taskId }: TaskReference): JsonObject => ({ taskId, endpoint, createdAt })

export const make = (
  backendName: string,
  upstream: Upstream,
  rewriteResult: (result: JsonObject) => JsonObject
): BackendTasks => {
  const sendRequest = (method: string, params: JsonObject, ctx: RequestContext) =>
    catchAsMcpError(upstream.request(method, params, ctx), method)
  return {
    backendName,
    toTask,
    get: (reference, ctx) =>
      Effect.map(sendRequest("tasks/get", toParams(reference), ctx), (result) => {
        const task = toTask(result)
        return { ...task, result: task.result && rewriteResult(task.result) }
      }),
    update: (reference, inputResponses, ctx) =>
      sendRequest("tasks/update", { ...toParams(reference), inputResponses }, ctx),
    cancel: (reference, ctx) => sendRequest("tasks/cancel", toParams(reference), ctx),
    awaitResult: (task, ctx) =>
      Effect.map(sendRequest(AWAIT_TASK_METHOD, { ...task, _meta: ctx.meta }, ctx), rewriteResult)
  }
}
