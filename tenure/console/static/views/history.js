// What a session has done: as a timeline of its events, or as its messages alone.

import { h, prose } from "../dom.js";
import { checkBox, toast } from "../widgets.js";
import { conversation } from "./conversation.js";
import { timeline } from "./timeline.js";

const LIVE_TEXT_MAX = 100_000;

/** `latest()` gives the session's `snapshot` and its `follower`, once there is a snapshot. */
export function history(scope, sessionId, latest) {
  const isMessages = () => scope.query.view === "messages";
  const messages = conversation(scope, sessionId, () => isMessages() && latest());

  function tab(label, view) {
    const onclick = () => {
      scope.setQuery({ view }, { push: true });
      messages.show();
    };
    const isChosen = isMessages() === Boolean(view);
    return h("button.small", { "aria-pressed": String(isChosen), onclick }, label);
  }

  function events(follower, live) {
    const earlier = () => follower.loadEarlier().catch((error) => toast(error.message, "bad"));
    return h(
      "div.scroller",
      { tabindex: 0 },
      h(
        "div",
        follower.hasEarlier && h("button.small", { onclick: earlier }, "Earlier events"),
        timeline(follower.events, Boolean(scope.query.every)),
        live,
      ),
    );
  }

  return (composer) => {
    const { snapshot, follower } = latest();
    const live = snapshot.running.includes(follower.live?.input) && liveText(follower.live);
    const showAll = (checked) => scope.setQuery({ every: checked ? "yes" : "" });
    return h(
      "section.card.history",
      { "aria-label": isMessages() ? "Conversation" : "Timeline" },
      h(
        "header",
        h("div.controls.tabs", tab("Timeline", ""), tab("Messages", "messages")),
        !isMessages() && checkBox("Every event", showAll, scope.query.every),
      ),
      isMessages() ? messages.draw(live) : events(follower, live),
      composer,
    );
  };
}

function liveText({ text, phase }) {
  const progress = typeof phase?.progress === "number" && h("progress", { value: phase.progress });
  return h(
    "div.live-text",
    h("p.quiet", h("span.badge.good", "live"), phase?.name, progress),
    text && h("blockquote", { "aria-label": "Live text" }, prose(text.slice(-LIVE_TEXT_MAX))),
  );
}
