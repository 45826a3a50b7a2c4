/** Tests standalone mode, in which a user's modules run on the build that contains Effect. */
import { execFile } from "node:child_process"
import { mkdirSync, symlinkSync } from "node:fs"
import { join } from "node:path"
import { promisify } from "node:util"
import { describe, expect, it, onTestFinished } from "vitest"
import { createProject } from "../embed/project.ts"
import { root, runCli, startCliServer } from "../support/command.ts"
import { connectPeer, getResultText } from "../support/wire.ts"

const createInstalledProject = (files: Record<string, string>) => {
  const project = createProject(files)
  onTestFinished(project.remove)
  mkdirSync(join(project.directory, "node_modules"), { recursive: true })
  symlinkSync(root, join(project.directory, "node_modules/narrows-mcp"), "junction")
  return project
}

const STACK_SOURCE = `() => { Error.stackTraceLimit = 100; return new Error().stack }`

describe("narrows serve --standalone", () => {
  const serveProject = async (files: Record<string, string>, ...flags: Array<string>) => {
    const project = createProject(files)
    onTestFinished(project.remove)
    const { url, output } = await startCliServer(["serve", "server.ts", "--standalone", ...flags], {
      cwd: project.directory
    })
    return { ...project, output, peer: await connectPeer(url, "2025-11-25") }
  }

  it("serves a facade and its errors with the bundled Effect, and reloads it", async () => {
    const makeSource = (text: string) => `import { createServer, ToolError } from "narrows-mcp/promise"
      const server = createServer({ name: "test", version: "1.0.0" })
      server.tool("stack", {}, ${STACK_SOURCE})
      server.tool("fail", {}, () => { throw new ToolError("${text}") })
      export default server`
    const { peer, writeSourceFile } = await serveProject({ "server.ts": makeSource("first") }, "--watch")
    const stack = getResultText(await peer.callTool("stack"))
    expect(stack).toMatch(/dist.standalone/)
    expect(stack).not.toMatch(/node_modules.effect|dist.chunks/)
    expect(getResultText(await peer.callTool("fail"))).toBe("first")
    writeSourceFile("server.ts", makeSource("second"))
    await expect.poll(async () => getResultText(await peer.callTool("fail")), { timeout: 10_000 }).toBe("second")
  })

  it("rejects a handler's late imports of Effect", async () => {
    const { peer } = await serveProject({
      "server.ts": `const getError = async (load) => { try { await load() } catch (error) { return error.message } }
        const name = "effect/Redacted"
        export const tools = {
          dynamic: () => getError(() => import(name)),
          required: () => getError(() => require(name))
        }`
    })
    for (const name of ["dynamic", "required"])
      expect(getResultText(await peer.callTool(name))).toMatch(/server\.ts imports "effect\/Redacted", but standalone/)
  })

  it("names the dependency that imports Effect, and exits", async () => {
    const project = createProject({
      "node_modules/labels/index.mjs": `import "effect"`,
      "server.ts": `import "labels/index.mjs"\nexport const tools = { run: () => "" }`
    })
    onTestFinished(project.remove)
    const { code, stderr } = await runCli(["serve", "server.ts", "--stdio", "--standalone"], "", {
      cwd: project.directory
    })
    expect(code).toBe(2)
    expect(stderr).toMatch(/labels.index\.mjs imports "effect", but standalone mode/)
  })
})

describe("node --import narrows-mcp/standalone", () => {
  const runProgram = async (files: Record<string, string>) => {
    const { directory } = createInstalledProject(files)
    const args = ["--import", "narrows-mcp/standalone", "main.mjs"]
    return (await promisify(execFile)(process.execPath, args, { cwd: directory })).stdout
  }

  it("runs a server and a client, with one copy of the Promise API for import and require", async () => {
    const stdout = await runProgram({
      "required.cjs": `module.exports = require("narrows-mcp/promise")`,
      "main.mjs": `import * as narrows from "narrows-mcp/promise"
        import required from "./required.cjs"
        await using server = narrows.createServer({ name: "test", version: "1.0.0" })
        server.tool("stack", {}, ${STACK_SOURCE})
        await using client = await narrows.connect({ url: (await server.listen({ port: 0 })).url })
        const stack = (await client.callTool("stack", {})).content[0].text
        console.log(JSON.stringify({ stack, names: Object.keys(narrows), isShared: required.tool === narrows.tool }))`
    })
    const { isShared, names, stack } = JSON.parse(stdout)
    expect(stack).toMatch(/dist.standalone/)
    expect(stack).not.toMatch(/node_modules.effect|dist.chunks/)
    expect(isShared).toBe(true)
    expect(names).toEqual(expect.arrayContaining(Object.keys(await import("narrows-mcp/promise"))))
  })

  it("rejects each entry point that loads the installed Effect", async () => {
    const specifiers = [
      "effect",
      "effect/Layer",
      "narrows-mcp",
      "narrows-mcp/redis",
      "narrows-mcp/sql",
      "narrows-mcp/testing"
    ]
    const stdout = await runProgram({
      "main.mjs": `for (const specifier of ${JSON.stringify(specifiers)})
        await import(specifier).catch((error) => console.log(error.message))`
    })
    expect(stdout.trim().split("\n")).toEqual(
      specifiers.map((specifier) => expect.stringContaining(`main.mjs imports "${specifier}", but standalone mode`))
    )
  })
})
