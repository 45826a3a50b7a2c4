/** Effect's `HttpClient` for one origin. This module loads Effect's HTTP client, so it is imported lazily. */
import * as NodeHttpClient from "@effect/platform-node/NodeHttpClient"
import * as Effect from "effect/Effect"
import type * as HttpClient from "effect/http/HttpClient"
import * as Layer from "effect/Layer"
import { loadUndici } from "../internal/Undici.ts"
import { createDispatcher } from "./UndiciSender.ts"

/** Uses the MCP client's undici dispatcher, which honours the proxy environment variables. */
export const layer = (origin: URL): Layer.Layer<HttpClient.HttpClient> =>
  Layer.provide(
    Layer.fresh(NodeHttpClient.layerUndiciNoDispatcher),
    Layer.effect(
      NodeHttpClient.Dispatcher,
      Effect.acquireRelease(
        // Effect's client calls `request`, which undici's index adds to every dispatcher.
        Effect.promise(() => loadUndici().then(() => createDispatcher(origin))),
        (dispatcher) => Effect.promise(() => dispatcher.destroy())
      )
    )
  )
