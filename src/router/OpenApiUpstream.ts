/** A REST API as an upstream. All callers share its tools, and each tool resolves the caller's credential per call. */
import * as Effect from "effect/Effect"
import type * as Schedule from "effect/Schedule"
import type * as Scope from "effect/Scope"
import * as Stream from "effect/Stream"
import * as Struct from "effect/Struct"
import * as Backoff from "../internal/Backoff.ts"
import { releaseOnError } from "../internal/ReleaseOnError.ts"
import type { OpenApiBackend } from "../config/Backend.ts"
import * as OpenApi from "../openapi/OpenApi.ts"
import * as McpError from "../protocol/McpError.ts"
import type { Feature } from "../server/feature/Feature.ts"
import { InFlightCounter } from "../internal/InFlightCounter.ts"
import { kinds, type UpstreamCatalog } from "./UpstreamCatalog.ts"
import type { Upstream } from "./Upstream.ts"

/** Loads the OpenAPI description in the background, and retries a failed load until the `restart` schedule ends. */
export const make = Effect.fnUntraced(function* (
  backend: OpenApiBackend & Pick<OpenApi.Options, "callerTokens">,
  catalog: UpstreamCatalog,
  restart: Schedule.Schedule<unknown> = Backoff.makeCappedSchedule("250 millis", "30 seconds")
): Effect.fn.Return<Upstream, never, Scope.Scope> {
  const inFlight = new InFlightCounter()
  const tools = new Map<unknown, Feature<"tools", unknown>>()

  // The router applies `filters` itself, and `OpenApi.tools` rejects a restriction that it would not enforce.
  const credentials = Struct.pick(backend.credentials, ["schemes", "callers"])
  yield* releaseOnError(OpenApi.tools({ ...Struct.omit(backend, ["filters"]), credentials })).pipe(
    Effect.tapError((error) => catalog.recordFailure(error.message)),
    Effect.retry(restart),
    Effect.flatMap((loadedTools) => {
      for (const tool of loadedTools) tools.set(tool.definition.name, tool)
      for (const kind of kinds)
        catalog.setList(kind, kind === "tools" ? loadedTools.map(({ definition }) => definition) : [])
      return catalog.recordSuccess(undefined)
    }),
    Effect.catch(() =>
      Effect.logWarning(`${backend.name}: The description is not loaded again, because the restart schedule has ended`)
    ),
    Effect.forkScoped
  )

  return {
    catalog,
    awaitIdle: inFlight.awaitIdle,
    request: (method, params, ctx) => {
      const tool = method === "tools/call" ? tools.get(params.name) : undefined
      return tool === undefined
        ? Effect.fail(McpError.resourceNotFound(String(params.uri)))
        : inFlight.run(tool.run({ ...params, name: tool.definition.name }, ctx))
    },
    watchResource: () => Effect.succeed(Stream.never),
    onSessionEnded: () => Effect.void,
    closeCallerInstance: () => Effect.void,
    onRootsChanged: () => Effect.void,
    hasListOverrides: () => false,
    getListOverrides: () => undefined,
    getActivity: Effect.succeed({ instances: 1, endpoints: [] })
  }
})
