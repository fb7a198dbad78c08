// What a session has spent and has left, and a form that tops its budget up.

import { sessionOf } from "../actions.js";
import { h } from "../dom.js";
import { amount } from "../format.js";
import { card } from "../widgets.js";
import { newId } from "./composer.js";

export function budget(scope) {
  // The same draft keeps its id, so sending it again after a lost answer adds it once.
  let draft = newId();
  const oninput = () => {
    draft = newId();
  };

  function submit(event, session) {
    event.preventDefault();
    const form = event.target;
    const [{ name, valueAsNumber: added }] = form.elements;
    const params = { ...session, amounts: { [name]: added }, requestId: `${draft} ${name}` };
    scope.once(`top up ${draft}`, async () => {
      await scope.act("session.topUp", params, `Added ${amount(added)} ${name}.`);
      form.reset();
    });
  }

  function topUp(name, session) {
    const onsubmit = (event) => submit(event, session);
    const box = { name, type: "number", step: "any", min: 0, required: true, "aria-label": name };
    return h("form.controls", { onsubmit, oninput }, h("input", box), h("button", "Top up"));
  }

  return (snapshot) => {
    const { budget: left, spent, state } = snapshot;
    const mayTopUp = scope.client.may("operator") && state !== "COMPLETED";
    const row = (name) => {
      const rest = name in left ? `, ${amount(left[name])} left` : "";
      const text = h("span", `${amount(spent[name] ?? 0)} ${name} spent${rest}`);
      return h("li", { key: name }, text, rest && mayTopUp && topUp(name, sessionOf(snapshot)));
    };
    const names = Object.keys({ ...left, ...spent });
    return names.length > 0 && card("Spend", h("ul.rows", names.map(row)));
  };
}
