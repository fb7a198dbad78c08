// One session: what it waits for, what it has done, and the ways to move it on.

import { action, sessionOf } from "../actions.js";
import { h, prose } from "../dom.js";
import { asText, clip, clock, json, plural } from "../format.js";
import { Places } from "../pointer.js";
import { known } from "../reading.js";
import { workersOf } from "../vitals.js";
import { badge, card, facts, heading, sessionLink, stateOf } from "../widgets.js";
import { budget } from "./budget.js";
import { composer } from "./composer.js";
import { controls } from "./controls.js";
import { Follower } from "./follower.js";
import { history } from "./history.js";
import { question } from "./question.js";
import { signals } from "./signals.js";
import { watchStack } from "./stack.js";

const POLL_MS = 1500;
const SETTLE_MS = 200;
const QUEUE_SHOWN = 50;
const LINGER_SECONDS = 10;

export function session(scope, vitals, sessionId) {
  const { client } = scope;
  const drawComposer = composer(scope, sessionId);
  const drawSignals = signals(scope, sessionId);
  const drawBudget = budget(scope);
  const questions = new Places(({ id }) => id, LINGER_SECONDS);
  const inputs = new Places((id) => id, LINGER_SECONDS);
  let [follower, timer] = [null, null];
  let createdAt = null;

  function refreshSoon() {
    timer ??= setTimeout(() => {
      timer = null;
      scope.refresh();
    }, SETTLE_MS);
  }

  const latest = scope.read(POLL_MS, async () => {
    const snapshot = await client.call("session.snapshot", { sessionId });
    // A session that has taken the id of a deleted one shares nothing with it.
    if ((createdAt ??= snapshot.createdAt) !== snapshot.createdAt) scope.reopen();
    follower ??= new Follower(scope, sessionId, snapshot.lastSeq, refreshSoon);
    return snapshot;
  });

  const drawControls = controls(scope, sessionId, latest);
  const { tenant } = client.welcome;
  const stack = watchStack(scope, () => latest.value?.running.length && { tenant, id: sessionId });

  const shown = () => latest.value && { snapshot: latest.value, follower };
  const drawHistory = history(scope, sessionId, shown);

  function queue(snapshot) {
    const { queue: inputIds } = snapshot;
    const row = ({ item: inputId, gone }) => {
      const about = (type) =>
        follower.events.find((each) => each.type === type && each.payload.input_id === inputId);
      const { content, retry_of: turn } = about("session.input.admitted")?.payload ?? {};
      const text = turn ? `Retry of turn ${turn}` : clip(asText(content ?? inputId), 120);
      const label = gone && about("session.input.promoted") ? "Started" : "Withdraw";
      const call = { method: "session.withdraw", params: { ...sessionOf(snapshot), inputId } };
      const look = { label, done: "Withdrawn.", disabled: gone };
      const withdraw = action(scope, { ...call, ...look });
      const attributes = { key: inputId, class: gone && about("session.input.dropped") && "gone" };
      return h("li", attributes, h("span", prose(text)), client.may("client") && withdraw);
    };
    const rows = inputs.of(inputIds.slice(0, QUEUE_SHOWN)).map(row);
    const unseen = inputIds.length - QUEUE_SHOWN;
    const more = unseen > 0 && h("p.quiet", `${plural(unseen, "more input")} after these.`);
    return rows.length > 0 && card("Queue", h("ol.rows", rows), more);
  }

  function page(snapshot) {
    const { state, pending, children } = snapshot;
    // The log does not say that the turn's code has nowhere to run.
    const lacksWorker = state === "RUNNING" && workersOf(vitals.host.value)?.up === false;
    const waitingFor = lacksWorker
      ? `A worker: none can start on this host. Then: ${snapshot.waitingFor}`
      : snapshot.waitingFor;
    const isPaused = state === "PAUSED";
    const frames = stack.draw();
    return [
      h("p.card.waiting", h("span.quiet", "Waiting for"), waitingFor, children.map(sessionLink)),
      questions.of(pending).map(({ item, gone }) => question(scope, item, gone, { isPaused })),
      h(
        "div.with-panel",
        drawHistory(client.may("client") && state !== "COMPLETED" && drawComposer(snapshot)),
        h("div.stack", [queue, drawSignals, drawBudget, about].map((draw) => draw(snapshot))),
      ),
      frames && card("Stack", frames),
    ];
  }

  return () => {
    const { value: snapshot } = latest;
    const title = [h("span.name", sessionId), snapshot && badge(stateOf(snapshot))];
    return [heading(title, drawControls()), known(latest, page)];
  };
}

function about(snapshot) {
  const { title, agent, parent, turns, lastSeq, epoch, metadata, archived, createdAt } = snapshot;
  return card(
    "About",
    facts({
      title: title && prose(title),
      agent,
      "sub-agent of": parent && sessionLink(parent),
      version: snapshot.appVersion,
      created: clock(createdAt),
      turns,
      events: lastSeq,
      epoch,
      archived: archived && "yes",
      metadata: metadata && h("pre", json(metadata, 2)),
    }),
  );
}
