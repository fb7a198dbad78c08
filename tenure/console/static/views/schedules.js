// The schedules, a page at a time, in order of name.

import { action } from "../actions.js";
import { h } from "../dom.js";
import { ago, asText, clip, clock, json, now, span } from "../format.js";
import { Places } from "../pointer.js";
import { known } from "../reading.js";
import { badge, empty, heading, sessionLink, table } from "../widgets.js";
import { Listing } from "./listing.js";

const POLL_MS = 2000;
const PAGE = 50;

const keyOf = ({ name, sessionId }) => json([name, sessionId]);
const moment = (at, text) => h("time", { title: clock(at) }, text);

export function schedules(scope) {
  const places = new Places(keyOf);
  const listing = new Listing(scope, {
    milliseconds: POLL_MS,
    size: PAGE,
    cursorOf: ({ name, sessionId }) => ({ afterName: name, afterSession: sessionId }),
    holdsStill: false,
    onChange: () => places.clear(),
    load: async (page) => ({ rows: await scope.client.call("schedule.list", page) }),
  });

  function remove({ name, gone, sessionId: session, content, cron, every, tz }) {
    return action(scope, {
      label: "Remove",
      style: "small",
      method: "schedule.remove",
      params: { name, ifSchedule: { session, content, cron, every, tz } },
      ask: `Remove the schedule ${name}?`,
      done: (was) => (was ? `Removed “${name}”.` : { text: "It was gone already.", tone: "warn" }),
      disabled: gone,
    });
  }

  const columns = {
    Name: (row) => row.name,
    Session: (row) => sessionLink(row.sessionId),
    Input: (row) => clip(asText(row.content), 60),
    When: (row) => (row.cron ? `${row.cron} (${row.tz})` : `every ${period(row.every)}`),
    Next: (row) => (row.gone ? "removed" : moment(row.nextAt, due(row.nextAt))),
    Last: (row) => (row.lastAt ? moment(row.lastAt, ago(row.lastAt)) : "–"),
    Outcome: (row) => (row.lastOutcome ? badge(row.lastOutcome) : "–"),
    ...(scope.client.may("client") && { Action: remove }),
  };

  function list(page) {
    const rows = places.of(page.rows).map(({ item, gone }) => ({ ...item, gone }));
    if (rows.length) return table(rows, keyOf, columns);
    return empty(listing.isFirstPage ? "There are no schedules." : "This page is empty.");
  }

  return () => [
    heading("Schedules"),
    h("section.card", known(listing.reading, list)),
    listing.pager(),
  ];
}

const period = (seconds) => (seconds < 60 ? `${seconds}s` : span(seconds));

const due = (at) => (at > now() ? `in ${span(at - now())}` : `due ${ago(at)}`);
