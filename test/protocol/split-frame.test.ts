import { setImmediate } from "node:timers/promises"
import { setFlagsFromString } from "node:v8"
import { runInNewContext } from "node:vm"
import { expect, it } from "vitest"
import * as Codec from "../../src/protocol/Codec.ts"
import * as Json from "../../src/protocol/Json.ts"
import { SplitFrame, splitFrame } from "../../src/protocol/SplitFrame.ts"
import { forwardingCodec } from "../../src/transport/ForwardingCodec.ts"
import { decodeUtf8 } from "../../src/transport/MessageBuffer.ts"
import { createJsonGenerator, ELEMENT_PADDING, LARGE_PADDING } from "../support/largeJson.ts"
import { createRandom } from "../support/random.ts"

setFlagsFromString("--expose-gc")
const collectGarbage = runInNewContext("gc")

const makeRequestText = (params: string) => `{"jsonrpc":"2.0","id":1,"method":"m","params":${params}}`
const decodeFrame = (frame: any): any => Codec.decode(forwardingCodec, frame, Codec.defaultLimits)
const decodeLazily = (params: string) => decodeFrame(splitFrame(Buffer.from(makeRequestText(params)))).message
const encodeText = (message: any) => {
  const body = Codec.encodeBody(forwardingCodec, message)
  return typeof body === "string" ? body : Buffer.concat(body).toString()
}

it("a split frame is decoded and encoded like its text, whether it is valid or not", () => {
  const random = createRandom(1)
  const { corruptText, nextObject } = createJsonGenerator(random)
  const splitCounts = { Request: 0, Malformed: 0, Notification: 0 }
  for (let run = 0; run < 800; run++) {
    const text = makeRequestText(run % 2 === 0 ? nextObject() : `{"arguments":${nextObject(1)}}`)
    const bytes = run % 3 === 0 ? Buffer.from(text) : corruptText(text)
    const frame = splitFrame(bytes)
    if (frame === undefined) continue
    const expected = decodeFrame(decodeUtf8(bytes))
    const actual = decodeFrame(frame)
    splitCounts[expected._tag]++
    if (expected._tag === "Malformed") expect(actual.error.message).toBe(expected.error.message)
    else expect(Json.stringify(decodeFrame(encodeText(actual.message)))).toBe(Json.stringify(expected))
    expect(Json.stringify(actual)).toBe(Json.stringify(expected))
  }
  expect(splitCounts.Request).toBeGreaterThan(150)
  expect(splitCounts.Malformed).toBeGreaterThan(30)
})

it("a literal is accepted exactly if JSON.parse accepts it, for each ASCII byte at each offset in a word", () => {
  for (const prefix of ["", "é", "\\", "\\u", "\\u004"]) {
    for (let code = 0; code < 128; code++) {
      for (let offset = 0; offset < 8; offset++) {
        const content = `${"x".repeat(offset)}${prefix}${String.fromCharCode(code)}`
        const frame = splitFrame(Buffer.from(`{"a":"${LARGE_PADDING}${content}${offset % 2 ? "041xxxxxxxx" : ""}"}`))
        const isValid = Json.parse(`"${content}${offset % 2 ? "041" : ""}"`)._tag === "Success"
        expect(frame instanceof SplitFrame, JSON.stringify(content)).toBe(isValid)
      }
    }
  }
})

/** Returns a request whose argument `a` is a large array that ends with `element`. */
const makeArrayRequest = (element: string) => makeRequestText(`{"arguments":{"a":[${ELEMENT_PADDING},${element}]}}`)

const isForwardedAsBytes = (element: string) => splitFrame(Buffer.from(makeArrayRequest(element))) !== undefined

const countMembers = (value: unknown): number =>
  typeof value === "object" && value !== null
    ? Object.values(value).reduce((sum, child) => sum + countMembers(child) + Number(!Array.isArray(value)), 0)
    : 0

