/**
 * Detects the values that a serialization style would lose. OpenAPI's styles follow RFC 6570, which treats `null`, `[]`
 * and `{}` as undefined. The empty string is a defined value in every style.
 */
import * as Equal from "effect/Equal"
import * as Predicate from "effect/Predicate"
import * as Result from "effect/Result"
import * as Json from "../protocol/Json.ts"
import { quoteText } from "../protocol/McpError.ts"
import { toObject } from "./Description.ts"
import { isRead, type Method } from "./Operation.ts"
import type { ParameterValue } from "./Parameters.ts"
import type { Style } from "./ParameterStyle.ts"

type Serialization = Pick<Style, "name" | "explode" | "isJson">

interface LostValue {
  readonly path: string
  readonly value: unknown
}

const findLostValue = (path: string, value: unknown, style: Serialization, isDeep: boolean): LostValue | undefined => {
  if (value === null) return { path, value }
  if (!Predicate.isObjectKeyword(value)) return undefined
  const members = Object.entries(value)
  // Without `explode`, an empty array or object is sent as `name=`.
  if (members.length === 0) return isDeep || style.explode ? { path, value } : undefined
  // Unless `isDeep`, a nested array or object is written as JSON.
  return members
    .values()
    .filter(([, member]) => isDeep || member === null)
    .map(([key, member]) => findLostValue(`${path}[${key}]`, member, style, isDeep))
    .find(Predicate.isNotUndefined)
}

/** Fails if `style` would lose `value` or one of its members. `target` names the part of the request in the message. */
export const check = (
  name: string,
  value: unknown,
  style: Serialization,
  target: string
): Result.Result<void, string> => {
  const isDeep = style.name === "deepObject" || (style.explode && Predicate.isObject(value))
  const lostValue = style.isJson ? undefined : findLostValue(name, value, style, isDeep)
  return lostValue === undefined
    ? Result.void
    : Result.fail(
        `${quoteText(lostValue.path).slice(1, -1)}: ${Json.stringify(lostValue.value)} cannot be represented in ${target}`
      )
}

/**
 * Whether `value` equals the omitted parameter's value: its `default`, or `null` if it has no default, or an object
 * with none of its `memberNames`.
 */
const isEquivalentToOmission = ({ parameter: { isRequired, memberNames, schema }, value }: ParameterValue): boolean =>
  !isRequired &&
  (Equal.equals(value, toObject(schema).default ?? null) || (memberNames.length > 0 && Equal.equals(value, {})))

const isEmpty = (value: unknown): boolean =>
  value === null || (Predicate.isObjectKeyword(value) && Object.keys(value).length === 0)

/** Clients pass an empty value for a filter that they do not use. Omitting it from a read changes no data. */
const isUnusedFilter = ({ parameter, value }: ParameterValue, method: Method): boolean =>
  isRead(method) && !parameter.isRequired && isEmpty(value)

const removeEmptyMembers = (value: unknown): unknown =>
  Predicate.isObject(value)
    ? Object.fromEntries(
        Object.entries(value)
          .map(([key, member]) => [key, removeEmptyMembers(member)] as const)
          .filter(([, member]) => !isEmpty(member))
      )
    : value

/** Each member of an exploded query object is a separate parameter, so in a read it may be an unused filter too. */
const removeUnusedFilters = (argument: ParameterValue, method: Method): ParameterValue => {
  const { location, style } = argument.parameter
  const hasMemberParameters = location === "query" && !style.isJson && (style.explode || style.name === "deepObject")
  return isRead(method) && hasMemberParameters ? { ...argument, value: removeEmptyMembers(argument.value) } : argument
}

/** Returns the parameters to send, or fails on the first parameter whose value can be neither sent nor omitted. */
export const selectParameters = (
  parameters: ReadonlyArray<ParameterValue>,
  method: Method
): Result.Result<ReadonlyArray<ParameterValue>, string> => {
  const selectedParameters: Array<ParameterValue> = []
  for (const argument of parameters.map((parameter) => removeUnusedFilters(parameter, method))) {
    const { location, style } = argument.parameter
    // A header is one value with or without `explode`, so an empty array or object is an empty header.
    const serialization = location === "header" ? { ...style, explode: false } : style
    const checkResult = check(argument.alias, argument.value, serialization, `a ${location} parameter`)
    if (Result.isSuccess(checkResult)) selectedParameters.push(argument)
    else if (!isEquivalentToOmission(argument) && !isUnusedFilter(argument, method))
      return Result.fail(checkResult.failure)
  }
  return Result.succeed(selectedParameters)
}
