/** An HTTP client that sends requests to one origin only: credentials, redirects, and errors for HTTP statuses. */
import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import * as McpError from "../../protocol/McpError.ts"
import { getHeader, type Headers } from "../../protocol/McpHeaders.ts"
import type { OutboundRequest } from "../../transport/HttpSender.ts"
import * as UndiciSender from "../../transport/UndiciSender.ts"
import * as ClientError from "../ClientError.ts"
import type { AuthError, Credentials, OutgoingRequest } from "../Credentials.ts"
import type { ResolvedEndpoint } from "../ResolvedEndpoint.ts"
import { decodeFrame, type ExtraHeaders, type TransportSettings } from "./Channel.ts"
import * as HttpReader from "./HttpReader.ts"
import type { SseListener, ReceivedResponse, StatusResponse } from "./HttpReader.ts"
import { isSessionDenial } from "./SessionExpiry.ts"

const getRetryAfterMs = (headers: Headers): number | undefined => {
  const value = getHeader(headers, "retry-after")?.trim() ?? ""
  const delayMs = /^\d+$/.test(value) ? Number(value) * 1000 : Date.parse(value) - Date.now()
  return Number.isNaN(delayMs) ? undefined : Math.max(0, delayMs)
}

const parseJsonRpcError = (
  settings: TransportSettings,
  body: StatusResponse["body"]
): McpError.ErrorObject | undefined => {
  const [firstMessage] = body === undefined ? [] : decodeFrame(settings, body)
  return firstMessage?._tag === "Response" && "error" in firstMessage.message ? firstMessage.message.error : undefined
}

/**
 * Converts an unsuccessful response to an error whose outcome states whether the request may have run. A body that is
 * not JSON-RPC is omitted, because error pages echo requests.
 */
export const toStatusError = (
  settings: TransportSettings,
  makeError: ClientError.ErrorFactory,
  response: StatusResponse
): ClientError.ClientError => {
  const { status } = response
  const error = parseJsonRpcError(settings, response.body)
  const detail = `HTTP ${status}${error === undefined ? "" : ` ${McpError.quoteText(error.message)}`}`
  const statedOutcome = McpError.getOutcome(error?.data)
  if (status === 401 || status === 403) {
    const hint = status === 401 && settings.auth === undefined ? ". Check `headers`, or set `auth`" : ""
    return makeError("Unauthorized", statedOutcome ?? "not-run", `The server denied access with ${detail}${hint}`)
  }
  if (error !== undefined && status < 500 && status !== 429 && status !== 408) {
    return ClientError.fromPeer(makeError, error, status)
  }
  const retryAfterMs = getRetryAfterMs(response.headers)
  // A proxy also returns 503 when its upstream fails during a request, so only a 503 with `Retry-After` is a rejection.
  // A 303 means that the request was processed.
  const isRejected = (status < 500 && status !== 303) || (status === 503 && retryAfterMs !== undefined)
  return makeError(
    { _tag: "Http", status, retryAfterMs, error },
    statedOutcome ?? (isRejected ? "not-run" : "unknown"),
    `The server responded with ${detail}${status === 301 || status === 302 ? ". Set `url` to the URL that it redirects to" : ""}`
  )
}

/** The maximum number of credential renewals for one request. `Credentials.renew` normally stops earlier. */
const MAX_RENEWALS = 10

/**
 * Sends with the current credential, and retries after each 401 or 403 for which `auth.renew` obtains a new credential.
 */
