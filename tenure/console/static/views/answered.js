// What the record says of a question that is closed: how, by whom and why.

import { h, prose } from "../dom.js";
import { clock, json } from "../format.js";
import { Reading, known } from "../reading.js";

const RETRY_MS = 2000;
const VERDICTS = {
  approved: ["good", "approved"],
  denied: ["warn", "denied"],
  answered: ["good", "answered"],
  done: ["good", "settled as done"],
  retry: ["good", "settled as not done"],
  fail: ["bad", "failed"],
  expired: ["warn", "expired"],
  withdrawn: ["warn", "withdrawn"],
};

/** What becomes of an effect that did not take place. */
export const RUNS_AGAIN = {
  yes: "It may run again.",
  if_retried: "It runs again only if it is retried.",
  no: "It will not run, since its turn is over.",
};

const readings = new WeakMap();

/** The `Reading` of how a question was closed. That never changes, so it is read only once. */
export function answerTo(scope, { sessionId, id }) {
  const ofView = readings.get(scope) ?? readings.set(scope, new Map()).get(scope);
  if (!ofView.has(id)) {
    const load = () => scope.client.call("session.answerTo", { sessionId, id });
    ofView.set(id, new Reading(scope.client, load, scope.redraw));
    readUntilKnown(scope, ofView.get(id));
  }
  return ofView.get(id);
}

async function readUntilKnown(scope, reading) {
  while (!scope.signal.aborted) {
    await reading.update();
    if (reading.value || reading.error?.code === "NOT_FOUND") return;
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  }
}

/** The tone and the words of a badge for it. */
export const badgeOf = (answered) => VERDICTS[answered?.verdict] ?? [null, "closed"];

function sentence({ verdict, by }) {
  const isNoOne = verdict === "expired" || by === "runtime";
  return `${VERDICTS[verdict][1]}${isNoOne ? "" : ` by ${by}`}`;
}

const capital = (text) => text[0].toUpperCase() + text.slice(1);

/** What to tell someone who has just answered, of whether that is the answer that counted. */
export function outcomeOf(answered) {
  const { counted, verdict, runsAgain } = answered;
  if (!counted) {
    const text = `Already ${sentence(answered)}. Nothing of your answer was recorded.`;
    return { text, tone: "warn" };
  }
  const text = `${capital(VERDICTS[verdict][1])}. ${RUNS_AGAIN[runsAgain] ?? ""}`.trim();
  return { text, tone: runsAgain && runsAgain !== "yes" ? "warn" : "good" };
}

/** It lies over the card's buttons, so that the card keeps its size. */
export function record(reading) {
  const draw = (answered) => {
    if (!answered) return h("p.quiet", "It is still open, but has left this page.");
    const { verdict, at, reason, value, runsAgain } = answered;
    return [
      h("p", h("b", capital(sentence(answered))), ` at ${clock(at)}. `, RUNS_AGAIN[runsAgain]),
      reason && h("p", prose(reason)),
      verdict !== "approved" && value !== null && h("pre", json(value, 2)),
    ];
  };
  return h("div.record", { tabindex: 0 }, known(reading, draw));
}
