/**
 * The stored requests for an admin's approval. One record exists for each caller, tool and arguments:
 *
 *     none ─open→ pending ─decide→ approved ─take→ used ─open→ none
 *                                  denied ─take→ none
 *
 * Each transition is one compare-and-set, so replicas agree on it. `open` assigns the record to the newest identical
 * call, and only that call can consume the decision. An earlier call, whose client has usually timed out, cannot.
 * A client can time out without cancelling, so a used record remains, and reports to a retry that the tool has run.
 */
import { hash } from "node:crypto"
import * as Clock from "effect/Clock"
import * as Effect from "effect/Effect"
import * as Schema from "effect/Schema"
import * as Semaphore from "effect/Semaphore"
import type { Limits } from "../../config/Approvals.ts"
import * as Ids from "../../internal/Ids.ts"
import * as Json from "../../protocol/Json.ts"
import * as Mcp from "../../protocol/Mcp.ts"
import * as McpError from "../../protocol/McpError.ts"
import type { ToolCall } from "../../server/Approval.ts"
import type { Principal } from "../../server/Request.ts"
import type { Store } from "../../store/Store.ts"
import type { StoreError } from "../../store/StoreError.ts"

const OptionalString = Schema.optional(Schema.String)

/** A request as the admin API and the CLI show it. Times are in ISO 8601. */
export const Request = Schema.Struct({
  id: Schema.String,
  status: Schema.Literals(["pending", "approved", "denied"]),
  requester: Schema.Struct({
    id: Schema.String,
    email: OptionalString,
    client: Schema.optional(Schema.Struct({ id: Schema.String, name: OptionalString }))
  }),
  tool: Schema.String,
  backend: OptionalString,
  arguments: Mcp.JsonObject,
  requestedAt: Schema.String,
  expiresAt: Schema.String,
  approver: OptionalString,
  reason: OptionalString
})

export type Request = typeof Request.Type

/** The time at which a call consumed an approval, and that call's outcome once it has ended. */
const Use = Schema.Struct({ time: Schema.String, outcome: OptionalString })

/** `holder` identifies the call that may consume the decision. */
const StoredRequest = Schema.Struct({
  v: Schema.Literal(1),
  holder: Schema.String,
  request: Request,
  use: Schema.optional(Use)
})

type StoredRequest = typeof StoredRequest.Type

/** An approval that an identical call has used. */
export type PreviousUse = typeof Use.Type & { readonly id: string }

/** One call's exclusive claim on a request. */
export interface Claim {
  readonly request: Request
  /** False if an identical call created the request. */
  readonly isNew: boolean
  /** Reads the request's state. A decision is returned once. */
  readonly take: Effect.Effect<Request | "pending" | "superseded" | "expired", McpError.McpError>
  /** Stores the outcome of the call that consumed the approval. */
  readonly recordOutcome: (outcome: string) => Effect.Effect<void>
}

export interface Decision {
  readonly status: "approved" | "denied"
  readonly approver: Principal
  readonly reason: string | undefined
}

export interface Requests {
  /** Creates the request for `call`, or reassigns an identical call's request to `call`. Returns each `PreviousUse` once. */
  readonly open: (call: ToolCall, requester: Principal) => Effect.Effect<Claim | PreviousUse, McpError.McpError>
  /** Deletes the expired requests of `requester`, or of all callers. Each is passed to `onExpired` on one replica. */
  readonly deleteExpired: (
    onExpired: (request: Request) => Effect.Effect<void, McpError.McpError>,
    requester?: Principal
  ) => Effect.Effect<void, McpError.McpError>
  /** Returns the requests whose decision no call has consumed, oldest first. */
  readonly list: Effect.Effect<ReadonlyArray<Request>, McpError.McpError>
  /** Decides a pending request, and returns it. */
  readonly decide: (id: string, decision: Decision) => Effect.Effect<Request, McpError.McpError>
}

/** The allowance for the fields of a record other than `arguments`. */
const METADATA_BYTES = 16 * 1024

