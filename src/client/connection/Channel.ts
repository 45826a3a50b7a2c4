/** The `Channel` interface, its settings, and the message encoding that its implementations share. */
import type * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import type * as Schedule from "effect/Schedule"
import * as Codec from "../../protocol/Codec.ts"
import type { JsonObject } from "../../protocol/Json.ts"
import * as JsonRpc from "../../protocol/JsonRpc.ts"
import type * as Mcp from "../../protocol/Mcp.ts"
import { SplitFrame } from "../../protocol/SplitFrame.ts"
import type { Frame } from "../../transport/Transport.ts"
import * as ClientError from "../ClientError.ts"
import type { Credentials } from "../Credentials.ts"
import type { Handlers } from "../InputHandlers.ts"
import * as Repair from "../Repair.ts"

export type TransportName = "http" | "sse" | "ws" | "stdio" | "memory"

export type ExtraHeaders = Readonly<Record<string, string>>

/**
 * Receives every message that is not a matched response. `relatedRequestId` identifies the request whose stream
 * carried the message, if any.
 */
export type MessageHandler = (incoming: JsonRpc.Incoming, relatedRequestId?: JsonRpc.RequestId) => void

/** Whether a request may have reached the server. A channel clears `isSent` while the request is queued. */
export interface Delivery {
  isSent: boolean
}

/** Exchanges messages with one server, and matches responses to requests without interpreting their content. */
export interface Channel {
  readonly transport: TransportName
  /** Sends `request` and waits for its result. Interruption discards the response and sends no cancellation. */
  readonly exchange: (
    request: JsonRpc.Request,
    headers?: ExtraHeaders,
    delivery?: Delivery
  ) => Effect.Effect<JsonObject, ClientError.ClientError>
  readonly post: (message: JsonRpc.Notification | JsonRpc.Response) => Effect.Effect<void, ClientError.ClientError>
  /** Ensures that a legacy server's unsolicited messages can arrive, until the channel closes. */
  readonly listen: Effect.Effect<void>
  /** For Streamable HTTP: whether the server assigned an `Mcp-Session-Id`. */
  readonly hasSessionId?: () => boolean
  /** Fails once no new request can succeed. */
  readonly awaitFailure: Effect.Effect<never, ClientError.ClientError>
}

/** The settings needed to open a transport and to encode its messages. */
export interface TransportSettings {
  readonly auth: Credentials | undefined
  readonly codec: Codec.Codec
  readonly limits: Codec.Limits & { readonly maxMessageBytes: number }
}

/** The settings that all connections of one client share. */
export interface Settings extends TransportSettings {
  readonly service: string | undefined
  readonly clientInfo: Mcp.Implementation
  readonly capabilities: Mcp.ClientCapabilities
  readonly handlers: Handlers
  readonly probeTimeout: Duration.Input
  /** The delays before a child process is restarted or a stream is reopened. */
  readonly restart: Schedule.Schedule<unknown>
  /** The delays before a request's interrupted stream is resumed. The request fails when the schedule ends. */
  readonly resume: Schedule.Schedule<unknown>
  /** The client's `timeout`, which a call may override. */
  readonly timeoutMs: number
  readonly logLevel: () => Mcp.LogLevel | undefined
  /** Returns the `Mcp-Param-*` headers for the arguments of a `tools/call`. */
  readonly getParamHeaders: (params: JsonObject | undefined) => Effect.Effect<ExtraHeaders | undefined>
  /** Whether the tool of a `tools/call` runs only as a task. */
  readonly requiresTask: (params: JsonObject | undefined) => Effect.Effect<boolean>
  readonly onNotification: (notification: JsonRpc.Notification) => void
  /** Called when notifications may have been missed. */
  readonly onGap: () => void
  /** Called after a reconnection, which may have reached a different server. */
  readonly onReconnect: () => void
}

const repairMessage = (incoming: JsonRpc.Incoming): JsonRpc.Incoming => {
  if (incoming._tag !== "Malformed" || incoming.value === undefined) return incoming
  const repairedMessage = JsonRpc.classify(Repair.repairEnvelope(incoming.value))
  return repairedMessage._tag === "Malformed" ? incoming : repairedMessage
}

export const decodeFrame = (
  { codec, limits }: TransportSettings,
  frame: Frame | SplitFrame
): ReadonlyArray<JsonRpc.Incoming> => {
  if (typeof frame !== "string" && !(frame instanceof SplitFrame))
    return [{ _tag: "Malformed", id: undefined, isResponse: false, error: frame }]
  const decodedFrame = Codec.decode(codec, frame, limits)
  return decodedFrame._tag === "Batch" ? decodedFrame.members.map(repairMessage) : [repairMessage(decodedFrame)]
}

/** Whether a channel should leave the large values of its messages encoded, in both directions. */
export const splitsFrames = ({ codec }: TransportSettings): boolean => codec.decodeSplit !== undefined

/** Returns a function that calls `encode`, and returns a `ClientError` if it throws. */
const makeEncoder =
  <A>(encode: (settings: TransportSettings, message: JsonRpc.Message) => A) =>
  (
    settings: TransportSettings,
    makeError: ClientError.ErrorFactory,
    message: JsonRpc.Message
  ): A | ClientError.ClientError => {
    try {
      return encode(settings, message)
    } catch {
      return makeError("InvalidRequest", "not-run", "The message cannot be serialized as JSON")
    }
  }

export const encodeMessage = makeEncoder(({ codec }, message) => codec.encode(message))

const toBody = ({ codec }: TransportSettings, message: JsonRpc.Message): string | ReadonlyArray<Uint8Array> =>
  Codec.isJson(codec) ? Codec.encodeBody(codec, message) : codec.encode(message)

/** Like `encodeMessage`, but may return UTF-8 chunks if `message` has a large value. */
export const encodeBody = makeEncoder(toBody)

/** Like `encodeBody`, but joins the chunks. */
export const encodeContiguous = makeEncoder((settings, message): string | Uint8Array => {
  const body = toBody(settings, message)
  return typeof body === "string" ? body : Buffer.concat(body)
})

/** A response, or a malformed message that was intended as a response. */
export type IncomingResponse = Extract<JsonRpc.Incoming, { readonly _tag: "Response" | "Malformed" }>

export const isResponse = (incoming: JsonRpc.Incoming): incoming is IncomingResponse =>
  incoming._tag === "Response" || (incoming._tag === "Malformed" && incoming.isResponse)

/** The client sends numeric ids, which some servers echo as strings. */
export const getResponseId = (response: IncomingResponse): JsonRpc.RequestId | undefined =>
  Repair.parseNumber(response._tag === "Response" ? response.message.id : response.id) ?? undefined

export const makeUnreadableError = (makeError: ClientError.ErrorFactory, reason: string): ClientError.ClientError =>
  makeError("InvalidResponse", "unknown", `The response could not be read (${reason})`)

export const toResult = (
  makeError: ClientError.ErrorFactory,
  response: IncomingResponse
): Effect.Effect<JsonObject, ClientError.ClientError> => {
  if (response._tag === "Malformed") return Effect.fail(makeUnreadableError(makeError, response.error.message))
  const { message } = response
  return "result" in message
    ? Effect.succeed(message.result)
    : Effect.fail(ClientError.fromPeer(makeError, message.error))
}
