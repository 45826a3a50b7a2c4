/** Reads HTTP responses within size limits: a body as a whole, or an SSE stream event by event. */
import * as Effect from "effect/Effect"
import type * as Sse from "effect/encoding/Sse"
import { constVoid } from "effect/Function"
import * as McpError from "../../protocol/McpError.ts"
import { getHeader, type Headers } from "../../protocol/McpHeaders.ts"
import { SplitFrame } from "../../protocol/SplitFrame.ts"
import { decodeSplit } from "../../transport/ForwardingCodec.ts"
import type { FlowControl, OutboundRequest, Receiver, Send } from "../../transport/HttpSender.ts"
import { MessageBuffer } from "../../transport/MessageBuffer.ts"
import type { Frame } from "../../transport/Transport.ts"
import { hasEventEnd, SseDecoder } from "./SseDecoder.ts"

const MAX_INCOMPLETE_BYTES = 64 * 1024 * 1024

/** A message up to this size is not counted, so it is read regardless of the number of incomplete large messages. */
const SMALL_MESSAGE_BYTES = 128 * 1024

/**
 * Limits the bytes of incomplete messages across the concurrent HTTP responses of one endpoint. Above the limit, every
 * response but the oldest is paused. The oldest can always finish, so there is no deadlock.
 */
class ReadBudget {
  /** In the order in which the messages exceeded `SMALL_MESSAGE_BYTES`. */
  readonly #bytesByResponse = new Map<FlowControl, number>()
  readonly #pausedSources = new Set<FlowControl>()
  #totalBytes = 0

