/** The default `HttpSender`. undici is loaded by the first connection. */
import { isIP } from "node:net"
import { Readable, type Transform } from "node:stream"
import { createBrotliDecompress, createUnzip } from "node:zlib"
import * as Effect from "effect/Effect"
import { constVoid } from "effect/Function"
import type { buildConnector, Dispatcher } from "undici"
import { loadPool, loadUndici } from "../internal/Undici.ts"
import type { Headers } from "../protocol/McpHeaders.ts"
import { type Body, getBodyLength, joinBody } from "./Http.ts"
import { type FlowControl, HttpSender, type Receiver, type Send } from "./HttpSender.ts"
import { encodeUtf8 } from "./MessageBuffer.ts"
import * as Proxy from "./Proxy.ts"
import { describeSocketError } from "./Transport.ts"

const DECOMPRESSORS: ReadonlyMap<string, () => Transform> = new Map([
  ["gzip", () => createUnzip()],
  ["x-gzip", () => createUnzip()],
  ["deflate", () => createUnzip()],
  ["br", () => createBrotliDecompress()]
])

/** Wraps a `Receiver`, so that the receiver's size limit applies to the decompressed bytes. */
interface Decompressor extends Omit<Receiver, "onHead">, FlowControl {
  readonly stop: () => void
}

/**
 * Returns undefined for an unknown content `coding`. Calls `abortRequest` if the bytes are corrupt. A request without
 * `Accept-Encoding` allows any coding, and some gateways then compress the response.
 */
const makeDecompressor = (
  coding: string,
  source: FlowControl,
  receiver: Receiver,
  abortRequest: () => void
): Decompressor | undefined => {
  const zlibStream = DECOMPRESSORS.get(coding.toLowerCase())?.()
  if (zlibStream === undefined) return undefined
  let isEmpty = true

  const onError = (cause: string): void => {
    if (zlibStream.destroyed) return
    zlibStream.destroy()
    receiver.onError(cause, true)
  }

  zlibStream
    .on("data", (chunk: Uint8Array) => receiver.onData(chunk))
    .on("drain", () => source.resume())
    .on("end", () => receiver.onEnd())
    .on("error", () => {
      receiver.onError(`the response body is not valid ${coding}`, true)
      abortRequest()
    })

  return {
    onData: (chunk) => {
      isEmpty = false
      if (!zlibStream.write(chunk)) source.pause()
    },
    // A response without a body may still have a `Content-Encoding`.
    onEnd: () => {
      if (!isEmpty) return void zlibStream.end()
      zlibStream.destroy()
      receiver.onEnd()
    },
    onError,
    pause: () => void zlibStream.pause(),
    resume: () => void zlibStream.resume(),
    stop: () => onError("The request was aborted")
  }
}

// A stream may be idle indefinitely. Each call enforces its own deadline.
const TIMEOUT_OPTIONS = { headersTimeout: 0, bodyTimeout: 0 }

/** A body above this size is released when its request is aborted while undici is still connecting. */
const MAX_INLINE_BODY_BYTES = 192 * 1024

/** `encodeUtf8` allocates three bytes for each code unit. */
const getAllocatedBytes = (body: Body): number => (typeof body === "string" ? 3 : 1) * getBodyLength(body)

const getContentLength = (body: Body): string =>
  String(typeof body === "string" ? Buffer.byteLength(body) : getBodyLength(body))

const NO_RECEIVER: Receiver = { onHead: constVoid, onData: constVoid, onEnd: constVoid, onError: constVoid }

class Handler implements Dispatcher.DispatchHandler, FlowControl {
  #receiver: Receiver
  #requestBody: Body | undefined
  #decompressor: Decompressor | undefined
  #controller: Dispatcher.DispatchController | undefined
  #isAborted = false

  constructor(receiver: Receiver) {
    this.#receiver = receiver
  }

