// Polls what every view may show: the open questions, and the host's figures over time.

export const QUESTIONS_MAX = 100;
export const HISTORY_SECONDS = 300;

const POLL_MS = 2000;

export function watchVitals(scope) {
  const { client } = scope;
  const vitals = {
    questions: null,
    host: null,
    samples: [],
    errors: () => scope.errors,
  };

  scope.poll(POLL_MS, async () => {
    vitals.questions = await client.call("pending.list", { limit: QUESTIONS_MAX });
  });

  scope.poll(POLL_MS, async () => {
    if (!client.may("operator") || !client.welcome.allTenants) return;
    const [before, host] = [vitals.host, await client.call("diagnostics.get")];
    if (before?.host === host.host && host.uptime - before.uptime < 1) return;
    vitals.host = host;
    if (before?.host !== host.host) return;
    const latest = sample(before, host);
    const kept = vitals.samples.filter(({ time }) => time > latest.time - HISTORY_SECONDS);
    vitals.samples = [...kept, latest];
  });

  return vitals;
}

/** One chart sample, from the difference between two reads of the host's counters. */
function sample(before, after) {
  const seconds = after.uptime - before.uptime;
  const rise = (read) => (read(after) ?? 0) - (read(before) ?? 0);
  const turns = after.latency.turn.buckets.map((_, at) => rise((h) => h.latency.turn.buckets[at]));
  return {
    time: Date.now() / 1000,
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

export const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);
