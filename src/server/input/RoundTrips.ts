/**
 * Runs the handler of a tool, prompt or resource, which can await client input on every protocol version. A
 * session-based client receives a server-to-client request. A stateless client receives `input_required`, and its retry
 * resumes the call.
 */
import type * as Cause from "effect/Cause"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import { constFalse } from "effect/Function"
import * as Predicate from "effect/Predicate"
import type * as Scope from "effect/Scope"
import * as Ids from "../../internal/Ids.ts"
import * as InputRequest from "../../protocol/InputRequest.ts"
import type { JsonObject } from "../../protocol/Json.ts"
import * as McpError from "../../protocol/McpError.ts"
import * as ResultAdapter from "../../protocol/ResultAdapter.ts"
import * as Task from "../../protocol/Task.ts"
import type { Verdict } from "../Approval.ts"
import type { EngineServices } from "../engine/EngineServices.ts"
import * as ErrorMapping from "../engine/ErrorMapping.ts"
import type { TaskSupport } from "../feature/Feature.ts"
import * as RequestContext from "../feature/RequestContext.ts"
import type { Request } from "../Request.ts"
import * as Serverless from "../Serverless.ts"
import { makeRegistry, type RecordedResponse, SuspendableCall, type SuspendedCallRegistry } from "./SuspendableCall.ts"
import * as RequestStateCipher from "./RequestStateCipher.ts"
import { makeTasksRequiredError, type Tasks } from "./Tasks.ts"

/** The parameters that a stateless client adds when it retries a request after `input_required`. */
export interface RetryParams {
  readonly inputResponses?: JsonObject | undefined
  readonly requestState?: string | undefined
}

interface FeatureInfo {
  readonly kind: string
  readonly definition: object
  readonly isProxy?: boolean | undefined
}

export interface Runnable<P> extends FeatureInfo {
  readonly run: (params: P, ctx: RequestContext.RequestContext) => Effect.Effect<JsonObject, unknown>
  readonly replay?: boolean | undefined
  readonly task?: TaskSupport | undefined
  readonly detachesImmediately?: boolean | undefined
  /** Continues the call if `run` returns a task. */
  readonly onTask?:
    | ((result: JsonObject, params: P, ctx: RequestContext.RequestContext) => Effect.Effect<JsonObject, unknown>)
    | undefined
}

/** Decides, as the first step of a call, whether its feature runs. */
export type Approval = (ctx: RequestContext.RequestContext) => Effect.Effect<Verdict, McpError.McpError>

/** Runs `feature` for `request`, and returns its result, `input_required` or a task. */
export type Run = <P extends RetryParams>(
  feature: Runnable<P>,
  params: P,
  request: Request,
  approval?: Approval
) => Effect.Effect<JsonObject, unknown>

const makeDenialResult = (verdict: Verdict): JsonObject =>
  ResultAdapter.makeToolError(
    Predicate.hasProperty(verdict, "denial") ? verdict.denial : "The call was not approved, so the tool did not run"
  )

/** The call is single-use while `approval` runs, so that the response to its elicitation cannot be repeated either. */
const withSingleUse =
  (call: SuspendableCall, approval: Approval): Approval =>
  (ctx) => {
    call.isSingleUse = true
    return Effect.map(approval(ctx), (verdict) => {
      call.isSingleUse = verdict === "once"
      return verdict
    })
  }

const NO_RESPONSES: ReadonlyArray<RecordedResponse> = []

/**
 * The delay before repeating a round trip that has no input requests, which means that the backend is still working.
 */
const EMPTY_ROUND_DELAY_MS = 100

// Concurrent input requests start one or two scheduler turns apart, and should share a round trip.
const awaitConcurrentInputRequests = Effect.andThen(Effect.yieldNow, Effect.yieldNow)

/** Whether `params` continue an earlier request. */
export const isRetry = ({ inputResponses, requestState }: RetryParams): boolean =>
  inputResponses !== undefined || requestState !== undefined

const omitRetryParams = <P extends RetryParams>(params: P): P =>
  isRetry(params) ? { ...params, requestState: undefined, inputResponses: undefined } : params

/** A call that sends its input requests on its response channel, and never becomes a task. */
class InlineCall implements RequestContext.CallChannel {
  readonly request: Request

  constructor(request: Request) {
    this.request = request
  }

  requestInput(inputRequest: InputRequest.InputRequest): Effect.Effect<JsonObject, McpError.McpError> {
    // Only session-based protocol versions have `elicitationId`, and they require it in URL mode.
    return this.request.responseChannel.requestInput(
      inputRequest.method === "elicitation/create" && inputRequest.params.mode === "url"
        ? { ...inputRequest, params: { elicitationId: Ids.generate(), ...inputRequest.params } }
        : inputRequest
    )
  }

  detach(): Effect.Effect<void> {
    return Effect.void
  }
}

