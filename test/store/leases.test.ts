import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import { describe, expect, it, vi } from "vitest"
import * as LeaseStore from "../../src/store/LeaseStore.ts"
import * as Redis from "../../src/store/redis/Stores.ts"
import { useRedis } from "../cluster/support.ts"
import { hasRedis } from "../support/redis.ts"

const testLeaseStore = (makeLayer: () => Layer.Layer<never, unknown>) => {
  const withStore = (use: (store: LeaseStore.LeaseStore["Service"]) => Promise<void>) =>
    Effect.runPromise(
      Effect.provide(
        LeaseStore.LeaseStore.use((store) => Effect.promise(() => use(store))),
        makeLayer() as Layer.Layer<LeaseStore.LeaseStore, unknown>
      )
    )

  it("replaces only the named holder, and returns the previous holder", () =>
    withStore(async (store) => {
      const claimKey = (holder: string, replaces?: string) =>
        Effect.runPromise(store.claim("key", holder, { ttlMs: 60_000, replaces }))
      expect([await claimKey("a"), await claimKey("b"), await claimKey("b", "c")]).toEqual([undefined, "a", "a"])
      expect([await claimKey("b", "a"), await claimKey("c", "a"), await claimKey("b")]).toEqual(["a", "b", "b"])
      await Effect.runPromise(store.delete("key"))
      expect(await claimKey("c")).toBeUndefined()
    }))

  it("returns the replaced holder to exactly one of several concurrent claims", () =>
    withStore(async (store) => {
      const claimConcurrently = (holder: string, replaces?: string) =>
        Effect.runPromise(
          Effect.replicateEffect(store.claim("shared", holder, { ttlMs: 60_000, replaces }), 3, { concurrency: 3 })
        )
      expect(await claimConcurrently("a")).toEqual([undefined, "a", "a"])
      expect(await claimConcurrently("b")).toEqual(["a", "a", "a"])
      expect(await claimConcurrently("b", "a")).toEqual(["a", "b", "b"])
    }))

  it("expires a key after the TTL of its holder's last claim", () =>
    withStore(async (store) => {
      const claimKey = (holder: string, ttlMs: number) => Effect.runPromise(store.claim("expiring", holder, { ttlMs }))
      await claimKey("a", 60_000)
      await claimKey("a", 1)
      await vi.waitFor(async () => expect(await claimKey("b", 60_000)).toBeUndefined())
    }))
}

describe("the in-memory LeaseStore", () => {
  testLeaseStore(() => Layer.effect(LeaseStore.LeaseStore, LeaseStore.makeMemory))
})

describe.skipIf(!hasRedis)("the Redis LeaseStore", () => {
  const getRedis = useRedis()
  testLeaseStore(() => Redis.layer({ url: getRedis().url }))
})
