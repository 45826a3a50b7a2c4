import { expect, it } from "vitest"
import { SseDecoder } from "../../src/client/connection/SseDecoder.ts"
import { createRandom } from "../support/random.ts"

const MAX_BYTES = 100_000

/** Feeds `text` in chunks until it is rejected. Returns the data sizes of the events, and the accepted byte count. */
const feedStream = (text: string, nextChunkSize = () => 1000) => {
  const dataSizes: Array<number> = []
  const decoder = new SseDecoder(MAX_BYTES, true, (event: any, frame) =>
    dataSizes.push(Buffer.byteLength(frame?.bytes ?? event.data))
  )
  const bytes = Buffer.from(text)
  let acceptedBytes = 0
  while (acceptedBytes < bytes.length) {
    const chunk = bytes.subarray(acceptedBytes, acceptedBytes + nextChunkSize())
    const error = decoder.feed(chunk)
    if (error !== undefined) return { dataSizes, acceptedBytes, error }
    acceptedBytes += chunk.length
  }
  return { dataSizes, acceptedBytes }
}

const padding = "x".repeat(90_000)

it.for([
  ["encoded values", `data: {"a":"${padding}"}\n`],
  ["text", `data: ${padding}\r\n`],
  ["multibyte text", `data: ${"中".repeat(30_000)}\r`],
  ["empty data", "data:\n".repeat(15_000)],
  ["other fields", `id: ${padding}\nevent: ${padding}\n`]
])("an event with several lines of %s is rejected as soon as their total exceeds the limit", ([, lines]) => {
  const { acceptedBytes, error } = feedStream(lines.repeat(5))
  expect(error?.message).toContain(String(MAX_BYTES))
  expect(acceptedBytes).toBeLessThan(MAX_BYTES + 2000)
})

it("field names, line ends, comments and earlier events do not count towards the limit", () => {
  const { nextInt } = createRandom(1)
  for (const lineEnd of ["\n", "\r\n", "\r"]) {
    for (const field of ["data:", "data: "]) {
      const event = `${field}123456789${lineEnd}: comment${lineEnd}`.repeat(MAX_BYTES / 10) + lineEnd
      const { dataSizes, error } = feedStream(
        `id: 1${lineEnd}${lineEnd}`.repeat(500) + event + event,
        () => 1 + nextInt(200)
      )
      expect([error, dataSizes]).toEqual([undefined, [MAX_BYTES - 1, MAX_BYTES - 1]])
    }
  }
})
