// Beside the tree: the chosen actor, and the restarts that have been seen.

import { action } from "../actions.js";
import { h } from "../dom.js";
import { asText, clock, span, words } from "../format.js";
import { badge, card, empty, facts, sessionAddress } from "../widgets.js";
import { sessionAt } from "./actors.js";

const RESTARTS_SHOWN = 8;

export function actorPanel(scope, path, node) {
  if (!path) return card("Actor", empty("Choose an actor to look at it, or to kill it."));
  const session = sessionAt(path);
  const panel = card(
    "Actor",
    h("p.path", path),
    node ? about(node) : empty("It is not in the tree now. A session at rest has no actor."),
    h(
      "div.controls",
      session && h("a.button", { href: addressOf(session, scope.client) }, "Open session"),
      node?.status === "running" && mayKill(scope.client, path) && killButton(scope, node),
    ),
  );
  panel.classList.add("chosen");
  return panel;
}

function about({ status, strategy, uptime, restarts, mailbox, lastError, detail }) {
  const shown = (key, value) => (key.endsWith("seconds") ? span(value) : asText(value));
  const details = Object.entries(detail)
    .filter(([, value]) => value)
    .map(([key, value]) => [words(key).replace("seconds", "time"), shown(key, value)]);
  const own = { status: badge(status), strategy, uptime: span(uptime), restarts, mailbox };
  return [
    facts({ ...own, ...Object.fromEntries(details) }),
    lastError && h("pre.bad", { "aria-label": "Last error" }, lastError),
  ];
}

function addressOf({ tenant, id }, client) {
  const other = tenant === client.welcome.tenant ? "" : `?${new URLSearchParams({ tenant })}`;
  return other + sessionAddress(id);
}

function mayKill(client, path) {
  return client.may("operator") && (client.welcome.allTenants || /\/sessions\/./.test(path));
}

function killButton(scope, { path, children }) {
  const ask = children.length > 0 && `Kill ${path}, and every actor below it?`;
  const done = `Killed ${path}. Its supervisor restarts it.`;
  const kill = { method: "supervision.kill", params: { path }, done, ask };
  return action(scope, { label: "Kill", style: "danger", ...kill });
}

export function restartLog(restarts, select) {
  const line = ({ node: { path, lastError }, at }) =>
    h(
      "li",
      { key: `${at} ${path}` },
      h("button.plain.name", { onclick: () => select(path) }, sessionAt(path)?.id ?? path),
      h("time", clock(at)),
      h("small.quiet", lastError),
    );
  const lines = restarts.slice(0, RESTARTS_SHOWN).map(line);
  return card("Restarts seen", lines.length ? h("ul.log", lines) : empty("None so far."));
}
