// The tenants in order of name, with what waits in each.

import { h } from "../dom.js";
import { number } from "../format.js";
import { known } from "../reading.js";
import { checkBox, empty, heading, table, tenantAddress } from "../widgets.js";
import { Listing } from "./listing.js";

const POLL_MS = 3000;
const PAGE = 100;

const link = (text, { name }, view) => h("a.name", { href: tenantAddress(name, view) }, text);
const count = (field, view) => (row) => (row[field] ? link(number(row[field]), row, view) : "0");
const COLUMNS = {
  Tenant: (row) => link(row.name, row, "#/overview"),
  "Waiting for a person": count("pending", "#/inbox"),
  Failed: count("failed", "#/sessions?state=FAILED"),
  Paused: count("paused", "#/sessions?state=PAUSED"),
  Running: count("running", "#/sessions?state=RUNNING"),
  "Inputs queued": (row) => number(row.queued),
};

export function tenants(scope) {
  const listing = new Listing(scope, {
    milliseconds: POLL_MS,
    size: PAGE,
    cursorOf: ({ name }) => ({ after: name }),
    async load(page) {
      const waiting = Boolean(scope.query.waiting);
      return { rows: await scope.client.call("tenant.list", { ...page, waiting }) };
    },
  });

  function list({ rows }) {
    if (rows.length) return table(rows, (row) => row.name, COLUMNS);
    if (!listing.isFirstPage) return empty("This page is empty.");
    return empty(scope.query.waiting ? "Nothing waits in any tenant." : "No tenant has a session.");
  }

  const onlyWaiting = (checked) => listing.change({ waiting: checked ? "yes" : "" });
  return () => [
    heading("Tenants", checkBox("Only where something waits", onlyWaiting, scope.query.waiting)),
    h("section.card", known(listing.reading, list)),
    listing.pager(),
  ];
}
