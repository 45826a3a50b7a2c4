import { Effect, Schema } from "effect"
import { Server, Tool } from "narrows-mcp"

const input = Schema.Struct({ n: Schema.Finite })

const Double = Tool.make("double", { input }, ({ n }) => Effect.succeed(n * 2))

// @ts-expect-error The argument is a number, which shows that the types have resolved.
Tool.make("wrong", { input }, ({ n }) => Effect.succeed(n.length))

export default Server.layer({ name: "typed", version: "1.0.0", features: [Double] })
