// Acts on many things at once: a selection, a preview of what will be sent, and a result for each.

import { guardedButton } from "../actions.js";
import { h } from "../dom.js";
import { json, number } from "../format.js";
import { toast } from "../widgets.js";

const AT_ONCE = 4;
const UNSENT = { text: "Not sent yet", isOpen: true };

/** The rows that have been ticked. */
export class Selection {
  #keys = new Set();
  #keyOf;
  #redraw;

  constructor(scope, keyOf) {
    [this.#keyOf, this.#redraw] = [keyOf, scope.redraw];
  }

  /** Those of these rows that are ticked. */
  among(rows) {
    return rows.filter((row) => this.#keys.has(this.#keyOf(row)));
  }

  clear() {
    this.#keys.clear();
  }

  /** A box that ticks or unticks all of these rows. */
  box(label, rows) {
    const checked = rows.length > 0 && this.among(rows).length === rows.length;
    const onclick = () => {
      for (const row of rows) this.#keys[checked ? "delete" : "add"](this.#keyOf(row));
      this.#redraw();
    };
    const state = { role: "checkbox", "aria-checked": String(checked), disabled: !rows.length };
    return h("button.tick", { ...state, "aria-label": label, onclick });
  }
}

/**
 * A preview that takes the place of its list, and then becomes the list of results.
 *
 * Each of `entries` has the `params` for `method`, and a function that draws what it is `about`.
 * `outcome(answer, params)` gives a result's `text` and `tone`. With `hasReason`, one reason goes
 * to all that have none of their own.
 */
export function bulk(scope, { label, note, entries, method, outcome, hasReason, close }) {
  const results = entries.map(() => UNSENT);
  let [reason, phase] = ["", "preview"];
  const open = () => [...results.keys()].filter((at) => results[at].isOpen);

  async function send(at, given) {
    try {
      const params = { ...given, ...entries[at].params };
      results[at] = outcome(await scope.client.call(method, params), params);
    } catch (error) {
      // Each call names its turn or question, so sending it again cannot act twice.
      const isOpen = [undefined, "RATE_LIMITED", "DEPENDENCY_UNAVAILABLE"].includes(error.code);
      results[at] = { text: error.message, tone: "bad", isOpen };
    }
    scope.redraw();
  }

  async function run() {
    const [left, given] = [open(), hasReason ? { reason: reason.trim() || null } : {}];
    const work = async () => {
      while (left.length && phase === "sending" && !scope.signal.aborted) {
        await send(left.shift(), given);
      }
    };
    phase = "sending";
    await Promise.all(Array.from({ length: AT_ONCE }, work));
    phase = "sent";
    if (scope.signal.aborted && left.length) {
      toast(`You left the page, so ${number(left.length)} were not sent.`, "warn");
    }
  }

  function summary() {
    if (phase === "preview") return note;
    const [done, unsent] = [
      results.filter(({ tone }) => tone === "good"),
      results.filter(isUnsent),
    ];
    const others = results.length - done.length - unsent.length;
    const counts = { done: done.length, "not done by this": others, "not sent": unsent.length };
    const parts = Object.entries(counts).filter(([what, count]) => count || what === "done");
    return `${parts.map(([what, count]) => `${number(count)} ${what}`).join(", ")}.`;
  }

  function buttons() {
    const name = `${label} ${json(entries.map(({ params }) => params))}`;
    const text = phase === "preview" ? label : `Send the ${number(open().length)} that are left`;
    const oninput = ({ target }) => (reason = target.value);
    const field = { placeholder: "Reason (optional)", "aria-label": "Reason for all", oninput };
    if (phase === "sending") return h("button", { onclick: () => (phase = "stopping") }, "Stop");
    return [
      h("button", { key: "close", onclick: close }, phase === "preview" ? "Cancel" : "Close"),
      phase === "preview" && hasReason && h("input", field),
      open().length > 0 && guardedButton(scope, { label: text, name, run, style: "primary" }),
    ];
  }

  const row = ({ about }, at) => {
    const { text, tone } = results[at];
    return h("li", h("div", about()), phase !== "preview" && h("p.result", { class: tone }, text));
  };

  // The list that had the keyboard's focus is about to go.
  scrollTo(0, 0);
  scope.redraw();
  setTimeout(() => requestAnimationFrame(() => document.querySelector(".bulk")?.focus()));
  return () =>
    h(
      "section.card.bulk",
      { "aria-label": "Preview and results", tabindex: -1 },
      h("h2", label),
      h("p", { role: "status" }, summary()),
      h("div.controls", buttons()),
      h("ol", entries.map(row)),
    );
}

const isUnsent = (result) => result === UNSENT;
