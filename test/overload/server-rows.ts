/** The rows in which the subject is a server or a router's front end, and the peer is a misbehaving client. */
import { fork } from "node:child_process"
import { once } from "node:events"
import { expect, onTestFinished, vi } from "vitest"
import { MiB, createArray } from "../limits/support.ts"
import { connectPeer, STATELESS, getResultText } from "../support/wire.ts"
import type { Row } from "./support.ts"

const MAX_PENDING_BYTES = 16 * MiB
/** A response buffer reserves three bytes of address space per character, which V8 counts as external memory. */
const MAX_GROWTH_BYTES = 3 * MAX_PENDING_BYTES + 32 * MiB
/** Node copies a string that it writes into native memory, which is counted only in the resident set size. */
const MAX_RESIDENT_GROWTH_BYTES = 256 * MiB
const RESPONSE_BYTES = 6 * MiB
const POLL_OPTIONS = { timeout: 15_000, interval: 150 }

const startChild = async (file: string, options: object, forkOptions: object) => {
  const child = fork(new URL(file, import.meta.url), [JSON.stringify(options)], forkOptions)
  onTestFinished(() => void child.kill("SIGKILL"))
  const exitRejection = once(child, "exit").then(([code, signal]) =>
    Promise.reject(new Error(`${file}: ${code ?? signal}`))
  )
  exitRejection.catch(() => {})
  const receiveMessage = async () => (await Promise.race([once(child, "message"), exitRejection]))[0]
  return { child, receiveMessage, firstMessage: await receiveMessage() }
}

const startSubject = (options: object) =>
  startChild("server-subject.mjs", options, {
    execArgv: ["--max-old-space-size=512", "--expose-gc"],
    stdio: ["pipe", "pipe", "ignore", "ipc"]
  })

interface Transport {
  readonly name: string
  /** A key of `connectors` in `client-peer.mjs`. */
  readonly protocol: string
  /** A key of `listeners` in `server-subject.mjs`. */
  readonly adapter?: string
  /** The number of calls or subscriptions that a non-reading peer starts. The default is 16. */
  readonly unreadCount?: number
  readonly peers?: ReadonlyArray<Row["peer"]>
}

const startRow = async (role: Row["role"], { adapter = "node", protocol }: Transport, slowReaderTimeout: string) => {
  const backend = role === "server" ? undefined : await startSubject({ adapter: "node" })
  const prefix = backend === undefined ? "" : "backend__"
  const settings = { maxPendingBytes: MAX_PENDING_BYTES, slowReaderTimeout }
  const subject = await startSubject({ adapter, backendUrl: backend?.firstMessage, settings })
  const url = subject.firstMessage
  const caller = await connectPeer(url, STATELESS)
  const callTool = async (name: string, args = {}) => {
    const { promise: timeout, reject } = Promise.withResolvers<never>()
    using _timer = setTimeout(() => reject(new Error(`The other caller's ${name} timed out`)), POLL_OPTIONS.timeout)
    return getResultText(await Promise.race([caller.callTool(prefix + name, args), timeout]))
  }
  const getCounts = async () => JSON.parse(await callTool("get_counts"))
  const getMemory = () => (subject.child.send("measure"), subject.receiveMessage())
  await getCounts()
  const initialMemory = await getMemory()

  const startPeer = (name: string, args: object, options: object) =>
    startChild(
      "client-peer.mjs",
      { url, protocol, call: { name: prefix + name, arguments: args }, ...options },
      { execArgv: [], stdio: [subject.child.stdout, subject.child.stdin, "inherit", "ipc"] }
    )

  /** Waits until the peer has started at least one call and `startedCount` has stopped increasing. */
  const waitUntilSettled = async () => {
    let previousCount = 0
    await vi.waitUntil(async () => {
      const { startedCount } = await getCounts()
      const isSettled = startedCount > 0 && startedCount === previousCount
      previousCount = startedCount
      return isSettled
    }, POLL_OPTIONS)
  }

  const expectHealthy = async () => {
    // A router may still be receiving results from its backend.
    await vi.waitFor(async () => {
      const { managedBytes, residentBytes } = await getMemory()
      expect(managedBytes - initialMemory.managedBytes).toBeLessThan(MAX_GROWTH_BYTES)
      expect(residentBytes - initialMemory.residentBytes).toBeLessThan(MAX_RESIDENT_GROWTH_BYTES)
    }, POLL_OPTIONS)
    expect((await callTool("large", { bytes: RESPONSE_BYTES })).length).toBe(RESPONSE_BYTES)
  }
  return { callTool, expectHealthy, getCounts, startPeer, waitUntilSettled }
}

