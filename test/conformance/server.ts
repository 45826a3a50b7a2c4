import { createFixture } from "./fixture.ts"

const server = createFixture()
await server.listen({ port: Number(process.env.PORT) })
process.once("SIGTERM", () => void server.close())
