/**
 * Evaluates JMESPath queries in child processes. A short query can take exponential time and memory, and a worker
 * thread that exhausts its heap in one allocation aborts the whole process.
 */
import { fork } from "node:child_process"
import { extname } from "node:path"
import * as Effect from "effect/Effect"
import * as RcMap from "effect/RcMap"
import type * as Scope from "effect/Scope"
import * as Semaphore from "effect/Semaphore"
import * as IdlePool from "../../internal/IdlePool.ts"
import * as Timers from "../../internal/Timers.ts"
import type { QueryRequest, QueryResponse } from "./QueryProcess.ts"

/** The limit of each queue. */
const MAX_PROCESSES = 3
const MAX_HEAP_MIB = 512
const IDLE_TIMEOUT_MS = 60_000
/** A process enforces a query's timeout itself. This is the additional time that it has to start, parse and respond. */
const RESPONSE_TIMEOUT_MS = 30_000

const NO_RESPONSE: QueryResponse = { isError: true, isTimeout: true, text: "Its process did not respond" }

// The build emits the entry point next to this module's chunk.
const getProcessUrl = (): URL => new URL(`./QueryProcess${extname(import.meta.filename)}`, import.meta.url)

/** Runs `effect` once it is the only query of `account`, and a process is available. */
export type QueryQueue = <A, E>(account: string, effect: Effect.Effect<A, E>) => Effect.Effect<A, E>

/** One account uses at most one process, so its slow queries leave the other processes to other callers. */
export const makeQueue: Effect.Effect<QueryQueue, never, Scope.Scope> = Effect.gen(function* () {
  const processSlots = yield* Semaphore.make(MAX_PROCESSES)
  const accountLocks = yield* RcMap.make<string, Semaphore.Semaphore, never, never>({ lookup: () => Semaphore.make(1) })
  return (account, effect) =>
    Effect.scoped(
      Effect.flatMap(RcMap.get(accountLocks, account), (lock) => lock.withPermit(processSlots.withPermit(effect)))
    )
})

/** A child process that evaluates one query at a time, and keeps the parent alive only during a query. */
class QueryWorker implements IdlePool.Worker {
  readonly #child = fork(getProcessUrl(), {
    execArgv: [`--max-old-space-size=${MAX_HEAP_MIB}`],
    env: {},
    serialization: "advanced",
    stdio: ["ignore", "ignore", "ignore", "ipc"]
  })
  #resume: ((response: Effect.Effect<QueryResponse>) => void) | undefined
  isAlive = true

  constructor() {
    this.#child.on("message", (response: QueryResponse) => this.#finishQuery(response))
    this.#child.on("error", ({ message }) => this.#reportExit(`Its process failed: ${message}`))
    this.#child.once("close", (code, signal) =>
      this.#reportExit(
        `Its process ended with ${signal ?? `code ${code}`}. A query may use ${MAX_HEAP_MIB} MiB of memory`
      )
    )
  }

  #finishQuery(response: QueryResponse): void {
    const resume = this.#resume
    this.#resume = undefined
    // A timeout skips the `finally` blocks in which the interpreter releases the query's data.
    if (response.isTimeout) this.terminate()
    this.#child.unref()
    this.#child.channel?.unref()
    resume?.(Effect.succeed(response))
  }

  #reportExit(text: string): void {
    this.terminate()
    this.#finishQuery({ isError: true, text })
  }

  terminate(): void {
    this.isAlive = false
    this.#child.kill("SIGKILL")
  }

  sendQuery(request: QueryRequest): Effect.Effect<QueryResponse> {
    return Effect.callback<QueryResponse>((resume) => {
      this.#resume = resume
      this.#child.ref()
      this.#child.channel?.ref()
      this.#child.send(request)
      return Effect.sync(() => this.terminate())
    })
  }
}

/** Evaluates `query` on `json`. Interruption kills the process. */
export type EvaluateQuery = (json: string, query: string, timeoutMs: number) => Effect.Effect<QueryResponse>

/** The evaluator reuses its processes, and the queues limit their number. Closing the scope kills them. */
export const makeEvaluator: Effect.Effect<EvaluateQuery, never, Scope.Scope> = Effect.map(
  IdlePool.make(() => new QueryWorker(), IDLE_TIMEOUT_MS),
  (workers) => (json, query, timeoutMs) =>
    Effect.scoped(
      Effect.flatMap(workers.acquire, (worker) =>
        worker.sendQuery({ json, query, timeoutMs: Math.ceil(Timers.clampDelay(timeoutMs)) })
      )
    ).pipe(
      Effect.timeoutOrElse({ duration: timeoutMs + RESPONSE_TIMEOUT_MS, orElse: () => Effect.succeed(NO_RESPONSE) })
    )
)