  #mayRead(response: FlowControl): boolean {
    return this.#totalBytes <= MAX_INCOMPLETE_BYTES || this.#bytesByResponse.keys().next().value === response
  }

  /** Records that the current message of `response` has grown to `bytes`. */
  update(response: FlowControl, bytes: number): void {
    this.#totalBytes += bytes - (this.#bytesByResponse.get(response) ?? 0)
    this.#bytesByResponse.set(response, bytes)
    if (this.#mayRead(response)) return
    this.#pausedSources.add(response)
    response.pause()
  }

  /** Records that the current message of `response` is complete or abandoned. */
  release(response: FlowControl): void {
    this.#totalBytes -= this.#bytesByResponse.get(response) ?? 0
    this.#bytesByResponse.delete(response)
    for (const pausedResponse of this.#pausedSources) {
      if (pausedResponse !== response && !this.#mayRead(pausedResponse)) continue
      this.#pausedSources.delete(pausedResponse)
      pausedResponse.resume()
    }
  }
}

/** Receives an SSE response. */
export interface SseListener {
  onOpen(headers: Headers, flowControl?: FlowControl): void
  /** Returns true to stop reading the stream. */
  onEvent(event: Sse.AnyEvent): boolean
  /** If true, `handleFrame` receives each message that has large values, and its event or body is then empty. */
  readonly splitsFrames?: boolean
  handleFrame?(frame: SplitFrame): void
}

/** An HTTP response, or the response to a WebSocket upgrade, which has no `body`. */
export interface StatusResponse {
  readonly status: number
  readonly headers: Headers
  readonly body?: Frame | undefined
}

export interface ReceivedResponse extends StatusResponse {
  /** Undefined for an SSE stream, whether it ended or `onEvent` stopped reading it. */
  readonly body: Frame | undefined
}

/** The timeout for a stream to end after its last needed event. If the stream ends, its connection can be reused. */
const STREAM_END_TIMEOUT_MS = 1000

export const isOk = (status: number): boolean => status >= 200 && status < 300

/** What all responses of one endpoint share. */
interface ReaderSettings<E> {
  readonly maxBytes: number
  readonly budget: ReadBudget
  readonly toError: (cause: string, isSent: boolean) => E
}

const NO_HEADERS: Headers = {}

class HttpReader<E> implements Receiver {
  readonly #settings: ReaderSettings<E>
  readonly #listener: SseListener | undefined
  readonly #resume: (outcome: Effect.Effect<ReceivedResponse, E>) => void
  #status = 0
  #headers = NO_HEADERS
  #body: MessageBuffer | undefined
  #stream: SseDecoder | undefined
  #endTimer: NodeJS.Timeout | undefined
  #flowControl: FlowControl | undefined
  /** The bytes received of the body, or of the current event. */
  #incompleteBytes = 0
  #isSettled = false
  #hasEnded = false
  abortRequest: () => void = constVoid

  constructor(
    settings: ReaderSettings<E>,
    listener: SseListener | undefined,
    resume: (outcome: Effect.Effect<ReceivedResponse, E>) => void
  ) {
    this.#settings = settings
    this.#listener = listener
    this.#resume = resume
  }

  #countBytes(bytes: number): void {
    this.#incompleteBytes += bytes
    if (this.#incompleteBytes > SMALL_MESSAGE_BYTES && this.#flowControl !== undefined) {
      this.#settings.budget.update(this.#flowControl, this.#incompleteBytes)
    }
  }

  #releaseBytes(): void {
    const wasCounted = this.#incompleteBytes > SMALL_MESSAGE_BYTES
    this.#incompleteBytes = 0
    if (wasCounted && this.#flowControl !== undefined) this.#settings.budget.release(this.#flowControl)
  }

  #settleResponse(body: Frame | undefined): void {
    if (this.#isSettled) return
    this.#isSettled = true
    this.#releaseBytes()
    this.#resume(Effect.succeed({ status: this.#status, headers: this.#headers, body }))
  }

  #rejectResponse(error: McpError.McpError): void {
    this.#settleResponse(error)
    this.abortRequest()
  }

  #stopReading(): void {
    // The end nearly always arrives in the same read as the last event, and then no timer is needed.
    queueMicrotask(() => {
      if (!this.#hasEnded) this.#endTimer = setTimeout(this.abortRequest, STREAM_END_TIMEOUT_MS).unref()
    })
    this.#settleResponse(undefined)
  }

  #onEvent(listener: SseListener, event: Sse.AnyEvent, frame: SplitFrame | undefined): void {
    if (this.#isSettled) return
    // The parser retains the last id, so a large id stays counted.
    if (event._tag === "Event" && (event.id?.length ?? 0) <= SMALL_MESSAGE_BYTES) this.#releaseBytes()
    if (event._tag === "Event" && Buffer.byteLength(frame?.bytes ?? event.data) > this.#settings.maxBytes)
      return this.#rejectResponse(McpError.tooLarge(this.#settings.maxBytes))
    if (frame !== undefined) listener.handleFrame?.(frame)
    if (listener.onEvent(event)) this.#stopReading()
  }

  onHead(status: number, headers: Headers, flowControl?: FlowControl): void {
    this.#flowControl = flowControl
    this.#status = status
    this.#headers = headers
    const listener = this.#listener
    if (!isOk(status) || !/^text\/event-stream/i.test(getHeader(headers, "content-type") ?? "")) {
      this.#body = new MessageBuffer(this.#settings.maxBytes)
    } else if (listener === undefined) {
      this.#stopReading()
    } else {
      this.#stream = new SseDecoder(this.#settings.maxBytes, listener.splitsFrames === true, (event, frame) =>
        this.#onEvent(listener, event, frame)
      )
      listener.onOpen(headers, flowControl)
    }
  }

  onData(chunk: Uint8Array): void {
    if (this.#isSettled) return
    if (this.#stream === undefined) {
      if (this.#body?.add(chunk) === false) this.#rejectResponse(McpError.tooLarge(this.#settings.maxBytes))
      else this.#countBytes(chunk.length)
      return
    }
    const error = this.#stream.feed(chunk)
    if (error !== undefined) this.#rejectResponse(error)
    if (this.#isSettled) return
    // Keep-alive comments complete no event, and must not accumulate in the count.
    if (hasEventEnd(chunk) && this.#incompleteBytes <= SMALL_MESSAGE_BYTES) this.#releaseBytes()
    else this.#countBytes(chunk.length)
  }

  abort(): void {
    this.#isSettled = true
    this.#releaseBytes()
    this.abortRequest()
  }

  onEnd(): void {
    this.#hasEnded = true
    clearTimeout(this.#endTimer)
    if (this.#isSettled) return
    const canSplit = this.#listener?.splitsFrames === true && isOk(this.#status)
    const body = canSplit ? this.#body?.takeWith(decodeSplit) : this.#body?.take()
    if (body instanceof SplitFrame) this.#listener?.handleFrame?.(body)
    this.#settleResponse(body instanceof SplitFrame ? "" : body)
  }

  onError(cause: string, isSent: boolean): void {
    this.#hasEnded = true
    clearTimeout(this.#endTimer)
    if (this.#isSettled) return
    this.#isSettled = true
    this.#releaseBytes()
    this.#resume(Effect.fail(this.#settings.toError(cause, isSent)))
  }
}

/** Sends a request and reads its response. Interruption aborts the request. */
export type SendAndRead<E> = (request: OutboundRequest, listener?: SseListener) => Effect.Effect<ReceivedResponse, E>

export const make = <E>(
  send: Send,
  maxBytes: number,
  toError: (cause: string, isSent: boolean) => E
): SendAndRead<E> => {
  const settings = { maxBytes, budget: new ReadBudget(), toError }
  return (request, listener) =>
    Effect.callback((resume) => {
      const reader = new HttpReader(settings, listener, resume)
      reader.abortRequest = send(request, reader)
      return Effect.sync(() => reader.abort())
    })
}
