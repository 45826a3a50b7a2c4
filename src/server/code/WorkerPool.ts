/** A bounded pool of sandbox threads. A thread starts on demand, and keeps the process alive only during a command. */
import { extname } from "node:path"
import { Worker } from "node:worker_threads"
import * as Data from "effect/Data"
import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import * as IdlePool from "../../internal/IdlePool.ts"
import { FairShare, type Limits, type Owner } from "./FairShare.ts"
import type { Command, Responses } from "./Messages.ts"

/** The sandbox could not run a script, or stopped while running it. */
export class SandboxError extends Data.TaggedError("SandboxError")<{ readonly message: string }> {}

/** One thread of the pool. */
export interface SandboxThread {
  /** Sends a command, and waits for its response. Interruption terminates the thread. */
  send<C extends Command>(command: C): Effect.Effect<Responses[C["_tag"]], SandboxError>
  /** Returns the thread's total CPU time, even while it is busy. */
  readonly cpuTimeMs: Effect.Effect<number>
}

export interface WorkerPool {
  /** Waits until `owner` may use a thread, and holds it until the scope closes. */
  readonly acquire: (owner: Owner) => Effect.Effect<SandboxThread, never, Scope.Scope>
}

const IDLE_TIMEOUT_MS = 60_000

// The build emits the worker beside the chunk that contains this module.
const getWorkerUrl = (): URL => new URL(`./ScriptWorker${extname(import.meta.filename)}`, import.meta.url)

class Thread implements SandboxThread {
  // Node's type stripper prints an `ExperimentalWarning` in each thread.
  readonly #worker = new Worker(getWorkerUrl(), { env: {}, execArgv: ["--disable-warning=ExperimentalWarning"] })
  #resume: ((response: Effect.Effect<unknown, SandboxError>) => void) | undefined
  #failure: Effect.Effect<never, SandboxError> | undefined

  constructor() {
    this.#worker.on("message", (response) => this.#finishCommand(Effect.succeed(response)))
    this.#worker.on("error", (error: Error) => this.terminate(`The sandbox failed: ${error.message.split("\n", 1)[0]}`))
    this.#worker.unref()
  }

  get isAlive(): boolean {
    return this.#failure === undefined
  }

  #finishCommand(response: Effect.Effect<unknown, SandboxError>): void {
    const resume = this.#resume
    this.#resume = undefined
    this.#worker.unref()
    resume?.(response)
  }

  terminate(message: string = "The sandbox was stopped"): void {
    this.#failure ??= Effect.fail(new SandboxError({ message }))
    void this.#worker.terminate()
    this.#finishCommand(this.#failure)
  }

  // The query fails only for a thread that is not running, whose failure `send` reports.
  readonly cpuTimeMs = Effect.match(
    Effect.tryPromise(() => this.#worker.cpuUsage()),
    { onSuccess: ({ system, user }) => (system + user) / 1000, onFailure: () => 0 }
  )

  send<C extends Command>(command: C): Effect.Effect<Responses[C["_tag"]], SandboxError> {
    // `ScriptWorker` responds to each command with the type that `Responses` declares for it.
    return Effect.callback<unknown, SandboxError>((resume) => {
      if (this.#failure !== undefined) return resume(this.#failure)
      this.#resume = resume
      this.#worker.ref()
      this.#worker.postMessage(command, command._tag === "Resume" && command.snapshot ? [command.snapshot.memory] : [])
      return Effect.sync(() => this.terminate())
    }) as Effect.Effect<Responses[C["_tag"]], SandboxError>
  }
}

/** Makes a pool of at most `limits.total` threads. Closing the scope terminates them. */
export const make = Effect.fnUntraced(function* (limits: Limits): Effect.fn.Return<WorkerPool, never, Scope.Scope> {
  const threadShare = new FairShare(limits)
  const threads = yield* IdlePool.make(() => new Thread(), IDLE_TIMEOUT_MS)
  return { acquire: (owner) => Effect.andThen(threadShare.acquire(owner), threads.acquire) }
})
