/**
 * Preloaded into every measured process, Narrows and peers alike, to report its CPU time and memory. It is JavaScript,
 * because Node's TypeScript parser would add to the memory of a command that does not use it.
 */
import { readFileSync, writeFileSync } from "node:fs"

process.on("message", (metric) => {
  if (metric === "cpu") {
    const { system, user } = process.cpuUsage()
    process.send(system + user)
  } else if (metric === "peak") {
    // Peak RSS since the previous query. Linux only: the peak in `resourceUsage` cannot be reset, and starts at the parent's.
    const peakBytes = Number(/VmHWM:\s*(\d+)/.exec(readFileSync("/proc/self/status", "utf8"))[1]) * 1024
    writeFileSync("/proc/self/clear_refs", "5")
    process.send(peakBytes)
  } else {
    for (let iteration = 0; iteration < 3; iteration++) globalThis.gc()
    const { external, heapUsed, rss } = process.memoryUsage()
    process.send(metric === "rss" ? rss : heapUsed + external)
  }
})

process.on("disconnect", () => process.kill(process.pid, "SIGTERM"))
