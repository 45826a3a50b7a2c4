/** `approver: admin`: a call waits until an admin decides its stored request, on any replica. */
import * as Arr from "effect/Array"
import * as Clock from "effect/Clock"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Predicate from "effect/Predicate"
import type * as Scope from "effect/Scope"
import * as Struct from "effect/Struct"
import { toExcerpt } from "../../internal/Excerpt.ts"
import type * as Config from "../../config/Approvals.ts"
import * as Timers from "../../internal/Timers.ts"
import * as InputRequest from "../../protocol/InputRequest.ts"
import type { JsonObject } from "../../protocol/Json.ts"
import * as McpError from "../../protocol/McpError.ts"
import type { ApprovalEvent, ToolCall, Verdict } from "../../server/Approval.ts"
import type { RequestContext } from "../../server/feature/RequestContext.ts"
import type { Middleware } from "../../server/Middleware.ts"
import type { Principal } from "../../server/Request.ts"
import type { ServerView } from "../../server/ServerView.ts"
import * as Store from "../../store/Store.ts"
import { GuardError } from "../GuardError.ts"
import * as AdminApi from "./AdminApi.ts"
import * as Requests from "./Requests.ts"

const POLL_INTERVAL = "250 millis"
const POLLS_PER_PROGRESS = 20
const MAX_EXPIRY_INTERVAL_MS = 60_000
const MAX_RESULT_LENGTH = 2000

// Progress must increase throughout a call, so the wait uses values below any that the tool is likely to report.
const PROGRESS_SCALE = 1e6

const makeDenial = (cause: string): Verdict => ({ denial: `The tool did not run. ${cause}` })

const describeOutcome = (exit: Exit.Exit<JsonObject, unknown>): string => {
  if (Exit.isFailure(exit)) return "That call failed or was cancelled"
  const { content, isError, resultType } = exit.value
  if (resultType === "task") return "That call started a task"
  const text = Arr.ensure(content)
    .flatMap((block) => (Predicate.hasProperty(block, "text") ? String(block.text) : []))
    .join("\n")
  const excerpt = toExcerpt(text, MAX_RESULT_LENGTH)
  return `That call returned${isError === true ? " an error" : ""}: ${excerpt}`
}

/** The server cannot distinguish a retry from an intended repetition, so the caller must confirm a repetition. */
const makeRepetitionDenial = ({ id, outcome, time }: Requests.PreviousUse): Verdict => ({
  denial:
    `The tool did not run again. An identical call used the approval ${id} at ${time}. ` +
    "Only if the tool should run a second time, repeat this call to request a new approval. " +
    (outcome ?? "That call has no result: it is still running, or was stopped")
})

type Hooks = { readonly [K in "approveTool" | "http" | "wrapTool"]: NonNullable<Middleware[K]> }

/** Polls the store, which is the only state that replicas must share, until the request is no longer pending. */
const awaitDecision = Effect.fnUntraced(function* (
  { request, take }: Requests.Claim,
  ctx: RequestContext,
  server: ServerView
) {
  // The error reports that the tool did not run, so the client can repeat the call on another replica.
  const failOnShutdown = Effect.flatMap(server.awaitShutdown, () => Effect.fail(McpError.shuttingDown()))
  for (let pollCount = 0; ; pollCount++) {
    const state = yield* take
    if (state !== "pending") return state
    if (pollCount % POLLS_PER_PROGRESS === 0) {
      const progress = pollCount / POLLS_PER_PROGRESS / PROGRESS_SCALE
      yield* ctx.progress(progress, undefined, `Waiting for an admin to approve the request ${request.id}`)
    }
    yield* Effect.timeoutOption(failOnShutdown, POLL_INTERVAL)
  }
})

