/**
 * Lexical ranking: BM25 over weighted fields. Each list of tools has an immutable segment, and a query combines the
 * statistics of the selected segments, so a change to one backend leaves the other segments unchanged.
 */
import * as Effect from "effect/Effect"
import * as Predicate from "effect/Predicate"
import * as TimeSlice from "../../internal/TimeSlice.ts"
import type * as Mcp from "../../protocol/Mcp.ts"
import * as Terms from "./Terms.ts"
import { type NameFilter, TopScores } from "./TopScores.ts"

interface PostingRange {
  readonly start: number
  readonly count: number
  /** With `minLength`, bounds the score of every posting in the range. */
  readonly maxFrequency: number
  readonly minLength: number
}

/** The inverted index of one list of tools. */
export interface Segment {
  readonly tools: ReadonlyArray<Mcp.Tool>
  /** For each term, its range in `toolIndexes` and `frequencies`. */
  readonly postings: ReadonlyMap<string, PostingRange>
  /** The index into `tools` of each posting, ascending within a term. Typed arrays, because a query can read every posting of a common word. */
  readonly toolIndexes: Int32Array
  /** The weighted term frequency of each posting. */
  readonly frequencies: Float64Array
  /** The stems in `postings`, by each of their `Terms.listIndexKeys`. */
  readonly similarStems: ReadonlyMap<string, ReadonlyArray<string>>
  /** The weighted word count of each tool. */
  readonly lengths: Float64Array
  readonly totalLength: number
}

/** BM25's term frequency saturation (k1) and length normalization (b). */
const K1 = 2
const B = 0.4

/** The weight of one occurrence in each field. */
const FIELD_WEIGHTS = { name: 3, description: 1, parameters: 0.5, backend: 0.3 }

/** The weight of each kind of query term, relative to a stem. */
const PREFIX_WEIGHT = 0.5
const SIMILAR_STEM_WEIGHT = 0.5
const STOP_WORD_WEIGHT = 0.1

const MAX_QUERY_WORDS = 64
const MAX_SIMILAR_STEMS = 8

/** The indexed length of each field of a tool. Later text is mostly examples and details. */
const MAX_FIELD_CHARS = 2000

/** The indexed length of a backend's description, whose terms are stored with each of its tools. */
const MAX_BACKEND_CHARS = 300

/** Returns the names of the top-level parameters of `tool`, separated by spaces. */
export const joinParameterNames = ({ inputSchema: { properties } }: Mcp.Tool): string =>
  Predicate.isObject(properties) ? Object.keys(properties).join(" ") : ""

const splitField = (text = ""): ReadonlyArray<Terms.Word> => Terms.splitWords(text.slice(0, MAX_FIELD_CHARS))

const splitProse = (text = ""): ReadonlyArray<Terms.Word> => splitField(text).filter((word) => !word.isStopWord)

/** Indexes `tools`, each together with `backendDescription`, in slices that do not block the event loop. */
export const makeSegment = Effect.fnUntraced(function* (
  tools: ReadonlyArray<Mcp.Tool>,
  backendDescription = ""
): Effect.fn.Return<Segment> {
  // For each term, alternating indexes into `tools` and weighted term frequencies.
  const postingLists = new Map<string, Array<number>>()
  let postingCount = 0
  const lengths: Array<number> = []
  const backendWords = splitProse(backendDescription.slice(0, MAX_BACKEND_CHARS))

  const addTerm = (term: string, weight: number): void => {
    const postingList = postingLists.getOrInsert(term, [])
    if (postingList.at(-2) === lengths.length) postingList.push((postingList.pop() ?? 0) + weight)
    else {
      postingList.push(lengths.length, weight)
      postingCount++
    }
  }
  /** Returns the weighted length of the field. */
  const addField = (words: ReadonlyArray<Terms.Word>, weight: number): number => {
    for (const { prefix, stem } of words) {
      addTerm(stem, weight)
      if (prefix !== undefined) addTerm(prefix, weight)
    }
    return words.length * weight
  }

  yield* TimeSlice.forEach(tools, (tool) => {
    lengths.push(
      // A name keeps its stop words, because only they distinguish `sign_in` from `sign_out`.
      addField(splitField(`${tool.name} ${tool.title ?? tool.annotations?.title ?? ""}`), FIELD_WEIGHTS.name) +
        addField(splitProse(tool.description), FIELD_WEIGHTS.description) +
        addField(splitProse(joinParameterNames(tool)), FIELD_WEIGHTS.parameters) +
        addField(backendWords, FIELD_WEIGHTS.backend)
    )
  })
  const similarStems = new Map<string, Array<string>>()
  const postings = new Map<string, PostingRange>()
  const toolIndexes = new Int32Array(postingCount)
  const frequencies = new Float64Array(postingCount)
  let position = 0
  yield* TimeSlice.forEach(postingLists, ([term, postingList]) => {
    const range = { start: position, count: postingList.length / 2, maxFrequency: 0, minLength: Infinity }
    for (let offset = 0; offset < postingList.length; offset += 2, position++) {
      const toolIndex = (toolIndexes[position] = postingList[offset] ?? 0)
      const frequency = (frequencies[position] = postingList[offset + 1] ?? 0)
      range.maxFrequency = Math.max(range.maxFrequency, frequency)
      range.minLength = Math.min(range.minLength, lengths[toolIndex] ?? 0)
    }
    postings.set(term, range)
    for (const key of Terms.listIndexKeys(term)) similarStems.getOrInsert(key, []).push(term)
  })
  const totalLength = lengths.reduce((sum, length) => sum + length, 0)
  return { tools, postings, toolIndexes, frequencies, similarStems, lengths: new Float64Array(lengths), totalLength }
})

