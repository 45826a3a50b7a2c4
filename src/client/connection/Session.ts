/** A connection after its handshake, with one interface for legacy and modern protocol versions. */
import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as Predicate from "effect/Predicate"
import type * as Scope from "effect/Scope"
import * as RequestMeta from "../../protocol/RequestMeta.ts"
import type { JsonObject } from "../../protocol/Json.ts"
import * as JsonRpc from "../../protocol/JsonRpc.ts"
import * as Mcp from "../../protocol/Mcp.ts"
import { quoteText } from "../../protocol/McpError.ts"
import type { Call, Send } from "../Call.ts"
import type { ErrorFactory, ClientError } from "../ClientError.ts"
import * as TaskIdentity from "../TaskIdentity.ts"
import { type HandshakeResult, type ServerInfo, withTasks } from "./Handshake.ts"
import type { Settings, TransportName } from "./Channel.ts"
import type { Rpc } from "./Rpc.ts"
import * as LegacyTasks from "./LegacyTasks.ts"

export const LISTS: unique symbol = Symbol("lists")

/** Changes to the lists, or to the resource with this URI. */
export type Topic = typeof LISTS | string

export interface Session {
  readonly server: ServerInfo
  readonly transport: TransportName
  /** False for modern protocol versions, and for an HTTP server that assigned no session id. */
  readonly hasSession: boolean
  readonly send: Send
  /** Sends the cheapest request of the protocol version, outside any call. */
  readonly ping: Effect.Effect<unknown, ClientError>
  /** Subscribes to notifications for `topic`. Completes when they are no longer delivered. */
  readonly watchTopic: (topic: Topic, onWatching: () => void) => Effect.Effect<void, ClientError>
  /** `notifyRootsChanged` and `setLogLevel` are no-ops for a modern server, which stores no roots and no log level. */
  readonly notifyRootsChanged: Effect.Effect<void, ClientError>
  readonly setLogLevel: (level: Mcp.LogLevel) => Effect.Effect<void, ClientError>
  readonly awaitFailure: Effect.Effect<never, ClientError>
}

type Operations = Pick<Session, "send" | "ping" | "watchTopic" | "notifyRootsChanged" | "setLogLevel">

const { clientCapabilities, clientInfo, logLevel, protocolVersion } = Mcp.MetaKey

/** A tool call always has a progress token, because progress resets the idle timeout of a long call. */
const getProgressToken = (id: number, method: string, call: Call): number | undefined =>
  method === "tools/call" || call.options.onProgress !== undefined ? id : undefined

/**
 * Adds the call's `meta`, its progress token and, for a modern protocol version, `clientContext` to `params`. The last
 * two describe one hop, so they replace or clear the values in a forwarded request.
 */
const withMeta = (
  params: JsonObject | undefined,
  { options: { meta } }: Call,
  progressToken: number | undefined,
  clientContext?: RequestMeta.ClientContext
): JsonObject | undefined => {
  if ((clientContext ?? progressToken ?? meta ?? params?._meta) === undefined) return params
  // Assignments, because V8 is slow to define computed keys in a literal that has a spread.
  const requestMeta: Record<string, unknown> = { ...RequestMeta.getMeta(params), ...meta }
  requestMeta[protocolVersion] = clientContext?.revision.version
  requestMeta[clientCapabilities] = clientContext?.capabilities
  requestMeta[clientInfo] = clientContext?.clientInfo
  requestMeta[logLevel] = clientContext?.logLevel
  requestMeta.progressToken = progressToken
  return { ...params, _meta: requestMeta }
}

const getLogLevel = ({ options }: Call, settings: Settings): Mcp.LogLevel | undefined =>
  options.logLevel ?? settings.logLevel() ?? (options.onLog === undefined ? undefined : "info")

const makeModernOperations = (
  rpc: Rpc,
  { revision, server }: HandshakeResult,
  makeError: ErrorFactory,
  settings: Settings
): Operations => {
  const clientContext: RequestMeta.ClientContext = {
    revision,
    capabilities: withTasks(settings.capabilities),
    clientInfo: settings.clientInfo,
    logLevel: undefined
  }
  const requestMeta = RequestMeta.write(clientContext)
  const sendsParamHeaders = rpc.channel.transport === "http"
  rpc.ignoreRequests()

  const sendModernRequest: Send = (requestedMethod, params, call) => {
    // Modern protocol versions have no `ping`, and `server/discover` is their cheapest request.
    const method = requestedMethod === "ping" ? "server/discover" : requestedMethod
    const id = rpc.allocateRequestId()
    const callContext = {
      ...clientContext,
      capabilities: call.options.capabilities ?? clientContext.capabilities,
      logLevel: getLogLevel(call, settings)
    }
    const progressToken = getProgressToken(id, method, call)
    const request = JsonRpc.makeRequest(id, method, withMeta(params, call, progressToken, callContext))
    return sendsParamHeaders && method === "tools/call"
      ? Effect.flatMapEager(settings.getParamHeaders(params), (headers) => rpc.request(request, call, headers))
      : rpc.request(request, call)
  }

  const { prompts, resources, tools } = server.capabilities
  const listFilter: Mcp.SubscriptionFilter = {
    ...(tools?.listChanged && { toolsListChanged: true }),
    ...(prompts?.listChanged && { promptsListChanged: true }),
    ...(resources?.listChanged && { resourcesListChanged: true })
  }

  const watchTopic = Effect.fnUntraced(function* (topic: Topic, onWatching: () => void) {
    if (topic === LISTS && Object.keys(listFilter).length === 0) {
      onWatching()
      return yield* Effect.never
    }
    const rejection = Deferred.makeUnsafe<never, ClientError>()
    const notifications = topic === LISTS ? listFilter : { resourceSubscriptions: [topic] }
    const request = JsonRpc.makeRequest(rpc.allocateRequestId(), "subscriptions/listen", {
      notifications,
      _meta: requestMeta
    })
    const onGranted = ({ notifications: grantedFilter }: JsonObject): void => {
      const uris = Predicate.isObject(grantedFilter) ? grantedFilter.resourceSubscriptions : undefined
      if (topic === LISTS || (Array.isArray(uris) && uris.includes(topic))) return onWatching()
      const error = makeError("InvalidRequest", "answered", `The server granted no subscription to ${quoteText(topic)}`)
      Deferred.doneUnsafe(rejection, Effect.fail(error))
    }
    yield* Effect.raceFirst(Deferred.await(rejection), rpc.listen(request, onGranted))
  })

  const ping = Effect.suspend(() =>
    rpc.request(JsonRpc.makeRequest(rpc.allocateRequestId(), "server/discover", { _meta: requestMeta }))
  )

  return {
    send: TaskIdentity.withVerification(sendModernRequest),
    ping,
    watchTopic,
    notifyRootsChanged: Effect.void,
    setLogLevel: () => Effect.void
  }
}

