import * as Data from "effect/Data"

/** The store is unreachable, timed out or is full. The error implies nothing about the store's contents. */
export class StoreError extends Data.TaggedError("StoreError")<{
  readonly message: string
  readonly cause?: unknown
  /** True if the operation was never sent, or if the store rejected it. Otherwise it may have taken effect. */
  readonly isRejected?: boolean
  /** Set if the value of this option is missing or invalid. */
  readonly option?: "store.key" | "url"
}> {}

export const makeTaskLimitError = (maxTotalBytes: number): StoreError =>
  new StoreError({ message: `Stored tasks have reached maxTotalBytes (${maxTotalBytes})` })
