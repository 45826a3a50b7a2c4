import { readFileSync } from "node:fs"
import { join } from "node:path"
import { getRequestListener } from "@hono/node-server"
import { NestFactory } from "@nestjs/core"
import { Effect, Stream } from "effect"
import { LanguageModel } from "effect/ai"
import express from "express"
import { Serve } from "narrows-mcp"
import { beforeAll, expect, it, onTestFinished } from "vitest"
import { startCliServer, root } from "../support/command.ts"
import { connectPeer, postJson, STATELESS, getResultText } from "../support/wire.ts"
import { startNodeServer } from "./hosts.ts"
import { compileProject } from "./project.ts"

const blocks = [...readFileSync(`${root}docs/embedding.md`, "utf8").matchAll(/```[jt]s\n\/\/ (\S+)\n([^]*?)```/g)]

let docs: Awaited<ReturnType<typeof compileProject>>
beforeAll(async () => {
  docs = await compileProject(Object.fromEntries(blocks.map(([, name, code]) => [name, code])), true)
  return docs.remove
})

const listenAndConnect = async (listener: any) =>
  connectPeer(new URL("/mcp", (await startNodeServer(listener)).url).href, STATELESS)

it.each<[string, (app: any) => unknown]>([
  ["express", (app) => app],
  ["fastify", async (app) => (await app.ready()).routing],
  ["koa", (app) => app.callback()],
  ["hono", (app) => getRequestListener(app.fetch, { overrideGlobalObjects: false })]
])("mounts in %s", async (name, toListener) => {
  const { callTool } = await listenAndConnect(await toListener((await docs.loadModule(`${name}.js`)).app))
  expect(getResultText(await callTool("count_orders"))).toBe('{"count":2}')
})

it("imports each local module under the name that the page gives it", () => {
  const importedNames = blocks.flatMap(([, , code]) => [...code!.matchAll(/from "\.\/(.+)"/g)].map(([, name]) => name))
  expect(importedNames).not.toEqual([])
  expect(blocks.map(([, name]) => name)).toEqual(expect.arrayContaining(importedNames))
})

it("mounts REST", async () => {
  const { url } = await startNodeServer((await docs.loadModule("rest.js")).app)
  const response = await postJson(new URL("/v1/api/tools/count_orders", url).href, {})
  expect((await response.json()).structuredContent).toEqual({ count: 2 })
})

it("exposes the authenticated user to a tool", async () => {
  const { mcp } = await docs.loadModule("users.js")
  const logIn = (req: any, _: any, next: any) => ((req.user = { id: 1, name: "Ada" }), next())
  const { callTool } = await listenAndConnect(express().use(logIn, mcp.nodeHandler))
  expect(getResultText(await callTool("whoami"))).toBe("Ada is user 1")
})

it("maps the app's exceptions", async () => {
  const { callTool } = await listenAndConnect((await docs.loadModule("errors.js")).mcp.nodeHandler)
  expect(getResultText(await callTool("cancel_order"))).toBe("There is no such order")
})

it("passes positional parameters", async () => {
  const { callTool } = await listenAndConnect((await docs.loadModule("invoices.js")).mcp.nodeHandler)
  const results = [callTool("list", { customer: "Ada", since: "2027-03-04" }), callTool("remind", { invoiceNo: "I-1" })]
  expect((await Promise.all(results)).map(getResultText)).toEqual([
    "Invoices of Ada since 2027",
    "I-1 is due in 7 days"
  ])
})

it("registers classes and objects", async () => {
  const { callTool, sendRequest } = await listenAndConnect((await docs.loadModule("orders.js")).mcp.nodeHandler)
  const results = [callTool("orders_status", { orderNo: "A-1" }), callTool("ping"), callTool("math_double", { n: 2 })]
  expect((await Promise.all(results)).map(getResultText)).toEqual(["shipped", "pong", '{"twice":4}'])
  expect((await sendRequest("prompts/get", { name: "orders_review" })).result.messages[0].content.text).toContain("A-1")
  expect((await sendRequest("resources/read", { uri: "orders://A-1" })).result.contents[0].text).toBe("shipped")
})

it("mounts in NestJS", async () => {
  const app = await NestFactory.create((await docs.loadModule("nest.js")).AppModule, {
    logger: false,
    abortOnError: false
  })
  onTestFinished(() => app.close())
  const { callTool } = await listenAndConnect((await app.init()).getHttpAdapter().getInstance())
  expect(getResultText(await callTool("countLamps"))).toBe('{"left":7}')
})

it("serves a directory", async () => {
  const { url } = await startCliServer(["serve", join(docs.directory, "tools")])
  expect(getResultText(await (await connectPeer(url, STATELESS)).callTool("now"))).toMatch(/^\d{4}-.*Z$/)
})

it("serves a toolkit, and passes it to a model", async () => {
  const { generateWithTools, server } = await docs.loadModule("toolkit.js")
  const model = LanguageModel.make({
    generateText: ({ tools }) =>
      Effect.succeed([{ type: "tool-call", id: "1", name: tools[0]!.name, params: { a: 2, b: 3 } }]),
    streamText: () => Stream.empty
  })
  const response: any = await Serve.http({ port: 0 }).pipe(
    Effect.flatMap(({ url }) => generateWithTools(url, "What is 2 + 3?")),
    Effect.provideServiceEffect(LanguageModel.LanguageModel, model),
    Effect.scoped,
    Effect.provide(server),
    Effect.runPromise
  )
  expect(response.toolResults).toMatchObject([{ name: "add", result: 5 }])
})
