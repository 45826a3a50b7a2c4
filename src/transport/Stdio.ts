/** A server transport on this process's stdin and stdout. */
import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import * as NdjsonTransport from "./NdjsonTransport.ts"

type Write = typeof process.stdout.write

// Stored on `process.stdout`, so that a second copy of this package detects the first copy's redirection.
const ORIGINAL_WRITE = Symbol.for("narrows/stdout.write")
const stdout: typeof process.stdout & { [ORIGINAL_WRITE]?: Write | undefined } = process.stdout

/**
 * Reserves stdout for the protocol while the scope is open: other writes, from `console.log`, a logger or a library's
 * banner, are redirected to stderr. Returns the function that writes to the real stdout.
 */
export const claimStdout: Effect.Effect<Write, never, Scope.Scope> = Effect.suspend(() => {
  const existingWrite = stdout[ORIGINAL_WRITE]
  if (existingWrite !== undefined) return Effect.succeed(existingWrite)
  return Effect.acquireRelease(
    Effect.sync(() => {
      const originalWrite = stdout.write.bind(stdout)
      stdout[ORIGINAL_WRITE] = originalWrite
      stdout.write = process.stderr.write.bind(process.stderr)
      return originalWrite
    }),
    (originalWrite) =>
      Effect.sync(() => {
        stdout.write = originalWrite
        stdout[ORIGINAL_WRITE] = undefined
      })
  )
})

export const make = (maxMessageBytes: number): Effect.Effect<NdjsonTransport.NdjsonTransport, never, Scope.Scope> =>
  Effect.flatMap(claimStdout, (write) =>
    NdjsonTransport.make({ input: process.stdin, output: stdout, write, maxMessageBytes })
  )
