/**
 * A request needs its caller's token to select an upstream, to route, and to send. These steps share one read of the
 * store. No request uses the read of another, so a disconnect applies to the next request on every replica.
 */
import * as Clock from "effect/Clock"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import type { Token, TokenSource } from "./TokenSource.ts"

/** A request that has waited longer, such as for an approval or an input request, reads the store again. */
const MAX_AGE_MS = 100

interface TokenRead {
  readonly callerId: string
  readonly token: Token
  expiresAt: number
}

const CurrentReads = Context.Reference<Map<TokenSource, TokenRead> | undefined>("narrows/RequestTokens", {
  defaultValue: () => undefined
})

/** Runs `effect` as one request, whose steps share their tokens. */
export const withSharedReads = <A, E>(effect: Effect.Effect<A, E>): Effect.Effect<A, E> =>
  Effect.suspend(() => Effect.provideService(effect, CurrentReads, new Map()))

/** Returns a source that reads `source` once for each request. Outside a request, it always reads `source`. */
export const wrapSource = (source: TokenSource): TokenSource => ({
  registerCaller: source.registerCaller,
  getToken: Effect.fnUntraced(function* (callerId) {
    const reads = yield* CurrentReads
    const now = yield* Clock.currentTimeMillis
    const previousRead = reads?.get(source)
    if (previousRead?.callerId === callerId && now < previousRead.expiresAt) return previousRead.token
    const token = yield* source.getToken(callerId)
    // Only the first read is shared, because a connection's background fibers inherit `reads` and outlive the request.
    if (token !== undefined) reads?.getOrInsert(source, { callerId, token, expiresAt: now + MAX_AGE_MS })
    return token
  }),
  invalidateToken: Effect.fnUntraced(function* (callerId, accessToken) {
    const previousRead = (yield* CurrentReads)?.get(source)
    if (previousRead !== undefined) previousRead.expiresAt = -Infinity
    yield* source.invalidateToken(callerId, accessToken)
  })
})
