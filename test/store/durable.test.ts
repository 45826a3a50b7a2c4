import { randomUUID } from "node:crypto"
import { existsSync, mkdtempSync, readdirSync, readFileSync, rmSync, statSync } from "node:fs"
import { tmpdir } from "node:os"
import { join } from "node:path"
import { StatementSync } from "node:sqlite"
import { it } from "@effect/vitest"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import * as Schema from "effect/Schema"
import * as TestClock from "effect/testing/TestClock"
import { Store } from "narrows-mcp"
import * as Redis from "narrows-mcp/redis"
import { afterAll, beforeAll, describe, expect, onTestFinished, vi } from "vitest"
import { describeEachDatabase, runQuery } from "../support/databases.ts"
import { type Topology, topologies } from "../support/redis-topologies.ts"
import { hasRedis } from "../support/redis.ts"

const KEY = "k".repeat(32)
const SPECIAL_TEXT = 'a "b" \\ {c}:%_\r\n\u0000 é 😀 '

const openStore = (options: Store.Options, name?: string) =>
  Effect.map(Layer.build(Store.layer(options, name)), Context.get(Store.Store))

const openCollection = (options: Store.Options, name?: string, limits = {}) =>
  Effect.flatMap(openStore(options, name), (store) =>
    store.collection<any>({ name: "items", schema: Schema.Unknown, maxRecords: 100, ...limits })
  )

const getMessage = (effect: Effect.Effect<unknown, Error>) => Effect.map(Effect.flip(effect), ({ message }) => message)

