/**
 * Stores tool results in the durable store. A result is compressed and split into records of one maximum size, so a
 * limit on the number of records is a limit in bytes. `CallerQuota.ts` enforces the per-caller limit.
 */
import { promisify } from "node:util"
import { zstdCompress, zstdDecompress } from "node:zlib"
import * as Arr from "effect/Array"
import * as Clock from "effect/Clock"
import * as Effect from "effect/Effect"
import * as Result from "effect/Result"
import * as Schema from "effect/Schema"
import type * as Scope from "effect/Scope"
import type * as OptionGroup from "../../config/OptionGroup.ts"
import { RECORD_BYTES, type Results } from "../../config/Results.ts"
import { BoundedMap } from "../../internal/BoundedMap.ts"
import * as Ids from "../../internal/Ids.ts"
import * as Timers from "../../internal/Timers.ts"
import * as Json from "../../protocol/Json.ts"
import * as InsertBatch from "../../store/durable/InsertBatch.ts"
import * as Store from "../../store/Store.ts"
import { StoreError } from "../../store/StoreError.ts"
import * as CallerQuota from "./CallerQuota.ts"
import * as ResultDocument from "./ResultDocument.ts"

/** The caller that a result belongs to. */
export interface Owner {
  /** Only a caller with the same `id` can read the result. */
  readonly id: string
  /** Callers with the same `account` share `maxCallerBytes` and one query queue. */
  readonly account: string
}

/** A result, with the names of the tools that produced it. */
export interface StoredResult {
  readonly toolNames: ReadonlyArray<string>
  readonly document: ResultDocument.ResultDocument
}

export interface ResultStore {
  /** Stores `result`, and returns its handle. */
  readonly save: (owner: Owner, result: StoredResult) => Effect.Effect<string, StoreError>
  /** Returns undefined if `handle` is unknown, has expired, was evicted or belongs to another owner. */
  readonly load: (owner: Owner, handle: string) => Effect.Effect<StoredResult | undefined, StoreError>
}

// Base64 is applied twice: to fit the chunk into JSON, and to the ciphertext.
const CHUNK_BYTES = Math.floor(RECORD_BYTES * 0.75 * 0.75) - 256

const MAX_CACHED_BYTES = 64 * 1024 * 1024
/** A cached result expires after this long without a read. It bounds how often one result is decoded. */
const CACHE_IDLE_MS = 10_000

const Chunk = Schema.Struct({ chunkCount: Schema.Int, data: Schema.String })

const compress = promisify(zstdCompress)
const decompress = promisify(zstdDecompress)

/** Keys are not encrypted, so they reveal neither the owner nor the handle. */
const getResultKey = (owner: Owner, handle: string): string => Ids.computeDigest(JSON.stringify([owner.id, handle]))

const listChunkKeys = (key: string, chunkCount: number): ReadonlyArray<string> =>
  Arr.makeBy(chunkCount, (index) => `${key}/${index}`)

/** The payload is two lines of JSON: the tool names and the result. */
const encodePayload = ({ document, toolNames }: StoredResult): string =>
  `${JSON.stringify(toolNames)}\n${document.json}`

const decodePayload = (payload: string): StoredResult => {
  const lineEnd = payload.indexOf("\n")
  const json = payload.slice(lineEnd + 1)
  const output = Result.getOrThrow(Json.parse(json, Infinity))
  return {
    toolNames: JSON.parse(payload.slice(0, lineEnd)),
    // The store authenticates its records, so this is the output that `encodePayload` received.
    document: ResultDocument.make(output as ResultDocument.Output, json)
  }
}

export const make = Effect.fnUntraced(function* (
  settings: OptionGroup.Resolved<typeof Results.fields>
): Effect.fn.Return<ResultStore, StoreError, Scope.Scope> {
  const { maxCallerBytes, maxTotalBytes, ttl } = settings
  const store = yield* Store.getOrMake
  const limits = { maxRecords: Math.floor(maxTotalBytes / RECORD_BYTES), whenFull: "evict" } as const
  // A full collection evicts a batch of records, which must not include a chunk of the result that is being written.
  const maxChunkCount = limits.maxRecords - InsertBatch.getMaxSize(limits.maxRecords) + 1
  const chunks = yield* store.collection({ name: "results-v1", schema: Chunk, ...limits })
  const addToQuota = yield* CallerQuota.make(store, settings, limits)
  // Without a cache, reading a result page by page would take quadratic time.
  const cache = new BoundedMap<string, StoredResult>({ clock: yield* Clock.Clock, maxBytes: MAX_CACHED_BYTES })
  yield* Timers.sleepUnref(CACHE_IDLE_MS).pipe(
    Effect.map(() => cache.evictExpired()),
    Effect.forever({ disableYield: true }),
    Effect.forkScoped({ startImmediately: true })
  )

  const saveResult: ResultStore["save"] = Effect.fnUntraced(function* (owner, result) {
    const payload = Buffer.from(encodePayload(result))
    const compressedPayload = yield* Effect.promise(() => compress(payload))
    const chunkCount = Math.ceil(compressedPayload.length / CHUNK_BYTES)
    const bytes = Math.max(payload.length, chunkCount * RECORD_BYTES)
    if (bytes > maxCallerBytes || chunkCount > maxChunkCount) {
      const limitName = bytes > maxCallerBytes ? "maxCallerBytes" : "maxTotalBytes"
      return yield* new StoreError({ message: `The result needs ${bytes} bytes, which exceeds results.${limitName}` })
    }
    const handle = Ids.generate()
    const key = getResultKey(owner, handle)
    yield* Effect.forEach(listChunkKeys(key, chunkCount), (chunkKey, index) => {
      const data = compressedPayload.subarray(index * CHUNK_BYTES, (index + 1) * CHUNK_BYTES).toString("base64")
      // SQLite writes synchronously, so other requests run between two chunks.
      return Effect.andThen(chunks.set(chunkKey, { chunkCount, data }, ttl), Effect.yieldNow)
    })
    // Indexed after it is written, so that a concurrent eviction never misses a chunk.
    const evictedEntries = yield* addToQuota(owner.account, { key, chunkCount }, bytes)
    yield* Effect.forEach(
      evictedEntries.flatMap((entry) => listChunkKeys(entry.key, entry.chunkCount)),
      chunks.delete
    )
    return handle
  }, Effect.uninterruptible)

  const loadResult: ResultStore["load"] = Effect.fnUntraced(function* (owner, handle) {
    const key = getResultKey(owner, handle)
    // The first chunk is the first to expire or be evicted, so it also validates the cached copy.
    const firstChunk = yield* chunks.get(`${key}/0`)
    if (firstChunk === undefined) return undefined
    const cachedResult = cache.renew(key, CACHE_IDLE_MS)
    if (cachedResult !== undefined) return cachedResult
    const allChunks = yield* Effect.forEach(listChunkKeys(key, firstChunk.chunkCount), chunks.get)
    if (!allChunks.every((chunk) => chunk !== undefined)) return undefined
    const compressedPayload = Buffer.concat(allChunks.map(({ data }) => Buffer.from(data, "base64")))
    const payload = yield* Effect.promise(() => decompress(compressedPayload))
    const result = decodePayload(payload.toString())
    // A document holds up to three strings of the payload's length, at up to two bytes for each character.
    cache.set(key, result, 6 * payload.length, CACHE_IDLE_MS)
    return result
  })

  return { save: saveResult, load: loadResult }
})
