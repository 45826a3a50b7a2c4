/** Starts the subjects that are commands: `narrows`, `mcp-proxy` and MCP Toolbox. */
import { spawn } from "node:child_process"
import { mkdtempSync, rmSync, writeFileSync } from "node:fs"
import { tmpdir } from "node:os"
import { join } from "node:path"
import { getFreePort, resolveBenchPath, type Setup, spawnScript, toSubject, waitForPort } from "./harness.ts"
import { readCpuTime } from "./processes.ts"

export const CLI_PATH = resolveBenchPath("../dist/cli/bin.js")

/** A directory that is removed when the process exits. */
export const scratchDirectory = mkdtempSync(join(tmpdir(), "narrows-bench-"))
process.on("exit", () => rmSync(scratchDirectory, { recursive: true, force: true }))

export const writeJson = (name: string, value: unknown) => {
  const file = join(scratchDirectory, name)
  writeFileSync(file, JSON.stringify(value))
  return file
}

/** Starts a `narrows` command with its metrics and console enabled, as they are by default. */
export const startCommand = async (args: Array<string>, setup: Setup) => {
  const port = setup.port ?? (await getFreePort())
  const subject = spawnScript(CLI_PATH, [...args, "--port", String(port)], { ...setup, port })
  await waitForPort(port, subject.child)
  return subject
}

export const startServeCommand = (setup: Setup) =>
  startCommand(["serve", resolveBenchPath("subjects/facade.ts")], setup)

export const startRouter = (config: object, port?: number) =>
  startCommand(["route", writeJson(`${crypto.randomUUID()}.json`, config)], { port })

// The backend must not inherit the port of the router in front of it.
export const makeStdioEntry = (setup: Setup) => ({
  command: process.execPath,
  args: [resolveBenchPath("subjects/narrows.ts")],
  env: { SUBJECT: JSON.stringify(setup) }
})

export const startMcpProxy = async (setup: Setup) => {
  const port = await getFreePort()
  const { args, command, env } = makeStdioEntry(setup)
  const backendArgs = ["env", `SUBJECT=${env.SUBJECT}`, command, ...args]
  const proxyArgs = ["--host", "127.0.0.1", "--port", String(port), "--", ...backendArgs]
  const subject = spawnScript(resolveBenchPath("../node_modules/.bin/mcp-proxy"), proxyArgs, { port })
  await waitForPort(port, subject.child)
  return subject
}

/** Starts the native `executable` of `@toolbox-sdk/server`. It can report only its CPU time, and only on Linux. */
export const startToolbox = async (executable: string, config: object) => {
  const port = await getFreePort()
  const args = ["--disable-version-check", "--config", writeJson(`${port}.yaml`, config), "--port", String(port)]
  // Its default level logs every request, which no other subject does.
  const child = spawn(executable, [...args, "--log-level", "warn"], { stdio: "ignore" })
  const subject = toSubject(child, port, async () => readCpuTime(child.pid!))
  await waitForPort(port, child)
  return subject
}
