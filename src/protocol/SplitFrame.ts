/**
 * Separates the large values of a JSON frame from its structure, without decoding them. The structure is then parsed
 * like any other frame, and so is any value that `JsonScanner` rejects. Errors, limits and the choice between duplicate
 * keys therefore have one implementation.
 */
import { isUtf8 } from "node:buffer"
import * as Result from "effect/Result"
import * as Json from "./Json.ts"
import { JsonScanner, REJECTED } from "./JsonScanner.ts"
import * as LazyValues from "./LazyValues.ts"

/** A shorter value is decoded with its frame. A literal of this size needs no copy out of a 64 KiB socket buffer. */
export const MIN_LITERAL_BYTES = 16 * 1024

/** The scan stops after this many bytes outside large values, which limits its cost for a frame that has none. */
const MAX_STRUCTURE_BYTES = 32 * 1024

/**
 * The members of `params` and `result` whose content the protocol does not interpret. A container is lazy only as a
 * member of such a payload, because a router copies `params` and `result`, which would read a lazy payload.
 */
const PAYLOAD_KEYS = ['"arguments"', '"structuredContent"'].map((key) => Buffer.from(key))

/** The number of containers around a key of `params` or `result`. */
const PAYLOAD_KEY_DEPTH = 2

const SPACE = 0x20
const QUOTE = 0x22
const COLON = 0x3a
const OPEN_BRACKET = 0x5b
const CLOSE_BRACKET = 0x5d
const OPEN_BRACE = 0x7b
const CLOSE_BRACE = 0x7d

// A byte order mark after a literal is a syntax error, and must not be removed.
const utf8 = new TextDecoder("utf-8", { ignoreBOM: true })

/** The large values of a frame. */
interface LargeValues {
  /** The JSON text of each value, as a view of the frame. */
  readonly literals: ReadonlyArray<Uint8Array>
  /** At least the nesting depth of any container in `literals`, counted from the root of the frame. */
  readonly maxDepth: number
  /** The estimated memory of the containers in `literals`, if they were parsed. */
  readonly containerBytes: number
}

/** A frame of valid UTF-8 with at least one large value. */
export class SplitFrame {
  /** The whole frame, as received. */
  readonly bytes: Uint8Array
  /** The text of the frame, with a placeholder for each large value. */
  readonly structure: string
  readonly #values: LargeValues

  constructor(bytes: Uint8Array, structure: string, values: LargeValues) {
    this.bytes = bytes
    this.structure = structure
    this.#values = values
  }

  /**
   * Estimates the memory, in bytes, of the frame, its parsed structure, and one copy of each literal. Includes the
   * parsed form of each lazy container, because middleware can read it at any time.
   */
  estimateBytes(): number {
    const { containerBytes, literals } = this.#values
    const literalBytes = literals.reduce((sum, literal) => sum + literal.length, 0)
    return this.bytes.length + Json.estimateBytes(this.structure) + literalBytes + containerBytes
  }

  /** Parses the frame, except its large values. Returns undefined if `Json.parse` would reject the whole frame. */
  parse(maxDepth: number): unknown {
    if (this.#values.maxDepth > maxDepth) return undefined
    const root = Result.getOrUndefined(Json.parse(this.structure, maxDepth))
    LazyValues.attachLiterals(root, this.#values.literals)
    return root
  }

  /** Decodes the whole frame. */
  toText(): string {
    return utf8.decode(this.bytes)
  }
}

/** Only a member's value can be lazy, and not a key or an array element. */
const isMemberValue = (bytes: Uint8Array, startIndex: number): boolean => {
  let index = startIndex - 1
  while ((bytes[index] ?? COLON) <= SPACE) index--
  return bytes[index] === COLON
}

const isPayloadKey = (bytes: Uint8Array, startIndex: number, endIndex: number): boolean =>
  PAYLOAD_KEYS.some((key) => key.length === endIndex - startIndex && key.compare(bytes, startIndex, endIndex) === 0)

/**
 * Splits `bytes`, a JSON object. Returns undefined if it has no large value or is not valid UTF-8, and the caller then
 * decodes it as text. The structure of the returned frame is valid JSON if, and only if, `bytes` is.
 */
export const splitFrame = (bytes: Uint8Array): SplitFrame | undefined => {
  if (bytes.length < MIN_LITERAL_BYTES || bytes[0] !== OPEN_BRACE) return undefined
  const scanner = new JsonScanner(bytes)
  const literals: Array<Uint8Array> = []
  let containerBytes = 0
  let structure = ""
  let copiedIndex = 0
  let scanLimit = MAX_STRUCTURE_BYTES
  let depth = 0
  let isInPayload = false
  for (let index = 0; index < bytes.length && index < scanLimit; index++) {
    const byte = bytes[index]
    const isContainer = byte === OPEN_BRACE || byte === OPEN_BRACKET
    if (byte === CLOSE_BRACE || byte === CLOSE_BRACKET) depth--
    if (byte !== QUOTE && !isContainer) continue

    const isScanned = !isContainer || (isInPayload && depth === PAYLOAD_KEY_DEPTH + 1 && isMemberValue(bytes, index))
    scanner.containerBytes = 0
    const endIndex = isScanned ? scanner.scanValue(index, depth) : REJECTED
    if (endIndex === REJECTED) {
      if (!isContainer) return undefined
      // The container becomes part of the structure, and its large strings can still be lazy.
      depth++
      continue
    }

    if (depth === PAYLOAD_KEY_DEPTH) isInPayload = isPayloadKey(bytes, index, endIndex)
    if (endIndex - index >= MIN_LITERAL_BYTES && isMemberValue(bytes, index)) {
      structure += `${utf8.decode(bytes.subarray(copiedIndex, index))}"${LazyValues.makePlaceholder(literals.length)}"`
      literals.push(bytes.subarray(index, endIndex))
      containerBytes += scanner.containerBytes
      scanLimit += endIndex - index
      copiedIndex = endIndex
    }
    index = endIndex - 1
  }
  if (literals.length === 0 || !isUtf8(bytes)) return undefined
  structure += utf8.decode(bytes.subarray(copiedIndex))
  return new SplitFrame(bytes, structure, { literals, maxDepth: scanner.maxDepth, containerBytes })
}
