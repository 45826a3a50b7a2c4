import { describe, expect, it } from "@effect/vitest"
import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as Fiber from "effect/Fiber"
import * as Random from "effect/Random"
import * as References from "effect/References"
import * as Schedule from "effect/Schedule"
import * as TestClock from "effect/testing/TestClock"
import { McpError } from "narrows-mcp"
import { connectToScriptedServer, yieldToFibers } from "./scriptedTransport.ts"
import { testedVersions, MODERN_VERSION, LEGACY_VERSION, makeTextResult, getContentText } from "./mock.ts"

const defineTest = (title, body) => it.effect(title, () => Effect.gen(body))
const forkEffect = (effect) => Effect.forkChild(effect, { startImmediately: true })
const advanceClock = (duration) => Effect.all([yieldToFibers, TestClock.adjust(duration), yieldToFibers])
const getMetaKey = (name) => `io.modelcontextprotocol/${name}`

const elicitation = { method: "elicitation/create", params: { message: "Who?", requestedSchema: { type: "object" } } }
const makeAcceptResult = (name) => ({ action: "accept", content: { name } })

describe.each(testedVersions)("a call on %s", (version) => {
  defineTest("is lossless in both directions", function* () {
    const { client, takeMessage, sendMessage, sendRaw } = yield* connectToScriptedServer(version)
    const _meta = { "com.example/k": 1, progressToken: "caller-token", [getMetaKey("protocolVersion")]: "1999-01-01" }
    const call = yield* forkEffect(client.request("x/custom", { n: 9007199254740993n, "x-new": 1, _meta }))
    const request = yield* takeMessage
    expect(request.frame).toContain('"n":9007199254740993,"x-new":1')
    expect(request.params._meta).toMatchObject({ "com.example/k": 1 })
    expect(request.frame).not.toMatch(/caller-token|1999/)
    yield* sendRaw(`{"jsonrpc":"2.0","id":${request.id},"result":{"n":9007199254740993,"_meta":{"a/b":null}}}`)
    expect(yield* Fiber.join(call)).toEqual({ n: 9007199254740993n, _meta: { "a/b": null } })

    const failingCall = yield* forkEffect(Effect.flip(client.request("x/custom")))
    const error = { code: 4711, message: "As sent", data: { why: [1] } }
    yield* sendMessage({ id: (yield* takeMessage).id, error })
    expect(yield* Fiber.join(failingCall)).toMatchObject({
      reason: { _tag: "Peer", error },
      code: 4711,
      data: error.data
    })
  })

  defineTest("times out without progress, and is cancelled", function* () {
    const { client, takeMessage } = yield* connectToScriptedServer(version)
    const call = yield* forkEffect(Effect.flip(client.callTool("slow")))
    const { id } = yield* takeMessage
    yield* advanceClock("59 seconds")
    expect(call.pollUnsafe()).toBeUndefined()
    yield* advanceClock("2 seconds")
    expect(yield* Fiber.join(call)).toMatchObject({ reason: { _tag: "Timeout" }, outcome: "unknown" })
    expect(yield* takeMessage).toMatchObject({ method: "notifications/cancelled", params: { requestId: id } })
  })

  defineTest("resets timeout on progress, and fails at totalTimeout", function* () {
    const { client, takeMessage, sendMessage } = yield* connectToScriptedServer(version, {
      timeout: "2 seconds",
      totalTimeout: "10 seconds"
    })
    const call = yield* forkEffect(Effect.flip(client.callTool("slow")))
    const { progressToken } = (yield* takeMessage).params._meta
    for (let progress = 1; progress <= 10; progress++) {
      expect(call.pollUnsafe()).toBeUndefined()
      yield* sendMessage({ method: "notifications/progress", params: { progressToken, progress } })
      yield* advanceClock(1050)
    }
    expect((yield* Fiber.join(call)).message).toContain("totalTimeout (10000 ms)")
  })

  defineTest("invokes onProgress and onLog in order, before it returns", function* () {
    const { client, takeMessage, sendMessage } = yield* connectToScriptedServer(version)
    const events = []
    const recordAfterDelay = (value) => Effect.map(Effect.sleep(10), () => events.push(value))
    const options = {
      onProgress: (progressUpdate) => recordAfterDelay(progressUpdate.progress),
      onLog: (log) => recordAfterDelay(log.data),
      logLevel: "warning"
    }
    const call = yield* forkEffect(Effect.map(client.callTool("any", {}, options), () => events.push("result")))
    let request = yield* takeMessage
    if (version === LEGACY_VERSION) {
      expect(request).toMatchObject({ method: "logging/setLevel", params: { level: "warning" } })
      yield* request.respond({})
      request = yield* takeMessage
    } else expect(request.params._meta[getMetaKey("logLevel")]).toBe("warning")
    const { progressToken } = request.params._meta
    yield* sendMessage({ method: "notifications/progress", params: { progressToken, progress: 1 } })
    yield* sendMessage({ method: "notifications/message", params: { level: "info", data: "info message" } })
    yield* sendMessage({ method: "notifications/message", params: { level: "error", data: "error message" } })
    yield* sendMessage({ method: "notifications/progress", params: { progressToken: "other", progress: 2 } })
    yield* request.respond(makeTextResult("ok"))
    yield* advanceClock(100)
    yield* Fiber.join(call)
    expect(events).toEqual([1, "error message", "result"])
  })

  defineTest("does not time out while it waits for a slow input response", function* () {
    const acceptAfterDelay = () => Effect.as(Effect.sleep("30 seconds"), makeAcceptResult("Ada"))
    const { client, takeMessage, sendMessage } = yield* connectToScriptedServer(version, {
      elicit: acceptAfterDelay,
      timeout: "1 second"
    })
    const call = yield* forkEffect(client.callTool("greet"))
    const firstRequest = yield* takeMessage
    yield* version === LEGACY_VERSION
      ? sendMessage({ id: "q", ...elicitation })
      : firstRequest.respond({
          resultType: "input_required",
          inputRequests: { who: elicitation },
          requestState: "encrypted"
        })
    yield* advanceClock("30 seconds")
    const secondRequest = yield* takeMessage
    expect(secondRequest).toMatchObject(
      version === LEGACY_VERSION
        ? { id: "q", result: makeAcceptResult("Ada") }
        : { params: { inputResponses: { who: makeAcceptResult("Ada") }, requestState: "encrypted" } }
    )
    yield* (version === LEGACY_VERSION ? firstRequest : secondRequest).respond(makeTextResult("done"))
    expect(getContentText(yield* Fiber.join(call))).toBe("done")
  })

  defineTest("sends traceparent only when the caller has a span", function* () {
    const { client, takeMessage } = yield* connectToScriptedServer(version)
    yield* forkEffect(client.callTool("plain"))
    expect((yield* takeMessage).params._meta).not.toHaveProperty("traceparent")
    const parent = yield* Effect.makeSpan("parent")
    yield* forkEffect(Effect.withParentSpan(client.callTool("traced"), parent))
    const [, traceId, spanId] = /^00-([\da-f]{32})-([\da-f]{16})-01$/.exec(
      (yield* takeMessage).params._meta.traceparent
    )
    expect([traceId, spanId === parent.spanId]).toEqual([parent.traceId, false])
  })

  defineTest("matches responses by id in any order, despite malformed frames and interruptions", function* () {
    const { client, takeMessage, sendRaw } = yield* connectToScriptedServer(version)
    const malformedFrames = ["{", "null", "[]", '{"jsonrpc":"2.0","id":-1,"result":{}}']
    yield* Effect.gen(function* () {
      const calls = yield* Effect.forEach(Array(60).keys(), (tag) => forkEffect(client.callTool(String(tag))))
      for (const request of yield* Random.shuffle(yield* Effect.replicateEffect(takeMessage, calls.length))) {
        const call = calls[request.params.name]
        const isInterrupted = (yield* Random.next) < 0.2
        if (isInterrupted) yield* Fiber.interrupt(call)
        if ((yield* Random.next) < 0.2) yield* sendRaw(yield* Random.choice(malformedFrames))
        yield* request.respond(makeTextResult(request.params.name))
        yield* request.respond(makeTextResult("again"))
        if (!isInterrupted) expect(getContentText(yield* Fiber.join(call))).toBe(request.params.name)
      }
    }).pipe(Random.withSeed("replies"), Effect.provideService(References.MinimumLogLevel, "Error"))
    expect(yield* client.status).toMatchObject([{ inFlight: 0 }])
  })
})

