/**
 * Compiles TypeScript one file at a time, using the nearest `tsconfig.json`. Node's type stripping rejects decorators,
 * enums and imports with no extension. Compilation errors are thrown, with their source position.
 */
import { existsSync } from "node:fs"
import { createRequire } from "node:module"
import { dirname, resolve } from "node:path"
import type * as Esbuild from "esbuild"

const require = createRequire(import.meta.url)

// esbuild is loaded only when there is a file to compile.
const loadEsbuild = (): typeof Esbuild => require("esbuild")

const commonOptions = { platform: "node", format: "esm", write: false, logLevel: "silent" } as const

// Synchronous, because Node's module hooks are synchronous.
const buildModule = (options: Esbuild.BuildOptions): Esbuild.BuildResult =>
  loadEsbuild().buildSync({ ...commonOptions, ...options })

export const isTypeScript = (path: string): boolean => /\.[cm]?tsx?$/.test(path)

/**
 * Always emits an ES module. Also defines `require`, `__dirname` and `__filename`, for projects that target CommonJS.
 */
const getSingleFileOptions = (file: string): Esbuild.BuildOptions => ({
  entryPoints: [file],
  outdir: dirname(file),
  target: `node${process.versions.node}`,
  sourcemap: "inline",
  keepNames: true,
  define: { __dirname: JSON.stringify(dirname(file)), __filename: JSON.stringify(file), require: "__narrowsRequire" },
  banner: { js: `const __narrowsRequire = process.getBuiltinModule("module").createRequire(import.meta.url);` }
})

const getOutputText = ({ outputFiles }: Esbuild.BuildResult): string => outputFiles?.[0]?.text ?? ""

export const compile = (file: string): string => getOutputText(buildModule(getSingleFileOptions(file)))

const getBundleOptions = (specifiers: ReadonlyArray<string>, directory: string): Esbuild.BuildOptions => ({
  stdin: {
    contents: specifiers.map((specifier) => `import ${JSON.stringify(specifier)}`).join("\n"),
    resolveDir: directory
  },
  absWorkingDir: directory,
  bundle: true,
  packages: "external",
  // By default, esbuild applies the `module` condition, which Node does not.
  conditions: [],
  // Otherwise `sideEffects` in the project's package.json would remove the imported files from the output.
  ignoreAnnotations: true,
  metafile: true
})

const emptyLoaders = Object.fromEntries(
  [".ts", ".mts", ".cts", ".tsx", ".js", ".mjs", ".cjs", ".json"].map((extension) => [extension, "empty"] as const)
)

/** Resolves `specifier` to a project file, as TypeScript would. Returns undefined for a package or a missing file. */
export const resolveImport = (specifier: string, importer: string): string | undefined => {
  try {
    const { metafile } = buildModule({ ...getBundleOptions([specifier], dirname(importer)), loader: emptyLoaders })
    const [firstImport] = metafile?.inputs["<stdin>"]?.imports ?? []
    return firstImport === undefined || firstImport.external === true
      ? undefined
      : resolve(dirname(importer), firstImport.path)
  } catch {
    // Node then reports the unresolved import, with the importing file.
    return undefined
  }
}

/** Throws if `file` or a file that it imports has a syntax error. */
export const checkSyntax = (file: string): void =>
  void buildModule({ entryPoints: [file], bundle: true, packages: "external" })

/** The result of `compile` for a file, and of `resolveImport` for each of its imports. */
export interface CompiledModule {
  readonly source: string
  readonly imports: ReadonlyMap<string, string | undefined>
}

/** Excludes dynamically imported files, which may never be imported or may change before the import. */
const collectStaticImports = (inputs: Esbuild.Metafile["inputs"]): ReadonlyArray<string> => {
  const reachedPaths = new Set(["<stdin>"])
  for (const importerPath of reachedPaths) {
    for (const { external, kind, path } of inputs[importerPath]?.imports ?? [])
      if (kind === "import-statement" && external !== true) reachedPaths.add(path)
  }
  return [...reachedPaths]
}

/**
 * Compiles `files` and their static imports concurrently, which avoids a worker thread and a round trip per import.
 * Returns an empty map on any error; the import that encounters the error then reports it.
 */
export const compileAll = async (files: ReadonlyArray<string>): Promise<ReadonlyMap<string, CompiledModule>> => {
  if (!files.some(isTypeScript)) return new Map()
  const directory = process.cwd()
  try {
    const { metafile } = await loadEsbuild().build({
      ...commonOptions,
      ...getBundleOptions(files, directory),
      loader: { ".json": "empty" }
    })
    // A type-only import is also marked external, but does not appear in the output.
    const packages = new Set(
      Object.values(metafile?.outputs ?? {}).flatMap((output) => output.imports.map(({ path }) => path))
    )
    const compileFile = async (file: string, imports: Esbuild.Metafile["inputs"][string]["imports"]) => {
      const resolvedImports = imports
        .filter(({ external, kind, path }) => kind !== "require-call" && (external !== true || packages.has(path)))
        .map(
          ({ external, original, path }) => [original ?? path, external ? undefined : resolve(directory, path)] as const
        )
        // esbuild lists a file under synthetic names if it is imported in two ways, such as with and without
        // attributes.
        .filter(([, path]) => path === undefined || existsSync(path))
      const source = getOutputText(await loadEsbuild().build({ ...commonOptions, ...getSingleFileOptions(file) }))
      return [file, { source, imports: new Map(resolvedImports) }] as const
    }
    const inputs = metafile?.inputs ?? {}
    const paths = collectStaticImports(inputs).filter(isTypeScript)
    return new Map(
      await Promise.all(paths.map((path) => compileFile(resolve(directory, path), inputs[path]?.imports ?? [])))
    )
  } catch {
    return new Map()
  } finally {
    void loadEsbuild().stop()
  }
}
