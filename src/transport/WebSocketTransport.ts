/** The WebSocket transport, for both ends: one frame per message. `ws` is loaded by the first connection. */
import type { IncomingMessage } from "node:http"
import type { Duplex } from "node:stream"
import type { ConnectionOptions } from "node:tls"
import type * as Cause from "effect/Cause"
import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as Latch from "effect/Latch"
import * as Queue from "effect/Queue"
import type * as Scope from "effect/Scope"
import * as Stream from "effect/Stream"
import type { ClientOptions, WebSocket } from "ws"
import * as SocketQueue from "../internal/SocketQueue.ts"
import * as McpError from "../protocol/McpError.ts"
import type { Headers } from "../protocol/McpHeaders.ts"
import * as MessageBuffer from "./MessageBuffer.ts"
import * as Proxy from "./Proxy.ts"
import { type BufferTracker, getSentBytes, type PeerBuffer } from "./SendBuffer.ts"
import { describeSocketError, type Frame, Transport, TransportError } from "./Transport.ts"

const MAX_MISSED_PONGS = 2

/** Pings the peer every `intervalMs`, and completes when it is unresponsive. This detects a half-open connection. */
const runHeartbeat = (socket: WebSocket, intervalMs: number): Effect.Effect<void> =>
  Effect.gen(function* () {
    let missedPongCount = 0
    const resetMissedPongs = (): void => void (missedPongCount = 0)
    socket.on("message", resetMissedPongs).on("pong", resetMissedPongs)
    while (true) {
      yield* Effect.sleep(intervalMs)
      // A paused socket cannot read the pong.
      if (socket.isPaused) continue
      if (missedPongCount++ === MAX_MISSED_PONGS) return
      socket.ping()
    }
  })

/** Waits 1 second for the closing handshake and then terminates `socket`. `ws` alone would wait for 30 seconds. */
const closeSocket = (socket: WebSocket, code: number): Effect.Effect<void> =>
  Effect.callback<void>((resume) => {
    if (socket.readyState === socket.CLOSED) return resume(Effect.void)
    socket.once("close", () => resume(Effect.void)).close(code)
  }).pipe(Effect.timeoutOption("1 second"), Effect.andThen(Effect.sync(() => socket.terminate())))

/** The arguments of the `upgrade` event of `node:http`. */
export interface UpgradeRequest {
  readonly request: IncomingMessage
  readonly socket: Duplex
  readonly head: Buffer
}

export interface Limits {
  readonly maxMessageBytes: number
  readonly maxBufferBytes: number
  readonly keepAlive: number
}

export interface AcceptedConnection {
  readonly transport: Transport["Service"]
  /** Like `transport.send`, but also accepts a frame as UTF-8. */
  readonly sendBytes: (frame: string | Uint8Array) => Effect.Effect<void, TransportError>
  /** Pings the peer, and completes when the connection has closed or the peer is unresponsive. */
  readonly awaitDisconnect: Effect.Effect<void>
}

const GOING_AWAY = 1001
/** Added to each frame's size, so that empty frames count against the buffer limit too. */
const FRAME_OVERHEAD_BYTES = 64
/** The header and mask of a client's ping or pong. */
const CONTROL_HEADER_BYTES = 6
/** The size of one socket read. Input up to this size is usually consumed in the same tick, and is not tracked. */
const READ_BYTES = 64 * 1024
const AS_TEXT = { binary: false }

/** Returns undefined if the handshake was malformed, in which case `ws` has responded, or if the peer disconnected. */
const completeHandshake = Effect.fnUntraced(function* ({ head, request, socket }: UpgradeRequest, maxPayload: number) {
  const { WebSocketServer } = yield* Effect.promise(() => import("ws"))
  const server = new WebSocketServer({
    noServer: true,
    clientTracking: false,
    maxPayload,
    handleProtocols: (protocols) => protocols.has("mcp") && "mcp"
  })
  // Without `verifyClient`, `handleUpgrade` calls the callback synchronously or never.
  let acceptedSocket: WebSocket | undefined
  server.handleUpgrade(request, socket, head, (webSocket) => {
    acceptedSocket = webSocket
    // Frames that arrived with the handshake must wait until the `message` listener is attached.
    webSocket.pause()
  })
  return acceptedSocket
})

