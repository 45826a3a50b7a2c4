/** Backpressure for one stdio, WebSocket or HTTP+SSE connection, whose calls all share one send buffer. */
import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as Semaphore from "effect/Semaphore"
import type { RequestId } from "../protocol/JsonRpc.ts"
import * as Revision from "../protocol/Revision.ts"
import type { Transport } from "../transport/Transport.ts"
import type { Work } from "./engine/ActiveWork.ts"
import { getResponseBytes, makeDiscardedResponse } from "./engine/MessageRouter.ts"
import type { EncodedResponse, SendResponse } from "./engine/RequestRunner.ts"
import type { Engine } from "./engine/Engine.ts"
import { SMALL_BYTES } from "./engine/MemoryBudget.ts"

type Dependencies = Pick<Engine, "activeWork" | "buffers" | "requestRunner" | "settings">

type Call = Effect.Effect<void>

export class FlowControl {
  readonly #engine: Dependencies
  readonly #sendBuffer: Transport["Service"]["sendBuffer"]
  readonly #sessionId: string
  readonly #queue = Semaphore.makeUnsafe(1)
  #queuedCount = 0

  constructor(engine: Dependencies, { sendBuffer }: Transport["Service"], sessionId: string) {
    this.#engine = engine
    this.#sendBuffer = sendBuffer
    this.#sessionId = sessionId
  }

  get #isBackpressured(): boolean {
    return (this.#sendBuffer?.buffered ?? 0) > this.#engine.settings.maxBufferBytes
  }

  /** True while the unsent output exceeds the limit for one connection, which is half of `maxPendingBytes`. */
  get isFull(): boolean {
    return this.#isBackpressured && (this.#sendBuffer?.buffered ?? 0) > this.#engine.settings.maxPendingBytes / 2
  }

  /** Waits for the send buffer to drain if it exceeds `maxBufferBytes`. */
  awaitDrain(): Effect.Effect<void> {
    return this.#isBackpressured ? (this.#sendBuffer?.awaitDrain ?? Effect.void) : Effect.void
  }

  /** Returns `response`, or an error response if `response` exceeds `SMALL_BYTES` and `isFull` is true. */
  limitResponse(id: RequestId, response: EncodedResponse | undefined): EncodedResponse | undefined {
    return response !== undefined && this.isFull && getResponseBytes(response) > SMALL_BYTES
      ? makeDiscardedResponse(this.#engine, id)
      : response
  }

  /**
   * Delays the start of `call` while the client is backpressured or the server is congested. Calls start in arrival
   * order. The connection keeps reading, so a queued call can be cancelled, and a client that writes all its requests
   * before it reads does not deadlock. `send` receives the response to a call that is stopped in the queue.
   */
  schedule(id: RequestId, call: Call, send: SendResponse): Call {
    const mustWait = this.#queuedCount > 0 || this.#isBackpressured || this.#engine.buffers.isCongested()
    return mustWait ? Effect.flatten(this.#enqueueCall(id, call, send)) : call
  }

  #enqueueCall(requestId: RequestId, call: Call, send: SendResponse): Effect.Effect<Call> {
    const { activeWork, buffers, requestRunner } = this.#engine
    return Effect.suspend(() => {
      const stopSignal = Deferred.makeUnsafe<Call>()
      const work: Work = {
        sessionId: this.#sessionId,
        requestId,
        stop: (error) => {
          const response = error && requestRunner.encodeError(requestId, error, Revision.newest)
          Deferred.doneUnsafe(stopSignal, Effect.succeed(Effect.suspend(() => send(response))))
        }
      }
      // The yield lets the previous call write its response. The buffer size is not checked again after the drain,
      // because a handler that sends notifications in a loop refills the buffer first and would starve the queue.
      const awaitCapacity = Effect.yieldNow.pipe(
        Effect.andThen(() => this.awaitDrain()),
        Effect.andThen(() => (buffers.isCongested() ? buffers.awaitAdmission : Effect.void))
      )
      this.#queuedCount++
      activeWork.add(work)
      return Effect.ensuring(
        Effect.raceFirst(Effect.as(this.#queue.withPermit(awaitCapacity), call), Deferred.await(stopSignal)),
        Effect.sync(() => {
          this.#queuedCount--
          activeWork.remove(work)
        })
      )
    })
  }
}
