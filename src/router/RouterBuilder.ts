/** Builds a router from its config, guards, backends and server, and defines the `Router` service. */
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import * as Option from "effect/Option"
import * as Scope from "effect/Scope"
import * as Semaphore from "effect/Semaphore"
import * as Struct from "effect/Struct"
import type { Config } from "../config/Config.ts"
import type { ConfigError } from "../config/ConfigError.ts"
import type * as LockConfig from "../config/Lock.ts"
import { version } from "../config/Package.ts"
import type * as ProfilesConfig from "../config/Profiles.ts"
import type { GuardError } from "../guard/GuardError.ts"
import * as Metrics from "../guard/Metrics.ts"
import * as OptionLayers from "../guard/OptionLayers.ts"
import type { Profile } from "../guard/Profiles.ts"
import * as GuardSet from "../guard/reload/GuardSet.ts"
import * as Codec from "../protocol/Codec.ts"
import type * as Registry from "../server/feature/Registry.ts"
import type { DefinitionChange } from "../server/Middleware.ts"
import { Sampler } from "../server/Sampler.ts"
import * as Server from "../server/Server.ts"
import { LeaseStore } from "../store/LeaseStore.ts"
import { Partition } from "../store/Partition.ts"
import { Store } from "../store/Store.ts"
import type { StoreError } from "../store/StoreError.ts"
import { forwardingCodec } from "../transport/ForwardingCodec.ts"
import * as BackendRegistry from "./BackendRegistry.ts"
import * as BackendRestarts from "./BackendRestarts.ts"
import * as ConfigSource from "./ConfigSource.ts"
import * as ViewRouting from "./extensions/ViewRouting.ts"
import * as DefinitionMonitor from "./lock/DefinitionMonitor.ts"
import * as Lock from "./lock/Lock.ts"
import type { LockFile } from "./lock/LockFile.ts"
import { IsSingleUser } from "./mcp/Credentials.ts"
import type * as Naming from "./Naming.ts"
import type { FindUpstream } from "./owners/Ownership.ts"
import * as ProfileRouting from "./ProfileRouting.ts"
import * as Reloader from "./reload/Reloader.ts"
import * as RouterBudget from "./RouterBudget.ts"
import * as RouterConflictCheck from "./RouterConflictCheck.ts"
import * as RoutingProvider from "./RoutingProvider.ts"
import * as RuleCheck from "./RuleCheck.ts"
import * as RunningBackend from "./RunningBackend.ts"
import * as Status from "./Status.ts"
import type { IsolatedInstance } from "./Upstream.ts"

/** The state of a running router. Endpoints that receive only the server can read this service from its `context`. */
export class Router extends Context.Service<
  Router,
  {
    /** The config as it was loaded at start-up. Reloads do not change this value. */
    readonly config: Config
    /** The status of each backend in directory order, followed by the invalid config entries. */
    readonly status: Effect.Effect<ReadonlyArray<Status.BackendStatus>>
    /** Waits until the first listing attempt of every backend has succeeded or failed. */
    readonly settled: Effect.Effect<void>
    /** A message for each pattern and caller id of the config that matches nothing in the backends' current lists. */
    readonly unmatchedRules: Effect.Effect<ReadonlyArray<string>>
    /** Returns whether the router currently has a backend with this name. */
    readonly has: (backend: string) => boolean
    /** The differences between the backends' definitions and the lock file. Empty if `lock` is not set. */
    readonly lockDifferences: Effect.Effect<ReadonlyArray<DefinitionChange>>
    /** @internal Lists each backend under all configured credentials, and returns the contents of a lock file. */
    readonly fetchDefinitions: Effect.Effect<LockFile>
    /** @internal Returns the backend's newest `limit` isolated instances, whose endpoints `status` omits. */
    readonly listOtherInstances: (backend: string, limit: number) => Effect.Effect<ReadonlyArray<IsolatedInstance>>
    /** @internal Returns whether a lock file is enforced. */
    readonly hasLock: () => boolean
    /** @internal Returns the changes to the config, the directory and the lock file that are not in effect. */
    readonly listConfigProblems: () => ReadonlyArray<Reloader.ConfigProblem>
    /** @internal Replaces the backend's processes and connections. Calls in flight finish on the previous ones. */
    readonly restart: (backend: string) => Effect.Effect<void>
    /** @internal Returns the names of the current profiles and groups. */
    readonly listAudiences: () => ProfileRouting.Audiences
    /** @internal Returns the current profile with this name. */
    readonly findProfile: (name: string) => Profile | undefined
  }
