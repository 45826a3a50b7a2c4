/**
 * A stateless client's call, which can outlive the request that started it. The handler runs in a separate fiber and
 * suspends at each input request. `RoundTrips` drives the call until it detaches, and `Tasks` drives it afterwards.
 * Between requests, a `SuspendedCallRegistry` holds the call.
 */
import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import type * as Exit from "effect/Exit"
import type * as Fiber from "effect/Fiber"
import * as Result from "effect/Result"
import * as Schema from "effect/Schema"
import type * as Scope from "effect/Scope"
import * as Ids from "../../internal/Ids.ts"
import * as Timers from "../../internal/Timers.ts"
import * as InputRequest from "../../protocol/InputRequest.ts"
import * as Json from "../../protocol/Json.ts"
import type { JsonObject } from "../../protocol/Json.ts"
import * as JsonRpc from "../../protocol/JsonRpc.ts"
import * as Mcp from "../../protocol/Mcp.ts"
import * as McpError from "../../protocol/McpError.ts"
import * as RequestMeta from "../../protocol/RequestMeta.ts"
import type { Work } from "../engine/ActiveWork.ts"
import type { EngineServices } from "../engine/EngineServices.ts"
import * as ErrorMapping from "../engine/ErrorMapping.ts"
import type { MemoryBudget } from "../engine/MemoryBudget.ts"
import { makeInvalidResponseError, type CallChannel, type ProgressReport } from "../feature/RequestContext.ts"
import { type Request, responseOnlyChannel } from "../Request.ts"
import { makeMaxQuestionsError } from "./ServerRequests.ts"

/** An input response with the digest of its request. The field names are stored in `requestState`. */
export interface RecordedResponse {
  readonly digest: string
  readonly answer: unknown
}

export interface PendingInput {
  readonly inputRequest: InputRequest.InputRequest
  /** The digest of the input request and its name, so that a response is never used for a changed request. */
  readonly digest: string
  readonly deferred: Deferred.Deferred<unknown>
}

export interface CallOptions {
  readonly request: Request
  /** The input responses that were sent with the first request, by key. */
  readonly initialResponses: JsonObject | undefined
  /** The input responses from the earlier runs of a replayed handler. */
  readonly previousResponses: ReadonlyArray<RecordedResponse>
  readonly canDetach: boolean
  /** Whether the call detaches before its handler starts. */
  readonly detachesImmediately: boolean
}

interface InputState {
  readonly pending: Map<string, PendingInput>
  readonly initialResponses: Map<string, unknown>
  readonly previousResponses: Array<RecordedResponse>
  readonly usedResponses: Array<RecordedResponse>
  readonly keys: Set<string>
}

/** Returns a progress report as a task's `statusMessage`, such as `Importing (3/60)`. */
export const formatProgress = ({ message, progress, total }: ProgressReport): string => {
  const count = total === undefined ? `${progress}` : `${progress}/${total}`
  return message === undefined ? count : `${message} (${count})`
}

/** The inverse of `formatProgress` for a report that has a message. Returns undefined for any other text. */
export const parseProgress = (statusMessage: string): ProgressReport | undefined => {
  const [, message, progress, total] = /^(.*) \((\d+(?:\.\d+)?)(?:\/(\d+(?:\.\d+)?))?\)$/s.exec(statusMessage) ?? []
  return progress === undefined
    ? undefined
    : { message, progress: Number(progress), total: total ? Number(total) : undefined }
}

const NO_PENDING_INPUTS: ReadonlyMap<string, PendingInput> = new Map()

