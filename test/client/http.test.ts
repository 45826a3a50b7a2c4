import { inspect } from "node:util"
import * as Effect from "effect/Effect"
import { connect } from "narrows-mcp/promise"
import { describe, expect, it, vi } from "vitest"
import { WebSocketServer } from "ws"
import {
  testedVersions,
  getRejection,
  startHttpServer,
  startMockServer,
  MODERN_VERSION,
  LEGACY_VERSION,
  connectClient,
  makeTextResult,
  getContentText,
  makeToolDefinition,
  getUnusedAddress
} from "./mock.ts"

describe("protocol version detection", () => {
  const rejections = {
    "an empty 400": (probe) => probe.sendStatus(400),
    "a 500": (probe) => probe.sendStatus(500),
    "a 502": (probe) => probe.sendStatus(502),
    "a 401": (probe) => probe.sendStatus(401),
    "a 403": (probe) => probe.sendJson({ message: "Not an allowed method" }, 403),
    "a 202": (probe) => probe.sendStatus(202),
    "an unknown method": (probe) => probe.sendError({ code: -32601, message: "No" }),
    "an empty result": (probe) => probe.respond({}),
    "only legacy versions": (probe) =>
      probe.sendError({ code: -32022, message: "No", data: { supported: [LEGACY_VERSION] } }, 400)
  }

  it.each(Object.keys(rejections))("falls back to the handshake after %s", async (name) => {
    const server = await startMockServer(LEGACY_VERSION, {
      "*": (exchange) => exchange.method === "server/discover" && rejections[name](exchange)
    })
    const client = await connectClient({ url: server.url })
    await client.callTool("any")
    expect(server.getRequests("tools/call")[0].headers).toMatchObject({
      "mcp-protocol-version": LEGACY_VERSION,
      "mcp-session-id": "s1"
    })
  })

  it.each([
    [401, ["server/discover", "initialize"]],
    [403, ["server/discover", "initialize"]],
    [503, ["server/discover"]]
  ])("reports a %i for every request after sending %j", async (status, methods) => {
    const server = await startMockServer(LEGACY_VERSION, { "*": (exchange) => exchange.sendStatus(status) })
    expect((await getRejection(connect({ url: server.url }))).message).toContain(`HTTP ${status}`)
    expect(server.requests.map(({ method }) => method)).toEqual(methods)
  })

  it("switches to the legacy version when the server is rolled back", async () => {
    const originalServer = await startMockServer(MODERN_VERSION)
    const client = await connectClient({ url: originalServer.url })
    await client.callTool("any")
    await originalServer.close()
    const rejectModernRequest = (exchange) =>
      exchange.headers["mcp-method"] && exchange.sendError({ code: -32000, message: "No session" }, 400)
    await startMockServer(LEGACY_VERSION, { "*": rejectModernRequest }, originalServer.port)
    expect(getContentText(await client.callTool("any", {}, { idempotent: true }))).toBe("ok")
    expect((await client.server()).protocol).toBe(LEGACY_VERSION)
  })

  it("switches to the modern version when the server stops supporting legacy versions", async () => {
    const originalServer = await startMockServer(LEGACY_VERSION)
    const client = await connectClient({ url: originalServer.url })
    await originalServer.close()
    const error = { code: -32022, message: "No", data: { supported: [MODERN_VERSION] } }
    await startMockServer(
      MODERN_VERSION,
      { "*": ({ sendError, headers }) => headers["mcp-method"] ?? sendError(error, 400) },
      originalServer.port
    )
    await client.ping()
    expect((await client.server()).protocol).toBe(MODERN_VERSION)
  })

  it("rejects an invalid url, protocol or balance, and lists the valid values", async () => {
    const { url } = await getUnusedAddress()
    expect((await getRejection(connect({ url: "ftp://127.0.0.1/" }))).message).toContain("`url` that is http")
    expect((await getRejection(connect({ url, protocol: "2020" }))).message).toContain("must be one of 2026-07-28")
    expect((await getRejection(connect({ url, balance: "fastest" }))).message).toContain("must be one of weighted")
  })
})