>()("narrows/Router") {}

/** The errors that prevent a router from starting. An unavailable backend does not prevent start-up. */
export type Failure = ConfigError | GuardError | StoreError

/**
 * Server, guard and resilience options, which override the config's. There is no `cache` option, because a router's
 * lists change with its backends.
 */
export interface Options<P extends Server.Component = never>
  extends
    Omit<Server.Options<P>, "cache" | "name" | "version">,
    OptionLayers.Options,
    ProfilesConfig.Options,
    LockConfig.Options,
    RunningBackend.ResilienceOptions {
  /**
   * The server name that is reported to clients. It also separates the state of routers that share a Redis.
   * @default the config's `name`, or "narrows"
   */
  readonly name?: string | undefined
  /**
   * The server version that is reported to clients.
   * @default the version of this package
   */
  readonly version?: string | undefined
  /** @internal Exposes the names of the only backend without sanitizing or truncating them. */
  readonly preservesNames?: boolean | undefined
}

/** Most large values only pass through a router, so its server and its clients leave them encoded. */
const withForwardingCodec = <A, E, R>(effect: Effect.Effect<A, E, R>): Effect.Effect<A, E, R> =>
  Codec.Codec.use((codec) => Effect.provideService(effect, Codec.Codec, Codec.isJson(codec) ? forwardingCodec : codec))

