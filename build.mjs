/**
 * Bundles the source modules into a few files, because Node spends more time resolving and linking a small module than
 * running it. Nothing is minified, and dynamic imports stay lazy. The library and `narrows serve` import the installed
 * Effect, and the standalone build contains it.
 */
import { chmodSync, readdirSync, readFileSync } from "node:fs"
import { isAbsolute, join, resolve } from "node:path"
import { build } from "rolldown"
import { build as buildPage, defaultClientConditions } from "vite"
import packageJson from "./package.json" with { type: "json" }

const entries = ["index", "promise/index", "redis", "sql", "standalone", "testing/index", "cli/bin"]

// Importing a built-in evaluates it and all of its getters, one of which loads a whole WebSocket client. A server on
// stdio uses few of these built-ins, so each is replaced by getters that load it on first use.
const lazyBuiltinIds = new Set(["child_process", "dns/promises", "http", "util", "zlib"].map((name) => `node:${name}`))
const generateLazyModule = (builtinId) => `
  let builtin
  for (const name of ${JSON.stringify(Object.keys(process.getBuiltinModule(builtinId)))}) {
    const get = () => (builtin ??= process.getBuiltinModule("${builtinId}"))[name]
    Object.defineProperty(exports, name, { get, enumerable: true })
  }`
const lazyBuiltins = {
  name: "lazy-builtins",
  resolveId: (id) => (lazyBuiltinIds.has(id) ? `\0${id}.cjs` : null),
  load: (id) => (id.startsWith("\0node:") ? generateLazyModule(id.slice(1, -".cjs".length)) : null)
}

const inlineVersion = {
  name: "inline-version",
  load: (id) => (/src[\\/]config[\\/]Package\.ts$/.test(id) ? `export const version = "${packageJson.version}"` : null)
}

/** Emits `fileName` with the license and the third-party notices of each package that has code in the output. */
const emitLicenses = (fileName) => ({
  name: "emit-licenses",
  generateBundle(_, bundle) {
    const moduleIds = Object.values(bundle).flatMap((chunk) => chunk.moduleIds ?? [])
    const directories = moduleIds.flatMap((id) => /^.*node_modules[\\/](?:@[^\\/]+[\\/])?[^\\/]+/.exec(id) ?? [])
    const sections = [...new Set(directories)].toSorted().map((directory) => {
      const readText = (name) => readFileSync(join(directory, name), "utf8").trim()
      const { name, version } = JSON.parse(readText("package.json"))
      const noticeFiles = readdirSync(directory).filter((file) => /LICENSE|NOTICE/i.test(file))
      return [`# ${name} ${version}`, ...noticeFiles.map(readText)].join("\n\n")
    })
    this.emitFile({ type: "asset", fileName, source: `${sections.join("\n\n")}\n` })
  }
})

const isPackageImport = (id) => !/^[.\0]/.test(id) && !isAbsolute(id) && !lazyBuiltinIds.has(id)

// The argument parser and its platform services are about 50 files, and keep no state that a user's code could share.
// They are bundled for `narrows serve` too, and import the rest of Effect from the installed copy.
const isCommandLineImport = (id) =>
  /^(effect\/cli\/|@effect\/platform-node(-shared\/|\/Node(Runtime|Services)$))/.test(id)
const externalEffectCore = {
  name: "external-effect-core",
  async resolveId(id, importer = "") {
    if (!/node_modules[\\/]effect[\\/]/.test(importer)) return null
    const path = (await this.resolve(id, importer)).id.replaceAll("\\", "/")
    // Any other private module becomes an import that Effect's `exports` rejects, instead of a silent second copy.
    const [, name] = /\/effect\/dist\/(?!cli\/|internal\/record\.js)(.+)\.js$/.exec(path) ?? []
    return name === undefined ? null : { id: `effect/${name}`, external: true }
  }
}

/** The entry points of a thread and of a child process, which a chunk in `directory` resolves from its own path. */
const getWorkerEntries = (directory) => ({
  [`${directory}/ScriptWorker`]: "./src/server/code/ScriptWorker.ts",
  [`${directory}/QueryProcess`]: "./src/guard/results/QueryProcess.ts"
})

const commonOptions = {
  platform: "node",
  transform: { target: "node26" },
  // `sideEffects` in package.json describes dist. Applied to src, it would remove cli/main.ts, which exports nothing.
  treeshake: { moduleSideEffects: (id) => !/(^|node_modules[\\/])@?effect[\\/]/.test(id) },
  preserveEntrySignatures: "allow-extension"
}

const commonOutput = {
  dir: "dist",
  // V8 retains the source text, with two bytes for each character if a file has any character outside Latin-1.
  charset: "ascii",
  // A user's bundler finds a dependency by its `require` call.
  polyfillRequire: false
}

