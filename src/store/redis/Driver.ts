/**
 * Effect's `Redis` service over two connections to one server: a command connection and a subscriber connection. If
 * either fails, both are reopened, so a replica that can publish can also receive. During an outage, commands fail
 * without being queued.
 *
 * With Sentinel, that server is the current primary. In a cluster it is any node, the entry node, and commands that have
 * a key go through a `ClusterClient`.
 */
import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Function from "effect/Function"
import * as Redis from "effect/persistence/Redis"
import * as Schedule from "effect/Schedule"
import * as Scope from "effect/Scope"
import { StoreError } from "../StoreError.ts"
import * as ClusterClient from "./ClusterClient.ts"
import * as Connection from "./Connection.ts"
import { getInfoField } from "./Connection.ts"
import { NotSentError } from "./Keyspace.ts"
import type { Address } from "./RedisUrl.ts"
import * as Sentinel from "./Sentinel.ts"

export interface Options extends Connection.Settings {
  /** A key and channel name that has the stores' prefix, and that no store uses. */
  readonly probe: string
}

export interface Driver {
  readonly redis: Redis.Redis["Service"]
  /** Whether the driver is connected to a cluster of several shards. */
  readonly isSharded: () => boolean
}

/** The connections that are opened and closed together. */
interface ConnectionSet {
  readonly address: Address
  readonly send: Connection.Send
  readonly subscriber: Connection.Connection
  readonly cluster: ClusterClient.ClusterClient | undefined
  readonly lost: Deferred.Deferred<never, Redis.RedisError>
}

const RECONNECT_SCHEDULE = Schedule.jittered(Schedule.spaced(200))

const sentinelError = new Error(
  "This address is a Redis Sentinel, which stores no data. Use redis+sentinel://host:port/name, with the primary's name"
)

const notConnectedError = new Redis.RedisError({ cause: new NotSentError("Not connected") })

/** Returns a warning if the server evicts keys. The stores' keys have a TTL, so `volatile-*` policies evict them too. */
const getEvictionWarning = (info: string): string | undefined => {
  const policy = getInfoField(info, "maxmemory_policy") ?? "noeviction"
  return policy === "noeviction" || getInfoField(info, "maxmemory") === "0"
    ? undefined
    : `Redis has maxmemory-policy ${policy}, so it evicts sessions, tasks and rate limit counters when it is full. ` +
        "Set maxmemory-policy noeviction"
}

/**
 * Verifies that the server is usable. Redis also accepts connections while it loads its data, as a replica, and from a
 * user without the required permissions. Redis 7 grants a new user no channels, and a full
 * Redis 8 rejects subscriptions.
 */
const verifyServer = Effect.fnUntraced(function* ({ cluster, send, subscriber }: ConnectionSet, probe: string) {
  // A full Redis still accepts this write. Sessions can be used and deleted there, so the probe must succeed. In a
  // cluster it would make every shard depend on the shard of `probe`.
  if (cluster === undefined) yield* send("EVAL", 'return redis.call("DEL", KEYS[1])', "1", probe)
  yield* subscriber.run(() => subscriber.client.subscribe(probe, Function.constVoid))
  yield* subscriber.run(() => subscriber.client.unsubscribe(probe))
  yield* send("PUBLISH", probe, "")
})

