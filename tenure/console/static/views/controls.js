// The buttons that move a session on. Each keeps its place, and is off while it could do nothing.

import { action, sessionOf } from "../actions.js";
import { killButton, watchActor } from "./actor.js";
import { retryOutcome } from "./failures.js";

/** Gives the function that draws them. `latest` is the reading of the session's snapshot. */
export function controls(scope, sessionId, latest) {
  const { client } = scope;
  const path = `/sessions/${client.welcome.tenant}/${sessionId}`;
  const isOperator = client.may("operator");
  const actor = watchActor(scope, () => isOperator && path, { owner: true });

  function button(label, method, isOn, done, named = {}) {
    const params = { ...sessionOf(latest.value), ...named };
    return action(scope, { label, method, params, done, disabled: !isOn });
  }

  return () => {
    const { state, running, held, resumeAt, turns: turn } = latest.value ?? {};
    if (!state || !client.may("client") || state === "COMPLETED") return [];
    const retried = (receipt) => retryOutcome(receipt, turn);
    const stopped = (was) =>
      was ? `Turn ${turn} was told to stop.` : { text: `Turn ${turn} had ended.`, tone: "warn" };
    const isPaused = state === "PAUSED";
    const thisPause = isPaused ? sessionOf(latest.value, "updatedAt") : {};
    const mayPause = !isPaused && state !== "DRAINING";
    return [
      held && isOperator && button("Fail", "session.fail", true, "The turn has failed.", { turn }),
      resumeAt && button("Keep paused", "session.pause", true, "It stays paused."),
      button("Retry", "session.retry", state === "FAILED", retried, { turn }),
      button("Pause", "session.pause", mayPause, "Paused."),
      button("Resume", "session.resumeRun", isPaused, "Resumed.", thisPause),
      button("Interrupt", "session.interrupt", running.length > 0, stopped, { turn }),
      isOperator && killButton(scope, actor.value ?? { path }),
    ];
  };
}
