/** The three forms in which a stored result is read: as text, as the input of a query, and as its original JSON. */
import { isDeepStrictEqual } from "node:util"
import * as Predicate from "effect/Predicate"
import * as Result from "effect/Result"
import * as Json from "../../protocol/Json.ts"
import type * as Mcp from "../../protocol/Mcp.ts"

/** The members of a tool result that a model reads, and that the budget therefore counts. */
export type Output = Pick<Mcp.CallToolResult, "content" | "structuredContent">

export interface ResultDocument {
  /** The output as JSON, with every field of every block. */
  readonly json: string
  /** The text of each block, and the structured content unless a block repeats it, joined by line feeds. */
  readonly text: string
  /** The JSON of the structured content, or else of the values in the text blocks. Undefined if there is none. */
  readonly data: string | undefined
}

/** Returns the JSON whose size is compared with `maxBytes`. */
export const serializeOutput = ({ content, structuredContent }: Output): string =>
  Json.stringify({ content, structuredContent })

const getBlockText = (block: Mcp.Content): string | undefined =>
  block.type === "text"
    ? block.text
    : block.type === "resource" && "text" in block.resource
      ? block.resource.text
      : undefined

const describeBlock = (block: Mcp.Content, index: number): string =>
  block.type === "resource_link"
    ? Json.stringify(block)
    : `[content[${index}] is a binary ${block.type} block. Read it with raw: true]`

/** Whether `value` adds nothing to `text`. Servers wrap a string as `{ result: text }` to match an output schema. */
const isTextWrapper = (value: unknown, text: string): boolean =>
  value === text || (Predicate.isObject(value) && isDeepStrictEqual(Object.values(value), [text]))

const parseJsonTexts = (texts: ReadonlyArray<string>): ReadonlyArray<unknown> =>
  texts.flatMap((text) => {
    // `trimStart` also removes a file's byte order mark.
    const parsedValue = /^\s*[[{]/.test(text) ? Result.getOrUndefined(Json.parse(text.trimStart())) : undefined
    return parsedValue === undefined ? [] : [parsedValue]
  })

/** `json` is the result of `serializeOutput` for `output`. */
export const make = ({ content, structuredContent }: Output, json: string): ResultDocument => {
  const blockTexts = content.map(getBlockText).filter(Predicate.isString)
  const lines = content.map((block, index) => getBlockText(block) ?? describeBlock(block, index))
  if (structuredContent === undefined || blockTexts.some((text) => isTextWrapper(structuredContent, text))) {
    const jsonValues = parseJsonTexts(blockTexts)
    const value = jsonValues.length > 1 ? jsonValues : jsonValues[0]
    return { json, text: lines.join("\n"), data: value === undefined ? undefined : Json.stringify(value) }
  }
  const data = Json.stringify(structuredContent)
  const isRepeated =
    blockTexts.includes(data) || parseJsonTexts(blockTexts).some((value) => Json.stringify(value) === data)
  return { json, text: (isRepeated ? lines : [...lines, data]).join("\n"), data }
}
