/**
 * `npm run soak [-- calls [seed] [--cluster]]`: sends mixed calls through two routers on Redis, while clients disconnect
 * and backends are killed. `--cluster` uses three shards with replicas, and kills a primary. Fails on any incorrect
 * response, on a call that is repeated or wrongly reported as not run, and on any resource that the routers or Redis leak.
 */
import { setTimeout as sleep } from "node:timers/promises"
import { parseArgs } from "node:util"
import { sendToPrimaries } from "../support/redis-topologies.ts"
import { callKinds } from "./calls.ts"
import { runLoad, getBackendStates, MAX_CLIENT_COUNT, withPeer } from "./load.ts"
import { BACKENDS, EXPIRY_SECONDS, startCluster, USER_KEYS } from "./cluster.ts"

const { positionals, values: flags } = parseArgs({ allowPositionals: true, options: { cluster: { type: "boolean" } } })
const [calls = 1_000_000, seed = 1] = positionals.map(Number)

const killCount = Math.min(16, Math.floor(calls / 2000))

/**
 * The tolerance for what stays on the heap: 3 MiB of compiled code and resized tables, and 2 MiB of the console's history
 * of the last 15 minutes. That is about 5 bytes per call at a million calls.
 */
const HEAP_TOLERANCE_BYTES = 5 * 1024 * 1024
/** The timers of idle connections and workers vary by one or two. */
const TIMER_TOLERANCE = 2
const getTolerance = (name: string) =>
  name.endsWith("heap") ? HEAP_TOLERANCE_BYTES : name.endsWith("timers") ? TIMER_TOLERANCE : 0
const MAX_SETTLING_SECONDS = 90

await using cluster = await startCluster(flags.cluster === true)

/** Lists Redis keys other than the keyring, the change log, the store and the leases, which outlive a client. */
const listLeakedKeys = async () =>
  (await sendToPrimaries<string>(cluster.redis, "KEYS", "*")).filter(
    (key) => !/:(keyring|\{events:changes\}.*|records:.*|lease:.*)$/.test(key)
  )

/** An insert deletes a collection's expired records, so this makes one in each collection before it counts the rest. */
const countStoreRecords = async () => {
  for (const kind of ["approval", "large result"] as const) {
    const call = { backend: "http_modern", token: `final ${kind}`, isInFailover: () => false } as const
    await withPeer(cluster, (peer) => callKinds[kind]({ ...call, peer }))
  }
  const recordCounts: Record<string, number> = {}
  for (const { sendCommand } of await cluster.redis.listPrimaries())
    for (const key of await sendCommand("KEYS", "*:records:*:values"))
      // A relayed task's records outlive it by a grace period, so they have not all expired yet.
      if (!key.includes("/relayed-task")) recordCounts[key] = await sendCommand("HLEN", key)
  return recordCounts
}

/** The store's key check, one approval request, and one result with its caller's cursor and index. */
const EXPECTED_RECORD_COUNT = 5

/** Counts the leases other than the released ones, which expire after ten minutes. */
const countLeases = async () => {
  let leaseCount = 0
  for (const { sendCommand } of await cluster.redis.listPrimaries())
    for (const key of await sendCommand("KEYS", "*:lease:*"))
      if ((await sendCommand("GET", key)) !== "released") leaseCount++
  return leaseCount
}

/** Each user has a record for each backend. A session that ends during a failover leaves its records to their TTL. */
const MAX_LEASE_COUNT = BACKENDS.length * (USER_KEYS.length + (flags.cluster ? MAX_CLIENT_COUNT : 0))

const collectMetrics = async () => {
  const metrics: Record<string, number> = {}
  for (const [index, router] of cluster.routers.entries()) {
    for (const [name, value] of Object.entries(await router.getResourceUsage()))
      metrics[`router ${index + 1} ${name}`] = value
  }
  metrics["Redis keys"] = (await listLeakedKeys()).length
  // A router's subscriber may be connected to a Redis replica.
  const sendToNodes = (command: Array<string>) =>
    Promise.all(cluster.redisNodes.map((node) => node.sendCommand(...command)))
  metrics["Redis channels"] = new Set((await sendToNodes(["PUBSUB", "CHANNELS"])).flat()).size
  metrics["Redis connections"] = (await sendToNodes(["CLIENT", "LIST"])).join("").match(/ flags=[NP] /g)!.length
  return metrics
}

