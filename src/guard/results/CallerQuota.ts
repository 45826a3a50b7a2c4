/**
 * Enforces `maxCallerBytes` with a constant number of small records for each stored result.
 *
 * An account's results occupy consecutive byte ranges of a log, and those that start in its last `maxCallerBytes` are
 * retained. They all have one TTL, so an expired result in that window never displaces a live one. A cursor assigns the
 * ranges, and each segment of the log lists the results that start in it.
 */
import * as Effect from "effect/Effect"
import * as Schema from "effect/Schema"
import type * as OptionGroup from "../../config/OptionGroup.ts"
import { RECORD_BYTES, type Results } from "../../config/Results.ts"
import * as Ids from "../../internal/Ids.ts"
import type * as Store from "../../store/Store.ts"
import type { StoreError } from "../../store/StoreError.ts"

/** Part of the stored format. A result counts as at least `RECORD_BYTES`, so a segment has at most 32 entries. */
const SEGMENT_BYTES = 32 * RECORD_BYTES

/** The results that start before `startOffset` have been evicted. */
const Cursor = Schema.Struct({ startOffset: Schema.Int, endOffset: Schema.Int })

const SegmentEntry = Schema.Struct({ key: Schema.String, chunkCount: Schema.Int, offset: Schema.Int })

/** Identifies the records of one stored result. */
export type ResultLocation = Omit<typeof SegmentEntry.Type, "offset">

/** Counts a result of `bytes` against `account`, and returns the results that the caller of this function must delete. */
export type AddResult = (
  account: string,
  location: ResultLocation,
  bytes: number
) => Effect.Effect<ReadonlyArray<ResultLocation>, StoreError>

const getSegmentIndex = (offset: number): number => Math.floor(offset / SEGMENT_BYTES)

export const make = Effect.fnUntraced(function* (
  store: Store.Store["Service"],
  { maxCallerBytes, ttl }: OptionGroup.Resolved<typeof Results.fields>,
  limits: Pick<Store.CollectionOptions<unknown>, "maxRecords" | "whenFull">
): Effect.fn.Return<AddResult, StoreError> {
  const cursors = yield* store.collection({ name: "result-cursors-v1", schema: Cursor, ...limits })
  const segments = yield* store.collection({ name: "result-indexes-v1", schema: Schema.Array(SegmentEntry), ...limits })

  /** Applies `transform` to the record at `key`, or to `initialValue` if there is none. Returns the new value. */
  const upsertRecord = Effect.fnUntraced(function* <A>(
    collection: Store.Collection<A>,
    key: string,
    initialValue: A,
    transform: (value: A) => A
  ) {
    while (true) {
      const updatedValue = yield* collection.update(key, transform, ttl)
      if (updatedValue !== undefined) return updatedValue
      const createdValue = transform(initialValue)
      if (yield* collection.create(key, createdValue, ttl)) return createdValue
    }
  })

  /** Returns the results that start in a range of the log, and deletes the segments that end in it. */
  const evictRange = Effect.fnUntraced(function* (accountKey: string, startOffset: number, endOffset: number) {
    const locations: Array<ResultLocation> = []
    for (let index = getSegmentIndex(startOffset); index * SEGMENT_BYTES < endOffset; index++) {
      const key = `${accountKey}/${index}`
      const isLastUse = index < getSegmentIndex(endOffset)
      const entries = (yield* isLastUse ? segments.consume(key) : segments.get(key)) ?? []
      // A concurrent eviction of an earlier range may find the segment deleted, so its results are included too.
      locations.push(...entries.filter(({ offset }) => isLastUse || (offset >= startOffset && offset < endOffset)))
    }
    return locations
  })

  return Effect.fnUntraced(function* (account, location, bytes) {
    const accountKey = Ids.computeDigest(account)
    let previousStartOffset = 0
    const { endOffset, startOffset } = yield* upsertRecord(
      cursors,
      accountKey,
      { startOffset: 0, endOffset: 0 },
      (cursor) => {
        previousStartOffset = cursor.startOffset
        const nextEndOffset = cursor.endOffset + bytes
        return { startOffset: Math.max(cursor.startOffset, nextEndOffset - maxCallerBytes), endOffset: nextEndOffset }
      }
    )
    const offset = endOffset - bytes
    yield* upsertRecord(segments, `${accountKey}/${getSegmentIndex(offset)}`, [], (entries) => [
      ...entries,
      { ...location, offset }
    ])
    const evictedLocations = yield* evictRange(accountKey, previousStartOffset, startOffset)
    // A concurrent call may have evicted this result's range before its entry was written.
    const isEvicted = ((yield* cursors.get(accountKey))?.startOffset ?? 0) > offset
    return isEvicted ? [...evictedLocations, location] : evictedLocations
  })
})
