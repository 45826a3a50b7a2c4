import { once } from "node:events"
import { brotliCompressSync, deflateSync, gzipSync } from "node:zlib"
import { it as property } from "@effect/vitest"
import * as Effect from "effect/Effect"
import * as Redacted from "effect/Redacted"
import * as Schema from "effect/Schema"
import { describe, expect, it, vi } from "vitest"
import { createRequestBody, createDocument, sendJson, startMockApi, createParameter, serveDocument } from "./support.ts"

const createSimpleDocument = (operation = {}, overrides = {}, path = "/x") =>
  createDocument(
    { [path]: { get: { operationId: "x", ...operation }, post: { operationId: "write", ...operation } } },
    overrides
  )

const createSecurity = (scheme, scopes = []) => ({
  security: [{ s: scopes }],
  components: { securitySchemes: { s: scheme } }
})
const getText = (result) => result.content.map(({ text }) => text).join("\n")
const createResponder = (status, headers, body) => ({
  respond: (_, response) => response.writeHead(status, headers).end(body)
})

describe("argument injection", () => {
  const usersDocument = createDocument({
    "/users/{id}/posts": { get: { operationId: "x" } },
    "/users/all/posts": { get: { operationId: "everyone" } },
    "/users/{id}:purge/posts": { get: { operationId: "purge" } },
    "/label/{id}": {
      get: { operationId: "label", parameters: [createParameter("path", "id", {}, { style: "label", explode: true })] }
    }
  })

  it.each(["", ".", "..", "%2e%2e", "%252E.", "..;x", "a/b", "../admin", "a\\b", "a%2Fb", "All", "7:purge", "\ud800"])(
    "rejects %j in a path",
    async (id) => {
      const { api, callTool } = await serveDocument(usersDocument, { operations: { exclude: { names: ["everyone"] } } })
      await expect(callTool("x", { id })).rejects.toThrow("Invalid arguments")
      expect(api.requests).toEqual([])
    }
  )

  it("rejects a dot segment that the label style would produce", async () => {
    const { callTool } = await serveDocument(usersDocument)
    for (const id of [".", [], ["", ""]])
      await expect(callTool("label", { id })).rejects.toThrow("Invalid arguments: id")
  })

  it("encodes a slash with encodedSlashes, and still rejects dot segments", async () => {
    const { callTool, captureRequest } = await serveDocument(usersDocument, { encodedSlashes: true })
    expect((await captureRequest("x", { id: "group/project" })).url).toBe("/users/group%2Fproject/posts")
    await expect(callTool("x", { id: "a/../../b" })).rejects.toThrow("must not contain a dot segment")
  })

  const SpecialCharacters = Schema.Array(Schema.Literals([..."./\\%?#&=;+ @:\r\n\0é😀a2eF".match(/./gsu), "..", "%2"]))

  property.effect.prop(
    "sends any text unchanged or rejects it",
    [SpecialCharacters, SpecialCharacters],
    ([pathChunks, queryChunks]) =>
      Effect.promise(async () => {
        const [id, query] = [pathChunks.join(""), queryChunks.join("")]
        const { api, callTool } = await serveDocument(
          createSimpleDocument({ parameters: [createParameter("query", "q")] }, {}, "/a/{id}/b")
        )
        const rejection = await callTool("x", { id, q: query }).then(
          () => undefined,
          (error) => error.reason._tag
        )
        if (rejection !== undefined) return expect([rejection, api.requests]).toEqual(["InvalidArguments", []])
        const url = new URL(api.requests[0].url, api.url)
        expect(url.pathname.split("/").map(decodeURIComponent)).toEqual(["", "a", id, "b"])
        expect([...url.searchParams]).toEqual([["q", query]])
      }),
    { arbitrary: { runs: 60, seed: 1 } }
  )

  it("exposes no framing or credential header as a parameter", async () => {
    const names = ["Host", "Content-Length", "Authorization", "X-HTTP-Method-Override", "X-Tenant", "X-Note"]
    const { callTool, getInputSchema, captureRequest } = await serveDocument(
      createSimpleDocument({ parameters: names.map((name) => createParameter("header", name)) }),
      {
        headers: { "x-tenant": "acme" }
      }
    )
    expect(Object.keys(getInputSchema("x").properties)).toEqual(["X_Note"])
    await expect(callTool("x", { X_Note: "a\r\nX-Tenant: other" })).rejects.toThrow("one line")
    expect((await captureRequest("x", { X_Note: "a" })).headers).toMatchObject({ "x-tenant": "acme", "x-note": "a" })
  })

  it("rejects an exploded object that sets a credential or another parameter", async () => {
    const parameters = [
      createParameter("query", "more", { type: "object" }),
      createParameter("query", "limit", { maximum: 5 })
    ]
    const { callTool, captureRequest } = await serveDocument(
      createSimpleDocument({ parameters }, createSecurity({ type: "apiKey", in: "query", name: "key" }), "/x?v=2"),
      {
        credentials: { schemes: { s: "mine" } }
      }
    )
    for (const name of ["key", "limit", "v"])
      await expect(callTool("x", { more: { [name]: 9 } })).rejects.toThrow("must not set")
    expect((await captureRequest("x", { more: { a: 1 } })).url).toBe("/x?v=2&a=1&key=mine")
  })
})

