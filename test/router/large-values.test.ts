import { spawn } from "node:child_process"
import { readFileSync, rmSync, writeFileSync } from "node:fs"
import { join } from "node:path"
import { createInterface } from "node:readline"
import { setImmediate } from "node:timers/promises"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import * as Logger from "effect/Logger"
import { Codec, McpError } from "narrows-mcp"
import { describe, expect, it, onTestFinished } from "vitest"
import * as Json from "../../src/protocol/Json.ts"
import { makeToolDefinition, startMockServer } from "../client/mock.ts"
import { createJsonGenerator, ELEMENT_PADDING, LARGE_PADDING } from "../support/largeJson.ts"
import { createRandom } from "../support/random.ts"
import { connectPeer, createRequestMeta, legacyAndModernVersions, postJson, STATELESS } from "../support/wire.ts"
import { makeTemporaryDirectory, startTestRouter, withLongWarmUp } from "./support.ts"

const LEGACY = "2025-11-25"

/** A router parses every value for any codec but the built-in one. */
const parsingOptions = {
  layer: Layer.merge(Codec.layer({ decode: Codec.json.decode, encode: Codec.json.encode }), Logger.layer([]))
}

/** Parsing and serializing replaces the escape sequence with `A`. */
const escapedLiteral = String.raw`"\u0041中${LARGE_PADDING}"`

/** Parsing and serializing removes the spaces and the trailing zero. */
const spacedArray = `[ { "price": 1.50 }, ${ELEMENT_PADDING} ]`

const makeResultText = (literal: string) => `{"content":[{"type":"text","text":${literal}}]}`

/** `result` is the text that follows `"result":`, and `takeRequest` returns the text of the last call. */
const startHttpBackend = async (version: string, writeResponse: (exchange: any, body: Buffer) => unknown) => {
  let result: string | Buffer = ""
  const server = await startMockServer(version, {
    "tools/list": () => ({ tools: [makeToolDefinition("t")] }),
    "tools/call": async (exchange: any) => {
      const parts = [`{"jsonrpc":"2.0","id":${String(exchange.id).padEnd(9)},"result":`, result, "}"]
      await writeResponse(exchange, Buffer.concat(parts.map((part) => Buffer.from(part))))
    }
  })
  return {
    entry: { url: server.url },
    setResult: (nextResult: string | Buffer) => void (result = nextResult),
    takeRequest: () => server.requests.splice(0).findLast(({ method }) => method === "tools/call")?.raw
  }
}

const writeJson = ({ response }: any, body: Buffer) =>
  response.writeHead(200, { "content-type": "application/json" }).end(body)

/** Each line of `body` becomes a `data` field. The chunks end inside lines and characters. */
const writeEvent = async ({ response, writeChunk }: any, body: Buffer) => {
  const lineEnd = ["\n", "\r\n", "\r"][body.length % 3]
  const lines = [
    ": comment",
    "event: message",
    ...body
      .toString("latin1")
      .split(/\r\n|\n/)
      .map((line) => `data: ${line}`)
  ]
  const stream = Buffer.from([...lines, "", ""].join(lineEnd), "latin1")
  for (let index = 0; index < stream.length; index += 20_001) {
    writeChunk(stream.subarray(index, index + 20_001))
    await setImmediate()
  }
  response.end()
}

const startStdioBackend = () => {
  const directory = makeTemporaryDirectory()
  return {
    entry: { command: process.execPath, args: [join(import.meta.dirname, "fixtures/raw.mjs"), directory] },
    setResult: (result: string | Buffer) => writeFileSync(join(directory, "result"), result),
    takeRequest: () => {
      const path = join(directory, "request")
      const text = readFileSync(path, { encoding: "utf8", flag: "a+" })
      rmSync(path)
      return text || undefined
    }
  }
}

