/** Tests the Redis layer against production setups: failover, clusters, ACLs, `maxmemory` and TLS. */
import { execFileSync, spawnSync } from "node:child_process"
import { once } from "node:events"
import { readFileSync } from "node:fs"
import { type AddressInfo, connect, createServer, type Server, type Socket } from "node:net"
import { join } from "node:path"
import { createServer as createTlsServer } from "node:tls"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import * as Logger from "effect/Logger"
import * as ManagedRuntime from "effect/ManagedRuntime"
import { Bus, EventStore, SessionStore } from "narrows-mcp"
import * as Redis from "narrows-mcp/redis"
import { describe, expect, it, onTestFinished } from "vitest"
import { waitUntil, makeTemporaryDirectory } from "../router/support.ts"
import { getFreePort } from "../support/ports.ts"
import { joinNodes, migrateSlot, startClusterNode } from "../support/redis-topologies.ts"
import { hasRedis, type RedisOptions, startRedis } from "../support/redis.ts"

const handshake = { version: "2025-11-25", capabilities: {} } as const
const retention = { maxEvents: 10, maxBytes: 1000, ttlMs: 600_000 }

const startRedisForTest = async (options?: RedisOptions) => {
  const redis = await startRedis(options)
  onTestFinished(redis.stop)
  return redis
}

const openStores = async (options: Redis.Options) => {
  const logs: Array<string> = []
  const logger = Logger.layer([Logger.make(({ message }) => logs.push(String(message)))])
  const runtime = ManagedRuntime.make(Layer.provide(Redis.layer({ timeout: 10_000, ...options }), logger))
  onTestFinished(() => runtime.dispose())
  const sessions = await runtime.runPromise(SessionStore.SessionStore.use(Effect.succeed))
  const createSession = (id: string, ttlMs = 600_000) =>
    Effect.runPromise(sessions.create(id, handshake, { ttlMs, max: 99 }))
  return {
    logs,
    createSession,
    sessions,
    hasSession: async (id: string) => (await Effect.runPromise(sessions.touch(id, 600_000))) !== undefined,
    appendEvent: () =>
      runtime.runPromise(
        EventStore.EventStore.use((store) => store.append({ group: "g", stream: "s" }, { events: ["e"], retention }))
      ),
    isReady: () => runtime.runPromise(Effect.isSuccess(Bus.Bus.use((bus) => bus.check)))
  }
}

const listenOnFreePort = async (server: Server) => {
  onTestFinished(() => void server.close())
  await once(server.listen(0, "127.0.0.1"), "listening")
  return (server.address() as AddressInfo).port
}

const pipeToPort = (port: number, socket: Socket) => {
  const upstream = connect(port, "127.0.0.1")
  for (const side of [socket, upstream])
    side.on("error", () => {}).on("close", () => (socket.destroy(), upstream.destroy()))
  socket.pipe(upstream).pipe(socket)
}

