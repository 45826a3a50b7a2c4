/**
 * The client's Streamable HTTP channel. A request with a protocol version in `_meta` is stateless; other requests use a
 * session.
 */
import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as Latch from "effect/Latch"
import * as Result from "effect/Result"
import type * as Scope from "effect/Scope"
import * as Backoff from "../../internal/Backoff.ts"
import type { JsonObject } from "../../protocol/Json.ts"
import * as JsonRpc from "../../protocol/JsonRpc.ts"
import * as McpHeaders from "../../protocol/McpHeaders.ts"
import * as RequestMeta from "../../protocol/RequestMeta.ts"
import * as Revision from "../../protocol/Revision.ts"
import type { Frame } from "../../transport/Transport.ts"
import * as ClientError from "../ClientError.ts"
import type { ResolvedEndpoint } from "../ResolvedEndpoint.ts"
import {
  decodeFrame,
  encodeBody,
  encodeMessage,
  type ExtraHeaders,
  getResponseId,
  type MessageHandler,
  type IncomingResponse,
  isResponse,
  type Channel,
  makeUnreadableError,
  type Settings,
  toResult
} from "./Channel.ts"
import { CookieJar } from "./CookieJar.ts"
import { isOk, type ReceivedResponse } from "./HttpReader.ts"
import { type OriginClient, toStatusError } from "./OriginClient.ts"
import * as SessionExpiry from "./SessionExpiry.ts"
import { isValidHeaderValue, SseConsumer } from "./SseConsumer.ts"

const SESSION_EXPIRED = "The session has expired on the server"

type Attempt<A> = Effect.Effect<A, ClientError.ClientError>

/** The delay before resuming a stream that the server closed without an error or a `retry` field. */
const DEFAULT_POLL_MS = 250

const isFailureResponse = (response: IncomingResponse | undefined): boolean =>
  response?._tag === "Response" && !("result" in response.message)

/** Only a session check has a string id. All other requests have a numeric id. */
const isSessionCheck = ({ id }: JsonRpc.Request): boolean => typeof id === "string"

const isHandshakeRequest = ({ method }: JsonRpc.Request): boolean =>
  method === "initialize" || method === "server/discover"

// Checks the body, because some servers send JSON with an HTML content type.
const isWebPage = ({ body }: ReceivedResponse): boolean => typeof body === "string" && /^\s*</.test(body)

