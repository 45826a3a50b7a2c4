/** Validates raw results and decodes tool output. */
import * as Effect from "effect/Effect"
import * as Predicate from "effect/Predicate"
import * as Result from "effect/Result"
import * as Schema from "effect/Schema"
import * as SchemaJITCompiler from "effect/schema/SchemaJITCompiler"
import type { StandardSchemaV1 } from "effect/StandardSchema"
import * as SchemaValidation from "../protocol/SchemaValidation.ts"
import * as Json from "../protocol/Json.ts"
import * as LazyValues from "../protocol/LazyValues.ts"
import * as Mcp from "../protocol/Mcp.ts"
import type { ErrorFactory, ClientError } from "./ClientError.ts"
import * as Repair from "./Repair.ts"
import * as Validation from "./Validation.ts"

/** The `_meta` key with which a router marks a result, and its notice block, after a backend's state was lost. */
export const STATE_LOST_KEY = "narrows/stateLost"

/** Whether `block` is a router's notice, and not part of the tool's output. */
export const isStateNotice = (block: Mcp.Content): boolean => block._meta?.[STATE_LOST_KEY] === true

export const makeInvalidResultError = (makeError: ErrorFactory, result: Json.JsonObject, reason: string): ClientError =>
  makeError({ _tag: "InvalidResponse", result }, "answered", `The result is invalid: ${reason}`)

/** Validates `result` with `check`, and fails with `InvalidResponse` if it is invalid. */
export const validateResult = <A>(
  check: SchemaValidation.Validate<A>,
  result: Json.JsonObject,
  makeError: ErrorFactory
): Effect.Effect<A, ClientError> => {
  const validation = check(result)
  return Result.isSuccess(validation)
    ? Effect.succeed(validation.success)
    : Effect.fail(makeInvalidResultError(makeError, result, validation.failure))
}

// Every call validates its result. Where `new Function` is blocked, the schema is interpreted.
SchemaJITCompiler.enable(Mcp.CallToolResult.ast)

const isCallResult = Schema.is(Mcp.CallToolResult)
const checkCallResult = Validation.makeLenientCheck(Mcp.CallToolResult)
const checkContent = Validation.makeLenientCheck(Mcp.Content)

/** The tool has already run, so a malformed or unknown content block is converted to a text block of its JSON. */
export const checkToolResult: SchemaValidation.Validate<Mcp.CallToolResult> = (value) => {
  if (isCallResult(value)) return Result.succeed(value)
  if (!Predicate.isObject(value)) return checkCallResult(value)
  const blocks = value.content ?? (value.structuredContent === undefined ? value.content : [])
  const content = Array.isArray(blocks)
    ? blocks.map((block) =>
        Result.getOrElse(checkContent(block), () => ({ type: "text", text: Json.stringify(block) }))
      )
    : blocks
  return checkCallResult({ ...value, content })
}

const RESULT_SCHEMAS: Readonly<Record<string, Schema.Top>> = {
  "tools/call": Mcp.CallToolResult,
  "prompts/get": Mcp.GetPromptResult,
  "resources/read": Mcp.ReadResourceResult,
  "completion/complete": Mcp.CompleteResult
}

/** Repairs the final `result` of `method` for a caller that may validate strictly. Never fails. */
export const repairResult = (method: string, result: Json.JsonObject): Json.JsonObject => {
  const schema = RESULT_SCHEMAS[method]
  if (schema === undefined || Repair.isValid(schema.ast, LazyValues.maskValues(result))) return result
  const repairedResult = Repair.repairValue(schema.ast, result)
  return Predicate.isObject(repairedResult) ? repairedResult : result
}

/** An Effect Schema, or a Standard Schema such as zod's. */
export type Decoder<A> = Schema.Decoder<A> | StandardSchemaV1<unknown, A>

const decodeValue = <A>(schema: Decoder<A>, value: unknown): Effect.Effect<A, string> =>
  Schema.isSchema(schema)
    ? Effect.mapError(Schema.decodeUnknownEffect(Schema.toCodecJson(schema))(value), SchemaValidation.describe)
    : Effect.flatMap(
        Effect.promise(async () => schema["~standard"].validate(value)),
        (validation) =>
          validation.issues
            ? Effect.fail(SchemaValidation.describeIssues(validation.issues))
            : Effect.succeed(validation.value)
      )

/** The option of `callToolAs` that types a tool's error. */
export interface FailureOptions<E> {
  /** The schema of the tool's declared `failure`. A matching error is raised decoded, and any other as `ToolFailed`. */
  readonly failure?: Decoder<E> | undefined
}

/** An error's fields are its `structuredContent`, or else the JSON on the last line of its text. */
const decodeToolFailure = <E>(schema: Decoder<E>, result: Mcp.CallToolResult, text: string): Effect.Effect<E, string> =>
  decodeValue(
    schema,
    result.structuredContent ?? Result.getOrElse(Json.parse(text.slice(text.lastIndexOf("\n") + 1)), () => text)
  )

/** Decodes `structuredContent`. Without that field, decodes the text content, as a string or else as JSON. */
export const decodeToolResult = <A, E>(
  schema: Decoder<A>,
  failure: Decoder<E> | undefined,
  result: Mcp.CallToolResult,
  makeError: ErrorFactory
): Effect.Effect<Result.Result<A, E>, ClientError> => {
  const blocks = result.isError === true ? result.content : result.content.filter((block) => !isStateNotice(block))
  const text = blocks.flatMap((block) => (block.type === "text" ? [block.text] : [])).join("\n")
  if (result.isError === true) {
    const makeToolFailedError = () => makeError({ _tag: "ToolFailed", result }, "answered", text)
    if (failure === undefined) return Effect.fail(makeToolFailedError())
    return Effect.mapBoth(decodeToolFailure(failure, result, text), {
      onSuccess: Result.fail,
      onFailure: makeToolFailedError
    })
  }
  const parseResult = result.structuredContent === undefined ? Json.parse(text) : undefined
  const decodedOutput =
    parseResult === undefined
      ? decodeValue(schema, result.structuredContent)
      : Result.isFailure(parseResult)
        ? decodeValue(schema, text)
        : Effect.catch(decodeValue(schema, text), () => decodeValue(schema, parseResult.success))
  return Effect.mapBoth(decodedOutput, {
    onSuccess: Result.succeed,
    onFailure: (reason) => makeInvalidResultError(makeError, result, reason)
  })
}