describe("the method", () => {
  it.each(["application/json", "application/x-www-form-urlencoded"])("is not overridden from %s", async (type) => {
    const schema = { properties: { a: {} }, additionalProperties: true }
    const flattenedApi = await serveDocument(createSimpleDocument({ requestBody: createRequestBody(schema, type) }))
    await expect(flattenedApi.callTool("write", { _method: "DELETE" })).rejects.toThrow('must not set "_method"')
    const nestedApi = await serveDocument(
      createSimpleDocument({ requestBody: createRequestBody({ type: "object" }, type) })
    )
    await expect(nestedApi.callTool("write", { body: { _method: "DELETE" } })).rejects.toThrow('must not set "_method"')
    const declaredApi = await serveDocument(
      createSimpleDocument({ requestBody: createRequestBody({ properties: { _method: { enum: ["PUT"] } } }, type) })
    )
    expect((await declaredApi.captureRequest("write", { _method: "PUT" })).text).toContain("PUT")
  })
})

describe("responses", () => {
  const callWithResponse = async (status, type, body, headers = {}) =>
    (
      await serveDocument(createSimpleDocument(), createResponder(status, { "content-type": type, ...headers }, body))
    ).callTool("x")

  it("returns JSON as structured content, without loss of integer precision", async () => {
    const body = '{"id":9007199254740993}'
    expect(await callWithResponse(200, "application/hal+json", body)).toEqual({
      content: [{ type: "text", text: body }],
      structuredContent: { id: 9007199254740993n }
    })
  })

  it("decodes text by its charset, and maps binary content by its media type", async () => {
    const bytes = Buffer.from([0xe9])
    expect(getText(await callWithResponse(200, "text/plain; charset=iso-8859-1", bytes))).toBe("é")
    expect((await callWithResponse(200, "image/png", bytes)).content).toEqual([
      { type: "image", data: "6Q==", mimeType: "image/png" }
    ])
    expect((await callWithResponse(200, "audio/wav", bytes)).content[0].type).toBe("audio")
    for (const mimeType of ["application/pdf", "text/plain"]) {
      expect((await callWithResponse(200, mimeType, bytes)).content[0].resource).toMatchObject({
        mimeType,
        blob: "6Q=="
      })
    }
  })

  it("decodes an unknown charset as UTF-8", async () => {
    expect((await callWithResponse(200, "application/json; charset=utf8mb4", '{"a":"é"}')).structuredContent).toEqual({
      a: "é"
    })
    expect(getText(await callWithResponse(400, "text/plain; charset=utf8mb4", "the reason"))).toContain("the reason")
  })

  it("reports the status and Location of an empty response, and the Link header", async () => {
    expect(getText(await callWithResponse(201, "text/plain", "", { location: "/x/1" }))).toBe(
      "HTTP 201 Created\nlocation: /x/1"
    )
    expect(getText(await callWithResponse(200, "application/json", "[]", { link: "</x?p=2>" }))).toBe(
      "[]\nlink: </x?p=2>"
    )
  })

  it("converts an error status to a tool error that includes the body", async () => {
    expect(await callWithResponse(404, "application/json", '{"why":"gone"}')).toEqual({
      isError: true,
      content: [{ type: "text", text: 'HTTP 404 Not Found\n{"why":"gone"}' }]
    })
  })

  it("aborts a response above maxReplyBytes", async () => {
    let responseClosed
    const handleRequest = (_, response) => {
      responseClosed = [once(response, "close")]
      response.write("x".repeat(2000))
    }
    const { callTool } = await serveDocument(createSimpleDocument(), { respond: handleRequest, maxReplyBytes: 1000 })
    expect(await callTool("x")).toMatchObject({
      isError: true,
      content: [{ text: expect.stringContaining("maxReplyBytes (1000)") }]
    })
    await responseClosed[0]
  })

  it("times out at timeouts.call, and reports an unknown outcome for a write", async () => {
    const { callTool } = await serveDocument(createSimpleDocument(), { respond: () => {}, timeouts: { call: 20 } })
    expect(getText(await callTool("x"))).toBe("The API did not respond within timeouts.call (20ms)")
    expect(getText(await callTool("write"))).toMatch(/outcome is unknown$/)
  })

  it("sends a write once when the API closes the connection", async () => {
    const { api, callTool } = await serveDocument(createSimpleDocument(), {
      respond: (_, response) => response.destroy()
    })
    expect(getText(await callTool("write"))).toMatch(/outcome is unknown$/)
    expect(api.requests).toHaveLength(1)
  })

  it("aborts the request when the call is cancelled", async () => {
    let responseClosed
    const { callTool } = await serveDocument(createSimpleDocument(), {
      respond: (_, response) => (responseClosed = [once(response, "close")])
    })
    const controller = new AbortController()
    const outcome = callTool("x", {}, { signal: controller.signal }).catch(() => "cancelled")
    await vi.waitUntil(() => responseClosed, 10_000)
    controller.abort()
    expect(await outcome).toBe("cancelled")
    await responseClosed[0]
  })
})

