import * as Effect from "effect/Effect"
import * as Latch from "effect/Latch"
import type * as Scope from "effect/Scope"

/** Counts running requests, so that their owner can wait for them before it closes. */
export class InFlightCounter {
  readonly #idleLatch = Latch.makeUnsafe(true)
  #count = 0

  /** Completes when `count` is 0. */
  readonly awaitIdle: Effect.Effect<void> = this.#idleLatch.await

  readonly #increment = Effect.sync(() => this.increment())
  readonly #decrement = Effect.sync(() => this.decrement())

  get count(): number {
    return this.#count
  }

  increment(): void {
    if (this.#count++ === 0) this.#idleLatch.closeUnsafe()
  }

  decrement(): void {
    if (--this.#count === 0) this.#idleLatch.openUnsafe()
  }

  /** Counts `request` while it runs. */
  run<A, E, R>(request: Effect.Effect<A, E, R>): Effect.Effect<A, E, R> {
    return Effect.acquireUseRelease(
      this.#increment,
      () => request,
      () => this.#decrement
    )
  }

  /** Runs `request` in a new scope, and counts the request until that scope has closed. */
  runScoped<A, E>(request: Effect.Effect<A, E, Scope.Scope>): Effect.Effect<A, E> {
    return this.run(Effect.scoped(request))
  }
}
