import { expect, it } from "@effect/vitest"
import { Effect, Fiber, Schema, Stream } from "effect"
import { TestClock } from "effect/testing"
import * as Cluster from "../../src/server/engine/Cluster.ts"
import * as Bus from "../../src/store/Bus.ts"

const settings: any = { maxMessageBytes: 1024, maxPendingBytes: 4096, replicaTimeout: 5000 }
const callIndexes = Array.from({ length: 20 }, (_, index) => index)

/** Makes concurrent calls to a replica that reads one message a second, and stops after `readCount` messages. */
const callSlowReplica = Effect.fnUntraced(function* (readCount: number) {
  const bus = yield* Bus.makeMemory
  const throttle = (messages: Stream.Stream<string>) =>
    Stream.mapEffect(Stream.take(messages, readCount), (message) => Effect.as(Effect.sleep(1000), message))
  const slowBus = { ...bus, subscribe: (topic: string) => Effect.map(bus.subscribe(topic), throttle) }
  const [localReplica, slowReplica] = [yield* Cluster.make(bus, settings), yield* Cluster.make(slowBus, settings)]
  const echoIndex = (index: number) => Effect.succeed({ index })
  slowReplica.registerProcedure("echo", Schema.Finite, echoIndex)
  const callRemote = localReplica.registerProcedure("echo", Schema.Finite, echoIndex)
  const getOutcome = (index: number) =>
    Effect.match(callRemote(slowReplica.replica, index), { onSuccess: (body) => body.index, onFailure: (e) => e._tag })
  const fiber = yield* Effect.forkChild(Effect.forEach(callIndexes, getOutcome, { concurrency: "unbounded" }))
  yield* TestClock.adjust(Math.min(readCount, callIndexes.length) * 1000 + 1.2 * settings.replicaTimeout)
  return yield* Fiber.join(fiber)
})

it.effect("a replica whose backlog exceeds replicaTimeout does not count as failed while it responds", () =>
  Effect.map(callSlowReplica(Infinity), (outcomes) => expect(outcomes).toEqual(callIndexes))
)

it.effect("a replica counts as failed after replicaTimeout without any response", () =>
  Effect.map(callSlowReplica(8), (outcomes) =>
    expect(outcomes).toEqual(callIndexes.map((index) => (index < 8 ? index : "ReplicaGone")))
  )
)
