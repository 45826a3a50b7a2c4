/** The client of one MCP service, for any protocol version, transport and number of replicas. */
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import type * as Scope from "effect/Scope"
import * as Stream from "effect/Stream"
import type { JsonObject } from "../protocol/Json.ts"
import type { Notification } from "../protocol/JsonRpc.ts"
import * as Mcp from "../protocol/Mcp.ts"
import type { Version } from "../protocol/Revision.ts"
import * as Skill from "../protocol/Skill.ts"
import { Transport, TransportError } from "../transport/Transport.ts"
import type { CallOptions, RequestOptions } from "./Call.ts"
import type { ErrorFactory, ClientError } from "./ClientError.ts"
import type { ServerInfo } from "./connection/Handshake.ts"
import { LISTS, type Session } from "./connection/Session.ts"
import { releaseOnError } from "../internal/ReleaseOnError.ts"
import * as Engine from "./Engine.ts"
import * as Validation from "./Validation.ts"
import type { Listing, ListOptions, Page, ReadOptions } from "./Lists.ts"
import type { Options, Target } from "./Options.ts"
import type { EndpointStatus } from "./Replica.ts"
import * as Results from "./Results.ts"
import type * as TypedTools from "./TypedTools.ts"

export type { Skill } from "../protocol/Skill.ts"
export type { Endpoint } from "./ResolvedEndpoint.ts"
export type { Strategy as BalancePolicy } from "./LoadBalancer.ts"
export type { Policy as BreakerPolicy } from "./CircuitBreaker.ts"
export type { Policy as RetryPolicy } from "./Retry.ts"
export type { CallOptions, EndpointStatus, Listing, Options, Page, ReadOptions, RequestOptions, ServerInfo, Target }

type RequestEffect<A> = Effect.Effect<A, ClientError>

/** A client of one MCP service. Requests fail with a `ClientError`, and interrupting one cancels it at the server. */
export interface Client {
  /** The server's protocol version, info, capabilities and instructions. Connects if no replica is connected. */
  readonly server: RequestEffect<ServerInfo>
  /** The connection and circuit breaker state of each endpoint. */
  readonly status: Effect.Effect<ReadonlyArray<EndpointStatus>>
  /** @internal Returns the ids of the running child processes. An id is never reused. */
  readonly listProcessIds: () => ReadonlyArray<string>
  /** @internal Returns the ids of the child processes and the sessions, in which a server can hold state. */
  readonly listStateIds: () => ReadonlyArray<string>

  /** Sends any request and returns its raw result, without caching or validation. */
  readonly request: (method: string, params?: JsonObject, options?: RequestOptions) => RequestEffect<JsonObject>

  /** Calls a tool. A result with `isError` is a success. */
  readonly callTool: (name: string, args?: JsonObject, options?: CallOptions) => RequestEffect<Mcp.CallToolResult>
  /**
   * Calls a tool and decodes its output with `schema`. A result with `isError` fails with the decoded `failure`, or
   * else with the reason `ToolFailed`.
   */
  readonly callToolAs: <A, E = never>(
    schema: Results.Decoder<A>,
    name: string,
    args?: JsonObject,
    options?: CallOptions & Results.FailureOptions<E>
  ) => Effect.Effect<A, E | ClientError>
  /** Returns the messages of a prompt for `args`. */
  readonly getPrompt: (
    name: string,
    args?: Readonly<Record<string, string>>,
    options?: CallOptions
  ) => RequestEffect<Mcp.GetPromptResult>
  /** Reads a resource. The result is cached for its `ttlMs`. */
  readonly readResource: (uri: string, options?: ReadOptions) => RequestEffect<Mcp.ReadResourceResult>
  /** Returns completions for an argument of a prompt or resource template. */
  readonly complete: (
    params: Mcp.CompleteParams,
    options?: CallOptions
  ) => RequestEffect<Mcp.CompleteResult["completion"]>
  /** Checks that the server responds. */
  readonly ping: (options?: CallOptions) => RequestEffect<void>

