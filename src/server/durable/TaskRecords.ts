/** The stored state of durable tasks: the call, its caller, and the task that `tasks/get` returns. */
import * as Clock from "effect/Clock"
import * as Effect from "effect/Effect"
import * as Latch from "effect/Latch"
import * as Schema from "effect/Schema"
import type * as Scope from "effect/Scope"
import * as Struct from "effect/Struct"
import * as Ids from "../../internal/Ids.ts"
import * as Json from "../../protocol/Json.ts"
import type { JsonObject } from "../../protocol/Json.ts"
import * as Mcp from "../../protocol/Mcp.ts"
import * as Revision from "../../protocol/Revision.ts"
import * as Task from "../../protocol/Task.ts"
import type { Store } from "../../store/Store.ts"
import type { StoreError } from "../../store/StoreError.ts"
import type { State } from "../input/Tasks.ts"
import { type Caller, type Request, responseOnlyChannel } from "../Request.ts"
import type { Dependencies } from "./DurableTools.ts"
import * as TaskShares from "./TaskShares.ts"

/** The size limit of a task's arguments, input requests and result together. */
export const MAX_RECORD_BYTES = 4 * 1024 * 1024

const OptionalString = Schema.optional(Schema.String)
const OptionalStrings = Schema.optional(Schema.Array(Schema.String))

const StoredPrincipal = Schema.Struct({
  id: Schema.String,
  scopes: OptionalStrings,
  admin: Schema.optional(Schema.Boolean),
  groups: OptionalStrings,
  email: OptionalString,
  client: Schema.optional(Schema.Struct({ id: Schema.String, name: OptionalString })),
  claims: Schema.optional(Mcp.JsonObject)
})

export const StoredCaller = Schema.Struct({
  via: Schema.String,
  principal: Schema.optional(StoredPrincipal),
  view: OptionalString,
  profile: OptionalString,
  sessionId: OptionalString,
  protocolVersion: Schema.String,
  capabilities: Mcp.ClientCapabilities,
  clientInfo: Schema.optional(Mcp.JsonObject)
})

export const TaskRecord = Schema.Struct({
  version: Schema.Literal(1),
  task: Task.Task,
  params: Mcp.CallToolParams,
  inputSchemaDigest: Schema.String,
  caller: StoredCaller,
  /** Whether the client received the task. Otherwise its call waits for the result. */
  isDetached: Schema.Boolean,
  progress: Schema.optional(
    Schema.Struct({ progress: Schema.Finite, total: Schema.optional(Schema.Finite), message: OptionalString })
  )
})
export type TaskRecord = typeof TaskRecord.Type

/**
 * Each task that may have steps has an entry, so that the cleanup reads no records. Times are in milliseconds since the
 * epoch.
 */
const IndexEntry = Schema.Struct({
  version: Schema.Literal(1),
  createdAt: Schema.String,
  ttlMs: Schema.NullOr(Schema.Finite),
  endedAt: Schema.optional(Schema.Finite)
})

export const computeSchemaDigest = ({ inputSchema }: Mcp.Tool): string =>
  Ids.computeDigest(Json.stringifyCanonical(inputSchema))

/** Omits the HTTP request and the credentials, which do not outlive the call. */
export const toStoredCaller = ({ principal, revision, ...caller }: Caller): TaskRecord["caller"] => ({
  ...Struct.pick(caller, ["via", "view", "profile", "sessionId", "capabilities", "clientInfo"]),
  principal: principal && Struct.pick(principal, ["id", "scopes", "admin", "groups", "email", "client", "claims"]),
  protocolVersion: revision.version
})

/** Rebuilds the call that created the task. */
export const toRequest = ({ caller, params, task }: Pick<TaskRecord, "caller" | "params" | "task">): Request => ({
  id: task.taskId,
  method: "tools/call",
  params,
  caller: {
    via: caller.via,
    http: undefined,
    principal: caller.principal,
    view: caller.view,
    profile: caller.profile,
    sessionId: caller.sessionId,
    revision: Revision.find(caller.protocolVersion) ?? Revision.newest,
    capabilities: caller.capabilities,
    clientInfo: caller.clientInfo,
    logLevel: undefined
  },
  responseChannel: responseOnlyChannel
})

/** Replaces the pending input requests, and sets the status that follows from them. */
export const withInputRequests = (
  record: TaskRecord,
  inputRequests: NonNullable<Task.Task["inputRequests"]>
): TaskRecord => ({
  ...record,
  task:
    Object.keys(inputRequests).length > 0
      ? { ...record.task, status: "input_required", inputRequests }
      : { ...record.task, status: "working", inputRequests: undefined }
})

