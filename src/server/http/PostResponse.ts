/** The response to one POST: JSON, or an event stream if a call sends a message first or runs for `streamAfter`. */
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Fiber from "effect/Fiber"
import * as Codec from "../../protocol/Codec.ts"
import type { JsonObject } from "../../protocol/Json.ts"
import type * as JsonRpc from "../../protocol/JsonRpc.ts"
import * as McpError from "../../protocol/McpError.ts"
import type { Headers } from "../../protocol/McpHeaders.ts"
import type { InputRequest } from "../../protocol/InputRequest.ts"
import type { Session } from "../../store/SessionStore.ts"
import { type AcceptedTypes, type HttpResponse, JSON_HEADERS } from "../../transport/Http.ts"
import type { Work } from "../engine/ActiveWork.ts"
import { type EncodedResponse, getLargeBody, getResponseText, type SendResponse } from "../engine/RequestRunner.ts"
import type { Engine } from "../engine/Engine.ts"
import { CALL_BYTES } from "../engine/MemoryBudget.ts"
import { makeRequest } from "../engine/MessageRouter.ts"
import { type Caller, makeNoStreamError, type ResponseChannel, type SessionControl } from "../Request.ts"
import { sendResponse } from "./Endpoint.ts"
import { SseWriter } from "./SseWriter.ts"
import * as StreamReplay from "./StreamReplay.ts"

/** The parts of the engine that a response uses. */
export type Dependencies = StreamReplay.Dependencies &
  Pick<Engine, "changeLog" | "codec" | "memoryBudget" | "serverRequests">

/** A POST whose caller is known. */
export interface Post {
  readonly response: HttpResponse
  readonly accepts: AcceptedTypes
  readonly caller: Caller
  readonly session: Session | undefined
  readonly requests: ReadonlyArray<JsonRpc.Request>
}

export class PostResponse implements ResponseChannel, Work {
  readonly sessionId: string | undefined
  readonly #engine: Dependencies
  readonly #post: Post
  /** The services of the fiber that `supervise` runs in. */
  #context = Context.empty()
  #writer: SseWriter | undefined
  #replay: { readonly eventWriter: StreamReplay.EventWriter; readonly fiber: Fiber.Fiber<void> } | undefined
  #firstTickAt: number | undefined
  #hasBegun = false
  #isFinished = false
  #reservedBytes = 0

  constructor(engine: Dependencies, post: Post) {
    this.sessionId = post.caller.sessionId
    this.#engine = engine
    this.#post = post
  }

