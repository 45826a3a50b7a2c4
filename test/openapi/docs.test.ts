/** Runs each example of the manual. A comment after `console.log` is the expected output of that line. */
import { execFile } from "node:child_process"
import { readFileSync } from "node:fs"
import { join } from "node:path"
import { promisify } from "node:util"
import { connect, createRouter, createServer, Rest } from "narrows-mcp/promise"
import { expect, it, onTestFinished, vi } from "vitest"
import { z } from "zod"
import {
  createDocument,
  createTemporaryDirectory,
  sendJson,
  startMockApi,
  saveDocument,
  serveDocument
} from "./support.ts"

const manualText = readFileSync(new URL("../../docs/openapi.md", import.meta.url), "utf8")
const getCodeBlocks = (language) =>
  [...manualText.matchAll(new RegExp(`^\`\`\`${language}\n(.*?)^\`\`\``, "gms"))].map(([, code]) => code)

const swagger = createDocument(
  { "/orders/{id}": { get: { operationId: "getOrder", parameters: [{ in: "path", name: "id", type: "integer" }] } } },
  {
    swagger: "2.0",
    security: [{ api_key: [] }],
    securityDefinitions: { api_key: { type: "apiKey", in: "header", name: "X-Key" } }
  }
)

it.each(getCodeBlocks("js").map((code, index) => [index + 1, code]))(
  "example %i prints the output in its comments",
  async (_, code) => {
    const erp = await startMockApi(({ headers, url }, response) =>
      sendJson(response, { status: url === "/v2/orders/7" && headers["x-key"] === "key" ? "shipped" : "unknown" })
    )
    const program = code
      .replace("http://erp", erp.url)
      .replace('"./swagger.json"', JSON.stringify(saveDocument(swagger)))
    const { stdout } = await promisify(execFile)(process.execPath, ["--input-type=module", "--eval", program], {
      cwd: import.meta.dirname,
      env: { ...process.env, ERP_KEY: "key" },
      timeout: 25_000
    })
    expect(stdout.trim().split("\n")).toEqual(
      [...code.matchAll(/console\.log\(.*\) \/\/ (.*)/g)].map(([, line]) => line)
    )
  }
)

it.each([
  [0, {}],
  [2, { key: "accepted" }]
])("config %i routes the API", async (index, expectedFields) => {
  vi.stubEnv("ERP_KEY", "erp-key")
  onTestFinished(() => void vi.unstubAllEnvs())
  const erp = await startMockApi(({ headers, url }, response) =>
    sendJson(response, { url, key: headers["x-key"] === "erp-key" ? "accepted" : undefined })
  )
  const root = createTemporaryDirectory({
    "narrows.yaml": getCodeBlocks("yaml")[index].replace("http://erp", erp.url),
    "swagger.json": swagger
  })
  const router = createRouter(join(root, "narrows.yaml"))
  onTestFinished(() => router.close())
  const client = await connect({ url: (await router.listen({ port: 0 })).url })
  onTestFinished(() => client.close())
  expect((await client.callTool("erp__getOrder", { id: 7 })).structuredContent).toEqual({
    url: "/v2/orders/7",
    ...expectedFields
  })
})

const startRouter = async (editConfig = (config) => config) => {
  const erp = await startMockApi(({ url }, response) =>
    sendJson(response, { url, rest: url.endsWith("big") ? "x".repeat(10_000) : "" })
  )
  const operation = { operationId: "getOrder", parameters: [{ $ref: "../common/id.json" }] }
  const root = createTemporaryDirectory({
    "narrows.yaml": editConfig(getCodeBlocks("yaml")[1].replace("http://erp", erp.url)),
    "api/swagger.json": createDocument({ "/orders/{id}": { get: operation } }, { swagger: "2.0" }),
    "common/id.json": { in: "path", name: "id", type: "string" }
  })
  const router = createRouter(join(root, "narrows.yaml"))
  onTestFinished(() => router.close())
  const client = await connect({ url: (await router.listen({ port: 0 })).url })
  onTestFinished(() => client.close())
  return { router, getOrder: (id) => client.callTool("erp__getOrder", { id }) }
}

it("applies references, encodedSlashes and maxReplyBytes from the config", async () => {
  const { getOrder } = await startRouter()
  expect((await getOrder("a/b")).structuredContent.url).toBe("/v2/orders/a%2Fb")
  expect((await getOrder("big")).content[0].text).toContain("maxReplyBytes (10000)")
})

it.each([
  ["100000", "100", "larger than maxDescriptionBytes"],
  ["./common", "./other", "outside the description's directory and `references`"]
])(
  "reports the backend's load error in the router status when %s is changed to %s",
  async (oldText, newText, reason) => {
    const { router } = await startRouter((config) => config.replace(oldText, newText))
    await vi.waitFor(async () => expect(JSON.stringify(await router.status())).toContain(reason), { timeout: 20_000 })
  }
)

it("a file may be listed in references", async () => {
  const { getOrder } = await startRouter((config) => config.replace("./common", "./common/id.json"))
  expect((await getOrder("7")).structuredContent.url).toBe("/v2/orders/7")
})

it("calls a tool through the OpenAPI document that the REST interface generates", async () => {
  const Tree = z.object({
    n: z.number(),
    get next() {
      return Tree.optional()
    }
  })
  const server = createServer({ name: "trees", version: "1.0.0" })
  server.tool("second", { input: Tree }, ({ next }) => ({ n: next.n }))
  onTestFinished(server.close)
  const { origin } = new URL((await server.listen({ port: 0, extras: [Rest.routes] })).url)
  const { callTool } = await serveDocument(`${origin}/openapi.json`, { baseUrl: origin })
  const { structuredContent } = await callTool("second", { n: 1, next: { n: 2 } })
  expect(structuredContent.structuredContent).toEqual({ n: 2 })
  await expect(callTool("second", { n: 1, next: { n: 2, next: {} } })).rejects.toThrow("next.next")
})
