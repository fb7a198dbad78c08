// The shared limits: how much of each is in use, and the calls that have waited longest.

import { h } from "../dom.js";
import { duration, number } from "../format.js";
import { known } from "../reading.js";
import { card, sessionAddress, sessionLink, table, tenantAddress } from "../widgets.js";

const POLL_MS = 2000;
const WAITERS_SHOWN = 10;

/** Gives the function that draws them. It draws nothing if no limit is set. */
export function sharedLimits(scope) {
  const { client } = scope;
  const { allTenants, tenant } = client.welcome;
  const limits = scope.read(POLL_MS, () => (allTenants ? client.call("limits.list") : []));
  const cards = (all) =>
    all.length > 0 && h("div.columns", { key: "limits" }, uses(all), waiters(all, tenant));
  return () => limits.value?.length !== 0 && known(limits, cards);
}

function uses(limits) {
  const outOf = (count, most) => (most ? `${number(count)} of ${number(most)}` : number(count));
  const columns = {
    Limit: (use) => h("b", use.name),
    "In use": (use) => outOf(use.inUse, use.concurrency),
    "Last minute": (use) => (use.perMinute ? outOf(use.lastMinute, use.perMinute) : "–"),
    Waiting: (use) => number(use.waiting),
    "Retry-After": (use) => (use.heldFor ? duration(use.heldFor) : "–"),
  };
  return card(
    "Shared limits",
    table(limits, (use) => use.name, columns),
  );
}

function waiters(limits, tenant) {
  const rows = limits
    .flatMap(({ name, waiters }) => waiters.map((each, at) => ({ ...each, name, at })))
    .sort((a, b) => b.seconds - a.seconds)
    .slice(0, WAITERS_SHOWN);
  const columns = {
    Session: (row) => (row.tenant === tenant ? sessionLink(row.sessionId) : linkAcross(row)),
    Limit: (row) => row.name,
    Priority: (row) => String(row.priority),
    Waited: (row) => duration(row.seconds),
  };
  const title = "Waiting for a limit";
  if (!rows.length) return card(title, h("p.empty", "No call is waiting."));
  return card(
    title,
    table(rows, (row) => `${row.name} ${row.at}`, columns),
  );
}

function linkAcross({ tenant, sessionId }) {
  const href = tenantAddress(tenant, sessionAddress(sessionId));
  return h("a.name", { href }, `${tenant} / ${sessionId}`);
}
