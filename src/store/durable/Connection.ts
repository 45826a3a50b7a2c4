/** Opens the database of a `Store`, and loads its encryption keys. This module is imported on first use. */
import { existsSync } from "node:fs"
import * as fs from "node:fs/promises"
import * as Path from "node:path"
import * as Arr from "effect/Array"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Layer from "effect/Layer"
import * as Option from "effect/Option"
import * as Predicate from "effect/Predicate"
import * as Schedule from "effect/Schedule"
import * as Schema from "effect/Schema"
import * as Scope from "effect/Scope"
import * as Ids from "../../internal/Ids.ts"
import { reveal } from "../../internal/Secret.ts"
import { getSqliteFile } from "../../internal/SqliteUrl.ts"
import type * as Config from "../../config/Store.ts"
import * as Cipher from "../Cipher.ts"
import { StoreError } from "../StoreError.ts"
import * as Collection from "./Collection.ts"
import { RecordStore } from "./RecordStore.ts"

const MIN_SECRET_LENGTH = 32
const LEASE_MS = 30_000
const MAX_LOCKS = 10_000

/** A store's SQL database, for the tables that are not collections. */
export interface SqlLocation {
  readonly url: string
  /** Defined for SQLite. */
  readonly file: string | undefined
  readonly namespace: string
  /** False if the SQLite file has not been created. */
  readonly checkExists: Effect.Effect<boolean>
  /** Opens the store, and returns functions that use its keys. `decrypt` throws if no key matches. */
  readonly cipher: Effect.Effect<
    Readonly<Record<"encrypt" | "decrypt", (text: string, associatedData: string) => string>>,
    StoreError
  >
}

/** A `Store` whose options are valid. */
export interface Connection {
  readonly makeCollection: <A>(options: Collection.Options<A>) => Collection.Collection<A>
  readonly lock: (name: string) => Effect.Effect<void, StoreError, Scope.Scope>
  readonly check: Effect.Effect<void, StoreError>
  readonly sqlLocation: SqlLocation | undefined
}

const makeCipher = ({ keys }: Collection.Database): Effect.Success<SqlLocation["cipher"]> => ({
  encrypt: (text, associatedData) => Cipher.encrypt(keys[0], text, associatedData),
  decrypt: (ciphertext, associatedData) => {
    const key = keys.find(({ id }) => id === Cipher.getKeyId(ciphertext))
    const text = key && Cipher.decrypt(key, ciphertext, associatedData)
    if (text === undefined) throw new Error("A stored value cannot be decrypted with store.key")
    return text
  }
})

const ignoreExisting = (error: unknown): void => {
  if (!Predicate.hasProperty(error, "code") || error.code !== "EEXIST") throw error
}

/** Creates the key file of `databaseFile` if it does not exist. A hard link publishes it atomically, with its content. */
const loadKeyFile = async (databaseFile: string): Promise<string> => {
  const keyFile = `${databaseFile}.key`
  const temporaryFile = `${keyFile}.${Ids.generate()}`
  await fs.writeFile(temporaryFile, Ids.generateSecret(), { mode: 0o600, flush: true })
  await fs
    .link(temporaryFile, keyFile)
    .catch(ignoreExisting)
    .finally(() => fs.rm(temporaryFile))
  return (await fs.readFile(keyFile, "utf8")).trim()
}

const createDirectory = async (directory: string): Promise<void> => {
  const createdPath = await fs.mkdir(directory, { recursive: true, mode: 0o700 })
  if (createdPath !== undefined) await fs.writeFile(Path.join(directory, ".gitignore"), "*\n")
}

const runFileOperation = <A>(operation: () => Promise<A>): Effect.Effect<A, StoreError> =>
  Effect.tryPromise({
    try: operation,
    catch: (cause) => new StoreError({ message: `Cannot create the store's files: ${String(cause)}` })
  })

const openRecords = Effect.fnUntraced(function* (url: string) {
  if (/^redis/i.test(url)) {
    const Redis = yield* Effect.promise(() => import("../redis/Stores.ts"))
    return Context.get(yield* Layer.build(Redis.layerRecords({ url })), RecordStore)
  }
  const [Sql, SqlRecords] = yield* Effect.promise(() => Promise.all([import("../Sql.ts"), import("./SqlRecords.ts")]))
  return yield* Effect.provide(SqlRecords.make, yield* Layer.build(Sql.layer(url)))
})