/** How long an expired request stays in the store for `deleteExpired`, such as while no replica runs. */
const RETENTION_MS = 7 * 24 * 60 * 60 * 1000

const getCallerPrefix = ({ id }: Principal): string => `${hash("sha256", JSON.stringify(id))}.`

export const hasExpired = ({ expiresAt }: Request, now: number): boolean => now >= Date.parse(expiresAt)

const isOpen = ({ request, use }: StoredRequest, now: number): boolean => use === undefined && !hasExpired(request, now)

/** A `StoreError` may name a host or a file, so only the log has its message. */
const mapStoreError = <A>(operation: Effect.Effect<A, StoreError>, message = "The store of approvals is unavailable") =>
  Effect.catch(operation, (error) =>
    Effect.andThen(Effect.logError(error.message), Effect.fail(McpError.unavailable(message)))
  )

/** One user can have two ids, such as under `auth.jwt` and `auth.oidc`, so the email address is compared too. */
const isRequester = ({ email, id }: Principal, { requester }: Request): boolean =>
  id === requester.id || (email !== undefined && email.toLowerCase() === requester.email?.toLowerCase())

export const make = Effect.fnUntraced(function* (
  store: Store["Service"],
  { maxArgumentBytes, maxPending, maxPendingPerCaller, ttl }: Limits
): Effect.fn.Return<Requests, StoreError> {
  const records = yield* store.collection({
    name: "approvals",
    schema: StoredRequest,
    maxRecords: maxPending,
    maxRecordBytes: maxArgumentBytes + METADATA_BYTES
  })
  const creationLock = yield* Semaphore.make(1)
  const getTimes = Effect.map(Clock.currentTimeMillis, (now) => ({
    now: new Date(now).toISOString(),
    expiresAt: new Date(now + ttl).toISOString()
  }))

  const makeClaim = (key: string, holder: string, request: Request, isNew: boolean): Claim => ({
    request,
    isNew,
    take: Effect.gen(function* () {
      const record = yield* records.get(key)
      const now = yield* Clock.currentTimeMillis
      if (record === undefined) return hasExpired(request, now) ? "expired" : "superseded"
      const isHeld = (currentRecord: StoredRequest): boolean =>
        currentRecord.holder === holder && currentRecord.use === undefined
      if (!isHeld(record)) return "superseded"
      if (hasExpired(record.request, now)) return "expired"
      if (record.request.status === "pending") return "pending"
      const use = { time: new Date(now).toISOString() }
      const consumedRecord = yield* record.request.status === "denied"
        ? records.consume(key, isHeld)
        : records.update(
            key,
            (currentRecord) =>
              isHeld(currentRecord)
                ? { ...currentRecord, request: { ...currentRecord.request, arguments: {} }, use }
                : undefined,
            ttl
          )
      return consumedRecord === undefined ? "superseded" : record.request
    }).pipe(mapStoreError),
    recordOutcome: (outcome) =>
      records
        .update(
          key,
          (record) =>
            record.holder === holder && record.use ? { ...record, use: { ...record.use, outcome } } : undefined,
          ttl
        )
        .pipe(mapStoreError, Effect.ignore)
  })

  /** An open request's record expires `RETENTION_MS` after the request, so used and expired requests are not read. */
  const listOpenRecords = Effect.fnUntraced(function* (prefix: string) {
    const now = yield* Clock.currentTimeMillis
    const entries = yield* mapStoreError(records.list(prefix, now + RETENTION_MS))
    return entries.filter(({ value }) => isOpen(value, now))
  })

  /** Returns undefined if an identical call has created the record first. */
  const createRequest = Effect.fnUntraced(function* (
    [callerPrefix, key]: readonly [string, string],
    holder: string,
    call: ToolCall,
    { client, email, id }: Principal
  ) {
    const callerRecords = yield* listOpenRecords(callerPrefix)
    if (callerRecords.some((record) => record.key === key)) return undefined
    if (callerRecords.length >= maxPendingPerCaller)
      return yield* McpError.unavailable(
        `The caller has reached approvals.maxPendingPerCaller (${maxPendingPerCaller}) requests for approval`
      )
    const { expiresAt, now } = yield* getTimes
    const request: Request = {
      id: Ids.generate(),
      status: "pending",
      requester: { id, email, client },
      tool: call.key,
      backend: call.backend,
      arguments: call.arguments,
      requestedAt: now,
      expiresAt
    }
    const isCreated = yield* mapStoreError(
      records.create(key, { v: 1, holder, request }, ttl + RETENTION_MS),
      `The store of approvals is unavailable, or has reached approvals.maxPending (${maxPending}) requests`
    )
    return isCreated ? request : undefined
  }, creationLock.withPermits(1))

  return {
    open: Effect.fnUntraced(function* (call, requester) {
      const argumentsText = Json.stringifyCanonical(call.arguments)
      if (Buffer.byteLength(argumentsText) > maxArgumentBytes)
        return yield* McpError.invalidArguments(
          `The call needs approval, and its arguments exceed approvals.maxArgumentBytes (${maxArgumentBytes})`
        )
      const callerPrefix = getCallerPrefix(requester)
      // A reload can assign the routed name to another tool of the backend. The aliases have the backend's own name.
      const tool = [call.backend, call.key, call.aliases?.names.toSorted()]
      const key = callerPrefix + hash("sha256", JSON.stringify([tool, argumentsText]))
      const holder = Ids.generate()
      while (true) {
        const existingRecord = yield* mapStoreError(
          records.update(key, (record) => (record.use === undefined ? { ...record, holder } : undefined))
        )
        if (existingRecord !== undefined) return makeClaim(key, holder, existingRecord.request, false)
        const usedRecord = yield* mapStoreError(records.consume(key, ({ use }) => use !== undefined))
        if (usedRecord?.use !== undefined) return { ...usedRecord.use, id: usedRecord.request.id }
        const createdRequest = yield* createRequest([callerPrefix, key], holder, call, requester)
        if (createdRequest !== undefined) return makeClaim(key, holder, createdRequest, true)
      }
    }),
    deleteExpired: Effect.fnUntraced(function* (onExpired, requester) {
      const entries = yield* mapStoreError(records.list(requester && getCallerPrefix(requester)))
      const now = yield* Clock.currentTimeMillis
      const isExpired = ({ request, use }: StoredRequest): boolean => use === undefined && hasExpired(request, now)
      for (const { key } of entries.filter(({ value }) => isExpired(value)))
        yield* mapStoreError(records.consume(key, isExpired)).pipe(
          Effect.flatMap((record) => (record === undefined ? Effect.void : onExpired(record.request))),
          Effect.uninterruptible
        )
    }),
    list: Effect.map(listOpenRecords(""), (entries) =>
      entries.map(({ value }) => value.request).toSorted((a, b) => a.requestedAt.localeCompare(b.requestedAt))
    ),
    decide: Effect.fnUntraced(function* (id, { approver, reason, status }) {
      const entry = (yield* listOpenRecords("")).find(({ value }) => value.request.id === id)
      if (entry === undefined)
        return yield* McpError.httpRejection(404, `The request ${McpError.quoteText(id)} is unknown, used or expired`)
      if (status === "approved" && isRequester(approver, entry.value.request))
        return yield* McpError.forbidden("An admin cannot approve their own request")
      const { expiresAt } = yield* getTimes
      const decidedRecord = yield* mapStoreError(
        records.update(
          entry.key,
          (record) =>
            record.request.id === id && record.request.status === "pending"
              ? { ...record, request: { ...record.request, status, approver: approver.id, reason, expiresAt } }
              : undefined,
          ttl + RETENTION_MS
        )
      )
      return decidedRecord?.request ?? (yield* McpError.httpRejection(409, `The request "${id}" is no longer pending`))
    })
  }
})