describe("a session", () => {
  it("is reinitialized exactly once when concurrent calls detect its expiry", async () => {
    const server = await startMockServer(LEGACY_VERSION)
    const client = await connectClient({ url: server.url })
    server.sessions.clear()
    const results = await Promise.all(Array.from({ length: 10 }, () => client.callTool("write")))
    expect(results.map(getContentText)).toEqual(Array(10).fill("ok"))
    expect(server.getRequests("initialize").map(({ headers }) => headers["mcp-session-id"])).toEqual([
      undefined,
      undefined
    ])
  })

  it.each(["initialize", "tools/call"])("does not loop when %s repeatedly receives 404", async (method) => {
    let isBroken = false
    const server = await startMockServer(LEGACY_VERSION, {
      "*": (exchange) => isBroken && exchange.method === method && exchange.sendStatus(404)
    })
    const client = await connectClient({ url: server.url })
    server.sessions.clear()
    isBroken = true
    expect(await getRejection(client.callTool("write"))).toMatchObject({ outcome: "not-run" })
    expect(server.getRequests("initialize")).toHaveLength(2)
  })

  it.each([
    ["Bad Request: No valid session ID provided", ["tools/call", "tools/list"], 2],
    ["Bad Request: Server not initialized", ["tools/call", "tools/list"], 2],
    ["Bad Request: No valid session ID provided", ["tools/call"], 1],
    ["The browser session crashed", ["tools/call"], 1]
  ])("after a 400 with the message %j for %j, sends the call %i times", async (message, methods, count) => {
    const server = await startMockServer(LEGACY_VERSION, {
      "*": ({ method, sendError }) => methods.includes(method) && sendError({ code: -32000, message }, 400)
    })
    await getRejection((await connectClient({ url: server.url })).callTool("write"))
    expect(server.getRequests("tools/call")).toHaveLength(count)
  })

  it("is deleted by endSession and by close, after which calls fail", async () => {
    const server = await startMockServer(LEGACY_VERSION)
    const client = await connectClient({ url: server.url })
    await client.endSession()
    await client.ping()
    await client.close()
    expect(server.getRequests("DELETE").map(({ headers }) => headers["mcp-session-id"])).toEqual(["s1", "s2"])
    expect((await getRejection(client.ping())).reason._tag).toBe("Closed")
  })

  it("resumes a stream from its last event, without sending the call again", async () => {
    const server = await startMockServer(LEGACY_VERSION, {
      "tools/call": ({ response, writeChunk }) => {
        writeChunk("id: e1\nretry: 30\ndata: \n\n")
        response.end()
      },
      GET: ({ sendEvent, headers, response }) => {
        const { id, params } = server.getRequests("tools/call")[0]
        if (headers["last-event-id"] === "e2") sendEvent({ id, result: makeTextResult("resumed") }, "e3")
        else sendEvent({ method: "notifications/progress", params: { ...params._meta, progress: 1 } }, "e2")
        response.end()
      }
    })
    const onProgress = vi.fn()
    const client = await connectClient({ url: server.url })
    expect(getContentText(await client.callTool("write", {}, { onProgress }))).toBe("resumed")
    expect(server.getRequests("GET").map(({ headers }) => headers["last-event-id"])).toEqual(["e1", "e2"])
    expect([server.getRequests("tools/call").length, onProgress.mock.calls.length]).toEqual([1, 1])
  })
})

describe("MCP request headers", () => {
  it("reject a method that is not a valid header value, without opening the circuit", async () => {
    const client = await connectClient({ url: (await startMockServer(MODERN_VERSION)).url, breaker: { threshold: 1 } })
    expect((await getRejection(client.request("a\r\nx-injected: 1"))).reason._tag).toBe("InvalidRequest")
    expect(client.status()).toMatchObject([{ breaker: "closed" }])
  })

  const makeHeaderTool = (name, type = "string") =>
    makeToolDefinition("find", {
      inputSchema: { type: "object", properties: { region: { type, "x-mcp-header": name } } }
    })

  it("are sent without a prior listTools, and are updated when the tool changes", async () => {
    let name = "Region"
    const server = await startMockServer(MODERN_VERSION, {
      "tools/list": () => ({ tools: [makeHeaderTool(name)] }),
      "tools/call": ({ sendError, headers }) => {
        const value = headers[`mcp-param-${name.toLowerCase()}`]
        return value === undefined ? sendError({ code: -32020, message: "Mismatch" }, 400) : makeTextResult(value)
      }
    })
    const client = await connectClient({ url: server.url })
    expect(getContentText(await client.callTool("find", { region: "eu" }))).toBe("eu")
    name = "Zone"
    expect(getContentText(await client.callTool("find", { region: "é\n" }))).toBe("=?base64?w6kK?=")
    expect(server.getRequests("tools/call")).toHaveLength(3)
    expect(server.getRequests("tools/call")[0].headers).toMatchObject({
      "mcp-method": "tools/call",
      "mcp-name": "find"
    })
  })

  it("that are declared invalidly remove only their tool from the list", async () => {
    const server = await startMockServer(MODERN_VERSION, {
      "tools/list": () => ({ tools: [makeHeaderTool("Region", "number"), makeToolDefinition("valid")] })
    })
    expect(await (await connectClient({ url: server.url })).listTools()).toMatchObject([{ name: "valid" }])
  })
})

