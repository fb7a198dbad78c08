// Finds stored sessions, a page at a time, and retries those that have failed.

import { sessionOf } from "../actions.js";
import { h, prose } from "../dom.js";
import { ago, clock, number, parseExactly, plural } from "../format.js";
import { known } from "../reading.js";
import * as ui from "../widgets.js";
import { Selection, bulk } from "./bulk.js";
import { failures, retryOutcome } from "./failures.js";
import { Listing } from "./listing.js";

const POLL_MS = 2000;
const PAGE = 50;
const RETRIES_MAX = 1000;
const STATES = [
  "RUNNING",
  "WAITING_APPROVAL",
  "PAUSED",
  "HELD",
  "FAILED",
  "IDLE",
  "DRAINING",
  "COMPLETED",
];
const OUTCOMES = {
  "": "Any outcome",
  failed: "Had a turn that failed",
  cancelled: "Had a turn that was cancelled",
  succeeded: "Had a turn that succeeded",
};
const METADATA_HINT = ' For a number or several keys, write metadata as {"order": 3, "a": "b"}.';
const ORDERS = { "": "Latest change first", id: "In order of id" };

export function sessions(scope) {
  const { client } = scope;
  const selection = new Selection(scope, (row) => `${row.createdAt} ${row.turns} ${row.id}`);
  const order = () => scope.query.order || "recent";
  const errorOf = failures(scope);
  let preview = null;

  function named(row) {
    const title = row.title && h("p.quiet", prose(row.title));
    return h("div", ui.sessionLink(row.id), title, hasFailed(row) && errorOf(row));
  }

  const listing = new Listing(scope, {
    milliseconds: POLL_MS,
    size: PAGE,
    cursorOf: ({ id, updatedAt }) => ({ after: id, afterUpdatedAt: updatedAt }),
    onChange: () => selection.clear(),
    async load(page) {
      const filter = filters();
      const mayHaveFailed = [null, "FAILED"].includes(filter.state);
      const [rows, total, failed] = await Promise.all([
        client.call("session.list", { ...filter, ...page, order: order() }),
        client.call("session.count", filter),
        mayHaveFailed ? client.call("session.count", { ...filter, state: "FAILED" }) : 0,
      ]);
      return { rows, total, failed };
    },
  });

  function filters() {
    const fields = ["text", "state", "outcome", "agent"];
    return {
      ...Object.fromEntries(fields.map((field) => [field, listing.text(field)])),
      ...listing.times,
      prefix: listing.text("prefix") ?? "",
      metadata: metadataIn(listing.text("metadata")),
      archived: Boolean(scope.query.archived),
    };
  }

  function offerRetry(rows) {
    const entry = (row) => ({
      params: { ...sessionOf({ ...row, sessionId: row.id }), turn: row.turns },
      about: () => [named(row), h("p.quiet", `Turn ${row.turns} of agent “${row.agent}”`)],
    });
    preview = bulk(scope, {
      label: `Retry ${plural(rows.length, "session")}`,
      note: "Each of these turns runs again. What it had finished is not done a second time.",
      entries: rows.map(entry),
      method: "session.retry",
      outcome: (receipt, { turn }) => retryOutcome(receipt, turn),
      close() {
        preview = null;
        listing.change({ pages: scope.query.pages }, true);
      },
    });
  }

  async function offerAll() {
    const wanted = { ...filters(), state: "FAILED", order: order(), limit: RETRIES_MAX };
    offerRetry(await client.call("session.list", wanted));
  }

  function retries(rows, failed) {
    const ticked = selection.among(rows.filter(hasFailed));
    const all = failed > RETRIES_MAX ? `the first ${number(RETRIES_MAX)}` : `all ${number(failed)}`;
    const onclick = () =>
      ticked.length ? offerRetry(ticked) : scope.once("list failed", offerAll);
    const which = ticked.length ? `the ${number(ticked.length)} ticked` : `${all} failed`;
    return h("button.small", { onclick }, `Retry ${which}…`);
  }

  function results({ rows, total, failed }) {
    const mayRetry = client.may("client");
    const tick = (row) => mayRetry && hasFailed(row) && selection.box(`Tick ${row.id}`, [row]);
    const columns = { Session: (row) => h("div.ticked", tick(row), named(row)), ...COLUMNS };
    const shown = rows.length > 0 && rows.length < total ? `${listing.range(rows.length)} of ` : "";
    const hint = listing.text("metadata")?.includes("=") ? METADATA_HINT : "";
    const nothing = total ? "This page is empty now." : `No session matches.${hint}`;
    return [
      h(
        "header",
        h("p.total", { role: "status" }, shown, plural(total, "session")),
        mayRetry && failed > 0 && retries(rows, failed),
      ),
      rows.length ? ui.table(rows, (row) => row.id, columns) : ui.empty(nothing),
    ];
  }

  const labels = STATES.map((state) => [state, ui.stateWords(state)]);
  const states = { "": "Any state", ...Object.fromEntries(labels) };
  const archivedToo = (checked) => listing.change({ archived: checked ? "yes" : "" });
  const list = () => [
    h(
      "div.controls.filters",
      { role: "search" },
      listing.box("Words that were said, or are in the title or id", "text"),
      listing.box("Id starts with", "prefix"),
      listing.box("Agent", "agent"),
      listing.box("Metadata: key=text", "metadata"),
      listing.choice("State", "state", states),
      listing.choice("Outcome", "outcome", OUTCOMES),
      listing.period(scope.query.outcome ? "When that turn ended" : "When it last changed"),
      listing.choice("Order", "order", ORDERS),
      ui.checkBox("Archived too", archivedToo, scope.query.archived),
    ),
    h("section.card", { key: "results" }, known(listing.reading, results)),
    listing.pager(),
  ];
  return () => [ui.heading("Sessions"), preview ? preview() : list()];
}

const COLUMNS = {
  State: (row) => ui.badge(ui.stateOf(row)),
  Agent: (row) => row.agent,
  Turns: (row) => number(row.turns),
  Queued: (row) => number(row.queued),
  Questions: (row) => number(row.pending),
  Version: (row) => row.appVersion,
  Created: (row) => h("time", clock(row.createdAt)),
  Changed: (row) => h("time", { title: clock(row.updatedAt) }, ago(row.updatedAt)),
};

const hasFailed = ({ state }) => state === "FAILED";

/** Reads `KEY=TEXT`, or a JSON object for several keys and for values that are not text. */
function metadataIn(text) {
  if (text === null) return null;
  const [, key, value] = text.match(/^([^{=][^=]*)=(.*)$/s) ?? [];
  try {
    const pairs = key ? { [key.trim()]: value.trim() } : parseExactly(text);
    if (pairs.constructor === Object) return pairs;
  } catch {
    // It is refused below, as JSON that is no object is.
  }
  throw new Error('Write the metadata as user=ann, or as {"user": 7}.');
}
