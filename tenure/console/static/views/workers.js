// The app's code: the workers that run it, the versions that turns began on, and the held turns.

import { action } from "../actions.js";
import { h } from "../dom.js";
import { ago, bytes, number, plural, span } from "../format.js";
import { known } from "../reading.js";
import { workersOf } from "../vitals.js";
import {
  actorAddress,
  badge,
  card,
  empty,
  facts,
  heading,
  sessionLink,
  table,
} from "../widgets.js";
import { walk } from "./actors.js";
import { pausedSessions } from "./paused.js";

const POLL_MS = 2000;
const HELD_SHOWN = 50;
const WORKERS_SHOWN = 64;
/** A tenant may be called "workers" too. */
const POOL = /^(?:\/hosts\/(.+?))?(?<!\/sessions)\/workers$/s;
const WORKERS = {
  Host: (worker) => worker.host ?? "this one",
  Worker: ({ path }) => h("a.name", { href: actorAddress(path) }, path.split("/").at(-1)),
  Phase: ({ phase, blocked_seconds: blocked }) =>
    blocked >= 1 && phase !== "starting"
      ? h("span.badge.bad", `blocked for ${span(blocked)}`)
      : badge(phase),
  Version: (worker) => worker.version ?? "–",
  "Turns at work": (worker) => number(worker.turns),
  "Turns waiting": (worker) => number(worker.waiting_turns),
  Effects: (worker) => number(worker.effects),
  Memory: (worker) => bytes(worker.memory),
  "CPU time": (worker) => span(worker.cpu_seconds ?? 0),
  Process: (worker) => worker.pid ?? "–",
};
const HELD = {
  Session: (each) => sessionLink(each.id),
  "Began on": (each) => each.appVersion ?? "–",
  "What differs": (each) => each.held,
  Changed: (each) => h("time", ago(each.updatedAt)),
};

export function workers(scope, vitals) {
  const { client } = scope;
  const versions = scope.read(POLL_MS, () => client.call("appVersion.list"));
  const heldTurns = pausedSessions(scope, HELD_SHOWN, "HELD");
  const tree = scope.read(POLL_MS, () =>
    client.mayReadHost ? client.call("supervision.tree", { limit: WORKERS_SHOWN }) : null,
  );

  function reload({ app_version: version }) {
    return action(scope, {
      label: "Reload this host",
      method: "workers.reload",
      params: {},
      ask: `Switch this host from version ${version} to the code that is on its disk?`,
      done: (loaded) => `The workers run version ${loaded}.`,
    });
  }

  function allHosts() {
    if (!client.welcome.running) return empty("No host is running.");
    if (!client.mayReadHost) return empty("They need an operator's token for all tenants.");
    return known([vitals.host, tree], processes);
  }

  return () => {
    const { value: host } = vitals.host;
    return [
      heading("Workers and versions", workersOf(host) && reload(host)),
      card("Workers", allHosts()),
      card("Held turns", known(heldTurns, held)),
      card("Unfinished turns by version", known(versions, unfinished)),
    ];
  };
}

function processes({ app_version: version, agents }, root) {
  const nodes = root ? [...walk(root)] : [];
  const pools = nodes.filter(({ path, strategy }) => strategy && POOL.test(path));
  const rows = pools.flatMap(({ path: pool, children }) =>
    children.map(({ path, status, lastError, detail }) => {
      const host = pool.match(POOL)[1];
      return { phase: status, ...detail, path, host, lastError };
    }),
  );
  const silent = nodes.filter(({ status }) => status === "unreachable");
  const unlisted = [
    ...silent.map(({ path }) => `${path} does not answer.`),
    ...pools.flatMap(({ path, hidden }) => (hidden ? `${path} has ${hidden} more.` : [])),
  ];
  return [
    facts({ "this host's version": version, "its agents": agents.join(", ") }),
    rows.length > 0 && table(rows, ({ path }) => path, WORKERS),
    rows
      .filter(({ phase, lastError }) => lastError && phase !== "serving")
      .map(({ path, lastError }) => h("pre.bad", { tabindex: 0 }, `${path}: ${lastError}`)),
    unlisted.map((text) => h("p.notice.warn", text)),
    rows.length + unlisted.length === 0 && h("p.quiet", "No host has worker processes."),
  ];
}

function held(rows) {
  const all = h("a", { href: "#/sessions?state=HELD" }, "See all of them.");
  return [
    rows.length ? table(rows, (each) => each.id, HELD) : empty("No turn is held."),
    rows.length >= HELD_SHOWN && h("p.quiet", `These are the ${HELD_SHOWN} latest. `, all),
  ];
}

function unfinished(versions) {
  const rows = Object.entries(versions);
  const columns = {
    Version: ([name]) => name || "No version",
    Began: ([, n]) => plural(n, "turn"),
  };
  return rows.length ? table(rows, ([name]) => name, columns) : empty("No turn is unfinished.");
}
