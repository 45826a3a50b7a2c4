/** The Streamable HTTP transport, for all protocol versions on one endpoint. */
import * as Effect from "effect/Effect"
import * as Codec from "../../protocol/Codec.ts"
import type * as JsonRpc from "../../protocol/JsonRpc.ts"
import * as McpError from "../../protocol/McpError.ts"
import { checkRequest, getHeader, type Headers } from "../../protocol/McpHeaders.ts"
import * as Revision from "../../protocol/Revision.ts"
import type { Session } from "../../store/SessionStore.ts"
import * as Http from "../../transport/Http.ts"
import type { Engine } from "../engine/Engine.ts"
import * as MessageRouter from "../engine/MessageRouter.ts"
import { type EncodedResponse, type SendResponse, serveInFiber } from "../engine/RequestRunner.ts"
import { DEFAULT_LOG_LEVEL, getSessionClientContext } from "../engine/Sessions.ts"
import * as Request from "../Request.ts"
import * as Endpoint from "./Endpoint.ts"
import * as StreamReplay from "./StreamReplay.ts"
import * as NotificationStream from "./NotificationStream.ts"
import * as PostResponse from "./PostResponse.ts"

type Dependencies = MessageRouter.Dependencies &
  NotificationStream.Dependencies &
  PostResponse.Dependencies &
  StreamReplay.Dependencies

/** Returns the session that the `Mcp-Session-Id` header names, or undefined if the `sessions` setting is off. */
const loadSession = (
  { sessions, settings }: Pick<Engine, "sessions" | "settings">,
  headers: Headers,
  connectionInfo: Request.ConnectionInfo
): Effect.Effect<Session | undefined, McpError.McpError> => {
  const version = getHeader(headers, "mcp-protocol-version")
  if (version !== undefined && Revision.find(version) === undefined)
    return Effect.fail(McpError.unsupportedVersion(version, Revision.versions))
  if (!settings.sessions) return Effect.undefined
  const sessionId = getHeader(headers, "mcp-session-id")
  if (sessionId !== undefined) return sessions.load(sessionId, connectionInfo)
  return Effect.fail(
    McpError.invalidRequest(
      `No Mcp-Session-Id header. Send initialize first, or use ${Revision.newest.version}, which needs no session`
    )
  )
}

/** Returns the caller of a session-based request. Without a `session`, only its protocol version is known. */
const makeSessionCaller = (
  session: Session | undefined,
  headers: Headers,
  connectionInfo: Request.ConnectionInfo
): Request.Caller => {
  if (session !== undefined)
    return Request.makeCaller(connectionInfo, getSessionClientContext(session), getHeader(headers, "mcp-session-id"))
  const revision = Revision.find(getHeader(headers, "mcp-protocol-version")) ?? Revision.assumed
  const clientContext = { revision, capabilities: {}, clientInfo: undefined, logLevel: DEFAULT_LOG_LEVEL } as const
  return Request.makeCaller(connectionInfo, clientContext, undefined)
}

/**
 * The `Peer` of a single POST request. Its session is in the `SessionStore`, and its calls may run on other replicas.
 */
class PostPeer implements MessageRouter.Peer {
  readonly connectionInfo: Request.ConnectionInfo
  readonly connectionId = undefined
  readonly isStateless: boolean
  readonly #engine: Dependencies
  readonly #headers: Headers
  readonly #response: Http.HttpResponse
  readonly #accepts: Http.AcceptedTypes
  /** Set by `loadCaller`. */
  #session: Session | undefined

  constructor(
    engine: Dependencies,
    headers: Headers,
    response: Http.HttpResponse,
    connectionInfo: Request.ConnectionInfo,
    accepts: Http.AcceptedTypes
  ) {
    this.connectionInfo = connectionInfo
    this.isStateless = Revision.find(getHeader(headers, "mcp-protocol-version"))?.stateless === true
    this.#engine = engine
    this.#headers = headers
    this.#response = response
    this.#accepts = accepts
  }

