/** The time from spawning a process to its first response, and to load a large OpenAPI document, over three runs. */
import assert from "node:assert/strict"
import { execFile, spawn } from "node:child_process"
import { once } from "node:events"
import { mkdtempDisposableSync, writeFileSync } from "node:fs"
import { tmpdir } from "node:os"
import { join } from "node:path"
import { promisify } from "node:util"
import { stringify } from "yaml"
import { createLargeDocument } from "../../test/openapi/large.ts"
import { getMedian, resolveBenchPath } from "../harness.ts"
import { printAmountRanges } from "../report.ts"
import { initialize } from "../requests.ts"

const cliPath = resolveBenchPath("../dist/cli/bin.js")

const measureFirstResponse = async (args: Array<string>) => {
  const startTime = performance.now()
  const child = spawn(process.execPath, args, { stdio: ["pipe", "pipe", "ignore"] })
  const exitPromise = once(child, "exit")
  child.stdin.write(`${JSON.stringify(initialize)}\n`)
  const [response] = await Promise.race([once(child.stdout, "data"), exitPromise])
  const elapsedMs = performance.now() - startTime
  assert.equal(JSON.parse(response).result.serverInfo.name, "bench")
  child.stdin.end()
  await exitPromise
  return elapsedMs
}

const serveArgs = [cliPath, "serve", resolveBenchPath("subjects/facade.ts"), "--stdio"]
const libraryPath = resolveBenchPath("subjects/narrows.ts")
const standaloneArgs = ["--import", import.meta.resolve("narrows-mcp/standalone")]

const subjects = Object.entries({
  "Narrows, `narrows serve --stdio`": serveArgs,
  "Narrows, `server.stdio()`": [libraryPath],
  "Narrows, standalone `narrows serve --stdio`": [...serveArgs, "--standalone"],
  "Narrows, standalone `server.stdio()`": [...standaloneArgs, libraryPath],
  "Official SDK v2": [resolveBenchPath("subjects/sdk.ts")],
  tmcp: [resolveBenchPath("subjects/tmcp.ts")]
}).map(([name, args]) => ({ name, args, medians: [] as Array<number> }))

const START_COUNT = 21

/** Adds one median to each subject. The starts are interleaved, so a slowdown of the machine affects all subjects. */
const measureRun = async () => {
  const times = subjects.map(() => [] as Array<number>)
  for (let iteration = 0; iteration < START_COUNT; iteration++)
    for (const [index, { args }] of subjects.entries()) times[index]!.push(await measureFirstResponse(args))
  for (const [index, { medians }] of subjects.entries()) medians.push(getMedian(times[index]!))
}

/** The first row of a run measures all subjects, and the later rows read their medians from that run. */
const takeMedian = async (medians: Array<number>) => {
  if (medians.length === 0) await measureRun()
  return medians.shift()!
}

await printAmountRanges(
  "Spawn to first response on stdio, from a TypeScript file",
  "ms",
  Object.fromEntries(subjects.map(({ medians, name }) => [name, () => takeMedian(medians)])),
  { hasRatios: true }
)

const OPERATION_COUNT = 1000

const makeLoadBenchmark = (name: string, serializeDocument: (value: unknown) => string) => async () => {
  using directory = mkdtempDisposableSync(join(tmpdir(), "narrows-bench-"))
  const file = join(directory.path, name)
  const text = serializeDocument(createLargeDocument(OPERATION_COUNT))
  assert.ok(text.length >= 10_000_000)
  writeFileSync(file, text)
  const args = [resolveBenchPath("subjects/openapi-load.ts"), file, String(OPERATION_COUNT)]
  return Number((await promisify(execFile)(process.execPath, args)).stdout)
}

await printAmountRanges("OpenAPI, 1,000 operations in 10 MB", "ms", {
  "Narrows, loading JSON and the first list": makeLoadBenchmark("large.json", JSON.stringify),
  "Narrows, loading YAML and the first list": makeLoadBenchmark("large.yaml", (value) =>
    stringify(value, { aliasDuplicateObjects: false })
  )
})
