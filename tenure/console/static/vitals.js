// Reads what every view may show: the open questions, and the host's figures over time.

import { now } from "./format.js";

export const QUESTIONS_MAX = 100;
export const HISTORY_SECONDS = 300;

const POLL_MS = 2000;
/** Two reads that are further apart say nothing of the time between them. */
const GAP_SECONDS = 15;

/** `questions` and `host` are readings. `host` has null for a caller who may not see it. */
export function watchVitals(scope) {
  const { client } = scope;
  const samples = [];
  let before = null;

  function note(host) {
    const after = { host, time: now() };
    const isSameRun = before?.host.host === host.host && after.time - before.time < GAP_SECONDS;
    if (isSameRun && host.uptime - before.host.uptime < 1) return;
    if (isSameRun) samples.push(sample(before, after));
    while (samples[0]?.time < after.time - HISTORY_SECONDS) samples.shift();
    before = after;
  }

  client.addEventListener("change", () => {
    before = null;
  });
  return {
    samples,
    questions: scope.read(POLL_MS, () => client.call("pending.list", { limit: QUESTIONS_MAX })),
    host: scope.read(POLL_MS, async () => {
      if (!client.mayReadHost) return null;
      const host = await client.call("diagnostics.get");
      note(host);
      return host;
    }),
  };
}

/** What the host did from `start` to `time`, by the difference in its counters. */
function sample({ host: before, time: start }, { host: after, time }) {
  const seconds = after.uptime - before.uptime;
  const rise = (read) => (read(after) ?? 0) - (read(before) ?? 0);
  const turns = after.latency.turn.buckets.map((_, at) => rise((h) => h.latency.turn.buckets[at]));
  return {
    start,
    time,
    succeeded: rise((host) => host.counters.turns.succeeded) / seconds,
    failed: rise((host) => host.counters.turns.failed) / seconds,
    p50: percentile(after.latency.bounds, turns, 0.5),
    p95: percentile(after.latency.bounds, turns, 0.95),
    running: after.queues.turns_running,
    queued: after.store.queued,
    restarts: rise((host) => sum(Object.values(host.counters.restarts))),
  };
}

/** A histogram's percentile. It interpolates within a bucket, as Prometheus does. */
function percentile(bounds, buckets, share) {
  let rank = share * sum(buckets);
  for (const [at, count] of buckets.entries()) {
    if (count > 0 && rank <= count) {
      const low = bounds[at - 1] ?? 0;
      return low + (((bounds[at] ?? low) - low) * rank) / count;
    }
    rank -= count;
  }
  return null;
}

/** The capability that a host has if it runs its agents in workers. */
export const workersOf = (host) => host?.capabilities.find(({ name }) => name === "workers");

export const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);