describe.skipIf(!hasRedis)("the Redis layer", () => {
  it("disconnects from a demoted primary, and is not ready until the address reaches the new primary", async () => {
    const [oldPrimary, newPrimary] = [await startRedisForTest(), await startRedisForTest()]
    let currentPrimary = oldPrimary
    const port = await listenOnFreePort(createServer((socket) => pipeToPort(currentPrimary.port, socket)))
    const { createSession, hasSession, isReady, logs } = await openStores({ url: `redis://127.0.0.1:${port}` })
    await createSession("before")

    await oldPrimary.sendCommand("REPLICAOF", "127.0.0.1", `${await getFreePort()}`)
    await expect(createSession("during")).rejects.toThrow("Redis")
    await waitUntil(() => expect(logs.join()).toContain("READONLY"))
    const getConnectionCount = async () =>
      Number(/total_connections_received:(\d+)/.exec(await oldPrimary.sendCommand("INFO"))![1])
    const initialCount = await getConnectionCount()
    await waitUntil(async () =>
      expect((await isReady()) || (await getConnectionCount()) > initialCount + 40).toBe(true)
    )
    expect(await isReady()).toBe(false)

    currentPrimary = newPrimary
    await waitUntil(() => createSession("after"))
    expect([await hasSession("after"), logs.at(-1)]).toEqual([true, "Reconnected to Redis"])
  })

  it("rejects a Sentinel at startup", async () => {
    const sentinel = await startRedisForTest({ sentinel: true })
    await expect(openStores({ url: sentinel.url })).rejects.toMatchObject({
      message: expect.stringContaining("This address is a Redis Sentinel"),
      option: "url"
    })
  })

  it("logs why each Sentinel reports no primary, without a password", async () => {
    const [sentinel, closedPort] = [await startRedisForTest({ sentinel: true, password: "right" }), await getFreePort()]
    const hosts = `127.0.0.1:${closedPort},127.0.0.1:${sentinel.port}`
    for (const [password, reason] of [
      ["hunter2", "WRONGPASS"],
      ["right", "No such master"]
    ]) {
      const { isReady, logs } = await openStores({ url: `redis+sentinel://${hosts}/typo?sentinelPassword=${password}` })
      expect(await isReady()).toBe(false)
      for (const text of ['No Sentinel reports the primary "typo"', "ECONNREFUSED", reason])
        expect(logs[0]).toContain(text)
      expect(logs.join()).not.toContain(password)
    }
  })

  it.each(["", "?sentinelPassword=hunter2"])(
    "names sentinelPassword if a Sentinel rejects the login %j",
    async (query) => {
      const { port } = await startRedisForTest({ sentinel: true, password: "right" })
      const { logs } = await openStores({ url: `redis+sentinel://:right@127.0.0.1:${port}/primary${query}` })
      expect(logs[0]).toContain("?sentinelPassword= in the URL")
    }
  )

  it("keeps its sessions when a cluster of one node gains a shard", async () => {
    const [firstNode, secondNode] = [await startClusterNode(), await startClusterNode()]
    for (const node of [firstNode, secondNode]) onTestFinished(node.stop)
    await firstNode.sendCommand("CLUSTER", "ADDSLOTSRANGE", "0", "16383")
    const oldStores = await openStores({ url: firstNode.url })
    await waitUntil(() => oldStores.createSession("old"))
    await joinNodes([firstNode, secondNode])
    await migrateSlot(await firstNode.sendCommand("CLUSTER", "KEYSLOT", "{sessions}"), firstNode, secondNode)

    const newStores = await openStores({ url: secondNode.url })
    await waitUntil(() => newStores.createSession("new"))
    for (const { hasSession } of [oldStores, newStores])
      expect(await waitUntil(async () => [await hasSession("old"), await hasSession("new")])).toEqual([true, true])
  })

  it.each([
    ["volatile-lru", "100mb", [expect.stringContaining("maxmemory-policy volatile-lru")]],
    ["allkeys-lfu", "0", []],
    ["noeviction", "100mb", []]
  ])("with the policy %s and maxmemory %s warns only if keys can be evicted", async (policy, maxmemory, expected) => {
    const redis = await startRedisForTest({ args: ["--maxmemory-policy", policy, "--maxmemory", maxmemory] })
    expect((await openStores({ url: redis.url })).logs).toEqual(expected)
  })

  it("logs NOPERM for an ACL user with no channels, and works with the documented permissions", async () => {
    const redis = await startRedisForTest()
    await redis.sendCommand(..."ACL SETUSER app on >secret +@all -@dangerous resetchannels ~narrows:*".split(" "))
    const { appendEvent, createSession, isReady, logs } = await openStores({
      url: redis.url.replace("//", "//app:secret@")
    })
    expect([await isReady(), logs]).toEqual([false, [expect.stringMatching(/NOPERM.*channel/)]])

    await redis.sendCommand("ACL", "SETUSER", "app", "&narrows:*")
    await waitUntil(() => createSession("a"))
    await appendEvent()
  })

  it("leaves no key without an expiry when a script fails partway", async () => {
    const redis = await startRedisForTest()
    const { appendEvent } = await openStores({ url: redis.url })
    await redis.sendCommand("ACL", "SETUSER", "default", "-publish")
    await expect(appendEvent()).rejects.toThrow("Redis rejected a command")
    expect(await redis.sendCommand("INFO", "keyspace")).toContain("keys=3,expires=3")
  })

  it("logs each new reason for an outage, with the addresses that were tried", async () => {
    const redis = await startRedisForTest({ password: "right" })
    await redis.kill()
    const { logs } = await openStores({ url: `redis://:wrong@localhost:${redis.port}` })
    await redis.start()
    await waitUntil(() => expect(logs.at(-1)).toContain("WRONGPASS"))
    expect(logs[0]).toContain(`ECONNREFUSED 127.0.0.1:${redis.port}`)
  })

  it("reloads its scripts after SCRIPT FLUSH, and isolates databases", async () => {
    const redis = await startRedisForTest()
    const [firstStores, secondStores] = [
      await openStores({ url: `${redis.url}/1` }),
      await openStores({ url: `${redis.url}/2` })
    ]
    await firstStores.createSession("a")
    await redis.sendCommand("SCRIPT", "FLUSH")
    await firstStores.createSession("b")
    expect([await firstStores.hasSession("b"), await secondStores.hasSession("b")]).toEqual([true, false])
  })

  it("at maxmemory rejects new sessions with an OOM error, and still reads and deletes existing ones", async () => {
    const redis = await startRedisForTest()
    const firstStores = await openStores({ url: redis.url })
    await firstStores.createSession("a")
    await Effect.runPromise(firstStores.sessions.update("a", { _tag: "Subscribe", uri: "note:1" }))
    await redis.sendCommand("CONFIG", "SET", "maxmemory", "1")
    await expect(firstStores.createSession("b")).rejects.toThrow("(OOM)")
    expect(await firstStores.hasSession("a")).toBe(true)
    await Effect.runPromise(firstStores.sessions.update("a", { _tag: "Unsubscribe", uri: "note:1" }))
    await Effect.runPromise(firstStores.sessions.delete("a"))
    expect(await firstStores.hasSession("a")).toBe(false)
  })

  describe("when sessions exceed maxTotalBytes", () => {
    const uri = "x".repeat(10_000)
    const fillSessionStore = async () => {
      const redis = await startRedisForTest()
      const openReplica = () => openStores({ url: redis.url, maxTotalBytes: 25_000 })
      const [firstStores, secondStores] = [await openReplica(), await openReplica()]
      for (const id of ["a", "b", "c"]) await firstStores.createSession(id)
      for (const id of ["a", "b"]) await Effect.runPromise(firstStores.sessions.update(id, { _tag: "Subscribe", uri }))
      return { redis, ...secondStores }
    }

    it("evicts the least recently used session for a subscription on any replica, and `expire` reports it", async () => {
      const { hasSession, redis, sessions } = await fillSessionStore()
      await Effect.runPromise(sessions.update("c", { _tag: "Subscribe", uri }))
      expect([await hasSession("a"), await hasSession("b"), await hasSession("c")]).toEqual([false, true, true])
      expect(await redis.sendCommand("KEYS", "*:id:a")).toEqual([])
      expect(await Effect.runPromise(Effect.all([sessions.size, sessions.expire]))).toEqual([2, ["a"]])
    })

    it("evicts the least recently used session for a large handshake", async () => {
      const largeHandshake = { ...handshake, clientInfo: { name: uri } }
      const { sessions } = await fillSessionStore()
      expect(await Effect.runPromise(sessions.create("d", largeHandshake, { ttlMs: 600_000, max: 99 }))).toEqual(["a"])
    })

    it("releases a session's bytes on unsubscribe, expiry and deletion", async () => {
      const { createSession, redis, sessions } = await fillSessionStore()
      const getSizes = () => redis.sendCommand("HGETALL", "narrows:v1:{sessions}:sizes")
      await Effect.runPromise(sessions.update("a", { _tag: "Unsubscribe", uri }))
      expect(await redis.sendCommand("HGET", "narrows:v1:{sessions}:sizes", "id:a")).toBe(
        await redis.sendCommand("HGET", "narrows:v1:{sessions}:sizes", "id:c")
      )
      await createSession("brief", 1)
      await waitUntil(async () => expect(await Effect.runPromise(sessions.expire)).toEqual(["brief"]))
      for (const id of ["a", "b", "c"]) await Effect.runPromise(sessions.delete(id))
      expect(await getSizes()).toEqual([])
    })
  })

  describe.skipIf(spawnSync("openssl", ["version"]).error)("over TLS", () => {
    const createCertificate = () => {
      const cwd = makeTemporaryDirectory()
      const request = "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=localhost"
      execFileSync("openssl", [...request.split(" "), "-addext", "subjectAltName=DNS:localhost"], {
        cwd,
        stdio: "pipe"
      })
      const [cert, key] = [join(cwd, "cert.pem"), join(cwd, "key.pem")]
      return { files: { cert, key }, cert: readFileSync(cert), key: readFileSync(key) }
    }

    it("verifies the server's certificate, and presents the client certificate that Redis requires by default", async () => {
      const { cert, files, key } = createCertificate()
      const port = `${await getFreePort()}`
      const certificates = [
        "--tls-cert-file",
        files.cert,
        "--tls-key-file",
        files.key,
        "--tls-ca-cert-file",
        files.cert
      ]
      await startRedisForTest({ args: ["--tls-port", port, ...certificates] })
      const url = `rediss://localhost:${port}`
      const untrustingClient = await openStores({ url })
      expect([await untrustingClient.isReady(), untrustingClient.logs[0]]).toEqual([
        false,
        expect.stringMatching(/self.signed/)
      ])
      expect(await (await openStores({ url, tls: { ca: cert, cert, key } })).isReady()).toBe(true)
    })

    /** Returns the arguments of a server that accepts only TLS on `port`, and the `tls` option of its clients. */
    const createTlsSetup = () => {
      const { cert, files, key } = createCertificate()
      const getArgs = (port: number) =>
        Object.entries({ port, "cert-file": files.cert, "key-file": files.key, "ca-cert-file": files.cert }).flatMap(
          ([name, value]) => [`--tls-${name}`, `${value}`]
        )
      return { getArgs, tls: { ca: cert, cert, key } }
    }

    it("connects to a Sentinel and to the primary whose IP address it reports", async () => {
      const { getArgs, tls } = createTlsSetup()
      const [primaryPort, sentinelPort] = [await getFreePort(), await getFreePort()]
      const primary = await startRedisForTest({ password: "data", args: getArgs(primaryPort) })
      const sentinel = await startRedisForTest({ sentinel: true, args: getArgs(sentinelPort) })
      await sentinel.sendCommand("SENTINEL", "MONITOR", "primary", "127.0.0.1", `${primaryPort}`, "1")
      const openSentinelStores = (host: string) =>
        openStores({ url: `rediss+sentinel://:data@${host}:${sentinelPort}/primary/2?prefix=app`, tls })
      await (await openSentinelStores("localhost")).createSession("a")
      expect(await primary.sendCommand("INFO", "keyspace")).toContain("db2:keys=3")
      expect((await openSentinelStores("127.0.0.1")).logs[0]).toContain("does not match certificate")
    })

    it("connects to each shard of a cluster", async () => {
      const { getArgs, tls } = createTlsSetup()
      const tlsPorts = [await getFreePort(), await getFreePort()]
      const nodes = []
      for (const [index, tlsPort] of tlsPorts.entries()) {
        const node = await startClusterNode(undefined, { args: [...getArgs(tlsPort), "--tls-cluster", "yes"] })
        onTestFinished(node.stop)
        await node.sendCommand("CLUSTER", "ADDSLOTSRANGE", `${index * 8192}`, `${index * 8192 + 8191}`)
        nodes.push(node)
      }
      await joinNodes(nodes)
      const { createSession } = await openStores({ url: `rediss://localhost:${tlsPorts[0]}`, tls })
      for (const id of "abcdefghij") await createSession(id)
      for (const node of nodes) expect(await node.sendCommand("DBSIZE")).toBeGreaterThan(0)
    })

    it("sends the host name as SNI", async () => {
      const { cert, key } = createCertificate()
      const redis = await startRedisForTest()
      const serverNames = new Set()
      const tlsProxy = createTlsServer(
        { cert, key },
        (socket) => (serverNames.add(socket.servername), pipeToPort(redis.port, socket))
      )
      await openStores({ url: `rediss://localhost:${await listenOnFreePort(tlsProxy)}`, tls: { ca: cert } })
      expect([...serverNames]).toEqual(["localhost"])
    })

    it("rejects `tls` options with a redis:// URL", () =>
      expect(openStores({ url: "redis://127.0.0.1", tls: {} })).rejects.toThrow("must start with rediss://"))
  })
})
