import { readdirSync } from "node:fs"
import { join } from "node:path"
import { createRouter } from "narrows-mcp/promise"
import { expect, it } from "vitest"
import { startHttpServer } from "../client/mock.ts"
import { createFixtureDirectory } from "../config/support.ts"
import { runCli } from "../support/command.ts"

const makeOperation = (operationId: string) => ({ get: { operationId, responses: { 200: { description: "OK" } } } })

const description = {
  openapi: "3.0.0",
  info: { title: "Desk", version: "1" },
  paths: { "/a": makeOperation("lookup"), "/b": makeOperation("refund"), "/c": makeOperation("audit") }
}

const openApiEntry = { openapi: "./desk.json", baseUrl: "http://127.0.0.1:1" }

const runWithConfig = (config: object, command: string, ...flags: Array<string>) =>
  runCli([command, "narrows.json", ...flags], "", {
    cwd: createFixtureDirectory({ "narrows.json": config, "desk.json": description })
  })

const guardedConfig = {
  mcpServers: { desk: openApiEntry },
  search: true,
  auth: {
    apiKeys: { bob: { key: "b".repeat(32), deny: ["desk__lookup"], scopes: ["finance"] } },
    jwt: { issuer: "http://127.0.0.1:1", audience: "desk" }
  },
  policy: { scopes: { desk__refund: ["finance"] }, callers: { "jwt:eve": { deny: ["audit"] } } }
}

it.each([
  [
    ["--as", "bob"],
    ["desk__audit", "desk__refund"]
  ],
  [["--as", "jwt:eve"], ["desk__lookup"]],
  [
    ["--as", "jwt:eve", "--scope", "finance"],
    ["desk__lookup", "desk__refund"]
  ]
])("validate %j lists what the caller may use", async (flags, expected) => {
  const { code, stdout } = await runWithConfig(guardedConfig, "validate", "--json", "--skip-services", ...flags)
  const { access, problems } = JSON.parse(stdout)
  expect([code, problems, access.tools.toSorted()]).toEqual([0, [], expected])
})

it("validate --group lists what a member of the group may use", async () => {
  const config = { ...guardedConfig, policy: { groups: { finance: { allow: ["desk__refund"] } } } }
  const { stdout } = await runWithConfig(config, "validate", "--json", "--as", "jwt:eve", "--group", "finance")
  expect(JSON.parse(stdout).access.tools).toEqual(["desk__refund"])
})

it("validate rejects an unknown caller", async () => {
  const { code, stderr } = await runWithConfig(guardedConfig, "validate", "--as", "Bob")
  expect([code, stderr]).toEqual([2, expect.stringContaining('no caller has the id "Bob"')])
})

it("validate reports every problem, and exits with code 1", async () => {
  const config = {
    mcpServers: {
      desk: { ...openApiEntry, exclude: ["absent_tool"], operations: { exclude: { tags: ["absent_tag"] } } },
      erp: { openapi: "./absent.yaml" },
      notes: { command: "./absent" },
      wiki: { url: "${NARROWS_UNSET_VARIABLE}" }
    },
    policy: { deny: ["desk__absent"] },
    tls: { cert: "absent.pem", key: "absent.key" },
    audit: "absent/audit.jsonl",
    colour: "red"
  }
  const { code, stdout } = await runWithConfig(config, "validate")
  expect(code).toBe(1)
  for (const pattern of [
    /"erp" is down.*Cannot read/,
    /"notes" is down.*not found/,
    /"wiki" is invalid.*NARROWS_UNSET_VARIABLE is not set/,
    /"absent_tool" matches nothing/,
    /absent_tag/,
    /policy.deny.*"desk__absent" matches nothing/,
    /tls.cert must be/,
    /audit: Cannot write/,
    /colour: Unknown key/
  ])
    expect(stdout).toMatch(pattern)
})

it("validate reports each service that it cannot use, without its password", async () => {
  const { url } = await startHttpServer((request, response) => response.writeHead(404).end())
  const { origin, host } = new URL(url)
  const config = {
    mcpServers: { desk: openApiEntry },
    publicUrl: "https://desk.test/mcp",
    redis: `redis://:hunter2@${host}`,
    store: { url: `postgres://app:hunter2@${host}/store`, key: "k".repeat(32) },
    audit: "sqlite:absent/audit.db",
    auth: { jwt: { issuer: origin }, oidc: { issuer: origin, clientId: "desk", clientSecret: "hunter2" } }
  }
  const { code, stdout } = await runWithConfig(config, "validate", "--json")
  const keys = JSON.parse(stdout).problems.map((problem) => problem.split(":")[0])
  expect([code, keys]).toEqual([1, ["redis", "store", "audit", "auth.jwt", "auth.oidc"]])
  expect(stdout).not.toContain("hunter2")
})

it("validate accepts usable services, and creates no file", async () => {
  const { url } = await startHttpServer((request, response) => response.end('{"keys":[]}'))
  const config = {
    mcpServers: { desk: openApiEntry },
    store: { url: "sqlite:data/store.db" },
    audit: "sqlite:audit.db",
    auth: { jwt: { issuer: "https://issuer.test", jwksUrl: url, audience: "desk" } }
  }
  const cwd = createFixtureDirectory({ "narrows.json": config, "desk.json": description })
  const { code } = await runCli(["validate"], "", { cwd })
  expect([code, readdirSync(cwd)]).toEqual([0, ["desk.json", "narrows.json"]])
})

it("a router in a program fails for a file that yields no server", async () => {
  const router = createRouter(join(createFixtureDirectory({ "mcp.json": { theme: "dark" } }), "mcp.json"))
  await expect(router.listen({ port: 0 })).rejects.toThrow(/has no enabled server/)
})

it.each([
  ["route", { mcpServers: { desk: { ...openApiEntry, disabled: true } } }, 2, /has no enabled server/],
  ["list", { theme: "dark" }, 2, /has no enabled server/],
  ["list", { mcpServers: { erp: { openapi: "./absent.yaml" } } }, 3, /Server "erp" is down. Cannot read/],
  [
    "check",
    { mcpServers: { desk: openApiEntry, notes: { command: "./absent" } } },
    3,
    /Server "notes" is down.*not found/
  ],
  [
    "route",
    { mcpServers: { desk: openApiEntry }, tls: { cert: "absent.pem", key: "absent.key" } },
    2,
    /tls.cert must be/
  ]
])("%s fails with the cause, for %j", async (command, config, code, pattern) => {
  expect(await runWithConfig(config, command)).toMatchObject({ code, stderr: expect.stringMatching(pattern) })
})

it.each([undefined, "short"])("exits with 2 if a shared store has the store.key %s", async (key) => {
  const store = { url: "postgres://127.0.0.1:1/narrows", key }
  const config = { mcpServers: { desk: openApiEntry }, results: { maxBytes: 5000 }, store }
  expect(await runWithConfig(config, "route")).toMatchObject({ code: 2, stderr: expect.stringContaining("store.key") })
})

it.each([
  ["redis://127.0.0.1:1/first", /for a cluster names one node/],
  ["redis+sentinel://127.0.0.1:1", /A Redis URL for Sentinel is/]
])("exits with 2 for the invalid Redis URL %s", async (redis, pattern) => {
  const config = { mcpServers: { desk: openApiEntry }, redis }
  expect(await runWithConfig(config, "route")).toMatchObject({ code: 2, stderr: expect.stringMatching(pattern) })
})
