/** The cacheable requests: the paginated lists and `resources/read`. */
import * as Effect from "effect/Effect"
import * as Predicate from "effect/Predicate"
import * as Result from "effect/Result"
import * as Schema from "effect/Schema"
import * as TimeSlice from "../internal/TimeSlice.ts"
import type { Validate } from "../protocol/SchemaValidation.ts"
import * as Json from "../protocol/Json.ts"
import * as Mcp from "../protocol/Mcp.ts"
import { Code, quoteText } from "../protocol/McpError.ts"
import * as McpHeaders from "../protocol/McpHeaders.ts"
import * as Skill from "../protocol/Skill.ts"
import type { Cache } from "./Cache.ts"
import type { CallOptions, RunRequest } from "./Call.ts"
import type { ErrorFactory, ClientError } from "./ClientError.ts"
import * as Validation from "./Validation.ts"
import * as Repair from "./Repair.ts"
import * as Results from "./Results.ts"

/** The options of a cacheable request. */
export interface ReadOptions extends CallOptions {
  /** Bypasses the cache. @default false */
  readonly fresh?: boolean | undefined
}

/** The options of a whole list. */
export interface ListOptions extends ReadOptions {
  /** The items of an earlier list, by name or URI. An item that has not changed is returned as the same object. */
  readonly previousItems?: ReadonlyMap<string, unknown> | undefined
}

/** The items of a list, with the server's cache hints. */
export interface Listing<A> {
  /** The items of all pages. */
  readonly items: ReadonlyArray<A>
  /** The remaining time for which the items may be cached. */
  readonly ttlMs: number
  /** `public` if the items are the same for every caller. */
  readonly cacheScope: "private" | "public"
}

/** One page of a list. */
export interface Page<A> extends Listing<A> {
  /** The cursor of the next page, or undefined on the last page. The empty string is a valid cursor. */
  readonly nextCursor: string | undefined
}

type RequestEffect<A> = Effect.Effect<A, ClientError>

interface ItemByKind extends Mcp.Listed {
  readonly skills: Skill.Skill
}

type Kind = keyof ItemByKind

const listMethod: Readonly<Record<Kind, string>> = { ...Mcp.listMethod, skills: "skills/list" }

const getKey: { readonly [K in Kind]: (item: ItemByKind[K]) => string } = { ...Mcp.getKey, skills: ({ uri }) => uri }

export interface Lists {
  readonly fetchPage: <K extends Kind>(
    kind: K,
    cursor?: string,
    options?: ReadOptions
  ) => RequestEffect<Page<ItemByKind[K]>>
  readonly list: <K extends Kind>(kind: K, options?: ListOptions) => RequestEffect<Listing<ItemByKind[K]>>
  readonly readResource: (uri: string, options?: ReadOptions) => RequestEffect<Mcp.ReadResourceResult>
}

export interface Options {
  readonly request: RunRequest
  readonly cache: Cache
  readonly makeError: ErrorFactory
  /** Whether calls send header parameters, in which case a tool with an invalid header annotation cannot be called. */
  readonly sendsHeaderParams: () => boolean
  /** Called with the tools of a page (`some`), and with those of a complete list (`all`). */
  readonly onTools: (tools: ReadonlyArray<Mcp.Tool>, extent: "all" | "some") => void
}

const MAX_PAGES = 10_000
const MAX_LIST_CHARS = 64 * 1024 * 1024
// The cost of validating and retaining a list depends on its number of JSON values, and 16 MiB can contain millions.
const MAX_LIST_VALUES = 2_000_000
const MAX_MALFORMED_ITEMS = 10_000

const countValues = (value: unknown): number => {
  let valueCount = 1
  if (Array.isArray(value)) for (const child of value) valueCount += countValues(child)
  else if (Predicate.isObject(value)) for (const key in value) valueCount += countValues(value[key])
  return valueCount
}

/** Compares two parsed JSON values, including their key order, without the prototype and cycle checks of `isDeepStrictEqual`. */
const isSameJson = <A>(left: A, right: unknown): right is A => {
  if (Array.isArray(left))
    return (
      Array.isArray(right) &&
      left.length === right.length &&
      left.every((child, index) => isSameJson(child, right[index]))
    )
  if (!Predicate.isObject(left) || !Predicate.isObject(right)) return left === right
  const rightKeys = Object.keys(right)
  let keyCount = 0
  for (const key in left) if (key !== rightKeys[keyCount++] || !isSameJson(left[key], right[key])) return false
  return keyCount === rightKeys.length
}

