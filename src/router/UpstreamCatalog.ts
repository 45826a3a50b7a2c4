/** Caches an upstream's lists and the outcome of the last listing attempt. A failure retains the previous lists. */
import { isDeepStrictEqual } from "node:util"
import * as Effect from "effect/Effect"
import * as Latch from "effect/Latch"
import type * as Scope from "effect/Scope"
import type { Backend } from "../config/Backend.ts"
import type { JsonObject } from "../protocol/Json.ts"
import type * as Mcp from "../protocol/Mcp.ts"
import type { Skill } from "../protocol/Skill.ts"

/** Each array keeps its identity until its contents change. */
export type Lists = { readonly [K in Mcp.Kind]: ReadonlyArray<Mcp.Listed[K]> }

/** The lists in which one caller's instance differs from the shared catalog. */
export type ListOverrides = { -readonly [K in Mcp.Kind]?: Lists[K] }

/** The extensions that a backend declares, and the skills that it lists. */
export interface ExtensionState {
  readonly settingsById: ReadonlyMap<string, JsonObject>
  readonly skills: ReadonlyArray<Skill>
}

export interface State {
  readonly extensions: ExtensionState
  readonly lists: Lists
  readonly instructions: string | undefined
  /** The server's `serverInfo.description`. */
  readonly description: string | undefined
  /** `starting` lasts until the first attempt ends. A `degraded` backend responds, but failed to return some list. */
  readonly phase: "starting" | "up" | "degraded" | "down"
  /** Whether the first attempt has ended or has exceeded `timeouts.warmUp`. */
  readonly isWarm: boolean
  readonly lastError: string | undefined
}

export interface UpstreamCatalog {
  readonly getState: () => State
  /** Activates the catalog. No list is fetched and no child process is started before the first call. */
  readonly activate: () => void
  readonly awaitActivated: Effect.Effect<void>
  /** Waits for the first successful listing attempt. */
  readonly awaitLoaded: Effect.Effect<void>
  /** Stores `list`. If `isAnnounced` is true, `onChange` is called even if the contents are unchanged. */
  readonly setList: <K extends Mcp.Kind>(kind: K, list: Lists[K], isAnnounced?: boolean) => void
  readonly updateExtensions: (changes: Partial<ExtensionState>) => void
  readonly setDescription: (description: string | undefined) => void
  /** Records that the backend responded. `listError` is the error of a list that could not be fetched, if any. */
  readonly recordSuccess: (instructions: string | undefined, listError?: string) => Effect.Effect<void>
  readonly recordFailure: (message: string) => Effect.Effect<void>
}

export const DEFAULT_WARM_UP = "3 seconds"

export const kinds: ReadonlyArray<Mcp.Kind> = ["tools", "prompts", "resources", "resourceTemplates"]

export const isResponding = ({ phase }: State): boolean => phase === "up" || phase === "degraded"

/** Sentinel for a list that the backend has never returned, as opposed to an empty list. Compared by identity. */
const UNKNOWN_LIST: ReadonlyArray<never> = []

export const isKnown = (list: Lists[Mcp.Kind]): boolean => list !== UNKNOWN_LIST

/** Called on every state change. `kind` is the changed list, if any. `isInitiallyEmpty`: its first value is empty. */
export type OnChange = (kind?: Mcp.Kind, isInitiallyEmpty?: boolean) => void

const initialState: State = {
  extensions: { settingsById: new Map(), skills: [] },
  lists: { tools: UNKNOWN_LIST, prompts: UNKNOWN_LIST, resources: UNKNOWN_LIST, resourceTemplates: UNKNOWN_LIST },
  instructions: undefined,
  description: undefined,
  phase: "starting",
  isWarm: false,
  lastError: undefined
}

export const make = Effect.fnUntraced(function* (
  { name, timeouts }: Backend,
  onChange: OnChange
): Effect.fn.Return<UpstreamCatalog, never, Scope.Scope> {
  const label = `Backend ${JSON.stringify(name)}`
  const activatedLatch = Latch.makeUnsafe()
  const loadedLatch = Latch.makeUnsafe()
  let state = initialState

  const updateState = (changes: Partial<State>, kind?: Mcp.Kind, isInitiallyEmpty?: boolean): void => {
    state = { ...state, ...changes }
    onChange(kind, isInitiallyEmpty)
  }

  yield* activatedLatch.await.pipe(
    Effect.andThen(Effect.sleep(timeouts.warmUp ?? DEFAULT_WARM_UP)),
    Effect.andThen(
      Effect.suspend(() => {
        if (state.isWarm) return Effect.void
        updateState({ isWarm: true })
        return Effect.logWarning(`${label} has not responded within timeouts.warmUp, and is added when it responds`)
      })
    ),
    Effect.forkScoped
  )

  return {
    getState: () => state,
    activate: () => void activatedLatch.openUnsafe(),
    awaitActivated: activatedLatch.await,
    awaitLoaded: loadedLatch.await,
    setList: (kind, list, isAnnounced) => {
      const isSame = isDeepStrictEqual(state.lists[kind], list)
      if (!isSame || !isKnown(state.lists[kind])) updateState({ lists: { ...state.lists, [kind]: list } }, kind, isSame)
      else if (isAnnounced === true) onChange(kind)
    },
    updateExtensions: (changes) => {
      const extensions = { ...state.extensions, ...changes }
      // Equal skills keep their identity, by which the lock's comparisons are cached.
      if (!isDeepStrictEqual(extensions, state.extensions)) state = { ...state, extensions }
    },
    setDescription: (description) => {
      if (description !== state.description) updateState({ description })
    },
    recordSuccess: (instructions, listError) =>
      Effect.suspend(() => {
        const previousPhase = state.phase
        updateState({
          phase: listError === undefined ? "up" : "degraded",
          isWarm: true,
          instructions,
          lastError: listError ?? state.lastError
        })
        loadedLatch.openUnsafe()
        if (state.phase === previousPhase) return Effect.void
        return listError === undefined
          ? Effect.logInfo(`${label} is up (tools: ${state.lists.tools.length})`)
          : Effect.logWarning(`${label} is up, but a list could not be fetched. ${listError}`)
      }),
    recordFailure: (message) =>
      Effect.suspend(() => {
        const wasDown = state.phase === "down"
        updateState({ phase: "down", isWarm: true, lastError: message })
        return wasDown ? Effect.void : Effect.logWarning(`${label} is down. ${message}`)
      })
  }
})
