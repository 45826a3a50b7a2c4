/** A `Channel` on a duplex transport that all calls share. Responses are matched to requests by id. */
import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as FiberSet from "effect/FiberSet"
import type * as Scope from "effect/Scope"
import * as Stream from "effect/Stream"
import { ShortLivedMap } from "../../internal/ShortLivedMap.ts"
import type { JsonObject } from "../../protocol/Json.ts"
import type * as JsonRpc from "../../protocol/JsonRpc.ts"
import type { SplitFrame } from "../../protocol/SplitFrame.ts"
import type { Frame } from "../../transport/Transport.ts"
import * as ClientError from "../ClientError.ts"
import {
  decodeFrame,
  type Delivery,
  encodeContiguous,
  encodeMessage,
  getResponseId,
  type MessageHandler,
  isResponse,
  type Channel,
  makeUnreadableError,
  type Settings,
  toResult,
  type TransportName
} from "./Channel.ts"

const MAX_UNACCEPTED_BYTES = 1024 * 1024
/** Approximates the fiber that waits for each frame. */
const FRAME_OVERHEAD_BYTES = 1024
/** A frame up to this length is sent on the caller's fiber when no other send is in progress. */
const MAX_INLINE_LENGTH = 16 * 1024

type SendEffect = Effect.Effect<void, ClientError.ClientError>

/**
 * Limits the bytes that have been passed to `DuplexTransport.send` and that the peer has not accepted. A transport
 * cannot withdraw a frame, so messages above the limit are queued in the outbox, in order and unencoded, where
 * cancellation removes them.
 */
interface Outbox {
  /**
   * Completes when the transport has accepted `message`, or when `response` is done, if that is earlier.
   * `delivery.isSent` is false while `message` is queued, where interruption removes it.
   */
  readonly send: <A>(
    message: JsonRpc.Message,
    delivery?: Delivery,
    response?: Deferred.Deferred<A, ClientError.ClientError>
  ) => SendEffect
  /** Fails each message that is still queued. */
  readonly failQueued: (error: ClientError.ClientError) => void
}

interface OutboxEntry<OutgoingFrame> {
  readonly message: JsonRpc.Message
  readonly delivery: Delivery | undefined
  /** The encoded `message`, if already encoded. The frame is not retained while the entry is queued. */
  frame: OutgoingFrame | undefined
  readonly resume: (outcome: SendEffect) => void
}

const makeOutbox = Effect.fnUntraced(function* <OutgoingFrame extends string | Uint8Array>(
  encode: (message: JsonRpc.Message) => OutgoingFrame | ClientError.ClientError,
  sendFrame: (frame: OutgoingFrame) => SendEffect
): Effect.fn.Return<Outbox, never, Scope.Scope> {
  const fork = yield* FiberSet.makeRuntime<never, void, ClientError.ClientError>()
  const queue = new Set<OutboxEntry<OutgoingFrame>>()
  let unacceptedBytes = 0
  let isSendingInline = false
  let isDispatching = false

  const finishInlineSend = (): undefined => void (isSendingInline = false)

  /** The send runs in a separate fiber, so that its bytes stay counted after the caller is interrupted. */
  const startSend = (frame: OutgoingFrame, resume: OutboxEntry<OutgoingFrame>["resume"]): void => {
    const bytes = Buffer.byteLength(frame) + FRAME_OVERHEAD_BYTES
    unacceptedBytes += bytes
    fork(Effect.suspend(() => sendFrame(frame))).addObserver((exit) => {
      unacceptedBytes -= bytes
      dispatchQueued()
      resume(exit)
    })
  }

  const dispatchQueued = (): void => {
    if (isDispatching) return
    isDispatching = true
    for (const entry of queue) {
      if (unacceptedBytes >= MAX_UNACCEPTED_BYTES) break
      queue.delete(entry)
      if (entry.delivery !== undefined) entry.delivery.isSent = true
      const frame = entry.frame ?? encode(entry.message)
      if (frame instanceof ClientError.ClientError) entry.resume(Effect.fail(frame))
      else startSend(frame, entry.resume)
    }
    isDispatching = false
  }

  const sendInOrder = (
    message: JsonRpc.Message,
    delivery: Delivery | undefined,
    frame: OutgoingFrame | undefined
  ): SendEffect =>
    Effect.callback((resume) => {
      const entry: OutboxEntry<OutgoingFrame> = { message, delivery, frame, resume }
      if (delivery !== undefined) delivery.isSent = false
      queue.add(entry)
      dispatchQueued()
      entry.frame = undefined
      return Effect.sync(() => queue.delete(entry))
    })

  return {
    send: (message, delivery, response) => {
      const isIdle = unacceptedBytes === 0 && queue.size === 0 && !isSendingInline
      const frame = isIdle ? encode(message) : undefined
      if (frame instanceof ClientError.ClientError) return Effect.fail(frame)
      if (frame !== undefined && frame.length <= MAX_INLINE_LENGTH) {
        isSendingInline = true
        return Effect.onExitPrimitive(sendFrame(frame), finishInlineSend)
      }
      const sendEffect = sendInOrder(message, delivery, frame)
      return response === undefined ? sendEffect : Effect.raceFirst(sendEffect, Effect.asVoid(Deferred.await(response)))
    },
    failQueued: (error) => {
      const entries = [...queue]
      queue.clear()
      for (const { resume } of entries) resume(Effect.fail(error))
    }
  }
})

