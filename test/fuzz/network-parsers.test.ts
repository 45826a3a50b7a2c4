/** Fuzz tests that compare each parser of network input with a simple reference model. */
import * as Effect from "effect/Effect"
import { describe, expect, it } from "vitest"
import * as HttpReader from "../../src/client/connection/HttpReader.ts"
import * as Discovery from "../../src/client/oauth/Discovery.ts"
import { AddressResolver } from "../../src/server/ClientAddress.ts"
import * as TrustProxy from "../../src/guard/TrustProxy.ts"
import * as TraceParent from "../../src/guard/TraceParent.ts"
import * as StreamReplay from "../../src/server/http/StreamReplay.ts"
import { parseAccept } from "../../src/transport/Http.ts"
import { MessageBuffer } from "../../src/transport/MessageBuffer.ts"
import { createRandom } from "../support/random.ts"
import { splitRandomly, mutateText, generateArray } from "./support.ts"

describe("the SSE events of a response", () => {
  const readEvents = (chunks: Array<Uint8Array>, maxMessageBytes: number) => {
    const data: Array<string> = []
    const responseBodies: Array<any> = []
    const onEvent = (event: any) => (event._tag === "Event" && data.push(event.data), false)
    let reader: any
    const sendRequest = (_: unknown, receiver: unknown) => ((reader = receiver), () => {})
    const response = HttpReader.make(
      sendRequest,
      maxMessageBytes,
      expect.unreachable
    )({} as any, { onOpen() {}, onEvent })
    Effect.runFork(Effect.map(response, ({ body }) => responseBodies.push(body)))
    reader.onHead(200, { "content-type": "text/event-stream" })
    for (const chunk of chunks) reader.onData(chunk)
    reader.onEnd()
    return { data, responseBodies }
  }

  it("are independent of line endings and chunk boundaries, up to the first oversized event", () => {
    const random = createRandom(1)
    generateArray(500, () => {
      const sentValues = random.nextArray(6, () => `x${random.nextString(12)}`)
      const eol = random.pickItem(["\n", "\r\n"])
      const generateIgnoredLine = () =>
        random.pickItem(["", `: ${random.nextInt(9)}${eol}`, `id: 7${eol}`, `retry: 5${eol}`, `odd: 1${eol}`])
      const stream = sentValues.map(
        (data) =>
          `${generateIgnoredLine()}data: ${data.replaceAll("\n", `${eol}data: `)}${eol}${generateIgnoredLine()}${eol}`
      )
      const oversizedIndex = sentValues.findIndex((data) => Buffer.byteLength(data) > 16)
      const { data, responseBodies } = readEvents(splitRandomly(random, Buffer.from(stream.join(""))), 16)
      expect(data).toEqual(oversizedIndex === -1 ? sentValues : sentValues.slice(0, oversizedIndex))
      expect(responseBodies.map((body) => body?.message)).toEqual([
        oversizedIndex === -1 ? undefined : expect.stringContaining("maxMessage")
      ])
    })
  })

  it("end exactly once, for any input bytes", () => {
    const random = createRandom(2)
    generateArray(500, () => {
      const bytes = Buffer.from(mutateText(random, 'id: 1\nretry: 10\nevent: message\ndata: {"é":1}\r\n\r\n'.repeat(3)))
      bytes[random.nextInt(bytes.length)] = random.nextInt(256)
      expect(readEvents(splitRandomly(random, bytes), 1000).responseBodies).toHaveLength(1)
    })
  })
})

it("a body decodes to the same text for any chunk boundaries", () => {
  const random = createRandom(3)
  const body = new MessageBuffer(8000)
  generateArray(40, () => {
    const text = random.nextString(9000)
    for (const chunk of splitRandomly(random, Buffer.from(text), 3)) body.add(chunk)
    expect(body.take()).toEqual(Buffer.byteLength(text) > 8000 ? expect.any(Error) : text)
  })
})

it("a body keeps the order of whole chunks and fragments, and copies a whole chunk only at its end", () => {
  const random = createRandom(5)
  const body = new MessageBuffer(Infinity)
  generateArray(20, () => {
    const chunks = generateArray(random.nextInt(300), () =>
      new Uint8Array(random.pickItem([3, 20_000])).fill(random.nextInt(256)).subarray(random.nextInt(2))
    )
    for (const chunk of chunks) body.add(chunk)
    expect(Buffer.concat(chunks).equals(body.takeBytes())).toBe(true)
  })
  // A chunk that has been copied no longer shows a change of its bytes.
  const isCopiedEarly = (makeChunk: () => Uint8Array) => {
    const chunks = generateArray(100, makeChunk)
    for (const chunk of chunks) body.add(chunk)
    chunks[0].fill(1)
    return body.takeBytes()[0] === 0
  }
  expect(isCopiedEarly(() => new Uint8Array(65_536))).toBe(false)
  expect(isCopiedEarly(() => new Uint8Array(65_536).subarray(0, 20_000))).toBe(true)
  expect(isCopiedEarly(() => new Uint8Array(1))).toBe(true)
})