const isSubscription = ({ protocol }: Transport) => protocol === "getStream" || protocol === "listen"
const uri = "note:".padEnd(2000, "x")

/** Distributes `totalCount` calls over `connectionCount` connections. stdio has only one connection. */
const distributeCalls = ({ protocol }: Transport, totalCount: number, connectionCount: number) =>
  protocol === "stdio"
    ? { connectionCount: 1, callCount: totalCount }
    : { connectionCount, callCount: totalCount / connectionCount }

const scenarios: Record<Row["peer"], (role: Row["role"], transport: Transport) => Promise<void>> = {
  // The timeout never elapses, so only the limits in bytes protect the subject.
  "non-reading": async (role, transport) => {
    const row = await startRow(role, transport, "1 hour")
    const { protocol, unreadCount = 16 } = transport
    if (isSubscription(transport)) {
      await row.startPeer("update", { uri }, { connectionCount: unreadCount })
      await row.callTool("update", { uri, count: 6000 })
    } else {
      const connectionCount = protocol === "batch" ? 1 : unreadCount
      await row.startPeer("large", { bytes: RESPONSE_BYTES }, distributeCalls(transport, unreadCount, connectionCount))
    }
    await row.waitUntilSettled()
    await row.expectHealthy()
  },

  // The calls never end. Each call's arguments are 15 KB of JSON, and 300 KB of heap.
  flooding: async (role, transport) => {
    const row = await startRow(role, transport, "1 hour")
    const connectionCount = ["webSocket", "legacySse"].includes(transport.protocol) ? 6 : 300
    const args = { items: createArray(5000, () => ({})) }
    await row.startPeer("hold", args, { ...distributeCalls(transport, 600, connectionCount), isReading: true })
    await row.waitUntilSettled()
    await row.expectHealthy()
  },

  // The peer is suspended while its handlers report progress in a loop.
  suspended: async (role, transport) => {
    // The timeout applies to the other caller too, so it must exceed the pauses of a busy machine.
    const row = await startRow(role, transport, "1 second")
    const { child } = await row.startPeer(
      "report_forever",
      {},
      { ...distributeCalls(transport, 2, 2), isReading: true }
    )
    await vi.waitUntil(async () => (await row.getCounts()).runningCount === 2, POLL_OPTIONS)
    child.kill("SIGSTOP")
    await row.expectHealthy()
    // Only a stream to a remote client times out, and a call in a session then waits to be resumed.
    const callsContinue = ["json", "rest", "session", "stdio"].includes(transport.protocol)
    await vi.waitUntil(async () => (await row.getCounts()).runningCount === (callsContinue ? 2 : 0), POLL_OPTIONS)
    child.kill("SIGKILL")
    if (transport.protocol === "json" || transport.protocol === "rest")
      await vi.waitUntil(async () => (await row.getCounts()).runningCount === 0, POLL_OPTIONS)
  }
}

const routerTransports: ReadonlyArray<Transport> = [
  { name: "Streamable HTTP as SSE", protocol: "sse" },
  { name: "WebSocket", protocol: "webSocket" },
  { name: "HTTP+SSE", protocol: "legacySse" },
  { name: "stdio", protocol: "stdio", adapter: "stdio", unreadCount: 32 }
]

const serverTransports: ReadonlyArray<Transport> = [
  ...routerTransports,
  { name: "Streamable HTTP as JSON", protocol: "json" },
  { name: "Streamable HTTP in a session", protocol: "session" },
  { name: "REST", protocol: "rest" },
  { name: "the fetch adapter", protocol: "sse", adapter: "fetch" },
  { name: "the HttpRouter adapter", protocol: "sse", adapter: "HttpRouter" },
  { name: "the fetch adapter as JSON", protocol: "json", adapter: "fetch", unreadCount: 56, peers: ["non-reading"] },
  { name: "a batch", protocol: "batch", peers: ["non-reading"] },
  { name: "a GET stream", protocol: "getStream", peers: ["non-reading"] },
  { name: "subscriptions/listen", protocol: "listen", unreadCount: 48, peers: ["non-reading"] }
]

const makeRows = (role: Row["role"], transports: ReadonlyArray<Transport>): Array<Row> =>
  transports.flatMap((transport) =>
    (transport.peers ?? (["non-reading", "flooding", "suspended"] as const)).map((kind) => ({
      role,
      transport: transport.name,
      peer: kind,
      run: () => scenarios[kind](role, transport)
    }))
  )

export const serverRows = [...makeRows("server", serverTransports), ...makeRows("router front end", routerTransports)]
