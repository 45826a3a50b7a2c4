/**
 * npm run bench [-- suite…]
 *
 * BENCH_ONLY is a pattern for "table: row" or "table: row: column". BENCH_SECONDS sets the duration of each
 * measurement, BENCH_RUNS the number of runs in a range, BENCH_PROFILE sets a directory for the subjects' CPU profiles,
 * and BENCH_DEBUG shows their stderr. Subjects run the compiled code in `dist`.
 */
import { availableParallelism, cpus } from "node:os"

const suites = [
  "headline",
  "server",
  "interfaces",
  "features",
  "scaling",
  "startup",
  "replicas",
  "capacity",
  "client",
  "router",
  "search",
  "code",
  "embedding",
  "guards",
  "capabilities",
  "chat",
  "console",
  "tokens"
]
const selectedSuites = process.argv.length > 2 ? process.argv.slice(2) : suites

const unknownSuite = selectedSuites.find((name) => !suites.includes(name))
if (unknownSuite !== undefined)
  throw new Error(`There is no suite "${unknownSuite}". The suites are ${suites.join(", ")}`)

console.log(`Node ${process.version}, ${availableParallelism()} cores of ${cpus()[0]?.model}`)
for (const name of selectedSuites) {
  console.log(`\n## ${name}`)
  await import(`./suites/${name}.ts`)
}
process.exit()
