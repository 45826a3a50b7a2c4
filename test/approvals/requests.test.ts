/** The state machine of stored requests, compared with a model under random operations on two replicas. */
import { expect, it } from "@effect/vitest"
import * as Effect from "effect/Effect"
import * as TestClock from "effect/testing/TestClock"
import * as Requests from "../../src/guard/approvals/Requests.ts"
import * as Store from "../../src/store/Store.ts"
import { createRandom } from "../support/random.ts"

const limits = { ttl: 1000, maxPending: 10, maxPendingPerCaller: 10, maxArgumentBytes: 100 }
const tool = { name: "refund", inputSchema: { type: "object" as const } }

it.effect.each([1, 2, 3])("each decision reaches only the newest identical call, once (seed %i)", (seed) =>
  Effect.gen(function* () {
    const { nextInt, pickItem } = createRandom(seed)
    const store = yield* Store.Store
    const replicas = [yield* Requests.make(store, limits), yield* Requests.make(store, limits)]
    const model = new Map<string, { id: string; status: string; expiresAt: number; holder: Requests.Claim }>()
    const usedApprovals = new Map<string, { id: string; expiresAt: number }>()
    const claims: Array<Requests.Claim> = []
    const observedResults = new Set<unknown>()
    let now = 0

    const openRequest = Effect.gen(function* () {
      const [caller, order] = [pickItem(["bob", "alice"]), nextInt(2)]
      const call = { tool, key: "refund", aliases: undefined, backend: undefined, arguments: { order } }
      const claim = yield* pickItem(replicas).open(call, { id: caller })
      const usedApproval = usedApprovals.get(`${caller} ${order}`)
      usedApprovals.delete(`${caller} ${order}`)
      expect("take" in claim).toBe(usedApproval === undefined)
      if (!("take" in claim)) return void observedResults.add(claim.id === usedApproval!.id && "used")
      const existingEntry = model.get(`${caller} ${order}`)
      expect(claim.isNew).toBe(existingEntry === undefined)
      const newEntry = { id: claim.request.id, status: "pending", expiresAt: now + limits.ttl }
      model.set(`${caller} ${order}`, { ...(existingEntry ?? newEntry), holder: claim })
      claims.push(claim)
    })

    const decideRequest = Effect.gen(function* () {
      const { id, requester } = pickItem(claims.slice(-4)).request
      const status = pickItem(["approved", "denied"] as const)
      const entry = model.values().find((candidate) => candidate.id === id)
      const isAllowed = entry?.status === "pending" && (status === "denied" || requester.id !== "alice")
      const decision = pickItem(replicas).decide(id, { status, approver: { id: "alice" }, reason: undefined })
      expect(yield* Effect.isSuccess(decision)).toBe(isAllowed)
      if (isAllowed) Object.assign(entry, { status, expiresAt: now + limits.ttl })
    })

    const takeDecision = Effect.gen(function* () {
      const claim = pickItem(claims.slice(-4))
      const [key, entry] = model.entries().find(([, { holder }]) => holder === claim) ?? []
      const state = yield* claim.take
      const result = typeof state === "string" ? state : state.status
      expect(entry === undefined ? ["superseded", "expired"] : [entry.status]).toContain(result)
      observedResults.add(result)
      if (entry?.status === "approved") usedApprovals.set(key!, { id: entry.id, expiresAt: now + limits.ttl })
      if (entry?.status !== "pending") model.delete(key!)
    })

    const advanceClock = Effect.gen(function* () {
      yield* TestClock.setTime((now += 250))
      const expiredIds: Array<string> = []
      for (const replica of replicas) yield* replica.deleteExpired(({ id }) => Effect.sync(() => expiredIds.push(id)))
      const expectedIds = [...model.values()].filter(({ expiresAt }) => expiresAt <= now).map(({ id }) => id)
      expect(expiredIds.toSorted()).toEqual(expectedIds.toSorted())
      for (const entries of [model, usedApprovals])
        for (const [key, { expiresAt }] of entries) if (expiresAt <= now) entries.delete(key)
    })

    yield* openRequest
    for (let step = 0; step < 400; step++) {
      yield* pickItem([openRequest, decideRequest, takeDecision, takeDecision, advanceClock])
      const requests = yield* pickItem(replicas).list
      expect(new Set(requests.map(({ id, status }) => `${id} ${status}`))).toEqual(
        new Set(model.values().map(({ id, status }) => `${id} ${status}`))
      )
    }
    expect(observedResults).toEqual(new Set(["pending", "approved", "denied", "superseded", "expired", "used"]))
  }).pipe(Effect.provide(Store.layer({ url: "sqlite::memory:" })))
)

it.effect("reads no used request, and reads those of other callers only for a decision", () =>
  Effect.gen(function* () {
    const store = yield* Store.Store
    let listedCount = 0
    const openCountedCollection: typeof store.collection = (options) =>
      Effect.map(store.collection(options), (collection) => ({
        ...collection,
        list: (...args) =>
          Effect.tap(collection.list(...args), ({ length }) => Effect.sync(() => (listedCount += length)))
      }))
    const requests = yield* Requests.make({ ...store, collection: openCountedCollection }, limits)
    const openRequest = (id: string, order: number) =>
      requests.open({ tool, key: "refund", aliases: undefined, backend: undefined, arguments: { order } }, { id })
    yield* openRequest("carol", 0)
    for (let order = 0; order < 5; order++) {
      listedCount = 0
      const { request, take } = (yield* openRequest("bob", order)) as Requests.Claim
      expect(listedCount).toBe(0)
      yield* requests.decide(request.id, { status: "approved", approver: { id: "alice" }, reason: undefined })
      expect([yield* take, listedCount]).toMatchObject([{ status: "approved" }, 2])
    }
  }).pipe(Effect.provide(Store.layer({ url: "sqlite::memory:" })))
)
