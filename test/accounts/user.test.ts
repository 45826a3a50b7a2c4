import { readdirSync, readFileSync } from "node:fs"
import { join } from "node:path"
import { StatementSync } from "node:sqlite"
import { text as readText } from "node:stream/consumers"
import * as Effect from "effect/Effect"
import { Router } from "narrows-mcp"
import { createServer } from "narrows-mcp/promise"
import { describe, expect, it, onTestFinished, vi } from "vitest"
import { createAdminClient } from "../approvals/support.ts"
import { advanceDate, createTemporaryDirectory } from "../oidc/support.ts"
import { createUserAgent } from "../support/identityProvider.ts"
import { serveJson, startIssuer } from "../support/issuer.ts"
import { connectClient, findLink, startGateway, startHubGateway, startMcpBackend } from "./support.ts"

const openLinkAs = (login: string) => async (url: string) => {
  await createUserAgent(login).navigate(url)
  return "accept" as const
}

describe.each(["mcp", "legacy", "openapi"])("a backend of kind %s", (kind) => {
  it("lists a connect tool until the caller has connected, and again after a disconnect", async () => {
    const directory = createTemporaryDirectory()
    const { addUser, issuer, logs } = await startHubGateway({ kind, replicaCount: 2, store: { directory } })
    const [alice, bob] = [await addUser("alice"), await addUser("bob")]
    const sharedTools = kind === "openapi" ? ["hub__whoami"] : []
    const listHubTools = async (user: typeof alice) => (await user.listToolNames()).filter((name) => name !== "whoami")
    expect(await listHubTools(alice)).toEqual([...sharedTools, "hub__connect_account"])

    const message = await alice.callTool("hub__whoami")
    expect(message).toMatch(/^Error: Your hub account is not connected/)
    expect((await alice.browser.navigate(findLink(message))).body).toContain("Your hub account is connected")
    expect(await listHubTools(alice)).toEqual(kind === "openapi" ? sharedTools : ["hub__whoami", "hub__merge"])
    for (const _ of ["first replica", "second replica"]) expect(await alice.callTool("hub__whoami")).toContain("alice")
    expect(await alice.callTool("hub__connect_account")).toMatch(/^Your hub account is connected/)
    expect(await listHubTools(bob)).toEqual([...sharedTools, "hub__connect_account"])
    expect((await bob.openAccountsPage()).body).toContain("Not connected")

    const [token] = issuer.accessTokens
    const storedText = readdirSync(directory).map((name) => readFileSync(join(directory, name), "latin1"))
    expect([...storedText, ...logs].filter((text) => text.includes(token!))).toEqual([])
    expect((await alice.disconnectAccount()).body).toContain("deleted and revoked")
    expect(await issuer.findUser(token!)).toBeUndefined()
    for (const _ of ["first replica", "second replica"])
      expect(await listHubTools(alice)).toEqual([...sharedTools, "hub__connect_account"])
    expect(await alice.callTool("hub__whoami")).toMatch(/not connected/)
  })

  it("reads the account once for each call, and shares no read between calls", async () => {
    const { addUser } = await startHubGateway({ kind })
    const alice = await addUser("alice")
    await alice.connectAccount()
    await alice.callTool("hub__whoami")
    // A constant date keeps each call within the time for which its steps share a read.
    vi.setSystemTime(Date.now())
    const readRows = vi.spyOn(StatementSync.prototype, "all")
    onTestFinished(() => void (readRows.mockRestore(), vi.useRealTimers()))
    // A new connection's background requests also read the account, so the call is repeated until they have ended.
    await vi.waitFor(
      async () => {
        readRows.mockClear()
        for (const _ of [1, 2]) expect(await alice.callTool("hub__whoami")).toContain("alice")
        expect(readRows.mock.calls.flat().filter((value) => value === "gateway/accounts")).toHaveLength(2)
      },
      { timeout: 10_000 }
    )
  })

  it("sends each user's own token, and refreshes it once across replicas under concurrent calls", async () => {
    const { addUser, issuer } = await startHubGateway({ kind, replicaCount: 2 })
    const users = { alice: await addUser("alice"), bob: await addUser("bob") }
    for (const user of Object.values(users)) await user.connectAccount()
    const logins = Array.from({ length: 16 }, (_, index) => (index % 4 < 2 ? "alice" : "bob"))
    for (const expiryCount of [1, 2]) {
      advanceDate(120_000)
      const results = await Promise.all(logins.map((login) => users[login].callTool("hub__whoami")))
      expect(results).toEqual(logins.map((login) => (kind === "openapi" ? JSON.stringify({ user: login }) : login)))
      expect(issuer.state.refreshCount).toBe(2 * expiryCount)
    }
  })

  it("refreshes a rejected token, and returns a link once the grant has been revoked", async () => {
    const { addUser, issuer } = await startHubGateway({ kind })
    const alice = await addUser("alice")
    await alice.connectAccount()
    await alice.callTool("hub__whoami")
    const destroyToken = async () => (await issuer.provider.AccessToken.find(issuer.accessTokens.at(-1)!))!.destroy()
    await destroyToken()
    expect(await alice.callTool("hub__whoami")).toContain("alice")
    await destroyToken()
    issuer.users.delete("alice")
    expect(await alice.callTool("hub__whoami").catch(String)).toMatch(/no longer connected.*accounts\/hub\/connect/)
    expect((await alice.openAccountsPage()).body).toContain("Not connected")
  })
})

