/** The state of one call, across its attempts, round trips and task polls. */
import type * as Context from "effect/Context"
import type * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Latch from "effect/Latch"
import type * as Tracer from "effect/Tracer"
import type { JsonObject } from "../protocol/Json.ts"
import type * as Mcp from "../protocol/Mcp.ts"
import type { McpError } from "../protocol/McpError.ts"
import type { InputRequest } from "../protocol/InputRequest.ts"
import type { Task } from "../protocol/Task.ts"
import { type ErrorFactory, ClientError } from "./ClientError.ts"
import type { Deadline } from "./Deadline.ts"
import { type Budgets, ListenerQueue } from "./MessageQueues.ts"

/** The options of one call. */
export interface CallOptions {
  /** The maximum time without a progress notification. @default the client's `timeout` */
  readonly timeout?: Duration.Input | undefined
  /** The maximum duration of the call. @default the client's `totalTimeout` */
  readonly totalTimeout?: Duration.Input | undefined
  /**
   * Whether the call may be retried when its outcome is unknown.
   * @default derived from the method and the tool's annotations
   */
  readonly idempotent?: boolean | undefined
  /** Fields to add to the request's `_meta`. */
  readonly meta?: JsonObject | undefined
  /**
   * Receives progress notifications. `onProgress` and `onLog` run sequentially, in order, and finish before the call
   * does. If a listener is slower than the server, the oldest messages are dropped. A listener cannot delay the result
   * past `timeout`.
   */
  readonly onProgress?: ((progress: Mcp.Progress) => Effect.Effect<void>) | undefined
  /** Receives the call's log messages, with the same guarantees as `onProgress`. */
  readonly onLog?: ((message: Mcp.LogMessage) => Effect.Effect<void>) | undefined
  /** The minimum level of the log messages to request for this call. @default the client's `logLevel` */
  readonly logLevel?: Mcp.LogLevel | undefined
  /**
   * Handles this call's input requests instead of the client's handlers. Requests and responses are passed unchanged.
   */
  readonly onQuestion?: ((request: InputRequest) => Effect.Effect<JsonObject, McpError>) | undefined
  /** Called when the server turns the call into a task, which the client then polls until the task ends. */
  readonly onTask?: ((task: Task) => Effect.Effect<void>) | undefined
  /** @internal Receives each new `statusMessage` of the call's task, until the task ends. */
  readonly onTaskStatus?: ((statusMessage: string) => Effect.Effect<void>) | undefined
  /**
   * Replaces the client's capabilities for this call. Has no effect on legacy (session-based) protocol versions.
   * @default the client's capabilities
   */
  readonly capabilities?: Mcp.ClientCapabilities | undefined
  /** Receives the id of each endpoint that the call is sent to. */
  readonly onEndpoint?: ((id: string) => void) | undefined
  /** The id of the endpoint to try first. @default the load balancer's selection */
  readonly prefer?: string | undefined
}

/** The options of `Client.request`. */
export interface RequestOptions extends CallOptions {
  /**
   * With `"return"`, an `input_required` result is returned to the caller, who responds in a new request.
   *
   * @default "answer"
   */
  readonly inputRequired?: "answer" | "return" | undefined
  /**
   * @internal With `"return"`, a task result is returned, unless the task belongs to a legacy session. With `"await"`,
   * the params are such a task: the call sends only its polls and input responses, and never cancels it.
   */
  readonly task?: "return" | "await" | undefined
  /** @internal The `createdAt` of the task that a task method names. See `TaskIdentity`. */
  readonly taskCreatedAt?: string | undefined
}

/** Sends one request. Each policy, such as retry, wraps a `Send` and returns a `Send`. */
export type Send = (
  method: string,
  params: JsonObject | undefined,
  call: Call
) => Effect.Effect<JsonObject, ClientError>

/**
 * Wraps `send`, so that `recover` handles its errors. A request that succeeds allocates one closure, whereas
 * `Effect.catch` allocates three.
 */
