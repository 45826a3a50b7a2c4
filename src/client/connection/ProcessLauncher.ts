/** Starts an endpoint's child process, logs its output, and retains the last lines across restarts. */
import type { Readable } from "node:stream"
import { stripVTControlCharacters } from "node:util"
import * as Clock from "effect/Clock"
import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import type { Command } from "../../directory/ServiceDirectory.ts"
import * as Ids from "../../internal/Ids.ts"
import * as Ports from "../../internal/Ports.ts"
import { TokenBucket } from "../../internal/TokenBucket.ts"
import * as McpError from "../../protocol/McpError.ts"
import * as ChildProcess from "../../transport/ChildProcess.ts"
import * as NdjsonTransport from "../../transport/NdjsonTransport.ts"
import type { Frame } from "../../transport/Transport.ts"
import type { ClientError } from "../ClientError.ts"
import type { ResolvedEndpoint } from "../ResolvedEndpoint.ts"
import * as PeerLog from "./PeerLog.ts"

const MAX_LINE_BYTES = 8192
const TAIL_LINE_COUNT = 50
const READ_BURST_BYTES = 16 * 1024 * 1024
const READ_BYTES_PER_SECOND = 4 * 1024 * 1024
/** Splitting costs CPU time per line, so each line counts as this many additional bytes. */
const LINE_COST_BYTES = 64
const NEWLINE = 10

interface CapturedOutput {
  /** The last 50 lines, redacted, including those that the log's rate limit dropped. */
  readonly getTail: () => ReadonlyArray<string>
}

const countLines = (chunk: Uint8Array): number => {
  let lineCount = 0
  for (let index = chunk.indexOf(NEWLINE); index !== -1; index = chunk.indexOf(NEWLINE, index + 1)) lineCount++
  return lineCount
}

/**
 * Logs each line of `pipes` until they end. Lines above the rate limit of `PeerLog` are dropped, so a verbose child is
 * not slowed down. Above the much higher `READ_BYTES_PER_SECOND` the pipe is paused, which blocks the child's writes.
 */
const captureOutput = Effect.fnUntraced(function* (
  pipes: ReadonlyArray<Readable>,
  { label, redact }: Pick<ResolvedEndpoint, "label" | "redact">
): Effect.fn.Return<CapturedOutput> {
  const sanitizeLine = (text: string): string =>
    stripVTControlCharacters(redact(text))
      .replace(/\p{Cc}/gu, " ")
      .trimEnd()
  const runFork = Effect.runForkWith(yield* Effect.context())
  const log = yield* PeerLog.make(label, sanitizeLine)
  const readBucket = new TokenBucket(yield* Clock.Clock, READ_BURST_BYTES, READ_BYTES_PER_SECOND)
  const tail: Array<string> = []

  const recordLine = (frame: Frame): void => {
    const text = typeof frame === "string" ? frame : `(a line over ${MAX_LINE_BYTES} bytes, or not UTF-8)`
    if (tail.push(text) > TAIL_LINE_COUNT) tail.shift()
    log.write("Info", text)
  }

  for (const pipe of pipes) {
    const splitter = NdjsonTransport.makeSplitter(MAX_LINE_BYTES)
    const resumePipe = Effect.sync(() => pipe.resume())
    pipe
      .on("data", (chunk: Uint8Array) => {
        splitter.feed(chunk).forEach(recordLine)
        const delayMs = readBucket.consume(chunk.length + countLines(chunk) * LINE_COST_BYTES)
        if (delayMs === 0) return
        pipe.pause()
        runFork(Effect.delay(resumePipe, delayMs))
      })
      .on("end", () => splitter.end().forEach(recordLine))
  }

  return { getTail: () => tail.map(sanitizeLine) }
})

export interface RunningProcess {
  readonly child: ChildProcess.ChildProcess
  /** Waits for the process to exit, and returns a description with the most relevant line of its last output. */
  readonly awaitExitDescription: Effect.Effect<string>
}

export interface ProcessLauncher {
  /** `logs` selects the logged pipes: "both" for a child that listens on a port, whose stdout carries no messages. */
  readonly start: (logs: "stderr" | "both") => Effect.Effect<RunningProcess, ClientError, Scope.Scope>
  readonly getPid: () => number | undefined
  /** Identifies the running process. Unlike a pid, the id is never reused. */
  readonly getProcessId: () => string | undefined
  readonly getTail: () => ReadonlyArray<string>
}

export const make = (command: Command, endpoint: ResolvedEndpoint): ProcessLauncher => {
  const { makeError, url } = endpoint
  let output: CapturedOutput | undefined
  let previousTail: ReadonlyArray<string> = []
  let running: { readonly pid: number | undefined; readonly id: string } | undefined

  const getTail = (): ReadonlyArray<string> => [...previousTail, ...(output?.getTail() ?? [])].slice(-TAIL_LINE_COUNT)

  const startProcess = Effect.fnUntraced(function* (logs: "stderr" | "both") {
    // The child could not bind the port, and its requests would be sent to the other process.
    if (url !== undefined && (yield* Ports.isListening(url))) {
      return yield* makeError(
        "Unusable",
        "not-run",
        `The command was not started: another process listens on ${url.host}`
      )
    }
    const child = yield* Effect.mapError(ChildProcess.spawn(command), (error) =>
      makeError("Unusable", "not-run", error.message)
    )
    const childOutput = yield* captureOutput(logs === "both" ? [child.stderr, child.stdout] : [child.stderr], endpoint)
    previousTail = getTail()
    output = childOutput
    running = { pid: child.pid, id: Ids.generate() }
    yield* Effect.addFinalizer(() => Effect.sync(() => (running = undefined)))

    const awaitExitDescription = Effect.gen(function* () {
      const exitStatus = yield* child.awaitExit
      // The `exit` event can precede the last stderr data.
      if (!child.stderr.readableEnded) yield* Effect.sleep("50 millis")
      const lastLines = childOutput
        .getTail()
        .slice(-10)
        .map((line) => line.trim())
      // A crash ends with a stack trace, and the error message is above the trace.
      const lastMessage =
        lastLines.findLast((line) => /error|fatal/i.test(line) && !line.startsWith("at ")) ?? lastLines.at(-1)
      return `The process ${exitStatus}${lastMessage === undefined ? "" : ` after writing ${McpError.quoteText(lastMessage)}`}`
    })
    return { child, awaitExitDescription }
  })

  return { start: startProcess, getPid: () => running?.pid, getProcessId: () => running?.id, getTail }
}
