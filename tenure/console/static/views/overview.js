// The start page: what needs a person, and how the host is doing.

import { h } from "../dom.js";
import { ago, duration, number, plural, span, words } from "../format.js";
import { sum } from "../vitals.js";
import { badge, card, empty, facts, heading, sessionLink, table } from "../widgets.js";
import { chart } from "./chart.js";
import { sharedLimits } from "./limits.js";

const POLL_MS = 3000;
const SHOWN = 6;
const WAITS_FOR = { FAILED: "A retry or a new input", PAUSED: "A resume or a top-up" };
const CHARTS = [
  {
    title: "Turns a second",
    format: number,
    series: [
      { field: "succeeded", label: "succeeded", tone: "good" },
      { field: "failed", label: "failed", tone: "bad" },
    ],
  },
  {
    title: "Turn latency",
    format: duration,
    series: [
      { field: "p95", label: "p95", tone: "info" },
      { field: "p50", label: "p50", tone: "good" },
    ],
  },
  {
    title: "Queues",
    format: number,
    series: [
      { field: "running", label: "running", tone: "good" },
      { field: "queued", label: "queued", tone: "warn" },
    ],
  },
  {
    title: "Restarts",
    format: number,
    bars: true,
    series: [{ field: "restarts", label: "just now", tone: "bad" }],
  },
];

export function overview(scope, vitals) {
  let blocked = [];
  const limits = sharedLimits(scope);

  scope.poll(POLL_MS, async () => {
    const list = (state) => scope.client.call("session.list", { state, limit: SHOWN });
    blocked = (await Promise.all(Object.keys(WAITS_FOR).map(list))).flat();
  });

  return () => {
    const { host, samples, questions } = vitals;
    const needs = attention(questions ?? [], blocked);
    if (!host) {
      const allowed = scope.client.may("operator") && scope.client.welcome.allTenants;
      const why = "The host's charts and health need an operator's token for all tenants.";
      return [heading("Overview"), needs, limits(), !allowed && empty(why)];
    }
    const about = `Tenure ${host.version} · up ${span(host.uptime)}`;
    const charts = CHARTS.map((each) => chart(each, samples));
    return [
      heading("Overview", h("span.quiet", about), badge(host.state)),
      figures(host),
      h("div.charts", charts),
      limits(),
      h("div.columns", needs, h("div.stack", capabilities(host), recovery(host.recovery))),
    ];
  };
}

function figures({ queues, store, counters }) {
  const figure = (label, value, note) =>
    h("div.figure", h("span.quiet", label), h("b", number(value)), h("small.quiet", note));
  const stored = store.sessions && sum(Object.values(store.sessions));
  return h(
    "div.card.figures",
    figure("Turns running", queues.turns_running, `of ${number(queues.max_active)} slots`),
    figure("Sessions", stored, `${number(queues.sessions_in_memory)} in memory`),
    figure("Waiting for a person", store.pending, "approvals, questions and effects"),
    figure("Restarts", sum(Object.values(counters.restarts)), "since the host started"),
  );
}

function attention(questions, blocked) {
  const asked = questions.slice(0, SHOWN).map(({ id, sessionId, kind, name, requestedAt }) => ({
    key: id,
    id: sessionId,
    state: "WAITING_APPROVAL",
    need: {
      approval: `Approval of “${name}”`,
      question: "An answer to a question",
      confirmation: `Whether “${name}” took place`,
    }[kind],
    since: requestedAt,
  }));
  const stopped = blocked.map(({ id, state, updatedAt }) => ({
    key: id,
    id,
    state,
    need: WAITS_FOR[state],
    since: updatedAt,
  }));
  const rows = [...asked, ...stopped].sort((a, b) => a.since - b.since);
  const columns = {
    Session: (row) => sessionLink(row.id),
    State: (row) => badge(row.state),
    "Waits for": (row) => row.need,
    Since: (row) => h("time", ago(row.since)),
  };
  return card(
    "Needs attention",
    rows.length ? table(rows, (row) => row.key, columns) : empty("Nothing needs a person."),
    rows.length >= SHOWN && h("p.quiet", "The inbox and the session list have any others."),
  );
}

function capabilities(host) {
  const row = ({ name, up, cause, since, features }) =>
    h(
      "li",
      h("b", name),
      h("span.quiet", up ? features.join(", ") : `${cause} (${ago(since)})`),
      badge(up ? "up" : "down"),
    );
  return card("Capabilities", h("ul.rows", host.capabilities.map(row)));
}

function recovery({ at, seconds, sessions, classes }) {
  if (!at) return card("Last recovery", empty("None has finished yet."));
  const found = Object.entries(classes).map(([name, count]) => [words(name), count]);
  const took = seconds ? ` in ${duration(seconds)}` : "";
  return card(
    "Last recovery",
    h("p", `${plural(sessions, "session")} taken up${took}, ${ago(at)}.`),
    facts(Object.fromEntries(found.filter(([, count]) => count))),
  );
}