/** What the pages of one listing share. */
interface ListingState {
  readonly previousItems: ListOptions["previousItems"]
  valueCount: number
}

const getQuotedName = (item: unknown): string | undefined =>
  Predicate.isObject(item) && Predicate.isString(item.name) ? quoteText(item.name) : undefined

/** Returns `[]` if `result` encodes an empty list of `kind` in another form, such as `null`. */
const getRepairedItems = (kind: Kind, result: Json.JsonObject): unknown => {
  const repairedResult = Repair.repairValue(Schema.Struct({ [kind]: Schema.Array(Schema.Unknown) }).ast, result)
  return Predicate.isObject(repairedResult) ? repairedResult[kind] : undefined
}

const checkTool = Validation.makeLenientCheck(Mcp.Tool)
const checkReadResult = Validation.makeLenientCheck(Mcp.ReadResourceResult)

export const make = ({ cache, makeError, sendsHeaderParams, onTools, request }: Options): Lists => {
  const validatorsByKind: { readonly [K in Kind]: Validate<ItemByKind[K]> } = {
    tools: (item) =>
      Result.flatMap(checkTool(item), (tool) =>
        sendsHeaderParams() ? Result.map(McpHeaders.getParams(tool.inputSchema), () => tool) : Result.succeed(tool)
      ),
    prompts: Validation.makeLenientCheck(Mcp.Prompt),
    resources: Validation.makeLenientCheck(Mcp.Resource),
    resourceTemplates: Validation.makeLenientCheck(Mcp.ResourceTemplate),
    skills: Validation.makeLenientCheck(Skill.Skill)
  }

  const observers: {
    readonly [K in Kind]?: (items: ReadonlyArray<ItemByKind[K]>, extent: "all" | "some") => void
  } = {
    tools: onTools
  }

  const requestCached = <A>(
    method: string,
    key: string | undefined,
    params: Json.JsonObject | undefined,
    options: ReadOptions | undefined,
    readResult: (result: Json.JsonObject, makeEndpointError: ErrorFactory) => RequestEffect<A>
  ): RequestEffect<A> =>
    Effect.suspend(() => {
      // `_meta` and `capabilities` may change the result, and are not part of the cache key.
      const isCacheable = options?.meta === undefined && options?.capabilities === undefined
      const cachedResult = isCacheable && options?.fresh !== true ? cache.get(method, key) : undefined
      if (cachedResult !== undefined) return readResult(cachedResult, makeError)
      const storeResult = cache.prepareStore(method, key)
      return request(method, params, options, (result, call) =>
        Effect.tap(readResult(result, call.makeError), () =>
          // A result that followed input requests depends on their responses.
          Effect.sync(() => isCacheable && !call.mayHaveRun && storeResult(result))
        )
      )
    })

  const requestPage = <K extends Kind>(
    kind: K,
    cursor: string | undefined,
    options: ReadOptions | undefined,
    state: ListingState
  ): RequestEffect<Page<ItemByKind[K]>> =>
    requestCached(
      listMethod[kind],
      cursor,
      cursor === undefined ? undefined : { cursor },
      options,
      Effect.fnUntraced(function* (result: Json.JsonObject, makeEndpointError: ErrorFactory) {
        const { cacheScope, nextCursor, ttlMs } = result
        const rawItems = Array.isArray(result[kind]) ? result[kind] : getRepairedItems(kind, result)
        if (!Array.isArray(rawItems))
          return yield* Results.makeInvalidResultError(makeEndpointError, result, `"${kind}" is not a list`)
        if (Predicate.isNotNullish(nextCursor) && !Predicate.isString(nextCursor)) {
          return yield* Results.makeInvalidResultError(makeEndpointError, result, '"nextCursor" is not a string')
        }
        const items: Array<ItemByKind[K]> = []
        let firstIssue: string | undefined
        let malformedCount = 0
        yield* TimeSlice.forEach(rawItems.entries(), ([index, item]) => {
          state.valueCount += countValues(item)
          if (state.valueCount > MAX_LIST_VALUES || malformedCount > MAX_MALFORMED_ITEMS) return
          const validation = validatorsByKind[kind](item)
          if (Result.isFailure(validation)) {
            malformedCount++
            firstIssue ??= `${getQuotedName(item) ?? `item ${index}`}: ${validation.failure}`
            return
          }
          const previousItem = state.previousItems?.get(getKey[kind](validation.success))
          items.push(isSameJson(validation.success, previousItem) ? previousItem : validation.success)
        })
        if (state.valueCount > MAX_LIST_VALUES)
          return yield* makeError(
            "InvalidResponse",
            "answered",
            `The list of ${kind} exceeds ${MAX_LIST_VALUES} values`
          )
        if (malformedCount > MAX_MALFORMED_ITEMS) {
          const detail = `The list has over ${MAX_MALFORMED_ITEMS} malformed ${kind}`
          return yield* makeEndpointError("InvalidResponse", "answered", detail)
        }
        if (firstIssue !== undefined) {
          const detail = `Omitted ${malformedCount} of the ${kind}, first ${firstIssue}`
          yield* Effect.logWarning(makeEndpointError("InvalidResponse", "answered", detail).message)
        }
        return {
          items,
          nextCursor: nextCursor ?? undefined,
          ttlMs: Predicate.isNumber(ttlMs) ? Math.max(0, ttlMs) : 0,
          cacheScope: cacheScope === "public" ? ("public" as const) : ("private" as const)
        }
      })
    )

  const observePage = <K extends Kind>(kind: K, { items }: Page<ItemByKind[K]>): Effect.Effect<void> =>
    TimeSlice.forEach(items, (item) => observers[kind]?.([item], "some"))

  const fetchAllPages = Effect.fnUntraced(function* <K extends Kind>(
    kind: K,
    { previousItems, ...options }: ListOptions = {}
  ) {
    const state = { previousItems, valueCount: 0 }
    const items = new Map<string, ItemByKind[K]>()
    const seenCursors = new Set<string>()
    let prefer = options.prefer
    let ttlMs = Infinity
    let cacheScope: Listing<unknown>["cacheScope"] = "public"
    let charCount = 0
    // A cursor may be valid only on the replica that issued it.
    const onEndpoint = (id: string): void => {
      prefer = id
      options.onEndpoint?.(id)
    }
    for (let cursor: string | undefined; ;) {
      const currentPage: Page<ItemByKind[K]> = yield* requestPage(
        kind,
        cursor,
        { ...options, prefer, onEndpoint },
        state
      )
      for (const item of currentPage.items) if (!items.has(getKey[kind](item))) items.set(getKey[kind](item), item)
      ttlMs = Math.min(ttlMs, currentPage.ttlMs)
      if (currentPage.cacheScope === "private") cacheScope = "private"
      cursor = currentPage.nextCursor
      if (cursor === undefined || seenCursors.has(cursor)) {
        const allItems = [...items.values()]
        observers[kind]?.(allItems, "all")
        return { items: allItems, ttlMs, cacheScope }
      }
      yield* observePage(kind, currentPage)
      seenCursors.add(cursor)
      charCount += Json.stringify(currentPage).length
      if (seenCursors.size >= MAX_PAGES || charCount > MAX_LIST_CHARS) {
        return yield* makeError(
          "InvalidResponse",
          "answered",
          `The list of ${kind} exceeds ${MAX_PAGES} pages or 64 MiB`
        )
      }
    }
  })

  return {
    fetchPage: (kind, cursor, options) =>
      Effect.suspend(() => requestPage(kind, cursor, options, { previousItems: undefined, valueCount: 0 })).pipe(
        Effect.tap((page) => observePage(kind, page))
      ),
    // A rejected cursor is stale, and so are the cached pages before it.
    list: (kind, options) =>
      Effect.catchIf(
        fetchAllPages(kind, options),
        (error) => error.code === Code.InvalidParams,
        () => fetchAllPages(kind, { ...options, fresh: true })
      ),
    readResource: (uri, options) =>
      requestCached("resources/read", uri, { uri }, options, (result, makeEndpointError) =>
        Results.validateResult(checkReadResult, result, makeEndpointError)
      )
  }
}
