/**
 * JSON values that stay encoded until they are read. A lazy value is an accessor property of a parsed object, so any code
 * that reads or copies it gets an ordinary value. One that nothing has read is serialized from its original bytes.
 */
import * as Predicate from "effect/Predicate"
import * as Result from "effect/Result"
import * as Json from "./Json.ts"
import * as LargeStrings from "./LargeStrings.ts"

/** A traversal stops after this many values, which limits its cost and ends a cycle. */
const MAX_VISITED_VALUES = 1000

/**
 * A literal is copied if its buffer is over this many times its size. A view retains its whole buffer, whereas the limits
 * on a slow reader's output count only the view.
 */
const MAX_RETENTION_RATIO = 4

const utf8 = new TextDecoder()

/** A value, held as its JSON text until `read` is called. */
class LazyValue {
  /** Undefined after `read`, because the reader can mutate the value. */
  literal: Uint8Array | undefined
  #value: unknown

  constructor(literal: Uint8Array) {
    const needsCopy = literal.buffer.byteLength > MAX_RETENTION_RATIO * literal.length
    this.literal = needsCopy ? new Uint8Array(literal) : literal
  }

  /** The getter of the property. The syntax and the depth of `literal` have already been checked. */
  readonly read = (): unknown => {
    if (this.literal !== undefined) this.#value = Result.getOrThrow(Json.parse(utf8.decode(this.literal), Infinity))
    this.literal = undefined
    return this.#value
  }
}

/** The objects that were parsed with a lazy value. Undefined until the first, so that other processes traverse nothing. */
let holders: WeakSet<object> | undefined

/** Keyed by the getter, so that replacing or deleting a property releases its bytes. */
const lazyValuesByGetter = new WeakMap<() => unknown, LazyValue>()

let placeholderPrefix: string | undefined

// Random, so that no peer can send a placeholder. workerd generates no random value while a module loads.
const getPlaceholderPrefix = (): string => (placeholderPrefix ??= `${crypto.randomUUID()}#`)

/** Returns the string that represents the literal at `index`. It needs no escaping in JSON. */
export const makePlaceholder = (index: number): string => getPlaceholderPrefix() + index

const defineLazyValue = (holder: object, key: string, literal: Uint8Array): void => {
  const lazyValue = new LazyValue(literal)
  holders ??= new WeakSet()
  holders.add(holder)
  lazyValuesByGetter.set(lazyValue.read, lazyValue)
  Object.defineProperty(holder, key, {
    get: lazyValue.read,
    set(this: object, value: unknown) {
      Object.defineProperty(this, key, { value, writable: true, enumerable: true, configurable: true })
    }
  })
}

/** Replaces each placeholder in `root`, a newly parsed value, with the lazy value of its entry in `literals`. */
export const attachLiterals = (root: unknown, literals: ReadonlyArray<Uint8Array>): void => {
  const prefix = getPlaceholderPrefix()
  const pendingValues = [root]
  let remainingCount = literals.length
  // Breadth first, because a large value is rarely nested deeply.
  for (const container of pendingValues) {
    if (remainingCount === 0) return
    if (Array.isArray(container)) {
      for (const element of container) if (typeof element === "object") pendingValues.push(element)
    } else if (Predicate.isObject(container)) {
      for (const key of Object.keys(container)) {
        const value = container[key]
        if (typeof value === "object") pendingValues.push(value)
        const isPlaceholder = typeof value === "string" && value.startsWith(prefix)
        const literal = isPlaceholder ? literals[Number(value.slice(prefix.length))] : undefined
        if (literal === undefined) continue
        defineLazyValue(container, key, literal)
        remainingCount--
      }
    }
  }
}

/** Returns the literal of the property `key`, if it is an unread lazy value. */
const findLiteral = (holder: object, key: string): Uint8Array | undefined => {
  const descriptor: { readonly get?: () => unknown } | undefined = Object.getOwnPropertyDescriptor(holder, key)
  return descriptor?.get && lazyValuesByGetter.get(descriptor.get)?.literal
}

