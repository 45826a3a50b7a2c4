/** Generates load from clients that connect, call and disconnect, while backends and a Redis primary are killed. */
import { setTimeout as sleep } from "node:timers/promises"
import { createRandom } from "../support/random.ts"
import { type Kind, callKinds, disconnectScenarios, isAvailable, isSupported, PROFILES, weights } from "./calls.ts"
import { openPeer, type Peer, createPools, RpcError } from "./wire.ts"
import { type Backend, BACKENDS, type Cluster, USER_KEYS } from "./cluster.ts"

export const MAX_CLIENT_COUNT = 64
const MAX_CALLS_PER_CLIENT = 400
const MAX_ERRORS = 20
const MIN_CALLS_AFTER_FAILOVER = 1000
const BASE_TIMEOUT_MS = 300_000
const TIMEOUT_MS_PER_CALL = 5

const actions = { ...callKinds, ...disconnectScenarios }
const weightedKinds = Object.entries(weights).flatMap(([kind, weight]) => Array<Kind>(weight).fill(kind as Kind))

/** Runs `use` with a stateless client. */
export const withPeer = async <A>(cluster: Cluster, use: (peer: Peer) => Promise<A>) => {
  const pools = createPools(cluster.routers.map(({ origin }) => origin))
  try {
    return await use(await openPeer(pools, { isStateless: true, apiKey: USER_KEYS[0]! }))
  } finally {
    await Promise.all(pools.map((pool) => pool.destroy()))
  }
}

/** Calls the `state` tool of `backend` through each router. */
export const getBackendStates = (cluster: Cluster, backend: Backend) =>
  withPeer(cluster, async (peer) => {
    const getState = async () => (await peer.sendRequest("tools/call", { name: `${backend}__state` })).structuredContent
    return [await getState(), await getState()] as Array<{ pid: number; hanging: number }>
  })

const isSessionLost = (error: unknown) => error instanceof RpcError && error.exchange?.status === 404

/** Describes each call that ran twice, or that ran although it was reported as not run. */
const findRunErrors = (runTokens: Array<string>, notRunTokens: Set<string>) => {
  const seenTokens = new Set<string>()
  return runTokens.flatMap((token) => {
    if (seenTokens.has(token)) return [`The call ${token} ran twice`]
    seenTokens.add(token)
    return notRunTokens.has(token) ? [`The call ${token} ran, and was reported as not run`] : []
  })
}

export interface LoadOptions {
  readonly calls: number
  readonly kills: number
  /** Fails a Redis primary over, after half of the calls. */
  readonly failOver?: (() => Promise<void>) | undefined
  readonly seed: number
}

