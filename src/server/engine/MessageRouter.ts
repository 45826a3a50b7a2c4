/**
 * Routes a decoded frame by message type and protocol version. These rules are the same on every transport; a `Peer`
 * supplies the transport-specific parts: session storage and response delivery.
 */
import * as Effect from "effect/Effect"
import * as Result from "effect/Result"
import { escapeControlCharacters } from "../../internal/ControlCharacters.ts"
import type { Decoded } from "../../protocol/Codec.ts"
import * as JsonRpc from "../../protocol/JsonRpc.ts"
import * as Mcp from "../../protocol/Mcp.ts"
import * as McpError from "../../protocol/McpError.ts"
import * as RequestMeta from "../../protocol/RequestMeta.ts"
import * as Revision from "../../protocol/Revision.ts"
import * as SchemaValidation from "../../protocol/SchemaValidation.ts"
import * as Request from "../Request.ts"
import type { Engine } from "./Engine.ts"
import { SMALL_BYTES } from "./MemoryBudget.ts"
import type { EncodedResponse } from "./RequestRunner.ts"
import { DEFAULT_LOG_LEVEL } from "./Sessions.ts"

/** The parts of the engine that buffering responses uses. */
export type BufferDependencies = Pick<Engine, "buffers" | "requestRunner" | "settings">

/** The parts of the engine that routing uses. */
export type Dependencies = BufferDependencies & Pick<Engine, "chain">

/** Fails with a rejection, which `routeMessage` reports to middleware and sends to the client. */
export type RoutingEffect = Effect.Effect<void, McpError.McpError>

/** Runs one request. The response is undefined if the client cancelled the request. */
type RunRequest = (request: JsonRpc.Request) => Effect.Effect<EncodedResponse | undefined>

/** Runs the requests of a batch with `runRequest`, and returns all responses of that batch. */
export type RunBatch = (runRequest: RunRequest) => Effect.Effect<ReadonlyArray<EncodedResponse>>

/** The sender of a frame, as a transport represents it: one POST, or one duplex connection. */
export interface Peer {
  readonly connectionInfo: Request.ConnectionInfo
  /** The `sessionId` of the messages that belong to no stored session. Undefined unless the connection is duplex. */
  readonly connectionId: string | undefined
  /** Whether the transport declares a stateless protocol version, regardless of the message's `_meta`. */
  readonly isStateless: boolean

  /** Returns the error for a stateless `request` that violates a rule of the transport. */
  validateStatelessRequest?(request: JsonRpc.Request): McpError.McpError | undefined
  /** Returns the caller of a session-based `message`. Fails if the message needs a session and has none. */
  loadCaller(message: Decoded): Effect.Effect<Request.Caller, McpError.McpError>

  /** Runs `request`, opens a session for `caller` if it succeeds, and sends the response. */
  serveInitialize(request: JsonRpc.Request, caller: Request.Caller): RoutingEffect
  /** Runs `request` and sends the response. Cancelling the request interrupts the current fiber. */
  serveRequest(request: JsonRpc.Request, caller: Request.Caller): Effect.Effect<void>
  /** Calls `runBatch` and sends its responses. */
  serveBatch(requests: ReadonlyArray<JsonRpc.Request>, caller: Request.Caller, runBatch: RunBatch): RoutingEffect

  /** Delivers the client's `response` to the server-to-client request that waits for it. */
  receiveResponse(sessionId: string | undefined, response: JsonRpc.Response): RoutingEffect
  cancelRequest(sessionId: string, requestId: JsonRpc.RequestId): RoutingEffect
  notifyRootsChanged(sessionId: string): RoutingEffect

  /** Completes a frame that has no response. */
  acknowledge(): void
  sendRejection(response: EncodedResponse): Effect.Effect<void>
}

/** Builds the request that middleware and dispatch receive. */
export const makeRequest = (
  { id, method, params = {} }: JsonRpc.Request,
  caller: Request.Caller,
  responseChannel: Request.ResponseChannel
): Request.Request => ({ id, method, params, caller, responseChannel })

/** Reports `error` to middleware, and returns the error response to the request `id`. */
export const makeRejection = (
  { requestRunner, chain }: Pick<Engine, "requestRunner" | "chain">,
  connectionInfo: Request.ConnectionInfo,
  error: McpError.McpError,
  id?: JsonRpc.RequestId
): Effect.Effect<EncodedResponse> =>
  Effect.as(chain.onRejected(connectionInfo, error), requestRunner.encodeError(id, error, Revision.newest))

