/** The deviations of Entra ID, Cognito, Google, GitHub and Slack from OAuth and the MCP specification. */
import { describe, expect, it } from "@effect/vitest"
import * as Effect from "effect/Effect"
import { OAuth, SignIn } from "narrows-mcp"
import { HttpSender } from "../../src/transport/HttpSender.ts"
import { getSender } from "../../src/transport/UndiciSender.ts"
import { getFreePort } from "../support/ports.ts"
import {
  approveAuthorization,
  getFailureMessage,
  sendWithCredentials,
  signIn,
  startHarness,
  startMockIssuer
} from "./harness.ts"

const clients = { desk: {} }

const OPENID_METADATA = { scopes_supported: ["offline_access"], id_token_signing_alg_values_supported: ["RS256"] }

const makeAccount = (options = {}) => OAuth.authorizationCode({ clientId: "desk", signIn, ...options })

/** Starts an issuer that is advertised at `origin`. All requests to issuers are sent to that mock, on loopback. */
const startHostedIssuer = Effect.fnUntraced(function* (origin: string, declaredId: string, iss: string) {
  const metadata = {
    ...OPENID_METADATA,
    issuer: declaredId,
    authorization_endpoint: `${origin}/authorize`,
    token_endpoint: `${origin}/token`,
    registration_endpoint: undefined
  }
  const { issuer, server } = yield* startHarness(
    { clients, metadata, redirect: (query) => query.set("iss", iss) },
    { metadata: { authorization_servers: [`${origin}/`] } }
  )
  const sender = yield* getSender
  const account = yield* makeAccount({
    issuer: origin,
    scopes: ["orders"],
    signIn: SignIn.loopback({
      open: (authorizationUrl) =>
        Effect.promise(() =>
          approveAuthorization(new URL(issuer.url + authorizationUrl.pathname + authorizationUrl.search))
        )
    })
  })
  const sendRequest = Effect.provideService(sendWithCredentials(account, server.url), HttpSender, {
    open: (url) => sender.open(url.origin === server.origin ? url : new URL(issuer.url))
  })
  return { issuer, sendRequest }
})

describe("an issuer's identifier", () => {
  it.effect.each([undefined, "", "/"])("may be advertised with a trailing slash (configured suffix: %j)", (suffix) =>
    Effect.gen(function* () {
      const { issuer, server } = yield* startHarness({ clients })
      server.options.metadata = { authorization_servers: [`${issuer.url}/`] }
      const account = yield* makeAccount({ issuer: suffix === undefined ? undefined : issuer.url + suffix })
      expect(yield* sendWithCredentials(account, server.url)).toBe(200)
    })
  )

  it.effect("must be exact in the redirect", () =>
    Effect.gen(function* () {
      const { issuer, server } = yield* startHarness({
        clients,
        redirect: (query) => query.set("iss", `${issuer.url}/`)
      })
      expect(yield* getFailureMessage(yield* makeAccount(), server.url)).toContain('"iss"')
      expect(issuer.received.tokenRequests).toEqual([])
    })
  )

  it.effect("may be declared as a tenant template only if issuer is configured", () =>
    Effect.gen(function* () {
      const { issuer, server } = yield* startHarness({ clients, path: "/organizations/v2.0" })
      const { origin } = new URL(issuer.url)
      issuer.options.metadata = { issuer: `${origin}/{tenantid}/v2.0` }
      expect(yield* getFailureMessage(yield* makeAccount(), server.url)).toContain("If you trust it, set `issuer`")
      expect(yield* sendWithCredentials(yield* makeAccount({ issuer: issuer.url }), server.url)).toBe(200)

      issuer.options.metadata = { issuer: `${origin}/other/v2.0` }
      const account = yield* makeAccount({ issuer: issuer.url })
      expect(yield* getFailureMessage(account, server.url)).toContain("declares a different issuer")
    })
  )

  it.effect.each([
    ["https://chat.test", "https://mcp.chat.test", "200"],
    ["https://chat.test", "https://chat.test", '"iss"'],
    ["https://other.chat.test", "https://mcp.chat.test", "declares a different issuer"]
  ])(
    "https://mcp.chat.test may be declared as its parent domain, but the redirect's iss may not be that domain: %j",
    ([declaredIssuer, iss, expected]) =>
      Effect.gen(function* () {
        const { sendRequest } = yield* startHostedIssuer("https://mcp.chat.test", declaredIssuer, iss)
        const outcome = yield* Effect.match(sendRequest, { onSuccess: String, onFailure: ({ message }) => message })
        expect(outcome).toContain(expected)
      })
  )
})