  /** Returns the tools of all pages. */
  readonly listTools: (options?: ReadOptions) => RequestEffect<ReadonlyArray<Mcp.Tool>>
  /** Returns the prompts of all pages. */
  readonly listPrompts: (options?: ReadOptions) => RequestEffect<ReadonlyArray<Mcp.Prompt>>
  /** Returns the resources of all pages. */
  readonly listResources: (options?: ReadOptions) => RequestEffect<ReadonlyArray<Mcp.Resource>>
  /** Returns the resource templates of all pages. */
  readonly listResourceTemplates: (options?: ReadOptions) => RequestEffect<ReadonlyArray<Mcp.ResourceTemplate>>
  /** Returns the skills of all pages, without reading their files. The server must declare the Skills extension. */
  readonly listSkills: (options?: ReadOptions) => RequestEffect<ReadonlyArray<Skill.Skill>>
  /** Returns the current entry of the skill whose `SKILL.md` has this `uri`, whether or not it is listed. */
  readonly getSkill: (uri: string, options?: CallOptions) => RequestEffect<Skill.Skill>
  /**
   * Reads the file of `skill` at the relative `path`, by default `SKILL.md`. Fails if the entry does not list the file,
   * or if its size, digest or frontmatter differs from the entry's.
   */
  readonly readSkillFile: (
    skill: Skill.Skill,
    path?: string,
    options?: CallOptions
  ) => RequestEffect<Mcp.ResourceContents>
  /** Returns all pages of a list, with its cache hints. A malformed item is logged and omitted. */
  readonly list: <K extends Mcp.Kind>(kind: K, options?: ListOptions) => RequestEffect<Listing<Mcp.Listed[K]>>
  /** Returns the page at `cursor`, or the first page. */
  readonly page: <K extends Mcp.Kind>(
    kind: K,
    cursor?: string,
    options?: ReadOptions
  ) => RequestEffect<Page<Mcp.Listed[K]>>

  /**
   * List changes, updates to subscribed resources, and log messages that belong to no call. The stream reconnects
   * automatically, and after a gap emits a change for every list and subscription. It ends when the client closes.
   */
  readonly notifications: Stream.Stream<Notification>
  /** Returns `notifications` after the server's stream has opened, or after the first attempt to open it has failed. */
  readonly listen: Effect.Effect<Stream.Stream<Notification>, never, Scope.Scope>
  /** Subscribes to a resource until the scope closes. Its updates arrive in `notifications`. */
  readonly subscribe: (uri: string) => Effect.Effect<void, ClientError, Scope.Scope>

  /** Sets the minimum level of the log messages that the server sends. */
  readonly setLogLevel: (level: Mcp.LogLevel) => RequestEffect<void>
  /** Notifies legacy (session-based) servers that the roots have changed. */
  readonly rootsChanged: RequestEffect<void>
  /** Ends each session and stops each child process. The next call reconnects. */
  readonly endSession: Effect.Effect<void>
}

const checkPrompt = Validation.makeLenientCheck(Mcp.GetPromptResult)
const checkSkillResult = Validation.makeLenientCheck(Skill.GetResult)
const checkCompletion = Validation.makeLenientCheck(Mcp.CompleteResult)

/**
 * Makes a client that connects on first use. Closing the scope ends its calls, sessions and child processes.
 *
 * @example
 * const client = yield* Client.make({ command: "node", args: ["server.js"] })
 */
