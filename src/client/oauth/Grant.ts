/** The OAuth grant types. Each grant prepares a request to the token endpoint. */
import * as Effect from "effect/Effect"
import { reveal, type Secret } from "../../internal/Secret.ts"
import { quoteText } from "../../protocol/McpError.ts"
import { AuthError } from "../Credentials.ts"
import * as Discovery from "./Discovery.ts"
import * as ClientIdentity from "./ClientIdentity.ts"
import type { Identity } from "./ClientIdentity.ts"
import * as LibraryAdapter from "./LibraryAdapter.ts"
import * as SsrfProtection from "./SsrfProtection.ts"
import type { SignIn } from "./SignIn.ts"
import * as TokenEndpoint from "./TokenEndpoint.ts"

/** The token to obtain. */
export interface TokenTarget {
  readonly issuer: Discovery.Issuer
  readonly resource: string
  readonly scopes: ReadonlyArray<string>
  /** The registration from a previous sign-in at `issuer`. */
  readonly registration?: ClientIdentity.Registration | undefined
}

type ScopedTarget = Omit<TokenTarget, "registration">

export interface Grant {
  /** Whether the grant needs user interaction. An interactive grant runs only after a server rejects a request. */
  readonly isInteractive: boolean
  /** The configured client identity, if any. */
  readonly identity: Identity | undefined
  readonly prepare: (
    target: TokenTarget
  ) => Effect.Effect<
    TokenEndpoint.TokenRequest & { readonly registration?: ClientIdentity.Registration | undefined },
    AuthError | TokenEndpoint.Rejected
  >
}

/** Returns a JWT. The effect runs for each token request, because such JWTs are short-lived. */
export type JwtSource = Effect.Effect<Secret, AuthError>

export const TOKEN_EXCHANGE = "urn:ietf:params:oauth:grant-type:token-exchange"
const JWT_BEARER = "urn:ietf:params:oauth:grant-type:jwt-bearer"

const makeNonInteractive = (
  identity: Identity,
  grantType: string,
  getSecretParameters: (
    target: TokenTarget
  ) => Effect.Effect<Record<string, string>, AuthError | TokenEndpoint.Rejected>
): Grant => ({
  isInteractive: false,
  identity,
  prepare: (target) =>
    Effect.map(getSecretParameters(target), (secretParameters) => ({
      identity,
      grantType,
      parameters: { resource: target.resource, scope: target.scopes.join(" ") },
      secretParameters
    }))
})

export const makeClientCredentials = (identity: Identity): Grant =>
  makeNonInteractive(identity, "client_credentials", () =>
    identity.privateKey === undefined && reveal(identity.clientSecret ?? "") === "" && identity.authMethod !== "none"
      ? Effect.fail(new AuthError({ message: "Client credentials need a `clientSecret` or a `privateKey`" }))
      : Effect.succeed({})
  )

export const makeWorkloadIdentity = (identity: Identity, assertion: JwtSource): Grant =>
  makeNonInteractive(identity, JWT_BEARER, () => Effect.map(assertion, (jwt) => ({ assertion: reveal(jwt) })))

/** The organization's identity provider, and the client's credentials there. */
export interface IdentityProvider extends Identity {
  /** The identity provider's issuer identifier. */
  readonly issuer: string
  /** The ID token from the user's single sign-on. */
  readonly idToken: JwtSource
}

/** Exchanges the ID token for an identity assertion grant (ID-JAG), and presents the grant to the server's issuer. */
export const makeEnterprise = (identity: Identity, provider: IdentityProvider): Grant =>
  makeNonInteractive(
    identity,
    JWT_BEARER,
    Effect.fnUntraced(function* ({ issuer, resource, scopes }) {
      const exchangeResponse = yield* TokenEndpoint.send(yield* Discovery.resolveIssuer(provider.issuer), {
        identity: provider,
        grantType: TOKEN_EXCHANGE,
        parameters: {
          requested_token_type: "urn:ietf:params:oauth:token-type:id-jag",
          subject_token_type: "urn:ietf:params:oauth:token-type:id_token",
          audience: issuer.issuer,
          resource,
          scope: scopes.join(" ")
        },
        secretParameters: { subject_token: reveal(yield* provider.idToken) }
      })
      return { assertion: exchangeResponse.access_token }
    })
  )