/** The state of one call: its handler's fiber, its pending input requests, and the request that it is serving. */
export class SuspendableCall implements CallChannel {
  request: Request
  /** Set while the handler waits in `detach`. */
  pendingDetach: Deferred.Deferred<void, McpError.McpError> | undefined
  isDetached = false
  /** Whether the call's state must stay on the server. A client can repeat a `requestState` that carries the state. */
  isSingleUse = false
  readonly #options: CallOptions
  #hasReservedMemory = false
  #lastProgress: ProgressReport | undefined
  #fiber: Fiber.Fiber<JsonObject, unknown> | undefined
  // Both are created on first use, because most calls need neither.
  #nextChange: Deferred.Deferred<void> | undefined
  #inputState: InputState | undefined

  constructor(options: CallOptions) {
    this.request = options.request
    this.#options = options
  }

  get exit(): Exit.Exit<JsonObject, unknown> | undefined {
    return this.#fiber?.pollUnsafe()
  }

  get detachesImmediately(): boolean {
    return this.#options.detachesImmediately
  }

  get pending(): ReadonlyMap<string, PendingInput> {
    return this.#inputState?.pending ?? NO_PENDING_INPUTS
  }

  /** The input responses that this run of the handler received without suspending. */
  get usedResponses(): ReadonlyArray<RecordedResponse> {
    return this.#inputState?.usedResponses ?? []
  }

  get inputRequests(): InputRequest.InputRequests {
    return Object.fromEntries([...this.pending].map(([key, { inputRequest }]) => [key, inputRequest]))
  }

  get statusMessage(): string | undefined {
    return this.#lastProgress && formatProgress(this.#lastProgress)
  }

  recordProgress(report: ProgressReport): void {
    this.#lastProgress = report
  }