describe("a server-to-client request on a shared connection", () => {
  const withInputResponse = (name) => ({ onQuestion: () => Effect.succeed(makeAcceptResult(name)) })

  defineTest("is routed to the only call in flight, even during a list request", function* () {
    const { client, takeMessage, sendMessage, takePendingMessages } = yield* connectToScriptedServer(LEGACY_VERSION, {
      elicit: () => Effect.succeed(makeAcceptResult("client"))
    })
    yield* forkEffect(client.callTool("a", {}, withInputResponse("a")))
    yield* forkEffect(client.listTools())
    yield* takePendingMessages
    yield* sendMessage({ id: 1, ...elicitation })
    expect((yield* takeMessage).result).toEqual(makeAcceptResult("a"))
  })

  defineTest("is not matched to a call that was interrupted at any scheduler yield", function* () {
    const { client, takeMessage, sendMessage, takePendingMessages } = yield* connectToScriptedServer(LEGACY_VERSION)
    for (let maxOps = 3; maxOps <= 12; maxOps++) {
      for (let yieldCount = 0; yieldCount <= 6; yieldCount++) {
        const call = client.callTool("interrupted", {}, withInputResponse("interrupted"))
        const fiber = yield* forkEffect(Effect.provideService(call, References.MaxOpsBeforeYield, maxOps))
        for (let index = 0; index < yieldCount; index++) yield* Effect.yieldNow
        yield* Fiber.interrupt(fiber)
      }
    }
    yield* forkEffect(client.callTool("a", {}, withInputResponse("a")))
    yield* takePendingMessages
    yield* sendMessage({ id: 1, ...elicitation })
    expect(yield* takeMessage).toMatchObject({ result: makeAcceptResult("a") })
  })

  defineTest("is rejected when two calls are in flight", function* () {
    const { client, takeMessage, sendMessage, takePendingMessages } = yield* connectToScriptedServer(LEGACY_VERSION)
    yield* forkEffect(client.callTool("a", {}, withInputResponse("a")))
    yield* forkEffect(client.callTool("b", {}, withInputResponse("b")))
    yield* takePendingMessages
    yield* sendMessage({ id: 1, ...elicitation })
    expect((yield* takeMessage).error.message).toContain("`isolate`")
  })

  defineTest("receives an error response if it has no handler, or the handler throws", function* () {
    const { takeMessage, sendMessage } = yield* connectToScriptedServer(LEGACY_VERSION, {
      roots: () => Effect.die(new Error("private detail"))
    })
    const sendAndReceive = (message) => Effect.andThen(sendMessage({ id: 1, ...message }), takeMessage)
    expect((yield* sendAndReceive({ method: "ping" })).result).toEqual({})
    expect((yield* sendAndReceive(elicitation)).error.code).toBe(-32601)
    expect((yield* sendAndReceive({ ...elicitation, params: {} })).error.code).toBe(-32602)
    expect((yield* sendAndReceive({ method: "roots/list" })).error).toEqual({
      code: -32603,
      message: "The handler for roots/list failed"
    })
  })

  defineTest("is rejected without calling the handler if it needs an undeclared capability", function* () {
    const failIfCalled = () => Effect.die(new Error("Must not run"))
    const { takeMessage, sendMessage } = yield* connectToScriptedServer(LEGACY_VERSION, {
      elicit: failIfCalled,
      sample: failIfCalled
    })
    const makeSamplingRequest = (fields) => ({
      method: "sampling/createMessage",
      params: { messages: [], maxTokens: 1, ...fields }
    })
    for (const message of [
      { ...elicitation, params: { mode: "url", message: "Go", url: "https://example.com", elicitationId: "e" } },
      makeSamplingRequest({ tools: [] }),
      makeSamplingRequest({ toolChoice: { mode: "auto" } })
    ]) {
      yield* sendMessage({ id: 1, ...message })
      expect((yield* takeMessage).error).toMatchObject({
        code: -32602,
        message: expect.stringContaining("not declared")
      })
    }
  })

  defineTest("with related-task metadata receives a response with the same metadata", function* () {
    const { takeMessage, sendMessage } = yield* connectToScriptedServer(LEGACY_VERSION, {
      elicit: () => Effect.succeed(makeAcceptResult("Ada"))
    })
    const _meta = { [getMetaKey("related-task")]: { taskId: "t" } }
    yield* sendMessage({ id: 1, ...elicitation, params: { ...elicitation.params, _meta } })
    expect((yield* takeMessage).result).toEqual({ ...makeAcceptResult("Ada"), _meta })
  })

  defineTest("receives an error response if the content violates requestedSchema", function* () {
    const { takeMessage, sendMessage } = yield* connectToScriptedServer(LEGACY_VERSION, {
      elicit: () => Effect.succeed(makeAcceptResult(7))
    })
    const requestedSchema = { type: "object", properties: { name: { type: "string" } } }
    yield* sendMessage({ id: 1, ...elicitation, params: { message: "Who?", requestedSchema } })
    expect((yield* takeMessage).error.message).toMatch(/Invalid response.*name.*string/)
  })

  for (const uri of ["/home/ada", "https://example.com", "file:///project/../etc", "file:///project/%2E%2e"]) {
    defineTest(`for roots receives an error response if a root is ${uri}`, function* () {
      const { takeMessage, sendMessage } = yield* connectToScriptedServer(LEGACY_VERSION, {
        roots: () => Effect.succeed([{ uri }])
      })
      yield* sendMessage({ id: 1, method: "roots/list" })
      expect((yield* takeMessage).error.message).toContain("file://")
    })
  }

  defineTest(
    "from a stateless server is ignored, and rootsChanged sends nothing without the roots capability",
    function* () {
      const statelessServer = yield* connectToScriptedServer(MODERN_VERSION)
      yield* statelessServer.sendMessage({ id: 1, method: "ping" })
      const serverWithoutRoots = yield* connectToScriptedServer(LEGACY_VERSION)
      yield* serverWithoutRoots.client.rootsChanged
      expect([
        ...(yield* statelessServer.takePendingMessages),
        ...(yield* serverWithoutRoots.takePendingMessages)
      ]).toEqual([])
    }
  )

  defineTest("is interrupted when the server cancels it, or its call ends", function* () {
    let interruptedCount = 0
    const waitForInterruption = () => Effect.onInterrupt(Effect.never, () => Effect.sync(() => interruptedCount++))
    const { client, sendMessage, takePendingMessages } = yield* connectToScriptedServer(LEGACY_VERSION, {
      elicit: waitForInterruption
    })
    const call = yield* forkEffect(client.callTool("a"))
    yield* Effect.all([
      takePendingMessages,
      sendMessage({ id: 1, ...elicitation }),
      sendMessage({ id: 2, ...elicitation })
    ])
    yield* Effect.all([sendMessage({ method: "notifications/cancelled", params: { requestId: 1 } }), yieldToFibers])
    expect(interruptedCount).toBe(1)
    yield* Effect.all([Fiber.interrupt(call), yieldToFibers])
    expect(interruptedCount).toBe(2)
  })
})

