/** The `ctx` of a Promise handler, and the bridge that runs such a handler as an effect. */
import type * as Context from "effect/Context"
import type * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Predicate from "effect/Predicate"
import { markHandled } from "../internal/Promises.ts"
import type * as InputRequest from "../protocol/InputRequest.ts"
import type { AnySchema, Decoded } from "../server/feature/SchemaTypes.ts"
import type {
  DurableContext,
  Elicitation,
  Elicited,
  KeyOption,
  RequestContext,
  Step
} from "../server/feature/RequestContext.ts"
import { awaitLastValue, isObservable, type Observable } from "./Observables.ts"

/**
 * The second argument of a handler. An input request for which the client lacks the capability rejects with an
 * `McpError`. If the handler does not catch that error, the client receives it as a protocol error. `Req` is the type
 * of the host framework's request.
 */
export interface HandlerContext<Req = unknown> extends Pick<
  RequestContext,
  "caller" | "principal" | "capabilities" | "meta"
> {
  /** The host framework's HTTP request object, or `undefined` on other transports. */
  readonly request: Req
  /** Aborts when the call is cancelled. */
  readonly signal: AbortSignal
  /** Sends a progress notification, if the client requested progress. It is safe not to await the result. */
  readonly progress: (...args: Parameters<RequestContext["progress"]>) => Promise<void>
  /** Sends a log message to the client, subject to the client's log level. It is safe not to await the result. */
  readonly log: (...args: Parameters<RequestContext["log"]>) => Promise<void>
  /** Requests input from the user. Resolves with the user's action and, if accepted, the validated content. */
  readonly elicit: <const S extends AnySchema | undefined = undefined>(
    elicitation: Elicitation<S>
  ) => Promise<Elicited<Decoded<S>>>
  /** Requests a completion from the client's model. */
  readonly sample: (params: InputRequest.SampleParams & KeyOption) => Promise<InputRequest.SampleResult>
  /** Requests the client's roots. */
  readonly roots: (options?: KeyOption) => Promise<ReadonlyArray<InputRequest.Root>>
  /** Closes a resumable response stream while the call continues. The client reconnects to receive the rest. */
  readonly disconnect: () => Promise<void>
  /** Continues the call as a task, if the tool and the client support tasks. */
  readonly detach: () => Promise<void>
  /**
   * In a tool with `task: "durable"`, runs `run` and stores its outcome, which later runs of the handler receive instead.
   * A step that a crash interrupts runs again with the same `idempotencyKey`. `name` must be unique within the call.
   *
   * @example
   * server.tool("stamp", { task: "durable" }, (_, ctx) => ctx.step("read clock", () => Date.now()))
   */
  readonly step: <A>(name: string, run: (step: Step) => Awaitable<A>) => Promise<A>
  /** In a tool with `task: "durable"`, waits for `duration`, such as `"3 days"`. A restart does not reset the wait. */
  readonly sleep: (duration: Duration.Input) => Promise<void>
}

export type Awaitable<A> = A | PromiseLike<A>

/** The accepted return types of a handler for the value `A`. */
export type HandlerOutput<A> = Awaitable<A | Observable<A>>

const RESOLVED = Promise.resolve()

// Members are getters, so that a call allocates only the members that it reads: creating an `AbortController` costs
// more than the rest of the call.
class PromiseContext implements HandlerContext {
  readonly #ctx: RequestContext
  readonly #services: Context.Context<never>
  #controller: AbortController | undefined
  /** Resolves when the most recent notification that did not complete synchronously has completed. */
  #lastNotification = RESOLVED

  constructor(ctx: RequestContext, services: Context.Context<never>) {
    this.#ctx = ctx
    this.#services = services
  }

