import { createServer } from "narrows-mcp/promise"

console.error(process.argv[2])
const server = createServer({ name: "child", version: "1.0.0" })
server.tool("hello", {}, () => "Hello")
await server.stdio()
