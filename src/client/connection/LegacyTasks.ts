/**
 * Adapts the tasks of 2025-11-25 to the format of the newest protocol version, which the rest of the client uses.
 * In 2025-11-25 the caller requests a task. This module requests a task only if the tool's `taskSupport` is "required".
 */
import * as Effect from "effect/Effect"
import * as Predicate from "effect/Predicate"
import * as RequestMeta from "../../protocol/RequestMeta.ts"
import type { JsonObject } from "../../protocol/Json.ts"
import type * as JsonRpc from "../../protocol/JsonRpc.ts"
import type { Call, Send } from "../Call.ts"

const RELATED_TASK_KEY = "io.modelcontextprotocol/related-task"

const getNestedValue = (value: unknown, ...path: ReadonlyArray<string>): unknown =>
  path.reduce((parent, key) => (Predicate.isObject(parent) ? parent[key] : undefined), value)

export const isSupportedByServer = (capabilities: unknown): boolean =>
  getNestedValue(capabilities, "tasks", "requests", "tools", "call") !== undefined

export const isRequiredByTool = (tool: unknown): boolean =>
  getNestedValue(tool, "execution", "taskSupport") === "required"

/** Copies the related-task metadata from an input request to its response, as the specification requires. */
export const withRelatedTask = ({ params }: JsonRpc.Request, response: JsonObject): JsonObject => {
  const task = RequestMeta.getMeta(params)?.[RELATED_TASK_KEY]
  return task === undefined
    ? response
    : { ...response, _meta: { ...RequestMeta.getMeta(response), [RELATED_TASK_KEY]: task } }
}

const upgradeTask = ({ pollInterval, ttl, ...task }: JsonObject): JsonObject => ({
  ...task,
  ttlMs: ttl ?? null,
  pollIntervalMs: pollInterval ?? undefined
})

// Only calls whose task this module requested are adapted. A caller that sets `task` receives unmodified responses.
const adaptedCalls = new WeakSet<Call>()

/** Whether the call's task is a task of 2025-11-25, which only this call can poll. */
export const isAdapted = (call: Call): boolean => adaptedCalls.has(call)

export const make = (send: Send, isRequired: (params: JsonObject | undefined) => Effect.Effect<boolean>): Send => {
  const createTask: Send = (method, params, call) =>
    Effect.map(send(method, { ...params, task: {} }, call), (result) => {
      if (!Predicate.isObject(result.task)) return result
      adaptedCalls.add(call)
      return { ...upgradeTask(result.task), resultType: "task" }
    })

  const pollTask: Send = Effect.fnUntraced(function* (method, params, call) {
    const task = upgradeTask(yield* send(method, params, call))
    if (task.status === "working" || task.status === "cancelled") return task
    // `tasks/result` blocks until the task has ended, and the task's input requests arrive in the meantime.
    return yield* call.deadline.pauseIdleTimeout(send("tasks/result", params, call)).pipe(
      Effect.map((result): JsonObject => ({ ...task, status: "completed", result })),
      Effect.catchReason("ClientError", "Peer", ({ error }) => Effect.succeed({ ...task, status: "failed", error }))
    )
  })

  return (method, params, call) => {
    if (method === "tasks/get" && adaptedCalls.has(call)) return pollTask(method, params, call)
    return method === "tools/call" && params?.task === undefined
      ? Effect.flatMapEager(isRequired(params), (isTask) => (isTask ? createTask : send)(method, params, call))
      : send(method, params, call)
  }
}