/** Returns the text of a call of the backend's tool, and a function that posts such a text. */
const connectCaller = async (entry: object, version: string, config = {}, options = {}) => {
  const { url } = await startTestRouter({ b: entry }, config, options)
  const { headers } = await connectPeer(url, version)
  const meta = version === STATELESS ? `,"_meta":${JSON.stringify(createRequestMeta())}` : ""
  const makeCallText = (members: string) =>
    `{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"b__t"${meta},${members}}}`
  const postCall = async (body: string | Buffer, accept = "application/json") => {
    const callHeaders = { ...headers, accept, "mcp-method": "tools/call", "mcp-name": "b__t" }
    const response = await postJson(url, body, callHeaders)
    return { status: response.status, text: await response.text() }
  }
  return { makeCallText, postCall }
}

const parseText = (text: string): any => (Json.parse(text, Infinity) as any).success

const backends = [
  { name: "legacy JSON", client: LEGACY, start: () => startHttpBackend(LEGACY, writeJson) },
  { name: "modern JSON", client: STATELESS, start: () => startHttpBackend(STATELESS, writeJson) },
  { name: "legacy SSE", client: STATELESS, start: () => startHttpBackend(LEGACY, writeEvent) },
  { name: "modern SSE", client: LEGACY, start: () => startHttpBackend(STATELESS, writeEvent) },
  { name: "stdio", client: STATELESS, start: startStdioBackend }
]

describe.for(backends)("a $client client and a $name backend", ({ client, name, start }) => {
  it("receive each other's large values as the original bytes, and the same values as from a parsing router", async () => {
    const backend = await start()
    const config = { breaker: false }
    const callers = [
      await connectCaller(backend.entry, client, config),
      await connectCaller(backend.entry, client, config, parsingOptions)
    ]
    const { makeCallText } = callers[0]
    const callBoth = async (body: string | Buffer, result: string | Buffer) => {
      backend.setResult(result)
      const outcomes = []
      for (const { postCall } of callers) outcomes.push({ ...(await postCall(body)), request: backend.takeRequest() })
      return outcomes
    }

    const [forwarded, parsed] = await callBoth(
      makeCallText(`"arguments":{"a":${escapedLiteral},"b":${spacedArray}}`),
      `{"content":[{"type":"text","text":${escapedLiteral}}],"structuredContent":{"b":${spacedArray}}}`
    )
    for (const literal of [escapedLiteral, spacedArray]) {
      expect(
        [forwarded.request, forwarded.text, parsed.request, parsed.text].map((text) => text.includes(literal))
      ).toEqual([true, true, false, false])
    }

    const random = createRandom(name.length)
    const requests = createJsonGenerator(random)
    const responses =
      name === "stdio"
        ? createJsonGenerator(random, ["", " ", "\r"])
        : name.endsWith("SSE")
          ? createJsonGenerator(random, ["", "", "", " ", "\n"])
          : requests
    const normalizeOutcome = ({ request, status, text }: any) =>
      Json.stringify({ status, response: parseText(text), arguments: request && parseText(request).params.arguments })
    let successCount = 0
    for (let run = 0; run < 30; run++) {
      const callText = makeCallText(`"arguments":${requests.nextObject()}`)
      const block = random.pickItem([
        `{"type":"text","text":${responses.nextLargeString()}}`,
        `{"type":"TEXT","annotations":null,"text":${responses.nextLargeString()}}`,
        `{"type":"audio","mimeType":"audio/wav","data":${responses.nextLargeString()}}`,
        `{"type":"resource","resource":{"uri":"a://b","text":${responses.nextLargeString()}}}`,
        `{"type":"resource_link","name":"n","uri":${responses.nextLargeString()}}`
      ])
      const resultText = `{"content":[${block}],"structuredContent":${responses.nextObject(1)}}`
      const body = random.pickItem([callText, callText, callText, `\ufeff${callText}`, requests.corruptText(callText)])
      // A stdio line that is not JSON counts as a log line, and its call would wait for the timeout.
      const result = name !== "stdio" && run % 4 === 0 ? responses.corruptText(resultText) : resultText
      const [actual, expected] = await callBoth(body, result)
      expect(normalizeOutcome(actual), `run ${run}`).toBe(normalizeOutcome(expected))
      if (parseText(expected.text).result?.structuredContent !== undefined) successCount++
    }
    expect(successCount).toBeGreaterThan(10)
  })
})