describe("redirects", () => {
  const headers = { "x-key": "secret-key" }
  const createRedirect = (status, location) => ({
    headers,
    respond: ({ url }, response) =>
      url === "/x" ? response.writeHead(status, { location }).end() : sendJson(response, {})
  })

  it("follows a same-origin redirect", async () => {
    expect(
      await (await serveDocument(createSimpleDocument(), createRedirect(302, "/y"))).captureRequest("x")
    ).toMatchObject({
      url: "/y",
      headers
    })
    expect(
      await (await serveDocument(createSimpleDocument(), createRedirect(307, "/y"))).captureRequest("write")
    ).toMatchObject({
      url: "/y",
      method: "POST"
    })
    expect(
      await (await serveDocument(createSimpleDocument(), createRedirect(303, "/y"))).captureRequest("write")
    ).toMatchObject({
      url: "/y",
      method: "GET"
    })
  })

  it("reports a redirect that is cross-origin, loops, or would change a write to GET", async () => {
    const otherApi = await startMockApi()
    for (const [name, status, location] of [
      ["x", 307, otherApi.url],
      ["x", 302, "/x"],
      ["write", 301, "/y"]
    ]) {
      const result = await (
        await serveDocument(createSimpleDocument(), createRedirect(status, location))
      ).callTool(name)
      expect(result.isError).toBe(true)
      expect(getText(result)).toContain(`location: ${location}`)
    }
    expect(otherApi.requests).toEqual([])
  })
})

