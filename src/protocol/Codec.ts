import * as Context from "effect/Context"
import * as Layer from "effect/Layer"
import * as Result from "effect/Result"
import * as Json from "./Json.ts"
import * as JsonRpc from "./JsonRpc.ts"
import * as LazyValues from "./LazyValues.ts"
import * as McpError from "./McpError.ts"
import type { SplitFrame } from "./SplitFrame.ts"

/** The limits that `decode` enforces. The transport has already enforced `maxMessageBytes`. */
export interface Limits {
  /** The maximum nesting depth of objects and arrays. */
  readonly maxDepth: number
  /** The maximum number of messages in a batch. */
  readonly maxBatch: number
}

/** The content of one frame: a message, a batch of messages, or the reason why it is malformed. */
export type Decoded = JsonRpc.Incoming | { readonly _tag: "Batch"; readonly members: ReadonlyArray<JsonRpc.Incoming> }

/** Converts between JSON-RPC messages and frames. A frame is one line of text, so that every transport can carry it. */
export interface Codec {
  /** Never throws: an invalid `frame` is `Malformed`. Keeps unknown fields and all digits of every integer. */
  readonly decode: (frame: string, limits: Limits) => Decoded
  /** Returns a frame without line breaks. Throws only if `message` contains a value that cannot be encoded. */
  readonly encode: (message: JsonRpc.Message) => string
  /**
   * Joins `frames`, each a result of `encode`, into one frame that `decode` reads as a batch.
   *
   * @default A JSON array of the frames
   */
  readonly encodeBatch?: ((frames: ReadonlyArray<string>) => string) | undefined
  /**
   * Returns the same content as `encode`, optionally as UTF-8 chunks that a socket can write without a copy.
   *
   * @default `encode`
   */
  readonly encodeBody?: ((message: JsonRpc.Message) => string | ReadonlyArray<Uint8Array>) | undefined
  /** @internal Replaces a transport's UTF-8 decoding. Only a router's variant of `json` has it. */
  readonly decodeSplit?: ((bytes: Uint8Array) => string | SplitFrame | McpError.McpError) | undefined
}

export declare namespace Codec {
  export type { Decoded, Limits }
  /** A JSON-RPC request, notification or response. */
  export type Message = JsonRpc.Message
}

/** The cached encodings of the end of a response with a constant result. */
interface CachedEncoding {
  text?: string
  bytes?: Uint8Array
}

// Shared by all servers, but holds no server state: each entry depends only on its key, and is collected with it.
const constants = new WeakMap<Json.JsonObject, CachedEncoding>()

/** Marks `result` as immutable, so that it is encoded once however often it is sent. */
export const markConstant = <A extends Json.JsonObject>(result: A): A => {
  constants.set(result, {})
  return result
}

/** Whether `result` was passed to `markConstant`. */
export const isConstant = (result: Json.JsonObject): boolean => constants.has(result)

const encodeResponseHead = (id: JsonRpc.RequestId): string => `{"jsonrpc":"2.0","id":${Json.stringify(id)},"result":`

const encodeResponseTail = (result: Json.JsonObject): string => `${Json.stringify(result)}}`

const makeMalformed = (error: McpError.McpError): Decoded => ({
  _tag: "Malformed",
  id: undefined,
  isResponse: false,
  error
})

/** Validates a parsed `value` as a message or a batch. Enforces `limits.maxBatch`; the parser enforces `maxDepth`. */
export const fromValue = (value: unknown, limits: Limits): Decoded => {
  if (!Array.isArray(value)) return JsonRpc.classify(value)
  if (value.length === 0) return makeMalformed(McpError.invalidRequest("The batch is empty"))
  if (value.length > limits.maxBatch) {
    return makeMalformed(McpError.invalidRequest(`The batch has more members than maxBatch (${limits.maxBatch})`))
  }
  return { _tag: "Batch", members: value.map(JsonRpc.classify) }
}