/** Fails if the database was written with another key. Otherwise each replica could read only its own records. */
const verifyKeys = Effect.fnUntraced(function* (database: Collection.Database, namespace: string) {
  const markers = Collection.make(Effect.succeed(database), namespace, {
    name: "key-check",
    schema: Schema.Boolean,
    maxRecords: 2
  })
  // The update encrypts the marker with the newest key.
  if (!(yield* markers.create("marker", true, Infinity))) yield* markers.update("marker", (value) => value)
})

/** A lock is a record with a lease, which its holder renews. The lock of a failed replica expires after `LEASE_MS`. */
const makeLock = (locks: Collection.Collection<string>): Connection["lock"] =>
  Effect.fnUntraced(function* (name) {
    const owner = Ids.generate()
    const isOwner = (value: string): boolean => value === owner
    yield* Effect.addFinalizer(() => Effect.ignore(locks.consume(name, isOwner), { log: "Warn" }))
    yield* Effect.repeat(Effect.uninterruptible(locks.create(name, owner, LEASE_MS)), {
      until: (isCreated) => isCreated,
      schedule: Schedule.jittered(Schedule.spaced(50))
    })
    const renewLease = locks.update(name, (value) => (isOwner(value) ? value : undefined), LEASE_MS)
    yield* Effect.forkScoped(Effect.forever(Effect.delay(Effect.ignore(renewLease), LEASE_MS / 3)))
  })

/**
 * Validates `options`. The first operation opens the database in the current scope. If that fails, the next operation
 * retries.
 */
export const make = Effect.fnUntraced(function* (
  options: Config.Options,
  namespace: string
): Effect.fn.Return<Connection, StoreError, Scope.Scope> {
  const context = yield* Effect.context<Scope.Scope>()
  const providedRecords =
    options.url === undefined ? Option.getOrUndefined(Context.getOption(context, RecordStore)) : undefined
  const url = reveal(options.url ?? `sqlite:${Path.resolve(options.directory ?? ".narrows", "store.db")}`)
  const file = providedRecords ? undefined : getSqliteFile(url)
  const secrets = Arr.ensure(options.key ?? []).map(reveal)
  if (secrets.some((secret) => secret.length < MIN_SECRET_LENGTH))
    return yield* new StoreError({
      option: "store.key",
      message: `store.key must have at least ${MIN_SECRET_LENGTH} characters`
    })
  if (file === undefined && secrets.length === 0)
    return yield* new StoreError({
      option: "store.key",
      message:
        "A store in Redis, PostgreSQL or MySQL needs store.key, the same on every replica. Generate one with `openssl rand -base64 32`"
    })

  const loadSecrets = Effect.gen(function* () {
    const isOnDisk = file !== undefined && file !== ":memory:"
    if (isOnDisk) yield* runFileOperation(() => createDirectory(Path.dirname(file)))
    if (Arr.isReadonlyArrayNonEmpty(secrets)) return secrets
    return Arr.of(isOnDisk ? yield* runFileOperation(() => loadKeyFile(file)) : Ids.generate())
  })

  const openDatabase = Effect.gen(function* () {
    const keys = Arr.map(yield* loadSecrets, (secret) => Cipher.deriveKey(secret, "narrows store"))
    const database = { keys, records: providedRecords ?? (yield* openRecords(url)) }
    yield* verifyKeys(database, namespace)
    return database
  })

  const getDatabase = yield* Effect.flatMap(Scope.fork(yield* Effect.scope), (scope) =>
    Effect.cachedWithTTL(
      Effect.flatMap(Scope.fork(scope), (attemptScope) =>
        Scope.provide(openDatabase, attemptScope).pipe(
          Effect.onError((cause) => Scope.close(attemptScope, Exit.failCause(cause)))
        )
      ).pipe(Effect.setContext(context), Effect.uninterruptible),
      (exit) => (Exit.isSuccess(exit) ? Infinity : 0)
    )
  )

  const makeCollection: Connection["makeCollection"] = (definition) =>
    Collection.make(getDatabase, namespace, definition)
  const locks = makeCollection({ name: "locks", schema: Schema.String, maxRecords: MAX_LOCKS })
  const checkExists = Effect.sync(() => file === undefined || file === ":memory:" || existsSync(file))
  const sqlLocation =
    providedRecords || /^redis/i.test(url)
      ? undefined
      : { url, file, namespace, checkExists, cipher: Effect.map(getDatabase, makeCipher) }
  return { makeCollection, lock: makeLock(locks), check: Effect.asVoid(locks.get("")), sqlLocation }
})
