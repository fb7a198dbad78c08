// The stored sessions, a page at a time, in order of id.

import { h } from "../dom.js";
import { ago, number, words } from "../format.js";
import * as ui from "../widgets.js";

const POLL_MS = 2000;
const PAGE = 50;
const STATES = ["RUNNING", "WAITING_APPROVAL", "PAUSED", "FAILED", "IDLE", "DRAINING", "COMPLETED"];
const COLUMNS = {
  Session: (row) => ui.sessionLink(row.id),
  State: (row) => ui.badge(row.state),
  Agent: (row) => row.agent,
  Turns: (row) => number(row.turns),
  Queued: (row) => number(row.queued),
  Questions: (row) => number(row.pending),
  Version: (row) => row.appVersion ?? "",
  Changed: (row) => h("time", ago(row.updatedAt)),
};

export function sessions(scope) {
  let query = { prefix: "", state: "", archived: false, cursors: [] };
  let [rows, versions] = [null, {}];

  scope.poll(POLL_MS, async () => {
    const { prefix, state, archived, cursors } = query;
    const after = cursors.at(-1) ?? justBefore(prefix);
    const params = { after, state: state || null, archived, limit: PAGE + 1 };
    const page = await scope.client.call("session.list", params);
    rows = page.filter(({ id }) => id.startsWith(prefix));
    versions = await scope.client.call("appVersion.list", {});
  });

  function change(changes) {
    query = { ...query, cursors: [], ...changes };
    scope.refresh();
  }

  function pager() {
    const { cursors } = query;
    const previous = () => change({ cursors: cursors.slice(0, -1) });
    const next = () => change({ cursors: [...cursors, rows[PAGE - 1].id] });
    return h(
      "div.controls.pager",
      h("button", { disabled: !cursors.length, onclick: previous }, "Previous"),
      h("span.quiet", `Page ${cursors.length + 1}`),
      h("button", { disabled: rows.length <= PAGE, onclick: next }, "Next"),
    );
  }

  const states = { "": "Any state", ...Object.fromEntries(STATES.map((s) => [s, words(s)])) };
  return () => [
    ui.heading(
      "Sessions",
      ui.searchBox("Id starts with", (prefix) => change({ prefix })),
      ui.choice("State", states, { onchange: ({ target }) => change({ state: target.value }) }),
      ui.checkBox("Archived too", (archived) => change({ archived })),
    ),
    h(
      "section.card",
      rows?.length
        ? ui.table(rows.slice(0, PAGE), (row) => row.id, COLUMNS)
        : ui.empty(rows ? "No session matches." : "Loading…"),
    ),
    rows && pager(),
    Object.keys(versions).length > 0 && unfinished(versions),
  ];
}

function unfinished(versions) {
  const row = ([version, turns]) =>
    h("li", { key: version }, h("span", version || "No version"), h("span", number(turns)));
  return ui.card("Unfinished turns by version", h("ul.rows", Object.entries(versions).map(row)));
}

/** A listing starts after the id that it is given, and the prefix may itself be an id. */
function justBefore(prefix) {
  const points = [...prefix];
  const last = points.pop()?.codePointAt(0);
  if (!last) return points.join("");
  const before = last === 0xe000 ? 0xd7ff : last - 1; // Those in between are surrogates, not text.
  return points.join("") + String.fromCodePoint(before, 0x10ffff);
}
