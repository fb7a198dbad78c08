// Why sessions have failed, which a listing does not say, and what a retry comes to.

import { h, prose } from "../dom.js";
import { clip } from "../format.js";

const ERROR_SHOWN = 200;

/** Gives the function that draws a listed session's error. Each is read once, when first drawn. */
export function failures(scope) {
  const errors = new Map();
  let queue = Promise.resolve();

  async function read(key, { id: sessionId, turns }) {
    if (scope.signal.aborted) return;
    try {
      const wanted = { sessionId, last: 1, before: turns + 1, fileIds: true };
      const [turn] = await scope.client.call("session.history", wanted);
      errors.set(key, clip(turn?.error ?? "Its error is no longer kept.", ERROR_SHOWN));
    } catch {
      errors.set(key, "Its error could not be read.");
    }
    scope.redraw();
  }

  return (row) => {
    const key = `${row.createdAt} ${row.turns} ${row.id}`;
    if (!errors.has(key)) {
      errors.set(key, "…");
      queue = queue.then(() => read(key, row));
    }
    return h("div.error", { title: errors.get(key) }, prose(errors.get(key)));
  };
}

/** What to say of a retry, by its receipt. */
export function retryOutcome({ status }, turn) {
  if (status === "admitted") return { text: `Turn ${turn} runs again.`, tone: "good" };
  return { text: `The retry of turn ${turn} waits: the session is paused or busy.`, tone: "warn" };
}
