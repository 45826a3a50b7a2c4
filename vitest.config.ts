import { availableParallelism } from "node:os"
import { fileURLToPath } from "node:url"
import { defineConfig } from "vitest/config"

const getSourcePath = (path: string): string => fileURLToPath(new URL(`./src/${path}.ts`, import.meta.url))

export default defineConfig({
  resolve: {
    // In tests, the package's public names resolve to the source. Child processes use the build.
    alias: [
      { find: /^narrows-mcp$/, replacement: getSourcePath("index") },
      { find: /^narrows-mcp\/(promise|testing)$/, replacement: getSourcePath("$1/index") },
      { find: /^narrows-mcp\/(redis|sql)$/, replacement: getSourcePath("$1") }
    ]
  },
  test: {
    include: ["test/**/*.test.ts"],
    setupFiles: "test/support/setup.ts",
    // Most tests wait on child processes and sockets, so even a small machine can run two workers.
    maxWorkers: Math.max(2, availableParallelism() - 1),
    silent: "passed-only",
    testTimeout: 30_000,
    hookTimeout: 60_000
  }
})
