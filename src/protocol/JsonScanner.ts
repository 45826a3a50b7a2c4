/** Validates JSON values as bytes, without decoding them. The caller checks that the bytes are valid UTF-8. */
import * as Json from "./Json.ts"

/** The result of a scan that rejects its value. */
export const REJECTED = -1

/** Limits the recursion of a scan. */
const MAX_DEPTH = 256

/** The key hashes of a larger object are sorted, because pairwise comparison takes quadratic time. */
const MAX_PAIRWISE_KEYS = 32

const TAB = 0x09
const SPACE = 0x20
const QUOTE = 0x22
const PLUS = 0x2b
const COMMA = 0x2c
const MINUS = 0x2d
const PERIOD = 0x2e
const ZERO = 0x30
const NINE = 0x39
const COLON = 0x3a
const UPPER_E = 0x45
const OPEN_BRACKET = 0x5b
const BACKSLASH = 0x5c
const CLOSE_BRACKET = 0x5d
const LOWER_E = 0x65
const LOWER_F = 0x66
const LOWER_N = 0x6e
const LOWER_T = 0x74
const OPEN_BRACE = 0x7b
const CLOSE_BRACE = 0x7d

const makeByteSet = (characters: string): Uint8Array =>
  Uint8Array.from({ length: 256 }, (_, byte) => Number(characters.includes(String.fromCharCode(byte))))

const SHORT_ESCAPES = makeByteSet('"\\/bfnrt')
const HEX_DIGITS = makeByteSet("0123456789abcdefABCDEF")
const UNICODE_ESCAPE = 0x75

/** Returns the length of the escape sequence whose backslash is at `index`, or 0 if it is invalid. */
const getEscapeLength = (bytes: Uint8Array, index: number): number => {
  const escapeType = bytes[index + 1] ?? 0
  if (SHORT_ESCAPES[escapeType] === 1) return 2
  if (escapeType !== UNICODE_ESCAPE) return 0
  for (let offset = 2; offset < 6; offset++) if (HEX_DIGITS[bytes[index + offset] ?? 0] === 0) return 0
  return 6
}

/**
 * Returns 0 if none of the four bytes of `word` is a control character, a quote or a backslash. Otherwise the lowest
 * set bit is in the first such byte. XOR with 2 maps the quote to 0x20, next to the control characters, and a
 * subtraction then borrows from each byte below its operand. `~word` excludes the bytes of multibyte characters.
 */
const markSpecialBytes = (word: number): number =>
  (((word ^ 0x02020202) - 0x21212121) | ((word ^ 0x5c5c5c5c) - 0x01010101)) & ~word & 0x80808080

const findFirstMark = (marks: number): number => (31 - Math.clz32(marks & -marks)) >> 3

/**
 * Returns the index of the first special byte from `startIndex`, or one of the last seven indexes. Testing whole words
 * takes less than half the time of `JSON.parse` or a regular expression, and needs no decoded text.
 */
const skipPlainBytes = (words: DataView, length: number, startIndex: number): number => {
  let index = startIndex
  for (; index + 8 <= length; index += 8) {
    const lowMarks = markSpecialBytes(words.getInt32(index, true))
    if (lowMarks !== 0) return index + findFirstMark(lowMarks)
    const highMarks = markSpecialBytes(words.getInt32(index + 4, true))
    if (highMarks !== 0) return index + 4 + findFirstMark(highMarks)
  }
  return index
}

const isDigit = (byte: number = 0): boolean => byte >= ZERO && byte <= NINE

/** Skips no line break, which would end a frame on stdio or a line of an event stream. */
const skipSpaces = (bytes: Uint8Array, startIndex: number): number => {
  let index = startIndex
  while (bytes[index] === SPACE || bytes[index] === TAB) index++
  return index
}

const scanDigits = (bytes: Uint8Array, startIndex: number): number => {
  let index = startIndex
  while (isDigit(bytes[index])) index++
  return index === startIndex ? REJECTED : index
}

const scanNumber = (bytes: Uint8Array, startIndex: number): number => {
  let index = bytes[startIndex] === MINUS ? startIndex + 1 : startIndex
  index = bytes[index] === ZERO ? index + 1 : scanDigits(bytes, index)
  if (bytes[index] === PERIOD) index = scanDigits(bytes, index + 1)
  if (bytes[index] === LOWER_E || bytes[index] === UPPER_E) {
    const hasSign = bytes[index + 1] === PLUS || bytes[index + 1] === MINUS
    index = scanDigits(bytes, index + (hasSign ? 2 : 1))
  }
  return index - startIndex > Json.MAX_DIGITS ? REJECTED : index
}

const scanKeyword = (bytes: Uint8Array, startIndex: number, keyword: string): number => {
  for (let offset = 1; offset < keyword.length; offset++) {
    if (bytes[startIndex + offset] !== keyword.charCodeAt(offset)) return REJECTED
  }
  return startIndex + keyword.length
}

/** Sorts a copy of `hashes`. A `Set` hashes integers with no seed, so a peer could put all of them in one bucket. */
const hasDuplicate = (hashes: ReadonlyArray<number>): boolean =>
  new Int32Array(hashes).sort().some((hash, index, sortedHashes) => hash === sortedHashes[index + 1])