/** Starts a router that also serves the features in `registry`, which the Promise API adds to. */
export const make = Effect.fnUntraced(function* (
  source: ConfigSource.Source,
  options: Options<Server.Component>,
  registry: Registry.Registry
): Effect.fn.Return<Context.Context<Router | Server.Server>, Failure, Scope.Scope> {
  const watchedConfig = yield* ConfigSource.watchConfig(source)
  const config = yield* watchedConfig.current
  const { allowedHosts, allowedOrigins, instructions } = config
  if (config.chat !== undefined && Option.isNone(yield* Effect.serviceOption(Sampler))) {
    yield* Effect.logWarning("Router.layer starts no model for the config's `chat`. Provide Chat.layerOpenAi to it")
  }
  const name = options.name ?? config.name
  const settings = {
    allowedHosts,
    allowedOrigins,
    instructions,
    ...config.settings,
    ...options,
    name: name ?? "narrows",
    version: options.version ?? version
  }

  const services = yield* Layer.build(
    OptionLayers.layerWithOverrides(
      Struct.omit(config, [...GuardSet.sectionNames, "results"]),
      Struct.omit(options, [...GuardSet.sectionNames, "results"])
    )
  )
  const trustProxy = options.trustProxy ?? config.trustProxy
  const buildGuards = yield* Effect.provide(GuardSet.makeBuilder({ ...options, trustProxy }), services)
  const directory = yield* ConfigSource.openExternalDirectory(config)
  const resolvePlan = yield* Reloader.makePlanner(options)
  const inputs = { config, services: yield* directory.services }
  const guards = yield* buildGuards(config)
  yield* RuleCheck.validateCallerIds(config.backends, guards.sections.auth)
  yield* RuleCheck.validateAccountAuth(config.backends, guards.sections.auth)
  const plan = yield* resolvePlan(inputs, guards)
  const deployment: Reloader.DeploymentRef = { current: { ...inputs, guards, plan } }
  yield* ProfileRouting.validateNames(guards.profiles, plan.backends)
  const findProfile = (profileName: string) => deployment.current.guards.profiles?.byName.get(profileName)
  const getProfile: ProfileRouting.GetProfile = ({ profile }) =>
    profile === undefined ? undefined : findProfile(profile)
  const getLockPath = (currentDeployment: Reloader.Deployment): string | undefined =>
    options.lock ?? currentDeployment.config.lock
  const lock = yield* Lock.make(getLockPath(deployment.current))

  // Forked before the engine is built, so it closes after the engine: calls finish while their backends still run.
  const backendScope = yield* Scope.fork(yield* Effect.scope)
  const middleware = [...guards.middleware, ...(options.middleware ?? [])]
  const { context, engine } = yield* Effect.provide(Server.prepare({ ...settings, middleware }), services)
  const { catalog, chain, changeLog, cluster, codec } = engine

  const provideStore = Effect.provide(Context.pick(Store)(services))
  const modes = ProfileRouting.makeModes([config, options], getProfile)
  let hasDiscovery = modes.isNeeded(guards.profiles)
  const reservedNames = modes.listReservedNames(guards.profiles)
  const rules: Naming.Rules = {
    get separator() {
      return deployment.current.config.separator
    },
    get maxNameLength() {
      return deployment.current.config.maxNameLength
    },
    reserved: reservedNames,
    preservesNames: options.preservesNames
  }
  const loadAccounts = yield* Effect.promise(() => import("./accounts/Accounts.ts")).pipe(
    Effect.flatMap((Accounts) =>
      Accounts.make({
        rules,
        listBackends: () => backendRegistry.listBackends(),
        getSections: () => deployment.current.guards.sections
      })
    ),
    Effect.tap((accounts) => Effect.sync(() => chain.replace([], accounts.middleware))),
    Scope.provide(backendScope),
    provideStore,
    Effect.cached
  )
  const findUpstream: FindUpstream = (backendName, callerId) => {
    const runningBackend = backendRegistry.listBackends().find(({ backend }) => backend.name === backendName)
    return (
      runningBackend && {
        backend: runningBackend.backend,
        upstream: RunningBackend.getUpstream(runningBackend, callerId)
      }
    )
  }
  // A single user's children run with that user's files and credentials, so no other process may share them.
  const leaseStore = (yield* IsSingleUser) ? undefined : Context.getOrUndefined(context, LeaseStore)
  const ownership =
    leaseStore &&
    (yield* (yield* Effect.promise(() => import("./owners/Ownership.ts"))).make(engine, leaseStore, findUpstream))
  const backendRegistry: BackendRegistry.UpdatableBackendRegistry = yield* BackendRegistry.make(plan, {
    loadAccounts,
    ownership,
    policies: Struct.pick(settings, ["maxMessageBytes", "maxDepth", "retry", "breaker", "restart"]),
    notifySession: (sessionId, notification) =>
      Effect.suspend(() =>
        Effect.ignore(changeLog.publish({ _tag: "Direct", sessionId, frame: codec.encode(notification) }))
      )
  }).pipe(Scope.provide(backendScope), provideStore)
  const ruleCheck = { backendRegistry, rules, engine, getAuth: () => deployment.current.guards.sections.auth }
  const monitor = DefinitionMonitor.make(backendRegistry, lock, chain)
  const updateLock = yield* Semaphore.make(1)
  const restarts = yield* provideStore(BackendRestarts.make(backendRegistry, deployment, updateLock))
  const listConfigProblems = (): ReadonlyArray<Reloader.ConfigProblem> => {
    const toProblems = (type: Reloader.ConfigProblem["type"], problemSource: string, message: string | undefined) =>
      message === undefined ? [] : [{ type, source: problemSource, message }]
    return [
      ...toProblems("rejected", "config", watchedConfig.getRejection?.()),
      ...(deployment.rejection === undefined ? [] : [deployment.rejection]),
      ...toProblems("rejected", "lock file", lock.getRejection()),
      ...toProblems("pending", "config", Reloader.describePendingChanges(config, deployment.current.config))
    ]
  }
  const router = Router.of({
    config,
    status: Effect.gen(function* () {
      const { skipped } = deployment.current.config
      return [
        ...(yield* Effect.forEach(backendRegistry.listBackends(), restarts.getStatus)),
        ...skipped.map(Status.getSkippedStatus)
      ]
    }),
    settled: backendRegistry.waitUntil(() => BackendRegistry.isSettled(backendRegistry)),
    unmatchedRules: Effect.suspend(() => RuleCheck.findUnmatchedRules(ruleCheck)),
    has: (backendName) => backendRegistry.listBackends().some(({ backend }) => backend.name === backendName),
    lockDifferences: Effect.sync(monitor.listDifferences),
    fetchDefinitions: monitor.fetchDefinitions,
    listOtherInstances: (backendName, limit) =>
      Status.listOtherInstances(
        backendRegistry.listBackends().find(({ backend }) => backend.name === backendName),
        limit
      ),
    hasLock: () => lock.getFile() !== undefined,
    listConfigProblems,
    restart: restarts.restart,
    listAudiences: () => ProfileRouting.listAudiences(deployment.current.guards.sections),
    findProfile
  })

  const routingProvider = RoutingProvider.make({
    backendRegistry,
    rules,
    lock,
    catalog,
    isRestricted: (caller) => chain.visibility(caller).length > 0
  })
  yield* Effect.forkScoped(
    ViewRouting.run(
      { backendRegistry, rules, getTable: routingProvider.getTable, listProviders: catalog.listProviders },
      chain
    ),
    {
      startImmediately: true
    }
  )
  const routing = ProfileRouting.withInstructions(routingProvider, getProfile)
  const features = [routing, ...(options.features ?? [])]
  const scoping = { getMode: modes.getMode, listsLocalTools: true }
  const discovery = hasDiscovery ? scoping : undefined
  const server = yield* Effect.provide(
    Server.start({ engine, discovery, context: Context.add(context, Router, router) }, registry, features),
    Context.add(services, Router, router)
  )
  if (name === undefined && (yield* Effect.provide(Partition, services)).isShared) {
    const getServerNames = Effect.sync(() => deployment.current.config.backends.map((backend) => backend.name))
    yield* RouterConflictCheck.rejectUnrelatedRouters(cluster, getServerNames)
  }
  yield* Effect.forkScoped(RuleCheck.reportUnmatchedRules(ruleCheck))
  yield* Effect.forkScoped(monitor.run)
  const onLockChange = Effect.andThen(
    monitor.report,
    Effect.forEach(
      ["tools", "resources"] as const,
      (kind) => Effect.ignore(server.notify({ _tag: "ListChanged", kind }), { log: "Warn" }),
      { discard: true }
    )
  )
  const watchLock = Effect.suspend(() => lock.watch(getLockPath(deployment.current), onLockChange))
  yield* watchLock

  const installBudget = yield* Effect.provide(
    RouterBudget.makeInstaller(engine, { results: options.results ?? config.results, trustProxy }, getProfile),
    services
  )
  yield* installBudget(guards.profiles)

  const prepareDeployment = Effect.fnUntraced(function* (nextDeployment: Reloader.Deployment) {
    yield* ProfileRouting.validateNames(nextDeployment.guards.profiles, nextDeployment.plan.backends)
    yield* lock.validatePath(getLockPath(nextDeployment))
    yield* installBudget(nextDeployment.guards.profiles)
    if (hasDiscovery || !modes.isNeeded(nextDeployment.guards.profiles)) return
    hasDiscovery = true
    const DiscoveryProvider = yield* Effect.promise(() => import("../server/discovery/DiscoveryProvider.ts"))
    // The first provider, as in `Server.start`.
    const provider = yield* Effect.provide(DiscoveryProvider.make(engine, scoping), services)
    catalog.replaceProviders([provider, ...catalog.providers])
  })
  yield* Effect.forkScoped(
    Reloader.run({
      watchedConfig,
      directory,
      deployment,
      backendRegistry,
      updateLock,
      server,
      replaceMiddleware: chain.replace,
      reservedNames,
      buildGuards,
      resolvePlan,
      prepareDeployment,
      onApplied: Effect.andThen(watchLock, RuleCheck.logUnmatchedRules(ruleCheck))
    }).pipe(provideStore)
  )
  const samples = Effect.map(router.status, (backends) => backends.flatMap(Status.toMetricSamples))
  yield* Effect.provideService(Metrics.contribute(samples), Server.Server, server)
  return Context.add(Context.make(Router, router), Server.Server, server)
}, withForwardingCodec)
