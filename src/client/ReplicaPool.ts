/** The replicas of one service: reconciles them with the directory, and selects one for each request. */
import { isDeepStrictEqual } from "node:util"
import * as Arr from "effect/Array"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Scope from "effect/Scope"
import * as McpError from "../protocol/McpError.ts"
import * as ResolvedEndpoint from "./ResolvedEndpoint.ts"
import type { Strategy } from "./LoadBalancer.ts"
import type { Call, CallEndpoint, Send } from "./Call.ts"
import type { ErrorFactory, ClientError } from "./ClientError.ts"
import * as Replica from "./Replica.ts"
import * as TaskIdentity from "./TaskIdentity.ts"

type Endpoint = ResolvedEndpoint.Endpoint

export interface ReplicaPool {
  readonly listReplicas: () => ReadonlyArray<Replica.Replica>
  /**
   * Replaces the endpoints, and returns whether any was added or removed. An unchanged endpoint keeps its session. A
   * removed endpoint receives no new calls, and closes after its last call.
   */
  readonly update: (endpoints: ReadonlyArray<Endpoint>) => Effect.Effect<boolean>
  /** Returns the ids of the running child processes. An id is never reused. */
  readonly listProcessIds: () => ReadonlyArray<string>
  /** Returns the ids of the child processes and the sessions, in which a server can hold state. */
  readonly listStateIds: () => ReadonlyArray<string>
  readonly send: Send
  readonly hasSpare: (call: Call) => boolean
  /** Makes the error for a request that has no available replica. */
  readonly makeUnavailableError: () => ClientError
}

export interface Options extends Replica.Options {
  readonly strategy: Strategy
  readonly makeError: ErrorFactory
}

/** Whether two entries are the same endpoint, ignoring `weight`. */
const isSameEndpoint = (a: Endpoint, b: Endpoint): boolean =>
  "open" in a || "open" in b
    ? "open" in a && "open" in b && a.open === b.open
    : isDeepStrictEqual({ ...a, weight: 1 }, { ...b, weight: 1 })

interface PoolEntry {
  readonly endpoint: Endpoint
  readonly replica: Replica.Replica
  readonly scope: Scope.Closeable
}

