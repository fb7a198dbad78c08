// Small parts that several views use.

import { h } from "./dom.js";
import { number, words } from "./format.js";

const TOAST_MS = { good: 4000, warn: 12_000, bad: 12_000 };
const TONES = {
  good: ["RUNNING", "running", "Ready", "serving", "allow", "up", "succeeded"],
  info: ["approval", "question"],
  warn: [
    ...["WAITING_APPROVAL", "PAUSED", "DRAINING", "held", "quarantined", "uncertain effect"],
    ...["Degraded", "Draining", "draining", "stopping", "undecided", "missed", "rejected"],
  ],
  bad: [
    "FAILED",
    "failed",
    "Failed",
    "restarting",
    "unreachable",
    "deny",
    "login_required",
    "down",
  ],
};

/** A session's state, or the more telling word for one that is held or in quarantine. */
export const stateOf = ({ state, held, quarantined }) =>
  (held && "held") || (quarantined && "quarantined") || state;

export const toneOf = (state) => Object.keys(TONES).find((tone) => TONES[tone].includes(state));

/** A session is in `WAITING_APPROVAL` for a question or an uncertain effect too. */
export const stateWords = (state) =>
  state === "WAITING_APPROVAL" ? "needs a person" : words(state);

export const badge = (state) => h("span.badge", { class: toneOf(state) }, stateWords(state));

export const sessionAddress = (id) => `#/sessions/${encodeURIComponent(id)}`;

export const actorAddress = (actor) => `#/tree?${new URLSearchParams({ actor })}`;

export const tenantAddress = (tenant, view) => `?${new URLSearchParams({ tenant })}${view}`;

export const sessionLink = (id) => h("a.name", { href: sessionAddress(id) }, id);

export const empty = (text) => h("p.empty", text);

export function heading(title, ...controls) {
  return h("header.heading", h("h1", title), h("div.controls", controls));
}

export function card(title, ...content) {
  return h("section.card", { key: title, "aria-label": title }, h("h2", title), content);
}

/** A number with what it counts, and perhaps the address of the things counted. */
export function figure(label, value, note, href) {
  const name = href ? h("a", { href }, label) : h("span.quiet", label);
  return h("div.figure", name, h("b", number(value)), h("small.quiet", note));
}

/** A list of terms and values. Those with no value are left out. */
export function facts(values) {
  const given = Object.entries(values).filter(([, value]) => value || value === 0);
  return h(
    "dl.facts",
    given.map(([term, value]) => [h("dt", term), h("dd", value)]),
  );
}

/** `columns` maps each title to the function that gives a row's cell. */
export function table(rows, keyOf, columns) {
  const cells = (row) =>
    Object.entries(columns).map(([title, cell]) => h("td", { "data-title": title }, cell(row)));
  const titles = Object.keys(columns).map((title) => h("th", { scope: "col" }, title));
  const body = rows.map((row) => h("tr", { key: keyOf(row) }, cells(row)));
  return h("table", h("thead", h("tr", titles)), h("tbody", body));
}

/** `options` maps each value to its label. The attribute `value` is the one chosen at first. */
export function choice(label, options, { value: chosen, ...attributes }) {
  const option = ([value, text]) => h("option", { value, selected: value === chosen }, text);
  const named = { key: label, "aria-label": label, ...attributes };
  return h("select", named, Object.entries(options).map(option));
}

export function searchBox(label, change, value = "") {
  const oninput = (event) => change(event.target.value);
  const named = { key: label, placeholder: label, "aria-label": label };
  return h("input", { type: "search", ...named, value, oninput });
}

export function checkBox(label, change, checked = false) {
  const onchange = (event) => change(event.target.checked);
  const box = h("input", { type: "checkbox", checked: Boolean(checked), onchange });
  return h("label.check", { key: label }, box, label);
}

/** Says how an action went, in place of what was said before. */
export function toast(text, tone) {
  const note = h("p.toast", { class: tone }, text);
  document.getElementById("toasts").replaceChildren(note);
  setTimeout(() => note.remove(), TOAST_MS[tone]);
}
