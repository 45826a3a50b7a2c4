/**
 * Each optional feature on a request's path, below the plain request that it is compared with. The subjects are `narrows`
 * commands, and Narrows's client generates the load. CPU time includes workers and query processes, so this suite needs
 * Linux. It excludes Redis and the backend.
 */
import assert from "node:assert/strict"
import { EventEmitter, once } from "node:events"
import { mkdirSync, writeFileSync } from "node:fs"
import { join } from "node:path"
import { json } from "node:stream/consumers"
import { connect } from "narrows-mcp/promise"
import { CLIENT, createUserAgent, startIdentityProvider } from "../../test/support/identityProvider.ts"
import { serveJson } from "../../test/support/issuer.ts"
import { createOAuthClient } from "../../test/support/oauthClient.ts"
import { startRedisCluster } from "../../test/support/redis-topologies.ts"
import { startRedis } from "../../test/support/redis.ts"
import { measureHttp, measureStdio } from "../drivers.ts"
import { CLI_PATH, scratchDirectory, startCommand, startRouter, writeJson } from "../gateways.ts"
import { CONNECTIONS, getFreePort, measureRequests, resolveBenchPath, spawnScript, type Subject } from "../harness.ts"
import { listChildPids, readCpuTime, readExitedChildrenCpuTime } from "../processes.ts"
import { printRanges } from "../report.ts"
import { LEGACY, makeCallProbe, makeRecords, makeText } from "../requests.ts"

type Client = Awaited<ReturnType<typeof connect>>
type ClientOptions = Omit<Parameters<typeof connect>[0], "url">
type SendRequest = (client: Client) => Promise<unknown>

const TEXT = makeText(100)
const SKILL_TEXT = `---\nname: skill\ndescription: Repeats a word.\n---\n${TEXT}`

mkdirSync(join(scratchDirectory, "skill"))
writeFileSync(join(scratchDirectory, "skill/SKILL.md"), SKILL_TEXT)
writeFileSync(join(scratchDirectory, "view.html"), TEXT)

const startServer = (options: object = {}) =>
  startCommand(["serve", resolveBenchPath("subjects/capabilities.ts")], {
    options,
    directory: scratchDirectory
  })

const sumCpuTime = async (subjects: Array<Subject>) => {
  let cpuTime = 0
  for (const { child, readMetric } of subjects) {
    cpuTime += (await readMetric("cpu")) + readExitedChildrenCpuTime(child.pid!)
    for (const childPid of listChildPids(child.pid!)) cpuTime += readCpuTime(childPid)
  }
  return cpuTime
}

/** Sends requests to the first of `subjects`, and measures the CPU time of all. */
const measureClient = async (
  subjects: [Subject, ...Array<Subject>],
  sendRequest: SendRequest,
  options: ClientOptions = {},
  concurrency = CONNECTIONS
) => {
  await using client = await connect({ url: subjects[0].url, ...options })
  return await measureRequests(
    () => sumCpuTime(subjects),
    () => sendRequest(client),
    concurrency
  )
}

const makeRow =
  (startSubject: () => Promise<Subject>, sendRequest: SendRequest, options?: ClientOptions, concurrency?: number) =>
  async () => {
    await using subject = await startSubject()
    return await measureClient([subject], sendRequest, options, concurrency)
  }

const callForText = async (client: Client, name: string, args: Record<string, unknown> = {}) => {
  const [block] = (await client.callTool(name, args)).content
  assert.ok(block?.type === "text", `${name} returned no text`)
  return block.text
}

let callCount = 0

/** Each call has different arguments, because identical calls share one approval. */
const makeEchoCall =
  (name: string, args = {}): SendRequest =>
  async (client) => {
    const text = `${TEXT}${++callCount}`
    assert.equal(await callForText(client, name, { text, ...args }), text)
  }

const measureCallerApproval = async () => {
  await using subject = await startServer({ approvals: [{ tools: ["echo"], approver: "caller" }] })
  const initialCallCount = callCount
  let approvalCount = 0
  const elicit = async () => (approvalCount++, { action: "accept" as const, content: {} })
  const measurement = await measureClient([subject], makeEchoCall("echo"), { elicit })
  assert.equal(approvalCount, callCount - initialCallCount)
  return measurement
}

