/** The kinds of call. Each call has a unique token, and throws if a received message lacks that token. */
import assert from "node:assert/strict"
import { setTimeout as sleep } from "node:timers/promises"
import { type MessageHandler, type Peer, RpcError } from "./wire.ts"
import { ADMIN_KEY, type Backend, BACKENDS, FIXED_SCOPE } from "./cluster.ts"

export interface Call {
  readonly peer: Peer
  readonly backend: Backend
  readonly token: string
  /** Whether a failover of Redis has overlapped this call. */
  readonly isInFailover: () => boolean
}

const TOOLS = ["echo", "count", "elicit", "hang", "job", "large", "scoped", "approved", "state"]
const allTools = [...BACKENDS.flatMap((backend) => TOOLS.map((tool) => `${backend}__${tool}`)), "read_result"]

const callTool = ({ backend, peer, token }: Call, tool: string, extraParams?: object, onMessage?: MessageHandler) =>
  peer.sendRequest("tools/call", { name: `${backend}__${tool}`, arguments: { token }, ...extraParams }, onMessage)

const assertOwnText = (text: unknown, { backend, token }: Call) => assert.equal(text, `${backend} ${token}`)

const assertOwnResult = (result: any, call: Call) => assertOwnText(result?.content?.[0]?.text ?? result, call)

/** Every call uses the same progress token, so only `message` identifies the call that a notification belongs to. */
const withProgress = { _meta: { progressToken: 1 } }

const getProgressStep = ({ params }: any, { token }: Call): number => {
  assert.deepEqual([params.progressToken, params.message], [1, token])
  return params.progress
}

const makeInputResponse = ({ params }: any, { token }: Call) => {
  assert.equal(params.message, token)
  return { action: "accept", content: { token } }
}

const callRouterTool = ({ peer }: Call, name: string, args: object) =>
  peer.sendRequest("tools/call", { name, arguments: args })

/** Asserts that the routers reject `tool` as unknown. */
const assertHidden = (call: Call, tool: string) =>
  callTool(call, tool).then(
    (result) => assert.fail(`${tool} ran: ${JSON.stringify(result)}`),
    (error) => assert.ok(/unknown tool/i.test(error.message), error)
  )

/** Approves the request that has the token of `call`, unless the call ends first. */
const approveCall = async ({ peer, token }: Call, hasEnded: () => boolean) => {
  while (!hasEnded()) {
    await sleep(100)
    const { approvals } = await peer.requestAdminApi("GET", "/admin/approvals", ADMIN_KEY)
    const request = approvals.find(({ arguments: args }: any) => args.token === token)
    if (request !== undefined) return peer.requestAdminApi("POST", `/admin/approvals/${request.id}/approve`, ADMIN_KEY)
  }
}

