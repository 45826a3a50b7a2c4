/** Exposes a `Server` on a transport: HTTP, stdio, a custom duplex transport or memory. */
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Fiber from "effect/Fiber"
import * as Latch from "effect/Latch"
import * as Layer from "effect/Layer"
import type * as Scope from "effect/Scope"
import * as Stream from "effect/Stream"
import * as FrameworkAdapters from "../transport/FrameworkAdapters.ts"
import { type HttpHandler, makeStartHandler } from "../transport/Http.ts"
import * as Stdio from "../transport/Stdio.ts"
import * as Transport from "../transport/Transport.ts"
import * as WebAdapter from "../transport/WebAdapter.ts"
import * as DuplexConnection from "./DuplexConnection.ts"
import type * as Routes from "./http/Routes.ts"
import * as HttpServer from "./http/HttpServer.ts"
import { ListenError } from "./ListenError.ts"
import type { Principal } from "./Request.ts"
import { Server } from "./Server.ts"

export { ListenError }

/** Builds additional routes for a server. See `HttpOptions.extras`. */
export type Extra = (server: Server["Service"]) => Effect.Effect<ReadonlyArray<Routes.Route>, never, Scope.Scope>

const makeMcpHandler = (server: Server["Service"]): HttpHandler =>
  server.endpoint({ via: "http" }, server.streamableHttp)

/** The MCP endpoint for a host app, which chooses the path. */
export const handler: Effect.Effect<HttpHandler, never, Server> = Server.useSync((server) =>
  server.wrapHttp(makeMcpHandler(server))
)

/**
 * The MCP endpoint as a `node:http` request listener, for a host app such as Express.
 *
 * @example
 * app.all("/mcp", yield* Serve.nodeListener)
 */
export const nodeListener: Effect.Effect<FrameworkAdapters.NodeHandler, never, Server> = Server.use((server) =>
  Effect.map(handler, (handle) => FrameworkAdapters.toNodeHandler(makeStartHandler(handle, server.context)))
)

/**
 * The MCP endpoint as a function from a web `Request` to a `Response`.
 *
 * @example
 * const handleMcp = yield* Serve.webHandler
 * hono.all("/mcp", (context) => handleMcp(context.req.raw))
 */
export const webHandler: Effect.Effect<WebAdapter.WebHandler, never, Server> = Server.use((server) =>
  Effect.map(handler, (handle) => WebAdapter.makeHandler(handle, server.context))
)

/** The options of `http` and `layerHttp`. */
export interface HttpOptions extends HttpServer.Options {
  /**
   * The path of the MCP endpoint.
   * @default "/mcp"
   */
  readonly path?: string | undefined
  /** Additional endpoints, such as `Extras.health` and `Rest.routes`. @default [] */
  readonly extras?: ReadonlyArray<Extra> | undefined
}

/** The path of the MCP endpoint. `http` provides its `path` option to the extras. */
export const McpPath: Context.Reference<string> = Context.Reference("narrows/McpPath", { defaultValue: () => "/mcp" })

/** The address of a listening HTTP server. */
export class Listening extends Context.Service<
  Listening,
  {
    /** The URL of the MCP endpoint. */
    readonly url: string
    /** The bound port, which the operating system chooses if the `port` option is 0. */
    readonly port: number
  }
>()("narrows/Listening") {}

/**
 * Starts an HTTP server, on `127.0.0.1:8080` by default. Closing the scope shuts it down gracefully.
 *
 * @example
 * const { url } = yield* Serve.http({ port: 3000, extras: [Extras.health] })
 */
export const http = Effect.fnUntraced(function* (
  options: HttpOptions = {}
): Effect.fn.Return<Listening["Service"], ListenError, Server | Scope.Scope> {
  const server = yield* Server
  const path = options.path ?? (yield* McpPath)
  const extras = yield* Effect.forEach(options.extras ?? [], (makeExtra) =>
    Effect.provideService(makeExtra(server), McpPath, path)
  )
  const routes = [...extras.flat(), { path, handler: makeMcpHandler(server) }]
  const { origin, port } = yield* HttpServer.listen(server, routes, options)
  return { url: origin + path, port }
})

/**
 * Runs `http` for the lifetime of the layer.
 *
 * @example
 * NodeRuntime.runMain(Layer.launch(Serve.layerHttp({ port: 3000 }).pipe(Layer.provide(Shop))))
 */
