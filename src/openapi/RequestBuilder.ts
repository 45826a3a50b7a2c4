/** Builds an HTTP request from a call's arguments. An argument can set only the parameter that it maps to. */
import { unescape } from "node:querystring"
import * as Function from "effect/Function"
import * as Predicate from "effect/Predicate"
import * as Result from "effect/Result"
import type { JsonObject } from "../protocol/Json.ts"
import { quoteText } from "../protocol/McpError.ts"
import type { RequestBody } from "./RequestBody.ts"
import * as EmptyValues from "./EmptyValues.ts"
import type { Input } from "./Input.ts"
import type * as BodyEncoder from "./BodyEncoder.ts"
import * as MethodOverride from "./MethodOverride.ts"
import type { Method } from "./Operation.ts"
import type { ParameterValue, Parameter, ParameterLocation } from "./Parameters.ts"
import * as PathTemplate from "./PathTemplate.ts"
import { getSlotKey, type ResolvedCredential, type Slot } from "./ResolvedCredential.ts"
import * as ParameterStyle from "./ParameterStyle.ts"
import type * as HttpRequester from "./HttpRequester.ts"

export interface RequestTemplate {
  readonly method: Method
  readonly base: URL
  readonly template: PathTemplate.Template
  readonly getShadowingPaths: () => ReadonlyArray<PathTemplate.ShadowingPath>
  readonly encodedSlashes: boolean
  readonly accept: string
  readonly input: Input
  readonly body: RequestBody | undefined
  /** Whether a credential or a constant uses `slot`. */
  readonly isSlotReserved: (slot: Slot) => boolean
  /** Whether a parameter uses `slot`. */
  readonly isSlotUsed: (slot: Slot) => boolean
}

/** Adds credentials to a prepared request. */
export type PreparedRequest = (credentials: ReadonlyArray<ResolvedCredential>) => HttpRequester.Request

/** Headers that frame the message, select its host, path or method, or come from the description or the credentials. */
const RESERVED_HEADERS =
  /^(host|connection|keep-alive|upgrade|te|trailer|expect|(transfer|accept|content)-encoding|content-(length|type)|accept|authorization|cookie|proxy-.*|forwarded|x-forwarded-.*|x-(http-)?method(-override)?|x-(original|rewrite)-url)$/i

