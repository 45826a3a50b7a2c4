/**
 * Enforces `maxPendingBytes`. `MemoryBudget` limits incoming messages and running calls, and `BufferBudget` limits the
 * output that is buffered for peers.
 */
import * as Effect from "effect/Effect"
import * as Latch from "effect/Latch"
import type * as Scope from "effect/Scope"
import * as Semaphore from "effect/Semaphore"
import * as Timers from "../../internal/Timers.ts"
import * as Json from "../../protocol/Json.ts"
import * as McpError from "../../protocol/McpError.ts"
import type { SplitFrame } from "../../protocol/SplitFrame.ts"
import type { HttpRequest } from "../../transport/Http.ts"
import type { BufferTracker, PeerBuffer } from "../../transport/SendBuffer.ts"
import type { Settings } from "../Settings.ts"

/** A message up to this size does not count as large, so large messages never block it. */
export const SMALL_BYTES = 16 * 1024

/** A message up to this size needs no `Reservation`. A larger message, up to `SMALL_BYTES`, counts as call memory. */
export const UNMETERED_BYTES = 2 * 1024

/** The estimated memory of a running call's fibers and request, with a message of up to `INCLUDED_MESSAGE_BYTES`. */
export const CALL_BYTES = 8 * 1024
export const INCLUDED_MESSAGE_BYTES = 512

/** The memory that one incoming message reserves. */
export interface Reservation {
  /** Reserves the estimated size of the complete message `frame`. Returns an error if that exceeds the limit. */
  readonly reserve: (frame: string | SplitFrame) => McpError.McpError | undefined
  /** Returns `request` with a body that is counted as it arrives. */
  readonly meterBody: (request: HttpRequest) => HttpRequest
  readonly release: () => void
}

/**
 * Limits the total memory of large messages, from their first byte to the end of their calls, and that of running
 * calls. A few dozen messages within `maxMessageBytes` could otherwise exhaust the heap.
 */
export interface MemoryBudget {
  readonly makeReservation: () => Reservation
  /** Counts the `params` of a call that outlives its request. Returns the function that releases them. */
  readonly reserveParams: (params: unknown) => () => void
  /**
   * Counts the memory of a running call. The total is separate from that of large messages, so
   * that neither kind blocks the other. Each reservation needs a `releaseCall` of the same size.
   */
  readonly reserveCall: (bytes: number) => void
  readonly releaseCall: (bytes: number) => void
  /** Like `reserveCall`, for a call whose client has disconnected. Such calls may use only half of the limit. */
  readonly tryReserveDisconnectedCall: (bytes: number) => boolean
  /** Returns the error for a new call while the reserved total exceeds `maxPendingBytes`. */
  readonly checkCalls: () => McpError.McpError | undefined
}

