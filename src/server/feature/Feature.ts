/**
 * A tool, prompt or resource as the engine uses it: a definition to list and a function to run.
 * `Tool.make`, `Prompt.make` and `Resource.make` build them from schemas and handlers.
 */
import * as Duration from "effect/Duration"
import type * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import type * as Stream from "effect/Stream"
import type { Aliases } from "../../config/LoosePattern.ts"
import type { InputRequired } from "../../protocol/InputRequest.ts"
import type { JsonObject } from "../../protocol/Json.ts"
import * as Mcp from "../../protocol/Mcp.ts"
import type { McpError } from "../../protocol/McpError.ts"
import type { Task } from "../../protocol/Task.ts"
import type { Caller } from "../Request.ts"
import type { RequestContext } from "./RequestContext.ts"

/** Identifies a task of a backend, which may reuse `taskId`. `endpoint` is the id of the replica that created it. */
export interface TaskReference {
  readonly taskId: string
  readonly endpoint: string
  /** A stored task may lack it, and is then identified by `taskId` alone. */
  readonly createdAt?: string | undefined
}

/** A task as a backend has created it. */
export type BackendTask = Task & TaskReference

/** The tasks of the backend that a proxy tool calls. */
export interface BackendTasks {
  readonly backendName: string
  /** Returns the task in a result whose `resultType` is `task`. */
  readonly toTask: (result: JsonObject) => BackendTask
  /** Returns the task's state. Any failure is transient. */
  readonly get: (task: TaskReference, ctx: RequestContext) => Effect.Effect<Task, McpError>
  readonly update: (task: TaskReference, responses: JsonObject, ctx: RequestContext) => Effect.Effect<unknown, McpError>
  readonly cancel: (task: TaskReference, ctx: RequestContext) => Effect.Effect<unknown, McpError>
  /** Relays progress and input requests to `ctx` until the task ends. Never cancels the task. */
  readonly awaitResult: (task: BackendTask, ctx: RequestContext) => Effect.Effect<JsonObject, McpError>
}

/** How clients may cache a result. */
export interface CacheOptions {
  /** How long the result stays fresh. */
  readonly ttl: Duration.Input
  /** A `public` result may be served to other callers. @default "private" */
  readonly scope?: "private" | "public" | undefined
}

export const toCacheHint = (cache: CacheOptions | undefined): Mcp.CacheHint =>
  cache === undefined
    ? {}
    : {
        ttlMs: Math.min(Math.max(0, Math.round(Duration.toMillis(cache.ttl))), Number.MAX_SAFE_INTEGER),
        cacheScope: cache.scope ?? "private"
      }

interface Signatures {
  readonly tools: { readonly params: Mcp.CallToolParams; readonly result: Mcp.CallToolResult }
  readonly prompts: { readonly params: Mcp.GetPromptParams; readonly result: Mcp.GetPromptResult }
  readonly resources: { readonly params: Mcp.ResourceParams; readonly result: Mcp.ReadResourceResult }
  readonly resourceTemplates: Signatures["resources"]
}

export type Params<K extends Mcp.Kind> = Signatures[K]["params"]

export type TaskSupport = "optional" | "required" | "durable"

/** A failure in `E` is logged with an id, and the caller receives only that id. */
export interface Feature<K extends Mcp.Kind, out E = never, out R = never> {
  /** The list that contains the feature. */
  readonly kind: K
  /** The feature's entry in that list, as clients receive it. */
  readonly definition: Mcp.Listed[K]
  /**
   * A feature that forwards to another server may return `InputRequired`. It is then run again with the input responses
   * and its `requestState`, whichever protocol version the caller uses.
   */
  readonly run: (
    params: Params<K>,
    ctx: RequestContext
  ) => Effect.Effect<Signatures[K]["result"] | InputRequired, E | McpError, R>
  /** Handles `completion/complete` for a prompt or a resource template. */
  readonly complete?:
    | ((params: Mcp.CompleteParams, ctx: RequestContext) => Effect.Effect<JsonObject, E | McpError, R>)
    | undefined
  /** For a resource template: whether `uri` matches the template. */
  readonly matches?: ((uri: string) => boolean) | undefined
  /** For a resource that changes externally: a stream of the updated URIs, for as long as `caller` is subscribed. */
  readonly watch?:
    | ((uri: string, caller: Caller) => Effect.Effect<Stream.Stream<string>, E | McpError, R | Scope.Scope>)
    | undefined
  /** On a stateless client's input response, reruns `run` with the earlier responses instead of suspending the call. */
  readonly replay?: boolean | undefined
  /** @internal For a member of a group: its unprefixed name, which rules that restrict also match. */
  readonly aliases?: Aliases | undefined
  /** @internal For a tool with a view: makes the resource that serves the view at `uri`. */
  readonly makeView?: ((uri: string, name: string) => Feature<"resources">) | undefined
  /** Whether a call may, or must, become a task through `ctx.detach`. */
  readonly task?: TaskSupport | undefined
  /** @internal Set if `run` may return a backend's task, which the engine relays. */
  readonly backendTasks?: BackendTasks | undefined
  /** @internal `run` calls `ctx.detach` before it has any effect, so a call that cannot become a task is rejected. */
  readonly detachesImmediately?: boolean | undefined
  /**
   * @internal `run` only forwards the call, and fails with an error that `impliesNotRun` only if its target did not run
   * the call. Any other feature has started as soon as `run` is called.
   */
  readonly isProxy?: boolean | undefined
}

export type Any<E = never, R = never> = { readonly [K in Mcp.Kind]: Feature<K, E, R> }[Mcp.Kind]

export type Failures<F> = F extends Feature<infer _, infer E, unknown> ? E : never
export type Services<F> = F extends Feature<infer _, unknown, infer R> ? R : never

/** The part of a feature that list requests use. */
export interface Entry<K extends Mcp.Kind = Mcp.Kind> {
  readonly kind: K
  readonly definition: Mcp.Listed[K]
}

export const getKey = <K extends Mcp.Kind>({ definition, kind }: Entry<K>): string => Mcp.getKey[kind](definition)

/** The options that every kind of feature takes. */
export interface CommonOptions {
  /** The display name. */
  readonly title?: string | undefined
  /** A description of the feature, for the model and the user. */
  readonly description?: string | undefined
  /** Icons for a client's user interface. */
  readonly icons?: ReadonlyArray<Mcp.Icon> | undefined
  /** The definition's `_meta`. */
  readonly meta?: JsonObject | undefined
  /**
   * When a stateless client responds to an input request, reruns the handler from the start instead of suspending the
   * call in memory.
   * @default false
   */
  readonly replay?: boolean | undefined
}

export const makeDefinition = (name: string, options: CommonOptions): Omit<Mcp.Prompt, "arguments"> => {
  if (typeof name !== "string" || name === "")
    throw new Error("A tool, prompt or resource needs a name that is a non-empty string")
  return { name, title: options.title, description: options.description, icons: options.icons, _meta: options.meta }
}
