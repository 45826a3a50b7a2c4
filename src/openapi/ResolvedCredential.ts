/** Credentials as they are sent to an API, and their redaction in responses. */
import type * as Effect from "effect/Effect"
import { BoundedMap } from "../internal/BoundedMap.ts"
import * as Redaction from "../internal/Redaction.ts"
import type { ParameterLocation } from "./Parameters.ts"

/** Identifies a header, cookie, query parameter or path parameter of a request. */
export interface Slot {
  readonly location: ParameterLocation
  readonly name: string
}

/** A credential's value, with its location in the request. */
export interface ResolvedCredential extends Slot {
  readonly value: string
  /** Other strings that reveal the credential and must be redacted. Undefined if `value` may not be a secret. */
  readonly secrets?: ReadonlyArray<string>
  /** Invalidates a cached token, so that the next call requests a new token. */
  readonly invalidate?: Effect.Effect<void>
}

export const getSlotKey = ({ name, location }: Slot): string => `${location} ${name.toLowerCase()}`

// A shorter value, such as the password `x` beside a key, occurs in any text. It is redacted only after its name.
const MIN_LENGTH = 4
// A shorter value of a cookie or query parameter that is not a credential is a setting, such as `dark`, `json` or `2`.
const MIN_SETTING_LENGTH = 8
const MIN_SUBSTRING_LENGTH_IN_DATA = 16

/**
 * Returns the value, the token after a scheme such as `Bearer`, each cookie, and cookie values of `minLength` or more.
 */
const getSecretParts = ({ secrets = [], value }: ResolvedCredential, minLength: number): ReadonlyArray<string> => {
  const segments = value.split(/[\s;,]+/).flatMap((segment) => {
    const [, cookieValue] = /^[^=]+="?([^="][^"]*)/.exec(segment) ?? []
    // A short segment with no name is a word, as in a passphrase.
    if (cookieValue === undefined) return segment.length < MIN_SUBSTRING_LENGTH_IN_DATA ? [] : [segment]
    return cookieValue.length < minLength ? [segment] : [segment, cookieValue]
  })
  return [value, Redaction.stripScheme(value), ...segments, ...secrets]
}

const makeRedactor = (
  credentials: ReadonlyArray<ResolvedCredential>,
  parts: ReadonlyArray<string>,
  minSubstringLength: number
): Redaction.Redact =>
  Redaction.combine([
    Redaction.makeValuesRedactor(parts, { minLength: MIN_LENGTH, minSubstringLength }),
    ...credentials
      .filter(({ location, value }) => location !== "header" && value !== "")
      .map(({ name, value }) => Redaction.makeAssignmentRedactor(name, value))
  ])

/** Returns the redactor for errors and headers, which redacts every configured value. */
export const makeMessageRedactor = (credentials: ReadonlyArray<ResolvedCredential>): Redaction.Redact =>
  makeRedactor(
    credentials,
    credentials.flatMap((credential) => getSecretParts(credential, MIN_LENGTH)),
    MIN_LENGTH
  )

/** Returns the redactor for response data, which redacts only the values that are known to be secret. */
const makeDataRedactor = (credentials: ReadonlyArray<ResolvedCredential>): Redaction.Redact =>
  makeRedactor(
    credentials.filter(({ secrets, value }) => secrets !== undefined || value.length >= MIN_SETTING_LENGTH),
    credentials.flatMap((credential) =>
      credential.secrets === undefined ? [] : getSecretParts(credential, MIN_SETTING_LENGTH)
    ),
    MIN_SUBSTRING_LENGTH_IN_DATA
  )

const MAX_CACHED_REDACTORS = 64

/** Returns the redactor for the response data of a request with `credentials`. */
export type GetDataRedactor = (credentials: ReadonlyArray<ResolvedCredential>) => Redaction.Redact

/** Caches redactors by the values of their credentials, because each one compiles a pattern for every secret. */
export const makeDataRedactorCache = (): GetDataRedactor => {
  const redactors = new BoundedMap<string, Redaction.Redact>({ maxEntries: MAX_CACHED_REDACTORS })
  return (credentials) => {
    const key = JSON.stringify(
      credentials.map(({ location, name, secrets, value }) => [location, name, value, secrets])
    )
    const cachedRedactor = redactors.get(key)
    if (cachedRedactor !== undefined) return cachedRedactor
    const redactor = makeDataRedactor(credentials)
    redactors.set(key, redactor)
    return redactor
  }
}