export interface TaskRecords {
  readonly create: (record: TaskRecord) => Effect.Effect<unknown, StoreError>
  /** Returns undefined if the task does not exist or has expired. */
  readonly get: (taskId: string) => Effect.Effect<TaskRecord | undefined, StoreError>
  /** Returns the new record, or undefined, without a write, if the task is final or `transform` returns undefined. */
  readonly update: (
    taskId: string,
    transform: (record: TaskRecord) => TaskRecord | undefined
  ) => Effect.Effect<TaskRecord | undefined, StoreError>
  /** Returns a latch that opens when this replica updates the task, until the scope closes. A task has one watcher. */
  readonly watch: (taskId: string) => Effect.Effect<Latch.Latch, never, Scope.Scope>
  /** Removes the input requests that are keys of `responses`. */
  readonly resolveInputRequests: (taskId: string, responses: JsonObject) => Effect.Effect<unknown, StoreError>
  /** Stores the final `state`. Returns the new record, or undefined if the task was already final or has expired. */
  readonly finish: (taskId: string, state: State) => Effect.Effect<TaskRecord | undefined, StoreError>
  /** Deletes a task, and returns its record to one of any concurrent callers. An unfinished task outlives its expiry. */
  readonly consume: (taskId: string) => Effect.Effect<TaskRecord | undefined, StoreError>
  /** Lists the tasks that may have steps. */
  readonly listIndex: Effect.Effect<
    ReadonlyArray<{ readonly taskId: string; readonly expiresAt: number; readonly endedAt: number | undefined }>,
    StoreError
  >
  readonly deleteIndexEntry: (taskId: string) => Effect.Effect<void, StoreError>
}

export const make = Effect.fnUntraced(function* (
  store: Store["Service"],
  dependencies: Dependencies
): Effect.fn.Return<TaskRecords, StoreError> {
  const { durableTaskTtl, maxDurableTasks } = dependencies.settings
  const clock = yield* Clock.Clock
  const shares = yield* TaskShares.make(store, "durable-task-shares", dependencies)
  const collection = yield* store.collection({
    name: "durable-tasks",
    schema: TaskRecord,
    maxRecords: maxDurableTasks,
    maxRecordBytes: MAX_RECORD_BYTES
  })

  // `maxDurableTasks` and the cleanup limit the number of entries.
  const index = yield* store.collection({ name: "durable-task-index", schema: IndexEntry, maxRecords: Infinity })

  // Steps are deleted by the current `durableTaskTtl`, so a task created under a longer TTL must expire with its steps.
  const getExpiry = ({ createdAt, ttlMs }: Pick<Task.Task, "createdAt" | "ttlMs">): number =>
    Date.parse(createdAt) + Math.min(ttlMs ?? Infinity, durableTaskTtl)

  const getRecord: TaskRecords["get"] = (taskId) =>
    Effect.map(collection.get(taskId), (record) =>
      record && getExpiry(record.task) > clock.currentTimeMillisUnsafe() ? record : undefined
    )

  const watchers = new Map<string, Latch.Latch>()

  const updateRecord = (taskId: string, transform: (record: TaskRecord) => TaskRecord | undefined, ttlMs?: number) =>
    collection
      .update(
        taskId,
        (record) => {
          const updatedRecord = Task.isFinal(record.task) ? undefined : transform(record)
          const lastUpdatedAt = new Date(clock.currentTimeMillisUnsafe()).toISOString()
          return updatedRecord && { ...updatedRecord, task: { ...updatedRecord.task, lastUpdatedAt } }
        },
        ttlMs
      )
      .pipe(Effect.tap((record) => (record && watchers.get(taskId)?.open) ?? Effect.void))

  return {
    // The cleanup deletes an unfinished task, because its audit record needs the call.
    create: Effect.fnUntraced(function* (record) {
      const { createdAt, taskId, ttlMs } = record.task
      const callerId = record.caller.principal?.id
      yield* shares.reserve(callerId, taskId, durableTaskTtl)
      yield* index.create(taskId, { version: 1, createdAt, ttlMs: ttlMs ?? null }, Infinity).pipe(
        Effect.andThen(collection.create(taskId, record, Infinity)),
        Effect.onError(() => Effect.andThen(Effect.ignore(index.delete(taskId)), shares.release(callerId, taskId)))
      )
    }),
    get: getRecord,
    update: updateRecord,
    watch: (taskId) =>
      Effect.acquireRelease(
        Effect.sync(() => watchers.getOrInsert(taskId, Latch.makeUnsafe())),
        () => Effect.sync(() => watchers.delete(taskId))
      ),
    resolveInputRequests: (taskId, responses) =>
      updateRecord(taskId, (record) => {
        const pendingRequests = Object.entries(record.task.inputRequests ?? {})
        const remainingRequests = pendingRequests.filter(([key]) => !Object.hasOwn(responses, key))
        return remainingRequests.length < pendingRequests.length
          ? withInputRequests(record, Object.fromEntries(remainingRequests))
          : undefined
      }),
    finish: Effect.fnUntraced(function* (taskId, state) {
      const task = (yield* getRecord(taskId))?.task
      if (task === undefined) return undefined
      const endedAt = clock.currentTimeMillisUnsafe()
      const toFinalRecord = (record: TaskRecord): TaskRecord => ({
        ...record,
        progress: undefined,
        task: { ...Struct.omit(record.task, ["statusMessage", "inputRequests"]), ...state }
      })
      const finalRecord = yield* updateRecord(taskId, toFinalRecord, getExpiry(task) - endedAt)
      // After a failure, the steps remain until the task expires.
      yield* Effect.ignore(
        index.update(taskId, (entry) => ({ endedAt, ...entry })),
        { log: "Warn" }
      )
      return finalRecord
    }),
    consume: (taskId) =>
      Effect.tap(collection.consume(taskId), (record) =>
        record === undefined ? Effect.void : shares.release(record.caller.principal?.id, taskId)
      ),
    listIndex: Effect.map(index.list(), (entries) =>
      entries.map(({ key, value }) => ({ taskId: key, expiresAt: getExpiry(value), endedAt: value.endedAt }))
    ),
    deleteIndexEntry: index.delete
  }
})
