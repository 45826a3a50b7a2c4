/**
 * The features of all providers as one catalog, which is filtered and paginated for each caller. A derived list or page
 * is cached until a provider returns a different array.
 */
import * as Effect from "effect/Effect"
import * as Result from "effect/Result"
import type { Aliases } from "../../config/LoosePattern.ts"
import { BoundedMap } from "../../internal/BoundedMap.ts"
import * as Ids from "../../internal/Ids.ts"
import * as Memo from "../../internal/Memo.ts"
import * as Codec from "../../protocol/Codec.ts"
import * as Json from "../../protocol/Json.ts"
import type * as Mcp from "../../protocol/Mcp.ts"
import * as McpError from "../../protocol/McpError.ts"
import * as Feature from "../feature/Feature.ts"
import type { Provider, Sources, ToolGroup } from "../feature/Provider.ts"
import type { ToolAdapter, Visibility } from "../Middleware.ts"
import type { Caller, ConnectionInfo } from "../Request.ts"
import type { CatalogView } from "../ServerView.ts"
import * as ErrorMapping from "./ErrorMapping.ts"
import type { MiddlewareChain } from "./MiddlewareChain.ts"

export type ResolvedFeature<K extends Mcp.Kind> = Feature.Feature<K, unknown>

export type FeatureList = ReadonlyArray<Feature.Entry>

export interface Catalog extends CatalogView {
  /** In order of precedence. */
  readonly providers: ReadonlySet<Provider<unknown>>
  /** Returns the providers that serve `caller`. */
  readonly listProviders: (caller: ConnectionInfo) => ReadonlyArray<Provider<unknown>>
  readonly addProvider: (provider: Provider<unknown>) => void
  readonly removeProvider: (provider: Provider<unknown>) => void
  /** Replaces all providers in one synchronous step. */
  readonly replaceProviders: (providers: ReadonlyArray<Provider<unknown>>) => void
  /** Whether any provider's lists may differ between callers. */
  readonly isDynamic: () => boolean
  /** Whether any provider has a source for `kind`. */
  readonly hasKind: (kind: Mcp.Kind) => boolean
  readonly list: (kind: Mcp.Kind, caller: Caller) => Effect.Effect<FeatureList, unknown>
  /** Returns the tools that a search covers, listed or not, before any visibility rule is applied. */
  readonly listToolGroups: (caller: Caller) => Effect.Effect<ReadonlyArray<ToolGroup>, unknown>
  readonly resolve: <K extends Mcp.Kind>(
    kind: K,
    key: string,
    caller: Caller
  ) => Effect.Effect<ResolvedFeature<K> | undefined, unknown>
  /** Returns the resource with `uri`, else the first matching template, else an unlisted resource. */
  readonly resolveUri: (
    uri: string,
    caller: Caller
  ) => Effect.Effect<ResolvedFeature<"resources"> | ResolvedFeature<"resourceTemplates"> | undefined, unknown>
  readonly getInstructions: (caller: Caller) => Effect.Effect<ReadonlyArray<string>, unknown>
  readonly notifySessionEnded: (sessionId: string) => Effect.Effect<void>
  readonly notifyRootsChanged: (sessionId: string) => Effect.Effect<void>
}

/** Maps each key in `list` to the index of the first feature with that key. */
const getKeyIndex = Memo.memoizeWeak((list: FeatureList): ReadonlyMap<string, number> => {
  const index = new Map<string, number>()
  for (const [position, feature] of list.entries()) index.getOrInsert(Feature.getKey(feature), position)
  return index
})

const concatUnique = Memo.memoizeWeak((firstList: FeatureList) =>
  Memo.memoizeWeak((secondList: FeatureList): FeatureList => [
    ...firstList,
    ...secondList.filter((feature) => !getKeyIndex(firstList).has(Feature.getKey(feature)))
  ])
)

const getFilterCache = Memo.memoizeWeak<FeatureList, WeakMap<Visibility, FeatureList>>(() => new WeakMap())

const isTool = (feature: Feature.Entry): feature is Feature.Entry<"tools"> => feature.kind === "tools"

/** Applies a `ToolAdapter` once to each feature and to each list. */
const getAdapterCache = Memo.memoizeWeak((adapt: ToolAdapter) => {
  const adaptFeature = Memo.memoizeWeak((feature: Feature.Entry): Feature.Entry => {
    if (!isTool(feature)) return feature
    const definition = adapt(feature.definition)
    return definition === feature.definition ? feature : { ...feature, definition }
  })
  return { adaptFeature, adaptList: Memo.memoizeWeak((list: FeatureList): FeatureList => list.map(adaptFeature)) }
})

