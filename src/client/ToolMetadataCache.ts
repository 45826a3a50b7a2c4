/** Caches tool definitions, for header parameters, task support, retries and output validation. */
import * as Effect from "effect/Effect"
import * as Fiber from "effect/Fiber"
import * as FiberSet from "effect/FiberSet"
import * as Result from "effect/Result"
import type * as Scope from "effect/Scope"
import { BoundedMap } from "../internal/BoundedMap.ts"
import type { JsonObject } from "../protocol/Json.ts"
import type * as Mcp from "../protocol/Mcp.ts"
import { Code, quoteText } from "../protocol/McpError.ts"
import * as McpHeaders from "../protocol/McpHeaders.ts"
import type { ValidationResult } from "../protocol/SandboxedValidator.ts"
import { type Send, withRecovery } from "./Call.ts"
import { type ErrorFactory, type ClientError, getHttpStatus } from "./ClientError.ts"
import type { Settings } from "./connection/Channel.ts"
import * as LegacyTasks from "./connection/LegacyTasks.ts"
import { estimateBytes } from "./MessageQueues.ts"
import * as Validation from "./Validation.ts"
import * as Results from "./Results.ts"

export interface ToolMetadataCache {
  readonly store: (tools: ReadonlyArray<Mcp.Tool>, extent: "all" | "some") => void
  readonly invalidate: () => void
  readonly getParamHeaders: Settings["getParamHeaders"]
  readonly requiresTask: (params: JsonObject | undefined) => Effect.Effect<boolean>
  readonly isRepeatable: (params: JsonObject | undefined) => Effect.Effect<boolean>
  /** After a header mismatch, which means that the tool changed and the call did not run, relists and retries once. */
  readonly refreshOnMismatch: (send: Send) => Send
  /** Validates `result` against the tool's `outputSchema`, if the tool has been listed. */
  readonly validateOutput: (
    name: string,
    result: Mcp.CallToolResult,
    makeError: ErrorFactory
  ) => Effect.Effect<Mcp.CallToolResult, ClientError>
}

/** How long a result waits for its tool to be listed again, before the previous `outputSchema` is used. */
const RELIST_TIMEOUT = "1 second"

/** Limits the definitions that single pages add. A complete listing has a separate limit. */
const MAX_PAGED_BYTES = 64 * 1024 * 1024

const getParamHeaders = (
  tool: Mcp.Tool | undefined,
  params: JsonObject | undefined
): Record<string, string> | undefined => {
  const headerParams = tool && Result.getOrUndefined(McpHeaders.getParams(tool.inputSchema))
  return headerParams?.length ? McpHeaders.encodeParams(headerParams, params?.arguments) : undefined
}

/** `fetchTools` must list the tools without the cache, and pass them to `store`. */
export const make = Effect.fnUntraced(function* (
  fetchTools: Effect.Effect<unknown, ClientError>
): Effect.fn.Return<ToolMetadataCache, never, Scope.Scope> {
  const fork = yield* FiberSet.makeRuntime<never, void, never>()
  let definitions = new Map<unknown, Mcp.Tool>()
  /** Survives `invalidate`, so that results are validated until the next listing. */
  const outputSchemas = new Map<string, Mcp.Tool["outputSchema"]>()
  let hasListed = false
  let listingFiber: Fiber.Fiber<void> | undefined

  /** The names of the definitions that came from single pages. */
  const pagedNames = new BoundedMap<string, undefined>({
    maxBytes: MAX_PAGED_BYTES,
    onEvict: (_, name) => {
      definitions.delete(name)
      outputSchemas.delete(name)
      hasListed = false
    }
  })

  // A server that cannot list its tools may still run them, so a failed listing is ignored.
  const refreshTools = Effect.suspend(() => {
    if (listingFiber === undefined || listingFiber.pollUnsafe() !== undefined) {
      listingFiber = fork(Effect.map(Effect.ignore(fetchTools), () => void (hasListed = true)))
    }
    return Fiber.await(listingFiber)
  })

  /** Applies `read` to the tool that a `tools/call` names. Lists the tools first, unless a listing was attempted. */
  const withTool =
    <A>(readTool: (tool: Mcp.Tool | undefined, params: JsonObject | undefined) => A) =>
    (params: JsonObject | undefined): Effect.Effect<A> =>
      hasListed || definitions.has(params?.name)
        ? Effect.succeed(readTool(definitions.get(params?.name), params))
        : Effect.map(refreshTools, () => readTool(definitions.get(params?.name), params))

  const checkOutput = (
    name: string,
    { isError, structuredContent }: Mcp.CallToolResult
  ): ValidationResult | undefined => {
    const schema = outputSchemas.get(name)
    if (schema === undefined || isError === true) return undefined
    return structuredContent === undefined
      ? { _tag: "Mismatch", message: "there is no structuredContent" }
      : Validation.validateJson(schema, structuredContent)
  }

  const validateOutput = (
    name: string,
    result: Mcp.CallToolResult,
    makeError: ErrorFactory,
    isFresh = false
  ): ReturnType<ToolMetadataCache["validateOutput"]> => {
    const validation = checkOutput(name, result)
    if (validation === undefined || validation._tag === "Valid") return Effect.succeed(result)
    const schemaLabel = `the outputSchema of ${quoteText(name)}`
    if (validation._tag === "TimedOut") {
      const reason = `validation against ${schemaLabel} exceeded the CPU limit (${Validation.MAX_CHECK_MS} ms, plus that for each MB)`
      return Effect.fail(Results.makeInvalidResultError(makeError, result, reason))
    }
    // The tool may have changed since it was listed.
    if (validation._tag === "Mismatch" && !isFresh)
      return Effect.flatMap(refreshTools, () => validateOutput(name, result, makeError, true))
    const errorDescription =
      validation._tag === "Mismatch" ? `it does not match ${schemaLabel}` : `${schemaLabel} cannot be used`
    return Effect.fail(Results.makeInvalidResultError(makeError, result, `${errorDescription} (${validation.message})`))
  }

  return {
    store: (tools, extent) => {
      if (extent === "all") {
        definitions = new Map()
        outputSchemas.clear()
        pagedNames.clear()
        hasListed = true
      }
      for (const tool of tools) {
        definitions.set(tool.name, tool)
        outputSchemas.set(tool.name, tool.outputSchema)
        if (extent === "some") pagedNames.set(tool.name, undefined, estimateBytes(tool))
      }
    },
    invalidate: () => {
      definitions = new Map()
      hasListed = false
    },
    getParamHeaders: withTool(getParamHeaders),
    requiresTask: withTool(LegacyTasks.isRequiredByTool),
    isRepeatable: (params) =>
      Effect.map(definitions.has(params?.name) ? Effect.void : refreshTools, () => {
        const hints = definitions.get(params?.name)?.annotations
        return hints?.readOnlyHint === true || hints?.idempotentHint === true
      }),
    refreshOnMismatch: (send) =>
      withRecovery(send, (error, method, params, call) =>
        // With any other status, the mismatch is an error that the tool received and forwarded.
        method === "tools/call" && error.code === Code.HeaderMismatch && getHttpStatus(error) === 400
          ? Effect.flatMap(refreshTools, () => send(method, params, call))
          : Effect.fail(error)
      ),
    validateOutput: (name, result, makeError) =>
      hasListed || definitions.has(name) || !outputSchemas.has(name)
        ? validateOutput(name, result, makeError)
        : Effect.flatMap(Effect.timeoutOption(refreshTools, RELIST_TIMEOUT), () =>
            validateOutput(name, result, makeError, true)
          )
  }
})
