/**
 * Serializes a large string that has a character above U+00FF. V8 stores such a string with two bytes for each code unit,
 * and escapes it more slowly than a one-byte string. JSON escapes only ASCII characters, so `JSON.stringify` gives the
 * same bytes for the string's UTF-8, read as Latin-1.
 */
import * as Json from "./Json.ts"

/** In UTF-16 code units. For a shorter string, the additional copies and writes cost as much as they save. */
const MIN_LENGTH = 128 * 1024

/** The intermediate strings of a slice fit in V8's regular pages. Larger strings would each be mapped anew. */
const SLICE_LENGTH = 32 * 1024

/** `hasLargeString` stops after this many values. */
const MAX_SEARCHED_VALUES = 64

const FOUND = -1

/** Returns `FOUND`, or what is left of `remainingCount` after the values in `value`. */
const searchValue = (value: unknown, remainingCount: number): number => {
  if (typeof value === "string" && value.length >= MIN_LENGTH) return FOUND
  let count = remainingCount - 1
  if (Array.isArray(value)) {
    for (let index = 0; index < value.length && count > 0; index++) count = searchValue(value[index], count)
  } else if (Json.isPlainObject(value)) {
    for (const key in value) {
      if (count <= 0) break
      count = searchValue(value[key], count)
    }
  }
  return count
}

/** Whether one of the first values in `value` is a string of at least `MIN_LENGTH`. */
export const hasLargeString = (value: unknown): boolean => searchValue(value, MAX_SEARCHED_VALUES) === FOUND

/** Whether to serialize `value` with `encodeContent`. A lone surrogate has no UTF-8, and needs an escape sequence. */
export const isEncodable = (value: unknown): value is string =>
  typeof value === "string" && value.length >= MIN_LENGTH && /[\u0100-\uffff]/.test(value) && value.isWellFormed()

/** Returns the UTF-8 of `JSON.stringify(text)`, without the enclosing quotes. `text` must be well formed. */
export const encodeContent = (text: string): Array<Uint8Array> => {
  // A UTF-16 code unit takes at most three bytes.
  const scratch = Buffer.allocUnsafe(3 * Math.min(text.length, SLICE_LENGTH))
  const chunks: Array<Uint8Array> = []
  for (let startIndex = 0, endIndex = 0; startIndex < text.length; startIndex = endIndex) {
    endIndex += SLICE_LENGTH
    const splitsPair = (text.codePointAt(endIndex - 1) ?? 0) > 0xffff
    if (splitsPair) endIndex--
    const byteCount = scratch.write(text.slice(startIndex, endIndex))
    chunks.push(Buffer.from(JSON.stringify(scratch.toString("latin1", 0, byteCount)), "latin1").subarray(1, -1))
  }
  return chunks
}