describe.for(legacyAndModernVersions)("with a %s client", (version) => {
  const denyForbidden = (seenArguments: Array<string>) => ({
    handle: (request: any, next: any) => {
      if (request.method !== "tools/call") return next(request)
      const { path } = request.params.arguments
      seenArguments.push(path)
      return path.includes("secret") ? Effect.fail(McpError.forbidden("Denied")) : next(request)
    }
  })

  it("a guard and a backend see the same value of a duplicate key", async () => {
    const backend = await startHttpBackend(version, writeJson)
    backend.setResult(makeResultText('"ok"'))
    const seenPaths: Array<string> = []
    const { makeCallText, postCall } = await connectCaller(
      backend.entry,
      version,
      {},
      { middleware: [denyForbidden(seenPaths)] }
    )
    const secret = `"secret${LARGE_PADDING}"`
    const makeVariants = (first: string, last: string) => [
      `"arguments":{"path":${first},"body":${escapedLiteral},"path":${last}}`,
      String.raw`"arguments":{"path":${first},"body":${escapedLiteral},"p\u0061th":${last}}`,
      `"arguments":{"path":${first}},"arguments":{"body":${escapedLiteral},"path":${last}}`
    ]
    for (const allowedPath of ["public", `public${LARGE_PADDING}`]) {
      for (const members of makeVariants(secret, `"${allowedPath}"`)) {
        await postCall(makeCallText(members))
        const request = backend.takeRequest()
        expect(seenPaths.pop()).toBe(allowedPath)
        // No parser can choose another duplicate, because the backend receives only one.
        expect(request.match(/"path"|secret/g)).toEqual(['"path"'])
        expect(JSON.parse(request).params.arguments.path).toBe(allowedPath)
        expect(request).toContain(escapedLiteral)
      }
      for (const members of makeVariants(`"${allowedPath}"`, secret)) {
        expect((await postCall(makeCallText(members))).text).toContain("Denied")
        expect(backend.takeRequest()).toBeUndefined()
      }
    }
  })

  it("middleware that reads a large container after the call sees what the backend received", async () => {
    const backend = await startHttpBackend(version, writeJson)
    backend.setResult(makeResultText('"ok"'))
    const seenRecords: Array<unknown> = []
    const readAfterCall = {
      handle: (request: any, next: any) =>
        request.method === "tools/call"
          ? Effect.tap(next(request), () => Effect.sync(() => seenRecords.push(request.params.arguments.rows[0])))
          : next(request)
    }
    const { makeCallText, postCall } = await connectCaller(backend.entry, version, {}, { middleware: [readAfterCall] })
    for (const key of ['"path"', String.raw`"p\u0061th"`]) {
      await postCall(makeCallText(`"arguments":{"rows":[{"path":"secret",${key}:"public"},${ELEMENT_PADDING}]}`))
      expect(seenRecords.pop()).toEqual({ path: "public" })
      expect(backend.takeRequest()).toContain('"rows":[{"path":"public"},')
    }
  })

  it("a line break inside a large container does not reach a child's stdin or an event stream", async () => {
    const backend = startStdioBackend()
    const { makeCallText, postCall } = await connectCaller(backend.entry, version)
    const expected = `{"rows":[{"jsonrpc":"2.0"},${ELEMENT_PADDING}]}`
    const makePayload = (lineBreak: string) => `{"rows":[${lineBreak}{"jsonrpc":"2.0"}${lineBreak},${ELEMENT_PADDING}]}`
    backend.setResult(`{"content":[],"structuredContent":${makePayload("\r\r")}}`)
    const { text } = await postCall(makeCallText(`"arguments":${makePayload("\n")}`), "text/event-stream")
    expect([backend.takeRequest()!.includes(expected), text.includes(expected)]).toEqual([true, true])
  })

  it("a pretty-printed result is sent as one line of an event stream", async () => {
    const backend = await startHttpBackend(version, writeJson)
    backend.setResult(makeResultText(`\r\n${escapedLiteral}\n`))
    const { makeCallText, postCall } = await connectCaller(backend.entry, version)
    const { text } = await postCall(makeCallText('"arguments":{}'), "text/event-stream")
    expect(text).toContain(escapedLiteral)
    expect(JSON.parse(/^data: (.+)$/m.exec(text)![1]).result.content[0].text).toBe(JSON.parse(escapedLiteral))
  })

  it("middleware that changes a large string in place changes what is sent", async () => {
    const backend = await startHttpBackend(version, writeJson)
    backend.setResult(makeResultText(escapedLiteral))
    const truncateStrings = {
      handle: (request: any, next: any) => {
        if (request.method !== "tools/call") return next(request)
        request.params.arguments.a = "replaced"
        return Effect.tap(next(request), ({ content: [block] }: any) =>
          Effect.sync(() => (block.text = block.text.slice(0, 3)))
        )
      }
    }
    const { makeCallText, postCall } = await connectCaller(
      backend.entry,
      version,
      {},
      { middleware: [truncateStrings] }
    )
    const { text } = await postCall(makeCallText(`"arguments":{"a":${escapedLiteral}}`))
    expect(JSON.parse(backend.takeRequest()).params.arguments).toEqual({ a: "replaced" })
    expect(JSON.parse(text).result.content).toEqual([{ type: "text", text: "A中x" }])
  })
})