it("a container stays encoded exactly if it is valid, is on one line, and has no duplicate or escaped key", () => {
  const random = createRandom(2)
  const { nextSmallValue } = createJsonGenerator(random)
  const insertions = [...Array.from('{}[],:"\\ \t\n\r\f\0-+.eE019tfnux'), "", "", ""]
  const counts = { accepted: 0, invalid: 0, ambiguous: 0 }
  for (let run = 0; run < 2500; run++) {
    const characters = Array.from(nextSmallValue(3))
    if (run % 4 !== 0) characters.splice(random.nextInt(characters.length + 1), run % 2, random.pickItem(insertions))
    const element = characters.join("")
    const actual = decodeFrame(forwardingCodec.decodeSplit!(Buffer.from(makeArrayRequest(element))))
    const expected = decodeFrame(makeArrayRequest(element))
    if (expected._tag === "Malformed") {
      counts.invalid++
      expect(actual.error?.message, element).toBe(expected.error.message)
      continue
    }
    const keys = element.match(/"(?:[^"\\]|\\.)*"\s*:?/gs)?.filter((token) => token.endsWith(":")) ?? []
    const isAmbiguous =
      /[\n\r]/.test(element) ||
      keys.some((key) => key.includes("\\")) ||
      keys.length !== countMembers(expected.message.params.arguments.a)
    counts[isAmbiguous ? "ambiguous" : "accepted"]++
    const expectedText = isAmbiguous ? Json.stringify(expected.message) : makeArrayRequest(element)
    expect(encodeText(actual.message) === expectedText, element).toBe(true)
    expect(actual.message.params.arguments.a.slice(16), element).toEqual(expected.message.params.arguments.a.slice(16))
  }
  expect(Math.min(...Object.values(counts))).toBeGreaterThan(150)
})

it("a duplicate key is detected at any position in an object of any size, and only within one object", () => {
  for (const keyCount of [1, 2, 31, 32, 33, 500]) {
    const members = Array.from({ length: keyCount }, (_, index) => `"k${index}":{"k0":0}`)
    expect(isForwardedAsBytes(`{${members.join()}},{${members.join()}}`)).toBe(true)
    for (const member of [members[0], members[keyCount >> 1], members.at(-1)]) {
      expect(isForwardedAsBytes(`{${members.join()},${member}}`)).toBe(false)
    }
  }
})

/** The hash of an integer in a `Set` of V8. It has no seed. */
const hashInteger = (integer: number) => {
  let hash = (~integer + (integer << 15)) | 0
  hash = Math.imul(hash ^ (hash >>> 12), 5)
  hash = Math.imul(hash ^ (hash >>> 4), 2057)
  return hash ^ (hash >>> 16)
}

/** Returns `keyCount`, a power of two, keys whose distinct FNV-1a hashes would share one bucket of a `Set`. */
const findCollidingKeys = (keyCount: number) => {
  const keysByHash = new Map<string, string>()
  const appendByte = (hash: number, byte: number) => Math.imul(hash ^ byte, 0x01000193)
  for (let index = 0; keysByHash.size < keyCount; index++) {
    const prefix = index.toString(36)
    const prefixHash = Buffer.from(prefix).reduce(appendByte, 0x811c9dc5)
    for (let first = 0x5d; first < 0x7f; first++) {
      for (let second = 0x5d; second < 0x7f; second++) {
        const hash = appendByte(appendByte(prefixHash, first), second)
        const isInFirstBucket = (hashInteger(hash) & (keyCount / 2 - 1)) === 0
        if (isInFirstBucket) keysByHash.set(String(hash), prefix + String.fromCharCode(first, second))
      }
    }
  }
  return [...keysByHash.values()].slice(0, keyCount)
}

// With a `Set` of hashes, this scan makes over ten billion comparisons and exceeds the test's timeout.
it("keys that collide in a hash table do not make the scan quadratic", () => {
  const members = findCollidingKeys(16_384).map((key) => `"${key}":0`)
  expect(isForwardedAsBytes(Array(90).fill(`{${members.join()}}`).join())).toBe(true)
})

it("the limits on depth and digits apply inside a large container", () => {
  const makeNesting = (depth: number) => `${"[".repeat(depth)}${"]".repeat(depth)}`
  const decodeElement = (element: string, maxDepth = 128): any => {
    const frame: any = forwardingCodec.decodeSplit!(Buffer.from(makeArrayRequest(element)))
    return Codec.decode(forwardingCodec, frame, { maxDepth, maxBatch: 1 })
  }
  // The element is inside the message, `params`, `arguments` and the array.
  expect(isForwardedAsBytes(makeNesting(124))).toBe(true)
  expect(decodeElement(makeNesting(124))._tag).toBe("Request")
  expect(decodeElement(makeNesting(125)).error.message).toContain("maxDepth (128)")
  expect(decodeElement(makeNesting(100_000)).error.message).toContain("maxDepth (128)")
  expect(decodeElement(makeNesting(500), 504)._tag).toBe("Request")
  expect(decodeElement("9".repeat(1000)).message.params.arguments.a.at(-1)).toBe(BigInt("9".repeat(1000)))
  expect(decodeElement("9".repeat(1002)).error.message).toContain("more than 1000 digits")
})