export const make = Effect.fnUntraced(function* (
  http: OriginClient,
  endpoint: ResolvedEndpoint,
  settings: Settings,
  onMessage: MessageHandler
): Effect.fn.Return<Channel, never, Scope.Scope> {
  const scope = yield* Effect.scope
  const { makeError } = endpoint
  const { path } = http
  const channelFailure = Deferred.makeUnsafe<never, ClientError.ClientError>()
  const baseHeaders = {
    ...endpoint.headers,
    "content-type": "application/json",
    accept: "application/json, text/event-stream"
  }
  const cookies = new CookieJar(endpoint.headers)
  const negotiatedHeaders: Record<string, string> = {}
  let sessionHeaders: ExtraHeaders = {}
  let postHeaders: ExtraHeaders = baseHeaders
  let isProbeDenied = false
  let checkCount = 0

  const refreshHeaders = (): void => {
    sessionHeaders = { ...negotiatedHeaders, ...cookies.toHeaders() }
    postHeaders = { ...baseHeaders, ...sessionHeaders }
  }
  const setSessionHeader = (name: string, value: string | undefined): void => {
    if (value === undefined) return
    negotiatedHeaders[name] = value
    refreshHeaders()
  }
  const hasSession = (): boolean => sessionHeaders["mcp-session-id"] !== undefined
  // Without a session any node can respond, and a cookie would only link the requests of different callers.
  const storeCookies = (headers: McpHeaders.Headers): void => {
    if (hasSession() && cookies.update(headers)) refreshHeaders()
  }
  const storeSession = (headers: McpHeaders.Headers): void => {
    setSessionHeader("mcp-session-id", McpHeaders.getHeader(headers, "mcp-session-id"))
    storeCookies(headers)
  }

  const expireSession = (detail: string): ClientError.ClientError => {
    const error = makeError("SessionExpired", "not-run", detail)
    Deferred.doneUnsafe(channelFailure, Effect.fail(error))
    return error
  }

  const handleErrorResponse = (response: ReceivedResponse): ClientError.ClientError => {
    const error = toStatusError(settings, makeError, response)
    storeCookies(response.headers)
    return hasSession() && SessionExpiry.isReported(response, error) ? expireSession(SESSION_EXPIRED) : error
  }

  const openStream = (consumer: SseConsumer): Attempt<ReceivedResponse> => {
    const headers: Record<string, string> = { ...endpoint.headers, ...sessionHeaders, accept: "text/event-stream" }
    if (consumer.lastEventId !== undefined) headers["last-event-id"] = consumer.lastEventId
    return http.send({ method: "GET", path, headers }, consumer)
  }

  const readResult = (consumer: SseConsumer, body: Frame | undefined): Attempt<JsonObject> => {
    if (body !== undefined && body !== "") consumer.handleFrame(body)
    if (consumer.response !== undefined) return toResult(makeError, consumer.response)
    return Effect.fail(
      body === undefined && consumer.parseError === undefined
        ? makeError("Lost", "unknown", "The stream ended before the response")
        : makeUnreadableError(makeError, consumer.parseError ?? "it contains no response to the request")
    )
  }

  /**
   * The server may close a stream any number of times, until the call's deadline. Failures advance `settings.resume`.
   */
  const resumeStream = Effect.fnUntraced(function* (consumer: SseConsumer, lostError: ClientError.ClientError) {
    const backoff = Backoff.make(settings.resume)
    for (let delayMs = yield* backoff.next; delayMs !== undefined;) {
      yield* Effect.sleep(consumer.retryMs ?? delayMs)
      const previousEventId = consumer.lastEventId
      const attempt = yield* Effect.result(openStream(consumer))
      const response = Result.getOrUndefined(attempt)
      const hasFinalStatus = response !== undefined && response.status < 500 && response.status !== 409
      if (hasFinalStatus) {
        if (!isOk(response.status)) break
        if (consumer.response !== undefined || response.body !== undefined)
          return yield* readResult(consumer, response.body)
      }
      const hasFailed = !hasFinalStatus && consumer.lastEventId === previousEventId
      if (!hasFailed) backoff.reset()
      delayMs = hasFailed ? yield* backoff.next : DEFAULT_POLL_MS
    }
    return yield* lostError
  })

  const makeStatelessHeaders = (
    { method, params }: JsonRpc.Request,
    version: string,
    extraHeaders?: ExtraHeaders
  ): ExtraHeaders => {
    const headers: Record<string, string> = {
      ...baseHeaders,
      "mcp-protocol-version": version,
      "mcp-method": method,
      ...extraHeaders
    }
    const name = McpHeaders.getName(method, params)
    if (name !== undefined) headers["mcp-name"] = McpHeaders.encode(name)
    return headers
  }

  /** Fails with `error`, unless a side-effect-free request receives the same rejection, which confirms session expiry. */
  const checkSession = (
    request: JsonRpc.Request,
    response: ReceivedResponse,
    error: ClientError.ClientError
  ): Attempt<never> => {
    const isReported = SessionExpiry.isReported(response, error)
    if (isSessionCheck(request) || !hasSession() || !(isReported || SessionExpiry.isPossible(response, error)))
      return Effect.fail(error)
    // Some servers lack `ping`, and some accept it without a session.
    const checkRequest = JsonRpc.makeRequest(
      `session-check-${++checkCount}`,
      request.method === "tools/call" ? "tools/list" : "ping",
      {}
    )
    return postRequest(checkRequest, undefined).pipe(
      Effect.timeoutOption(settings.probeTimeout),
      Effect.matchEffect({
        onSuccess: () => Effect.fail(error),
        onFailure: (checkError) => {
          if (checkError.reason._tag !== "SessionExpired" && !SessionExpiry.isSameRejection(error, checkError))
            return Effect.fail(error)
          const expiredError = expireSession(SESSION_EXPIRED)
          // The request may have run and then ended the session, so only a definite rejection allows a second send.
          return Effect.fail(
            isReported || error.outcome === "not-run"
              ? expiredError
              : makeError("Lost", "unknown", `${SESSION_EXPIRED} (${error.detail})`)
          )
        }
      })
    )
  }

  /** Returns the error of a `response` that reports an expired session, if a second request must confirm the expiry. */
  const findUnconfirmedExpiry = (
    request: JsonRpc.Request,
    response: ReceivedResponse
  ): ClientError.ClientError | undefined => {
    if (!hasSession()) return undefined
    const [message] = response.body === undefined ? [] : decodeFrame(settings, response.body)
    const responseId = message !== undefined && isResponse(message) ? getResponseId(message) : undefined
    if (!SessionExpiry.needsConfirmation(request, response, responseId)) return undefined
    const error = toStatusError(settings, makeError, response)
    return SessionExpiry.isReported(response, error) ? error : undefined
  }

  const readResponse = (
    request: JsonRpc.Request,
    consumer: SseConsumer,
    response: ReceivedResponse
  ): Attempt<JsonObject> => {
    if (isOk(response.status)) {
      consumer.onOpen(response.headers)
      if (isHandshakeRequest(request) && isWebPage(response))
        return Effect.fail(makeUnreadableError(makeError, "it is a web page"))
      const result = readResult(consumer, response.body)
      return isFailureResponse(consumer.response)
        ? Effect.catch(result, (error) => checkSession(request, response, error))
        : result
    }
    const unconfirmedError = findUnconfirmedExpiry(request, response)
    if (unconfirmedError !== undefined) return checkSession(request, response, unconfirmedError)
    const error = handleErrorResponse(response)
    if (isHandshakeRequest(request) || error.reason._tag === "SessionExpired") return Effect.fail(error)
    return SessionExpiry.isVersionUnsupported(response, error)
      ? Effect.fail(expireSession("The server no longer supports the negotiated protocol version"))
      : checkSession(request, response, error)
  }

  const postRequest = (request: JsonRpc.Request, extraHeaders: ExtraHeaders | undefined): Attempt<JsonObject> => {
    const body = encodeBody(settings, makeError, request)
    if (body instanceof ClientError.ClientError) return Effect.fail(body)
    const version = RequestMeta.getVersion(request.params)
    const isStateless = typeof version === "string"
    // A failure in the sender would count as an outage, so any caller could open the circuit breaker.
    if (isStateless && !isValidHeaderValue(request.method)) {
      return Effect.fail(
        makeError("InvalidRequest", "not-run", "method must be printable ASCII, for the Mcp-Method header")
      )
    }
    const headers = isStateless ? makeStatelessHeaders(request, version, extraHeaders) : postHeaders
    const consumer = new SseConsumer(
      settings,
      onMessage,
      request.id,
      request.method === "initialize" ? storeSession : storeCookies
    )
    // The preceding request has already tried to renew the credentials, so this request must not prompt the user again.
    const followsRejection = isSessionCheck(request) || (isProbeDenied && request.method === "initialize")
    const sendHttp = followsRejection ? http.sendWithoutRenewal : http.send
    const firstAttempt = Effect.flatMap(sendHttp({ method: "POST", path, headers, body }, consumer), (response) =>
      readResponse(request, consumer, response)
    )
    if (request.method === "server/discover")
      return Effect.tapError(firstAttempt, ({ reason }) =>
        Effect.sync(() => (isProbeDenied = reason._tag === "Unauthorized"))
      )
    if (isStateless) return firstAttempt
    return Effect.catchIf(
      firstAttempt,
      (error) => error.reason._tag === "Lost" && consumer.lastEventId !== undefined,
      (error) => resumeStream(consumer, error)
    )
  }

  const exchangeRequest: Channel["exchange"] = (request, extraHeaders) =>
    request.method === "initialize"
      ? Effect.tap(postRequest(request, extraHeaders), (result) =>
          Effect.sync(() => setSessionHeader("mcp-protocol-version", Revision.find(result.protocolVersion)?.version))
        )
      : postRequest(request, extraHeaders)

  const postMessage: Channel["post"] = (message) => {
    const body = encodeMessage(settings, makeError, message)
    if (typeof body !== "string") return Effect.fail(body)
    return Effect.flatMap(http.send({ method: "POST", path, headers: postHeaders, body }), (response) =>
      isOk(response.status)
        ? Effect.succeed(storeCookies(response.headers))
        : Effect.fail(handleErrorResponse(response))
    )
  }

  const streamAttempted = Latch.makeUnsafe()
  let openCount = 0
  let isReconnect = false
  const sessionStream: SseConsumer = new SseConsumer(settings, onMessage, undefined, (headers) => {
    storeCookies(headers)
    if (isReconnect && sessionStream.lastEventId === undefined) settings.onGap()
    openCount++
    streamAttempted.openUnsafe()
  })

  /** Reads one connection of the session's GET stream. Fails if the stream must not be reopened. */
  const readSessionStream = Effect.gen(function* () {
    if (isReconnect && sessionStream.retryMs !== undefined) yield* Effect.sleep(sessionStream.retryMs)
    const response = Result.getOrUndefined(yield* Effect.result(openStream(sessionStream)))
    isReconnect = true
    streamAttempted.openUnsafe()
    if (response === undefined || (isOk(response.status) && response.body === undefined)) return
    const error = toStatusError(settings, makeError, response)
    if (ClientError.isTransient(error) || response.status === 409) return
    // The `Last-Event-ID` may have expired, or the next event may be too large.
    if (sessionStream.lastEventId !== undefined) sessionStream.lastEventId = undefined
    // Before the first successful connection, a 404 only means that the server has no GET stream.
    else if (openCount === 0) return yield* error
    else if (!isOk(response.status)) return yield* handleErrorResponse(response)
  })

  const readStream = Effect.suspend(() => {
    const previousCount = openCount
    return Effect.map(readSessionStream, () => openCount > previousCount)
  })

  const listen = yield* Backoff.reopenStream(readStream, settings.restart, endpoint.label).pipe(
    Effect.ignore,
    Effect.forkIn(scope),
    Effect.uninterruptible,
    Effect.cached
  )

  yield* Effect.addFinalizer(() =>
    hasSession() && !Deferred.isDoneUnsafe(channelFailure)
      ? http
          .sendWithoutRenewal({ method: "DELETE", path, headers: { ...endpoint.headers, ...sessionHeaders } })
          .pipe(Effect.timeoutOption("2 seconds"), Effect.ignore)
      : Effect.void
  )

  return {
    transport: "http",
    exchange: exchangeRequest,
    post: postMessage,
    hasSessionId: hasSession,
    // Some servers delay the response headers until the first event.
    listen: Effect.andThen(listen, Effect.asVoid(Effect.timeoutOption(streamAttempted.await, "1 second"))),
    awaitFailure: Deferred.await(channelFailure)
  }
})
