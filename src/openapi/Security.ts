/** Matches configured credentials to a description's security schemes, and selects the credentials for each call. */
import * as Cache from "effect/Cache"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Predicate from "effect/Predicate"
import * as Redacted from "effect/Redacted"
import * as TokenEndpoint from "../client/oauth/TokenEndpoint.ts"
import * as Redaction from "../internal/Redaction.ts"
import { reveal, type Secret } from "../internal/Secret.ts"
import type { JsonObject } from "../protocol/Json.ts"
import { quoteText } from "../protocol/McpError.ts"
import { ToolError } from "../server/feature/HandlerErrors.ts"
import { type Description, toArray, toNonBlankString, toObject } from "./Description.ts"
import * as OpenApiError from "./OpenApiError.ts"
import type { ParameterLocation } from "./Parameters.ts"
import * as Options from "./Options.ts"
import { getSlotKey, type ResolvedCredential, type Slot } from "./ResolvedCredential.ts"
import * as Swagger from "./Swagger.ts"

/** A security scheme of the description, with its configured credential. */
interface Scheme {
  readonly slot: Slot
  readonly resolveCredential: (scopes: ReadonlyArray<string>, base: URL) => Effect.Effect<ResolvedCredential, ToolError>
}

const AUTHORIZATION: Slot = { location: "header", name: "authorization" }

const isSecret = (credential: Options.Credential): credential is Secret =>
  typeof credential === "string" || Redacted.isRedacted(credential)

const makeStaticScheme = (slot: Slot, value: string, ...secrets: ReadonlyArray<string>): Scheme => ({
  slot,
  resolveCredential: () => Effect.succeed({ ...slot, value, secrets })
})

const findTokenUrl = ({ flows }: JsonObject): string | undefined =>
  [toObject(flows).clientCredentials, ...Object.values(toObject(flows))]
    .map((flow) => toNonBlankString(toObject(flow).tokenUrl))
    .find((url) => url !== undefined)

const makeOAuthScheme = Effect.fnUntraced(function* (
  client: Options.OAuthClient,
  tokenUrl: string
): Effect.fn.Return<Scheme> {
  const tokens = yield* Cache.makeWith(
    ({ scope, url }: { readonly url: string; readonly scope: string }) =>
      TokenEndpoint.send(
        { issuer: url, token_endpoint: url },
        { identity: client, grantType: "client_credentials", parameters: { scope }, secretParameters: {} }
      ),
    {
      capacity: 1000,
      // Tokens are cached for 90% of their lifetime, so that none expires in transit.
      timeToLive: (exit) => (Exit.isSuccess(exit) ? Duration.seconds((exit.value.expires_in ?? 3600) * 0.9) : 0)
    }
  )
  return {
    slot: AUTHORIZATION,
    resolveCredential: (requiredScopes, base) => {
      const key = {
        url: URL.parse(tokenUrl, base.href)?.href ?? tokenUrl,
        scope: (client.scopes ?? requiredScopes).join(" ")
      }
      return Effect.mapBoth(Cache.get(tokens, key), {
        onFailure: ({ message }) => new ToolError(`Cannot obtain an access token for the API. ${message}`),
        onSuccess: (token) => ({
          ...AUTHORIZATION,
          value: `Bearer ${token.access_token}`,
          secrets: [],
          invalidate: Effect.asVoid(Cache.invalidateWhen(tokens, key, (cachedToken) => cachedToken === token))
        })
      })
    }
  }
})

const resolveCallerToken = (
  { getToken, invalidateToken }: Options.CallerTokens,
  callerId: string
): Effect.Effect<ResolvedCredential, ToolError> =>
  Effect.map(getToken(callerId), (token) => ({
    ...AUTHORIZATION,
    value: `Bearer ${token}`,
    secrets: [],
    invalidate: invalidateToken(callerId, token)
  }))