it("the memory estimate of a large container includes its parsed form", () => {
  const text = makeArrayRequest(Array(10_000).fill('{"a":[],"b":0}').join())
  expect(splitFrame(Buffer.from(text))!.estimateBytes() / Json.estimateBytes(text)).toBeCloseTo(1, 2)
})

it("a large container is parsed once, and is serialized anew after a read", () => {
  const { message } = decodeFrame(splitFrame(Buffer.from(makeArrayRequest('{"__proto__":{"n":1.50}}'))))
  expect(encodeText(message)).toContain("1.50")
  message.params.arguments.a.push("added")
  expect(encodeText(message)).toBe(makeArrayRequest('{"__proto__":{"n":1.5}},"added"'))
})

it("a large string stays encoded inside a container that is parsed", () => {
  const literal = String.raw`"\u0041${LARGE_PADDING}"`
  const message = decodeLazily(`{"arguments":{"a":[\n{"b":${literal}}]}}`)
  expect(encodeText(message)).toBe(makeRequestText(`{"arguments":{"a":[{"b":${literal}}]}}`))
})

it("a lazy string can be replaced, deleted, frozen, cloned and shared like any property", () => {
  const createMessage = () => decodeLazily(String.raw`{"a":"\u0041${LARGE_PADDING}","b":1}`)
  const value = `A${LARGE_PADDING}`
  const changes: Array<[(message: any) => unknown, unknown]> = [
    [({ params }) => (params.a = "new"), { a: "new", b: 1 }],
    [({ params }) => delete params.a, { b: 1 }],
    [({ params }) => Object.defineProperty(params, "a", { get: () => 2 }), { a: 2, b: 1 }],
    [({ params }) => Object.freeze(params), { a: value, b: 1 }],
    [(message) => (message.params = structuredClone(message.params)), { a: value, b: 1 }],
    [(message) => (message.params = new Proxy(message.params, {})), { a: value, b: 1 }],
    [({ params }) => (params.toJSON = () => ({ length: params.a.length })), { length: value.length }],
    [
      (message) => (message.params = { list: [message.params, message.params] }),
      { list: Array(2).fill({ a: value, b: 1 }) }
    ],
    [
      (message) => (message.params = { list: [...Array(2000).fill(0), message.params] }),
      { list: [...Array(2000).fill(0), { a: value, b: 1 }] }
    ]
  ]
  for (const [applyChange, expectedParams] of changes) {
    const message = createMessage()
    applyChange(message)
    expect(JSON.parse(encodeText(message)).params).toEqual(expectedParams)
  }
  const circularMessage = createMessage()
  circularMessage.params.b = circularMessage
  expect(() => encodeText(circularMessage)).toThrow(/circular/)
})

it("an encoded string retains at most four times its size, however large its frame is", () => {
  const literal = String.raw`"\u0041${LARGE_PADDING}"`
  const largerLiteral = `"${LARGE_PADDING.repeat(64)}"`
  for (const members of [`"a":${largerLiteral}`, `"b":${largerLiteral}`, `"b":${" ".repeat(1_000_000)}1`]) {
    const message = decodeLazily(`{"c":${literal},${members},"a":1}`)
    delete message.params.b
    const [, chunk] = Codec.encodeBody(forwardingCodec, message) as Array<Uint8Array>
    expect(Buffer.from(chunk).toString()).toBe(literal)
    expect(chunk.buffer.byteLength).toBeLessThanOrEqual(4 * literal.length)
  }
})

it("a string that is most of its frame is not copied", () => {
  const bytes = Buffer.from(makeRequestText(`{"a":"${LARGE_PADDING.repeat(64)}"}`))
  const [, chunk] = Codec.encodeBody(forwardingCodec, decodeFrame(splitFrame(bytes)).message) as Array<Uint8Array>
  expect(chunk.buffer === bytes.buffer).toBe(true)
})

it.for<[string, (params: any) => unknown]>([
  ["read", (params) => params.a],
  ["replaced", (params) => (params.a = "new")],
  ["deleted", (params) => delete params.a]
])("an object releases the bytes of a string that was %s", async ([, applyChange]) => {
  const decodeParams = () => {
    const bytes = new TextEncoder().encode(makeRequestText(`{"a":"${LARGE_PADDING}","b":1}`))
    return { params: decodeFrame(splitFrame(bytes)).message.params, buffer: new WeakRef(bytes.buffer) }
  }
  const { buffer, params } = decodeParams()
  const isRetained = async () => {
    // A `WeakRef` retains its target until the end of the task that used it.
    await setImmediate()
    collectGarbage()
    return buffer.deref() !== undefined
  }
  expect(await isRetained()).toBe(true)
  applyChange(params)
  expect([await isRetained(), params.b]).toEqual([false, 1])
})
