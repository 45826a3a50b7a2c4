/** Generates JSON text with large strings and containers, in spellings that `JSON.stringify` never writes. */
import type { createRandom } from "./random.ts"

/** Above the size at which a router leaves a value encoded. */
export const LARGE_PADDING = "x".repeat(16 * 1024)

const stringParts = [
  ...String.raw`a é 中 😀 \" \\ \\\" \/ \n \t \u0041 \u00e9 \ud83d\ude00 \ud800 \u0000 { ] , : $& !# \\u12`.split(" "),
  " ",
  "\x7f",
  "\u2028",
  "\ufeff"
]
const keys = String.raw`"a" "text" "t\u0065xt" "1" "__proto__" "toJSON" "é" ""`.split(" ")
const scalars = [
  "null",
  "true",
  "false",
  "-0",
  "1.50",
  "1e2",
  "-0.5E-3",
  "1e+400",
  "12345678901234567890",
  "-9007199254740993"
]
const corruptions = [
  ...["\n", "\0", "\x1f", '"', "\\", "\\x", "\\u12g4", "\\u", ":", "}", "]", ",", "0", "e", "\ufeff"].map((text) =>
    Buffer.from(text)
  ),
  ...[[0xff], [0xc3], [0xc0, 0x80], [0xed, 0xa0, 0x80]].map((bytes) => Buffer.from(bytes))
]

/** Array elements with the size of `LARGE_PADDING`, none of which is large. */
export const ELEMENT_PADDING = Array(16)
  .fill(`"${"x".repeat(1024)}"`)
  .join()

export const createJsonGenerator = (
  { nextArray, nextInt, pickItem }: ReturnType<typeof createRandom>,
  whitespace = ["", "", " ", "\t", "\r\n  "]
) => {
  const nextContent = () => nextArray(12, () => pickItem(stringParts)).join("")
  const nextLargeString = () => `"${nextContent()}${LARGE_PADDING}${nextContent()}"`
  const nextMember = (depth: number) =>
    [nextInt(30) === 0 ? nextLargeString() : pickItem(keys), ":", nextValue(depth), ""].join(pickItem(whitespace))
  const nextSmallValue = (depth: number): string => {
    const space = pickItem(["", "", " ", "\t"])
    const nextChild = () => `${space}${nextSmallValue(depth - 1)}${space}`
    if (depth === 0 || nextInt(3) === 0) return nextInt(2) === 0 ? pickItem(scalars) : `"${nextContent()}"`
    if (nextInt(2) === 0) return `[${nextArray(3, nextChild).join()}${space}]`
    return `{${nextArray(2, () => `${space}${pickItem(keys)}${space}:${nextChild()}`).join()}${space}}`
  }
  const nextLargeContainer = () => {
    const array = `[${nextSmallValue(2)},${pickItem(whitespace)}${ELEMENT_PADDING},${nextSmallValue(2)}]`
    return nextInt(2) === 0 ? array : `{${pickItem(keys)}:${nextSmallValue(1)},${pickItem(keys)}:${array}}`
  }
  const nextObject = (depth = 2): string => {
    const members = nextArray(3, () => nextMember(depth))
    const largeMember = `${pickItem(keys)}:${pickItem([nextLargeString, nextLargeContainer])()}`
    return `{${members.toSpliced(nextInt(members.length + 1), 0, largeMember).join()}}`
  }
  const nextValue = (depth: number): string =>
    pickItem([
      () => pickItem(scalars),
      () => `"${nextContent()}"`,
      nextLargeString,
      () => (depth === 0 ? "[]" : `[${nextArray(2, () => nextValue(depth - 1)).join()}]`),
      () => (depth === 0 ? "{}" : nextObject(depth - 1)),
      () => (nextInt(10) === 0 ? `${"[".repeat(130)}${"]".repeat(130)}` : "0")
    ])()

  /** Inserts bytes that are usually invalid, or truncates `text`, next to one of its quotes. */
  const corruptText = (text: string, minIndex = 0): Buffer => {
    const bytes = Buffer.from(text)
    const quoteIndex = bytes.indexOf('"', nextInt(2) === 0 ? nextInt(bytes.length) : minIndex + nextInt(200))
    const index = Math.max(minIndex, quoteIndex + nextInt(20) - 10)
    if (nextInt(10) === 0) return bytes.subarray(0, index)
    return Buffer.concat([bytes.subarray(0, index), pickItem(corruptions), bytes.subarray(index)])
  }

  return { nextSmallValue, nextLargeString, nextObject, corruptText }
}
