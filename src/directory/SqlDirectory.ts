/** A service directory in the table `narrows_services`. Replicas poll the table, so plain SQL can also change it. */
import * as Data from "effect/Data"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import * as Order from "effect/Order"
import * as Result from "effect/Result"
import * as Schema from "effect/Schema"
import type { Scope } from "effect/Scope"
import { SqlClient } from "effect/sql/SqlClient"
import * as Polling from "../internal/Polling.ts"
import * as SchemaValidation from "../protocol/SchemaValidation.ts"
import * as Migrations from "../store/Migrations.ts"
import * as Sql from "../store/Sql.ts"
import type { StoreError } from "../store/StoreError.ts"
import { type Endpoint, type Service, ServiceDirectory } from "./ServiceDirectory.ts"

/** A row of `narrows_services`: one endpoint of a service. Variables such as `${NAME}` are not expanded. */
export interface Row {
  /** The name of the service that the row belongs to. */
  readonly service: string
  /** The prefix of the service's tool and prompt names. Null selects the service's name, and "" selects no prefix. */
  readonly namespace: string | null
  /** A URL, or a JSON array of a program and its arguments. */
  readonly endpoint: string
  /** The endpoint's relative share of the service's calls, from 1 to 1,000,000. */
  readonly weight: number
  /** The directory ignores a disabled row. */
  readonly enabled: boolean
}

// The column widths, whose sum is the longest key that MySQL can index.
const MAX_NAME_LENGTH = 128
const MAX_ENDPOINT_LENGTH = 640

const MAX_WEIGHT = 1_000_000

const makeLineSchema = (maxLength: number) =>
  Schema.Trimmed.check(Schema.isMaxLength(maxLength), Schema.isPattern(/^\P{Cc}*$/u, { expected: "one line of text" }))

const validateFields = SchemaValidation.make(
  Schema.Struct({
    service: makeLineSchema(MAX_NAME_LENGTH).check(Schema.isNonEmpty()),
    namespace: Schema.NullOr(makeLineSchema(MAX_NAME_LENGTH)),
    endpoint: makeLineSchema(MAX_ENDPOINT_LENGTH),
    weight: Schema.Int.check(Schema.isBetween({ minimum: 1, maximum: MAX_WEIGHT }))
  })
)

const decodeCommand = Schema.decodeUnknownResult(
  Schema.fromJsonString(Schema.TupleWithRest(Schema.Tuple([Schema.NonEmptyString]), [Schema.String]))
)

