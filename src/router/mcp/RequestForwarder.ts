/** Forwards a request to a backend, and relays its progress, logs and input requests to the caller. */
import * as Effect from "effect/Effect"
import * as Predicate from "effect/Predicate"
import * as Struct from "effect/Struct"
import type { Client, RequestOptions } from "../../client/Client.ts"
import * as ClientError from "../../client/ClientError.ts"
import { repairResult } from "../../client/Results.ts"
import { hasChild, type McpBackend } from "../../config/Backend.ts"
import * as Memo from "../../internal/Memo.ts"
import * as Apps from "../../protocol/Apps.ts"
import * as RequestMeta from "../../protocol/RequestMeta.ts"
import type { JsonObject } from "../../protocol/Json.ts"
import * as Mcp from "../../protocol/Mcp.ts"
import * as McpError from "../../protocol/McpError.ts"
import type { InputRequest } from "../../protocol/InputRequest.ts"
import type { RequestContext } from "../../server/feature/RequestContext.ts"
import { parseProgress } from "../../server/input/SuspendableCall.ts"
import type { Caller } from "../../server/Request.ts"
import type { Sampler } from "../../server/Sampler.ts"
import { AWAIT_TASK_METHOD, type Method } from "../Upstream.ts"
import type { NotificationForwarder } from "./NotificationForwarder.ts"
import * as TaskPoll from "./TaskPoll.ts"

export interface Options {
  readonly backend: McpBackend
  /** Handles sampling requests instead of the caller. */
  readonly sampler: Sampler["Service"] | undefined
  readonly onOutage: () => void
}

export interface Destination {
  readonly client: Client
  readonly notificationForwarder: NotificationForwarder
}

export type RequestForwarder = (
  destination: Destination,
  method: Method,
  params: JsonObject,
  ctx: RequestContext
) => Effect.Effect<JsonObject, McpError.McpError>

/** The client capabilities that the router declares in a handshake, before any caller is known. */
export const declaredCapabilities: Mcp.ClientCapabilities = {
  elicitation: { form: {}, url: {} },
  sampling: { tools: {} },
  extensions: { [Apps.EXTENSION_ID]: Apps.settings }
}

/** Prefixes `requestState` with the id of the replica that issued it, since other replicas may not accept it. */
const encodePinnedState = (endpoint: string, state: string): string => `${endpoint} ${state}`

const decodePinnedState = (pinnedState: string): { readonly endpoint: string; readonly state: string } => {
  const separatorIndex = pinnedState.indexOf(" ")
  return { endpoint: pinnedState.slice(0, separatorIndex), state: pinnedState.slice(separatorIndex + 1) }
}

const omitServerInfo = (result: JsonObject): JsonObject => {
  const meta = RequestMeta.getMeta(result)
  if (meta?.[Mcp.MetaKey.serverInfo] === undefined) return result
  return { ...result, _meta: Object.keys(meta).length === 1 ? undefined : Struct.omit(meta, [Mcp.MetaKey.serverInfo]) }
}

const hasRootsRequest = ({ inputRequests }: JsonObject): boolean =>
  Predicate.isObject(inputRequests) &&
  Object.values(inputRequests).some(
    (inputRequest) => Predicate.isObject(inputRequest) && inputRequest.method === "roots/list"
  )

/** Returns the URL elicitations that a backend requires before it serves the request. */
const getUrlElicitations = ({ code, data }: ClientError.ClientError): ReadonlyArray<unknown> =>
  code === McpError.Code.LegacyUrlElicitation && Predicate.isObject(data) && Array.isArray(data.elicitations)
    ? data.elicitations
    : []

/** Generic messages for the errors whose detail can contain an address or a child's stderr, which is only logged. */
const genericMessages: Partial<Record<ClientError.Reason["_tag"], string>> = {
  Unreachable: "The backend cannot be reached",
  Unusable: "The backend could not be started or connected to",
  Unauthorized: "The backend rejected the router's credentials",
  Lost: "The connection to the backend was lost"
}

// The start of the detail of a child's exit. The remainder quotes its stderr.
const EXIT_STATUS = /^The process (?:exited with code \d+|was terminated by SIG\w+)/

const toPublicDetail = ({ _tag }: ClientError.Reason, detail: string): string => {
  const [exitStatus] = (_tag === "Lost" && EXIT_STATUS.exec(detail)) || []
  const genericMessage = genericMessages[_tag]
  return exitStatus === undefined ? (genericMessage ?? detail) : `${genericMessage}. ${exitStatus}`
}

/** Converts a client error for a caller. The message contains the backend's `name`, and never its address. */
export const toMcpError = (name: string, { detail, outcome, reason }: ClientError.ClientError): McpError.McpError =>
  ClientError.toMcpError(
    new ClientError.ClientError({ endpoint: name, reason, outcome, detail: toPublicDetail(reason, detail) })
  )

