/** The middleware of the result budget. This module is imported on first use. */
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Predicate from "effect/Predicate"
import type * as Scope from "effect/Scope"
import type * as OptionGroup from "../../config/OptionGroup.ts"
import { READ_RESULT, Results } from "../../config/Results.ts"
import * as Ids from "../../internal/Ids.ts"
import * as Memo from "../../internal/Memo.ts"
import { describeMissingFiles, isBundled } from "../../internal/PackageFiles.ts"
import * as Codec from "../../protocol/Codec.ts"
import type { JsonObject } from "../../protocol/Json.ts"
import type * as Mcp from "../../protocol/Mcp.ts"
import * as Task from "../../protocol/Task.ts"
import { isVisibleToModel } from "../../protocol/ToolVisibility.ts"
import type * as Middleware from "../../server/Middleware.ts"
import type { Caller, ConnectionInfo } from "../../server/Request.ts"
import type { StoreError } from "../../store/StoreError.ts"
import { AddressResolver, getAccount } from "../../server/ClientAddress.ts"
import { GuardError } from "../GuardError.ts"
import { Order } from "../MiddlewareOrder.ts"
import * as OptionParsing from "../OptionParsing.ts"
import * as Preview from "./Preview.ts"
import * as ReadResult from "./ReadResult.ts"
import * as ResultDocument from "./ResultDocument.ts"
import * as ResultStore from "./ResultStore.ts"

/** A middleware that adds `read_result`. */
interface Budget extends Middleware.Middleware {
  readonly provider: NonNullable<Middleware.Middleware["provider"]>
}

/** A running call of a tool that calls other tools, such as `run_code`. */
interface OuterCall {
  /** The tools whose output the outer call's result may contain. */
  readonly toolNames: Set<string>
  isRunning: boolean
}

/** A preview cannot match a tool's `outputSchema`, and clients reject a result that does not. */
const omitOutputSchemas = Memo.memoizeWeak((page: JsonObject): JsonObject => {
  // The page is the result of `tools/list`.
  const tools = page.tools as ReadonlyArray<Mcp.Tool>
  const nextPage = {
    ...page,
    tools: tools.map((tool) => (isVisibleToModel(tool) ? { ...tool, outputSchema: undefined } : tool))
  }
  return Codec.isConstant(page) ? Codec.markConstant(nextPage) : nextPage
})

/** A proxy may also return a request for input, or the task that its target became. */
const isComplete = (result: JsonObject): result is Mcp.CallToolResult =>
  Predicate.isUndefined(result.resultType) || result.resultType === "complete"

/** The result of a task is sent to the client directly, and not through the call that started it. */
const canBecomeTask = ({ capabilities, revision }: Caller): boolean =>
  revision.stateless && Task.isDeclared(capabilities)

/**
 * Makes the middleware. `selectMaxBytes` receives `options.maxBytes`, and returns the budget of `caller`, or
 * undefined for none.
 */
export const make = Effect.fnUntraced(function* (
  options: OptionGroup.Options<typeof Results.fields>,
  selectMaxBytes: (maxBytes: number, caller: ConnectionInfo) => number | undefined = (maxBytes) => maxBytes
): Effect.fn.Return<Budget, GuardError | StoreError, Scope.Scope> {
  // A query runs in a child process, from a file of the package.
  if (isBundled) return yield* new GuardError({ message: describeMissingFiles("The setting results") })
  const settings = yield* OptionParsing.resolve("results", options, Results.fields)
  const resolveAddress = yield* AddressResolver
  const store = yield* ResultStore.make(settings)
  // The key is unique, because a tool may call another server in the same process.
  const CurrentOuterCall = Context.Reference<OuterCall | undefined>(`narrows/ResultBudget/${Ids.generate()}`, {
    defaultValue: () => undefined
  })

  // A REST caller is a program that expects the response of the API description.
  const getMaxBytes = (caller: ConnectionInfo): number | undefined =>
    caller.via === "rest" ? undefined : selectMaxBytes(settings.maxBytes, caller)

  /** An anonymous caller is identified by session. Without a session, only the secrecy of the handle protects the result. */
  const getOwner = (caller: Caller): ResultStore.Owner => {
    const { principal, sessionId, view } = caller
    return {
      id: JSON.stringify(principal === undefined ? { view, sessionId } : { view, principal: principal.id }),
      account: getAccount(caller, resolveAddress)
    }
  }

  const applyBudget = Effect.fnUntraced(function* (
    result: JsonObject,
    toolNames: Iterable<string>,
    caller: Caller,
    maxBytes: number
  ) {
    if (!isComplete(result)) return result
    const json = ResultDocument.serializeOutput(result)
    if (Buffer.byteLength(json) <= maxBytes) return result
    const document = ResultDocument.make(result, json)
    return yield* store.save(getOwner(caller), { toolNames: [...toolNames], document }).pipe(
      Effect.tapError((error) => Effect.logWarning(`Cannot store a result: ${error.message}`)),
      Effect.match({
        onSuccess: (handle) => Preview.makeStored(result, document, maxBytes, handle),
        onFailure: () => Preview.makeUnstored(result, document, maxBytes)
      })
    )
  })

  const wrapTool: Middleware.WrapTool = (tool, run, { caller }, { catalog }) =>
    Effect.flatMap(CurrentOuterCall, (outerCall) => {
      // A nested call returns its whole result, and the budget applies to the result of the outer call.
      outerCall?.toolNames.add(tool.name)
      const isNested = (): boolean => outerCall?.isRunning === true && !canBecomeTask(caller)
      const maxBytes = getMaxBytes(caller)
      if (maxBytes === undefined || !isVisibleToModel(tool)) return run
      const call: OuterCall = { toolNames: new Set([tool.name]), isRunning: true }
      const trackedRun = catalog.isProxy("tools", tool.name, caller)
        ? run.pipe(
            Effect.provideService(CurrentOuterCall, call),
            Effect.ensuring(Effect.sync(() => (call.isRunning = false)))
          )
        : run
      return Effect.flatMap(trackedRun, (result) =>
        isNested() ? Effect.succeed(result) : applyBudget(result, call.toolNames, caller, maxBytes)
      )
    })

  const makeReadResult = yield* ReadResult.make({ store, getOwner, getMaxBytes, queryTimeout: settings.queryTimeout })

  return {
    order: Order.results,
    wrapTool,
    handle: (request, next) =>
      request.method === "tools/list" && getMaxBytes(request.caller) !== undefined
        ? Effect.map(next(request), omitOutputSchemas)
        : next(request),
    provider: ({ catalog }) => {
      const tools = [makeReadResult(catalog)]
      return {
        kind: "provider",
        hasMetaTools: true,
        tools: { list: (caller) => Effect.succeed(getMaxBytes(caller) === undefined ? [] : tools) },
        // The rules of the original tool apply to its result, so an allow list need not name this tool.
        isProxy: (kind, key, caller) => kind === "tools" && key === READ_RESULT && getMaxBytes(caller) !== undefined
      }
    }
  }
})
