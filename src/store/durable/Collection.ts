/** A typed collection on a `RecordStore`. It adds encryption, expiry, limits and atomic updates. */
import type { NonEmptyReadonlyArray } from "effect/Array"
import * as Clock from "effect/Clock"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Result from "effect/Result"
import * as Schema from "effect/Schema"
import * as Semaphore from "effect/Semaphore"
import * as Json from "../../protocol/Json.ts"
import * as Cipher from "../Cipher.ts"
import type { Key } from "../Cipher.ts"
import { StoreError } from "../StoreError.ts"
import * as InsertBatch from "./InsertBatch.ts"
import type { RecordStore, StoredRecord } from "./RecordStore.ts"

/** The definition of a collection. */
export interface Options<A> {
  /** Identifies the collection among those of one server. */
  readonly name: string
  /** Validates each value that is read. Values are stored as JSON, and are not transformed. */
  readonly schema: Schema.Codec<A>
  /** The maximum number of records. Each further replica can exceed it by 1%, or by one record. */
  readonly maxRecords: number
  /** The maximum size of one value as JSON. @default 65536 */
  readonly maxRecordBytes?: number | undefined
  /** Whether an insert into a full collection fails, or evicts the 1% that expire first. @default "reject" */
  readonly whenFull?: "reject" | "evict" | undefined
}

/** A record that has not expired. */
export interface Entry<A> {
  /** The record's key. */
  readonly key: string
  /** The decrypted value. */
  readonly value: A
  /** In milliseconds since the epoch. */
  readonly expiresAt: number
}

/**
 * Encrypted records by key. Each operation on one key is atomic across replicas, and an expired record does not exist.
 * Keys are not encrypted, and may have 1,024 characters after percent-encoding. A `ttl` may be `Infinity`.
 */
export interface Collection<A> {
  /** Returns the value of `key`, or undefined if there is no record. */
  readonly get: (key: string) => Effect.Effect<A | undefined, StoreError>
  /**
   * Returns the records whose keys start with `prefix`, or all records. With `expiresAfter`, in milliseconds since the
   * epoch, it reads only the records that expire later, in any order.
   */
  readonly list: (prefix?: string, expiresAfter?: number) => Effect.Effect<ReadonlyArray<Entry<A>>, StoreError>
  /** Returns the number of records whose keys start with `prefix`, without reading them. */
  readonly count: (prefix: string) => Effect.Effect<number, StoreError>
  /** Creates or replaces a record. */
  readonly set: (key: string, value: A, ttl: Duration.Input) => Effect.Effect<void, StoreError>
  /** Creates a record unless it exists. Returns whether the record was created. */
  readonly create: (key: string, value: A, ttl: Duration.Input) => Effect.Effect<boolean, StoreError>
  /**
   * Replaces an existing value with the result of `transform`, and returns that result. Returns undefined and writes
   * nothing if there is no record, or if `transform` returns undefined. `transform` runs again after a conflicting
   * write. Without `ttl`, the record keeps its expiry.
   */
  readonly update: (
    key: string,
    transform: (value: A) => A | undefined,
    ttl?: Duration.Input
  ) => Effect.Effect<A | undefined, StoreError>
  /** Deletes a record that satisfies `predicate`, and returns its value to exactly one of any concurrent callers. */
  readonly consume: (key: string, predicate?: (value: A) => boolean) => Effect.Effect<A | undefined, StoreError>
  /** Deletes a record, if it exists. */
  readonly delete: (key: string) => Effect.Effect<void, StoreError>
}

/** An open database, with the keys of its records. The first key encrypts, and all decrypt. */
export interface Database {
  readonly records: RecordStore["Service"]
  readonly keys: NonEmptyReadonlyArray<Key>
}

const MAX_KEY_LENGTH = 1024
/** Inserts delete the expired records at most this often, unless they need a count. */
const CLEANUP_INTERVAL_MS = 1000

/** Percent-encoding yields ASCII, which every database compares in the same way, and it preserves prefixes. */
const encodeKey = (key: string): string | undefined => {
  const encodedKey = key.isWellFormed() ? encodeURIComponent(key) : undefined
  return encodedKey !== undefined && encodedKey.length <= MAX_KEY_LENGTH ? encodedKey : undefined
}

