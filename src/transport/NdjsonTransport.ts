/** Newline-delimited frames over a pair of byte streams: the framing of stdio, for the client and the server. */
import type { Readable, Writable } from "node:stream"
import * as Arr from "effect/Array"
import * as Cause from "effect/Cause"
import * as Effect from "effect/Effect"
import * as Latch from "effect/Latch"
import type * as Scope from "effect/Scope"
import * as Stream from "effect/Stream"
import { decodeUtf8, type FrameDecoder, MessageBuffer } from "./MessageBuffer.ts"
import { type Frame, type Transport, TransportError } from "./Transport.ts"

const NEWLINE = 10
// Above this length, copying into a batch costs more than the writes that it saves.
const MAX_BATCH_CHARS = 16 * 1024
// While `unsentBytes` is at most this limit, `send` queues a frame without waiting.
const MAX_UNSENT_BYTES = 1024 * 1024

export interface Splitter<A = never> {
  readonly feed: (chunk: Uint8Array) => Array<Frame | A>
  /** Returns the last line, if the input ended without a newline. */
  readonly end: () => Array<Frame | A>
}

/** Splits bytes into lines of at most `maxBytes`, and skips whitespace-only lines. */
export const makeSplitter = <A = never>(
  maxBytes: number,
  decode: FrameDecoder<string | A> = decodeUtf8
): Splitter<A> => {
  const line = new MessageBuffer(maxBytes)
  const appendLine = (frames: Array<Frame | A>): Array<Frame | A> => {
    const frame = line.takeWith(decode)
    if (typeof frame !== "string" || /\S/.test(frame)) frames.push(frame)
    return frames
  }
  return {
    feed: (chunk) => {
      const frames: Array<Frame | A> = []
      let startIndex = 0
      for (let endIndex = chunk.indexOf(NEWLINE); endIndex !== -1; endIndex = chunk.indexOf(NEWLINE, startIndex)) {
        line.add(chunk.subarray(startIndex, endIndex))
        appendLine(frames)
        startIndex = endIndex + 1
      }
      if (startIndex < chunk.length) line.add(chunk.subarray(startIndex))
      return frames
    },
    end: () => (line.isEmpty ? [] : appendLine([]))
  }
}

/** Pauses `input` while earlier frames are unread. A waiting consumer receives new frames in the same tick. */
const readFrames = <A = never>(
  { input, maxMessageBytes }: Options,
  decode: FrameDecoder<string | A>
): Stream.Stream<Frame | A, TransportError> =>
  Stream.unwrap(
    Effect.gen(function* () {
      const splitter = makeSplitter(maxMessageBytes, decode)
      const readableLatch = Latch.makeUnsafe()
      let unreadFrames: Array<Frame | A> = []
      let isEnded = false
      const enqueueFrames = (frames: Array<Frame | A>): void => {
        unreadFrames = unreadFrames.length === 0 ? frames : unreadFrames.concat(frames)
        if (unreadFrames.length > 0 || isEnded) readableLatch.openUnsafe()
      }
      const onData = (chunk: Uint8Array): void => {
        if (unreadFrames.length > 0) input.pause()
        enqueueFrames(splitter.feed(chunk))
      }
      const onEnd = (): void => {
        isEnded = true
        enqueueFrames(splitter.end())
      }
      // An input error ends the stream in the same way as a close.
      input.on("data", onData).on("end", onEnd).on("close", onEnd).on("error", onEnd)
      if (input.readableEnded || input.destroyed) onEnd()
      yield* Effect.addFinalizer(() => Effect.sync(() => input.off("data", onData).pause()))
      const pull = Effect.flatMap(readableLatch.await, () => {
        const frames = unreadFrames
        unreadFrames = []
        if (!isEnded) readableLatch.closeUnsafe()
        if (input.isPaused()) input.resume()
        return Arr.isArrayNonEmpty(frames) ? Effect.succeed(frames) : Cause.done()
      })
      return Stream.fromPull(Effect.succeed(pull))
    })
  )

export interface Options {
  readonly input: Readable
  readonly output: Writable
  readonly maxMessageBytes: number
  /** Replaces `output.write`. */
  readonly write?: ((data: string | Uint8Array, onWritten: (error?: Error | null) => void) => void) | undefined
}

type TextTransport = Transport["Service"]

/** A `Transport` that also gives access to the bytes of its frames. */
export interface NdjsonTransport extends TextTransport {
  /** Like `incoming`, but converts each line with `decode`. Only one of the two may be consumed. */
  readonly readFrames: <A>(decode: FrameDecoder<string | A>) => Stream.Stream<Frame | A, TransportError>
  /** Also accepts a frame as UTF-8. */
  readonly send: (frame: string | Uint8Array) => Effect.Effect<void, TransportError>
}

/** Small frames sent in one tick are batched into one write. Closing the scope waits up to 2 seconds for the flush. */
export const make = Effect.fnUntraced(function* (
  options: Options
): Effect.fn.Return<NdjsonTransport, never, Scope.Scope> {
  const { output } = options
  const write = options.write ?? ((data, onWritten) => void output.write(data, onWritten))
  const flushLatch = Latch.makeUnsafe(true)
  let batch = ""
  let unsentBytes = 0
  let failure: TransportError | undefined

  const onError = (cause: Error): void => {
    failure ??= new TransportError({ message: `The connection is closed: ${cause.message}`, cause })
    flushLatch.openUnsafe()
  }

  const writeData = (data: string | Uint8Array, bytes: number): void =>
    write(data, (error) => {
      if (error) onError(error)
      unsentBytes -= bytes
      if (unsentBytes === 0) flushLatch.openUnsafe()
    })

  const flushBatch = (): void => {
    const text = batch
    if (text === "") return
    batch = ""
    // `send` counted one byte for each code unit.
    const bytes = Buffer.byteLength(text)
    unsentBytes += bytes - text.length
    writeData(text, bytes)
  }

  // Never removed: a write in progress can still fail after the scope has closed.
  output.on("error", onError)
  yield* Effect.addFinalizer(() => Effect.timeoutOption(flushLatch.await, "2 seconds"))

  return {
    incoming: readFrames<never>(options, decodeUtf8),
    readFrames: (decode) => readFrames(options, decode),
    sendBuffer: {
      get buffered() {
        return unsentBytes
      },
      awaitDrain: flushLatch.await
    },
    send: (frame) =>
      Effect.suspend(() => {
        if (failure !== undefined) return Effect.fail(failure)
        unsentBytes += frame.length + 1
        flushLatch.closeUnsafe()
        if (typeof frame !== "string") {
          flushBatch()
          writeData(frame, frame.length)
        }
        if (batch === "") process.nextTick(flushBatch)
        batch += typeof frame === "string" ? `${frame}\n` : "\n"
        if (batch.length > MAX_BATCH_CHARS) flushBatch()
        return unsentBytes > MAX_UNSENT_BYTES ? flushLatch.await : Effect.void
      })
  }
})