const isServedTo = (provider: Provider<unknown>, caller: ConnectionInfo): boolean =>
  caller.view === undefined || provider.isStatic !== true

const EMPTY_LIST: FeatureList = []

/** Makes a catalog with no providers. `serverName` is a namespace that access rules may use for local names. */
export const make = (chain: Pick<MiddlewareChain, "adaptToolHooks" | "visibility">, serverName: string): Catalog => {
  const providers = new Set<Provider<unknown>>()

  const getOwner: Catalog["getOwner"] = (kind, key, caller) => {
    for (const provider of providers) {
      const owner = provider.owner?.(kind, key, caller)
      if (owner !== undefined) return owner
    }
    return undefined
  }

  const isProxy: Catalog["isProxy"] = (kind, key, caller) => {
    for (const provider of providers) if (provider.isProxy?.(kind, key, caller) === true) return true
    return false
  }

  // A router prefixes local names with `serverName`, and a rule may have been copied from a router's config.
  const serverAliases: Aliases = { names: [], namespaces: [serverName] }
  const addServerName = Memo.memoizeWeak((aliases: Aliases): Aliases => ({
    ...aliases,
    namespaces: [...aliases.namespaces, serverName]
  }))

  const getLocalAliases = (kind: Mcp.Kind, key: string): Aliases | undefined => {
    if (kind !== "tools" && kind !== "prompts") return undefined
    for (const provider of providers) {
      const aliases = provider.getAliases?.(kind, key)
      if (aliases !== undefined) return addServerName(aliases)
    }
    return serverAliases
  }

  const passesFilters = (
    filters: ReadonlyArray<Visibility>,
    caller: ConnectionInfo,
    kind: Mcp.Kind,
    key: string
  ): boolean => {
    if (filters.length === 0) return true
    const owner = getOwner(kind, key, caller)
    const aliases = owner?.aliases ?? getLocalAliases(kind, key)
    for (const filter of filters) {
      const isAllowed =
        filter(kind, owner?.key ?? key, aliases) &&
        (owner?.alternative === undefined || filter(kind, owner.alternative, aliases))
      if (!isAllowed) return isProxy(kind, key, caller)
    }
    return true
  }

  const isVisible: Catalog["isVisible"] = (connectionInfo, kind, key) =>
    passesFilters(chain.visibility(connectionInfo), connectionInfo, kind, key)

  const filterList = (list: FeatureList, visibility: Visibility, caller: ConnectionInfo): FeatureList =>
    getFilterCache(list).getOrInsertComputed(visibility, () =>
      list.filter((feature) => passesFilters([visibility], caller, feature.kind, Feature.getKey(feature)))
    )

  const adaptFeature = <F extends Feature.Entry>(feature: F, caller: ConnectionInfo): F => {
    let adaptedFeature: Feature.Entry = feature
    for (const hook of chain.adaptToolHooks) {
      const adapt = hook(caller)
      if (adapt !== undefined) adaptedFeature = getAdapterCache(adapt).adaptFeature(adaptedFeature)
    }
    // An adapter replaces only the definition, with one of the same kind.
    return adaptedFeature as F
  }

  const adaptList = <F extends Feature.Entry>(list: ReadonlyArray<F>, caller: ConnectionInfo): ReadonlyArray<F> => {
    let adaptedList: FeatureList = list
    for (const hook of chain.adaptToolHooks) {
      const adapt = hook(caller)
      if (adapt !== undefined) adaptedList = getAdapterCache(adapt).adaptList(adaptedList)
    }
    // An adapter replaces only each definition, with one of the same kind.
    return adaptedList as ReadonlyArray<F>
  }

  /** Calls `query` on each provider in order, and returns the first defined result. */
  const findFirst = <A>(
    caller: Caller,
    query: (provider: Provider<unknown>) => Effect.Effect<A | undefined, unknown> | undefined,
    remainingProviders = providers.values()
  ): Effect.Effect<A | undefined, unknown> => {
    for (const provider of remainingProviders) {
      const lookup = isServedTo(provider, caller) ? query(provider) : undefined
      if (lookup === undefined) continue
      return Effect.flatMapEager(lookup, (result) =>
        result === undefined ? findFirst(caller, query, remainingProviders) : Effect.succeed(result)
      )
    }
    return Effect.undefined
  }

  const resolveFeature: Catalog["resolve"] = (kind, key, caller) =>
    // Visibility is checked after the lookup, because a provider may determine the owner of `key` only by resolving it.
    Effect.mapEager(
      findFirst(caller, (provider) => {
        const sources: Sources<unknown> = provider
        const source = sources[kind]
        if (source === undefined) return undefined
        return (
          source.resolve?.(key, caller) ??
          Effect.map(source.list(caller), (list) => list[getKeyIndex(list).get(key) ?? -1])
        )
      }),
      (feature) => (feature !== undefined && isVisible(caller, kind, key) ? adaptFeature(feature, caller) : undefined)
    )

  const matchTemplate = (
    uri: string,
    caller: Caller
  ): Effect.Effect<ResolvedFeature<"resourceTemplates"> | undefined, unknown> =>
    findFirst(caller, ({ resourceTemplates }) =>
      resourceTemplates
        ?.list(caller)
        .pipe(
          Effect.map((list) =>
            list.find(
              (template) =>
                template.matches?.(uri) === true && isVisible(caller, template.kind, template.definition.uriTemplate)
            )
          )
        )
    )

  /** Concatenates the lists of the providers that `isIncluded` accepts. */
  const mergeLists = Effect.fnUntraced(function* <K extends Mcp.Kind>(
    kind: K,
    caller: Caller,
    isIncluded: (provider: Provider<unknown>) => boolean
  ) {
    let mergedList = EMPTY_LIST
    for (const provider of providers) {
      const source = isServedTo(provider, caller) && isIncluded(provider) ? provider[kind] : undefined
      const list: FeatureList = source === undefined ? EMPTY_LIST : yield* source.list(caller)
      if (list.length > 0) mergedList = mergedList.length === 0 ? list : concatUnique(mergedList)(list)
    }
    // Every list came from a source of `kind`.
    return (kind === "tools" ? adaptList(mergedList, caller) : mergedList) as ReadonlyArray<Feature.Entry<K>>
  })

  const listToolGroups = Effect.fnUntraced(function* (caller: Caller) {
    const groups: Array<ToolGroup> = []
    for (const provider of providers) {
      if (provider.tools === undefined || provider.hasMetaTools === true || !isServedTo(provider, caller)) continue
      if (provider.listToolGroups !== undefined) groups.push(...(yield* provider.listToolGroups(caller)))
      else groups.push({ tools: yield* provider.tools.list(caller) })
    }
    return groups.map((group): ToolGroup => ({ ...group, tools: adaptList(group.tools, caller) }))
  })

  const isListed = (provider: Provider<unknown>, caller: Caller): boolean =>
    provider.hasMetaTools === true ||
    !providers.values().some((otherProvider) => otherProvider.unlistsTools?.(provider, caller))

  const makeNotifier =
    (hook: "rootsChanged" | "sessionEnded") =>
    (sessionId: string): Effect.Effect<void> =>
      Effect.forEach([...providers], (provider) => provider[hook]?.(sessionId) ?? Effect.void, { discard: true }).pipe(
        Effect.ignoreCause({ log: true })
      )

  return {
    providers,
    listProviders: (caller) => [...providers].filter((provider) => isServedTo(provider, caller)),
    addProvider: (provider) => void providers.add(provider),
    removeProvider: (provider) => void providers.delete(provider),
    replaceProviders: (replacements) => {
      providers.clear()
      for (const provider of replacements) providers.add(provider)
    },
    getOwner,
    getDefinition: (kind, key, caller) =>
      ErrorMapping.catchAsMcpError(
        Effect.suspend(() => Effect.map(resolveFeature(kind, key, caller), (feature) => feature?.definition)),
        "getDefinition"
      ),
    getAliases: (kind, key, caller) => getOwner(kind, key, caller)?.aliases ?? getLocalAliases(kind, key),
    isProxy,
    isVisible,
    resolve: resolveFeature,
    isDynamic: () => [...providers].some((provider) => provider.isStatic !== true),
    hasKind: (kind) => [...providers].some((provider) => provider[kind] !== undefined),
    list: (kind, caller) =>
      Effect.map(
        mergeLists(kind, caller, (provider) => kind !== "tools" || isListed(provider, caller)),
        (mergedList: FeatureList) =>
          chain.visibility(caller).reduce((list, visibility) => filterList(list, visibility, caller), mergedList)
      ),
    listToolGroups,
    resolveUri: Effect.fnUntraced(function* (uri, caller) {
      const listedResource = yield* resolveFeature("resources", uri, caller)
      if (listedResource !== undefined || !isVisible(caller, "resources", uri)) return listedResource
      return (
        (yield* matchTemplate(uri, caller)) ??
        (yield* findFirst(caller, ({ resolveUnlisted }) => resolveUnlisted?.(uri, caller)))
      )
    }),
    getInstructions: (caller) =>
      Effect.forEach([...providers], (provider) => provider.instructions?.(caller) ?? Effect.undefined).pipe(
        Effect.map((texts) => texts.filter((text) => text !== undefined))
      ),
    notifySessionEnded: makeNotifier("sessionEnded"),
    notifyRootsChanged: makeNotifier("rootsChanged")
  }
}

