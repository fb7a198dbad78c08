// The box that sends a session an input.

import { sessionOf } from "../actions.js";
import { h } from "../dom.js";
import { discardDraft, draftOf, drafted, setDraft } from "../drafts.js";
import { clock, now } from "../format.js";
import { choice } from "../widgets.js";

const POLICIES = {
  queue: "Queue: run after what is waiting",
  steer: "Steer: the running turn may read it",
  interrupt: "Interrupt: cancel the running turn",
  coalesce: "Coalesce: merge with a waiting input",
  reject: "Reject: only if the session is idle",
};

/** Gives the function that draws it, from the session's snapshot. */
export function composer(scope, sessionId) {
  // The same draft keeps its id, so sending it again after a lost answer cannot run it twice.
  const [textKey, idKey] = ["message", "input id"].map((name) => `${name} ${sessionId}`);
  const oninput = () => setDraft(idKey, newId());
  let [receipt, problem] = [null, null];

  function submit(event, snapshot) {
    event.preventDefault();
    const { message, policy } = event.target.elements;
    const isForTurn = ["steer", "interrupt"].includes(policy.value);
    const session = isForTurn ? sessionOf(snapshot, "turns") : sessionOf(snapshot);
    if (!draftOf(idKey)) oninput();
    const inputId = draftOf(idKey);
    scope.once(`send ${inputId}`, async () => {
      try {
        receipt = await send({ ...session, content: message.value, policy: policy.value, inputId });
        problem = null;
        if (draftOf(idKey) !== inputId) return;
        discardDraft(message);
        setDraft(idKey, null);
      } catch (error) {
        problem = `${error.message} (${clock(now())})`;
      }
    });
  }

  async function send(params) {
    if (!params.content.trim()) throw new Error("There is nothing to send.");
    if (new Blob([JSON.stringify(params)]).size > scope.client.welcome.frameMaxBytes - 100) {
      throw new Error("That is more than the host takes in one frame (frame_max_bytes).");
    }
    const answer = await scope.client.call("session.sendMessage", params);
    if (answer.status !== "rejected") return answer;
    throw new Error(`Rejected. ${answer.reason} ${answer.suggestion}`);
  }

  function onkeydown(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    event.target.form.requestSubmit();
  }

  const box = { name: "message", rows: 2, required: true, dir: "auto", "aria-label": "Message" };
  const placeholder = "Send a message";
  return (snapshot) =>
    h(
      "form.composer",
      { onsubmit: (event) => submit(event, snapshot) },
      drafted(textKey, h("textarea", { ...box, placeholder, onkeydown, oninput })),
      h(
        "div.controls",
        choice("Policy", POLICIES, { name: "policy" }),
        h("output", { class: problem ? "bad" : "good" }, problem ?? whereIs(receipt, snapshot)),
        h("button.primary", "Send"),
      ),
    );
}

function whereIs(receipt, { queue, running }) {
  if (!receipt) return null;
  if (queue.includes(receipt.inputId)) {
    return `Sent. It is number ${queue.indexOf(receipt.inputId) + 1} in the queue.`;
  }
  return running.includes(receipt.inputId) ? "Sent. The turn has it." : "Sent.";
}

export function newId() {
  return `console-${crypto.getRandomValues(new BigUint64Array(1))[0].toString(36)}`;
}
