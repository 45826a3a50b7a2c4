/**
 * The entry point of a child process that evaluates JMESPath queries, and exits when its parent disconnects. It imports
 * nothing else of this package.
 */
import { createContext, Script } from "node:vm"
import { compile, type JSONValue, TreeInterpreter } from "@jmespath-community/jmespath"

/** The message from the parent. */
export interface QueryRequest {
  readonly json: string
  readonly query: string
  readonly timeoutMs: number
}

/** The message to the parent. A string value is its own `text`, and any other value is JSON. */
export interface QueryResponse {
  readonly isError: boolean
  readonly isTimeout?: boolean
  readonly text: string
}

const MAX_OUTPUT_LENGTH = 32 * 1024 * 1024

/** JMESPath has only doubles, so an integer that a double would round becomes a string. */
const reviveInteger = (_key: string, value: unknown, { source = "" }: { readonly source?: string } = {}): unknown =>
  typeof value === "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(source) ? source : value

// `vm` supplies only the timeout, which also ends the query if the parent has exited.
const script = new Script("evaluate()")
const context = createContext()

const evaluateQuery = ({ json, query, timeoutMs }: QueryRequest): QueryResponse => {
  const data: JSONValue = JSON.parse(json, /\d{16}/.test(json) ? reviveInteger : undefined)
  context.evaluate = (): string => {
    // The library's `search` caches parsed queries, which would be state that callers share.
    const value: unknown = TreeInterpreter.search(compile(query), data)
    return typeof value === "string" ? value : JSON.stringify(value ?? null)
  }
  try {
    const text: string = script.runInContext(context, { timeout: timeoutMs })
    return text.length > MAX_OUTPUT_LENGTH
      ? { isError: true, text: `Its output exceeds ${MAX_OUTPUT_LENGTH} characters` }
      : { isError: false, text }
  } catch (error) {
    const isTimeout = Error.isError(error) && "code" in error && error.code === "ERR_SCRIPT_EXECUTION_TIMEOUT"
    return { isError: true, isTimeout, text: String(error) }
  } finally {
    context.evaluate = undefined
  }
}

process.on("message", (request: QueryRequest) => process.send?.(evaluateQuery(request)))
