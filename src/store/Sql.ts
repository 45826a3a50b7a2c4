/** Creates a SQL client from a URL, and runs its statements. Each driver is loaded on first use. */
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Layer from "effect/Layer"
import * as Predicate from "effect/Predicate"
import * as Reactivity from "effect/reactivity/Reactivity"
import * as Redacted from "effect/Redacted"
import * as References from "effect/References"
import * as Schedule from "effect/Schedule"
import * as Scope from "effect/Scope"
import { SqlClient } from "effect/sql/SqlClient"
import type { SqlError } from "effect/sql/SqlError"
import type { Statement } from "effect/sql/Statement"
import { reveal } from "../internal/Secret.ts"
import { getSqliteFile } from "../internal/SqliteUrl.ts"
import type { ConnectionPlan } from "./sql/ConnectionPlan.ts"
import * as Mysql from "./sql/Mysql.ts"
import * as Postgres from "./sql/Postgres.ts"
import { StoreError } from "./StoreError.ts"

const LOCK_TIMEOUT_MS = 5000
const RETRY_INTERVAL_MS = 20

const LOCK_RETRY_SCHEDULE = Schedule.spaced(RETRY_INTERVAL_MS).pipe(
  Schedule.setInputType<SqlError>(),
  Schedule.while(
    ({ attempt, input }) => input.reason._tag === "LockTimeoutError" && attempt <= LOCK_TIMEOUT_MS / RETRY_INTERVAL_MS
  )
)

/**
 * Runs `operation`, and retries it for about `LOCK_TIMEOUT_MS` while another connection holds a SQLite lock. It must be
 * one statement or one transaction. It waits on a timer, because the busy handler of SQLite blocks the main thread, so
 * the client's `busy_timeout` must be 0. On other databases it runs unchanged.
 */
export const retryWhileLocked = <A>(
  sql: SqlClient,
  operation: Effect.Effect<A, SqlError>
): Effect.Effect<A, SqlError> =>
  sql.onDialectOrElse({
    orElse: () => operation,
    sqlite: () => Effect.retry(operation, LOCK_RETRY_SCHEDULE)
  })

/** `retryWhileLocked` for a client that the application may share. Its `busy_timeout` is restored before another fiber runs. */
export const retryOnSharedClient = <A>(
  sql: SqlClient,
  operation: Effect.Effect<A, SqlError>
): Effect.Effect<A, SqlError> => {
  const runWithoutBlocking = Effect.acquireUseRelease(
    sql<{ readonly timeout: number }>`PRAGMA busy_timeout`.unprepared,
    () => Effect.andThen(sql`PRAGMA busy_timeout = 0`.unprepared, operation),
    ([previousSetting]) => sql.unsafe(`PRAGMA busy_timeout = ${previousSetting?.timeout ?? LOCK_TIMEOUT_MS}`).unprepared
  )
  return sql.onDialectOrElse({
    orElse: () => operation,
    sqlite: () =>
      retryWhileLocked(sql, Effect.provideService(runWithoutBlocking, References.PreventSchedulerYield, true))
  })
}

const findInnermostMessage = (error: unknown): string | undefined => {
  if (!Predicate.isObject(error)) return undefined
  // For ECONNREFUSED from a host name with two addresses, Node.js sets a code and an empty message.
  return findInnermostMessage(error.cause) ?? [error.message, error.code].filter(Predicate.isString).find(Boolean)
}

// The driver's error is not retained as a cause: it can contain the URL, or a statement with its values.
const toStoreError = (operation: string, error: unknown): StoreError =>
  new StoreError({ message: `Cannot ${operation}: ${findInnermostMessage(error) ?? "unknown error"}` })

/** Applies a timeout, and maps a `SqlError` to a `StoreError` with the message "Cannot <operation>: <reason>". */
export const runOperation =
  (operation: string, timeoutSeconds: number = 10) =>
  <A, R>(effect: Effect.Effect<A, SqlError, R>): Effect.Effect<A, StoreError, R> =>
    effect.pipe(
      Effect.mapError((error) => toStoreError(operation, error.reason)),
      Effect.timeoutOrElse({
        duration: timeoutSeconds * 1000,
        orElse: () => Effect.fail(toStoreError(operation, { message: `timed out after ${timeoutSeconds} seconds` }))
      })
    )