/** Returns the context of a handler whose input requests are server-to-client requests. */
export const makeInlineContext = (request: Request): RequestContext.RequestContext =>
  RequestContext.make(new InlineCall(request))

/** Whether the client may repeat the request: after any error of a non-tool feature, or a read-only tool's denial. */
const isRepeatable = ({ definition, kind }: FeatureInfo, { reason }: McpError.McpError): boolean =>
  kind !== "tools" ||
  ((reason._tag === "Unauthorized" || reason._tag === "Forbidden") &&
    "annotations" in definition &&
    Predicate.isObject(definition.annotations) &&
    definition.annotations.readOnlyHint === true)

/** Every handler's failure passes through the returned function. Only a proxy can report that the call did not run. */
export const getFailureHandler =
  (feature: FeatureInfo) =>
  (cause: Cause.Cause<unknown>): Effect.Effect<never, unknown> =>
    feature.isProxy === true
      ? Effect.failCause(cause)
      : ErrorMapping.failMapped(cause, (error) =>
          isRepeatable(feature, error) ? McpError.reportAfterRead(error) : McpError.reportAfterStart(error)
        )

/** Runs the handler. If it returns `input_required` and `canForward` is false, requests the input and runs it again. */
const runHandler = <P extends RetryParams>(
  feature: Runnable<P>,
  params: P,
  ctx: RequestContext.RequestContext,
  remainingRounds: number,
  canForward: () => boolean
): Effect.Effect<JsonObject, unknown> =>
  Effect.matchCauseEffect(feature.run(params, ctx), {
    onFailure: getFailureHandler(feature),
    onSuccess: (result) => {
      if (result.resultType === "task" && feature.onTask !== undefined) return feature.onTask(result, params, ctx)
      if (!InputRequest.isInputRequired(result) || canForward()) return Effect.succeed(result)
      if (remainingRounds <= 1)
        return Effect.fail(McpError.internal("The call needed more round trips than maxRounds allows"))
      const inputRequests = Object.entries(result.inputRequests ?? {})
      return Effect.forEach(
        inputRequests,
        ([key, inputRequest]) => Effect.map(ctx.requestInput(inputRequest), (response) => [key, response] as const),
        { concurrency: "unbounded" }
      ).pipe(
        Effect.delay(inputRequests.length === 0 ? EMPTY_ROUND_DELAY_MS : 0),
        Effect.flatMap((responses) => {
          const retryParams = {
            ...params,
            inputResponses: Object.fromEntries(responses),
            requestState: result.requestState
          }
          return runHandler(feature, retryParams, ctx, remainingRounds - 1, canForward)
        }),
        // The first round trip has run, even if a proxy's target rejects a later round trip.
        Effect.catchCause(ErrorMapping.failAfterStart)
      )
    }
  })