const defineContract = (createUrl: () => Promise<string>) => {
  let url: string
  beforeAll(async () => void (url = await createUrl()))

  /** Two handles of one empty collection, each with its own connection. */
  const openReplicas = (limits = {}) => {
    const openHandle = openCollection({ url, key: KEY }, randomUUID(), limits)
    return Effect.all([openHandle, openHandle])
  }

  it.effect("returns keys and values unchanged on another replica", () =>
    Effect.gen(function* () {
      const [firstReplica, secondReplica] = yield* openReplicas()
      const value = { text: SPECIAL_TEXT, id: 9_007_199_254_740_993n, list: [] }
      const keys = [SPECIAL_TEXT, "a", "A", "a "]
      for (const key of keys) yield* firstReplica.set(key, { ...value, key }, Infinity)
      for (const key of keys) expect(yield* secondReplica.get(key)).toEqual({ ...value, key })
      yield* secondReplica.delete("a")
      expect((yield* firstReplica.list()).map(({ key }) => key).toSorted()).toEqual(
        ["A", "a ", SPECIAL_TEXT].toSorted()
      )
    })
  )

  it.effect("lists by a literal prefix", () =>
    Effect.gen(function* () {
      const [items] = yield* openReplicas()
      for (const key of ["a_/2", "ab/1", "a_/~", "a_", "A_/1", "a_/é"]) yield* items.set(key, 1, 1000)
      expect((yield* items.list("a_/")).map(({ key }) => key).toSorted()).toEqual(["a_/2", "a_/~", "a_/é"])
    })
  )

  it.effect("treats an expired record as absent, and keeps the expiry on update", () =>
    Effect.gen(function* () {
      const [items] = yield* openReplicas()
      yield* items.set("a", 1, 1000)
      yield* items.set("b", 1, 1000)
      yield* TestClock.adjust(999)
      expect(yield* items.update("a", (count) => count + 1)).toBe(2)
      yield* items.update("b", (count) => count, 1000)
      yield* TestClock.adjust(1)
      expect(yield* items.list()).toEqual([{ key: "b", value: 1, expiresAt: 1999 }])
      expect(yield* Effect.all([items.get("a"), items.update("a", () => 3), items.consume("a")])).toEqual(
        Array(3).fill(undefined)
      )
      expect(yield* items.create("a", 4, 1000)).toBe(true)
    })
  )

  it.live("serializes concurrent creates, updates and consumes across replicas", () =>
    Effect.gen(function* () {
      const replicas = yield* openReplicas()
      const runConcurrently = (runOperation: (items: Store.Collection<any>) => Effect.Effect<unknown, Error>) =>
        Effect.forEach(Array(6).fill(replicas).flat(), runOperation, { concurrency: "unbounded" })
      expect((yield* runConcurrently((items) => items.create("a", 0, 60_000))).filter(Boolean)).toEqual([true])
      yield* runConcurrently((items) => items.update("a", (count) => count + 1))
      expect(yield* replicas[0].consume("a", (count) => count === 0)).toBeUndefined()
      expect((yield* runConcurrently((items) => items.consume("a"))).filter(Boolean)).toEqual([12])
    })
  )

  it.effect("rejects an insert into a full collection until a record expires", () =>
    Effect.gen(function* () {
      const [items] = yield* openReplicas({ maxRecords: 2, maxRecordBytes: 10 })
      yield* items.set("a", 1, 1000)
      yield* items.set("b", 1, 2000)
      expect(yield* getMessage(items.set("c", 1, 1000))).toContain("limit of 2 records")
      expect(yield* getMessage(items.set("a", "ééééé", 1000))).toContain("limits a record to 10 bytes")
      expect(yield* getMessage(items.set("k".repeat(1025), 1, 1000))).toContain("at most 1024")
      expect(yield* items.get("\ud800")).toBeUndefined()
      yield* items.set("b", 2, 2000)
      yield* TestClock.adjust(1000)
      expect(yield* items.create("c", 1, 1000)).toBe(true)
    })
  )

  it.effect("replaces an expired record in a full collection, and evicts no other", () =>
    Effect.gen(function* () {
      for (const whenFull of ["reject", "evict"]) {
        const [items] = yield* openReplicas({ maxRecords: 2, whenFull })
        yield* items.set("a", 1, 1)
        yield* items.set("b", 2, 1000)
        yield* TestClock.adjust(1)
        expect(yield* items.create("a", 3, 1000)).toBe(true)
        expect((yield* items.list()).map(({ value }) => value)).toEqual([3, 2])
      }
    })
  )

  it.effect("evicts the record that expires first", () =>
    Effect.gen(function* () {
      const [items] = yield* openReplicas({ maxRecords: 2, whenFull: "evict" })
      for (const [key, ttl] of Object.entries({ a: 3000, b: 2000, c: 1000 })) yield* items.set(key, 1, ttl)
      expect((yield* items.list()).map(({ key }) => key)).toEqual(["a", "c"])
    })
  )

  it.effect("lists the records that expire after a time, and counts live records by prefix", () =>
    Effect.gen(function* () {
      const [items] = yield* openReplicas()
      const ttls = { "a/1": 1000, "a/2": 2000, "a/3": 2001, "a/é": Infinity, "A/4": 3000, b: 3000 }
      for (const [key, ttl] of Object.entries(ttls)) yield* items.set(key, 1, ttl)
      expect((yield* items.list("a/", 2000)).map(({ key }) => key).toSorted()).toEqual(["a/3", "a/é"])
      expect(yield* items.list("", 2999)).toHaveLength(3)
      yield* TestClock.adjust(1000)
      expect([yield* items.count("a/"), yield* items.count("")]).toEqual([3, 5])
    })
  )

  it.live("grants a lock to one holder at a time", () =>
    Effect.gen(function* () {
      const openHandle = openStore({ url, key: KEY }, randomUUID())
      const stores = yield* Effect.all([openHandle, openHandle])
      const events: Array<string> = []
      const holdLock = Effect.fnUntraced(function* (store: Store.Store["Service"]) {
        yield* store.lock("refresh")
        events.push("acquired")
        yield* Effect.replicateEffect(store.check, 5)
        events.push("released")
      }, Effect.scoped)
      yield* Effect.forEach([...stores, ...stores], holdLock, { concurrency: "unbounded" })
      expect(events).toEqual(Array(4).fill(["acquired", "released"]).flat())
    })
  )

  it.effect("separates servers, rejects another key, and reads older records after a rotation", () =>
    Effect.gen(function* () {
      const [name, newKey] = [randomUUID(), "n".repeat(32)]
      yield* (yield* openCollection({ url, key: KEY }, name)).set("a", 1, Infinity)
      expect(yield* (yield* openCollection({ url, key: KEY }, randomUUID())).list()).toEqual([])
      expect(yield* getMessage((yield* openStore({ url, key: newKey }, name)).check)).toContain("not in store.key")
      expect(yield* (yield* openCollection({ url, key: [newKey, KEY] }, name)).get("a")).toBe(1)
    })
  )
}

describeEachDatabase(({ create: createDatabase }) => defineContract(createDatabase))

