import * as Context from "effect/Context"
import type * as Effect from "effect/Effect"
import type { StoreError } from "../StoreError.ts"

/** A record as a database holds it. `value` is ciphertext with a random nonce, so it also identifies one write. */
export interface StoredRecord {
  readonly key: string
  readonly value: string
  /** In milliseconds since the epoch. */
  readonly expiresAt: number
}

/**
 * The database behind `Store`. Collection names, keys and values are printable ASCII. Reads include expired records,
 * because expiry, limits and encryption are implemented once, in `Collection.ts`.
 */
export class RecordStore extends Context.Service<
  RecordStore,
  {
    readonly get: (collection: string, key: string) => Effect.Effect<StoredRecord | undefined, StoreError>
    /** Returns the records whose keys start with `prefix`, in key order. */
    readonly list: (collection: string, prefix: string) => Effect.Effect<ReadonlyArray<StoredRecord>, StoreError>
    /** Like `list`, in any order, for the records that expire after `time`. It reads no record that expires earlier. */
    readonly listExpiringAfter: (
      collection: string,
      prefix: string,
      time: number
    ) => Effect.Effect<ReadonlyArray<StoredRecord>, StoreError>
    /** Returns the number of records whose keys start with `prefix`. */
    readonly count: (collection: string, prefix: string) => Effect.Effect<number, StoreError>
    /** Writes `record` if the stored value is `expected`, where undefined means no record. Returns true on a write. */
    readonly compareAndSet: (
      collection: string,
      record: StoredRecord,
      expected: string | undefined
    ) => Effect.Effect<boolean, StoreError>
    /** Deletes a record if its value is `expected`. Returns whether the record was deleted. */
    readonly compareAndDelete: (collection: string, key: string, expected: string) => Effect.Effect<boolean, StoreError>
    /** Deletes the records that expire at or before `now`. */
    readonly deleteExpired: (collection: string, now: number) => Effect.Effect<void, StoreError>
    /** Deletes the `count` records that expire first. */
    readonly evict: (collection: string, count: number) => Effect.Effect<void, StoreError>
  }
>()("narrows/RecordStore") {}