export const make = Effect.fnUntraced(function* (
  services: Pick<EngineServices, "activeWork" | "cluster" | "hasPeers" | "memoryBudget" | "settings" | "stores">,
  tasks: Tasks
): Effect.fn.Return<Run, never, Scope.Scope> {
  const { maxRounds } = services.settings
  const cipher = RequestStateCipher.make(services)
  const isServerless = yield* Serverless.IsEnabled

  const runFeature = <P extends RetryParams>(
    feature: Runnable<P>,
    params: P,
    ctx: RequestContext.RequestContext,
    canForward: () => boolean,
    approval: Approval | undefined
  ): Effect.Effect<JsonObject, unknown> =>
    approval === undefined
      ? runHandler(feature, params, ctx, maxRounds, canForward)
      : Effect.flatMap(approval(ctx), (verdict) =>
          // Compared exactly, so that untyped code cannot approve a call by returning an elicitation's result.
          verdict === true || verdict === "once"
            ? runFeature(feature, params, ctx, canForward, undefined)
            : Effect.succeed(makeDenialResult(verdict))
        )

  const finishCall = (exit: Exit.Exit<JsonObject, unknown>, request: Request): Effect.Effect<JsonObject, unknown> => {
    if (Exit.isFailure(exit) || !InputRequest.isInputRequired(exit.value)) return exit
    // A proxy returns a backend's input requests, which `ctx.requestInput` has not validated.
    for (const inputRequest of Object.values(exit.value.inputRequests ?? {})) {
      const error = InputRequest.checkCapabilities(inputRequest, request.caller.capabilities)
      if (error !== undefined) return Effect.fail(error)
    }
    if (exit.value.requestState === undefined) return exit
    const encryptedState = cipher.encrypt({ _tag: "Relayed", state: exit.value.requestState }, request)
    return Effect.map(encryptedState, (requestState) => ({ ...exit.value, requestState }))
  }

  const makeInputRequired = Effect.fnUntraced(function* (
    call: SuspendableCall,
    isReplayed: boolean
  ): Effect.fn.Return<InputRequest.InputRequired, McpError.McpError> {
    const { inputRequests, pending, request, usedResponses } = call
    const pendingDigests = Object.fromEntries([...pending].map(([key, { digest }]) => [key, digest]))
    const state: RequestStateCipher.State = isReplayed
      ? { _tag: "Replayed", answers: usedResponses, asked: pendingDigests }
      : { _tag: "Parked", ...(yield* suspendedCalls.suspend(call)) }
    call.releaseResponseChannel()
    if (isReplayed) call.stop()
    return { resultType: "input_required", inputRequests, requestState: yield* cipher.encrypt(state, request) }
  }, Effect.catchCause(ErrorMapping.failAfterStart))

  /** Waits until the call ends, detaches or has pending input requests. */
  const advanceCall = (call: SuspendableCall, isReplayed: boolean): Effect.Effect<JsonObject, unknown> => {
    const { exit } = call
    if (exit !== undefined) return finishCall(exit, call.request)
    if (call.pendingDetach !== undefined || call.pending.size > 0) call.reserveMemory(services.memoryBudget)
    const advanceAgain = (): Effect.Effect<JsonObject, unknown> => advanceCall(call, isReplayed)
    if (call.pendingDetach !== undefined) {
      // Without a task, a call that has not started is rejected, and a started call finishes inline.
      return Effect.catch(tasks.createFromCall(call), (error) => {
        if (call.detachesImmediately) return Effect.fail(error)
        call.finishDetach()
        return advanceAgain()
      })
    }
    if (call.pending.size === 0) return Effect.flatMap(call.awaitChange(), advanceAgain)
    return Effect.flatMap(awaitConcurrentInputRequests, () =>
      call.pending.size > 0 ? makeInputRequired(call, isReplayed && !call.isSingleUse) : advanceAgain()
    )
  }

  const runRoundTrip = (call: SuspendableCall, isReplayed: boolean): Effect.Effect<JsonObject, unknown> =>
    Effect.onExitPrimitive(advanceCall(call, isReplayed), (exit) => {
      if (Exit.isFailure(exit)) call.stop()
      return undefined
    })

  const suspendedCalls: SuspendedCallRegistry = yield* makeRegistry(services, (call) => runRoundTrip(call, false))

  const startCall = <P extends RetryParams>(
    feature: Runnable<P>,
    params: P,
    request: Request,
    previousResponses: ReadonlyArray<RecordedResponse>,
    approval: Approval | undefined
  ): Effect.Effect<JsonObject, unknown> =>
    Effect.withFiber((fiber) => {
      const canDetach = !isServerless && feature.task !== undefined && Task.isDeclared(request.caller.capabilities)
      if (feature.task === "required" && !canDetach && !isServerless) return Effect.fail(makeTasksRequiredError())
      const call = new SuspendableCall({
        request,
        initialResponses: params.inputResponses,
        previousResponses,
        canDetach,
        detachesImmediately: feature.detachesImmediately === true
      })
      const ctx = RequestContext.make(call)
      const canForward = (): boolean => !call.isDetached && !call.isSingleUse
      const runCall = runFeature(feature, params, ctx, canForward, approval && withSingleUse(call, approval))
      call.setFiber(Effect.runForkWith(fiber.context)(runCall))
      return runRoundTrip(call, isServerless || feature.replay === true)
    })

  const resumeCall = Effect.fnUntraced(function* <P extends RetryParams>(
    feature: Runnable<P>,
    params: P,
    request: Request,
    encryptedState: string,
    approval: Approval | undefined
  ) {
    const state = yield* cipher.decrypt(encryptedState, request)
    const inputResponses = params.inputResponses ?? {}
    switch (state._tag) {
      case "Parked":
        return yield* suspendedCalls.resume(state, inputResponses, request)
      case "Relayed":
        // This state is issued only after the feature has run, so the call has been approved.
        return yield* startCall(feature, { ...params, requestState: state.state }, request, NO_RESPONSES, undefined)
      case "Replayed": {
        const newResponses = Object.entries(state.asked)
          .filter(([key]) => Object.hasOwn(inputResponses, key))
          .map(([key, digest]) => ({ digest, answer: inputResponses[key] }))
        return yield* startCall(
          feature,
          omitRetryParams(params),
          request,
          [...state.answers, ...newResponses],
          approval
        )
      }
    }
  })

  return (feature, params, request, approval) => {
    // A session-based client receives no task, even if the tool requires tasks, and can resume the stream instead.
    if (!request.caller.revision.stateless) {
      return runFeature(feature, omitRetryParams(params), makeInlineContext(request), constFalse, approval)
    }
    return params.requestState === undefined
      ? startCall(feature, params, request, NO_RESPONSES, approval)
      : resumeCall(feature, params, request, params.requestState, approval)
  }
})
