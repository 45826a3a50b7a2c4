/** The load generators. Each generator minimizes its CPU use, because it shares the machine with the subject. */
import assert from "node:assert/strict"
import { once } from "node:events"
import { createInterface } from "node:readline"
import { Pool } from "undici"
import { WebSocket } from "ws"
import { CONNECTIONS, measureRequests, type Setup, startHttpSubject, startSubject, type Subject } from "./harness.ts"
import { makeRequestSerializer, LEGACY, initialize, initialized, type Probe, STATELESS } from "./requests.ts"

export const baseHeaders = { "content-type": "application/json", accept: "application/json, text/event-stream" }

export const makeHttpClient = (origin: string) => {
  const pool = new Pool(origin, { connections: CONNECTIONS })
  const sendRequest = (path: string, headers: Record<string, string>, body?: string) =>
    new Promise<{ headers: Record<string, any>; text: string }>((resolve, reject) => {
      const chunks: Array<Buffer> = []
      let responseHead: { status: number; headers: Record<string, any> }
      pool.dispatch(
        { path, method: body === undefined ? "GET" : "POST", headers, body: body ?? null },
        {
          onRequestStart: () => {},
          onResponseStart: (_, status, headers) => void (responseHead = { status, headers }),
          onResponseData: (_, chunk) => void chunks.push(chunk),
          onResponseEnd: () => {
            const text = Buffer.concat(chunks).toString()
            if (responseHead.status < 300) resolve({ headers: responseHead.headers, text })
            else reject(new Error(`HTTP ${responseHead.status} ${text}`))
          },
          onResponseError: (_, error) => reject(error)
        }
      )
    })

  /** Opens a session and returns its request headers. */
  const openSession = async (extraHeaders = {}, path = "/mcp") => {
    const id = (await sendRequest(path, { ...baseHeaders, ...extraHeaders }, JSON.stringify(initialize))).headers[
      "mcp-session-id"
    ]
    const headers: Record<string, string> = {
      ...baseHeaders,
      ...extraHeaders,
      "mcp-protocol-version": LEGACY,
      ...(id && { "mcp-session-id": id })
    }
    await sendRequest(path, headers, JSON.stringify(initialized))
    return headers
  }

  return { sendRequest, openSession, [Symbol.asyncDispose]: () => pool.destroy() }
}

/** Parses the last message of a response body, which is either JSON or an event stream. */
export const parseFinalMessage = (text: string) =>
  JSON.parse(text.startsWith("{") ? text : text.slice(text.lastIndexOf("data: ") + 6).split("\n", 1)[0]!)

const verifyResponse = (probe: Probe, id: number, message: any, text: string) => {
  assert.ok(message.id === id && message.result !== undefined, text.slice(0, 200))
  probe.verifyResult(message.result, text)
}

type HttpClient = ReturnType<typeof makeHttpClient>

/** Returns the sets of headers that requests rotate over: on a legacy version, one session for each connection. */
export const openSessions = async (
  client: HttpClient,
  version: string,
  { method, params }: Probe,
  extraHeaders: Record<string, string>,
  path: string
): Promise<Array<Record<string, string>>> => {
  if (version !== STATELESS)
    return await Promise.all(Array.from({ length: CONNECTIONS }, () => client.openSession(extraHeaders, path)))
  const targetName = params.name ?? params.uri
  const mcpHeaders = {
    "mcp-protocol-version": STATELESS,
    "mcp-method": method,
    ...(targetName !== undefined && { "mcp-name": targetName as string })
  }
  return [{ ...baseHeaders, ...extraHeaders, ...mcpHeaders }]
}

/** Returns a function that sends and verifies one request. */
export const makeHttpRequester = async (
  client: HttpClient,
  version: string,
  probe: Probe,
  extraHeaders = {},
  path = "/mcp"
) => {
  const sessions = await openSessions(client, version, probe, extraHeaders, path)
  const serializeRequest = makeRequestSerializer(probe, version)
  let lastId = 0
  let verifiedResponse: string | undefined
  return async () => {
    const id = ++lastId
    const { text } = await client.sendRequest(path, sessions[id % sessions.length]!, serializeRequest(id))
    // A response that equals a verified response except for its id is also correct, and comparing is far cheaper than parsing.
    const normalizedText = text.replace(`"id":${id}`, '"id":0')
    if (normalizedText !== verifiedResponse) verifyResponse(probe, id, parseFinalMessage(text), text)
    verifiedResponse = normalizedText
  }
}

export const measureHttp = async (
  subject: Subject,
  version: string,
  probe: Probe,
  { concurrency = CONNECTIONS, headers = {}, path = "/mcp" } = {}
) => {
  await using client = makeHttpClient(subject.origin)
  return await measureRequests(
    () => subject.readMetric("cpu"),
    await makeHttpRequester(client, version, probe, headers, path),
    concurrency
  )
}

export const makeHttpBenchmark =
  (subjectName: string, setup: Setup, version: string, probe: Probe, options?: Parameters<typeof measureHttp>[3]) =>
  async () => {
    await using subject = await startHttpSubject(subjectName, setup)
    return await measureHttp(subject, version, probe, options)
  }

/** Measures `probe` over a duplex transport, matching responses to requests by id. */
const measureDuplex = async (
  subject: Subject,
  probe: Probe,
  concurrency: number,
  writeFrame: (frame: string) => void,
  addFrameListener: (onFrame: (frame: string) => void) => void
) => {
  const pendingRequests = new Map<number, (message: any, text: string) => void>()
  addFrameListener((text) => {
    const message = JSON.parse(text)
    pendingRequests.get(message.id)?.(message, text)
    pendingRequests.delete(message.id)
  })
  const exchangeFrames = (id: number, frame: string) =>
    new Promise<[any, string]>((resolve) => {
      pendingRequests.set(id, (...response) => resolve(response))
      writeFrame(frame)
    })
  await exchangeFrames(0, JSON.stringify(initialize))
  writeFrame(JSON.stringify(initialized))
  const serializeRequest = makeRequestSerializer(probe, LEGACY)
  let lastId = 0
  const sendRequest = async () => {
    const id = ++lastId
    verifyResponse(probe, id, ...(await exchangeFrames(id, serializeRequest(id))))
  }
  const exitFailure = once(subject.child, "exit").then(() => Promise.reject(new Error("The subject process exited")))
  return Promise.race([measureRequests(() => subject.readMetric("cpu"), sendRequest, concurrency), exitFailure])
}

export const measureStdio = (subject: Subject, probe: Probe, concurrency = CONNECTIONS) => {
  const { stdin, stdout } = subject.child
  stdin!.on("error", () => {})
  return measureDuplex(
    subject,
    probe,
    concurrency,
    (frame) => stdin!.write(`${frame}\n`),
    (onFrame) => createInterface(stdout!).on("line", onFrame)
  )
}

export const makeStdioBenchmark =
  (subjectName: string, setup: Setup, probe: Probe, concurrency?: number) => async () => {
    await using subject = startSubject(subjectName, setup)
    return await measureStdio(subject, probe, concurrency)
  }

export const makeWebSocketBenchmark =
  (subjectName: string, setup: Setup, probe: Probe, concurrency = CONNECTIONS) =>
  async () => {
    await using subject = await startHttpSubject(subjectName, setup)
    const socket = new WebSocket(`${subject.origin}/ws`, "mcp")
    await once(socket, "open")
    return await measureDuplex(
      subject,
      probe,
      concurrency,
      (frame) => socket.send(frame),
      (onFrame) => socket.on("message", (data) => onFrame((data as Buffer).toString()))
    ).finally(() => socket.terminate())
  }
