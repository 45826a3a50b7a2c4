import type * as Cause from "effect/Cause"
import * as Effect from "effect/Effect"
import * as Predicate from "effect/Predicate"
import * as Result from "effect/Result"
import type * as Scope from "effect/Scope"
import * as ResultAdapter from "../../protocol/ResultAdapter.ts"
import * as Json from "../../protocol/Json.ts"
import * as Mcp from "../../protocol/Mcp.ts"
import * as McpError from "../../protocol/McpError.ts"
import * as McpHeaders from "../../protocol/McpHeaders.ts"
import * as View from "../apps/View.ts"
import * as CompiledSchema from "./CompiledSchema.ts"
import * as HandlerErrors from "./HandlerErrors.ts"
import * as Feature from "./Feature.ts"
import type { AnySchema, Decoded, Returned } from "./SchemaTypes.ts"
import * as HandlerResult from "./HandlerResult.ts"
import { toSerializable } from "./JsonForm.ts"
import type { RequestContext } from "./RequestContext.ts"

/** A tool to add to a server. `E` is its handler's undeclared errors, and `R` its required services. */
export type Tool<E = never, R = never> = Feature.Feature<"tools", E, R>

/** The options of `make`. */
export interface Options<I, O, F = undefined> extends Feature.CommonOptions {
  /** The schema of the arguments, which must describe an object. @default any object */
  readonly input?: I
  /** The schema of the return value, which is validated and sent as `structuredContent`. */
  readonly output?: O
  /** The schema of the errors that are reported to the model, with their fields other than `cause`. */
  readonly failure?: F
  /** Hints about the tool's behavior, such as `readOnlyHint`. */
  readonly annotations?: Mcp.ToolAnnotations | undefined
  /**
   * The view that an MCP Apps host renders for each call: an HTML file, or a script that is bundled into a page. A
   * relative path starts at the calling module.
   */
  readonly ui?: View.Input | undefined
  /**
   * Runs the call as a task for clients that support tasks. With `required`, other clients are rejected. With
   * `durable`, the call is stored, and its handler runs again after a restart, without repeating finished steps.
   * @default never a task
   */
  readonly task?: Feature.TaskSupport | undefined
  /**
   * With `manual`, the call becomes a task only at `ctx.detach`, so it can request input first.
   * @default "immediate"
   */
  readonly detach?: "immediate" | "manual" | undefined
}

/**
 * A handler's return value. A string becomes text, other JSON structured content and text, and `result(…)` is sent as
 * is.
 */
export type Value<O> = Returned<O> | HandlerResult.ExplicitResult<HandlerResult.ToolResult>

const toStructuredResult = (returnedValue: unknown): Mcp.CallToolResult => {
  const value = toSerializable(returnedValue)
  const text = Json.stringify(value)
  // An object with `toJSON`, such as a `Date`, may serialize as a non-object, which legacy protocol versions must
  // detect.
  const serializesAsNonObject = Predicate.isObject(value) && !text.startsWith("{")
  return {
    content: [{ type: "text", text: typeof value === "string" ? value : text }],
    structuredContent: serializesAsNonObject ? Result.getOrThrow(Json.parse(text)) : value
  }
}

const validateResult = HandlerResult.makeValidator(Mcp.CallToolResult)

const fromExplicitResult = ({
  content,
  structuredContent: value,
  ...otherFields
}: HandlerResult.ToolResult): Mcp.CallToolResult => {
  const derivedResult = value === undefined ? { content: [] } : toStructuredResult(value)
  // `toStructuredResult` has already validated the structured content, which may be large.
  const validatedResult = validateResult({ ...otherFields, content: content ?? [] })
  return {
    ...validatedResult,
    ...derivedResult,
    content: (content && validatedResult.content) ?? derivedResult.content
  }
}

const toBinaryResult = (bytes: Uint8Array): Mcp.CallToolResult => ({
  content: [
    {
      type: "resource",
      resource: { uri: "attachment:result", mimeType: "application/octet-stream", blob: bytes.toBase64() }
    }
  ]
})

const fromValue = (value: unknown): Mcp.CallToolResult =>
  HandlerResult.isExplicit<HandlerResult.ToolResult>(value)
    ? fromExplicitResult(HandlerResult.unwrap(value))
    : typeof value === "string"
      ? { content: [{ type: "text", text: value }] }
      : value === undefined
        ? { content: [] }
        : value instanceof Uint8Array
          ? toBinaryResult(value)
          : toStructuredResult(value)

/**
 * Clients validate `structuredContent` against the output schema even in an error. With `hasOutput`, the fields are
 * therefore only the last line of the text, where `callToolAs` reads them.
 */
