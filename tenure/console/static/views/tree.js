// The supervision tree as a live picture.

import { h } from "../dom.js";
import { now, number, span, words } from "../format.js";
import { checkBox, empty, heading, searchBox, toneOf } from "../widgets.js";
import { actorPanel, restartLog } from "./actor-panel.js";
import { isTroubled, matches, narrowed, nodeAt, restartedSince } from "./actors.js";

const POLL_MS = 1000;
const FLASH_SECONDS = 5;
const FIRST_LIMIT = 48;
const LIMIT_MAX = 768;
const RESTARTS_KEPT = 200;
const STEPS = { ArrowDown: 1, ArrowRight: 1, ArrowUp: -1, ArrowLeft: -1 };
const byPath = new Intl.Collator("en", { numeric: true }).compare;

export function tree(scope) {
  const view = { text: "", troubled: false, limit: FIRST_LIMIT, selected: null };
  const folded = new Set();
  let [root, seenAt, restarts] = [null, 0, []];

  const isFiltered = () => Boolean(view.text || view.troubled);

  scope.poll(POLL_MS, async () => {
    const limit = isFiltered() ? null : view.limit;
    const latest = await scope.client.call("supervision.tree", { limit });
    const found = root ? restartedSince(root, latest, now() - seenAt) : [];
    restarts = [...found.map((node) => ({ node, at: now() })), ...restarts].slice(0, RESTARTS_KEPT);
    [root, seenAt] = [latest, now()];
  });

  function change(changes) {
    const wasWhole = isFiltered();
    Object.assign(view, changes);
    if (changes.limit || isFiltered() !== wasWhole) scope.refresh();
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
        class: [toneOf(stateOf(node)), justNow && "restarted", node.strategy && "supervisor"],
        title: path,
        "aria-pressed": String(view.selected === path),
        onclick: () => change({ selected: view.selected === path ? null : path }),
      },
      h("span.dot"),
      h("span.name", name),
      node.restarts > 0 && h("span.restarts", `↻${node.restarts}`),
      h("small", justNow && status === "running" ? "restarted" : caption(node, detail)),
    );
  }

  function branch(node, parentPath) {
    const name = node.path.slice(parentPath.length).replace(/^\//, "") || "root";
    const size = node.children.length + node.hidden;
    if (!size) return h("li", { key: node.path }, actor(node, name));
    const isOpen = isFiltered() || !folded.has(node.path);
    const toggle = {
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

  function more({ hidden }) {
    const label = `${number(hidden)} more`;
    if (view.limit >= LIMIT_MAX) return h("li.quiet", `${label}: filter to find them`);
    return h("li", h("button.more", { onclick: () => change({ limit: view.limit * 4 }) }, label));
  }

  function picture() {
    if (!root) return empty("Loading…");
    const wanted = (node) => matches(node, view.text) && (!view.troubled || isTroubled(node));
    const shown = isFiltered() ? narrowed(root, wanted, view.limit) : root;
    return shown ? h("ul.tree", { onkeydown }, branch(shown, "")) : empty("No actor matches.");
  }

  return () => [
    heading(
      "Supervision tree",
      searchBox("Filter actors", (text) => change({ text })),
      checkBox("Restarted or down", (troubled) => change({ troubled })),
    ),
    h(
      "div.with-panel",
      h("section.card.picture", picture(), legend()),
      h(
        "div.stack",
        actorPanel(scope, view.selected, root && nodeAt(root, view.selected)),
        restartLog(restarts, (selected) => change({ selected })),
      ),
    ),
  ];
}

const stateOf = ({ status, detail }) => (status === "running" && detail.state) || status;

function caption(node, { turn_seconds: seconds, queued }) {
  const state = stateOf(node);
  if (state === "running") return node.strategy ?? `up ${span(node.uptime)}`;
  const what = state === "RUNNING" && seconds ? `turn ${span(seconds)}` : words(state);
  return queued ? `${what} · ${queued} queued` : what;
}

function legend() {
  const key = (tone, label) => h("span.key", { class: tone }, label);
  const keys = [key("good", "running"), key(null, "idle"), key("warn", "held")];
  return h("p.legend", keys, key("bad", "down or failed"), h("span", "↻ restarts"));
}

function onkeydown(event) {
  if (!(event.key in STEPS)) return;
  event.preventDefault();
  const buttons = [...event.currentTarget.querySelectorAll("button")];
  buttons[buttons.indexOf(event.target) + STEPS[event.key]]?.focus();
}
