/** Every call to a stateful backend claims its lease, so concurrent identical claims share one script. */
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Request from "effect/Request"
import * as RequestResolver from "effect/RequestResolver"
import { LeaseStore } from "../LeaseStore.ts"
import type { StoreError } from "../StoreError.ts"
import { defineScript, type Keyspace, toRedisTtl } from "./Keyspace.ts"

// A full Redis rejects SET and accepts PEXPIRE, so the current holder can still renew.
const claimScript = defineScript<string | null>(`
local previous = redis.call("GET", KEYS[1])
if previous == ARGV[1] then
  redis.call("PEXPIRE", KEYS[1], ARGV[3])
elseif not previous or previous == ARGV[2] then
  redis.call("SET", KEYS[1], ARGV[1], "PX", ARGV[3])
end
return previous`)

interface Claim extends Request.Request<string | undefined, StoreError> {
  readonly key: string
  readonly holder: string
  readonly replaces: string
  readonly ttlMs: number
}

const Claim = Request.of<Claim>()

export const make = ({ getFullName, run, send }: Keyspace): LeaseStore["Service"] => {
  // A batch is sent after its last claim was made, so no claim receives a holder from before its start.
  const claimResolver = RequestResolver.makeGrouped<Claim, string>({
    key: ({ request: { holder, key, replaces, ttlMs } }) => JSON.stringify([key, holder, replaces, ttlMs]),
    resolver: Effect.fnUntraced(function* ([firstEntry, ...laterEntries]) {
      const { holder, key, replaces, ttlMs } = firstEntry.request
      const previousHolder = yield* run(
        claimScript,
        [getFullName(`lease:${key}`)],
        [holder, replaces, toRedisTtl(ttlMs)]
      )
      firstEntry.completeUnsafe(Exit.succeed(previousHolder ?? undefined))
      // The later claims receive the holder that the first one left, as if each had run.
      const currentHolder = previousHolder === null || previousHolder === replaces ? holder : previousHolder
      for (const entry of laterEntries) entry.completeUnsafe(Exit.succeed(currentHolder))
    })
  })
  return LeaseStore.of({
    claim: (key, holder, { replaces = holder, ttlMs }) =>
      Effect.request(Claim({ key, holder, replaces, ttlMs }), claimResolver),
    delete: (key) => Effect.asVoid(send("DEL", getFullName(`lease:${key}`)))
  })
}
