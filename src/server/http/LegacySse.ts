/**
 * The HTTP+SSE transport of 2024-11-05: a GET opens a connection, and each POST adds one message to it. The connection
 * id names the replica that holds it, so any replica can accept the POST.
 */
import * as Clock from "effect/Clock"
import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as Queue from "effect/Queue"
import * as Schema from "effect/Schema"
import * as Stream from "effect/Stream"
import * as Json from "../../protocol/Json.ts"
import * as McpError from "../../protocol/McpError.ts"
import { getHost } from "../../protocol/McpHeaders.ts"
import { getPath, type HttpRequest } from "../../transport/Http.ts"
import { Transport } from "../../transport/Transport.ts"
import * as DuplexConnection from "../DuplexConnection.ts"
import { isReplicaId } from "../engine/Cluster.ts"
import type { Engine } from "../engine/Engine.ts"
import * as Ids from "../../internal/Ids.ts"
import type { ConnectionInfo } from "../Request.ts"
import { type Handle, makeConnectionLimit, validateJsonContentType, validateSseAccepted } from "./Endpoint.ts"
import * as Routes from "./Routes.ts"
import { SseWriter } from "./SseWriter.ts"

interface Connection {
  readonly permissionsDigest: string
  readonly frames: Queue.Queue<string>
}

/** A connection's calls run with the permissions of the caller that opened it, so a POST needs equal permissions. */
const digestPermissions = ({ principal, view }: ConnectionInfo): string =>
  Ids.computeDigest(
    Json.stringify([
      principal?.id,
      principal?.scopes?.toSorted(),
      principal?.groups?.toSorted(),
      principal?.admin,
      view
    ])
  )

const makeMethodNotAllowedError = (): McpError.McpError =>
  McpError.httpRejection(405, "This is an HTTP+SSE endpoint: GET it, then POST to the URL in its first event", {
    allow: "GET"
  })

/**
 * Returns the path to which the client posts, with the prefix that a reverse proxy removed. If the proxy replaces
 * `Host`, its requests are indistinguishable from direct requests, so the path is relative. Some clients resolve only
 * an absolute path.
 */
const getPostPath = (request: HttpRequest, publicUrl: string | undefined): string => {
  const path = getPath(request)
  if (publicUrl === undefined) return path
  const { host, pathname } = new URL(publicUrl)
  const prefix = pathname.replace(/\/[^/]*\/?$/, "")
  if (path.startsWith(`${prefix}/`)) return path
  return getHost(request.headers) === host ? prefix + path : `.${path.slice(path.lastIndexOf("/"))}`
}

/** Returns the handler of the endpoint. Call it once per server, because it registers a cluster procedure by name. */
export const make = (engine: DuplexConnection.Dependencies & Pick<Engine, "chain" | "cluster">): Handle => {
  const { cluster, settings } = engine
  const acquireConnectionSlot = makeConnectionLimit(engine)
  const connections = new Map<string, Connection>()

  const deliverFrame = cluster.registerProcedure(
    "postToLine",
    Schema.Struct({ id: Schema.String, rights: Schema.String, frame: Schema.String }),
    ({ frame, id, rights }) => {
      const connection = connections.get(id)
      const enqueueFrame =
        connection?.permissionsDigest === rights ? Queue.offer(connection.frames, frame) : Effect.succeed(false)
      return Effect.map(enqueueFrame, (isTaken) => ({ isTaken }))
    }
  )

  const handleGet: Handle = Effect.fnUntraced(function* (request, response, connectionInfo) {
    const error = validateSseAccepted(request)
    if (error !== undefined) return yield* error
    yield* acquireConnectionSlot
    const id = `${cluster.replica}.${Ids.generate()}`
    const frames = yield* Queue.bounded<string>(1)
    const disconnectDeferred = Deferred.makeUnsafe<void>()
    const writer = new SseWriter(response, settings, connectionInfo.principal)
    response.onClose(() => Deferred.doneUnsafe(disconnectDeferred, Effect.void))
    connections.set(id, { permissionsDigest: digestPermissions(connectionInfo), frames })
    yield* Effect.addFinalizer(() => {
      connections.delete(id)
      writer.end()
      return Queue.shutdown(frames)
    })

    writer.writeEvent(`${getPostPath(request, engine.chain.publicUrl)}?sessionId=${id}`, undefined, "endpoint")
    const transport = Transport.of({
      incoming: Stream.fromQueue(frames),
      sendBuffer: response,
      send: (frame) =>
        Effect.suspend(() => {
          writer.writeEvent(frame)
          return writer.awaitDrain()
        })
    })
    // Not registered with `activeWork` for ticks: shutdown waits for such work, and this connection waits for shutdown.
    const keepAlive = Effect.map(Clock.currentTimeMillis, (now) => writer.tick(now)).pipe(
      Effect.delay(settings.keepAlive / 4),
      Effect.forever
    )
    yield* Effect.raceAllFirst([
      DuplexConnection.serve(engine, transport, connectionInfo),
      Deferred.await(disconnectDeferred),
      keepAlive
    ])
  }, Effect.scoped)

  const handlePost: Handle = Effect.fnUntraced(function* (request, response, connectionInfo) {
    const id = Routes.getQuery(request).get("sessionId")
    if (id === null) return yield* makeMethodNotAllowedError()
    const error = validateJsonContentType(request)
    if (error !== undefined) return yield* error
    const [replica = ""] = id.split(".", 1)
    if (!isReplicaId(replica)) return yield* McpError.sessionNotFound()
    const frame = yield* request.readText(settings.maxMessageBytes)
    const { isTaken } = yield* Effect.catchTag(
      deliverFrame(replica, { id, rights: digestPermissions(connectionInfo), frame }),
      "ReplicaGone",
      // The frame may have been delivered, and a client resends it after a 404.
      () =>
        McpError.httpRejection(502, "The replica that holds this session stopped responding, so the outcome is unknown")
    )
    if (isTaken !== true) return yield* McpError.sessionNotFound()
    response.send(202, {})
  })

  return (request, response, connectionInfo) => {
    switch (request.method) {
      case "GET":
        return handleGet(request, response, connectionInfo)
      case "POST":
        return handlePost(request, response, connectionInfo)
      default:
        return Effect.fail(makeMethodNotAllowedError())
    }
  }
}
