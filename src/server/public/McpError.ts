export {
  Code,
  forbidden,
  internal,
  invalidParams,
  isMcpError,
  McpError,
  missingCapability,
  outcomeUnknown,
  rateLimited,
  resourceNotFound,
  unauthorized,
  unavailable
} from "../../protocol/McpError.ts"
export type { Reason } from "../../protocol/McpError.ts"
