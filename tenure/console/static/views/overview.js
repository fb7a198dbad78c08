// The start page: what in this tenant needs a person, and how the host is doing.

import { h } from "../dom.js";
import { ago } from "../format.js";
import { known } from "../reading.js";
import { badge, card, empty, figure, heading, sessionLink, stateOf, table } from "../widgets.js";
import { failures } from "./failures.js";
import { health } from "./health.js";
import { sharedLimits } from "./limits.js";
import { pausedSessions } from "./paused.js";

const POLL_MS = 3000;
const SHOWN = 5;
const QUESTIONS = {
  approval: { state: "approval", need: (name) => `Approval of “${name}”` },
  question: { state: "question", need: () => "An answer to a question" },
  confirmation: { state: "uncertain effect", need: (name) => `Whether “${name}” took place` },
};
const COLUMNS = {
  Session: (row) => sessionLink(row.id),
  What: (row) => badge(row.state),
  "Waits for": (row) => h("div.brief", row.need),
  Since: (row) => h("time", ago(row.since)),
};

export function overview(scope, vitals) {
  const { client } = scope;
  const totals = scope.read(POLL_MS, () => client.call("tenant.totals"));
  const stored = scope.read(POLL_MS, () => client.call("session.count"), { isCostly: true });
  const paused = pausedSessions(scope, SHOWN);
  const failed = scope.read(POLL_MS, () =>
    client.call("session.list", { state: "FAILED", order: "recent", limit: SHOWN }),
  );
  const effects = scope.read(POLL_MS, () =>
    client.call("pending.list", { kind: "confirmation", limit: SHOWN }),
  );
  const errorOf = failures(scope);
  const needs = (...lists) => attention(errorOf, ...lists);
  const limits = sharedLimits(scope);

  return () => [
    heading("Overview", h("span.quiet", `Tenant ${client.welcome.tenant}`)),
    h("section.card.figures", { "aria-label": "Totals" }, known([stored, totals], figures)),
    card("Needs attention", known([vitals.questions, effects, paused, failed], needs)),
    health(client, vitals),
    limits(),
  ];
}

function figures(sessions, { running, paused, failed, queued, pending }) {
  const inState = (state) => `#/sessions?state=${state}`;
  return [
    figure("Sessions", sessions, "stored, and not archived", "#/sessions"),
    figure("Waiting for a person", pending, "approvals, questions and effects", "#/inbox"),
    figure("Failed", failed, "sessions that await a retry", inState("FAILED")),
    figure("Paused", paused, "sessions, held ones too", inState("PAUSED")),
    figure("Running", running, "sessions with a turn under way", inState("RUNNING")),
    figure("Queued", queued, "inputs that wait for a turn"),
  ];
}

function attention(errorOf, open, effects, paused, failed) {
  const questions = open.filter(({ kind }) => kind !== "confirmation").slice(0, SHOWN);
  const asked = [...effects, ...questions].map(({ id, sessionId, kind, name, requestedAt }) => {
    const { state, need } = QUESTIONS[kind];
    return {
      key: `${id} ${sessionId}`,
      id: sessionId,
      state,
      need: need(name),
      since: requestedAt,
    };
  });
  const stopped = ({ id, updatedAt }, state, need) => ({
    key: id,
    id,
    state,
    need,
    since: updatedAt,
  });
  const rows = [
    ...asked,
    ...paused.map((each) => stopped(each, stateOf(each), each.waitingFor)),
    ...failed.map((each) => stopped(each, each.state, ["A retry or a new input", errorOf(each)])),
  ].sort((a, b) => a.since - b.since);
  if (!rows.length) return empty("Nothing needs a person.");
  const isCut = [questions, effects, paused, failed].some(({ length }) => length >= SHOWN);
  const rest = [
    `These are at most ${SHOWN} each of approvals and questions, uncertain effects, `,
    "paused sessions and failed ones. The figures above lead to all of them.",
  ];
  return [table(rows, (row) => row.key, COLUMNS), isCut && h("p.quiet", rest)];
}