export const sendWithAuth = <A extends StatusResponse, R>(
  auth: Credentials,
  resolvedEndpoint: ResolvedEndpoint,
  request: OutgoingRequest,
  send: (credential: ExtraHeaders) => Effect.Effect<A, ClientError.ClientError, R>,
  hasSession: boolean = false,
  attempt: number = 1
): Effect.Effect<A, ClientError.ClientError, R> => {
  const onFailure = ({ message }: AuthError): Effect.Effect<never, ClientError.ClientError> =>
    Effect.fail(resolvedEndpoint.makeError("Unauthorized", "not-run", message))

  return Effect.matchEffect(auth.headers(request), {
    onFailure,
    onSuccess: (credentialHeaders) => {
      resolvedEndpoint.addCredential(credentialHeaders)
      return Effect.flatMap(send(credentialHeaders), (response) => {
        const { body, headers, status } = response
        if (status < 400) return Effect.succeed(response)
        // A server may quote the token, and a message that has been truncated can no longer be redacted.
        const { redact } = resolvedEndpoint
        const rejection = Effect.succeed(typeof body === "string" ? { ...response, body: redact(body) } : response)
        if (status !== 401 && status !== 403) return rejection
        if (attempt > MAX_RENEWALS || (hasSession && isSessionDenial(response))) return rejection
        return Effect.matchEffect(auth.renew({ ...request, status, headers, sent: credentialHeaders, attempt }), {
          onFailure,
          onSuccess: (isRenewed) =>
            isRenewed ? sendWithAuth(auth, resolvedEndpoint, request, send, hasSession, attempt + 1) : rejection
        })
      })
    }
  })
}

const MAX_REDIRECTS = 5

export interface OriginClient {
  readonly url: URL
  /** The path and query of `url`. */
  readonly path: string
  readonly send: (
    request: OutboundRequest,
    sseListener?: SseListener
  ) => Effect.Effect<ReceivedResponse, ClientError.ClientError>
  /** Like `send`, but returns a 401 or 403 without renewing credentials, so it never starts a sign-in. */
  readonly sendWithoutRenewal: OriginClient["send"]
}

const isRedirect = (method: string, status: number): boolean =>
  status === 307 || status === 308 || (method === "GET" && status >= 301 && status <= 303)

export const make = Effect.fnUntraced(function* (
  url: URL,
  resolvedEndpoint: ResolvedEndpoint,
  { auth, limits }: TransportSettings
): Effect.fn.Return<OriginClient, never, Scope.Scope> {
  const { makeError } = resolvedEndpoint
  const sender = yield* UndiciSender.getSender
  const { href: endpoint, origin } = url

  const sendRequest = HttpReader.make(yield* sender.open(url), limits.maxMessageBytes, (cause, isSent) =>
    isSent
      ? makeError("Lost", "unknown", `The connection was lost (${cause})`)
      : makeError("Unreachable", "not-run", `Could not connect (${cause})`)
  )

  const followRedirect = (
    request: OutboundRequest,
    response: ReceivedResponse,
    redirectCount: number
  ): OutboundRequest | ClientError.ClientError => {
    const location = getHeader(response.headers, "location") ?? ""
    const target = URL.parse(location, origin + request.path)
    if (target?.origin !== origin) {
      return makeError("Unusable", "not-run", `A redirect to another origin (${target?.origin}) is not followed`)
    }
    if (redirectCount >= MAX_REDIRECTS)
      return makeError("Unusable", "not-run", `There were more than ${MAX_REDIRECTS} redirects`)
    return { ...request, path: target.pathname + target.search }
  }

  const sendWithCredentials = (
    credentials: Credentials | undefined,
    request: OutboundRequest,
    sseListener: SseListener | undefined,
    redirectCount: number
  ): Effect.Effect<ReceivedResponse, ClientError.ClientError> =>
    Effect.flatMap(
      credentials === undefined
        ? sendRequest(request, sseListener)
        : sendWithAuth(
            credentials,
            resolvedEndpoint,
            { endpoint, method: request.method, url: origin + request.path },
            (credential) => sendRequest({ ...request, headers: { ...request.headers, ...credential } }, sseListener),
            "mcp-session-id" in request.headers
          ),
      (response) => {
        if (!isRedirect(request.method, response.status)) return Effect.succeed(response)
        const nextRequest = followRedirect(request, response, redirectCount)
        return "_tag" in nextRequest
          ? Effect.fail(nextRequest)
          : sendWithCredentials(credentials, nextRequest, sseListener, redirectCount + 1)
      }
    )

  const authWithoutRenewal: Credentials | undefined = auth && { ...auth, renew: () => Effect.succeed(false) }

  return {
    url,
    path: url.pathname + url.search,
    send: (request, sseListener) => sendWithCredentials(auth, request, sseListener, 0),
    sendWithoutRenewal: (request, sseListener) => sendWithCredentials(authWithoutRenewal, request, sseListener, 0)
  }
})