it("Accept is evaluated by its most specific media range, in any order, case and spacing", () => {
  const random = createRandom(4)
  const ranges = ["application/json", "application/*", "*/*", "text/html"]
  generateArray(500, () => {
    const entries = ranges
      .filter(() => random.nextInt(2))
      .map((range) => ({ range, isAccepted: random.nextInt(2) === 0 }))
    const parts = entries.map(({ isAccepted, range }) => {
      const weight = random.pickItem(isAccepted ? ["", ";q=0.01", "; q=1", ";v=0"] : [";q=0", " ; Q=0.000"])
      return `${random.pickItem(["", " "])}${random.nextInt(2) ? range : range.toUpperCase()}${weight}`
    })
    const header = ["image/png", ...(random.nextInt(2) ? parts : parts.toReversed())].join(",")
    expect(parseAccept(header).json, header).toBe(
      entries.find(({ range }) => range !== "text/html")?.isAccepted ?? false
    )
  })
})

it("a forged X-Forwarded-For prefix does not change the client address", () => {
  const random = createRandom(5)
  const getAddress = Effect.runSync(Effect.provide(AddressResolver, TrustProxy.layer(["10.0.0.0/8"])))
  generateArray(500, () => {
    const clientAddress = `192.0.2.${random.nextInt(256)}`
    const forgedPrefix = mutateText(random, "10.0.0.1, [::1]:80, 198.51.100.7")
    const hops = [
      forgedPrefix,
      random.pickItem([clientAddress, `${clientAddress}:443`, `::ffff:${clientAddress}`]),
      ...random.nextArray(3, () => "10.1.2.3")
    ]
    const headers = { "x-forwarded-for": hops.join(random.pickItem([",", ", "])) }
    expect(getAddress({ headers, remoteAddress: "::ffff:10.0.0.9" } as any)).toBe(clientAddress)
    expect(getAddress({ headers, remoteAddress: clientAddress } as any)).toBe(clientAddress)
  })
})

it("an accepted event id is safe in a Redis key, and parses to its stream and position", () => {
  const random = createRandom(6)
  let acceptedCount = 0
  generateArray(2000, () => {
    const text = mutateText(
      random,
      StreamReplay.formatEventId(StreamReplay.getNotificationStreamName("s"), random.nextInt(2 ** 32) * 2 ** 21)
    )
    const id = StreamReplay.parseEventId(text)
    if (id === undefined) return
    acceptedCount++
    expect(id.stream).not.toMatch(/[{}:\s]/)
    expect([id.stream, BigInt(id.position)]).toEqual([text.split(".")[0], BigInt(text.split(".")[1]!)])
  })
  expect(acceptedCount).toBeGreaterThan(100)
})

it("an accepted traceparent has non-zero hexadecimal ids of the required length", () => {
  const random = createRandom(7)
  const parents = generateArray(2000, () => {
    const traceparent = mutateText(random, `00-${"0".repeat(31)}a-${"0".repeat(15)}b-01`)
    return TraceParent.fromHeaders({ http: { headers: { traceparent } } } as any) ?? []
  }).flat()
  expect(parents.length).toBeGreaterThan(10)
  for (const { spanId, traceId } of parents) {
    expect(`${traceId} ${spanId}`).toMatch(/^[\da-f]{32} [\da-f]{16}$/)
    expect(BigInt(`0x${traceId}`) * BigInt(`0x${spanId}`)).not.toBe(0n)
  }
})

it("parses the scopes of a Bearer challenge among other schemes, and a mutated header causes no defect", async () => {
  const random = createRandom(8)
  const parseChallenge = (value: string) =>
    Effect.runPromise(Discovery.parseChallenge({ headers: { "www-authenticate": value } } as any))
  for (let iteration = 0; iteration < 200; iteration++) {
    const scopes = ["read", ...random.nextArray(3, () => random.pickItem(["a:b", "c,d", "e=f"]))]
    const generateOtherChallenges = () =>
      random.nextArray(1, () => random.pickItem(['Basic realm="a, scope=\\"no\\""', 'Digest scope="no"']))
    const header = [
      ...generateOtherChallenges(),
      `Bearer error="insufficient_scope", scope="${scopes.join(" ")}"`,
      ...generateOtherChallenges()
    ].join(", ")
    expect(await parseChallenge(header), header).toMatchObject({ error: "insufficient_scope", scopes })
    expect(await parseChallenge(mutateText(random, header))).toHaveProperty("requiresDpop", false)
  }
})
