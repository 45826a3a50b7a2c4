/**
 * The `Credentials` for one server: decides when to refresh, when to repeat the grant, and when to fail.
 *
 * A rejected token is refreshed. A rejected refreshed token is replaced by a new grant. A rejection after that is
 * final.
 */
import * as Clock from "effect/Clock"
import * as Effect from "effect/Effect"
import * as Redacted from "effect/Redacted"
import { quoteText } from "../../protocol/McpError.ts"
import { getHeader } from "../../protocol/McpHeaders.ts"
import { AuthError, type Credentials, type AuthRejection } from "../Credentials.ts"
import * as Discovery from "./Discovery.ts"
import * as Dpop from "./Dpop.ts"
import { type Grant, refreshWithScopeFallback } from "./Grant.ts"
import type { Rejected } from "./TokenEndpoint.ts"
import {
  type CacheEntry,
  formatAuthorization,
  requestTokens,
  type TokenCache,
  type TokenContext
} from "./TokenCache.ts"

export interface Options extends Discovery.ConfiguredTarget {
  readonly scopes?: ReadonlyArray<string> | undefined
  readonly dpop?: boolean | undefined
}

const MAX_ATTEMPTS = 5
const MAX_SCOPES = 1000

const failWithAuthError = ({ message }: Rejected): Effect.Effect<never, AuthError> =>
  Effect.fail(new AuthError({ message }))

const isRenewalDue = (entry: CacheEntry | undefined, now: number): entry is CacheEntry =>
  now >= (entry?.tokens.renewAt ?? Infinity)

