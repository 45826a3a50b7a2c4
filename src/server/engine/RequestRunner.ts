/**
 * Runs one request inside the `handle` hooks of the middleware, and encodes its response. The response is passed to the
 * caller, never to a table keyed by request id.
 */
import * as Cause from "effect/Cause"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import type * as Fiber from "effect/Fiber"
import * as Codec from "../../protocol/Codec.ts"
import * as ResultAdapter from "../../protocol/ResultAdapter.ts"
import type { JsonObject } from "../../protocol/Json.ts"
import * as JsonRpc from "../../protocol/JsonRpc.ts"
import * as McpError from "../../protocol/McpError.ts"
import type { Revision } from "../../protocol/Revision.ts"
import { getBodyLength } from "../../transport/Http.ts"
import type { Handle, Next } from "../Middleware.ts"
import type { Request } from "../Request.ts"
import type { ServerView } from "../ServerView.ts"
import type { Work } from "./ActiveWork.ts"
import type { EngineServices } from "./EngineServices.ts"
import * as ErrorMapping from "./ErrorMapping.ts"
import { SMALL_BYTES } from "./MemoryBudget.ts"

/** A JSON-RPC response, with the HTTP status and headers to send it with. */
export interface EncodedResponse {
  readonly body: string | ReadonlyArray<Uint8Array>
  readonly isError: boolean
  readonly status: number
  readonly headers: Readonly<Record<string, string>> | undefined
}

/** Returns the body of the response as a string. */
export const getResponseText = ({ body }: EncodedResponse): string =>
  typeof body === "string" ? body : Buffer.concat(body).toString()

/** Returns the body of a large response that is already UTF-8. A small one is cheaper to write as text. */
export const getLargeBody = ({ body }: EncodedResponse): ReadonlyArray<Uint8Array> | undefined =>
  typeof body !== "string" && getBodyLength(body) > SMALL_BYTES ? body : undefined

/** Receives the response to one request, which is undefined if the client cancelled the request. */
export type SendResponse = (response: EncodedResponse | undefined) => Effect.Effect<void>

/** Runs inside a fiber, so it may throw. It must fail with an error that `impliesNotRun` only if nothing ran. */
export type Dispatch = (request: Request) => Effect.Effect<JsonObject, unknown>

export interface RequestRunner {
  /**
   * Runs `request` in the current fiber, and passes its response to `send`. Cancellation and shutdown interrupt that
   * fiber, which then ends after `send`, so it must serve no other request.
   */
  readonly serve: (request: Request, send: SendResponse) => Effect.Effect<void>
  /** Runs `request` in a new fiber, and returns the unencoded result of middleware and dispatch. */
  readonly run: Next
  readonly encodeError: (
    id: JsonRpc.RequestId | undefined,
    error: McpError.McpError,
    revision: Revision
  ) => EncodedResponse
}

/** Runs `serve` in a new fiber, and returns the value that it sends, even if that fiber is interrupted. */
export const serveInFiber = <A>(
  serve: (send: (value: A) => Effect.Effect<void>) => Effect.Effect<void>
): Effect.Effect<A> =>
  Effect.withFiber(({ context }) =>
    Effect.callback<A>((resume) => {
      let sentValue: Effect.Effect<A> | undefined
      const fiber = Effect.runForkWith(context)(
        serve((value) => {
          sentValue = Effect.succeed(value)
          return Effect.void
        })
      )
      fiber.addObserver((exit) => resume(sentValue ?? Effect.andThen(exit, Effect.interrupt)))
      return Effect.sync(() => fiber.interruptUnsafe())
    })
  )

type Outcome = Exit.Exit<JsonObject, McpError.McpError>

class Call implements Work {
  readonly sessionId: string | undefined
  readonly requestId: JsonRpc.RequestId
  readonly request: Request
  fiber: Fiber.Fiber<unknown, unknown> | undefined
  /** Set by `stop`, and replaces the interruption that `stop` causes. */
  #stopOutcome: Outcome | undefined

  constructor(request: Request) {
    this.sessionId = request.caller.sessionId
    this.requestId = request.id
    this.request = request
  }

  get isStopped(): boolean {
    return this.#stopOutcome !== undefined
  }

  stop(error: McpError.McpError | undefined): void {
    this.#stopOutcome = error === undefined ? Exit.interrupt() : Exit.fail(McpError.reportAfterStart(error))
    if (error === undefined) this.request.responseChannel.cancel?.()
    this.fiber?.interruptUnsafe()
  }

  /** Only a call that its client cancelled has no response, so any other interruption is an error. */
  getOutcome(exit: Outcome): Outcome {
    if (Exit.isSuccess(exit)) return exit
    return (
      this.#stopOutcome ??
      (Cause.hasInterruptsOnly(exit.cause) ? Exit.fail(McpError.outcomeUnknown("The handler was interrupted")) : exit)
    )
  }
}

const MCP_HANDLER_METHODS: ReadonlySet<string> = new Set([
  "tools/call",
  "prompts/get",
  "resources/read",
  "completion/complete"
])

/** Shared by all hooks of one request, because a hook may pass `next` another request, or call it more than once. */
interface Execution {
  readonly hooks: ReadonlyArray<Handle>
  /** The number of dispatches that may have started a handler. */
  startCount: number
}

