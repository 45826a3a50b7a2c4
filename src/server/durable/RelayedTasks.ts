/**
 * Serves the tasks that run on a backend. A stored record maps this server's task id to the backend's, and any replica
 * forwards the task methods, so the task does not depend on a process. This module is imported on first use.
 */
import * as Clock from "effect/Clock"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as FiberMap from "effect/FiberMap"
import * as Schema from "effect/Schema"
import type * as Scope from "effect/Scope"
import * as Struct from "effect/Struct"
import * as Ids from "../../internal/Ids.ts"
import * as Timers from "../../internal/Timers.ts"
import type { JsonObject } from "../../protocol/Json.ts"
import * as Mcp from "../../protocol/Mcp.ts"
import * as McpError from "../../protocol/McpError.ts"
import * as Task from "../../protocol/Task.ts"
import type { Store } from "../../store/Store.ts"
import type { StoreError } from "../../store/StoreError.ts"
import type { Work } from "../engine/ActiveWork.ts"
import { catchAsMcpError, mapToUnavailable } from "../engine/ErrorMapping.ts"
import type { BackendTask, BackendTasks } from "../feature/Feature.ts"
import { makeInlineContext } from "../input/RoundTrips.ts"
import * as Tasks from "../input/Tasks.ts"
import type { Caller } from "../Request.ts"
import type { Dependencies } from "./DurableTools.ts"
import { StoredCaller, toRequest, toStoredCaller } from "./TaskRecords.ts"
import * as TaskShares from "./TaskShares.ts"

/** The longest delay between two background polls. */
const MAX_POLL_INTERVAL_MS = 30_000
/** A record outlives its task by this time, in which one replica cancels the backend's task and reports the expiry. */
const EXPIRY_GRACE_MS = 2 * MAX_POLL_INTERVAL_MS
const CANCEL_TIMEOUT = "2 seconds"

const RelayedTask = Schema.Struct({
  version: Schema.Literal(1),
  /** The task at its creation, or its final state before the `wrapTool` hooks. */
  task: Task.Task,
  params: Mcp.CallToolParams,
  caller: StoredCaller,
  tool: Mcp.Tool,
  backendName: Schema.String,
  backendTask: Schema.Struct({
    taskId: Schema.String,
    endpoint: Schema.String,
    createdAt: Schema.optional(Schema.String)
  })
})
type RelayedTask = typeof RelayedTask.Type

export interface NewTask {
  readonly tool: Mcp.Tool
  readonly params: Mcp.CallToolParams
  readonly caller: Caller
  readonly backendTasks: BackendTasks
  readonly backendTask: BackendTask
}

export interface RelayedTasks extends Tasks.TaskMethods {
  /** Stores a task that a backend has created, and returns the task result for its caller. */
  readonly create: (newTask: NewTask) => Effect.Effect<JsonObject, StoreError>
}

const getExpiry = ({ createdAt, ttlMs }: Task.Task): number => Date.parse(createdAt) + (ttlMs ?? Infinity)

const toExit = ({ error, result }: Tasks.State): Exit.Exit<JsonObject, McpError.McpError> => {
  if (result !== undefined) return Exit.succeed(Struct.omit(result, ["resultType"]))
  return error === undefined ? Exit.interrupt() : Exit.fail(McpError.fromPeer(error))
}

export interface Storage {
  readonly store: Store["Service"]
  /** False if the store's database has not been created. */
  readonly checkExists: Effect.Effect<boolean>
  /** Whether the store's key is secret. Otherwise a record omits the call's arguments and the caller's claims. */
  readonly isConfidential: boolean
}

