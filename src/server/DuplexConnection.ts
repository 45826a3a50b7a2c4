/**
 * Serves one duplex connection, such as stdio or a WebSocket. It may carry both stateless and session-based messages.
 * Its session is local to this replica and ends with the connection.
 */
import * as Clock from "effect/Clock"
import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as Latch from "effect/Latch"
import * as Scope from "effect/Scope"
import * as Stream from "effect/Stream"
import * as Ids from "../internal/Ids.ts"
import * as Codec from "../protocol/Codec.ts"
import type { InputRequest } from "../protocol/InputRequest.ts"
import { estimateBytes, type JsonObject } from "../protocol/Json.ts"
import * as JsonRpc from "../protocol/JsonRpc.ts"
import * as McpError from "../protocol/McpError.ts"
import type * as RequestMeta from "../protocol/RequestMeta.ts"
import * as Revision from "../protocol/Revision.ts"
import type { SplitFrame } from "../protocol/SplitFrame.ts"
import type { NdjsonTransport } from "../transport/NdjsonTransport.ts"
import type { Frame, Transport, TransportError } from "../transport/Transport.ts"
import type { Work } from "./engine/ActiveWork.ts"
import type { Engine } from "./engine/Engine.ts"
import { LIST_NAMES, type Listener } from "./engine/Listeners.ts"
import { CALL_BYTES, INCLUDED_MESSAGE_BYTES, type Reservation, UNMETERED_BYTES } from "./engine/MemoryBudget.ts"
import * as MessageRouter from "./engine/MessageRouter.ts"
import {
  type EncodedResponse,
  getLargeBody,
  getResponseText,
  type SendResponse,
  serveInFiber
} from "./engine/RequestRunner.ts"
import { FlowControl } from "./FlowControl.ts"
import * as Request from "./Request.ts"

/** The parts of the engine that a duplex connection uses. */
export type Dependencies = MessageRouter.Dependencies &
  Pick<Engine, "activeWork" | "catalog" | "changeLog" | "codec" | "memoryBudget" | "listeners" | "serverRequests">

/** A connection may always run this many small calls, so that other connections cannot starve it. */
const GUARANTEED_CALLS = 8

const CLIENT_CONTEXT_BEFORE_HANDSHAKE: RequestMeta.ClientContext = {
  revision: Revision.newestLegacy,
  capabilities: {},
  clientInfo: undefined,
  logLevel: undefined
}

/** The server-to-client operations that all calls of a connection share. */
interface SharedChannel extends Pick<Request.ResponseChannel, "requestInput" | "notify"> {
  readonly session: Request.SessionControl
}

/** One call's view of the `SharedChannel`. Drops notifications after the call is cancelled or has its response. */
class CallChannel implements Request.ResponseChannel {
  readonly mcpHeaders = undefined
  readonly session: Request.SessionControl
  readonly #sharedChannel: SharedChannel
  readonly #isStateless: boolean
  #isClosed = false

  constructor(sharedChannel: SharedChannel, isStateless: boolean) {
    this.session = sharedChannel.session
    this.#sharedChannel = sharedChannel
    this.#isStateless = isStateless
  }

  cancel(): void {
    this.#isClosed = true
  }

  notify(notification: JsonRpc.Notification): Effect.Effect<void> {
    return this.#isClosed ? Effect.void : this.#sharedChannel.notify(notification)
  }

  requestInput(inputRequest: InputRequest): Effect.Effect<JsonObject, McpError.McpError> {
    return this.#isStateless ? Effect.fail(Request.makeNoStreamError()) : this.#sharedChannel.requestInput(inputRequest)
  }

  disconnect(): Effect.Effect<void> {
    return Effect.void
  }
}

/** Progress and log messages may be dropped. Other notifications have a subscriber that requires delivery. */
const isDroppable = ({ method }: JsonRpc.Notification): boolean =>
  method === "notifications/progress" || method === "notifications/message"

