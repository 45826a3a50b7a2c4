/**
 * Suspends a request until its caller has connected an account at the backend, and sends the link as a URL elicitation.
 *
 * An MCP server's tools are unknown until then, and the later guards must receive the real definition once. The sign-in
 * therefore passes the rate limit as a separate call of the connect tool. On a modern protocol version the suspension
 * has no state, so the retry survives a restart.
 */
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Predicate from "effect/Predicate"
import * as Struct from "effect/Struct"
import { CONNECT_TOOL_NAME } from "../../config/Accounts.ts"
import type { Backend } from "../../config/Backend.ts"
import { Order } from "../../guard/MiddlewareOrder.ts"
import * as RequestInfo from "../../guard/RequestInfo.ts"
import * as Ids from "../../internal/Ids.ts"
import * as InputRequest from "../../protocol/InputRequest.ts"
import type { JsonObject } from "../../protocol/Json.ts"
import * as JsonRpc from "../../protocol/JsonRpc.ts"
import * as McpError from "../../protocol/McpError.ts"
import * as ResultAdapter from "../../protocol/ResultAdapter.ts"
import type { Handle, Middleware, Next } from "../../server/Middleware.ts"
import type { Request } from "../../server/Request.ts"
import type { ServerView } from "../../server/ServerView.ts"
import * as Naming from "../Naming.ts"
import type { CallerAccounts, Upstream } from "../Upstream.ts"
import * as RequestTokens from "./RequestTokens.ts"
import type { UserAccounts } from "./UserAccounts.ts"

/** The current backends of a router, and the rules for their names. */
export interface RouterView {
  readonly listBackends: () => ReadonlyArray<{ readonly backend: Backend; readonly sharedUpstream: Upstream }>
  readonly rules: Naming.Rules
}

interface AccountBackend {
  readonly name: string
  readonly accounts: CallerAccounts
  /** The start of the backend's tool and prompt names, as the caller writes them. */
  readonly prefix: string
}

/** The key of the elicitation in `inputRequests`. */
const INPUT_KEY = "narrows/connect-account"
const SIGN_IN_TIMEOUT = "5 minutes"
const SUSPENDABLE_METHODS: ReadonlySet<string> = new Set(["tools/call", "prompts/get", "resources/read"])

/** True for a request that ends after the rate limit has counted it. */
const IsRateLimitProbe = Context.Reference<boolean>("narrows/IsRateLimitProbe", { defaultValue: () => false })

const endRateLimitProbe: Handle = (request, next) =>
  Effect.withFiber((fiber) => (fiber.getRef(IsRateLimitProbe) ? Effect.succeed({}) : next(request)))

/** Counts a sign-in against the rate limit, and not against the limit of the tool that needs it. */
const countSignIn = (request: Request, next: Next, prefix: string): Effect.Effect<unknown, McpError.McpError> =>
  Effect.provideService(
    next({ ...request, method: "tools/call", params: { name: prefix + CONNECT_TOOL_NAME } }),
    IsRateLimitProbe,
    true
  )

const getRetryResponse = ({ params: { inputResponses } }: Request): unknown =>
  Predicate.isObject(inputResponses) ? inputResponses[INPUT_KEY] : undefined

/** Removes the response to this module's elicitation, which the backend did not request. */
const omitRetryResponse = (request: Request): Request =>
  getRetryResponse(request) === undefined
    ? request
    : { ...request, params: Struct.omit(request.params, ["inputResponses"]) }

/** Returns `input_required`, or undefined once the caller has connected. Fails with `Forbidden` otherwise. */
const requestConnection = Effect.fnUntraced(function* (
  request: Request,
  backendName: string,
  userAccounts: UserAccounts
): Effect.fn.Return<JsonObject | undefined, McpError.McpError> {
  const { caller, method, responseChannel } = request
  const callerId = yield* userAccounts.registerCaller(caller)
  const failWithLink = Effect.fnUntraced(function* () {
    const url = yield* userAccounts.issueLink(callerId)
    return yield* McpError.forbidden(
      `Your ${backendName} account is not connected. To connect it, open ${url} in a browser, and then try again`
    )
  })
  const elicitationId = Ids.generate()
  let response = getRetryResponse(request)
  if (response === undefined) {
    const url = yield* userAccounts.issueLink(callerId)
    const params = { mode: "url", message: `Connect your ${backendName} account to continue.`, url } as const
    const elicitation = { method: "elicitation/create", params } as const
    // A request with `requestState` has started, and a retry without that state would run it again.
    const canSuspend = SUSPENDABLE_METHODS.has(method) && request.params.requestState === undefined
    if (!canSuspend || InputRequest.checkCapabilities(elicitation, caller.capabilities)) return yield* failWithLink()
    if (caller.revision.stateless) return { resultType: "input_required", inputRequests: { [INPUT_KEY]: elicitation } }
    response = yield* Effect.catch(
      responseChannel.requestInput({ ...elicitation, params: { ...params, elicitationId } }),
      failWithLink
    )
  }
  // `accept` means only that the user agreed to open the link.
  if (!Predicate.isObject(response) || response.action !== "accept") return yield* failWithLink()
  const isConnected = yield* Effect.timeoutOrElse(userAccounts.awaitSignIn(callerId), {
    duration: SIGN_IN_TIMEOUT,
    orElse: () => Effect.succeed(false)
  })
  if (!caller.revision.stateless)
    yield* responseChannel.notify(JsonRpc.makeNotification("notifications/elicitation/complete", { elicitationId }))
  return isConnected ? undefined : yield* failWithLink()
})

