/**
 * Repairs a server's invalid data where it has only one possible meaning. Go writes `null` for an empty list,
 * Java, C# and Python write `null` for an absent field, and PHP writes `[]` for an empty object.
 */
import * as Predicate from "effect/Predicate"
import * as Schema from "effect/Schema"
import * as SchemaAST from "effect/SchemaAST"
import * as Memo from "../internal/Memo.ts"
import type { JsonObject } from "../protocol/Json.ts"
import { Code } from "../protocol/McpError.ts"

const isEmptyArray = (value: unknown): boolean => Array.isArray(value) && value.length === 0

/** Converts the canonical string form of a number, such as `"7"`. Returns any other `value` unchanged. */
export const parseNumber = <A>(value: A): A | number =>
  typeof value === "string" && String(Number(value)) === value ? Number(value) : value

const repairError = (error: unknown): unknown => {
  if (typeof error === "string") return { code: Code.Internal, message: error }
  if (!Predicate.isObject(error)) return error
  const code = parseNumber(error.code)
  return { ...error, code: Number.isInteger(code) ? code : Code.Internal, message: error.message ?? "" }
}

/** Repairs the JSON-RPC envelope of `message`. The caller must validate the return value. */
export const repairEnvelope = (message: JsonObject): JsonObject => {
  const { error, id, jsonrpc, method, params, result } = message
  const hasError = Predicate.isNotNullish(error)
  // A JSON log line or an HTTP error body also lacks `jsonrpc`, so only an otherwise valid success may omit it.
  if (jsonrpc !== "2.0" && (Predicate.isNotNullish(method) || hasError || !Predicate.isObject(result))) return message
  if (Predicate.isString(method)) {
    return {
      jsonrpc,
      method,
      id: id === null && method.startsWith("notifications/") ? undefined : id,
      params: params === null || isEmptyArray(params) ? undefined : params
    }
  }
  if (hasError) return Predicate.isNotNullish(result) ? message : { jsonrpc, id, error: repairError(error) }
  return { jsonrpc: "2.0", id, result: result === null || isEmptyArray(result) ? {} : result }
}

const getGuard = Memo.memoizeWeak((ast: SchemaAST.AST): ((value: unknown) => boolean) =>
  Schema.is(Schema.make<Schema.Codec<unknown>>(ast))
)

/** Whether `value` matches the protocol type `ast`, and so needs no repair. */
export const isValid = (ast: SchemaAST.AST, value: unknown): boolean => getGuard(ast)(value)

const repairStruct = ({ propertySignatures }: SchemaAST.Objects, value: JsonObject): JsonObject => {
  const fields = new Map<PropertyKey, unknown>(Object.entries(value).filter(([, field]) => field !== null))
  for (const { name, type } of propertySignatures) {
    const field = value[String(name)]
    // An absent capability may be written as `false`.
    if (field === false && SchemaAST.isOptional(type) && !getGuard(type)(false)) fields.delete(name)
    else if (Predicate.isNotNullish(field)) fields.set(name, repairValue(type, field))
    else if (field === null && getGuard(type)(null)) fields.set(name, null)
    else if (SchemaAST.isOptional(type)) continue
    else if (type._tag === "Arrays" && field === null) fields.set(name, [])
    else if (type._tag === "Declaration" && field === null) fields.set(name, {})
    // Go omits an empty string. A block with another field may have its text there.
    else if (name === "text" && value.type === "text" && fields.size === 1) fields.set(name, "")
  }
  return Object.fromEntries(fields)
}

/** Repairs `value` to match the protocol type `ast`. A valid or irreparable part is returned unchanged. */
export const repairValue = (ast: SchemaAST.AST, value: unknown): unknown => {
  if (isValid(ast, value)) return value
  if (ast._tag === "Union") {
    for (const member of ast.types) {
      const repairedValue = repairValue(member, value)
      if (getGuard(member)(repairedValue)) return repairedValue
    }
    return value
  }
  // A capability may be written as `true`.
  const isEmptyObject = value === true || isEmptyArray(value)
  if (ast._tag === "Objects" && Predicate.isObject(value)) return repairStruct(ast, value)
  if (ast._tag === "Objects" || ast._tag === "Declaration") return isEmptyObject ? {} : value
  if (ast._tag === "Arrays") {
    const [element] = ast.rest
    if (Predicate.isObject(value)) return Object.keys(value).length === 0 ? [] : value
    // An icon's `sizes` was one string in a draft of the specification.
    if (element?._tag === "String" && typeof value === "string") return [value]
    return element !== undefined && Array.isArray(value) ? value.map((item) => repairValue(element, item)) : value
  }
  if (ast._tag === "Number") return parseNumber(value)
  if (ast._tag === "String") return typeof value === "number" || typeof value === "bigint" ? String(value) : value
  if (ast._tag === "Boolean") return value === "true" ? true : value === "false" ? false : value
  if (ast._tag === "Literal") return typeof value === "string" ? value.toLowerCase() : value
  return value
}
