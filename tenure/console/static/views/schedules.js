// The schedules, a page at a time, in order of name.

import { action } from "../actions.js";
import { h } from "../dom.js";
import { ago, asText, clip, clock, now, span } from "../format.js";
import * as ui from "../widgets.js";

const POLL_MS = 2000;
const PAGE = 50;

export function schedules(scope) {
  let [rows, cursors] = [null, []];

  scope.poll(POLL_MS, async () => {
    rows = await scope.client.call("schedule.list", { ...cursors.at(-1), limit: PAGE + 1 });
  });

  function turnTo(pages) {
    cursors = pages;
    scope.refresh();
  }

  function remove({ name }) {
    const call = { method: "schedule.remove", params: { name }, done: `Removed “${name}”.` };
    const ask = `Remove the schedule ${name}?`;
    return action(scope, { label: "Remove", style: "small", ask, ...call });
  }

  function pager() {
    const { name, sessionId } = rows[PAGE - 1] ?? {};
    const previous = () => turnTo(cursors.slice(0, -1));
    const next = () => turnTo([...cursors, { afterName: name, afterSession: sessionId }]);
    return h(
      "div.controls.pager",
      h("button", { disabled: !cursors.length, onclick: previous }, "Previous"),
      h("span.quiet", `Page ${cursors.length + 1}`),
      h("button", { disabled: rows.length <= PAGE, onclick: next }, "Next"),
    );
  }

  const mayRemove = scope.client.welcome.role !== "reader";
  const columns = {
    Name: (row) => row.name,
    Session: (row) => ui.sessionLink(row.sessionId),
    Input: (row) => clip(asText(row.content), 60),
    When: (row) => (row.cron ? `${row.cron} (${row.tz})` : `every ${period(row.every)}`),
    Next: (row) => h("time", { title: clock(row.nextAt) }, due(row.nextAt)),
    Last: (row) => (row.lastAt ? h("time", { title: clock(row.lastAt) }, ago(row.lastAt)) : "–"),
    Outcome: (row) => (row.lastOutcome ? ui.badge(row.lastOutcome) : "–"),
    ...(mayRemove && {
      Action: remove,
    }),
  };
  return () => [
    ui.heading("Schedules"),
    h(
      "section.card",
      rows?.length
        ? ui.table(rows.slice(0, PAGE), (row) => `${row.name} ${row.sessionId}`, columns)
        : ui.empty(rows ? "There are no schedules." : "Loading…"),
    ),
    rows && pager(),
  ];
}

const period = (seconds) => (seconds < 60 ? `${seconds}s` : span(seconds));

const due = (moment) => (moment > now() ? `in ${span(moment - now())}` : `due ${ago(moment)}`);