  setFiber(fiber: Fiber.Fiber<JsonObject, unknown>): void {
    this.#fiber = fiber
    fiber.addObserver(() => this.#notifyChange())
  }

  /** Reserves memory for the call's parameters, from the first time that it outlives a request until it ends. */
  reserveMemory(memoryBudget: MemoryBudget): void {
    if (this.#hasReservedMemory) return
    this.#hasReservedMemory = true
    this.#fiber?.addObserver(memoryBudget.reserveParams(this.#options.request.params))
  }

  stop(): void {
    this.#fiber?.interruptUnsafe()
  }

  /** Releases the response channel of the completed request. Progress and logs are dropped until the next request. */
  releaseResponseChannel(): void {
    this.request = { ...this.request, responseChannel: responseOnlyChannel }
  }

  /** Waits for the next state change. Supports one waiter, which must read the state immediately before the call. */
  awaitChange(): Effect.Effect<void> {
    this.#nextChange = Deferred.makeUnsafe()
    return Deferred.await(this.#nextChange)
  }

  /** The waiter runs synchronously, so the state must be consistent before this call. */
  #notifyChange(): void {
    if (this.#nextChange !== undefined) Deferred.doneUnsafe(this.#nextChange, Effect.void)
  }

  /** Returns the error for the first malformed input response. Ignores keys that have no pending request. */
  validateResponses(responses: JsonObject): McpError.McpError | undefined {
    for (const [key, { inputRequest }] of this.pending) {
      if (!Object.hasOwn(responses, key)) continue
      const validation: Result.Result<unknown, string> = InputRequest.validateResponse[inputRequest.method](
        responses[key]
      )
      if (Result.isFailure(validation)) return makeInvalidResponseError(inputRequest.method, validation.failure)
    }
    return undefined
  }

  deliverResponses(responses: JsonObject): void {
    // Remove all entries before resuming any fiber, because a resumed fiber may request input again synchronously.
    const resolvedInputs = [...this.pending].filter(([key]) => Object.hasOwn(responses, key))
    for (const [key] of resolvedInputs) this.#inputState?.pending.delete(key)
    for (const [key, { deferred }] of resolvedInputs) Deferred.doneUnsafe(deferred, Effect.succeed(responses[key]))
    this.#notifyChange()
  }

  requestInput(inputRequest: InputRequest.InputRequest, name: string | undefined): Effect.Effect<unknown> {
    const { previousResponses, initialResponses, keys, pending, usedResponses } = (this.#inputState ??= {
      pending: new Map<string, PendingInput>(),
      initialResponses: new Map(Object.entries(this.#options.initialResponses ?? {})),
      previousResponses: [...this.#options.previousResponses],
      usedResponses: [],
      keys: new Set<string>()
    })
    const digest = Ids.computeDigest(Json.stringifyCanonical([name, inputRequest]))
    const index = previousResponses.findIndex((recordedResponse) => recordedResponse.digest === digest)
    const response =
      index !== -1
        ? previousResponses.splice(index, 1)[0]?.answer
        : name === undefined
          ? undefined
          : initialResponses.get(name)
    if (response !== undefined) {
      if (name !== undefined) initialResponses.delete(name)
      usedResponses.push({ digest, answer: response })
      return Effect.succeed(response)
    }

    // A key is never reused within a call, so a late response cannot match a new input request.
    const keyPrefix = name ?? inputRequest.method.split("/", 1).join()
    let key = keyPrefix
    for (let count = keys.size + 1; keys.has(key); count++) key = `${keyPrefix}-${count}`
    const responseDeferred = Deferred.makeUnsafe<unknown>()
    keys.add(key)
    pending.set(key, { inputRequest, digest, deferred: responseDeferred })
    this.#notifyChange()
    return Effect.onInterrupt(Deferred.await(responseDeferred), () =>
      Effect.sync(() => {
        pending.delete(key)
        this.#notifyChange()
      })
    )
  }

  /** Resumes the handler that waits in `detach`, whether or not the call has become a task. */
  finishDetach(): void {
    const { pendingDetach } = this
    this.pendingDetach = undefined
    if (pendingDetach !== undefined) Deferred.doneUnsafe(pendingDetach, Effect.void)
  }

  detach(): Effect.Effect<void, McpError.McpError> {
    if (!this.#options.canDetach || this.isDetached) return Effect.void
    const pendingDetach = (this.pendingDetach ??= Deferred.makeUnsafe())
    this.#notifyChange()
    return Deferred.await(pendingDetach)
  }
}

/** Identifies a suspended call. The field names are stored in `requestState`. */
export interface CallLocation {
  readonly replica: string
  readonly handle: string
}

/** Holds suspended calls between a stateless client's requests. A handle is valid for one retry, on any replica. */
export interface SuspendedCallRegistry {
  readonly suspend: (call: SuspendableCall) => Effect.Effect<CallLocation, McpError.McpError>
  readonly resume: (
    location: CallLocation,
    responses: JsonObject,
    request: Request
  ) => Effect.Effect<JsonObject, unknown>
}

interface RegistryEntry extends Work {
  readonly call: SuspendableCall
  readonly expiry: Fiber.Fiber<void>
}

const ResumePayload = Schema.Struct({
  handle: Schema.String,
  answers: Mcp.JsonObject,
  meta: Schema.optional(Mcp.JsonObject),
  capabilities: Mcp.ClientCapabilities,
  logLevel: Schema.optional(Mcp.LogLevel)
})

/** Makes the registry. `runRoundTrip` runs a resumed call until it ends or suspends again. */
export const makeRegistry = Effect.fnUntraced(function* (
  { activeWork, cluster, hasPeers, settings }: Pick<EngineServices, "activeWork" | "cluster" | "hasPeers" | "settings">,
  runRoundTrip: (call: SuspendableCall) => Effect.Effect<JsonObject, unknown>
): Effect.fn.Return<SuspendedCallRegistry, never, Scope.Scope> {
  const scope = yield* Effect.scope
  const entries = new Map<string, RegistryEntry>()

  const removeEntry = (handle: string): void => {
    const entry = entries.get(handle)
    if (entry === undefined) return
    entries.delete(handle)
    activeWork.remove(entry)
    activeWork.passiveWork.delete(entry)
    entry.expiry.interruptUnsafe()
  }

  const abortCall = (handle: string): void => {
    entries.get(handle)?.call.stop()
    removeEntry(handle)
  }

  yield* Effect.addFinalizer(() => Effect.sync(() => entries.forEach((_, handle) => abortCall(handle))))

  const resumeLocally = (handle: string, responses: JsonObject, updateRequest: (previousRequest: Request) => Request) =>
    Effect.suspend(() => {
      const entry = entries.get(handle)
      if (entry === undefined)
        return Effect.fail(McpError.outcomeUnknown("This requestState has been used or has expired"))
      const { call } = entry
      // After a malformed response the call stays suspended, so the client can retry with a valid response.
      const error = call.validateResponses(responses)
      if (error !== undefined) return Effect.fail(error)
      removeEntry(handle)
      call.request = updateRequest(call.request)
      call.deliverResponses(responses)
      return runRoundTrip(call)
    })

  /** Registers a round trip that another replica forwarded. It has no local request, but shutdown must wait for it. */
  const trackRoundTrip = <A>(
    handle: string,
    roundTrip: Effect.Effect<A, McpError.McpError>
  ): Effect.Effect<A, McpError.McpError> =>
    Effect.suspend(() => {
      const stopSignal = Deferred.makeUnsafe<never, McpError.McpError>()
      const work: Work = {
        sessionId: undefined,
        request: entries.get(handle)?.call.request,
        stop: (error) =>
          Deferred.doneUnsafe(
            stopSignal,
            error === undefined ? Effect.interrupt : Effect.fail(McpError.reportAfterStart(error))
          )
      }
      activeWork.add(work)
      return Effect.ensuring(
        Effect.raceFirst(roundTrip, Deferred.await(stopSignal)),
        Effect.sync(() => activeWork.remove(work))
      )
    })

  const resumeOnReplica = cluster.registerProcedure(
    "resume",
    ResumePayload,
    ({ answers: responses, capabilities, handle, logLevel, meta }, emitEvent) => {
      const roundTrip = resumeLocally(handle, responses, (previousRequest) => ({
        ...previousRequest,
        params: { ...previousRequest.params, _meta: meta },
        caller: { ...previousRequest.caller, capabilities, logLevel },
        responseChannel: { ...responseOnlyChannel, notify: (notification) => emitEvent({ ...notification }) }
      }))
      return trackRoundTrip(handle, ErrorMapping.catchAsMcpError(roundTrip, "resume"))
    }
  )

  return {
    suspend: Effect.fnUntraced(function* (call) {
      if (entries.size >= settings.maxQuestions) return yield* makeMaxQuestionsError(settings.maxQuestions)
      const handle = Ids.generate()
      const stopCall = (): void => abortCall(handle)
      const expire = Effect.map(Timers.sleepUnref(settings.questionTimeout), stopCall)
      const expiry = yield* Effect.forkIn(expire, scope, { startImmediately: true })
      const entry: RegistryEntry = { call, expiry, request: call.request, sessionId: undefined, stop: stopCall }
      activeWork.passiveWork.add(entry)
      entries.set(handle, entry)
      // Shutdown waits for the retry only if it can still arrive, which is through another replica.
      if (hasPeers && call.request.caller.http !== undefined) activeWork.add(entry)
      return { replica: cluster.replica, handle }
    }),
    resume: ({ handle, replica }, responses, request) => {
      if (replica === cluster.replica) return resumeLocally(handle, responses, () => request)
      const { capabilities, logLevel } = request.caller
      const payload = { handle, answers: responses, meta: RequestMeta.getMeta(request.params), capabilities, logLevel }
      return resumeOnReplica(replica, payload, (event) => {
        const incoming = JsonRpc.classify(event)
        return incoming._tag === "Notification" ? request.responseChannel.notify(incoming.message) : Effect.void
      }).pipe(
        Effect.catchTag("ReplicaGone", () =>
          McpError.outcomeUnknown("The replica that held this call stopped responding")
        )
      )
    }
  }
})
