/** Distinguishes user modules from this package's modules, and configures the resolution of library imports. */
import { registerHooks, type ResolveFnOutput } from "node:module"
import { fileURLToPath } from "node:url"

export const PACKAGE_CODE_URL: URL = new URL("..", import.meta.url)

export const isPackageModule = (url: string): boolean => url.startsWith(PACKAGE_CODE_URL.href)

export const isUserModule = (url: string): boolean =>
  url.startsWith("file:") && !isPackageModule(url) && !url.includes("/node_modules/")

/** `registerHooks` hooks also run for `require`. */
export const isRequire = ({ conditions = [] }: { readonly conditions?: Iterable<string> }): boolean =>
  [...conditions].includes("require")

/**
 * Caches module resolution. Node resolves a specifier again for each importing file, and reads the package's whole
 * `exports` map each time. Effect's modules import each other about 2,000 times.
 */
export const enableCache = (): void => {
  const cache = new Map<string, ResolveFnOutput>()
  const effectUrl = new URL(".", import.meta.resolve("effect/Effect")).href
  registerHooks({
    resolve: (specifier, context, next) => {
      const { parentURL = "" } = context
      // User files are not cached, because they may be created or deleted under `--watch`.
      if (!parentURL.startsWith("file:") || isUserModule(parentURL) || isRequire(context))
        return next(specifier, context)
      const key = specifier.startsWith(".")
        ? new URL(specifier, parentURL).href
        : `${specifier} ${parentURL.slice(0, parentURL.lastIndexOf("/"))}`
      // Effect's modules import each other by their exact paths, which need no file system lookup.
      if (parentURL.startsWith(effectUrl) && key.startsWith(effectUrl))
        return { format: "module", url: key, shortCircuit: true }
      return cache.getOrInsertComputed(key, () => {
        const { format, url } = next(specifier, context)
        return { format, url, shortCircuit: true }
      })
    }
  })
}

/** The directory of the build that contains Effect. */
const STANDALONE_URL = new URL("../../dist/standalone/", import.meta.url).href

export const isStandaloneBuild: boolean = import.meta.url.startsWith(STANDALONE_URL)

export const getStandaloneUrl = (entry: "main" | "promise"): string => `${STANDALONE_URL}${entry}.js`

/** The specifiers that load the installed Effect. */
const EFFECT_SPECIFIER = /^(effect(\/.+)?|narrows-mcp(\/(redis|sql|testing))?)$/

/**
 * Resolves `narrows-mcp/promise` to the standalone build, and rejects every import of the installed Effect, whose
 * values the bundled copy could misread.
 */
export const enableStandalone = (): void => {
  const promiseUrl = new URL("promise/index.js", PACKAGE_CODE_URL).href
  registerHooks({
    resolve: (specifier, context, next) => {
      if (EFFECT_SPECIFIER.test(specifier)) {
        const { parentURL = "" } = context
        const importer = parentURL.startsWith("file:") ? fileURLToPath(parentURL) : "The program"
        throw new Error(
          `${importer} imports "${specifier}", but standalone mode supports only "narrows-mcp/promise". ` +
            "Run the program without --standalone and narrows-mcp/standalone"
        )
      }
      const resolution = next(specifier, context)
      return resolution.url === promiseUrl ? { ...resolution, url: getStandaloneUrl("promise") } : resolution
    }
  })
}