export const make = ({ listBackends, rules }: RouterView): ReadonlyArray<Middleware> => {
  /** Returns the backends with accounts that may serve `target`. Several may if they share a namespace. */
  const listCandidates = ({ caller: { view } }: Request, target: RequestInfo.Target): ReadonlyArray<AccountBackend> =>
    listBackends().flatMap(({ backend: { name, namespace }, sharedUpstream: { accounts } }) => {
      if (accounts === undefined) return []
      const prefix = view === undefined ? Naming.getPrefix(namespace, rules) : ""
      const owner = view ?? target.backend
      const isNamed = target.kind === "tools" || target.kind === "prompts"
      const mayOwn = owner === undefined ? isNamed && target.requestedKey.startsWith(prefix) : owner === name
      return mayOwn ? { name, accounts, prefix } : []
    })

  /** Returns the response to `request`, or undefined if the request continues. */
  const prepareRequest = Effect.fnUntraced(function* (
    request: Request,
    next: Next,
    { backend, kind, requestedKey }: RequestInfo.Target,
    candidates: ReadonlyArray<AccountBackend>,
    { catalog }: ServerView
  ): Effect.fn.Return<JsonObject | undefined, McpError.McpError> {
    const { caller } = request
    // The router's own features belong to no backend, and can be in an empty namespace.
    const isOwnFeature =
      backend === undefined &&
      (yield* catalog.getDefinition(kind, requestedKey, caller)) !== undefined &&
      catalog.getOwner(kind, requestedKey, caller) === undefined
    if (isOwnFeature || !catalog.isVisible(caller, kind, requestedKey)) return undefined
    const connectedFlags = yield* Effect.forEach(candidates, ({ accounts }) => accounts.loadCaller(caller))
    const owner = catalog.getOwner(kind, requestedKey, caller)?.backend
    const selectedBackend = candidates.find(({ name }, index) =>
      owner === undefined ? !connectedFlags[index] : name === owner
    )
    const { accounts, name, prefix } = selectedBackend ?? candidates[0] ?? {}
    if (name === undefined || accounts?.userAccounts === undefined) return undefined
    if (selectedBackend !== undefined && !connectedFlags[candidates.indexOf(selectedBackend)]) {
      yield* countSignIn(request, next, selectedBackend.prefix)
      const inputRequired = yield* requestConnection(request, name, accounts.userAccounts)
      if (inputRequired !== undefined) return inputRequired
      yield* accounts.loadCaller(caller)
    }
    // The connect tool is no longer in the caller's list. A backend's own tool of that name takes precedence.
    const isConnectTool =
      kind === "tools" &&
      requestedKey === prefix + CONNECT_TOOL_NAME &&
      (yield* catalog.getDefinition(kind, requestedKey, caller)) === undefined
    const text = `Your ${name} account is connected, and its tools are now listed.`
    return isConnectTool ? { content: [{ type: "text", text }] } : undefined
  })

  const handleRequest: Handle = (request, next, server) => {
    const target = RequestInfo.getTarget(request, server)
    const candidates = target === undefined ? [] : listCandidates(request, target)
    if (target === undefined || candidates.length === 0) return next(request)
    return Effect.matchEffect(prepareRequest(request, next, target, candidates, server), {
      onSuccess: (result) => (result === undefined ? next(omitRetryResponse(request)) : Effect.succeed(result)),
      onFailure: (error) =>
        request.method === "tools/call" && error.reason._tag === "Forbidden"
          ? Effect.succeed(ResultAdapter.makeToolError(error.message))
          : Effect.fail(error)
    }).pipe(RequestTokens.withSharedReads)
  }

  return [
    { order: Order.accounts, handle: handleRequest },
    { order: Order.rateLimit + 1, handle: endRateLimitProbe }
  ]
}
