/** Retains idle threads or processes for reuse. It does not limit how many are in use. */
import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import * as Timers from "./Timers.ts"

/** A thread or a process, which can also end on its own. */
export interface Worker {
  readonly isAlive: boolean
  terminate(): void
}

export interface IdlePool<W> {
  /** Takes the most recently used live worker, or starts one, until the scope closes. */
  readonly acquire: Effect.Effect<W, never, Scope.Scope>
}

/** A worker is terminated after `idleTimeoutMs` without use, or when the pool's scope closes. */
export const make = Effect.fnUntraced(function* <W extends Worker>(
  startWorker: () => W,
  idleTimeoutMs: number
): Effect.fn.Return<IdlePool<W>, never, Scope.Scope> {
  let idleEntries: Array<{ readonly worker: W; readonly cancelTimeout: () => void }> = []
  let isClosed = false
  yield* Effect.addFinalizer(() =>
    Effect.sync(() => {
      isClosed = true
      for (const { cancelTimeout, worker } of idleEntries) {
        cancelTimeout()
        worker.terminate()
      }
    })
  )

  const takeWorker = (): W => {
    idleEntries = idleEntries.filter(({ worker }) => worker.isAlive)
    const entry = idleEntries.pop()
    entry?.cancelTimeout()
    return entry?.worker ?? startWorker()
  }

  const returnWorker = (worker: W): void => {
    if (isClosed || !worker.isAlive) return worker.terminate()
    idleEntries.push({ worker, cancelTimeout: Timers.setUnrefTimeout(() => worker.terminate(), idleTimeoutMs) })
  }

  return {
    acquire: Effect.acquireRelease(Effect.sync(takeWorker), (worker) => Effect.sync(() => returnWorker(worker)))
  }
})