export const callKinds = {
  plain: async (call: Call) => assertOwnResult(await callTool(call, "echo"), call),

  progress: async (call: Call) => {
    const steps: Array<number> = []
    assertOwnResult(
      await callTool(call, "count", withProgress, (message) => steps.push(getProgressStep(message, call))),
      call
    )
    assert.deepEqual(steps, [1, 2, 3])
  },

  elicitation: async (call: Call) => {
    const onMessage: MessageHandler = (message) =>
      message.method === "notifications/cancelled" ||
      call.peer.sendMessage({ id: message.id, result: makeInputResponse(message, call) })
    const firstResult = await callTool(call, "elicit", {}, onMessage)
    if (!call.peer.isStateless) return assertOwnResult(firstResult, call)
    const inputResponses = Object.entries(firstResult.inputRequests).map(([key, inputRequest]) => [
      key,
      makeInputResponse(inputRequest, call)
    ])
    const retryParams = { requestState: firstResult.requestState, inputResponses: Object.fromEntries(inputResponses) }
    assertOwnResult(await callTool(call, "elicit", retryParams), call)
  },

  cancellation: async (call: Call) => {
    let [isCancelled, hasEnded] = [false, false]
    // The bus loses a message while a router reconnects, so only a failover justifies a second cancellation.
    const cancelCall = async () => {
      await call.peer.cancelLast()
      while (!(await sleep(1000), hasEnded)) if (call.isInFailover()) await call.peer.cancelLast()
    }
    const result = await callTool(call, "hang", withProgress, (message, dropConnection) => {
      isCancelled = getProgressStep(message, call) === 1
      return call.peer.isStateless ? dropConnection() : cancelCall()
    }).finally(() => (hasEnded = true))
    assert.deepEqual([isCancelled, result], [true, undefined])
  },

  list: async ({ peer }: Call) => {
    const { tools } = await peer.sendRequest("tools/list", {})
    assert.deepEqual(tools.map(({ name }: any) => name).toSorted(), allTools.toSorted())
  },

  resource: async (call: Call) => {
    const uri = `soak://${call.backend}/notes/${call.token}`
    const [content] = (await call.peer.sendRequest("resources/read", { uri })).contents
    assert.equal(content.uri, uri)
    assertOwnText(content.text, call)
  },

  prompt: async (call: Call) => {
    const params = { name: `${call.backend}__greet`, arguments: { token: call.token } }
    assertOwnText((await call.peer.sendRequest("prompts/get", params)).messages[0].content.text, call)
  },

  task: async (call: Call) => {
    let task = await callTool(call, "job")
    if (!call.peer.isStateless || call.backend.endsWith("legacy")) return assertOwnResult(task, call)
    // A router that cannot store a task waits for its result instead.
    if (task.resultType === "complete" && call.isInFailover()) return assertOwnResult(task, call)
    assert.equal(task.resultType, "task")
    for (let pollCount = 0; task.status === "working" && pollCount < 400; pollCount++) {
      await sleep(50)
      task = await call.peer.sendRequest("tasks/get", { taskId: task.taskId })
    }
    if (task.status === "failed") throw new RpcError(task.error)
    assertOwnResult(task.result, call)
  },

  "denied to the group": (call: Call) => assertHidden(call, "restricted"),

  "withheld by the lock": (call: Call) => assertHidden(call, "changed"),

  "fixed argument": async (call: Call) =>
    assertOwnResult(await callTool(call, "scoped"), { ...call, token: call.token + FIXED_SCOPE }),

  approval: async (call: Call) => {
    let hasEnded = false
    const pendingResult = callTool(call, "approved").finally(() => (hasEnded = true))
    const [result, approval] = await Promise.all([
      pendingResult,
      approveCall(call, () => hasEnded).catch((error) => error)
    ])
    assertOwnResult(result, call)
    if (approval instanceof Error) throw approval
    assert.equal(approval?.status, "approved")
  },

  search: async (call: Call) => {
    const name = `${call.backend}__echo`
    const { tools } = (await callRouterTool(call, "find_tools", { query: name, limit: 4 })).structuredContent
    assert.ok(
      tools.some((tool: any) => tool.name === name),
      `find_tools did not return ${name}`
    )
    assertOwnResult(await callRouterTool(call, "call_tool", { name, arguments: { token: call.token } }), call)
  },

  script: async (call: Call) => {
    const code = `const [text] = await Promise.all(["${call.token}", "${call.token}-second"].map(
      (token) => tools.${call.backend}__echo({ token })))
      return text`
    const { content } = await callRouterTool(call, "run_code", { code })
    assertOwnText(content[0].text.split("\n")[0], call)
  },

  "large result": async (call: Call) => {
    const [, handle] = /handle "(\w+)"/.exec((await callTool(call, "large")).content[0].text)!
    const { content } = await callRouterTool(call, "read_result", { handle, offset: 9900 })
    assertOwnText(/^\.+(.*)/.exec(content[0].text)?.[1], call)
  }
}

/** The last request that a client makes before it disconnects without ending its session. */
export const disconnectScenarios = {
  "abandoned elicitation": (call: Call) => callTool(call, "elicit", {}, (_, dropConnection) => dropConnection()),

  "abandoned call": (call: Call) => callTool(call, "count", withProgress, (_, dropConnection) => dropConnection()),

  "abandoned task": (call: Call) => callTool(call, "job"),

  "abandoned subscription": async ({ backend, peer }: Call) => {
    const uri = `soak://${backend}/board`
    if (peer.isStateless) {
      return peer.sendRequest(
        "subscriptions/listen",
        { notifications: { resourceSubscriptions: [uri] } },
        (_, dropConnection) => dropConnection()
      )
    }
    await peer.sendRequest("resources/subscribe", { uri })
    return peer.openAndDropStream()
  }
}

export type Kind = keyof typeof callKinds | keyof typeof disconnectScenarios

/** The relative frequency of each kind, among those that a client's profile has. */
export const weights: Record<keyof typeof callKinds, number> = {
  plain: 720,
  resource: 70,
  prompt: 50,
  progress: 35,
  list: 15,
  elicitation: 15,
  cancellation: 10,
  task: 5,
  "denied to the group": 5,
  "withheld by the lock": 5,
  "fixed argument": 25,
  approval: 3,
  search: 25,
  script: 12,
  "large result": 5
}

/** The profile that a kind of call needs. The others work with every profile, except `list`. */
const requiredProfiles: Partial<Record<Kind, string>> = { "fixed argument": "fixed", search: "search", script: "code" }

export const PROFILES = [undefined, ...Object.values(requiredProfiles)]

export const isAvailable = (kind: Kind, { profile }: Peer) =>
  kind === "list" ? profile === undefined : (requiredProfiles[kind] ?? profile) === profile

/** On a shared legacy connection an input request cannot be matched to its call, so the router rejects it. */
export const isSupported = (kind: Kind, backend: Backend) => backend !== "stdio_legacy" || !kind.endsWith("elicitation")