/** A transport of the client, whose `send` fails with a `ClientError`. */
export interface DuplexTransport {
  readonly transport: TransportName
  readonly incoming: Stream.Stream<Frame, { readonly message: string }>
  /** An alternative to `incoming` that leaves large values encoded. Present only for a router's codec. */
  readonly splitIncoming?: Stream.Stream<Frame | SplitFrame, { readonly message: string }> | undefined
  readonly send: (frame: string) => Effect.Effect<void, ClientError.ClientError>
  /** Like `send`, for a frame as UTF-8. */
  readonly sendBytes?: (frame: Uint8Array) => Effect.Effect<void, ClientError.ClientError>
  /** Describes why `incoming` ended, if the transport can determine that. */
  readonly getEndReason?: Effect.Effect<string>
}

type Outcome = Effect.Effect<JsonObject, ClientError.ClientError>

interface PendingRequest {
  readonly method: string
  readonly response: Deferred.Deferred<JsonObject, ClientError.ClientError>
}

/** A frame above a size limit has no readable id, but may be a response. Other text on a child's stdout is not. */
const isCorruptResponse = (frame: Frame | SplitFrame, { error, mayBeResponse }: JsonRpc.Malformed): boolean =>
  frame === error ? error.reason._tag === "Refused" : mayBeResponse === true