/** Copies the objects on the path to each unread lazy value or large string, with a placeholder instead of the value. */
class Masker {
  /** For each placeholder, the literal of a lazy value, or a large string. */
  readonly maskedValues: Array<Uint8Array | string> = []
  readonly #masksLargeStrings: boolean
  #visitedCount = 0

  constructor(masksLargeStrings: boolean) {
    this.#masksLargeStrings = masksLargeStrings
  }

  #addPlaceholder(value: Uint8Array | string): string {
    return makePlaceholder(this.maskedValues.push(value) - 1)
  }

  maskValue(value: unknown): unknown {
    if (this.#masksLargeStrings && LargeStrings.isEncodable(value)) return this.#addPlaceholder(value)
    if (Array.isArray(value)) return "toJSON" in value ? value : this.#maskArray(value)
    return Json.isPlainObject(value) ? this.#maskObject(value) : value
  }

  #maskArray(array: ReadonlyArray<unknown>): unknown {
    let copy: Array<unknown> | undefined
    for (const [index, element] of array.entries()) {
      if (++this.#visitedCount > MAX_VISITED_VALUES) break
      const maskedElement = this.maskValue(element)
      if (!Object.is(maskedElement, element)) (copy ??= [...array])[index] = maskedElement
    }
    return copy ?? array
  }

  #maskObject(object: Json.JsonObject): unknown {
    const keys = Object.keys(object)
    const isHolder = holders?.has(object) === true
    let replacements: Map<string, unknown> | undefined
    for (const key of keys) {
      if (++this.#visitedCount > MAX_VISITED_VALUES) break
      const literal = isHolder ? findLiteral(object, key) : undefined
      const value = literal ? undefined : object[key]
      const maskedValue = literal ? this.#addPlaceholder(literal) : this.maskValue(value)
      if (!Object.is(maskedValue, value)) (replacements ??= new Map()).set(key, maskedValue)
    }
    return replacements ? Object.fromEntries(keys.map((key) => [key, replacements.get(key) ?? object[key]])) : object
  }
}

/**
 * Returns `value` with a placeholder for each unread lazy value, for a check of protocol types that must not decode
 * them. Those types accept any value where a container can be lazy. The return value must not be sent or stored.
 */
export const maskValues = (value: unknown): unknown =>
  holders === undefined ? value : new Masker(false).maskValue(value)

/**
 * Like `Json.stringify`, but returns UTF-8 chunks if `value` has unread lazy values, or strings that `LargeStrings`
 * encodes. Each literal is one chunk.
 */
export const serializeValue = (value: unknown): string | ReadonlyArray<Uint8Array> => {
  // The search would read a lazy value.
  if (holders === undefined && !LargeStrings.hasLargeString(value)) return Json.stringify(value)
  const masker = new Masker(true)
  const text = Json.stringify(masker.maskValue(value))
  if (masker.maskedValues.length === 0) return text
  const chunks: Array<Uint8Array> = []
  let copiedIndex = 0
  // `Masker` visits values in the order in which they are serialized.
  for (const [index, maskedValue] of masker.maskedValues.entries()) {
    const placeholder = `"${makePlaceholder(index)}"`
    const placeholderIndex = text.indexOf(placeholder, copiedIndex)
    const isString = typeof maskedValue === "string"
    // The content of a string keeps the placeholder's quotes.
    const quoteLength = isString ? 1 : 0
    chunks.push(
      Buffer.from(text.slice(copiedIndex, placeholderIndex + quoteLength)),
      ...(isString ? LargeStrings.encodeContent(maskedValue) : [maskedValue])
    )
    copiedIndex = placeholderIndex + placeholder.length - quoteLength
  }
  return [...chunks, Buffer.from(text.slice(copiedIndex))]
}