interface QueryTerm {
  readonly term: string
  readonly weight: number
  /** Whether the term only raises the score of tools that an earlier term matched. */
  readonly isTieBreaker: boolean
}

/** A query term whose `weight` includes its inverse document frequency. */
interface WeightedTerm extends Omit<QueryTerm, "term"> {
  /** The term's postings in each segment. */
  readonly ranges: ReadonlyArray<PostingRange | undefined>
}

/** Returns the indexed stems that approximate `stem`, or none if `stem` itself is indexed. */
const findSimilarStems = (segments: ReadonlyArray<Segment>, stem: string): ReadonlyArray<string> => {
  if (segments.some(({ postings }) => postings.has(stem))) return []
  const stems = Terms.listQueryKeys(stem).flatMap((key) =>
    segments.flatMap(({ similarStems }) => similarStems.get(key) ?? [])
  )
  return [...new Set(stems)].slice(0, MAX_SIMILAR_STEMS)
}

/** Returns the distinct terms of `query`. */
const parseQuery = (segments: ReadonlyArray<Segment>, query: string): ReadonlyArray<QueryTerm> => {
  const words = Terms.splitWords(query)
  const contentWords = words.filter((word) => !word.isStopWord).slice(0, MAX_QUERY_WORDS)
  const terms = new Map<string, QueryTerm>()
  const addTerm = (term: string, weight: number, isTieBreaker: boolean) =>
    terms.set(term, { term, weight, isTieBreaker })
  for (const stem of contentWords.flatMap((word) => findSimilarStems(segments, word.stem)))
    addTerm(stem, SIMILAR_STEM_WEIGHT, false)
  for (const { prefix, stem } of contentWords) {
    addTerm(stem, 1, false)
    if (prefix !== undefined) addTerm(prefix, PREFIX_WEIGHT, false)
  }
  for (const { isStopWord, stem } of words) if (isStopWord) addTerm(stem, STOP_WORD_WEIGHT, contentWords.length > 0)
  return [...terms.values()]
}

/** Returns the position of `toolIndex` between `start` and `end`, or -1. */
const findPosition = (toolIndexes: Int32Array, start: number, end: number, toolIndex: number): number => {
  let low = start
  let high = end
  while (low < high) {
    const middle = (low + high) >>> 1
    if ((toolIndexes[middle] ?? 0) < toolIndex) low = middle + 1
    else high = middle
  }
  return low < end && toolIndexes[low] === toolIndex ? low : -1
}

/** The cost of one `findPosition`, in sequentially read postings. */
const LOOKUP_COST = 8

/** The state that the segments of one query share. */
interface Scoring {
  readonly terms: ReadonlyArray<WeightedTerm>
  /** The length normalization of a tool is `K1 * (1 - B) + lengthFactor * length`. */
  readonly lengthFactor: number
  /** Scratch space: the score of each tool, which is zero between segments. */
  readonly scores: Float64Array
  /** Scratch space: the indexes of the tools that can still reach the threshold. */
  readonly candidates: Int32Array
  readonly topScores: TopScores
}

/** Keeps rounding from making a bound lower than the score that it bounds. */
const BOUND_MARGIN = 1e-9

const computeScore = (weight: number, frequency: number, length: number, lengthFactor: number): number =>
  (weight * frequency) / (frequency + K1 * (1 - B) + lengthFactor * length)