export const make = ({ maxPendingBytes }: Settings): MemoryBudget => {
  let largeMessageBytes = 0
  let callBytes = 0

  const checkCalls: MemoryBudget["checkCalls"] = () =>
    callBytes > maxPendingBytes
      ? McpError.unavailable(`Concurrent calls have reached maxPendingBytes (${maxPendingBytes})`)
      : undefined

  const makeReservation = (): Reservation => {
    let reservedBytes = 0
    let smallBytes = 0
    let isReleased = false

    // A message of any size is accepted if no other large message is reserved.
    const resizeReservation = (bytes: number): McpError.McpError | undefined => {
      if (isReleased) return undefined
      const otherBytes = largeMessageBytes - reservedBytes
      if (otherBytes > 0 && otherBytes + bytes > maxPendingBytes) {
        return McpError.unavailable(`Large messages have reached maxPendingBytes (${maxPendingBytes})`)
      }
      largeMessageBytes = otherBytes + (reservedBytes = bytes)
      return undefined
    }
    const countReceivedBytes = (bytes: number): McpError.McpError | undefined =>
      bytes > SMALL_BYTES ? resizeReservation(bytes) : undefined
    const reserveFrame: Reservation["reserve"] = (frame) => {
      if (typeof frame !== "string") return resizeReservation(frame.estimateBytes())
      if (frame.length > SMALL_BYTES) return resizeReservation(Json.estimateBytes(frame))
      if (frame.length <= UNMETERED_BYTES || isReleased || smallBytes > 0) return undefined
      const error = checkCalls()
      if (error === undefined) callBytes += smallBytes = Json.estimateBytes(frame)
      return error
    }
    const reserveBody = <A extends string | SplitFrame>(body: A): Effect.Effect<A, McpError.McpError> => {
      const error = reserveFrame(body)
      return error === undefined ? Effect.succeed(body) : Effect.fail(error)
    }

    return {
      reserve: reserveFrame,
      meterBody: (request) => ({
        method: request.method,
        url: request.url,
        headers: request.headers,
        remoteAddress: request.remoteAddress,
        localAddress: request.localAddress,
        native: request.native,
        getParsedBody: (limits) => request.getParsedBody?.(limits),
        readText: (maxBytes) => Effect.flatMap(request.readText(maxBytes, countReceivedBytes), reserveBody),
        readFrame: (decode, maxBytes) =>
          Effect.flatMap(
            request.readFrame?.(decode, maxBytes, countReceivedBytes) ?? request.readText(maxBytes, countReceivedBytes),
            reserveBody
          )
      }),
      release: () => {
        largeMessageBytes -= reservedBytes
        callBytes -= smallBytes
        reservedBytes = smallBytes = 0
        isReleased = true
      }
    }
  }

  const reserveParams: MemoryBudget["reserveParams"] = (params) => {
    const text = Json.stringify(params)
    const reservedBytes = text.length > UNMETERED_BYTES ? Json.estimateBytes(text) : 0
    const addBytes =
      text.length > SMALL_BYTES
        ? (bytes: number) => (largeMessageBytes += bytes)
        : (bytes: number) => (callBytes += bytes)
    addBytes(reservedBytes)
    return () => void addBytes(-reservedBytes)
  }

  return {
    makeReservation,
    reserveParams,
    reserveCall: (bytes) => void (callBytes += bytes),
    releaseCall: (bytes) => void (callBytes -= bytes),
    tryReserveDisconnectedCall: (bytes) => {
      const hasCapacity = callBytes + bytes <= maxPendingBytes / 2
      if (hasCapacity) callBytes += bytes
      return hasCapacity
    },
    checkCalls
  }
}

/**
 * Limits the bytes that are buffered for all peers together to `maxPendingBytes`.
 *
 * - Above half of the limit, new requests wait, so that a burst of large responses to reading clients loses nothing.
 * - After `MAX_CONGESTION_MS` above half, requests stop waiting, so that stalled clients block no other client.
 * - Above the limit, buffers are evicted, the longest stalled first.
 *
 * Durations are counted in polls, so time in which the event loop was blocked does not count as a peer's stall.
 */
export interface BufferBudget extends BufferTracker {
  /** True while a new request must run `awaitAdmission` first. */
  readonly isCongested: () => boolean
  /** Waits until `isCongested` is false. Admits one waiter per event loop iteration, in FIFO order. */
  readonly awaitAdmission: Effect.Effect<void>
}

interface BufferEntry {
  readonly hasTimeout: boolean
  bytes: number
  overheadBytes: number
  transferredBytes: number | undefined
  stalledMs: number
  /** The number of polls that observed progress. */
  progressCount: number
}

const POLL_MS = 100
const MAX_CONGESTION_MS = 1000
/** A buffer up to this size costs less than its connection does, and is not tracked. */
const UNTRACKED_BYTES = 4 * 1024
/** The estimated heap size of the queue nodes of one write, which exceeds the size of a small message. */
const WRITE_OVERHEAD_BYTES = 512
/** Eviction frees more than is necessary, so that the following writes do not each scan all entries. */
const EVICTION_TARGET = 7 / 8
/** A peer that never reads shows progress in its first polls, while the kernel's buffers fill. */
const MIN_READER_PROGRESS_COUNT = 3
const MAX_READER_STALL_MS = 2000

/** A higher value is evicted first. */
const getEvictionPriority = ({ progressCount, stalledMs }: BufferEntry): number =>
  progressCount >= MIN_READER_PROGRESS_COUNT ? stalledMs - MAX_READER_STALL_MS : stalledMs

