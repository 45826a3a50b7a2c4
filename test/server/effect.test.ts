import { createServer } from "node:http"
import { NodeHttpServer } from "@effect/platform-node"
import { expect, it } from "@effect/vitest"
import { Context, Deferred, Effect, Layer, Queue, Schema, Stream } from "effect"
import { HttpRouter, HttpServer } from "effect/http"
import { TestClock } from "effect/testing"
import { Group, Middleware, Provider, Serve, Server, ServeRouter, SessionStore, Tool } from "narrows-mcp"
import { createRequestMeta, legacyAndModernVersions, connectPeer, getResultText, STATELESS } from "../support/wire.ts"

const info = { name: "test", version: "1" }

/** Connects over the in-memory transport, and returns a function that sends one request. */
const connectInMemory = Effect.gen(function* () {
  const transport = yield* Serve.inMemory()
  const frames = yield* Stream.toQueue(transport.incoming, { capacity: 100 })
  return (method: string, params: object = {}) =>
    transport
      .send(
        JSON.stringify({
          jsonrpc: "2.0",
          id: 1,
          method,
          params: { ...params, _meta: createRequestMeta({ roots: {} }) }
        })
      )
      .pipe(
        Effect.andThen(Queue.take(frames)),
        Effect.map((frame) => JSON.parse(frame as string))
      )
})

class Greeting extends Context.Service<Greeting, string>()("Greeting") {}
class OutOfStock extends Schema.TaggedError<OutOfStock>()("OutOfStock", { sku: Schema.String }) {}

it.effect("provides handlers the services in scope at Server.add, and removes the features when the scope closes", () =>
  Effect.gen(function* () {
    const sendRequest = yield* connectInMemory
    const greetTool = Tool.make("greet", {}, () => Greeting.use(Effect.succeed))
    const provider = Provider.make({
      tools: {
        list: () => Greeting.useSync((name) => [{ ...greetTool, definition: { ...greetTool.definition, name } }])
      }
    })
    yield* Effect.gen(function* () {
      yield* Effect.provideService(Server.add(Group.make("fr", [greetTool], { separator: "." })), Greeting, "bonjour")
      yield* Effect.provideService(Server.add(provider), Greeting, "hallo")
      expect(getResultText(yield* sendRequest("tools/call", { name: "fr.greet" }))).toBe("bonjour")
      expect(getResultText(yield* sendRequest("tools/call", { name: "hallo" }))).toBe("hallo")
    }).pipe(Effect.scoped)
    expect((yield* sendRequest("tools/list")).result.tools).toEqual([])
  }).pipe(Effect.provide(Server.layer(info)))
)

it.effect("returns a declared failure as an isError result, and closes each call's scope", () =>
  Effect.gen(function* () {
    let releaseCount = 0
    yield* Server.add(
      Tool.make("buy", { failure: OutOfStock }, () =>
        Effect.andThen(
          Effect.addFinalizer(() => Effect.sync(() => releaseCount++)),
          new OutOfStock({ sku: "A" })
        )
      )
    )
    const { result } = yield* (yield* connectInMemory)("tools/call", { name: "buy" })
    expect(result).toMatchObject({ isError: true, content: [{ text: '{"_tag":"OutOfStock","sku":"A"}' }] })
    expect(releaseCount).toBe(1)
  }).pipe(Effect.provide(Server.layer(info)))
)

it.effect("collects middleware from every layer, sorted by `order`", () => {
  const makeOrderMiddleware = (order: number) =>
    Middleware.layer({
      order,
      handle: (request, next) =>
        Effect.map(next(request), (result) => ({ ...result, orders: [order, result.orders ?? []].flat() }))
    })
  return Effect.gen(function* () {
    expect((yield* (yield* connectInMemory)("tools/list")).result.orders).toEqual([1, 2, 3])
  }).pipe(
    Effect.provide(
      Server.layer(info).pipe(
        Layer.provide([makeOrderMiddleware(3), makeOrderMiddleware(1)]),
        Layer.provide(makeOrderMiddleware(2))
      )
    )
  )
})

it.effect("interrupts a suspended call after questionTimeout, and reports an unknown outcome", () =>
  Effect.gen(function* () {
    const handlerStopped = yield* Deferred.make<void>()
    yield* Server.add(
      Tool.make("t", {}, (_, ctx) => Effect.onInterrupt(ctx.roots(), () => Deferred.succeed(handlerStopped, undefined)))
    )
    const sendRequest = yield* connectInMemory
    const { requestState } = (yield* sendRequest("tools/call", { name: "t" })).result
    yield* TestClock.adjust("9 minutes")
    expect(yield* Deferred.isDone(handlerStopped)).toBe(false)
    yield* TestClock.adjust("1 minute")
    yield* Deferred.await(handlerStopped)
    expect((yield* sendRequest("tools/call", { name: "t", requestState })).error.message).toContain(
      "the outcome is unknown"
    )
  }).pipe(Effect.provide(Server.layer(info)))
)

