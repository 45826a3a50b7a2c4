/** Load from `wrk`, which is fast enough to saturate a subject. The subject has core 0, and all else has core 1. */
import assert from "node:assert/strict"
import { execFile } from "node:child_process"
import { mkdtempDisposableSync, writeFileSync } from "node:fs"
import { tmpdir } from "node:os"
import { join } from "node:path"
import { setTimeout as sleep } from "node:timers/promises"
import { promisify } from "node:util"
import { makeHttpClient, makeHttpRequester, openSessions } from "./drivers.ts"
import {
  CONNECTIONS,
  type Measurement,
  measurementSeconds,
  resolveBenchPath,
  SETTLE_MS,
  type Subject
} from "./harness.ts"
import { makeRequestSerializer, type Probe } from "./requests.ts"

const runProgram = promisify(execFile)

// A pinned subject's compiler threads share its core, so a slow subject needs longer to warm up.
const WARM_UP_REQUESTS = 40_000
const MAX_WARM_UP_SECONDS = 12
const WARM_UP_STEP_SECONDS = 2

/** The requests in flight at the end of a window use CPU time and are not counted, so slow requests get a longer one. */
const MIN_MEASURED_REQUESTS = 30

export interface WrkProbe extends Probe {
  /** Text that only a correct response contains. `wrk` checks it in every response, and `verifyResult` the first. */
  readonly expectedText: string
}

/** Moves every thread of the process `pid` to `core`. */
export const pinToCore = (pid: number | string | undefined, core: number) =>
  runProgram("taskset", ["--all-tasks", "--pid", "--cpu-list", String(core), String(pid)])

/** Calls `onStarted` once the subject has served a request, and has therefore started its backends. */
export const measureWithWrk = async (
  subject: Subject,
  version: string,
  probe: WrkProbe,
  { concurrency = CONNECTIONS, headers = {}, path = "/mcp", onStarted = async () => {} } = {}
): Promise<Measurement> => {
  using directory = mkdtempDisposableSync(join(tmpdir(), "narrows-bench-"))
  await using client = makeHttpClient(subject.origin)
  const sendRequest = await makeHttpRequester(client, version, probe, headers, path)
  await sendRequest()
  await sleep(SETTLE_MS)

  const sessions = await openSessions(client, version, probe, { ...headers, host: new URL(subject.origin).host }, path)
  const formatSession = (session: object) =>
    Object.entries(session)
      .map(([name, value]) => `${name}: ${value}`)
      .join("\t")
  const bodyFile = join(directory.path, "body")
  const sessionsFile = join(directory.path, "sessions")
  writeFileSync(bodyFile, makeRequestSerializer(probe, version)("$ID"))
  writeFileSync(sessionsFile, sessions.map(formatSession).join("\n"))

  const generateLoad = async (seconds: number) => {
    const options = ["-t1", `-c${concurrency}`, `-d${seconds}s`, "--timeout=30s", `-s${resolveBenchPath("wrk.lua")}`]
    const args = [...options, subject.origin + path, "--", bodyFile, sessionsFile, probe.expectedText]
    const { stdout } = await runProgram("taskset", ["--cpu-list", "1", "wrk", ...args])
    const summary = JSON.parse(stdout.trim().split("\n").at(-1)!)
    assert.equal(summary.failureCount, 0, `${summary.failureCount} of ${summary.count} failed`)
    return summary
  }

  await pinToCore(subject.child.pid, 0)
  await onStarted()
  const warmUp = { seconds: 0, requestCount: 0 }
  while (warmUp.requestCount < WARM_UP_REQUESTS && warmUp.seconds < MAX_WARM_UP_SECONDS) {
    warmUp.requestCount += (await generateLoad(WARM_UP_STEP_SECONDS)).count
    warmUp.seconds += WARM_UP_STEP_SECONDS
  }
  assert.ok(warmUp.requestCount > 0, "No request completed during the warm-up")
  const seconds = Math.max(measurementSeconds, (MIN_MEASURED_REQUESTS * warmUp.seconds) / warmUp.requestCount)
  const initialCpuTime = await subject.readMetric("cpu")
  const { count, microseconds, p99 } = await generateLoad(Math.ceil(seconds))
  assert.ok(count > 0, "No request completed during the measurement")
  const cpuTime = (await subject.readMetric("cpu")) - initialCpuTime
  return { cpu: cpuTime / count, rate: (count * 1e6) / microseconds, p99: p99 / 1000 }
}