const TOKEN = /^[\w!#$%&'*+.^`|~-]+$/
const COOKIE_VALUE = /^[!-:<-[\]-~]*$/

export const isReserved = ({ name, location }: Parameter): boolean =>
  location === "header" && (RESERVED_HEADERS.test(name) || !TOKEN.test(name))

const isWellFormed = (value: unknown): boolean =>
  typeof value === "string"
    ? value.isWellFormed()
    : !Predicate.isObjectKeyword(value) ||
      (Object.keys(value).every(isWellFormed) && Object.values(value).every(isWellFormed))

const encodeHeader = ({
  alias,
  parameter: { name, style },
  value
}: ParameterValue): Result.Result<ParameterStyle.Pair, string> => {
  const text = ParameterStyle.toText(name, value, style, Function.identity)
  return /^[\t\x20-\x7e\xa0-\xff]*$/.test(text)
    ? Result.succeed([name.toLowerCase(), text])
    : Result.fail(`${alias}: must be one line of Latin-1 text, since it is a header`)
}

/** The keys of an exploded object become parameter names, so this fails if a key would override another parameter. */
const encodePairs = (
  requestTemplate: RequestTemplate,
  passedSlots: ReadonlySet<string>,
  { alias, parameter, value }: ParameterValue
): Result.Result<ReadonlyArray<ParameterStyle.Pair>, string> => {
  const { name, location, memberNames, style } = parameter
  const isVerbatim = location === "cookie" && style.name === "cookie"
  const encode = location === "query" ? ParameterStyle.getQueryEncoder(style) : ParameterStyle.percentEncode
  const pairs = ParameterStyle.toPairs(name, value, style, isVerbatim ? Function.identity : encode)
  if (isVerbatim && !pairs.every(([key, text]) => TOKEN.test(key) && COOKIE_VALUE.test(text)))
    return Result.fail(`${alias}: must be ASCII without spaces, semicolons or backslashes, since it is a cookie`)
  const isConflicting = (key: string): boolean =>
    MethodOverride.isOverrideName(key) ||
    requestTemplate.isSlotReserved({ location, name: key }) ||
    (memberNames.includes(key)
      ? passedSlots.has(getSlotKey({ location, name: key }))
      : requestTemplate.isSlotUsed({ location, name: key }))
  const conflictingKey = pairs.map(([key]) => unescape(key)).find((key) => key !== name && isConflicting(key))
  return conflictingKey === undefined
    ? Result.succeed(pairs)
    : Result.fail(`${alias}: must not set ${quoteText(conflictingKey)}`)
}

const isWholeQuery = ({ parameter }: ParameterValue): boolean => parameter.style.name === "querystring"

/** The text is percent-encoded as a whole, so it cannot set a parameter. */
const encodeWholeQuery = ({ parameter: { name, style }, value }: ParameterValue): string =>
  ParameterStyle.toText(name, value, style, ParameterStyle.percentEncode)

const encodeBody = (
  body: RequestBody | undefined,
  value: unknown
): Result.Result<BodyEncoder.EncodedBody | undefined, string> => {
  if (body === undefined || value === undefined) return Result.succeed(undefined)
  return Result.flatMap(body.encode(value), (encodedBody) => {
    const overrideName = MethodOverride.listFieldNames(encodedBody).find(
      (name) => MethodOverride.isOverrideName(name) && !body.fields.some((field) => field.name === name)
    )
    return overrideName === undefined
      ? Result.succeed(encodedBody)
      : Result.fail(`the body must not set ${quoteText(overrideName)}`)
  })
}

const encodeArguments = function* (requestTemplate: RequestTemplate, args: JsonObject) {
  if (!isWellFormed(args)) return yield* Result.fail("a string contains a lone surrogate")
  const { accept, base, method, template } = requestTemplate
  const values = yield* requestTemplate.input.splitArguments(args)
  const parameters = yield* EmptyValues.selectParameters(values.parameters, method)
  const selectByLocation = (location: ParameterLocation): ReadonlyArray<ParameterValue> =>
    parameters.filter((argument) => argument.parameter.location === location)

  const path = yield* PathTemplate.expand(
    template,
    parameters,
    requestTemplate.getShadowingPaths(),
    requestTemplate.encodedSlashes
  )
  const passedSlots = new Set(parameters.map(({ parameter }) => getSlotKey(parameter)))
  const encodeArgument = (argument: ParameterValue) => encodePairs(requestTemplate, passedSlots, argument)
  const headers = yield* Result.all(selectByLocation("header").map(encodeHeader))
  const cookies = yield* Result.all(selectByLocation("cookie").map(encodeArgument))
  const query = yield* Result.all(selectByLocation("query").filter(Predicate.not(isWholeQuery)).map(encodeArgument))
  // Springfox declares a constant of the path's query as a parameter too.
  const constantPairs = template.query.split("&")
  const queryPairs = query.flat().filter((pair) => !constantPairs.includes(pair.join("=")))
  const body = yield* encodeBody(requestTemplate.body, values.body)

  return (credentials: ReadonlyArray<ResolvedCredential>): HttpRequester.Request => {
    const encodeCredentials = (
      location: ParameterLocation,
      encode: ParameterStyle.Encoder
    ): ReadonlyArray<ParameterStyle.Pair> =>
      credentials
        .filter((credential) => credential.location === location)
        .map(({ name, value }) => [encode(name), encode(value)])
    const credentialHeaders = Object.fromEntries(
      encodeCredentials("header", Function.identity).map(([name, value]) => [name.toLowerCase(), value])
    )
    const search = [
      base.search.slice(1),
      template.query,
      ...selectByLocation("query").filter(isWholeQuery).map(encodeWholeQuery),
      ParameterStyle.joinPairs([...queryPairs, ...encodeCredentials("query", ParameterStyle.percentEncode)], "&")
    ]
      .filter(Boolean)
      .join("&")
    const cookie = [
      ParameterStyle.joinPairs([...cookies.flat(), ...encodeCredentials("cookie", Function.identity)], "; "),
      credentialHeaders.cookie
    ]
      .filter(Boolean)
      .join("; ")
    return {
      method,
      origin: base.origin,
      path: base.pathname.replace(/\/$/, "") + path + (search === "" ? "" : `?${search}`),
      headers: {
        accept,
        ...Object.fromEntries(headers),
        ...credentialHeaders,
        ...(cookie !== "" && { cookie }),
        ...(body && { "content-type": body.contentType })
      },
      body: body?.bytes
    }
  }
}

/** Fails with a message if `args` cannot be sent. */
export const prepare = (requestTemplate: RequestTemplate, args: JsonObject): Result.Result<PreparedRequest, string> =>
  // The generator function is created once, because V8 allocates a new prototype for each one that it creates.
  Result.gen(() => encodeArguments(requestTemplate, args))
