/** Tests what a process loads before its first response. */
import { execFile } from "node:child_process"
import { readdirSync, readFileSync } from "node:fs"
import { isBuiltin } from "node:module"
import { join } from "node:path"
import { promisify } from "node:util"
import { parseAst } from "rolldown/parseAst"
import { describe, expect, it, onTestFinished } from "vitest"
import packageJson from "../../package.json" with { type: "json" }
import { createProject } from "../embed/project.ts"
import { root, runCli, startCliServer } from "../support/command.ts"
import { connectPeer, getResultText } from "../support/wire.ts"

/** Prints the URL of each module that a process loads. */
const LOAD_HOOK = `process.getBuiltinModule("module").registerHooks({
  load: (url, context, next) => (console.error("loaded " + url), next(url, context))
})`
const LOAD_HOOK_ENV = { NODE_OPTIONS: "--import ./hook.mjs" }

const callServedTool = async (files: Record<string, string>, globalFlags: Array<string> = []) => {
  const { directory, remove } = createProject(files)
  onTestFinished(remove)
  const { url } = await startCliServer([...globalFlags, "serve", join(directory, "server.ts")])
  return getResultText(await (await connectPeer(url, "2025-11-25")).callTool("run"))
}

it("loads a project that declares no side effects without a worker thread", async () => {
  const text = await callServedTool({
    "package.json": JSON.stringify({ type: "module", sideEffects: false }),
    "node_modules/labels/index.js": `exports.label = "workers"`,
    "server.ts": `import { label } from "labels"
      export const tools = { run: () => label + " " + process.report.getReport().workers.length }`
  })
  expect(text).toBe("workers 0")
})

it("shares one instance of Effect between its index and its modules", async () => {
  const text = await callServedTool({
    "server.ts": `import { Redacted } from "effect"
      import * as Direct from "effect/Redacted"
      export const tools = { run: () => Direct.value(Redacted.make("shared")) }`
  })
  expect(text).toBe("shared")
})

it.each([[[]], [["--log-level", "info"]]])("serves a module with the installed Effect after %j", async (flags) => {
  const source = `export const tools = { run: () => { Error.stackTraceLimit = 100; return new Error().stack } }`
  expect(await callServedTool({ "server.ts": source }, flags)).toMatch(/node_modules.effect.dist/)
})

it("serves a module without importing the files of the argument parser or the platform services", async () => {
  const project = createProject({ "hook.mjs": LOAD_HOOK, "server.mjs": `export const tools = { run: () => "" }` })
  onTestFinished(project.remove)
  const options = { cwd: project.directory, env: LOAD_HOOK_ENV }
  const { code, stderr } = await runCli(["serve", "server.mjs", "--stdio"], "", options)
  expect(code).toBe(0)
  expect(stderr).toMatch(/effect.dist.Redacted/)
  expect(stderr).not.toMatch(/effect.dist.cli|@effect/)
})

describe("the standalone build", () => {
  const directory = join(root, "dist/standalone")
  const readText = (...segments: Array<string>) => readFileSync(join(...segments), "utf8")
  const listSources = () =>
    readdirSync(directory).flatMap((name) => (name.endsWith(".js") ? [readText(directory, name)] : []))

  it("runs a command that uses a SQL driver without importing an Effect package", async () => {
    const project = createProject({ "hook.mjs": LOAD_HOOK })
    onTestFinished(project.remove)
    const args = ["directory", "add", "a", "http://127.0.0.1:9/mcp", "--database", "sqlite:./a.db"]
    const { code, stderr } = await runCli(args, "", { cwd: project.directory, env: LOAD_HOOK_ENV })
    expect(code).toBe(0)
    expect(stderr).toMatch(/loaded .*standalone.SqliteClient/)
    expect(stderr).not.toMatch(/node_modules.@?effect/)
  })

  it("loads the router and a config from few files, and a call without the router", async () => {
    const project = createProject({
      "hook.mjs": LOAD_HOOK,
      "narrows.yaml": "mcpServers: { a: { command: 7, args: {} } }"
    })
    onTestFinished(project.remove)
    const runCommand = async (...args: Array<string>) => {
      const { stderr } = await runCli(args, "", { cwd: project.directory, env: LOAD_HOOK_ENV })
      const urls = stderr.match(/(?<=^loaded )file:.*/gm)!
      return { stderr, fileCount: urls.length, source: urls.map((url) => readFileSync(new URL(url), "utf8")).join("") }
    }
    const route = await runCommand("route", "--stdio")
    expect(route.stderr).toMatch(/narrows\.yaml:1:\d+/)
    expect(route.fileCount).toBeLessThan(70)
    const routerText = "is up (tools"
    expect(route.source.includes(routerText)).toBe(true)
    expect((await runCommand("call", "--help")).source.includes(routerText)).toBe(false)
  })

  it("imports only declared dependencies that do not depend on Effect", () => {
    const specifiers = listSources().flatMap((source) => [
      ...parseAst(source).body.flatMap((node: any) => node.source?.value ?? []),
      ...source.matchAll(/\b(?:import|require)\("([^"]+)"\)/g).map((match) => match[1])
    ])
    const packageNames = new Set<string>(
      specifiers.flatMap((specifier) => (isBuiltin(specifier) ? [] : (/^(?:@[^/]+\/)?\w[^/]*/.exec(specifier) ?? [])))
    )
    expect([...packageNames]).toEqual(expect.arrayContaining(["undici", "redis"]))
    for (const name of packageNames) {
      expect({ ...packageJson.dependencies, ...packageJson.peerDependencies }).toHaveProperty([name])
      const { dependencies, peerDependencies } = JSON.parse(readText(root, "node_modules", name, "package.json"))
      expect({ ...dependencies, ...peerDependencies }, name).not.toHaveProperty("effect")
    }
  })

  it("retains no unused exports of Schema", () => {
    expect(listSources().filter((source) => /^var Schema_exports\b/m.test(source))).toHaveLength(0)
  })

  it("includes the licenses of the bundled packages", () => {
    const text = readText(directory, "licenses.md")
    for (const file of ["effect/LICENSE", "effect/THIRD_PARTY_NOTICES.md", "@effect/sql-pg/LICENSE"])
      expect(text).toContain(readText(root, "node_modules", file).trim())
    expect(text).toContain("# @effect/platform-node-shared ")
  })
})

it("creates a server without loading the built-in modules of HTTP, compression and child processes", async () => {
  const program = `
    const { createServer } = await import("narrows-mcp/promise")
    createServer({ name: "test", version: "1.0.0" }).tool("run", {}, () => "")
    console.log(JSON.stringify(process.moduleLoadList.map((entry) => entry.replace("NativeModule ", ""))))`
  const { stdout } = await promisify(execFile)(process.execPath, ["--input-type=module", "-e", program], { cwd: root })
  const builtinNames: Array<string> = JSON.parse(stdout)
  expect(builtinNames).toContain("crypto")
  expect(builtinNames.filter((name) => ["http", "zlib", "child_process", "dns/promises"].includes(name))).toEqual([])
})
