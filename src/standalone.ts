/**
 * The entry point `narrows-mcp/standalone`, which shortens the start-up of a program that uses only the Promise API:
 * `node --import narrows-mcp/standalone main.ts`. For the rest of the process, `narrows-mcp/promise` is a build that
 * contains Effect, an import of `effect` is an error, and Node's compile cache is enabled.
 */
import { enableCompileCache } from "node:module"
import * as ModuleResolution from "./cli/ModuleResolution.ts"

enableCompileCache()
ModuleResolution.enableCache()
ModuleResolution.enableStandalone()
