// How the host that the page is connected to is doing, over all of its tenants.

import { h } from "../dom.js";
import { ago, duration, number, plural, span } from "../format.js";
import { known } from "../reading.js";
import { sum } from "../vitals.js";
import { badge, card, empty, figure } from "../widgets.js";
import { chart } from "./chart.js";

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
    title: "Work in hand",
    format: number,
    series: [
      { field: "running", label: "turns", tone: "good" },
      { field: "queued", label: "inputs queued", tone: "warn" },
    ],
  },
  {
    title: "Restarts",
    format: number,
    bars: true,
    series: [{ field: "restarts", label: "just now", tone: "bad" }],
  },
];
/** What became of the calls that the turns had on record, by their class. */
const CALLS = {
  reused: "had finished, so the result is reused",
  replayable: "can safely run again",
  reconciled: "will be looked up by the agent",
  needs_confirmation: "may have taken place, so a person is asked",
  running: "had not stopped running",
};

export function health(client, { host: reading, samples }) {
  if (!client.welcome.running) return null;
  if (!client.mayReadHost) {
    return empty("The host's charts and health need an operator's token for all tenants.");
  }
  const charts = CHARTS.map((each) => chart(each, samples, reading.state === "current"));
  const parts = (host) => [
    figures(host),
    h("div.charts", charts),
    h("div.columns", capabilities(host), recovery(host.recovery)),
  ];
  const { value: host, state } = reading;
  const about = state === "current" && [
    h("span.quiet", `Tenure ${host.version} · up ${span(host.uptime)}`),
    badge(host.state),
  ];
  return [
    h(
      "header.heading",
      { key: "host" },
      h("h2", "This host, all tenants"),
      h("div.controls", about),
    ),
    known(reading, parts),
  ];
}

function figures({ queues, counters }) {
  return h(
    "section.card.figures",
    { key: "host", "aria-label": "The host's figures" },
    figure("Turns at work", queues.turns_running, `of ${number(queues.max_active)} slots`),
    figure("In memory", queues.sessions_in_memory, "sessions that have an actor", "#/tree"),
    figure("Turns ended", sum(Object.values(counters.turns)), "since the host started"),
    figure("Inputs rejected", counters.inputs.rejected, "since the host started"),
    figure("Restarts", sum(Object.values(counters.restarts)), "of actors, since the host started"),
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

function recovery({ at, seconds, resumed, sessions, classes }) {
  if (!at) return card("Last recovery", empty("None has finished yet."));
  const took = seconds ? ` in ${duration(seconds)}` : "";
  const calls = Object.entries(CALLS)
    .filter(([name]) => classes[name])
    .map(([name, fate]) => h("li", `${plural(classes[name], "call")} ${fate}.`));
  return card(
    "Last recovery",
    h("p", `${plural(resumed, "session")} with unfinished work resumed${took}, ${ago(at)}.`),
    sessions > 0 && h("p", `A crash or a kill had cut off ${number(sessions)} of them.`),
    calls.length > 0 && h("ul.quiet", calls),
  );
}
