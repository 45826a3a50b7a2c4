import { once } from "node:events"
import { connect, constants, createServer, type Http2Server } from "node:http2"
import { json } from "node:stream/consumers"
import Fastify from "fastify"
import Koa from "koa"
import type { McpServer } from "narrows-mcp/promise"
import { describe, expect, it, onTestFinished, vi } from "vitest"
import { createLatch, createRequestMeta, getResultText, STATELESS } from "../support/wire.ts"
import { createTestMcp } from "./hosts.ts"
import { compileProject } from "./project.ts"

/** `beforeHandler` is a middleware of the host, which receives Node's response. */
type CreateHost = (mcp: McpServer, beforeHandler: (response: any) => unknown) => Http2Server | Promise<Http2Server>

const hosts: Record<string, CreateHost> = {
  "node:http2": (mcp, beforeHandler) =>
    createServer(async (request, response) => {
      await beforeHandler(response)
      mcp.nodeHandler(request, response)
    }),
  Fastify: async (mcp, beforeHandler) => {
    const app = Fastify({ http2: true })
    app.addHook("preHandler", async (_, reply) => {
      await beforeHandler(reply.raw)
    })
    await app.all("/mcp", mcp.nodeHandler).ready()
    return app.server
  },
  Koa: (mcp, beforeHandler) => {
    const app = new Koa().use(async (ctx, next) => (await beforeHandler(ctx.res), next()))
    return createServer(app.use(mcp.koa("/mcp")).callback())
  }
}

describe.each(Object.entries(hosts))("%s", (_name, createHost) => {
  const startHost = async (mcp: McpServer, beforeHandler: (response: any) => unknown = () => {}) => {
    const server = (await createHost(mcp, beforeHandler)).listen(0, "127.0.0.1")
    await once(server, "listening")
    const origin = `http://127.0.0.1:${(server.address() as any).port}`
    const session = connect(origin)
    onTestFinished(() => (session.destroy(), void server.close()))
    const sendRequest = (method: string, params: any) =>
      session
        .request({
          ":method": "POST",
          ":path": "/mcp",
          "content-type": "application/json",
          accept: "application/json, text/event-stream",
          "mcp-protocol-version": STATELESS,
          "mcp-method": method,
          "mcp-name": params.name
        })
        .end(
          JSON.stringify({
            jsonrpc: "2.0",
            id: 1,
            method,
            params: { ...params, _meta: { ...createRequestMeta(), ...params._meta } }
          })
        )
    return { origin, sendRequest }
  }

  it.each([10, 200_000])("echoes %i characters", async (length) => {
    const { sendRequest } = await startHost(createTestMcp())
    const text = "é".repeat(length)
    const response = await json(sendRequest("tools/call", { name: "echo", arguments: { text } }))
    expect(JSON.parse(getResultText(response))).toEqual({ text })
  })

  it("streams progress, and cancels the call when its stream is reset", async () => {
    const mcp = createTestMcp()
    const aborted = createLatch()
    mcp.tool("work", {}, async (_, ctx) => {
      await ctx.progress(1)
      await once(ctx.signal, "abort")
      aborted.open()
    })
    const stream = (await startHost(mcp)).sendRequest("tools/call", { name: "work", _meta: { progressToken: 1 } })
    expect(String(await once(stream, "data"))).toContain("notifications/progress")
    stream.close(constants.NGHTTP2_CANCEL)
    await aborted.opened
  })

  it("retains no listener for a stream that is reset before the handler runs", async () => {
    const [received, closed] = [createLatch(), createLatch()]
    const delayUntilClosed = vi.fn().mockImplementationOnce(async (response) => {
      received.open()
      await once(response, "close")
      setImmediate(closed.open)
    })
    const mcp = createTestMcp({ maxListeners: 1 })
    await mcp.start()
    const { sendRequest } = await startHost(mcp, delayUntilClosed)
    const openListener = () => sendRequest("subscriptions/listen", { notifications: { toolsListChanged: true } })
    const resetStream = openListener()
    await received.opened
    resetStream.close(constants.NGHTTP2_CANCEL)
    await closed.opened
    expect(String(await once(openListener(), "data"))).toContain("subscriptions/acknowledged")
  })

  it("takes the origin of its resource metadata from :authority", async () => {
    const auth = { jwt: { issuer: "https://127.0.0.1", audience: "mcp" } }
    const { origin, sendRequest } = await startHost(createTestMcp({ auth }))
    const [headers] = await once(sendRequest("tools/list", {}), "response")
    expect(headers["www-authenticate"]).toContain(`resource_metadata="${origin}/`)
  })
})

it("has types that HTTP/2 hosts accept", async () => {
  const source = `
    import { createServer as createHttp2Server } from "node:http2"
    import Fastify from "fastify"
    import { createServer } from "narrows-mcp/promise"
    const mcp = createServer({ name: "a", version: "1" })
    createHttp2Server(mcp.nodeHandler)
    Fastify({ http2: true }).all("/mcp", mcp.nodeHandler)`
  const compilation = compileProject({ "app.ts": source }, false).then(({ remove }) => remove())
  await expect(compilation).resolves.toBeUndefined()
})
