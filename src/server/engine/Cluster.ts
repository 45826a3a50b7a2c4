/** Messaging between replicas over the `Bus`: announcements, and remote procedure calls with failure detection. */
import * as Data from "effect/Data"
import * as Effect from "effect/Effect"
import * as FiberMap from "effect/FiberMap"
import * as Queue from "effect/Queue"
import * as Result from "effect/Result"
import * as Schema from "effect/Schema"
import type * as Scope from "effect/Scope"
import * as Stream from "effect/Stream"
import { BoundedMap } from "../../internal/BoundedMap.ts"
import { ByteBudget } from "../../internal/ByteBudget.ts"
import * as SchemaValidation from "../../protocol/SchemaValidation.ts"
import * as Json from "../../protocol/Json.ts"
import * as Mcp from "../../protocol/Mcp.ts"
import * as McpError from "../../protocol/McpError.ts"
import * as Revision from "../../protocol/Revision.ts"
import type { Bus } from "../../store/Bus.ts"
import type { StoreError } from "../../store/StoreError.ts"
import type { Settings } from "../Settings.ts"
import * as ErrorMapping from "./ErrorMapping.ts"
import * as Ids from "../../internal/Ids.ts"

/** The other replica sent no response to any call within `replicaTimeout`, although the bus was available. */
export class ReplicaGone extends Data.TaggedError("ReplicaGone") {}

export type Emit = (event: Json.JsonObject) => Effect.Effect<void>

export type Procedure<A> = (
  replica: string,
  payload: A,
  emitEvent?: Emit
) => Effect.Effect<Json.JsonObject, McpError.McpError | ReplicaGone>

export interface Cluster {
  readonly replica: string
  /**
   * Registers `handler`, and returns a function that sends a payload to one other replica or to all others. `handler`
   * must not wait, because it blocks later messages.
   */
  readonly registerAnnouncement: <A>(
    name: string,
    schema: Schema.Codec<A>,
    handler: (payload: A) => Effect.Effect<void>
  ) => (payload: A, replica?: string) => Effect.Effect<void, McpError.McpError>
  /**
   * Registers `handler`, and returns a function that calls it on any replica, including this one. Interruption
   * propagates.
   */
  readonly registerProcedure: <A>(
    name: string,
    schema: Schema.Codec<A>,
    handler: (payload: A, emitEvent: Emit) => Effect.Effect<Json.JsonObject, McpError.McpError>
  ) => Procedure<A>
}

const Envelope = Schema.Struct({
  type: Schema.Literals(["announce", "call", "probe", "abort", "event", "running", "unknown", "result", "error"]),
  from: Schema.String,
  /** The name of the announcement or procedure. */
  name: Schema.optional(Schema.String),
  /** The id of the call that the message belongs to. */
  call: Schema.optional(Schema.String),
  payload: Schema.optional(Schema.Unknown)
})
type Envelope = typeof Envelope.Type

const validateEnvelope = SchemaValidation.make(Envelope)
const validateObject = SchemaValidation.make(Mcp.JsonObject)
const validateError = SchemaValidation.make(Mcp.ErrorObject)

const MAX_PROBES = 5
const MAX_TRACKED_REPLICAS = 1024
const EVENT_OVERHEAD_BYTES = 256

interface InboxEntry {
  readonly envelope: Envelope
  readonly bytes: number
}

/** The unread responses of one call that runs on another replica. */
interface Inbox {
  readonly responses: Queue.Queue<InboxEntry>
  /** The size of the events in `responses`, which is reserved in the budget that all inboxes share. */
  eventBytes: number
}

/** Whether `text` is a replica id. An id that a client sent must pass this check before it is used in a topic. */
export const isReplicaId = (text: string): boolean => /^[0-9a-f]{16}$/.test(text)

