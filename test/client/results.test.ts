import * as Effect from "effect/Effect"
import * as Schema from "effect/Schema"
import { describe, expect, it } from "vitest"
import { z } from "zod"
import { Client } from "narrows-mcp"
import {
  testedVersions,
  getRejection,
  startMockServer,
  MODERN_VERSION,
  connectClient,
  makeTextResult,
  getContentText,
  makeToolDefinition
} from "./mock.ts"

const connectToMock = async (handlers, options, version = MODERN_VERSION) => {
  const server = await startMockServer(version, handlers)
  return { server, client: await connectClient({ url: server.url, ...options }) }
}
const getNames = (items) => items.map(({ name }) => name)

describe.each(testedVersions)("a list on %s", (version) => {
  it("is paginated past an empty cursor, and stops at a repeated cursor", async () => {
    const pages = new Map([
      [undefined, { tools: [makeToolDefinition("a")], nextCursor: "" }],
      ["", { tools: [makeToolDefinition("b"), makeToolDefinition("a")], nextCursor: "last" }],
      ["last", { tools: [makeToolDefinition("c")], nextCursor: "last" }]
    ])
    const { client } = await connectToMock({ "tools/list": ({ params }) => pages.get(params?.cursor) }, {}, version)
    expect(getNames(await client.listTools())).toEqual(["a", "b", "c"])
    expect(await client.page("tools")).toMatchObject({ items: [{ name: "a" }], nextCursor: "" })
  })

  it("omits only its malformed items, and tolerates null fields", async () => {
    const inputSchema = { type: "object", default: null }
    const tools = [7, { name: "no schema" }, { name: "nulls", description: null, inputSchema, "x-new": 1 }]
    const { client } = await connectToMock({ "tools/list": () => ({ tools }) }, {}, version)
    expect(await client.listTools()).toEqual([{ name: "nulls", inputSchema, "x-new": 1 }])
  })

  it("fails on an error response, instead of returning an empty or partial list", async () => {
    const { client } = await connectToMock(
      {
        "tools/list": ({ sendError, params }) =>
          params?.cursor
            ? sendError({ code: -32602, message: "Stale" })
            : { tools: [makeToolDefinition("a")], nextCursor: "2" }
      },
      {},
      version
    )
    expect((await getRejection(client.listTools())).code).toBe(-32602)
    expect((await getRejection(client.listPrompts())).message).toContain('"prompts" is not a list')
  })
})

it("fails on a paginated list that exceeds 64 MiB", async () => {
  let pageIndex = 0
  const description = "x".repeat(8 * 1024 * 1024)
  const { client } = await connectToMock({
    "tools/list": () => ({ tools: [makeToolDefinition("a", { description })], nextCursor: String(pageIndex++) })
  })
  expect((await getRejection(client.listTools())).message).toContain("64 MiB")
})

describe("the cache", () => {
  it("returns a copy of a result that has a ttlMs, until a change notification", async () => {
    const { client, server } = await connectToMock({
      "tools/list": () => ({ tools: [makeToolDefinition("a")], ttlMs: 60_000 }),
      "resources/read": ({ params: { uri } }) => ({
        contents: [{ uri, text: "t" }],
        ttlMs: uri === "a:kept" ? 60_000 : 0
      }),
      "tools/call": ({ sendEvent }) => {
        sendEvent({ method: "notifications/tools/list_changed" })
        sendEvent({ method: "notifications/resources/updated", params: { uri: "a:kept" } })
        return makeTextResult("ok")
      }
    })
    const getRequestCounts = () => [
      server.getRequests("tools/list").length,
      server.getRequests("resources/read").length
    ]
    const readToolsAndResources = async () => {
      const tools = await client.listTools()
      expect(getNames(tools)).toEqual(["a"])
      tools[0].name = "altered"
      await Promise.all([client.readResource("a:kept"), client.readResource("a:live")])
    }
    await readToolsAndResources()
    await readToolsAndResources()
    expect(getRequestCounts()).toEqual([1, 3])
    await client.callTool("any")
    await readToolsAndResources()
    expect(getRequestCounts()).toEqual([2, 5])
    await client.listTools({ fresh: true })
    expect(getRequestCounts()).toEqual([3, 5])
  })

  it("does not store a result that followed input_required", async () => {
    const { client, server } = await connectToMock({
      "resources/read": ({ params }) =>
        params.requestState ? { contents: [], ttlMs: 60_000 } : { resultType: "input_required", requestState: "s" }
    })
    await client.readResource("a:b")
    await client.readResource("a:b")
    expect(server.getRequests("resources/read")).toHaveLength(4)
  })
})