describe("input_required", () => {
  const inputRequiredResult = {
    resultType: "input_required",
    inputRequests: { who: elicitation },
    requestState: "s",
    "x-new": 1
  }

  defineTest("is returned unchanged with inputRequired: return, using the call's capabilities", function* () {
    const { client, takeMessage } = yield* connectToScriptedServer(MODERN_VERSION)
    const params = { name: "a", requestState: "earlier", inputResponses: { k: {} } }
    const call = yield* forkEffect(
      client.request("tools/call", params, { inputRequired: "return", capabilities: { roots: {} } })
    )
    const request = yield* takeMessage
    expect(request.params).toMatchObject(params)
    expect(request.params._meta[getMetaKey("clientCapabilities")]).toEqual({ roots: {} })
    yield* request.respond(inputRequiredResult)
    expect(yield* Fiber.join(call)).toEqual(inputRequiredResult)
  })

  defineTest("fails the call with the error of onQuestion", function* () {
    const { client, takeMessage } = yield* connectToScriptedServer(MODERN_VERSION)
    const error = McpError.missingCapability({ elicitation: {} }, "Cannot elicit")
    const call = yield* forkEffect(Effect.flip(client.callTool("a", {}, { onQuestion: () => Effect.fail(error) })))
    yield* (yield* takeMessage).respond(inputRequiredResult)
    expect((yield* Fiber.join(call)).reason).toEqual({ _tag: "Unanswered", error })
  })

  defineTest("fails the call after 100 round trips", function* () {
    const { client, takeMessage } = yield* connectToScriptedServer(MODERN_VERSION, {
      elicit: () => Effect.succeed(makeAcceptResult("Ada"))
    })
    yield* forkEffect(Effect.forever(Effect.flatMap(takeMessage, (request) => request.respond(inputRequiredResult))))
    expect((yield* Effect.flip(client.callTool("a"))).message).toContain("more than 100 round trips")
  })
})

