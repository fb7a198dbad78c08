// Beside the tree: the chosen actor, and the restarts that have been seen.

import { h } from "../dom.js";
import { asText, bytes, clock, span, words } from "../format.js";
import { known } from "../reading.js";
import { badge, card, empty, facts, sessionAddress, tenantAddress } from "../widgets.js";
import { killButton, watchActor } from "./actor.js";
import { isOutline, sessionAt } from "./actors.js";
import { watchStack } from "./stack.js";

const RESTARTS_SHOWN = 8;

/** Gives `draw`, and `choose`, which takes a path or null. The address holds the choice. */
export function actorPanel(scope) {
  const { client } = scope;
  const actor = watchActor(scope, () => scope.query.actor);
  const stack = watchStack(
    scope,
    () => actor.value?.detail.turn_seconds && sessionAt(actor.value.path),
  );

  function choose(path) {
    scope.setQuery({ actor: path });
    actor.restart().then(stack.restart);
  }

  function draw() {
    const { actor: path } = scope.query;
    if (!path) return card("Actor", empty("Choose an actor to look at it, or to kill it."));
    const session = sessionAt(path);
    const open = session && { href: addressOf(session, client) };
    const isKillable = mayKill(client, path) && !(actor.value && isOutline(actor.value));
    const panel = card(
      "Actor",
      h("p.path", path),
      h(
        "div.controls",
        isKillable && killButton(scope, actor.value ?? { path }),
        open && h("a.button", open, "Open session"),
        h("button", { key: "close", onclick: () => choose(null) }, "Close"),
      ),
      known(actor, (node) =>
        node ? [about(node), folded(stack.draw())] : empty(absence(session)),
      ),
    );
    panel.classList.add("chosen");
    return panel;
  }

  return { draw, choose };
}

const folded = (frames) => frames && h("details", h("summary", "Stack"), frames);

const absence = (session) => `No actor is there.${session ? " A session at rest has none." : ""}`;

function about(node) {
  const { status, strategy, uptime, restarts, mailbox, lastError, detail } = node;
  if (isOutline(node)) return h("p.quiet", "It is shown only to lead to the actors below it.");
  const details = Object.entries(detail)
    .filter(([, value]) => value)
    .map(([key, value]) => [termOf(key), shown(key, value)]);
  const own = { actor: badge(status), strategy, uptime: span(uptime), restarts, mailbox };
  return [
    facts({ ...own, ...Object.fromEntries(details) }),
    lastError && h("pre.bad", `Last error: ${lastError}`),
  ];
}

const termOf = (key) => (key === "state" ? "session" : words(key).replace("seconds", "time"));

function shown(key, value) {
  if (key.endsWith("seconds")) return span(value);
  if (key === "state") return badge(value);
  if (key === "memory") return bytes(value);
  return value === true ? "yes" : asText(value);
}

function addressOf({ tenant, id }, client) {
  const view = sessionAddress(id);
  return tenant === client.welcome.tenant ? view : tenantAddress(tenant, view);
}

function mayKill(client, path) {
  return client.may("operator") && (client.welcome.allTenants || /\/sessions\/./.test(path));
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
  return card(
    "Restarts seen",
    lines.length ? h("ul.log", lines) : empty("None since this view was opened."),
  );
}
