/**
 * Applies `include`, `exclude` and `rename` to the backends' lists, and assigns each item's exposed key and aliases.
 */
import * as Arr from "effect/Array"
import type { Predicate } from "effect/Predicate"
import { CONNECT_TOOL_NAME } from "../config/Accounts.ts"
import type { Backend } from "../config/Backend.ts"
import type { Aliases } from "../config/LoosePattern.ts"
import * as Rules from "../guard/Rules.ts"
import * as Glob from "../internal/Glob.ts"
import * as Memo from "../internal/Memo.ts"
import * as Mcp from "../protocol/Mcp.ts"
import type { Owner } from "../server/feature/Provider.ts"
import type { InventoryItem } from "../server/Middleware.ts"
import * as Naming from "./Naming.ts"
import type * as RunningBackend from "./RunningBackend.ts"
import { isKnown, kinds, type Lists } from "./UpstreamCatalog.ts"
import * as UriNamespacing from "./UriNamespacing.ts"

/** Returns the prefixes that a pattern may put before the backend's local names. */
export const getNamespaces = Memo.memoizeWeak(({ name, namespace }: Backend): ReadonlyArray<string> => [
  namespace,
  name
])

/** Returns the key of `filters` that applies to `kind`. Templates share the filter of resources. */
export const getFilterKind = (kind: Mcp.Kind): keyof Backend["filters"] =>
  kind === "resourceTemplates" ? "resources" : kind

/** Returns a lookup of the aliases that `exclude` is matched against. `keys` is the backend's whole list of `kind`. */
export const makeAliasLookup = (
  backend: Backend,
  kind: Mcp.Kind,
  keys: ReadonlyArray<string>
): ((key: string) => Aliases) => {
  const defaultAliases: Aliases = { names: [], namespaces: getNamespaces(backend) }
  return (key) => {
    const newName = kind === "tools" ? backend.rename.get(key) : undefined
    // With `rename: { search_v2: search }`, `exclude: [search]` refers to the tool that the backend calls `search`.
    return newName === undefined || keys.includes(newName) ? defaultAliases : { ...defaultAliases, names: [newName] }
  }
}

/** Returns a predicate for the keys that the backend's filters expose. `keys` is the backend's whole list of `kind`. */
export const compileFilter = (backend: Backend, kind: Mcp.Kind, keys: ReadonlyArray<string>): Predicate<string> => {
  const { exclude = [], include = ["*"] } = backend.filters[getFilterKind(kind)]
  // Without the connect tool, a caller could list none of the included tools.
  const hasConnectTool = kind === "tools" && backend.credentials.user !== undefined
  const isIncluded = Glob.compilePatterns(hasConnectTool ? [...include, CONNECT_TOOL_NAME] : include)
  const isExcluded = Rules.compileRestriction(exclude)
  const getAliases = makeAliasLookup(backend, kind, keys)
  return (key) => isIncluded(key) && !isExcluded(kind, key, getAliases(key))
}

/** A tool, prompt, resource or template that a backend lists and its filters expose. */
interface Item<K extends Mcp.Kind> {
  readonly backend: Backend
  readonly definition: Mcp.Listed[K]
  /** The item's key in the single-backend view. */
  readonly name: string
  /** The item's unprefixed keys: `name` and, for a renamed tool, the original name. */
  readonly localNames: ReadonlyArray<string>
}

export type KeyedItem<K extends Mcp.Kind> = Item<K> & { readonly key: string; readonly owner: Owner }

/** Returns whether items of `kind` are identified by name, as opposed to by URI. */
export const isNamed = (kind: Mcp.Kind): boolean => kind === "tools" || kind === "prompts"

/** Returns whether a definition from a list of `kind` is a tool. */
export const isTool = (kind: Mcp.Kind, _definition: Mcp.Listed[Mcp.Kind]): _definition is Mcp.Tool => kind === "tools"

const filterItems = <K extends Mcp.Kind>(kind: K, backend: Backend, list: Lists[K]): ReadonlyArray<Item<K>> => {
  if (list.length === 0) return []
  const isExposed = compileFilter(
    backend,
    kind,
    list.map((definition) => Mcp.getKey[kind](definition))
  )
  const newNames = new Set(backend.rename.values())
  return list.flatMap((definition) => {
    const key = Mcp.getKey[kind](definition)
    const name = (kind === "tools" ? backend.rename.get(key) : undefined) ?? key
    // If another tool was renamed to `key`, a rule for `key` refers to that tool.
    const localNames = name === key || newNames.has(key) ? [name] : [name, key]
    return isExposed(key) ? [{ backend, definition, name, localNames }] : []
  })
}

/** Returns a function that builds an item's aliases from its backend and its unprefixed names. */
export const makeAliasFactory = (
  backends: ReadonlyArray<Backend>,
  rules: Naming.Rules
): ((backend: Backend, names: ReadonlyArray<string>) => Aliases) => {
  const prefixes = backends.map(({ namespace }) => Naming.getPrefix(namespace, rules)).filter((prefix) => prefix !== "")
  const getOtherPrefixes = Memo.memoizeWeak((backend: Backend) =>
    prefixes.filter((prefix) => !Naming.getPrefix(backend.namespace, rules).startsWith(prefix))
  )
  return (backend, names) => ({
    names,
    namespaces: getNamespaces(backend),
    otherPrefixes: getOtherPrefixes(backend)
  })
}

/** Filters `lists` and assigns the exposed keys. `lists` has one list for each of `backends`, in the same order. */
export const exposeItems = <K extends Mcp.Kind>(
  kind: K,
  backends: ReadonlyArray<Backend>,
  lists: ReadonlyArray<Lists[K]>,
  rules: Naming.Rules
): ReadonlyArray<KeyedItem<K>> => {
  const uris = UriNamespacing.make(backends)
  const makeAliases = makeAliasFactory(backends, rules)
  const sources = Arr.zip(backends, lists)
  const items = sources.flatMap(([backend, list]) => filterItems(kind, backend, list))
  const listStates = sources.map(([backend, list]) => ({ backend, isKnown: isKnown(list) }))
  const names = isNamed(kind) ? Naming.assignProvisionalNames(items, listStates, rules) : []
  return items.map((item, index) => {
    const backend = item.backend.name
    const { key, canonicalKey = key } = names[index] ?? { key: uris.toExposedUri(backend)(item.name) }
    const aliases = makeAliases(item.backend, item.localNames)
    return {
      ...item,
      key,
      owner: { backend, key: canonicalKey, alternative: key === canonicalKey ? undefined : key, aliases }
    }
  })
}

/** Lists the items exposed under the shared credentials, with the keys that rules are matched against. */
export const listInventory = (
  runningBackends: ReadonlyArray<RunningBackend.RunningBackend>,
  rules: Naming.Rules
): ReadonlyArray<InventoryItem> =>
  kinds.flatMap((kind) => {
    const backends = runningBackends.map(({ backend }) => backend)
    const lists = runningBackends.map(({ sharedUpstream }) => sharedUpstream.catalog.getState().lists[kind])
    return exposeItems(kind, backends, lists, rules).map(({ definition, owner: { aliases, key } }) => ({
      kind,
      key,
      aliases,
      tool: isTool(kind, definition) ? definition : undefined
    }))
  })
