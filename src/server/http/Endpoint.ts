/**
 * Common HTTP checks. Every endpoint validates `Host` and `Origin`, authenticates the caller and applies the
 * memory limits before its handler runs. The checks that only some handlers need are exported.
 */
import { isIP } from "node:net"
import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import * as Memo from "../../internal/Memo.ts"
import * as McpError from "../../protocol/McpError.ts"
import { getHeader, getHost } from "../../protocol/McpHeaders.ts"
import * as Http from "../../transport/Http.ts"
import type { Engine } from "../engine/Engine.ts"
import * as ErrorMapping from "../engine/ErrorMapping.ts"
import { makeMaxListenersError } from "../engine/Listeners.ts"
import { UNMETERED_BYTES } from "../engine/MemoryBudget.ts"
import { makeRejection } from "../engine/MessageRouter.ts"
import type { EncodedResponse } from "../engine/RequestRunner.ts"
import type { ConnectionInfo } from "../Request.ts"
import type { EndpointHandler } from "../ServerView.ts"
import type { Settings } from "../Settings.ts"

export interface Options {
  /** The name of the transport or API, which middleware receives. */
  readonly via: string
  /** Returns the `view` that the request's URL selects. */
  readonly view?: ((request: Http.HttpRequest) => string | undefined) | undefined
  /** Sends a rejection in the endpoint's format. The default is a JSON-RPC error. */
  readonly sendError?: ((error: McpError.McpError, response: Http.HttpResponse) => void) | undefined
}

/**
 * Handles an authenticated request. A failure is a rejection, which is reported to middleware; `response` must be
 * unused.
 */
export type Handle = EndpointHandler

/** Wraps `handle` with `Host` and `Origin` validation, authentication and the memory limits. */
export type Endpoint = (options: Options, handle: Handle) => Http.HttpHandler

/** Returns the error for a `request` that is invalid. */
type Validator = (request: Http.HttpRequest) => McpError.McpError | undefined

/** Also prevents CSRF: a cross-site form can post any other content type without a preflight request. */
export const validateJsonContentType: Validator = ({ headers }) =>
  Http.isJson(getHeader(headers, "content-type"))
    ? undefined
    : McpError.httpRejection(415, "Content-Type must be application/json")

/** Requires an `Accept` header that allows an event stream. */
export const validateSseAccepted: Validator = ({ headers }) =>
  Http.parseAccept(getHeader(headers, "accept")).sse
    ? undefined
    : McpError.httpRejection(406, "Accept must allow text/event-stream")

const getHostname = (host: string): string => host.toLowerCase().replace(/:\d+$/, "")

/** Returns `origin` in lowercase, without a trailing slash. */
export const normalizeOrigin = (origin: string): string => origin.toLowerCase().replace(/\/$/, "")