/** Fails with the reason why `row` is invalid. The reason never quotes the endpoint, which may contain a token. */
const toEndpoint = (row: Row): Result.Result<Endpoint, string> =>
  Result.flatMap(validateFields(row), ({ endpoint, weight }): Result.Result<Endpoint, string> => {
    if (/^(https?|wss?):\/\//i.test(endpoint) && URL.canParse(endpoint))
      return Result.succeed({ url: endpoint, weight })
    return Result.mapBoth(decodeCommand(endpoint), {
      onFailure: () => 'endpoint: Expected an http, https, ws or wss URL, or a command such as ["npx", "server"]',
      onSuccess: ([command, ...args]) => ({ command, args, weight })
    })
  })

/** Returns the services of the enabled rows, and a message for each rejected row. */
const toServices = (
  rows: ReadonlyArray<Row>,
  allowCommands: boolean
): { readonly services: ReadonlyArray<Service>; readonly rejections: ReadonlyArray<string> } => {
  const services = new Map<string, { namespace: string | undefined; endpoints: Array<Endpoint> }>()
  const rejections: Array<string> = []
  for (const row of rows.filter(({ enabled }) => enabled)) {
    const { endpoints = [], namespace = row.namespace ?? undefined } = services.get(row.service) ?? {}
    const endpoint = toEndpoint(row).pipe(
      Result.filterOrFail(
        (candidate) => allowCommands || !("command" in candidate),
        () => "The row's endpoint is a command, and directory.allowCommands is not set"
      ),
      Result.filterOrFail(
        () => row.namespace === null || row.namespace === namespace,
        () => "The row's namespace differs from that of the service's other rows"
      )
    )
    if (Result.isFailure(endpoint)) {
      rejections.push(`A directory row of ${JSON.stringify(row.service)} is skipped. ${endpoint.failure}`)
    } else {
      endpoints.push(endpoint.success)
      services.set(row.service, { namespace, endpoints })
    }
  }
  return { services: Array.from(services, ([name, service]) => ({ name, ...service })), rejections }
}

const POLL_INTERVAL = "2 seconds"

const migrate = Migrations.run("directory", [
  (sql) => [
    sql`CREATE TABLE IF NOT EXISTS narrows_services (
      service VARCHAR(128) NOT NULL,
      namespace VARCHAR(128),
      endpoint VARCHAR(640) NOT NULL,
      weight INTEGER NOT NULL DEFAULT 1,
      enabled BOOLEAN NOT NULL DEFAULT TRUE,
      PRIMARY KEY (service, endpoint)
    ) ${sql.literal(
      // MySQL's default collation is case-insensitive, and would treat `Billing` and `billing` as equal.
      sql.onDialectOrElse({ mysql: () => "CHARACTER SET utf8mb4 COLLATE utf8mb4_bin", orElse: () => "" })
    )}`
  ]
])

// Rows are sorted in this process, because `ORDER BY` depends on the database's collation.
const rowOrder = Order.Struct({ service: Order.String, endpoint: Order.String })

const selectRows = (sql: SqlClient): Effect.Effect<ReadonlyArray<Row>, StoreError> =>
  sql<Omit<Row, "enabled"> & { readonly enabled: unknown }>`
    SELECT service, namespace, endpoint, weight, enabled FROM narrows_services`.pipe(
    (statement) => Sql.retryOnSharedClient(sql, statement),
    Effect.map((rows) =>
      rows
        // Only PostgreSQL has a boolean type. SQLite accepts any text in the column, such as 'false'.
        .map((row) => ({ ...row, enabled: /^(1|true)$/i.test(String(row.enabled)) }))
        .toSorted(rowOrder)
    ),
    Sql.runOperation("read the directory")
  )

/** Lists all rows, including disabled rows, sorted by service and then by endpoint. Creates the table if necessary. */
export const list: Effect.Effect<ReadonlyArray<Row>, StoreError, SqlClient> = Effect.andThen(
  migrate,
  SqlClient.use(selectRows)
)

/** `add` received an invalid field. `message` names the field. */
export class InvalidRow extends Data.TaggedError("InvalidRow")<{ readonly message: string }> {}

/** The argument of `add`. An omitted field keeps its stored value. */
export interface NewRow {
  /** The service's name, of at most 128 characters. */
  readonly service: string
  /** A URL, or a program and its arguments. */
  readonly endpoint: string | ReadonlyArray<string>
  /** The prefix of tool and prompt names. It is set on all rows of the service. */
  readonly namespace?: string | undefined
  /**
   * The endpoint's relative share of the service's calls, from 1 to 1,000,000.
   * @default 1
   */
  readonly weight?: number | undefined
  /**
   * Whether the directory lists the endpoint.
   * @default true
   */
  readonly enabled?: boolean | undefined
}

const encodeEndpoint = (endpoint: NewRow["endpoint"]): string =>
  typeof endpoint === "string" ? endpoint : JSON.stringify(endpoint)

/** Adds an endpoint to a service or, if the row exists, updates the provided fields. Returns the stored row. */
export const add = Effect.fnUntraced(function* (
  input: NewRow
): Effect.fn.Return<Row, InvalidRow | StoreError, SqlClient> {
  const sql = yield* SqlClient
  const { service } = input
  const endpoint = encodeEndpoint(input.endpoint)
  const serviceRows = (yield* list).filter((row) => row.service === service)
  const existingRow = serviceRows.find((row) => row.endpoint === endpoint)
  const row: Row = {
    service,
    namespace: input.namespace ?? serviceRows.find(({ namespace }) => namespace !== null)?.namespace ?? null,
    endpoint,
    weight: input.weight ?? existingRow?.weight ?? 1,
    enabled: input.enabled ?? existingRow?.enabled ?? true
  }
  yield* Effect.mapError(Effect.fromResult(toEndpoint(row)), (message) => new InvalidRow({ message }))

  const { namespace, weight } = row
  const enabledLiteral = sql.literal(row.enabled ? "TRUE" : "FALSE")
  const onConflict = sql.onDialectOrElse({
    mysql: () => "ON DUPLICATE KEY UPDATE",
    orElse: () => "ON CONFLICT (service, endpoint) DO UPDATE SET"
  })
  // The update precedes the insert, so that no replica reads two namespaces for the service.
  yield* Effect.all([
    sql`UPDATE narrows_services SET namespace = ${namespace} WHERE service = ${service}`,
    sql`INSERT INTO narrows_services (service, namespace, endpoint, weight, enabled)
        VALUES (${service}, ${namespace}, ${endpoint}, ${weight}, ${enabledLiteral})
        ${sql.literal(onConflict)} weight = ${weight}, enabled = ${enabledLiteral}`
  ]).pipe(Sql.runOperation("write to the directory"))
  return row
})

/** Removes `endpoint` from `service`, or all its endpoints if `endpoint` is omitted. Returns the removed rows. */
export const remove = Effect.fnUntraced(function* (
  service: string,
  endpoint?: NewRow["endpoint"]
): Effect.fn.Return<ReadonlyArray<Row>, StoreError, SqlClient> {
  const sql = yield* SqlClient
  const rows = (yield* list).filter(
    (row) => row.service === service && (endpoint === undefined || row.endpoint === encodeEndpoint(endpoint))
  )
  const endpoints = rows.map((row) => row.endpoint)
  yield* sql`DELETE FROM narrows_services WHERE service = ${service} AND ${sql.in("endpoint", endpoints)}`.pipe(
    Sql.runOperation("write to the directory")
  )
  return rows
})

/** The options of `make` and `layer`. */
export interface Options {
  /**
   * Allows a row's endpoint to be a command. Anyone with write access to the table can then run a program.
   * @default false
   */
  readonly allowCommands?: boolean | undefined
}

/**
 * Reads the table, and polls it every 2 seconds until the scope closes. Fails if the initial read fails. A later
 * failure is logged, and the last rows stay in use.
 */
export const make = Effect.fnUntraced(function* (
  options?: Options
): Effect.fn.Return<ServiceDirectory["Service"], StoreError, SqlClient | Scope> {
  const sql = yield* SqlClient
  // A warning is logged only if the previous poll did not produce it.
  let loggedWarnings: ReadonlySet<string> = new Set()
  const logNewWarnings = (warnings: ReadonlyArray<string>): Effect.Effect<void> => {
    const newWarnings = new Set(warnings.filter((warning) => !loggedWarnings.has(warning)))
    loggedWarnings = new Set(warnings)
    return Effect.forEach(newWarnings, (warning) => Effect.logWarning(warning), { discard: true })
  }
  const readServices = Effect.flatMap(selectRows(sql), (rows) => {
    const { rejections, services } = toServices(rows, options?.allowCommands ?? false)
    return Effect.as(logNewWarnings(rejections), services)
  })

  yield* migrate
  const { changes, current } = yield* Polling.watch(yield* readServices, POLL_INTERVAL, (lastServices) =>
    Effect.catch(readServices, ({ message }) =>
      Effect.as(logNewWarnings([`The last good directory stays in use. ${message}`]), lastServices)
    )
  )
  return ServiceDirectory.of({ services: current, changes })
})

/**
 * Provides the directory that `make` returns.
 *
 * @example
 * const Directory = SqlDirectory.layer().pipe(Layer.provide(Sql.layer("sqlite:narrows.db")))
 */
export const layer = (options?: Options): Layer.Layer<ServiceDirectory, StoreError, SqlClient> =>
  Layer.effect(ServiceDirectory, make(options))
