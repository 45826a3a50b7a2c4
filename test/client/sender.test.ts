/** The client's requirements of an `HttpSender`, tested on each implementation. */
import { createGzip } from "node:zlib"
import * as NodeHttpClient from "@effect/platform-node/NodeHttpClient"
import { describe, expect, it, vi } from "@effect/vitest"
import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as Fiber from "effect/Fiber"
import * as FetchHttpClient from "effect/http/FetchHttpClient"
import * as HttpClient from "effect/http/HttpClient"
import * as HttpClientResponse from "effect/http/HttpClientResponse"
import * as Layer from "effect/Layer"
import * as Random from "effect/Random"
import { Client, HttpClientSender } from "narrows-mcp"
import {
  startMockServer,
  MODERN_VERSION,
  LEGACY_VERSION,
  makeTextResult,
  getContentText,
  getUnusedAddress
} from "./mock.ts"

const senders = {
  undici: Layer.empty,
  fetch: Layer.provide(HttpClientSender.layer, FetchHttpClient.layer),
  "node:http": Layer.provide(HttpClientSender.layer, NodeHttpClient.layerNodeHttp)
}

describe.each(Object.keys(senders))("on %s", (name) => {
  const defineTest = (title, body) =>
    it.live(title, () => Effect.provide(Effect.scoped(Effect.gen(body)), senders[name]))

  defineTest("a session is opened, used and deleted", function* () {
    const server = yield* Effect.promise(() =>
      startMockServer(LEGACY_VERSION, { "tools/call": ({ params }) => makeTextResult(params.arguments.word) })
    )
    const client = yield* Client.connect({ url: `${server.url}?a=b%20c`, headers: { "x-key": "k" } })
    expect(getContentText(yield* client.callTool("echo", { word: "héllo" }))).toBe("héllo")
    yield* client.endSession
    expect(server.getRequests("DELETE")).toMatchObject([
      { url: "/mcp?a=b%20c", headers: { "x-key": "k", "mcp-session-id": "s1" } }
    ])
  })

  defineTest("a large argument in several scripts arrives whole, with its length in the header", function* () {
    const server = yield* Effect.promise(() =>
      startMockServer(MODERN_VERSION, { "tools/call": () => makeTextResult("") })
    )
    const client = yield* Client.connect({ url: server.url })
    for (const repeatCount of [12_000, 50_000]) {
      const text = 'é 中 😀 "a"\n'.repeat(repeatCount)
      yield* client.callTool("store", { text })
      const { headers, params, raw } = server.getRequests("tools/call").at(-1)
      expect(params.arguments.text === text).toBe(true)
      expect(Number(headers["content-length"])).toBe(Buffer.byteLength(raw))
    }
  })

  defineTest("events arrive as they are sent, and interruption aborts the request", function* () {
    const server = yield* Effect.promise(() =>
      startMockServer(MODERN_VERSION, {
        "tools/call": ({ sendEvent, id }) =>
          sendEvent({ method: "notifications/progress", params: { progressToken: id, progress: 1 } })
      })
    )
    const client = yield* Client.connect({ url: server.url })
    const progressReceived = yield* Deferred.make()
    const call = yield* Effect.forkChild(
      client.callTool("slow", {}, { onProgress: (update) => Deferred.succeed(progressReceived, update) })
    )
    expect(yield* Deferred.await(progressReceived)).toMatchObject({ progress: 1 })
    yield* Fiber.interrupt(call)
    yield* Effect.promise(() => server.getRequests("tools/call")[0].closed)
  })

  defineTest("distinguishes a request that was never sent from a request with an unknown outcome", function* () {
    const { url } = yield* Effect.promise(getUnusedAddress)
    const connectError = yield* Effect.flip(Client.connect({ url: `${url}?key=query-secret` }))
    expect(connectError.message).toMatch(/^[^?]*: Could not connect \(.*ECONNREFUSED[^?]*$/)
    const server = yield* Effect.promise(() =>
      startMockServer(MODERN_VERSION, { "tools/call": ({ destroySocket }) => destroySocket() })
    )
    const client = yield* Client.connect({ url: server.url })
    expect(yield* Effect.flip(client.callTool("write"))).toMatchObject({ reason: { _tag: "Lost" }, outcome: "unknown" })
  })

  // Only the undici sender decompresses responses.
  for (const format of ["json", "sse", ...(name === "undici" ? ["gzip"] : [])]) {
    defineTest(`incomplete ${format} responses are paused above 64 MiB, while a small response is read`, function* () {
      const padding = Buffer.alloc(15 * 1024 * 1024, "x")
      const finishLatch = Promise.withResolvers()
      let writtenCount = 0
      const handleToolCall = ({ id, params, response }) => {
        if (params.name === "small") return makeTextResult("small")
        const isSse = format === "sse"
        response.setHeader("content-type", isSse ? "text/event-stream" : "application/json")
        const gzip = format === "gzip" ? createGzip({ level: 0 }) : undefined
        gzip?.pipe(response.setHeader("content-encoding", "gzip"))
        const output = gzip ?? response
        output.write(`${isSse ? "data: " : ""}{"jsonrpc":"2.0","id":${id},"result":{"content":[],"padding":"`)
        output.write(padding, () => writtenCount++)
        void finishLatch.promise.then(() => output.end('"}}\n\n'))
      }
      const server = yield* Effect.promise(() => startMockServer(MODERN_VERSION, { "tools/call": handleToolCall }))
      const client = yield* Client.connect({ url: server.url })
      const callLargeTool = () => Effect.map(client.callTool("large"), (result) => result.padding.length)
      const calls = yield* Effect.forkChild(Effect.forEach(Array(12), callLargeTool, { concurrency: "unbounded" }))
      yield* Effect.promise(() => vi.waitFor(() => expect(writtenCount).toBeGreaterThan(0), 20_000))
      // Without backpressure, the other responses would be read during these round trips.
      for (let index = 0; index < 100; index++) expect(getContentText(yield* client.callTool("small"))).toBe("small")
      expect(writtenCount).toBeLessThan(9)
      finishLatch.resolve()
      expect(yield* Fiber.join(calls)).toEqual(Array(12).fill(padding.length))
    })
  }

  defineTest("a redirect is handled by the client, not followed by the sender", function* () {
    const otherServer = yield* Effect.promise(() => startMockServer(MODERN_VERSION))
    const server = yield* Effect.promise(() =>
      startMockServer(MODERN_VERSION, { "*": ({ sendStatus }) => sendStatus(307, { location: otherServer.url }) })
    )
    expect((yield* Effect.flip(Client.connect({ url: server.url }))).message).toContain("another origin")
    expect(otherServer.requests).toEqual([])
  })
})

it.live("an event stream is parsed identically for any chunk boundaries", () => {
  const payload = "né 😀 \n data: done"
  const splitIntoChunks = Effect.fnUntraced(function* (bytes) {
    const chunks = []
    for (let offset = 0; offset < bytes.length; offset += chunks.at(-1).length) {
      chunks.push(bytes.subarray(offset, offset + (yield* Random.nextIntBetween(1, 9))))
    }
    return chunks
  })
  const server = HttpClient.make(
    Effect.fnUntraced(function* (request) {
      const { id } = JSON.parse(Buffer.from(request.body.body).toString())
      const result = { ...makeTextResult(payload), supportedVersions: [MODERN_VERSION], capabilities: {}, tools: [] }
      const progress = {
        method: "notifications/progress",
        params: { progressToken: id, progress: 1, message: payload }
      }
      const events = [progress, { id, result }].map(
        (message) => `data: ${JSON.stringify({ jsonrpc: "2.0", ...message })}`
      )
      const stream = [": hello", "", events[0], "", events[1], "", ""].join(yield* Random.choice(["\n", "\r\n", "\r"]))
      const body = ReadableStream.from(yield* splitIntoChunks(Buffer.from(stream)))
      return HttpClientResponse.fromWeb(
        request,
        new Response(body, { headers: { "content-type": "text/event-stream" } })
      )
    })
  )
  return Effect.gen(function* () {
    const client = yield* Client.connect({ url: "http://127.0.0.1/mcp" })
    for (let iteration = 0; iteration < 50; iteration++) {
      const progressMessages = []
      const result = yield* client.callTool(
        "any",
        {},
        { onProgress: (update) => Effect.sync(() => progressMessages.push(update.message)) }
      )
      expect([...progressMessages, getContentText(result)]).toEqual([payload, payload])
    }
  }).pipe(
    Effect.scoped,
    Effect.provide(Layer.provide(HttpClientSender.layer, Layer.succeed(HttpClient.HttpClient, server))),
    Random.withSeed("chunk boundaries")
  )
})
