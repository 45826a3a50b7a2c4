/** Limits each caller to a share of `maxDurableTasks`, so that one caller cannot exhaust it. */
import * as Effect from "effect/Effect"
import * as Schema from "effect/Schema"
import * as Semaphore from "effect/Semaphore"
import { BoundedMap } from "../../internal/BoundedMap.ts"
import * as Ids from "../../internal/Ids.ts"
import * as InsertBatch from "../../store/durable/InsertBatch.ts"
import type { Store } from "../../store/Store.ts"
import { StoreError } from "../../store/StoreError.ts"
import type { Dependencies } from "./DurableTools.ts"

const SHARE_COUNT = 10
const MAX_TRACKED_CALLERS = 10_000

/** `callerId` is undefined for an anonymous caller. */
export interface TaskShares {
  /** Counts a task for `ttlMs`, or fails if the caller's share is full. Each further replica can exceed it by 1%. */
  readonly reserve: (callerId: string | undefined, taskId: string, ttlMs: number) => Effect.Effect<void, StoreError>
  /** Counts a reserved task for `ttlMs` from now. */
  readonly renew: (callerId: string | undefined, taskId: string, ttlMs: number) => Effect.Effect<void, StoreError>
  readonly release: (callerId: string | undefined, taskId: string) => Effect.Effect<void>
}

const getKeyPrefix = (callerId: string | undefined): string => `${Ids.computeDigest(JSON.stringify([callerId]))} `

/** Opens the collection `name`, which has one entry for each task of a server with authentication. */
export const make = Effect.fnUntraced(function* (
  store: Store["Service"],
  name: string,
  { server, settings }: Pick<Dependencies, "server" | "settings">
): Effect.fn.Return<TaskShares, StoreError> {
  const maxTasks = Math.ceil(settings.maxDurableTasks / SHARE_COUNT)
  const schema = Schema.Struct({ version: Schema.Literal(1) })
  // The collection of the tasks limits the number of entries.
  const entries = yield* store.collection({ name, schema, maxRecords: Infinity })
  /** The number of tasks that the last count of each caller still admits. */
  const admittedCounts = new BoundedMap<string, number>({ maxEntries: MAX_TRACKED_CALLERS })
  const reserveLock = Semaphore.makeUnsafe(1)
  return {
    reserve: Effect.fnUntraced(function* (callerId, taskId, ttlMs) {
      if (callerId === undefined && !server.hasAuthentication()) return
      const keyPrefix = getKeyPrefix(callerId)
      const admittedCount =
        admittedCounts.get(keyPrefix) || InsertBatch.getSize(yield* entries.count(keyPrefix), maxTasks)
      if (admittedCount === 0)
        return yield* new StoreError({
          message: `The caller has reached its limit of ${maxTasks} stored tasks, a tenth of maxDurableTasks`
        })
      admittedCounts.set(keyPrefix, admittedCount - 1)
      yield* entries.create(keyPrefix + taskId, { version: 1 }, ttlMs)
    }, reserveLock.withPermits(1)),
    renew: (callerId, taskId, ttlMs) =>
      Effect.asVoid(entries.update(getKeyPrefix(callerId) + taskId, (entry) => entry, ttlMs)),
    release: (callerId, taskId) => Effect.ignore(entries.delete(getKeyPrefix(callerId) + taskId), { log: "Warn" })
  }
})
