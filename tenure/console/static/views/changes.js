// The access log: the changes to extensions, grants and trust, which hold for every tenant.

import { h } from "../dom.js";
import { clock, number, plural } from "../format.js";
import { known } from "../reading.js";
import { empty, table } from "../widgets.js";
import { folded } from "./message.js";

const POLL_MS = 5000;
const SHOWN = 50;
const COLUMNS = {
  Time: ({ time }) => h("time", clock(time)),
  By: (entry) => entry.by,
  Change: (entry) => entry.change,
  Of: (entry) => h("code", entry.name),
  Detail: (entry) => entry.detail,
};

/** Gives the function that draws those which fit the words and the period of `listing`. */
export function accessChanges(scope, listing) {
  const { client } = scope;
  const entries = [];
  // Nothing is ever taken out of this log, so only its new end is asked for.
  const log = scope.read(POLL_MS, async () => {
    while (client.mayReadHost) {
      const page = await client.call("audit.changes", { offset: entries.length });
      if (!page.length) break;
      entries.push(...page.map((entry, at) => ({ ...entry, place: entries.length + at })));
    }
    return entries;
  });

  function isWanted({ time, by, change, name, detail }) {
    const { since, until } = listing.times;
    const text = folded([by, change, name, detail].join(" "));
    const words = folded(listing.text("text") ?? "").split(/\s+/);
    const isInTime = time >= (since ?? 0) && time < (until ?? Infinity);
    return isInTime && words.every((word) => text.includes(word));
  }

  function list(all) {
    const rows = all.filter(isWanted).reverse();
    if (!rows.length) return empty("No change matches.");
    const part = rows.length > SHOWN && `The latest ${number(SHOWN)} of `;
    return [
      h("p.total", part, plural(rows.length, "change")),
      table(rows.slice(0, SHOWN), (row) => row.place, COLUMNS),
    ];
  }

  const need = "They need a running host, and an operator's token for all tenants.";
  return () => (client.mayReadHost ? known(log, list) : h("p.quiet", need));
}