/** Prevents a web page from accessing a server on the browser's host, directly or by DNS rebinding. */
const makeHostOriginValidator = (
  ...allowlists: ReadonlyArray<Pick<Settings, "allowedHosts" | "allowedOrigins">>
): Validator => {
  const hosts = new Set(allowlists.flatMap(({ allowedHosts }) => allowedHosts.map(getHostname)))
  const origins = new Set(allowlists.flatMap(({ allowedOrigins }) => allowedOrigins.map(normalizeOrigin)))

  const isTrusted = Memo.memoizeBounded((host): boolean => {
    const hostname = getHostname(host)
    return Http.isLoopbackHost(hostname) || hosts.has(hostname)
  })

  // Under DNS rebinding `origin` also equals `host`, so `host` must be trusted or an IP address, which cannot be
  // rebound.
  const isSameOrigin = (origin: string, host: string): boolean =>
    (isTrusted(host) || isIP(getHostname(host).replace(/^\[(.*)\]$/, "$1")) !== 0) &&
    normalizeOrigin(origin).replace(/^https?:\/\//, "") === host.toLowerCase()

  return (request) => {
    const host = getHost(request.headers) ?? ""
    if (!isTrusted(host) && !hosts.has("*") && Http.isLoopbackAddress(request.localAddress ?? "")) {
      return McpError.httpRejection(403, `The host ${McpError.quoteText(host)} is not in allowedHosts`)
    }
    const origin = getHeader(request.headers, "origin")
    if (origin === undefined || isSameOrigin(origin, host) || origins.has(normalizeOrigin(origin)) || origins.has("*"))
      return undefined
    return McpError.httpRejection(403, `The origin ${McpError.quoteText(origin)} is not in allowedOrigins`)
  }
}

/**
 * Returns a scoped effect that acquires one slot for a long-lived connection. It fails when `maxListeners` slots are in
 * use or the server is draining.
 */
export const makeConnectionLimit = ({
  activeWork,
  settings
}: Pick<Engine, "activeWork" | "settings">): Effect.Effect<void, McpError.McpError, Scope.Scope> => {
  let connectionCount = 0
  const acquire = Effect.suspend(() => {
    if (activeWork.draining.isOpen()) return Effect.fail(McpError.shuttingDown())
    if (connectionCount >= settings.maxListeners) return Effect.fail(makeMaxListenersError(settings))
    connectionCount++
    return Effect.void
  })
  return Effect.acquireRelease(acquire, () => Effect.sync(() => connectionCount--))
}

/** Sends an encoded JSON-RPC response as the whole HTTP response. */
export const sendResponse = (response: Http.HttpResponse, { body, headers, status }: EncodedResponse): void =>
  response.send(status, headers === undefined ? Http.JSON_HEADERS : { ...Http.JSON_HEADERS, ...headers }, body)

export const make = (
  engine: Pick<Engine, "buffers" | "requestRunner" | "chain" | "memoryBudget" | "settings">
): Endpoint => {
  const { buffers, chain, memoryBudget, settings } = engine
  // A reload replaces `allowedHosts` and `allowedOrigins` together, so `allowedHosts` is a sufficient cache key.
  const getHostOriginValidator = Memo.memoizeWeak((_allowedHosts: ReadonlyArray<string>) =>
    makeHostOriginValidator(settings, chain)
  )

  return ({ sendError, via, view }, handle) => {
    const handleMetered: Handle = (request, response, connectionInfo) => {
      if (request.method !== "POST" || Http.getContentLength(request.headers) <= UNMETERED_BYTES)
        return handle(request, response, connectionInfo)
      const reservation = memoryBudget.makeReservation()
      return Effect.ensuring(
        handle(reservation.meterBody(request), response, connectionInfo),
        Effect.sync(reservation.release)
      )
    }

    const handleWithBackpressure: Handle = (request, response, connectionInfo) => {
      response.setTracker?.(buffers)
      return buffers.isCongested()
        ? Effect.flatMap(buffers.awaitAdmission, () => handleMetered(request, response, connectionInfo))
        : handleMetered(request, response, connectionInfo)
    }

    const rejectRequest = (error: McpError.McpError, response: Http.HttpResponse, connectionInfo: ConnectionInfo) =>
      sendError === undefined
        ? Effect.map(makeRejection(engine, connectionInfo, error), (rejection) => sendResponse(response, rejection))
        : Effect.map(chain.onRejected(connectionInfo, error), () => sendError(error, response))

    return (request, response) => {
      // Reassigned after authentication, so that a later rejection is reported with its principal.
      let connectionInfo: ConnectionInfo = { via, http: request, principal: undefined, view: view?.(request) }
      const originError = getHostOriginValidator(chain.allowedHosts)(request)
      if (originError !== undefined) return rejectRequest(originError, response, connectionInfo)
      return Effect.catchCause(
        Effect.flatMap(chain.authenticate(connectionInfo), (authenticatedInfo) =>
          handleWithBackpressure(request, response, (connectionInfo = authenticatedInfo))
        ),
        (cause) =>
          Effect.flatMap(ErrorMapping.toMcpError(cause, via), (error) => rejectRequest(error, response, connectionInfo))
      )
    }
  }
}