const makeLegacyOperations = (
  rpc: Rpc,
  { server }: HandshakeResult,
  settings: Settings,
  hasSession: boolean
): Operations => {
  let sessionLevel: Mcp.LogLevel | undefined

  const sendRequest = (method: string, params: JsonObject): Effect.Effect<JsonObject, ClientError> =>
    Effect.suspend(() => rpc.request(JsonRpc.makeRequest(rpc.allocateRequestId(), method, params)))

  const setLogLevel = (requestedLevel: Mcp.LogLevel): Effect.Effect<void, ClientError> =>
    server.capabilities.logging === undefined
      ? Effect.void
      : Effect.map(
          sendRequest("logging/setLevel", { level: requestedLevel }),
          () => void (sessionLevel = requestedLevel)
        )

  const sendNow: Send = (method, params, call) => {
    const id = rpc.allocateRequestId()
    const progressToken = getProgressToken(id, method, call)
    return rpc.request(JsonRpc.makeRequest(id, method, withMeta(params, call, progressToken)), call)
  }

  const sendLegacyRequest: Send = (method, params, call) => {
    const requestedLevel = getLogLevel(call, settings)
    // A call only makes the session's level more verbose. `Rpc` filters each call's messages by that call's level.
    return requestedLevel === undefined ||
      (sessionLevel !== undefined && Mcp.getSeverity(sessionLevel) <= Mcp.getSeverity(requestedLevel))
      ? sendNow(method, params, call)
      : Effect.flatMap(Effect.ignore(setLogLevel(requestedLevel)), () => sendNow(method, params, call))
  }

  const watchTopic = Effect.fnUntraced(function* (topic: Topic, onWatching: () => void) {
    yield* rpc.channel.listen
    if (topic !== LISTS) {
      yield* sendRequest("resources/subscribe", { uri: topic })
      yield* Effect.addFinalizer(() =>
        Effect.ignore(Effect.timeout(sendRequest("resources/unsubscribe", { uri: topic }), "1 second"))
      )
    }
    onWatching()
    return yield* Effect.never
  }, Effect.scoped)

  const { capabilities, requiresTask } = settings
  const send = TaskIdentity.withVerification(sendLegacyRequest, hasSession)
  return {
    send: LegacyTasks.isSupportedByServer(server.capabilities) ? LegacyTasks.make(send, requiresTask) : send,
    ping: sendRequest("ping", {}),
    watchTopic,
    setLogLevel,
    notifyRootsChanged:
      capabilities.roots?.listChanged === true
        ? Effect.suspend(() => rpc.channel.post(JsonRpc.makeNotification("notifications/roots/list_changed")))
        : Effect.void
  }
}

export const make = Effect.fnUntraced(function* (
  rpc: Rpc,
  handshakeResult: HandshakeResult,
  makeError: ErrorFactory,
  settings: Settings
): Effect.fn.Return<Session, never, Scope.Scope> {
  const { channel } = rpc
  const hasSession = !handshakeResult.revision.stateless && (channel.hasSessionId?.() ?? true)
  const operations = handshakeResult.revision.stateless
    ? makeModernOperations(rpc, handshakeResult, makeError, settings)
    : makeLegacyOperations(rpc, handshakeResult, settings, hasSession)
  const sessionClosed = Deferred.makeUnsafe<void>()
  yield* Effect.addFinalizer(() => Deferred.succeed(sessionClosed, undefined))

  const { elicitation, roots, sampling } = settings.capabilities
  // Many servers send input requests on the session's GET stream instead of the call's stream.
  if (!handshakeResult.revision.stateless && (elicitation ?? sampling ?? roots) !== undefined) yield* channel.listen
  const level = settings.logLevel()
  if (level !== undefined) yield* Effect.ignore(operations.setLogLevel(level))

  return {
    ...operations,
    server: handshakeResult.server,
    transport: channel.transport,
    hasSession,
    watchTopic: (topic, onWatching) =>
      Effect.raceFirst(operations.watchTopic(topic, onWatching), Deferred.await(sessionClosed)),
    awaitFailure: channel.awaitFailure
  }
})
