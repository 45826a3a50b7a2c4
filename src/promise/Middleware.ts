/** Middleware written as async functions. */
import * as Effect from "effect/Effect"
import type { JsonObject } from "../protocol/Json.ts"
import type * as Mcp from "../protocol/Mcp.ts"
import type { ToolCall, Verdict } from "../server/Approval.ts"
import type { Middleware } from "../server/Middleware.ts"
import type { Caller, Request } from "../server/Request.ts"
import { type Awaitable, type HandlerContext, toEffectHandler } from "./HandlerContext.ts"

/** The server, as it is passed to a middleware function. */
export interface MiddlewareServer {
  /** The server's name and version. */
  readonly info: Mcp.Implementation
  /** Returns a feature's definition as it is listed, or undefined if `key` is unknown or hidden from `caller`. */
  readonly getDefinition: <K extends Mcp.Kind>(
    kind: K,
    key: string,
    caller: Caller
  ) => Promise<Mcp.Listed[K] | undefined>
}

/** Wraps a request. To reject the request, throw an `McpError`. `next` rejects with an `McpError` if it fails. */
export type MiddlewareFunction = (
  request: Request,
  next: (request?: Request) => Promise<JsonObject>,
  server: MiddlewareServer
) => Awaitable<JsonObject>

// In both adapters a rejection becomes a defect, and the engine sends a defect that is an `McpError` to the caller.

export const toMiddleware = (middleware: MiddlewareFunction | Middleware): Middleware =>
  typeof middleware !== "function"
    ? middleware
    : {
        handle: (request, next, { catalog, info }) =>
          Effect.contextWith((context) =>
            Effect.promise(async (signal) => {
              const runEffect = <A, E>(effect: Effect.Effect<A, E>) =>
                Effect.runPromiseWith(context)(effect, { signal })
              return middleware(request, (nextRequest = request) => runEffect(next(nextRequest)), {
                info,
                getDefinition: (kind, key, caller) => runEffect(catalog.getDefinition(kind, key, caller))
              })
            })
          )
      }

/**
 * Returns a middleware that runs a tool only if `approve` returns true. `approve` may call `ctx.elicit` on every
 * protocol version, and may throw an `McpError`.
 *
 * @example
 * const readOnly = approveTool(({ tool }) => tool.annotations?.readOnlyHint === true)
 * const server = createServer({ name: "shop", version: "1.0.0", middleware: [readOnly] })
 */
export const approveTool = (approve: (call: ToolCall, ctx: HandlerContext) => Awaitable<Verdict>): Middleware => ({
  approveTool: (call, ctx) => Effect.orDie(toEffectHandler(approve)(call, ctx))
})
