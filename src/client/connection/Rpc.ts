/** JSON-RPC over a `Channel`: cancellation, and dispatch of each server message to its call or subscription. */
import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import type * as Fiber from "effect/Fiber"
import * as FiberSet from "effect/FiberSet"
import * as Result from "effect/Result"
import type * as Scope from "effect/Scope"
import { ByteBudget } from "../../internal/ByteBudget.ts"
import * as RequestMeta from "../../protocol/RequestMeta.ts"
import type { JsonObject } from "../../protocol/Json.ts"
import * as JsonRpc from "../../protocol/JsonRpc.ts"
import * as Mcp from "../../protocol/Mcp.ts"
import * as McpError from "../../protocol/McpError.ts"
import { ShortLivedMap } from "../../internal/ShortLivedMap.ts"
import type { ResolvedEndpoint } from "../ResolvedEndpoint.ts"
import * as InputHandlers from "../InputHandlers.ts"
import type { Call } from "../Call.ts"
import type { ClientError } from "../ClientError.ts"
import { estimateBytes } from "../MessageQueues.ts"
import * as Repair from "../Repair.ts"
import * as Validation from "../Validation.ts"
import type { Delivery, ExtraHeaders, MessageHandler, Channel, Settings } from "./Channel.ts"
import * as PeerLog from "./PeerLog.ts"
import * as LegacyTasks from "./LegacyTasks.ts"

type Id = JsonRpc.RequestId

export interface Rpc {
  readonly channel: Channel
  readonly allocateRequestId: () => number
  /** Interruption cancels the request at the server. A call's progress token must be the request's id. */
  readonly request: (
    request: JsonRpc.Request,
    call?: Call,
    headers?: ExtraHeaders
  ) => Effect.Effect<JsonObject, ClientError>
  /** Runs a `subscriptions/listen` until either side ends it. */
  readonly listen: (
    request: JsonRpc.Request,
    onGranted: (params: JsonObject) => void
  ) => Effect.Effect<void, ClientError>
  /** For modern protocol versions, which allow no server-to-client request and no response from the client. */
  readonly ignoreRequests: () => void
}

/** Requests above this count are rejected. Above twice the count they are ignored, as a rejection needs a request too. */
const MAX_OPEN_REQUESTS = 1000
/** A request from the server counts against this limit until its response has been written. */
const MAX_OPEN_REQUEST_BYTES = 64 * 1024 * 1024
/** A rejection retains only the id, whose size the server chooses. */
const MAX_REJECTION_BYTES = 1024 * 1024

const OVERLOADED = McpError.unavailable(
  `The client has reached its limit of ${MAX_OPEN_REQUESTS} open requests or ${MAX_OPEN_REQUEST_BYTES} bytes`
)

/** The methods that can cause input requests or log messages. Only their calls are candidates for such a message. */
const USER_CODE_METHODS: ReadonlySet<string> = new Set(["tools/call", "prompts/get", "resources/read", "tasks/result"])

const checkProgress = Validation.makeLenientCheck(Mcp.Progress)
const checkLog = Validation.makeLenientCheck(Mcp.LogMessage)

const makeAmbiguousError = (method: string, callCount: number): McpError.McpError =>
  McpError.internal(
    `Cannot match the ${McpError.quoteText(method)} request to a caller: ${callCount} calls are in flight on this connection. ` +
      "Give each caller a separate connection with the `isolate` setting"
  )