export const withRecovery =
  (send: Send, recover: (error: ClientError, ...request: Parameters<Send>) => ReturnType<Send>): Send =>
  (method, params, call) =>
    Effect.catchCause(send(method, params, call), (cause) =>
      Effect.catch(Effect.failCause(cause), (error) => recover(error, method, params, call))
    )

/** Runs a call under its deadline, and passes the result and the `Call` to `readResult`. */
export type RunRequest = <A>(
  method: string,
  params: JsonObject | undefined,
  options: RequestOptions | undefined,
  readResult: (result: JsonObject, call: Call) => Effect.Effect<A, ClientError>
) => Effect.Effect<A, ClientError>

/** The endpoint of a call. `addCall` and `removeCall` count calls, so that a removed endpoint stays open until they end. */
export interface CallEndpoint {
  readonly id: string
  readonly makeError: ErrorFactory
  readonly send: Send
  readonly addCall: () => void
  readonly removeCall: () => void
}

/** How long before its deadline a call stops waiting for its listeners. */
const DEADLINE_MARGIN_MS = 200

export class Call {
  readonly options: RequestOptions
  readonly deadline: Deadline
  readonly #context: Context.Context<never>
  readonly #makeError: ErrorFactory
  readonly #budgets: Budgets
  #listeners: ListenerQueue | undefined
  #endLatch: Latch.Latch | undefined
  currentEndpoint: CallEndpoint | undefined
  /** The endpoints on which the current request has failed. */
  failedEndpoints: Set<CallEndpoint> | undefined
  /** The id of the endpoint that has created the call's task. */
  taskEndpointId: string | undefined
  /** The `createdAt` of the call's task. */
  taskCreatedAt: string | undefined
  /** Whether a request is in flight, or the last request received a response. */
  isSent = false
  /** Whether a previous attempt or round trip may have had an effect. */
  mayHaveRun = false
  /** The span of a traced call. */
  span: Tracer.Span | undefined

  constructor(
    options: RequestOptions,
    deadline: Deadline,
    context: Context.Context<never>,
    makeError: ErrorFactory,
    budgets: Budgets
  ) {
    this.#budgets = budgets
    this.options = options
    this.taskCreatedAt = options.taskCreatedAt
    this.deadline = deadline
    this.#context = context
    this.#makeError = makeError
  }

  /** The error factory of the last used endpoint, or of the service if no endpoint has been selected. */
  get makeError(): ErrorFactory {
    return this.currentEndpoint?.makeError ?? this.#makeError
  }

  setEndpoint(endpoint: CallEndpoint): void {
    if (endpoint === this.currentEndpoint) return
    endpoint.addCall()
    this.currentEndpoint?.removeCall()
    this.currentEndpoint = endpoint
    this.options.onEndpoint?.(endpoint.id)
  }

  /** Queues `message` for `listener`, so that a slow listener does not block the connection. */
  notifyListener<A extends object>(listener: (message: A) => Effect.Effect<void>, message: A): void {
    this.#listeners ??= new ListenerQueue(this.#budgets, this.#context)
    this.#listeners.offer(listener, message)
  }

  /** Succeeds with `value` once the listeners have finished, or shortly before the deadline would discard it. */
  awaitListeners<A extends JsonObject | ClientError>(value: A): Effect.Effect<A> {
    if (this.#listeners?.isRunning !== true) return Effect.succeed(value)
    const retainedValue = value instanceof ClientError ? [value.detail, value.data] : value
    const timeoutMs = Math.max(0, this.deadline.remainingMs - DEADLINE_MARGIN_MS)
    return Effect.as(this.deadline.pauseIdleTimeout(this.#listeners.awaitIdle(retainedValue, timeoutMs)), value)
  }

  get ended(): Effect.Effect<void> {
    return (this.#endLatch ??= Latch.makeUnsafe()).await
  }

  end(): void {
    this.#listeners?.close()
    this.#endLatch?.openUnsafe()
    this.currentEndpoint?.removeCall()
  }
}