export const make = Effect.fnUntraced(function* (
  bus: Bus["Service"],
  settings: Settings
): Effect.fn.Return<Cluster, never, Scope.Scope> {
  const localReplica = Ids.generate().slice(0, 16)
  const handlers = new Map<string, (envelope: Envelope) => Effect.Effect<void>>()
  const inboxes = new Map<string, Inbox>()
  const responseCountsByReplica = new BoundedMap<string, number>({ maxEntries: MAX_TRACKED_REPLICAS })
  const eventBudget = new ByteBudget(settings.maxPendingBytes / 4)
  const handlerFibers = yield* FiberMap.make<string, void, never>()
  // On shutdown, wait briefly for responses that are being sent.
  yield* Effect.addFinalizer(() => Effect.timeoutOption(FiberMap.awaitEmpty(handlerFibers), "1 second"))

  const publishEnvelope = (recipient: string, message: Omit<Envelope, "from">): Effect.Effect<void, StoreError> =>
    bus.publish(`replica:${recipient}`, Json.stringify({ ...message, from: localReplica }))

  const sendEnvelope = (recipient: string, message: Omit<Envelope, "from">): Effect.Effect<void, McpError.McpError> =>
    ErrorMapping.mapToUnavailable(publishEnvelope(recipient, message))

  /** The bus has no backpressure, so an event above the call's limit or the shared limit is dropped. */
  const enqueueResponse = (inbox: Inbox, envelope: Envelope, text: string): void => {
    const bytes = envelope.type === "event" ? Json.estimateBytes(text) + EVENT_OVERHEAD_BYTES : 0
    const exceedsCallLimit = inbox.eventBytes > 0 && inbox.eventBytes + bytes > settings.maxMessageBytes
    if (bytes > 0 && (exceedsCallLimit || !eventBudget.tryReserve(bytes))) return
    inbox.eventBytes += bytes
    Queue.offerUnsafe(inbox.responses, { envelope, bytes })
  }

  const releaseEventBytes = (inbox: Inbox, bytes: number): void => {
    inbox.eventBytes -= bytes
    eventBudget.release(bytes)
  }

  const handleEnvelope = (envelope: Envelope, text: string): Effect.Effect<void> => {
    const { call = "", from, name = "", type } = envelope
    switch (type) {
      case "announce":
      case "call":
        return from === localReplica ? Effect.void : (handlers.get(name)?.(envelope) ?? Effect.void)
      case "probe":
        return Effect.ignore(
          sendEnvelope(from, { type: FiberMap.hasUnsafe(handlerFibers, call) ? "running" : "unknown", call })
        )
      case "abort":
        return Effect.asVoid(Effect.forkChild(FiberMap.remove(handlerFibers, call)))
      default: {
        responseCountsByReplica.set(from, (responseCountsByReplica.get(from) ?? 0) + 1)
        const inbox = inboxes.get(call)
        if (inbox !== undefined) enqueueResponse(inbox, envelope, text)
        return Effect.void
      }
    }
  }

  // An invalid message is from another release, and is skipped. Its depth was limited when a client sent it.
  const handleMessage = (text: string): Effect.Effect<void> =>
    Result.match(Result.flatMap(Json.parse(text, Number.POSITIVE_INFINITY), validateEnvelope), {
      onFailure: () => Effect.void,
      onSuccess: (envelope) => Effect.ignoreCause(handleEnvelope(envelope, text), { log: true })
    })

  for (const topic of ["all", localReplica]) {
    const messages = yield* bus.subscribe(`replica:${topic}`)
    yield* Effect.forkScoped(Stream.runForEach(messages, handleMessage), { startImmediately: true })
  }

  const registerHandler = <A>(
    name: string,
    schema: Schema.Codec<A>,
    handler: (payload: A, envelope: Envelope) => Effect.Effect<void>
  ): void => {
    const isValidPayload = Schema.is(schema)
    handlers.set(name, (envelope) =>
      isValidPayload(envelope.payload) ? handler(envelope.payload, envelope) : Effect.void
    )
  }

  const makeConnectionLostError = (): McpError.McpError =>
    McpError.outcomeUnknown("The connection to the replica that runs this call was lost")

  const callRemote = Effect.fnUntraced(function* (replica: string, name: string, payload: unknown, emitEvent: Emit) {
    const call = Ids.generate()
    const inbox: Inbox = { responses: yield* Queue.unbounded<InboxEntry>(), eventBytes: 0 }
    yield* Effect.acquireRelease(
      Effect.sync(() => inboxes.set(call, inbox)),
      () =>
        Effect.sync(() => {
          inboxes.delete(call)
          releaseEventBytes(inbox, inbox.eventBytes)
        })
    )
    const takeResponse = Effect.map(Queue.take(inbox.responses), ({ bytes, envelope }) => {
      releaseEventBytes(inbox, bytes)
      return envelope
    })
    // If the connection is lost after the message was sent, the call may be running.
    yield* Effect.mapError(publishEnvelope(replica, { type: "call", name, call, payload }), (error) =>
      error.isRejected === true ? McpError.unavailable(error.message) : makeConnectionLostError()
    )
    const awaitResponse = Effect.gen(function* () {
      for (let probeCount = 0; probeCount < MAX_PROBES;) {
        const previousResponseCount = responseCountsByReplica.get(replica)
        const response = yield* Effect.timeoutOrElse(takeResponse, {
          duration: settings.replicaTimeout / MAX_PROBES,
          orElse: () =>
            Effect.as(
              Effect.mapError(sendEnvelope(replica, { type: "probe", call }), makeConnectionLostError),
              undefined
            )
        })
        // An overloaded replica responds to earlier messages first, so a response to any call shows that it is running.
        const isSilent = response === undefined && responseCountsByReplica.get(replica) === previousResponseCount
        probeCount = isSilent ? probeCount + 1 : 0
        if (response === undefined || response.type === "running") continue
        const responseBody = Result.getOrElse(validateObject(response.payload), () => ({}))
        if (response.type === "result") return responseBody
        if (response.type !== "event") {
          return yield* Result.match(validateError(response.payload), {
            onFailure: makeConnectionLostError,
            onSuccess: McpError.fromPeer
          })
        }
        yield* emitEvent(responseBody)
      }
      return yield* new ReplicaGone()
    })
    return yield* Effect.onInterrupt(awaitResponse, () => Effect.ignore(sendEnvelope(replica, { type: "abort", call })))
  }, Effect.scoped)

  const registerProcedure: Cluster["registerProcedure"] = (name, schema, handler) => {
    registerHandler(name, schema, (payload, { call = "", from }) => {
      const sendResponse = (type: Envelope["type"], body: unknown): Effect.Effect<void> =>
        Effect.ignore(sendEnvelope(from, { type, call, payload: body }))
      const serveCall = Effect.matchEffect(
        ErrorMapping.catchAsMcpError(
          handler(payload, (event) => sendResponse("event", event)),
          name
        ),
        {
          onSuccess: (result) => sendResponse("result", result),
          onFailure: (error) => sendResponse("error", McpError.toWire(error, Revision.newest).error)
        }
      )
      return Effect.asVoid(FiberMap.run(handlerFibers, call, serveCall))
    })
    return (replica, payload, emitEvent = () => Effect.void) =>
      replica === localReplica ? handler(payload, emitEvent) : callRemote(replica, name, payload, emitEvent)
  }

  return {
    replica: localReplica,
    registerProcedure,
    registerAnnouncement: (name, schema, handler) => {
      registerHandler(name, schema, handler)
      return (payload, replica = "all") => sendEnvelope(replica, { type: "announce", name, payload })
    }
  }
})
