// The app's code: the workers that run it, the versions that turns began on, and the held turns.

import { action } from "../actions.js";
import { h } from "../dom.js";
import { ago, bytes, number, plural, span } from "../format.js";
import { known } from "../reading.js";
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
import { pausedSessions } from "./paused.js";

const POLL_MS = 2000;
const PAUSED_READ = 50;
const WORKERS = {
  Worker: ({ name }) => h("a.name", { href: actorAddress(`/workers/${name}`) }, name),
  Phase: ({ phase, blocked_seconds: blocked }) =>
    blocked ? h("span.badge.bad", `blocked for ${span(blocked)}`) : badge(phase),
  Version: (worker) => worker.version ?? "–",
  "Turns at work": (worker) => number(worker.turns),
  "Turns waiting": (worker) => number(worker.waiting_turns),
  Effects: (worker) => number(worker.effects),
  Memory: (worker) => bytes(worker.memory),
  "CPU time": (worker) => span(worker.cpu_seconds),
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
  const paused = pausedSessions(scope, PAUSED_READ);

  function reload({ app_version: version }) {
    return action(scope, {
      label: "Reload",
      method: "workers.reload",
      params: {},
      ask: `Switch this host from version ${version} to the code that is on its disk?`,
      done: (loaded) => `The workers run version ${loaded}.`,
    });
  }

  function thisHost() {
    if (!client.welcome.running) return empty("No host is running.");
    if (!client.mayReadHost) return empty("They need an operator's token for all tenants.");
    return known(vitals.host, processes);
  }

  return () => {
    const { value: host } = vitals.host;
    return [
      heading("Workers and versions", host?.workers.length > 0 && reload(host)),
      card("This host's workers", thisHost()),
      card("Held turns", known(paused, held)),
      card("Unfinished turns by version", known(versions, unfinished)),
    ];
  };
}

function processes({ app_version: version, agents, workers: all }) {
  return [
    facts({ "app version": version, agents: agents.join(", ") }),
    all.length
      ? table(all, ({ name, pid }) => `${name} ${pid}`, WORKERS)
      : h("p.quiet", "This host has no worker processes."),
  ];
}

function held(paused) {
  const rows = paused.filter((each) => each.held);
  const isCut = paused.length >= PAUSED_READ;
  const extent = `Only the ${PAUSED_READ} paused sessions that changed last were looked at. `;
  return [
    rows.length ? table(rows, (each) => each.id, HELD) : !isCut && empty("No turn is held."),
    isCut && h("p.quiet", extent, h("a", { href: "#/sessions?state=PAUSED" }, "See all of them.")),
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
