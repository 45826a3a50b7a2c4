/** Creates durable tasks, and serves the task methods for them. This module is imported on first use. */
import * as Context from "effect/Context"
import * as DateTime from "effect/DateTime"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Layer from "effect/Layer"
import * as Result from "effect/Result"
import * as Schedule from "effect/Schedule"
import * as Scope from "effect/Scope"
import { WorkflowEngine } from "effect/workflow/WorkflowEngine"
import * as Ids from "../../internal/Ids.ts"
import * as Timers from "../../internal/Timers.ts"
import * as InputRequest from "../../protocol/InputRequest.ts"
import * as Json from "../../protocol/Json.ts"
import type { JsonObject } from "../../protocol/Json.ts"
import type * as Mcp from "../../protocol/Mcp.ts"
import * as McpError from "../../protocol/McpError.ts"
import * as Task from "../../protocol/Task.ts"
import * as Workflows from "../../store/durable/Workflows.ts"
import type { SqlLocation } from "../../store/durable/Connection.ts"
import type * as Store from "../../store/Store.ts"
import { StoreError } from "../../store/StoreError.ts"
import { catchAsMcpError, failAfterStart, mapToUnavailable } from "../engine/ErrorMapping.ts"
import { makeInvalidResponseError, type RequestContext } from "../feature/RequestContext.ts"
import { makeTasksRequiredError, makeUnknownTaskError, type TaskMethods } from "../input/Tasks.ts"
import type { Caller } from "../Request.ts"
import { makeResponseDeferred } from "./DurableCall.ts"
import type { Dependencies } from "./DurableTools.ts"
import * as TaskCleanup from "./TaskCleanup.ts"
import * as TaskRecords from "./TaskRecords.ts"
import { cancelTask, register, TaskWorkflow } from "./TaskWorkflow.ts"

/** Lower than `MAX_RECORD_BYTES`, because the record must also hold the result. */
const MAX_CALL_BYTES = 1024 * 1024
/** Half of the interval at which another replica polls for new tasks. */
const FIRST_POLL_DELAY_MS = 125

export interface DurableTasks extends TaskMethods {
  /** Creates a task. Returns it to a client that supports tasks, and otherwise waits for its result. */
  readonly callTool: (
    tool: Mcp.Tool,
    params: Mcp.CallToolParams,
    ctx: RequestContext
  ) => Effect.Effect<JsonObject, McpError.McpError>
  /** Continues the stored tasks, and waits for the database if it is unreachable. */
  readonly resume: Effect.Effect<void>
}

