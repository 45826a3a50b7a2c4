/** Prints results as Markdown, a row at a time. */
import type { Measurement } from "./harness.ts"

const filterPattern = process.env.BENCH_ONLY === undefined ? undefined : new RegExp(process.env.BENCH_ONLY, "i")

export const formatNumber = (value: number) =>
  value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 })

const printRow = (cells: Array<string>) => console.log(`| ${cells.join(" | ")} |`)

const printHeader = (title: string, columns: Array<string>) => {
  console.log()
  printRow([title, ...columns])
  printRow(["---", ...columns.map(() => "---:")])
}

const isSelected = (label: string) => filterPattern?.test(label) ?? true

const reportFailure = (row: string, error: unknown) => {
  if (row.startsWith("Narrows")) process.exitCode = 1
  const message = String(error instanceof Error ? error.message : error)
  return `failed: ${message.replace(/\s+/g, " ").slice(0, 120)}`
}

export const printTable = async <A>(
  title: string,
  columns: Array<string>,
  formatCells: (result: A, baseline: A) => Array<string>,
  rows: Record<string, () => Promise<A>>
) => {
  const selectedRows = Object.entries(rows).filter(([name]) => isSelected(`${title}: ${name}`))
  if (selectedRows.length === 0) return
  printHeader(title, columns)
  let baseline: A | undefined
  for (const [name, measureRow] of selectedRows) {
    try {
      const result = await measureRow()
      printRow([name, ...formatCells(result, (baseline ??= result))])
    } catch (error) {
      printRow([name, reportFailure(name, error)])
    }
  }
}

export const printThroughput = (title: string, rows: Record<string, () => Promise<Measurement>>) =>
  printTable(
    title,
    ["Requests/s", "p99 ms", "CPU µs", "CPU against first row"],
    ({ cpu, p99, rate }, baseline) => [
      formatNumber(rate),
      formatNumber(p99),
      formatNumber(cpu),
      (cpu / baseline.cpu).toFixed(2)
    ],
    rows
  )

const RUN_COUNT = Number(process.env.BENCH_RUNS ?? 3)

const formatRange = (values: Array<number>, format: (value: number) => string) =>
  [...new Set([Math.min(...values), Math.max(...values)].map(format))].join("-")

/** Measures all selected rows in turn, `RUN_COUNT` times. Returns rows for `printTable`, with one result for each run. */
const measureRuns = async <A>(title: string, rows: Record<string, () => Promise<A>>) => {
  const selectedRows = Object.entries(rows).filter(([name]) => isSelected(`${title}: ${name}`))
  const results = new Map(selectedRows.map(([name]) => [name, [] as Array<Promise<A>>]))
  for (let run = 0; run < RUN_COUNT; run++) {
    for (const [name, measureRow] of selectedRows) {
      const measurement = measureRow()
      results.get(name)!.push(measurement)
      await Promise.allSettled([measurement])
    }
  }
  return Object.fromEntries([...results].map(([name, runs]) => [name, () => Promise.all(runs)]))
}

/** Each ratio compares two measurements of the same run. */
const formatRatioRange = (values: Array<number>, baselines: Array<number>) =>
  formatRange(
    values.map((value, run) => value / baselines[run]!),
    (ratio) => ratio.toFixed(2)
  )

const listCpuTimes = (runs: Array<Measurement>) => runs.map(({ cpu }) => cpu)

/** Prints the range of each row's throughput over `RUN_COUNT` runs. */
export const printRanges = async (title: string, rows: Record<string, () => Promise<Measurement>>) =>
  printTable(
    title,
    ["Requests/s", "CPU µs", "CPU against first row"],
    (runs, baselines) => [
      formatRange(
        runs.map(({ rate }) => rate),
        formatNumber
      ),
      formatRange(listCpuTimes(runs), formatNumber),
      formatRatioRange(listCpuTimes(runs), listCpuTimes(baselines))
    ],
    await measureRuns(title, rows)
  )

/** Prints the range of each row's amount over `RUN_COUNT` runs and, if `hasRatios`, of its ratio to the first row. */
export const printAmountRanges = async (
  title: string,
  unit: string,
  rows: Record<string, () => Promise<number>>,
  { hasRatios = false } = {}
) =>
  printTable(
    title,
    hasRatios ? [unit, "Against first row"] : [unit],
    (runs, baselines) => [formatRange(runs, formatNumber), ...(hasRatios ? [formatRatioRange(runs, baselines)] : [])],
    await measureRuns(title, rows)
  )

export const printAmounts = (title: string, unit: string, rows: Record<string, () => Promise<number>>) =>
  printTable(title, [unit], (value) => [formatNumber(value)], rows)

/** Prints CPU µs per request, with one column per case. Later rows also show their ratio to the first row. */
export const printGrid = async <Case extends { readonly label: string }>(
  title: string,
  cases: ReadonlyArray<Case>,
  rows: Record<string, (benchCase: Case) => () => Promise<Measurement>>
) => {
  const baselines = new Map<Case, number>()
  const formatCell = (benchCase: Case, { cpu }: Measurement) => {
    const baseline = baselines.get(benchCase)
    if (baseline === undefined) baselines.set(benchCase, cpu)
    return baseline === undefined ? formatNumber(cpu) : `${formatNumber(cpu)} (${(cpu / baseline).toFixed(2)}×)`
  }
  const getSelectedCases = (name: string) => cases.filter(({ label }) => isSelected(`${title}: ${name}: ${label}`))
  const names = Object.keys(rows).filter((name) => getSelectedCases(name).length > 0)
  if (names.length > 0)
    printHeader(
      title,
      cases.map(({ label }) => label)
    )
  for (const name of names) {
    const cells = []
    for (const benchCase of cases) {
      if (!getSelectedCases(name).includes(benchCase)) cells.push("")
      else
        cells.push(
          await rows[name]!(benchCase)().then(
            (measurement) => formatCell(benchCase, measurement),
            (error) => reportFailure(name, error)
          )
        )
    }
    printRow([name, ...cells])
  }
}
