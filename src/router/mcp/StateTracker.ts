/**
 * Records which child processes and upstream sessions served each caller, and notifies the caller when one has been
 * replaced. Detection compares ids instead of observing events, so it covers every cause of a replacement.
 */
import * as Effect from "effect/Effect"
import * as Predicate from "effect/Predicate"
import { STATE_LOST_KEY } from "../../client/Results.ts"
import { BoundedMap } from "../../internal/BoundedMap.ts"
import * as Json from "../../protocol/Json.ts"
import * as McpError from "../../protocol/McpError.ts"
import * as RequestMeta from "../../protocol/RequestMeta.ts"
import type { CallerIdentity, Method } from "../Upstream.ts"

/** The limit on all records of one router. Above it, the least recently used record is evicted. */
export const MAX_RECORD_BYTES: number = 16 * 1024 * 1024

/** The estimated size of a record without its strings. */
const RECORD_OVERHEAD_BYTES = 200

/** The ids of the child processes and sessions that serve one instance. An id is never reused. */
export type StateIds = ReadonlyArray<string>

/** The records of one router. */
export interface StateTracker {
  /** Starts tracking a request. `isPerSession` is true if the session does not share state with its principal. */
  readonly trackRequest: (backendName: string, caller: CallerIdentity, isPerSession: boolean) => Tracking
  /** Makes a notice pending for a caller whose state was lost on another replica. */
  readonly markReplaced: (recordKeys: ReadonlyArray<string>) => void
  /** Deletes the record of a session that has ended. */
  readonly deleteSession: (backendName: string, sessionId: string) => void
  /** Deletes the record of a caller who has been removed. */
  readonly deleteCaller: (backendName: string, callerId: string) => void
}

export const getSessionKey = (backendName: string, sessionId: string): string => `${backendName}\0session ${sessionId}`

const getCallerKey = (backendName: string, callerId: string | undefined): string =>
  `${backendName}\0${callerId === undefined ? "anonymous" : `caller ${callerId}`}`

/** Returns the keys of a caller's records. Each session is notified separately, and inherits its principal's record. */
export const listRecordKeys = (
  backendName: string,
  { principal, sessionId }: CallerIdentity,
  isPerSession: boolean
): ReadonlyArray<string> => {
  const principalKey = getCallerKey(backendName, principal?.id)
  if (sessionId === undefined) return [principalKey]
  const sessionKey = getSessionKey(backendName, sessionId)
  return isPerSession ? [sessionKey] : [sessionKey, principalKey]
}

/** Matches no instance of this replica. */
const REMOTE_STATE_ID = "remote"

const getByteSize = (key: string, stateIds: StateIds): number =>
  stateIds.reduce((bytes, id) => bytes + 2 * id.length, RECORD_OVERHEAD_BYTES + 2 * key.length)

type Records = BoundedMap<string, StateIds>

const setRecord = (records: Records, key: string, stateIds: StateIds): void => {
  if (stateIds.length === 0) records.delete(key)
  else if (records.renew(key) !== stateIds) records.set(key, stateIds, getByteSize(key, stateIds))
}

/** One request's view of its caller's record. Call one of the two methods when the request ends. */
export class Tracking {
  readonly #records: Records
  readonly #keys: ReadonlyArray<string>
  readonly #recordAtStart: StateIds | undefined

  constructor(records: Records, keys: ReadonlyArray<string>) {
    this.#records = records
    this.#keys = keys
    this.#recordAtStart = this.#findRecord()
  }

  /** Records `stateIds`. Returns true if a previously recorded id is missing, in which case a notice must be sent. */
  acknowledge(stateIds: StateIds): boolean {
    return this.#updateRecord(stateIds, true)
  }

  /** Like `acknowledge`, for a response that cannot carry a notice: a replacement stays pending. */
  observe(stateIds: StateIds): boolean {
    return this.#updateRecord(stateIds, false)
  }

  #findRecord(): StateIds | undefined {
    // Avoids hashing the keys in a router that has only stateless backends.
    if (this.#records.size === 0) return undefined
    for (const key of this.#keys) {
      const record = this.#records.get(key)
      if (record !== undefined) return record
    }
    return undefined
  }