describe.each(testedVersions)("a response on %s", (version) => {
  const invalidResponses = {
    "an HTML page": [({ sendJson }) => sendJson("<html>"), "not valid JSON"],
    "an empty body": [({ sendStatus }) => sendStatus(202), "no response"],
    "another request's response": [
      ({ sendJson }) => sendJson({ jsonrpc: "2.0", id: "other", result: makeTextResult("no") }),
      "no response"
    ],
    "a result that is not an object": [({ respond }) => respond(7), '"result" must be an object'],
    "an empty result": [() => ({}), "content"],
    "a result of an unknown type": [() => ({ ...makeTextResult("no"), resultType: "later" }), "unknown type"],
    "a body above maxMessageBytes": [() => makeTextResult("x".repeat(5000)), "maxMessageBytes (2000)"],
    "an unterminated event": [({ writeChunk }) => writeChunk(`data: ${"x".repeat(5000)}`), "maxMessageBytes (2000)"],
    "deep nesting": [({ sendJson }) => sendJson("[".repeat(200) + "]".repeat(200)), "maxDepth"],
    "bytes that are not UTF-8": [({ writeChunk }) => writeChunk(Buffer.from([0xff, 0x0a])), "UTF-8"]
  }

  it.each(Object.keys(invalidResponses))("is rejected if it is %s", async (name) => {
    const [handler, expectedMessage] = invalidResponses[name]
    const server = await startMockServer(version, { "tools/call": handler })
    const client = await connectClient({ url: server.url, maxMessageBytes: 2000 })
    const error = await getRejection(client.callTool("any"))
    expect(error).toMatchObject({ endpoint: server.url, reason: { _tag: "InvalidResponse" } })
    expect(error.message).toContain(expectedMessage)
    await client.ping()
  })

  it("is read after malformed events, and the client closes a stream that stays open", async () => {
    const server = await startMockServer(version, {
      "tools/call": ({ sendEvent, id, writeChunk }) => {
        writeChunk(": hello\n\ndata: {invalid\n\nevent: other\ndata: 1\n\n")
        sendEvent({ id, result: makeTextResult("ok") })
      }
    })
    expect(getContentText(await (await connectClient({ url: server.url })).callTool("any"))).toBe("ok")
    await server.getRequests("tools/call")[0].closed
  })
})