it("returns each caller's own lists, instructions and resources", async () => {
  const { addUser, publicUrl } = await startHubGateway({ kind: "legacy" })
  const users = { alice: await addUser("alice"), bob: await addUser("bob") }
  for (const user of Object.values(users)) await user.connectAccount()
  expect(await users.alice.listToolNames()).toContain("hub__merge")
  expect(await users.bob.listToolNames()).not.toContain("hub__merge")
  for (const [login, { client }] of Object.entries(users)) {
    const [{ uri }] = (await client.listResources()).resources
    expect((await client.readResource({ uri })).contents[0].text).toBe(login)
  }
  expect((await connectClient(publicUrl, users.bob.token)).client.getInstructions()).toContain("Use hub.")
})

it("rejects a link or a callback that another user opens, a replayed callback, and a forged disconnect", async () => {
  const { addUser, baseUrl, issuer } = await startHubGateway()
  const [alice, bob] = [await addUser("alice"), await addUser("bob")]
  const link = await alice.getLink()
  expect(await bob.browser.navigate(link)).toMatchObject({ status: 403, body: expect.stringContaining("another user") })
  expect((await fetch(link, { headers: { authorization: `Bearer ${alice.token}` } })).status).toBe(403)

  const callbackPrefix = `${baseUrl}/accounts/hub/callback`
  const authorizationUrl = (await alice.browser.navigate(link, `${issuer.oidc.issuer}/`)).location!
  expect((await bob.browser.navigate(authorizationUrl)).status).toBe(400)
  expect(issuer.accessTokens).toEqual([])
  const callbackUrl = (await alice.browser.navigate(authorizationUrl, callbackPrefix)).location!
  expect((await alice.browser.navigate(callbackUrl)).status).toBe(200)
  expect((await alice.browser.navigate(callbackUrl)).status).toBe(400)

  expect((await alice.browser.sendRequest(`${baseUrl}/accounts/hub/disconnect`, { csrf: "wrong" })).status).toBe(403)
  expect((await alice.browser.sendRequest(`${baseUrl}/accounts/hub/disconnect`)).status).toBe(405)
  expect(await alice.callTool("hub__whoami")).toBe("alice")
  expect(await bob.callTool("hub__whoami")).toMatch(/not connected/)
})