describe("credentials", () => {
  it("are redacted from an error response", async () => {
    const handleRequest = ({ headers, url }, response) =>
      sendJson(response, { url, headers, bare: "tok-1234", cookie: "abcd1234" }, 403)
    const { callTool } = await serveDocument(
      createSimpleDocument({}, createSecurity({ type: "apiKey", in: "query", name: "key" })),
      {
        respond: handleRequest,
        headers: { authorization: "Bearer tok-1234", cookie: "sid=abcd1234" },
        credentials: { schemes: new Map([["s", Redacted.make("s3cr/t key")]]) }
      }
    )
    const text = getText(await callTool("x"))
    expect(text).toContain("key=<redacted>")
    expect(text).not.toMatch(/s3cr|tok-1234|abcd1234/)
  })

  it("are redacted from response data, which is otherwise unchanged", async () => {
    const tenant = "the-tenant-with-a-long-name"
    const { callTool } = await serveDocument(
      createSimpleDocument({}, createSecurity({ type: "apiKey", in: "query", name: "key" })),
      {
        respond: ({ headers, url }, response) =>
          sendJson(response, { next: `${url}&page=2`, tenant, as: headers.authorization }),
        headers: { "x-tenant": tenant, authorization: "Bearer a-token-of-some-length" },
        credentials: { schemes: { s: "a/key/of/some/length" } }
      }
    )
    const result = await callTool("x")
    expect(result.structuredContent).toEqual({ next: "/x?key=<redacted>&page=2", tenant, as: "<redacted>" })
    expect(getText(result)).not.toContain("length")
  })

  const queryKeyDocument = createSimpleDocument({}, createSecurity({ type: "apiKey", in: "query", name: "k" }))

  it.each([
    ["s3cret", { key: "s3cret", other: "mys3crets" }, { key: "<redacted>", other: "mys3crets" }],
    ["s3cret", { back: "%2Fx%3Fk%3Ds3cret" }, { back: "%2Fx%3Fk%3D<redacted>" }],
    ["80417", { key: 80417, other: 804170 }, { key: "<redacted>", other: 804170 }],
    ["a1", { next: "/x?k=a1&page=2", cell: "a1" }, { next: "/x?k=<redacted>&page=2", cell: "a1" }]
  ])("are redacted from data when as short as %s", async (secret, echoedBody, expected) => {
    const handleRequest = (_, response) => sendJson(response, echoedBody)
    const result = await (
      await serveDocument(queryKeyDocument, { respond: handleRequest, credentials: { schemes: { s: secret } } })
    ).callTool("x")
    expect([result.structuredContent, JSON.parse(getText(result))]).toEqual([expected, expected])
  })

  it.each([
    ["application/json", String.raw`["a\u002Bb\/c\u0026 \u00e9"]`, '["<redacted>"]'],
    ["text/plain", "at a%2bb%2fc%26+%C3%A9.", "at <redacted>."],
    ["text/plain", "at a%252Bb%252Fc%2526%2520%25C3%25A9.", "at <redacted>."],
    ["application/xml", "<k>a&#43;b&#x2F;c&amp; é</k>", "<k><redacted></k>"]
  ])("are redacted in any %s encoding: %s", async (type, echoedBody, expected) => {
    const options = {
      ...createResponder(200, { "content-type": type }, echoedBody),
      credentials: { schemes: { s: "a+b/c& é" } }
    }
    expect(getText(await (await serveDocument(queryKeyDocument, options)).callTool("x"))).toBe(expected)
  })

  it.each([200, 403])("in baseUrl's query are redacted from a %i response", async (status) => {
    const api = await startMockApi(({ url }, response) =>
      sendJson(response, { url, args: Object.fromEntries(new URL(url, "http://a").searchParams) }, status)
    )
    const baseUrl = `${api.url}?apikey=pw421&k=pw422&z=pw423+of+some+length&lang=en`
    const text = getText(await (await serveDocument(queryKeyDocument, { api, baseUrl })).callTool("x"))
    expect(api.requests[0].url).toContain("pw421")
    expect(text).not.toContain("pw42")
    expect(text).toContain('"lang":"en"')
  })

  it.each([
    ["a setting in baseUrl", "?v=2&format=json", {}, { video: "/watch?v=2", next: "/x?format=json&page=2" }],
    ["a setting among cookies", "", { cookie: "sid=0123456789; theme=dark; ok=true" }, { dark: "true" }],
    ["the words of a passphrase", "", { "x-secret": "correct horse battery staple" }, { item: "horse battery" }],
    ["a key's digits in a fraction", "", { "x-key": "80417" }, { lat: 52.80417, price: 80417.5 }]
  ])("redaction does not change data that contains %s", async (_, query, headers, data) => {
    const api = await startMockApi((_request, response) => sendJson(response, data))
    const result = await (
      await serveDocument(createSimpleDocument(), { api, baseUrl: api.url + query, headers })
    ).callTool("x")
    expect([result.structuredContent, JSON.parse(getText(result))]).toEqual([data, data])
  })

  it("are redacted from data per cookie and per auth parameter", async () => {
    const { callTool } = await serveDocument(createSimpleDocument(), {
      headers: { cookie: "sid=pw4256789; pin=pw42", authorization: 'Token token="pw42-again", v=1' },
      respond: (_, response) => sendJson(response, ["pw4256789", "pin=pw42", "pw42-again"])
    })
    expect((await callTool("x")).structuredContent).toEqual(["<redacted>", "<redacted>", "<redacted>"])
  })

  it("redaction does not withhold binary content that contains a non-secret baseUrl parameter", async () => {
    const api = await startMockApi((_, response) =>
      response.writeHead(200, { "content-type": "image/png" }).end("\0v=2\0")
    )
    const result = await (await serveDocument(createSimpleDocument(), { api, baseUrl: `${api.url}?v=2` })).callTool("x")
    expect(result.content).toEqual([{ type: "image", mimeType: "image/png", data: btoa("\0v=2\0") }])
  })

  it("are redacted when the Basic username is the key", async () => {
    const { callTool } = await serveDocument(
      createSimpleDocument({}, createSecurity({ type: "http", scheme: "basic" })),
      {
        respond: (_, response) => sendJson(response, { user: "sk_pw42", axis: "x" }),
        credentials: { schemes: { s: { username: "sk_pw42", password: "x" } } }
      }
    )
    expect((await callTool("x")).structuredContent).toEqual({ user: "<redacted>", axis: "x" })
  })

  it("are redacted when near the maximum header length", async () => {
    const { callTool } = await serveDocument(
      createSimpleDocument({}, createSecurity({ type: "http", scheme: "bearer" })),
      {
        respond: ({ headers }, response) => sendJson(response, { as: headers.authorization }),
        credentials: { schemes: { s: Array.from({ length: 3000 }, (_, index) => index).join("-") } }
      }
    )
    expect((await callTool("x")).structuredContent).toEqual({ as: "<redacted>" })
  })

  it("cause binary content that contains them to be withheld", async () => {
    const responder = createResponder(200, { "content-type": "application/octet-stream" }, "key: s3cret")
    const result = await (
      await serveDocument(queryKeyDocument, { ...responder, credentials: { schemes: { s: "s3cret" } } })
    ).callTool("x")
    expect(result).toMatchObject({ isError: true, content: [{ text: expect.stringContaining("withheld") }] })
  })

  it.each([
    ["bearer", undefined],
    ["bearer", " "],
    ["basic", undefined],
    ["basic", { username: "ann", password: undefined }],
    ["bearer", { clientId: "me", clientSecret: undefined }]
  ])("must be set: %s with %j", async (scheme, secret) => {
    await expect(
      serveDocument(createSimpleDocument({}, createSecurity({ type: "http", scheme })), {
        credentials: { schemes: { s: secret } }
      })
    ).rejects.toThrow('"s" has a credential that is empty or undefined')
  })

  it("must be set in headers", async () => {
    await expect(serveDocument(createSimpleDocument(), { headers: { "x-key": undefined } })).rejects.toThrow(
      '"x-key" must be a string'
    )
  })

  it("are selected per caller by credentials.callers, with a shared fallback", async () => {
    const { captureRequest } = await serveDocument(createSimpleDocument(), {
      headers: { Authorization: "shared" },
      credentials: { callers: { ann: { headers: { authorization: "ann's" } } } }
    })
    const getAuthorization = async (caller) => (await captureRequest("x", {}, { caller })).headers.authorization
    expect([
      await getAuthorization("ann"),
      await getAuthorization("constructor"),
      await getAuthorization(undefined)
    ]).toEqual(["ann's", "shared", "shared"])
  })

  it("of each caller are redacted from that caller's response data", async () => {
    const ids = ["ann", "bob"]
    const callers = Object.fromEntries(ids.map((id) => [id, { headers: { authorization: `the-long-token-of-${id}` } }]))
    const { callTool } = await serveDocument(createSimpleDocument(), {
      respond: ({ headers }, response) => sendJson(response, { token: headers.authorization }),
      credentials: { callers }
    })
    for (const caller of [...ids, ...ids])
      expect((await callTool("x", {}, { caller })).structuredContent).toEqual({ token: "<redacted>" })
  })

  it("must name a declared scheme and match its type", async () => {
    const document = createSimpleDocument({}, createSecurity({ type: "http", scheme: "basic" }))
    await expect(serveDocument(document, { credentials: { schemes: { t: "k" } } })).rejects.toThrow(
      '"t" is not in the description, which has "s"'
    )
    await expect(serveDocument(document, { credentials: { schemes: { s: "k" } } })).rejects.toThrow(
      "needs a username and a password"
    )
  })

  const oauthDocument = createSimpleDocument(
    {},
    createSecurity({ type: "oauth2", flows: { clientCredentials: { tokenUrl: "/token" } } }, ["read"])
  )
  const credentials = { schemes: { s: { clientId: "me", clientSecret: "pw42-pw42" } } }

  it("reuse one OAuth token across calls, and obtain a new token after a 401", async () => {
    let issuedCount = 0
    let validHeader = "Bearer t1"
    const handleRequest = ({ headers, url }, response) =>
      url === "/token"
        ? sendJson(response, { access_token: `t${++issuedCount}`, token_type: "bearer", expires_in: 600 })
        : sendJson(response, {}, headers.authorization === validHeader ? 200 : 401)
    const { api, callTool } = await serveDocument(oauthDocument, { respond: handleRequest, credentials })
    const countFailures = async () =>
      (await Promise.all([callTool("x"), callTool("x"), callTool("x")])).filter((result) => result.isError).length
    expect([await countFailures(), issuedCount]).toEqual([0, 1])
    expect(api.requests[0]).toMatchObject({ headers: { authorization: `Basic ${btoa("me:pw42-pw42")}` } })
    expect(Object.fromEntries(new URLSearchParams(api.requests[0].text))).toEqual({
      grant_type: "client_credentials",
      scope: "read"
    })
    validHeader = "Bearer t2"
    expect([await countFailures(), issuedCount]).toEqual([0, 2])
    validHeader = "none"
    expect(getText(await callTool("x"))).toMatch(/^HTTP 401/)
  })

  it("report an issuer's rejection without the secret", async () => {
    const handleRequest = (_, response) =>
      sendJson(response, { error: "invalid_client", error_description: "pw42-pw42 is wrong" }, 400)
    const text = getText(
      await (await serveDocument(oauthDocument, { respond: handleRequest, credentials })).callTool("x")
    )
    expect(text).toContain("invalid_client")
    expect(text).not.toContain("pw42-pw42")
  })
})