describe("a tool's result", () => {
  const connectToEcho = (outputSchema, options) =>
    connectToMock(
      {
        "tools/list": () => ({ tools: [makeToolDefinition("t", { outputSchema })] }),
        "tools/call": ({ params }) => params.arguments
      },
      options
    )
  const makeStructuredResult = (structuredContent) => ({ content: [], structuredContent })

  it("has a content block of an unknown type converted to text", async () => {
    const { client } = await connectToEcho(undefined)
    const result = await client.callTool("t", {
      content: [
        { type: "video", url: "v" },
        { type: "text", text: "a", annotations: null }
      ],
      isError: null
    })
    expect(result).toEqual({
      content: [
        { type: "text", text: '{"type":"video","url":"v"}' },
        { type: "text", text: "a" }
      ]
    })
  })

  it("is decoded by the caller's schema", async () => {
    const { client } = await connectToEcho(undefined)
    const timestamp = "2026-01-02T00:00:00.000Z"
    expect(
      await client.callToolAs(Schema.Struct({ at: Schema.Date }), "t", makeStructuredResult({ at: timestamp }))
    ).toEqual({
      at: new Date(timestamp)
    })
    expect(await client.callToolAs(z.array(z.number()), "t", makeTextResult("[1]"))).toEqual([1])
    expect(await client.callToolAs(z.string(), "t", makeTextResult("12"))).toBe("12")
    expect(
      (await getRejection(client.callToolAs(z.object({ n: z.number() }), "t", makeStructuredResult({ n: "1" }))))
        .message
    ).toContain("n: ")
    const toolError = await getRejection(
      client.callToolAs(z.string(), "t", { ...makeTextResult("Out of stock"), isError: true })
    )
    expect(toolError).toMatchObject({ reason: { _tag: "ToolFailed" }, detail: "Out of stock" })
  })

  it("is validated against the outputSchema, and attached to the error", async () => {
    const schema = { type: "object", properties: { n: { type: "integer" }, s: { pattern: "^a" } } }
    const { client } = await connectToEcho(schema)
    expect((await client.callTool("t", makeStructuredResult({ n: 1, s: "a" }))).structuredContent).toEqual({
      n: 1,
      s: "a"
    })
    expect(getContentText(await client.callTool("t", { ...makeTextResult("no"), isError: true }))).toBe("no")
    expect((await getRejection(client.callTool("t", makeTextResult("bare")))).message).toContain("no structuredContent")
    expect((await getRejection(client.callTool("t", makeStructuredResult({ s: "b" })))).reason.result).toEqual(
      makeStructuredResult({ s: "b" })
    )
    const nonValidatingClient = await connectToEcho(schema, { validateOutput: false })
    expect(await nonValidatingClient.client.callTool("t", makeStructuredResult({ s: "b" }))).toEqual(
      makeStructuredResult({ s: "b" })
    )
  })

  it("may contain a 64-bit integer", async () => {
    const { client } = await connectToMock({
      "tools/list": () => ({ tools: [makeToolDefinition("t", { outputSchema: { type: "integer" } })] }),
      "tools/call": ({ id, sendJson }) =>
        sendJson(`{"jsonrpc":"2.0","id":${id},"result":{"structuredContent":9007199254740993}}`)
    })
    expect((await client.callTool("t")).structuredContent).toBe(9007199254740993n)
  })

  it("fails on a schema with an external $ref, which is not fetched", async () => {
    const otherServer = await startMockServer(MODERN_VERSION)
    const { client } = await connectToEcho({ $ref: otherServer.url })
    expect((await getRejection(client.callTool("t", makeStructuredResult({})))).message).toContain("cannot be used")
    expect(otherServer.requests).toEqual([])
  })

  const exponentialDefinitions = Object.fromEntries(
    Array.from({ length: 60 }, (_, index) => [
      `d${index}`,
      index === 59 ? { minLength: 1 } : { allOf: [0, 1].map(() => ({ $ref: `#/$defs/d${index + 1}` })) }
    ])
  )

  it.each([
    ["a pattern that backtracks", { pattern: "^(a+)+$" }],
    ["references that expand exponentially", { $ref: "#/$defs/d0", $defs: exponentialDefinitions }]
  ])("fails validation, without blocking, on %s", async (_, schema) => {
    const { client } = await connectToEcho(schema)
    const result = makeStructuredResult(`${"a".repeat(80)}!`)
    expect((await getRejection(client.callTool("t", result))).reason).toEqual({ _tag: "InvalidResponse", result })
  })
})

it.each([
  ["nothing", { a: [1, { b: null }] }, true],
  ["a nested value", { a: [1, { b: false }] }, false],
  ["a value's type", { a: ["1", { b: null }] }, false],
  ["an added key", { a: [1, { b: null, c: 1 }] }, false],
  ["a removed key", { a: [1, {}] }, false],
  ["a renamed key", { a: [1, { c: null }] }, false],
  ["an added element", { a: [1, { b: null }, 2] }, false],
  ["a removed element", { a: [1] }, false],
  ["an array that became an object", { a: { 0: 1, 1: { b: null } } }, false]
])("reuses an item of previousItems only if it is unchanged: %s", async (_change, nextMeta, isReused) => {
  let meta: object = { a: [1, { b: null }] }
  const { url } = await startMockServer(MODERN_VERSION, {
    "tools/list": () => ({ tools: [makeToolDefinition("a", { _meta: meta })] })
  })
  await Effect.gen(function* () {
    const client = yield* Client.connect({ url })
    const [previousTool] = yield* client.listTools()
    meta = nextMeta
    const { items } = yield* client.list("tools", { fresh: true, previousItems: new Map([["a", previousTool]]) })
    expect(items[0]._meta).toEqual(nextMeta)
    expect(items[0] === previousTool).toBe(isReused)
  }).pipe(Effect.scoped, Effect.runPromise)
})
