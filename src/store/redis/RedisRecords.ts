/**
 * A collection is `BUCKET_COUNT` buckets, so that a cluster spreads its reads over the shards. A bucket is three keys:
 * a hash of values, a sorted set by expiry time, and a sorted set with equal scores, which Redis orders by key. All
 * three expire ten years after the bucket's last write.
 */
import * as Arr from "effect/Array"
import * as Effect from "effect/Effect"
import { RecordStore, type StoredRecord } from "../durable/RecordStore.ts"
import type { StoreError } from "../StoreError.ts"
import { getBucketIndex } from "./Buckets.ts"
import { defineScript, type Keyspace, type Script, toRedisTtl } from "./Keyspace.ts"

/** Part of the stored format. It is small, because a list or a count reads every bucket. */
const BUCKET_COUNT = 8

type Reply = readonly [key: string, value: string, expiresAt: string]

const defineRecordScript = <A>(lua: string): Script<A> =>
  defineScript<A>(`
local values, expiries, index = KEYS[1], KEYS[2], KEYS[3]
local function readRecords(keys)
  local records = {}
  for _, key in ipairs(keys) do
    local value = redis.call("HGET", values, key)
    if value then table.insert(records, { key, value, redis.call("ZSCORE", expiries, key) }) end
  end
  return records
end
local function deleteRecords(keys)
  for _, key in ipairs(keys) do
    redis.call("HDEL", values, key)
    redis.call("ZREM", expiries, key)
    redis.call("ZREM", index, key)
  end
end
${lua}`)

const getScript = defineRecordScript<ReadonlyArray<Reply>>(`return readRecords(ARGV)`)

const listScript = defineRecordScript<ReadonlyArray<Reply>>(`
return readRecords(redis.call("ZRANGEBYLEX", index, "[" .. ARGV[1], "(" .. ARGV[1] .. "\\127"))`)

const listExpiringAfterScript = defineRecordScript<ReadonlyArray<Reply>>(`
local prefix, keys = ARGV[1], {}
for _, key in ipairs(redis.call("ZRANGEBYSCORE", expiries, "(" .. ARGV[2], "+inf")) do
  if key:sub(1, #prefix) == prefix then table.insert(keys, key) end
end
return readRecords(keys)`)

const countScript = defineRecordScript<number>(`
return redis.call("ZLEXCOUNT", index, "[" .. ARGV[1], "(" .. ARGV[1] .. "\\127")`)

const compareAndSetScript = defineRecordScript<number>(`
local key, expected, value, expiresAt = ARGV[1], ARGV[2], ARGV[3], ARGV[4]
if (redis.call("HGET", values, key) or "") ~= expected then return 0 end
redis.call("HSET", values, key, value)
redis.call("ZADD", expiries, expiresAt, key)
redis.call("ZADD", index, 0, key)
for _, name in ipairs(KEYS) do redis.call("PEXPIRE", name, "${toRedisTtl(Infinity)}") end
return 1`)

const compareAndDeleteScript = defineRecordScript<number>(`
if redis.call("HGET", values, ARGV[1]) ~= ARGV[2] then return 0 end
deleteRecords({ ARGV[1] })
return 1`)

const deleteExpiredScript = defineRecordScript<null>(`
deleteRecords(redis.call("ZRANGEBYSCORE", expiries, "-inf", ARGV[1]))`)

/** Returns the key and the expiry time of each of the records that expire first. */
const listFirstExpiringScript = defineRecordScript<ReadonlyArray<string>>(`
return redis.call("ZRANGE", expiries, 0, ARGV[1] - 1, "WITHSCORES")`)

const deleteScript = defineRecordScript<null>(`deleteRecords(ARGV)`)

const fromReply = ([key, value, expiresAt]: Reply): StoredRecord => ({ key, value, expiresAt: Number(expiresAt) })

export const make = ({ getFullName, run }: Keyspace): RecordStore["Service"] => {
  const getBucketKeys = (collection: string, bucketIndex: number): ReadonlyArray<string> =>
    ["values", "expiries", "index"].map((part) => getFullName(`records:{${collection}:${bucketIndex}}:${part}`))
  const getKeys = (collection: string, key: string): ReadonlyArray<string> =>
    getBucketKeys(collection, getBucketIndex(key, BUCKET_COUNT))

  const runOnAllBuckets = <A>(
    script: Script<A>,
    collection: string,
    ...args: ReadonlyArray<string | number>
  ): Effect.Effect<ReadonlyArray<A>, StoreError> =>
    Effect.all(
      Arr.makeBy(BUCKET_COUNT, (bucketIndex) => run(script, getBucketKeys(collection, bucketIndex), args)),
      { concurrency: "unbounded" }
    )

  return RecordStore.of({
    get: (collection, key) =>
      Effect.map(run(getScript, getKeys(collection, key), [key]), ([reply]) => reply && fromReply(reply)),
    list: (collection, prefix) =>
      Effect.map(runOnAllBuckets(listScript, collection, prefix), (replies) =>
        replies
          .flat()
          .map(fromReply)
          .toSorted((a, b) => (a.key < b.key ? -1 : 1))
      ),
    listExpiringAfter: (collection, prefix, time) =>
      Effect.map(runOnAllBuckets(listExpiringAfterScript, collection, prefix, time), (replies) =>
        replies.flat().map(fromReply)
      ),
    count: (collection, prefix) =>
      Effect.map(runOnAllBuckets(countScript, collection, prefix), (counts) =>
        counts.reduce((sum, count) => sum + count)
      ),
    compareAndSet: (collection, { expiresAt, key, value }, expected = "") =>
      Effect.map(run(compareAndSetScript, getKeys(collection, key), [key, expected, value, expiresAt]), Boolean),
    compareAndDelete: (collection, key, expected) =>
      Effect.map(run(compareAndDeleteScript, getKeys(collection, key), [key, expected]), Boolean),
    deleteExpired: (collection, now) => Effect.asVoid(runOnAllBuckets(deleteExpiredScript, collection, now)),
    evict: Effect.fnUntraced(function* (collection, count) {
      const replies = yield* runOnAllBuckets(listFirstExpiringScript, collection, count)
      const candidates = Arr.chunksOf(replies.flat(), 2).toSorted(([, a], [, b]) => Number(a) - Number(b))
      yield* Effect.forEach(candidates.slice(0, count), ([key]) => run(deleteScript, getKeys(collection, key), [key]), {
        concurrency: 64,
        discard: true
      })
    })
  })
}
