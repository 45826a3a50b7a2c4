/** Mounts an HTTP handler in a host app: `node:http` and frameworks that pass its objects, Fastify, and Koa. */
import type { IncomingMessage, OutgoingHttpHeader, ServerResponse } from "node:http"
import type { Http2ServerRequest, Http2ServerResponse } from "node:http2"
import { Server } from "node:net"
import { type Body, getBodyLength, type ResponseHeaders, type StartHandler, joinBody } from "./Http.ts"
import { isDestroyed, NodeResponse, NodeRequest } from "./NodeAdapter.ts"

type HostRequest = IncomingMessage | Http2ServerRequest
type HostResponse = ServerResponse | Http2ServerResponse

// Node's HTTP/2 compatibility API has the members that the adapters use, except the one that `isDestroyed` replaces.
const toIncomingMessage = (request: HostRequest): IncomingMessage => request as IncomingMessage
const toServerResponse = (response: HostResponse): ServerResponse => response as ServerResponse

const SHUTDOWN_POLL_MS = 250

const streamsByHost = new WeakMap<Server, Set<ServerResponse>>()

/** Node emits no event when a server stops listening, so a timer polls `host.listening`. */
const watchHost = (host: Server): Set<ServerResponse> => {
  const streams = new Set<ServerResponse>()
  const timer = setInterval(() => {
    // A GET whose response has not started, or is complete, is not an open stream.
    if (!host.listening) for (const stream of streams) if (stream.headersSent && !stream.writableEnded) stream.destroy()
    if (streams.size > 0) return
    clearInterval(timer)
    streamsByHost.delete(host)
  }, SHUTDOWN_POLL_MS).unref()
  return streams
}

/**
 * Aborts a notification stream when the host stops listening, because the host's `server.close()` waits for every open
 * response. Other requests are allowed to finish.
 */
export const abortOnHostShutdown = (request: IncomingMessage, response: ServerResponse): void => {
  if (request.method !== "GET" && request.headers["mcp-method"] !== "subscriptions/listen") return
  const host: unknown = Reflect.get(request.socket, "server")
  // A request without a real socket, as under a serverless wrapper, delays no shutdown.
  if (!(host instanceof Server) || !host.listening || isDestroyed(response)) return
  const streams = streamsByHost.getOrInsertComputed(host, watchHost).add(response)
  response.once("close", () => streams.delete(response))
}

/** The members of Fastify's request that the handler uses. */
export interface FastifyRequest {
  readonly raw: HostRequest
}

/** The members of Fastify's reply that the handler uses. */
export interface FastifyReply {
  readonly raw: HostResponse
  code(status: number): unknown
  headers(headers: ResponseHeaders): unknown
  getHeaders(): Readonly<Record<string, OutgoingHttpHeader | undefined>>
  send(body?: unknown): unknown
  hijack(): unknown
  then(onSent: () => void, onError: (error: Error) => void): void
}

/** Sends a complete response through Fastify, so that its hooks apply to it. A stream hijacks the socket. */
class FastifyResponse extends NodeResponse {
  readonly #reply: FastifyReply
  readonly #onComplete: () => void

  constructor(reply: FastifyReply, onComplete: () => void) {
    super(toServerResponse(reply.raw))
    this.#reply = reply
    this.#onComplete = onComplete
  }

  override send(status: number, headers: ResponseHeaders, body?: Body): void {
    if (this.isFinished) return this.#onComplete()
    this.#reply.code(status)
    this.#reply.headers(headers)
    this.#reply.send(joinBody(body))
    this.trackBody(getBodyLength(body))
    this.#reply.then(this.#onComplete, this.#onComplete)
  }

