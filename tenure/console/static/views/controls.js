// The buttons that move a session on. Each keeps its place, and is off while it could do nothing.

import { action } from "../actions.js";

export function controls(scope, { sessionId, state, running, held, resumeAt }) {
  const { client } = scope;
  if (!client.may("client") || state === "COMPLETED") return [];
  const button = (label, method, done, isOffered, named = {}) =>
    action(scope, { label, method, params: { sessionId, ...named }, done, disabled: !isOffered });
  const path = `/sessions/${client.welcome.tenant}/${sessionId}`;
  const kill = { method: "supervision.kill", params: { path }, done: `Killed ${path}.` };
  const isOperator = client.may("operator");
  return [
    held && isOperator && button("Fail", "session.fail", "The held turn has failed.", true),
    resumeAt && button("Keep paused", "session.pause", "It stays paused until it is resumed.", true),
    button("Retry", "session.retry", "The turn runs again.", state === "FAILED"),
    button("Pause", "session.pause", "Paused.", state !== "PAUSED" && state !== "DRAINING"),
    button("Resume", "session.resumeRun", "Resumed.", state === "PAUSED"),
    button("Interrupt", "session.interrupt", "Interrupted.", running.length > 0),
    isOperator &&
      action(scope, { label: "Kill", style: "danger", ...kill, disabled: state !== "RUNNING" }),
  ];
}
