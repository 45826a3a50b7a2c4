/**
 * Stores audit records as rows of `narrows_audit`. `record` is the whole JSON line, and the
 * other columns are for queries.
 */
import * as Arr from "effect/Array"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import { SqlClient } from "effect/sql/SqlClient"
import type { SqlError } from "effect/sql/SqlError"
import * as Json from "../../protocol/Json.ts"
import * as Migrations from "../../store/Migrations.ts"
import * as Sql from "../../store/Sql.ts"
import type { StoreError } from "../../store/StoreError.ts"
import { type AuditRecord, Sink } from "./Sink.ts"

// The largest record is about 150 KB, and MariaDB's default `max_allowed_packet` is 16 MiB.
const ROWS_PER_STATEMENT = 100

const migrate = Migrations.run("audit", [
  (sql) => [
    sql`CREATE TABLE IF NOT EXISTS narrows_audit (
      id ${sql.literal(
        sql.onDialectOrElse({
          pg: () => "BIGINT GENERATED ALWAYS AS IDENTITY",
          mysql: () => "BIGINT AUTO_INCREMENT",
          orElse: () => "INTEGER"
        })
      )} PRIMARY KEY,
      time VARCHAR(32) NOT NULL,
      caller TEXT,
      method TEXT,
      name TEXT,
      backend TEXT,
      outcome VARCHAR(32) NOT NULL,
      record ${sql.literal(sql.onDialectOrElse({ mysql: () => "MEDIUMTEXT", orElse: () => "TEXT" }))} NOT NULL
    ) ${sql.literal(sql.onDialectOrElse({ mysql: () => "CHARACTER SET utf8mb4 COLLATE utf8mb4_bin", orElse: () => "" }))}`
  ]
])

// PostgreSQL rejects NUL in text, so a NUL in a tool name would block every later record.
const toColumnValue = (text: string | undefined): string | null => text?.replace(/[\0\p{Cs}]/gu, "\uFFFD") ?? null

const toRow = (record: AuditRecord): Record<string, string | null> => ({
  time: record.time,
  caller: toColumnValue(record.caller),
  method: toColumnValue(record.method),
  name: toColumnValue(record.name),
  backend: toColumnValue(record.backend),
  outcome: record.outcome,
  record: Json.stringify(record)
})

/** Writes each batch to `narrows_audit` in one transaction, and creates the table if it does not exist. */
export const layer: Layer.Layer<Sink, StoreError, SqlClient> = Layer.effect(
  Sink,
  Effect.gen(function* () {
    const sql = yield* SqlClient
    const attemptWrite = (operation: Effect.Effect<void, SqlError>) =>
      Sql.runOperation("write the audit table")(Sql.retryOnSharedClient(sql, operation))
    yield* migrate
    // With a write-ahead log, a query on the table does not block calls, and a commit is one fsync.
    yield* attemptWrite(
      sql.onDialectOrElse({ sqlite: () => Effect.asVoid(sql`PRAGMA journal_mode = WAL`), orElse: () => Effect.void })
    )
    return Sink.of({
      write: (records) => {
        const chunks = Arr.chunksOf(records.map(toRow), ROWS_PER_STATEMENT)
        const inserts = chunks.map((rows) => sql`INSERT INTO narrows_audit ${sql.insert(rows)}`)
        return attemptWrite(Sql.runAtomically(sql, inserts))
      },
      // An insert of no rows still needs the connection, the table, the privilege and a writable database.
      check: attemptWrite(
        Effect.asVoid(sql`
          INSERT INTO narrows_audit (time, outcome, record)
          SELECT '', '', '' FROM (SELECT 1 AS one) AS probe WHERE 1 = 0`)
      )
    })
  })
)
