import { randomBytes } from "node:crypto"
import { writeFileSync } from "node:fs"
import { join } from "node:path"
import { queryObjects } from "node:v8"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import * as TestClock from "effect/testing/TestClock"
import * as Clock from "effect/Clock"
import { createServer } from "narrows-mcp/promise"
import { describe, expect, it, onTestFinished } from "vitest"
import { createTemporaryDirectory } from "../guard/support.ts"
import { describeEachDatabase } from "../support/databases.ts"
import { createRandom } from "../support/random.ts"
import { hasRedis, startRedis } from "../support/redis.ts"
import { connectPeer, STATELESS } from "../support/wire.ts"
import { callWithinBudget, getHandle, makeTextResult, MAX_BYTES, readAllPages, startBudgetServer } from "./support.ts"

const RECORD_BYTES = 65_536
/** The compressed bytes of a result that one record holds. */
const CHUNK_BYTES = 36_608
const auth = { apiKeys: { ann: { key: "ann-key" }, bob: { key: "bob-key" } } }

const connectAs = (url: string, id: string, version = STATELESS) =>
  connectPeer(url, version, {}, { authorization: `Bearer ${id}-key` })

const storeOrders = async (peer: unknown) => getHandle(await callWithinBudget(peer, "list_orders"))

const canRead = async (peer: unknown, handle: string) =>
  (await callWithinBudget(peer, "read_result", { handle })).isError !== true

const checkReadability = (peer: unknown, handles: Array<string>) =>
  Promise.all(handles.map((handle) => canRead(peer, handle)))

it("allows only the same principal to read a result, from any of its sessions", async () => {
  const { url } = await startBudgetServer({ auth })
  const handle = await storeOrders(await connectAs(url, "ann", "2025-11-25"))
  expect(await canRead(await connectAs(url, "ann"), handle)).toBe(true)
  expect(await canRead(await connectAs(url, "bob"), handle)).toBe(false)
})

it("binds an anonymous caller's result to its session", async () => {
  const { url } = await startBudgetServer()
  const peers = await Promise.all(["2025-11-25", "2025-11-25", STATELESS].map((version) => connectPeer(url, version)))
  const handle = await storeOrders(peers[0])
  expect(await Promise.all(peers.map((peer) => canRead(peer, handle)))).toEqual([true, false, false])
})

it("expires a result after ttl, also when it is cached", async () => {
  const clock = await Effect.runPromise(Effect.scoped(TestClock.make()))
  const { url } = await startBudgetServer({ layer: Layer.succeed(Clock.Clock, clock), shutdownTimeout: 1 })
  const peer = await connectPeer(url, STATELESS)
  const handle = await storeOrders(peer)
  await Effect.runPromise(clock.adjust("59 minutes"))
  expect(await canRead(peer, handle)).toBe(true)
  await Effect.runPromise(clock.adjust("1 minute"))
  expect(await canRead(peer, handle)).toBe(false)
})

it("releases the memory of a result that is no longer read", async () => {
  const textBytes = 3_000_000
  const measureHeap = () => {
    // Runs a full collection.
    queryObjects(class {})
    return process.memoryUsage().heapUsed
  }
  const clock = await Effect.runPromise(Effect.scoped(TestClock.make()))
  const { url } = await startBudgetServer({ layer: Layer.succeed(Clock.Clock, clock), shutdownTimeout: 1 })
  const peer = await connectPeer(url, STATELESS)
  const handle = getHandle(await callWithinBudget(peer, "reflect", makeTextResult("x".repeat(textBytes))))
  expect(await canRead(peer, handle)).toBe(true)
  const heapBytesWhileCached = measureHeap()
  await Effect.runPromise(clock.adjust("20 seconds"))
  expect(heapBytesWhileCached - measureHeap()).toBeGreaterThan(textBytes / 2)
  expect(await canRead(peer, handle)).toBe(true)
})

it("evicts a caller's own oldest results above maxCallerBytes, also after concurrent calls", async () => {
  const { url } = await startBudgetServer({ auth, results: { maxBytes: MAX_BYTES, maxCallerBytes: 2 * RECORD_BYTES } })
  const [ann, bob] = [await connectAs(url, "ann"), await connectAs(url, "bob")]
  const otherHandle = await storeOrders(bob)
  const handles = [await storeOrders(ann), await storeOrders(ann), await storeOrders(ann)]
  expect(await checkReadability(ann, handles)).toEqual([false, true, true])
  handles.push(...(await Promise.all(Array.from({ length: 10 }, () => storeOrders(ann)))))
  expect((await checkReadability(ann, handles)).filter(Boolean)).toHaveLength(2)
  expect(await canRead(bob, otherHandle)).toBe(true)
})

