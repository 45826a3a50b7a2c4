/** The routes below `/console/api/catalog/`. Each request passes through the middleware as the admin. */
import * as Effect from "effect/Effect"
import * as Queue from "effect/Queue"
import * as Schema from "effect/Schema"
import * as Stream from "effect/Stream"
import * as Apps from "../../protocol/Apps.ts"
import * as Mcp from "../../protocol/Mcp.ts"
import * as McpError from "../../protocol/McpError.ts"
import type { Router } from "../../router/Router.ts"
import type { Engine } from "../../server/engine/Engine.ts"
import { LIST_NAMES } from "../../server/engine/Listeners.ts"
import type { Route } from "../../server/http/Routes.ts"
import * as InProcessClient from "../../server/InProcessClient.ts"
import { type ConnectionInfo, responseOnlyChannel } from "../../server/Request.ts"
import * as ApiRoutes from "../ApiRoutes.ts"
import type { Source } from "../EventStream.ts"
import type { StreamEvent } from "../StreamApi.ts"
import * as AppFrame from "./AppFrame.ts"
import * as Api from "./CatalogApi.ts"
import * as Entries from "./Entries.ts"
import * as ShellCommands from "./ShellCommands.ts"

interface Dependencies extends ApiRoutes.Dependencies {
  readonly engine: Pick<Engine, "activeWork" | "catalog" | "listeners" | "requestRunner" | "settings">
}

/** The page lists the whole catalog again after each event. */
const MIN_CHANGE_INTERVAL_MS = 500

/** A server may list a tool only for a client that can render its app. */
const capabilities = { extensions: { [Apps.EXTENSION_ID]: Apps.settings } }

const profile = Schema.optional(Schema.String)
const entryFields = { profile, kind: Schema.Literals(Api.kinds), key: Schema.String }

const methods = {
  tools: "tools/call",
  prompts: "prompts/get",
  resources: "resources/read",
  resourceTemplates: "resources/read",
  skills: "resources/read"
} as const

/** Emits an event when any list changes. */
export const makeSource =
  ({ engine }: Dependencies): Source =>
  (connectionInfo) =>
    Stream.callback<StreamEvent>(
      Effect.fnUntraced(
        function* (queue) {
          const { caller } = InProcessClient.make(engine, connectionInfo)
          const listener = yield* engine.listeners.open(caller, { lists: LIST_NAMES, uris: [] })
          yield* listener.relay(() => Effect.asVoid(Queue.offer(queue, { type: "catalog" })))
        },
        // At `maxListeners`, the page still lists the catalog again whenever it gains the focus.
        (subscription) => Effect.ignore(subscription)
      ),
      { bufferSize: 1, strategy: "sliding" }
    ).pipe(Stream.throttle({ cost: () => 1, units: 1, duration: MIN_CHANGE_INTERVAL_MS }))

/** `mcpPath` is the path of the MCP endpoint. `router` is undefined if the server is not a router. */
export const make = (
  server: Dependencies,
  router: Router["Service"] | undefined,
  mcpPath: string
): ReadonlyArray<Route> => {
  const { engine } = server
  const { catalog } = engine

  const checkProfile = (name: string, { principal }: ConnectionInfo): Effect.Effect<void, McpError.McpError> => {
    const isAdmitted = router?.findProfile(name)?.admits(principal)
    if (isAdmitted === true) return Effect.void
    const reason = isAdmitted === undefined ? "does not exist" : "admits none of your groups"
    return Effect.fail(
      McpError.httpRejection(isAdmitted === undefined ? 404 : 403, `The profile ${McpError.quoteText(name)} ${reason}`)
    )
  }

  const makeRoute = <A extends Api.Audience>(
    name: string,
    body: Schema.Decoder<A>,
    computeResponse: (body: A, client: InProcessClient.InProcessClient) => Effect.Effect<unknown, McpError.McpError>
  ): Route =>
    ApiRoutes.makeJsonRoute(
      server,
      `catalog/${name}`,
      body,
      Effect.fnUntraced(function* (parsedBody, connectionInfo) {
        if (parsedBody.profile !== undefined) yield* checkProfile(parsedBody.profile, connectionInfo)
        const profileInfo = { ...connectionInfo, profile: parsedBody.profile }
        const client = InProcessClient.make(engine, profileInfo, responseOnlyChannel, capabilities)
        return yield* computeResponse(parsedBody, client)
      })
    )

  return [
    AppFrame.route,
    makeRoute("audiences", Schema.Struct({ profile }), () =>
      Effect.sync((): Api.AudienceNames => ({
        ...(router?.listAudiences() ?? { profiles: [], groups: [] }),
        hasAuthentication: server.hasAuthentication()
      }))
    ),
    makeRoute("list", Schema.Struct({ profile, group: Schema.optional(Schema.String) }), ({ group }, client) =>
      Effect.map(Entries.list(catalog, client), (entries) =>
        group === undefined ? entries : entries.filter(Entries.makeGroupFilter(catalog, client.caller, group))
      )
    ),
    makeRoute("detail", Schema.Struct(entryFields), ({ key, kind }, client) =>
      Entries.getDetail(catalog, client, kind, key)
    ),
    makeRoute(
      "complete",
      Schema.Struct({ ...entryFields, name: Schema.String, value: Schema.String, context: Mcp.JsonObject }),
      ({ context, key, kind, name, value }, client) =>
        client.request("completion/complete", {
          ref: kind === "prompts" ? { type: "ref/prompt", name: key } : { type: "ref/resource", uri: key },
          argument: { name, value },
          context: { arguments: context }
        })
    ),
    // Reads a file of a skill or of the app of the tool `appKey`, which may read only its own server's resources.
    makeRoute(
      "read",
      Schema.Struct({ profile, uri: Schema.String, appKey: Schema.optional(Schema.String) }),
      ({ appKey, uri }, client) => {
        const getBackend = (kind: Mcp.Kind, key: string) => catalog.getOwner(kind, key, client.caller)?.backend
        const isAllowed = appKey === undefined || getBackend("resources", uri) === getBackend("tools", appKey)
        return isAllowed ? client.readResource(uri) : Effect.fail(Entries.makeNotFoundError(uri))
      }
    ),
    makeRoute(
      "app-tool",
      Schema.Struct({ profile, appKey: Schema.String, name: Schema.String }),
      ({ appKey, name }, client) => Entries.findAppTool(catalog, client, appKey, name)
    ),
    makeRoute(
      "commands",
      Schema.Struct({
        ...entryFields,
        arguments: Mcp.JsonObject,
        uri: Schema.optional(Schema.String),
        baseUrl: Schema.String
      }),
      Effect.fnUntraced(function* (body, { caller }) {
        const tool = body.kind === "tools" ? yield* catalog.getDefinition("tools", body.key, caller) : undefined
        const path = body.profile === undefined ? mcpPath : `${mcpPath.replace(/\/$/, "")}/${body.profile}`
        return ShellCommands.format({
          url: body.baseUrl + path,
          needsCredential: server.hasAuthentication(),
          method: methods[body.kind],
          name: body.uri ?? body.key,
          arguments: body.arguments,
          inputSchema: tool?.inputSchema ?? {}
        })
      })
    )
  ]
}
