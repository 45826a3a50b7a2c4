/** Builds the `Chat` and `Sampler` services. This module is loaded lazily, because it imports `effect/ai`. */
import * as LanguageModel from "effect/ai/LanguageModel"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import { identity } from "effect/Function"
import * as Latch from "effect/Latch"
import { Redis } from "effect/persistence/Redis"
import * as Schema from "effect/Schema"
import * as Struct from "effect/Struct"
import * as Config from "../config/Chat.ts"
import * as OptionGroup from "../config/OptionGroup.ts"
import type { Redact } from "../internal/Redaction.ts"
import * as ErrorMapping from "../server/engine/ErrorMapping.ts"
import * as InProcessClient from "../server/InProcessClient.ts"
import * as Request from "../server/Request.ts"
import { Sampler } from "../server/Sampler.ts"
import * as ConversationStore from "./ConversationStore.ts"
import * as History from "./History.ts"
import * as ToolLoop from "./ToolLoop.ts"
import * as Sampling from "./Sampling.ts"
import { Chat, type Options, type Settings, type TurnDependencies } from "./Service.ts"
import * as ModelRequest from "./ModelRequest.ts"
import * as Transcript from "./Transcript.ts"
import { TurnResult, type Event, METHOD } from "./Turn.ts"

const HANDLER_METHODS: ReadonlySet<string> = new Set([METHOD])

const decodeTurnResult = Schema.decodeUnknownEffect(TurnResult)

type Store = ConversationStore.ConversationStore["Service"]

/** A router provides Redis itself, so the store is resolved on first use, from the server's context. */
const resolveStore = (services: Context.Context<never>, memoryStore: Store): Effect.Effect<Store> => {
  const providedStore = Context.getOrUndefined(services, ConversationStore.ConversationStore)
  const redis = Context.getOrUndefined(services, Redis)
  if (providedStore !== undefined || redis === undefined) return Effect.succeed(providedStore ?? memoryStore)
  // Only a malformed prefix fails, and the server's other stores have already validated the prefix.
  return Effect.orDie(Effect.provideContext(ConversationStore.makeRedis(), Context.add(services, Redis, redis)))
}

/** `redact` removes the provider's credentials from its errors. */
export const make = Effect.fnUntraced(function* (
  options: Options,
  redact: Redact = identity
): Effect.fn.Return<Context.Context<Chat | Sampler>, never, LanguageModel.LanguageModel> {
  // The service exposes `settings`, so the options that may contain credentials are omitted.
  const settings: Settings = Struct.omit({ ...options, ...OptionGroup.resolve(Config.Chat.fields, options, "chat.") }, [
    "body",
    "headers"
  ])
  const requestCompletion = ModelRequest.make(yield* LanguageModel.LanguageModel, settings, redact)
  const services = yield* Effect.context()
  const memoryStore = yield* ConversationStore.makeMemory()
  /** The store of each server. A Redis store retains the usage of its buckets between turns. */
  const stores = new WeakMap<object, Store>()

  const getHistory = ({ context, engine }: TurnDependencies): History.History => {
    const store = Effect.suspend(() => {
      const resolvedStore = stores.get(engine)
      if (resolvedStore !== undefined) return Effect.succeed(resolvedStore)
      return Effect.map(resolveStore(Context.merge(context, services), memoryStore), (newStore) =>
        stores.getOrInsert(engine, newStore)
      )
    })
    return History.make(store, settings)
  }

  const readTranscript: Chat["Service"]["readTranscript"] = (server, key) =>
    Effect.map(getHistory(server).load(key), Transcript.fromHistory)

  // A turn runs as a request whose handler is the tool loop, so guards apply and shutdown drains it.
  const runTurn: Chat["Service"]["run"] = ({ context, engine }, turn) => {
    const runToolLoop = ToolLoop.make(requestCompletion, getHistory({ context, engine }), settings)
    // The runner does not wait for a request that it interrupts, and the next turn must find this one stored.
    const isLoopIdle = Latch.makeUnsafe(true)
    // Retrying a turn is safe until the model calls a tool that is not read-only.
    let hasStarted = false
    const onEvent = (event: Event): Effect.Effect<void> => {
      hasStarted ||= event.type === "tool_call" && !event.isReadOnly
      return turn.onEvent?.(event) ?? Effect.void
    }
    const runner = engine.makeRunner(
      ({ caller }) =>
        Effect.catchCauseIf(
          Effect.acquireUseRelease(
            isLoopIdle.close,
            () => runToolLoop(engine, { ...turn, connectionInfo: caller, onEvent }),
            () => isLoopIdle.open
          ),
          () => hasStarted,
          ErrorMapping.failAfterStart
        ),
      HANDLER_METHODS
    )
    const { caller } = InProcessClient.make(engine, turn.connectionInfo)
    const params = { model: settings.model, conversationId: turn.conversationId }
    return runner.run({ id: 0, method: METHOD, params, caller, responseChannel: Request.responseOnlyChannel }).pipe(
      Effect.onInterrupt(() => isLoopIdle.await),
      Effect.flatMap((result) => ErrorMapping.catchAsMcpError(decodeTurnResult(result), METHOD))
    )
  }

  return Context.add(
    Context.make(Chat, { settings, run: runTurn, readTranscript }),
    Sampler,
    Sampling.make(requestCompletion, settings)
  )
})
