import { Client } from "@modelcontextprotocol/sdk/client/index.js"
import { SSEClientTransport } from "@modelcontextprotocol/sdk/client/sse.js"
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js"
import { WebSocketClientTransport } from "@modelcontextprotocol/sdk/client/websocket.js"
import { expect, it, onTestFinished } from "vitest"
import { startStreamServer } from "./support.ts"

const text = 'größer 中文 😀 "quoted"\n'.repeat(10_000)

const createHttpTransport = (port: number) => new StreamableHTTPClientTransport(new URL(`http://127.0.0.1:${port}/mcp`))

it.for<[string, object, (port: number) => any]>([
  ["a JSON body", {}, createHttpTransport],
  ["an event stream", { streamMode: "post-sse", streamMethods: ["tools/call"] }, createHttpTransport],
  ["a resumable event stream", { streamMode: "resumable-sse", streamMethods: ["tools/call"] }, createHttpTransport],
  ["HTTP+SSE", {}, (port) => new SSEClientTransport(new URL(`http://127.0.0.1:${port}/sse`))],
  ["a WebSocket", {}, (port) => new WebSocketClientTransport(new URL(`ws://127.0.0.1:${port}/ws`))]
])("the official client receives a large text in several scripts through %s", async ([, options, createTransport]) => {
  const { port } = await startStreamServer(options, (server) => server.tool("read", {}, () => ({ text })))
  const client = new Client({ name: "peer", version: "1" })
  onTestFinished(() => client.close())
  await client.connect(createTransport(port))
  const { content, structuredContent }: any = await client.callTool({ name: "read" })
  expect([structuredContent.text === text, content[0].text === JSON.stringify({ text })]).toEqual([true, true])
})
