import type { ChildProcess } from "node:child_process"
import { subscribe, unsubscribe } from "node:diagnostics_channel"
import { once } from "node:events"
import { describe, expect, it, onTestFinished, vi } from "vitest"
import { createRandom } from "../support/random.ts"
import { connectPeer, legacyAndModernVersions, postJson, STATELESS } from "../support/wire.ts"
import {
  callWithinBudget,
  countBytes,
  getHandle,
  makeTextResult,
  MAX_BYTES,
  orders,
  readAllPages,
  readText,
  startBudgetServer
} from "./support.ts"

const storeResult = async (toolResult: object, options = {}, maxBytes = MAX_BYTES) => {
  const peer = await connectPeer((await startBudgetServer(options)).url, STATELESS)
  const preview = await callWithinBudget(peer, "reflect", toolResult, maxBytes)
  return { peer, preview, handle: getHandle(preview) }
}

describe.each(legacyAndModernVersions)("on %s", (version) => {
  it("replaces a large result with a preview, and reads it by offset, search and query", async () => {
    const peer = await connectPeer((await startBudgetServer()).url, version)
    const preview = await callWithinBudget(peer, "list_orders")
    expect(preview.structuredContent).toBeUndefined()
    expect(preview.isError).toBeUndefined()
    expect(preview.content[0].text).toContain("{orders: [500 × {id: number, customer: string, total: number}]}")
    expect(preview.content[0].text).toContain('{"orders":[{"id":0,')
    const handle = getHandle(preview)
    const text = JSON.stringify({ orders })
    expect(await readAllPages(peer, { handle })).toBe(text)
    expect(await readText(peer, { handle, query: "sum(orders[?total > `48`].id)" })).toBe("2740")
    expect(JSON.parse(await readAllPages(peer, { handle, query: "orders[].customer" }))).toHaveLength(500)
    const offset = text.indexOf("Zoë 321")
    expect(await readText(peer, { handle, search: "ZOË 321" })).toMatch(new RegExp(`^@${offset}: .*Zoë 321.*$`))
    expect(await readText(peer, { handle, offset, length: 7 })).toBe("Zoë 321")
  })
})

it("returns a result of exactly maxBytes unchanged, and stores one that is a byte larger", async () => {
  const peer = await connectPeer((await startBudgetServer()).url, STATELESS)
  const text = "x".repeat(MAX_BYTES - countBytes(makeTextResult("")))
  expect(await callWithinBudget(peer, "reflect", makeTextResult(text))).toMatchObject(makeTextResult(text))
  expect(getHandle(await callWithinBudget(peer, "reflect", makeTextResult(`${text}x`)))).toHaveLength(32)
})

it("preserves every field of every content type, and keeps the blocks that fit in the preview", async () => {
  const smallImage = { type: "image", mimeType: "image/png", data: "aGVsbG8=" }
  const link = { type: "resource_link", uri: "file:///report", name: "report" }
  const data = Buffer.alloc(3000, "abc").toString("base64")
  const output = {
    content: [
      { type: "text", text: "first", annotations: { priority: 1 }, _meta: { key: "value" } },
      { type: "image", mimeType: "image/png", data },
      { type: "audio", mimeType: "audio/wav", data },
      { type: "resource", resource: { uri: "file:///a", blob: data } },
      { type: "resource", resource: { uri: "file:///b", text: "é".repeat(2000) } },
      smallImage,
      link,
      { type: "text", text: "a lone surrogate: \ud83d" }
    ],
    structuredContent: { count: 2 }
  }
  const { handle, peer, preview } = await storeResult({ ...output, isError: true, _meta: { trace: "t" } })
  expect(preview).toMatchObject({ isError: true, _meta: { trace: "t" } })
  expect(preview.content.slice(1)).toEqual([smallImage, link])
  expect(JSON.parse(await readAllPages(peer, { handle, raw: true }))).toEqual(output)
  expect(await readAllPages(peer, { handle, raw: true, query: "content[1].data" })).toBe(data)
  expect(await readText(peer, { handle, search: '"count"' })).toContain('{"count":2}')
})

