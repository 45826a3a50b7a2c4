/** Routes the messages of a Streamable HTTP response, and records what is needed to resume its stream. */
import * as Duration from "effect/Duration"
import type * as Sse from "effect/encoding/Sse"
import type * as JsonRpc from "../../protocol/JsonRpc.ts"
import type * as McpHeaders from "../../protocol/McpHeaders.ts"
import type { SplitFrame } from "../../protocol/SplitFrame.ts"
import type { Frame } from "../../transport/Transport.ts"
import {
  decodeFrame,
  getResponseId,
  type IncomingResponse,
  isResponse,
  type MessageHandler,
  splitsFrames,
  type TransportSettings
} from "./Channel.ts"
import type { SseListener } from "./HttpReader.ts"

const MIN_RESUME_MS = 20

/** Whether `text` is non-empty printable ASCII, and so can be sent as a header value. */
export const isValidHeaderValue = (text: string): boolean => /^[\x20-\x7e]+$/.test(text)

/** Consumes the SSE stream of one request, or a session's GET stream, across reconnections. */
export class SseConsumer implements SseListener {
  readonly #settings: TransportSettings
  readonly #onMessage: MessageHandler
  readonly #id: JsonRpc.RequestId | undefined
  readonly onOpen: (headers: McpHeaders.Headers) => void
  response: IncomingResponse | undefined
  /** The error message of the last malformed message. */
  parseError: string | undefined
  lastEventId: string | undefined
  retryMs: number | undefined

  constructor(
    settings: TransportSettings,
    onMessage: MessageHandler,
    id: JsonRpc.RequestId | undefined,
    onOpen: SseConsumer["onOpen"]
  ) {
    this.#settings = settings
    this.#onMessage = onMessage
    this.#id = id
    this.onOpen = onOpen
  }

  get splitsFrames(): boolean {
    return this.#id !== undefined && splitsFrames(this.#settings)
  }

  handleFrame(frame: Frame | SplitFrame): void {
    for (const incoming of decodeFrame(this.#settings, frame)) {
      // A response without an id on a request's stream can only belong to that request.
      if (this.#id !== undefined && isResponse(incoming) && (getResponseId(incoming) ?? this.#id) === this.#id) {
        this.response ??= incoming
      } else {
        if (incoming._tag === "Malformed") this.parseError = incoming.error.message
        this.#onMessage(incoming, this.#id)
      }
    }
  }

  onEvent(event: Sse.AnyEvent): boolean {
    if (event._tag === "Retry") {
      this.retryMs = Math.max(MIN_RESUME_MS, Duration.toMillis(event.duration))
      return false
    }
    if (event.id !== undefined) this.lastEventId = isValidHeaderValue(event.id) ? event.id : undefined
    if (event.event === "message" && event.data !== "") this.handleFrame(event.data)
    return this.response !== undefined
  }
}