export const make = Effect.fnUntraced(function* (options: Options): Effect.fn.Return<ReplicaPool, never, Scope.Scope> {
  const scope = yield* Scope.fork(yield* Effect.scope, "parallel")
  let entries: ReadonlyArray<PoolEntry> = []
  let replicas: ReadonlyArray<Replica.Replica> = []

  const addReplica = Effect.fnUntraced(function* (endpoint: Endpoint, usedIds: Set<string>) {
    const resolvedEndpoint = ResolvedEndpoint.make(endpoint, options.settings.service)
    let { id } = resolvedEndpoint
    while (usedIds.has(id)) id += "+"
    usedIds.add(id)
    const replicaScope = yield* Scope.fork(scope)
    return {
      endpoint,
      replica: yield* Scope.provide(Replica.make(id, endpoint, resolvedEndpoint, options), replicaScope),
      scope: replicaScope
    }
  })

  const updateEndpoints = Effect.fnUntraced(function* (endpoints: ReadonlyArray<Endpoint>) {
    const removedEntries = [...entries]
    // Each entry matches at most one endpoint: a command that is listed twice is two child processes.
    const retainedEntries = endpoints.map((endpoint) => {
      const index = removedEntries.findIndex((entry) => isSameEndpoint(entry.endpoint, endpoint))
      return index === -1 ? undefined : removedEntries.splice(index, 1)[0]
    })
    const usedIds = new Set(retainedEntries.flatMap((entry) => entry?.replica.id ?? []))
    const nextEntries: Array<PoolEntry> = []
    for (const [index, endpoint] of endpoints.entries()) {
      const entry = retainedEntries[index] ?? (yield* addReplica(endpoint, usedIds))
      entry.replica.weight = endpoint.weight ?? 1
      nextEntries.push(entry)
    }
    entries = nextEntries
    replicas = nextEntries.map(({ replica }) => replica)
    for (const entry of removedEntries) {
      yield* Effect.forkIn(Effect.andThen(entry.replica.awaitIdle, Scope.close(entry.scope, Exit.void)), scope)
    }
    return removedEntries.length > 0 || retainedEntries.includes(undefined)
  })

  const isAvailable = (replica: Replica.Replica, call: Call): boolean =>
    replica.allowsRequest() && call.failedEndpoints?.has(replica) !== true

  const selectReplica = (call: Call): Replica.Replica | undefined => {
    const isCandidate = (replica: Replica.Replica): boolean => isAvailable(replica, call)
    if (replicas.length <= 1) return replicas.find(isCandidate)
    const availableReplicas = replicas.filter(isCandidate)
    if (!Arr.isArrayNonEmpty(availableReplicas)) return undefined
    if (availableReplicas.length === 1) return availableReplicas[0]
    const prefer = call.taskEndpointId ?? call.options.prefer
    return (
      (prefer === undefined ? undefined : availableReplicas.find(({ id }) => id === prefer)) ??
      options.strategy(availableReplicas)
    )
  }

  const makeUnavailableError = (): ClientError => {
    const [firstReplica] = replicas
    return firstReplica === undefined
      ? options.makeError("Unreachable", "not-run", "The service has no endpoints")
      : firstReplica.makeError(
          "Unreachable",
          "not-run",
          `The circuit is open after: ${firstReplica.getStatus().lastError ?? "timeouts"}`
        )
  }

  /**
   * Replicas need not share their tasks. An unknown task is therefore a transient error after a failover, unless the
   * replica that created the task has been removed. Until then, an id that can be a counter does not fail over.
   */
  const sendTaskRequest = (endpoint: CallEndpoint, ...[method, params, call]: Parameters<Send>): ReturnType<Send> => {
    const findOtherOwner = (): Replica.Replica | undefined =>
      replicas.find((replica) => replica !== endpoint && replica.id === (call.taskEndpointId ?? call.options.prefer))
    const makeOwnerError = (): ClientError | undefined =>
      findOtherOwner()?.makeError("Unreachable", "not-run", "The replica that runs the task is unavailable")
    const ownerError = TaskIdentity.isLocalId(params?.taskId) ? makeOwnerError() : undefined
    if (ownerError !== undefined) return Effect.fail(ownerError)
    return Effect.mapError(endpoint.send(method, params, call), (error) =>
      error.code === McpError.Code.InvalidParams ? (makeOwnerError() ?? error) : error
    )
  }

  const sendRequest: Send = (method, params, call) => {
    // Later round trips and polls use the replica that has the call's state, until a request to it fails.
    const endpoint =
      call.currentEndpoint !== undefined && call.failedEndpoints === undefined
        ? call.currentEndpoint
        : selectReplica(call)
    if (endpoint === undefined) return Effect.fail(makeUnavailableError())
    call.setEndpoint(endpoint)
    return method.startsWith("tasks/")
      ? sendTaskRequest(endpoint, method, params, call)
      : endpoint.send(method, params, call)
  }

  const listStateIds = (): ReadonlyArray<string> => {
    const stateIds: Array<string> = []
    for (const replica of replicas) {
      const [processId, sessionId] = [replica.getProcessId(), replica.getSessionId()]
      if (processId !== undefined) stateIds.push(processId)
      if (sessionId !== undefined) stateIds.push(sessionId)
    }
    return stateIds
  }

  return {
    listProcessIds: () => replicas.flatMap((replica) => replica.getProcessId() ?? []),
    listStateIds,
    listReplicas: () => replicas,
    update: updateEndpoints,
    send: sendRequest,
    hasSpare: (call) => replicas.some((replica) => isAvailable(replica, call)),
    makeUnavailableError
  }
})
