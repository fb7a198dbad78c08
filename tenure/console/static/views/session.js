// One session: what it waits for, what it has done, and the ways to move it on.

import { h } from "../dom.js";
import { asText, clip, json } from "../format.js";
import { badge, card, checkBox, empty, facts, heading, sessionLink, toast } from "../widgets.js";
import { composer } from "./composer.js";
import { Follower } from "./follower.js";
import { question } from "./question.js";
import { signals } from "./signals.js";
import { timeline } from "./timeline.js";

const POLL_MS = 1500;
const SETTLE_MS = 200;
const LIVE_TEXT_MAX = 100_000;
const QUEUE_SHOWN = 50;

export function session(scope, sessionId) {
  const { client } = scope;
  const drawComposer = composer(scope, sessionId);
  const drawSignals = signals(scope, sessionId);
  let [snapshot, follower, stack, everything, timer] = [null, null, [], false, null];

  function refreshSoon() {
    timer ??= setTimeout(() => {
      timer = null;
      scope.refresh();
    }, SETTLE_MS);
  }

  scope.poll(POLL_MS, async () => {
    snapshot = await client.call("session.snapshot", { sessionId });
    follower ??= new Follower(scope, sessionId, snapshot.lastSeq, refreshSoon);
    const hasStack = snapshot.running.length && client.may("operator");
    stack = hasStack ? await client.call("session.stack", { sessionId }) : [];
  });

  function action(label, method, done, params = {}) {
    const onclick = () => scope.act(method, { sessionId, ...params }, done);
    return h("button", { key: label, onclick }, label);
  }

  function controls({ state, running, held, resumeAt }) {
    if (!client.may("client") || state === "COMPLETED") return [];
    const path = `/sessions/${client.welcome.tenant}/${sessionId}`;
    const kill = () => scope.act("supervision.kill", { path }, `Killed ${path}.`);
    return [
      state === "FAILED" && action("Retry", "session.retry", "The turn runs again."),
      state === "PAUSED"
        ? action("Resume", "session.resumeRun", "Resumed.")
        : action("Pause", "session.pause", "Paused."),
      resumeAt && action("Keep paused", "session.pause", "It stays paused until it is resumed."),
      held && client.may("operator") && action("Fail", "session.fail", "The held turn has failed."),
      running.length > 0 && action("Interrupt", "session.interrupt", "Interrupted."),
      state === "RUNNING" &&
        client.may("operator") &&
        h("button.danger", { onclick: kill }, "Kill"),
    ];
  }

  function queue(inputIds) {
    const row = (inputId) => {
      const admitted = follower.events.find(({ payload }) => payload.input_id === inputId);
      const text = clip(asText(admitted?.payload.content ?? inputId), 120);
      const withdraw = action("Withdraw", "session.withdraw", "Withdrawn.", { inputId });
      return h("li", { key: inputId }, h("span", text), client.may("client") && withdraw);
    };
    return card("Queue", h("ol.rows", inputIds.slice(0, QUEUE_SHOWN).map(row)));
  }

  function budget(amounts) {
    const onsubmit = (event) => {
      event.preventDefault();
      const [input] = event.target.elements;
      const params = { sessionId, amounts: { [input.name]: input.valueAsNumber } };
      scope.act("session.topUp", params, "Topped up.");
      event.target.reset();
    };
    const row = ([name, left]) => {
      const amount = { name, type: "number", step: "any", required: true, "aria-label": name };
      const form = h("form.controls", { onsubmit }, h("input", amount), h("button", "Top up"));
      return h("li", h("span", `${left} ${name} left`), client.may("operator") && form);
    };
    return card("Budget", h("ul.rows", Object.entries(amounts).map(row)));
  }

  function timelineCard() {
    const earlier = () => follower.loadEarlier().catch((error) => toast(error.message, "bad"));
    const showAll = (checked) => {
      everything = checked;
      scope.redraw();
    };
    return h(
      "section.card.history",
      { "aria-label": "Timeline" },
      h("header", h("h2", "Timeline"), checkBox("Every event", showAll)),
      h(
        "div.scroller",
        { tabindex: 0 },
        h(
          "div",
          follower.hasEarlier && h("button.small", { onclick: earlier }, "Earlier events"),
          timeline(follower.events, everything),
          snapshot.running.includes(follower.live?.input) && liveText(follower.live),
        ),
      ),
      client.may("client") && snapshot.state !== "COMPLETED" && drawComposer(),
    );
  }

  return () => {
    if (!snapshot) return [heading(sessionId), !scope.errors.length && empty("Loading…")];
    const { state, waitingFor, pending, children } = snapshot;
    return [
      heading([h("span.name", sessionId), badge(state)], controls(snapshot)),
      h("p.card.waiting", h("span.quiet", "Waiting for"), waitingFor, children.map(sessionLink)),
      pending.map((item) => question(scope, item)),
      h(
        "div.with-panel",
        timelineCard(),
        h(
          "div.stack",
          drawSignals(snapshot),
          snapshot.queue.length > 0 && queue(snapshot.queue),
          Object.keys(snapshot.budget).length > 0 && budget(snapshot.budget),
          about(snapshot),
        ),
      ),
      stack.length > 0 && card("Stack", h("pre", { tabindex: 0 }, stack.join("\n"))),
    ];
  };
}

function about({ agent, turns, lastSeq, epoch, metadata, archived, appVersion: version }) {
  const own = { agent, version, turns, events: lastSeq, epoch, archived: archived && "yes" };
  return card("About", facts({ ...own, metadata: metadata && h("pre", json(metadata, 2)) }));
}

function liveText({ text, phase }) {
  const progress = typeof phase?.progress === "number" && h("progress", { value: phase.progress });
  return h(
    "div.live-text",
    h("p.quiet", h("span.badge.good", "live"), phase?.name, progress),
    text && h("blockquote", { "aria-label": "Live text" }, text.slice(-LIVE_TEXT_MAX)),
  );
}
