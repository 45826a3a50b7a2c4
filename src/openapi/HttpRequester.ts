/** Sends an HTTP request, follows redirects and buffers the response. Interruption closes the connection. */
import * as Data from "effect/Data"
import * as Effect from "effect/Effect"
import * as Fiber from "effect/Fiber"
import * as FiberSet from "effect/FiberSet"
import type * as Scope from "effect/Scope"
import { getHeader, type Headers } from "../protocol/McpHeaders.ts"
import type { OutboundRequest, Send } from "../transport/HttpSender.ts"
import { MessageBuffer } from "../transport/MessageBuffer.ts"
import * as UndiciSender from "../transport/UndiciSender.ts"

/** `path` is sent verbatim, because a URL parser would resolve its dot segments. */
export interface Request extends OutboundRequest {
  readonly origin: string
}

export interface Response {
  readonly status: number
  readonly headers: Headers
  /** Undefined if the body exceeded `maxBytes`. */
  readonly body: Uint8Array | undefined
  /** The final request, after redirects. */
  readonly request: Request
}

/** No complete response was received. `isSent` is true if the server may have received the request. */
export class NoResponse extends Data.TaggedError("NoResponse")<{
  readonly message: string
  readonly isSent: boolean
}> {}

export interface RequestOptions {
  readonly maxBytes: number
  /** Whether to follow a redirect to another origin. Request headers are never sent to that origin. */
  readonly mayLeaveOrigin: boolean
}

export type HttpRequester = (request: Request, options: RequestOptions) => Effect.Effect<Response, NoResponse>

const MAX_REDIRECTS = 5

export const isHttp = (url: URL): boolean => url.protocol === "http:" || url.protocol === "https:"

export const isSuccess = ({ status }: Response): boolean => status >= 200 && status < 300

export const makeGetRequest = ({ origin, pathname, search }: URL, headers: Request["headers"]): Request => ({
  method: "GET",
  origin,
  path: pathname + search,
  headers
})

const sendOnce = (send: Send, request: Request, maxBytes: number): Effect.Effect<Response, NoResponse> =>
  Effect.callback((resume) => {
    const buffer = new MessageBuffer(maxBytes)
    let head: Pick<Response, "status" | "headers"> = { status: 0, headers: {} }
    const resumeWithBody = (body: Response["body"]): void => resume(Effect.succeed({ ...head, body, request }))
    const headers = { "accept-encoding": "identity", "user-agent": "narrows", ...request.headers }
    const abort = send(
      { ...request, headers },
      {
        onHead: (status, headers) => (head = { status, headers }),
        onData: (chunk) => {
          if (buffer.add(chunk)) return
          resumeWithBody(undefined)
          abort()
        },
        onEnd: () => resumeWithBody(buffer.takeBytes()),
        onError: (message, isSent) => resume(Effect.fail(new NoResponse({ message, isSent })))
      }
    )
    return Effect.sync(abort)
  })

const getRedirectRequest = (
  { headers, request, status }: Response,
  { mayLeaveOrigin }: RequestOptions
): Request | undefined => {
  const location = getHeader(headers, "location")
  const url = location === undefined ? null : URL.parse(location, request.origin + request.path)
  if (url === null || !isHttp(url) || ![301, 302, 303, 307, 308].includes(status)) return undefined
  if (url.origin !== request.origin) return mayLeaveOrigin ? makeGetRequest(url, {}) : undefined
  if (status >= 307 || ["GET", "HEAD"].includes(request.method) || (request.method === "QUERY" && status !== 303)) {
    return { ...request, path: url.pathname + url.search }
  }
  // After a 301 or 302 the outcome of a write is unknown, and a successful GET would falsely report success.
  const { "content-type": _, ...remainingHeaders } = request.headers
  return status === 303 ? makeGetRequest(url, remainingHeaders) : undefined
}

export const make: Effect.Effect<HttpRequester, never, Scope.Scope> = Effect.gen(function* () {
  const fork = yield* FiberSet.makeRuntime<Scope.Scope, Send, never>()
  /** Each sender stays open until the scope closes. */
  const senders = new Map<string, Fiber.Fiber<Send>>()
  const openSender = (origin: string): Fiber.Fiber<Send> => fork(UndiciSender.sender.open(new URL(origin)))

  return Effect.fnUntraced(function* (initialRequest: Request, options: RequestOptions) {
    for (let request = initialRequest, redirectCount = 0; ; redirectCount++) {
      const send = yield* Fiber.join(senders.getOrInsertComputed(request.origin, openSender))
      const response = yield* sendOnce(send, request, options.maxBytes)
      const redirectRequest = redirectCount < MAX_REDIRECTS ? getRedirectRequest(response, options) : undefined
      if (redirectRequest === undefined) return response
      request = redirectRequest
    }
  })
})
