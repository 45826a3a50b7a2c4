/** Keeps an upstream's catalog and its instances' overrides current, from `list_changed` notifications and polling. */
import { isDeepStrictEqual } from "node:util"
import * as Effect from "effect/Effect"
import * as Latch from "effect/Latch"
import * as Predicate from "effect/Predicate"
import * as Record from "effect/Record"
import * as Result from "effect/Result"
import type * as Schedule from "effect/Schedule"
import type * as Scope from "effect/Scope"
import * as Stream from "effect/Stream"
import type { Client } from "../../client/Client.ts"
import type { ClientError } from "../../client/ClientError.ts"
import * as Validation from "../../client/Validation.ts"
import * as Backoff from "../../internal/Backoff.ts"
import type { Notification } from "../../protocol/JsonRpc.ts"
import * as Mcp from "../../protocol/Mcp.ts"
import { Code } from "../../protocol/McpError.ts"
import * as Revision from "../../protocol/Revision.ts"
import * as Skill from "../../protocol/Skill.ts"
import { kinds, type ListOverrides, type Lists, type UpstreamCatalog } from "../UpstreamCatalog.ts"

/** The delay between listings when no change is announced. */
const POLL_INTERVAL_MS = 30_000

/** The minimum delay between listings, which limits the load from a server that announces changes continuously. */
const MIN_REFRESH_INTERVAL = "100 millis"

const checkDiscovery = Validation.makeLenientCheck(Mcp.DiscoverResult)

/**
 * Repeats `server/discover` on a modern server, which can be redeployed with other capabilities without a handshake.
 */
const discoverServer = Effect.fnUntraced(function* (client: Client) {
  const server = yield* client.server
  if (Revision.find(server.protocol)?.stateless !== true) return server
  // On failure, fall back to the result of the initial handshake.
  const discoverResult = yield* Effect.orElseSucceed(client.request("server/discover"), () => undefined)
  return Result.getOrElse(checkDiscovery(discoverResult), () => server)
})

const getListName = (kind: Mcp.Kind): Exclude<Mcp.Kind, "resourceTemplates"> =>
  kind === "resourceTemplates" ? "resources" : kind

/** Returns the list that a `list_changed` notification names, or undefined for any other notification. */
const getChangedList = ({ method }: Notification): string | undefined =>
  /^notifications\/(tools|prompts|resources)\/list_changed$/.exec(method)?.[1]

/** Unchanged items keep their identity in `previousList`, so whatever is cached by that identity stays valid. */
const fetchList = <K extends Mcp.Kind>(client: Client, kind: K, previousList: Lists[K] = []) =>
  client
    .list(kind, { fresh: true, previousItems: new Map(previousList.map((item) => [Mcp.getKey[kind](item), item])) })
    .pipe(
      Effect.map(({ items }) => items),
      // Many servers declare `resources` but do not implement `resources/templates/list`.
      Effect.catchIf(
        (error) => error.code === Code.MethodNotFound,
        () => Effect.succeed([])
      )
    )

/** Stores the backend's extensions, and its skills if it declares that extension. */
const fetchExtensions = Effect.fnUntraced(function* (
  client: Client,
  catalog: UpstreamCatalog,
  { extensions = {} }: Mcp.ServerCapabilities
): Effect.fn.Return<void, ClientError> {
  const settingsById = new Map(Object.entries(Record.filter(extensions, Predicate.isObject)))
  catalog.updateExtensions({ settingsById })
  const skills = settingsById.has(Skill.EXTENSION_ID) ? yield* client.listSkills({ fresh: true }) : []
  catalog.updateExtensions({ skills })
})

/** Stores each list as it arrives, so that a slow or failed list delays no other. Returns true if all succeeded. */
const fetchAllLists = Effect.fnUntraced(function* (
  client: Client,
  catalog: UpstreamCatalog,
  changedLists: Set<string>
): Effect.fn.Return<boolean, ClientError> {
  const { capabilities, instructions } = yield* discoverServer(client)
  catalog.setDescription((yield* client.server).info?.description)
  const advertisedKinds = kinds.filter((kind) => capabilities[getListName(kind)] !== undefined)
  for (const kind of kinds) if (!advertisedKinds.includes(kind)) catalog.setList(kind, [])
  const fetchLists = Effect.forEach(
    advertisedKinds,
    (kind) => {
      const isAnnounced = changedLists.delete(kind)
      return fetchList(client, kind, catalog.getState().lists[kind]).pipe(
        Effect.map((list) => catalog.setList(kind, list, isAnnounced)),
        Effect.result
      )
    },
    { concurrency: "unbounded" }
  )
  const [outcomes, extensionOutcome] = yield* Effect.all(
    [fetchLists, Effect.result(fetchExtensions(client, catalog, capabilities))],
    { concurrency: "unbounded" }
  )
  const failure = [...outcomes, extensionOutcome].find(Result.isFailure)?.failure
  if (failure !== undefined && outcomes.every(Result.isFailure)) return yield* failure
  yield* catalog.recordSuccess(instructions, failure?.message)
  return failure === undefined
})

