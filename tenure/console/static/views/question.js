// An approval, a question or an uncertain effect, with its answers. What is asked is never cut short.

import { h } from "../dom.js";
import { ago, asText, json, now, span } from "../format.js";
import { facts, sessionLink, toast } from "../widgets.js";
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

/** A question's card. A `settled` one is disabled, and stays so that no other card moves. */
export function question(scope, item, settled = false) {
  const { role, answers, ...kind } = KINDS[item.kind];
  const title = kind.title(item.name);
  const [tone, label] = settled ? [null, "settled"] : kind.badge;
  return h(
    "article.card.question",
    { key: item.id, class: [tone, settled && "settled"], "aria-label": title },
    h("header", h("h2", title), h("span.badge", { class: tone }, label)),
    item.reason && h("p", item.reason),
    facts({
      session: sessionLink(item.sessionId),
      "put to": item.to === "user" && "the user",
      asked: ago(item.requestedAt),
      expires: item.expiresAt && `in ${span(item.expiresAt - now())}`,
      "action id": item.actionId && h("code", item.actionId),
      [kind.preview]: item.preview !== null && h("pre", { tabindex: 0 }, asText(item.preview)),
    }),
    scope.client.may(role)
      ? h("fieldset", { disabled: settled }, answers(scope, item))
      : h("p.quiet", `Answering this needs the role ${role}.`),
  );
}

function approval(scope, { id, sessionId, name, preview, editable }) {
  const answer = (decision, done) => (fields) => {
    const params = { id, sessionId, decision, reason: fields.reason.value || null };
    const edited = decision === "approve" && editable && fields.edited;
    if (edited && edited.value !== edited.defaultValue) params.arguments = readJson(edited);
    return scope.act("approval.respond", params, `${done} “${name}”.`);
  };
  const editor = { name: "edited", rows: 5, "aria-label": "The changed request, as JSON" };
  return [
    editable &&
      h("details", h("summary", "Change the request"), h("textarea", editor, json(preview, 2))),
    h(
      "div.controls",
      field("reason", "Reason (optional)"),
      button("button.primary", "Approve", answer("approve", "Approved")),
      button("button", "Deny", answer("deny", "Denied")),
    ),
  ];
}

function form(scope, { id, sessionId, schema }) {
  const { inputs, read } = schemaForm(schema);
  const answer = (fields) => {
    if (![...fields].every((each) => each.reportValidity())) return;
    scope.act("question.answer", { id, sessionId, value: read(fields) }, "Answered.");
  };
  return [
    inputs,
    h("details", h("summary", "Its schema"), h("pre", { tabindex: 0 }, json(schema, 2))),
    h("div.controls", button("button.primary", "Answer", answer)),
  ];
}

function confirmation(scope, { id, sessionId, name }) {
  const answer = (verdict) => (fields) => {
    const result = verdict === "done" && fields.result.value ? readJson(fields.result) : null;
    const params = { id, sessionId, verdict, result, reason: fields.reason.value || null };
    return scope.act("effect.resolve", params, `Resolved “${name}” as ${verdict}.`);
  };
  return [
    h("p.quiet", "Look the action id up in the system that it was sent to, before you answer."),
    h("div.controls", field("result", "Its result, as JSON"), field("reason", "Reason (optional)")),
    h(
      "div.controls",
      button("button", "It took place", answer("done")),
      button("button", "It did not: run it again", answer("retry")),
      button("button.danger", "Fail it", answer("fail")),
    ),
  ];
}

function field(name, label) {
  return h("input", { name, placeholder: label, "aria-label": label, autocomplete: "off" });
}

function button(selector, label, answer) {
  const onclick = ({ target, detail: clicks }) => {
    if (clicks > 1) return;
    try {
      answer(target.closest("fieldset").elements);
    } catch (error) {
      toast(error.message, "bad");
    }
  };
  return h(selector, { onclick }, label);
}
