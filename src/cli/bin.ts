#!/usr/bin/env node
import { enableCompileCache } from "node:module"
import * as ModuleResolution from "./ModuleResolution.ts"

const [command = "", ...args] = process.argv.slice(2)

const setV8Flag = (flag: string): void => process.getBuiltinModule("node:v8").setFlagsFromString(flag)

// Changing a V8 flag slows the loading of Node's built-in modules, so only the commands that serve HTTP traffic do it.
if (command === "route" || (command === "serve" && !args.includes("--stdio"))) {
  // All effects and fibers come from a few allocation sites. After module loading creates many long-lived objects there,
  // V8 pretenures all later objects in the old generation, and each call's garbage waits for a full collection.
  setV8Flag("--no-allocation-site-pretenuring")
  // A background thread frees a compilation job only when no other job is queued. The first traffic makes hundreds of
  // functions hot at once, so their jobs accumulate about 30 MB, which malloc does not return to the system.
  setV8Flag("--no-maglev-destroy-on-background")
}

// V8 otherwise starts a full collection for every 64 MB of buffers, which a router's large messages allocate quickly.
if (command === "route") setV8Flag("--external-memory-accounted-in-global-limit")

// Loading modules is most of the start-up time.
enableCompileCache()

// Only `serve` imports user modules, which must share one copy of Effect with the engine. After a global flag, the
// command may be `serve` too. All other commands run from the smaller build that contains Effect.
const mayImportUserModules = command === "serve" || command.startsWith("-")
if (mayImportUserModules) ModuleResolution.enableCache()

const isStandalone = !mayImportUserModules || args.includes("--standalone")
await (isStandalone ? import(ModuleResolution.getStandaloneUrl("main")) : import("./main.ts"))
