/** Parses and validates the Redis URL and the TLS options. */
import type { SecureContextOptions } from "node:tls"
import * as Arr from "effect/Array"
import * as Effect from "effect/Effect"
import type * as Redacted from "effect/Redacted"
import { reveal } from "../../internal/Secret.ts"
import { StoreError } from "../StoreError.ts"

export interface Options {
  /**
   * `redis://[[user]:password@]host[:port][/database]` for one Redis or any node of a cluster, or
   * `redis+sentinel://[[user]:password@]host[:port][,host[:port]]/name[/database]`. With `rediss` in place of `redis`,
   * every connection uses TLS. The parameters are `prefix`, `sentinelUsername` and `sentinelPassword`.
   */
  readonly url: string | Redacted.Redacted
  /** For `rediss`: the trusted CA, and a client certificate for a Redis that requires mutual TLS. */
  readonly tls?: Pick<SecureContextOptions, "ca" | "cert" | "key" | "passphrase"> | undefined
}

export interface Address {
  readonly host: string
  readonly port: number
}

/** The values that a connection sends in its handshake. */
export interface Login {
  readonly username?: string
  readonly password?: string
  readonly database?: number
}

export interface RedisUrl {
  /** The address of the Redis, or of each Sentinel. */
  readonly addresses: Arr.NonEmptyReadonlyArray<Address>
  readonly login: Login
  readonly sentinel: { readonly primaryName: string; readonly login: Login } | undefined
  /** The URL's `prefix` parameter, so that every option that accepts a URL can also set the prefix. */
  readonly prefix: string | undefined
  /** Undefined if connections do not use TLS. */
  readonly tls: Options["tls"]
}

interface Syntax {
  /** Matches the path and the query. A password with an unescaped `#`, `/` or `?` must not match, or logs expose it. */
  readonly pathPattern: RegExp
  readonly defaultPort: number
  readonly usage: string
}

const DIRECT_SYNTAX: Syntax = {
  pathPattern: /^\/?(?<database>\d*)(\?prefix=[\w.:-]+)?$/,
  defaultPort: 6379,
  usage:
    "A Redis URL is redis://[[user]:password@]host[:port][/database][?prefix=name], which for a cluster names one node, " +
    "or redis+sentinel://host[:port][,host[:port]]/name"
}

const SENTINEL_SYNTAX: Syntax = {
  pathPattern:
    /^\/(?<name>[^/?#@]+)(\/(?<database>\d*))?(\?((prefix=[\w.:-]+|sentinel(Username|Password)=[^&#]+)(&|$))+)?$/,
  defaultPort: 26_379,
  usage:
    "A Redis URL for Sentinel is redis+sentinel://[[user]:password@]host[:port][,host[:port]]/name[/database], " +
    "with the optional parameters prefix, sentinelUsername and sentinelPassword"
}

/** `URL` accepts only one host, so a list of Sentinels becomes one URL for each. */
const splitHosts = (text: string): ReadonlyArray<string> => {
  const [, head, hosts, tail] = /^(rediss?\+sentinel:\/\/(?:[^/?#]*@)?)([^/?#]*)(.*)$/is.exec(text) ?? []
  return hosts?.split(",").map((host) => `${head}${host}${tail}`) ?? [text]
}

const makeLogin = (username: string | null, password: string | null): Login => ({
  ...(username && { username }),
  ...(password && { password })
})

const parseText = (text: string, syntax: Syntax, tls: Options["tls"]): RedisUrl | undefined => {
  const urls = splitHosts(text).map((hostUrl) => new URL(hostUrl))
  if (!Arr.isArrayNonEmpty(urls) || urls.some(({ hostname }) => hostname === "")) return undefined
  const [{ hash, password, pathname, protocol, search, username }] = urls
  const path = syntax.pathPattern.exec(pathname + search + hash)?.groups
  if (path === undefined || !/^rediss?(\+sentinel)?:$/.test(protocol)) return undefined
  // A generated password often contains `+`, which is not a space here.
  const parameters = new URLSearchParams(search.replaceAll("+", "%2B"))
  return {
    addresses: Arr.map(urls, ({ hostname, port }) => ({
      host: hostname.replaceAll(/[[\]]/g, ""),
      port: Number(port || syntax.defaultPort)
    })),
    login: {
      ...makeLogin(decodeURIComponent(username), decodeURIComponent(password)),
      ...(path.database && { database: Number(path.database) })
    },
    sentinel:
      path.name === undefined
        ? undefined
        : {
            primaryName: decodeURIComponent(path.name),
            login: makeLogin(parameters.get("sentinelUsername"), parameters.get("sentinelPassword"))
          },
    prefix: parameters.get("prefix") ?? undefined,
    tls: protocol.startsWith("rediss") ? { ...tls } : undefined
  }
}

export const parse = Effect.fnUntraced(function* (options: Options): Effect.fn.Return<RedisUrl, StoreError> {
  const text = reveal(options.url).trim()
  const syntax = /^rediss?\+sentinel:/i.test(text) ? SENTINEL_SYNTAX : DIRECT_SYNTAX
  const url = yield* Effect.orElseSucceed(
    Effect.try(() => parseText(text, syntax, options.tls)),
    () => undefined
  )
  if (url === undefined)
    return yield* new StoreError({
      message: `${syntax.usage}. In a password, percent-encode # / ? & and %`,
      option: "url"
    })
  if (options.tls !== undefined && url.tls === undefined) {
    return yield* new StoreError({
      message: "With `tls`, the Redis URL must start with rediss:// or rediss+sentinel://",
      option: "url"
    })
  }
  return url
})
