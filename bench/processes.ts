/** Reads the CPU time of processes that cannot report their own, from Linux's `/proc`. All times are in microseconds. */
import { readFileSync } from "node:fs"

/** The length of a clock tick in `/proc/<pid>/stat`. */
const TICK_MICROSECONDS = 10_000

/** Adds the user time in the field at `index` of `/proc/<pid>/stat` and the system time in the next field. */
const readTimeFields = (pid: number, index: number) => {
  const fields = readFileSync(`/proc/${pid}/stat`, "utf8").split(" ")
  return (Number(fields[index]) + Number(fields[index + 1])) * TICK_MICROSECONDS
}

export const readCpuTime = (pid: number) => readTimeFields(pid, 13)

/** Returns the ids of the running processes that the main thread of `pid` started. */
export const listChildPids = (pid: number) =>
  (readFileSync(`/proc/${pid}/task/${pid}/children`, "utf8").match(/\d+/g) ?? []).map(Number)

/** Returns the CPU time of the children of `pid` that have exited. */
export const readExitedChildrenCpuTime = (pid: number) => readTimeFields(pid, 15)