it("a router on stdio forwards large values as the original bytes, and rejects invalid JSON in one", async () => {
  const backend = await startHttpBackend(STATELESS, writeJson)
  const payload = `{"a":${escapedLiteral},"b":${spacedArray}}`
  backend.setResult(`{"content":[],"structuredContent":${payload}}`)
  const configPath = join(makeTemporaryDirectory(), "config.json")
  writeFileSync(configPath, JSON.stringify({ mcpServers: withLongWarmUp({ b: backend.entry }) }))
  const cliPath = join(import.meta.dirname, "../../dist/cli/bin.js")
  const child = spawn(process.execPath, [cliPath, "route", configPath, "--stdio"], {
    stdio: ["pipe", "pipe", "ignore"]
  })
  onTestFinished(() => void child.kill())
  const lines = createInterface(child.stdout)[Symbol.asyncIterator]()
  const sendCall = async (argumentsText: string): Promise<string> => {
    const params = `{"name":"b__t","_meta":${JSON.stringify(createRequestMeta())},"arguments":${argumentsText}}`
    child.stdin.write(`{"jsonrpc":"2.0","id":1,"method":"tools/call","params":${params}}\r\n`)
    return (await lines.next()).value
  }

  const response = await sendCall(payload)
  expect([backend.takeRequest().includes(payload), response.includes(payload)]).toEqual([true, true])
  expect(JSON.parse(response).result.structuredContent).toEqual(JSON.parse(payload))
  expect(JSON.parse(await sendCall(payload.replace("1.50", "1."))).error.code).toBe(-32700)
  expect(backend.takeRequest()).toBeUndefined()
})

it("an encoded string counts towards maxPendingBytes until its call ends", async () => {
  const [callArrived, mayRespond] = [Promise.withResolvers<void>(), Promise.withResolvers<void>()]
  const backend = await startHttpBackend(STATELESS, async (exchange, body) => {
    callArrived.resolve()
    await mayRespond.promise
    writeJson(exchange, body)
  })
  backend.setResult(makeResultText('"ok"'))
  const { makeCallText, postCall } = await connectCaller(backend.entry, STATELESS, {}, { maxPendingBytes: 350_000 })
  const body = makeCallText(`"arguments":{"a":"${"x".repeat(100_000)}"}`)
  const firstCall = postCall(body)
  await callArrived.promise
  expect((await postCall(body)).text).toContain("Large messages have reached maxPendingBytes")
  mayRespond.resolve()
  expect([(await firstCall).status, (await postCall(body)).status]).toEqual([200, 200])
})

it("an SSE event's encoded strings count towards maxMessageBytes", async () => {
  const backend = await startHttpBackend(STATELESS, writeEvent)
  const { makeCallText, postCall } = await connectCaller(backend.entry, STATELESS, {}, { maxMessageBytes: 40_000 })
  const callWithResult = async (textLength: number) => {
    backend.setResult(makeResultText(`"${"x".repeat(textLength)}"`))
    return (await postCall(makeCallText('"arguments":{}'))).text
  }
  expect(await callWithResult(39_500)).toContain(LARGE_PADDING)
  expect(await callWithResult(40_000)).toContain("40000")
})
