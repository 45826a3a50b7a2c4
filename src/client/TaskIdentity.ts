/**
 * Distinguishes a task from another task with the same id. A server that numbers its tasks reuses ids after a restart and
 * on each replica, and the other task can belong to another user.
 */
import * as Effect from "effect/Effect"
import type { JsonObject } from "../protocol/Json.ts"
import { Code, quoteText } from "../protocol/McpError.ts"
import type { Call, Send } from "./Call.ts"
import * as ClientError from "./ClientError.ts"

/** UUID versions 4 and 7. Such an id is never reused, so it needs no check. */
const RANDOM_UUID = /[\da-f]{8}-[\da-f]{4}-[47][\da-f]{3}-[89ab][\da-f]{3}-[\da-f]{12}/i
const MIN_UNIQUE_ID_LENGTH = 16

/** Whether `taskId` is short enough to be a counter, for which two replicas can have tasks of the same creation time. */
export const isLocalId = (taskId: unknown): boolean => String(taskId).length < MIN_UNIQUE_ID_LENGTH

/** A server's database can change the format of a timestamp, and round it to milliseconds or to seconds. */
const isSameTime = (a: string, b: string): boolean => {
  const [timeA, timeB] = [Date.parse(a), Date.parse(b)]
  const toleranceMs = timeA % 1000 === 0 || timeB % 1000 === 0 ? 999 : 1
  return a === b || Math.abs(timeA - timeB) <= toleranceMs
}

const makeReusedIdError = (taskId: string, call: Call): ClientError.ClientError =>
  ClientError.fromPeer(call.makeError, {
    code: Code.InvalidParams,
    message: `The server has another task with the id ${quoteText(taskId)}: its createdAt has changed`
  })

/** The `send` of the legacy session in which a call has requested its task. */
const sessionSendsByCall = new WeakMap<Call, Send>()

/**
 * Wraps the `send` of one connection. For a call that has `taskCreatedAt`, a task with another `createdAt` is reported as
 * unknown, and any other task method is sent only after a `tasks/get` has confirmed the task.
 *
 * If `hasSession` is true, the connection's own tasks are not checked. A restart would have ended the session, and the
 * official Rust SDK reports the current time as `createdAt` in each response.
 */
export const withVerification =
  (send: Send, hasSession: boolean = false): Send =>
  (method, params, call) => {
    if (hasSession && params?.task !== undefined) sessionSendsByCall.set(call, send)
    const { taskCreatedAt } = call
    if (taskCreatedAt === undefined || sessionSendsByCall.get(call) === send) return send(method, params, call)
    const taskId = String(params?.taskId)
    if (!method.startsWith("tasks/") || RANDOM_UUID.test(taskId)) return send(method, params, call)
    // A task without `createdAt` is rejected by the validation of the response.
    const isExpectedTask = ({ createdAt }: JsonObject): boolean =>
      typeof createdAt !== "string" || isSameTime(createdAt, taskCreatedAt)
    const getTask = Effect.filterOrFail(send("tasks/get", { taskId }, call), isExpectedTask, () =>
      makeReusedIdError(taskId, call)
    )
    return method === "tasks/get" ? getTask : Effect.andThen(getTask, () => send(method, params, call))
  }
