/** Tasks of a backend on the official SDK, which uses what the tasks extension permits and Narrows' server does not. */
import { randomUUID } from "node:crypto"
import { once } from "node:events"
import { createServer } from "node:http"
import { toNodeHandler } from "@modelcontextprotocol/node"
import { createMcpHandler, ProtocolError, Server } from "@modelcontextprotocol/server"
import { Effect, Layer, Schema } from "effect"
import { Sampler, Store } from "narrows-mcp"
import { connect, createRouter } from "narrows-mcp/promise"
import { describe, expect, it, onTestFinished, vi } from "vitest"
import { z } from "zod"
import { connectClient } from "../accounts/support.ts"
import { apiKeys, createAdminClient } from "../approvals/support.ts"
import { advanceDate } from "../oidc/support.ts"
import { hasRedis, startRedis } from "../support/redis.ts"
import { connectTaskClient, createDirectory, waitUntil } from "./support.ts"

vi.setConfig({ testTimeout: 60_000 })

const COMPLETED = { status: "completed", result: { content: [{ type: "text", text: "paid" }] } }

/** Starts a replica whose tasks are in its own memory. It acknowledges updates and cancellations, and changes no task. */
const startBackend = async (initialState = {}, generateId: (taskCount: number) => string = () => randomUUID()) => {
  const tasks = new Map<string, any>()
  const methods: Array<string> = []
  const getTask = (taskId: string) => {
    if (!tasks.has(taskId)) throw new ProtocolError(-32602, "No such task")
    return tasks.get(taskId)
  }
  const handler = createMcpHandler(() => {
    const capabilities = { tools: {}, extensions: { "io.modelcontextprotocol/tasks": {} } }
    const server: any = new Server({ name: "payments", version: "1" }, { capabilities })
    server.setRequestHandler("tools/list", () => ({ tools: [{ name: "pay", inputSchema: { type: "object" } }] }))
    server.setRequestHandler("tools/call", () => {
      const [taskId, createdAt] = [generateId(tasks.size), new Date().toISOString()]
      const task = { taskId, status: "working", createdAt, lastUpdatedAt: createdAt, ttlMs: null, ...initialState }
      tasks.set(taskId, task)
      return { ...task, resultType: "task" }
    })
    for (const method of ["tasks/get", "tasks/update", "tasks/cancel"])
      server.setRequestHandler(method, { params: z.object({ taskId: z.string() }) }, ({ taskId }: any) => {
        methods.push(method)
        const task = getTask(taskId)
        return method === "tasks/get" ? task : {}
      })
    return server
  })
  const handleRequest = toNodeHandler(handler)
  const state = { isDown: false }
  const server = createServer((request, response) => {
    if (!state.isDown) return void handleRequest(request, response)
    response.writeHead(503).end()
  }).listen(0, "127.0.0.1")
  await once(server, "listening")
  onTestFinished(() => server.close().closeAllConnections())
  return Object.assign(state, {
    url: `http://127.0.0.1:${(server.address() as any).port}/mcp`,
    tasks,
    methods,
    updateTasks: (change: object) => tasks.forEach((task) => Object.assign(task, change))
  })
}

const startRouter = async (entry: object, config = {}, options = {}) => {
  const mcpServers = { shop: { timeouts: { warmUp: "20s" }, ...entry } }
  const auth = { apiKeys: { alice: { key: "alice-key" }, bob: { key: "bob-key" } } }
  const router = createRouter({ auth, mcpServers, store: { directory: createDirectory() }, ...config } as any, {
    shutdownTimeout: 100,
    retry: { times: 0 },
    breaker: false,
    ...options
  })
  onTestFinished(router.close)
  const { url } = await router.listen({ port: 0 })
  return { url, ...connectTaskClient(url, { authorization: "Bearer alice-key" }) }
}

it("keeps the result of a task that completed before its cancellation", async () => {
  const backend = await startBackend()
  const { getTask, sendRequest, startTask } = await startRouter({ url: backend.url })
  const taskId = await startTask("shop__pay")
  backend.updateTasks(COMPLETED)
  await sendRequest("tasks/cancel", { taskId })
  expect(await getTask(taskId)).toMatchObject(COMPLETED)
})

