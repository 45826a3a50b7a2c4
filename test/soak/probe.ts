/** Preloaded into each soak process. Reports its resource usage, and terminates it when the parent disconnects. */
import { queryObjects } from "node:v8"

export interface ResourceUsage {
  readonly heap: number
  readonly sockets: number
  readonly timers: number
  readonly children: number
}

const Timer = setTimeout(() => {}).constructor

process.on("message", () => {
  // Unlike the list of active resources, these counts include unref'd resources. `queryObjects` runs a full collection.
  const timers = queryObjects(Timer, { format: "summary" }).filter((timer) =>
    timer.includes("_destroyed: false")
  ).length
  const { libuv } = process.report.getReport() as { libuv: Array<{ type: string }> }
  const countHandles = (...types: Array<string>) => libuv.filter(({ type }) => types.includes(type)).length
  const { external, heapUsed } = process.memoryUsage()
  process.send!({
    heap: heapUsed + external,
    sockets: countHandles("tcp", "pipe"),
    timers,
    children: countHandles("process")
  })
})

process.on("disconnect", () => process.kill(process.pid, "SIGTERM"))
