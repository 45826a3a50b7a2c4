import { expect, it } from "vitest"
import * as Codec from "../../src/protocol/Codec.ts"
import { splitFrame } from "../../src/protocol/SplitFrame.ts"
import { createRandom } from "../support/random.ts"

const LARGE_TEXT = '中 "a"\n'.repeat(25_000)

const makeResponse = (result: any): any => ({ jsonrpc: "2.0", id: 1, result })

/** Checks that both encodings of `result` have the same bytes. Returns whether `encodeBody` returned chunks. */
const compareEncodings = (result: unknown) => {
  const body = Codec.json.encodeBody(makeResponse(result))
  const actual = typeof body === "string" ? Buffer.from(body) : Buffer.concat(body)
  expect(actual.equals(Buffer.from(Codec.json.encode(makeResponse(result))))).toBe(true)
  return typeof body !== "string"
}

it("a message with large strings has the same bytes as a body and as text", () => {
  const random = createRandom(1)
  const characters = ['"', "\\", "\0", "\n", "\x1f", "\x7f", "\x80", "a", "ÿ", "Ā", "\u2028", "\ufeff", "\uffff", "😀"]
  const nextText = () => {
    const pattern = `a${random.nextArray(6, () => random.pickItem(characters)).join("")}`
    // The cut can leave a lone surrogate.
    return "".padEnd(random.pickItem([131_071, 131_072, 131_073, 150_000]), pattern)
  }
  const nextValue = (depth: number): unknown =>
    random.pickItem([
      nextText,
      () => random.nextJson(1),
      () => random.pickItem([undefined, 9007199254740993n, new Date(0), { toJSON: () => LARGE_TEXT }]),
      () => (depth === 0 ? 0 : random.nextArray(3, () => nextValue(depth - 1))),
      () => (depth === 0 ? 0 : { [random.nextString()]: nextValue(depth - 1), 7: nextValue(depth - 1) })
    ])()
  const outcomes = Array.from({ length: 100 }, () => compareEncodings({ a: nextValue(2), b: nextValue(2) }))
  expect(outcomes.filter((isChunked) => isChunked).length).toBeGreaterThan(15)
  expect(outcomes.filter((isChunked) => !isChunked).length).toBeGreaterThan(15)
})

it("each character is escaped as JSON.stringify escapes it", () => {
  const text = Array.from({ length: 0x11000 }, (_, codePoint) => String.fromCodePoint(codePoint).toWellFormed()).join(
    ""
  )
  expect(compareEncodings({ text: text.repeat(2) })).toBe(true)
})

it("a surrogate pair stays whole at any offset, and a lone surrogate is escaped", () => {
  for (const prefix of ["", "a", "中".repeat(32_767), "中".repeat(32_768)]) {
    expect(compareEncodings({ text: prefix + "😀".repeat(70_000) })).toBe(true)
    for (const surrogate of ["\ud83d", "\ude00"])
      expect(compareEncodings({ text: prefix + surrogate + LARGE_TEXT })).toBe(false)
  }
})

it("serializing a large string changes nothing else in a message", () => {
  const hidden = {
    get text() {
      throw new Error("A getter that toJSON replaces was read")
    },
    toJSON: () => 1
  }
  const result = Object.freeze({
    hidden,
    list: Object.assign([LARGE_TEXT], { toJSON: () => 2 }),
    ["__proto__"]: LARGE_TEXT,
    [LARGE_TEXT]: [...Array(2000).fill(0), LARGE_TEXT]
  })
  expect(compareEncodings(result)).toBe(true)
  const circularResult: any = { text: LARGE_TEXT }
  circularResult.self = circularResult
  expect(() => Codec.json.encodeBody(makeResponse(circularResult))).toThrow(/circular/)
})

it("large strings and unread lazy values keep their positions in one message", () => {
  const literal = String.raw`"\u0041${"x".repeat(20_000)}"`
  const frame = splitFrame(Buffer.from(`{"jsonrpc":"2.0","id":1,"result":{"a":0,"b":${literal},"c":0}}`))
  const { message }: any = Codec.decode(Codec.json, frame!, Codec.defaultLimits)
  Object.assign(message.result, { a: LARGE_TEXT, c: `${LARGE_TEXT}c` })
  const { a, c } = message.result
  const expected = `{"jsonrpc":"2.0","id":1,"result":{"a":${JSON.stringify(a)},"b":${literal},"c":${JSON.stringify(c)}}}`
  expect(Buffer.concat(Codec.json.encodeBody(message) as any).toString() === expected).toBe(true)
})
