/** Adapts an `HttpHandler` to a function from a Web `Request`, or a Hono context, to a `Response`. */
import type { IncomingMessage, ServerResponse } from "node:http"
import type * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Latch from "effect/Latch"
import * as Predicate from "effect/Predicate"
import * as McpError from "../protocol/McpError.ts"
import type { Headers as HeaderRecord } from "../protocol/McpHeaders.ts"
import * as FrameworkAdapters from "./FrameworkAdapters.ts"
import {
  type Body,
  getBodyLength,
  type HttpHandler,
  type HttpResponse,
  type HttpRequest,
  type ResponseHeaders,
  type StartHandler,
  makeStartHandler,
  getContentLength,
  joinBody
} from "./Http.ts"
import { MessageBuffer, encodeUtf8, type SizeListener, toEffect } from "./MessageBuffer.ts"
import { enqueuePipelined, isPipelined, NodeResponse } from "./NodeAdapter.ts"
import * as PreparsedBody from "./PreparsedBody.ts"
import type { BufferTracker } from "./SendBuffer.ts"
import type { Frame } from "./Transport.ts"

export interface ResponseValue {
  readonly status: number
  readonly headers: ResponseHeaders
  readonly body: string | Uint8Array | ReadableStream<Uint8Array> | undefined
}

const CLIENT_CLOSED_REQUEST = 499
/** The largest chunk passed to the host. Its buffers cannot be measured, so the rest stays in the stream's queue. */
const MAX_CHUNK_BYTES = 256 * 1024

/** An `HttpResponse` for hosts that expect the response as a value. A streamed body is a Web `ReadableStream`. */
export class WebStreamResponse implements HttpResponse {
  #respond: ((head: ResponseValue) => void) | undefined
  #watchDisconnect: ((close: () => void) => void) | undefined
  #extraHeaders: Record<string, string> | undefined
  #stream: ReadableStreamDefaultController<Uint8Array> | undefined
  #pullLatch: Latch.Latch | undefined
  #listeners: Array<() => void> | undefined
  #tracker: BufferTracker | undefined
  #enqueuedBytes = 0
  #state: "open" | "ended" | "closed" = "open"

  /** `watchDisconnect` registers a disconnect listener. To avoid overhead, it runs only on the first `onClose`. */
  constructor(respond: (head: ResponseValue) => void, watchDisconnect?: (close: () => void) => void) {
    this.#respond = respond
    this.#watchDisconnect = watchDisconnect
  }

