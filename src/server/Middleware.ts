/** The hooks through which guards and applications observe and control a server's requests. */
import { randomUUID } from "node:crypto"
import type { SecureContextOptions } from "node:tls"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import type * as Exit from "effect/Exit"
import * as Layer from "effect/Layer"
import type * as Scope from "effect/Scope"
import type { Aliases } from "../config/LoosePattern.ts"
import * as ContextEntries from "../internal/ContextEntries.ts"
import type { JsonObject } from "../protocol/Json.ts"
import type { Kind, Tool } from "../protocol/Mcp.ts"
import type { McpError } from "../protocol/McpError.ts"
import type { Task } from "../protocol/Task.ts"
import type { HttpHandler } from "../transport/Http.ts"
import type { ApprovalEvent, ToolCall, Verdict } from "./Approval.ts"
import type { Provider } from "./feature/Provider.ts"
import type { RequestContext } from "./feature/RequestContext.ts"
import type { ListenError } from "./ListenError.ts"
import type { ConnectionInfo, Request } from "./Request.ts"
import type { HttpServerView, ServerView } from "./ServerView.ts"

/** Runs the remaining middleware and then the request's method. */
export type Next = (request: Request) => Effect.Effect<JsonObject, McpError>

/** The type of the `handle` hook. */
export type Handle = (request: Request, next: Next, server: ServerView) => Effect.Effect<JsonObject, McpError>

/** The type of the `wrapTool` hook. `run` runs the tool, and `E` is the error type of its handler. */
export type WrapTool = <E>(
  tool: Tool,
  run: Effect.Effect<JsonObject, E>,
  ctx: RequestContext,
  server: ServerView
) => Effect.Effect<JsonObject, E | McpError>

/** Whether a feature is visible. `key` is its name, URI or URI template, and `aliases` has its unprefixed names. */
export type Visibility = (kind: Kind, key: string, aliases?: Aliases) => boolean

/** The argument of the `taskEnded` hook. */
export interface EndedTask {
  /** The call that became the task. */
  readonly request: Request
  /** The task at its creation. */
  readonly task: Task
  /** The result or the error that ended the task. */
  readonly exit: Exit.Exit<JsonObject, unknown>
}

/** Returns the definition that a caller receives instead of `tool`. The name must not change. */
export type ToolAdapter = (tool: Tool) => Tool

/** A value that differs between two versions of a definition. */
export interface FieldChange {
  /** The keys that lead to the value, joined by dots, such as `annotations.readOnlyHint`. */
  readonly path: string
  /** Undefined if the value was added. */
  readonly previous: unknown
  /** Undefined if the value was removed. */
  readonly current: unknown
}

/** A difference in a backend's tool, skill or instructions, from the lock file or else from the previous version. */
export interface DefinitionChange {
  /** The name of the backend. */
  readonly backend: string
  /** The tool's name at the backend. Undefined for a skill, and for the backend's instructions. */
  readonly tool: string | undefined
  /** For a skill, its URI at the backend. */
  readonly skill?: string | undefined
  /** The kind of change. */
  readonly type: "added" | "changed" | "removed"
  /** The values that differ. */
  readonly fields: ReadonlyArray<FieldChange>
}

/** The argument of the `onDefinitionChanged` hook. */
export interface ReportedChange extends DefinitionChange {
  /** The change in one line, as it is logged. */
  readonly message: string
  /** Whether the lock file withholds the definition from callers. */
  readonly isWithheld: boolean
}

/** A tool, prompt, resource or template, under the key that rules are matched against. */
export interface InventoryItem {
  /** The list that contains the item. */
  readonly kind: Kind
  /** The item's name, URI or URI template. */
  readonly key: string
  /** The item's unprefixed names, which restricting rules also match. */
  readonly aliases?: Aliases | undefined
  /** The definition, if the item is a backend's tool. */
  readonly tool?: Tool | undefined
}

