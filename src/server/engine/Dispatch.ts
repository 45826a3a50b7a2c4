/** The table of the core protocol's methods. A request is dispatched after the middleware has run. */
import * as Effect from "effect/Effect"
import * as Equal from "effect/Equal"
import * as Result from "effect/Result"
import type * as Schema from "effect/Schema"
import * as Memo from "../../internal/Memo.ts"
import type { JsonObject } from "../../protocol/Json.ts"
import * as JsonRpc from "../../protocol/JsonRpc.ts"
import * as Mcp from "../../protocol/Mcp.ts"
import * as McpError from "../../protocol/McpError.ts"
import * as McpHeaders from "../../protocol/McpHeaders.ts"
import * as Revision from "../../protocol/Revision.ts"
import * as Task from "../../protocol/Task.ts"
import type { DurableTools } from "../durable/DurableTools.ts"
import type { TaskRelay } from "../durable/TaskRelay.ts"
import * as RoundTrips from "../input/RoundTrips.ts"
import { makeTasksRequiredError, type Tasks } from "../input/Tasks.ts"
import * as Completion from "../feature/Completion.ts"
import type { Verdict } from "../Approval.ts"
import type { Caller, Request, SessionControl } from "../Request.ts"
import type { ServerView } from "../ServerView.ts"
import type { EngineServices } from "./EngineServices.ts"
import * as ErrorMapping from "./ErrorMapping.ts"
import * as ExtensionDispatch from "./ExtensionDispatch.ts"
import { LIST_NAMES } from "./Listeners.ts"
import type { Dispatch } from "./RequestRunner.ts"
import * as Catalog from "./Catalog.ts"

export interface Identity {
  readonly info: Mcp.Implementation
  readonly instructions: string | undefined
  /** The cache hint of the lists and of `server/discover`. */
  readonly hint: Mcp.CacheHint
}

type RunnableTool = RoundTrips.Runnable<Mcp.CallToolParams> & { readonly definition: Mcp.Listed["tools"] }

const withParams = <A>(
  schema: Schema.Codec<A>,
  handle: (params: A, request: Request) => Effect.Effect<JsonObject, unknown>
): Dispatch => {
  const validateParams = ExtensionDispatch.makeParamsValidator(schema)
  return (request) => {
    const validation = validateParams(request.params)
    return Result.isSuccess(validation) ? handle(validation.success, request) : Effect.fail(validation.failure)
  }
}

const failUnknown = (kind: string, name: string): Effect.Effect<never, McpError.McpError> =>
  Effect.fail(McpError.invalidParams(`Unknown ${kind}: ${McpError.quoteText(name)}`))

const updateSession = (
  { method, responseChannel }: Request,
  change: (session: SessionControl) => Effect.Effect<void, McpError.McpError>
): Effect.Effect<JsonObject, McpError.McpError> =>
  responseChannel.session === undefined
    ? Effect.fail(McpError.invalidParams(`${method} needs a session, but the sessions setting is off`))
    : Effect.as(change(responseChannel.session), {})

interface Dependencies extends Pick<EngineServices, "catalog" | "chain" | "changeLog" | "listeners" | "settings"> {
  readonly server: ServerView
  readonly run: RoundTrips.Run
  readonly tasks: Tasks
  readonly durableTools: DurableTools
  readonly taskRelay: TaskRelay
}

