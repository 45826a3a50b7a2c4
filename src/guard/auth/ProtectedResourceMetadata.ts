/** The protected resource metadata of RFC 9728, from which a client discovers the authorization server. */
import * as Effect from "effect/Effect"
import * as Predicate from "effect/Predicate"
import { getHeader, getHost } from "../../protocol/McpHeaders.ts"
import { type HttpHandler, type HttpRequest, JSON_HEADERS } from "../../transport/Http.ts"
import { getFullPath } from "../PublicUrl.ts"

export interface Options {
  /** If undefined, the resource identifier is derived from the URL of each request. */
  readonly publicUrl: string | undefined
  readonly issuer: string
  readonly scopes: ReadonlyArray<string>
  /** Whether a token for `resource`, an endpoint directly below `publicUrl`, is accepted. */
  readonly acceptsResource: (resource: string) => boolean
}

export interface ResourceMetadata {
  /** Returns the URL of the metadata for the resource that `request` addresses. */
  readonly getUrl: (request: HttpRequest) => string
  readonly serve: (next: HttpHandler) => HttpHandler
}

const WELL_KNOWN = "/.well-known/oauth-protected-resource"

// The document is public, and web pages of any origin read it before they authenticate.
const HEADERS = { ...JSON_HEADERS, "access-control-allow-origin": "*", "cache-control": "no-store" }
const PREFLIGHT_HEADERS = { "access-control-allow-origin": "*", "access-control-allow-headers": "*" }

const isEncrypted = ({ headers, native }: HttpRequest): boolean =>
  getHeader(headers, "x-forwarded-proto") === "https" ||
  (native instanceof Request
    ? native.url.startsWith("https:")
    : Predicate.hasProperty(native, "socket") && Predicate.hasProperty(native.socket, "encrypted"))

// The sender controls these headers, so they affect only the response to that sender and never the audience.
const getOrigin = (request: HttpRequest): string =>
  `${isEncrypted(request) ? "https" : "http"}://${getHost(request.headers) ?? "localhost"}`

export const make = ({ acceptsResource, issuer, publicUrl, scopes }: Options): ResourceMetadata => {
  const configuredUrl = publicUrl === undefined ? undefined : new URL(publicUrl)
  const configuredPath = configuredUrl?.pathname.replace(/\/$/, "")

  /**
   * Returns the last segment of `path`, with its slash, if it names a profile or a backend that is its own resource.
   * Under RFC 9728, a client may reject a resource that differs from its configured URL.
   */
  const getChildSegment = (path: string): string | undefined => {
    // A reverse proxy may have removed a prefix of the parent's path.
    const [, parent = "", child] = /(\/[^/]+)(\/[\w-]+)$/.exec(path) ?? []
    if (child === undefined || configuredPath?.endsWith(parent) !== true) return undefined
    return acceptsResource(configuredUrl?.origin + configuredPath + child) ? child : undefined
  }

  const getResource = (request: HttpRequest): string | undefined => {
    const path = getFullPath(request)
    if (configuredUrl !== undefined) {
      if (path === WELL_KNOWN + configuredPath) return publicUrl
      const resourcePath = `${configuredPath}${getChildSegment(path) ?? ""}`
      return path === WELL_KNOWN + resourcePath ? configuredUrl.origin + resourcePath : undefined
    }
    return `${path}/`.startsWith(`${WELL_KNOWN}/`) ? getOrigin(request) + path.slice(WELL_KNOWN.length) : undefined
  }

  return {
    getUrl: (request) => {
      const path = getFullPath(request)
      if (configuredUrl === undefined) return getOrigin(request) + WELL_KNOWN + path
      const child = path === configuredPath ? undefined : getChildSegment(path)
      return configuredUrl.origin + WELL_KNOWN + configuredPath + (child ?? "")
    },
    serve: (next) => (request, response) => {
      if (!getFullPath(request).toLowerCase().startsWith(WELL_KNOWN)) return next(request, response)
      // A host framework mounts this path without its middleware, so no request to it may reach the MCP endpoint.
      const resource = getResource(request)
      if (resource === undefined) return Effect.sync(() => response.send(404, {}))
      if (request.method !== "GET" && request.method !== "OPTIONS") {
        return Effect.sync(() => response.send(405, { allow: "GET, OPTIONS" }))
      }
      const document = {
        resource,
        authorization_servers: [issuer],
        bearer_methods_supported: ["header"],
        scopes_supported: scopes.length > 0 ? scopes : undefined
      }
      return Effect.sync(() =>
        request.method === "GET"
          ? response.send(200, HEADERS, JSON.stringify(document))
          : response.send(204, PREFLIGHT_HEADERS)
      )
    }
  }
}
