/** Tests the client's use of undici: HTTP/1.1 on every TLS connection, and no effect on the global `fetch`. */
import { execFile, execFileSync, spawnSync } from "node:child_process"
import { once } from "node:events"
import { readFileSync } from "node:fs"
import { createSecureServer } from "node:http2"
import { connect as connectTcp } from "node:net"
import { join } from "node:path"
import { getCACertificates, setDefaultCACertificates } from "node:tls"
import { promisify } from "node:util"
import { afterEach, describe, expect, it, onTestFinished, vi } from "vitest"
import { WebSocketServer } from "ws"
import { makeTemporaryDirectory } from "../router/support.ts"
import { root } from "../support/command.ts"
import { startMockServer, MODERN_VERSION, connectClient } from "./mock.ts"

afterEach(() => vi.unstubAllEnvs())

const trustNewCertificate = () => {
  const cwd = makeTemporaryDirectory()
  const opensslArguments =
    "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout key -out cert"
  const subjectAltName = "subjectAltName=IP:127.0.0.1,DNS:mcp.test"
  execFileSync("openssl", [...opensslArguments.split(" "), "-addext", subjectAltName], { cwd, stdio: "ignore" })
  const [key, cert] = ["key", "cert"].map((name) => readFileSync(join(cwd, name), "utf8"))
  const previousCertificates = getCACertificates()
  setDefaultCACertificates([cert])
  onTestFinished(() => setDefaultCACertificates(previousCertificates))
  return { key, cert }
}

/** Starts a TLS server that prefers HTTP/2 and records each connection's TLS negotiation. */
const listenWithH2 = async (certificate) => {
  const server = createSecureServer({ ...certificate, allowHTTP1: true })
  const connections = []
  server.on("secureConnection", (socket) => {
    connections.push({ isH2: socket.alpnProtocol === "h2", servername: socket.servername })
    onTestFinished(() => void socket.destroy())
  })
  await once(server.listen(0, "127.0.0.1"), "listening")
  onTestFinished(() => void server.close())
  return { server, connections, port: server.address().port }
}

const respondToDiscovery = (frame) =>
  JSON.stringify({
    jsonrpc: "2.0",
    id: JSON.parse(frame).id,
    result: { supportedVersions: [MODERN_VERSION], capabilities: {} }
  })

const startServer = async (certificate) => {
  const tlsServer = await listenWithH2(certificate)
  tlsServer.server.on("request", async (request, response) => {
    const body = respondToDiscovery(Buffer.concat(await request.toArray()))
    response.writeHead(200, { "content-type": "application/json" }).end(body)
  })
  new WebSocketServer({ server: tlsServer.server }).on("connection", (socket) =>
    socket.on("message", (frame) => socket.send(respondToDiscovery(frame)))
  )
  return tlsServer
}

describe.skipIf(spawnSync("openssl", ["version"]).error)("with a TLS peer that advertises h2", () => {
  it("uses HTTP/1.1 on a direct connection", async () => {
    const { connections, port } = await startServer(trustNewCertificate())
    await connectClient({ url: `https://127.0.0.1:${port}/mcp` })
    expect(connections).toMatchObject([{ isH2: false }])
  })

  it("uses HTTP/1.1 to a proxy that forwards plain HTTP", async () => {
    const { connections, port } = await startServer(trustNewCertificate())
    vi.stubEnv("http_proxy", `https://127.0.0.1:${port}`)
    vi.stubEnv("no_proxy", "other.test")
    await connectClient({ url: "http://mcp.test/mcp" })
    expect(connections).toMatchObject([{ isH2: false }])
  })

  it.each(["https", "wss"])("uses HTTP/1.1 to a proxy and inside its tunnel, for %s", async (scheme) => {
    const certificate = trustNewCertificate()
    const origin = await startServer(certificate)
    const proxy = await listenWithH2(certificate)
    proxy.server.on("connect", (_, socket) => {
      socket.write("HTTP/1.1 200 OK\r\n\r\n")
      const upstream = connectTcp(origin.port, "127.0.0.1").on("error", () => socket.destroy())
      socket
        .on("error", () => upstream.destroy())
        .pipe(upstream)
        .pipe(socket)
    })
    vi.stubEnv("https_proxy", `https://127.0.0.1:${proxy.port}`)
    vi.stubEnv("no_proxy", "other.test")
    await connectClient({ url: `${scheme}://mcp.test/mcp`, connectTimeout: 5000 })
    expect(proxy.connections).toMatchObject([{ isH2: false }])
    expect(origin.connections).toEqual([{ isH2: false, servername: "mcp.test" }])
  })
})

const runProgram = async (program: string, ...args: Array<string>) =>
  (await promisify(execFile)(process.execPath, ["--input-type=module", "-e", program, ...args], { cwd: root })).stdout

it("connects without loading undici's index, which installs a global dispatcher", async () => {
  const { url } = await startMockServer(MODERN_VERSION)
  const program = `
    const { connect } = await import("narrows-mcp/promise")
    await (await connect({ url: process.argv[1] })).close()
    const { cache, resolve } = process.getBuiltinModule("node:module").createRequire(import.meta.url)
    console.log(resolve("undici/lib/dispatcher/pool.js") in cache, resolve("undici/lib/global.js") in cache)`
  expect(await runProgram(program, url)).toBe("true false\n")
})

it("loads undici's index without replacing the dispatcher of the global fetch", async () => {
  const program = `
    const { loadUndici } = await import("./src/internal/Undici.ts")
    const { Agent, getGlobalDispatcher } = await loadUndici()
    console.log(getGlobalDispatcher() instanceof Agent)`
  expect(await runProgram(program)).toBe("false\n")
})