/**
 * Refreshes `catalog` periodically and whenever `staleLatch` opens. `restart` sets the delay after a failed listing,
 * and when it ends only the periodic listing remains. `afterEach` runs after every listing, successful or not.
 */
export const syncCatalog = Effect.fnUntraced(function* (
  client: Client,
  catalog: UpstreamCatalog,
  restart: Schedule.Schedule<unknown>,
  staleLatch: Latch.Latch,
  afterEach: Effect.Effect<void>
): Effect.fn.Return<never, never, Scope.Scope> {
  const backoff = Backoff.make(restart)
  const changedLists = new Set<string>()
  const onNotification = (notification: Notification): Effect.Effect<unknown> => {
    const list = getChangedList(notification)
    if (list === undefined) return Effect.void
    changedLists.add(list)
    return staleLatch.open
  }
  // The first listing does not wait for the stream, so list again once the stream opens to catch missed changes.
  yield* client.listen.pipe(
    Effect.tap(() => staleLatch.open),
    Effect.flatMap(Stream.runForEach(onNotification)),
    Effect.forkScoped
  )
  const refreshCatalog = Effect.matchEffect(fetchAllLists(client, catalog, changedLists), {
    onSuccess: (isComplete) => (isComplete ? Effect.as(Effect.sync(backoff.reset), POLL_INTERVAL_MS) : backoff.next),
    onFailure: (error) => Effect.andThen(catalog.recordFailure(error.message), backoff.next)
  })
  while (true) {
    yield* staleLatch.close
    const delayMs = yield* refreshCatalog
    yield* afterEach
    yield* Effect.sleep(MIN_REFRESH_INTERVAL)
    yield* Effect.timeoutOption(staleLatch.await, delayMs ?? POLL_INTERVAL_MS)
  }
})

/**
 * Tracks the lists in which a per-caller instance differs from `catalog`. They are assumed equal until the instance
 * announces a change. `onChange` always receives the same object, which is emptied when the scope closes.
 */
export const syncInstanceCatalog = Effect.fnUntraced(function* (
  client: Client,
  catalog: UpstreamCatalog,
  restart: Schedule.Schedule<unknown>,
  onChange: (overrides: ListOverrides, kind: Mcp.Kind) => void
): Effect.fn.Return<never, never, Scope.Scope> {
  const overrides: ListOverrides = {}
  const staleLatch = Latch.makeUnsafe()
  const changedLists = new Set<string>()
  const backoff = Backoff.make(restart)

  // A list equal to the shared list is not stored, since each override requires a separate routing table.
  const setOverride = <K extends Mcp.Kind>(kind: K, list: ListOverrides[K]): void => {
    const changedList = isDeepStrictEqual(list, catalog.getState().lists[kind]) ? undefined : list
    if (isDeepStrictEqual(changedList, overrides[kind])) return
    if (changedList === undefined) delete overrides[kind]
    else overrides[kind] = changedList
    onChange(overrides, kind)
  }

  const refreshLists = Effect.fnUntraced(function* (listNames: ReadonlyArray<string>) {
    const { capabilities } = yield* client.server
    for (const kind of kinds.filter((candidate) => listNames.includes(getListName(candidate)))) {
      setOverride(kind, capabilities[getListName(kind)] === undefined ? undefined : yield* fetchList(client, kind))
    }
  })

  yield* Effect.addFinalizer(() => Effect.sync(() => kinds.forEach((kind) => setOverride(kind, undefined))))
  yield* client.notifications.pipe(
    Stream.runForEach((notification) => {
      const list = getChangedList(notification)
      if (list === undefined) return Effect.void
      changedLists.add(list)
      return staleLatch.open
    }),
    Effect.forkScoped({ startImmediately: true })
  )
  while (true) {
    yield* staleLatch.await
    // The delay lets a change that affects all instances reach the shared catalog first.
    yield* Effect.sleep(MIN_REFRESH_INTERVAL)
    yield* staleLatch.close
    const listNames = [...changedLists]
    changedLists.clear()
    if (yield* Effect.isSuccess(refreshLists(listNames))) {
      backoff.reset()
    } else {
      for (const list of listNames) changedLists.add(list)
      yield* Effect.sleep((yield* backoff.next) ?? POLL_INTERVAL_MS)
      yield* staleLatch.open
    }
  }
})
