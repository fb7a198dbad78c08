// Small parts that several views use.

import { h } from "./dom.js";
import { words } from "./format.js";

const TOAST_MS = { good: 4000, bad: 12_000 };
const TONES = {
  good: ["RUNNING", "running", "Ready", "allow", "up", "succeeded"],
  warn: ["WAITING_APPROVAL", "PAUSED", "DRAINING", "Degraded", "Draining", "stopping", "undecided"],
  bad: ["FAILED", "failed", "Failed", "restarting", "unreachable", "deny", "login_required", "down"],
};

export const toneOf = (state) => Object.keys(TONES).find((tone) => TONES[tone].includes(state));

export const badge = (state) => h("span.badge", { class: toneOf(state) }, words(state));

export const sessionAddress = (id) => `#/sessions/${encodeURIComponent(id)}`;

export const sessionLink = (id) => h("a.name", { href: sessionAddress(id) }, id);

export const empty = (text) => h("p.empty", text);

export function heading(title, ...controls) {
  return h("header.heading", h("h1", title), h("div.controls", controls));
}

export function card(title, ...content) {
  return h("section.card", { key: title, "aria-label": title }, h("h2", title), content);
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

/** `options` maps each value to its label. */
export function choice(label, options, attributes) {
  const each = Object.entries(options).map(([value, text]) => h("option", { value }, text));
  return h("select", { key: label, "aria-label": label, ...attributes }, each);
}

export function searchBox(label, change) {
  const oninput = (event) => change(event.target.value);
  return h("input", { type: "search", placeholder: label, "aria-label": label, oninput });
}

export function checkBox(label, change) {
  const onchange = (event) => change(event.target.checked);
  return h("label.check", h("input", { type: "checkbox", onchange }), label);
}

export function toast(text, tone) {
  const note = h("p.toast", { class: tone }, text);
  document.getElementById("toasts").append(note);
  setTimeout(() => note.remove(), TOAST_MS[tone]);
}
