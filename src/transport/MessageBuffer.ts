/** Size-limited buffering of an incoming message, and strict UTF-8 conversion. */
import * as Effect from "effect/Effect"
import * as McpError from "../protocol/McpError.ts"
import type { Frame } from "./Transport.ts"

const utf8 = new TextDecoder("utf-8", { fatal: true })

/** Rejects invalid UTF-8, because replacement characters would pass a tool text that the peer did not send. */
export const decodeUtf8 = (bytes: Uint8Array): Frame => {
  try {
    return utf8.decode(bytes)
  } catch {
    return McpError.parseError("The message is not valid UTF-8")
  }
}

/** Converts the bytes of a complete message to a frame of type `A`, or to an error. */
export type FrameDecoder<A> = (bytes: Uint8Array) => A | McpError.McpError

/**
 * Encodes `text` in one pass, whereas `Buffer.from` and a socket's `write` measure it first. A UTF-16 code unit takes
 * at most three bytes.
 */
export const encodeUtf8 = (text: string): Buffer => {
  const buffer = Buffer.allocUnsafe(text.length * 3)
  return buffer.subarray(0, buffer.write(text))
}

export const toEffect = <A>(frame: A | McpError.McpError): Effect.Effect<A, McpError.McpError> =>
  frame instanceof McpError.McpError ? Effect.fail(frame) : Effect.succeed(frame)

/** Called with the total size of a message after each chunk. Returns an error to reject the message. */
export type SizeListener = (bytes: number) => McpError.McpError | undefined

// A view retains its whole socket buffer, which `maxBytes` does not count, and a peer can send one byte at a time.
const MAX_UNJOINED_FRAGMENTS = 64

const MIN_WHOLE_CHUNK_BYTES = 16 * 1024

/** Whether `chunk` is small or a view. Joining any other chunk early would free nothing, and copy it twice. */
const isFragment = (chunk: Uint8Array): boolean =>
  chunk.length < MIN_WHOLE_CHUNK_BYTES || chunk.length < chunk.buffer.byteLength

/** Buffers the chunks of one message, and releases them when the message is rejected. */
export class MessageBuffer {
  readonly #maxBytes: number
  readonly #meter: SizeListener | undefined
  #chunks: Array<Uint8Array> = []
  #joinedCount = 0
  #fragmentCount = 0
  #totalBytes = 0
  #error: McpError.McpError | undefined

  constructor(maxBytes: number, meter?: SizeListener) {
    this.#maxBytes = maxBytes
    this.#meter = meter
  }

  get isEmpty(): boolean {
    return this.#totalBytes === 0
  }

  get error(): McpError.McpError | undefined {
    return this.#error
  }

  /** Appends `chunk`. Returns false if the message has been rejected. */
  add(chunk: Uint8Array): boolean {
    this.#totalBytes += chunk.length
    this.#error ??=
      this.#totalBytes > this.#maxBytes ? McpError.tooLarge(this.#maxBytes) : this.#meter?.(this.#totalBytes)
    if (this.#error !== undefined) this.#chunks = []
    else this.#appendChunk(chunk)
    return this.#error === undefined
  }

  #appendChunk(chunk: Uint8Array): void {
    this.#chunks.push(chunk)
    if (!isFragment(chunk) || ++this.#fragmentCount <= MAX_UNJOINED_FRAGMENTS) return
    this.#joinedCount = this.#chunks.push(Buffer.concat(this.#chunks.splice(this.#joinedCount)))
    this.#fragmentCount = 0
  }

  /** Returns the bytes of the message, which are empty if it was rejected, and resets the buffer. */
  takeBytes(): Uint8Array {
    const chunks = this.#chunks
    this.#chunks = []
    this.#joinedCount = this.#fragmentCount = this.#totalBytes = 0
    this.#error = undefined
    return chunks.length === 1 && chunks[0] !== undefined ? chunks[0] : Buffer.concat(chunks)
  }

  /** Returns the message as text, or its error, and resets the buffer for the next message. */
  take(): Frame {
    return this.takeWith(decodeUtf8)
  }

  /** Like `take`, but converts the bytes with `decode`. */
  takeWith<A>(decode: FrameDecoder<A>): A | McpError.McpError {
    const error = this.#error
    const bytes = this.takeBytes()
    return error ?? decode(bytes)
  }
}
