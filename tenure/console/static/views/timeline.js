// A session's events as a timeline. An event of an unknown type is shown as it is.

import { h } from "../dom.js";
import { asText, clip, clock, json, words } from "../format.js";
import { sessionLink } from "../widgets.js";

const BRIEF = 240;
const QUOTE_MAX = 4000;
const IMPLIED = new Set([
  "session.runner.state.changed",
  "session.input.promoted",
  "session.letter.posted",
  "session.letter.delivered",
]);

const call = ({ kind = "effect", name }) => `${kind[0].toUpperCase()}${kind.slice(1)} “${name}”`;
const brief = (value) => value !== null && value !== undefined && clip(json(value), BRIEF);
const by = (who) => (who ? ` by ${who}` : "");
const spent = ({ name, id }) => `It spent the signal “${name}” (${id}).`;

function decided({ value: { approved, by: who, reason } }) {
  const text = `${approved ? "Approved" : "Denied"}${by(who)}`;
  return { text, note: reason, tone: approved ? "good" : "warn" };
}

// Each gives an entry's `text`, and any of its `tone`, `note`, `quote`, `trace` and `child`.
const ENTRIES = {
  "session.created": (p) => ({ text: `Created for agent “${p.agent}”` }),
  "session.runner.state.changed": (p, { actor }) => ({
    text: `From ${words(p.from)} to ${words(p.to)}${by(actor)}`,
    note: p.reason,
  }),
  "session.input.admitted": (p, { actor }) => ({
    text: `Input from ${actor}`,
    note: `${p.receipt.status} · policy ${p.policy}`,
    quote: p.content,
    tone: "info",
  }),
  "session.configured": (p) => ({ text: `Set up for agent “${p.agent}”` }),
  "session.signal.admitted": (p, { actor }) => ({
    text: `Signal “${p.name}” from ${actor}`,
    note: brief(p.value),
    tone: "info",
  }),
  "session.input.dropped": (p) => ({ text: "Input dropped", note: p.reason, tone: "warn" }),
  "session.queue.backpressure": (p) => ({ text: `Queue full at ${p.limit}`, tone: "warn" }),
  "turn.started": (p) => ({ text: `Turn ${p.turn} started`, note: p.app_version }),
  "turn.held": (p) => ({
    text: `Turn ${p.turn} held, since ${p.app_version} does not fit it`,
    note: p.reason,
    tone: "warn",
  }),
  "turn.adopted": (p) => ({ text: `Turn ${p.turn} goes on under ${p.app_version}` }),
  "turn.patched": (p) => ({ text: `Patch ${p.name}`, note: p.value ? "new path" : "old path" }),
  "session.resume.cancelled": (p, { actor }) => ({ text: `Kept paused${by(actor)}` }),
  "schedule.set": (p, { actor }) => ({ text: `Schedule “${p.name}” set${by(actor)}` }),
  "schedule.ticked": (p) => ({
    text: `Schedule “${p.name}” was due at ${clock(p.at)}`,
    note: p.outcome,
    tone: p.outcome && "warn",
  }),
  "schedule.removed": (p) => ({ text: `Schedule “${p.name}” removed`, note: p.reason }),
  "turn.resumed": (p) => ({ text: `Turn ${p.turn} resumed` }),
  "turn.released": (p) => ({ text: `Turn ${p.turn} released from quarantine` }),
  "turn.suspended": (p) => ({
    text: `Turn ${p.turn} suspended`,
    note: p.limits ? `waiting for limit ${p.limits.join(", ")}` : p.reason,
  }),
  "turn.cancelling": (p, { actor }) => ({
    text: `Turn ${p.turn} told to stop${by(actor)}`,
    tone: "warn",
  }),
  "turn.ended": (p) => ({
    text: `Turn ${p.turn} ${p.outcome}`,
    note: [p.error, ...(p.signals ?? []).map(spent)].join(" ").trim(),
    quote: p.output,
    trace: p.traceback,
    tone: { succeeded: "good", failed: "bad" }[p.outcome] ?? "warn",
  }),
  "item.started": (p) => ({
    text: `${call(p)} started`,
    note: brief(p.arguments ?? p.seconds),
    child: p.session,
  }),
  "item.completed": (p) => ({
    text: `${call(p)} ${p.by ? `settled as done${by(p.by)}` : "done"}`,
    note: brief(p.value),
  }),
  "item.failed": (p) => ({
    text: `${call(p)} failed${by(p.by)}`,
    note: p.error?.message ?? p.reason,
    trace: p.error?.traceback,
    tone: "bad",
  }),
  "item.uncertain": (p) => ({ text: `${call(p)} is uncertain`, note: p.reason, tone: "warn" }),
  "item.needs_confirmation": (p) => ({ text: `${call(p)} needs confirmation`, tone: "warn" }),
  "item.cleared": (p) => ({
    text: `${call(p)} ${p.kind === "receive" ? "closed" : "cleared to run again"}${by(p.by)}`,
  }),
  "item.abandoned": (p) => ({ text: `${call(p)} is no longer waited for` }),
  "item.joined": (p) => ({ text: `${call(p)} is waited for again` }),
  "approval.requested": (p) => ({
    text: `Approval of “${p.name}” asked`,
    note: brief(p.preview),
    tone: "warn",
  }),
  "approval.granted": decided,
  "approval.denied": decided,
  "approval.denied.headless": decided,
  "approval.expired": decided,
  "approval.cancelled": () => ({ text: "Approval withdrawn" }),
  "question.asked": (p) => ({ text: "Question", note: p.misfit, quote: p.preview, tone: "warn" }),
  "question.answered": (p) => ({ text: `Answered${by(p.by)}`, quote: p.value, tone: "good" }),
  "question.expired": (p) => ({ text: "Question expired", note: p.reason, tone: "warn" }),
  "question.cancelled": () => ({ text: "Question withdrawn" }),
  "approval.relayed": (p) => ({
    text: `A sub-agent’s question for the user was ${p.type.split(".")[1]}`,
    child: p.session,
  }),
  "session.orphan.detected": (p) => ({
    text: `Crash: turn ${p.turn} was cut off`,
    note: "Its actor or its process died.",
    tone: "bad",
  }),
  "session.recovery.scanned": (p) => ({
    text: "Recovery read the log",
    note: Object.entries(p)
      .flatMap(([kind, count]) => (count ? `${count} ${words(kind)}` : []))
      .join(", "),
  }),
  "session.recovery.completed": () => ({ text: "Recovered", tone: "good" }),
  "session.truncated": (p) => ({
    text: `Damaged events ${p.from} to ${p.to} were set aside`,
    tone: "bad",
  }),
  "broker.decided": (p) => ({ text: `Broker: ${words(p.decision)} ${p.command}`, note: p.reason }),
};

