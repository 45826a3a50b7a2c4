/** A minimal HTTP client interface. It uses callbacks, so that a call with a JSON response allocates no stream. */
import * as Context from "effect/Context"
import type * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import type { FlowControl } from "../internal/SocketQueue.ts"
import type { Headers } from "../protocol/McpHeaders.ts"
import type { Body } from "./Http.ts"

/** One request to the origin that the sender was opened for. */
export interface OutboundRequest {
  readonly method: string
  /** The path and the query. */
  readonly path: string
  readonly headers: Readonly<Record<string, string>>
  readonly body?: Body | undefined
}

export type { FlowControl }

/** Receives the status and headers, then each chunk of the body, then the end or an error. */
export interface Receiver {
  /** A sender that passes no `flowControl` is never paused. */
  onHead(status: number, headers: Headers, flowControl?: FlowControl): void
  onData(chunk: Uint8Array): void
  onEnd(): void
  /** `isSent` is false only when no byte of the request can have been sent. `cause` contains no URL and no header. */
  onError(cause: string, isSent: boolean): void
}

/** Starts a request and returns a function that aborts it. Follows no redirect and has no response timeout. */
export type Send = (request: OutboundRequest, receiver: Receiver) => () => void

/** Sends the client's HTTP requests. The default is based on undici, and `HttpClientSender.layer` replaces it. */
export class HttpSender extends Context.Service<
  HttpSender,
  {
    /** Opens a sender for `origin`. Closing the scope aborts its requests. Idle connections keep no process alive. */
    readonly open: (origin: URL) => Effect.Effect<Send, never, Scope.Scope>
  }
>()("narrows/HttpSender") {}