export const make = Effect.fnUntraced(function* (
  openChannel: (onMessage: MessageHandler) => Effect.Effect<Channel, ClientError, Scope.Scope>,
  { label }: ResolvedEndpoint,
  settings: Settings
): Effect.fn.Return<Rpc, ClientError, Scope.Scope> {
  const calls = new ShortLivedMap<unknown, { readonly method: string; readonly call: Call }>()
  const subscriptions = new Map<unknown, (notification: JsonRpc.Notification) => void>()
  const responseFibers = new Map<unknown, Fiber.Fiber<unknown>>()
  const openedChannel = Deferred.makeUnsafe<Channel>()
  const fork = yield* FiberSet.makeRuntime<never, unknown, never>()
  const postFibers = yield* FiberSet.make<void, never>()
  const forkPost = yield* FiberSet.runtime(postFibers)()
  const log = yield* PeerLog.make(label)
  const requestBudget = new ByteBudget(MAX_OPEN_REQUEST_BYTES)
  const rejectionBudget = new ByteBudget(MAX_REJECTION_BYTES)
  let acceptsRequests = true
  let openRequestCount = 0
  let lastId = 0

  const postMessage = (message: JsonRpc.Notification | JsonRpc.Response): Effect.Effect<void> =>
    Effect.flatMap(Deferred.await(openedChannel), (channel) =>
      // A POST holds a connection. On the other transports a message waits in the outbox until the peer reads again.
      channel.transport === "http" || channel.transport === "sse"
        ? Effect.timeout(channel.post(message), "30 seconds")
        : channel.post(message)
    ).pipe(Effect.catch((error) => Effect.logDebug(`A message was not delivered: ${error.message}`)))

  /** Returns the calls that may have caused a message. */
  const findCandidateCalls = (relatedRequestId: Id | undefined): ReadonlyArray<Call> => {
    if (relatedRequestId === undefined)
      return [...calls.values()].flatMap(({ call, method }) => (USER_CODE_METHODS.has(method) ? [call] : []))
    const entry = calls.get(relatedRequestId)
    return entry === undefined ? [] : [entry.call]
  }

  const handleRequest = (
    request: JsonRpc.Request,
    relatedRequestId: Id | undefined
  ): Effect.Effect<JsonObject, McpError.McpError> => {
    if (request.method === "ping") return Effect.succeed({})
    const candidates = findCandidateCalls(relatedRequestId)
    const isForCaller = candidates.some((call) => call.options.onQuestion !== undefined)
    if (isForCaller && candidates.length > 1) return Effect.fail(makeAmbiguousError(request.method, candidates.length))
    const inputResponse = Effect.map(
      InputHandlers.handleInputRequest(settings, candidates[0]?.options.onQuestion, request),
      (result) => LegacyTasks.withRelatedTask(request, result)
    )
    const withPausedTimeouts = candidates.reduce(
      (effect, call) => call.deadline.pauseIdleTimeout(effect),
      inputResponse
    )
    // Servers request roots independently of the calls in flight.
    if (candidates.length === 0 || (request.method === "roots/list" && !isForCaller)) return withPausedTimeouts
    const awaitCallsEnded = Effect.forEach(candidates, (call) => call.ended)
    return Effect.raceFirst(
      withPausedTimeouts,
      Effect.andThen(awaitCallsEnded, Effect.fail(McpError.internal("The call has ended")))
    )
  }

  const sendResponse = (
    id: Id,
    outcome: Effect.Effect<JsonObject, McpError.McpError>,
    budget: ByteBudget,
    bytes: number
  ): void => {
    openRequestCount++
    const fiber = fork(
      Effect.matchEffect(outcome, {
        onSuccess: (result) => postMessage(JsonRpc.makeSuccess(id, result)),
        onFailure: (error) => postMessage(JsonRpc.makeFailure(id, McpError.toWire(error, { stateless: false }).error))
      })
    )
    responseFibers.set(id, fiber)
    fiber.addObserver(() => {
      openRequestCount--
      budget.release(bytes)
      responseFibers.delete(id)
    })
  }

  const onRequest = (request: JsonRpc.Request, relatedRequestId: Id | undefined): void => {
    if (openRequestCount >= 2 * MAX_OPEN_REQUESTS) return
    const { id } = request
    const requestBytes = estimateBytes(request)
    if (openRequestCount < MAX_OPEN_REQUESTS && requestBudget.tryReserve(requestBytes)) {
      return sendResponse(id, handleRequest(request, relatedRequestId), requestBudget, requestBytes)
    }
    const idBytes = estimateBytes({ id })
    if (rejectionBudget.tryReserve(idBytes)) sendResponse(id, Effect.fail(OVERLOADED), rejectionBudget, idBytes)
  }

  const onProgress = ({ progressToken, ...report }: JsonObject = {}): void => {
    const call = calls.get(Repair.parseNumber(progressToken))?.call
    const progress = checkProgress(report)
    if (call === undefined || Result.isFailure(progress)) return
    call.deadline.restartIdleTimeout()
    const listener = call.options.onProgress
    if (listener !== undefined) call.notifyListener(listener, progress.success)
  }

  const onLog = (notification: JsonRpc.Notification, relatedRequestId: Id | undefined): void => {
    const message = checkLog(notification.params)
    if (Result.isFailure(message)) return
    const [call, secondCall] = findCandidateCalls(relatedRequestId)
    const listener = secondCall === undefined ? call?.options.onLog : undefined
    if (call === undefined || listener === undefined) return settings.onNotification(notification)
    // A session has one level for all its calls.
    const minimumLevel = call.options.logLevel ?? settings.logLevel() ?? "debug"
    if (Mcp.getSeverity(message.success.level) >= Mcp.getSeverity(minimumLevel))
      call.notifyListener(listener, message.success)
  }

  const onNotification = (notification: JsonRpc.Notification, relatedRequestId: Id | undefined): void => {
    const { method, params } = notification
    switch (method) {
      case "notifications/progress":
        return onProgress(params)
      case "notifications/message":
        return onLog(notification, relatedRequestId)
      case "notifications/cancelled":
        responseFibers.get(params?.requestId)?.interruptUnsafe()
        return subscriptions.get(params?.requestId)?.(notification)
      case "notifications/subscriptions/acknowledged":
        return subscriptions.get(relatedRequestId ?? RequestMeta.getMeta(params)?.[Mcp.MetaKey.subscriptionId])?.(
          notification
        )
      default:
        return settings.onNotification(notification)
    }
  }

  const onMessage: MessageHandler = (incoming, relatedRequestId) => {
    switch (incoming._tag) {
      case "Request":
        if (acceptsRequests) return onRequest(incoming.message, relatedRequestId)
        return log.write("Warn", "skipped a request, which the protocol version does not allow")
      case "Notification":
        return onNotification(incoming.message, relatedRequestId)
      case "Response":
        return log.write("Debug", "skipped a response that matches no request")
      case "Malformed":
        return log.write("Warn", `skipped a message. ${incoming.error.message}`)
    }
  }

  const channel = yield* openChannel(onMessage)
  yield* Deferred.succeed(openedChannel, channel)
  // Pending cancellations have 1 second to be delivered before the channel closes.
  yield* Effect.addFinalizer(() => Effect.timeoutOption(FiberSet.awaitEmpty(postFibers), "1 second"))

  const cancelRequest = ({ id, params }: JsonRpc.Request): void => {
    // Closing the response stream already cancels a stateless HTTP request.
    if (channel.transport === "http" && RequestMeta.getVersion(params) !== undefined) return
    forkPost(postMessage(JsonRpc.makeNotification("notifications/cancelled", { requestId: id })))
  }

  const sendRequest: Rpc["request"] = (message, call, headers) => {
    const delivery: Delivery = call ?? { isSent: true }
    // Registers inside the finalizer's scope, because a fiber can be interrupted before it runs a returned effect.
    const response = Effect.suspend(() => {
      delivery.isSent = true
      if (call !== undefined) calls.set(message.id, { method: message.method, call })
      call?.span?.attribute("jsonrpc.request.id", String(message.id))
      return channel.exchange(message, headers, delivery)
    })
    return Effect.onExitPrimitive(response, (exit) => {
      calls.delete(message.id)
      if (!Exit.hasInterrupts(exit)) delivery.isSent = exit._tag === "Success"
      else if (delivery.isSent) cancelRequest(message)
      return undefined
    })
  }

  const sendListenRequest: Rpc["listen"] = (message, onGranted) =>
    Effect.callback<void>((resume) => {
      subscriptions.set(message.id, ({ method, params }) =>
        method === "notifications/cancelled" ? resume(Effect.void) : onGranted(params ?? {})
      )
    }).pipe(
      Effect.raceFirst(Effect.asVoid(sendRequest(message))),
      Effect.ensuring(Effect.sync(() => subscriptions.delete(message.id)))
    )

  return {
    channel,
    allocateRequestId: () => ++lastId,
    request: sendRequest,
    listen: sendListenRequest,
    ignoreRequests: () => void (acceptsRequests = false)
  }
})