/** With `everything`, also the events that others imply, and each one's payload. */
export function timeline(events, everything) {
  const shown = events.filter((event) => everything || isShown(event));
  return h(
    "ol.timeline",
    shown.map((event) => entry(event, everything)),
  );
}

function isShown({ type, payload }) {
  const moves = [payload.from, payload.to];
  return !IMPLIED.has(type) || moves.includes("PAUSED") || moves.includes("DRAINING");
}

function entry(event, withPayload) {
  const { seq, type, payload, time } = event;
  const known = ENTRIES[type]?.(payload, event) ?? { text: type, note: brief(payload) };
  const { text, tone, note, quote = null, trace, child } = known;
  const quoted = quote === null ? "" : asText(quote);
  const more = (label, body) => h("details", h("summary", label), h("pre", { tabindex: 0 }, body));
  return h(
    "li",
    { key: seq, class: tone },
    h("time", { title: `Event ${seq}` }, clock(time)),
    h("span.dot"),
    h(
      "div",
      h("p", h("b", text), " ", child && sessionLink(child), note && h("span.quiet", note)),
      quoted && h("blockquote", clip(quoted, QUOTE_MAX)),
      quoted.length > QUOTE_MAX && more("All of it", quoted),
      trace && more("Traceback", trace),
      withPayload && more(`${seq} · ${type}`, json(payload, 2)),
    ),
  );
}