/** Runs `statements` in one transaction. */
export const runAtomically = (
  sql: SqlClient,
  statements: ReadonlyArray<Statement<object>>
): Effect.Effect<void, SqlError> => {
  const runStatements = Effect.all(statements, { discard: true })
  if (statements.length === 1) return runStatements
  // SQLite blocks the thread while it waits for a lock, so a transaction that yielded would deadlock with a second
  // client in this process.
  return Effect.provideService(sql.withTransaction(runStatements), References.PreventSchedulerYield, true)
}

type ConnectEffect = Effect.Effect<SqlClient, StoreError, Scope.Scope | Reactivity.Reactivity>

const openSqlite = (file: string): ConnectEffect =>
  Effect.promise(() => import("@effect/sql-sqlite-node/SqliteClient")).pipe(
    // The file keeps its journal mode: switching to WAL is a write, and a WAL database needs a writable directory.
    Effect.flatMap(({ make }) => make({ filename: file, busyTimeout: LOCK_TIMEOUT_MS, disableWAL: true })),
    // Each commit is on disk when it returns, in either journal mode. macOS needs `fullfsync` for that.
    Effect.tap((sql) => Effect.all([sql`PRAGMA synchronous = EXTRA`, sql`PRAGMA fullfsync = ON`])),
    runOperation(`open the SQLite database ${file}`)
  )

const planners = new Map<string, (url: URL) => Effect.Effect<ConnectionPlan, StoreError>>([
  ["postgres:", Postgres.planConnection],
  ["postgresql:", Postgres.planConnection],
  ["mysql:", Mysql.planConnection],
  ["mariadb:", Mysql.planConnection]
])

/** A pool connects on first use, so a query tests the connection. If the query fails, the pool is closed. */
const openPool = Effect.fnUntraced(function* (makeClient: ConnectionPlan["makeClient"]) {
  const scope = yield* Scope.fork(yield* Effect.scope)
  return yield* Scope.provide(makeClient, scope).pipe(
    Effect.tap((sql) => sql`SELECT 1`),
    Effect.onError((cause) => Scope.close(scope, Exit.failCause(cause)))
  )
})

/** A password with an unescaped `#`, `/` or `?` can parse with its prefix as the port, which errors would expose. */
const isWellFormed = (url: URL): boolean =>
  url.hash === "" && !url.pathname.includes("@") && !/^[^=]*@/.test(url.search) && !/%(?![\da-f]{2})/i.test(url.href)

const rejectUrl = (message: string): ConnectEffect => Effect.fail(new StoreError({ message }))

const connectDatabase = (urlText: string): ConnectEffect => {
  const file = getSqliteFile(urlText)
  if (file !== undefined) return openSqlite(file)
  const planConnection = planners.get(urlText.slice(0, urlText.indexOf(":") + 1).toLowerCase())
  if (planConnection === undefined) return rejectUrl("A database URL is sqlite:<file>, postgres://… or mysql://…")
  const url = URL.parse(urlText)
  if (url === null || !isWellFormed(url)) {
    return rejectUrl("The database URL is malformed. In a password, percent-encode # / ? and %")
  }
  const operation = `connect to ${url.protocol}//${url.host}${url.pathname}`
  return planConnection(url).pipe(
    Effect.mapError((error) => toStoreError(operation, error)),
    Effect.flatMap(({ getFallback, makeClient }) =>
      openPool(makeClient).pipe(
        Effect.catch((error) => {
          const fallback = getFallback(error)
          return fallback === undefined ? Effect.fail(error) : openPool(fallback)
        }),
        runOperation(operation)
      )
    ),
    // The MySQL driver throws for an invalid parameter value.
    Effect.catchDefect((defect) => Effect.fail(toStoreError(operation, defect)))
  )
}

/**
 * Provides a `SqlClient` for `sqlite:<file>`, `postgres://…` or `mysql://…`, with the TLS parameters of libpq or of the
 * MySQL client. Fails for an unknown parameter or an unreachable database. No error contains the password.
 *
 * @example
 * const directory = SqlDirectory.layer().pipe(Layer.provide(Sql.layer("sqlite:narrows.db")))
 */
export const layer = (url: string | Redacted.Redacted): Layer.Layer<SqlClient, StoreError> =>
  Layer.effect(
    SqlClient,
    Effect.suspend(() => connectDatabase(reveal(url)))
  ).pipe(Layer.provide(Reactivity.layer))
