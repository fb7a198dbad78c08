// Buttons that change something. Each does what it was drawn for, and does it once.

import { h } from "./dom.js";
import { json } from "./format.js";
import { hasJustArrived } from "./pointer.js";
import { toast } from "./widgets.js";

/**
 * A button that calls `method` with `params`, and then says `done`.
 *
 * `params` must name the session, input, turn, question or incarnation on the screen, so that the
 * host can refuse if that has changed. These are optional:
 * - `fields(button)` gives more params, from what is typed. It may throw, or stop with null.
 * - `done` may be a function of the host's answer, which gives a text or `{text, tone}`.
 * - `ask` is a question to confirm first. `style` is the button's class.
 */
export function action(scope, { label, method, params, fields, done, ask, style, disabled }) {
  const name = `${label} ${json(params)}`;
  const run = async (button) => {
    const typed = fields ? fields(button) : {};
    if (!typed || (ask && !confirm(ask))) return;
    await scope.act(method, { ...params, ...typed }, done);
  };
  return guardedButton(scope, { label, name, run, style, disabled });
}

/**
 * The params that name the session of a snapshot, and no later one that takes its id. The host also
 * refuses if one of the other `fields` of the snapshot has changed.
 */
export function sessionOf(snapshot, ...fields) {
  const seen = ["createdAt", ...fields].map((name) => [name, snapshot[name]]);
  return { sessionId: snapshot.sessionId, ifSession: Object.fromEntries(seen) };
}

/** A button for any `run(button)` that changes something. `name` says what, and to which things. */
export function guardedButton(scope, { label, name, run, style, disabled = false }) {
  async function onclick({ currentTarget, detail: clicks }) {
    if (clicks > 1 || disabled) return;
    if (clicks && hasJustArrived(name)) {
      return toast(`“${label}” had only just come under the pointer. Nothing was done.`, "warn");
    }
    await scope.once(name, () => run(currentTarget));
  }
  // Unlike `disabled`, this leaves the keyboard's focus where it is.
  const state = { "aria-disabled": (disabled || scope.isBusy(name)) && "true" };
  const attributes = { key: name, type: "button", class: style, "data-action": name };
  return h("button", { ...attributes, ...state, onclick }, label);
}