/** Accepts an incoming connection, which the scope closes. Returns undefined if the handshake fails. */
export const accept = Effect.fnUntraced(function* (
  upgrade: UpgradeRequest,
  limits: Limits,
  tracker: BufferTracker
): Effect.fn.Return<AcceptedConnection | undefined, never, Scope.Scope> {
  const socket = yield* completeHandshake(upgrade, limits.maxMessageBytes)
  if (socket === undefined) return undefined
  const frames = yield* Queue.unbounded<Frame, Cause.Done>()
  const closeDeferred = Deferred.makeUnsafe<void>()
  const drainLatch = Latch.makeUnsafe(true)
  let unreadBytes = 0
  /** The received part of a message that `ws` is still assembling. */
  let partialBytes = 0

  const onClosed = (): void => {
    Deferred.doneUnsafe(closeDeferred, Effect.void)
    drainLatch.openUnsafe()
  }
  const terminateSocket = (): void => socket.terminate()
  const sendBuffer = {
    get buffered() {
      return upgrade.socket.destroyed ? 0 : socket.bufferedAmount
    },
    get transferredBytes() {
      return getSentBytes(upgrade.socket)
    },
    awaitDrain: Effect.suspend(() => {
      if (socket.readyState !== socket.OPEN || !upgrade.socket.writableNeedDrain) return Effect.void
      drainLatch.closeUnsafe()
      return drainLatch.await
    }),
    abort: terminateSocket
  }
  const receiveBuffer: PeerBuffer = {
    get buffered() {
      return upgrade.socket.destroyed ? 0 : unreadBytes + partialBytes
    },
    get transferredBytes() {
      return upgrade.request.socket.bytesRead
    },
    abort: terminateSocket
  }
  const onControlFrame = (data: Buffer): void => {
    partialBytes = Math.max(0, partialBytes - data.length - CONTROL_HEADER_BYTES)
  }

  upgrade.socket
    .on("drain", () => drainLatch.openUnsafe())
    .prependListener("data", (chunk: Buffer) => {
      partialBytes += chunk.length
      if (receiveBuffer.buffered > READ_BYTES) tracker.track(receiveBuffer)
    })
  socket
    .on("message", (data: Buffer) => {
      partialBytes = 0
      unreadBytes += data.length + FRAME_OVERHEAD_BYTES
      if (unreadBytes > limits.maxBufferBytes) socket.pause()
      Queue.offerUnsafe(frames, MessageBuffer.decodeUtf8(data))
    })
    .on("ping", onControlFrame)
    .on("pong", onControlFrame)
    // `ws` has already sent a close code, such as 1009 for a message that is too large.
    .on("error", onClosed)
    .on("close", onClosed)
    .resume()

  yield* Effect.addFinalizer(() => closeSocket(socket, GOING_AWAY))

  const sendFrame = (frame: string | Uint8Array): Effect.Effect<void, TransportError> =>
    Effect.suspend(() => {
      if (socket.readyState !== socket.OPEN)
        return Effect.fail(new TransportError({ message: "The connection is closed" }))
      socket.send(typeof frame === "string" ? MessageBuffer.encodeUtf8(frame) : frame, AS_TEXT)
      tracker.trackOutput(sendBuffer)
      return sendBuffer.buffered > limits.maxBufferBytes ? sendBuffer.awaitDrain : Effect.void
    })

  const incoming = Stream.mapArray(Stream.fromQueue(frames), (batch) => {
    unreadBytes = 0
    socket.resume()
    return batch
  })
  const awaitDisconnect = Effect.raceFirst(Deferred.await(closeDeferred), runHeartbeat(socket, limits.keepAlive))
  return { transport: Transport.of({ incoming, send: sendFrame, sendBuffer }), sendBytes: sendFrame, awaitDisconnect }
})

/** The response to an upgrade request. `transport` is present only if the server accepted the upgrade. */
export interface UpgradeResponse {
  readonly status: number
  readonly headers: Headers
  readonly transport?: Transport["Service"]
}

const NORMAL_CLOSURE = 1000
const PING_INTERVAL_MS = 15_000

const toTransportError = (error: unknown): TransportError => new TransportError({ message: describeSocketError(error) })