/** Returns the minimum of each metric over several samples, since a router also opens connections to refresh its lists. */
const waitForSteadyState = async (isExceeded: (name: string, value: number) => boolean) => {
  const deadline = Date.now() + MAX_SETTLING_SECONDS * 1000
  await sleep(EXPIRY_SECONDS * 1000)
  while ((await listLeakedKeys()).length > 0 && Date.now() < deadline) await sleep(500)
  const metrics = await collectMetrics()
  for (let sampleCount = 1; ; sampleCount++) {
    await sleep(3000)
    for (const [name, value] of Object.entries(await collectMetrics())) metrics[name] = Math.min(metrics[name]!, value)
    const exceededMetrics = Object.keys(metrics).filter((name) => isExceeded(name, metrics[name]!))
    if ((exceededMetrics.length === 0 && sampleCount >= 4) || Date.now() > deadline)
      return { metrics, exceeded: exceededMetrics }
  }
}

// Warm up first, so that the baseline includes lazily loaded and compiled code.
const warmUpResult = await runLoad(cluster, {
  calls: Math.min(calls, 50_000),
  kills: Math.min(4, killCount),
  seed: seed + 1
})
const errors = warmUpResult.errors.map((error) => `While warming up: ${error}`)

if (errors.length === 0) {
  const { metrics: baseline } = await waitForSteadyState(() => false)
  const startTime = Date.now()
  const loadResult = await runLoad(cluster, {
    calls,
    kills: killCount,
    failOver: cluster.failOver,
    seed
  })
  const elapsedSeconds = (Date.now() - startTime) / 1000
  console.log(
    `${loadResult.correct + loadResult.rejected} calls in ${elapsedSeconds.toFixed(0)} s: ${loadResult.correct} were correct,`
  )
  console.log(
    `and ${loadResult.rejected} were rejected around ${loadResult.kills} kills, ${loadResult.notRun} of them as not run.`
  )
  console.log(`${loadResult.disconnected} clients disconnected.`)
  if (flags.cluster) console.log(`${loadResult.lostSessions} sessions were lost in the failover of Redis.`)
  console.table(Object.fromEntries(loadResult.byKind))

  const { metrics, exceeded: exceededMetrics } = await waitForSteadyState(
    (name, value) => value > baseline[name]! + getTolerance(name)
  )
  console.table(
    Object.fromEntries(Object.entries(metrics).map(([name, after]) => [name, { before: baseline[name], after }]))
  )
  errors.push(...loadResult.errors, ...exceededMetrics.map((name) => `Above its baseline: ${name}`))
  errors.push(...(await listLeakedKeys()).slice(0, 5).map((key) => `Still in Redis: ${key}`))
  const leaseCount = await countLeases()
  console.log(`${leaseCount} leases remain, of at most ${MAX_LEASE_COUNT}.`)
  if (leaseCount > MAX_LEASE_COUNT) errors.push("Leases of ended sessions are still in Redis")
  const recordCounts = await countStoreRecords()
  if (Object.values(recordCounts).reduce((sum, count) => sum + count, 0) !== EXPECTED_RECORD_COUNT)
    errors.push(`The store has other records than the last calls': ${JSON.stringify(recordCounts)}`)
  for (const backend of BACKENDS) {
    const states = await getBackendStates(cluster, backend)
    if (states.some(({ hanging }) => hanging > 0)) errors.push(`A cancellation never reached ${backend}`)
  }
}

if (errors.length > 0) {
  console.error(`${errors.join("\n")}\n\nLast log output of the processes:\n${cluster.getLog()}`)
  process.exitCode = 1
}