const getMaxScore = (weight: number, range: PostingRange | undefined, lengthFactor: number): number =>
  range === undefined ? 0 : computeScore(weight, range.maxFrequency, range.minLength, lengthFactor)

/** Removes the first `count` candidates whose score is at most `minScore`, and returns how many remain. */
const pruneCandidates = ({ candidates, scores }: Scoring, count: number, minScore: number): number => {
  let remainingCount = 0
  for (let index = 0; index < count; index++) {
    const toolIndex = candidates[index] ?? 0
    if ((scores[toolIndex] ?? 0) > minScore) candidates[remainingCount++] = toolIndex
    else scores[toolIndex] = 0
  }
  return remainingCount
}

/**
 * Passes the best tools of `segment` to `topScores`, with MaxScore pruning: once the remaining terms together cannot
 * reach the threshold, they only add to the candidates that they can still raise above it.
 */
const scoreSegment = (
  { frequencies, lengths, toolIndexes, tools }: Segment,
  segmentIndex: number,
  scoring: Scoring
): void => {
  const { candidates, lengthFactor, scores, terms, topScores } = scoring
  const { threshold } = topScores
  let remainingScore = BOUND_MARGIN
  for (const { ranges, weight } of terms) remainingScore += getMaxScore(weight, ranges[segmentIndex], lengthFactor)

  let count = 0
  for (const { isTieBreaker, ranges, weight } of terms) {
    const range = ranges[segmentIndex]
    if (range === undefined) continue
    const addsCandidates = !isTieBreaker && remainingScore > threshold
    if (!addsCandidates) {
      count = pruneCandidates(scoring, count, threshold - remainingScore)
      if (count === 0) return
    }
    const end = range.start + range.count
    const readsAllPostings = addsCandidates || range.count <= count * LOOKUP_COST
    for (let step = 0, stepCount = readsAllPostings ? range.count : count; step < stepCount; step++) {
      const position = readsAllPostings
        ? range.start + step
        : findPosition(toolIndexes, range.start, end, candidates[step] ?? 0)
      if (position === -1) continue
      const toolIndex = toolIndexes[position] ?? 0
      const score = scores[toolIndex] ?? 0
      if (score === 0) {
        if (!addsCandidates) continue
        candidates[count++] = toolIndex
      }
      scores[toolIndex] =
        score + computeScore(weight, frequencies[position] ?? 0, lengths[toolIndex] ?? 0, lengthFactor)
    }
    remainingScore -= getMaxScore(weight, range, lengthFactor)
  }

  // Sorted, so that of two tools with equal scores the earlier ranks first.
  for (const toolIndex of candidates.subarray(0, pruneCandidates(scoring, count, threshold)).toSorted()) {
    topScores.offer(tools[toolIndex]?.name ?? "", scores[toolIndex] ?? 0)
    scores[toolIndex] = 0
  }
}

/** Returns the names of up to `limit` eligible tools that share a term with `query`, best match first. */
export const rankTools = (
  segments: ReadonlyArray<Segment>,
  query: string,
  limit: number,
  isEligible: NameFilter
): ReadonlyArray<string> => {
  const sumSegments = (getValue: (segment: Segment) => number): number =>
    segments.reduce((sum, segment) => sum + getValue(segment), 0)
  const toolCount = sumSegments(({ tools }) => tools.length)
  const averageLength = sumSegments(({ totalLength }) => totalLength) / toolCount
  const terms = parseQuery(segments, query).map(({ isTieBreaker, term, weight }): WeightedTerm => {
    const ranges = segments.map(({ postings }) => postings.get(term))
    const matchCount = ranges.reduce((sum, range) => sum + (range?.count ?? 0), 0)
    const inverseFrequency = Math.log(1 + (toolCount - matchCount + 0.5) / (matchCount + 0.5))
    return { ranges, isTieBreaker, weight: weight * inverseFrequency }
  })
  terms.sort((left, right) => Number(left.isTieBreaker) - Number(right.isTieBreaker) || right.weight - left.weight)

  const topScores = new TopScores(limit, isEligible)
  const maxToolCount = segments.reduce((max, { tools }) => Math.max(max, tools.length), 0)
  const scoring: Scoring = {
    terms,
    lengthFactor: (K1 * B) / averageLength,
    scores: new Float64Array(maxToolCount),
    candidates: new Int32Array(maxToolCount),
    topScores
  }
  for (const [index, segment] of segments.entries()) scoreSegment(segment, index, scoring)
  return topScores.listNames()
}