const makeSessionClient = Effect.gen(function* () {
  const handleRequest = yield* Serve.webHandler
  const postMessage = (body: object, headers = {}) =>
    handleRequest(
      new Request("http://localhost/mcp", {
        method: "POST",
        headers: { "content-type": "application/json", ...headers },
        body: JSON.stringify({ jsonrpc: "2.0", id: 1, ...body })
      })
    )
  return {
    openSession: (clientInfo = {}) =>
      postMessage({ method: "initialize", params: { protocolVersion: "2025-11-25", clientInfo } }),
    pingSession: async (initializeResponse: Response) =>
      (await postMessage({ method: "ping" }, { "mcp-session-id": initializeResponse.headers.get("mcp-session-id") }))
        .status,
    sessionCount: (yield* SessionStore.SessionStore).size
  }
})

it.effect("expires 10,000 idle sessions by default, and retains the active session", () =>
  Effect.gen(function* () {
    const { openSession, pingSession, sessionCount } = yield* makeSessionClient
    const activeSession = yield* Effect.promise(() => openSession())
    yield* Effect.replicateEffect(
      Effect.promise(() => openSession()),
      10_000,
      { discard: true }
    )
    expect(yield* sessionCount).toBe(10_001)
    yield* TestClock.adjust("29 minutes")
    expect(yield* Effect.promise(() => pingSession(activeSession))).toBe(200)
    yield* TestClock.adjust("2 minutes")
    expect(yield* sessionCount).toBe(1)
    yield* TestClock.adjust("30 minutes")
    expect(yield* sessionCount).toBe(0)
    expect(yield* Effect.promise(() => pingSession(activeSession))).toBe(404)
  }).pipe(Effect.provide(Server.layer(info).pipe(Layer.provideMerge(SessionStore.layerMemory))))
)

it.effect("evicts the least recently used session at maxSessions, and rejects a handshake over maxHandshakeBytes", () =>
  Effect.flatMap(makeSessionClient, ({ openSession, pingSession }) =>
    Effect.promise(async () => {
      const [firstSession, secondSession] = [await openSession(), await openSession()]
      await pingSession(firstSession)
      const thirdSession = await openSession()
      expect([
        await pingSession(firstSession),
        await pingSession(secondSession),
        await pingSession(thirdSession)
      ]).toEqual([200, 404, 200])
      expect(await (await openSession({ name: "x".repeat(20_000) })).text()).toContain("maxHandshakeBytes")
    })
  ).pipe(Effect.provide(Server.layer({ ...info, maxSessions: 2 }).pipe(Layer.provideMerge(SessionStore.layerMemory))))
)

it.live.each(legacyAndModernVersions)(
  "serves %s as a route of an HttpRouter, with streaming and input requests",
  (version) => {
    const rootsTool = Tool.make("t", {}, (_, ctx) =>
      ctx.progress(1).pipe(
        Effect.andThen(ctx.roots()),
        Effect.map((roots) => roots[0]!.uri)
      )
    )
    return Effect.gen(function* () {
      const { address }: any = yield* HttpServer.HttpServer
      yield* Effect.promise(async () => {
        const client = await connectPeer(`http://127.0.0.1:${address.port}/api/mcp`, version, { roots: {} })
        const params = { name: "t", _meta: { progressToken: 1 } }
        expect(
          getResultText(await client.sendRequest("tools/call", params, () => ({ roots: [{ uri: "file:///r" }] })))
        ).toBe("file:///r")
      })
    }).pipe(
      Effect.provide(
        HttpRouter.serve(ServeRouter.layer("/api/mcp"), { disableLogger: true, disableListenLog: true }).pipe(
          Layer.provide(Server.layer({ ...info, features: [rootsTool] })),
          Layer.provideMerge(NodeHttpServer.layer(createServer, { port: 0, host: "127.0.0.1" }))
        )
      )
    )
  }
)

it.effect("retains no operation for a stateless request whose client disconnected before its call started", () => {
  const requestEnded = Deferred.makeUnsafe<void>()
  const middleware: Middleware.Middleware = {
    http: (next) => (request, response) =>
      Effect.ensuring(next(request, response), Deferred.succeed(requestEnded, undefined))
  }
  const features = [Tool.make("hang", {}, () => Effect.never)]
  return Effect.gen(function* () {
    const handleRequest = yield* Serve.webHandler
    const params = { name: "hang", _meta: createRequestMeta() }
    void handleRequest(
      new Request("http://localhost/mcp", {
        method: "POST",
        headers: {
          "content-type": "application/json",
          "mcp-protocol-version": STATELESS,
          "mcp-method": "tools/call",
          "mcp-name": "hang"
        },
        body: JSON.stringify({ jsonrpc: "2.0", id: 1, method: "tools/call", params }),
        signal: AbortSignal.abort()
      })
    )
    yield* Deferred.await(requestEnded)
    expect((yield* Server.Server).listOperations().size).toBe(0)
  }).pipe(Effect.provide(Server.layer({ ...info, features, middleware: [middleware] })))
})