/** Everything that a server lists, before any caller's rules are applied. */
export interface Inventory {
  /** The items of all four lists. */
  readonly items: ReadonlyArray<InventoryItem>
  /** The namespaces of backends that have not sent their lists. A pattern in one of them is not reported. */
  readonly pendingNamespaces: ReadonlyArray<string>
}

/** Defaults for the options of `Serve.http`. */
export interface Listen {
  /** `"none"` allows listening on a non-loopback address without authentication. */
  readonly auth?: "none" | undefined
  /**
   * Runs only when the server listens, since a server on stdio or in a host app may lack permission to read the key.
   */
  readonly tls?: Effect.Effect<SecureContextOptions | undefined, ListenError> | undefined
}

/** Applies to every transport and interface. An omitted hook costs nothing, and an unknown key is a defect. */
export interface Middleware {
  /**
   * Lower values run first, further from the handler. Ties keep their registration order.
   * @default 0
   */
  readonly order?: number | undefined
  /**
   * Identifies or rejects the caller, once for each HTTP request or connection, before any body is read. A server
   * with this hook counts as having authentication enabled.
   */
  readonly authenticate?: ((caller: ConnectionInfo) => Effect.Effect<ConnectionInfo, McpError>) | undefined
  /** Runs around each request, including each member of a batch and each round trip of a call. */
  readonly handle?: Handle | undefined
  /**
   * Selects the features that are visible to `caller`; undefined selects all. Hidden features are absent from lists,
   * completion and notifications, and unknown when called. Return the same function for the same permissions, so that
   * lists are filtered once.
   */
  readonly visibility?: ((caller: ConnectionInfo) => Visibility | undefined) | undefined
  /**
   * Changes the tool definitions for `caller` in lists, searches and later hooks; undefined changes none. Return
   * the same function for the same changes, so that each definition is adapted once.
   */
  readonly adaptTool?: ((caller: ConnectionInfo) => ToolAdapter | undefined) | undefined
  /**
   * Runs for each `tools/call` request that passes every `handle` and names a known tool. A failure rejects the
   * request.
   */
  readonly beforeTool?:
    | ((request: Request, tool: Tool, server: ServerView) => Effect.Effect<void, McpError>)
    | undefined
  /**
   * Decides whether a tool runs, after `beforeTool`. The hook is part of the call, so `ctx.elicit` works on every
   * protocol version. Without approval, the tool does not run and the caller receives a tool error.
   */
  readonly approveTool?:
    | ((call: ToolCall, ctx: RequestContext, server: ServerView) => Effect.Effect<Verdict, McpError>)
    | undefined
  /**
   * Runs around a tool's handler, after `approveTool`. Unlike `handle`, it is part of the call, so it spans input
   * requests and also receives the result of a task. A tool that forwards the call may return `input_required`, or
   * a backend's task. The hook then runs again around the wait for that task, or around each read of its result.
   */
  readonly wrapTool?: WrapTool | undefined
  /** Returns features that the server adds at start-up. Their names take precedence over those of its own features. */
  readonly provider?: ((server: ServerView) => Provider) | undefined
  /** Receives each event that is passed to `server.reportApproval`. A failure on `used` rejects the tool call. */
  readonly onApproval?: ((event: ApprovalEvent) => Effect.Effect<void, McpError>) | undefined
  /** Observes a rejection that occurs before `handle`, such as a failed authentication. */
  readonly onRejected?: ((caller: ConnectionInfo, error: McpError) => Effect.Effect<void>) | undefined
  /** Observes a change that a router has found in a backend's tools or instructions. */
  readonly onDefinitionChanged?: ((change: ReportedChange) => Effect.Effect<void>) | undefined
  /** Observes the end of a call that became a task, on the replica that ran it. */
  readonly taskEnded?: ((task: EndedTask, server: ServerView) => Effect.Effect<void>) | undefined
  /** Fails while this middleware would reject calls. `/readyz` shows the error's message without authentication. */
  readonly checkReadiness?: Effect.Effect<void, McpError> | undefined
  /** Returns a warning for each of this middleware's rules that matches nothing in `inventory`. */
  readonly findUnmatchedRules?:
    | ((inventory: Inventory, hasAuthentication: boolean) => ReadonlyArray<string>)
    | undefined
  /** Wraps all HTTP endpoints, before authentication. `next` is interrupted if its call is cancelled or stopped. */
  readonly http?: ((next: HttpHandler, server: HttpServerView) => HttpHandler) | undefined
  /** Defaults for the options of `Serve.http`. */
  readonly listen?: Listen | undefined
  /** The URL of the MCP endpoint that clients use, from which HTTP+SSE derives a reverse proxy's path prefix. */
  readonly publicUrl?: string | undefined
  /** Added to the setting of the same name. */
  readonly allowedHosts?: ReadonlyArray<string> | undefined
  /** Added to the setting of the same name. */
  readonly allowedOrigins?: ReadonlyArray<string> | undefined
}