describe.each(["v1", "v2"] as const)("the official %s client", (version) => {
  it("resumes a call through call_tool, and the guards run once for the target tool", async () => {
    const approvals: Array<unknown> = []
    const approveTool = ({ tool }: any) =>
      Effect.sync(() => tool.name === "call_tool" || approvals.push(tool.annotations) > 0)
    const { addUser, calls } = await startHubGateway({ config: { search: true }, middleware: [{ approveTool }] })
    const alice = await addUser("alice", { version, onElicitation: openLinkAs("alice") })
    expect(await alice.callTool("call_tool", { name: "hub__merge" })).toBe("alice")
    expect({ approvals, calls }).toEqual({ approvals: [{ destructiveHint: true }], calls: ["alice"] })
  })

  it("receives a tool error if the user declines the elicitation or denies access", async () => {
    const { addUser, calls, issuer } = await startHubGateway()
    const decliningUser = await addUser("alice", { version, onElicitation: async () => "decline" })
    expect(await decliningUser.callTool("hub__whoami")).toMatch(/^Error: .*not connected/)
    issuer.users.delete("alice")
    const denyingUser = await addUser("alice", { version, onElicitation: openLinkAs("alice") })
    expect(await denyingUser.callTool("hub__whoami")).toMatch(/^Error: .*not connected/)
    issuer.users.set("alice", {})
    expect(calls).toEqual([])
    expect(await denyingUser.callTool("hub__connect_account")).toMatch(/^Your hub account is connected/)
  })
})

it("applies filters and the policy to a call that was suspended, and returns no link for a denied backend", async () => {
  const policy = { scopes: { merge: ["admin"] }, callers: { "oidc:bob": { deny: ["hub__*"] } } }
  const { addUser, calls } = await startHubGateway({ entry: { include: ["merge"] }, config: { policy } })
  const alice = await addUser("alice", { onElicitation: openLinkAs("alice") })
  expect(await alice.listToolNames()).toContain("hub__connect_account")
  await expect(alice.callTool("hub__merge")).rejects.toThrow(/scope/i)
  await expect(alice.callTool("hub__whoami")).rejects.toThrow(/Unknown tool/)
  const bob = await addUser("bob")
  await expect(bob.callTool("hub__whoami")).rejects.toThrow(/Unknown tool/)
  expect((await bob.openAccountsPage()).body).not.toContain("hub")
  expect(calls).toEqual([])
})

it("notifies only the clients of the caller who connects or disconnects, and none when lists are first loaded", async () => {
  const { addUser } = await startHubGateway({ kind: "legacy" })
  await (await addUser("bob")).connectAccount()
  const users = [await addUser("alice", { version: "v1" }), await addUser("bob", { version: "v1" })]
  const [aliceMethods, bobMethods] = users.map(({ client }) => {
    const methods: Array<string> = []
    client.fallbackNotificationHandler = async ({ method }: any) => void methods.push(method)
    return methods
  })
  const expected = ["tools", "prompts", "resources"].map((kind) => `notifications/${kind}/list_changed`)
  await users[1]!.listToolNames()
  await users[0]!.connectAccount()
  await vi.waitFor(() => expect(aliceMethods).toEqual(expected))
  await users[1]!.disconnectAccount()
  await vi.waitFor(() => expect(bobMethods).toEqual(expected))
  expect(aliceMethods).toEqual(expected)
})

it("audits and rate-limits a call without a connected account, and does not count a sign-in against the tool's limit", async () => {
  const audit = join(createTemporaryDirectory(), "audit.jsonl")
  const per = "1 hour"
  const rateLimit = { tools: { hub__whoami: { requests: 1, per }, hub__connect_account: { requests: 2, per } } }
  const { addUser } = await startHubGateway({ config: { audit, rateLimit } })
  const alice = await addUser("alice", { onElicitation: openLinkAs("alice") })
  expect(await alice.callTool("hub__whoami")).toBe("alice")
  const onElicitation = vi.fn(async () => "decline" as const)
  const bob = await addUser("bob", { version: "v1", onElicitation })
  for (const _ of [1, 2]) expect(await bob.callTool("hub__whoami")).toMatch(/not connected/)
  await expect(bob.callTool("hub__whoami")).rejects.toThrow(/Too many requests/)
  expect(onElicitation).toHaveBeenCalledTimes(2)
  await vi.waitFor(() => {
    const records = readFileSync(audit, "utf8")
      .trim()
      .split("\n")
      .map((line) => JSON.parse(line))
    expect(records.filter(({ caller }) => caller === "oidc:bob")).toMatchObject(
      ["tool_error", "tool_error", "refused"].map((outcome) => ({ name: "hub__whoami", outcome }))
    )
  })
})