export const make = Effect.fnUntraced(function* (
  options: Target & Options
): Effect.fn.Return<Client, never, Scope.Scope> {
  const {
    makeError: makeServiceError,
    withTimeout,
    pool,
    lists,
    notifications,
    request,
    setLogLevel,
    tools
  } = yield* Engine.make(options)

  const getSessions = (): ReadonlyArray<Session> =>
    pool.listReplicas().flatMap((replica) => replica.getCurrentSession() ?? [])

  const server = Effect.suspend(() => {
    const [session] = getSessions()
    if (session !== undefined) return Effect.succeed(session)
    const replicas = pool.listReplicas()
    return replicas.length === 0
      ? Effect.fail(pool.makeUnavailableError())
      : Effect.raceAll(replicas.map((replica) => replica.getSession))
  }).pipe(Effect.map((session) => session.server))

  const forEachSession = (operation: string, notify: (session: Session) => RequestEffect<void>): RequestEffect<void> =>
    withTimeout(
      operation,
      Effect.suspend(() => Effect.forEach(getSessions(), notify, { concurrency: "unbounded", discard: true }))
    )

  const readToolResult = (
    name: string,
    rawResult: JsonObject,
    makeError: ErrorFactory
  ): RequestEffect<Mcp.CallToolResult> => {
    const result = Results.validateResult(Results.checkToolResult, rawResult, makeError)
    return options.validateOutput === false
      ? result
      : Effect.flatMapEager(result, (toolResult) => tools.validateOutput(name, toolResult, makeError))
  }

  const makeListItems =
    <K extends Mcp.Kind>(kind: K) =>
    (callOptions?: ReadOptions): RequestEffect<ReadonlyArray<Mcp.Listed[K]>> =>
      Effect.map(lists.list(kind, callOptions), (listing) => listing.items)

  const listen = Effect.gen(function* () {
    const stream = yield* notifications.read
    yield* Effect.ignore(withTimeout("Listening", yield* notifications.watch(LISTS)))
    return stream
  })

  return {
    server,
    status: Effect.sync(() => pool.listReplicas().map((replica) => replica.getStatus())),
    listProcessIds: pool.listProcessIds,
    listStateIds: pool.listStateIds,
    request: (method, params, callOptions) => request(method, params, callOptions, Effect.succeed),
    callTool: (name, args = {}, callOptions) =>
      request("tools/call", { name, arguments: args }, callOptions, (rawResult, call) =>
        readToolResult(name, rawResult, call.makeError)
      ),
    callToolAs: (schema, name, args = {}, callOptions) =>
      // `request` returns a decoded failure as a value, because its retries and metrics accept only a `ClientError`.
      request("tools/call", { name, arguments: args }, callOptions, (rawResult, { makeError }) =>
        Effect.flatMap(Results.validateResult(Results.checkToolResult, rawResult, makeError), (result) =>
          Results.decodeToolResult(schema, callOptions?.failure, result, makeError)
        )
      ).pipe(Effect.flatMap(Effect.fromResult)),
    getPrompt: (name, args, callOptions) =>
      request("prompts/get", { name, arguments: args }, callOptions, (rawResult, { makeError }) =>
        Results.validateResult(checkPrompt, rawResult, makeError)
      ),
    readResource: lists.readResource,
    complete: (params, callOptions) =>
      request("completion/complete", params, callOptions, (rawResult, { makeError }) =>
        Effect.map(Results.validateResult(checkCompletion, rawResult, makeError), ({ completion }) => completion)
      ),
    ping: (callOptions) => request("ping", undefined, callOptions, () => Effect.void),
    listTools: makeListItems("tools"),
    listPrompts: makeListItems("prompts"),
    listResources: makeListItems("resources"),
    listResourceTemplates: makeListItems("resourceTemplates"),
    listSkills: (callOptions) => Effect.map(lists.list("skills", callOptions), ({ items }) => items),
    getSkill: (uri, callOptions) =>
      request("skills/get", { uri }, callOptions, (rawResult, { makeError }) =>
        Effect.map(Results.validateResult(checkSkillResult, rawResult, makeError), ({ skill }) => skill)
      ),
    readSkillFile: (skill, path = Skill.MAIN_FILE, callOptions) =>
      Effect.flatMap(
        Effect.promise(() => import("./SkillFiles.ts")),
        ({ readFile }) =>
          readFile(skill, path, (uri) => lists.readResource(uri, { ...callOptions, fresh: true }), makeServiceError)
      ),
    list: lists.list,
    page: lists.fetchPage,
    notifications: Stream.unwrap(Effect.tap(notifications.read, notifications.watch(LISTS))),
    listen,
    subscribe: (uri) =>
      releaseOnError(Effect.flatMap(notifications.watch(uri), (awaitReady) => withTimeout("Subscribing", awaitReady))),
    setLogLevel: (level) =>
      Effect.andThen(
        Effect.sync(() => setLogLevel(level)),
        forEachSession("Setting the log level", (session) => session.setLogLevel(level))
      ),
    rootsChanged: forEachSession("Announcing new roots", (session) => session.notifyRootsChanged),
    endSession: Effect.suspend(() =>
      Effect.forEach(pool.listReplicas(), (replica) => replica.disconnect, { concurrency: "unbounded", discard: true })
    )
  }
})

