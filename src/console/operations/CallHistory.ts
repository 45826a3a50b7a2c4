/**
 * The calls of the last fifteen minutes, by interval and by tool. An interval's number is derived from the wall clock, so
 * the intervals of all replicas align. An interval exists only if the process ran during it.
 */
import type * as Clock from "effect/Clock"
import * as Effect from "effect/Effect"
import * as Schema from "effect/Schema"
import { CALL_TOOL } from "../../config/ToolDiscovery.ts"
import { type Outcome, TASK_METHOD } from "../../guard/RequestInfo.ts"
import type { Labels, Observer } from "../../guard/RequestTimer.ts"
import { sleepUnref } from "../../internal/Timers.ts"
import * as Mcp from "../../protocol/Mcp.ts"
import type { McpError } from "../../protocol/McpError.ts"
import type { Request } from "../../server/Request.ts"
import type { CatalogView } from "../../server/ServerView.ts"
import type * as Api from "./Api.ts"
import { CallStatistics, type Encoded } from "./CallStatistics.ts"

const INTERVAL_MS = 5000
const INTERVAL_COUNT = 180
const MAX_RECENT_CALLS = 25
const MAX_CALLER_LENGTH = 200

/** Further targets of an interval are counted as `OTHER_TARGETS`. */
const MAX_TARGETS_PER_INTERVAL = 100

const OTHER_TARGETS: Labels = { method: "", backend: "", name: "" }

const callMethods: ReadonlySet<string> = new Set(["tools/call", "prompts/get", "resources/read", TASK_METHOD])

/** One replica's history, as it is sent to the replica that serves the page. */
export interface Snapshot {
  readonly intervals: ReadonlyArray<readonly [intervalNumber: number, statistics: Encoded]>
  readonly targets: ReadonlyArray<readonly [target: Api.Target, statistics: Encoded]>
  readonly recentCalls: ReadonlyArray<Api.RecentCall>
}

export interface CallHistory {
  readonly recordRequest: Observer
  /** Creates each interval, including those without calls, until interrupted. */
  readonly run: Effect.Effect<never>
  /** If `name` is set, `intervals` and `recentCalls` have only the calls of that tool or prompt. */
  readonly takeSnapshot: (name: string | undefined) => Snapshot
}

const isCallToolParams = Schema.is(Mcp.CallToolParams)

const isFailure = (outcome: Outcome["outcome"]): boolean => outcome !== "ok" && outcome !== "cancelled"

const getIntervalNumber = (time: number): number => Math.floor(time / INTERVAL_MS)

const makeStatistics = (): CallStatistics => new CallStatistics()

/** A call that became a task is counted when the task ends, under the tool's name. */
const toTarget = ({ backend, method, name }: Labels): Api.Target => ({
  method: method === TASK_METHOD ? "tools/call" : method,
  backend,
  name
})

/** The interval to which calls are added. */
interface OpenInterval {
  readonly number: number
  readonly statisticsByTarget: Map<Labels, CallStatistics>
}

/** An earlier interval. Its statistics are JSON, which omits the empty buckets that are most of their memory. */
interface ClosedInterval {
  readonly number: number
  readonly jsonByTarget: ReadonlyMap<Labels, string>
}

const openInterval = (number: number): OpenInterval => ({ number, statisticsByTarget: new Map() })

const closeInterval = ({ number, statisticsByTarget }: OpenInterval): ClosedInterval => ({
  number,
  jsonByTarget: new Map(
    statisticsByTarget.entries().map(([labels, statistics]) => [labels, JSON.stringify(statistics.encode())])
  )
})

/** An entry of the ring buffer of recent calls. It is overwritten in place, so that a call allocates nothing. */
class CallSlot {
  labels: Labels | undefined
  time = 0
  caller: string | undefined
  via = ""
  outcome: Outcome["outcome"] = "ok"
  /** NaN for a call that was rejected. */
  durationMs = Number.NaN

  toCalls(): ReadonlyArray<Api.RecentCall> {
    const { caller, durationMs, labels, outcome, time, via } = this
    if (labels === undefined) return []
    return [
      {
        ...toTarget(labels),
        time,
        caller: caller?.slice(0, MAX_CALLER_LENGTH),
        via,
        outcome,
        isFailure: isFailure(outcome),
        durationMs: Number.isNaN(durationMs) ? undefined : durationMs
      }
    ]
  }
}

