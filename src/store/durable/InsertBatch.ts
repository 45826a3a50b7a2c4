/**
 * Counting records takes time in proportion to their number, so one count admits a batch of inserts. A batch is a fixed
 * fraction of the limit, which makes the cost of each insert constant. One replica never exceeds the limit, and each
 * further replica can exceed it by one batch.
 */

const BATCHES_PER_LIMIT = 100

/** Returns the size of a whole batch: 1% of `maxRecords`, and at least 1. */
export const getMaxSize = (maxRecords: number): number => Math.ceil(maxRecords / BATCHES_PER_LIMIT)

/** Returns the number of inserts that a count of `recordCount` admits, which is 0 if the limit is reached. */
export const getSize = (recordCount: number, maxRecords: number): number =>
  Math.max(0, Math.min(maxRecords - recordCount, getMaxSize(maxRecords)))
