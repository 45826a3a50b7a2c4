/** Tools, prompts, resources and providers whose handlers are plain or async functions. */
import * as Effect from "effect/Effect"
import * as Predicate from "effect/Predicate"
import * as Record from "effect/Record"
import type { JsonObject } from "../protocol/Json.ts"
import type * as Mcp from "../protocol/Mcp.ts"
import * as Memo from "../internal/Memo.ts"
import * as View from "../server/apps/View.ts"
import type * as Completion from "../server/feature/Completion.ts"
import * as Extension from "../server/feature/Extension.ts"
import type * as Feature from "../server/feature/Feature.ts"
import type { AnySchema, Decoded } from "../server/feature/SchemaTypes.ts"
import * as Prompt from "../server/feature/Prompt.ts"
import type * as Provider from "../server/feature/Provider.ts"
import * as Resource from "../server/feature/Resource.ts"
import * as CompiledSchema from "../server/feature/CompiledSchema.ts"
import * as Tool from "../server/feature/Tool.ts"
import type { Caller } from "../server/Request.ts"
import { type Awaitable, type HandlerContext, type HandlerOutput, toEffectHandler } from "./HandlerContext.ts"

/** A plain or async function that handles a call. It receives the validated arguments and the call's context. */
export type Handler<Args, A, Req = unknown> = (args: Args, ctx: HandlerContext<Req>) => HandlerOutput<A>

type Completer =
  | ReadonlyArray<string>
  | ((
      value: string,
      otherArguments: Readonly<Record<string, string>>,
      ctx: HandlerContext
    ) => Awaitable<ReadonlyArray<string>>)

interface CompletionOptions {
  /** Completion values by argument or variable name: a fixed list, or a function of the partial value. */
  readonly complete?: Readonly<Record<string, Completer>> | undefined
}

/** The options of a tool. */
export type ToolOptions<I, O> = Omit<Tool.Options<I, O>, "failure">
/** The options of a prompt. */
export type PromptOptions<I> = Omit<Prompt.Options<I>, "complete" | "failure"> & CompletionOptions
/** The options of a resource or resource template. */
export type ResourceOptions = Omit<Resource.Options, "complete" | "failure"> & CompletionOptions

const toCompleters = ({ complete = {} }: CompletionOptions): Completion.Completers<unknown> =>
  Record.map(complete, (completer): Completion.Completer<unknown> =>
    typeof completer === "function"
      ? (value, otherArguments, ctx) =>
          toEffectHandler((partialValue: string, context) => completer(partialValue, otherArguments, context))(
            value,
            ctx
          )
      : completer
  )

// The official SDK's option names. If such an option were ignored, the handler would receive unvalidated values.
const sdkOptionNames = Object.entries({ inputSchema: "input", argsSchema: "input", outputSchema: "output" })

/** Validates the arguments at runtime, for programs that are not type-checked. */
const validateDefinition = (name: string, options: object, handler: unknown): void => {
  if (typeof handler !== "function" || !Predicate.isObject(options))
    throw new TypeError(`${name} needs options and then a handler, as in (name, {}, handler)`)
  for (const [sdkName, optionName] of sdkOptionNames)
    if (sdkName in options) throw new TypeError(`${name} has the option ${sdkName}, which is called ${optionName} here`)
  // As in the official SDK's `tool(name, { a: z.number() }, handler)`.
  const misplacedKey = Object.keys(options).find(
    (key) => key !== "input" && key !== "output" && CompiledSchema.isSchema(options[key])
  )
  if (misplacedKey !== undefined)
    throw new TypeError(
      `${name} has a schema as the option ${misplacedKey}. Arguments go in input, as in { input: z.object({…}) }`
    )
}

/**
 * Defines a tool, for a server's `features` or for a provider. `server.tool` defines and registers a tool in one step.
 *
 * @example
 * const add = tool("add", { input: z.object({ a: z.number(), b: z.number() }) }, ({ a, b }) => a + b)
 * const server = createServer({ name: "math", version: "1.0.0", features: [add] })
 */
export const tool = <
  const I extends AnySchema | undefined = undefined,
  const O extends AnySchema | undefined = undefined,
  const A extends Tool.Value<O> = Tool.Value<O>,
  Req = unknown
>(
  name: string,
  options: ToolOptions<I, O>,
  handler: Handler<Decoded<I>, A, Req>
): Tool.Tool<unknown> => {
  validateDefinition(name, options, handler)
  return Tool.makeUnscoped<I, O, undefined, unknown>(name, options, toEffectHandler<Decoded<I>, A, Req>(handler))
}

/**
 * Defines a prompt, for a server's `features` or for a provider.
 *
 * @example
 * const review = prompt("review", { input: z.object({ code: z.string() }) }, ({ code }) => `Review this code: ${code}`)
 */
export const prompt = <const I extends AnySchema | undefined = undefined, Req = unknown>(
  name: string,
  options: PromptOptions<I>,
  handler: Handler<Decoded<I>, Prompt.Value, Req>
): Prompt.Prompt<unknown> => {
  validateDefinition(name, options, handler)
  return Prompt.make(name, { ...options, complete: toCompleters(options) }, toEffectHandler(handler))
}

/**
 * Defines a resource, or a resource template if `uriOrTemplate` has variables, for a server's `features` or a provider.
 *
 * @example
 * const order = resource("orders://{id}", { name: "order" }, ({ id }) => ({ id, status: "shipped" }))
 */
export const resource = <const T extends string, Req = unknown>(
  uriOrTemplate: T,
  options: ResourceOptions,
  handler: Handler<Resource.Variables<T>, unknown, Req>
): Resource.Resource<unknown> | Resource.Template<unknown> => {
  validateDefinition(uriOrTemplate, options, handler)
  return Resource.make(uriOrTemplate, { ...options, complete: toCompleters(options) }, toEffectHandler(handler))
}

/**
 * Defines a protocol extension, for a server's `features`. Each method receives its params without validation.
 *
 * @example
 * const clock = extension("com.example/clock", { methods: { "clock/now": () => ({ now: Date.now() }) } })
 */
export const extension = (
  id: string,
  { methods = {}, settings }: Extension.Options<Readonly<Record<string, Handler<JsonObject, JsonObject>>>>
): Provider.Provider<unknown> =>
  Extension.make(id, {
    settings,
    methods: Record.map(methods, (handler): Extension.Method<unknown> => toEffectHandler(handler))
  })

/** Returns a caller's features, built with `tool`, `prompt` and `resource`. Return the same array until they change. */
export type ProviderFunction = (caller: Caller) => Awaitable<ReadonlyArray<Feature.Any<unknown>>>

export const toProvider = (listFeatures: ProviderFunction): Provider.Provider<unknown> => {
  const makeSource = <K extends Mcp.Kind>(kind: K): Provider.Source<K, unknown> => {
    const isOfKind = (feature: Feature.Entry): feature is Feature.Feature<K, unknown> => feature.kind === kind
    const selectFeatures = Memo.memoizeWeak((features: ReadonlyArray<Feature.Any<unknown>>) => {
      const entries: ReadonlyArray<Feature.Entry> = View.expandViews(features)
      return entries.filter(isOfKind)
    })
    return {
      list: (caller) =>
        Effect.map(
          Effect.promise(async () => listFeatures(caller)),
          selectFeatures
        )
    }
  }
  return {
    kind: "provider",
    tools: makeSource("tools"),
    prompts: makeSource("prompts"),
    resources: makeSource("resources"),
    resourceTemplates: makeSource("resourceTemplates")
  }
}