describe.skipIf(!hasRedis).each(Object.entries(topologies))("%s", (_, startTopology) => {
  let redis: Topology
  beforeAll(async () => void (redis = await startTopology()))
  afterAll(() => redis.stop())
  defineContract(async () => redis.url)

  it.live("uses a provided Redis layer, which needs a key", () =>
    Effect.gen(function* () {
      const context = yield* Layer.build(Redis.layer({ url: redis.url }))
      const openHandle = (options: Store.Options) => Effect.provide(openCollection(options, "shared"), context)
      expect(yield* getMessage(openHandle({}) as any)).toContain("needs store.key")
      yield* (yield* openHandle({ key: KEY })).set("a", 1, 60_000)
      expect(yield* (yield* openCollection({ url: redis.url, key: KEY }, "shared")).get("a")).toBe(1)
    })
  )
})

describe("a collection with a limit above 100", () => {
  const insertRecords = (items: Store.Collection<any>, count: number) =>
    Effect.forEach(Array(count).keys(), (index) => Effect.isSuccess(items.set(`${index}`, 1, 1000 + index)))

  it.effect("accepts exactly maxRecords records, with one count for each 1%", () =>
    Effect.gen(function* () {
      const items = yield* openCollection({ url: "sqlite::memory:" }, "test", { maxRecords: 301 })
      yield* items.get("")
      const readRows = vi.spyOn(StatementSync.prototype, "all")
      onTestFinished(() => readRows.mockRestore())
      expect((yield* insertRecords(items, 302)).indexOf(false)).toBe(301)
      const countQueries = readRows.mock.contexts.filter((statement: any) => statement.sourceSQL.includes("COUNT(*)"))
      // Batches of 4, a last batch of 1, and the rejected insert.
      expect(countQueries).toHaveLength(77)
    })
  )

  it.effect("evicts the 1% that expire first", () =>
    Effect.gen(function* () {
      const items = yield* openCollection({ url: "sqlite::memory:" }, "test", { maxRecords: 300, whenFull: "evict" })
      yield* insertRecords(items, 301)
      expect([yield* items.count(""), yield* items.get("2"), yield* items.get("3")]).toEqual([298, undefined, 1])
    })
  )
})

describe("the default SQLite database", () => {
  const makeDirectoryPath = () => {
    const parent = mkdtempSync(join(tmpdir(), "narrows-store-"))
    onTestFinished(() => rmSync(parent, { recursive: true }))
    return join(parent, ".narrows")
  }

  it.live("is created on first use, is private and encrypted, and survives a restart", () =>
    Effect.gen(function* () {
      const directory = makeDirectoryPath()
      yield* Effect.gen(function* () {
        const items = yield* openCollection({ directory })
        expect(existsSync(directory)).toBe(false)
        yield* items.set("a", "secret-token", Infinity)
      }).pipe(Effect.scoped)
      expect(readdirSync(directory).toSorted()).toEqual([".gitignore", "store.db", "store.db.key"])
      expect(statSync(directory).mode & 0o077).toBe(0)
      expect(readFileSync(join(directory, "store.db"), "latin1")).not.toContain("secret-token")
      expect(yield* (yield* openCollection({ directory })).get("a")).toBe("secret-token")
    })
  )

  it.live("reads a record of format version 1", () =>
    Effect.gen(function* () {
      const url = `sqlite:${makeDirectoryPath()}/store.db`
      const items = yield* openCollection({ url, key: KEY })
      expect(yield* items.list()).toEqual([])
      const value = "1.iwMntAGy.ZtjRb6AdcLIloP-c3lF4E7nAoBzobW92TGYQBidMN18g5dQmgw55U14"
      const row = `'narrows/items', 'a%2Fb', '${value}', ${Number.MAX_SAFE_INTEGER}`
      yield* Effect.promise(() => runQuery(url, `INSERT INTO narrows_records VALUES (${row})`))
      expect(yield* items.get("a/b")).toEqual({ token: "t" })
    })
  )

  it.live("rejects a record that was moved to another key", () =>
    Effect.gen(function* () {
      const directory = makeDirectoryPath()
      const items = yield* openCollection({ directory })
      yield* items.set("alice", "token", Infinity)
      const statement = "UPDATE narrows_records SET record_key = 'bob' WHERE record_key = 'alice'"
      yield* Effect.promise(() => runQuery(`sqlite:${directory}/store.db`, statement))
      expect(yield* getMessage(items.get("bob"))).toContain("malformed record")
    })
  )
})