const toErrorResult = ({ fields, message }: HandlerErrors.ReportedError, hasOutput: boolean): Mcp.CallToolResult => {
  if (fields === undefined) return ResultAdapter.makeToolError(message)
  const json = Json.stringify(fields)
  const hasDetails = hasOutput || Object.keys(fields).some((key) => key !== "_tag" && key !== "message")
  return {
    ...ResultAdapter.makeToolError(hasDetails && json !== message ? `${message}\n${json}` : message),
    ...(!hasOutput && { structuredContent: fields })
  }
}

const makeResultEncoder = (name: string, outputSchema: CompiledSchema.CompiledSchema<unknown>) => {
  const encodeOutput = (value: unknown): Effect.Effect<unknown> =>
    Effect.catchEager(outputSchema.convert(value), (issue) =>
      Effect.die(new Error(`The tool ${name} returned a value that does not match its output schema: ${issue}`))
    )
  return (value: unknown): Effect.Effect<Mcp.CallToolResult> => {
    if (!HandlerResult.isExplicit<HandlerResult.ToolResult>(value))
      return Effect.map(encodeOutput(value), (json) => toStructuredResult(json ?? null))
    const explicitResult = HandlerResult.unwrap(value)
    if (explicitResult.isError === true) return Effect.succeed(fromExplicitResult(explicitResult))
    return Effect.map(encodeOutput(explicitResult.structuredContent), (json) =>
      fromExplicitResult({ ...explicitResult, structuredContent: json })
    )
  }
}

const failWithInvalidArguments = (cause: Cause.Cause<string>): Effect.Effect<never, McpError.McpError> =>
  Effect.mapError(Effect.failCause(cause), (issue) => McpError.invalidArguments(`Invalid arguments: ${issue}`))

/** `make` for a handler that needs no scope. Opening a scope is a tenth of the cost of a small call. */
export const makeUnscoped = <
  const I extends AnySchema | undefined = undefined,
  const O extends AnySchema | undefined = undefined,
  F extends HandlerErrors.Declared = undefined,
  E = never,
  R = never
>(
  name: string,
  options: Options<I, O, F>,
  handler: (args: Decoded<I>, ctx: RequestContext) => Effect.Effect<Value<O>, E, R>
): Tool<HandlerErrors.Undeclared<E, F>, R> => {
  const input = CompiledSchema.withDescription(`The input schema of the tool ${name}`, () =>
    CompiledSchema.compileInput<I>(options.input)
  )
  const output = CompiledSchema.withDescription(`The output schema of the tool ${name}`, () =>
    options.output === undefined ? undefined : CompiledSchema.compileOutput(options.output)
  )
  const headerParams = McpHeaders.getParams(input.jsonSchema)
  if (Result.isFailure(headerParams)) throw new Error(`Clients would drop the tool ${name}: ${headerParams.failure}`)

  const toResult =
    output === undefined ? (value: unknown) => Effect.succeed(fromValue(value)) : makeResultEncoder(name, output)
  const handleFailure = HandlerErrors.makeFailureHandler(options.failure, (error) =>
    Effect.succeed(toErrorResult(error, output !== undefined))
  )
  const continuations = { onSuccess: toResult, onFailure: handleFailure<E> }
  const detachesImmediately = options.task !== undefined && options.detach !== "manual"

  const tool: Tool<HandlerErrors.Undeclared<E, F>, R> = {
    kind: "tools",
    definition: {
      ...Feature.makeDefinition(name, options),
      inputSchema: input.jsonSchema,
      outputSchema: output?.jsonSchema,
      annotations: options.annotations
    },
    replay: options.replay,
    task: options.task,
    detachesImmediately,
    run: (params, ctx) =>
      Effect.matchCauseEffectEager(CompiledSchema.decodeArguments(input, params.arguments ?? {}, true), {
        onFailure: failWithInvalidArguments,
        onSuccess: (args) => {
          const call = Effect.matchCauseEffect(
            Effect.suspend(() => handler(args, ctx)),
            continuations
          )
          return detachesImmediately ? Effect.andThen(ctx.detach, call) : call
        }
      })
  }
  return View.attach(tool, options.ui)
}

/**
 * Defines a tool. Compiles the schemas immediately, and throws if a schema is unusable. Each call of `handler` runs in
 * a new scope.
 *
 * @example
 * ```ts
 * const Greet = Tool.make("greet", { input: Schema.Struct({ name: Schema.String }) }, ({ name }) =>
 *   Effect.succeed(`Hello, ${name}!`)
 * )
 * ```
 */
export const make = <
  const I extends AnySchema | undefined = undefined,
  const O extends AnySchema | undefined = undefined,
  F extends HandlerErrors.Declared = undefined,
  E = never,
  R = never
>(
  name: string,
  options: Options<I, O, F>,
  handler: (args: Decoded<I>, ctx: RequestContext) => Effect.Effect<Value<O>, E, R>
): Tool<HandlerErrors.Undeclared<E, F>, Exclude<R, Scope.Scope>> =>
  makeUnscoped(name, options, (args, ctx) => Effect.scoped(handler(args, ctx)))