/** Returns the hooks that make a call wait, record its outcome and serve the admin API. */
export const make = Effect.fnUntraced(function* (
  limits: Config.Limits,
  webhook: Config.Webhook | undefined
): Effect.fn.Return<Hooks, GuardError, Scope.Scope> {
  const requests = yield* Effect.mapError(
    Requests.make(yield* Store.getOrMake, limits),
    ({ message }) => new GuardError({ message })
  )
  const sendWebhook = webhook && (yield* (yield* Effect.promise(() => import("./Webhook.ts"))).make(webhook))

  const reportEvent = (status: ApprovalEvent["status"], request: Requests.Request, server: ServerView) =>
    server.reportApproval({ ...request, status })

  /** The webhook omits the arguments, which may contain secrets. */
  const announceRequest = (request: Requests.Request, server: ServerView): Effect.Effect<void, McpError.McpError> => {
    const status = request.status === "pending" ? "requested" : request.status
    return Effect.andThen(
      sendWebhook?.(`approval.${status}`, Struct.omit(request, ["arguments"])) ?? Effect.void,
      reportEvent(status, request, server)
    )
  }

  const context = yield* Effect.context()
  // Runs outside the context of the current call, whose id the audit would otherwise add to other calls' records.
  const deleteExpired = (server: ServerView, requester?: Principal): Effect.Effect<void, McpError.McpError> =>
    requests
      .deleteExpired(
        (request) => (request.status === "denied" ? Effect.void : reportEvent("expired", request, server)),
        requester
      )
      .pipe(Effect.setContext(context))

  /** Replaces an identical call's request that has expired since the last periodic deletion. */
  const openRequest = Effect.fnUntraced(function* (call: ToolCall, requester: Principal, server: ServerView) {
    while (true) {
      const claimOrUse = yield* requests.open(call, requester)
      if (!("take" in claimOrUse)) return claimOrUse
      // A retry does not announce an existing request, so cancellation must not separate the two steps.
      if (claimOrUse.isNew) return yield* Effect.as(announceRequest(claimOrUse.request, server), claimOrUse)
      if (!Requests.hasExpired(claimOrUse.request, yield* Clock.currentTimeMillis)) return claimOrUse
      yield* deleteExpired(server, requester)
    }
  }, Effect.uninterruptible)

  /** Set once the server has HTTP endpoints, without which no admin can decide. */
  let httpServer: ServerView | undefined
  yield* Timers.sleepUnref(Math.min(limits.ttl, MAX_EXPIRY_INTERVAL_MS)).pipe(
    Effect.flatMap(() => (httpServer === undefined ? Effect.void : Effect.ignore(deleteExpired(httpServer)))),
    Effect.forever,
    Effect.forkScoped
  )

  const serveApi = AdminApi.makeHook(requests, announceRequest)
  const usedClaims = new WeakMap<RequestContext, Requests.Claim>()

  return {
    http: (next, server) => {
      httpServer = server
      return serveApi(next, server)
    },
    wrapTool: (_, run, ctx) => {
      const claim = usedClaims.get(ctx)
      if (claim === undefined) return run
      return Effect.onExit(run, (exit) =>
        Exit.isSuccess(exit) && InputRequest.isInputRequired(exit.value)
          ? Effect.void
          : claim.recordOutcome(describeOutcome(exit))
      )
    },
    approveTool: Effect.fnUntraced(function* (call, ctx, server) {
      if (ctx.principal === undefined)
        return makeDenial("The call requires an admin's approval, which only an authenticated caller can request")
      const claim = yield* openRequest(call, ctx.principal, server)
      if (!("take" in claim)) return makeRepetitionDenial(claim)
      const { id } = claim.request
      const decision = yield* awaitDecision(claim, ctx, server)
      if (decision === "superseded")
        return makeDenial(`An identical call has taken over the request ${id} for approval. Do not repeat this call`)
      if (decision === "expired") {
        yield* deleteExpired(server, ctx.principal)
        return makeDenial(`No admin decided the request ${id} before it expired`)
      }
      if (decision.status !== "approved")
        return makeDenial(`An admin denied the request ${id}${decision.reason ? `: ${decision.reason}` : ""}`)
      yield* Effect.tapError(reportEvent("used", decision, server), () => claim.recordOutcome("That call did not run"))
      usedClaims.set(ctx, claim)
      return "once"
    })
  }
})