describe("credentials", () => {
  it("in the URL or the headers are sent to the server and appear in no error", async () => {
    const server = await startMockServer(MODERN_VERSION, {
      "tools/call": ({ sendError, headers, url }) =>
        sendError({ code: 1, message: `${url} ${headers["x-key"]} ${headers.authorization}` }, 403)
    })
    const url = `${server.url.replace("//", "//ada:pass%40word1@")}/path-secret-0123456789?key=query-secret`
    const client = await connectClient({ url, headers: { "X-Key": "header-secret" } })
    const error = await getRejection(client.callTool("any"))
    const basic = btoa("ada:pass@word1")
    expect(server.requests[0].headers).toMatchObject({ authorization: `Basic ${basic}`, "x-key": "header-secret" })
    expect(inspect([error, error.message, client.status()], { depth: 9 })).not.toMatch(
      new RegExp(`secret|word1|${basic}`)
    )
  })

  it.each([
    ["customers", "No customers at <redacted>"],
    ["k3y4Short", "No <redacted> at <redacted>"]
  ])("in the path, such as %s, are redacted without redacting ordinary words of an error", async (segment, message) => {
    const server = await startMockServer(MODERN_VERSION, {
      "tools/call": ({ sendError, url }) => sendError({ code: 1, message: `No ${segment} at ${url}` })
    })
    const error = await getRejection((await connectClient({ url: `${server.url}/${segment}` })).callTool("any"))
    expect([error.endpoint, error.detail]).toEqual([`${server.url}/…`, message])
  })

  it("are redacted when quoted without their authorization scheme, for any scheme", async () => {
    const { url } = await startMockServer(MODERN_VERSION, {
      "tools/call": ({ sendError }) => sendError({ code: 1, message: "Bad key 0123456789" })
    })
    const client = await connectClient({ url, headers: { authorization: "Api-Key 0123456789" } })
    expect((await getRejection(client.callTool("any"))).detail).toBe("Bad key <redacted>")
  })

  it("are sent after a same-origin redirect, and never to another origin", async () => {
    const otherServer = await startMockServer(MODERN_VERSION)
    const redirects = { "/mcp": "/mcp/", "/away": otherServer.url, "/loop": "/loop" }
    const server = await startMockServer(MODERN_VERSION, {
      "*": ({ sendStatus, url }) => redirects[url] && sendStatus(307, { location: redirects[url] })
    })
    const headers = { authorization: "Bearer 0123456789" }
    expect(getContentText(await (await connectClient({ url: server.url, headers })).callTool("any"))).toBe("ok")
    expect((await getRejection(connect({ url: server.url.replace("mcp", "away"), headers }))).message).toContain(
      "another origin"
    )
    expect((await getRejection(connect({ url: server.url.replace("mcp", "loop") }))).message).toContain("5 redirects")
    expect(otherServer.requests).toEqual([])
  })

  it("are not posted to another origin that a legacy SSE endpoint event names", async () => {
    const otherServer = await startMockServer(LEGACY_VERSION)
    const server = await startMockServer(MODERN_VERSION, {
      GET: ({ writeChunk }) => writeChunk(`event: endpoint\ndata: ${otherServer.url}\n\n`)
    })
    expect((await getRejection(connect({ url: server.url, transport: "sse" }))).message).toContain("another origin")
    expect(otherServer.requests).toEqual([])
  })

  const makeRenewableAuth = (delayMs = 0) => {
    let token = 0
    return {
      headers: () => Effect.sync(() => ({ authorization: `Bearer token-number-${token}` })),
      renew: ({ attempt }) => Effect.map(Effect.sleep(delayMs), () => attempt < 3 && ++token > 0)
    }
  }

  it("are renewed after a 401, and renewal does not count towards timeout or connectTimeout", async () => {
    const expectedTokens = { "server/discover": 1, "tools/list": 1, "tools/call": 2 }
    const server = await startMockServer(MODERN_VERSION, {
      "*": ({ headers, method, sendStatus }) =>
        headers.authorization.endsWith(expectedTokens[method]) || sendStatus(401)
    })
    const client = await connectClient({
      url: server.url,
      auth: makeRenewableAuth(1200),
      timeout: 900,
      connectTimeout: 900
    })
    expect(getContentText(await client.callTool("any"))).toBe("ok")
  })

  it("that are still rejected after renewal are redacted from the Unauthorized error", async () => {
    const server = await startMockServer(MODERN_VERSION, {
      "*": ({ sendError, headers }) => sendError({ code: 1, message: `Bad ${headers.authorization}` }, 401)
    })
    const error = await getRejection(connect({ url: server.url, auth: makeRenewableAuth() }))
    expect(error.reason._tag).toBe("Unauthorized")
    expect(error.message).toContain("Bad Bearer <redacted>")
    expect(server.requests.map(({ method }) => method)).toEqual([...Array(3).fill("server/discover"), "initialize"])
  })

  it("are renewed for a WebSocket too", async () => {
    const host = await startHttpServer(() => {})
    const verifyClient = ({ req }) => req.headers.authorization.endsWith("1")
    new WebSocketServer({ server: host.server, verifyClient }).on("connection", (socket) =>
      socket.on("message", (data) => {
        const result = { supportedVersions: [MODERN_VERSION], capabilities: {} }
        socket.send(JSON.stringify({ jsonrpc: "2.0", id: JSON.parse(data).id, result }))
      })
    )
    const client = await connectClient({ url: host.url, transport: "ws", auth: makeRenewableAuth() })
    expect(client.status()).toMatchObject([{ transport: "ws", protocol: MODERN_VERSION }])
  })
})

