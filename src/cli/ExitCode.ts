/** Maps errors to the CLI's exit codes. */
import * as Data from "effect/Data"
import * as Predicate from "effect/Predicate"
import type { ClientError } from "../client/ClientError.ts"
import { Code } from "../protocol/McpError.ts"
import { ListenError } from "../server/ListenError.ts"
import { StoreError } from "../store/StoreError.ts"

export const codes = {
  /** The tool reported an error, a check failed, or an unclassified error occurred. */
  failed: 1,
  usage: 2,
  unreachable: 3,
  unauthorized: 4,
  rejected: 5,
  /** The call may have taken effect, so a script must not retry it unconditionally. */
  unknown: 6
} as const

/** A command failure with its exit code. `message` is empty if the command has already printed the error. */
export class Failure extends Data.TaggedError("Failure")<{
  readonly kind: keyof typeof codes
  readonly message: string
}> {}

export const makeUsageError = (message: string): Failure => new Failure({ kind: "usage", message })

/** Also reads `data.outcome`, in which a router reports the outcome of a backend call. */
const classifyClientError = ({ code, data, outcome, reason }: ClientError): keyof typeof codes => {
  if (outcome === "unknown" || (Predicate.isObject(data) && data.outcome === "unknown")) return "unknown"
  if (code === Code.Unavailable) return "unreachable"
  if (code === Code.Unauthorized || code === Code.Forbidden) return "unauthorized"
  const status = reason._tag === "Peer" || reason._tag === "Http" ? reason.status : undefined
  if (reason._tag === "Unauthorized" || status === 401 || status === 403) return "unauthorized"
  return reason._tag === "Peer" || outcome === "answered" ? "rejected" : "unreachable"
}

/** If the tool or prompt was not listed, converts the server's `InvalidParams` error to a usage error. */
export const mapUnlistedNameError =
  (listedItem: object | undefined) =>
  (error: ClientError): ClientError | Failure =>
    listedItem === undefined && error.code === Code.InvalidParams ? makeUsageError(error.message) : error

const isClientError = (error: unknown): error is ClientError => Predicate.isTagged(error, "ClientError")

const usageErrorTags = ["ConfigError", "GuardError", "LoadError", "InvalidRow"]

export const getExitCode = (error: unknown): number => {
  if (error instanceof Failure) return codes[error.kind]
  if (isClientError(error)) return codes[classifyClientError(error)]
  if (Predicate.isTagged(error, "AuthError")) return codes.unauthorized
  if ((error instanceof ListenError || error instanceof StoreError) && error.option !== undefined) return codes.usage
  return usageErrorTags.some((tag) => Predicate.isTagged(error, tag)) ? codes.usage : codes.failed
}