  validateStatelessRequest(request: JsonRpc.Request): McpError.McpError | undefined {
    return (
      checkRequest(request, this.#headers) ??
      (request.method === "subscriptions/listen" && !this.#accepts.sse
        ? McpError.httpRejection(406, "subscriptions/listen needs text/event-stream in Accept")
        : undefined)
    )
  }

  loadCaller(): Effect.Effect<Request.Caller, McpError.McpError> {
    return Effect.mapEager(loadSession(this.#engine, this.#headers, this.connectionInfo), (session) => {
      this.#session = session
      return makeSessionCaller(session, this.#headers, this.connectionInfo)
    })
  }

  /** Nothing is streamed before this response, because its headers must carry the session id. */
  serveInitialize(request: JsonRpc.Request, caller: Request.Caller): MessageRouter.RoutingEffect {
    const { requestRunner, sessions, settings } = this.#engine
    return Effect.gen({ self: this }, function* () {
      const encodedResponse = yield* serveInFiber((send: SendResponse) =>
        requestRunner.serve(MessageRouter.makeRequest(request, caller, Request.responseOnlyChannel), send)
      )
      if (encodedResponse?.isError === false && settings.sessions)
        this.#response.setHeader("mcp-session-id", yield* sessions.open(caller))
      yield* this.#makeResponse([], caller).send(encodedResponse)
    })
  }

  serveRequest(request: JsonRpc.Request, caller: Request.Caller): Effect.Effect<void> {
    const response = this.#makeResponse([request], caller)
    return response.supervise(response.serveRequest(request, (encodedResponse) => response.send(encodedResponse)))
  }

  serveBatch(
    requests: ReadonlyArray<JsonRpc.Request>,
    caller: Request.Caller,
    runBatch: MessageRouter.RunBatch
  ): Effect.Effect<void> {
    const response = this.#makeResponse(requests, caller)
    const runRequests = runBatch((request) => serveInFiber((send) => response.serveRequest(request, send)))
    return response.supervise(Effect.flatMap(runRequests, (responses) => response.sendBatch(responses)))
  }

  receiveResponse(sessionId: string | undefined, response: JsonRpc.Response): MessageRouter.RoutingEffect {
    return this.#engine.serverRequests.receiveResponse(sessionId, response)
  }

  cancelRequest(sessionId: string, requestId: JsonRpc.RequestId): MessageRouter.RoutingEffect {
    return this.#engine.sessions.cancel(sessionId, requestId)
  }

  notifyRootsChanged(sessionId: string): MessageRouter.RoutingEffect {
    return this.#engine.sessions.notifyRootsChanged(sessionId)
  }

  acknowledge(): void {
    this.#response.send(202, {})
  }

  sendRejection(rejection: EncodedResponse): Effect.Effect<void> {
    return Effect.sync(() => Endpoint.sendResponse(this.#response, rejection))
  }

  #makeResponse(requests: ReadonlyArray<JsonRpc.Request>, caller: Request.Caller): PostResponse.PostResponse {
    const post = { response: this.#response, accepts: this.#accepts, caller, session: this.#session, requests }
    return new PostResponse.PostResponse(this.#engine, post)
  }
}

/** Returns the handler of the MCP endpoint. Call it once per server, because it holds the limit on replayed streams. */
export const make = (engine: Dependencies): Endpoint.Handle => {
  const { activeWork, codec, sessions, settings } = engine
  const replayStream = StreamReplay.make(engine)
  const hasGetStream = settings.sessions && settings.streamMode !== "json-only"

  const makeMethodNotAllowedError = (message: string): McpError.McpError =>
    McpError.httpRejection(405, message, {
      allow: ["POST", hasGetStream ? "GET" : [], settings.sessions ? "DELETE" : []].flat().join(", ")
    })

  const handlePost: Endpoint.Handle = (request, response, connectionInfo) => {
    const error = Endpoint.validateJsonContentType(request)
    if (error !== undefined) return Effect.fail(error)
    const accepts = Http.parseAccept(getHeader(request.headers, "accept"))
    if (!accepts.json && !accepts.sse) {
      return Effect.fail(McpError.httpRejection(406, "Accept must allow application/json or text/event-stream"))
    }
    const peer = new PostPeer(engine, request.headers, response, connectionInfo, accepts)
    // Only the JSON codec can use a body that the host framework has parsed.
    const parsedBody = Codec.isJson(codec) ? request.getParsedBody?.(settings) : undefined
    if (parsedBody !== undefined) return MessageRouter.routeMessage(engine, peer, Codec.fromValue(parsedBody, settings))
    const splitBody = codec.decodeSplit && request.readFrame?.(codec.decodeSplit, settings.maxMessageBytes)
    return Effect.flatMap(splitBody ?? request.readText(settings.maxMessageBytes), (frame) =>
      MessageRouter.routeMessage(engine, peer, Codec.decode(codec, frame, settings))
    )
  }

  /** GET and DELETE apply only to a session. */
  const requireSession = Effect.fnUntraced(function* (
    { headers, method }: Http.HttpRequest,
    connectionInfo: Request.ConnectionInfo
  ) {
    const sessionId = getHeader(headers, "mcp-session-id")
    if (sessionId !== undefined) {
      const session = yield* loadSession(engine, headers, connectionInfo)
      if (session !== undefined)
        return { sessionId, caller: makeSessionCaller(session, headers, connectionInfo), session }
    }
    const message = `This is an MCP endpoint: POST JSON-RPC to it. ${method} needs an Mcp-Session-Id`
    // A client interprets a 405 to GET as "no notification stream", and a 405 to DELETE as "sessions cannot be ended".
    return yield* method === "DELETE" && settings.sessions
      ? McpError.httpRejection(400, message)
      : makeMethodNotAllowedError(message)
  })

  const handleGet: Endpoint.Handle = Effect.fnUntraced(function* (request, response, connectionInfo) {
    if (!hasGetStream) return yield* makeMethodNotAllowedError("This server has no GET stream")
    const { caller, session, sessionId } = yield* requireSession(request, connectionInfo)
    const error = Endpoint.validateSseAccepted(request)
    if (error !== undefined) return yield* error
    if (activeWork.draining.isOpen()) return yield* McpError.shuttingDown()

    const lastEventId = getHeader(request.headers, "last-event-id") ?? ""
    if (lastEventId === "")
      return yield* NotificationStream.serve(engine, { response, caller, session, sessionId, after: undefined })
    if (settings.streamMode !== "resumable-sse") {
      return yield* McpError.invalidRequest(`Streams cannot be resumed when streamMode is ${settings.streamMode}`)
    }
    const id = StreamReplay.parseEventId(lastEventId)
    if (id === undefined)
      return yield* McpError.invalidRequest("Last-Event-ID is not an event id that this server issued")
    yield* id.stream === StreamReplay.getNotificationStreamName(sessionId)
      ? NotificationStream.serve(engine, { response, caller, session, sessionId, after: id.position })
      : replayStream(response, caller, { group: sessionId, stream: id.stream }, id.position)
  })

  const handleDelete: Endpoint.Handle = Effect.fnUntraced(function* (request, response, connectionInfo) {
    yield* sessions.end((yield* requireSession(request, connectionInfo)).sessionId)
    response.send(200, {})
  })

  return (request, response, connectionInfo) => {
    switch (request.method) {
      case "POST":
        return handlePost(request, response, connectionInfo)
      case "GET":
        return handleGet(request, response, connectionInfo)
      case "DELETE":
        return handleDelete(request, response, connectionInfo)
      default:
        return Effect.fail(makeMethodNotAllowedError("This is an MCP endpoint: POST JSON-RPC to it"))
    }
  }
}
