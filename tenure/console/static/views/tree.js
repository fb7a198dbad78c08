// The supervision tree as a live picture.

import { h } from "../dom.js";
import { now, number, span } from "../format.js";
import { isMovingIn } from "../pointer.js";
import { known } from "../reading.js";
import {
  checkBox,
  empty,
  heading,
  searchBox,
  sessionLink,
  stateOf,
  stateWords,
  toneOf,
} from "../widgets.js";
import { actorPanel, restartLog } from "./actor-panel.js";
import {
  inShape,
  isOutline,
  isTroubled,
  matches,
  narrowed,
  restartedSince,
  walk,
} from "./actors.js";

const POLL_MS = 1000;
const FLASH_SECONDS = 5;
const FIRST_LIMIT = 48;
const LIMIT_MAX = 768;
const RESTARTS_KEPT = 200;
const STORED_SHOWN = 5;
const STEPS = {
  ArrowDown: 1,
  ArrowRight: 1,
  ArrowUp: -1,
  ArrowLeft: -1,
  Home: -Infinity,
  End: Infinity,
};
const byPath = new Intl.Collator("en", { numeric: true }).compare;

export function tree(scope) {
  const { client } = scope;
  const panel = actorPanel(scope);
  const folded = new Set();
  let [limit, focused, shape] = [FIRST_LIMIT, null, null];
  let [before, restarts] = [null, []];

  const text = () => scope.query.text?.trim() ?? "";
  const isFiltered = () => Boolean(text() || scope.query.troubled);
  const isWanted = (node) => matches(node, text()) && (!scope.query.troubled || isTroubled(node));

  const latest = scope.read(POLL_MS, async () => {
    const root = await client.call("supervision.tree", { limit: isFiltered() ? null : limit });
    const found = before ? restartedSince(before.root, root, now() - before.at) : [];
    restarts = [...found.map((node) => ({ node, at: now() })), ...restarts].slice(0, RESTARTS_KEPT);
    before = { root, at: now() };
    return root;
  });

  const stored = scope.read(POLL_MS, () =>
    text() ? client.call("session.list", { prefix: text(), limit: STORED_SHOWN }) : [],
  );

  function filter(changes) {
    const wasFiltered = isFiltered();
    scope.setQuery(changes);
    shape = null;
    // On a phone, the panel of an actor that does not match would hide those that do.
    const chosen =
      latest.value && [...walk(latest.value)].find((n) => n.path === scope.query.actor);
    if (isFiltered() && scope.query.actor && !(chosen && isWanted(chosen))) panel.choose(null);
    if (isFiltered() !== wasFiltered) latest.restart();
    stored.restart();
  }

  async function showMore() {
    limit *= 4;
    await latest.update();
    shape = null;
    scope.redraw();
  }

  function fold(path) {
    if (!folded.delete(path)) folded.add(path);
    scope.redraw();
  }

  function actor(node, name) {
    const { path, status, detail } = node;
    const restart = restarts.find((each) => each.node.path === path);
    const justNow = restart && now() - restart.at < FLASH_SECONDS;
    return h(
      "button.actor",
      {
        class: [toneOf(conditionOf(node)), justNow && "restarted", node.strategy && "supervisor"],
        key: path,
        title: path,
        "aria-pressed": String(scope.query.actor === path),
        onclick: () => panel.choose(scope.query.actor === path ? null : path),
      },
      h("span.dot"),
      h("span.name", name),
      h("small", justNow && status === "running" ? "restarted" : caption(node, detail)),
      node.restarts > 0 && h("span.restarts", `↻${node.restarts}`),
    );
  }

  function branch(node, parentPath) {
    const name = node.path.slice(parentPath.length).replace(/^\//, "") || "root";
    const size = node.children.length + node.hidden;
    if (!size) return h("li", { key: node.path }, actor(node, name));
    const isOpen = isFiltered() || !folded.has(node.path);
    const toggle = {
      key: `fold ${node.path}`,
      "aria-label": `Children of ${node.path}`,
      "aria-expanded": String(isOpen),
      onclick: () => fold(node.path),
    };
    return h(
      "li",
      { key: node.path },
      h("div.head", actor(node, name), h("button.fold", toggle, isOpen ? "−" : number(size))),
      isOpen && children(node),
    );
  }

  /** Actors with no children stand together, so that a wide branch stays short. */
  function children(node) {
    const sorted = node.children.toSorted((a, b) => byPath(a.path, b.path));
    const { leaves = [], branches = [] } = Object.groupBy(sorted, (child) =>
      child.children.length + child.hidden ? "branches" : "leaves",
    );
    const items = [leaves.map((leaf) => branch(leaf, node.path)), node.hidden > 0 && more(node)];
    return h(
      "ul.children",
      leaves.length + node.hidden > 0 && h("li.leaves", h("ul", items)),
      branches.map((child) => branch(child, node.path)),
    );
  }

  function more({ path, hidden }) {
    const label = `${number(hidden)} more`;
    if (limit >= LIMIT_MAX) return h("li.quiet", `${label}: filter to find them`);
    return h("li", h("button.more", { key: `more ${path}`, onclick: showMore }, label));
  }

  /** The whole tree is one stop for Tab, and the arrow keys move within it. */
  function withOneStop(list) {
    const buttons = [...list.querySelectorAll("button")];
    const stop = buttons.find(({ key }) => key === focused) ?? buttons[0];
    for (const button of buttons) {
      button.tabIndex = button === stop ? 0 : -1;
      button.onfocus = () => {
        focused = button.key;
        scope.redraw();
      };
    }
    return list;
  }

  function picture(root) {
    const wanted = isFiltered() ? narrowed(root, isWanted, limit) : root;
    // Sessions come and go all the time. None takes another's place while one is being picked.
    shape = shape && isMovingIn(".tree") ? inShape(shape, root) : wanted;
    if (shape) return withOneStop(h("ul.tree", { onkeydown }, branch(shape, "")));
    return [empty("No actor matches. A session at rest has no actor."), known(stored, atRest)];
  }

  function filterBox() {
    const box = searchBox("Filter actors", (value) => filter({ text: value }), scope.query.text);
    box.onkeydown = ({ key }) => {
      if (key === "ArrowDown") document.querySelector(".tree button")?.focus();
    };
    return box;
  }

  return () => [
    heading(
      "Supervision tree",
      filterBox(),
      checkBox("In trouble", (on) => filter({ troubled: on ? "yes" : "" }), scope.query.troubled),
    ),
    h(
      "div.with-panel",
      h("section.card.picture", known(latest, picture), legend()),
      h("div.stack", panel.draw(), restartLog(restarts, panel.choose)),
    ),
  ];
}

function atRest(sessions) {
  const rows = sessions.map(({ id }) => h("li", sessionLink(id)));
  return rows.length > 0 && [h("h2", "Stored sessions whose id starts so"), h("ul.rows", rows)];
}

const conditionOf = ({ status, detail }) => (status === "running" && stateOf(detail)) || status;

function caption(node, { turn_seconds: seconds, queued }) {
  const state = conditionOf(node);
  if (isOutline(node)) return "";
  if (state === "running") return node.strategy ?? `up ${span(node.uptime)}`;
  const what = state === "RUNNING" && seconds ? `turn ${span(seconds)}` : stateWords(state);
  return queued ? `${what} · ${queued} queued` : what;
}

function legend() {
  const key = (tone, label) => h("span.key", { class: tone }, label);
  const keys = [key("good", "running"), key(null, "idle"), key("warn", "waiting")];
  return h("p.legend", keys, key("bad", "down or failed"), h("span", "↻ restarts"));
}

function onkeydown(event) {
  if (!(event.key in STEPS)) return;
  event.preventDefault();
  const buttons = [...event.currentTarget.querySelectorAll("button")];
  const wanted = buttons.indexOf(event.target) + STEPS[event.key];
  buttons[Math.min(Math.max(wanted, 0), buttons.length - 1)].focus();
}
