// The broker's decisions in all of a tenant's sessions, and the changes to what it allows.

import { h } from "../dom.js";
import { asText, clock, plural, words } from "../format.js";
import { known } from "../reading.js";
import * as ui from "../widgets.js";
import { accessChanges } from "./changes.js";
import { Listing } from "./listing.js";

const POLL_MS = 5000;
const PAGE = 50;
const DECISIONS = ["allow", "deny", "undecided", "login_required"];
const COLUMNS = {
  Time: ({ time }) => h("time", clock(time)),
  Decision: ({ payload }) => ui.badge(payload.decision),
  Subject: ({ payload }) => payload.subject,
  Command: ({ payload }) => h("code", payload.command),
  Resource: ({ payload }) => payload.resource && asText(payload.resource),
  Stage: ({ payload }) => payload.stage,
  Reason: ({ payload }) => payload.reason,
  Session: ({ sessionId }) => ui.sessionLink(sessionId),
};

export function audit(scope) {
  const listing = new Listing(scope, {
    milliseconds: POLL_MS,
    size: PAGE,
    cursorOf: ({ time, sessionId, seq }) => ({
      afterTime: time,
      afterSession: sessionId,
      afterSeq: seq,
    }),
    async load(page) {
      const filter = { text: listing.text("text"), decision: listing.text("decision") };
      return {
        rows: await scope.client.call("audit.list", { ...filter, ...listing.times, ...page }),
      };
    },
  });

  const changes = accessChanges(scope, listing);

  function results({ rows, next }) {
    if (!rows.length) return ui.empty("No decision matches, in any session.");
    const isAll = listing.isFirstPage && !next;
    const part = `Decisions ${listing.range(rows.length)}${next ? ". There are older ones." : ""}`;
    return [
      h("p.total", { role: "status" }, isAll ? plural(rows.length, "decision") : part),
      ui.table(rows, (row) => `${row.seq} ${row.sessionId}`, COLUMNS),
    ];
  }

  const decisions = Object.fromEntries(DECISIONS.map((each) => [each, words(each)]));
  return () => [
    ui.heading("Audit"),
    h(
      "div.controls.filters",
      { role: "search" },
      listing.box("Subject, command, resource, reason, session or action id", "text"),
      listing.choice("Decision", "decision", { "": "Any decision", ...decisions }),
      listing.period("Period"),
    ),
    h("section.card", known(listing.reading, results)),
    listing.pager(),
    !listing.text("decision") && ui.card("Changes to extensions, grants and trust", changes()),
  ];
}
