/** An `HttpSender` on any Effect `HttpClient`. */
import * as Cause from "effect/Cause"
import * as Effect from "effect/Effect"
import * as FiberSet from "effect/FiberSet"
import * as Cookies from "effect/http/Cookies"
import * as FetchHttpClient from "effect/http/FetchHttpClient"
import * as HttpClient from "effect/http/HttpClient"
import * as HttpClientRequest from "effect/http/HttpClientRequest"
import type { HttpMethod } from "effect/http/HttpMethod"
import * as Latch from "effect/Latch"
import * as Layer from "effect/Layer"
import * as Option from "effect/Option"
import * as Predicate from "effect/Predicate"
import * as Stream from "effect/Stream"
import { joinBody } from "./Http.ts"
import { HttpSender, type OutboundRequest, type Receiver, type Send } from "./HttpSender.ts"

const CONNECT_ERROR_CODES: ReadonlyArray<unknown> = [
  "ECONNREFUSED",
  "ENOTFOUND",
  "EAI_AGAIN",
  "UND_ERR_CONNECT_TIMEOUT"
]

/** Returns the system error code. The error messages quote the URL, which may contain a secret. */
const getErrorCode = (error: unknown): string | undefined => {
  if (!Predicate.isObject(error)) return undefined
  return Predicate.isString(error.code) ? error.code : getErrorCode(error.cause)
}

const make = Effect.gen(function* () {
  const client = HttpClient.withScope(yield* HttpClient.HttpClient)
  const init = Option.getOrUndefined(yield* Effect.serviceOption(FetchHttpClient.RequestInit))

  const sendRequest = Effect.fnUntraced(
    function* (origin: string, { body, headers, method, path }: OutboundRequest, receiver: Receiver) {
      // The type `HttpMethod` lists only the standard methods, but an `HttpClient` sends any.
      const makeRequest = HttpClientRequest.make(method as HttpMethod)
      // Only some `HttpClient`s decompress responses, and that cannot be detected, so compression is disabled.
      const request = makeRequest(origin + path, {
        headers: { ...headers, "accept-encoding": "identity" }
      })
      const content = joinBody(body)
      const response = yield* client.execute(
        content === undefined
          ? request
          : HttpClientRequest.bodyUint8Array(request, Buffer.from(content), headers["content-type"])
      )
      const flowLatch = Latch.makeUnsafe(true)
      // `response.headers` has one value for each name, but each cookie has its own `Set-Cookie`.
      const setCookie = Cookies.toSetCookieHeaders(response.cookies)
      const responseHeaders = setCookie.length > 1 ? { ...response.headers, "set-cookie": setCookie } : response.headers
      receiver.onHead(response.status, responseHeaders, {
        pause: () => flowLatch.closeUnsafe(),
        resume: () => flowLatch.openUnsafe()
      })
      yield* Stream.runForEach(response.stream, (chunk) =>
        Effect.andThen(
          Effect.sync(() => receiver.onData(chunk)),
          flowLatch.await
        )
      ).pipe(Effect.catchReason("HttpClientError", "EmptyBodyError", () => Effect.void))
      receiver.onEnd()
    },
    Effect.scoped,
    // `fetch` would send the headers to a redirect's target, and a span would record the query.
    Effect.provideService(FetchHttpClient.RequestInit, { ...init, redirect: "manual" }),
    Effect.provideService(HttpClient.TracerDisabledWhen, () => true)
  )

  const openSender = Effect.fnUntraced(function* ({ origin }: URL) {
    const fork = yield* FiberSet.makeRuntime()
    const startRequest: Send = (request, receiver) => {
      const fiber = fork(Effect.catchCause(sendRequest(origin, request, receiver), Effect.succeed))
      fiber.addObserver((exit) => {
        const cause = exit._tag === "Success" ? exit.value : exit.cause
        if (cause === undefined) return
        const code = getErrorCode(Cause.squash(cause))
        receiver.onError(code ?? "the request failed", !CONNECT_ERROR_CODES.includes(code))
      })
      return () => fiber.interruptUnsafe()
    }
    return startRequest
  })

  return HttpSender.of({ open: openSender })
})

/**
 * Sends a client's HTTP requests through the provided `HttpClient` instead of undici.
 *
 * @example
 * const Sender = HttpClientSender.layer.pipe(Layer.provide(FetchHttpClient.layer))
 */
export const layer: Layer.Layer<HttpSender, never, HttpClient.HttpClient> = Layer.effect(HttpSender, make)