it.each([1, 2])("retains exactly the newest results that fit in maxCallerBytes (seed %i)", async (seed) => {
  const { nextInt } = createRandom(seed)
  const maxCallerBytes = (20 + nextInt(30)) * RECORD_BYTES
  const { url } = await startBudgetServer({ auth, results: { maxBytes: MAX_BYTES, maxCallerBytes } })
  const peer = await connectAs(url, "ann")
  const sizes = Array.from({ length: 50 }, () => (nextInt(4) === 0 ? 1 + nextInt(8) : 1) * RECORD_BYTES)
  const handles: Array<string> = []
  // The payload adds less than 100 bytes to the text, so each result counts as at most its size.
  for (const size of sizes)
    handles.push(getHandle(await callWithinBudget(peer, "reflect", makeTextResult("x".repeat(size - 100)))))
  const expected = sizes.map((_, index) => sizes.slice(index).reduce((sum, size) => sum + size) <= maxCallerBytes)
  expect(await checkReadability(peer, handles)).toEqual(expected)
})

it("applies a single maxCallerBytes to the sessions of one anonymous address", async () => {
  const { url } = await startBudgetServer({ results: { maxBytes: MAX_BYTES, maxCallerBytes: RECORD_BYTES } })
  const firstPeer = await connectPeer(url, "2025-11-25")
  const handle = await storeOrders(firstPeer)
  await storeOrders(await connectPeer(url, "2025-11-25"))
  expect(await canRead(firstPeer, handle)).toBe(false)
})

it("evicts the oldest results of all callers above maxTotalBytes", async () => {
  const { url } = await startBudgetServer({ auth, results: { maxBytes: MAX_BYTES, maxTotalBytes: 2 * RECORD_BYTES } })
  const [ann, bob] = [await connectAs(url, "ann"), await connectAs(url, "bob")]
  const oldestHandle = await storeOrders(ann)
  const handles = [await storeOrders(bob), await storeOrders(bob)]
  expect([await canRead(ann, oldestHandle), ...(await checkReadability(bob, handles))]).toEqual([false, true, true])
})

it("returns no handle for a result whose first record its own last record would evict", async () => {
  // A full store of 101 records evicts 2 at a time.
  const { url } = await startBudgetServer({
    maxMessageBytes: 16 * 1024 * 1024,
    results: { maxBytes: MAX_BYTES, maxTotalBytes: 101 * RECORD_BYTES }
  })
  const peer = await connectPeer(url, STATELESS)
  const storeRandomText = (recordCount: number) => {
    // Compression reverses the expansion of base64.
    const text = randomBytes((recordCount - 0.5) * CHUNK_BYTES).toString("base64")
    return callWithinBudget(peer, "reflect", makeTextResult(text))
  }
  await storeOrders(peer)
  expect(await canRead(peer, getHandle(await storeRandomText(100)))).toBe(true)
  expect((await storeRandomText(101)).content[0].text).toContain("could not be stored")
})

const createUnusableStore = () => {
  const file = join(createTemporaryDirectory(), "file")
  writeFileSync(file, "")
  return { store: { directory: join(file, "store") } }
}

it.each([
  ["exceeds maxCallerBytes", () => ({ results: { maxBytes: MAX_BYTES, maxCallerBytes: RECORD_BYTES } })],
  ["exceeds maxTotalBytes", () => ({ results: { maxBytes: MAX_BYTES, maxTotalBytes: RECORD_BYTES } })],
  ["cannot be written to the store", createUnusableStore]
])("reports that the tool ran when its result %s", async (_, createOptions) => {
  const peer = await connectPeer((await startBudgetServer(createOptions())).url, STATELESS)
  const text = randomBytes(RECORD_BYTES).toString("base64")
  const { content, isError } = await callWithinBudget(peer, "reflect", makeTextResult(text))
  expect(isError).toBe(true)
  expect(content[0].text).toMatch(/^\[The tool ran and succeeded, .* could not be stored\. Do not repeat/)
  expect(content[0].text).toContain(text.slice(0, 500))
})

it.each([
  [{ maxBytes: 999 }, "results.maxBytes must be an integer of at least 1000"],
  [{ maxByte: 5000 }, "results has an unknown key"]
])("rejects results: %j at start-up", async (results, expected) => {
  await using server = createServer({ name: "test", version: "1", results })
  await expect(server.start()).rejects.toThrow(expected)
})

const expectSharedResults = async (url: string) => {
  const options = { auth, store: { url, key: "k".repeat(32) }, results: { maxBytes: 50_000 } }
  const [writer, reader] = [await startBudgetServer(options), await startBudgetServer(options)]
  const text = `漢${randomBytes(150_000).toString("base64")}😀`
  const preview = await callWithinBudget(await connectAs(writer.url, "ann"), "reflect", makeTextResult(text))
  await writer.server.close()
  expect(await readAllPages(await connectAs(reader.url, "ann"), { handle: getHandle(preview) }, 50_000)).toBe(text)
}

describeEachDatabase(({ create: createDatabase }) => {
  it("another replica reads a result of several records", async () => expectSharedResults(await createDatabase()))
})

describe.skipIf(!hasRedis)("Redis", () => {
  it("another replica reads a result of several records", async () => {
    const redis = await startRedis()
    onTestFinished(redis.stop)
    await expectSharedResults(redis.url)
  })
})
