// The box that sends a session an input.

import { h } from "../dom.js";
import { choice } from "../widgets.js";

const POLICIES = {
  queue: "Queue: run after what is waiting",
  steer: "Steer: the running turn may read it",
  interrupt: "Interrupt: cancel the running turn",
  coalesce: "Coalesce: merge with a waiting input",
  reject: "Reject: only if the session is idle",
};

export function composer(scope, sessionId) {
  // The same draft keeps its id, so sending it again after a lost answer cannot run it twice.
  let inputId = newId();
  let outcome = null;

  async function onsubmit(event) {
    event.preventDefault();
    const { message, policy } = event.target.elements;
    const params = { sessionId, content: message.value, policy: policy.value, inputId };
    try {
      if (new Blob([JSON.stringify(params)]).size > scope.client.welcome.frameMaxBytes - 100) {
        throw new Error("That is more than the host takes in one frame (frame_max_bytes).");
      }
      const receipt = await scope.client.call("session.sendMessage", params);
      outcome = describe(receipt);
      if (receipt.status !== "rejected" && inputId === params.inputId) {
        [message.value, inputId] = ["", newId()];
      }
    } catch (error) {
      outcome = { tone: "bad", text: error.message };
    }
    scope.redraw();
  }

  function onkeydown(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    event.target.form.requestSubmit();
  }

  const oninput = () => {
    inputId = newId();
  };
  const box = { name: "message", rows: 2, required: true, "aria-label": "Message" };
  const placeholder = "Send a message";
  return () =>
    h(
      "form.composer",
      { onsubmit },
      h("textarea", { ...box, placeholder, onkeydown, oninput }),
      h(
        "div.controls",
        choice("Policy", POLICIES, { name: "policy" }),
        h("output", { class: outcome?.tone }, outcome?.text),
        h("button.primary", "Send"),
      ),
    );
}

function describe({ status, position, reason, suggestion }) {
  if (status === "rejected") return { tone: "bad", text: `Rejected. ${reason} ${suggestion}` };
  return { tone: "good", text: position ? `${status}, position ${position}` : status };
}

export function newId() {
  return `console-${crypto.getRandomValues(new BigUint64Array(1))[0].toString(36)}`;
}
