/** The config of a router, from a file or an object. */
export type { Backend, McpBackend, OpenApiBackend } from "./Backend.ts"
export { ConfigError, describe, type Problem } from "./ConfigError.ts"
export { type Config, decode, type DecodeOptions, load, type LoadOptions, type Skipped } from "./Loader.ts"
export type { Input } from "./Options.ts"
