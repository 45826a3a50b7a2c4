import { chmodSync, readdirSync, writeFileSync } from "node:fs"
import { join } from "node:path"
import { DatabaseSync, StatementSync } from "node:sqlite"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import * as Schema from "effect/Schema"
import { SqlClient } from "effect/sql/SqlClient"
import * as TestClock from "effect/testing/TestClock"
import { Audit, Store } from "narrows-mcp"
import { Sql, SqlAudit, SqlDirectory } from "narrows-mcp/sql"
import { expect, it, onTestFinished, vi } from "vitest"
import * as Migrations from "../../src/store/Migrations.ts"
import { createTemporaryDirectory } from "../guard/support.ts"
import { runCli } from "../support/command.ts"
import { runQuery } from "../support/databases.ts"

const createDatabase = () => {
  const directory = createTemporaryDirectory()
  const path = join(directory, "data.db")
  return { directory, path, url: `sqlite:${path}` }
}

const runWithDatabase = (url: string, effect: Effect.Effect<any, any, any>) =>
  Effect.runPromise(Effect.provide(effect, Sql.layer(url)) as Effect.Effect<any>)

const writeRecords = (url: string, recordCount: number) =>
  Audit.Sink.use((sink) => sink.write(Array(recordCount).fill({ v: 1, time: "now", outcome: "ok" }))).pipe(
    Effect.provide(Layer.provide(SqlAudit.layer, Sql.layer(url)), { local: true })
  )

it("syncs each commit to disk", async () =>
  expect(await runQuery(createDatabase().url, "PRAGMA synchronous")).toEqual([{ synchronous: 3 }]))

it("rolls back every statement of a migration step that fails", async () => {
  const { url } = createDatabase()
  const makeFailingStep: Migrations.Step = (sql) => [
    sql`CREATE TABLE things (a INTEGER)`,
    sql`INSERT INTO absent VALUES (1)`
  ]
  await expect(runWithDatabase(url, Migrations.run("things", [makeFailingStep]))).rejects.toThrow(
    "no such table: absent"
  )
  expect(await runQuery(url, "SELECT name FROM sqlite_master WHERE name = 'things'")).toEqual([])
})

it.skipIf(process.platform === "win32")(
  "reads a directory from a read-only location, and cannot audit there",
  async () => {
    const { directory, path, url } = createDatabase()
    await runWithDatabase(url, SqlDirectory.add({ service: "orders", endpoint: "http://127.0.0.1/mcp" }))
    chmodSync(path, 0o444)
    chmodSync(directory, 0o555)
    // File permissions do not apply to root.
    const isRoot = process.getuid!() === 0
    if (isRoot) process.seteuid!("nobody")
    try {
      expect(await runWithDatabase(url, SqlDirectory.list)).toMatchObject([{ service: "orders" }])
      await expect(Effect.runPromise(writeRecords(url, 1))).rejects.toThrow(/audit tables: .*readonly database/)
    } finally {
      if (isRoot) process.seteuid!(0)
      chmodSync(directory, 0o700)
    }
    expect(readdirSync(directory)).toEqual(["data.db"])
  }
)

it("rejects a file that is not a database, and the error names its path", async () => {
  const { path, url } = createDatabase()
  writeFileSync(path, "This is not a database. ".repeat(10))
  await expect(runQuery(url, "SELECT 1")).rejects.toThrow(
    `Cannot open the SQLite database ${path}: file is not a database`
  )
})

it("supports several processes creating and writing one database concurrently", async () => {
  const { url } = createDatabase()
  const services = ["a", "b", "c"]
  const results = await Promise.all(
    services.map((service) => runCli(["directory", "add", service, "http://127.0.0.1/mcp", "--database", url]))
  )
  expect(results).toMatchObject(services.map(() => ({ code: 0 })))
  expect(await runWithDatabase(url, SqlDirectory.list)).toMatchObject(services.map((service) => ({ service })))
})

it("does not deadlock two audits of one process that write large batches", async () => {
  const { url } = createDatabase()
  await Effect.runPromise(Effect.all([writeRecords(url, 20_000), writeRecords(url, 20_000)], { concurrency: 2 }))
  expect(await runQuery(url, "SELECT COUNT(*) AS row_count FROM narrows_audit")).toEqual([{ row_count: 40_000 }])
})