it("connects in mid-call through a profile, and through a single-backend view", async () => {
  const config = { profiles: { support: { include: ["hub__whoami"] } } }
  const { addUser, publicUrl } = await startHubGateway({ config, extras: [Router.views()] })
  for (const [login, path, name] of [
    ["alice", "support", "hub__whoami"],
    ["bob", "hub", "whoami"]
  ] as const) {
    const { token } = await addUser(login)
    const { callTool } = await connectClient(`${publicUrl}/${path}`, token, { onElicitation: openLinkAs(login) })
    expect(await callTool(name)).toBe(login)
  }
})

it("runs an approved call whose connection to the backend was closed while it waited", async () => {
  const approvals = [{ tools: ["hub__merge"], approver: "admin" }]
  const auth = { apiKeys: { dana: { key: "alice-key", admin: true } } }
  const { addUser, logs, publicUrl } = await startHubGateway({
    auth,
    entry: { idleTimeout: "300ms" },
    config: { approvals }
  })
  const alice = await addUser("alice")
  await alice.connectAccount()
  const { decideRequest, waitForRequest } = createAdminClient(publicUrl)
  const call = alice.callTool("hub__merge")
  const id = await waitForRequest()
  await vi.waitFor(() => expect(logs.join()).toContain("after idleTimeout"), 10_000)
  await decideRequest(id)
  expect(await call).toBe("alice")
})

it.each([200, 500])("redacts a token that the backend repeats in a %i response", async (status) => {
  const audit = join(createTemporaryDirectory(), "audit.jsonl")
  const { addUser, hub, issuer, logs, restartReplicas } = await startHubGateway({ config: { audit } })
  const backendUrl = hub.url
  const { close, origin } = await serveJson(async (request) => {
    const { headers, method } = request
    if (method !== "POST") return { status: 404, json: {} }
    const body = await readText(request)
    const { id, method: rpcMethod } = JSON.parse(body)
    const error = { code: -32603, message: `Bad header ${headers.authorization}` }
    if (rpcMethod === "tools/call") return { status, json: { jsonrpc: "2.0", id, error } }
    if (rpcMethod === "subscriptions/listen") return { status: 404, json: {} }
    const { host: _host, connection: _connection, ...forwardedHeaders } = headers as any
    const response = await fetch(backendUrl, { method, headers: forwardedHeaders, body })
    return { status: response.status, json: await response.json() }
  })
  onTestFinished(close)
  hub.url = origin
  await restartReplicas()
  const alice = await addUser("alice")
  await alice.connectAccount()
  const message = await alice.callTool("hub__whoami").catch(String)
  expect(message).toContain("Bad header")
  await vi.waitFor(() => expect(readFileSync(audit, "utf8")).toMatch(/"outcome":"(error|refused)"/))
  const output = [message, readFileSync(audit, "utf8"), ...logs].join()
  expect(issuer.accessTokens.filter((token) => output.includes(token))).toEqual([])
})

it("keeps an account during an outage of its issuer", async () => {
  const { addUser, issuer } = await startHubGateway()
  const alice = await addUser("alice")
  await alice.connectAccount()
  issuer.state.isDown = true
  advanceDate(91_000)
  expect(await alice.callTool("hub__whoami")).toBe("alice")
  advanceDate(30_000)
  await expect(alice.callTool("hub__whoami")).rejects.toThrow(/Cannot obtain your token/)
  issuer.state.isDown = false
  expect(await alice.callTool("hub__whoami")).toBe("alice")
})

