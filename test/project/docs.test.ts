/** Runs the examples of the README and of the pages on serving, inspecting, the command line and migrating. */
import { execFile } from "node:child_process"
import { existsSync, globSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs"
import { dirname, join } from "node:path"
import { promisify } from "node:util"
import { connect } from "narrows-mcp/promise"
import { afterAll, expect, it, onTestFinished } from "vitest"
import * as Settings from "../../src/server/Settings.ts"
import { bin, startCliServer, root } from "../support/command.ts"

const readPage = (page: string) => readFileSync(root + page, "utf8")
const getCodeBlocks = (page: string, language: string) =>
  [...readPage(page).matchAll(new RegExp(`^\`\`\`${language}\n(.*?)^\`\`\``, "gms"))].map(([, code]) => code!)

// The directory is inside the package, so that the examples can import it by name.
const directory = mkdtempSync(join(root, "test", ".examples-"))
afterAll(() => rmSync(directory, { recursive: true }))

const files = new Map(
  ["README.md", "docs/serving.md", "docs/middleware.md", "docs/migrating.md"]
    .flatMap((page) => getCodeBlocks(page, "[jt]s"))
    .map((code) => [/^\/\/ (\S+)/.exec(code)![1]!, code])
)

const getFirstText = (result: any) => result.content[0].text
const expectGreeting = async (client: any) =>
  expect(getFirstText(await client.callTool("greet", { name: "Ada" }))).toBe("Hello, Ada!")
const expectStockCount = async (client: any) => {
  expect((await client.callTool("stock", { sku: "lamp" })).structuredContent).toEqual({ left: 3 })
  expect(await client.callTool("stock", { sku: "sofa" })).toMatchObject({
    isError: true,
    content: [{ text: "There is no item sofa" }]
  })
}
const expectConfirmedPurge = async (client: any, elicitationMessages: Array<string>) => {
  expect(getFirstText(await client.callTool("purge"))).toBe("Purge 1 is done")
  expect(elicitationMessages).toEqual([expect.stringContaining("Run purge")])
}

const checksByFile: Record<string, (client: any, elicitationMessages: Array<string>) => Promise<unknown>> = {
  "hello.mjs": expectGreeting,
  "hello.ts": expectGreeting,
  "stock.ts": expectStockCount,
  "tools.js": async (client) => {
    await expectStockCount(client)
    expect((await client.callTool("docs_manual")).content[0].type).toBe("resource_link")
  },
  "library.js": async (client) => {
    expect(JSON.stringify(await client.getPrompt("review", { book: "dune" }))).toContain("Review dune.")
    expect((await client.readResource("library://books/dune")).contents[0].text).toContain("1965")
    expect(await client.readResource("library://hours")).toMatchObject({ ttlMs: 3_600_000, cacheScope: "public" })
  },
  "booking.js": async (client) => expect(getFirstText(await client.callTool("book"))).toBe("Booked 2"),
  "tenants.js": async (client) => {
    expect(await client.listTools()).toMatchObject([{ name: "status" }])
    await expect(client.callTool("status", { force: true })).rejects.toThrow("Nothing may be forced")
  },
  "confirm.js": expectConfirmedPurge,
  "confirm.ts": expectConfirmedPurge,
  "read-only.js": async (client) => {
    expect(getFirstText(await client.callTool("count"))).toBe("3 files")
    await expect(client.callTool("purge")).rejects.toThrow("This server is read-only")
  },
  "adder.js": async (client) => expect(getFirstText(await client.callTool("add", { a: 1, b: 2 }))).toBe('{"sum":3}')
}

it.each([...files.keys()])("the example %s behaves as documented", async (name) => {
  writeFileSync(join(directory, name), files.get(name)!)
  const elicitationMessages: Array<string> = []
  const acceptElicitation = ({ message }: { message: string }) => {
    elicitationMessages.push(message)
    return { action: "accept" as const, content: { seats: 2 } }
  }
  const client = await connect({
    command: process.execPath,
    args: [bin, "serve", join(directory, name), "--stdio"],
    elicit: acceptElicitation
  })
  onTestFinished(() => client.close())
  await checksByFile[name]!(client, elicitationMessages)
})

const runShellScript = async (script: string) => {
  const startArgs = JSON.parse(readPage("package.json")).scripts.start.split(" ").slice(2)
  const { url } = await startCliServer(startArgs)
  writeFileSync(join(directory, "narrows"), `#!/bin/sh\nexec "${process.execPath}" "${bin}" "$@"\n`, { mode: 0o755 })
  const env = { ...process.env, PATH: `${directory}:${process.env.PATH}` }
  return (
    await promisify(execFile)("bash", ["-ec", script.replaceAll("http://127.0.0.1:8080/mcp", url)], { cwd: root, env })
  ).stdout
}

it("the curl walk-through lists and calls a tool", async () => {
  const output = await runShellScript(
    getCodeBlocks("docs/inspecting.md", "sh")
      .filter((code) => /^mcp/m.test(code))
      .join("")
  )
  expect(output).toMatch(/"name":"list_orders_by_status".*"structuredContent":\{"orderNo":"A-1001"/)
})

it("the debugging guide checks a server and calls its tool", async () => {
  // `narrows inspect` runs until it is stopped, and has its own tests.
  const script = getCodeBlocks("docs/inspecting.md", "sh")[0]!.replace(/^narrows inspect.*/, "")
  expect(await runShellScript(script)).toMatch(/0 failed.*"item": "Desk lamp"/s)
})

it("the command line's examples run", async () => {
  expect(await runShellScript(getCodeBlocks("docs/command-line.md", "sh").join(""))).toMatch(
    /get_order.*echo:\/\/\{message\}.*"item": "Desk lamp"/s
  )
})

it("the command that `npm link` installs is executable after a build", async () => {
  const { stdout } = await promisify(execFile)(bin, ["--version"])
  expect(stdout).toContain(JSON.parse(readPage("package.json")).version)
})

it("the settings table lists exactly the server's settings", () => {
  const table = readPage("docs/serving.md").split("## Settings")[1]!
  const documentedNames = [...table.matchAll(/^\| `(\w+)`/gm)].map(([, name]) => name)
  expect(new Set(documentedNames)).toEqual(new Set(Object.keys(Settings.resolve({}))))
})

const manualPages = globSync("docs/*.md", { cwd: root })

/** Returns the path and the anchor of each relative link in `page`. */
const listLinks = (page: string) =>
  Array.from(readPage(page).matchAll(/\]\((?!https?:)([^)#]*)(?:#([^)]+))?\)/g), ([, target, anchor]) => ({
    page,
    path: target ? join(dirname(page), target) : page,
    anchor
  }))

/** Returns the anchors that GitHub generates for the headings of `page`. */
const listAnchors = (page: string) =>
  Array.from(readPage(page).matchAll(/^#+ (.*)/gm), ([, heading]) =>
    heading!
      .toLowerCase()
      .replaceAll(/[^\w -]/g, "")
      .replaceAll(" ", "-")
  )

it("every relative link in the docs points to an existing file and heading", () => {
  const brokenLinks = ["README.md", "CHANGELOG.md", ...manualPages]
    .flatMap(listLinks)
    .filter(({ path, anchor }) => !existsSync(root + path) || (anchor && !listAnchors(path).includes(anchor)))
  expect(brokenLinks).toEqual([])
})

it("the README links to every page of the manual", () => {
  expect(listLinks("README.md").map(({ path }) => path)).toEqual(expect.arrayContaining(manualPages))
})