/** Runs the `handle` hooks of `chain` around `dispatch`, and prevents them from reporting a started call as not run. */
const wrapDispatch = (
  chain: Pick<EngineServices["chain"], "handleHooks">,
  dispatch: Dispatch,
  server: ServerView,
  handlerMethods: ReadonlySet<string>
): Next => {
  const runDispatch = (request: Request, execution: Execution): ReturnType<Next> =>
    Effect.catchCause(
      // A middleware may build this effect and never run it.
      Effect.suspend(() => {
        if (handlerMethods.has(request.method)) execution.startCount++
        return dispatch(request)
      }),
      (cause) =>
        Effect.flatMap(ErrorMapping.toMcpError(cause, request.method), (error) => {
          if (handlerMethods.has(request.method) && McpError.impliesNotRun(error)) execution.startCount--
          return Effect.fail(error)
        })
    )

  const runHook = (index: number, request: Request, execution: Execution): ReturnType<Next> => {
    const handle = execution.hooks[index]
    if (handle === undefined) return runDispatch(request, execution)
    const next: Next = (nextRequest) => runHook(index + 1, nextRequest, execution)
    // Mapped at each hook, so that outer hooks, such as the audit hook, receive the error that the caller receives.
    return Effect.catchCause(
      Effect.suspend(() => handle(request, next, server)),
      (cause) =>
        ErrorMapping.catchAsMcpError(
          execution.startCount > 0 ? ErrorMapping.failAfterStart(cause) : Effect.failCause(cause),
          request.method
        )
    )
  }

  return (request) => runHook(0, request, { hooks: chain.handleHooks, startCount: 0 })
}

/** Makes a runner for `dispatch`, which runs a handler for `handlerMethods`. */
export const make = (
  { activeWork, chain, codec }: Pick<EngineServices, "activeWork" | "chain" | "codec">,
  server: ServerView,
  dispatch: Dispatch,
  handlerMethods: ReadonlySet<string> = MCP_HANDLER_METHODS
): RequestRunner => {
  const handle = wrapDispatch(chain, dispatch, server, handlerMethods)
  const adaptResult = ResultAdapter.make(server.info)

  /** Runs `request` in the current fiber. For a stopped call, whose fiber is interrupted, a finalizer runs `onOutcome`. */
  const superviseRequest = (
    request: Request,
    onOutcome: (outcome: Outcome) => Effect.Effect<void>
  ): Effect.Effect<void> => {
    const call = new Call(request)
    const runCall = Effect.withFiber((fiber) => {
      if (activeWork.draining.isOpen()) {
        const error = McpError.shuttingDown()
        return Effect.andThen(chain.onRejected(request.caller, error), Effect.fail(error))
      }
      call.fiber = fiber
      activeWork.add(call)
      // An `http` hook may have made this fiber uninterruptible.
      return Effect.interruptible(handle(request))
    })
    let isReported = false
    const supervisedCall = Effect.onExitPrimitive(Effect.exit(runCall), (exit) => {
      call.fiber = undefined
      activeWork.remove(call)
      if (Exit.isSuccess(exit) && !call.isStopped) return undefined
      isReported = true
      return onOutcome(call.getOutcome(Exit.isSuccess(exit) ? exit.value : Exit.failCause(exit.cause)))
    })
    // Not in the finalizer, which would retain the result for as long as a slow reader delays `onOutcome`.
    return Effect.flatMap(supervisedCall, (outcome) => (isReported ? Effect.void : onOutcome(call.getOutcome(outcome))))
  }

  const encodeError: RequestRunner["encodeError"] = (id, error, revision) => {
    const { headers, status, ...wireError } = McpError.toWire(error, revision)
    return { body: codec.encode(JsonRpc.makeFailure(id, wireError.error)), isError: true, status, headers }
  }

  const encodeResult = ({ caller, id, method }: Request, result: JsonObject): EncodedResponse => ({
    body: Codec.encodeBody(codec, JsonRpc.makeSuccess(id, adaptResult(method, result, caller.revision))),
    isError: false,
    status: 200,
    headers: undefined
  })

  const encodeFailure = (request: Request, cause: Cause.Cause<unknown>): Effect.Effect<EncodedResponse | undefined> =>
    Cause.hasInterruptsOnly(cause)
      ? Effect.undefined
      : Effect.map(ErrorMapping.toMcpError(cause, request.method), (error) =>
          error.reason._tag === "InvalidArguments" && request.caller.revision.argumentErrorsAreResults
            ? encodeResult(request, ResultAdapter.makeToolError(error.message))
            : encodeError(request.id, error, request.caller.revision)
        )

  const encodeOutcome = (request: Request, outcome: Outcome): Effect.Effect<EncodedResponse | undefined> => {
    if (Exit.isFailure(outcome)) return encodeFailure(request, outcome.cause)
    try {
      return Effect.succeed(encodeResult(request, outcome.value))
    } catch (encodingError) {
      return encodeFailure(request, Cause.die(encodingError))
    }
  }

  return {
    encodeError,
    serve: (request, send) =>
      superviseRequest(request, (outcome) => Effect.flatMapEager(encodeOutcome(request, outcome), send)),
    run: (request) => Effect.flatten(serveInFiber<Outcome>((send) => superviseRequest(request, send)))
  }
}
