/** Stores records as rows of `narrows_records`. Each write is one conditional statement, so none needs a transaction. */
import * as Effect from "effect/Effect"
import { SqlClient } from "effect/sql/SqlClient"
import type { SqlError } from "effect/sql/SqlError"
import type { Statement } from "effect/sql/Statement"
import * as Migrations from "../Migrations.ts"
import * as Sql from "../Sql.ts"
import type { StoreError } from "../StoreError.ts"
import { RecordStore, type StoredRecord } from "./RecordStore.ts"

const migrate = Migrations.run("records", [
  (sql) => {
    // A binary collation makes keys case-sensitive, and makes a prefix a contiguous range.
    const formatColumns = (collation: string, valueType: string): string => `
      collection VARCHAR(512) ${collation} NOT NULL,
      record_key VARCHAR(1024) ${collation} NOT NULL,
      value ${valueType} NOT NULL,
      expires_at BIGINT NOT NULL,
      PRIMARY KEY (collection, record_key)`
    const createTable = (definitions: string, options: string = "") =>
      sql.unsafe(`CREATE TABLE IF NOT EXISTS narrows_records (${definitions}) ${options}`)
    const createIndex = sql`CREATE INDEX narrows_records_expiry ON narrows_records (collection, expires_at)`
    return sql.onDialectOrElse({
      mysql: () => [
        createTable(
          `${formatColumns("", "MEDIUMTEXT")}, INDEX narrows_records_expiry (collection, expires_at)`,
          "CHARACTER SET ascii COLLATE ascii_bin"
        )
      ],
      pg: () => [createTable(formatColumns('COLLATE "C"', "TEXT")), createIndex],
      orElse: () => [createTable(formatColumns("", "TEXT")), createIndex]
    })
  }
])

interface Row {
  readonly record_key: string
  readonly value: string
  readonly expires_at: number | bigint
}

const fromRow = (row: Row): StoredRecord => ({
  key: row.record_key,
  value: row.value,
  expiresAt: Number(row.expires_at)
})

/** Creates the table if it does not exist. The client must not be shared, because its `busy_timeout` is changed. */
export const make: Effect.Effect<RecordStore["Service"], StoreError, SqlClient> = Effect.gen(function* () {
  const sql = yield* SqlClient
  const runStoreOperation = Sql.runOperation("use the store")
  const runQuery = <A>(operation: Effect.Effect<A, SqlError>): Effect.Effect<A, StoreError> =>
    runStoreOperation(Sql.retryWhileLocked(sql, operation))

  /** Runs a write, and returns whether it changed a row. MySQL has no `RETURNING`. */
  const runConditionalWrite = (statement: Statement<object>): Effect.Effect<boolean, StoreError> =>
    runQuery(
      sql.onDialectOrElse({
        mysql: () =>
          Effect.map(statement.raw, (result) => result instanceof Object && Reflect.get(result, "affectedRows") === 1),
        orElse: () => Effect.map(sql`${statement} RETURNING 1 AS changed`, (rows) => rows.length === 1)
      })
    )

  const makeInsert = (collection: string, { expiresAt, key, value }: StoredRecord): Statement<object> => {
    const row = sql.insert({ collection, record_key: key, value, expires_at: expiresAt })
    return sql.onDialectOrElse({
      mysql: () => sql`INSERT IGNORE INTO narrows_records ${row}`,
      orElse: () => sql`INSERT INTO narrows_records ${row} ON CONFLICT DO NOTHING`
    })
  }

  yield* migrate
  // With a write-ahead log, a reader such as the command line does not block the server.
  const configureSqlite = Effect.andThen(sql`PRAGMA busy_timeout = 0`.unprepared, sql`PRAGMA journal_mode = WAL`)
  yield* runQuery(sql.onDialectOrElse({ sqlite: () => configureSqlite, orElse: () => Effect.succeed([]) }))

  return RecordStore.of({
    get: (collection, key) =>
      runQuery(sql<Row>`
        SELECT record_key, value, expires_at FROM narrows_records
        WHERE collection = ${collection} AND record_key = ${key}`).pipe(Effect.map(([row]) => row && fromRow(row))),
    list: (collection, prefix) =>
      runQuery(sql<Row>`
        SELECT record_key, value, expires_at FROM narrows_records
        WHERE collection = ${collection} AND record_key >= ${prefix} AND record_key < ${`${prefix}\x7f`}
        ORDER BY record_key`).pipe(Effect.map((rows) => rows.map(fromRow))),
    // `SUBSTR` prevents the use of the primary key, so that the database uses the expiry index.
    listExpiringAfter: (collection, prefix, time) =>
      runQuery(sql<Row>`
        SELECT record_key, value, expires_at FROM narrows_records
        WHERE collection = ${collection} AND expires_at > ${time}
          AND SUBSTR(record_key, 1, ${sql.literal(String(prefix.length))}) = ${prefix}`).pipe(
        Effect.map((rows) => rows.map(fromRow))
      ),
    count: (collection, prefix) =>
      runQuery(sql<{ readonly row_count: number | bigint }>`
        SELECT COUNT(*) AS row_count FROM narrows_records
        WHERE collection = ${collection} AND record_key >= ${prefix} AND record_key < ${`${prefix}\x7f`}`).pipe(
        Effect.map(([row]) => Number(row?.row_count))
      ),
    compareAndSet: (collection, record, expected) =>
      runConditionalWrite(
        expected === undefined
          ? makeInsert(collection, record)
          : sql`
              UPDATE narrows_records SET value = ${record.value}, expires_at = ${record.expiresAt}
              WHERE collection = ${collection} AND record_key = ${record.key} AND value = ${expected}`
      ),
    compareAndDelete: (collection, key, expected) =>
      runConditionalWrite(sql`
        DELETE FROM narrows_records WHERE collection = ${collection} AND record_key = ${key} AND value = ${expected}`),
    deleteExpired: (collection, now) =>
      Effect.asVoid(
        runQuery(sql`DELETE FROM narrows_records WHERE collection = ${collection} AND expires_at <= ${now}`)
      ),
    // MySQL allows `LIMIT` in a derived table, but not directly in an `IN` subquery.
    evict: (collection, count) =>
      runQuery(sql`
        DELETE FROM narrows_records WHERE collection = ${collection} AND record_key IN (
          SELECT record_key FROM (
            SELECT record_key FROM narrows_records WHERE collection = ${collection}
            ORDER BY expires_at LIMIT ${sql.literal(String(count))}
          ) AS evicted
        )`).pipe(Effect.asVoid)
  })
})