it.each([COMPLETED, { status: "cancelled" }])(
  "follows a task that is $status after its cancellation",
  async (state) => {
    const backend = await startBackend()
    const { getTask, sendRequest, startTask } = await startRouter({ url: backend.url })
    const taskId = await startTask("shop__pay")
    await sendRequest("tasks/cancel", { taskId })
    expect(backend.methods).toContain("tasks/cancel")
    expect(await getTask(taskId)).toMatchObject({ status: "working" })
    backend.updateTasks(state)
    expect(await getTask(taskId)).toMatchObject(state)
  }
)

it.each([
  [7_200_000, 7_200_000],
  [null, 86_400_000]
])("follows a TTL that the backend extends to %s, up to durableTaskTtl", async (ttlMs, expectedTtlMs) => {
  const backend = await startBackend({ ttlMs: 60_000 })
  const options = { durableTaskTtl: 86_400_000, maxDurableTasks: 10 }
  const { getTask, startTask } = await startRouter({ url: backend.url }, {}, options)
  const taskId = await startTask("shop__pay")
  backend.updateTasks({ ttlMs })
  expect(await getTask(taskId)).toMatchObject({ status: "working", ttlMs: expectedTtlMs })
  advanceDate(3_600_000)
  backend.updateTasks(COMPLETED)
  expect(await getTask(taskId)).toMatchObject(COMPLETED)
  // The task still fills its caller's share.
  expect(await startTask("shop__pay")).not.toMatch(/^relayed-/)
})

it("repairs a task's result like the result of a call", async () => {
  const backend = await startBackend()
  const { getTask, startTask } = await startRouter({ url: backend.url })
  const taskId = await startTask("shop__pay")
  backend.updateTasks({ ...COMPLETED, result: { ...COMPLETED.result, isError: null, structuredContent: { id: 1 } } })
  const { result } = await getTask(taskId)
  expect(result).toEqual({ ...COMPLETED.result, structuredContent: { id: 1 }, resultType: "complete" })
})

it("samples once for an input request that the backend still lists after the update", async () => {
  const backend = await startBackend()
  const sample = vi.fn(() => ({ role: "assistant", content: { type: "text", text: "" }, model: "local" }) as const)
  const { getTask, startTask } = await startRouter(
    { url: backend.url, sampling: "chat" },
    { chat: { baseUrl: backend.url, model: "m" } },
    { layer: Layer.succeed(Sampler, { sample: () => Effect.sync(sample) }) }
  )
  const taskId = await startTask("shop__pay")
  const request = { method: "sampling/createMessage", params: { messages: [], maxTokens: 1 } }
  for (const [index, inputRequests] of [{ a: request }, { a: request, b: request }].entries()) {
    backend.updateTasks({ status: "input_required", inputRequests })
    for (let pollCount = 0; pollCount < 3; pollCount++) {
      // A server can report the current time as `createdAt`.
      backend.updateTasks({ createdAt: new Date(pollCount).toISOString() })
      expect(await getTask(taskId)).toMatchObject({ status: "working" })
    }
    expect(sample).toHaveBeenCalledTimes(index + 1)
  }
})

it.skipIf(!hasRedis)("cancels an expired task although the store is down", async () => {
  const [backend, redis] = [await startBackend(), await startRedis()]
  onTestFinished(() => redis.stop())
  const config = { name: "gateway", redis: redis.url, store: undefined }
  const { startTask } = await startRouter({ url: backend.url }, config, { durableTaskTtl: 1000 })
  expect(await startTask("shop__pay")).toMatch(/^keyless-/)
  await redis.stop()
  await waitUntil(() => expect(backend.methods).toContain("tasks/cancel"))
})