/**
 * Makes a client and waits until one replica is connected.
 *
 * @example
 * const client = yield* Client.connect({ url: "http://127.0.0.1:8080/mcp" })
 * const result = yield* client.callTool("get_order", { orderNo: "A1" })
 */
export const connect = (options: Target & Options): Effect.Effect<Client, ClientError, Scope.Scope> =>
  releaseOnError(Effect.tap(make(options), (client) => client.server))

/** A client whose `callTool` accepts only the names and arguments of `Tools`. */
export interface TypedClient<Tools> extends Omit<Client, "callTool"> {
  /** Calls a tool. A result with `isError` is a success, and any other has the tool's typed `structuredContent`. */
  readonly callTool: <Name extends keyof Tools & string>(
    name: Name,
    ...parameters: TypedTools.CallParameters<Tools[Name], CallOptions>
  ) => RequestEffect<TypedTools.CallResult<Tools[Name]>>
}

/**
 * Returns `client` itself, with `callTool` typed by the `Tools` interface that `narrows types` writes.
 *
 * @example
 * interface Tools {
 *   get_order(args: { orderNo: string }): Promise<{ item: string }>
 * }
 * const orders = Client.withTools<Tools>(yield* Client.connect({ url: "http://127.0.0.1:8080/mcp" }))
 * const result = yield* orders.callTool("get_order", { orderNo: "A1" })
 */
export const withTools = <Tools>(client: Client): TypedClient<Tools> =>
  // The caller asserts that `Tools` describes the server.
  client as unknown as TypedClient<Tools>

/** The service tag, for a program that calls one MCP service. */
export const Client: Context.Service<Client, Client> = Context.Service<Client>("narrows/Client")

/**
 * Provides a `Client` that connects on first use.
 *
 * @example
 * const Orders = Client.layer({ url: "http://127.0.0.1:8080/mcp" })
 * const result = Client.Client.use((client) => client.callTool("count_orders")).pipe(Effect.provide(Orders))
 */
export const layer = (options: Target & Options): Layer.Layer<Client> => Layer.effect(Client, make(options))

/** The options of `layerTransport`. */
export interface TransportOptions extends Options {
  /**
   * Pins the protocol revision.
   *
   * @default The newest revision that the server supports
   */
  readonly protocol?: Version | undefined
}

const makeOnTransport = Effect.fnUntraced(function* (options: TransportOptions | undefined) {
  const transport = yield* Transport
  let isUsed = false
  // A second session would reuse request ids, and could match a late response of the first session to a new request.
  const openSession = Effect.suspend(() => {
    if (isUsed) return new TransportError({ message: "The session on the provided Transport has ended" })
    isUsed = true
    return Effect.succeed(transport)
  })
  return yield* make({ ...options, open: openSession })
})

/**
 * A client on the provided `Transport`. A `Transport` is one connection, so calls fail with `Unreachable` once it has
 * closed or `endSession` has run. To reconnect, pass an `open` effect to `layer` instead.
 *
 * @example
 * const Shop = Client.layerTransport().pipe(Layer.provide(Transport.layerStreams({ input: socket, output: socket })))
 */
export const layerTransport = (options?: TransportOptions): Layer.Layer<Client, never, Transport> =>
  Layer.effect(Client, makeOnTransport(options))