describe.each(Object.entries({ gzip: gzipSync, deflate: deflateSync, br: brotliCompressSync }))(
  "a response with content-encoding %s",
  (contentEncoding, compressBody) => {
    const headers = { "content-type": "application/json", "content-encoding": contentEncoding }
    const callWithResponse = async (bytes) =>
      (
        await serveDocument(createSimpleDocument(), { ...createResponder(200, headers, bytes), maxReplyBytes: 1000 })
      ).callTool("x")

    it("is decompressed", async () => {
      expect((await callWithResponse(compressBody('{"id":7}'))).structuredContent).toEqual({ id: 7 })
    })

    it("is limited to maxReplyBytes during decompression", async () => {
      expect(getText(await callWithResponse(compressBody(" ".repeat(100_000))))).toContain("larger than maxReplyBytes")
    })

    it("is an error if it is truncated", async () => {
      expect(getText(await callWithResponse(compressBody('{"id":7}').subarray(0, 6)))).toContain(
        `not valid ${contentEncoding}`
      )
    })

    it("can contain the OpenAPI document", async () => {
      const host = await startMockApi(
        createResponder(200, headers, compressBody(JSON.stringify(createSimpleDocument()))).respond
      )
      expect((await serveDocument(`${host.url}/api.json`)).names).toEqual(["x", "write"])
    })
  }
)