it("reports that an approved call started a task when the call is repeated", async () => {
  const config = { auth: { apiKeys }, approvals: [{ tools: ["shop__pay"], approver: "admin" }] }
  const { url } = await startRouter({ url: (await startBackend()).url }, config)
  const { sendRequest, startTask } = connectTaskClient(url, { authorization: "Bearer bob-key" })
  const { decideRequest, waitForRequest } = createAdminClient(url)
  await Promise.all([startTask("shop__pay"), waitForRequest().then((id) => decideRequest(id))])
  const { content } = await sendRequest("tools/call", { name: "shop__pay", arguments: {} })
  expect(content[0].text).toMatch(/^The tool did not run again.* That call started a task$/)
})

const startReplicas = async () => {
  const replicas = [await startBackend({ pollIntervalMs: 50 }), await startBackend({ pollIntervalMs: 50 })]
  const stopOwner = async () => {
    const owner = await waitUntil(() => replicas.find(({ tasks }) => tasks.size > 0) ?? expect.unreachable())
    owner.isDown = true
    owner.updateTasks(COMPLETED)
    const other = replicas.find((replica) => replica !== owner)!
    await waitUntil(() => expect(other.methods).toContain("tasks/get"))
    return owner
  }
  return { urls: replicas.map(({ url }) => url), stopOwner }
}

it("keeps a task while its replica is down and another replica does not know it", async () => {
  const { urls, stopOwner } = await startReplicas()
  const { getTask, sendRequest, startTask, waitForTask } = await startRouter({ urls })
  const taskId = await startTask("shop__pay")
  const owner = await stopOwner()
  expect(await getTask(taskId)).toMatchObject({ status: "working" })
  expect(await sendRequest("tasks/cancel", { taskId })).not.toMatchObject({ error: { code: -32602 } })
  owner.isDown = false
  await waitForTask(taskId, COMPLETED)
})

it.each(["a legacy caller of the router", "the client"])("waits for that replica in a call of %s", async (caller) => {
  const { urls, stopOwner } = await startReplicas()
  const callTool = async () => {
    if (caller === "the client") {
      const client = await connect({ urls })
      onTestFinished(() => client.close())
      return client.callTool("pay")
    }
    const { client } = await connectClient((await startRouter({ urls })).url, "alice-key", { version: "v1" })
    return client.callTool({ name: "shop__pay" })
  }
  const response = callTool().catch(String)
  const owner = await stopOwner()
  owner.isDown = false
  expect(await response).toMatchObject(COMPLETED.result)
})