const getExpiry = (now: number, ttl: Duration.Input): number =>
  Math.min(Math.ceil(now + Duration.toMillis(ttl)), Number.MAX_SAFE_INTEGER)

/** The outcome of one attempt: a new value, a deletion or no write, and the result for the caller. */
interface Decision<A, B> {
  readonly write?: { readonly value: A; readonly expiresAt: number } | "delete"
  readonly result: B
}

/** `namespace` separates the collections of servers that share a database. */
export const make = <A>(
  getDatabase: Effect.Effect<Database, StoreError>,
  namespace: string,
  { maxRecordBytes = 64 * 1024, maxRecords, name, schema, whenFull = "reject" }: Options<A>
): Collection<A> => {
  const collection = [namespace, name].map(encodeURIComponent).join("/")
  const isValid = Schema.is(schema)
  const insertLock = Semaphore.makeUnsafe(1)
  const failWithReason = (reason: string): Effect.Effect<never, StoreError> =>
    Effect.fail(new StoreError({ message: `The store's collection "${name}" ${reason}` }))

  // A record whose key or expiry is changed in the database fails to decrypt.
  const getAssociatedData = (key: string, expiresAt: number): string => `${collection} ${key} ${expiresAt}`

  const decodeRecord = ({ keys }: Database, record: StoredRecord): Effect.Effect<A, StoreError> => {
    const keyId = Cipher.getKeyId(record.value)
    const key = keys.find(({ id }) => id === keyId)
    if (key === undefined) return failWithReason("has a record that was encrypted with a key that is not in store.key")
    const text = Cipher.decrypt(key, record.value, getAssociatedData(record.key, record.expiresAt))
    const value = text === undefined ? undefined : Result.getOrUndefined(Json.parse(text, Infinity))
    return value !== undefined && isValid(value) ? Effect.succeed(value) : failWithReason("has a malformed record")
  }

  /** The number of inserts that the last count still admits. */
  let admittedInserts = 0
  let nextCleanupTime = 0

  /** Returns the number of inserts that fit, after evicting records if necessary. */
  const admitInserts = Effect.fnUntraced(function* ({ records }: Database) {
    const recordCount = yield* records.count(collection, "")
    if (recordCount < maxRecords) return InsertBatch.getSize(recordCount, maxRecords)
    if (whenFull === "reject") return yield* failWithReason(`has reached its limit of ${maxRecords} records`)
    const batchSize = InsertBatch.getMaxSize(maxRecords)
    yield* records.evict(collection, recordCount - maxRecords + batchSize)
    return batchSize
  })

  /** `expiredValue` is the value of an expired record that `record` replaces. */
  const insertRecord = Effect.fnUntraced(function* (
    database: Database,
    record: StoredRecord,
    now: number,
    expiredValue?: string
  ) {
    if (admittedInserts <= 0 || now >= nextCleanupTime) {
      yield* database.records.deleteExpired(collection, now)
      nextCleanupTime = now + CLEANUP_INTERVAL_MS
    }
    if (admittedInserts <= 0) admittedInserts = yield* admitInserts(database)
    admittedInserts--
    return yield* database.records.compareAndSet(collection, record, expiredValue)
  }, insertLock.withPermits(1))

  /** Reads the record at `key`, and applies the result of `decideWrite`. Retries after a conflicting write. */
  const runTransaction = Effect.fnUntraced(function* <B>(
    key: string,
    decideWrite: (
      currentRecord: { readonly read: Effect.Effect<A, StoreError>; readonly expiresAt: number } | undefined,
      now: number
    ) => Effect.Effect<Decision<A, B>, StoreError>
  ): Effect.fn.Return<B, StoreError> {
    const database = yield* getDatabase
    const { keys, records } = database
    const encodedKey = encodeKey(key)
    while (true) {
      const storedRecord = encodedKey === undefined ? undefined : yield* records.get(collection, encodedKey)
      const now = yield* Clock.currentTimeMillis
      const liveRecord = storedRecord !== undefined && storedRecord.expiresAt > now ? storedRecord : undefined
      const currentRecord = liveRecord && {
        read: Effect.suspend(() => decodeRecord(database, liveRecord)),
        expiresAt: liveRecord.expiresAt
      }
      const { result, write } = yield* decideWrite(currentRecord, now)
      if (write === undefined) return result
      if (write === "delete") {
        if (
          storedRecord === undefined ||
          (yield* records.compareAndDelete(collection, storedRecord.key, storedRecord.value))
        )
          return result
        continue
      }
      if (encodedKey === undefined)
        return yield* failWithReason(`needs a well-formed key of at most ${MAX_KEY_LENGTH} percent-encoded characters`)
      const text = Json.stringify(write.value)
      if (Buffer.byteLength(text) > maxRecordBytes)
        return yield* failWithReason(`limits a record to ${maxRecordBytes} bytes`)
      const value = Cipher.encrypt(keys[0], text, getAssociatedData(encodedKey, write.expiresAt))
      const record = { key: encodedKey, value, expiresAt: write.expiresAt }
      if (
        yield* liveRecord
          ? records.compareAndSet(collection, record, liveRecord.value)
          : insertRecord(database, record, now, storedRecord?.value)
      )
        return result
    }
  })

  const listLiveRecords = Effect.fnUntraced(function* ({ records }: Database, prefix: string, expiresAfter?: number) {
    const encodedPrefix = encodeKey(prefix)
    if (encodedPrefix === undefined) return []
    const storedRecords = yield* expiresAfter === undefined
      ? records.list(collection, encodedPrefix)
      : records.listExpiringAfter(collection, encodedPrefix, Math.floor(expiresAfter))
    const now = yield* Clock.currentTimeMillis
    return storedRecords.filter(({ expiresAt }) => expiresAt > now)
  })

  return {
    count: Effect.fnUntraced(function* (prefix) {
      const { records } = yield* getDatabase
      const encodedPrefix = encodeKey(prefix)
      if (encodedPrefix === undefined) return 0
      yield* records.deleteExpired(collection, yield* Clock.currentTimeMillis)
      return yield* records.count(collection, encodedPrefix)
    }),
    get: (key) =>
      runTransaction(key, (currentRecord) =>
        Effect.map(currentRecord?.read ?? Effect.undefined, (result) => ({ result }))
      ),
    list: Effect.fnUntraced(function* (prefix = "", expiresAfter) {
      const database = yield* getDatabase
      return yield* Effect.forEach(yield* listLiveRecords(database, prefix, expiresAfter), (record) =>
        Effect.map(decodeRecord(database, record), (value) => ({
          ...record,
          key: decodeURIComponent(record.key),
          value
        }))
      )
    }),
    set: (key, value, ttl) =>
      runTransaction(key, (_, now) =>
        Effect.succeed({ write: { value, expiresAt: getExpiry(now, ttl) }, result: undefined })
      ),
    create: (key, value, ttl) =>
      runTransaction(key, (currentRecord, now) =>
        Effect.succeed(
          currentRecord ? { result: false } : { write: { value, expiresAt: getExpiry(now, ttl) }, result: true }
        )
      ),
    update: (key, transform, ttl) =>
      runTransaction(
        key,
        Effect.fnUntraced(function* (currentRecord, now): Effect.fn.Return<Decision<A, A | undefined>, StoreError> {
          const value = currentRecord && transform(yield* currentRecord.read)
          if (currentRecord === undefined || value === undefined) return { result: undefined }
          const expiresAt = ttl === undefined ? currentRecord.expiresAt : getExpiry(now, ttl)
          return { write: { value, expiresAt }, result: value }
        })
      ),
    consume: (key, predicate = () => true) =>
      runTransaction(key, (currentRecord) =>
        Effect.map(currentRecord?.read ?? Effect.undefined, (value): Decision<A, A | undefined> =>
          value !== undefined && predicate(value) ? { write: "delete", result: value } : { result: undefined }
        )
      ),
    delete: (key) => runTransaction(key, () => Effect.succeed({ write: "delete", result: undefined }))
  }
}