const hasStatelessMeta = (message: JsonRpc.Incoming): boolean =>
  (message._tag === "Request" || message._tag === "Notification") &&
  RequestMeta.getVersion(message.message.params) !== undefined

/** Whether `message` opens a session. */
export const isHandshake = (message: JsonRpc.Incoming): boolean =>
  message._tag === "Request" && message.message.method === "initialize" && !hasStatelessMeta(message)

const validateInitializeParams = SchemaValidation.make(Mcp.InitializeParams)

/** Returns the client context that `initialize` negotiates. Dispatch reports malformed `params`. */
const negotiateClientContext = ({ params }: JsonRpc.Request): RequestMeta.ClientContext => {
  const initializeParams = Result.getOrUndefined(validateInitializeParams(params))
  return {
    revision: Revision.negotiate(initializeParams?.protocolVersion),
    capabilities: initializeParams?.capabilities ?? {},
    clientInfo: initializeParams?.clientInfo,
    logLevel: DEFAULT_LOG_LEVEL
  }
}

const readStatelessCaller = (
  peer: Peer,
  request: JsonRpc.Request
): Effect.Effect<Request.Caller, McpError.McpError> => {
  const error = peer.validateStatelessRequest?.(request)
  if (error !== undefined) return Effect.fail(error)
  const clientContext = RequestMeta.read(request.params)
  return Result.isFailure(clientContext)
    ? Effect.fail(clientContext.failure)
    : Effect.succeed(Request.makeCaller(peer.connectionInfo, clientContext.success, peer.connectionId))
}

/** Handles a response or a notification. Ignores any other `message`, and a malformed cancellation. */
const receiveOneWayMessage = (peer: Peer, message: JsonRpc.Incoming, sessionId: string | undefined): RoutingEffect => {
  if (message._tag === "Response") return peer.receiveResponse(sessionId, message.message)
  if (message._tag !== "Notification" || sessionId === undefined) return Effect.void
  const { method, params } = message.message
  if (method === "notifications/roots/list_changed") return peer.notifyRootsChanged(sessionId)
  if (method !== "notifications/cancelled" || !JsonRpc.isRequestId(params?.requestId)) return Effect.void
  const reason =
    typeof params.reason === "string" ? `: ${escapeControlCharacters(McpError.quoteText(params.reason))}` : ""
  return Effect.andThen(
    Effect.logDebug(`The client cancelled a request${reason}`),
    peer.cancelRequest(sessionId, params.requestId)
  )
}

const routeOneWayMessage = Effect.fnUntraced(function* (peer: Peer, message: JsonRpc.Incoming) {
  const isStateless = message._tag === "Notification" && (peer.isStateless || hasStatelessMeta(message))
  const sessionId = isStateless ? peer.connectionId : (yield* peer.loadCaller(message)).sessionId
  yield* receiveOneWayMessage(peer, message, sessionId)
  peer.acknowledge()
})

/** Returns the size of the encoded response in bytes. */
export const getResponseBytes = ({ body }: EncodedResponse): number =>
  typeof body === "string" ? Buffer.byteLength(body) : body.reduce((sum, chunk) => sum + chunk.length, 0)

/** Returns the error that replaces a result that cannot be buffered. The call has run, so it is not retryable. */
export const makeDiscardedResponse = (
  { requestRunner, settings }: BufferDependencies,
  id: JsonRpc.RequestId
): EncodedResponse =>
  requestRunner.encodeError(
    id,
    McpError.outcomeUnknown(
      `The call ran, but its result was discarded: unsent output exceeds its share of maxPendingBytes (${settings.maxPendingBytes})`
    ),
    Revision.newest
  )

/**
 * Runs the `requests` of a batch concurrently and returns their responses in order, omitting cancelled requests. The
 * responses are buffered until the last call ends. They may total a quarter of `maxPendingBytes`, because joining and
 * encoding them makes two more copies.
 */
