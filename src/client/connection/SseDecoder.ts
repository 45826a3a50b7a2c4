/** Decodes the bytes of an SSE stream line by line, so that the large values of a message can stay encoded. */
import * as Sse from "effect/encoding/Sse"
import * as McpError from "../../protocol/McpError.ts"
import { MIN_LITERAL_BYTES, type SplitFrame, splitFrame } from "../../protocol/SplitFrame.ts"
import { MessageBuffer } from "../../transport/MessageBuffer.ts"

const LINE_FEED = 10
const CARRIAGE_RETURN = 13
const COLON = 58

const DATA_FIELD = Buffer.from("data: ")

/** The allowance for an event's other fields, since `maxBytes` applies only to its data. */
const FRAMING_BYTES = 1024

/** A `data` line counts as at least this size, because the parser retains a node of a concatenated string for each. */
const MIN_DATA_LINE_BYTES = 8

// The parser removes a byte order mark, and only at the start of the stream.
const utf8 = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true })

const findByte = (chunk: Uint8Array, byte: number, startIndex: number): number => {
  const index = chunk.indexOf(byte, startIndex)
  return index === -1 ? chunk.length : index
}

/** Whether `chunk` ends with an empty line, and so between two events. */
export const hasEventEnd = (chunk: Uint8Array): boolean =>
  chunk.at(-1) === LINE_FEED && chunk.at(chunk.at(-2) === CARRIAGE_RETURN ? -3 : -2) === LINE_FEED

/** If `frame` is defined, it is the data of `event`, and `event.data` is empty. */
export type EventHandler = (event: Sse.AnyEvent, frame?: SplitFrame) => void

/** Parses one stream. The caller checks the size of each complete event. */
export class SseDecoder {
  readonly #maxBytes: number
  readonly #splitsFrames: boolean
  readonly #onEvent: EventHandler
  readonly #parser: Sse.Parser
  readonly #line = new MessageBuffer(Infinity)
  /** A `data` line of the current event, of which the parser has received only the structure. */
  #frame: SplitFrame | undefined
  /** The retained size of the current event, including its incomplete line. */
  #eventBytes = 0
  #isAfterReturn = false

  constructor(maxBytes: number, splitsFrames: boolean, onEvent: EventHandler) {
    this.#maxBytes = maxBytes
    this.#splitsFrames = splitsFrames
    this.#onEvent = onEvent
    // The parser's own limit counts UTF-16 code units, and neither `#frame` nor `#line`.
    this.#parser = Sse.makeParser((event) => this.#dispatchEvent(event), { maxEventSize: Infinity })
  }

  #dispatchEvent(event: Sse.AnyEvent): void {
    const frame = this.#frame
    if (event._tag === "Retry" || frame === undefined) return this.#onEvent(event)
    this.#frame = undefined
    const isWholeMessage = event.event === "message" && event.data === frame.structure
    const data = isWholeMessage ? "" : event.data.replace(frame.structure, () => frame.toText())
    this.#onEvent({ _tag: "Event", id: event.id, event: event.event, data }, isWholeMessage ? frame : undefined)
  }

  /** `line` includes its last byte, a line feed or a carriage return. Returns undefined if it is not valid UTF-8. */
  #decodeLine(line: Uint8Array): string | undefined {
    const canSplit = this.#splitsFrames && this.#frame === undefined && line.length > MIN_LITERAL_BYTES
    if (canSplit && DATA_FIELD.equals(line.subarray(0, DATA_FIELD.length))) {
      this.#frame = splitFrame(line.subarray(DATA_FIELD.length, -1))
      if (this.#frame !== undefined) return `data: ${this.#frame.structure}${utf8.decode(line.subarray(-1))}`
    }
    try {
      return utf8.decode(line)
    } catch {
      return undefined
    }
  }

  /** Removes from `#eventBytes` what the parser does not retain after `line`, whose decoded form is `text`. */
  #discountLine(line: Uint8Array, text: string): void {
    const isSecondHalfOfCrlf = this.#isAfterReturn && line[0] === LINE_FEED
    this.#isAfterReturn = line.at(-1) === CARRIAGE_RETURN
    if (isSecondHalfOfCrlf || line[0] === COLON) this.#eventBytes -= line.length
    else if (line.length === 1) this.#eventBytes = 0
    else if (text.startsWith("data:")) {
      const prefixLength = text.startsWith("data: ") ? "data: ".length : "data:".length
      this.#eventBytes -= Math.min(prefixLength, line.length - MIN_DATA_LINE_BYTES)
    }
  }

  /** Calls `onEvent` for each event that `chunk` completes. After an error, the stream must not be read further. */
  feed(chunk: Uint8Array): McpError.McpError | undefined {
    let lineFeedIndex = -1
    let returnIndex = -1
    for (let startIndex = 0; startIndex < chunk.length;) {
      if (lineFeedIndex < startIndex) lineFeedIndex = findByte(chunk, LINE_FEED, startIndex)
      if (returnIndex < startIndex) returnIndex = findByte(chunk, CARRIAGE_RETURN, startIndex)
      const endIndex = Math.min(lineFeedIndex, returnIndex)
      const part = chunk.subarray(startIndex, endIndex + 1)
      this.#eventBytes += part.length
      if (this.#eventBytes > this.#maxBytes + FRAMING_BYTES) return McpError.tooLarge(this.#maxBytes)
      this.#line.add(part)
      if (endIndex === chunk.length) break
      const line = this.#line.takeBytes()
      const text = this.#decodeLine(line)
      if (text === undefined) return McpError.parseError("The stream is not valid UTF-8")
      this.#discountLine(line, text)
      this.#parser.feed(text)
      startIndex = endIndex + 1
    }
    return undefined
  }
}