/** Adds `offline_access` only to a non-empty list: requested alone, it would replace the issuer's default scopes. */
const withOfflineAccess = ({ issuer, scopes }: ScopedTarget): ReadonlyArray<string> =>
  scopes.length > 0 && issuer.scopes_supported?.includes("offline_access")
    ? [...new Set(scopes).add("offline_access")]
    : scopes

/** The error codes with which an issuer may reject a refresh that has no `scope`. */
const MISSING_SCOPE_CODES: ReadonlySet<unknown> = new Set(["invalid_request", "invalid_scope", "invalid_target"])

/**
 * Runs `refresh` without `scope` first, because the user may have granted fewer scopes than were requested. Entra ID
 * requires `scope` where the client and the API are one application (AADSTS90009).
 */
export const refreshWithScopeFallback = <A>(
  target: ScopedTarget,
  refresh: (scope: string) => Effect.Effect<A, AuthError | TokenEndpoint.Rejected>
): Effect.Effect<A, AuthError | TokenEndpoint.Rejected> =>
  Effect.catchIf(
    refresh(""),
    (error) => error._tag === "Rejected" && MISSING_SCOPE_CODES.has(error.code) && target.scopes.length > 0,
    () => refresh(withOfflineAccess(target).join(" "))
  )

/** Validates `iss` and `state` first, so that a forged authorization response is neither used nor displayed. */
export const getAuthorizationCode = Effect.fnUntraced(function* (
  callbackUrl: URL | URLSearchParams,
  issuer: Discovery.Issuer,
  clientId: string,
  state: string
) {
  const oauth = yield* LibraryAdapter.loadOAuth
  const step = `Signing in at ${quoteText(issuer.issuer)}`
  const server = {
    issuer: issuer.issuer,
    authorization_response_iss_parameter_supported: issuer.authorization_response_iss_parameter_supported === true
  }
  const parameters = yield* Effect.try({
    try: () => oauth.validateAuthResponse(server, { client_id: clientId }, callbackUrl, state),
    catch: (error) =>
      error instanceof oauth.AuthorizationResponseError
        ? LibraryAdapter.makeError(step, LibraryAdapter.formatOAuthError(error.error, error.error_description))
        : LibraryAdapter.makeError(step, error)
  })
  return parameters.get("code") || (yield* LibraryAdapter.makeError(step, "the redirect URL has no code parameter"))
})

/** Google ignores `offline_access`. It issues a web client's refresh token only after a consent with `access_type`. */
const PARAMETERS_BY_ISSUER: ReadonlyMap<string, Readonly<Record<string, string>>> = new Map([
  ["https://accounts.google.com", { access_type: "offline", prompt: "consent" }]
])

const ENTRA_HOSTNAME = /\.(?:microsoftonline\.(?:com|us|cn)|windows\.net|chinacloudapi\.cn|(?:ciam|b2c)login\.com)$/

/**
 * Whether `issuer` is an OpenID provider, which ignores `offline_access` without `prompt=consent`. Entra ID does not
 * need that parameter, and rejects it where only an admin may consent.
 */
const requiresConsentPrompt = (issuer: Discovery.Issuer, authorizationUrl: URL): boolean =>
  issuer.id_token_signing_alg_values_supported !== undefined && !ENTRA_HOSTNAME.test(authorizationUrl.hostname)