  get #bodyReceiver(): Omit<Receiver, "onHead"> {
    return this.#decompressor ?? this.#receiver
  }

  /** Returns a request body that holds no bytes itself. undici cannot remove a request that waits for a connection. */
  deferBody(body: Body): Readable {
    this.#requestBody = body
    return Readable.from(this.#takeBody(), { objectMode: false })
  }

  *#takeBody(): Generator<Uint8Array> {
    const body = this.#requestBody
    this.#requestBody = undefined
    if (body !== undefined) yield* typeof body === "string" ? [encodeUtf8(body)] : [body].flat()
  }

  pause(): void {
    const source = this.#decompressor ?? this.#controller
    source?.pause()
  }

  resume(): void {
    // undici's parser is not reentrant, and the caller may be inside a callback of another response.
    queueMicrotask(() => (this.#decompressor ?? this.#controller)?.resume())
  }

  abort(): void {
    this.#isAborted = true
    this.#requestBody = undefined
    if (this.#controller === undefined) this.#receiver = NO_RECEIVER
    // Decompression may continue long after the last compressed byte has arrived.
    this.#decompressor?.stop()
    this.#controller?.abort(new Error("The request was aborted"))
  }

  /** Called once there is a connection, just before the first byte is written. */
  onRequestStart(controller: Dispatcher.DispatchController): void {
    this.#controller = controller
    if (this.#isAborted) this.abort()
  }

  onResponseStart(controller: Dispatcher.DispatchController, status: number, headers: Headers): void {
    if (status < 200) return
    const coding = headers["content-encoding"]
    if (typeof coding === "string") {
      this.#decompressor = makeDecompressor(coding, controller, this.#receiver, () => this.abort())
    }
    this.#receiver.onHead(status, this.#decompressor ? { ...headers, "content-encoding": undefined } : headers, this)
  }

  onResponseData(_: unknown, chunk: Uint8Array): void {
    this.#bodyReceiver.onData(chunk)
  }

  onResponseEnd(): void {
    this.#bodyReceiver.onEnd()
  }

  onResponseError(_: unknown, error: Error): void {
    this.#bodyReceiver.onError(describeSocketError(error), this.#controller !== undefined)
  }
}

/**
 * HTTP/1.1 only, although undici enables HTTP/2 by default. With HTTP/2, calls share a connection's flow-control
 * window, stream limit and failure, so one paused or long-lived response affects the others. undici also replays
 * requests after GOAWAY and REFUSED_STREAM, but only the client's retry policy may repeat a request.
 */
const PROTOCOL_OPTIONS = { allowH2: false }

interface ConnectOption {
  readonly connect?: buildConnector.connector
}

/** `ProxyAgent` uses the host of an https proxy as the TLS server name, and Node rejects an IP address there. */
const omitIpServerName = ({ connect }: ConnectOption): ConnectOption =>
  connect === undefined
    ? {}
    : {
        connect: (target, callback) =>
          connect(isIP(target.servername ?? "") === 0 ? target : { ...target, servername: "" }, callback)
      }

/** Creates a connection pool for `origin`, which uses the proxy that the environment configures, if any. */
export const createDispatcher = async (origin: URL): Promise<Dispatcher> => {
  const options = { ...TIMEOUT_OPTIONS, ...PROTOCOL_OPTIONS }
  const Pool = await loadPool()
  const proxy = Proxy.findProxy(origin)
  if (proxy === undefined) return new Pool(origin.origin, options)
  // Proxies commonly allow CONNECT only to port 443. Without a tunnel, the agent's options do not reach its pools.
  const createPool = (target: string | URL, poolOptions: ConnectOption): Dispatcher =>
    new Pool(target, { ...poolOptions, ...options, ...omitIpServerName(poolOptions) })
  const createProxyClient = (target: URL, poolOptions: ConnectOption): Dispatcher =>
    new Pool(target, { ...PROTOCOL_OPTIONS, ...omitIpServerName(poolOptions) })
  const { ProxyAgent } = await loadUndici()
  // The agent has its own TLS connectors, for the proxy and for the origin inside a tunnel.
  return new ProxyAgent({
    uri: proxy.href,
    proxyTunnel: false,
    factory: createPool,
    clientFactory: createProxyClient,
    proxyTls: PROTOCOL_OPTIONS,
    requestTls: PROTOCOL_OPTIONS
  })
}

const makeSend =
  (dispatcher: Dispatcher, origin: string): Send =>
  ({ body, headers, method, path }, receiver) => {
    const handler = new Handler(receiver)
    const isLarge = body !== undefined && getAllocatedBytes(body) > MAX_INLINE_BODY_BYTES
    // `idempotent: false` disables undici's retries. Only the client's retry policy may repeat a request.
    dispatcher.dispatch(
      {
        origin,
        method,
        path,
        headers: isLarge ? { ...headers, "content-length": getContentLength(body) } : headers,
        body: isLarge
          ? handler.deferBody(body)
          : typeof body === "string"
            ? encodeUtf8(body)
            : (joinBody(body) ?? null),
        idempotent: false
      },
      handler
    )
    return () => handler.abort()
  }

const makeFailingSend =
  (cause: string): Send =>
  (_, receiver) => {
    queueMicrotask(() => receiver.onError(cause, false))
    return () => {}
  }

export const sender: HttpSender["Service"] = HttpSender.of({
  open: (url) =>
    Effect.acquireRelease(
      Effect.tryPromise({ try: () => createDispatcher(url), catch: describeSocketError }),
      (dispatcher) => Effect.promise(() => dispatcher.destroy())
    ).pipe(Effect.match({ onSuccess: (dispatcher) => makeSend(dispatcher, url.origin), onFailure: makeFailingSend }))
})

/** Returns the `HttpSender` in the context, or the undici sender if there is none. */
export const getSender: Effect.Effect<HttpSender["Service"]> = Effect.map(
  Effect.serviceOption(HttpSender),
  (providedSender) => (providedSender._tag === "Some" ? providedSender.value : sender)
)
