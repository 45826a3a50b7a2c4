import narrows = require("narrows-mcp/promise")

const input = { type: "object", properties: { n: { type: "number" } }, required: ["n"] } as const

// @ts-expect-error The argument is a number, which shows that the types have resolved.
narrows.createServer({ name: "typed", version: "1.0.0" }).tool("wrong", { input }, ({ n }) => n.length)
