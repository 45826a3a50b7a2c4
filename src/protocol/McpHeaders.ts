/**
 * The MCP request headers, which repeat parts of a stateless request's body so that a proxy can route without parsing
 * it.
 */
import { isUtf8 } from "node:buffer"
import * as Predicate from "effect/Predicate"
import * as Result from "effect/Result"
import * as Memo from "../internal/Memo.ts"
import * as RequestMeta from "./RequestMeta.ts"
import type { JsonObject } from "./Json.ts"
import * as JsonSchema from "./JsonSchema.ts"
import type * as JsonRpc from "./JsonRpc.ts"
import * as McpError from "./McpError.ts"

/** HTTP headers by lowercase name. */
export type Headers = Readonly<Record<string, string | ReadonlyArray<string> | undefined>>

/** Returns the header `name`, with repeated values joined by commas. */
export const getHeader = (headers: Headers, name: string): string | undefined => {
  const value = headers[name]
  return typeof value === "object" ? value.join(", ") : value
}

/** Returns the host that a request addresses, which HTTP/2 sends as `:authority`. */
export const getHost = (headers: Headers): string | undefined =>
  getHeader(headers, "host") ?? getHeader(headers, ":authority")

const BASE64_PREFIX = "=?base64?"
const BASE64_SUFFIX = "?="

const isWrapped = (text: string): boolean =>
  text.length >= BASE64_PREFIX.length + BASE64_SUFFIX.length &&
  text.startsWith(BASE64_PREFIX) &&
  text.endsWith(BASE64_SUFFIX)

const isPrintable = (text: string): boolean => !/[^\x20-\x7e]/.test(text)

/** Encodes `text` as a header value, in the `=?base64?…?=` form unless it is safe to send literally. */
export const encode = (text: string): string =>
  isPrintable(text) && text === text.trim() && !isWrapped(text)
    ? text
    : BASE64_PREFIX + Buffer.from(text).toString("base64") + BASE64_SUFFIX

/** Reverses `encode`. Returns undefined if `value` is not a valid MCP header value. */
export const decode = (value: string): string | undefined => {
  if (!isWrapped(value)) return /[^\t\x20-\x7e]/.test(value) ? undefined : value
  const base64 = value.slice(BASE64_PREFIX.length, -BASE64_SUFFIX.length)
  const bytes = Buffer.from(base64, "base64")
  // Node's decoder accepts invalid padding and characters, which the protocol forbids.
  return bytes.toString("base64") === base64 && isUtf8(bytes) ? bytes.toString() : undefined
}

const nameKeyByMethod: ReadonlyMap<string, string> = new Map([
  ["tools/call", "name"],
  ["prompts/get", "name"],
  ["resources/read", "uri"],
  ["tasks/get", "taskId"],
  ["tasks/update", "taskId"],
  ["tasks/cancel", "taskId"]
])

/** Returns the value of `Mcp-Name`: the name, URI or id of the request's tool, prompt, resource or task. */
export const getName = (method: string, params: JsonObject | undefined): string | undefined => {
  const key = nameKeyByMethod.get(method)
  const name = key === undefined ? undefined : params?.[key]
  return typeof name === "string" ? name : undefined
}

const makeMismatchError = (name: string, value: string | undefined): McpError.McpError =>
  McpError.headerMismatch(`The ${name} header ${value === undefined ? "is missing" : "does not match the body"}`)

/** Returns a `HeaderMismatch` error unless `MCP-Protocol-Version`, `Mcp-Method` and `Mcp-Name` match the request. */
export const checkRequest = ({ method, params }: JsonRpc.Request, headers: Headers): McpError.McpError | undefined => {
  const bodyVersion = RequestMeta.getVersion(params)
  // A missing or malformed version in `_meta` takes precedence, and `RequestMeta.read` reports it.
  if (typeof bodyVersion !== "string") return undefined
  const version = getHeader(headers, "mcp-protocol-version")
  if (version !== bodyVersion) return makeMismatchError("MCP-Protocol-Version", version)
  const headerMethod = getHeader(headers, "mcp-method")
  if (headerMethod !== method) return makeMismatchError("Mcp-Method", headerMethod)
  const name = getName(method, params)
  if (name === undefined) return undefined
  const headerName = getHeader(headers, "mcp-name")
  return headerName !== undefined && decode(headerName) === name ? undefined : makeMismatchError("Mcp-Name", headerName)
}

