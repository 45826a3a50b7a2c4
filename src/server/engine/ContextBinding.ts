/** Binds features to the `Context` in which they were registered, so that the engine can run them in any fiber. */
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Scope from "effect/Scope"
import * as Stream from "effect/Stream"
import * as Tracer from "effect/Tracer"
import type * as Mcp from "../../protocol/Mcp.ts"
import type * as Feature from "../feature/Feature.ts"
import type { Extension, Provider, Source } from "../feature/Provider.ts"
import * as ContextEntries from "../../internal/ContextEntries.ts"
import * as Memo from "../../internal/Memo.ts"

export interface ContextBinding {
  readonly bindFeature: <F extends Feature.Any<unknown, unknown>>(feature: F) => Feature.Any<unknown>
  readonly bindProvider: (provider: Provider<unknown, unknown>) => Provider<unknown>
}

/** Omits the scope and the span of the registering layer, which must not replace those of a request. */
export const omitRequestServices = (context: Context.Context<never>): Context.Context<never> =>
  Context.omit(Scope.Scope, Tracer.ParentSpan)(context)

export const make = (context: Context.Context<never>): ContextBinding => {
  const services = omitRequestServices(context)
  // An unchanged context spares each call a context switch.
  const mergeServices = Memo.memoizeWeak((currentContext: Context.Context<never>) => {
    const hasServices = ContextEntries.includesAll(currentContext, services)
    // The signatures of `Server.layer` and `Server.add` require every service that a feature needs, so `services` has
    // them.
    return (hasServices ? currentContext : Context.merge(currentContext, services)) as Context.Context<unknown>
  })
  const provideServices = <A, E>(effect: Effect.Effect<A, E, unknown>): Effect.Effect<A, E> =>
    Effect.updateContext(effect, mergeServices)

  const bindFeature = <K extends Mcp.Kind>(
    feature: Feature.Feature<K, unknown, unknown>
  ): Feature.Feature<K, unknown> => {
    const { complete, run, watch } = feature
    return {
      ...feature,
      run: (params, ctx) => provideServices(run(params, ctx)),
      complete: complete && ((params, ctx) => provideServices(complete(params, ctx))),
      watch: watch && ((uri, caller) => provideServices(watch(uri, caller)))
    }
  }

  const bindSource = <K extends Mcp.Kind>(
    source: Source<K, unknown, unknown> | undefined
  ): Source<K, unknown> | undefined => {
    if (source === undefined) return undefined
    const { list, resolve } = source
    const bindFeatureOnce = Memo.memoizeWeak(bindFeature<K>)
    const bindList = Memo.memoizeWeak((features: ReadonlyArray<Feature.Feature<K, unknown, unknown>>) =>
      features.map(bindFeatureOnce)
    )
    return {
      list: (caller) => Effect.map(provideServices(list(caller)), bindList),
      resolve:
        resolve &&
        ((key, caller) =>
          Effect.map(provideServices(resolve(key, caller)), (feature) => feature && bindFeatureOnce(feature)))
    }
  }

  const bindExtension = (extension: Extension<unknown, unknown>): Extension<unknown> => ({
    ...extension,
    findMethod: (name) => {
      const handle = extension.findMethod(name)
      return handle && ((params, ctx, host) => provideServices(handle(params, ctx, host)))
    }
  })

  return {
    // The result has the kind of the argument, which TypeScript cannot infer for a generic function over a union.
    bindFeature: bindFeature as ContextBinding["bindFeature"],
    bindProvider: ({
      changes,
      instructions,
      listExtensions,
      prompts,
      resources,
      resourceTemplates,
      rootsChanged,
      sessionEnded,
      tools,
      resolveUnlisted,
      ...otherMembers
    }) => ({
      ...otherMembers,
      tools: bindSource(tools),
      prompts: bindSource(prompts),
      resources: bindSource(resources),
      resourceTemplates: bindSource(resourceTemplates),
      resolveUnlisted:
        resolveUnlisted &&
        ((uri, caller) =>
          Effect.map(provideServices(resolveUnlisted(uri, caller)), (feature) => feature && bindFeature(feature))),
      instructions: instructions && ((caller) => provideServices(instructions(caller))),
      listExtensions:
        listExtensions && ((caller) => Effect.map(listExtensions(caller), (list) => list.map(bindExtension))),
      changes: changes && Stream.updateContext(changes, mergeServices),
      rootsChanged: rootsChanged && ((sessionId) => provideServices(rootsChanged(sessionId))),
      sessionEnded: sessionEnded && ((sessionId) => provideServices(sessionEnded(sessionId)))
    })
  }
}