describe("a backend that numbers its tasks", () => {
  const LOST = { status: "failed", error: { data: { outcome: "unknown" } } }
  const startNumberingBackend = (state = {}) => startBackend(state, (taskCount) => `${taskCount + 1}`)
  const startBobsTask = (url: string) =>
    connectTaskClient(url, { authorization: "Bearer bob-key" }).startTask("shop__pay")

  it.each(["tasks/get", "tasks/update", "tasks/cancel"])(
    "%s of a task from before a restart does not reach another caller's task",
    async (method) => {
      const backend = await startNumberingBackend({ pollIntervalMs: 30_000 })
      const { getTask, sendRequest, startTask, url } = await startRouter({ url: backend.url })
      const taskId = await startTask("shop__pay")
      backend.tasks.clear()
      const bobsTaskId = await startBobsTask(url)
      backend.updateTasks(COMPLETED)
      expect(await sendRequest(method, { taskId, inputResponses: {} })).not.toHaveProperty("result")
      expect(new Set(backend.methods)).toEqual(new Set(["tasks/get"]))
      expect(await getTask(taskId)).toMatchObject(LOST)
      expect(await connectTaskClient(url, { authorization: "Bearer bob-key" }).getTask(bobsTaskId)).toMatchObject(
        COMPLETED
      )
    }
  )

  it("serves a task whose stored record has no createdAt", async () => {
    const backend = await startNumberingBackend({ pollIntervalMs: 30_000 })
    const store = { directory: createDirectory() }
    const { getTask, startTask } = await startRouter({ url: backend.url }, { name: "gateway", store })
    const taskId = await startTask("shop__pay")
    const updatedRecord = await Effect.gen(function* () {
      const { collection } = yield* Store.Store
      const records = yield* collection({ name: "relayed-tasks", schema: Schema.Any, maxRecords: 10 })
      return yield* records.update(taskId, (record) => ({
        ...record,
        backendTask: { ...record.backendTask, createdAt: undefined }
      }))
    }).pipe(Effect.provide(Store.layer(store, "gateway")), Effect.runPromise)
    expect(updatedRecord).toBeDefined()
    backend.updateTasks(COMPLETED)
    expect(await getTask(taskId)).toMatchObject(COMPLETED)
  })

  it("receives the update and the cancellation of its own task", async () => {
    const backend = await startNumberingBackend()
    const { sendRequest, startTask } = await startRouter({ url: backend.url })
    const taskId = await startTask("shop__pay")
    for (const method of ["tasks/update", "tasks/cancel"]) {
      await sendRequest(method, { taskId, inputResponses: {} })
      expect(backend.methods).toContain(method)
    }
  })

  it.each(["a legacy caller of the router", "the client"])(
    "fails a waiting call of %s at a restart",
    async (caller) => {
      const backend = await startNumberingBackend({ pollIntervalMs: 50 })
      const callTool = async () => {
        if (caller === "the client") {
          const client = await connect({ url: backend.url })
          onTestFinished(() => client.close())
          return client.callTool("pay")
        }
        const { client } = await connectClient((await startRouter({ url: backend.url })).url, "alice-key", {
          version: "v1"
        })
        return client.callTool({ name: "shop__pay" })
      }
      const response = callTool().catch(String)
      await waitUntil(() => expect(backend.methods).toContain("tasks/get"))
      backend.updateTasks({ ...COMPLETED, createdAt: new Date(Date.now() + 1000).toISOString() })
      expect(await response).toMatch(/has another task with the id "1"/)
      expect(backend.methods).not.toContain("tasks/cancel")
    }
  )

  it("does not serve another replica's task with the same id during an outage", async () => {
    const replicas = [await startNumberingBackend(), await startNumberingBackend()]
    const { getTask, sendRequest, startTask, waitForTask } = await startRouter({ urls: replicas.map(({ url }) => url) })
    const taskId = await startTask("shop__pay")
    const [owner, other] = replicas.toSorted((a, b) => b.tasks.size - a.tasks.size)
    other!.tasks.set("1", { ...owner!.tasks.get("1"), ...COMPLETED })
    owner!.isDown = true
    expect(await getTask(taskId)).toMatchObject({ status: "working" })
    await sendRequest("tasks/cancel", { taskId })
    expect(other!.methods).toEqual([])
    owner!.isDown = false
    owner!.updateTasks({ status: "cancelled" })
    await waitForTask(taskId, { status: "cancelled" })
  })

  it.each([
    ["2027-01-01T11:00:00.250999+01:00", COMPLETED],
    ["2027-01-01T10:00:00Z", COMPLETED],
    ["2027-01-01T10:00:01.000Z", COMPLETED],
    ["2027-01-01T10:00:00.251Z", COMPLETED],
    ["2027-01-01T10:00:00.300Z", LOST],
    ["2027-01-01T10:00:02Z", LOST]
  ])("compares the creation time 10:00:00.250Z with %s at the lower precision", async (createdAt, expected) => {
    const backend = await startNumberingBackend({ createdAt: "2027-01-01T10:00:00.250Z" })
    const { getTask, startTask } = await startRouter({ url: backend.url })
    const taskId = await startTask("shop__pay")
    backend.updateTasks({ ...COMPLETED, createdAt })
    expect(await getTask(taskId)).toMatchObject(expected)
  })
})

it("identifies a task by a random UUID alone, although its createdAt changes", async () => {
  const backend = await startBackend()
  const { getTask, startTask } = await startRouter({ url: backend.url })
  const taskId = await startTask("shop__pay")
  backend.updateTasks({ ...COMPLETED, createdAt: "2026-01-01T00:00:00Z" })
  expect(await getTask(taskId)).toMatchObject(COMPLETED)
})