/** Scans the values of one frame. Each `scan` method returns the index after the value that starts at `startIndex`, or `REJECTED`. */
export class JsonScanner {
  /** The greatest nesting depth that a scan has reached. */
  maxDepth = 0
  /** The estimated memory of the scanned containers if they were parsed. The caller may reset it. */
  containerBytes = 0
  readonly #bytes: Uint8Array
  readonly #words: DataView
  /** A stack of the hashes of the keys of all open objects. It has `#keyCount` entries. */
  readonly #keyHashes: Array<number> = []
  #keyCount = 0

  constructor(bytes: Uint8Array) {
    this.#bytes = bytes
    this.#words = new DataView(bytes.buffer, bytes.byteOffset, bytes.length)
  }

  /** Accepts exactly the string literals that `JSON.parse` accepts. */
  #scanString(startIndex: number): number {
    const bytes = this.#bytes
    for (let index = startIndex + 1; ;) {
      index = skipPlainBytes(this.#words, bytes.length, index)
      const byte = bytes[index] ?? 0
      if (byte === QUOTE) return index + 1
      const byteCount = byte === BACKSLASH ? getEscapeLength(bytes, index) : Number(byte >= SPACE)
      if (byteCount === 0) return REJECTED
      index += byteCount
    }
  }

  /**
   * Accepts a value that `Json.parse` accepts, if it is on one line and no object in it can have a duplicate key, of
   * which two parsers could choose different values. `depth` is the number of containers around the value.
   */
  scanValue(startIndex: number, depth: number): number {
    const bytes = this.#bytes
    switch (bytes[startIndex] ?? 0) {
      case QUOTE:
        return this.#scanString(startIndex)
      case OPEN_BRACE:
        return this.#scanObject(startIndex, depth + 1)
      case OPEN_BRACKET:
        return this.#scanArray(startIndex, depth + 1)
      case LOWER_T:
        return scanKeyword(bytes, startIndex, "true")
      case LOWER_F:
        return scanKeyword(bytes, startIndex, "false")
      case LOWER_N:
        return scanKeyword(bytes, startIndex, "null")
      default:
        return scanNumber(bytes, startIndex)
    }
  }

  /** Returns false if `depth` exceeds `MAX_DEPTH`. */
  #enterContainer(depth: number, byteCount: number): boolean {
    this.containerBytes += byteCount
    if (depth > this.maxDepth) this.maxDepth = depth
    return depth <= MAX_DEPTH
  }

  #scanArray(startIndex: number, depth: number): number {
    if (!this.#enterContainer(depth, Json.ARRAY_BYTES)) return REJECTED
    const bytes = this.#bytes
    let index = skipSpaces(bytes, startIndex + 1)
    if (bytes[index] === CLOSE_BRACKET) return index + 1
    for (;;) {
      index = this.scanValue(index, depth)
      if (index === REJECTED) return REJECTED
      index = skipSpaces(bytes, index)
      if (bytes[index] !== COMMA) return bytes[index] === CLOSE_BRACKET ? index + 1 : REJECTED
      this.containerBytes += Json.ELEMENT_BYTES
      index = skipSpaces(bytes, index + 1)
    }
  }

  #scanObject(startIndex: number, depth: number): number {
    if (!this.#enterContainer(depth, Json.OBJECT_BYTES)) return REJECTED
    const bytes = this.#bytes
    const firstKeyIndex = this.#keyCount
    let index = skipSpaces(bytes, startIndex + 1)
    if (bytes[index] === CLOSE_BRACE) return index + 1
    for (;;) {
      index = this.#scanKey(index)
      if (index === REJECTED) return REJECTED
      index = skipSpaces(bytes, index)
      if (bytes[index] !== COLON) return REJECTED
      index = this.scanValue(skipSpaces(bytes, index + 1), depth)
      if (index === REJECTED) return REJECTED
      index = skipSpaces(bytes, index)
      if (bytes[index] !== COMMA) break
      this.containerBytes += Json.ELEMENT_BYTES
      index = skipSpaces(bytes, index + 1)
    }
    const isAccepted = bytes[index] === CLOSE_BRACE && !this.#hasEqualHashes(firstKeyIndex)
    this.#keyCount = firstKeyIndex
    return isAccepted ? index + 1 : REJECTED
  }

  /** Pushes the key's FNV-1a hash. Rejects an escape sequence, with which equal keys could have different hashes. */
  #scanKey(startIndex: number): number {
    const bytes = this.#bytes
    if (bytes[startIndex] !== QUOTE) return REJECTED
    let hash = 0x811c9dc5 | 0
    let index = startIndex + 1
    for (let byte = bytes[index] ?? 0; byte !== QUOTE; byte = bytes[++index] ?? 0) {
      if (byte < SPACE || byte === BACKSLASH) return REJECTED
      hash = Math.imul(hash ^ byte, 0x01000193)
    }
    this.#keyHashes[this.#keyCount++] = hash
    return index + 1
  }

  /** A collision of different keys counts as a duplicate, which costs only the parsing of the value. */
  #hasEqualHashes(firstKeyIndex: number): boolean {
    const hashes = this.#keyHashes
    const endIndex = this.#keyCount
    const keyCount = endIndex - firstKeyIndex
    if (keyCount > MAX_PAIRWISE_KEYS) return hasDuplicate(hashes.slice(firstKeyIndex, endIndex))
    for (let index = firstKeyIndex + 1; index < endIndex; index++) {
      for (let otherIndex = firstKeyIndex; otherIndex < index; otherIndex++) {
        if (hashes[otherIndex] === hashes[index]) return true
      }
    }
    return false
  }
}