await build({
  ...commonOptions,
  input: { ...Object.fromEntries(entries.map((name) => [name, `./src/${name}.ts`])), ...getWorkerEntries("chunks") },
  external: (id) => isPackageImport(id) && !isCommandLineImport(id),
  plugins: [inlineVersion, lazyBuiltins, externalEffectCore, emitLicenses("chunks/licenses.md")],
  output: {
    ...commonOutput,
    cleanDir: true,
    // Chunks have the same directory depth as the source files that resolve the package root from their own path.
    chunkFileNames: "chunks/[name]-[hash].js",
    // A user's bundler drops unused code by the `@__PURE__` annotations.
    comments: { annotation: true, jsdoc: false, legal: false },
    minifyInternalExports: false,
    // Every server loads these modules and their imports, so they share one chunk.
    codeSplitting: {
      groups: [
        { name: "server", test: /src[\\/](promise[\\/](server|Decorators)|server[\\/]Extras)\.ts$/ },
        // A bundler splits by file, so it can omit the OAuth client only if the functions that use it are in another file.
        { name: "oauth-client", test: /src[\\/]client[\\/]oauth[\\/]OAuth\.ts$/ },
        { name: "oauth", test: /src[\\/]promise[\\/]oauth\.ts$/ }
      ]
    }
  }
})

/** The modules from which a process loads most of its code. */
const rootPaths = {
  cli: "src/cli/main.ts",
  promise: "src/promise/index.ts",
  serve: "src/cli/commands/serve.ts",
  route: "src/cli/commands/route.ts",
  call: "src/cli/commands/call.ts",
  init: "src/cli/commands/init.ts",
  audit: "src/cli/commands/audit.ts",
  login: "src/cli/commands/login.ts",
  install: "src/cli/commands/install.ts",
  http: "src/cli/HttpEndpoints.ts",
  guards: "src/guard/Guards.ts",
  config: "src/config/Loader.ts"
}
const importsByRoot = new Map()

/** Returns the ids of the modules that the module `rootId` imports statically, at any depth. */
const collectImports = (rootId, context) => {
  const ids = new Set(context.getModuleInfo(rootId).importedIds)
  for (const id of ids) for (const importedId of context.getModuleInfo(id)?.importedIds ?? []) ids.add(importedId)
  return ids
}

/**
 * Modules that the same roots import share a chunk, so a root loads few files and no other root's modules. By default
 * every dynamic import is a root, which splits a server into more than 100 files.
 */
const getChunkName = (id, context) => {
  const importsModule = (path) =>
    importsByRoot.getOrInsertComputed(path, () => collectImports(resolve(path), context)).has(id)
  const rootNames = Object.keys(rootPaths).filter((name) => importsModule(rootPaths[name]))
  return rootNames.length === 0 ? null : rootNames.join("-")
}

// The commands and the Promise API, for a process that imports no other Effect. Every package that imports `effect`
// is bundled, so the process has one copy. So is `yaml`, whose 72 files every command with a config would load.
await build({
  ...commonOptions,
  input: {
    "standalone/main": "./src/cli/main.ts",
    "standalone/promise": "./src/promise/index.ts",
    ...getWorkerEntries("standalone")
  },
  external: (id) => isPackageImport(id) && !/^(effect|@effect|yaml)(\/|$)/.test(id),
  plugins: [inlineVersion, lazyBuiltins, emitLicenses("standalone/licenses.md")],
  output: {
    ...commonOutput,
    chunkFileNames: "standalone/[name]-[hash].js",
    comments: false,
    // `yaml` is CommonJS, and requires built-in modules.
    polyfillRequire: true,
    codeSplitting: { groups: [{ name: getChunkName, debugName: "roots", includeDependenciesRecursively: false }] }
  }
})

// `npm link` sets this mode only once, and each build replaces the file.
chmodSync(packageJson.bin.narrows, 0o755)

// Built separately, because it runs in a browser and the shared chunks import Node's built-in modules.
await build({ input: "./src/view.ts", platform: "browser", output: { file: "dist/view.js", comments: false } })

// The console's page, with its libraries and their license notices. NODE_ENV selects React's build.
process.env.NODE_ENV = "production"
await buildPage({
  root: "src/console/page",
  configFile: false,
  logLevel: "warn",
  base: "./",
  // The page's URL is `/console`, with no trailing slash.
  experimental: {
    renderBuiltUrl: (file, { hostType }) => (hostType === "html" ? `console/${file}` : { relative: true })
  },
  // The browser build of the Markdown parser decodes entities with `innerHTML`, which the page's policy rejects.
  resolve: { conditions: ["worker", ...defaultClientConditions] },
  build: {
    outDir: "../../../dist/console",
    emptyOutDir: false,
    target: "esnext",
    cssCodeSplit: false,
    assetsInlineLimit: 0,
    modulePreload: { polyfill: false },
    reportCompressedSize: false,
    license: { fileName: "licenses.md" },
    // `sideEffects` in package.json would otherwise remove the imports of style sheets.
    rolldownOptions: {
      checks: { moduleLevelDirective: false },
      treeshake: { moduleSideEffects: (id) => id.endsWith(".css") || undefined }
    }
  }
})
