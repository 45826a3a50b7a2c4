/** Adapts an `HttpHandler` to a `node:http` listener, and runs pipelined requests in sequence. */
import type { IncomingMessage, ServerResponse } from "node:http"
import type { Socket } from "node:net"
import type * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Predicate from "effect/Predicate"
import * as McpError from "../protocol/McpError.ts"
import type { Headers } from "../protocol/McpHeaders.ts"
import {
  type Body,
  type BodyLimits,
  getBodyLength,
  type HttpHandler,
  type HttpResponse,
  type HttpRequest,
  isContiguous,
  JSON_HEADERS,
  type ResponseHeaders,
  makeStartHandler
} from "./Http.ts"
import * as IoBatching from "./IoBatching.ts"
import {
  MessageBuffer,
  decodeUtf8,
  encodeUtf8,
  type FrameDecoder,
  type SizeListener,
  toEffect
} from "./MessageBuffer.ts"
import * as PreparsedBody from "./PreparsedBody.ts"
import { type BufferTracker, getSentBytes } from "./SendBuffer.ts"

const MAX_QUEUED_REQUESTS = 128

/** A body up to this length is passed to Node as a string. */
const MAX_SMALL_BODY_LENGTH = 4096

/** The write of a body up to this length may be batched. */
const MAX_BATCHED_BODY_LENGTH = 64 * 1024

/** Whether `response` can no longer be sent. An HTTP/2 response has no `destroyed`, and loses its socket instead. */
export const isDestroyed = (response: ServerResponse): boolean => response.destroyed ?? response.socket === undefined

const queuedCounts = new WeakMap<Socket, number>()

/**
 * True while the response to an earlier request on the same connection is unfinished (HTTP/1.1 pipelining). Node
 * dispatches every pipelined request at once, buffers each response until the previous response is sent, and emits no
 * `close` on a queued response. Running the requests in sequence keeps one call and one response per connection.
 */
export const isPipelined = (response: ServerResponse): boolean =>
  // A serverless wrapper's response has no socket either, but its request did not come from a server.
  response.socket === null && !response.writableEnded && Predicate.hasProperty(response.req.socket, "server")

/** Calls `start` once `response` owns its socket. Closes a connection with more than `MAX_QUEUED_REQUESTS` waiting. */
export const enqueuePipelined = (response: ServerResponse, start: () => void): void => {
  const { socket } = response.req
  const queuedCount = (queuedCounts.get(socket) ?? 0) + 1
  if (queuedCount > MAX_QUEUED_REQUESTS) return void socket.destroy()
  queuedCounts.set(socket, queuedCount)
  response.once("socket", () => {
    queuedCounts.set(socket, (queuedCounts.get(socket) ?? 1) - 1)
    // Node flushes the response after this event, and would emit `prefinish` twice for a response that had already
    // ended.
    setImmediate(start)
  })
}

export type NodeListener = (request: IncomingMessage, response: ServerResponse) => void

export class NodeRequest implements HttpRequest {
  readonly method: string
  readonly url: string
  readonly headers: Headers
  readonly native: object
  readonly #message: IncomingMessage
  readonly #bodyHolder: PreparsedBody.PreparsedBody

  /** For a framework that wraps `message`, `native` is its request object and `bodyHolder` has the parsed body. */
  constructor(message: IncomingMessage, native: object = message, bodyHolder: object = native) {
    this.method = message.method ?? "GET"
    this.url = message.url ?? "/"
    this.headers = message.headers
    this.native = native
    this.#message = message
    this.#bodyHolder = bodyHolder
  }

  get remoteAddress(): string | undefined {
    return this.#message.socket.remoteAddress
  }

  get localAddress(): string | undefined {
    return this.#message.socket.localAddress
  }

  // Checks the stream, because `body` may be set although no parser has run.
  get #wasRead(): boolean {
    return this.#message.readableDidRead || this.#message.readableEnded
  }

  /** Whether the stream has buffered the whole body as bytes. */
  get #isBuffered(): boolean {
    const { complete, readableEncoding, readableLength } = this.#message
    return complete && readableEncoding === null && readableLength === Number(this.headers["content-length"])
  }

  getParsedBody(limits: BodyLimits): object | undefined {
    return this.#wasRead ? PreparsedBody.getValue(this.#bodyHolder, this.headers, limits) : undefined
  }

  readText(maxBytes: number, meter?: SizeListener): Effect.Effect<string, McpError.McpError> {
    return this.readFrame(decodeUtf8, maxBytes, meter)
  }

  readFrame<A>(
    decode: FrameDecoder<A>,
    maxBytes: number,
    meter?: SizeListener
  ): Effect.Effect<A | string, McpError.McpError> {
    const message = this.#message
    if (this.#wasRead) return toEffect(PreparsedBody.getText(this.#bodyHolder, this.headers, maxBytes))
    if (Number(message.headers["content-length"]) > maxBytes) return Effect.fail(McpError.tooLarge(maxBytes))
    return Effect.callback((resume) => {
      const failTruncated = (): void =>
        resume(Effect.fail(McpError.parseError("The connection closed before the end of the body")))
      if (message.destroyed) return failTruncated()
      const body = new MessageBuffer(maxBytes, meter)
      if (this.#isBuffered) {
        for (let chunk = message.read(); chunk !== null; chunk = message.read()) body.add(chunk)
        return resume(toEffect(body.takeWith(decode)))
      }
      // The host may have set an encoding on the stream, or paused it.
      message.on("data", (chunk: Uint8Array | string) => {
        const bytes = typeof chunk === "string" ? Buffer.from(chunk, message.readableEncoding ?? "utf8") : chunk
        body.add(bytes)
        if (body.error !== undefined) resume(Effect.fail(body.error))
      })
      message.on("end", () => resume(toEffect(body.takeWith(decode))))
      // A truncated HTTP/2 request closes without an error.
      message.on("close", () => (message.readableEnded ? undefined : failTruncated()))
      message.on("error", failTruncated).resume()
    })
  }
}