/** An argument that its schema marks with `x-mcp-header`. */
export interface Param {
  /** The lowercase header name, such as `mcp-param-region`. */
  readonly header: string
  readonly path: ReadonlyArray<string>
}

const TOKEN = /^[!#$%&'*+.^_`|~0-9A-Za-z-]+$/
const headerTypes: ReadonlyArray<unknown> = ["string", "integer", "boolean"]

const findParams = (inputSchema: JsonObject): Result.Result<ReadonlyArray<Param>, string> => {
  const params = new Map<string, Param>()
  let issue: string | undefined
  // `path` is undefined below any keyword other than `properties`.
  const visitSchema = (schema: JsonObject, path: ReadonlyArray<string> | undefined): void => {
    const name = schema["x-mcp-header"]
    if (name !== undefined) {
      const types = JsonSchema.getTypes(schema).filter((type) => type !== "null")
      if (typeof name !== "string" || !TOKEN.test(name)) issue = "x-mcp-header must be a valid header name"
      else if (path === undefined || path.length === 0) issue = `x-mcp-header "${name}" must be on a plain property`
      else if (types.length !== 1 || !headerTypes.includes(types[0])) {
        issue = `x-mcp-header "${name}" must be on a string, an integer or a boolean`
      } else if (params.has(name.toLowerCase())) issue = `x-mcp-header "${name}" is used twice`
      else params.set(name.toLowerCase(), { header: `mcp-param-${name.toLowerCase()}`, path })
    }
    JsonSchema.forEachChild(schema, (child, keyword, key) =>
      visitSchema(
        child,
        keyword === "properties" && path !== undefined && key !== undefined ? [...path, key] : undefined
      )
    )
  }
  visitSchema(inputSchema, [])
  return issue === undefined ? Result.succeed([...params.values()]) : Result.fail(issue)
}

/** Returns the header parameters of a tool, or the reason why an `x-mcp-header` is invalid. Cached for each schema. */
export const getParams: typeof findParams = Memo.memoizeWeak(findParams)

const getPrimitive = (args: unknown, path: ReadonlyArray<string>): string | number | bigint | boolean | undefined => {
  const value = path.reduce((parent, key) => (Predicate.isObject(parent) ? parent[key] : undefined), args)
  return Predicate.isString(value) ||
    Predicate.isNumber(value) ||
    Predicate.isBigInt(value) ||
    Predicate.isBoolean(value)
    ? value
    : undefined
}

/** Returns the `Mcp-Param-*` headers for the values of `params` in `args`. */
export const encodeParams = (params: ReadonlyArray<Param>, args: unknown): Record<string, string> =>
  Object.fromEntries(
    params.flatMap((param) => {
      const value = getPrimitive(args, param.path)
      return value === undefined ? [] : [[param.header, encode(String(value))]]
    })
  )

/** Returns a `HeaderMismatch` error unless each `Mcp-Param-*` header matches its value in `args`. */
export const checkParams = (
  inputSchema: JsonObject,
  args: unknown,
  headers: Headers
): McpError.McpError | undefined => {
  const params = getParams(inputSchema)
  if (Result.isFailure(params)) return undefined
  for (const param of params.success) {
    const value = getPrimitive(args, param.path)
    const headerValue = getHeader(headers, param.header)
    if (value === undefined && headerValue === undefined) continue
    const text = headerValue === undefined ? undefined : decode(headerValue)
    const isMatch =
      typeof value === "number"
        ? text !== undefined && /^-?\d+(\.\d+)?$/.test(text) && Number(text) === value
        : value !== undefined && text === String(value)
    if (!isMatch) return makeMismatchError(param.header, headerValue)
  }
  return undefined
}