/** Returns the `ws` options that tunnel through the proxy for `url`, or no options if there is no proxy. */
const openProxyTunnel = Effect.fnUntraced(function* (
  url: URL
): Effect.fn.Return<ClientOptions, TransportError, Scope.Scope> {
  const proxy = yield* Effect.try({ try: () => Proxy.findProxy(url), catch: toTransportError })
  if (proxy === undefined) return {}
  const socket = yield* Effect.acquireRelease(
    Effect.tryPromise({ try: (signal) => Proxy.openTunnel(proxy, url, signal), catch: toTransportError }),
    (tunnel) => Effect.sync(() => tunnel.destroy()),
    { interruptible: true }
  )
  // `ws` passes its options to `tls.connect`, which starts TLS on the `socket` option.
  const options: ClientOptions & ConnectionOptions = Proxy.isSecure(url)
    ? { socket }
    : { createConnection: () => socket }
  return options
})

/** Opens an outgoing connection, which the scope closes. */
export const connect = Effect.fnUntraced(function* (
  url: URL,
  headers: Readonly<Record<string, string>>,
  maxMessageBytes: number
): Effect.fn.Return<UpgradeResponse, TransportError, Scope.Scope> {
  const ws = yield* Effect.promise(() => import("ws"))
  const options = {
    ...(yield* openProxyTunnel(url)),
    headers,
    maxPayload: maxMessageBytes,
    perMessageDeflate: false,
    autoPong: false
  }
  const frames = yield* SocketQueue.make<Frame, TransportError>()
  const upgrade = Deferred.makeUnsafe<UpgradeResponse, TransportError>()
  const settleUpgrade = (effect: Effect.Effect<UpgradeResponse, TransportError>): void =>
    void Deferred.doneUnsafe(upgrade, effect)

  const createSocket = (): WebSocket => {
    const socket = new ws.WebSocket(url, "mcp", options)
    const transport = Transport.of({
      incoming: frames.stream,
      send: (frame) =>
        Effect.callback((resume) => {
          socket.send(frame, (error) => resume(error ? Effect.fail(toTransportError(error)) : Effect.void))
          if (socket.readyState === socket.OPEN && socket.bufferedAmount === 0) resume(Effect.void)
        })
    })
    let latestPing: Buffer | undefined
    let isWritingPong = false
    // One pong is buffered at a time. RFC 6455 allows responding to only the most recent of several pings.
    const sendPong = (data: Buffer): void => {
      latestPing = isWritingPong ? data : undefined
      if (isWritingPong) return
      isWritingPong = true
      socket.pong(data, undefined, () => {
        isWritingPong = false
        if (latestPing !== undefined) sendPong(latestPing)
      })
    }
    return socket
      .on("open", () => settleUpgrade(Effect.succeed({ status: 101, headers: {}, transport })))
      .on("unexpected-response", (_, response) => {
        settleUpgrade(Effect.succeed({ status: response.statusCode ?? 0, headers: response.headers }))
        socket.terminate()
      })
      .on("message", (data: Buffer) => frames.offer(MessageBuffer.decodeUtf8(data), socket))
      .on("ping", sendPong)
      .on("close", frames.end)
      .on("error", (error: NodeJS.ErrnoException) => {
        settleUpgrade(Effect.fail(toTransportError(error)))
        if (error.code === "WS_ERR_UNSUPPORTED_MESSAGE_LENGTH") {
          frames.offer(McpError.tooLarge(maxMessageBytes))
        }
        // The peer may still be sending the rejected frame.
        socket.terminate()
      })
  }

  const socket = yield* Effect.acquireRelease(
    Effect.try({ try: createSocket, catch: () => new TransportError({ message: "The URL or a header is not valid" }) }),
    (webSocket) => closeSocket(webSocket, NORMAL_CLOSURE)
  )
  const response = yield* Deferred.await(upgrade)
  if (response.transport !== undefined) {
    const heartbeatError = new TransportError({
      message: `the server does not respond to pings sent every ${PING_INTERVAL_MS} ms`
    })
    yield* Effect.forkScoped(Effect.andThen(runHeartbeat(socket, PING_INTERVAL_MS), frames.fail(heartbeatError)))
  }
  return response
})
