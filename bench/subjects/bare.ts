/** The baseline for a server: parses the request and writes the response, with no protocol, validation or routing. */
import { createServer } from "node:http"
import { exitOnSignal, setup, tools } from "./setup.ts"

const inputSchema = {
  type: "object",
  properties: { text: { type: "string" }, limit: { type: "number" } },
  required: ["text"]
}
const listResponseTail = Buffer.from(
  `,"result":${JSON.stringify({ tools: tools.map((tool) => ({ ...tool, inputSchema })) })}}`
)

createServer((request, response) => {
  const chunks: Array<Buffer> = []
  request.on("data", (chunk) => chunks.push(chunk))
  request.on("end", () => {
    const { id, method, params } = JSON.parse(Buffer.concat(chunks).toString())
    if (method === "tools/list") {
      const responsePrefix = `{"jsonrpc":"2.0","id":${id}`
      response
        .writeHead(200, {
          "content-type": "application/json",
          "content-length": responsePrefix.length + listResponseTail.length
        })
        .write(responsePrefix)
      return void response.end(listResponseTail)
    }
    const body = JSON.stringify({
      jsonrpc: "2.0",
      id,
      result: { content: [{ type: "text", text: params?.arguments?.text }] }
    })
    response.writeHead(200, { "content-type": "application/json", "content-length": Buffer.byteLength(body) }).end(body)
  })
}).listen(setup.port, "127.0.0.1")

exitOnSignal()
