/** MCP over a WebSocket. Its upgrade passes the same endpoint checks and HTTP middleware as any request. */
import { ServerResponse } from "node:http"
import * as Effect from "effect/Effect"
import * as McpError from "../../protocol/McpError.ts"
import type { HttpHandler } from "../../transport/Http.ts"
import { NodeResponse, NodeRequest } from "../../transport/NodeAdapter.ts"
import * as WebSocketTransport from "../../transport/WebSocketTransport.ts"
import * as DuplexConnection from "../DuplexConnection.ts"
import { type Endpoint, makeConnectionLimit } from "./Endpoint.ts"
import type { Route } from "./Routes.ts"

const options = { via: "websocket" }

/** The parts of a server that the route uses. */
interface Dependencies {
  readonly engine: DuplexConnection.Dependencies
  readonly endpoint: Endpoint
  readonly wrapHttp: (handler: HttpHandler) => HttpHandler
}

/** Returns the route that accepts WebSocket upgrades at `path`. */
export const makeRoute = ({ endpoint, engine, wrapHttp }: Dependencies, path: string): Route => {
  const acquireConnectionSlot = makeConnectionLimit(engine)
  return {
    path,
    handler: endpoint(options, () =>
      Effect.fail(
        McpError.httpRejection(426, "This endpoint accepts only WebSocket connections", { upgrade: "websocket" })
      )
    ),
    upgrade: (request, socket, head) => {
      // Node creates no `ServerResponse` for an upgrade, and a rejection needs one.
      const response = new ServerResponse(request)
      response.shouldKeepAlive = false
      response.assignSocket(request.socket)
      response.on("finish", () => request.socket.destroySoon())

      const handler = endpoint(
        options,
        Effect.fnUntraced(function* (_request, _response, connectionInfo) {
          yield* acquireConnectionSlot
          response.detachSocket(request.socket)
          const connection = yield* WebSocketTransport.accept(
            { request, socket, head },
            engine.settings,
            engine.buffers
          )
          if (connection === undefined) return
          yield* Effect.raceFirst(
            DuplexConnection.serve(engine, connection.transport, connectionInfo, { send: connection.sendBytes }),
            connection.awaitDisconnect
          )
        }, Effect.scoped)
      )
      return wrapHttp(handler)(new NodeRequest(request), new NodeResponse(response))
    }
  }
}