export const make = ({ backend, onOutage, sampler }: Options): RequestForwarder => {
  const makeRootsError = (): McpError.McpError =>
    McpError.internal(`${backend.name}: The backend requested roots, which requires \`roots: true\` in its entry`)

  const adaptCapabilities = (capabilities: Mcp.ClientCapabilities): Mcp.ClientCapabilities => ({
    ...capabilities,
    roots: backend.roots ? capabilities.roots : undefined,
    sampling: sampler === undefined ? capabilities.sampling : declaredCapabilities.sampling
  })

  /** For a legacy client the router declares the tasks extension itself, and waits for the task's result. */
  const adaptSessionCapabilities = Memo.memoizeWeak((capabilities: Mcp.ClientCapabilities) =>
    adaptCapabilities({ ...capabilities, extensions: { ...capabilities.extensions, [Mcp.TASKS]: {} } })
  )

  const getCapabilities = ({ capabilities, revision }: Caller): Mcp.ClientCapabilities =>
    revision.stateless ? adaptCapabilities(capabilities) : adaptSessionCapabilities(capabilities)

  const resolveInRouter = (inputRequest: InputRequest): Effect.Effect<JsonObject, McpError.McpError> | undefined => {
    if (inputRequest.method === "roots/list" && !backend.roots) return Effect.fail(makeRootsError())
    return inputRequest.method === "sampling/createMessage" ? sampler?.sample(inputRequest.params) : undefined
  }

  // The router completes the round trips if it has a sampler, or if a retry could reach
  // another replica's child process.
  const completesRoundTrips = sampler !== undefined || hasChild(backend)

  let lastLoggedMessage: string | undefined
  const onFailure = (error: ClientError.ClientError): Effect.Effect<never, McpError.McpError> => {
    if (ClientError.isOutage(error)) onOutage()
    const failure = Effect.fail(toMcpError(backend.name, error))
    if (genericMessages[error.reason._tag] === undefined || error.message === lastLoggedMessage) return failure
    lastLoggedMessage = error.message
    return Effect.andThen(Effect.logWarning(error.message), failure)
  }

  const pollTask = TaskPoll.make(backend.name, resolveInRouter)

  /** `endpoint` and `createdAt` are the router's parameters, from a `TaskReference`. */
  const forwardTaskRequest: RequestForwarder = ({ client }, method, { createdAt, endpoint, ...params }, { caller }) => {
    const taskCreatedAt = typeof createdAt === "string" ? createdAt : undefined
    const options = { capabilities: getCapabilities(caller), prefer: String(endpoint), taskCreatedAt }
    const sendRequest = (taskMethod: string, taskParams: JsonObject) =>
      Effect.catch(client.request(taskMethod, taskParams, options), onFailure)
    return method === "tasks/get"
      ? pollTask(String(params.taskId), taskCreatedAt, sendRequest)
      : sendRequest(method, params)
  }

  return (destination, method, params, ctx) => {
    const isAwait = method === AWAIT_TASK_METHOD
    if (!isAwait && method.startsWith("tasks/")) return forwardTaskRequest(destination, method, params, ctx)
    const { notificationForwarder, client } = destination
    const { caller } = ctx
    notificationForwarder.recordRequest(caller)
    const pinnedState = typeof params.requestState === "string" ? decodePinnedState(params.requestState) : undefined
    let endpoint = ""
    let statusCount = 0
    const options: RequestOptions = {
      capabilities: getCapabilities(caller),
      // Otherwise a modern caller receives `input_required`, and carries the state between round trips.
      inputRequired: caller.revision.stateless && !completesRoundTrips ? "return" : "answer",
      task: isAwait ? "await" : method === "tools/call" ? "return" : undefined,
      prefer: isAwait ? String(params.endpoint) : pinnedState?.endpoint,
      logLevel: caller.logLevel,
      onEndpoint: (id) => (endpoint = id),
      onQuestion: (inputRequest) => {
        notificationForwarder.recordElicitations(caller, [inputRequest.params])
        return resolveInRouter(inputRequest) ?? ctx.requestInput(inputRequest)
      },
      onTask: () => Effect.ignore(ctx.detach),
      onTaskStatus: (statusMessage) => {
        const { message, progress, total } = parseProgress(statusMessage) ?? {
          progress: ++statusCount,
          message: statusMessage
        }
        return ctx.progress(progress, total, message)
      },
      onLog: caller.logLevel && (({ data, level, logger }) => ctx.log(level, data, logger)),
      onProgress:
        RequestMeta.getMeta(params)?.progressToken === undefined
          ? undefined
          : ({ message, progress, total }) => ctx.progress(progress, total, message)
    }
    const forwardedParams = pinnedState === undefined ? params : { ...params, requestState: pinnedState.state }
    return Effect.matchEffect(client.request(method, forwardedParams, options), {
      onFailure: (error) => {
        notificationForwarder.recordElicitations(caller, getUrlElicitations(error))
        return onFailure(error)
      },
      onSuccess: (rawResult) => {
        const result = omitServerInfo(rawResult)
        if (result.resultType === "task") return Effect.succeed({ ...result, endpoint })
        if (result.resultType !== "input_required")
          return Effect.succeed(repairResult(isAwait ? "tools/call" : method, result))
        if (!backend.roots && hasRootsRequest(result)) return Effect.fail(makeRootsError())
        const { requestState } = result
        return Effect.succeed({
          ...result,
          requestState: typeof requestState === "string" ? encodePinnedState(endpoint, requestState) : undefined
        })
      }
    })
  }
}