const knownKeys = Object.keys({
  order: true,
  authenticate: true,
  handle: true,
  visibility: true,
  adaptTool: true,
  beforeTool: true,
  approveTool: true,
  wrapTool: true,
  provider: true,
  onApproval: true,
  onRejected: true,
  onDefinitionChanged: true,
  taskEnded: true,
  checkReadiness: true,
  findUnmatchedRules: true,
  http: true,
  listen: true,
  publicUrl: true,
  allowedHosts: true,
  allowedOrigins: true
} satisfies Record<keyof Middleware, true>)

/** Includes inherited keys, such as the methods of a class. */
const listKeys = (object: object | null): ReadonlyArray<string> =>
  object === null ? [] : [...Object.getOwnPropertyNames(object), ...listKeys(Reflect.getPrototypeOf(object))]

/** Throws if `middleware` has an unknown key. A misspelled `authenticate` would otherwise disable authentication. */
export const validateKeys = (middleware: Middleware): void => {
  const unknownKey = listKeys(middleware).find((key) => !knownKeys.includes(key) && !(key in Object.prototype))
  if (unknownKey !== undefined)
    throw new Error(`A middleware has the unknown key "${unknownKey}". The valid keys are ${knownKeys.join(", ")}`)
}

// Each layer adds a service under a unique key, so layers merge in any order and no layer replaces another.
const PREFIX = "narrows/Middleware/"

/**
 * Registers middleware. Provide the layer to `Server.layer`, which installs the hooks before the first request.
 *
 * @example
 * const Logging = Middleware.layer({
 *   handle: (request, next) => Effect.andThen(Effect.log(request.method), next(request))
 * })
 * const Shop = Server.layer({ name: "shop", version: "1.0.0" }).pipe(Layer.provide(Logging))
 */
export const layer = <E = never, R = never>(
  middleware: Middleware | Effect.Effect<Middleware, E, R>
): Layer.Layer<never, E, Exclude<R, Scope.Scope>> =>
  layerKeyed(randomUUID(), Effect.isEffect(middleware) ? middleware : Effect.succeed(middleware))

/** As `layer`, for middleware that a server may have only once. It replaces an outer layer with the same `key`. */
export const layerKeyed = <E, R>(
  key: string,
  middleware: Effect.Effect<Middleware, E, R>
): Layer.Layer<never, E, Exclude<R, Scope.Scope>> =>
  Layer.effect(Context.Service<never, Middleware>(PREFIX + key), middleware)

/** Whether `layerKeyed` has added a middleware with `key` to `context`. */
export const hasKeyed = (context: Context.Context<never>, key: string): boolean =>
  ContextEntries.listByPrefix(context, PREFIX + key).length > 0

/** Returns the middleware that `layer` has added to `context`. */
export const fromContext = (context: Context.Context<never>): ReadonlyArray<Middleware> =>
  ContextEntries.listByPrefix(context, PREFIX)