describe("a task", () => {
  const taskId = crypto.randomUUID()
  const makeTask = (status, fields) => ({
    taskId,
    status,
    createdAt: "",
    lastUpdatedAt: "",
    ttlMs: null,
    pollIntervalMs: 5000,
    ...fields
  })

  const startTask = Effect.fnUntraced(function* () {
    const server = yield* connectToScriptedServer(MODERN_VERSION, {
      elicit: () => Effect.succeed(makeAcceptResult("Ada")),
      timeout: "1 second"
    })
    const taskCreated = yield* Deferred.make()
    const call = yield* forkEffect(
      server.client.callTool("long", {}, { onTask: (createdTask) => Deferred.succeed(taskCreated, createdTask) })
    )
    const request = yield* server.takeMessage
    expect(request.params._meta[getMetaKey("clientCapabilities")].extensions).toEqual({ [getMetaKey("tasks")]: {} })
    yield* request.respond({ resultType: "task", ...makeTask("working") })
    expect(yield* Deferred.await(taskCreated)).toMatchObject({ taskId })
    const respondToPoll = Effect.fnUntraced(function* (state) {
      yield* advanceClock(4900)
      expect(yield* server.takePendingMessages).toEqual([])
      yield* advanceClock(100)
      const pollRequest = yield* server.takeMessage
      expect(pollRequest).toMatchObject({ method: "tasks/get", params: { taskId } })
      yield* pollRequest.respond(state)
    })
    return { ...server, call, respondToPoll }
  })

  defineTest("is polled until it completes, and each input request receives one response", function* () {
    const { call, takeMessage, respondToPoll } = yield* startTask()
    const inputRequiredTask = makeTask("input_required", { inputRequests: { who: elicitation } })
    yield* respondToPoll(inputRequiredTask)
    const updateRequest = yield* takeMessage
    expect(updateRequest).toMatchObject({
      method: "tasks/update",
      params: { inputResponses: { who: makeAcceptResult("Ada") } }
    })
    yield* updateRequest.respond({})
    yield* (yield* takeMessage).respond(inputRequiredTask)
    yield* respondToPoll(makeTask("completed", { result: makeTextResult("done") }))
    expect(getContentText(yield* Fiber.join(call))).toBe("done")
  })

  for (const [state, reason] of [
    [makeTask("failed", { error: { code: 7, message: "Task failed" } }), "Peer"],
    [makeTask("cancelled"), "TaskCancelled"],
    [makeTask("completed"), "InvalidResponse"]
  ]) {
    defineTest(`that is ${state.status} without a result fails as ${reason}`, function* () {
      const { call, respondToPoll } = yield* startTask()
      yield* respondToPoll(state)
      expect((yield* Effect.flip(Fiber.join(call))).reason._tag).toBe(reason)
    })
  }

  defineTest("is cancelled by interruption", function* () {
    const { call, takeMessage } = yield* startTask()
    const interruption = yield* forkEffect(Fiber.interrupt(call))
    const cancelRequest = yield* takeMessage
    expect(cancelRequest).toMatchObject({ method: "tasks/cancel", params: { taskId } })
    yield* cancelRequest.respond({})
    yield* Fiber.join(interruption)
  })
})