/** Fails unless `issuer` implements the authorization code grant with PKCE. */
export const validatePkceSupport = Effect.fnUntraced(function* (
  issuer: Discovery.Issuer,
  options: Discovery.ConfiguredTarget
): Effect.fn.Return<void, AuthError> {
  const challengeMethods = issuer.code_challenge_methods_supported
  // Entra ID and Cognito implement PKCE without advertising it. Such an issuer must be set in `options.issuer`.
  if (challengeMethods === undefined && options.issuer === undefined) {
    return yield* new AuthError({
      message: `The issuer ${quoteText(issuer.issuer)} does not advertise PKCE. If it supports S256, set \`issuer\` to it`
    })
  }
  if (issuer.authorization_endpoint === undefined || challengeMethods?.includes("S256") === false) {
    return yield* new AuthError({
      message: `The issuer ${quoteText(issuer.issuer)} does not support the authorization code grant with PKCE`
    })
  }
})

/** Returns the URL of the authorization page, for an issuer that has passed `validatePkceSupport`. */
export const makeAuthorizationUrl = Effect.fnUntraced(function* (
  target: ScopedTarget,
  {
    clientId,
    redirectUri,
    state,
    verifier
  }: Readonly<Record<"clientId" | "redirectUri" | "state" | "verifier", string>>
): Effect.fn.Return<URL> {
  const { issuer, resource } = target
  const oauth = yield* LibraryAdapter.loadOAuth
  const authorizationUrl = new URL(issuer.authorization_endpoint ?? "")
  const scopes = withOfflineAccess(target)
  const query = {
    prompt: scopes.includes("offline_access") && requiresConsentPrompt(issuer, authorizationUrl) ? "consent" : "",
    ...PARAMETERS_BY_ISSUER.get(issuer.issuer),
    response_type: "code",
    client_id: clientId,
    redirect_uri: redirectUri,
    resource,
    scope: scopes.join(" "),
    state,
    code_challenge: yield* Effect.promise(() => oauth.calculatePKCECodeChallenge(verifier)),
    code_challenge_method: "S256"
  }
  for (const [name, value] of Object.entries(query)) if (value !== "") authorizationUrl.searchParams.set(name, value)
  return authorizationUrl
})

/** The authorization code grant with PKCE. Without `configuredIdentity`, the client registers itself. */
export const makeAuthorizationCode = (
  configuredIdentity: Identity | undefined,
  signIn: SignIn,
  options: ClientIdentity.RegistrationOptions & Discovery.ConfiguredTarget
): Grant => ({
  isInteractive: true,
  identity: configuredIdentity,
  prepare: Effect.fnUntraced(function* (target) {
    const { issuer, resource } = target
    yield* validatePkceSupport(issuer, options)
    const oauth = yield* LibraryAdapter.loadOAuth
    const { redirectUri, visit } = yield* signIn
    const redirect = URL.parse(redirectUri)
    if (redirect === null || !SsrfProtection.isConfidential(redirect)) {
      return yield* new AuthError({
        message: `The redirect URI ${quoteText(redirectUri)} must be https or on loopback`
      })
    }
    const { identity, registration } =
      configuredIdentity === undefined
        ? yield* Effect.map(
            ClientIdentity.obtainRegistration(issuer, redirectUri, target.registration, options),
            (registration) => ({
              identity: registration,
              registration
            })
          )
        : { identity: configuredIdentity, registration: undefined }

    const codeVerifier = oauth.generateRandomCodeVerifier()
    const state = oauth.generateRandomState()
    const authorizationUrl = yield* makeAuthorizationUrl(target, {
      clientId: identity.clientId,
      redirectUri,
      state,
      verifier: codeVerifier
    })
    const code = yield* getAuthorizationCode(yield* visit(authorizationUrl), issuer, identity.clientId, state)
    return {
      identity,
      registration,
      grantType: "authorization_code",
      parameters: { resource, redirect_uri: redirectUri },
      secretParameters: { code, code_verifier: codeVerifier }
    }
  }, Effect.scoped)
})
