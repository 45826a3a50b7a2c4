/** Exposes a REST API as MCP tools: one tool for each operation of its Swagger 2.0 or OpenAPI 3 description. */
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Predicate from "effect/Predicate"
import * as Result from "effect/Result"
import type * as Scope from "effect/Scope"
import { makeWatchdog } from "../client/Deadline.ts"
import * as CallerIds from "../config/CallerIds.ts"
import * as OperationFilter from "../config/OperationFilter.ts"
import { forbidden, quoteText } from "../protocol/McpError.ts"
import type * as Provider from "../server/feature/Provider.ts"
import type { Tool } from "../server/feature/Tool.ts"
import * as InputSchema from "./InputSchema.ts"
import * as Description from "./Description.ts"
import * as OpenApiError from "./OpenApiError.ts"
import * as Operation from "./Operation.ts"
import { findOptionError, type Options, resolveLimits, toMap } from "./Options.ts"
import * as SchemaConverter from "./SchemaConverter.ts"
import * as Security from "./Security.ts"
import * as DocumentLoader from "./DocumentLoader.ts"
import { makeDataRedactorCache } from "./ResolvedCredential.ts"
import * as OperationTool from "./OperationTool.ts"
import * as HttpRequester from "./HttpRequester.ts"

export { OpenApiError } from "./OpenApiError.ts"
export type { Credential, Options } from "./Options.ts"

/** A router's backend entry also has `name` and `namespace`, and an operation pattern may use either as a prefix. */
const getNamespaces = (
  options: Options & { readonly name?: string; readonly namespace?: string }
): ReadonlyArray<string> => [options.name, options.namespace].filter(Predicate.isString)

/** Rejects the calls of a caller whose entry in `credentials.callers` has a mistyped id. */
const rejectMistypedCallers = (allTools: ReadonlyArray<Tool>, { credentials }: Options): ReadonlyArray<Tool> => {
  if (credentials?.callers === undefined) return allTools
  const getErrorMessage = CallerIds.makeCredentialsCheck(toMap(credentials.callers))
  return allTools.map((tool) => ({
    ...tool,
    run: (params, ctx) => {
      const message = getErrorMessage(ctx.caller.principal?.id)
      return message === undefined ? tool.run(params, ctx) : Effect.fail(forbidden(message))
    }
  }))
}

const parseBaseUrl = (text: string): Effect.Effect<URL, OpenApiError.OpenApiError> => {
  const url = URL.parse(text)
  if (url === null || !HttpRequester.isHttp(url))
    return Effect.fail(OpenApiError.make("baseUrl must be an http or https URL"))
  return url.username + url.password === ""
    ? Effect.succeed(url)
    : Effect.fail(OpenApiError.make("baseUrl must not contain a password. Use credentials or headers"))
}

/**
 * Loads the description once and returns a tool for each selected operation. An operation that cannot be mapped is
 * skipped with a warning; the effect fails if that leaves no tools. Closing the scope closes the API's connections.
 *
 * @example
 * const tools = yield* OpenApi.tools({ openapi: "./orders.yaml", operations: { include: { tags: ["orders"] } } })
 */
export const tools = Effect.fn("OpenApi.tools")(function* (
  options: Options
): Effect.fn.Return<ReadonlyArray<Tool>, OpenApiError.OpenApiError, Scope.Scope> {
  const optionError = findOptionError(options)
  if (optionError !== undefined) return yield* OpenApiError.make(optionError)
  const limits = resolveLimits(options)
  const baseUrl = options.baseUrl === undefined ? undefined : yield* parseBaseUrl(options.baseUrl)
  const sendRequest = yield* HttpRequester.make
  const loader = yield* DocumentLoader.make(options, sendRequest)
  const displayUrl = DocumentLoader.formatUrl(loader.location)
  const description = yield* Description.load(loader, limits.maxDescriptionBytes).pipe(
    Effect.timeoutOrElse({
      duration: limits.loadTimeout,
      orElse: () => Effect.fail(`loading took longer than timeouts.connect (${Duration.format(limits.loadTimeout)})`)
    }),
    Effect.mapError((reason) => OpenApiError.make(`Cannot read ${displayUrl}: ${reason}`))
  )

  const { entries, unreadable } = Operation.list(description)
  const selection = OperationFilter.make(options.operations ?? {}, {
    namespaces: getNamespaces(options),
    baseUrls: [
      options.baseUrl,
      description.root.basePath,
      ...Description.toArray(description.root.servers).map((server) => Description.toObject(server).url)
    ].filter(Predicate.isString)
  })
  const selectedEntries = entries.filter(
    (entry) => (options.writes === true || Operation.isRead(entry.method)) && selection.isSelected(entry)
  )
  const api: OperationTool.Api = {
    description,
    entries,
    sendRequest,
    limits,
    watchdog: yield* makeWatchdog,
    getDataRedactor: makeDataRedactorCache(),
    baseUrl,
    schemas: SchemaConverter.make(description),
    security: yield* Security.make(description, options),
    encodedSlashes: options.encodedSlashes === true,
    schemaBudgetBytes: InputSchema.getBudget(selectedEntries.length)
  }

  const mappedTools: Array<Tool> = []
  const skippedOperations = [...unreadable]
  for (const entry of selectedEntries) {
    const tool = OpenApiError.tryMapping(() => OperationTool.make(api, entry))
    if (Result.isSuccess(tool)) mappedTools.push(tool.success)
    else skippedOperations.push({ name: entry.name, reason: tool.failure })
  }

  const warnings = skippedOperations.map(({ name, reason }) => `${quoteText(name)} is skipped. ${reason}`)
  if (mappedTools.length === 0 && warnings.length > 0) {
    return yield* OpenApiError.make(`No operation of ${displayUrl} can be used. ${warnings[0]}`)
  }
  if (mappedTools.length === 0) {
    warnings.push(`None of the ${entries.length} operations is exposed. See the options writes and operations`)
  }
  for (const warning of [...warnings, ...selection.findUnmatched(entries)])
    yield* Effect.logWarning(`${displayUrl}: ${warning}`)
  return rejectMistypedCallers(mappedTools, options)
})

/**
 * Returns the result of `tools` as a provider, for a server's `features`.
 *
 * @example
 * const orders = yield* OpenApi.make({ openapi: "./orders.yaml", baseUrl: "https://api.example.com/v1" })
 */
export const make = (options: Options): Effect.Effect<Provider.Provider, OpenApiError.OpenApiError, Scope.Scope> =>
  Effect.map(tools(options), (allTools) => ({
    kind: "provider",
    isStatic: true,
    tools: { list: () => Effect.succeed(allTools) }
  }))