export class NodeResponse implements HttpResponse {
  readonly #response: ServerResponse
  #tracker: BufferTracker | undefined
  #bodyBytes = 0

  constructor(response: ServerResponse) {
    this.#response = response
  }

  protected get isFinished(): boolean {
    return this.#response.writableEnded || isDestroyed(this.#response)
  }

  setHeader(name: string, value: string): void {
    this.#response.setHeader(name, value)
  }

  send(status: number, headers: ResponseHeaders, content: Body = ""): void {
    if (this.isFinished) return
    // Node joins a string with the headers, which saves a write for a small body and copies a large one.
    const body = typeof content === "string" && content.length > MAX_SMALL_BODY_LENGTH ? encodeUtf8(content) : content
    const length = typeof body === "string" ? Buffer.byteLength(body) : getBodyLength(body)
    // Headers are an object, because older morgan, compression and express-session patch `writeHead` and corrupt an
    // array.
    const response = this.#response.writeHead(
      status,
      status === 204 ? headers : { "content-length": length, ...headers }
    )
    // Node corks the writes of one tick, so the chunks are sent together.
    if (!isContiguous(body)) for (const chunk of body.slice(0, -1)) response.write(chunk)
    response.end(isContiguous(body) ? body : body.at(-1))
    this.trackBody(length)
  }

  /** Tracks `bodyBytes` until the response finishes, because a host's middleware may buffer them outside the socket. */
  protected trackBody(bodyBytes: number): void {
    this.#bodyBytes = bodyBytes
    this.#tracker?.trackOutput(this)
  }

  setTracker(tracker: BufferTracker): void {
    this.#tracker = tracker
  }

  get isPipelined(): boolean {
    return isPipelined(this.#response)
  }

  enqueue(start: () => void): void {
    enqueuePipelined(this.#response, start)
  }

  open(status: number, headers: ResponseHeaders): void {
    if (this.isFinished) return
    const { socket } = this.#response
    // Corked for the rest of this event loop iteration, so that the headers are sent with the first events.
    socket?.cork()
    this.#response.writeHead(status, headers).flushHeaders()
    setImmediate(() => socket?.uncork())
  }

  write(data: string | Uint8Array): void {
    if (this.isFinished) return
    // A small buffer is a slice of a shared slab, and would retain the whole slab while it waits for a slow reader.
    this.#response.write(typeof data !== "string" || data.length < Buffer.poolSize / 4 ? data : encodeUtf8(data))
    this.#tracker?.trackOutput(this)
  }

  end(): void {
    if (!this.isFinished) this.#response.end()
  }

  abort(): void {
    this.#response.destroy()
  }

  get buffered(): number {
    const response = this.#response
    return isDestroyed(response) || response.writableFinished ? 0 : Math.max(response.writableLength, this.#bodyBytes)
  }

  get transferredBytes(): number {
    return getSentBytes(this.#response.socket)
  }

  get awaitDrain(): Effect.Effect<void> {
    const response = this.#response
    return Effect.callback((resume) => {
      if (this.isFinished || !response.writableNeedDrain) return resume(Effect.void)
      const removeListeners = (): void => void response.off("drain", onDrained).off("close", onDrained)
      const onDrained = (): void => {
        removeListeners()
        resume(Effect.void)
      }
      // Each notification that waits for a slow reader adds a listener, so the listener limit is disabled.
      response.setMaxListeners(0).on("drain", onDrained).on("close", onDrained)
      return Effect.sync(removeListeners)
    })
  }

  onClose(listener: () => void): void {
    const response = this.#response
    const notifyIfIncomplete = (): void => {
      if (!response.writableEnded) listener()
    }
    if (isDestroyed(response)) notifyIfIncomplete()
    else response.on("close", notifyIfIncomplete)
  }
}

/** Delays a small response until the other handlers of its event loop turn have run. */
class BatchedResponse extends NodeResponse {
  readonly #response: ServerResponse
  #isQueued = false

  constructor(response: ServerResponse) {
    super(response)
    this.#response = response
  }

  protected override get isFinished(): boolean {
    return this.#isQueued || super.isFinished
  }

  override send(status: number, headers: ResponseHeaders, body: Body = ""): void {
    // A deferred write must not throw, and Node throws on an invalid status or header, or on a second set of headers.
    const canDefer = status === 200 && headers === JSON_HEADERS && !this.#response.headersSent
    const length = getBodyLength(body)
    if (this.isFinished || !canDefer || length > MAX_BATCHED_BODY_LENGTH) return super.send(status, headers, body)
    this.#isQueued = true
    this.trackBody(length)
    IoBatching.deferWrite(() => {
      this.#isQueued = false
      super.send(status, headers, body)
    })
  }
}

/** Makes the listener of the standalone server, which batches its requests. */
export const makeListener = (handler: HttpHandler, context: Context.Context<never>): NodeListener => {
  const startHandler = makeStartHandler(handler, context)
  return (request, response) =>
    IoBatching.deferHandler(() => startHandler(new NodeRequest(request), new BatchedResponse(response)))
}
