const { connect, createServer } = require("narrows-mcp/promise")

for (const entry of ["", "/redis", "/sql", "/testing"]) require(`narrows-mcp${entry}`)

const server = createServer({ name: "cjs", version: "1.0.0" })
server.tool("ping", {}, () => "pong")

void server.listen({ port: 0 }).then(async ({ url }) => {
  const client = await connect({ url, protocol: "2025-11-25" })
  console.log((await client.callTool("ping")).content[0].text)
  await client.close()
  await server.close()
})