describe("the authorization request", () => {
  it.effect("uses PKCE at a configured issuer that lists no methods, and fails if the list lacks S256", () =>
    Effect.gen(function* () {
      const metadata = { code_challenge_methods_supported: undefined }
      const { issuer, server } = yield* startHarness({ clients, metadata })
      expect(yield* sendWithCredentials(yield* makeAccount({ issuer: issuer.url }), server.url)).toBe(200)
      expect(issuer.received.signIns).toMatchObject([{ code_challenge_method: "S256" }])

      issuer.options.metadata = { code_challenge_methods_supported: ["plain"] }
      expect(yield* getFailureMessage(yield* makeAccount({ issuer: issuer.url }), server.url)).toContain("PKCE")
    })
  )

  it.effect("requests a refresh token from Google", () =>
    Effect.gen(function* () {
      const origin = "https://accounts.google.com"
      const { issuer, sendRequest } = yield* startHostedIssuer(origin, origin, origin)
      expect(yield* sendRequest).toBe(200)
      expect(issuer.received.signIns).toMatchObject([{ access_type: "offline", prompt: "consent" }])
    })
  )

  it.effect.each([
    ["https://login.example.com", "consent"],
    ["https://login.microsoftonline.com", undefined],
    ["https://contoso.ciamlogin.com", undefined]
  ] as const)("requests offline access from an OpenID provider: %j", ([origin, expectedPrompt]) =>
    Effect.gen(function* () {
      const { issuer, sendRequest } = yield* startHostedIssuer(origin, origin, origin)
      expect(yield* sendRequest).toBe(200)
      expect(issuer.received.signIns).toMatchObject([{ scope: "orders offline_access" }])
      expect(issuer.received.signIns[0].prompt).toBe(expectedPrompt)
    })
  )

  it.effect.each(["/oauth/done", ""])("uses redirectUri as written, with the path %j", (path) =>
    Effect.gen(function* () {
      const redirectUri = `http://localhost:${yield* Effect.promise(() => getFreePort())}${path}`
      const { server } = yield* startHarness({ clients: { desk: { redirectUris: [redirectUri] } } })
      const openAuthorizationUrl = (authorizationUrl) => Effect.promise(() => approveAuthorization(authorizationUrl))
      const account = yield* makeAccount({ signIn: SignIn.loopback({ redirectUri, open: openAuthorizationUrl }) })
      expect(yield* sendWithCredentials(account, server.url)).toBe(200)
    })
  )

  it.effect("rejects a redirectUri that is not on loopback", () =>
    Effect.gen(function* () {
      const { server } = yield* startHarness({ clients })
      const account = yield* makeAccount({ signIn: SignIn.loopback({ redirectUri: "http://app.test/callback" }) })
      expect(yield* getFailureMessage(account, server.url)).toContain("`redirectUri` must be an http URL on localhost")
    })
  )

  it.effect("does not omit resource for an issuer that the server names", () =>
    Effect.gen(function* () {
      const { issuer, server } = yield* startHarness({ clients })
      const error = yield* Effect.flip(sendWithCredentials(yield* makeAccount({ resource: false }), server.url))
      expect([error.message, issuer.received.signIns]).toEqual(["`resource: false` needs `issuer`", []])
    })
  )

  it.effect("omits resource if it is false, and requests the advertised scopes", () =>
    Effect.gen(function* () {
      const metadata = { resource: "api://orders", scopes_supported: ["api://orders/access"] }
      const { issuer, server } = yield* startHarness({ clients }, { metadata })
      issuer.options.onToken = async () => ({
        json: { access_token: await issuer.issueToken({ aud: "api://orders" }) }
      })
      const account = yield* makeAccount({ issuer: issuer.url, resource: false })
      expect(yield* sendWithCredentials(account, server.url)).toBe(200)
      const { signIns, tokenRequests } = issuer.received
      expect([signIns[0].scope, signIns[0].resource, tokenRequests[0].resource]).toEqual([
        "api://orders/access",
        undefined,
        undefined
      ])
    })
  )
})

describe("a clientId without issuer", () => {
  it.effect("stays bound to the issuer of its first sign-in", () =>
    Effect.gen(function* () {
      const { server } = yield* startHarness({ clients })
      const account = yield* makeAccount()
      expect(yield* sendWithCredentials(account, server.url)).toBe(200)
      server.options.issuer = yield* startMockIssuer({ clients })
      expect(yield* getFailureMessage(account, server.url)).toContain("now trusts another issuer")
      expect(server.options.issuer.received.signIns).toEqual([])
    })
  )

  it("cannot have a secret", () => {
    expect(() => Effect.runSync(makeAccount({ clientSecret: "secret" }))).toThrow("needs the `issuer`")
  })
})

describe("the token endpoint", () => {
  it.effect("receives a retried refresh request with scope if it requires that parameter", () =>
    Effect.gen(function* () {
      const onToken = ({ grant_type, scope }) =>
        grant_type === "refresh_token" && scope === undefined
          ? { status: 400, json: { error: "invalid_request", error_description: "AADSTS90009" } }
          : undefined
      const metadata = { scopes_supported: ["offline_access"] }
      const { issuer, server } = yield* startHarness({ clients, metadata, onToken }, { scope: "read" })
      const account = yield* makeAccount()
      yield* sendWithCredentials(account, server.url)
      server.revokeAll()
      expect(yield* sendWithCredentials(account, server.url)).toBe(200)
      expect(issuer.received.signIns).toHaveLength(1)
      expect(issuer.received.tokenRequests.at(-1).scope).toBe("read offline_access")
    })
  )

  it.effect.each([
    [{ ok: false, error: "invalid_code" }, "invalid_code"],
    [{ error: "bad_verification_code", error_description: "Expired" }, "bad_verification_code: Expired"]
  ])("may send an error with HTTP 200: %j", ([json, expected]) =>
    Effect.gen(function* () {
      const { server } = yield* startHarness({ clients, onToken: () => ({ json }) })
      expect(yield* getFailureMessage(yield* makeAccount(), server.url)).toContain(expected)
    })
  )

  it.effect.each([
    (token) => ({ ok: true, access_token: token, token_type: "user" }),
    (token) => ({ ok: true, authed_user: { access_token: token, token_type: "user" } }),
    (token) => ({
      access_token: token,
      refresh_token: null,
      scope: null,
      id_token: null,
      expires_in: null,
      error: null
    }),
    (token) => ({ access_token: token, token_type: "bearer", expires_in: "3599", id_token: "for.another.tenant" })
  ])("may send a bearer token in a non-standard response (%#)", (makeResponse) =>
    Effect.gen(function* () {
      const { issuer, server } = yield* startHarness({ clients })
      issuer.options.onToken = async () => ({ json: makeResponse(await issuer.issueToken({ aud: server.url })) })
      expect(yield* sendWithCredentials(yield* makeAccount(), server.url)).toBe(200)
    })
  )
})