defineTest("the circuit breaker opens, probes and closes as a reference model predicts", function* () {
  const breaker = { threshold: 2, recovery: Schedule.exponential("10 seconds") }
  const { client, takePendingMessages } = yield* connectToScriptedServer(LEGACY_VERSION, {
    breaker,
    retry: false,
    timeout: 100
  })
  const model = { failures: 0, openMs: 0, until: undefined }
  const states = new Set()
  yield* Effect.gen(function* () {
    for (let step = 0, now = 0; step < 80; step++) {
      const delayMs = yield* Random.choice([0, 0, 7000, 31_000])
      yield* advanceClock(delayMs)
      now += delayMs
      const state = model.until === undefined ? "closed" : now >= model.until ? "half-open" : "open"
      states.add(state)
      expect((yield* client.status)[0].breaker).toBe(state)

      const call = yield* forkEffect(Effect.result(client.ping()))
      const ping = (yield* takePendingMessages).find(({ method }) => method === "ping")
      expect(ping === undefined).toBe(state === "open")
      if (ping !== undefined && (yield* Random.nextBoolean)) {
        yield* ping.respond({})
        Object.assign(model, { failures: 0, openMs: 0, until: undefined })
      } else if (ping !== undefined) {
        yield* advanceClock(200)
        now += 200
        if (++model.failures >= 2) model.until = now + (model.openMs = model.openMs * 2 || 10_000)
      }
      yield* Fiber.join(call)
    }
  }).pipe(Random.withSeed("breaker"))
  expect(states.size).toBe(3)
})