/** Returns the page of `list` that starts at `cursor`, or the first page. */
export type Pager = (
  kind: Mcp.Kind,
  list: FeatureList,
  cursor: string | undefined,
  caller: Caller,
  hint: Mcp.CacheHint
) => Result.Result<Json.JsonObject, McpError.McpError>

// A page with a cursor is specific to its caller, so one list can have many cached pages.
const MAX_CACHED_PAGES = 256

/**
 * A cursor holds an offset, the key of the preceding item and a digest. The key preserves the position if the list
 * changes between pages. The digest binds the cursor to one list and caller, and needs no secret, because a forged
 * cursor reveals nothing.
 */
const encodeCursor = (kind: Mcp.Kind, caller: Caller, offset: string, key: string): string =>
  `${offset}.${key}.${Ids.computeDigest(JSON.stringify([kind, caller.principal?.id, offset, key]))}`

const decodeCursor = (kind: Mcp.Kind, list: FeatureList, cursor: string, caller: Caller): number | undefined => {
  const [offset = "", key = ""] = cursor.split(".", 2)
  if (!/^[1-9]\d{0,9}$/.test(offset) || cursor !== encodeCursor(kind, caller, offset, key)) return undefined
  const previousIndex = getKeyIndex(list).get(Buffer.from(key, "base64url").toString())
  // If the preceding item was removed, the indexes of the later items have decreased by one.
  return previousIndex === undefined ? Number(offset) - 1 : previousIndex + 1
}

