/** Prints the milliseconds that a new process needs to load the OpenAPI document in its argument and list its tools. */
import assert from "node:assert/strict"
import { connect, createServer, openapi } from "narrows-mcp/promise"

const [file, toolCount] = process.argv.slice(2)
const startTime = performance.now()
const features = [await openapi({ openapi: file!, baseUrl: "http://127.0.0.1:9", writes: true })]
const server = createServer({ name: "large", version: "1", features })
await using client = await connect({ url: (await server.listen({ port: 0 })).url })
const tools = await client.listTools().finally(server.close)
assert.equal(tools.length, Number(toolCount))
console.log(String(performance.now() - startTime))
