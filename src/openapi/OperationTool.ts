/** Builds the tool for one operation. */
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Result from "effect/Result"
import type { Watchdog } from "../client/Deadline.ts"
import * as ResultAdapter from "../protocol/ResultAdapter.ts"
import type { JsonObject } from "../protocol/Json.ts"
import type * as Mcp from "../protocol/Mcp.ts"
import * as McpError from "../protocol/McpError.ts"
import * as CompiledSchema from "../server/feature/CompiledSchema.ts"
import type { Tool } from "../server/feature/Tool.ts"
import { ToolError } from "../server/feature/HandlerErrors.ts"
import * as RequestBody from "./RequestBody.ts"
import * as InputSchema from "./InputSchema.ts"
import { type Description, toArray, toObject, toNonBlankString } from "./Description.ts"
import * as Input from "./Input.ts"
import type { SchemaConverter } from "./SchemaConverter.ts"
import { truncateText } from "./SchemaKeywords.ts"
import * as OpenApiError from "./OpenApiError.ts"
import * as Operation from "./Operation.ts"
import type { Limits } from "./Options.ts"
import type { Parameter } from "./Parameters.ts"
import * as RequestBuilder from "./RequestBuilder.ts"
import * as PathTemplate from "./PathTemplate.ts"
import { type GetDataRedactor, getSlotKey } from "./ResolvedCredential.ts"
import * as ResponseMapping from "./ResponseMapping.ts"
import type { Security } from "./Security.ts"
import * as ParameterStyle from "./ParameterStyle.ts"
import * as HttpRequester from "./HttpRequester.ts"

/** The state that all tools of one description share. */
export interface Api {
  readonly description: Description
  /** All operations, including the operations that are not exposed. */
  readonly entries: ReadonlyArray<Operation.Entry>
  readonly schemas: SchemaConverter
  readonly security: Security
  readonly sendRequest: HttpRequester.HttpRequester
  readonly limits: Limits
  readonly watchdog: Watchdog
  readonly getDataRedactor: GetDataRedactor
  readonly baseUrl: URL | undefined
  readonly encodedSlashes: boolean
  /** The size budget in bytes for each tool's schema definitions. */
  readonly schemaBudgetBytes: number
}

const resolveServerUrl = ({ url }: Description, server: JsonObject): URL => {
  const variables = toObject(server.variables)
  const expandedUrl = (toNonBlankString(server.url) ?? "/").replace(/\{([^{}]+)\}/g, (placeholder, name: string) =>
    ParameterStyle.stringifyValue(toObject(variables[name]).default ?? placeholder)
  )
  const base = expandedUrl.includes("{") ? null : URL.parse(expandedUrl, url.href)
  if (base !== null && HttpRequester.isHttp(base)) return base
  throw OpenApiError.make("The description has no absolute http or https server URL. Set baseUrl")
}

const getAnnotations = (method: Operation.Method): Mcp.ToolAnnotations => ({
  readOnlyHint: Operation.isRead(method),
  // A POST can have any effect, so every write counts as destructive.
  destructiveHint: !Operation.isRead(method),
  idempotentHint: Operation.isRead(method) || method === "PUT" || method === "DELETE",
  openWorldHint: true
})

const getToolDescription = ({ method, definition, path, pathItem }: Operation.Entry): string => {
  const getParagraphs = (owner: JsonObject): ReadonlyArray<string> =>
    [owner.summary, owner.description].flatMap((text) => toNonBlankString(text)?.trim() ?? [])
  const paragraphs = [definition, pathItem].map(getParagraphs).find((candidates) => candidates.length > 0) ?? [
    `${method} ${path}`
  ]
  return truncateText((definition.deprecated === true ? "Deprecated. " : "") + [...new Set(paragraphs)].join("\n\n"))
}

/** Descriptions with a query string in the path declare its variables as path parameters. */
const moveToQuery = (parameter: Parameter, { queryKeys, variables }: PathTemplate.Template): Parameter => {
  const isMisplaced = parameter.location === "path" && !variables.includes(parameter.name)
  const name = isMisplaced ? queryKeys.get(parameter.name) : undefined
  return name === undefined ? parameter : { ...parameter, name, location: "query" }
}

/** Returns the parameters that a caller can set, including path variables that the description does not declare. */
const getCallerParameters = (
  { security }: Api,
  declaredParameters: ReadonlyArray<Parameter>,
  { variables }: PathTemplate.Template
): ReadonlyArray<Parameter> => [
  ...variables.map(
    (name): Parameter =>
      declaredParameters.find((parameter) => parameter.location === "path" && parameter.name === name) ?? {
        name,
        location: "path",
        isRequired: true,
        description: undefined,
        schema: { type: "string" },
        memberNames: [],
        style: ParameterStyle.read({}, "simple")
      }
  ),
  ...declaredParameters.filter(
    (parameter) =>
      parameter.location !== "path" && !RequestBuilder.isReserved(parameter) && !security.isReserved(parameter)
  )
]

/** Returns the paths of the operations that would receive some of the requests for `template`. */
const findShadowingPaths = (
  { description, entries, schemas }: Api,
  method: Operation.Method,
  template: PathTemplate.Template
): ReadonlyArray<PathTemplate.ShadowingPath> => {
  const entriesByPath = new Map(entries.filter((entry) => entry.method === method).map((entry) => [entry.path, entry]))
  const getEnum = (path: string, name: string): ReadonlyArray<string> => {
    const entry = entriesByPath.get(path)
    const members = OpenApiError.tryMapping(() => {
      const parameters = entry === undefined ? [] : Operation.read(description, schemas, entry).parameters
      const variable = parameters.find((parameter) => parameter.location === "path" && parameter.name === name)
      return toArray(schemas.merge(variable?.schema).keywords.enum)
    })
    return Result.getOrElse(members, () => []).map(ParameterStyle.stringifyValue)
  }
  return PathTemplate.findShadowingPaths(template, [...entriesByPath.keys()], getEnum)
}