export const make = Effect.fnUntraced(function* (
  dependencies: Dependencies,
  { checkExists, isConfidential, store }: Storage,
  idPrefix: string
): Effect.fn.Return<RelayedTasks, StoreError, Scope.Scope> {
  const { activeWork, catalog, chain, server, settings } = dependencies
  const clock = yield* Clock.Clock
  const shares = yield* TaskShares.make(store, "relayed-task-shares", dependencies)
  const records = yield* store.collection({
    name: "relayed-tasks",
    schema: RelayedTask,
    maxRecords: settings.maxDurableTasks,
    // The arguments, the tool's definition and the result each arrived in one message.
    maxRecordBytes: 3 * settings.maxMessageBytes
  })
  const monitors = yield* FiberMap.make<string>()
  const forkMonitor = yield* FiberMap.runtime(monitors)()
  let monitorCount = 0

  const makeContext = (record: RelayedTask, caller: Caller) => makeInlineContext({ ...toRequest(record), caller })
  const getTimestamp = (): string => new Date(clock.currentTimeMillisUnsafe()).toISOString()

  /** Looks the tool up for each request, so that the current config, policy and credentials apply. */
  const resolveBackend = ({ backendName, params }: Pick<RelayedTask, "backendName" | "params">, caller: Caller) =>
    catchAsMcpError(
      Effect.suspend(() => catalog.resolve("tools", params.name, caller)),
      "tasks/get"
    ).pipe(
      Effect.flatMap((tool) =>
        tool?.backendTasks?.backendName === backendName
          ? Effect.succeed(tool.backendTasks)
          : McpError.unavailable(`${backendName}: The tool ${McpError.quoteText(params.name)} is not available`)
      )
    )

  /** Runs for each read, because the result budget may store a result for a shorter time than the task. */
  const applyHooks = (record: RelayedTask, caller: Caller): Effect.Effect<Task.Task> => {
    const { task, tool } = record
    if (chain.wrapTool === undefined || task.status === "cancelled") return Effect.succeed(task)
    const response = chain.wrapTool(tool, toExit(task), makeContext(record, caller), server)
    return catchAsMcpError(response, "tools/call").pipe(
      Effect.match({ onSuccess: Tasks.toCompletedState, onFailure: Tasks.toFailedState }),
      Effect.map((state) => ({ ...Struct.omit(task, ["statusMessage", "result", "error"]), ...state }))
    )
  }

  /** Stores the final `state`, and returns the final task. Of concurrent callers, only the writer calls `taskEnded`. */
  const finishTask = Effect.fnUntraced(function* (taskId: string, state: Tasks.State, caller: Caller) {
    const finalRecord = yield* mapToUnavailable(
      records.update(taskId, (record) =>
        Task.isFinal(record.task)
          ? undefined
          : { ...record, task: { ...record.task, ...state, lastUpdatedAt: getTimestamp() } }
      )
    )
    const record = finalRecord ?? (yield* mapToUnavailable(records.get(taskId)))
    if (record === undefined) return yield* Tasks.makeUnknownTaskError(taskId)
    const task = yield* applyHooks(record, caller)
    if (finalRecord !== undefined)
      yield* chain.taskEnded({ request: toRequest(record), task, exit: toExit(task) }, server)
    return task
  }, Effect.uninterruptible)

  /** Limits a backend's TTL to `durableTaskTtl`. Null is unlimited. */
  const limitTtl = ({ ttlMs }: Pick<Task.Task, "ttlMs">): number | null => {
    const limitedTtlMs = Math.max(0, Math.min(ttlMs ?? Infinity, settings.durableTaskTtl))
    return Number.isFinite(limitedTtlMs) ? limitedTtlMs : null
  }

  /** Stores `ttlMs` if it is longer than the record's, since a backend may extend a TTL. Returns the record's task. */
  const extendTtl = Effect.fnUntraced(function* ({ caller, task }: RelayedTask, ttlMs: number | null) {
    const expiry = getExpiry({ ...task, ttlMs })
    if (expiry <= getExpiry(task)) return task
    const recordTtlMs = expiry + EXPIRY_GRACE_MS - clock.currentTimeMillisUnsafe()
    const extendedRecord = yield* records.update(
      task.taskId,
      (record) => (expiry <= getExpiry(record.task) ? undefined : { ...record, task: { ...record.task, ttlMs } }),
      recordTtlMs
    )
    if (extendedRecord !== undefined) yield* shares.renew(caller.principal?.id, task.taskId, recordTtlMs)
    return { ...task, ttlMs }
  }, mapToUnavailable)

  const pollTask = Effect.fnUntraced(function* (record: RelayedTask, caller: Caller) {
    if (Task.isFinal(record.task)) return yield* applyHooks(record, caller)
    const backend = yield* resolveBackend(record, caller)
    const task = yield* backend.get(record.backendTask, makeContext(record, caller))
    const storedTask = yield* extendTtl(record, limitTtl(task))
    const { status, statusMessage } = task
    if (!Task.isFinal(task))
      return { ...storedTask, ...Struct.pick(task, ["inputRequests", "lastUpdatedAt"]), status, statusMessage }
    const state =
      task.result === undefined ? { status, statusMessage, error: task.error } : Tasks.toCompletedState(task.result)
    return yield* finishTask(record.task.taskId, state, caller)
  })

  /**
   * Polls until the task ends, so that its end is reported and its result is stored although no client polls. A
   * revocation or the task's expiry cancels the backend's task, and a shutdown does not.
   */
  const startMonitor = (initialRecord: RelayedTask, caller: Caller, initialBackend?: BackendTasks): void => {
    const { backendName, backendTask, task } = initialRecord
    const { taskId } = task
    if (FiberMap.hasUnsafe(monitors, taskId) || monitorCount >= settings.maxTasks) return
    // The arguments are not held in memory.
    const params = { name: initialRecord.params.name }
    const request = { ...toRequest({ ...initialRecord, params }), caller }
    let backend = initialBackend

    const abortTask = Effect.fnUntraced(function* (error: McpError.McpError) {
      const state = Tasks.toFailedState(McpError.reportAfterStart(error))
      yield* Effect.ignore(finishTask(taskId, state, caller), { log: "Warn" })
      // `backend` is from an earlier lookup, because a revoked caller cannot look the tool up.
      const cancellation = backend?.cancel(backendTask, makeInlineContext(request)) ?? Effect.void
      yield* Effect.ignore(Effect.timeout(cancellation, CANCEL_TIMEOUT), { log: "Warn" })
    })

    let expiry = getExpiry(task)
    const checkEnded = Effect.gen(function* () {
      const record = yield* records.get(taskId)
      if (record === undefined || Task.isFinal(record.task)) return true
      // Another poll may have extended the TTL, and this one may fail.
      expiry = getExpiry(record.task)
      const polledTask = yield* pollTask(record, caller)
      expiry = getExpiry(polledTask)
      return Task.isFinal(polledTask)
    }).pipe(Effect.orElseSucceed(() => false))

    const pollUntilEnded = Effect.gen(function* () {
      let delayMs = Math.min(task.pollIntervalMs ?? Infinity, MAX_POLL_INTERVAL_MS)
      do {
        backend = yield* Effect.orElseSucceed(resolveBackend({ backendName, params }, caller), () => backend)
        const remainingMs = expiry - clock.currentTimeMillisUnsafe()
        if (remainingMs <= 0) return yield* abortTask(McpError.outcomeUnknown("The task has expired"))
        yield* Timers.sleepUnref(Math.min(delayMs, remainingMs))
        delayMs = Math.min(delayMs * 1.5 + 1, MAX_POLL_INTERVAL_MS)
      } while (!(yield* checkEnded))
    })

    const work: Work = {
      sessionId: undefined,
      request,
      stop: (error = McpError.outcomeUnknown("The task was stopped")) => {
        // The token of a long task expires in the normal course, which is not a revocation.
        const isTokenExpired = (caller.principal?.expiresAt ?? Infinity) <= clock.currentTimeMillisUnsafe()
        const keepsTask = isTokenExpired && catalog.isVisible(caller, "tools", params.name)
        if (activeWork.passiveWork.delete(work)) forkMonitor(taskId, keepsTask ? Effect.void : abortTask(error))
      }
    }
    monitorCount++
    activeWork.passiveWork.add(work)
    forkMonitor(taskId, pollUntilEnded).addObserver(() => {
      monitorCount--
      activeWork.passiveWork.delete(work)
    })
  }

  const loadOwnTask = Effect.fnUntraced(function* (taskId: string, caller: Caller) {
    if (!Task.isDeclared(caller.capabilities)) return yield* Tasks.makeTasksRequiredError()
    // An unknown id must not create a database.
    const record = (yield* checkExists) ? yield* mapToUnavailable(records.get(taskId)) : undefined
    if (
      record === undefined ||
      getExpiry(record.task) <= clock.currentTimeMillisUnsafe() ||
      record.caller.principal?.id !== caller.principal?.id ||
      // The tool's name and its rules depend on the URL.
      record.caller.view !== caller.view ||
      record.caller.profile !== caller.profile
    )
      return yield* Tasks.makeUnknownTaskError(taskId)
    // Rules match the tool's aliases, which are known only after a lookup has waited for its backend.
    yield* Effect.ignore(resolveBackend(record, caller))
    if (!catalog.isVisible(caller, "tools", record.params.name)) return yield* Tasks.makeUnknownTaskError(taskId)
    // A poll needs the caller's credentials, so after a restart the monitor resumes with the caller's next request.
    if (!Task.isFinal(record.task)) startMonitor(record, caller)
    return record
  })

  return {
    create: Effect.fnUntraced(function* ({ backendTask, backendTasks, caller, params, tool }) {
      const { principal } = caller
      const taskId = idPrefix + Ids.generate()
      const createdAt = getTimestamp()
      const ttlMs = limitTtl(backendTask)
      const record: RelayedTask = {
        version: 1,
        task: {
          taskId,
          status: "working",
          createdAt,
          lastUpdatedAt: createdAt,
          ttlMs,
          pollIntervalMs: Timers.clampDelay(Math.max(backendTask.pollIntervalMs ?? 0, settings.taskPollInterval))
        },
        params: isConfidential ? Struct.pick(params, ["name", "arguments", "_meta"]) : { name: params.name },
        caller: toStoredCaller(isConfidential ? caller : { ...caller, principal: principal && { id: principal.id } }),
        tool,
        backendName: backendTasks.backendName,
        backendTask: Struct.pick(backendTask, ["taskId", "endpoint", "createdAt"])
      }
      const callerId = principal?.id
      const recordTtlMs = (ttlMs ?? Infinity) + EXPIRY_GRACE_MS
      yield* shares.reserve(callerId, taskId, recordTtlMs)
      yield* Effect.onError(records.create(taskId, record, recordTtlMs), () => shares.release(callerId, taskId))
      startMonitor(record, caller, backendTasks)
      return { resultType: "task", ...record.task }
    }, Effect.uninterruptible),
    get: (taskId, caller) =>
      Effect.flatMap(loadOwnTask(taskId, caller), (record) =>
        // A client may abandon a task after an error, and the task outlives an outage of its backend.
        Effect.catch(pollTask(record, caller), ({ message }) =>
          Effect.succeed({ ...record.task, statusMessage: message })
        )
      ),
    update: Effect.fnUntraced(function* (taskId, responses, caller) {
      const record = yield* loadOwnTask(taskId, caller)
      if (Task.isFinal(record.task)) return {}
      yield* (yield* resolveBackend(record, caller)).update(record.backendTask, responses, makeContext(record, caller))
      return {}
    }),
    cancel: Effect.fnUntraced(function* (taskId, caller) {
      const record = yield* loadOwnTask(taskId, caller)
      if (Task.isFinal(record.task)) return {}
      yield* (yield* resolveBackend(record, caller)).cancel(record.backendTask, makeContext(record, caller))
      // Cancellation is cooperative: the task may have completed, or may still complete, so its backend decides its state.
      yield* Effect.ignore(pollTask(record, caller))
      return {}
    })
  }
})
