import * as Argument from "effect/cli/Argument"
import * as Command from "effect/cli/Command"
import * as Flag from "effect/cli/Flag"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import * as Option from "effect/Option"
import type { Config } from "../../config/Loader.ts"
import * as OptionLayers from "../../guard/OptionLayers.ts"
import { Overrides } from "../../server/Settings.ts"
import * as ServerRunner from "../ServerRunner.ts"
import { loadServer } from "../ServerLoader.ts"
import { makeSwitch } from "../Switches.ts"

const readConfig = Effect.fnUntraced(function* (path: string) {
  const config = yield* (yield* Effect.promise(() => import("../../config/Loader.ts"))).load(path)
  if (config.backends.length > 0)
    yield* Effect.logWarning(`The servers in ${path} are for \`narrows route\`, and are not served`)
  return config
})

export const command = Command.make(
  "serve",
  {
    path: Argument.String("file|directory").pipe(
      Argument.withDescription("TypeScript or JavaScript that exports a server, or tools, prompts and resources")
    ),
    ...ServerRunner.flags,
    config: Flag.String("config").pipe(
      Flag.withDescription("A config file with guards, limits or a chat model"),
      Flag.optional
    ),
    watch: makeSwitch("watch", "Reload when a module changes"),
    // Read by bin.ts, which selects the build.
    standalone: makeSwitch("standalone", "Start faster. The modules may import narrows-mcp/promise, but not Effect")
  },
  ({ config: file, path, watch, ...flags }) =>
    ServerRunner.run(
      flags,
      Effect.gen(function* () {
        const fileConfig: Partial<Config> = Option.isSome(file) ? yield* readConfig(file.value) : {}
        const config = ServerRunner.withDefaults(fileConfig, flags)
        const { allowedHosts, allowedOrigins, codeMode, embeddings, search, settings } = config
        const overrides = Layer.succeed(Overrides, {
          allowedHosts,
          allowedOrigins,
          codeMode,
          embeddings,
          search,
          ...settings
        })
        return {
          config,
          server: Layer.provide(yield* loadServer(path, { watch }), [OptionLayers.layer(config), overrides])
        }
      })
    )
).pipe(
  Command.withDescription("Serve the tools, prompts and resources of a file or directory."),
  Command.withExamples([
    { command: "narrows serve server.ts" },
    { command: "narrows serve tools --watch", description: "Every module in a directory" },
    { command: "narrows serve server.ts --stdio", description: "For a client that starts its servers itself" }
  ])
)
