// The signals that a session waits for and those that it has not read, and a form that sends one.

import { sessionOf } from "../actions.js";
import { h } from "../dom.js";
import { discardDraft, drafted } from "../drafts.js";
import { card } from "../widgets.js";
import { newId } from "./composer.js";
import { readJson } from "./form.js";

export function signals(scope, sessionId) {
  // The same draft keeps its id, so sending it again after a lost answer counts once.
  let id = newId();
  const oninput = () => {
    id = newId();
  };

  function submit(event, session) {
    event.preventDefault();
    const form = event.target;
    const { signal, payload } = form.elements;
    scope.once(`signal ${id}`, async () => {
      const [name, value] = [signal.value, payload.value ? readJson(payload) : null];
      await scope.act("session.signal", { ...session, id, name, value }, `Sent “${name}”.`);
      form.reset();
      discardDraft(payload);
      id = newId();
    });
  }

  function form(snapshot) {
    const { awaitedSignals: awaited } = snapshot;
    const onsubmit = (event) => submit(event, sessionOf(snapshot, "turns"));
    const name = { name: "signal", required: true, value: awaited[0], placeholder: "Name" };
    const value = { name: "payload", rows: 2, placeholder: "Value, as JSON (optional)" };
    return h(
      "form.stack",
      { onsubmit, oninput },
      h("input", { ...name, "aria-label": "Signal", list: "awaited", autocomplete: "off" }),
      h(
        "datalist",
        { id: "awaited" },
        awaited.map((each) => h("option", { value: each })),
      ),
      drafted(
        `signal ${sessionId}`,
        h("textarea", { ...value, "aria-label": "The signal’s value" }),
      ),
      h("button", "Send signal"),
    );
  }

  return (snapshot) => {
    const { awaitedSignals, unreadSignals, state } = snapshot;
    const row = (name, note) => h("li", h("span.name", name), h("span.quiet", note));
    const rows = [
      ...awaitedSignals.map((name) => row(name, "awaited")),
      ...Object.entries(unreadSignals).map(([name, count]) => row(name, `${count} unread`)),
    ];
    const maySend = scope.client.may("client") && state !== "COMPLETED";
    return rows.length > 0 && card("Signals", h("ul.rows", rows), maySend && form(snapshot));
  };
}