export const runLoad = async (cluster: Cluster, options: LoadOptions) => {
  const random = createRandom(options.seed)
  const pools = createPools(cluster.routers.map(({ origin }) => origin))
  const deadline = Date.now() + BASE_TIMEOUT_MS + options.calls * TIMEOUT_MS_PER_CALL
  const counts = {
    correct: 0,
    rejected: 0,
    disconnected: 0,
    kills: 0,
    lostSessions: 0,
    byKind: new Map<Kind, number>()
  }
  const errors: Array<string> = []
  let startedCount = 0
  let targetCount = options.calls
  /** The tokens of the calls that were reported as not run. */
  const notRunTokens = new Set<string>()
  /** Is 1 from the kill of the Redis primary until both routers have reconnected, and then 2. */
  let redisPhase = 0
  const isFailoverPending = () => options.failOver !== undefined && redisPhase < 2
  const overlapsFailover = (initialPhase: number) => redisPhase === 1 || redisPhase !== initialPhase
  const shouldContinue = () =>
    (startedCount < targetCount || isFailoverPending()) && errors.length < MAX_ERRORS && Date.now() < deadline

  /** A backend's phase is odd from the time it is killed until both routers reach its replacement. */
  const phases = new Map(BACKENDS.map((backend) => [backend, 0]))
  const isDown = (backend: Backend) => phases.get(backend)! % 2 === 1
  const advancePhase = (backend: Backend) => phases.set(backend, phases.get(backend)! + 1)

  const attemptCall = async (peer: Peer, kind: Kind) => {
    // Calls to a killed backend fail so quickly that they would exhaust the call count, so it is rarely selected.
    const choices = BACKENDS.filter(
      (candidate) => isSupported(kind, candidate) && (!isDown(candidate) || random.nextInt(50) === 0)
    )
    const backend = random.pickItem(choices)
    const [phase, wasDown] = [phases.get(backend), isDown(backend)]
    const initialRedisPhase = redisPhase
    const isInFailover = () => overlapsFailover(initialRedisPhase)
    const token = `t${options.seed}-${startedCount++}.`
    try {
      await actions[kind]({ peer, backend, token, isInFailover })
      counts.correct++
      counts.byKind.set(kind, (counts.byKind.get(kind) ?? 0) + 1)
    } catch (error) {
      if (isSessionLost(error)) throw error
      if (error instanceof RpcError && error.isNotRun(token)) notRunTokens.add(token)
      if (error instanceof RpcError && isInFailover()) await sleep(100, counts.rejected++)
      else if (error instanceof RpcError && (wasDown || phases.get(backend) !== phase)) counts.rejected++
      else errors.push(`${kind}, ${peer.isStateless ? "stateless" : "in a session"}, at ${backend}: ${String(error)}`)
    }
  }

  const runSession = async () => {
    const peer = await openPeer(pools, {
      isStateless: random.nextInt(2) === 0,
      apiKey: random.pickItem(USER_KEYS),
      profile: random.pickItem(PROFILES)
    })
    const kinds = weightedKinds.filter((kind) => isAvailable(kind, peer))
    for (
      let remainingCount = random.nextInt(MAX_CALLS_PER_CLIENT);
      remainingCount > 0 && shouldContinue();
      remainingCount--
    )
      await attemptCall(peer, random.pickItem(kinds))
    if (random.nextInt(2) === 0 || !shouldContinue()) return peer.endSession()
    await attemptCall(peer, random.pickItem(Object.keys(disconnectScenarios)) as Kind)
    counts.disconnected++
  }

  const runClient = async () => {
    while (shouldContinue()) {
      const initialRedisPhase = redisPhase
      // A failover loses the writes that were not yet replicated, and an outage can exceed the short `sessionIdle`.
      await runSession().catch((error) =>
        isSessionLost(error) && overlapsFailover(initialRedisPhase) ? counts.lostSessions++ : Promise.reject(error)
      )
    }
  }

  const failOverRedis = async (failOver: () => Promise<void>) => {
    redisPhase = 1
    await failOver()
    // The routers reconnect within this time: the default `timeout` of a connection attempt, and a retry delay.
    await sleep(3000)
    targetCount = Math.max(targetCount, startedCount + MIN_CALLS_AFTER_FAILOVER)
    redisPhase = 2
  }

  const killBackend = async (backend: Backend) => {
    const children = backend.startsWith("stdio") ? await getBackendStates(cluster, backend) : undefined
    advancePhase(backend)
    if (children === undefined) await cluster.replaceBackend(backend)
    else for (const pid of new Set(children.map((child) => child.pid))) process.kill(pid, "SIGKILL")
    counts.kills++
    for (let attemptCount = 0; attemptCount < 300; attemptCount++) {
      await sleep(100)
      if (await getBackendStates(cluster, backend).catch(() => undefined)) return advancePhase(backend)
    }
    throw new Error(`${backend} did not recover after it was killed`)
  }

  const killPeriodically = async () => {
    while ((counts.kills < options.kills || isFailoverPending()) && shouldContinue()) {
      const isKillDue =
        counts.kills < options.kills && startedCount >= (options.calls * (counts.kills + 0.5)) / (options.kills + 1)
      if (isFailoverPending() && startedCount >= options.calls / 2) await failOverRedis(options.failOver!)
      else await (isKillDue ? killBackend(BACKENDS[counts.kills % BACKENDS.length]!) : sleep(20))
    }
  }

  // A short run has fewer clients, so that each still makes enough calls to end a session.
  const clientCount = Math.min(MAX_CLIENT_COUNT, Math.ceil(options.calls / 250))
  const jobs = [killPeriodically(), ...Array.from({ length: clientCount }, runClient)]
  await Promise.all(jobs.map((job) => job.catch((error) => errors.push(String(error)))))
  await Promise.all(pools.map((pool) => pool.destroy()))
  if (startedCount < options.calls) errors.push(`The load stopped after ${startedCount} of ${options.calls} calls`)
  errors.push(...findRunErrors(cluster.readRunTokens(), notRunTokens).slice(0, MAX_ERRORS))
  return { ...counts, notRun: notRunTokens.size, errors }
}
