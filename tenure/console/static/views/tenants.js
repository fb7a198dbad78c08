// The tenants in order of name, with what waits in each.

import { h } from "../dom.js";
import { number, plural } from "../format.js";
import { known } from "../reading.js";
import { checkBox, empty, heading, pager, table, tenantAddress } from "../widgets.js";

const POLL_MS = 3000;
const PAGE = 100;

const link = (text, { name }, view) => h("a.name", { href: tenantAddress(name, view) }, text);
const count = (field, view) => (row) => (row[field] ? link(number(row[field]), row, view) : "0");
const COLUMNS = {
  Tenant: (row) => link(row.name, row, "#/overview"),
  Stored: (row) => link(plural(row.sessions, "session"), row, "#/sessions"),
  "Waiting for a person": count("pending", "#/inbox"),
  Failed: count("failed", "#/sessions?state=FAILED"),
  Paused: count("paused", "#/sessions?state=PAUSED"),
  Running: count("running", "#/sessions?state=RUNNING"),
  "Inputs queued": (row) => number(row.queued),
};

export function tenants(scope) {
  const page = scope.read(POLL_MS, () => {
    const { after = "", waiting } = scope.query;
    return scope.client.call("tenant.list", { after, waiting: Boolean(waiting), limit: PAGE + 1 });
  });

  function change(changes) {
    scope.setQuery({ after: "", ...changes }, { push: true });
    page.restart();
  }

  function list(rows) {
    if (rows.length) return table(rows.slice(0, PAGE), (row) => row.name, COLUMNS);
    return empty(scope.query.waiting ? "Nothing waits in any tenant." : "No tenant has a session.");
  }

  const onlyWaiting = (checked) => change({ waiting: checked ? "yes" : "" });
  return () => [
    heading("Tenants", checkBox("Only where something waits", onlyWaiting, scope.query.waiting)),
    h("section.card", known(page, list)),
    pager({
      first: scope.query.after && (() => change({})),
      next: page.value?.length > PAGE && (() => change({ after: page.value[PAGE - 1].name })),
    }),
  ];
}
