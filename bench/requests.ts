/** The benchmark requests, each with a check of its response. */
import assert from "node:assert/strict"

export const LEGACY = "2025-11-25"
export const STATELESS = "2026-07-28"
export const protocolVersions = [LEGACY, STATELESS]

const sampleText = 'The quick brown fox, «größer» 中文の文章 и текст 😀 "quoted"\n'

/** Returns text of about `bytes` bytes: ASCII up to 1,000 bytes, and mixed scripts above that. */
export const makeText = (bytes: number) =>
  bytes <= 1000
    ? "order ".repeat(bytes).slice(0, bytes)
    : sampleText.repeat(Math.round(bytes / Buffer.byteLength(sampleText)))

export interface Probe {
  readonly method: string
  readonly params: Record<string, unknown>
  /** Throws if `result` is incorrect. `responseText` is the whole response body. */
  readonly verifyResult: (result: any, responseText: string) => void
}

const assertText = (actual: unknown, expected: string) =>
  assert.ok(actual === expected, "The response does not contain the expected text")

export const makeCallProbe = (bytes = 100, name = "tool_0"): Probe => {
  const text = makeText(bytes)
  return {
    method: "tools/call",
    params: { name, arguments: { text } },
    verifyResult: (result) => assertText(result.content[0].text, text)
  }
}

export const makeProgressProbe = (bytes: number): Probe => {
  const callProbe = makeCallProbe(bytes, "progress")
  return {
    ...callProbe,
    params: { ...callProbe.params, _meta: { progressToken: 1 } },
    verifyResult: (result, responseText) => {
      callProbe.verifyResult(result, responseText)
      assert.equal(responseText.split("notifications/progress").length - 1, 3, "Expected 3 progress notifications")
    }
  }
}

/** Returns records of about `bytes` bytes, as JSON. */
export const makeRecords = (bytes: number) =>
  Array.from({ length: Math.round(bytes / 80) }, (_, id) => ({
    id,
    name: `Größe ${id} 号`,
    price: id / 4,
    tags: ["stock", "sale"]
  }))

/** Sends about `bytes` bytes of structured input, which is validated and returned as structured content and as text. */
export const makeRecordsProbe = (bytes: number): Probe => {
  const records = makeRecords(bytes)
  return {
    method: "tools/call",
    params: { name: "records", arguments: { records } },
    verifyResult: (result) => assert.deepEqual(result.structuredContent.records.at(-1), records.at(-1))
  }
}

export const makePromptProbe = (bytes: number): Probe => {
  const text = makeText(bytes)
  return {
    method: "prompts/get",
    params: { name: "prompt", arguments: { text } },
    verifyResult: (result) => assertText(result.messages[0].content.text, text)
  }
}

/** The subject must have been started with `resourceBytes`. */
export const makeReadProbe = (bytes: number): Probe => {
  const text = makeText(bytes)
  return {
    method: "resources/read",
    params: { uri: "data://text" },
    verifyResult: (result) => assertText(result.contents[0].text, text)
  }
}

export const makeListProbe = (toolCount: number): Probe => ({
  method: "tools/list",
  params: {},
  verifyResult: (result) => assert.equal(result.tools.length, toolCount)
})

export const initialize = {
  jsonrpc: "2.0",
  id: 0,
  method: "initialize",
  params: {
    protocolVersion: LEGACY,
    capabilities: { roots: { listChanged: true } },
    clientInfo: { name: "bench", version: "1.0.0" }
  }
}

export const initialized = { jsonrpc: "2.0", method: "notifications/initialized" }

/** Returns a function that serializes the request with a given id. */
export const makeRequestSerializer = ({ method, params }: Omit<Probe, "verifyResult">, version: string) => {
  const _meta = {
    ...(params._meta as object),
    "io.modelcontextprotocol/protocolVersion": STATELESS,
    "io.modelcontextprotocol/clientCapabilities": {},
    "io.modelcontextprotocol/clientInfo": initialize.params.clientInfo
  }
  const serializedTail = JSON.stringify({
    method,
    params: version === STATELESS ? { ...params, _meta } : params
  }).slice(1)
  return (id: number | string) => `{"jsonrpc":"2.0","id":${id},${serializedTail}`
}
