/** The server of the `capabilities` suite. `setup.directory` has its store, and the files of its view and its skill. */
import { join } from "node:path"
import { createServer, Skills } from "narrows-mcp/promise"
import { z } from "zod"
import { makeRecords } from "../requests.ts"
import { info, resourceText, setup } from "./setup.ts"

const features = [Skills.fromDirectory(join(setup.directory, "skill"))]
const store = { directory: join(setup.directory, crypto.randomUUID()) }
const server = createServer({ ...info, features, store, ...setup.options })

const input = z.object({ text: z.string(), limit: z.number().optional() })
const records = makeRecords(100_000)

server.tool("echo", { input, ui: join(setup.directory, "view.html") }, ({ text }) => text)
server.tool("durable", { input, task: "durable" }, ({ text }, ctx) => ctx.step("echo", async () => text))
server.tool("records", {}, () => ({ records }))
server.resource("data://text", {}, () => resourceText)

export default server
