/**
 * The host-independent request and response interfaces that every HTTP endpoint uses. `NodeAdapter`, `WebAdapter` and
 * `RouterAdapter` implement them.
 */
import type * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import type { McpError } from "../protocol/McpError.ts"
import { getHeader, type Headers } from "../protocol/McpHeaders.ts"
import type { SplitFrame } from "../protocol/SplitFrame.ts"
import type { BufferTracker } from "./SendBuffer.ts"
import type { FrameDecoder, SizeListener } from "./MessageBuffer.ts"

export interface BodyLimits {
  readonly maxMessageBytes: number
  readonly maxDepth: number
}

/** An incoming HTTP request. */
export interface HttpRequest {
  /** The HTTP method, in upper case. */
  readonly method: string
  /** The path and the query. */
  readonly url: string
  /** The headers, by lower-case name. */
  readonly headers: Headers
  /** Undefined if the host does not expose the socket. */
  readonly remoteAddress: string | undefined
  /** The address on which the request arrived. Undefined if the host does not expose the socket. */
  readonly localAddress: string | undefined
  /** The host's request object. */
  readonly native: unknown
  /** Reads the body. Rejects a body larger than `maxBytes` without buffering it. */
  readText(maxBytes: number, meter?: SizeListener): Effect.Effect<string, McpError>
  /** @internal Like `readText`, but converts the body's bytes with `decode`. */
  readFrame?(
    decode: FrameDecoder<string | SplitFrame>,
    maxBytes: number,
    meter?: SizeListener
  ): Effect.Effect<string | SplitFrame, McpError>
  /** Returns the body if the host has already parsed it as JSON, without loss and within `limits`. */
  getParsedBody?(limits: BodyLimits): object | undefined
}

/** An array of chunks lets many responses share a large chunk without copying it. */
export type Body = string | Uint8Array | ReadonlyArray<Uint8Array>

export const isContiguous = (body: Body | undefined): body is string | Uint8Array | undefined => !Array.isArray(body)

export const joinBody = (body: Body | undefined): string | Uint8Array | undefined =>
  isContiguous(body) ? body : Buffer.concat(body)

/** Returns the length of `body`: bytes, or UTF-16 code units for a string. */
export const getBodyLength = (body: Body = ""): number =>
  isContiguous(body) ? body.length : body.reduce((sum, chunk) => sum + chunk.length, 0)

export type ResponseHeaders = Readonly<Record<string, string>>

/** Call either `send` once, or `open`, `write` and `end`. Each is a no-op after the client has disconnected. */
export interface HttpResponse {
  /** Adds a header to the response that `send` or `open` starts. */
  setHeader(name: string, value: string): void
  /** Sends a complete response. */
  send(status: number, headers: ResponseHeaders, body?: Body): void
  /** Sends the status and the headers of a streamed response. */
  open(status: number, headers: ResponseHeaders): void
  /** Appends `data` to a streamed response. */
  write(data: string | Uint8Array): void
  /** Ends a streamed response. */
  end(): void
  /** Closes the connection and discards the unsent bytes. */
  abort(): void
  /** The written bytes that the client has not read. */
  readonly buffered: number
  /** Waits until the buffer has drained or the client has disconnected. */
  readonly awaitDrain: Effect.Effect<void>
  /** A counter that changes when the client reads. */
  readonly transferredBytes?: number
  /** Calls `listener` if the connection closes before the response is complete; immediately if it already has. */
  onClose(listener: () => void): void
  /** Reports the unsent bytes of every following write to `tracker`, which may abort the response. */
  setTracker?(tracker: BufferTracker): void
  /** True while the response to an earlier request on the same HTTP/1.1 connection is unfinished. */
  readonly isPipelined?: boolean
  /** Calls `start` when `isPipelined` becomes false, and never if the connection closes first. */
  enqueue?(start: () => void): void
}

/**
 * A handler always responds. It runs in a fiber of its own, which it may interrupt to cancel its work. An adapter does
 * not interrupt it when the client disconnects, so the handler uses `onClose` to detect that.
 */
export type HttpHandler = (request: HttpRequest, response: HttpResponse) => Effect.Effect<void>

/** Starts a handler on one request. */
export type StartHandler = (request: HttpRequest, response: HttpResponse) => void

export const makeStartHandler = (handler: HttpHandler, context: Context.Context<never>): StartHandler => {
  const run = Effect.runForkWith(context)
  const startHandler: StartHandler = (request, response) => void run(handler(request, response))
  return (request, response) =>
    response.isPipelined === true
      ? response.enqueue?.(startHandler.bind(undefined, request, response))
      : startHandler(request, response)
}

/** Returns the body's length in bytes from `headers`, or NaN for a chunked or compressed body. */
export const getContentLength = (headers: Headers): number =>
  getHeader(headers, "content-encoding") === undefined ? Number(getHeader(headers, "content-length")) : Number.NaN

export const getPath = ({ url }: Pick<HttpRequest, "url">): string => {
  const queryIndex = url.indexOf("?")
  return queryIndex === -1 ? url : url.slice(0, queryIndex)
}

export const JSON_HEADERS: ResponseHeaders = { "content-type": "application/json" }

export const SSE_HEADERS: ResponseHeaders = {
  "content-type": "text/event-stream",
  // `no-transform` also prevents a host's compression middleware from buffering events.
  "cache-control": "no-cache, no-transform",
  "x-accel-buffering": "no"
}

export const isJson = (contentType: string | undefined): boolean =>
  contentType === "application/json" || /^application\/json\s*(;|$)/i.test(contentType ?? "")

export interface AcceptedTypes {
  readonly json: boolean
  readonly sse: boolean
}

const ACCEPTS_BOTH: AcceptedTypes = { json: true, sse: true }

/** Parses an `Accept` header. A missing or empty header accepts both media types. */
export const parseAccept = (header: string | undefined): AcceptedTypes => {
  if (header === "application/json, text/event-stream" || header === undefined || header.trim() === "")
    return ACCEPTS_BOTH
  const ranges = new Map(
    header
      .toLowerCase()
      .split(",")
      .map((range) => {
        const [type = "", ...parameters] = range.split(";").map((part) => part.trim())
        return [type, !parameters.some((parameter) => /^q=0(\.0*)?$/.test(parameter))] as const
      })
  )
  const isAccepted = (type: string, subtype: string): boolean =>
    ranges.get(`${type}/${subtype}`) ?? ranges.get(`${type}/*`) ?? ranges.get("*/*") ?? false
  return { json: isAccepted("application", "json"), sse: isAccepted("text", "event-stream") }
}

export const getAddressFamily = (address: string): "ipv4" | "ipv6" => (address.includes(":") ? "ipv6" : "ipv4")

export const isLoopbackAddress = (address: string): boolean =>
  address === "::1" || /^(::ffff:)?127\.\d+\.\d+\.\d+$/.test(address)

/** `host` must not include a port. */
export const isLoopbackHost = (host: string): boolean =>
  host === "localhost" || host === "[::1]" || isLoopbackAddress(host)