export const make = (clock: Clock.Clock, catalog: Pick<CatalogView, "isProxy">): CallHistory => {
  let currentInterval = openInterval(getIntervalNumber(clock.currentTimeMillisUnsafe()))
  let closedIntervals: ReadonlyArray<ClosedInterval> = []
  const slots = Array.from({ length: MAX_RECENT_CALLS }, () => new CallSlot())
  let nextSlotIndex = 0
  const recordedErrors = new WeakSet<McpError>()

  /** Also deletes the expired intervals, and those that are no longer in the past after the clock was set back. */
  const getInterval = (time: number): OpenInterval["statisticsByTarget"] => {
    const currentNumber = getIntervalNumber(time)
    if (currentNumber !== currentInterval.number) {
      closedIntervals = [...closedIntervals, closeInterval(currentInterval)].filter(
        ({ number }) => number > currentNumber - INTERVAL_COUNT && number < currentNumber
      )
      currentInterval = openInterval(currentNumber)
    }
    return currentInterval.statisticsByTarget
  }

  /**
   * Whether `request` is a `call_tool` whose inner call was recorded. It fails with the inner call's error, or reports an
   * unknown tool as invalid arguments. Any other error, such as a rate limit, is its own.
   */
  const isForwardedCall = ({ caller, params }: Request, error: McpError | undefined): boolean =>
    params.name === CALL_TOOL &&
    catalog.isProxy("tools", CALL_TOOL, caller) &&
    isCallToolParams(params.arguments) &&
    (error === undefined || recordedErrors.has(error) || error.reason._tag === "InvalidArguments")

  const recordRequest: Observer = (labels, { error, outcome }, seconds, request) => {
    // The last round trip of a call, or the end of its task, is recorded instead.
    if (!callMethods.has(labels.method) || outcome === "input_required" || outcome === "task") return
    if (isForwardedCall(request, error)) return
    if (error !== undefined) recordedErrors.add(error)
    const { caller } = request
    const time = clock.currentTimeMillisUnsafe()
    const durationMs = seconds === undefined ? undefined : seconds * 1000
    const interval = getInterval(time)
    const statistics =
      interval.get(labels) ??
      interval.getOrInsertComputed(interval.size < MAX_TARGETS_PER_INTERVAL ? labels : OTHER_TARGETS, makeStatistics)
    statistics.addCall(isFailure(outcome), durationMs)

    const slot = (slots[nextSlotIndex] ??= new CallSlot())
    nextSlotIndex = (nextSlotIndex + 1) % MAX_RECENT_CALLS
    slot.labels = labels
    slot.time = time
    slot.caller = caller.principal?.email ?? caller.principal?.id
    slot.via = caller.via
    slot.outcome = outcome
    slot.durationMs = durationMs ?? Number.NaN
  }

  const takeSnapshot: CallHistory["takeSnapshot"] = (name) => {
    const isSelected = (target: Api.Target): boolean => name === undefined || target.name === name
    getInterval(clock.currentTimeMillisUnsafe())
    const totalsByTarget = new Map<Labels, CallStatistics>()
    const intervalTotals = [...closedIntervals, closeInterval(currentInterval)].map(({ jsonByTarget, number }) => {
      const total = new CallStatistics()
      for (const [labels, json] of jsonByTarget) {
        const encoded: Encoded = JSON.parse(json)
        totalsByTarget.getOrInsertComputed(labels, makeStatistics).addEncoded(encoded)
        if (isSelected(labels)) total.addEncoded(encoded)
      }
      return [number, total.encode()] as const
    })
    return {
      intervals: intervalTotals,
      targets: [...totalsByTarget].map(([labels, statistics]) => [toTarget(labels), statistics.encode()]),
      recentCalls: [...slots.slice(nextSlotIndex), ...slots.slice(0, nextSlotIndex)]
        .flatMap((slot) => slot.toCalls())
        .filter(isSelected)
        .toReversed()
    }
  }

  const createCurrentInterval = Effect.sync(() => getInterval(clock.currentTimeMillisUnsafe()))
  return {
    recordRequest,
    takeSnapshot,
    run: Effect.forever(Effect.andThen(createCurrentInterval, sleepUnref(INTERVAL_MS / 2)))
  }
}

/** Adds up the histories of all replicas, for the fifteen minutes before `now`. */
export const mergeSnapshots = (
  snapshots: ReadonlyArray<Snapshot>,
  now: number
): Omit<Api.Metrics, keyof Api.Gathered> => {
  const firstNumber = getIntervalNumber(now) - INTERVAL_COUNT + 1
  const total = new CallStatistics()
  const intervals = new Map<number, CallStatistics>()
  for (const [number, encoded] of snapshots.flatMap((snapshot) => snapshot.intervals)) {
    intervals.getOrInsertComputed(number, makeStatistics).addEncoded(encoded)
    total.addEncoded(encoded)
  }
  const targets = new Map<string, { readonly target: Api.Target; readonly statistics: CallStatistics }>()
  for (const [target, encoded] of snapshots.flatMap((snapshot) => snapshot.targets))
    targets
      .getOrInsertComputed(JSON.stringify(target), () => ({ target, statistics: new CallStatistics() }))
      .statistics.addEncoded(encoded)
  return {
    startTime: firstNumber * INTERVAL_MS,
    intervalMs: INTERVAL_MS,
    intervals: Array.from(
      { length: INTERVAL_COUNT },
      (_, index) => intervals.get(firstNumber + index)?.toSummary() ?? null
    ),
    total: total.toSummary(),
    targets: [...targets.values()]
      .map(({ statistics, target }) => ({ ...target, ...statistics.toSummary() }))
      .toSorted((a, b) => b.callCount - a.callCount),
    recentCalls: snapshots
      .flatMap((snapshot) => snapshot.recentCalls)
      .toSorted((a, b) => b.time - a.time)
      .slice(0, MAX_RECENT_CALLS)
  }
}
