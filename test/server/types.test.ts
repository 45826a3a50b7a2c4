import { spawnSync } from "node:child_process"
import { createRequire } from "node:module"
import { dirname, join } from "node:path"
import { expect, it } from "vitest"

it("infers arguments, results, failures and requirements", { timeout: 180_000 }, () => {
  const tsc = join(dirname(createRequire(import.meta.url).resolve("typescript/package.json")), "bin/tsc")
  const { status, stdout } = spawnSync(process.execPath, [tsc, "-p", join(import.meta.dirname, "types")])
  expect({ status, errors: String(stdout) }).toEqual({ status: 0, errors: "" })
})
