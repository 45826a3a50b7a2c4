/**
 * The main comparisons, each as a range over three runs. Servers and routers get their load from `wrk`, so this suite
 * needs Linux, `wrk` and two cores. BENCH_TOOLBOX is the path of MCP Toolbox's executable.
 */
import assert from "node:assert/strict"
import { setTimeout as sleep } from "node:timers/promises"
import { makeClientBenchmark, sizes } from "../cases.ts"
import { makeHttpClient, makeHttpRequester, makeStdioBenchmark } from "../drivers.ts"
import { makeStdioEntry, startMcpProxy, startRouter, startServeCommand, startToolbox, writeJson } from "../gateways.ts"
import { SETTLE_MS, type Setup, startHttpSubject, type Subject } from "../harness.ts"
import { listChildPids } from "../processes.ts"
import { printAmountRanges, printRanges } from "../report.ts"
import {
  LEGACY,
  makeCallProbe,
  makeListProbe,
  makeRecords,
  makeRecordsProbe,
  makeText,
  protocolVersions,
  STATELESS
} from "../requests.ts"
import { measureWithWrk, pinToCore, type WrkProbe } from "../wrk.ts"

const makeEchoProbe = (bytes: number, tool: string): WrkProbe => ({
  ...makeCallProbe(bytes, tool),
  expectedText: makeText(bytes).slice(0, 20)
})

const makeRecordsEchoProbe = (bytes: number, tool: string): WrkProbe => {
  const probe = makeRecordsProbe(bytes)
  return { ...probe, params: { ...probe.params, name: tool }, expectedText: JSON.stringify(makeRecords(bytes).at(-1)) }
}

const makeRow =
  (startSubject: () => Promise<Subject>, version: string, probe: WrkProbe, concurrency?: number) => async () => {
    await using subject = await startSubject()
    return await measureWithWrk(subject, version, probe, { concurrency })
  }

const makeServerRows = (setup: Setup, version: string, probe: WrkProbe) => {
  const makeSubjectRow = (name: string) => makeRow(() => startHttpSubject(name, setup), version, probe)
  return {
    "Narrows, `narrows serve`": makeRow(() => startServeCommand(setup), version, probe),
    "Bare `node:http`": makeSubjectRow("bare"),
    tmcp: makeSubjectRow("tmcp"),
    "Effect `McpServer`": makeSubjectRow("effect-ai"),
    "Official SDK v2": makeSubjectRow("sdk")
  }
}

for (const version of protocolVersions)
  await printRanges(`\`tools/call\`, ${version}`, makeServerRows({ tools: 20 }, version, makeEchoProbe(100, "tool_0")))

await printRanges(
  "`tools/list` of 200",
  makeServerRows({ tools: 200 }, STATELESS, { ...makeListProbe(200), expectedText: '"tool_199"' })
)

const [smallCase] = sizes as [(typeof sizes)[number]]

await printRanges("A call, at the client", {
  Narrows: makeClientBenchmark("narrows", LEGACY, smallCase),
  "Bare `undici`": makeClientBenchmark("undici", LEGACY, smallCase),
  "Official SDK v1": makeClientBenchmark("sdk-v1", LEGACY, smallCase),
  "Official SDK v2": makeClientBenchmark("sdk-v2", STATELESS, smallCase)
})

await printRanges("`tools/call` on stdio", {
  Narrows: makeStdioBenchmark("narrows", {}, makeCallProbe()),
  tmcp: makeStdioBenchmark("tmcp", {}, makeCallProbe()),
  "Official SDK v2": makeStdioBenchmark("sdk", {}, makeCallProbe())
})

/** Starts a gateway and its stdio backend, and keeps the backend off the gateway's core. */
const makeStdioGatewayRow = (startGateway: () => Promise<Subject>, tool: string) => async () => {
  await using subject = await startGateway()
  const probe = makeEchoProbe(100, tool)
  const pinChildren = async () => {
    await Promise.all(listChildPids(subject.child.pid!).map((childPid) => pinToCore(childPid, 1)))
  }
  return await measureWithWrk(subject, LEGACY, probe, { onStarted: pinChildren })
}