it("lists the other tools while a token refresh is pending, and announces the backend's tools after it", async () => {
  const { addUser, issuer, restartReplicas } = await startHubGateway({ entry: { timeouts: { warmUp: "50ms" } } })
  await (await addUser("alice")).connectAccount()
  await restartReplicas()
  const { promise: refreshReleased, resolve: releaseRefresh } = Promise.withResolvers<void>()
  onTestFinished(() => releaseRefresh())
  issuer.provider.use((_, next) => refreshReleased.then(next))
  advanceDate(120_000)
  const alice = await addUser("alice", { version: "v1" })
  const onNotification = (alice.client.fallbackNotificationHandler = vi.fn(async () => {}))
  expect(await alice.listToolNames()).toEqual(["whoami", "hub__connect_account"])
  releaseRefresh()
  await vi.waitFor(() => expect(onNotification).toHaveBeenCalled(), 10_000)
  expect(await alice.listToolNames()).toContain("hub__whoami")
})

it("sends no token to a backend whose URL has changed", async () => {
  const { addUser, hub, issuer, restartReplicas } = await startHubGateway()
  const alice = await addUser("alice")
  await alice.connectAccount()
  const findUser = vi.fn(issuer.findUser)
  hub.url = (await startMcpBackend(findUser)).url
  await restartReplicas()
  expect(await alice.callTool("hub__whoami")).toMatch(/not connected/)
  expect(findUser).not.toHaveBeenCalled()
  expect((await alice.openAccountsPage()).body).toContain("No longer in use")
  expect((await alice.disconnectAccount()).body).toContain("could not be revoked")
})

it("returns an error without a link to a caller with an API key", async () => {
  const key = "k".repeat(32)
  const { publicUrl } = await startHubGateway({ auth: { apiKeys: { robot: { key } } } })
  const { callTool } = await connectClient(publicUrl, key)
  expect(await callTool("hub__whoami")).toBe(
    "Error: hub: The backend needs your own account, which requires a sign-in with auth.oidc"
  )
})

describe("a backend that advertises its issuer", () => {
  const startBackend = async (issuerOptions = {}) => {
    const issuer = await startIssuer(issuerOptions)
    onTestFinished(issuer.close)
    const jwt = { issuer: issuer.url, jwksUrl: issuer.jwksUrl }
    const startListener = async (overrides = {}, port = 0) => {
      const publicUrl = `http://127.0.0.1:${port}/mcp`
      const server = createServer({ name: "hub", version: "1.0.0", publicUrl, auth: { jwt: { ...jwt, ...overrides } } })
      onTestFinished(server.close)
      server.tool("whoami", {}, (_, { principal }) => principal!.id)
      return { ...(await server.listen({ port })), close: server.close }
    }
    const { close, port } = await startListener()
    await close()
    return { issuer, server: await startListener({}, port), startListener }
  }

  it("registers one client for all users, and requests a token for the backend's resource", async () => {
    const { issuer, server } = await startBackend()
    const { addUser } = await startGateway({ mcpServers: { hub: { url: server.url, credentials: { user: {} } } } })
    for (const login of ["alice", "bob"])
      expect(await (await addUser(login, { onElicitation: openLinkAs(login) })).callTool("hub__whoami")).toBe(
        "jwt:user"
      )
    expect(issuer.received.registrations).toHaveLength(1)
    expect(issuer.received.signIns.map(({ resource }) => resource)).toEqual([server.url, server.url])
  })

  it("does not send clientSecret to an issuer that the backend advertises later", async () => {
    const { server, startListener } = await startBackend({ clients: { gateway: { secret: "secret-of-the-test" } } })
    const credentials = { user: { clientId: "gateway", clientSecret: "secret-of-the-test" } }
    const { addUser, logs } = await startGateway({ mcpServers: { hub: { url: server.url, credentials } } })
    expect((await (await addUser("alice")).connectAccount()).status).toBe(200)
    const otherIssuer = await startIssuer({ clients: { gateway: {} } })
    onTestFinished(otherIssuer.close)
    await server.close()
    await startListener({ issuer: otherIssuer.url }, server.port)
    expect((await (await addUser("bob")).connectAccount()).status).toBe(502)
    expect(logs).toContainEqual(expect.stringContaining("now trusts another issuer"))
    expect(otherIssuer.received.tokenRequests).toEqual([])
  })
})