/** Whether `credential` is empty or undefined, as when it comes from an unset environment variable. */
const isUnset = (credential: Options.Credential | undefined): boolean => {
  if (!credential || isSecret(credential)) return reveal(credential ?? "").trim() === ""
  // An API that uses its key as the username accepts an empty password.
  if ("username" in credential) return [credential.username, credential.password].some(Predicate.isUndefined)
  return isUnset(credential.clientSecret)
}

/** Fails with a message if `credential` does not match the type of `scheme`. */
const makeScheme = (scheme: JsonObject, credential: Options.Credential): Effect.Effect<Scheme, string> => {
  const kind = scheme.type === "http" ? String(scheme.scheme).toLowerCase() : scheme.type
  if (kind === "mutualTLS" || kind === "digest") return Effect.fail(`is ${kind}, which is not supported`)
  if (isUnset(credential)) return Effect.fail("has a credential that is empty or undefined")
  if (kind === "basic") {
    if (isSecret(credential) || !("username" in credential)) return Effect.fail("needs a username and a password")
    const password = reveal(credential.password)
    const pair = Buffer.from(`${credential.username}:${password}`).toString("base64")
    // If the password is empty or a placeholder such as `x`, the username is the API key.
    return Effect.succeed(
      makeStaticScheme(AUTHORIZATION, `Basic ${pair}`, password.length > 1 ? password : credential.username)
    )
  }
  if (isSecret(credential)) {
    const secret = reveal(credential).trim()
    if (kind === "apiKey") {
      const location = scheme.in === "query" || scheme.in === "cookie" ? scheme.in : "header"
      return Effect.succeed(makeStaticScheme({ location, name: String(scheme.name) }, secret))
    }
    const authScheme = scheme.type === "http" && kind !== "bearer" ? String(scheme.scheme) : "Bearer"
    return Effect.succeed(makeStaticScheme(AUTHORIZATION, `${authScheme} ${secret.replace(/^bearer /i, "")}`))
  }
  if (kind === "apiKey" || !("clientId" in credential)) return Effect.fail("needs a key or a token")
  const tokenUrl = credential.tokenUrl ?? findTokenUrl(scheme)
  return tokenUrl === undefined ? Effect.fail("needs a tokenUrl") : makeOAuthScheme(credential, tokenUrl)
}

/** Returns the credentials of one call. If two use the same slot, the later credential takes precedence. */
export type ResolveCredentials = (
  callerId: string | undefined
) => Effect.Effect<ReadonlyArray<ResolvedCredential>, ToolError>

export interface Security {
  /** Whether any call or caller sends a credential in `slot`. No argument may set such a slot. */
  readonly isReserved: (slot: Slot) => boolean
  /**
   * Selects the schemes of an operation: those of the first satisfied alternative, and those that fill a parameter in
   * `declaredSlots`.
   */
  readonly makeResolver: (
    alternatives: ReadonlyArray<JsonObject>,
    declaredSlots: ReadonlyArray<Slot>,
    base: URL
  ) => ResolveCredentials
  /** Returns the query parameters of `base`, which are sent with every call and may be credentials. */
  readonly getQueryCredentials: (base: URL) => ReadonlyArray<ResolvedCredential>
}

// A query value of at least this length is treated as an API key, regardless of its name.
const MIN_API_KEY_LENGTH = 16

