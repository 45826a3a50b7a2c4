import type { IncomingMessage } from "node:http"
import { connect } from "node:net"
import { once } from "node:events"
import { text } from "node:stream/consumers"
import { expect, it } from "vitest"
import { z } from "zod"
import { connectPeer, createRequestMeta, getResultText, startTestServer, STATELESS } from "../support/wire.ts"

it("delays a response by at most one other blocking handler, when many requests arrive together", async () => {
  const sockets: Array<IncomingMessage["socket"]> = []
  const writtenCounts: Array<number> = []
  const { url } = await startTestServer((server) =>
    server.tool("block", {}, (_, ctx) => {
      writtenCounts.push(sockets.filter(({ bytesWritten }) => bytesWritten > 0).length)
      sockets.push((ctx.request as IncomingMessage).socket)
      Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 5)
      return "größer"
    })
  )
  const { host, port } = new URL(url)
  const params = { name: "block", _meta: createRequestMeta() }
  const body = JSON.stringify({ jsonrpc: "2.0", id: 1, method: "tools/call", params })
  const head = [
    "POST /mcp HTTP/1.1",
    `host: ${host}`,
    "connection: close",
    "content-type: application/json",
    `content-length: ${body.length}`,
    `mcp-protocol-version: ${STATELESS}`,
    "mcp-method: tools/call",
    "mcp-name: block"
  ]
  const clients = Array.from({ length: 6 }, () => connect(Number(port), "127.0.0.1"))
  await Promise.all(clients.map((client) => once(client, "connect")))
  // A round trip, after which the server has accepted every connection.
  await (await fetch(url)).text()
  for (const client of clients) client.write(`${head.join("\r\n")}\r\n\r\n${body}`)

  for (const response of await Promise.all(clients.map((client) => text(client))))
    expect(JSON.parse(response.split("\r\n\r\n")[1]!).result.content[0].text).toBe("größer")
  expect(writtenCounts).toHaveLength(6)
  for (const [index, writtenCount] of writtenCounts.entries()) expect(writtenCount).toBeGreaterThanOrEqual(index - 1)
})

it("reads and writes whole bodies at sizes around the batching and socket buffer limits", async () => {
  const { url } = await startTestServer((server) =>
    server.tool("echo", { input: z.object({ value: z.string() }) }, ({ value }) => value)
  )
  const peer = await connectPeer(url, STATELESS)
  for (const length of [0, 3900, 4200, 32_000, 33_000, 45_000, 70_000]) {
    const value = "é".repeat(length)
    expect(getResultText(await peer.callTool("echo", { value })) === value, `length ${length}`).toBe(true)
  }
})

it.each([1, 40, 100])("sends a cached list of %i tools whole to concurrent callers", async (toolCount) => {
  const description = "é".repeat(500)
  const { url } = await startTestServer((server) => {
    for (let index = 0; index < toolCount; index++) server.tool(`tool_${index}`, { description }, () => "")
  })
  const peer = await connectPeer(url, STATELESS)
  const ids = [1, 2, 3, 4]
  const responses = await Promise.all(ids.map(async (id) => (await peer.postRequest("tools/list", {}, { id })).json()))
  expect(responses).toMatchObject(
    ids.map((id) => ({ id, result: { tools: Array.from({ length: toolCount }, () => ({ description })) } }))
  )
})
