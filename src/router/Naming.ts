/** Assigns the exposed names of tools and prompts: prefixed, sanitized and unique. */
import type { Backend } from "../config/Backend.ts"
import * as Memo from "../internal/Memo.ts"
import * as UniqueNames from "../protocol/UniqueNames.ts"

export interface Rules {
  readonly separator: string
  readonly maxNameLength: number
  /** The router's built-in tool names, which are never assigned to a backend's tool. */
  readonly reserved: ReadonlyArray<string>
  /** Whether names are exposed exactly as listed. Only for a router with one backend and no built-in tools. */
  readonly preservesNames?: boolean | undefined
}

/** An unprefixed name and the backend that lists it. */
export interface LocalName {
  readonly backend: Pick<Backend, "name" | "namespace">
  readonly name: string
}

export const getPrefix = (namespace: string, { separator }: Rules): string =>
  namespace === "" ? "" : UniqueNames.sanitize(namespace) + separator

/**
 * Groups the indexes of `backends`, so that two names can conflict only within a group. Every name starts with its
 * backend's prefix, or with as much of it as fits before a hash suffix.
 */
export const groupByConflict = (
  backends: ReadonlyArray<LocalName["backend"]>,
  rules: Rules
): ReadonlyArray<ReadonlyArray<number>> => {
  const prefixes = backends.map(({ namespace }) =>
    UniqueNames.truncateForHash(getPrefix(namespace, rules), rules.maxNameLength)
  )
  const shortestFirst = prefixes.toSorted((left, right) => left.length - right.length)
  const roots = prefixes.map((prefix) => shortestFirst.find((candidate) => prefix.startsWith(candidate)))
  return [...Map.groupBy(roots.keys(), (index) => roots[index]).values()]
}

/**
 * A name that starts with another backend's prefix would receive that backend's calls and match its allow rules. That
 * is possible if a backend has no namespace, or if its prefix starts another's, as with `a` and `a__b`. The returned
 * function prepends the backend's name to such a name or, if the collision remains, a number.
 */
const makePrefixCollisionResolver = (
  namespaces: ReadonlyArray<string>,
  rules: Rules
): ((localName: LocalName) => LocalName) => {
  const prefixes = namespaces.map((namespace) => getPrefix(namespace, rules))
  /** Returns the rest of each longer prefix that starts with the prefix of `backend`. */
  const listCollidingStarts = Memo.memoizeWeak((backend: LocalName["backend"]) => {
    const backendPrefix = getPrefix(backend.namespace, rules)
    return prefixes
      .filter((prefix) => prefix.length > backendPrefix.length && prefix.startsWith(backendPrefix))
      .map((prefix) => prefix.slice(backendPrefix.length))
  })
  return ({ backend, name }) => {
    const hasPrefixCollision = (candidate: string): boolean =>
      listCollidingStarts(backend).some((start) => UniqueNames.sanitize(candidate).startsWith(start))
    let candidate = name
    for (let attempt = 0; hasPrefixCollision(candidate); attempt++)
      candidate = `${attempt === 0 ? backend.name : attempt}${rules.separator}${name}`
    return { backend, name: candidate }
  }
}

const deduplicateNames = (localNames: ReadonlyArray<LocalName>, rules: Rules): ReadonlyArray<string> => {
  if (rules.preservesNames) return localNames.map(({ name }) => name)
  const usedNames = new Set(rules.reserved)
  const backendsByExposedName = new Map<string, string>()

  const candidates = localNames.map(({ backend, name }): UniqueNames.Candidate => {
    const rawName = backend.namespace === "" ? name : backend.namespace + rules.separator + name
    const exposedName = getPrefix(backend.namespace, rules) + UniqueNames.sanitize(name)
    const firstBackend = backendsByExposedName.get(exposedName) ?? backend.name
    // On a conflict the first backend keeps the name, and later backends get a distinct identity.
    const identity = usedNames.has(rawName) || firstBackend !== backend.name ? `${backend.name}\n${name}` : rawName
    usedNames.add(rawName)
    backendsByExposedName.set(exposedName, firstBackend)
    return { name: exposedName, identity }
  })
  const reservedEntries = rules.reserved.map((name) => ({ name, identity: name }))
  return UniqueNames.deduplicate([...reservedEntries, ...candidates], rules.maxNameLength).slice(reservedEntries.length)
}

/**
 * Returns a unique name for each of `localNames`, in order. `namespaces` includes backends that have listed nothing.
 */
export const assignNames = (
  localNames: ReadonlyArray<LocalName>,
  namespaces: ReadonlyArray<string>,
  rules: Rules
): ReadonlyArray<string> => deduplicateNames(localNames.map(makePrefixCollisionResolver(namespaces, rules)), rules)

/**
 * Like `assignNames`, whose result is `canonicalKey`. If two backends share a namespace, the first keeps a conflicting
 * name. Until its list is known, every name of the second is a potential conflict, so `key` is the name that a conflict
 * would produce. A call intended for the first backend therefore never reaches the second.
 */
export const assignProvisionalNames = (
  inputNames: ReadonlyArray<LocalName>,
  backends: ReadonlyArray<{ readonly backend: LocalName["backend"]; readonly isKnown: boolean }>,
  rules: Rules
): ReadonlyArray<{ readonly key: string; readonly canonicalKey: string | undefined }> => {
  const unlistedByPrefix = new Map<string, LocalName["backend"]>()
  const conflictingBackends = new Map<string, LocalName["backend"] | undefined>()
  for (const { backend, isKnown } of backends) {
    const prefix = getPrefix(backend.namespace, rules)
    conflictingBackends.set(backend.name, unlistedByPrefix.get(prefix))
    if (!isKnown) unlistedByPrefix.set(prefix, backend)
  }
  const namespaces = backends.map(({ backend }) => backend.namespace)
  const localNames = inputNames.map(makePrefixCollisionResolver(namespaces, rules))
  const withPotentialConflicts = localNames.flatMap((localName) => {
    const conflictingBackend = conflictingBackends.get(localName.backend.name)
    return conflictingBackend === undefined
      ? [localName]
      : [{ backend: conflictingBackend, name: localName.name }, localName]
  })
  const canonicalKeys = deduplicateNames(localNames, rules)
  const listedNames = new Set<LocalName | undefined>(localNames)
  const keys =
    withPotentialConflicts.length === localNames.length
      ? canonicalKeys
      : deduplicateNames(withPotentialConflicts, rules).filter((_, index) =>
          listedNames.has(withPotentialConflicts[index])
        )
  return keys.map((key, index) => ({ key, canonicalKey: canonicalKeys[index] }))
}