const decodeJson = (frame: string, limits: Limits): Decoded => {
  const parseResult = Json.parse(frame, limits.maxDepth)
  const decodedFrame = Result.isFailure(parseResult)
    ? makeMalformed(parseResult.failure)
    : fromValue(parseResult.success, limits)
  if (decodedFrame._tag !== "Malformed" || decodedFrame.id !== undefined) return decodedFrame
  // Other output on a child's stdout, such as a log line, must not fail a call.
  const mayBeResponse =
    decodedFrame.error.reason._tag === "InvalidRequest" && /"jsonrpc"/.test(frame) && /"result"/.test(frame)
  return { ...decodedFrame, mayBeResponse }
}

const encodeJson = (message: JsonRpc.Message): string => {
  if (!("result" in message)) return Json.stringify(message)
  const cachedEncoding = constants.get(message.result)
  return cachedEncoding === undefined
    ? Json.stringify(message)
    : encodeResponseHead(message.id) + (cachedEncoding.text ??= encodeResponseTail(message.result))
}

const encodeJsonBody = (message: JsonRpc.Message): string | ReadonlyArray<Uint8Array> => {
  if (!("result" in message)) return LazyValues.serializeValue(message)
  const cachedEncoding = constants.get(message.result)
  if (cachedEncoding === undefined) return LazyValues.serializeValue(message)
  return [
    Buffer.from(encodeResponseHead(message.id)),
    (cachedEncoding.bytes ??= Buffer.from(encodeResponseTail(message.result)))
  ]
}

const encodeJsonBatch = (frames: ReadonlyArray<string>): string => `[${frames.join(",")}]`

/** The wire format of the MCP specification. */
export const json = {
  decode: decodeJson,
  encode: encodeJson,
  encodeBatch: encodeJsonBatch,
  encodeBody: encodeJsonBody
} as const satisfies Codec

/** Whether `codec` is the built-in JSON codec. */
export const isJson = (codec: Codec): boolean => codec === json || codec.decodeSplit !== undefined

/** Decodes `frame`, which is text or a result of `codec.decodeSplit`. */
export const decode = (codec: Codec, frame: string | SplitFrame, limits: Limits): Decoded => {
  if (typeof frame === "string") return codec.decode(frame, limits)
  const decodedFrame = fromValue(frame.parse(limits.maxDepth), limits)
  if (decodedFrame._tag !== "Malformed") return decodedFrame
  // An error's position must refer to the text that the peer sent.
  return codec.decode(frame.toText(), limits)
}

/** Joins `frames` into one batch with `codec`. */
export const encodeBatch = (codec: Codec, frames: ReadonlyArray<string>): string =>
  codec.encodeBatch?.(frames) ?? encodeJsonBatch(frames)

/** Encodes `message` with `codec`, in the form that is cheapest to write to a socket. */
export const encodeBody = (codec: Codec, message: JsonRpc.Message): string | ReadonlyArray<Uint8Array> =>
  codec.encodeBody?.(message) ?? codec.encode(message)

const reference = Context.Reference<Codec>("narrows/Codec", { defaultValue: () => json })

/**
 * The codec of each server, client and router whose layer it is provided to. Both peers need the same codec.
 *
 * @default Codec.json
 * @example
 * const toBase64 = (text: string) => Buffer.from(text).toString("base64")
 * const fromBase64 = (frame: string) => Buffer.from(frame, "base64").toString()
 * const Base64Codec = Codec.layer({
 *   decode: (frame, limits) => Codec.json.decode(fromBase64(frame), limits),
 *   encode: (message) => toBase64(Codec.json.encode(message)),
 *   encodeBatch: (frames) => toBase64(Codec.json.encodeBatch(frames.map(fromBase64)))
 * })
 */
export const Codec = Object.assign(reference, {
  /** The wire format of the MCP specification. */
  json,
  /** Returns a layer that provides `codec`. */
  layer: (codec: Codec): Layer.Layer<never> => Layer.succeed(reference, codec),
  /** For a `decode` with its own parser: validates a parsed value as a message or a batch. */
  fromValue,
  /** For a `decode` with its own parser: returns a parse error. The peer receives `message`. */
  parseError: (message: string): Decoded => makeMalformed(McpError.parseError(message))
})

/** The default limits on incoming messages, for clients and servers. */
export const defaultLimits = { maxMessageBytes: 16 * 1024 * 1024, maxDepth: 128, maxBatch: 100 } as const
