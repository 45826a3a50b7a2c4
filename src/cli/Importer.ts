/** Imports user modules with Node's loader, compiles TypeScript through module hooks, and tracks the imported files. */
import { readFileSync, realpathSync } from "node:fs"
import {
  createRequire,
  isBuiltin,
  type LoadHookContext,
  registerHooks,
  type ResolveFnOutput,
  setSourceMapsSupport
} from "node:module"
import { fileURLToPath, pathToFileURL } from "node:url"
import * as Data from "effect/Data"
import * as Effect from "effect/Effect"
import * as Compiler from "./Compiler.ts"
import {
  enableStandalone,
  isPackageModule,
  isRequire,
  isStandaloneBuild,
  isUserModule,
  PACKAGE_CODE_URL
} from "./ModuleResolution.ts"

/** A user module could not be imported or served. */
export class LoadError extends Data.TaggedError("LoadError")<{ readonly message: string }> {}

const isLibraryFrame = (line: string): boolean =>
  /^\s+at /.test(line) &&
  (/[\\/]node_modules[\\/]|[( ]node:|<anonymous>\)$/.test(line) || line.includes(PACKAGE_CODE_URL.pathname))

/** Keeps only the stack frames in user code. */
export const makeLoadError = (file: string, error: unknown): LoadError => {
  const lines = (error instanceof Error ? (error.stack ?? error.message) : String(error)).split("\n")
  return new LoadError({
    message: `${file} could not be loaded:\n${lines.filter((line) => !isLibraryFrame(line)).join("\n")}`
  })
}

interface HookOptions {
  /** Files that were compiled before their import, by path. */
  readonly compiled: ReadonlyMap<string, Compiler.CompiledModule>
  /** Node never evicts an ES module, so each generation after 0 assigns new URLs to the user's modules. */
  readonly getGeneration: () => number
  /** Receives the path of each user module that is resolved. */
  readonly onResolved: (path: string) => void
}

const SHARED_PACKAGES = /^(narrows-mcp|effect|@effect\/platform-node)(\/|$)/

/** Returns the path of `url` if it is a TypeScript file outside this package. */
const getTypeScriptPath = (url: string): string | undefined =>
  url.startsWith("file:") && !isPackageModule(url) && Compiler.isTypeScript(url.replace(/[?#].*/, ""))
    ? fileURLToPath(url)
    : undefined

/** Registers synchronous loader hooks, which compile TypeScript and support `--watch`, for the life of the process. */
const registerModuleHooks = ({ compiled, getGeneration, onResolved }: HookOptions): void => {
  const addGeneration = (resolution: ResolveFnOutput): ResolveFnOutput => {
    if (!isUserModule(resolution.url)) return resolution
    onResolved(fileURLToPath(resolution.url))
    const generation = getGeneration()
    if (generation === 0) return resolution
    const url = new URL(resolution.url)
    url.searchParams.set("generation", String(generation))
    return { ...resolution, url: url.href }
  }

  /** Returns the URL of the project file that `specifier` names, with its query, or else `specifier` unchanged. */
  const resolveProjectFile = (specifier: string, importer: string): string => {
    const name = specifier.replace(/\?.*/, "")
    const imports = compiled.get(importer)?.imports
    const file = imports?.has(name) ? imports.get(name) : Compiler.resolveImport(name, importer)
    return file === undefined ? specifier : pathToFileURL(file).href + specifier.slice(name.length)
  }

  /** Returns undefined for a module that Node loads by itself. */
  const readSource = (url: string, context: LoadHookContext): string | undefined => {
    const path = getTypeScriptPath(url)
    // A URL with a query requests a fresh read of the file.
    if (path !== undefined)
      return (url.includes("?") ? undefined : compiled.get(path)?.source) ?? Compiler.compile(path)
    // TypeScript allows a JSON import without `with { type: "json" }`, and Node does not.
    if (!/^file:[^?#]*\.json([?#]|$)/.test(url) || isRequire(context) || context.importAttributes.type !== undefined)
      return undefined
    return `export default JSON.parse(${JSON.stringify(new TextDecoder().decode(readFileSync(new URL(url))))})`
  }

  registerHooks({
    resolve: (specifier, context, next) => {
      if (isRequire(context) || isBuiltin(specifier)) return next(specifier, context)
      const { parentURL = "" } = context
      // Resolves to the running copies, so that nothing is loaded twice and a project needs no `node_modules`.
      if (SHARED_PACKAGES.test(specifier) && isUserModule(parentURL)) {
        return next(specifier, { ...context, parentURL: import.meta.url })
      }
      const importer = getTypeScriptPath(parentURL)
      return addGeneration(next(importer === undefined ? specifier : resolveProjectFile(specifier, importer), context))
    },
    load: (url, context, next) => {
      const source = readSource(url, context)
      return source === undefined ? next(url, context) : { format: "module", source, shortCircuit: true }
    }
  })
}

export interface Module {
  readonly file: string
  readonly exports: unknown
}

export interface Importer {
  readonly load: (file: string) => Effect.Effect<Module, LoadError>
  /** The imported paths. The set never shrinks: a file that fails to load is in no cache, but must be watched. */
  readonly listFiles: Effect.Effect<ReadonlySet<string>>
  /** Makes the next import of each file read it from disk. */
  readonly invalidate: Effect.Effect<void>
}

const { cache } = createRequire(import.meta.url)

const loadModule: Importer["load"] = (file) =>
  Effect.tryPromise({
    try: async () => {
      const namespace: { readonly default?: unknown } = await import(pathToFileURL(file).href).catch(
        (error: unknown) => {
          // Node omits the source position of a syntax error in an ES module.
          if (error instanceof SyntaxError) Compiler.checkSyntax(file)
          throw error
        }
      )
      // Node exposes `module.exports` of a CommonJS module as `default`, which must not count as a default export.
      const isCommonJs = "default" in namespace && cache[realpathSync(file)]?.exports === namespace.default
      return { file, exports: isCommonJs ? namespace.default : namespace }
    },
    catch: (error) => makeLoadError(file, error)
  })

/**
 * Registers the hooks for the life of the process, since a handler may import modules at any time. `precompiledFiles`
 * and their static imports are compiled once, immediately.
 */
export const make = Effect.fnUntraced(function* (precompiledFiles: ReadonlyArray<string>): Effect.fn.Return<Importer> {
  const compiledModules = yield* Effect.promise(() => Compiler.compileAll(precompiledFiles))
  const importedFiles = new Set<string>()
  let generation = 0
  setSourceMapsSupport(true)
  registerModuleHooks({
    compiled: compiledModules,
    getGeneration: () => generation,
    onResolved: (path) => importedFiles.add(path)
  })
  // The last registered hook runs first, so its errors name the importing user module.
  if (isStandaloneBuild) enableStandalone()

  const files = Effect.sync(() => {
    for (const file of Object.keys(cache)) if (isUserModule(pathToFileURL(file).href)) importedFiles.add(file)
    return importedFiles
  })
  const evictModules = Effect.map(files, (paths) => {
    for (const file of paths) delete cache[file]
    generation++
  })
  return { load: loadModule, listFiles: files, invalidate: evictModules }
})