it("writes the audit while another connection is reading it", async () => {
  const { path, url } = createDatabase()
  await Effect.runPromise(writeRecords(url, 1))
  const reader = new DatabaseSync(path)
  onTestFinished(() => reader.close())
  reader.exec("BEGIN; SELECT * FROM narrows_audit")
  await Effect.runPromise(writeRecords(url, 1))
  expect(await runQuery(url, "SELECT id FROM narrows_audit")).toHaveLength(2)
})

it.each([
  ["one audit record", Audit.Sink.use((sink) => sink.write([{ v: 1, time: "now", outcome: "ok" }]))],
  ["an audit batch", Audit.Sink.use((sink) => sink.write(Array(250).fill({ v: 1, time: "now", outcome: "ok" })))],
  ["the audit's check", Audit.Sink.use((sink) => sink.check!)]
])("keeps the event loop running while %s waits for a lock", async (_, operation) => {
  const { path, url } = createDatabase()
  const program = Effect.gen(function* () {
    const lockHolder = new DatabaseSync(path)
    lockHolder.exec("BEGIN EXCLUSIVE")
    // A blocked thread would never release the lock, and the operation would fail.
    const releaseLock = Effect.callback((resume) => void setImmediate(() => resume(Effect.succeed(lockHolder.close()))))
    yield* Effect.all([operation, releaseLock], { concurrency: 2 })
    return yield* (yield* SqlClient)`PRAGMA busy_timeout`
  })
  expect(await runWithDatabase(url, Effect.provide(program, SqlAudit.layer))).toEqual([{ timeout: 5000 }])
})

it("keeps the event loop running while the directory's poll waits for a lock", async () => {
  const { path, url } = createDatabase()
  const program = Effect.gen(function* () {
    const directory = yield* SqlDirectory.make()
    const lockHolder = new DatabaseSync(path)
    lockHolder.exec(`BEGIN EXCLUSIVE;
      INSERT INTO narrows_services (service, endpoint) VALUES ('orders', 'http://127.0.0.1/mcp')`)
    yield* TestClock.adjust("2 seconds")
    lockHolder.exec("COMMIT")
    lockHolder.close()
    // The delay is less than the polling interval, so only a retry of the same poll can read the row.
    yield* TestClock.adjust("100 millis")
    return yield* directory.services
  })
  expect(await runWithDatabase(url, Effect.provide(Effect.scoped(program), TestClock.layer()))).toHaveLength(1)
})

const runWithCollection = (url: string, useCollection: (collection: any) => Effect.Effect<unknown, unknown>) =>
  Store.Store.use((store) => store.collection({ name: "items", schema: Schema.Int, maxRecords: 10 })).pipe(
    Effect.tap((collection) => collection.set("a", 1, "1 hour")),
    Effect.flatMap(useCollection),
    Effect.provide(Store.layer({ url })),
    Effect.runPromise
  )

it("keeps the event loop running while a write to the store waits for a lock", { timeout: 4500 }, async () => {
  const { path, url } = createDatabase()
  const value = await runWithCollection(url, (collection) => {
    const lockHolder = new DatabaseSync(path)
    lockHolder.exec("BEGIN EXCLUSIVE")
    // A blocked thread would reach SQLite's timeout, and then the test's, before it releases the lock.
    setImmediate(() => lockHolder.close())
    return Effect.andThen(collection.set("a", 2, "1 hour"), collection.get("a"))
  })
  expect(value).toBe(2)
})

it("reads a record of the store with one statement", async () => {
  const statementCount = await runWithCollection(createDatabase().url, (collection) => {
    const spies = [vi.spyOn(StatementSync.prototype, "all"), vi.spyOn(StatementSync.prototype, "run")]
    onTestFinished(() => void vi.restoreAllMocks())
    return Effect.map(collection.get("a"), () => spies.flatMap((spy) => spy.mock.calls).length)
  })
  expect(statementCount).toBe(1)
})