  #sendHead(status: number, headers: ResponseHeaders, body: ResponseValue["body"]): void {
    this.#respond?.({
      status,
      headers: this.#extraHeaders === undefined ? headers : { ...this.#extraHeaders, ...headers },
      body
    })
    this.#respond = undefined
  }

  /** Called by the adapter when the client has disconnected. */
  close(): void {
    if (this.#state !== "open") return
    this.#state = "closed"
    // The host still waits for a response, and this status records the disconnect in its access log.
    this.#sendHead(CLIENT_CLOSED_REQUEST, {}, undefined)
    this.#pullLatch?.openUnsafe()
    this.#listeners?.forEach((listener) => listener())
  }

  setHeader(name: string, value: string): void {
    this.#extraHeaders = { ...this.#extraHeaders, [name]: value }
  }

  send(status: number, headers: ResponseHeaders, body?: Body): void {
    if (this.#state === "open" && body !== undefined && getBodyLength(body) > MAX_CHUNK_BYTES) {
      const chunks = typeof body === "string" ? [encodeUtf8(body)] : [body].flat()
      this.open(status, { "content-length": String(getBodyLength(chunks)), ...headers })
      this.#enqueueChunks(chunks)
      return this.end()
    }
    if (this.#state === "open") this.#state = "ended"
    this.#sendHead(status, headers, joinBody(body))
  }

  setTracker(tracker: BufferTracker): void {
    this.#tracker = tracker
  }

  #enqueueChunks(chunks: ReadonlyArray<Uint8Array>): void {
    for (const chunk of chunks) {
      this.#enqueuedBytes += chunk.length
      // Copies, because a view would retain its whole message, or a slab of Node's buffer pool.
      for (let offset = 0; offset < chunk.length; offset += MAX_CHUNK_BYTES)
        this.#stream?.enqueue(new Uint8Array(chunk.subarray(offset, offset + MAX_CHUNK_BYTES)))
    }
    this.#tracker?.trackOutput(this)
  }

  open(status: number, headers: ResponseHeaders): void {
    const pullLatch = (this.#pullLatch = Latch.makeUnsafe())
    const body = new ReadableStream<Uint8Array>(
      {
        start: (controller) => void (this.#stream = controller),
        pull: () => void pullLatch.openUnsafe(),
        cancel: () => this.close()
      },
      { highWaterMark: 0, size: (chunk) => chunk.length }
    )
    this.#sendHead(status, headers, body)
  }

  write(data: string | Uint8Array): void {
    if (this.#state === "open") this.#enqueueChunks([typeof data === "string" ? encodeUtf8(data) : data])
  }

  end(): void {
    if (this.#state !== "open") return
    this.#state = "ended"
    this.#stream?.close()
    this.#pullLatch?.openUnsafe()
  }

  abort(): void {
    // This also discards the queue of a stream that has ended and is unread.
    this.#stream?.error(new Error("The stream was aborted"))
    this.close()
  }

  get buffered(): number {
    return -(this.#stream?.desiredSize ?? 0)
  }

  get transferredBytes(): number {
    return this.#enqueuedBytes - this.buffered
  }

  get awaitDrain(): Effect.Effect<void> {
    return Effect.suspend(() => {
      if (this.#pullLatch === undefined || this.#state !== "open" || this.buffered === 0) return Effect.void
      this.#pullLatch.closeUnsafe()
      return this.#pullLatch.await
    })
  }

  onClose(listener: () => void): void {
    this.#watchDisconnect?.(() => {
      // A reader in this process would otherwise wait indefinitely.
      if (this.#state === "open") this.#stream?.close()
      this.close()
    })
    this.#watchDisconnect = undefined
    if (this.#state === "closed") listener()
    else (this.#listeners ??= []).push(listener)
  }
}

/** The members of Hono's `Context` that the handler uses. */
export interface HonoContext {
  readonly env: unknown
  readonly req: {
    readonly raw: Request
    readonly bodyCache: { readonly text?: unknown; readonly json?: unknown }
    arrayBuffer(): Promise<ArrayBuffer>
  }
  newResponse(...args: Array<unknown>): Response
}

/** A `fetch` handler, or a Hono route handler. `env` is the second argument that the runtime passes, if any. */
export type WebHandler = (request: Request | HonoContext, env?: unknown) => Promise<Response>

/** The `env` of `@hono/node-server`. It exposes the socket, which a `Request` does not. */
interface NodeEnv {
  readonly incoming: IncomingMessage
  readonly outgoing: ServerResponse
}

const isNodeEnv = (env: unknown): env is NodeEnv =>
  Predicate.hasProperty(env, "outgoing") &&
  Predicate.hasProperty(env, "incoming") &&
  Predicate.hasProperty(env.incoming, "socket")

const isHono = (input: Request | HonoContext): input is HonoContext => "newResponse" in input

const getRequestHeader = (request: Request, name: string | symbol): string | undefined =>
  typeof name === "symbol" || name.startsWith(":")
    ? undefined
    : (request.headers.get(name) ?? (name === "host" ? request.url.split("/", 3)[2] : undefined))

// A lazy view, because only a few headers are read and copying all of them costs more than the rest of a call.
const makeHeaderView = (request: Request): HeaderRecord =>
  new Proxy<HeaderRecord>(
    {},
    {
      get: (_, name) => getRequestHeader(request, name),
      has: (_, name) => getRequestHeader(request, name) !== undefined,
      ownKeys: () => [...new Set(["host", ...request.headers.keys()])],
      getOwnPropertyDescriptor: (_, name) => {
        const value = getRequestHeader(request, name)
        return value === undefined ? undefined : { value, enumerable: true, configurable: true }
      }
    }
  )

/** Hono caches a body in the format in which it was first read. */
const getCachedBody = async ({ req }: HonoContext): Promise<unknown> =>
  req.bodyCache.text ?? req.bodyCache.json ?? req.arrayBuffer().then((bytes) => new Uint8Array(bytes))

class WebRequest implements HttpRequest {
  readonly method: string
  readonly headers: HeaderRecord
  readonly native: Request | HonoContext
  readonly #request: Request
  readonly #nodeEnv: NodeEnv | undefined

  constructor(request: Request, native: Request | HonoContext, nodeEnv: NodeEnv | undefined) {
    this.method = request.method
    this.headers = makeHeaderView(request)
    this.native = native
    this.#request = request
    this.#nodeEnv = nodeEnv
  }

  get url(): string {
    const { url } = this.#request
    return url.slice(url.indexOf("/", "https://".length))
  }

  get remoteAddress(): string | undefined {
    return this.#nodeEnv?.incoming.socket.remoteAddress
  }

  get localAddress(): string | undefined {
    return this.#nodeEnv?.incoming.socket.localAddress
  }

  async #readBody(maxBytes: number, meter: SizeListener | undefined): Promise<Frame> {
    const request = this.#request
    if (request.bodyUsed) {
      const body = isHono(this.native) ? await getCachedBody(this.native).catch(() => undefined) : undefined
      return PreparsedBody.getText({ body }, this.headers, maxBytes)
    }
    const contentLength = getContentLength(this.headers)
    if (contentLength > maxBytes) return McpError.tooLarge(maxBytes)
    const body = new MessageBuffer(maxBytes, meter)
    // A body of known length is read without a stream, so that some runtimes allocate none.
    if (contentLength <= maxBytes && meter === undefined) body.add(new Uint8Array(await request.arrayBuffer()))
    else for await (const chunk of request.body ?? []) if (!body.add(chunk)) break
    return body.take()
  }

  readText(maxBytes: number, meter?: SizeListener): Effect.Effect<string, McpError.McpError> {
    return Effect.callback((resume) => {
      this.#readBody(maxBytes, meter).then(
        (frame) => resume(toEffect(frame)),
        () => resume(Effect.fail(McpError.parseError("The connection closed before the end of the body")))
      )
    })
  }
}

const onAbort = ({ signal }: Request, listener: () => void): void =>
  signal.aborted ? listener() : signal.addEventListener("abort", listener)

export const toWebHandler =
  (startHandler: StartHandler): WebHandler =>
  (input, env) =>
    new Promise((resolve) => {
      const [hono, request, bindings] = isHono(input) ? [input, input.req.raw, input.env] : [undefined, input, env]
      const nodeEnv = isNodeEnv(bindings) ? bindings : undefined
      // `newResponse` adds the headers that Hono middleware has set.
      const resolveResponse = ({
        body = null,
        headers,
        status
      }: Omit<ResponseValue, "body"> & { body?: ResponseValue["body"] | null }): void =>
        resolve(hono?.newResponse(body, { status, headers }) ?? new Response(body, { status, headers }))
      const watchDisconnect = (close: () => void): void =>
        nodeEnv === undefined ? onAbort(request, close) : new NodeResponse(nodeEnv.outgoing).onClose(close)
      if (nodeEnv !== undefined) FrameworkAdapters.abortOnHostShutdown(nodeEnv.incoming, nodeEnv.outgoing)
      const webRequest = new WebRequest(request, input, nodeEnv)
      const response = new WebStreamResponse(resolveResponse, watchDisconnect)
      if (nodeEnv === undefined || !isPipelined(nodeEnv.outgoing)) startHandler(webRequest, response)
      else enqueuePipelined(nodeEnv.outgoing, startHandler.bind(undefined, webRequest, response))
    })

export const makeHandler = (handle: HttpHandler, context: Context.Context<never>): WebHandler =>
  toWebHandler(makeStartHandler(handle, context))