export const make = Effect.fnUntraced(function* (
  dependencies: Dependencies,
  store: Store.Store["Service"],
  location: SqlLocation,
  idPrefix: string
): Effect.fn.Return<DurableTasks, StoreError, Scope.Scope> {
  const { activeWork, settings } = dependencies
  const records = yield* TaskRecords.make(store, dependencies)
  const context = yield* Effect.context<Scope.Scope>()
  const pollIntervalMs = Timers.clampDelay(settings.taskPollInterval)

  const startRunner = Effect.gen(function* () {
    const cipher = yield* location.cipher
    const services = yield* Layer.build(
      Workflows.layer(location, { leaseMs: settings.durableTaskLease, handoverTimeoutMs: settings.shutdownTimeout })
    )
    yield* Effect.provideContext(register(dependencies, records, cipher), services)
    yield* Effect.forkScoped(Effect.provideContext(TaskCleanup.run(dependencies, records), services))
    return { cipher, engine: Context.get(services, WorkflowEngine) }
  })

  // Only success is cached, so the next use retries after an outage.
  const getRunner = yield* Effect.cachedWithTTL(
    Effect.flatMap(Scope.fork(Context.get(context, Scope.Scope)), (scope) =>
      Effect.onError(Scope.provide(startRunner, scope), (cause) => Scope.close(scope, Exit.failCause(cause)))
    ).pipe(
      // Replicas that start together can conflict when they create the tables.
      Effect.catchDefect((defect) => new StoreError({ message: `Cannot start durable tasks: ${String(defect)}` })),
      Effect.retry({ times: 2, schedule: Schedule.jittered(Schedule.spaced(200)) }),
      Effect.setContext(context),
      Effect.uninterruptible
    ),
    (exit) => (Exit.isSuccess(exit) ? Infinity : 0)
  )

  const createTask = Effect.fnUntraced(function* (
    tool: Mcp.Tool,
    params: Mcp.CallToolParams,
    caller: Caller,
    isDetached: boolean
  ) {
    const createdAt = DateTime.formatIso(yield* DateTime.now)
    const taskId = idPrefix + Ids.generate()
    const ttlMs = Number.isFinite(settings.durableTaskTtl) ? settings.durableTaskTtl : null
    const record: TaskRecords.TaskRecord = {
      version: 1,
      task: { taskId, status: "working", createdAt, lastUpdatedAt: createdAt, ttlMs, pollIntervalMs },
      params: { name: params.name, arguments: params.arguments, _meta: params._meta },
      inputSchemaDigest: TaskRecords.computeSchemaDigest(tool),
      caller: TaskRecords.toStoredCaller(caller),
      isDetached
    }
    if (Buffer.byteLength(Json.stringify(record)) > MAX_CALL_BYTES)
      return yield* McpError.invalidArguments(`A durable task's arguments may have at most ${MAX_CALL_BYTES} bytes`)
    const { engine } = yield* mapToUnavailable(getRunner)
    yield* mapToUnavailable(records.create(record))
    yield* catchAsMcpError(
      engine.execute(TaskWorkflow, { executionId: taskId, payload: { taskId }, discard: true }),
      "tools/call"
    ).pipe(Effect.onError(() => Effect.ignore(records.consume(taskId))))
    return record.task
  }, Effect.uninterruptible)

  const loadRecord = (taskId: string): Effect.Effect<TaskRecords.TaskRecord, McpError.McpError> =>
    Effect.flatMap(mapToUnavailable(records.get(taskId)), (record) =>
      record === undefined ? Effect.fail(makeUnknownTaskError(taskId)) : Effect.succeed(record)
    )

  const loadOwnTask = Effect.fnUntraced(function* (taskId: string, caller: Caller) {
    if (!Task.isDeclared(caller.capabilities)) return yield* makeTasksRequiredError()
    // An unknown id must not create a database.
    if (!(yield* location.checkExists)) return yield* makeUnknownTaskError(taskId)
    const record = yield* loadRecord(taskId)
    if (record.caller.principal?.id !== caller.principal?.id) return yield* makeUnknownTaskError(taskId)
    // A provider's tools are unknown at start-up, so their tasks resume on the first request for such a task.
    if (!Task.isFinal(record.task)) yield* mapToUnavailable(getRunner)
    return record.task
  })

  const deliverResponses = Effect.fnUntraced(function* (
    { inputRequests = {}, taskId }: Task.Task,
    responses: JsonObject
  ) {
    const resolvedRequests = Object.entries(inputRequests).filter(([key]) => Object.hasOwn(responses, key))
    for (const [key, { method }] of resolvedRequests) {
      const validation: Result.Result<unknown, string> = InputRequest.validateResponse[method](responses[key])
      if (Result.isFailure(validation)) return yield* makeInvalidResponseError(method, validation.failure)
    }
    if (resolvedRequests.length === 0) return
    const { cipher, engine } = yield* mapToUnavailable(getRunner)
    for (const [key] of resolvedRequests) {
      const responseDeferred = makeResponseDeferred(key)
      yield* engine.deferredDone(responseDeferred, {
        workflowName: TaskWorkflow._tag,
        executionId: taskId,
        deferredName: responseDeferred.name,
        exit: Exit.succeed(cipher.encrypt(Json.stringify(responses[key]), taskId))
      })
    }
    yield* mapToUnavailable(records.resolveInputRequests(taskId, responses))
  })

  /**
   * Waits for the task of a client without tasks, and relays its progress and input requests. It polls, because the task
   * may run on another replica.
   */
  const awaitResult = Effect.fnUntraced(
    function* (taskId: string, ctx: RequestContext) {
      const updated = yield* records.watch(taskId)
      // The first read has no delay, because the task may have been updated before it was watched.
      for (let delayMs = FIRST_POLL_DELAY_MS; ; delayMs *= 1.5) {
        updated.closeUnsafe()
        const { progress, task } = yield* Effect.retry(loadRecord(taskId), {
          while: ({ reason }) => reason._tag === "Unavailable",
          schedule: Schedule.spaced(pollIntervalMs)
        })
        if (task.result !== undefined) {
          const { resultType: _, ...result } = task.result
          return result
        }
        if (task.error !== undefined) return yield* McpError.fromPeer(task.error)
        if (Task.isFinal(task)) return yield* McpError.outcomeUnknown("The task was cancelled")
        if (progress !== undefined) yield* ctx.progress(progress.progress, progress.total, progress.message)
        for (const [key, inputRequest] of Object.entries(task.inputRequests ?? {}))
          yield* deliverResponses(task, { [key]: yield* ctx.requestInput(inputRequest) })
        yield* Effect.timeoutOption(updated.await, Math.min(delayMs, pollIntervalMs))
      }
    },
    Effect.scoped,
    Effect.catchCause(failAfterStart)
  )

  /** Ends the task of a call that waited for it. The client has no task id, so nobody else can read or cancel it. */
  const releaseTask = (taskId: string, exit: Exit.Exit<unknown, unknown>): Effect.Effect<unknown, StoreError> => {
    if (Exit.isSuccess(exit)) return records.consume(taskId)
    // The task outlives a shutdown, and then reports its own outcome.
    return activeWork.draining.isOpen()
      ? records.update(taskId, (record) => ({ ...record, isDetached: true }))
      : Effect.andThen(cancelTask(dependencies, records, taskId), records.consume(taskId))
  }

  return {
    callTool: (tool, params, ctx) => {
      const { caller } = ctx
      if (caller.revision.stateless && Task.isDeclared(caller.capabilities))
        return Effect.map(createTask(tool, params, caller, true), (task) => ({ resultType: "task", ...task }))
      return Effect.acquireUseRelease(
        createTask(tool, params, caller, false),
        ({ taskId }) => awaitResult(taskId, ctx),
        ({ taskId }, exit) => Effect.ignore(releaseTask(taskId, exit), { log: "Warn" })
      )
    },
    resume: Effect.when(getRunner, location.checkExists).pipe(
      Effect.tapError((error) => Effect.logWarning(error.message)),
      Effect.retry(Schedule.spaced("5 seconds")),
      Effect.ignore
    ),
    get: loadOwnTask,
    update: (taskId, responses, caller) =>
      Effect.flatMap(loadOwnTask(taskId, caller), (task) => Effect.as(deliverResponses(task, responses), {})),
    cancel: (taskId, caller) =>
      loadOwnTask(taskId, caller).pipe(
        Effect.andThen(mapToUnavailable(cancelTask(dependencies, records, taskId))),
        Effect.as({})
      )
  }
})
