/** Writes server-sent events: framing, keep-alives, backpressure, and the lifetime of the response. */
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Fiber from "effect/Fiber"
import * as Timers from "../../internal/Timers.ts"
import { type HttpResponse, SSE_HEADERS } from "../../transport/Http.ts"
import type { Work } from "../engine/ActiveWork.ts"
import type { Engine } from "../engine/Engine.ts"
import type { Caller, ConnectionInfo, Principal } from "../Request.ts"
import type { Settings } from "../Settings.ts"

type Dependencies = Pick<Engine, "activeWork" | "settings">

/** An open event stream. Constructing it sends the response headers. The `data` of an event must be one line. */
export class SseWriter {
  readonly #response: HttpResponse
  readonly #settings: Settings
  readonly #expiresAt: number
  /** Undefined from a write until the next tick, so that writing needs no clock. */
  #idleSince: number | undefined
  isOpen = true

  constructor(response: HttpResponse, settings: Settings, principal: Principal | undefined) {
    this.#response = response
    this.#settings = settings
    this.#expiresAt = principal?.expiresAt ?? Number.POSITIVE_INFINITY
    response.open(200, SSE_HEADERS)
    response.onClose(() => (this.isOpen = false))
  }

  #write(data: string | Uint8Array): void {
    this.#idleSince = undefined
    if (this.isOpen) this.#response.write(data)
  }

  writeEvent(data: string, id?: string, type: string = "message"): void {
    this.#write(`event: ${type}\n${id === undefined ? "" : `id: ${id}\n`}data: ${data}\n\n`)
  }

  /** Like `writeEvent` without an `id`, for data that is the UTF-8 in `chunks`. */
  writeEncodedEvent(chunks: ReadonlyArray<Uint8Array>): void {
    this.#write(Buffer.concat([Buffer.from("event: message\ndata: "), ...chunks, Buffer.from("\n\n")]))
  }

  /** Omits the `event` field, which some OpenAI clients do not accept. */
  writeData(data: string): void {
    this.#write(`data: ${data}\n\n`)
  }

  /** Writes an empty event, so that the client has an `id` to resume from. */
  writePrimingEvent(id: string): void {
    this.#write(`id: ${id}\nretry: ${Timers.clampDelay(Math.round(this.#settings.reconnectDelay))}\ndata: \n\n`)
  }

  get isBackpressured(): boolean {
    return this.isOpen && this.#response.buffered > this.#settings.maxBufferBytes
  }

  /** Above `maxBufferBytes`, waits for the client. Aborts if it reads nothing for `slowReaderTimeout`. */
  awaitDrain(): Effect.Effect<void> {
    if (!this.isBackpressured) return Effect.void
    const { transferredBytes } = this.#response
    return Effect.timeoutOrElse(this.#response.awaitDrain, {
      duration: this.#settings.slowReaderTimeout,
      orElse: () =>
        this.#response.transferredBytes === transferredBytes ? Effect.sync(() => this.abort()) : this.awaitDrain()
    })
  }

  /** Aborts if the principal has expired. Writes a keep-alive if the stream is idle, and returns whether it did. */
  tick(now: number): boolean {
    if (now >= this.#expiresAt) this.abort()
    this.#idleSince ??= now
    if (now - this.#idleSince < this.#settings.keepAlive) return false
    this.#write(": keep-alive\n\n")
    this.#idleSince = now
    return true
  }

  end(): void {
    this.isOpen = false
    this.#response.end()
  }

  /** Aborts the response. Unlike `end`, `abort` counts as a client disconnect. */
  abort(): void {
    if (this.isOpen) this.#response.abort()
    this.isOpen = false
  }
}

/** Keeps a stream open while `produce` runs. It ends earlier if the client disconnects or the session ends. */
export const withStream = (
  { activeWork, settings }: Dependencies,
  response: HttpResponse,
  caller: ConnectionInfo & Pick<Caller, "sessionId">,
  produce: (writer: SseWriter) => Effect.Effect<void>
): Effect.Effect<void> =>
  Effect.suspend(() => {
    const writer = new SseWriter(response, settings, caller.principal)
    // Forking needs one additional fiber for the lifetime of the stream, and a race would need two.
    return Effect.flatMap(Effect.forkChild(produce(writer), { startImmediately: true }), (producer) => {
      const stopProducer = (): void => producer.interruptUnsafe()
      const work: Work = {
        sessionId: caller.sessionId,
        connectionInfo: caller,
        tick: (now) => writer.tick(now),
        stop: stopProducer
      }
      response.onClose(stopProducer)
      activeWork.add(work)
      return Fiber.await(producer).pipe(
        Effect.flatMap((exit) => (Exit.hasInterrupts(exit) ? Effect.void : exit)),
        Effect.ensuring(
          Effect.sync(() => {
            activeWork.remove(work)
            writer.end()
          })
        )
      )
    })
  })

/** A stream that opens with its first event, so that an earlier failure can still set the HTTP status. */
export interface LazyStream {
  readonly isOpen: () => boolean
  readonly open: () => void
  /** Writes one line of `data`, and waits while the stream is backpressured. */
  readonly send: (data: string) => Effect.Effect<void>
}

/** Runs `produce` with a `LazyStream`, and then ends the stream if it was opened. */
export const withLazyStream = <E>(
  { activeWork, settings }: Dependencies,
  response: HttpResponse,
  { principal }: ConnectionInfo,
  produce: (stream: LazyStream) => Effect.Effect<void, E>
): Effect.Effect<void, E> =>
  Effect.suspend(() => {
    let writer: SseWriter | undefined
    let firstTickAt: number | undefined
    const getOrOpenWriter = (): SseWriter => (writer ??= new SseWriter(response, settings, principal))
    const sendEvent: LazyStream["send"] = (data) =>
      Effect.suspend(() => {
        const openWriter = getOrOpenWriter()
        openWriter.writeData(data)
        return openWriter.awaitDrain()
      })
    const work: Work = {
      sessionId: undefined,
      tick: (now) => {
        // The first event may take longer than a proxy's timeout for the first byte.
        if (now - (firstTickAt ??= now) >= settings.keepAlive) getOrOpenWriter()
        writer?.tick(now)
      }
    }
    activeWork.add(work)
    return Effect.ensuring(
      produce({ isOpen: () => writer !== undefined, open: getOrOpenWriter, send: sendEvent }),
      Effect.sync(() => {
        activeWork.remove(work)
        writer?.end()
      })
    )
  })