  get #canStream(): boolean {
    const { streamMode } = this.#engine.settings
    const { accepts, caller } = this.#post
    return accepts.sse && (caller.revision.stateless || streamMode === "post-sse" || streamMode === "resumable-sse")
  }

  #openStream(isResumable: boolean = true): SseWriter {
    if (this.#writer !== undefined) return this.#writer
    const { settings } = this.#engine
    const { caller, response, requests } = this.#post
    const writer = (this.#writer = new SseWriter(response, settings, caller.principal))
    if (isResumable && this.sessionId !== undefined && settings.streamMode === "resumable-sse") {
      const eventWriter = StreamReplay.makeEventWriter(
        this.#engine,
        this.sessionId,
        requests.map(({ id }) => id)
      )
      this.#replay = { eventWriter, fiber: Effect.runForkWith(this.#context)(eventWriter.run) }
      if (caller.revision.polling) writer.writePrimingEvent(eventWriter.initialEventId)
    }
    return writer
  }

  #writeEvent(data: string): SseWriter {
    const writer = this.#openStream()
    writer.writeEvent(data, this.#replay?.eventWriter.append(data))
    return writer
  }

  /** Sends `message` on the session's GET stream, which may be on any replica. Used when the call cannot stream. */
  #sendOnGetStream(message: JsonRpc.Message): Effect.Effect<void, McpError.McpError> {
    const { changeLog, codec } = this.#engine
    if (this.sessionId === undefined || this.#post.session?.hasOpenedStream !== true)
      return Effect.fail(makeNoStreamError())
    return Effect.mapError(
      changeLog.publish({ _tag: "Direct", sessionId: this.sessionId, frame: codec.encode(message) }),
      (error) => McpError.outcomeUnknown(error.message)
    )
  }

  #sendMessage(message: JsonRpc.Message): Effect.Effect<void, McpError.McpError> {
    return Effect.suspend(() => {
      if (this.#isFinished) return Effect.void
      if (!this.#canStream) return this.#sendOnGetStream(message)
      const writer = this.#writeEvent(this.#engine.codec.encode(message))
      // A closed stream has no backpressure, so each event that is only recorded costs an event loop iteration.
      return writer.isOpen ? writer.awaitDrain() : Effect.yieldNow
    })
  }

  get session(): SessionControl | undefined {
    const { session } = this.#post
    return session && this.sessionId !== undefined
      ? this.#engine.sessions.getControl(this.sessionId, session)
      : undefined
  }

  get mcpHeaders(): Headers | undefined {
    const { caller } = this.#post
    return caller.revision.stateless ? caller.http?.headers : undefined
  }

  notify(notification: JsonRpc.Notification): Effect.Effect<void> {
    // On another stream, progress could arrive after the result.
    if (!this.#canStream && notification.method === "notifications/progress") return Effect.void
    return Effect.ignore(this.#sendMessage(notification))
  }

  requestInput(inputRequest: InputRequest): Effect.Effect<JsonObject, McpError.McpError> {
    if (this.#post.caller.revision.stateless) return Effect.fail(makeNoStreamError())
    return this.#engine.serverRequests.sendRequest(this.sessionId, inputRequest, (message) =>
      this.#sendMessage(message)
    )
  }

  disconnect(): Effect.Effect<void> {
    const isResumable = this.sessionId !== undefined && this.#engine.settings.streamMode === "resumable-sse"
    if (this.#isFinished || !this.#canStream || !isResumable || !this.#post.caller.revision.polling) return Effect.void
    const writer = this.#openStream()
    // The client reconnects immediately, possibly to another replica, so the stream must be stored first.
    return Effect.map(this.#replay?.eventWriter.awaitStored ?? Effect.void, () => writer.end())
  }

  /** Opens the stream before the handler runs, if `streamMethods` contains the request's method. */
  begin(): void {
    this.#hasBegun = true
    const { streamMethods } = this.#engine.settings
    const { caller, requests } = this.#post
    if (streamMethods.length === 0 || caller.revision.stateless || !this.#canStream) return
    if (requests.some(({ method }) => streamMethods.includes(method))) this.#openStream()
  }

  /** A call in a session outlives its connection, so the number of connections does not limit such calls. */
  #onDisconnect(): void {
    if (this.#isFinished) return
    const { activeWork, memoryBudget, settings } = this.#engine
    const bytes = this.#post.requests.length * CALL_BYTES
    if (memoryBudget.tryReserveDisconnectedCall(bytes)) {
      this.#reservedBytes = bytes
      return
    }
    const error = McpError.outcomeUnknown(
      `The call was stopped after its client disconnected: concurrent calls exceed half of maxPendingBytes (${settings.maxPendingBytes})`
    )
    for (const work of activeWork.listWork()) if (work.request?.responseChannel === this) work.stop?.(error)
  }

  /** Sends keep-alives, and switches to an event stream after `streamAfter`. */
  tick(now: number): void {
    // Registered at the first tick, so that a short call allocates no listener.
    if (this.#firstTickAt === undefined && this.sessionId !== undefined)
      this.#post.response.onClose(() => this.#onDisconnect())
    this.#firstTickAt ??= now
    if (this.#writer !== undefined) this.#writer.tick(now)
    // Until `begin`, middleware may reject the request with an HTTP status.
    else if (this.#hasBegun && this.#canStream && now - this.#firstTickAt >= this.#engine.settings.streamAfter)
      this.#openStream()
  }

  /** Runs `respond`. Until it ends, this response receives timer ticks and delays shutdown. */
  supervise(respond: Effect.Effect<void>): Effect.Effect<void> {
    const { activeWork } = this.#engine
    const start = Effect.withFiber((fiber) => {
      this.#context = fiber.context
      activeWork.add(this)
      // In a session the client may resume after a disconnect. Without one, a disconnect is the only way to cancel.
      if (this.sessionId === undefined) this.#post.response.onClose(() => fiber.interruptUnsafe())
      return respond
    })
    return Effect.onExitPrimitive(start, () => {
      activeWork.remove(this)
      return undefined
    })
  }

  /** Runs one request of the POST in the current fiber, with this response as its channel. */
  serveRequest(request: JsonRpc.Request, send: SendResponse): Effect.Effect<void> {
    return this.#engine.requestRunner.serve(makeRequest(request, this.#post.caller, this), send)
  }

  /** Ends the response with `encodedResponse`, which is undefined for a cancelled request. */
  send(encodedResponse: EncodedResponse | undefined): Effect.Effect<void> {
    return this.#finishResponse(encodedResponse === undefined ? [] : [encodedResponse], false)
  }

  /** Ends the response with the `responses` of a batch. */
  sendBatch(responses: ReadonlyArray<EncodedResponse>): Effect.Effect<void> {
    return this.#finishResponse(responses, true)
  }

  /** For a resumable stream, completes when the `EventStore` has all events. */
  #finishResponse(responses: ReadonlyArray<EncodedResponse>, isBatch: boolean): Effect.Effect<void> {
    this.#isFinished = true
    this.#engine.memoryBudget.releaseCall(this.#reservedBytes)
    const { accepts, response } = this.#post
    const firstResponse = responses[0]
    if (
      this.#writer === undefined &&
      firstResponse !== undefined &&
      (accepts.json || (!isBatch && firstResponse.status !== 200))
    ) {
      if (isBatch)
        response.send(200, JSON_HEADERS, Codec.encodeBatch(this.#engine.codec, responses.map(getResponseText)))
      else sendResponse(response, firstResponse)
      return Effect.void
    }
    if (this.#writer === undefined && !accepts.sse) return Effect.sync(() => response.send(202, {}))
    // A stream that opens only for the final responses needs no replay.
    const writer = this.#openStream(false)
    for (const encodedResponse of responses) {
      // The event store holds text.
      const chunks = this.#replay === undefined ? getLargeBody(encodedResponse) : undefined
      if (chunks === undefined) this.#writeEvent(getResponseText(encodedResponse))
      else writer.writeEncodedEvent(chunks)
    }
    writer.end()
    this.#replay?.eventWriter.end()
    return this.#replay === undefined ? Effect.void : Effect.asVoid(Fiber.await(this.#replay.fiber))
  }
}