export const make = Effect.fnUntraced(function* (
  description: Description,
  { callerTokens, credentials = {}, headers }: Options.Options
): Effect.fn.Return<Security, OpenApiError.OpenApiError> {
  const declaredSchemes =
    description.version === "2.0"
      ? Swagger.getSecuritySchemes(description)
      : toObject(toObject(description.root.components).securitySchemes)

  const schemes = new Map<string, Scheme>()
  for (const [name, credential] of Options.toMap(credentials.schemes)) {
    const scheme = Object.hasOwn(declaredSchemes, name)
      ? Effect.fromResult(OpenApiError.tryMapping(() => description.dereference(declaredSchemes[name])))
      : Effect.fail(
          `is not in the description, which has ${Object.keys(declaredSchemes).map(quoteText).join(", ") || "none"}`
        )
    const configuredScheme = yield* scheme.pipe(
      Effect.flatMap((definition) => makeScheme(definition, credential)),
      Effect.mapError((message) => OpenApiError.make(`The security scheme ${quoteText(name)} ${message}`))
    )
    schemes.set(name, configuredScheme)
  }

  const keyNames = new Set(
    Object.values(declaredSchemes).map((scheme) => toNonBlankString(toObject(scheme).name)?.toLowerCase())
  )
  const toCredential = (location: ParameterLocation, name: string, value: string): ResolvedCredential =>
    Redaction.isCredentialName(name) ||
    keyNames.has(name.toLowerCase()) ||
    (location === "query" && value.length >= MIN_API_KEY_LENGTH)
      ? { location, name, value, secrets: [] }
      : { location, name, value }
  const fromHeaders = (values: Options.Headers = {}): ReadonlyArray<ResolvedCredential> =>
    Object.entries(values).map(([name, value]) => toCredential("header", name, value))

  const sharedHeaders = fromHeaders(headers)
  const callers = new Map(
    [...Options.toMap(credentials.callers)].map(([id, caller]) => [id, fromHeaders(caller.headers)])
  )
  const allHeaders = [sharedHeaders, ...callers.values()].flat()
  const invalidHeader = allHeaders.find(({ value }) => !Predicate.isString(value))
  if (invalidHeader !== undefined)
    return yield* OpenApiError.make(`The header ${quoteText(invalidHeader.name)} must be a string`)
  const reservedSlots = new Set([...allHeaders, ...[...schemes.values()].map(({ slot }) => slot)].map(getSlotKey))
  if (callerTokens !== undefined) reservedSlots.add(getSlotKey(AUTHORIZATION))

  return {
    isReserved: (slot) => reservedSlots.has(getSlotKey(slot)),
    // Some servers decode `+` as a space, but in a pasted key it is literal, so both decodings are returned.
    getQueryCredentials: ({ search }) =>
      [...new URLSearchParams(`${search}&${search.slice(1).replaceAll("+", "%2B")}`)].map(([name, value]) =>
        toCredential("query", name, value)
      ),
    makeResolver: (alternatives, declaredSlots, base) => {
      const satisfiedRequirement = alternatives
        .map((requirement) => Object.entries(requirement))
        .find((requirement) => requirement.length > 0 && requirement.every(([name]) => schemes.has(name)))
      const requiredSchemes = (satisfiedRequirement ?? []).flatMap(([name, scopes]) => {
        const scheme = schemes.get(name)
        return scheme === undefined ? [] : { scheme, scopes: toArray(scopes).map(String) }
      })
      const filledSlots = new Set(
        [...sharedHeaders, ...requiredSchemes.map(({ scheme }) => scheme.slot)].map(getSlotKey)
      )
      const parameterSchemes = declaredSlots.map(getSlotKey).flatMap((key) => {
        const scheme = filledSlots.has(key) ? undefined : schemes.values().find(({ slot }) => getSlotKey(slot) === key)
        return scheme === undefined ? [] : { scheme, scopes: [] }
      })
      const selectedSchemes = [...requiredSchemes, ...parameterSchemes]
      return (callerId) => {
        const callerHeaders = (callerId === undefined ? undefined : callers.get(callerId)) ?? []
        const credentialEffects = selectedSchemes.map(({ scheme, scopes }) => scheme.resolveCredential(scopes, base))
        if (callerTokens !== undefined) credentialEffects.push(resolveCallerToken(callerTokens, callerId ?? ""))
        return Effect.map(Effect.all(credentialEffects), (resolvedCredentials) =>
          sharedHeaders.concat(resolvedCredentials, callerHeaders)
        )
      }
    }
  }
})