/** The receiver of the webhook approves each request through the HTTP API. */
const measureAdminApproval = async () => {
  const [adminKey, callerKey] = [crypto.randomUUID(), crypto.randomUUID()]
  const initialCallCount = callCount
  let approvalCount = 0
  const webhook = await serveJson(async (request) => {
    // The body's shape is in docs/approvals.md.
    const { data, type } = (await json(request)) as { type: string; data: { id: string } }
    if (type !== "approval.requested") return { json: {} }
    approvalCount++
    const headers = { authorization: `Bearer ${adminKey}`, "content-type": "application/json" }
    const url = `${subject.origin}/admin/approvals/${data.id}/approve`
    return { json: await (await fetch(url, { method: "POST", headers, body: "{}" })).json() }
  })
  using _ = { [Symbol.dispose]: webhook.close }
  await using subject = await startServer({
    auth: { apiKeys: { admin: { key: adminKey, admin: true }, caller: { key: callerKey } } },
    approvals: {
      rules: [{ tools: ["echo"], approver: "admin" }],
      maxPending: 1_000_000,
      maxPendingPerCaller: CONNECTIONS,
      webhook: { url: webhook.origin, secret: Buffer.from(crypto.randomUUID()).toString("base64") }
    }
  })
  const headers = { authorization: `Bearer ${callerKey}` }
  const measurement = await measureClient([subject], makeEchoCall("echo"), { headers })
  assert.equal(approvalCount, callCount - initialCallCount)
  return measurement
}

await printRanges("A call of 100 B", {
  Narrows: makeRow(startServer, makeEchoCall("echo")),
  "Narrows, an argument repaired from JSON text": makeRow(startServer, makeEchoCall("echo", { limit: "5" })),
  "Narrows, approved by the caller": measureCallerApproval,
  "Narrows, approved by an admin": measureAdminApproval,
  // A legacy client's call waits for the task, so the measurement has no poll interval.
  "Narrows, a durable task with one step": makeRow(startServer, makeEchoCall("durable"), { protocol: LEGACY })
})

const records = makeRecords(100_000)
const recordsText = JSON.stringify({ records })
const startBudgetedServer = () => startServer({ results: { maxBytes: 50_000 } })

const storeResult = async (client: Client) => {
  const preview = await callForText(client, "records")
  assert.ok(preview.includes(recordsText.slice(0, 500)) && preview.length < 50_000, preview)
  return /handle "(\w+)"/.exec(preview)![1]
}

const makeReadResultRow = (args: object, expectedText: string) => () => {
  let handle: Promise<string | undefined> | undefined
  const readResult: SendRequest = async (client) => {
    const text = await callForText(client, "read_result", { handle: await (handle ??= storeResult(client)), ...args })
    assert.ok(text.includes(expectedText), text)
  }
  return makeRow(startBudgetedServer, readResult, {}, 2)()
}

const readWholeResult: SendRequest = async (client) => assert.ok((await callForText(client, "records")) === recordsText)

await printRanges("A result of 100 kB", {
  Narrows: makeRow(startServer, readWholeResult, {}, 2),
  "Narrows, stored and previewed": makeRow(startBudgetedServer, storeResult, {}, 2),
  "Narrows, `read_result`, a page": makeReadResultRow(
    { offset: 1000, length: 10_000 },
    recordsText.slice(1000, 11_000)
  ),
  "Narrows, `read_result`, a query": makeReadResultRow({ query: "records[-1].name" }, records.at(-1)!.name)
})

await using backend = await startServer()
const mcpServers = { b: { url: backend.url } }
const startPlainRouter = () => startRouter({ mcpServers })

const makeReadRow = (uri: string, expectedText: string) =>
  makeRow(startPlainRouter, async (client) => {
    const [content] = (await client.readResource(uri, { fresh: true })).contents
    assert.equal(content !== undefined && "text" in content && content.text, expectedText)
  })

await printRanges("A routed read of 100 B", {
  Narrows: makeReadRow("data://b/text", TEXT),
  "Narrows, a view": makeReadRow("ui://b/views/echo.html", TEXT),
  "Narrows, a skill's file": makeReadRow("skill://b/skill/SKILL.md", SKILL_TEXT)
})

/** Signs a user in at a router with OIDC, whose backend has `credentials`. The backend does not verify its token. */
const measureSignedInCall = async (
  getCredentials: (issuer: string) => object,
  prepareCaller?: (client: Client) => Promise<unknown>
) => {
  const port = await getFreePort()
  const origin = `http://127.0.0.1:${port}`
  const provider = await startIdentityProvider([`${origin}/oauth/callback`, `${origin}/accounts/b/callback`])
  await using _ = { [Symbol.asyncDispose]: provider.close }
  await using subject = await startRouter(
    {
      publicUrl: `${origin}/mcp`,
      auth: { oidc: provider.oidc },
      store: { directory: crypto.randomUUID() },
      mcpServers: { b: { ...mcpServers.b, credentials: getCredentials(provider.oidc.issuer) } }
    },
    port
  )
  const headers = { authorization: `Bearer ${(await createOAuthClient(origin).signIn("alice")).access_token}` }
  await using client = await connect({ url: subject.url, headers })
  await prepareCaller?.(client)
  return await measureClient([subject], makeEchoCall("b__echo"), { headers })
}

