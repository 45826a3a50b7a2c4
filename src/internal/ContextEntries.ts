/**
 * Operations on a `Context` whose keys are not known statically. Effect has no such API, so this module, and no other,
 * reads `Context.mapUnsafe`, which stores each provided service under its key's string.
 */
import * as Context from "effect/Context"

/** Whether `reference` was provided, as opposed to having its default value. */
export const isProvided = (context: Context.Context<never>, reference: { readonly key: string }): boolean =>
  context.mapUnsafe.has(reference.key)

/** Whether `context` has each service of `subset`, as the same object. */
export const includesAll = (context: Context.Context<never>, subset: Context.Context<never>): boolean =>
  subset.mapUnsafe
    .entries()
    .every(([key, service]) => isProvided(context, { key }) && context.mapUnsafe.get(key) === service)

/** Returns the services whose keys start with `prefix`. The caller must be the only provider of such keys. */
export const listByPrefix = <S>(context: Context.Context<never>, prefix: string): ReadonlyArray<S> =>
  [...context.mapUnsafe].flatMap(([key, service]): Array<S> => (key.startsWith(prefix) ? [service] : []))

/** Merges `replacements` into `context`, except under the keys where `context` differs from `original`. */
export const replaceUnchanged = (
  context: Context.Context<never>,
  original: Context.Context<never>,
  replacements: Context.Context<never>
): Context.Context<never> => {
  const entries = [...replacements.mapUnsafe].filter(
    ([key]) => context.mapUnsafe.get(key) === original.mapUnsafe.get(key)
  )
  return Context.merge(context, Context.makeUnsafe(new Map(entries)))
}