// Half of the default message limit, because a router may add to a page, and one rejected page fails the whole list.
export const MAX_PAGE_BYTES = Codec.defaultLimits.maxMessageBytes / 2

const getDefinitionBytes = Memo.memoizeWeak((definition: object): number =>
  Buffer.byteLength(Json.stringify(definition))
)

/** Returns a `Pager` that builds and encodes each page once per list. */
export const makePager = (pageSize: number): Pager => {
  const getPageEndCache = Memo.memoizeWeak<FeatureList, Map<number, number>>(() => new Map())

  const getPageEnd = (list: FeatureList, start: number): number => {
    const pageEnds = getPageEndCache(list)
    let end = pageEnds.get(start)
    if (end !== undefined) return end
    let pageBytes = 0
    const page = list.slice(start, start + pageSize)
    const overflowIndex = page.findIndex(
      ({ definition }) => (pageBytes += getDefinitionBytes(definition)) > MAX_PAGE_BYTES
    )
    end = start + (overflowIndex === -1 ? pageSize : Math.max(overflowIndex, 1))
    if (start < list.length) pageEnds.set(start, end)
    return end
  }

  const getPageCache = Memo.memoizeWeak<FeatureList, BoundedMap<string, Json.JsonObject>>(
    () => new BoundedMap({ maxEntries: MAX_CACHED_PAGES })
  )

  return (kind, list, cursor, caller, hint) => {
    const start = cursor === undefined ? 0 : decodeCursor(kind, list, cursor, caller)
    if (start === undefined)
      return Result.fail(McpError.invalidParams("Invalid cursor: it was not issued for this list and caller"))
    const end = getPageEnd(list, start)
    const lastFeature = end < list.length ? list[end - 1] : undefined
    const nextCursor =
      lastFeature &&
      encodeCursor(kind, caller, String(end), Buffer.from(Feature.getKey(lastFeature)).toString("base64url"))

    const pages = getPageCache(list)
    const key = `${kind} ${start} ${nextCursor} ${hint.cacheScope}`
    let page = pages.get(key)
    if (page === undefined) {
      page = Codec.markConstant({
        [kind]: list.slice(start, end).map(({ definition }) => definition),
        nextCursor,
        ...hint
      })
      pages.set(key, page)
    }
    return Result.succeed(page)
  }
}
