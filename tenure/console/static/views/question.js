// What waits for a person, with its answers. What is asked is never cut short.

import { action } from "../actions.js";
import { h, prose } from "../dom.js";
import { discardDraft, draftOf, drafted } from "../drafts.js";
import { ago, asText, json, now, parseTyped, span } from "../format.js";
import { facts, sessionLink } from "../widgets.js";
import { RUNS_AGAIN, answerTo, badgeOf, outcomeOf, record } from "./answered.js";
import { readJson, schemaForm } from "./form.js";

const KINDS = {
  approval: {
    title: (name) => `Approve “${name}”?`,
    badge: ["info", "approval"],
    preview: "request",
    role: "client",
    answers: approval,
  },
  question: {
    title: () => "The agent asks",
    badge: ["info", "question"],
    preview: "question",
    role: "client",
    answers: form,
  },
  confirmation: {
    title: (name) => `Did “${name}” take place?`,
    badge: ["warn", "uncertain effect"],
    preview: "arguments",
    role: "operator",
    answers: confirmation,
  },
};

/** A question's card. A `settled` one says how it was closed, and stays so that no other moves. */
export function question(scope, item, settled = false, { tick, isPaused } = {}) {
  const { role, answers, ...kind } = KINDS[item.kind];
  const title = kind.title(item.name);
  const closed = settled && answerTo(scope, item);
  const [tone, label] = closed ? badgeOf(closed.value) : kind.badge;
  const change = item.editable && (closed?.value ? changeIn(closed.value) : changeTo(item));
  // What an approval or an effect would do shows its direction marks. A question is only read.
  const isText = (value) => item.kind === "question" && typeof value === "string";
  const shown = (value) => h("pre", { tabindex: 0 }, isText(value) ? prose(value) : asText(value));
  const pause = isPaused && h("span.result.warn", " is paused, and waits for a resume too");
  return h(
    "article.card.question",
    { key: item.id, class: [tone, settled && "settled"], "aria-label": title },
    h("header", tick, h("h2", title), h("span.badge", { class: tone }, label)),
    item.reason && h("p", item.reason),
    facts({
      session: [sessionLink(item.sessionId), pause],
      "put to": item.to === "user" && "the user",
      "not to be granted by": item.consent?.askers.join(", "),
      approvers: item.consent?.approvers.map((names) => names.join(" or ")).join(", and "),
      asked: ago(item.requestedAt),
      expires: item.expiresAt && (settled ? "–" : `in ${span(item.expiresAt - now())}`),
      "action id": item.actionId && h("code", item.actionId),
      [change ? "asked for" : kind.preview]: item.preview !== null && shown(item.preview),
      "changed to": change && (change.error ? h("pre.bad", change.error) : shown(change.value)),
    }),
    h(
      "div.answers",
      scope.client.may(role)
        ? h("fieldset", { disabled: settled }, answers(scope, item))
        : h("p.quiet", `Answering this needs the role ${role}.`),
      closed && record(closed),
    ),
  );
}

/** The change that was approved, if there was one. */
const changeIn = ({ value }) => value !== null && { value };

const draftKey = ({ sessionId, id, requestedAt }, name) => json([sessionId, id, requestedAt, name]);

export const typedReason = (item) => draftOf(draftKey(item, "reason"))?.trim();

/** The `value` that the request has been edited to, or the `error` in that. Null if it has not. */
function changeTo(item) {
  const text = draftOf(draftKey(item, "edited"));
  if (text === null) return null;
  try {
    const value = parseTyped(text);
    if (json(value) === json(item.preview)) return null;
    return json(value) === "null" ? { error: "A request cannot be changed to null." } : { value };
  } catch {
    return { error: "The change is not JSON." };
  }
}

function approval(scope, item) {
  const { id, sessionId, consent } = item;
  const editable = item.editable && !consent?.refusal;
  const change = editable && changeTo(item);
  const answer = (label, decision, style) =>
    action(scope, {
      label,
      style,
      method: "approval.respond",
      params: { id, sessionId, decision },
      fields(button) {
        const reason = fieldsOf(button).reason.value || null;
        if (decision === "deny" || !change) return { reason };
        if (change.error) throw new Error(`${change.error} Nothing was sent.`);
        return { reason, arguments: change.value };
      },
      done: outcomeOf,
    });
  return [
    editable && editor(scope, item, change),
    h(
      "div.controls",
      field(item, "reason", "Reason (optional)"),
      !consent?.refusal && answer(change ? "Approve as changed" : "Approve", "approve", "primary"),
      answer("Deny", "deny"),
    ),
    consent?.refusal && h("p.quiet", consent.refusal),
  ];
}

function editor(scope, item, change) {
  const box = { name: "edited", rows: 5, "aria-label": "The changed request, as JSON" };
  const undo = ({ target }) => {
    discardDraft(fieldsOf(target).edited);
    scope.redraw();
  };
  const text = h("textarea", { ...box, oninput: scope.redraw }, json(item.preview, 2));
  return h(
    "details",
    h("summary", "Change the request"),
    drafted(draftKey(item, "edited"), text),
    h("button.small", { onclick: undo, disabled: !change }, "Undo the change"),
  );
}

function form(scope, item) {
  const { id, sessionId, schema } = item;
  const { inputs, read } = schemaForm(schema, (name) => draftKey(item, name));
  const fields = (button) => {
    const elements = fieldsOf(button);
    return [...elements].every((each) => each.reportValidity()) ? { value: read(elements) } : null;
  };
  const call = { method: "question.answer", params: { id, sessionId }, fields, done: outcomeOf };
  return [
    inputs,
    h("details", h("summary", "Its schema"), h("pre", { tabindex: 0 }, json(schema, 2))),
    h("div.controls", action(scope, { label: "Answer", style: "primary", ...call })),
  ];
}

function confirmation(scope, item) {
  const { id, sessionId, runsAgain } = item;
  const answer = (label, verdict, style) =>
    action(scope, {
      label,
      style,
      method: "effect.resolve",
      params: { id, sessionId, verdict },
      fields(button) {
        const { result, reason } = fieldsOf(button);
        const given = verdict === "done" && result.value;
        return { result: given ? readJson(result) : null, reason: reason.value || null };
      },
      done: outcomeOf,
    });
  return [
    h("p.quiet", "Look the action id up in the system that it was sent to, before you answer."),
    h(
      "div.controls",
      field(item, "result", "Its result, as JSON"),
      field(item, "reason", "Reason (optional)"),
    ),
    h(
      "div.controls",
      answer("It took place", "done"),
      answer(runsAgain === "yes" ? "It did not: run it again" : "It did not take place", "retry"),
      runsAgain !== "no" && answer("Fail it", "fail", "danger"),
    ),
    runsAgain && runsAgain !== "yes" && h("p.quiet", RUNS_AGAIN[runsAgain]),
  ];
}

const fieldsOf = (button) => button.closest("fieldset").elements;

function field(item, name, label) {
  const attributes = { name, placeholder: label, "aria-label": label, autocomplete: "off" };
  return drafted(draftKey(item, name), h("input", attributes));
}
