/** The `read_result` tool, which returns a page, the matches of a search or a query's output from a stored result. */
import * as Effect from "effect/Effect"
import * as Schema from "effect/Schema"
import type * as Scope from "effect/Scope"
import { READ_RESULT } from "../../config/Results.ts"
import type * as Mcp from "../../protocol/Mcp.ts"
import * as McpError from "../../protocol/McpError.ts"
import { makeToolError } from "../../protocol/ResultAdapter.ts"
import { result } from "../../server/feature/HandlerResult.ts"
import * as Tool from "../../server/feature/Tool.ts"
import type { Caller } from "../../server/Request.ts"
import type { CatalogView } from "../../server/ServerView.ts"
import * as Excerpts from "./Excerpts.ts"
import { ENVELOPE_BYTES } from "./Preview.ts"
import * as Query from "./Query.ts"
import type { Owner, ResultStore } from "./ResultStore.ts"

/** An upper bound on the size of an excerpt's notice. */
const NOTICE_BYTES = 100

/** The timeout of a query's first attempt. A query that exceeds it runs again in the queue of slow queries. */
const FIRST_ATTEMPT_TIMEOUT_MS = 250

const makeIntegerField = (minimum: number, description: string) =>
  Schema.optionalKey(Schema.Int.check(Schema.isGreaterThanOrEqualTo(minimum)).annotate({ description }))

const makeStringField = (maxLength: number, description: string) =>
  Schema.optionalKey(Schema.String.check(Schema.isMaxLength(maxLength)).annotate({ description }))

const Input = Schema.Struct({
  handle: Schema.String,
  query: makeStringField(2000, "JMESPath, such as items[?total > `5`].id"),
  search: makeStringField(200, "Literal text to find, in any letter case"),
  offset: makeIntegerField(0, "The character to start at"),
  length: makeIntegerField(1, "The most characters to return"),
  raw: Schema.optionalKey(Schema.Boolean.annotate({ description: "Reads the MCP result's JSON, with binary blocks" }))
})
type Input = typeof Input.Type

export interface Dependencies {
  readonly store: ResultStore
  readonly queryTimeout: number
  readonly getOwner: (caller: Caller) => Owner
  readonly getMaxBytes: (caller: Caller) => number | undefined
}

const UNKNOWN_HANDLE = makeToolError(
  "No stored result has this handle. It may have expired or been evicted, or you may no longer use its tool. " +
    "The call that produced it did run, so repeat that call only if it changes nothing"
)

const NOT_JSON = makeToolError("The result is not JSON, so it has no data to query. Use search or offset")

/** Models send an empty string for a parameter that they do not use, so an empty `search` is absent. */
const selectExcerpt = (
  text: string,
  { length = Infinity, offset = 0, search }: Input,
  maxBytes: number
): Mcp.CallToolResult => {
  if (offset > text.length) return makeToolError(`The offset ${offset} is past the end, at ${text.length} characters`)
  const excerpt = search
    ? Excerpts.findMatches(text, search, offset, maxBytes)
    : Excerpts.readPage(text, offset, length, maxBytes)
  return { content: [excerpt.text, excerpt.notice].filter(Boolean).map((part) => ({ type: "text", text: part })) }
}

/** Returns a function that makes the tool for the server with `catalog`. */
export const make = Effect.fnUntraced(function* ({
  getMaxBytes,
  getOwner,
  queryTimeout,
  store
}: Dependencies): Effect.fn.Return<(catalog: CatalogView) => Tool.Tool, never, Scope.Scope> {
  const timeoutError = makeToolError(`The query failed. It exceeded results.queryTimeout (${queryTimeout} ms)`)
  const evaluateQuery = yield* Query.makeEvaluator
  const enqueueFirstAttempt = yield* Query.makeQueue
  const enqueueSlowQuery = yield* Query.makeQueue

  const readResult = Effect.fnUntraced(function* (
    input: Input,
    caller: Caller,
    catalog: CatalogView,
    timeoutMs: number
  ) {
    const storedResult = yield* store.load(getOwner(caller), input.handle).pipe(
      Effect.tapError((error) => Effect.logWarning(`Cannot read a stored result: ${error.message}`)),
      Effect.mapError(() => McpError.unavailable("The store of results is unavailable"))
    )
    if (storedResult === undefined) return UNKNOWN_HANDLE
    // The rules in effect now apply, not those at the time of the call.
    const tools = yield* Effect.forEach(storedResult.toolNames, (name) => catalog.getDefinition("tools", name, caller))
    if (tools.includes(undefined)) return UNKNOWN_HANDLE

    const { data, json, text } = storedResult.document
    const maxBytes = (getMaxBytes(caller) ?? Infinity) - ENVELOPE_BYTES - NOTICE_BYTES
    if (!input.query) return selectExcerpt(input.raw ? json : text, input, maxBytes)
    const queriedJson = input.raw ? json : data
    if (queriedJson === undefined) return NOT_JSON
    const response = yield* evaluateQuery(queriedJson, input.query, timeoutMs)
    if (response.isTimeout) return timeoutError
    return response.isError
      ? makeToolError(Excerpts.truncateText(`The query failed. ${response.text}`, Math.min(maxBytes, 1000)))
      : selectExcerpt(response.text, input, maxBytes)
  })

  /** The result is loaded after each wait, so a queued query holds no copy of it. */
  const queryResult = Effect.fnUntraced(function* (input: Input, caller: Caller, catalog: CatalogView) {
    const { account } = getOwner(caller)
    const timeoutMs = Math.min(FIRST_ATTEMPT_TIMEOUT_MS, queryTimeout)
    const firstResult = yield* enqueueFirstAttempt(account, readResult(input, caller, catalog, timeoutMs))
    if (firstResult !== timeoutError || timeoutMs === queryTimeout) return firstResult
    return yield* enqueueSlowQuery(account, readResult(input, caller, catalog, queryTimeout))
  })

  return (catalog) =>
    Tool.make(
      READ_RESULT,
      {
        description: "Reads a result that was too large to return. Prefer query or search to reading every page.",
        input: Input,
        annotations: { readOnlyHint: true, openWorldHint: false }
      },
      (input, { caller }) =>
        Effect.map(
          input.query ? queryResult(input, caller, catalog) : readResult(input, caller, catalog, queryTimeout),
          result
        )
    )
})