/** Returns the memory of a message that neither `CALL_BYTES` nor a `Reservation` includes. */
const getUnmeteredBytes = (frame: string | SplitFrame): number =>
  typeof frame === "string" && frame.length > INCLUDED_MESSAGE_BYTES && frame.length <= UNMETERED_BYTES
    ? estimateBytes(frame)
    : 0

/**
 * Completes when the input has ended and all calls have responses, when the credential expires, or after shutdown.
 * `byteTransport` is the same connection as `transport`, if its frames are also available as bytes.
 */
export const serve = Effect.fnUntraced(function* (
  engine: Dependencies,
  transport: Transport["Service"],
  connectionInfo: Request.ConnectionInfo,
  byteTransport?: Pick<NdjsonTransport, "send"> & Partial<Pick<NdjsonTransport, "readFrames">>
): Effect.fn.Return<void, never, Scope.Scope> {
  const { activeWork, requestRunner, catalog, changeLog, codec, memoryBudget, listeners, serverRequests, settings } =
    engine
  const scope = yield* Effect.scope
  const fork = Effect.runForkWith(yield* Effect.context())
  const sessionId = Ids.generate()
  const inputEnded = Latch.makeUnsafe()
  const idleLatch = Latch.makeUnsafe(true)
  const abortDeferred = Deferred.makeUnsafe<void>()
  const abort = (): Effect.Effect<void> => Effect.asVoid(Deferred.succeed(abortDeferred, undefined))
  const flowControl = new FlowControl(engine, transport, sessionId)
  let clientContext = CLIENT_CONTEXT_BEFORE_HANDSHAKE
  let listener: Listener | undefined
  let inFlightCount = 0

  const writeFrame = (frame: string): Effect.Effect<void> => Effect.catchCause(transport.send(frame), abort)
  const writeMessage = (message: JsonRpc.Message): Effect.Effect<void> =>
    Effect.suspend(() => writeFrame(codec.encode(message)))
  const writeResponse = (response: EncodedResponse | undefined): Effect.Effect<void> => {
    if (response === undefined) return Effect.void
    const chunks = getLargeBody(response)
    return chunks === undefined || byteTransport === undefined
      ? writeFrame(getResponseText(response))
      : Effect.catchCause(byteTransport.send(Buffer.concat(chunks)), abort)
  }

  const sharedChannel: SharedChannel = {
    notify: (notification) =>
      Effect.suspend(() =>
        flowControl.isFull && isDroppable(notification)
          ? flowControl.awaitDrain()
          : writeFrame(codec.encode(notification))
      ),
    requestInput: (inputRequest) =>
      Effect.raceFirst(
        serverRequests.sendRequest(sessionId, inputRequest, writeMessage),
        Effect.andThen(inputEnded.await, McpError.outcomeUnknown("The client disconnected before responding"))
      ),
    session: {
      setLevel: (logLevel) => Effect.sync(() => void (clientContext = { ...clientContext, logLevel })),
      subscribe: (uri) =>
        listener === undefined || listener.uris.has(uri)
          ? Effect.void
          : Effect.andThen(listeners.validateSubscription(listener.uris.size, uri), listener.subscribe(uri)),
      unsubscribe: (uri) => listener?.unsubscribe(uri) ?? Effect.void
    }
  }

  const getSessionCaller = (): Request.Caller => Request.makeCaller(connectionInfo, clientContext, sessionId)

  const serveRequest = (request: JsonRpc.Request, caller: Request.Caller, send: SendResponse): Effect.Effect<void> => {
    const channel = new CallChannel(sharedChannel, caller.revision.stateless)
    const finishCall: SendResponse = (response) => {
      channel.cancel()
      return send(flowControl.limitResponse(request.id, response))
    }
    const call = requestRunner.serve(MessageRouter.makeRequest(request, caller, channel), finishCall)
    return flowControl.schedule(request.id, call, finishCall)
  }

  const runRequest = (request: JsonRpc.Request, caller: Request.Caller): Effect.Effect<EncodedResponse | undefined> => {
    const call = serveInFiber((send: SendResponse) => serveRequest(request, caller, send))
    // A subscription never completes by itself, so it ends with the input.
    return request.method === "subscriptions/listen"
      ? Effect.raceFirst(call, Effect.as(inputEnded.await, undefined))
      : call
  }

  /**
   * Returns the error for a request that exceeds a limit on concurrent calls. `inFlightCount` includes that request.
   */
  const checkCapacity = (): McpError.McpError | undefined => {
    if (inFlightCount > settings.maxConnectionCalls)
      return McpError.unavailable(`The connection has reached maxConnectionCalls (${settings.maxConnectionCalls})`)
    return inFlightCount > GUARANTEED_CALLS ? memoryBudget.checkCalls() : undefined
  }

  const runBatchMember = (request: JsonRpc.Request): Effect.Effect<EncodedResponse | undefined> => {
    const capacityError = checkCapacity()
    return capacityError === undefined
      ? runRequest(request, getSessionCaller())
      : MessageRouter.makeRejection(engine, connectionInfo, capacityError, request.id)
  }

  /** On a duplex connection, the protocol ends a subscription with a result and then a cancellation. */
  const endSubscription = (requestId: JsonRpc.RequestId, response: EncodedResponse | undefined): Effect.Effect<void> =>
    response?.isError === false
      ? Effect.andThen(
          writeResponse(response),
          writeMessage(JsonRpc.makeNotification("notifications/cancelled", { requestId }))
        )
      : writeResponse(response)

  const startListener = Effect.gen(function* () {
    yield* Effect.ignore(changeLog.position)
    listener = yield* listeners.open(getSessionCaller(), { lists: LIST_NAMES, uris: [] })
    yield* listener.relay(writeMessage, writeFrame).pipe(
      // Before shutdown, the relay ends only if the client lags so far that it has lost notifications.
      Effect.andThen(() => (listeners.isClosed() ? Effect.void : abort())),
      Effect.forkIn(scope)
    )
  }).pipe(Effect.provideService(Scope.Scope, scope))

  const peer: MessageRouter.Peer = {
    connectionInfo,
    connectionId: sessionId,
    isStateless: false,
    loadCaller: (message) =>
      clientContext === CLIENT_CONTEXT_BEFORE_HANDSHAKE &&
      message._tag === "Request" &&
      message.message.method !== "ping"
        ? Effect.fail(McpError.invalidMeta("Send initialize first, or name a stateless revision in params._meta"))
        : Effect.succeed(getSessionCaller()),
    serveInitialize: Effect.fnUntraced(function* (request, caller) {
      const response = yield* runRequest(request, caller)
      if (response?.isError === false) {
        clientContext = caller
        if (listener === undefined) yield* startListener
      }
      yield* writeResponse(response)
    }),
    serveRequest: (request, caller) =>
      request.method === "subscriptions/listen"
        ? Effect.flatMap(runRequest(request, caller), (response) => endSubscription(request.id, response))
        : serveRequest(request, caller, writeResponse),
    serveBatch: (_requests, _caller, runBatch) =>
      Effect.flatMap(runBatch(runBatchMember), (responses) =>
        responses.length === 0 ? Effect.void : writeFrame(Codec.encodeBatch(codec, responses.map(getResponseText)))
      ),
    receiveResponse: (_, response) => Effect.ignore(serverRequests.receiveResponse(sessionId, response)),
    cancelRequest: (_, requestId) => Effect.sync(() => void activeWork.cancel(sessionId, requestId)),
    notifyRootsChanged: () => Effect.sync(() => void fork(catalog.notifyRootsChanged(sessionId))),
    acknowledge: () => {},
    sendRejection: writeResponse
  }

  /** JSON-RPC never responds to a response, even a malformed one. */
  const routeMessage = (decodedFrame: Codec.Decoded): Effect.Effect<void> =>
    decodedFrame._tag === "Malformed" && decodedFrame.isResponse
      ? Effect.void
      : MessageRouter.routeMessage(engine, peer, decodedFrame)

  /**
   * Routes a request or a batch in a new fiber. Over capacity, routing runs in the reading fiber, which applies
   * backpressure.
   */
  const startCall = (
    decodedFrame: Codec.Decoded,
    callBytes: number,
    reservation?: Reservation
  ): Effect.Effect<void> => {
    if (inFlightCount++ === 0) idleLatch.closeUnsafe()
    memoryBudget.reserveCall(callBytes)
    const capacityError = checkCapacity()
    const routeEffect =
      capacityError !== undefined && decodedFrame._tag === "Request"
        ? MessageRouter.rejectMessage(engine, peer, decodedFrame, capacityError)
        : MessageRouter.routeMessage(engine, peer, decodedFrame)
    const call = Effect.onExitPrimitive(routeEffect, () => {
      reservation?.release()
      memoryBudget.releaseCall(callBytes)
      if (--inFlightCount === 0) idleLatch.openUnsafe()
      return undefined
    })
    if (capacityError !== undefined) return call
    fork(call)
    return Effect.void
  }

  /** Counts `frame` against `maxPendingBytes`. If it does not fit, rejects each request among `members` by its id. */
  const startMeteredCall = (
    frame: string | SplitFrame,
    decodedFrame: Codec.Decoded,
    members: ReadonlyArray<JsonRpc.Incoming>
  ): Effect.Effect<void> => {
    const reservation = memoryBudget.makeReservation()
    const error = reservation.reserve(frame)
    if (error === undefined)
      return startCall(decodedFrame, members.length * CALL_BYTES + getUnmeteredBytes(frame), reservation)
    return Effect.forEach(
      members.filter((member) => member._tag !== "Malformed"),
      (member) =>
        member._tag === "Request" ? MessageRouter.rejectMessage(engine, peer, member, error) : routeMessage(member),
      { discard: true }
    )
  }

  const receiveFrame = (frame: Frame | SplitFrame): Effect.Effect<void> => {
    if (frame instanceof McpError.McpError)
      return Effect.flatMap(MessageRouter.makeRejection(engine, connectionInfo, frame), writeResponse)
    const decodedFrame = Codec.decode(codec, frame, settings)
    if (decodedFrame._tag === "Batch") return startMeteredCall(frame, decodedFrame, decodedFrame.members)
    // Reading pauses during `initialize`, because some clients send further messages before its response.
    if (decodedFrame._tag !== "Request" || MessageRouter.isHandshake(decodedFrame)) return routeMessage(decodedFrame)
    return typeof frame !== "string" || frame.length > UNMETERED_BYTES
      ? startMeteredCall(frame, decodedFrame, [decodedFrame])
      : startCall(decodedFrame, CALL_BYTES + getUnmeteredBytes(frame))
  }

  const connectionWork: Work = {
    sessionId: undefined,
    connectionInfo,
    stop: () => void Deferred.doneUnsafe(abortDeferred, Effect.void)
  }
  activeWork.passiveWork.add(connectionWork)
  yield* Effect.addFinalizer(() => {
    activeWork.passiveWork.delete(connectionWork)
    for (const work of activeWork.listWork()) if (work.sessionId === sessionId) work.stop?.(undefined)
    return catalog.notifySessionEnded(sessionId)
  })

  const incomingFrames: Stream.Stream<Frame | SplitFrame, TransportError> =
    (codec.decodeSplit && byteTransport?.readFrames?.(codec.decodeSplit)) ?? transport.incoming
  const lifetimeMs =
    (connectionInfo.principal?.expiresAt ?? Number.POSITIVE_INFINITY) - (yield* Clock.currentTimeMillis)
  yield* Effect.raceAllFirst([
    Stream.runForEach(incomingFrames, receiveFrame).pipe(
      Effect.ignore,
      Effect.andThen(inputEnded.open),
      Effect.andThen(Effect.timeoutOption(idleLatch.await, settings.shutdownTimeout))
    ),
    activeWork.draining.await.pipe(
      Effect.andThen(activeWork.drain),
      Effect.andThen(Effect.timeoutOption(idleLatch.await, "1 second"))
    ),
    Deferred.await(abortDeferred),
    Number.isFinite(lifetimeMs) ? Effect.sleep(lifetimeMs) : Effect.never
  ])
}, Effect.scoped)
