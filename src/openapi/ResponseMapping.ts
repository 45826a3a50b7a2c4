/** Converts an API's HTTP response to a tool result, with credentials redacted. */
import { STATUS_CODES } from "node:http"
import * as Result from "effect/Result"
import * as Redaction from "../internal/Redaction.ts"
import * as ResultAdapter from "../protocol/ResultAdapter.ts"
import * as Json from "../protocol/Json.ts"
import type * as Mcp from "../protocol/Mcp.ts"
import { getHeader } from "../protocol/McpHeaders.ts"
import * as MediaType from "./MediaType.ts"
import { type GetDataRedactor, makeMessageRedactor, type ResolvedCredential } from "./ResolvedCredential.ts"
import * as HttpRequester from "./HttpRequester.ts"

const MAX_ERROR_LENGTH = 8000
// The response body is nested in a result and a JSON-RPC message, which has its own depth limit.
const MAX_DEPTH = 120

/** Headers that carry a session or a credential, or that concern only the transfer or a browser. */
const OMITTED_HEADERS =
  /^(set-cookie2?|(proxy-)?authorization|content-(type|length|encoding)|transfer-encoding|connection|access-control-.*)$/

const decodeBody = (bytes: Uint8Array, type: string, fatal: boolean): string | undefined => {
  const charset = /;\s*charset="?([\w-]+)/i.exec(type)?.[1]
  // APIs declare nonstandard charsets, such as utf8mb4.
  const decoder = Result.getOrElse(
    Result.try(() => new TextDecoder(charset, { fatal })),
    () => new TextDecoder("utf-8", { fatal })
  )
  return Result.getOrUndefined(Result.try(() => decoder.decode(bytes)))
}

const toTextContent = (value: string): Mcp.Content => ({ type: "text", text: value })

const formatStatusLine = ({ status }: HttpRequester.Response): string =>
  `HTTP ${status} ${STATUS_CODES[status] ?? ""}`.trim()

const formatHeaders = ({ headers }: HttpRequester.Response, names: ReadonlyArray<string>): ReadonlyArray<string> =>
  [...new Set(names)].flatMap((name) => (headers[name] === undefined ? [] : [`${name}: ${getHeader(headers, name)}`]))

const fromText = (body: string, isJson: boolean, redact: Redaction.Redact): Mcp.CallToolResult => {
  const redactedBody = redact(body)
  const parsedBody = isJson ? Result.getOrUndefined(Json.parse(body, MAX_DEPTH)) : undefined
  if (parsedBody === undefined) return { content: [toTextContent(redactedBody)] }
  if (redactedBody === body) return { content: [toTextContent(body)], structuredContent: parsedBody }
  const structuredContent = Redaction.redactJson(parsedBody, redact)
  return { content: [toTextContent(Json.stringify(structuredContent))], structuredContent }
}

const fromBody = (
  response: HttpRequester.Response,
  body: Uint8Array,
  type: string,
  redact: Redaction.Redact
): Mcp.CallToolResult => {
  const kind = MediaType.getKind(type)
  const decodedBody = kind === "binary" && type !== "" ? undefined : decodeBody(body, type, true)
  if (decodedBody !== undefined) return fromText(decodedBody, kind === "json", redact)

  const bytes = Buffer.from(body)
  const latin1Text = bytes.toString("latin1")
  // Redaction would corrupt binary content.
  if (redact(latin1Text) !== latin1Text) {
    return ResultAdapter.makeToolError(
      `${formatStatusLine(response)}, but the response is withheld, because its binary body contains a credential`
    )
  }
  const data = bytes.toString("base64")
  const mimeType = MediaType.getEssence(type) || MediaType.BYTES
  if (mimeType.startsWith("image/")) return { content: [{ type: "image", data, mimeType }] }
  if (mimeType.startsWith("audio/")) return { content: [{ type: "audio", data, mimeType }] }
  // The query may contain a credential.
  const uri = response.request.origin + response.request.path.replace(/\?.*/s, "")
  return { content: [{ type: "resource", resource: { uri, mimeType, blob: data } }] }
}

/** `declaredHeaders` are the lower-case names of the response headers that the description declares. */
export const toResult = (
  response: HttpRequester.Response,
  declaredHeaders: ReadonlyArray<string>,
  credentials: ReadonlyArray<ResolvedCredential>,
  maxBytes: number,
  getDataRedactor: GetDataRedactor
): Mcp.CallToolResult => {
  const { body } = response
  const type = getHeader(response.headers, "content-type") ?? ""
  const statusLine = formatStatusLine(response)
  const dataHeaders = declaredHeaders.filter((name) => !OMITTED_HEADERS.test(name))
  const redactLines = (lines: ReadonlyArray<string>): string => makeMessageRedactor(credentials)(lines.join("\n"))

  if (body === undefined)
    return ResultAdapter.makeToolError(`${statusLine}, but the response is larger than maxReplyBytes (${maxBytes})`)
  if (!HttpRequester.isSuccess(response)) {
    const details = redactLines([
      ...formatHeaders(response, ["location", "retry-after", ...dataHeaders]),
      decodeBody(body, type, false) ?? ""
    ])
    const truncatedDetails = details.length > MAX_ERROR_LENGTH ? `${details.slice(0, MAX_ERROR_LENGTH)}…` : details
    return ResultAdapter.makeToolError(`${statusLine}\n${truncatedDetails}`.trim())
  }
  if (body.length === 0) {
    const metadataHeaders =
      response.request.method === "HEAD" ? ["content-type", "content-length", "last-modified"] : []
    return {
      content: [
        toTextContent(
          redactLines([
            statusLine,
            ...formatHeaders(response, ["location", "allow", "etag", ...metadataHeaders, ...dataHeaders])
          ])
        )
      ]
    }
  }
  // The caller needs these headers to find a created resource or the next page.
  const lines = formatHeaders(response, ["location", "link", ...dataHeaders])
  const result = fromBody(response, body, type, getDataRedactor(credentials))
  return lines.length === 0 ? result : { ...result, content: [...result.content, toTextContent(redactLines(lines))] }
}