export const make = Effect.fnUntraced(function* (
  duplex: DuplexTransport,
  makeError: ClientError.ErrorFactory,
  settings: Settings,
  onMessage: MessageHandler
): Effect.fn.Return<Channel, never, Scope.Scope> {
  const pendingRequests = new ShortLivedMap<JsonRpc.RequestId, PendingRequest>()
  const channelFailure = Deferred.makeUnsafe<never, ClientError.ClientError>()
  let endReason: string | undefined
  const encodeFrame = (message: JsonRpc.Message): string | ClientError.ClientError =>
    encodeMessage(settings, makeError, message)
  const { send, sendBytes } = duplex
  const openOutbox =
    sendBytes === undefined
      ? makeOutbox(encodeFrame, send)
      : makeOutbox<string | Uint8Array>(
          (message) => encodeContiguous(settings, makeError, message),
          (frame) => (typeof frame === "string" ? send(frame) : sendBytes(frame))
        )
  // HTTP+SSE sends each frame in a separate POST, which interruption aborts.
  const outbox = duplex.transport === "sse" ? undefined : yield* openOutbox

  // The requests that a corrupt response may belong to. All fail once their count is at most the corrupt response count.
  const candidateIds = new Set<JsonRpc.RequestId>()
  let corruptReasons: Array<string> = []

  const failCandidates = (): void => {
    const [reason] = corruptReasons
    if (reason === undefined || candidateIds.size > corruptReasons.length) return
    const ids = [...candidateIds]
    candidateIds.clear()
    corruptReasons = []
    for (const id of ids) settleRequest(id, Effect.fail(makeUnreadableError(makeError, reason)))
  }

  const settleRequest = (id: JsonRpc.RequestId, outcome: Outcome): void => {
    const entry = pendingRequests.get(id)
    if (entry === undefined) return
    pendingRequests.delete(id)
    if (candidateIds.delete(id)) failCandidates()
    Deferred.doneUnsafe(entry.response, outcome)
  }

  const abandonRequest = (id: JsonRpc.RequestId): void => {
    // The corrupt response may have belonged to this request. If no corrupt response remains, the other requests are
    // not candidates.
    if (
      pendingRequests.delete(id) &&
      candidateIds.delete(id) &&
      corruptReasons.pop() !== undefined &&
      corruptReasons.length === 0
    )
      candidateIds.clear()
  }

  const handleFrame = (frame: Frame | SplitFrame): void => {
    for (const incoming of decodeFrame(settings, frame)) {
      const id = isResponse(incoming) ? getResponseId(incoming) : undefined
      if (id !== undefined && isResponse(incoming)) settleRequest(id, toResult(makeError, incoming))
      else onMessage(incoming)
      if (incoming._tag === "Malformed" && isCorruptResponse(frame, incoming)) {
        for (const [pendingId, { method }] of pendingRequests)
          if (method !== "subscriptions/listen") candidateIds.add(pendingId)
        corruptReasons.push(incoming.error.message)
        failCandidates()
      }
    }
  }

  const endChannel = (reason: string): void => {
    if (endReason !== undefined) return
    endReason = reason
    const failAsLost = Effect.fail(makeError("Lost", "unknown", reason))
    const entries = [...pendingRequests.values()]
    pendingRequests.clear()
    // `channelFailure` is completed first, so that a retried call does not select this channel.
    Deferred.doneUnsafe(channelFailure, failAsLost)
    outbox?.failQueued(makeError("Unreachable", "not-run", reason))
    for (const { response } of entries) Deferred.doneUnsafe(response, failAsLost)
  }

  const incomingFrames = duplex.splitIncoming ?? duplex.incoming
  yield* Stream.runForEachArray(incomingFrames, (frames) => Effect.sync(() => frames.forEach(handleFrame))).pipe(
    Effect.andThen(duplex.getEndReason ?? Effect.succeed("The server closed the connection")),
    Effect.catch((error) => Effect.succeed(`The connection was lost (${error.message})`)),
    Effect.map(endChannel),
    Effect.forkScoped
  )
  yield* Effect.addFinalizer(() => Effect.sync(() => endChannel("The connection was closed")))

  const postMessage = (
    message: JsonRpc.Message,
    delivery?: Delivery,
    response?: PendingRequest["response"]
  ): Effect.Effect<void, ClientError.ClientError> => {
    if (endReason !== undefined) return Effect.fail(makeError("Unreachable", "not-run", endReason))
    if (outbox !== undefined) return outbox.send(message, delivery, response)
    const frame = encodeFrame(message)
    return typeof frame === "string" ? duplex.send(frame) : Effect.fail(frame)
  }

  const exchangeRequest: Channel["exchange"] = (request, _headers, delivery) =>
    Effect.onExitPrimitive(
      Effect.suspend(() => {
        const response = Deferred.makeUnsafe<JsonObject, ClientError.ClientError>()
        pendingRequests.set(request.id, { method: request.method, response })
        return Effect.andThen(postMessage(request, delivery, response), Deferred.await(response))
      }),
      (exit) => (exit._tag === "Success" ? undefined : Effect.sync(() => abandonRequest(request.id)))
    )

  return {
    transport: duplex.transport,
    exchange: exchangeRequest,
    post: (message) => Effect.suspend(() => postMessage(message)),
    listen: Effect.void,
    awaitFailure: Deferred.await(channelFailure)
  }
})