export const make = (server: URL, cache: TokenCache, grant: Grant, options: Options): Credentials => {
  let nonce: string | undefined

  const runGrant = Effect.fnUntraced(
    function* (context: TokenContext) {
      const request = yield* grant.prepare(context)
      // An authorization code is single-use, so the tokens are saved even if the caller is interrupted.
      yield* requestTokens({ ...context, registration: request.registration, refreshToken: undefined }, request).pipe(
        Effect.flatMap((tokens) => cache.replace({ tokens, source: "grant" })),
        Effect.uninterruptible
      )
    },
    Effect.catchTag("Rejected", failWithAuthError)
  )

  /** Returns false if a new grant is required. An issuer outage is an error, so that it does not prompt the user. */
  const refreshTokens = ({ source, tokens }: CacheEntry): Effect.Effect<boolean, AuthError> => {
    const identity = tokens.registration ?? grant.identity
    if (tokens.refreshToken === undefined || identity === undefined) return Effect.succeed(false)
    const secretParameters = { refresh_token: Redacted.value(tokens.refreshToken) }
    const requestWithScope = (scope: string) =>
      requestTokens(tokens, {
        identity,
        grantType: "refresh_token",
        parameters: { resource: tokens.resource, scope },
        secretParameters
      })
    const request = refreshWithScopeFallback(tokens, requestWithScope)
    return cache.rotate(Effect.map(request, (newTokens) => ({ tokens: newTokens, source: "refresh" }))).pipe(
      Effect.as(true),
      Effect.catchTag("Rejected", ({ code }) =>
        Effect.sync(() => {
          const registration = code === "invalid_client" ? undefined : tokens.registration
          cache.setInMemory({ source, tokens: { ...tokens, registration, refreshToken: undefined } })
          return false
        })
      )
    )
  }

  /**
   * Runs once for each token. After a failure the token may still be valid, and otherwise `renewAfterRejection` runs.
   */
  const renewBeforeExpiry = Effect.fnUntraced(function* (entry: CacheEntry | undefined) {
    if (!isRenewalDue(entry, yield* Clock.currentTimeMillis)) return
    yield* Effect.gen(function* () {
      if (!(yield* refreshTokens(entry)) && !grant.isInteractive) yield* runGrant(entry.tokens)
    }).pipe(
      Effect.catch(({ message }) => Effect.logWarning(`Could not renew a token for ${server.origin}. ${message}`))
    )
    const currentEntry = cache.entry
    if (currentEntry?.tokens.accessToken === entry.tokens.accessToken) {
      cache.setInMemory({ ...currentEntry, tokens: { ...currentEntry.tokens, renewAt: undefined } })
    }
  })

  const renewAfterRejection = Effect.fnUntraced(function* (
    entry: CacheEntry | undefined,
    { attempt, sent }: AuthRejection,
    challenge: Discovery.Challenge
  ): Effect.fn.Return<boolean, AuthError> {
    if (entry !== undefined && formatAuthorization(entry.tokens) !== sent["authorization"]) return true
    const isStepUp = challenge.error === "insufficient_scope"
    const isUntried = attempt === 1 || entry?.source === "store"
    const hasNewScopes = challenge.scopes?.some((scope) => !entry?.tokens.scopes.includes(scope)) === true
    if (entry?.source === "grant" && !isUntried && !(isStepUp && hasNewScopes)) return false
    // The user has already been prompted for these scopes, and must not be prompted again on every call.
    if (isStepUp && !hasNewScopes && grant.isInteractive && entry !== undefined && entry.source !== "store")
      return false

    const {
      requiresDpop,
      issuer,
      resource,
      scopes: advertisedScopes
    } = yield* Discovery.discoverTarget(server, challenge, options)
    // Tokens and registrations are never sent to a different issuer.
    const reusableEntry = entry?.tokens.issuer.issuer === issuer.issuer ? entry : undefined
    // A `clientId` without `issuer` is bound to the issuer of its first sign-in.
    if (entry !== reusableEntry && grant.identity !== undefined && options.issuer === undefined) {
      const message = `${server.href} now trusts another issuer, ${quoteText(issuer.issuer)}. If \`clientId\` is registered there, set \`issuer\``
      return yield* new AuthError({ message })
    }
    const isSameTarget =
      reusableEntry?.tokens.resource === resource && (!requiresDpop || reusableEntry.tokens.key !== undefined)
    if (
      isSameTarget &&
      isUntried &&
      !isStepUp &&
      (yield* refreshTokens({ ...reusableEntry, tokens: { ...reusableEntry.tokens, issuer } }))
    ) {
      return true
    }

    // Includes the scopes of previous step-ups, each of which would otherwise need another sign-in.
    const requiredScopes = isStepUp || options.scopes === undefined ? advertisedScopes : []
    const scopes = [...new Set([...(reusableEntry?.tokens.scopes ?? []), ...(options.scopes ?? []), ...requiredScopes])]
    if (scopes.length > MAX_SCOPES) {
      return yield* new AuthError({ message: `${server.href} requests more than ${MAX_SCOPES} scopes` })
    }
    const key = requiresDpop || options.dpop === true ? yield* Dpop.makeKey : undefined
    yield* runGrant({ issuer, resource, scopes, key, registration: reusableEntry && cache.entry?.tokens.registration })
    return true
  })

  const makeHeaders: Credentials["headers"] = ({ method, url }) => {
    if (cache.entry === undefined) return Effect.succeed({})
    const { accessToken, key, scheme } = cache.entry.tokens
    const authorization = formatAuthorization(cache.entry.tokens)
    if (scheme === "Bearer" || key === undefined) return Effect.succeed({ authorization })
    const proof = Dpop.signProof(key, { method, url: new URL(url), nonce, accessToken })
    return Effect.map(proof, (dpop) => ({ authorization, dpop }))
  }

  return {
    headers: (request) =>
      Clock.clockWith((clock) =>
        cache.isLoaded && !isRenewalDue(cache.entry, clock.currentTimeMillisUnsafe())
          ? makeHeaders(request)
          : Effect.flatMap(cache.update(renewBeforeExpiry), () => makeHeaders(request))
      ),

    renew: Effect.fnUntraced(function* (rejection) {
      if (rejection.attempt > MAX_ATTEMPTS) return false
      const challenge = yield* Discovery.parseChallenge(rejection)
      const receivedNonce = getHeader(rejection.headers, "dpop-nonce")
      nonce = receivedNonce ?? nonce
      if (challenge.error === "use_dpop_nonce") return receivedNonce !== undefined
      if (rejection.status !== 401 && challenge.error !== "insufficient_scope") return false
      return yield* cache.update((entry) => renewAfterRejection(entry, rejection, challenge))
    })
  }
}