/** Waits for the first connection attempt, and fails only if a `redis://` URL names a Sentinel. */
export const make = Effect.fnUntraced(function* (options: Options): Effect.fn.Return<Driver, StoreError, Scope.Scope> {
  const { probe, url } = options
  const firstAttempt = Deferred.makeUnsafe<void, StoreError>()
  /** The reasons that have been logged for this outage. */
  const loggedReasons = new Set<string>()
  let connections: ConnectionSet | undefined
  let loggedEvictionWarning: string | undefined
  /** The nodes of the cluster at the last connection. Attempts alternate between them and the URL's address. */
  let clusterNodes: ReadonlyArray<Address> = []
  let attemptCount = 0

  const locator: Sentinel.Locator = url.sentinel
    ? yield* Sentinel.makeLocator(options, url.sentinel)
    : {
        getAddress: Effect.sync(() => clusterNodes[attemptCount++ % (clusterNodes.length + 1)] ?? url.addresses[0]),
        awaitReplacement: () => Effect.never
      }

  const openCluster = Effect.fnUntraced(function* (address: Address, send: Connection.Send) {
    // Outside a cluster, `CLUSTER INFO` returns an error. A lone node may be behind a proxy, and needs no routing.
    const clusterInfo = yield* Effect.orElseSucceed(send<string>("CLUSTER", "INFO"), () => "")
    if (Number(getInfoField(clusterInfo, "cluster_known_nodes") ?? 1) === 1) return undefined
    const cluster = yield* ClusterClient.make(options, address, send)
    clusterNodes = yield* ClusterClient.listNodes(send)
    return cluster
  })

  const activateConnections = Effect.fnUntraced(function* (
    address: Address,
    { send }: Connection.Connection,
    subscriber: Connection.Connection
  ) {
    // An ACL may deny `INFO`, which is in the category `@dangerous`.
    const info = yield* Effect.orElseSucceed(send<string>("INFO"), () => "")
    // Valkey names the field `server_mode`.
    if ((getInfoField(info, "redis_mode") ?? getInfoField(info, "server_mode")) === "sentinel")
      return yield* new Redis.RedisError({ cause: sentinelError })
    const cluster = yield* openCluster(address, send)
    const lost = Deferred.makeUnsafe<never, Redis.RedisError>()
    const newConnections = { address, send: cluster?.send ?? send, subscriber, cluster, lost }
    yield* verifyServer(newConnections, probe)
    const warning = getEvictionWarning(info)
    if (warning !== undefined && warning !== loggedEvictionWarning) yield* Effect.logWarning(warning)
    loggedEvictionWarning = warning
    yield* Effect.addFinalizer(() => {
      connections = undefined
      return Deferred.fail(lost, Connection.makeRedisError("The connection was lost"))
    })
    connections = newConnections
    if (loggedReasons.size > 0) yield* Effect.logInfo("Reconnected to Redis")
    loggedReasons.clear()
    yield* Deferred.succeed(firstAttempt, undefined)
    return yield* cluster?.supervise ?? Effect.never
  })

  const connectToServer = Effect.fnUntraced(function* (address: Address) {
    const openConnection = Connection.open(options, address)
    const [commands, subscriber] = yield* Effect.all([openConnection, openConnection], { concurrency: 2 })
    const activation = activateConnections(address, commands, subscriber)
    return yield* Effect.raceAllFirst([commands.awaitFailure, subscriber.awaitFailure, activation])
  }, Effect.scoped)

  const reportError = Effect.fnUntraced(function* ({ cause }: Redis.RedisError) {
    if (
      cause === sentinelError &&
      (yield* Deferred.fail(firstAttempt, new StoreError({ message: sentinelError.message, option: "url" })))
    )
      return
    const reason = Connection.describeCause(cause)
    if (loggedReasons.has(reason)) return
    loggedReasons.add(reason)
    yield* Effect.logWarning(`Redis is unavailable. Reconnecting until it recovers: ${reason}`)
  })

  yield* locator.getAddress.pipe(
    Effect.flatMap((address) => Effect.raceFirst(connectToServer(address), locator.awaitReplacement(address))),
    Effect.tapError(reportError),
    Effect.ensuring(Deferred.succeed(firstAttempt, undefined)),
    Effect.retry(RECONNECT_SCHEDULE),
    Effect.forkScoped
  )
  yield* Deferred.await(firstAttempt)

  const withConnections = <A, R>(
    use: (connections: ConnectionSet) => Effect.Effect<A, Redis.RedisError, R>
  ): Effect.Effect<A, Redis.RedisError, R> =>
    Effect.suspend(() => (connections === undefined ? Effect.fail(notConnectedError) : use(connections)))

  const openReservedConnection = withConnections<{ readonly send: Connection.Send }, Scope.Scope>(
    ({ address, cluster }) => (cluster ? ClusterClient.open(options, address) : Connection.open(options, address))
  )

  const redis = yield* Redis.make({
    send: (command, ...args) => withConnections(({ send }) => send(command, ...args)),
    subscribe: (channel, onMessage) =>
      withConnections(({ lost, subscriber: { client, run } }) => {
        const handleMessage = (message: string): void => onMessage({ channel, message })
        return Effect.acquireRelease(
          Effect.as(
            run(() => client.subscribe(channel, handleMessage)),
            Deferred.await(lost)
          ),
          () => (client.isReady ? Effect.ignore(run(() => client.unsubscribe(channel, handleMessage))) : Effect.void)
        )
      }),
    // A reserved connection is for blocking commands, so it has no idle timeout.
    connect: Effect.flatMap(Scope.make(), (scope) => {
      const close = Scope.close(scope, Exit.void)
      return Scope.provide(openReservedConnection, scope).pipe(
        Effect.map(({ send }) => ({ send, close })),
        Effect.onError(() => close),
        Effect.interruptible
      )
    })
  })
  return { redis, isSharded: () => (connections?.cluster?.countShards() ?? 1) > 1 }
})