/** One provider has both the router's users and the backend's accounts. */
const measureConnectedAccount = () =>
  measureSignedInCall(
    (issuer) => ({ user: { ...CLIENT, issuer, resource: false, scopes: ["openid"] } }),
    async (client) =>
      createUserAgent("alice").navigate(/http:\S+/.exec(await callForText(client, "b__connect_account"))![0])
  )

/** The first call exchanges the user's token, and the measured calls use the cached result. */
const measureTokenExchange = async () => {
  let exchangeCount = 0
  const tokenService = await serveJson(async () => {
    exchangeCount++
    return { json: { access_token: crypto.randomUUID(), token_type: "Bearer", expires_in: 3600 } }
  })
  using _ = { [Symbol.dispose]: tokenService.close }
  const tokenExchange = { audience: "b", tokenUrl: tokenService.origin }
  const measurement = await measureSignedInCall(() => ({ tokenExchange }))
  assert.equal(exchangeCount, 1)
  return measurement
}

/** Each request renames the tool in the config file, waits for the notification, and calls the new name. */
const measureReload = async () => {
  const writeConfig = (name: string) =>
    writeJson("reload.json", { mcpServers: { b: { ...mcpServers.b, rename: { echo: name } } } })
  await using subject = await startCommand(["route", writeConfig("initial")], {})
  await using listener = await connect({ url: subject.url })
  await listener.listTools()
  const notifications = new EventEmitter()
  await listener.onNotification(({ method }) => void notifications.emit(method))
  const reloadAndCall: SendRequest = async (client) => {
    const name = `echo_${callCount}`
    writeConfig(name)
    await once(notifications, "notifications/tools/list_changed", { signal: AbortSignal.timeout(10_000) })
    await makeEchoCall(`b__${name}`)(client)
  }
  return await measureClient([subject], reloadAndCall, {}, 1)
}

await printRanges("A routed call of 100 B", {
  Narrows: makeRow(startPlainRouter, makeEchoCall("b__echo")),
  "Narrows, by a view's bare tool name": makeRow(startPlainRouter, makeEchoCall("echo")),
  "Narrows, with OIDC and a connected account": measureConnectedAccount,
  "Narrows, with OIDC and token exchange": measureTokenExchange,
  "Narrows, `narrows bridge`": async () => {
    await using subject = spawnScript(CLI_PATH, ["bridge", backend.url], {})
    return await measureStdio(subject, makeCallProbe(100, "echo"))
  },
  "Narrows, after a reload of the config": measureReload
})

const redis = await startRedis()
const redisCluster = await startRedisCluster()

/** The first replica that calls the backend becomes its owner. */
const makeStatefulRow = (isForwarded: boolean) => async () => {
  const config = {
    name: crypto.randomUUID(),
    redis: redis.url,
    mcpServers: { b: { ...mcpServers.b, protocol: LEGACY } }
  }
  await using owner = await startRouter(config)
  await using ownerClient = await connect({ url: owner.url })
  await makeEchoCall("b__echo")(ownerClient)
  await using replica = isForwarded ? await startRouter(config) : undefined
  return await measureClient(replica === undefined ? [owner] : [replica, owner], makeEchoCall("b__echo"))
}

await printRanges("A call to a stateful backend", {
  "Narrows, on its owner": makeStatefulRow(false),
  "Narrows, forwarded, both replicas": makeStatefulRow(true)
})

/** `measureHttp` opens a session for each connection, and the sessions spread over the shards. */
const makeSessionRow = (args: Array<string>) => async () => {
  await using subject = await startCommand(["serve", resolveBenchPath("subjects/facade.ts"), ...args], {})
  return await measureHttp({ ...subject, readMetric: () => sumCpuTime([subject]) }, LEGACY, makeCallProbe())
}

await printRanges("A call in a session", {
  "Narrows, on one Redis": makeSessionRow(["--redis", redis.url]),
  "Narrows, on a Redis Cluster of three shards": makeSessionRow(["--redis", redisCluster.url]),
  "Narrows, on one Redis, `--workers 2`": makeSessionRow(["--redis", redis.url, "--workers", "2"])
})

await Promise.all([redis.stop(), redisCluster.stop()])
