/** Starts a subject in a child process, generates load from this process, and reports the subject's cost per request. */
import { type ChildProcess, fork } from "node:child_process"
import { once } from "node:events"
import { type AddressInfo, connect, createServer } from "node:net"
import { setTimeout as sleep } from "node:timers/promises"
import { fileURLToPath } from "node:url"

export const measurementSeconds = Number(process.env.BENCH_SECONDS ?? 1.2)
export const CONNECTIONS = 32

export const resolveBenchPath = (relativePath: string) => fileURLToPath(new URL(relativePath, import.meta.url))

export const getFreePort = async () => {
  await using server = createServer()
  await once(server.listen(0, "127.0.0.1"), "listening")
  return (server.address() as AddressInfo).port
}

export const waitForPort = async (port: number, child: ChildProcess) => {
  for (let attempt = 0; attempt < 1200 && child.exitCode === null; attempt++) {
    const socket = connect(port, "127.0.0.1")
    if (
      await once(socket, "connect")
        .then(
          () => true,
          () => false
        )
        .finally(() => socket.destroy())
    )
      return
    await sleep(50)
  }
  throw new Error(`The process did not listen on port ${port}`)
}

export interface Subject extends AsyncDisposable {
  readonly child: ChildProcess
  readonly origin: string
  readonly url: string
  readonly readMetric: (metric: "cpu" | "heap" | "rss" | "peak") => Promise<number>
}

/** The subject's options, passed as JSON in `$SUBJECT`. Without `port`, the subject serves stdio. */
export interface Setup {
  readonly port?: number
  readonly tools?: number
  readonly [option: string]: unknown
}

/** Disposing of the subject ends `child`. */
export const toSubject = (
  child: ChildProcess,
  port: number | undefined,
  readMetric: Subject["readMetric"]
): Subject => {
  const exitPromise = once(child, "exit")
  const origin = `http://127.0.0.1:${port}`
  return {
    child,
    origin,
    url: `${origin}/mcp`,
    readMetric,
    [Symbol.asyncDispose]: async () => {
      child.kill()
      const killTimer = setTimeout(() => child.kill("SIGKILL"), 3000)
      await exitPromise
      clearTimeout(killTimer)
    }
  }
}

export const spawnScript = (script: string, args: Array<string>, setup: Setup): Subject => {
  const profileArgs =
    process.env.BENCH_PROFILE === undefined ? [] : ["--cpu-prof", `--cpu-prof-dir=${process.env.BENCH_PROFILE}`]
  const child = fork(script, args, {
    execArgv: ["--expose-gc", "--import", resolveBenchPath("probe.js"), ...profileArgs],
    env: { ...process.env, NODE_ENV: "production", SUBJECT: JSON.stringify(setup) },
    stdio: ["pipe", setup.port === undefined ? "pipe" : "ignore", process.env.BENCH_DEBUG ? "inherit" : "ignore", "ipc"]
  })
  return toSubject(child, setup.port, async (metric) => {
    child.send(metric)
    return (await once(child, "message"))[0]
  })
}

export const startSubject = (name: string, setup: Setup = {}) =>
  spawnScript(resolveBenchPath(`subjects/${name}.ts`), [], setup)

export const startHttpSubject = async (name: string, setup: Setup = {}) => {
  const port = await getFreePort()
  const subject = startSubject(name, { ...setup, port })
  await waitForPort(port, subject.child)
  // The `effect-ai` subject listens before it has registered its tools.
  while (name === "effect-ai" && (await fetch(`${subject.origin}/`)).status === 503) await sleep(100)
  return subject
}

export interface Measurement {
  readonly rate: number
  readonly p99: number
  readonly cpu: number
}

/** Keeps `concurrency` requests in flight for `durationSeconds`. `sendRequest` throws if its response is incorrect. */
export const generateLoad = async (
  sendRequest: () => Promise<unknown>,
  concurrency: number,
  durationSeconds: number,
  maxRequests = Infinity
) => {
  const latencies: Array<number> = []
  const startTime = performance.now()
  const runWorker = async () => {
    for (let now = performance.now(); now - startTime < durationSeconds * 1000 && latencies.length < maxRequests;) {
      await sendRequest()
      const requestStartTime = now
      now = performance.now()
      latencies.push(now - requestStartTime)
    }
  }
  await Promise.all(Array.from({ length: concurrency }, runWorker))
  return { latencies: latencies.toSorted((a, b) => a - b), elapsed: (performance.now() - startTime) / 1000 }
}

export const SETTLE_MS = 200
const WINDOWS = 3
// V8 is still compiling after 10,000 requests, on threads that count towards the process's CPU time.
const WARM_UP_REQUESTS = 60_000

/** Warms up, measures `WINDOWS` windows, and returns the window with the median CPU time. */
export const measureRequests = async (
  getCpuTime: () => Promise<number>,
  sendRequest: () => Promise<unknown>,
  concurrency = CONNECTIONS
): Promise<Measurement> => {
  // Load that coincides with the garbage collection at the end of startup can leave V8 in a slower state. See docs/performance.md.
  await sendRequest()
  await sleep(SETTLE_MS)
  await generateLoad(sendRequest, concurrency, 2 * measurementSeconds, WARM_UP_REQUESTS)
  const windows = []
  for (let window = 0; window < WINDOWS; window++) {
    const initialCpuTime = await getCpuTime()
    const { elapsed, latencies } = await generateLoad(sendRequest, concurrency, measurementSeconds / WINDOWS)
    const cpu = ((await getCpuTime()) - initialCpuTime) / latencies.length
    windows.push({ cpu, rate: latencies.length / elapsed, p99: latencies[Math.floor(latencies.length * 0.99)]! })
  }
  return windows.toSorted((a, b) => a.cpu - b.cpu)[Math.floor(WINDOWS / 2)]!
}

export const getMedian = (values: Array<number>) => values.toSorted((a, b) => a - b)[Math.floor(values.length / 2)]!