  #updateRecord(stateIds: StateIds, canNotify: boolean): boolean {
    const record = this.#findRecord()
    if (record === undefined && stateIds.length === 0) return false
    const isReplaced = record?.some((id) => !stateIds.includes(id)) === true
    // A concurrent request has recorded other ids, which may be newer than those that served this request.
    if (isReplaced && record !== this.#recordAtStart) return false
    if (isReplaced && !canNotify) return true
    const nextRecord = !isReplaced && record?.length === stateIds.length ? record : stateIds
    for (const key of this.#keys) setRecord(this.#records, key, nextRecord)
    return isReplaced
  }
}

/** Creates an empty tracker that holds at most `maxBytes` of records. */
export const make = (maxBytes: number = MAX_RECORD_BYTES): StateTracker => {
  const records: Records = new BoundedMap({ maxBytes })
  return {
    trackRequest: (backendName, caller, isPerSession) =>
      new Tracking(records, listRecordKeys(backendName, caller, isPerSession)),
    markReplaced: (recordKeys) => recordKeys.slice(0, 1).forEach((key) => setRecord(records, key, [REMOTE_STATE_ID])),
    deleteCaller: (backendName, callerId) => records.delete(getCallerKey(backendName, callerId)),
    deleteSession: (backendName, sessionId) => records.delete(getSessionKey(backendName, sessionId))
  }
}

type Response = Effect.Effect<Json.JsonObject, McpError.McpError>

/** The request whose response may carry the notice. */
export interface NoticeOptions {
  readonly backendName: string
  readonly method: Method
  readonly caller: CallerIdentity
  readonly tracking: Tracking
  /** Returns the current ids of the instance that serves the request. */
  readonly listStateIds: () => StateIds
}

const formatNotice = (backendName: string): string =>
  `Notice: the process or session of the backend ${McpError.quoteText(backendName)} was replaced after your previous ` +
  "call. Any state that it held from earlier calls is lost. The rest of this response is the outcome of this call."

const addMeta = (result: Json.JsonObject): Json.JsonObject => ({
  ...result,
  _meta: { ...RequestMeta.getMeta(result), [STATE_LOST_KEY]: true }
})

/** The notice is appended last, so that the index of every other block is unchanged. */
const appendNotice = (result: Json.JsonObject, content: ReadonlyArray<unknown>, text: string): Json.JsonObject => {
  const blocks = [...content]
  // A client shows `structuredContent` in place of missing text, and would now show only the notice.
  const hasText = content.some((block) => Predicate.isObject(block) && block.type === "text")
  if (!hasText && result.structuredContent !== undefined) {
    blocks.push({ type: "text", text: Json.stringify(result.structuredContent) })
  }
  blocks.push({ type: "text", text, _meta: { [STATE_LOST_KEY]: true } })
  return addMeta({ ...result, content: blocks })
}

const logNotice = ({ backendName, caller: { principal } }: NoticeOptions): Effect.Effect<void> => {
  const recipient = principal === undefined ? "an anonymous caller" : McpError.quoteText(principal.id)
  return Effect.logWarning(`${backendName}: Notified ${recipient} that its child or session was replaced`)
}

const attachToResult = (result: Json.JsonObject, options: NoticeOptions): Response => {
  const { backendName, listStateIds, method, tracking } = options
  const { content = [], resultType = "complete" } = result
  if (method !== "tools/call" || resultType !== "complete" || !Array.isArray(content)) {
    return Effect.succeed(tracking.observe(listStateIds()) ? addMeta(result) : result)
  }
  return tracking.acknowledge(listStateIds())
    ? Effect.as(logNotice(options), appendNotice(result, content, formatNotice(backendName)))
    : Effect.succeed(result)
}

const attachToError = (error: McpError.McpError, options: NoticeOptions): Response => {
  const { backendName, listStateIds, method, tracking } = options
  const { message, reason } = error
  if (method !== "tools/call" || reason._tag !== "Peer") {
    tracking.observe(listStateIds())
    return Effect.fail(error)
  }
  if (!tracking.acknowledge(listStateIds())) return Effect.fail(error)
  const errorWithNotice = new McpError.McpError({ reason, message: `${message}\n${formatNotice(backendName)}` })
  return Effect.andThen(logNotice(options), Effect.fail(errorWithNotice))
}

/**
 * Adds a notice to `response` if the caller's child process or upstream session has been replaced. The notice is a text
 * block in a tool result, or a suffix to the backend's error message for a tool call. Any other result has no text
 * field: it receives only the `_meta` key, and the notice stays pending.
 */
export const attachNotice = (response: Response, options: NoticeOptions): Response =>
  Effect.matchEffect(response, {
    onSuccess: (result) => attachToResult(result, options),
    onFailure: (error) => attachToError(error, options)
  })
