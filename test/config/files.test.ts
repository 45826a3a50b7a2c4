import { it as property } from "@effect/vitest"
import * as Effect from "effect/Effect"
import * as Schema from "effect/Schema"
import { Config } from "narrows-mcp"
import { describe, expect, it } from "vitest"
import { parse } from "../../src/config/Document.ts"
import * as Glob from "../../src/internal/Glob.ts"
import { collectLogs, loadConfigFiles, getConfigErrorMessage } from "./support.ts"

const json = '{\n  "mcpServers": {\n    "s": { "command": "é", "args": ["a//b", "/* c */"] }\n  }\n}\n'
const yaml = "mcpServers:\n  s:\n    command: é\n    args: [a//b, /* c */]\n"

describe("config file parsing", () => {
  it.each([
    ["a.json", `\uFEFF${json}`],
    ["a.json", json.replaceAll("\n", "\r\n")],
    ["a.json", `// note\n${json}`.replaceAll("\n", "\r")],
    ["a.json", json.replaceAll("  ", "\t")],
    ["a.json", json.replaceAll("\n", ' // "#: \n')],
    ["A.JSONC", json.replace("] }", "], },")],
    ["mcp", `/* note */${json}`],
    ["a.yaml", `\uFEFF${yaml}`.replaceAll("\n", "\r\n")],
    ["A.YML", `---\n# note\n${yaml}`],
    ["a.yaml", json],
    ["a.yaml", "x-base: &base { command: é }\nmcpServers:\n  s: { <<: *base, args: [a//b, /* c */] }"],
    ["a.json", json.replace('"é"', '" é "')],
    ["mcp", yaml]
  ])("loads %s: %j", async (file, text) => {
    const { backends, logs } = await loadConfigFiles({ [file]: text })
    expect(backends).toMatchObject([{ name: "s", endpoints: [{ command: "é", args: ["a//b", "/* c */"] }] }])
    expect(logs).toEqual([])
  })

  it.each([
    ["swagger.json", { swagger: "2.0", info: {}, securityDefinitions: { login: { scopes: {} } } }],
    ["openapi.yaml", "openapi: 3.1.0\ninfo: { title: Orders }\npaths: {}"]
  ])("reports that %s is an OpenAPI description, with the entry that serves it", async (file, contents) => {
    await expect(loadConfigFiles({ [file]: contents })).rejects.toThrow(
      new RegExp(`is an OpenAPI description.*mcpServers: { api: { openapi: ".*${file}" } }$`)
    )
  })

  it("preserves the source text of unquoted arguments", async () => {
    const { backends, search } = await loadConfigFiles({
      "a.yaml":
        "search: True\nmcpServers:\n  s: { command: s, args: [8081, 1.10, 007, 12345678901234567890, True, no, 1e3] }"
    })
    expect(search).toBe(true)
    expect(backends[0].endpoints).toMatchObject([
      { args: ["8081", "1.10", "007", "12345678901234567890", "True", "no", "1e3"] }
    ])
  })

  it.each([
    ["a.json", " \n", "a.json: The file is empty"],
    ["a.json", "[]", "Expected an object"],
    ["a.json", '{\n  "a": 1\n  "b": 2\n}', "a.json:3:3: This is not valid JSON. Look for a missing comma"],
    ["a.json", '{ "cwd": "C:\\Users" }', "Write each backslash twice"],
    ["a.json", "{ “a”: 1 }", "Use straight double quotes"],
    ["a.json", Buffer.from(`\uFEFF${json}`, "utf16le"), "Save it as UTF-8"],
    ["a.json", '{ "auth": "none",\n "auth": "none" }', "a.json:2:2: auth: Duplicate key"],
    ["a.yaml", "auth:\n\tjwt: 1", "a.yaml:2:1: This is not valid YAML. Indent with spaces"],
    ["a.yaml", "chat: { apiKey: ${KEY} }", "quote any value that contains ${"],
    ["a.yaml", "chat: &a { model: *a }", "This is not valid YAML"],
    ["a.json", `\`\`\`json\n${json}\`\`\``, "Remove the lines of backticks"],
    ["a.json", json.replaceAll("  ", "\u00a0"), "a.json:2:1: This is not valid JSON. Replace the no-break spaces"],
    ["a.yaml", yaml.replaceAll("  ", "\u00a0"), "a.yaml:2:1: This is not valid YAML. Replace the no-break spaces"],
    ["a.yaml", "port: 1\n---\nauth: none", "A config file must contain one document"],
    ["a.yaml", "mcpServers: [a]", "a.yaml:1:1: mcpServers: Expected"]
  ])("%s: %j is rejected", async (file, text, expectedMessage) => {
    expect(await getConfigErrorMessage(loadConfigFiles({ [file]: text }))).toContain(expectedMessage)
  })

  it("skips a duplicate server, and ignores duplicates among another program's keys", async () => {
    const { backends, skipped } = await loadConfigFiles({
      "a.json":
        '{ "//": 1, "//": 2, "servers": { "a": { "command": "1" }, "a": { "command": "2" }, "b": { "command": "3" } } }'
    })
    expect([backends, skipped]).toMatchObject([[{ name: "b" }], [{ name: "a" }]])
  })

  it("reports the path of a missing file", async () => {
    const loadConfig = Config.load("/no/such.json").pipe(Effect.provide(collectLogs().layer))
    expect(await getConfigErrorMessage(Effect.runPromise(loadConfig))).toBe(
      "Cannot read /no/such.json: it does not exist"
    )
  })
})

const propertyOptions = { arbitrary: { seed: 1, runs: 300 } }

const specialStrings = Schema.Array(
  Schema.Union([
    Schema.String,
    Schema.Literals(['"', "\\", "//", "/*", "*/", " #", ": ", "\t", "\n", "<<", "*a", "\u2028", "\x85", "\x7f"])
  ])
)

property.prop(
  "JSON with comments parses to the same value as JSON",
  [specialStrings, specialStrings],
  ([a, b]) => {
    const value = { [`k${a.join("")}`]: [b.join(""), ...a, null, true, -1.5, { b }] }
    const text = JSON.stringify(value, undefined, "\t").replaceAll("\n", ' /* " */ // */ "\n')
    expect(parse("a.json", text)).toMatchObject({ success: { value } })
  },
  propertyOptions
)

const makeWordSchema = (...letters: Array<string>) =>
  Schema.Array(Schema.Literals(letters)).check(Schema.isMaxLength(6))

property.prop(
  "a glob pattern matches the same names as the equivalent regular expression",
  [makeWordSchema("a", "b", "*", "*"), Schema.Array(makeWordSchema("a", "b"))],
  ([pattern, words]) => {
    const referenceRegExp = new RegExp(`^${pattern.join("").replaceAll("*", ".*")}$`)
    const names = words.map((letters) => letters.join(""))
    expect(names.filter(Glob.compilePatterns([pattern.join("")]))).toEqual(
      names.filter((name) => referenceRegExp.test(name))
    )
  },
  propertyOptions
)