export const makeBufferBudget = Effect.fnUntraced(function* ({
  maxBufferBytes,
  maxPendingBytes,
  slowReaderTimeout
}: Settings): Effect.fn.Return<BufferBudget, never, Scope.Scope> {
  const entries = new Map<PeerBuffer, BufferEntry>()
  const hasEntries = Latch.makeUnsafe()
  const pollCompleted = Latch.makeUnsafe()
  const admission = Semaphore.makeUnsafe(1)
  let totalBytes = 0
  let congestedMs = 0

  const resizeEntry = (entry: BufferEntry, bytes: number, addedOverheadBytes: number): void => {
    totalBytes -= entry.bytes + entry.overheadBytes
    if (bytes < entry.bytes) entry.overheadBytes = Math.floor((entry.overheadBytes * bytes) / entry.bytes)
    entry.bytes = bytes
    entry.overheadBytes += addedOverheadBytes
    totalBytes += entry.bytes + entry.overheadBytes
  }

  const removeEntry = (entry: BufferEntry, buffer: PeerBuffer): void => {
    if (entries.delete(buffer)) resizeEntry(entry, 0, 0)
  }

  const refreshEntry = (entry: BufferEntry, buffer: PeerBuffer): void => {
    const { buffered } = buffer
    if (buffered > UNTRACKED_BYTES) resizeEntry(entry, buffered, 0)
    else removeEntry(entry, buffer)
  }

  const evictBuffer = (entry: BufferEntry, buffer: PeerBuffer): void => {
    removeEntry(entry, buffer)
    buffer.abort()
  }

  /** `exemptBuffer` is not evicted if it is the only buffer left, so that one message of any size can be sent. */
  const evictToTarget = (exemptBuffer: PeerBuffer | undefined): void => {
    entries.forEach(refreshEntry)
    const candidates = [...entries].toSorted(([, a], [, b]) => getEvictionPriority(b) - getEvictionPriority(a))
    for (const [buffer, entry] of candidates) {
      if (totalBytes <= maxPendingBytes * EVICTION_TARGET || (entries.size === 1 && buffer === exemptBuffer)) return
      evictBuffer(entry, buffer)
    }
  }

  const trackBuffer = (buffer: PeerBuffer, hasTimeout: boolean): void => {
    const { buffered } = buffer
    if (buffered <= UNTRACKED_BYTES) return
    const entry = entries.getOrInsertComputed(buffer, ({ transferredBytes }) => ({
      hasTimeout,
      bytes: 0,
      overheadBytes: 0,
      transferredBytes,
      stalledMs: 0,
      progressCount: 0
    }))
    const wasWithinLimit = entry.bytes + entry.overheadBytes <= maxPendingBytes || buffered < entry.bytes
    resizeEntry(entry, buffered, WRITE_OVERHEAD_BYTES)
    hasEntries.openUnsafe()
    if (totalBytes > maxPendingBytes) evictToTarget(wasWithinLimit ? buffer : undefined)
  }

  const checkProgress = (entry: BufferEntry, buffer: PeerBuffer): void => {
    const { transferredBytes } = buffer
    if (transferredBytes === entry.transferredBytes) entry.stalledMs += POLL_MS
    else {
      entry.transferredBytes = transferredBytes
      entry.stalledMs = 0
      entry.progressCount++
    }
    if (entry.hasTimeout && entry.bytes > maxBufferBytes && entry.stalledMs > slowReaderTimeout)
      evictBuffer(entry, buffer)
  }

  const isAboveHalf = (): boolean => totalBytes > maxPendingBytes / 2
  const isCongested = (): boolean => isAboveHalf() && congestedMs < MAX_CONGESTION_MS

  yield* Effect.gen(function* () {
    yield* hasEntries.await
    yield* Timers.sleepUnref(POLL_MS)
    entries.forEach(refreshEntry)
    entries.forEach(checkProgress)
    congestedMs = isAboveHalf() ? congestedMs + POLL_MS : 0
    if (entries.size === 0) hasEntries.closeUnsafe()
    yield* pollCompleted.release
  }).pipe(Effect.forever({ disableYield: true }), Effect.forkScoped({ startImmediately: true }))

  const awaitAdmission = Effect.gen(function* () {
    // The previously admitted request writes its response in this iteration, unless its handler waits for I/O.
    yield* Effect.yieldNow
    while (isCongested()) yield* pollCompleted.await
  })

  return {
    track: (buffer) => trackBuffer(buffer, false),
    trackOutput: (buffer) => trackBuffer(buffer, true),
    isCongested,
    awaitAdmission: admission.withPermit(awaitAdmission)
  }
})