it("pages and searches random multi-byte text without loss, within the smallest budget", async () => {
  const { nextArray, pickItem } = createRandom(7)
  const peer = await connectPeer((await startBudgetServer({ results: { maxBytes: 1000 } })).url, STATELESS)
  for (const alphabet of [["😀"], ["\u0001", "k"], ['"', "\\", "é", "漢", "😀", "\n", "İ", "K"]]) {
    const text = [1, 2, 3].flatMap(() => ["k", ...nextArray(900, () => pickItem(alphabet))]).join("") + "😀".repeat(250)
    const handle = getHandle(await callWithinBudget(peer, "reflect", makeTextResult(text), 1000))
    expect(await readAllPages(peer, { handle }, 1000)).toBe(text)
    expect(await readText(peer, { handle, offset: text.length - 1, length: 1 })).toBe("😀")

    const offsets: Array<number> = []
    for (let offset: string | undefined = String(text.length - 560); offset !== undefined;) {
      const { content } = await callWithinBudget(peer, "read_result", { handle, search: "K", offset: +offset }, 1000)
      offsets.push(...Array.from(content[0].text.matchAll(/@(\d+)/g), (match: any) => Number(match[1])))
      offset = /from offset: (\d+)/.exec(content.at(-1).text)?.[1]
    }
    expect(offsets).toEqual(
      Array.from(text.matchAll(/k/gi), ({ index }) => index).filter((index) => index >= text.length - 560)
    )
  }
})

it.each([
  ["a text block", makeTextResult(JSON.stringify(orders, undefined, 2))],
  ["one block for each item", { content: orders.map((order) => ({ type: "text", text: JSON.stringify(order) })) }],
  ["structured content beside a summary", { ...makeTextResult("500 orders"), structuredContent: orders }],
  [
    "a string that structured content wraps",
    { ...makeTextResult(JSON.stringify(orders)), structuredContent: { content: JSON.stringify(orders) } }
  ]
])("queries the JSON in %s", async (_, toolResult) => {
  const { handle, peer } = await storeResult(toolResult)
  expect(await readText(peer, { handle, query: "[499].customer" })).toBe("Zoë 499")
})

it("keeps every digit of a large integer", async () => {
  const { url } = await startBudgetServer()
  const peer = await connectPeer(url, "2025-11-25")
  const args = `{"content":[],"structuredContent":{"id":12345678901234567891,"padding":"${"x".repeat(3000)}"}}`
  const body = `{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"reflect","arguments":${args}}}`
  const handle = /handle \\"(\w+)/.exec(await (await postJson(url, body, peer.headers)).text())![1]
  expect(await readText(peer, { handle, length: 26 })).toBe('{"id":12345678901234567891')
  expect(await readText(peer, { handle, query: "id" })).toBe("12345678901234567891")
})

it.each([
  [{ offset: 3001 }, "The offset 3001 is past the end, at 3000 characters"],
  [{ offset: -1 }, "Invalid arguments"],
  [{ search: "y".repeat(5000) }, "Invalid arguments"],
  [{ query: "a" }, "The result is not JSON"],
  [{ query: "content[", raw: true }, "The query failed"],
  [{ handle: "other" }, "No stored result has this handle"]
])("reports a tool error for invalid input %#", async (args, expected) => {
  const { handle, peer } = await storeResult(makeTextResult("x".repeat(3000)))
  const { content, isError } = await callWithinBudget(peer, "read_result", { handle, ...args })
  expect([isError, content[0].text]).toEqual([true, expect.stringContaining(expected)])
})

it("ends slow queries at queryTimeout, and serves another caller's query meanwhile", async () => {
  const { url } = await startBudgetServer({
    auth: { apiKeys: { ann: { key: "ann-key" }, bob: { key: "bob-key" } } },
    results: { maxBytes: MAX_BYTES, queryTimeout: "2 seconds" }
  })
  const [ann, bob] = await Promise.all(
    ["ann", "bob"].map(async (id) => {
      const peer = await connectPeer(url, STATELESS, {}, { authorization: `Bearer ${id}-key` })
      return { peer, handle: getHandle(await callWithinBudget(peer, "list_orders")) }
    })
  )
  const query = "length($.orders[?length($.orders[?length($.orders[?length($.orders[?id < `0`]) > `0`]) > `0`]) > `0`])"
  const slowTexts: Array<string> = []
  const slowReads = Array.from({ length: 5 }, async () =>
    slowTexts.push(await readText(ann!.peer, { handle: ann!.handle, query }))
  )
  const settledReads = Promise.allSettled(slowReads)
  expect(await readText(bob!.peer, { handle: bob!.handle, query: "length(orders)" })).toBe("500")
  expect(slowTexts).toEqual([])
  await Promise.race([Promise.any(slowReads), settledReads])
  expect(slowTexts).toEqual(["The query failed. It exceeded results.queryTimeout (2000 ms)"])
})

