/**
 * Finds the primary through the Sentinels of the URL. Each Sentinel is polled on its own connection, so an unresponsive
 * one delays nothing. They disagree during a failover, and the report with the highest config epoch is the current one.
 *
 * node-redis's `createSentinel` is not used. It queries the Sentinels in order and with no timeout, and it sends a
 * command again after a lost connection, which could deliver a forwarded call twice.
 */
import * as Arr from "effect/Array"
import * as Effect from "effect/Effect"
import * as Latch from "effect/Latch"
import type * as Redis from "effect/persistence/Redis"
import * as Schedule from "effect/Schedule"
import type * as Scope from "effect/Scope"
import * as Connection from "./Connection.ts"
import { getReplyCode } from "./Keyspace.ts"
import type { Address, RedisUrl } from "./RedisUrl.ts"

/** Selects the server that the driver connects to. */
export interface Locator {
  /** Returns the address for the next connection attempt. */
  readonly getAddress: Effect.Effect<Address, Redis.RedisError>
  /** Fails when another server has replaced the one at `address`. */
  readonly awaitReplacement: (address: Address) => Effect.Effect<never, Redis.RedisError>
}

interface Report {
  readonly epoch: number
  readonly address: Address
}

const POLL_SCHEDULE = Schedule.spaced(250)

const requestReport = Effect.fnUntraced(function* (send: Connection.Send, primaryName: string) {
  // Reading the epoch first ensures that an old address is never paired with a new epoch.
  const fields = yield* send<ReadonlyArray<string>>("SENTINEL", "MASTER", primaryName)
  const [host, port] = yield* send<[string, string]>("SENTINEL", "GET-MASTER-ADDR-BY-NAME", primaryName)
  const epoch = Arr.chunksOf(fields, 2).find(([name]) => name === "config-epoch")?.[1]
  return { epoch: Number(epoch), address: { host, port: Number(port) } } satisfies Report
})

/** The password before `@` is the primary's, so a user who has set it may not expect a Sentinel to need another. */
const describeSentinelError = (sentinel: Address, cause: unknown): string => {
  const code = getReplyCode(cause)
  const hint =
    code === "NOAUTH" || code === "WRONGPASS" ? " Set the Sentinel's password as ?sentinelPassword= in the URL" : ""
  return `${Connection.formatAddress(sentinel)}: ${Connection.describeCause(cause)}${hint}`
}

export const makeLocator = Effect.fnUntraced(function* (
  settings: Connection.Settings,
  { login, primaryName }: NonNullable<RedisUrl["sentinel"]>
): Effect.fn.Return<Locator, never, Scope.Scope> {
  const { addresses } = settings.url
  /** The latest report of each Sentinel, or the description of its error. */
  const outcomes = new Map<Address, Report | string>()
  const hasFirstOutcome = Latch.makeUnsafe()
  const outcomeChanged = Latch.makeUnsafe()

  const recordOutcome = (sentinel: Address, outcome: Report | string): Effect.Effect<unknown> =>
    Effect.suspend(() => {
      outcomes.set(sentinel, outcome)
      if (typeof outcome !== "string" || outcomes.size === addresses.length) hasFirstOutcome.openUnsafe()
      return outcomeChanged.release
    })

  const pollSentinel = Effect.fnUntraced(function* (sentinel: Address) {
    const { awaitFailure, send } = yield* Connection.open(settings, sentinel, login)
    const poll = Effect.flatMap(requestReport(send, primaryName), (report) => recordOutcome(sentinel, report))
    yield* Effect.raceFirst(awaitFailure, Effect.repeat(poll, POLL_SCHEDULE))
  }, Effect.scoped)

  for (const sentinel of addresses) {
    yield* pollSentinel(sentinel).pipe(
      Effect.tapError(({ cause }) => recordOutcome(sentinel, describeSentinelError(sentinel, cause))),
      Effect.retry(POLL_SCHEDULE),
      Effect.forkScoped
    )
  }

  const findPrimary = (): Address | undefined =>
    [...outcomes.values()].filter((outcome) => typeof outcome !== "string").toSorted((a, b) => b.epoch - a.epoch)[0]
      ?.address

  const describeErrors = (): string =>
    [...outcomes.values()].filter((outcome) => typeof outcome === "string").join("; ")

  return {
    getAddress: Effect.flatMap(hasFirstOutcome.await, () => {
      const primary = findPrimary()
      return primary === undefined
        ? Effect.fail(
            Connection.makeRedisError(`No Sentinel reports the primary "${primaryName}". ${describeErrors()}`)
          )
        : Effect.succeed(primary)
    }),
    awaitReplacement: Effect.fnUntraced(function* (address) {
      while (true) {
        // While no Sentinel responds, the current primary stays in use.
        const primary = Connection.formatAddress(findPrimary() ?? address)
        if (primary !== Connection.formatAddress(address))
          return yield* Connection.makeRedisError(`Sentinel reports a new primary, ${primary}`)
        yield* outcomeChanged.await
      }
    })
  }
})
