import { describe, expect, it } from "vitest"
import { Effect, Exit } from "effect"
import type { Middleware } from "narrows-mcp"
import {
  connectPeer,
  createLatch,
  legacyAndModernVersions,
  postJson,
  startTestServer,
  STATELESS
} from "../support/wire.ts"

/** Starts a call that never ends, under an `http` hook that applies `wrapNext` to the call's request. */
const startEndlessCall = async (version: string, wrapNext: (next: Effect.Effect<void>) => Effect.Effect<void>) => {
  const [callStarted, callAborted] = [createLatch(), createLatch()]
  let isCallRequest = false
  const middleware: Middleware.Middleware = {
    http: (next) => (request, response) => {
      if (!isCallRequest) return next(request, response)
      isCallRequest = false
      return wrapNext(next(request, response))
    }
  }
  const { server, url } = await startTestServer(
    (server) =>
      server.tool("hang", {}, (_, { signal }) => {
        signal.addEventListener("abort", () => callAborted.open())
        callStarted.open()
        return new Promise(() => {})
      }),
    { middleware: [middleware] }
  )
  const peer = await connectPeer(url, version)
  const controller = new AbortController()
  isCallRequest = true
  const response = peer
    .postRequest("tools/call", { name: "hang" }, { signal: controller.signal })
    .catch(() => undefined)
  await callStarted.opened
  const cancelCall = async () =>
    version === STATELESS
      ? controller.abort()
      : postJson(url, { jsonrpc: "2.0", method: "notifications/cancelled", params: { requestId: 1 } }, peer.headers)
  return { server, response, cancelCall, callAborted: callAborted.opened }
}

describe.each(legacyAndModernVersions)("a call on %s under an http hook", (version) => {
  it("runs the hook's finalizer when it is cancelled", async () => {
    const hookEnded = createLatch<Exit.Exit<void>>()
    const { cancelCall, callAborted } = await startEndlessCall(version, (next) =>
      Effect.onExit(next, (exit) => Effect.sync(() => hookEnded.open(exit)))
    )
    await cancelCall()
    await callAborted
    expect(Exit.hasInterrupts(await hookEnded.opened)).toBe(true)
  })

  it("is cancelled although the hook is uninterruptible, and the hook continues", async () => {
    const hookEnded = createLatch<string>()
    const { cancelCall, callAborted } = await startEndlessCall(version, (next) =>
      Effect.uninterruptible(Effect.map(next, () => hookEnded.open("continued")))
    )
    await cancelCall()
    await callAborted
    expect(await hookEnded.opened).toBe("continued")
  })

  it("receives an error at shutdown although the hook is uninterruptible", async () => {
    const { server, response } = await startEndlessCall(version, Effect.uninterruptible)
    await server.close()
    expect(await (await response)?.text()).toContain("The server shut down before the call finished")
  })
})
