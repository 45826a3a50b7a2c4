/**
 * Loads a config. An issue has one of three severities:
 *
 * - Fatal: an invalid top-level Narrows key, a misspelled Narrows key (it may be a guard), or an unsupported key that
 *   resembles a restriction, at any level.
 * - Skipped server: any other issue in a server's entry.
 * - Warning: an ignored key or an inferred unit.
 */
import * as Path from "node:path"
import * as Arr from "effect/Array"
import * as Effect from "effect/Effect"
import type { FileSystem } from "effect/FileSystem"
import * as Predicate from "effect/Predicate"
import * as Result from "effect/Result"
import type { Backend } from "./Backend.ts"
import { ConfigError, describe, makeFileError, toProblem, type Problem } from "./ConfigError.ts"
import * as Dialect from "./Dialect.ts"
import type { Document } from "./Document.ts"
import * as ValidationIssue from "./ValidationIssue.ts"
import * as Files from "./Files.ts"
import * as Detection from "./formats/Detection.ts"
import type { Options } from "./Options.ts"
import * as Paths from "./Paths.ts"
import * as TopLevelKeys from "./TopLevelKeys.ts"
import * as Servers from "./Servers.ts"

/** A server entry that was omitted because it is invalid. */
export interface Skipped {
  /** The server's name. */
  readonly name: string
  /** The reasons why the server was skipped. */
  readonly problems: ReadonlyArray<Problem>
}

/** A validated config: the top-level options and the servers. */
export interface Config extends Options {
  /** The enabled servers, in the order of the file. */
  readonly backends: ReadonlyArray<Backend>
  /** The invalid entries, with their problems. */
  readonly skipped: ReadonlyArray<Skipped>
  /** The non-fatal problems, such as ignored keys. */
  readonly warnings: ReadonlyArray<Problem>
  /** Whether the config has `mcpServers: {}`, which declares that the server list is intentionally empty. */
  readonly hasEmptyServerMap?: boolean
}

/** The options of `load`. */
export interface LoadOptions {
  /** The variables that `${NAME}` expands to. @default process.env */
  readonly env?: Files.Env | undefined
}

/** The options of `decode`. */
export interface DecodeOptions extends LoadOptions {
  /** The base directory of relative paths. @default the working directory */
  readonly workspace?: string | undefined
}

interface Source extends Document {
  readonly file: string | undefined
  readonly workspace: string
}

const DUPLICATE_KEY = "Duplicate key"

const isPathPrefix = (prefix: ValidationIssue.Path, path: ValidationIssue.Path): boolean =>
  prefix.every((segment, index) => path[index] === segment)

const makeLocator =
  ({ file, locate }: Source) =>
  (issue: ValidationIssue.ValidationIssue): Problem =>
    toProblem(issue, file, locate(issue.path))

/** Converts the path of `issue`, which is relative to a server's entry, to its key path in the file. */
const toFileIssue = (
  { path, sourceKeys }: TopLevelKeys.ServerEntry,
  issue: ValidationIssue.ValidationIssue
): ValidationIssue.ValidationIssue => ({
  ...issue,
  path: [...path, ...issue.path.map((key, index) => (index === 0 ? (sourceKeys?.get(key) ?? key) : key))]
})

const isApiDescription = ({ info, openapi, swagger }: Readonly<Record<string, unknown>>): boolean =>
  (openapi ?? swagger) !== undefined && Predicate.isObject(info)

const describeApiEntry = (file: string): string =>
  "This is an OpenAPI description, and not a config. Name it in a config file: " +
  `mcpServers: { api: { openapi: ${JSON.stringify(file)} } }`

