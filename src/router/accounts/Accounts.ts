/** Each caller's own token at a backend. This module is loaded with the first backend that needs it. */
import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import type { Backend } from "../../config/Backend.ts"
import { Order } from "../../guard/MiddlewareOrder.ts"
import * as PublicUrl from "../../guard/PublicUrl.ts"
import type { Sections } from "../../guard/reload/GuardSet.ts"
import type { Middleware } from "../../server/Middleware.ts"
import * as Store from "../../store/Store.ts"
import * as ConnectPrompt from "./ConnectPrompt.ts"
import * as Pages from "./Pages.ts"
import * as Records from "./Records.ts"
import * as RequestTokens from "./RequestTokens.ts"
import * as TokenExchange from "./TokenExchange.ts"
import type { TokenSource } from "./TokenSource.ts"
import * as UserAccounts from "./UserAccounts.ts"

export interface Dependencies extends ConnectPrompt.RouterView {
  /** Returns the `auth` and the `publicUrl` that are in effect. */
  readonly getSections: () => Sections
}

export interface Accounts {
  /** Suspends the calls of callers who have not connected, and serves the pages. */
  readonly middleware: ReadonlyArray<Middleware>
  /** Returns the tokens of `backend`, which must have `credentials.user` or `credentials.tokenExchange`. */
  readonly makeTokenSource: (
    backend: Backend
  ) => Effect.Effect<{ readonly tokens: TokenSource; readonly userAccounts: UserAccounts.UserAccounts | undefined }>
}

export const make = Effect.fnUntraced(function* (
  dependencies: Dependencies
): Effect.fn.Return<Accounts, never, Scope.Scope> {
  const { getSections } = dependencies
  const getAuth = () => {
    const { auth = {} } = getSections()
    return auth === "none" ? {} : auth
  }
  const getBaseUrl = (): string | undefined => {
    const { publicUrl } = getSections()
    return getAuth().oidc === undefined || publicUrl === undefined ? undefined : PublicUrl.getBaseUrl(publicUrl)
  }
  const store = yield* Store.getOrMake
  // Only `credentials.user` needs the store. It requires `auth.oidc`, which has validated the store's options.
  const getRecords = yield* Effect.cached(Effect.orDie(Records.open(store, () => getAuth().oidc?.issuer ?? "")))
  const getPageUrl = (backendName: string): string => Pages.getPageUrl(getBaseUrl() ?? "", backendName)

  return {
    middleware: [
      { order: Order.auth + 1, http: Pages.make({ ...dependencies, getRecords, getBaseUrl }) },
      ...ConnectPrompt.make(dependencies)
    ],
    makeTokenSource: Effect.fnUntraced(function* (backend) {
      const { tokenExchange = {}, user } = backend.credentials
      const userAccounts = user && UserAccounts.make(backend, user, { records: yield* getRecords, getPageUrl })
      const tokens = userAccounts ?? (yield* TokenExchange.make(backend.name, tokenExchange, getAuth))
      return { tokens: RequestTokens.wrapSource(tokens), userAccounts }
    })
  }
})
