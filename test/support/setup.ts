/**
 * Node cancels the unread body of a response that is garbage collected, so a stream that a test opens and does not read
 * would close at an arbitrary time. Each event stream is therefore retained until its test ends.
 */
import { beforeEach } from "vitest"

const retainedResponses = new Set<Response>()
const nativeFetch = globalThis.fetch

globalThis.fetch = async (input, init) => {
  const response = await nativeFetch(input, init)
  if (response.headers.get("content-type")?.startsWith("text/event-stream")) retainedResponses.add(response)
  return response
}

beforeEach(() => retainedResponses.clear())