  static abort(context: PromiseContext): void {
    ;(context.#controller ??= new AbortController()).abort()
  }

  /** Runs a notification effect. The promise never rejects, so it is safe not to await. */
  #sendNotification(effect: Effect.Effect<void>): Promise<void> {
    const fiber = Effect.runForkWith(this.#services)(Effect.ignoreCause(effect, { log: true }))
    // `runPromise` would queue a microtask per notification, and a loop that never awaits would retain every microtask.
    if (fiber.pollUnsafe() === undefined)
      this.#lastNotification = new Promise((resolve) => fiber.addObserver(() => resolve()))
    // Shared with later notifications, so that a loop which awaits only some notifications still yields.
    return this.#lastNotification
  }

  /** A handler need not await the promise, so its rejection on cancellation is marked as handled. */
  #runCancellable<A, E>(effect: Effect.Effect<A, E>): Promise<A> {
    return markHandled(this.#runUntilAborted(effect))
  }

  async #runUntilAborted<A, E>(effect: Effect.Effect<A, E>): Promise<A> {
    const { signal } = this
    const { durable } = this.#ctx
    // A durable handler continues in a later run, so its `catch` and `finally` blocks must not run in this run.
    const stopHandler = (): Promise<never> =>
      durable ? Promise.withResolvers<never>().promise : Promise.reject(signal.reason)
    durable?.assertOutsideStep()
    if (signal.aborted) return stopHandler()
    return Effect.runPromiseWith(this.#services)(effect, { signal }).catch((error: unknown) => {
      if (signal.aborted) return stopHandler()
      throw error
    })
  }

  #runDurable<A, E>(member: string, operation: (durable: DurableContext) => Effect.Effect<A, E>): Promise<A> {
    const { durable } = this.#ctx
    if (durable === undefined) throw new Error(`ctx.${member} needs a tool with task: "durable"`)
    return this.#runCancellable(operation(durable))
  }

  get caller(): HandlerContext["caller"] {
    return this.#ctx.caller
  }
  get principal(): HandlerContext["principal"] {
    return this.#ctx.principal
  }
  get capabilities(): HandlerContext["capabilities"] {
    return this.#ctx.capabilities
  }
  get meta(): HandlerContext["meta"] {
    return this.#ctx.meta
  }
  get request(): unknown {
    return this.#ctx.request
  }
  get signal(): AbortSignal {
    return (this.#controller ??= new AbortController()).signal
  }
  get progress(): HandlerContext["progress"] {
    return (...args) => this.#sendNotification(this.#ctx.progress(...args))
  }
  get log(): HandlerContext["log"] {
    return (...args) => this.#sendNotification(this.#ctx.log(...args))
  }
  get elicit(): HandlerContext["elicit"] {
    return (elicitation) => this.#runCancellable(this.#ctx.elicit(elicitation))
  }
  get sample(): HandlerContext["sample"] {
    return (params) => this.#runCancellable(this.#ctx.sample(params))
  }
  get roots(): HandlerContext["roots"] {
    return (options) => this.#runCancellable(this.#ctx.roots(options))
  }
  get disconnect(): HandlerContext["disconnect"] {
    return () => this.#sendNotification(this.#ctx.disconnect)
  }
  get step(): HandlerContext["step"] {
    return <A>(name: string, run: (step: Step) => Awaitable<A>) =>
      // The stored value is a structured clone of what `run` returned.
      this.#runDurable("step", ({ step }) => step(name, run, this.signal)) as Promise<A>
  }
  get sleep(): HandlerContext["sleep"] {
    return (duration) => this.#runDurable("sleep", ({ sleep }) => sleep(duration))
  }
  get detach(): HandlerContext["detach"] {
    return () => this.#runCancellable(this.#ctx.detach)
  }
}

const awaitObservable = <A>(observable: Observable<A>, context: PromiseContext): Effect.Effect<A, unknown> =>
  // An empty Observable yields undefined, which is validated like any value from a program that is not type-checked.
  Effect.onInterrupt(awaitLastValue(observable) as Effect.Effect<A, unknown>, () =>
    Effect.sync(() => PromiseContext.abort(context))
  )

const awaitValue = <A>(value: A | Observable<A>, context: PromiseContext): Effect.Effect<A, unknown> =>
  isObservable(value) ? awaitObservable(value, context) : Effect.succeed(value)

const awaitPromise = <A>(promise: PromiseLike<A | Observable<A>>, context: PromiseContext): Effect.Effect<A, unknown> =>
  Effect.callback<A, unknown>((resume) => {
    promise.then(
      (value) => resume(awaitValue(value, context)),
      (error: unknown) => resume(Effect.fail(error))
    )
    return Effect.sync(() => PromiseContext.abort(context))
  })

/**
 * Converts `handler` to a function that returns an effect, which fails with the thrown value. A synchronous handler
 * completes synchronously.
 */
export const toEffectHandler =
  <Args, A, Req = unknown>(handler: (args: Args, ctx: HandlerContext<Req>) => HandlerOutput<A>) =>
  (args: Args, ctx: RequestContext): Effect.Effect<A, unknown> =>
    Effect.withFiber((fiber) => {
      const context = new PromiseContext(ctx, fiber.context)
      try {
        // The program states `Req`, because the type depends on the host in which the program mounts the server.
        const result = handler(args, context as HandlerContext<Req>)
        return Predicate.isPromiseLike(result) ? awaitPromise(result, context) : awaitValue(result, context)
      } catch (error) {
        return Effect.fail(error)
      }
    })
