import { createRouter } from "narrows-mcp/promise"
import { createFixture } from "./fixture.ts"

const fixture = createFixture()
const { url } = await fixture.listen({ port: 0 })
const router = createRouter({ mcpServers: { fixture: { url, namespace: "", roots: true } } })
await router.listen({ port: Number(process.env.PORT) })
process.once("SIGTERM", () => void router.close().then(fixture.close))
