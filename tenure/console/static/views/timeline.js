// A session's events as a timeline. An event of an unknown type is shown as it is.

import { h, prose } from "../dom.js";
import { clip, clock, json, words } from "../format.js";
import { sessionLink } from "../widgets.js";
import { RUNS_AGAIN } from "./answered.js";
import { message, plainText } from "./message.js";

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

const person = (actor) => (actor === "runtime" ? "" : by(actor));
const actionId = (p, related) => p.action_id || related("item.started", p.call)?.payload.action_id;

function decided(
  { name, value: { approved, by: who, reason, arguments: changed = null } },
  { type },
) {
  const verdict =
    type === "approval.expired" ? "Expired" : `${approved ? "Approved" : "Denied"}${by(who)}`;
  return {
    text: `${verdict}: “${name}”${changed === null ? "" : ", changed to"}`,
    exact: changed === null ? null : json(changed, 2),
    reason,
    tone: approved ? "good" : "warn",
  };
}

function admitted(p, { actor }, related) {
  const turn = related("session.input.promoted", p.input_id)?.payload.turn;
  const isDropped = related("session.input.dropped", p.input_id);
  const status = isDropped ? "dropped" : turn ? `went to turn ${turn}` : p.receipt.status;
  return {
    text: `${p.policy === "retry" ? "Retry" : "Input"} from ${actor}`,
    note: `${status} · policy ${p.policy}`,
    quote: p.content,
    tone: isDropped ? null : "info",
  };
}

/** A pause for a budget or an outage may be logged during someone's command, and is not theirs. */
function moved({ from, to, reason }, { actor }) {
  const isAsked = reason === "request";
  return {
    text: `From ${words(from)} to ${words(to)}${to !== "PAUSED" || isAsked ? by(actor) : ""}`,
    note: !isAsked && reason,
  };
}

function cleared(p, event, related) {
  const isOver = p.runs_again && p.runs_again !== "yes";
  const how =
    p.kind === "receive" ? "closed" : isOver ? "settled as not done" : "cleared to run again";
  return {
    text: `${call(p)} ${how}${by(p.by)}`,
    note: isOver ? RUNS_AGAIN[p.runs_again] : p.reason,
    reason: p.note,
    actionId: p.by && actionId(p, related),
  };
}

// Each gives an entry's `text`, and may give its `tone`, a `note`, a person's `reason`, a message
// to `quote`, `exact` text, an `actionId`, a `trace` and a `child`. `related(type, id)` finds the
// event of that type about the same input or call, if it is loaded.
const ENTRIES = {
  "session.created": (p) => ({ text: `Created for agent “${p.agent}”` }),
  "session.runner.state.changed": moved,
  "session.input.admitted": admitted,
  "session.updated": (p, { actor }) => ({
    text: `${p.title === undefined ? "Metadata" : "Title"} changed${by(actor)}`,
    quote: p.title,
    note: brief(p.metadata),
  }),
  "session.rewound": (p, { actor }) => ({
    text: `Rewound to the end of turn ${p.after_turn}${by(actor)}`,
    tone: "warn",
  }),
  "session.archived": (p, { actor }) => ({ text: `Archived${by(actor)}` }),
  "session.budget.topped_up": (p, { actor }) => ({
    text: `Budget topped up${by(actor)}`,
    note: brief({ ...p.input, ...p.session }),
  }),
  "session.configured": (p) => ({ text: `Set up for agent “${p.agent}”` }),
  "session.signal.admitted": (p, { actor }) => ({
    text: `Signal “${p.name}” from ${actor}`,
    note: brief(p.value),
    tone: "info",
  }),
  "session.input.dropped": (p, { actor }, related) => ({
    text: `Input dropped${person(actor)}`,
    note: p.reason,
    quote: related("session.input.admitted", p.input_id)?.payload.content ?? p.text,
    tone: "warn",
  }),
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
    note: [p.error, ...(p.signals ?? []).map(spent), p.said && "It had said:"].join(" ").trim(),
    quote: p.said ?? p.output,
    trace: p.traceback,
    tone: { succeeded: "good", failed: "bad" }[p.outcome] ?? "warn",
  }),
  "item.started": (p) => ({
    text: `${call(p)} started`,
    note: brief(p.arguments ?? p.seconds ?? p.amounts),
    child: p.session,
  }),
  "item.completed": (p, event, related) => ({
    text: `${call(p)} ${p.by ? `settled as done${by(p.by)}` : "done"}`,
    note: brief(p.value),
    reason: p.note,
    actionId: p.by && actionId(p, related),
  }),
  "item.failed": (p, event, related) => ({
    text: `${call(p)} failed${by(p.by)}`,
    note: p.error?.message ?? p.reason,
    actionId: p.by && actionId(p, related),
    trace: p.error?.traceback,
    tone: "bad",
  }),
  "item.uncertain": (p) => ({ text: `${call(p)} is uncertain`, note: p.reason, tone: "warn" }),
  "item.needs_confirmation": (p) => ({
    text: `${call(p)} needs confirmation`,
    actionId: p.action_id,
    tone: "warn",
  }),
  "item.cleared": cleared,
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
  "approval.cancelled": (p, { actor }, related) => ({
    text: `Approval withdrawn${person(actor)}`,
    note: related("approval.requested", p.call)?.payload.name,
  }),
  "question.asked": (p) => ({ text: "Question", note: p.misfit, quote: p.preview, tone: "warn" }),
  "question.answered": (p) => ({ text: `Answered${by(p.by)}`, quote: p.value, tone: "good" }),
  "question.expired": (p) => ({ text: "Question expired", note: p.reason, tone: "warn" }),
  "question.cancelled": (p, { actor }) => ({ text: `Question withdrawn${person(actor)}` }),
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
  const about = ({ type, payload }) => `${type} ${payload.call ?? payload.input_id}`;
  const bySubject = new Map(events.toReversed().map((event) => [about(event), event]));
  const related = (type, id) => bySubject.get(`${type} ${id}`);
  return h(
    "ol.timeline",
    shown.map((event) => entry(event, related, everything)),
  );
}

function isShown({ type, payload }) {
  const moves = [payload.from, payload.to];
  return !IMPLIED.has(type) || moves.includes("PAUSED") || moves.includes("DRAINING");
}

function entry(event, related, withPayload) {
  const { seq, type, payload, time } = event;
  const known = ENTRIES[type]?.(payload, event, related) ?? { text: type, note: brief(payload) };
  const { text, tone, note, reason, quote = null, exact, actionId: id, trace, child } = known;
  const quoted = quote === null ? "" : plainText(quote);
  const isLong = quoted.length > QUOTE_MAX;
  const more = (label, body) => h("details", h("summary", label), h("pre", { tabindex: 0 }, body));
  return h(
    "li",
    { key: seq, class: tone },
    h("time", { title: `Event ${seq}` }, clock(time)),
    h("span.dot"),
    h(
      "div",
      h("p", h("b", text), " ", child && sessionLink(child), note && h("span.quiet", note)),
      exact && h("pre", { tabindex: 0 }, exact),
      id && h("p.quiet", "Action id ", h("code", id)),
      reason && h("blockquote", prose(reason)),
      quote !== null &&
        quote !== "" &&
        h("blockquote", message(isLong ? clip(quoted, QUOTE_MAX) : quote)),
      isLong && more("All of it", prose(quoted)),
      trace && more("Traceback", trace),
      withPayload && more(`${seq} · ${type}`, json(payload, 2)),
    ),
  );
}
