/** npm run package: installs the package as a user would, from `npm pack` and from a git URL, and uses it. */
import assert from "node:assert/strict"
import { execFileSync } from "node:child_process"
import { cpSync, mkdtempDisposableSync, readFileSync } from "node:fs"
import { tmpdir } from "node:os"
import { join } from "node:path"
import { pathToFileURL } from "node:url"
import { checkBundles } from "./bundles.ts"

const root = join(import.meta.dirname, "../..")
using temporaryDirectory = mkdtempDisposableSync(join(tmpdir(), "narrows-package-"))

// npm passes the current project's settings in environment variables, which must not leak into the test projects.
const inheritedEnv = Object.entries(process.env).filter(
  ([name]) => !/^npm_(package|lifecycle|command|config_(local_prefix|package|call|yes))/.test(name)
)

/** Runs a command and returns its stdout. `timeout` fails a program that does not exit by itself. */
const runCommand = (cwd: string, [command, ...args]: Array<string>, timeout = 600_000) =>
  execFileSync(command!, args, {
    cwd,
    timeout,
    encoding: "utf8",
    stdio: ["ignore", "pipe", "pipe"],
    env: Object.fromEntries(inheritedEnv)
  }).trim()

const getBinPath = (name: string) => join(root, "node_modules/.bin", name)

const packOutput = runCommand(root, ["npm", "pack", "--silent", "--pack-destination", temporaryDirectory.path])
const tarball = join(temporaryDirectory.path, packOutput.split("\n").at(-1)!)
runCommand(root, [getBinPath("publint"), "--strict", tarball])
// The package is ESM only, which `require` can also load.
runCommand(root, [getBinPath("attw"), tarball, "--profile", "esm-only"])
console.log("ok   publint and attw")

const { devDependencies, version } = JSON.parse(readFileSync(join(root, "package.json"), "utf8"))
const sources = { "npm pack": tarball, "a git URL": `git+${pathToFileURL(root).href}` }

for (const [name, source] of Object.entries(sources)) {
  const cwd = join(temporaryDirectory.path, name)
  const runInProject = (...command: Array<string>) => runCommand(cwd, command)
  const runProgram = (...command: Array<string>) => runCommand(cwd, command, 30_000)
  cpSync(join(import.meta.dirname, "project"), cwd, { recursive: true })
  runInProject("npm", "init", "--yes")
  runInProject("npm", "install", source, `@types/node@${devDependencies["@types/node"]}`)

  assert.match(runProgram("npx", "narrows", "--version"), new RegExp(version))
  assert.equal(runProgram("npx", "narrows", "call", "npx narrows serve typed.mts --stdio", "double", "n=21"), "42")
  assert.match(
    runProgram("npx", "narrows", "directory", "add", "a", "http://127.0.0.1:9/mcp", "--database", "sqlite:./a.db"),
    /127/
  )
  assert.equal(runProgram("node", "imports.mjs"), "pong 200")
  assert.equal(runProgram("node", "requires.cjs"), "pong")
  runInProject(
    getBinPath("tsc"),
    "--noEmit",
    "--strict",
    "--module",
    "nodenext",
    "--types",
    "node",
    "typed.mts",
    "typed.cts"
  )
  console.log(`ok   from ${name}`)
  if (source !== tarball) continue
  await checkBundles(cwd)

  for (const flags of [[], ["--effect", "--no-install"]]) {
    const projectDirectory = join(temporaryDirectory.path, `New server ${flags.length}`)
    const runNpm = (...args: Array<string>) => runCommand(projectDirectory, ["npm", "--silent", ...args])
    runInProject("npx", "narrows", "init", projectDirectory, ...flags)
    if (flags.includes("--no-install")) runNpm("install")
    runNpm("run", "check")
    assert.match(runNpm("test"), /pass 1\b/)
    assert.deepEqual(JSON.parse(runNpm("run", "call", "greet", "name=Ada")), { greeting: "Hello, Ada!" })

    const clientFile = join(projectDirectory, "client.json")
    runNpm("run", "register", "--", "claude-desktop", "--name", "new", "--file", clientFile)
    assert.match(runProgram("npx", "narrows", "call", clientFile, "new__greet", "name=Ada"), /Hello, Ada!/)
    console.log(`ok   ${["narrows init", ...flags].join(" ")}`)
  }
}