await printRanges("Router, stdio backend", {
  Narrows: makeStdioGatewayRow(() => startRouter({ mcpServers: { b: makeStdioEntry({}) } }), "b__tool_0"),
  "`mcp-proxy`": makeStdioGatewayRow(() => startMcpProxy({}), "tool_0")
})

await using backend = await startHttpSubject("narrows", { allFeatures: true })
await pinToCore(backend.child.pid, 1)
const startHttpRouter = () => startRouter({ mcpServers: { b: { url: backend.url } } })

for (const { bytes, concurrency, label } of sizes) {
  const startBareProxy = () => startHttpSubject("bare-proxy", { origin: backend.origin })
  await printRanges(`Router, HTTP backend, ${label}`, {
    Narrows: makeRow(startHttpRouter, STATELESS, makeEchoProbe(bytes, "b__tool_0"), concurrency),
    "Bare proxy": makeRow(startBareProxy, STATELESS, makeEchoProbe(bytes, "tool_0"), concurrency)
  })
  if (bytes === smallCase.bytes) continue
  await printRanges(`Router, HTTP backend, ${label} of records`, {
    Narrows: makeRow(startHttpRouter, STATELESS, makeRecordsEchoProbe(bytes, "b__records"), concurrency),
    "Bare proxy": makeRow(startBareProxy, STATELESS, makeRecordsEchoProbe(bytes, "records"), concurrency)
  })
}

const memoryProbe = makeEchoProbe(100, "b__tool_0")

const measureRouterMemory = (useRouter?: (subject: Subject) => Promise<unknown>) => async () => {
  await using subject = await startHttpRouter()
  await useRouter?.(subject)
  return (await subject.readMetric("peak")) / 1e6
}

const callOnce = async ({ origin }: Subject) => {
  await using client = makeHttpClient(origin)
  const sendRequest = await makeHttpRequester(client, STATELESS, memoryProbe)
  await sendRequest()
  await sleep(SETTLE_MS)
}

await printAmountRanges("Router's peak resident memory", "MB", {
  // Read when the port opens, which may be before the backend has responded.
  "Narrows, idle": measureRouterMemory(),
  "Narrows, idle after one call": measureRouterMemory(callOnce),
  "Narrows, loaded": measureRouterMemory((subject) => measureWithWrk(subject, STATELESS, memoryProbe))
})

await using api = await startHttpSubject("rest-api")
await pinToCore(api.child.pid, 1)

const bodySchema = { type: "object", properties: { text: { type: "string" } }, required: ["text"] }
const operation = {
  operationId: "echo",
  requestBody: { required: true, content: { "application/json": { schema: bodySchema } } },
  responses: { 200: { description: "The request's body" } }
}
const openapi = writeJson("api.json", {
  openapi: "3.1.0",
  info: { title: "Echo", version: "1" },
  paths: { "/echo": { post: operation } }
})
const toolboxConfig = {
  sources: { api: { kind: "http", baseUrl: api.origin, allowPrivateNetworks: true } },
  tools: {
    echo: {
      kind: "http",
      source: "api",
      method: "POST",
      path: "/echo",
      description: "Echoes.",
      headers: { "Content-Type": "application/json" },
      requestBody: '{"text":{{json .text}}}',
      bodyParams: [{ name: "text", type: "string", description: "The text." }]
    }
  }
}

const makeRestProbe = (tool: string): WrkProbe => ({
  ...makeEchoProbe(100, tool),
  verifyResult: (result) => assert.deepEqual(JSON.parse(result.content[0].text), { text: makeText(100) })
})

const toolboxPath = process.env.BENCH_TOOLBOX
if (toolboxPath === undefined) console.log("\nMCP Toolbox is skipped, because BENCH_TOOLBOX is not set.")

await printRanges("A REST operation as a tool", {
  "Narrows, from OpenAPI": makeRow(
    () => startRouter({ mcpServers: { b: { openapi, baseUrl: api.origin, writes: true } } }),
    LEGACY,
    makeRestProbe("b__echo")
  ),
  ...(toolboxPath !== undefined && {
    "MCP Toolbox": makeRow(() => startToolbox(toolboxPath, toolboxConfig), LEGACY, makeRestProbe("echo"))
  })
})