const collectResponses = (
  engine: BufferDependencies,
  requests: ReadonlyArray<JsonRpc.Request>,
  runRequest: RunRequest
): Effect.Effect<ReadonlyArray<EncodedResponse>> =>
  Effect.suspend(() => {
    const responses = new Map<JsonRpc.Request, EncodedResponse>()
    const buffer = {
      buffered: 0,
      abort: (): void => {
        buffer.buffered = 0
        for (const request of responses.keys()) responses.set(request, makeDiscardedResponse(engine, request.id))
      }
    }
    const addResponse = (request: JsonRpc.Request, response: EncodedResponse | undefined): void => {
      if (response === undefined) return
      const bytes = getResponseBytes(response)
      const isOverLimit = buffer.buffered > 0 && buffer.buffered + bytes > engine.settings.maxPendingBytes / 4
      if (isOverLimit && bytes > SMALL_BYTES)
        return void responses.set(request, makeDiscardedResponse(engine, request.id))
      responses.set(request, response)
      buffer.buffered += bytes
      engine.buffers.track(buffer)
    }
    return Effect.forEach(
      requests,
      (request) => Effect.map(runRequest(request), (response) => addResponse(request, response)),
      {
        concurrency: "unbounded",
        discard: true
      }
    ).pipe(
      Effect.map(() => requests.flatMap((request) => responses.get(request) ?? [])),
      Effect.ensuring(
        Effect.sync(() => {
          buffer.buffered = 0
          responses.clear()
        })
      )
    )
  })

const makeBatchUnsupportedError = ({ version }: Revision.Revision): McpError.McpError =>
  McpError.invalidRequest(`Revision ${version} has no batches`)

const routeBatch = Effect.fnUntraced(function* (
  engine: Dependencies,
  peer: Peer,
  batch: Extract<Decoded, { _tag: "Batch" }>
) {
  const { members } = batch
  if (peer.isStateless || members.some(hasStatelessMeta)) return yield* makeBatchUnsupportedError(Revision.newest)
  const caller = yield* peer.loadCaller(batch)
  if (!caller.revision.batches) return yield* makeBatchUnsupportedError(caller.revision)
  if (members.some(isHandshake)) return yield* McpError.invalidRequest("initialize cannot be part of a batch")

  const rejections = yield* Effect.forEach(
    members.filter((member) => member._tag === "Malformed").filter((member) => !member.isResponse),
    ({ error, id }) => makeRejection(engine, peer.connectionInfo, error, id)
  )
  for (const member of members) yield* receiveOneWayMessage(peer, member, caller.sessionId)
  const requests = members.flatMap((member) => (member._tag === "Request" ? [member.message] : []))
  if (requests.length + rejections.length === 0) return peer.acknowledge()
  yield* peer.serveBatch(requests, caller, (runRequest) =>
    Effect.map(collectResponses(engine, requests, runRequest), (responses) => [...rejections, ...responses])
  )
})

/** Sends `error` to `peer` as the response to `decodedFrame`, with the request's id if it has one. */
export const rejectMessage = (
  engine: Dependencies,
  peer: Peer,
  decodedFrame: Decoded,
  error: McpError.McpError
): Effect.Effect<void> => {
  const id =
    decodedFrame._tag === "Request"
      ? decodedFrame.message.id
      : decodedFrame._tag === "Malformed"
        ? decodedFrame.id
        : undefined
  return Effect.flatMap(makeRejection(engine, peer.connectionInfo, error, id), (response) =>
    peer.sendRejection(response)
  )
}

/** Handles one frame from `peer`, and completes when its response, if any, has been sent. */
export const routeMessage = (engine: Dependencies, peer: Peer, decodedFrame: Decoded): Effect.Effect<void> => {
  const rejectOnError = (routing: RoutingEffect): Effect.Effect<void> =>
    Effect.catch(routing, (error) => rejectMessage(engine, peer, decodedFrame, error))
  switch (decodedFrame._tag) {
    case "Request": {
      const request = decodedFrame.message
      const isStateless = peer.isStateless || hasStatelessMeta(decodedFrame)
      if (!isStateless && request.method === "initialize") {
        const caller = Request.makeCaller(peer.connectionInfo, negotiateClientContext(request), peer.connectionId)
        return rejectOnError(peer.serveInitialize(request, caller))
      }
      const loadCaller = isStateless ? readStatelessCaller(peer, request) : peer.loadCaller(decodedFrame)
      return Effect.matchCauseEffectEager(loadCaller, {
        onSuccess: (caller) => peer.serveRequest(request, caller),
        onFailure: (cause) => rejectOnError(Effect.failCause(cause))
      })
    }
    case "Notification":
    case "Response":
      return rejectOnError(routeOneWayMessage(peer, decodedFrame))
    case "Batch":
      return rejectOnError(routeBatch(engine, peer, decodedFrame))
    case "Malformed":
      return rejectMessage(engine, peer, decodedFrame, decodedFrame.error)
  }
}
