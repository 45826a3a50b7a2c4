/**
 * JSON that preserves every digit of an integer. An integer that a `number` would round is parsed as a `bigint`, and
 * a `bigint` is serialized as an integer literal. Text without such an integer is parsed with no reviver.
 */
import * as Predicate from "effect/Predicate"
import * as Result from "effect/Result"
import * as McpError from "./McpError.ts"

/** A JSON object with unvalidated values. */
export interface JsonObject {
  readonly [key: string]: unknown
}

/** Whether `value` is an object literal that is serialized member by member. */
export const isPlainObject = (value: unknown): value is JsonObject =>
  Predicate.isObject(value) && Object.getPrototypeOf(value) === Object.prototype && !("toJSON" in value)

const SAFE_DIGITS = 15
/** The limit on the length of a number, because `BigInt` parses digits in superlinear time. */
export const MAX_DIGITS = 1000

const QUOTE = 34
const BACKSLASH = 92

const isDigit = (code: number): boolean => code >= 48 && code <= 57
const isInNumber = (code: number): boolean =>
  isDigit(code) || code === 46 || code === 45 || code === 43 || code === 101 || code === 69

const findStringEnd = (text: string, startIndex: number): number => {
  for (
    let quoteIndex = text.indexOf('"', startIndex + 1);
    quoteIndex !== -1;
    quoteIndex = text.indexOf('"', quoteIndex + 1)
  ) {
    let previousIndex = quoteIndex - 1
    while (text.charCodeAt(previousIndex) === BACKSLASH) previousIndex--
    if ((quoteIndex - previousIndex) % 2 === 1) return quoteIndex
  }
  return text.length
}

const isRounded = (literal: string): boolean => /^-?[1-9]\d*$/.test(literal) && String(Number(literal)) !== literal

/**
 * Scans `text` before parsing, to reject nesting deeper than `maxDepth` before memory is allocated for it. Returns
 * whether `text` contains an integer that a `number` would round.
 */
const scanText = (text: string, maxDepth: number): boolean | McpError.McpError => {
  let depth = 0
  let hasLargeInteger = false
  for (let index = 0; index < text.length; index++) {
    const code = text.charCodeAt(index)
    if (code === QUOTE) {
      index = findStringEnd(text, index)
    } else if (code === 123 || code === 91) {
      if (++depth > maxDepth) return McpError.invalidRequest(`JSON is nested deeper than maxDepth (${maxDepth})`)
    } else if (code === 125 || code === 93) {
      depth--
    } else if (code === 45 || isDigit(code)) {
      const startIndex = index
      while (isInNumber(text.charCodeAt(index + 1))) index++
      if (index - startIndex < SAFE_DIGITS) continue
      if (index - startIndex > MAX_DIGITS) return McpError.invalidRequest(`A number has more than ${MAX_DIGITS} digits`)
      hasLargeInteger ||= isRounded(text.slice(startIndex, index + 1))
    }
  }
  return hasLargeInteger
}

const reviveInteger = (_key: string, value: unknown, { source = "" }: { readonly source?: string }): unknown =>
  typeof value === "number" && isRounded(source) ? BigInt(source) : value

/** Parses `text`. Fails on invalid syntax, on nesting deeper than `maxDepth`, and on a number of over 1000 digits. */
export const parse = (text: string, maxDepth: number = 128): Result.Result<unknown, McpError.McpError> => {
  const hasLargeInteger = scanText(text, maxDepth)
  if (typeof hasLargeInteger !== "boolean") return Result.fail(hasLargeInteger)
  try {
    return Result.succeed<unknown>(hasLargeInteger ? JSON.parse(text, reviveInteger) : JSON.parse(text))
  } catch (error) {
    // V8 quotes the text around some syntax errors, and that text may hold a secret.
    const position = / at position \d+/.exec(String(error))?.[0] ?? ""
    return Result.fail(McpError.parseError(`The message is not valid JSON${position}`))
  }
}

const replaceInteger = (_key: string, value: unknown): unknown =>
  typeof value === "bigint" ? JSON.rawJSON(String(value)) : value

/** `JSON.stringify` with support for `bigint`. Throws on a circular reference. */
export const stringify = (value: unknown, indent?: number): string => {
  try {
    return JSON.stringify(value, undefined, indent)
  } catch {
    return JSON.stringify(value, replaceInteger, indent)
  }
}

/** The bytes that V8 allocates for a parsed object. */
export const OBJECT_BYTES = 64
/** The bytes that V8 allocates for a parsed array. */
export const ARRAY_BYTES = 48
/** The bytes that V8 allocates for each further element or member of a container. */
export const ELEMENT_BYTES = 16

// Delimiters in strings count too, which overestimates.
const delimiterCosts = Object.entries({ "{": OBJECT_BYTES, "[": ARRAY_BYTES, ",": ELEMENT_BYTES })

/** Estimates the memory, in bytes, of `text` and its parsed value. */
export const estimateBytes = (text: string): number => {
  let bytes = 2 * text.length
  for (const [delimiter, cost] of delimiterCosts) {
    for (let index = text.indexOf(delimiter); index !== -1; index = text.indexOf(delimiter, index + 1)) bytes += cost
  }
  return bytes
}

const sortKeys = (value: unknown): unknown =>
  Array.isArray(value)
    ? value.map(sortKeys)
    : Predicate.isObject(value)
      ? Object.fromEntries(
          Object.keys(value)
            .toSorted()
            .map((key) => [key, sortKeys(value[key])])
        )
      : value

/** Serializes `value` with sorted keys, so that equal values have equal text. */
export const stringifyCanonical = (value: unknown): string => stringify(sortKeys(value))