export const layerHttp = (options?: HttpOptions): Layer.Layer<Listening, ListenError, Server> =>
  Layer.effect(Listening, http(options))

/** The options of `connection`, `layerTransport` and `inMemory`. */
export interface ConnectionOptions {
  /**
   * The transport name that middleware receives as `caller.via`.
   * @default "connection", or "memory" for `inMemory`
   */
  readonly via?: string | undefined
  /** The peer's identity. A local connection is trusted, so no `authenticate` hook runs. @default anonymous */
  readonly principal?: Principal | undefined
}

/** Serves one duplex transport until it closes. */
export const connection = (
  transport: Transport.Transport["Service"],
  options?: ConnectionOptions
): Effect.Effect<void, never, Server> =>
  Server.use(({ engine }) =>
    DuplexConnection.serve(engine, transport, {
      via: options?.via ?? "connection",
      http: undefined,
      principal: options?.principal,
      view: undefined
    })
  )

/** The connection that `layerTransport` serves. */
export class Connection extends Context.Service<
  Connection,
  {
    /** Waits until the peer has closed the connection and its calls have finished, or the server has shut down. */
    readonly awaitClosed: Effect.Effect<void>
  }
>()("narrows/Connection") {}

const serveTransport = Effect.fnUntraced(function* (options: ConnectionOptions | undefined) {
  const transport = yield* Transport.Transport
  const releasedLatch = yield* Latch.make()
  const incoming = Stream.interruptWhen(transport.incoming, releasedLatch.await)
  const fiber = yield* Effect.forkScoped(connection({ ...transport, incoming }, options))
  yield* Effect.addFinalizer(() => Effect.andThen(releasedLatch.open, Fiber.await(fiber)))
  return Connection.of({ awaitClosed: Effect.asVoid(Fiber.await(fiber)) })
})

/**
 * Serves the provided `Transport`. Releasing the layer stops reading, and allows the connection's calls
 * `shutdownTimeout` to finish. The server's other connections are not affected.
 *
 * @example
 * const Stdio = Serve.layerTransport().pipe(Layer.provide([Shop, Transport.layerStdio()]))
 * NodeRuntime.runMain(Serve.Connection.use(({ awaitClosed }) => awaitClosed).pipe(Effect.provide(Stdio)))
 */
export const layerTransport = (
  options?: ConnectionOptions
): Layer.Layer<Connection, never, Server | Transport.Transport> => Layer.effect(Connection, serveTransport(options))

/**
 * Serves stdin and stdout until the input ends, and redirects all other stdout output to stderr meanwhile.
 * Interruption shuts the server down gracefully.
 *
 * @example
 * NodeRuntime.runMain(Serve.stdio.pipe(Effect.provide(Shop)))
 */
export const stdio: Effect.Effect<void, never, Server> = Effect.gen(function* () {
  const { engine } = yield* Server
  const transport = yield* Stdio.make(engine.settings.maxMessageBytes)
  const connectionInfo = { via: "stdio", http: undefined, principal: undefined, view: undefined } as const
  const serveConnection = DuplexConnection.serve(engine, transport, connectionInfo, transport)
  const connectionFiber = yield* Effect.forkScoped(serveConnection, { startImmediately: true })
  // A signal after the end of stdin means that the client's grace period is over, and SIGKILL follows.
  yield* Effect.onInterrupt(Fiber.join(connectionFiber), () =>
    process.stdin.readableEnded ? Effect.void : Effect.andThen(engine.drain, Fiber.await(connectionFiber))
  )
}).pipe(Effect.scoped)

/**
 * Creates an in-memory transport pair, serves one end until the scope closes, and returns the client's end.
 *
 * @example
 * const transport = yield* Serve.inMemory({ principal: { id: "alice" } })
 * yield* transport.send(JSON.stringify({ jsonrpc: "2.0", id: 1, method: "ping" }))
 */
export const inMemory = Effect.fnUntraced(function* (
  options?: ConnectionOptions
): Effect.fn.Return<Transport.Transport["Service"], never, Server | Scope.Scope> {
  const { client, server } = yield* Transport.pair
  yield* Effect.forkScoped(connection(server, { via: "memory", ...options }))
  return client
})
