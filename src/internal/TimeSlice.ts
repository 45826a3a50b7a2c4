/** Runs a long synchronous loop without blocking the event loop. */
import * as Effect from "effect/Effect"

/** A request takes several turns of the event loop, and waits for a slice in each. */
const SLICE_MS = 0.5

/** Calls `visit` on each of `items`, and yields to the event loop after every `SLICE_MS` of work. */
export const forEach = Effect.fnUntraced(function* <A>(
  items: Iterable<A>,
  visit: (item: A) => void
): Effect.fn.Return<void> {
  let deadline = performance.now() + SLICE_MS
  for (const item of items) {
    visit(item)
    if (performance.now() < deadline) continue
    yield* Effect.yieldNow
    deadline = performance.now() + SLICE_MS
  }
})