export const make = (
  { catalog, chain, changeLog, durableTools, listeners, run, server, settings, taskRelay, tasks }: Dependencies,
  identity: Identity
): Dispatch => {
  const getPage = Catalog.makePager(settings.pageSize)
  const extensions = ExtensionDispatch.make(
    { ...catalog, pageSize: settings.pageSize },
    (taskId) => taskRelay.selectMethods(taskId) ?? durableTools.selectMethods(taskId, tasks)
  )

  const isAdvertised = {
    tools: (): boolean => catalog.hasKind("tools"),
    prompts: (): boolean => catalog.hasKind("prompts"),
    resources: (): boolean => catalog.hasKind("resources") || catalog.hasKind("resourceTemplates"),
    completions: (): boolean => catalog.hasKind("prompts") || catalog.hasKind("resourceTemplates")
  }

  const requireCapability =
    (capability: keyof typeof isAdvertised, handle: Dispatch): Dispatch =>
    (request) =>
      isAdvertised[capability]() ? handle(request) : Effect.fail(McpError.methodNotFound(request.method))

  /** A result that may differ between callers must not be stored in a shared cache. */
  const getCacheHint = (): Mcp.CacheHint =>
    identity.hint.cacheScope === "public" && (catalog.isDynamic() || chain.hasVisibilityRules)
      ? { ...identity.hint, cacheScope: "private" }
      : identity.hint

  const describeServer = Effect.fnUntraced(function* (caller: Caller) {
    const canNotify =
      caller.revision.stateless || caller.via !== "http" || (settings.sessions && settings.streamMode !== "json-only")
    const capabilities: Mcp.ServerCapabilities = {
      tools: isAdvertised.tools() ? { listChanged: canNotify } : undefined,
      prompts: isAdvertised.prompts() ? { listChanged: canNotify } : undefined,
      resources: isAdvertised.resources() ? { listChanged: canNotify, subscribe: canNotify } : undefined,
      completions: isAdvertised.completions() ? {} : undefined,
      logging: {},
      extensions: yield* extensions.getCapability(caller)
    }
    const instructions = [identity.instructions ?? [], yield* catalog.getInstructions(caller)].flat().join("\n\n")
    return { capabilities, instructions: instructions === "" ? undefined : instructions }
  })

  const makeListHandler = (kind: Mcp.Kind): Dispatch =>
    withParams(Mcp.ListParams, ({ cursor }, { caller }) =>
      Effect.flatMap(catalog.list(kind, caller), (features) =>
        Effect.fromResult(getPage(kind, features, cursor ?? undefined, caller, getCacheHint()))
      )
    )

  const withTaskRelay = Memo.memoizeWeak((tool: Catalog.ResolvedFeature<"tools">): RunnableTool => {
    const { backendTasks, definition } = tool
    return {
      ...tool,
      onTask:
        backendTasks &&
        ((result, params, ctx) => taskRelay.continueCall(backendTasks, result, ctx, { tool: definition, params }))
    }
  })

  /** A durable tool's handler runs in the workflow engine, so the call only forwards to a task. */
  const toRunnable = (tool: Catalog.ResolvedFeature<"tools">): RunnableTool =>
    tool.task === "durable"
      ? {
          ...tool,
          task: undefined,
          replay: false,
          isProxy: true,
          run: (params, ctx) => durableTools.callTool(tool.definition, params, ctx)
        }
      : tool.backendTasks === undefined
        ? tool
        : withTaskRelay(tool)

  /** Wraps `tool` in the `approveTool` hooks. Returns undefined if no hook applies. */
  const getGuardedTool = (tool: Catalog.ResolvedFeature<"tools">, params: Mcp.CallToolParams, caller: Caller) => {
    const { approveTool } = chain
    const { name } = params
    // The target of a proxy tool is approved in a separate request.
    if (approveTool === undefined || catalog.isProxy("tools", name, caller)) return undefined
    // Resolved with the tool, because a reload can rename it before the hook runs.
    const { backend, key = name } = catalog.getOwner("tools", name, caller) ?? {}
    const aliases = catalog.getAliases("tools", name, caller)
    const call = { tool: tool.definition, key, aliases, backend, arguments: params.arguments ?? {} }
    let currentTool = toRunnable(tool)

    // An approval may take minutes. Meanwhile a reload can restart the backend, or withhold the tool.
    const resolveToolAgain = Effect.map(
      ErrorMapping.catchAsMcpError(
        Effect.suspend(() => catalog.resolve("tools", name, caller)),
        "tools/call"
      ),
      (resolvedTool): Verdict => {
        const owner = catalog.getOwner("tools", name, caller)
        // The aliases have the backend's own name, which differs if the routed name now belongs to another tool.
        const isSameTool =
          owner?.backend === backend && Equal.equals(catalog.getAliases("tools", name, caller)?.names, aliases?.names)
        if (resolvedTool === undefined || !isSameTool)
          return { denial: "The tool did not run, because it was removed while the call waited for approval" }
        currentTool = toRunnable(resolvedTool)
        return "once"
      }
    )
    const requestApproval: RoundTrips.Approval = (ctx) =>
      Effect.flatMap(approveTool(call, ctx, server), (verdict) =>
        verdict === "once" ? resolveToolAgain : Effect.succeed(verdict)
      )
    const feature: RunnableTool = {
      ...currentTool,
      run: (toolParams, ctx) => currentTool.run(toolParams, ctx),
      onTask: (result, toolParams, ctx) => currentTool.onTask?.(result, toolParams, ctx) ?? Effect.succeed(result)
    }
    return { feature, approval: requestApproval }
  }

  const applyWrapTool = (tool: RunnableTool): RunnableTool => {
    const { wrapTool } = chain
    if (wrapTool === undefined) return tool
    return {
      ...tool,
      run: (params, ctx) =>
        wrapTool(
          tool.definition,
          Effect.suspend(() => tool.run(params, ctx)),
          ctx,
          server
        )
    }
  }

  const callTool = withParams(Mcp.CallToolParams, (params, request) =>
    Effect.flatMapEager(catalog.resolve("tools", params.name, request.caller), (tool) => {
      if (tool === undefined) return failUnknown("tool", params.name)
      const { mcpHeaders } = request.responseChannel
      const mismatch = mcpHeaders && McpHeaders.checkParams(tool.definition.inputSchema, params.arguments, mcpHeaders)
      if (mismatch !== undefined) return Effect.fail(mismatch)
      const beforeTool = chain.beforeTool(request, tool.definition, server)
      const guardedTool = getGuardedTool(tool, params, request.caller)
      const feature = applyWrapTool(guardedTool?.feature ?? toRunnable(tool))
      // Without a hook, the call allocates no continuation.
      return beforeTool === Effect.void
        ? run(feature, params, request, guardedTool?.approval)
        : Effect.flatMap(beforeTool, () => run(feature, params, request, guardedTool?.approval))
    })
  )

  const getPrompt = withParams(Mcp.GetPromptParams, (params, request) =>
    Effect.flatMap(catalog.resolve("prompts", params.name, request.caller), (prompt) =>
      prompt === undefined ? failUnknown("prompt", params.name) : run(prompt, params, request)
    )
  )

  const readResource = withParams(Mcp.ResourceParams, (params, request) =>
    Effect.flatMap(catalog.resolveUri(params.uri, request.caller), (resource) => {
      if (resource === undefined) return Effect.fail(McpError.resourceNotFound(params.uri))
      const readEffect = run(resource, params, request)
      // A result that depends on input responses must not be cached under the URI.
      if (RoundTrips.isRetry(params))
        return Effect.map(readEffect, (result) => ({ ...result, ttlMs: undefined, cacheScope: undefined }))
      // With visibility rules, a shared cache could serve the result to a denied caller. The default scope is private.
      return chain.hasVisibilityRules
        ? Effect.map(readEffect, (result) => ({ ...result, cacheScope: undefined }))
        : readEffect
    })
  )

  const complete = withParams(
    Mcp.CompleteParams,
    Effect.fnUntraced(function* (params, request) {
      const { ref } = params
      const feature =
        ref.type === "ref/prompt"
          ? yield* catalog.resolve("prompts", ref.name, request.caller)
          : ((yield* catalog.resolve("resourceTemplates", ref.uri, request.caller)) ??
            (yield* catalog.resolve("resources", ref.uri, request.caller)))
      if (feature === undefined)
        return yield* ref.type === "ref/prompt" ? failUnknown("prompt", ref.name) : failUnknown("template", ref.uri)
      return feature.complete === undefined
        ? Completion.toResult([])
        : yield* Effect.catchCause(
            feature.complete(params, RoundTrips.makeInlineContext(request)),
            RoundTrips.getFailureHandler(feature)
          )
    })
  )

  const listen = withParams(
    Mcp.ListenParams,
    Effect.fnUntraced(function* ({ notifications: requestedFilter }, { caller, id, responseChannel }) {
      if (requestedFilter.taskIds !== undefined && !Task.isDeclared(caller.capabilities))
        return yield* makeTasksRequiredError()
      const lists = LIST_NAMES.filter((name) => requestedFilter[`${name}ListChanged`] === true && isAdvertised[name]())
      const uris = [...new Set(isAdvertised.resources() ? requestedFilter.resourceSubscriptions : [])].filter((uri) =>
        catalog.isVisible(caller, "resources", uri)
      )
      yield* Effect.forEach(uris, (uri, count) => listeners.validateSubscription(count, uri))
      // Once the log position is known, no change after the acknowledgement can be missed.
      yield* Effect.ignore(changeLog.position)
      const listener = yield* listeners.open(caller, { lists, uris })

      const _meta = { [Mcp.MetaKey.subscriptionId]: id }
      const grantedFilter = {
        ...Object.fromEntries(lists.map((name) => [`${name}ListChanged`, true])),
        resourceSubscriptions: uris.length > 0 ? uris : undefined
      }
      yield* responseChannel.notify(
        JsonRpc.makeNotification("notifications/subscriptions/acknowledged", { _meta, notifications: grantedFilter })
      )
      yield* listener.relay((message) => responseChannel.notify({ ...message, params: { ...message.params, _meta } }))
      return { _meta }
    }, Effect.scoped)
  )

  const methods = new Map<string, Dispatch>(
    Object.entries({
      initialize: withParams(Mcp.InitializeParams, (_, { caller }) =>
        Effect.map(describeServer(caller), (description) => ({
          protocolVersion: caller.revision.version,
          serverInfo: identity.info,
          ...description
        }))
      ),
      "server/discover": ({ caller }: Request) =>
        Effect.map(describeServer(caller), (description) => ({
          supportedVersions: Revision.versions,
          ...description,
          ...getCacheHint()
        })),
      ping: () => Effect.succeed({}),
      "logging/setLevel": withParams(Mcp.SetLevelParams, ({ level }, request) =>
        // Clients send `logging/setLevel` on connecting, so without a session it is accepted and has no effect.
        Effect.as(request.responseChannel.session?.setLevel(level) ?? Effect.void, {})
      ),
      "tools/list": makeListHandler("tools"),
      "tools/call": callTool,
      "prompts/list": requireCapability("prompts", makeListHandler("prompts")),
      "prompts/get": requireCapability("prompts", getPrompt),
      "resources/list": requireCapability("resources", makeListHandler("resources")),
      "resources/templates/list": requireCapability("resources", makeListHandler("resourceTemplates")),
      "resources/read": requireCapability("resources", readResource),
      "resources/subscribe": requireCapability(
        "resources",
        withParams(Mcp.ResourceParams, ({ uri }, request) =>
          updateSession(request, (session) => session.subscribe(uri))
        )
      ),
      "resources/unsubscribe": requireCapability(
        "resources",
        withParams(Mcp.ResourceParams, ({ uri }, request) =>
          updateSession(request, (session) => session.unsubscribe(uri))
        )
      ),
      "completion/complete": requireCapability("completions", complete),
      "subscriptions/listen": listen
    })
  )

  return (request) => {
    if (Revision.lacksMethod(request.caller.revision, request.method))
      return Effect.fail(McpError.methodNotFound(request.method))
    const handle = methods.get(request.method)
    if (handle === undefined) return extensions.dispatch(request)
    request.responseChannel.begin?.()
    return handle(request)
  }
}
