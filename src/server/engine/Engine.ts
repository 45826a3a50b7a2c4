/** Composes the engine's components. Each consumer declares the members that it needs with `Pick`. */
import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import type * as Mcp from "../../protocol/Mcp.ts"
import * as DurableTools from "../durable/DurableTools.ts"
import * as TaskRelay from "../durable/TaskRelay.ts"
import * as HandlerErrors from "../feature/HandlerErrors.ts"
import * as RoundTrips from "../input/RoundTrips.ts"
import * as ServerRequests from "../input/ServerRequests.ts"
import * as Tasks from "../input/Tasks.ts"
import type { Middleware } from "../Middleware.ts"
import type { ServerView } from "../ServerView.ts"
import type { Settings } from "../Settings.ts"
import * as Dispatch from "./Dispatch.ts"
import * as EngineServices from "./EngineServices.ts"
import * as ErrorMapping from "./ErrorMapping.ts"
import * as RequestRunner from "./RequestRunner.ts"
import * as RuleReporter from "./RuleReporter.ts"
import * as Sessions from "./Sessions.ts"

export interface Engine extends EngineServices.EngineServices {
  readonly view: ServerView
  readonly requestRunner: RequestRunner.RequestRunner
  /** Makes a `RequestRunner` for methods outside MCP. `dispatch` runs a handler for `handlerMethods`. */
  readonly makeRunner: (
    dispatch: RequestRunner.Dispatch,
    handlerMethods?: ReadonlySet<string>
  ) => RequestRunner.RequestRunner
  readonly sessions: Sessions.Sessions
  readonly durableTools: DurableTools.DurableTools
  readonly serverRequests: ServerRequests.ServerRequests
  readonly ruleReporter: RuleReporter.RuleReporter
  /** Rejects new requests, ends notification streams, and waits up to `shutdownTimeout` for calls to finish. */
  readonly drain: Effect.Effect<void>
}

const makeView = (
  {
    activeWork,
    catalog,
    chain,
    changeLog,
    listeners,
    stores
  }: Pick<Engine, "activeWork" | "catalog" | "chain" | "changeLog" | "listeners" | "stores">,
  sessions: Sessions.Sessions,
  info: Mcp.Implementation
): ServerView => ({
  info,
  catalog,
  hasAuthentication: () => chain.hasAuthentication,
  notify: (change) => ErrorMapping.mapToUnavailable(changeLog.publish(change)),
  awaitShutdown: activeWork.draining.await,
  listOperations: () => new Set([...activeWork.listWork(), ...activeWork.passiveWork]),
  listSessionIds: sessions.listIdsByOwner,
  endSession: sessions.end,
  countSessions: ErrorMapping.mapToUnavailable(stores.sessions.size),
  reportApproval: (event) => chain.onApproval(event),
  countStreams: listeners.size,
  metricSources: new Set()
})

export const make = Effect.fnUntraced(function* (
  identity: Dispatch.Identity,
  settings: Settings,
  middleware: ReadonlyArray<Middleware>
): Effect.fn.Return<Engine, never, Scope.Scope> {
  const services = yield* EngineServices.make(settings, middleware, identity.info.name)
  const { activeWork, chain, listeners } = services
  const sessions = yield* Sessions.make(services)
  const view = makeView(services, sessions, identity.info)
  const tasks = yield* Tasks.make(services, (endedTask) => chain.taskEnded(endedTask, view))
  const withMapError = HandlerErrors.withMapError(middleware)
  const durableTools = yield* DurableTools.make({ ...services, server: view, withMapError })
  const taskRelay = yield* TaskRelay.make({ ...services, server: view, withMapError })
  const run = yield* RoundTrips.make(services, tasks)
  const makeRunner: Engine["makeRunner"] = (dispatch, handlerMethods) =>
    RequestRunner.make(services, view, dispatch, handlerMethods)
  return {
    ...services,
    view,
    sessions,
    durableTools,
    makeRunner,
    requestRunner: makeRunner(
      Dispatch.make({ ...services, server: view, run, tasks, taskRelay, durableTools }, identity)
    ),
    serverRequests: ServerRequests.make(services),
    ruleReporter: RuleReporter.make(services),
    drain: Effect.sync(listeners.closeAll).pipe(Effect.andThen(activeWork.drain), Effect.andThen(durableTools.stop))
  }
})
