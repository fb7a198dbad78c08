// Every open approval and uncertain effect, the oldest first.

import { h } from "../dom.js";
import { QUESTIONS_MAX } from "../vitals.js";
import { empty, heading } from "../widgets.js";
import { question } from "./question.js";

const POLL_MS = 1000;

export function inbox(scope, vitals) {
  // A settled question keeps its place, so that no other's buttons slide under the pointer.
  const shown = new Map();
  let [open, cursors] = [null, []];

  scope.poll(POLL_MS, async () => {
    const asked = cursors;
    const page = await scope.client.call("pending.list", { ...asked.at(-1), limit: QUESTIONS_MAX });
    if (asked !== cursors) return;
    open = page;
    if (shown.size > 2 * QUESTIONS_MAX) shown.clear();
    for (const item of page.toSorted((a, b) => a.requestedAt - b.requestedAt)) {
      shown.set(item.id, item);
    }
  });

  function turnTo(pages) {
    [open, cursors] = [null, pages];
    shown.clear();
    scope.refresh();
  }

  const next = () => turnTo([...cursors, cursorAfter(open.at(-1))]);
  const button = (label, onclick) => h("button", { key: label, onclick }, label);

  return () => {
    const openIds = new Set(open?.map(({ id }) => id));
    const cards = [...shown.values()].map((item) => question(scope, item, !openIds.has(item.id)));
    return [
      heading(
        "Inbox",
        shown.size > openIds.size && button("Clear settled", () => turnTo(cursors)),
        cursors.length > 0 && button("Previous", () => turnTo(cursors.slice(0, -1))),
        openIds.size === QUESTIONS_MAX && button("Next", next),
      ),
      cards.length
        ? h("div.questions", cards)
        : h("section.card", empty(open ? "Nothing is waiting for a person." : "Loading…")),
    ];
  };
}

const cursorAfter = ({ sessionId, id }) => ({ afterSession: sessionId, afterId: id });