  override open(status: number, headers: ResponseHeaders): void {
    this.#reply.hijack()
    // Fastify stores the headers that hooks set, such as CORS headers, and applies them only in `send`.
    for (const [name, value] of Object.entries(this.#reply.getHeaders())) {
      if (value !== undefined && !this.isFinished) this.#reply.raw.setHeader(name, value)
    }
    super.open(status, headers)
    this.#onComplete()
  }

  override onClose(listener: () => void): void {
    super.onClose(() => {
      this.#onComplete()
      listener()
    })
  }
}

/** Resolves after the response is sent or hijacked. Fastify sends its own response if a handler resolves earlier. */
const handleFastifyRequest = (
  startHandler: StartHandler,
  request: FastifyRequest,
  reply: FastifyReply
): Promise<void> =>
  new Promise((onComplete) => {
    const message = toIncomingMessage(request.raw)
    abortOnHostShutdown(message, toServerResponse(reply.raw))
    startHandler(new NodeRequest(message, request), new FastifyResponse(reply, onComplete))
  })

/** The members of Koa's context that the middleware uses. */
export interface KoaContext {
  readonly req: HostRequest
  readonly res: HostResponse
  readonly request: object
  readonly path: string
  status: number
  body: unknown
  respond?: boolean | undefined
  set(headers: ResponseHeaders): void
}

/** A middleware for Koa's `app.use`. */
export type KoaMiddleware = (ctx: KoaContext, next: () => Promise<unknown>) => Promise<unknown>

/** Sends a complete response through Koa, so that Koa middleware applies to it. A stream bypasses Koa. */
class KoaResponse extends NodeResponse {
  readonly #ctx: KoaContext
  readonly #onComplete: () => void

  constructor(ctx: KoaContext, onComplete: () => void) {
    super(toServerResponse(ctx.res))
    this.#ctx = ctx
    this.#onComplete = onComplete
    ctx.res.once("close", onComplete)
  }

  override send(status: number, headers: ResponseHeaders, content?: Body): void {
    if (!this.isFinished) {
      const body = joinBody(content)
      this.#ctx.set(headers)
      // Koa would serialize a plain `Uint8Array` as JSON, and it overwrites the status whenever `body` is set.
      this.#ctx.body =
        body instanceof Uint8Array ? Buffer.from(body.buffer, body.byteOffset, body.length) : (body ?? null)
      this.#ctx.status = status
      this.trackBody(getBodyLength(body))
    }
    this.#onComplete()
  }

  override open(status: number, headers: ResponseHeaders): void {
    this.#ctx.respond = false
    super.open(status, headers)
  }
}

const trimSlashes = (path: string): string => path.replace(/^\/|\/$/g, "")

/** Handles the requests to `path`, or all requests if `path` is undefined. */
export const toKoaMiddleware = (startHandler: StartHandler, path: string | undefined): KoaMiddleware => {
  const expectedPath = path === undefined ? undefined : trimSlashes(path)
  return (ctx, next) =>
    expectedPath !== undefined && trimSlashes(ctx.path) !== expectedPath
      ? next()
      : new Promise<void>((onComplete) => {
          const message = toIncomingMessage(ctx.req)
          const response = toServerResponse(ctx.res)
          if (isDestroyed(response)) return onComplete()
          abortOnHostShutdown(message, response)
          startHandler(new NodeRequest(message, ctx, ctx.request), new KoaResponse(ctx, onComplete))
        })
}

/** A route handler for `node:http` and `node:http2`, for frameworks that pass Node's request and response, and for Fastify. */
export interface NodeHandler {
  (request: FastifyRequest, reply: FastifyReply): Promise<void>
  (request: HostRequest, response: HostResponse): void
}

export const toNodeHandler = (startHandler: StartHandler): NodeHandler => {
  function handle(request: FastifyRequest, reply: FastifyReply): Promise<void>
  function handle(request: HostRequest, response: HostResponse): void
  function handle(request: FastifyRequest | HostRequest, response: FastifyReply | HostResponse): Promise<void> | void {
    // The overloads guarantee that the type of `request` matches that of `response`.
    if ("hijack" in response) return handleFastifyRequest(startHandler, request as FastifyRequest, response)
    const message = toIncomingMessage(request as HostRequest)
    const serverResponse = toServerResponse(response)
    abortOnHostShutdown(message, serverResponse)
    startHandler(new NodeRequest(message), new NodeResponse(serverResponse))
  }
  return handle
}
