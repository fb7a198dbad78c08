// The broker's decisions. They are in each session's log, so a search reads the logs in batches.

import { h } from "../dom.js";
import { clock, now, number, plural, words } from "../format.js";
import * as ui from "../widgets.js";

const READS_A_SEARCH = 500;
const ROWS_SHOWN = 500;
const PERIODS = { day: "Last day", hour: "Last hour", week: "Last week", ever: "All time" };
const SECONDS = { hour: 3600, day: 86400, week: 7 * 86400, ever: Infinity };
const DECISIONS = ["allow", "deny", "undecided", "login_required"];
const COLUMNS = {
  Time: (row) => h("time", clock(row.time)),
  Decision: (row) => ui.badge(row.payload.decision),
  Subject: (row) => row.payload.subject,
  Command: (row) => h("code", row.payload.command),
  Resource: (row) => row.payload.resource,
  Reason: (row) => row.payload.reason,
  Session: (row) => ui.sessionLink(row.sessionId),
};

export function audit(scope) {
  const view = { period: "day", decision: "", text: "" };
  let search;

  function begin() {
    const progress = { records: [], sessions: 0, busy: false, done: false };
    search = { ...progress, reads: read(scope.client, now() - SECONDS[view.period]) };
    advance(search);
  }

  async function advance(mine) {
    mine.busy = true;
    try {
      for (let n = 0; n < READS_A_SEARCH && !mine.done; n++) {
        if (mine !== search || scope.signal.aborted) return;
        const { value = {}, done } = await mine.reads.next();
        mine.records.push(...(value.records ?? []));
        mine.sessions += value.sessions ?? 0;
        mine.done = done;
        scope.redraw();
      }
    } catch (error) {
      mine.error = error.message;
    }
    mine.busy = false;
    scope.redraw();
  }

  function change(changes) {
    Object.assign(view, changes);
    if (changes.period) begin();
    scope.redraw();
  }

  function isWanted({ payload: { decision, subject, command, resource, reason } }) {
    const text = [subject, command, resource, reason].join("\n").toLowerCase();
    return (!view.decision || decision === view.decision) && text.includes(view.text.toLowerCase());
  }

  function footer(count) {
    const { busy, done, sessions, error } = search;
    const cut = count > ROWS_SHOWN ? `, the latest ${number(ROWS_SHOWN)} shown` : "";
    const extent = `${done ? "" : "the first "}${plural(sessions, "session")}`;
    const further = !(busy || done || error);
    return h(
      "div.controls.pager",
      error && h("span.notice.warn", error),
      h("span.quiet", `${plural(count, "record")} in ${extent}${cut}`),
      further && h("button.primary", { onclick: () => advance(search) }, "Search further"),
      !busy && h("button", { onclick: begin }, "Refresh"),
    );
  }

  const picker = (label, field, options) =>
    ui.choice(label, options, { onchange: ({ target }) => change({ [field]: target.value }) });
  const decisions = Object.fromEntries(DECISIONS.map((each) => [each, words(each)]));

  begin();
  return () => {
    const rows = search.records.filter(isWanted).sort((a, b) => b.time - a.time);
    const nothing = "No decisions found. The broker records one for each tool call.";
    return [
      ui.heading(
        "Audit",
        ui.searchBox("Filter records", (text) => change({ text })),
        picker("Decision", "decision", { "": "Any decision", ...decisions }),
        picker("Period", "period", PERIODS),
      ),
      h(
        "section.card",
        rows.length
          ? ui.table(rows.slice(0, ROWS_SHOWN), (row) => `${row.seq} ${row.sessionId}`, COLUMNS)
          : ui.empty(search.busy ? "Searching…" : nothing),
      ),
      footer(rows.length),
    ];
  };
}

/** Yields after each call to the host, with the `records` found and the `sessions` passed. */
async function* read(client, since) {
  for (let after = ""; ; ) {
    const page = await client.call("session.list", { after, archived: true });
    if (!page.length) return;
    const changed = page.filter(({ updatedAt }) => updatedAt >= since);
    yield { sessions: page.length - changed.length };
    for (const { id } of changed) yield* readLog(client, id, since);
    after = page.at(-1).id;
  }
}

async function* readLog(client, sessionId, since) {
  const unlessDeleted = (error) => (error.code === "NOT_FOUND" ? [] : Promise.reject(error));
  for (let fromSeq = 0; ; ) {
    const page = await client.call("session.events", { sessionId, fromSeq }).catch(unlessDeleted);
    if (!page.length) return yield { sessions: 1 };
    yield { records: page.filter(({ type, time }) => type === "broker.decided" && time >= since) };
    fromSeq = page.at(-1).seq;
  }
}