describe("a task of 2025-11-25", () => {
  const makeTask = (status) => ({ taskId: "t", status, createdAt: "", lastUpdatedAt: "", ttl: null, pollInterval: 1 })
  const capabilities = { tools: {}, tasks: { requests: { tools: { call: {} } } } }
  const startTaskServer = (handlers) =>
    startMockServer(LEGACY_VERSION, {
      "*": ({ method, respond }) => {
        if (method !== "initialize") return
        respond({ protocolVersion: LEGACY_VERSION, capabilities })
      },
      "tools/list": () => ({
        tools: [makeToolDefinition("long", { execution: { taskSupport: "required" } }), makeToolDefinition("short")]
      }),
      "tools/call": ({ params }) => (params.task ? { task: makeTask("working") } : makeTextResult("inline")),
      ...handlers
    }).then((server) => (server.sessions.add(undefined), server))

  it("is requested only when taskSupport is required, and is not restarted when tasks/result fails", async () => {
    const server = await startTaskServer({
      "tasks/get": () => makeTask("completed"),
      "tasks/result": ({ sendStatus }) =>
        server.getRequests("tasks/result").length === 1 ? sendStatus(429) : makeTextResult("done")
    })
    const client = await connectClient({ url: server.url, protocol: LEGACY_VERSION })
    expect(getContentText(await client.callTool("short"))).toBe("inline")
    expect(getContentText(await client.callTool("long"))).toBe("done")
    expect(server.getRequests("tools/call")).toHaveLength(2)
  })

  it("is not read or cancelled once another task has its id", async () => {
    const server = await startTaskServer({ "tasks/get": () => ({ ...makeTask("completed"), createdAt: "2027-01-01" }) })
    const client = await connectClient({ url: server.url, protocol: LEGACY_VERSION })
    expect(await getRejection(client.callTool("long"))).toMatchObject({ outcome: "unknown" })
    expect([...server.getRequests("tasks/result"), ...server.getRequests("tasks/cancel")]).toEqual([])
  })

  // The task handler of the official Rust SDK uses the request's id, and reports the current time in each response.
  describe("whose createdAt changes with each poll", () => {
    const startRestampingServer = async (onPoll = () => {}) => {
      let pollCount = 0
      const server = await startTaskServer({
        "*": undefined,
        initialize: ({ response }) => {
          const sessionId = crypto.randomUUID()
          server.sessions.add(sessionId)
          response.setHeader("mcp-session-id", sessionId)
          return { protocolVersion: LEGACY_VERSION, capabilities }
        },
        "tasks/get": () => {
          onPoll()
          return { ...makeTask(++pollCount < 2 ? "working" : "completed"), createdAt: `2027-01-0${pollCount}` }
        },
        "tasks/result": () => makeTextResult("done")
      })
      return { server, client: await connectClient({ url: server.url, protocol: LEGACY_VERSION }) }
    }

    it("completes in the session that created it", async () => {
      const { client } = await startRestampingServer()
      expect(getContentText(await client.callTool("long"))).toBe("done")
    })

    it("is lost in a later session", async () => {
      const { client, server } = await startRestampingServer(() => {
        if (server.getRequests("tasks/get").length === 1) server.sessions.clear()
      })
      expect((await getRejection(client.callTool("long"))).message).toContain("has another task with the id")
      expect(server.getRequests("initialize")).toHaveLength(2)
      expect([...server.getRequests("tasks/result"), ...server.getRequests("tasks/cancel")]).toEqual([])
    })
  })

  it("is cancelled with its call", async () => {
    const controller = new AbortController()
    const server = await startTaskServer({ "tasks/get": () => (controller.abort(), makeTask("working")) })
    const client = await connectClient({ url: server.url, protocol: LEGACY_VERSION })
    await getRejection(client.callTool("long", {}, { signal: controller.signal }))
    expect(server.getRequests("tasks/cancel")).toMatchObject([{ params: { taskId: "t" } }])
  })
})

it("does not fall back to legacy SSE when a stateless server rejects the request", async () => {
  const server = await startMockServer(MODERN_VERSION, {
    "*": ({ sendError }) => sendError({ code: -32021, message: "Declare more" }, 400)
  })
  expect((await getRejection(connectClient({ url: server.url }))).message).toContain("Declare more")
  expect(server.getRequests("GET")).toEqual([])
})

it("caches only public results when auth is set", async () => {
  let user = "ada"
  const auth = { headers: () => Effect.sync(() => ({ authorization: user })), renew: () => Effect.succeed(false) }
  const server = await startMockServer(MODERN_VERSION, {
    "resources/read": ({ headers, params: { uri } }) => ({
      contents: [{ uri, text: headers.authorization }],
      ttlMs: 60_000,
      cacheScope: uri
    })
  })
  const client = await connectClient({ url: server.url, auth })
  const readResources = () =>
    Promise.all(["private", "public"].map(async (uri) => (await client.readResource(uri)).contents[0].text))
  await readResources()
  user = "bob"
  expect(await readResources()).toEqual(["bob", "ada"])
})