/** Throws an `OpenApiError` if the operation cannot be mapped. */
export const make = (api: Api, entry: Operation.Entry): Tool => {
  const { description, limits, schemas, security, sendRequest, watchdog } = api
  const { method } = entry
  const operation = Operation.read(description, schemas, entry)
  const template = PathTemplate.parse(
    entry.path,
    operation.parameters.map(({ name }) => name)
  )
  const declaredParameters = operation.parameters.map((parameter) => moveToQuery(parameter, template))
  const parameters = getCallerParameters(api, declaredParameters, template)
  const body = RequestBody.make(description, schemas, method, operation.requestBody)
  const input = Input.make(schemas, method, parameters, body)
  const inputSchema = InputSchema.compile(InputSchema.bundle(input.fragment, api.schemaBudgetBytes), input.leniency)
  const base = api.baseUrl ?? resolveServerUrl(description, operation.server)
  const baseUrlCredentials = security.getQueryCredentials(base)
  const constantQueryNames = [...new URLSearchParams(`${base.search}&${template.query}`).keys()]
  const constantSlots = new Set(constantQueryNames.map((name) => getSlotKey({ location: "query", name })))
  const usedSlots = new Set(parameters.map(getSlotKey))
  const resolveCredentials = security.makeResolver(
    operation.security,
    declaredParameters.filter(security.isReserved),
    base
  )
  let shadowingPaths: ReadonlyArray<PathTemplate.ShadowingPath> | undefined

  const requestTemplate: RequestBuilder.RequestTemplate = {
    method,
    base,
    template,
    input,
    body,
    accept: operation.accept,
    encodedSlashes: api.encodedSlashes,
    isSlotReserved: (slot) => security.isReserved(slot) || constantSlots.has(getSlotKey(slot)),
    isSlotUsed: (slot) => usedSlots.has(getSlotKey(slot)),
    getShadowingPaths: () => (shadowingPaths ??= findShadowingPaths(api, method, template))
  }

  const makeRequestError = (message: string, isSent: boolean): ToolError =>
    new ToolError(isSent && !Operation.isRead(method) ? `${message}, so the outcome is unknown` : message)

  const makeTimeoutError = (): ToolError =>
    makeRequestError(`The API did not respond within timeouts.call (${Duration.format(limits.callTimeout)})`, true)

  const toToolError = (error: ToolError | HttpRequester.NoResponse): Mcp.CallToolResult => {
    if (error._tag === "ToolError") return ResultAdapter.makeToolError(error.message)
    const { isSent, message } = error
    const cause = isSent ? "did not complete its response" : "cannot be reached"
    return toToolError(makeRequestError(`The API ${cause} (${message})`, isSent))
  }

  const requestOptions: HttpRequester.RequestOptions = { maxBytes: limits.maxReplyBytes, mayLeaveOrigin: false }
  const callTimeoutMs = Duration.toMillis(limits.callTimeout)

  const sendWithCredentials = Effect.fnUntraced(function* (
    buildRequest: RequestBuilder.PreparedRequest,
    callerId: string | undefined
  ) {
    for (let isFirstAttempt = true; ; isFirstAttempt = false) {
      const credentials = yield* resolveCredentials(callerId)
      const response = yield* sendRequest(buildRequest(credentials), requestOptions)
      // A 401 response to the original request means that the operation did not run, so a retry is safe.
      const isUnauthorized = response.status === 401 && response.request.method === method
      const invalidations =
        isFirstAttempt && isUnauthorized ? credentials.flatMap(({ invalidate }) => invalidate ?? []) : []
      if (invalidations.length === 0)
        return ResponseMapping.toResult(
          response,
          operation.responseHeaders,
          credentials.concat(baseUrlCredentials),
          limits.maxReplyBytes,
          api.getDataRedactor
        )
      yield* Effect.all(invalidations)
    }
  })

  const callOperation = (
    buildRequest: RequestBuilder.PreparedRequest,
    callerId: string | undefined
  ): Effect.Effect<Mcp.CallToolResult> => {
    const deadline = watchdog.makeDeadline(callTimeoutMs, callTimeoutMs)
    return Effect.catch(
      watchdog.enforceDeadline(deadline, sendWithCredentials(buildRequest, callerId), makeTimeoutError),
      (error) => Effect.succeed(toToolError(error))
    )
  }

  return {
    kind: "tools",
    definition: {
      name: entry.name,
      description: getToolDescription(entry),
      inputSchema: inputSchema.jsonSchema,
      annotations: getAnnotations(method)
    },
    run: (params, ctx) =>
      Effect.matchEffect(
        Effect.flatMap(
          CompiledSchema.decodeArguments(inputSchema, input.normalizeArguments(params.arguments ?? {})),
          (args) => Effect.fromResult(RequestBuilder.prepare(requestTemplate, args))
        ),
        {
          onFailure: (message) => Effect.fail(McpError.invalidArguments(`Invalid arguments: ${message}`)),
          onSuccess: (buildRequest) => callOperation(buildRequest, ctx.principal?.id)
        }
      )
  }
}