const decodeSource = Effect.fnUntraced(
  function* (
    source: Source,
    inheritedEnv: Files.Env
  ): Effect.fn.Return<Config, ValidationIssue.ValidationError, FileSystem> {
    const { file = "", duplicateKeys, value, workspace } = source
    if (!Predicate.isObject(value))
      return yield* ValidationIssue.fail([], "Expected an object with keys such as mcpServers")
    if (isApiDescription(value)) return yield* ValidationIssue.fail([], describeApiEntry(file))
    const { format, clientKeys, root } = Detection.detectFormat(value, file)
    const client = Dialect.detectClient(file, root)
    const { env, options } = yield* TopLevelKeys.readOptions(root, inheritedEnv, workspace, client)
    const translatedEntries = format === undefined ? [] : yield* format.listServers(value, { env, file, workspace })
    const { selectedServers, warnings: listWarnings } = yield* TopLevelKeys.listServers(root, translatedEntries)
    const isInEntry = (path: ValidationIssue.Path): boolean =>
      selectedServers.some((server) => isPathPrefix(server.path, path))
    const isRead = (path: ValidationIssue.Path): boolean =>
      TopLevelKeys.isRead(path) || clientKeys.includes(String(path[0]))
    const duplicatePaths = duplicateKeys.filter((path) => isRead(path) && !isInEntry(path))
    yield* ValidationIssue.failIfAny(duplicatePaths.map((path) => ({ path, message: DUPLICATE_KEY })))
    const context = { env, workspace, client, hasChat: options.chat !== undefined }

    const backends = new Map<string, Backend>()
    const skippedEntries: Array<Skipped> = []
    const locateIssue = makeLocator(source)
    const warnings = [...TopLevelKeys.findWarnings(root), ...listWarnings].map(locateIssue)
    for (const server of selectedServers) {
      const { name, path } = server
      const duplicatePath = backends.has(name) ? path : duplicateKeys.find((candidate) => isPathPrefix(path, candidate))
      const outcome = yield* Effect.result(
        duplicatePath === undefined
          ? Servers.read(server, context)
          : ValidationIssue.fail(duplicatePath.slice(path.length), DUPLICATE_KEY)
      )
      if (Result.isFailure(outcome)) {
        const { issues } = outcome.failure
        const fatalIssues = issues.filter(Servers.isFatal)
        yield* ValidationIssue.failIfAny(fatalIssues.map((issue) => toFileIssue(server, issue)))
        skippedEntries.push({ name, problems: issues.map((issue) => locateIssue(toFileIssue(server, issue))) })
      } else if (outcome.success !== undefined) {
        backends.set(name, outcome.success.backend)
        warnings.push(...outcome.success.warnings.map((issue) => locateIssue(toFileIssue(server, issue))))
      }
    }
    const hasEmptyServerMap = Predicate.isObject(root.mcpServers) && Object.keys(root.mcpServers).length === 0
    return {
      ...options,
      ...(hasEmptyServerMap && selectedServers.length === 0 && { hasEmptyServerMap }),
      backends: Arr.fromIterable(backends.values()),
      skipped: skippedEntries,
      warnings
    }
  },
  (effect, source) =>
    Effect.mapError(effect, ({ issues }) => new ConfigError({ problems: issues.map(makeLocator(source)) }))
)

/** Logs each skipped server and each warning. */
export const logProblems = ({ skipped, warnings }: Config): Effect.Effect<void> =>
  Effect.forEach(
    [
      ...skipped.map(
        ({ name, problems }) => `Server ${JSON.stringify(name)} is skipped. ${problems.map(describe).join("; ")}`
      ),
      ...warnings.map(describe)
    ],
    (line) => Effect.logWarning(line),
    { discard: true }
  )

const NO_SERVERS =
  "The file has no enabled server. Servers are read from mcpServers, servers, mcp, mcp_servers, context_servers and extensions"

/** Fails if the config of `file` has no valid, enabled server, no `directory` and no `chat`. */
export const requireServers = (file: string, config: Config): Effect.Effect<void, ConfigError> => {
  if (config.backends.length > 0 || config.directory !== undefined || config.chat !== undefined) return Effect.void
  const names = config.skipped.map(({ name }) => JSON.stringify(name)).join(", ")
  return Effect.fail(
    makeFileError(
      file,
      names === "" ? NO_SERVERS : `None of the servers can be used. These entries are invalid: ${names}`
    )
  )
}

/** `load` without logging. */
export const read = Effect.fnUntraced(function* (
  path: string,
  options?: LoadOptions
): Effect.fn.Return<Config, ConfigError, FileSystem> {
  const file = Path.resolve(path)
  const text = yield* Files.readText(file, []).pipe(
    Effect.mapError(
      ({ issues }) => new ConfigError({ problems: issues.map((issue) => toProblem(issue, undefined, undefined)) })
    )
  )
  // Imported lazily, because most programs that import the package read no config file.
  const { parse } = yield* Effect.promise(() => import("./Document.ts"))
  const document = yield* Effect.fromResult(parse(file, text))
  return yield* decodeSource({ ...document, file, workspace: Paths.getWorkspace(file) }, options?.env ?? process.env)
})

/**
 * Reads a JSON, JSONC, YAML or TOML config file, and logs each skipped server and each warning.
 *
 * @example
 * const config = yield* Config.load("narrows.yaml")
 * const serverNames = config.backends.map((backend) => backend.name)
 */
export const load = (path: string, options?: LoadOptions): Effect.Effect<Config, ConfigError, FileSystem> =>
  Effect.tap(read(path, options), logProblems)

/** Like `load`, for an object that has the structure of a config file. */
export const decode = (value: unknown, options?: DecodeOptions): Effect.Effect<Config, ConfigError, FileSystem> =>
  Effect.suspend(() =>
    decodeSource(
      {
        value,
        duplicateKeys: [],
        locate: () => undefined,
        file: undefined,
        workspace: Path.resolve(options?.workspace ?? ".")
      },
      options?.env ?? process.env
    )
  ).pipe(Effect.tap(logProblems))
