/** Selects and opens the client's duplex transports: stdio, WebSocket, legacy HTTP+SSE and a custom `Transport`. */
import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import type { Remote } from "../../directory/ServiceDirectory.ts"
import * as SocketQueue from "../../internal/SocketQueue.ts"
import * as NdjsonTransport from "../../transport/NdjsonTransport.ts"
import type { Frame, Transport, TransportError } from "../../transport/Transport.ts"
import * as WebSocketTransport from "../../transport/WebSocketTransport.ts"
import type * as ClientError from "../ClientError.ts"
import type { ResolvedEndpoint, CustomEndpoint } from "../ResolvedEndpoint.ts"
import type { ExtraHeaders, TransportName, TransportSettings } from "./Channel.ts"
import { CookieJar } from "./CookieJar.ts"
import type { DuplexTransport } from "./DuplexChannel.ts"
import { type SseListener, isOk } from "./HttpReader.ts"
import { type OriginClient, sendWithAuth, toStatusError } from "./OriginClient.ts"
import type { RunningProcess } from "./ProcessLauncher.ts"
import * as SessionExpiry from "./SessionExpiry.ts"

/** Whether the endpoint at `url` is reached through a WebSocket. */
export const isWebSocket = ({ transport }: Pick<Remote, "transport">, url: URL): boolean =>
  transport === "ws" || url.protocol.startsWith("ws")

/** Whether `status`, in response to the first POST, may come from an HTTP+SSE stream, which accepts only GET. */
export const mayBeLegacySse = (status: number | undefined): boolean =>
  status === 400 || status === 404 || status === 405

type OpenTransportEffect = Effect.Effect<DuplexTransport, ClientError.ClientError, Scope.Scope>

const failAsLost =
  (makeError: ClientError.ErrorFactory) =>
  (error: TransportError): Effect.Effect<never, ClientError.ClientError> =>
    Effect.fail(makeError("Lost", "unknown", error.message))

const toDuplexTransport = (
  name: TransportName,
  { incoming, send }: Transport["Service"],
  makeError: ClientError.ErrorFactory
): DuplexTransport => {
  const onError = failAsLost(makeError)
  return { transport: name, incoming, send: (frame) => Effect.catch(send(frame), onError) }
}

const toUnreachableError =
  (makeError: ClientError.ErrorFactory) =>
  (error: TransportError): ClientError.ClientError =>
    makeError("Unreachable", "not-run", `Could not connect (${error.message})`)

export const openCustom = ({ open }: CustomEndpoint, { makeError }: ResolvedEndpoint): OpenTransportEffect =>
  Effect.mapBoth(open, {
    onFailure: toUnreachableError(makeError),
    onSuccess: (transport) => toDuplexTransport("memory", transport, makeError)
  })

export const openStdio = Effect.fnUntraced(function* (
  { child, awaitExitDescription }: RunningProcess,
  { makeError }: ResolvedEndpoint,
  { codec, limits }: TransportSettings
): Effect.fn.Return<DuplexTransport, never, Scope.Scope> {
  const transport = yield* NdjsonTransport.make({ input: child.stdout, output: child.stdin, ...limits })
  // A grandchild can keep the pipe open after the child has exited. The delay lets the last output be read.
  const closeOutput = Effect.sync(() => child.stdout.destroy())
  yield* Effect.forkScoped(Effect.andThen(child.awaitExit, Effect.delay(closeOutput, "500 millis")))
  return {
    ...toDuplexTransport("stdio", transport, makeError),
    splitIncoming: codec.decodeSplit && transport.readFrames(codec.decodeSplit),
    sendBytes: (frame) => Effect.catch(transport.send(frame), failAsLost(makeError)),
    getEndReason: Effect.timeoutOrElse(awaitExitDescription, {
      duration: "1 second",
      orElse: () => Effect.succeed("The process closed its stdout")
    })
  }
})

export const openWebSocket = (
  url: URL,
  resolvedEndpoint: ResolvedEndpoint,
  settings: TransportSettings
): OpenTransportEffect => {
  const { headers, makeError } = resolvedEndpoint
  const upgradeConnection = (
    credential: ExtraHeaders
  ): Effect.Effect<WebSocketTransport.UpgradeResponse, ClientError.ClientError, Scope.Scope> =>
    Effect.mapError(
      WebSocketTransport.connect(url, { ...headers, ...credential }, settings.limits.maxMessageBytes),
      toUnreachableError(makeError)
    )
  const request = { method: "GET", url: url.href.replace(/^ws/, "http") }
  return Effect.flatMap(
    settings.auth === undefined
      ? upgradeConnection({})
      : sendWithAuth(settings.auth, resolvedEndpoint, request, upgradeConnection),
    (response) =>
      response.transport === undefined
        ? Effect.fail(toStatusError(settings, makeError, response))
        : Effect.succeed(toDuplexTransport("ws", response.transport, makeError))
  )
}

/** Opens the HTTP+SSE transport of 2024-11-05: one SSE stream, whose `endpoint` event has the URL to POST to. */
export const openLegacySse = Effect.fnUntraced(function* (
  http: OriginClient,
  { makeError, headers }: ResolvedEndpoint,
  settings: TransportSettings
): Effect.fn.Return<DuplexTransport, ClientError.ClientError, Scope.Scope> {
  const frames = yield* SocketQueue.make<Frame>()
  const endFrames = Effect.sync(frames.end)
  let streamFlowControl: SocketQueue.FlowControl | undefined
  const endpointLocation = Deferred.makeUnsafe<string, ClientError.ClientError>()

  const cookies = new CookieJar(headers)

  const sseListener: SseListener = {
    onOpen: (responseHeaders, flowControl) => {
      cookies.update(responseHeaders)
      streamFlowControl = flowControl
    },
    onEvent: (event) => {
      if (event._tag !== "Event") return false
      if (event.event === "endpoint") Deferred.doneUnsafe(endpointLocation, Effect.succeed(event.data))
      else if (event.event === "message" && event.data !== "") frames.offer(event.data, streamFlowControl)
      return false
    }
  }

  yield* http
    .send({ method: "GET", path: http.path, headers: { ...headers, accept: "text/event-stream" } }, sseListener)
    .pipe(
      Effect.flatMap((response) => {
        if (!isOk(response.status)) return Effect.fail(toStatusError(settings, makeError, response))
        if (typeof response.body === "object") frames.offer(response.body)
        return Effect.fail(makeError("Unusable", "not-run", "The SSE stream ended without an `endpoint` event"))
      }),
      Effect.catch((error) => Deferred.fail(endpointLocation, error)),
      Effect.ensuring(endFrames),
      Effect.forkScoped
    )

  const location = yield* Deferred.await(endpointLocation)
  const target = URL.parse(location, http.url.href)
  if (target?.origin !== http.url.origin) {
    return yield* makeError("Unusable", "not-run", "The `endpoint` event has a URL on another origin")
  }
  const path = target.pathname + target.search
  const makePostHeaders = (): ExtraHeaders => ({
    ...headers,
    ...cookies.toHeaders(),
    "content-type": "application/json"
  })

  return {
    transport: "sse",
    incoming: frames.stream,
    send: (body) =>
      Effect.flatMap(http.send({ method: "POST", path, headers: makePostHeaders(), body }), (response) => {
        cookies.update(response.headers)
        if (isOk(response.status)) return Effect.void
        const error = toStatusError(settings, makeError, response)
        if (!SessionExpiry.isReported(response, error)) return Effect.fail(error)
        const expiredError = makeError("Unreachable", "not-run", "The session has expired on the server")
        return Effect.andThen(endFrames, Effect.fail(expiredError))
      })
  }
})