it("serves a quick query while the slow queries of four callers run, its own caller's included", async () => {
  const ids = ["a", "b", "c", "d"]
  const { url } = await startBudgetServer({
    auth: { apiKeys: Object.fromEntries(ids.map((id) => [id, { key: `${id}-key` }])) },
    results: { maxBytes: MAX_BYTES, queryTimeout: "10 minutes" },
    shutdownTimeout: 1
  })
  const query = "length($.orders[?length($.orders[?length($.orders[?length($.orders[?id < `0`]) > `0`]) > `0`]) > `0`])"
  for (const id of ids) {
    const peer = await connectPeer(url, STATELESS, {}, { authorization: `Bearer ${id}-key` })
    const handle = getHandle(await callWithinBudget(peer, "list_orders"))
    readText(peer, { handle, query }).catch(() => {})
    expect(await readText(peer, { handle, query: "length(orders)" })).toBe("500")
  }
})

const observeChildProcesses = () => {
  const children: Array<ChildProcess> = []
  const onStart = (message: any) => void children.push(message.process)
  subscribe("child_process", onStart)
  onTestFinished(() => void unsubscribe("child_process", onStart))
  return children
}

it("reuses one process for consecutive queries, replaces it if it exits, and ends it with the server", async () => {
  const children = observeChildProcesses()
  const { server, url } = await startBudgetServer()
  const peer = await connectPeer(url, STATELESS)
  const handle = getHandle(await callWithinBudget(peer, "list_orders"))
  const runQuery = (query: string) => readText(peer, { handle, query })
  expect(await runQuery("let $x = orders[1].id in $x")).toBe("1")
  expect(await runQuery("let $x = orders in abs($x)")).toContain("The query failed")
  expect(await runQuery("$x")).toContain("The query failed")
  expect(children).toHaveLength(1)
  children[0]!.kill("SIGKILL")
  await once(children[0]!, "close")
  expect(await runQuery("length(orders)")).toBe("500")
  const [exitArguments] = await Promise.all([once(children[1]!, "exit"), server.close()])
  expect([children.length, exitArguments]).toEqual([2, [null, "SIGKILL"]])
})

it("ends a query process after a minute without a query", async () => {
  const children = observeChildProcesses()
  const { handle, peer } = await storeResult(makeTextResult(JSON.stringify(orders)))
  vi.useFakeTimers({ toFake: ["setTimeout", "clearTimeout"], shouldAdvanceTime: true })
  onTestFinished(() => void vi.useRealTimers())
  expect(await readText(peer, { handle, query: "length(@)" })).toBe("500")
  vi.advanceTimersByTime(50_000)
  expect(children[0]!.killed).toBe(false)
  vi.advanceTimersByTime(10_000)
  expect(children[0]!.killed).toBe(true)
})

it("reports a query that exhausts the heap, and serves the next query", async () => {
  const options = { results: { maxBytes: MAX_BYTES, queryTimeout: "10 minutes" } }
  const { handle, peer } = await storeResult(makeTextResult(JSON.stringify(orders)), options)
  const query = "[*].split(pad_left('', `1000000`, 'x'), '')"
  expect(await readText(peer, { handle, query })).toContain("A query may use 512 MiB of memory")
  expect(await readText(peer, { handle, query: "length(@)" })).toBe("500")
}, 60_000)

it.skipIf(process.platform === "win32")("repeats a query in a new process if a process does not respond", async () => {
  const children = observeChildProcesses()
  const { handle, peer } = await storeResult(makeTextResult(JSON.stringify(orders)))
  expect(await readText(peer, { handle, query: "length(@)" })).toBe("500")
  const suspendedChild = children.at(-1)!
  suspendedChild.kill("SIGSTOP")
  const sendMessage = vi.spyOn(suspendedChild, "send")
  vi.useFakeTimers({ toFake: ["setTimeout", "clearTimeout"], shouldAdvanceTime: true })
  onTestFinished(() => void (vi.useRealTimers(), suspendedChild.kill("SIGKILL")))
  const response = readText(peer, { handle, query: "length(@)" })
  await vi.waitFor(() => expect(sendMessage).toHaveBeenCalled(), { timeout: 10_000 })
  vi.advanceTimersByTime(30_250)
  expect([await response, suspendedChild.signalCode]).toEqual(["500", "SIGKILL"])
})

it("queries JSON that begins with a byte order mark", async () => {
  const peer = await connectPeer((await startBudgetServer()).url, STATELESS)
  const preview = await callWithinBudget(peer, "reflect", makeTextResult(`\uFEFF${JSON.stringify(orders)}`))
  expect(await readText(peer, { handle: getHandle(preview), query: "length(@)" })).toBe("500")
})

it.each([true, false])("omits outputSchema from search results only with a budget (%s)", async (hasBudget) => {
  const { url } = await startBudgetServer({ search: true, ...(hasBudget ? {} : { results: undefined }) })
  const { result } = await (await connectPeer(url, STATELESS)).callTool("find_tools", { query: "orders" })
  expect("outputSchema" in result.structuredContent.tools[0]).toBe(!hasBudget)
})
