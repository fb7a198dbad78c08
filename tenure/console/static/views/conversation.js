// A session's messages and nothing else, with a search and a jump to any turn.

import { h } from "../dom.js";
import { json, number, plural } from "../format.js";
import { known } from "../reading.js";
import { badge, empty, searchBox } from "../widgets.js";
import { Files } from "./files.js";
import { folded, message, plainText } from "./message.js";

const POLL_MS = 500;
const TYPING_MS = 250;
const PAGE = 30;
const SEARCHED_A_CALL = 250;
const MATCHES_MAX = 100;

/**
 * `latest()` gives the session's `snapshot` and its `follower` while the messages are shown. The
 * address may have words to `find`, or the `turn` that a page starts with, or the turn that it
 * ends `before`.
 */
export function conversation(scope, sessionId, latest) {
  const files = new Files(scope, sessionId);
  const wanted = () =>
    folded(scope.query.find ?? "")
      .split(/\s+/)
      .filter(Boolean);
  const place = (name) => Math.min(Math.max(0, parseInt(scope.query[name]) || 0), 2 ** 30) || null;
  const history = (last, before) =>
    scope.client.call("session.history", { sessionId, last, before, fileIds: true });
  let typing = null;

  const reading = scope.read(POLL_MS, async () => {
    const { query } = scope;
    await typing;
    if (!latest() || query !== scope.query) return null;
    const { snapshot, follower } = latest();
    // The history is read again only when a turn has ended or been rewound.
    const rewind = follower.events.findLast(({ type }) => type === "session.rewound")?.seq;
    const version = json([snapshot.turns, snapshot.running.length > 0, rewind]);
    if (reading.value?.version === version) return reading.value;
    return { version, ...(wanted().length ? await search(query) : await page()) };
  });

  async function page() {
    const first = place("turn");
    const turns = await history(PAGE + 1, first ? first + PAGE : place("before"));
    const shown = first ? turns.filter(({ number }) => number >= first) : turns.slice(-PAGE);
    return { turns: shown, hasEarlier: turns.length > shown.length };
  }

  /** Reads back from the latest turn, until it has enough matches or the filter changes. */
  async function search(query) {
    const [words, matches] = [wanted(), []];
    const isMatch = ({ inputs, output, said, error }) => {
      const text = folded([...inputs, output ?? "", said, error ?? ""].map(plainText).join("\n"));
      return words.every((word) => text.includes(word));
    };
    for (let before = null; query === scope.query && matches.length <= MATCHES_MAX; ) {
      const turns = await history(SEARCHED_A_CALL, before);
      matches.unshift(...turns.filter(isMatch));
      if (turns.length < SEARCHED_A_CALL) break;
      before = turns[0].number;
    }
    return { turns: matches.slice(-MATCHES_MAX), isCut: matches.length > MATCHES_MAX };
  }

  function go(changes, isTyped = false) {
    scope.setQuery({ find: "", turn: "", before: "", ...changes }, { push: !isTyped });
    typing = isTyped && new Promise((resolve) => setTimeout(resolve, TYPING_MS));
    const box = document.querySelector(".history [type=search]");
    if (box && !isTyped) box.value = "";
    files.clear();
    reading.restart();
  }

  const link = (label, changes) => h("button.plain", { onclick: () => go(changes) }, label);

  function bubble(who, content) {
    const parts = message(content, { wanted: wanted(), drawFile: files.draw });
    return h("div.bubble", { class: who === "Input" && "info" }, h("p.who", who), parts);
  }

  function pastTurn({ number, inputs, outcome, output, said, error, retried }) {
    const ending = outcome !== "succeeded" && [
      badge(outcome),
      retried && h("span.quiet", "retried"),
    ];
    return h(
      "li",
      { key: number, "aria-label": `Turn ${number}` },
      h("div.controls", link(`Turn ${number}`, { turn: String(number) }), ending),
      inputs.map((input) => bubble("Input", input)),
      output !== null && bubble("Agent", output),
      said && bubble("Agent, until it was interrupted", said),
      error && h("div.result.warn", message(error, { wanted: wanted() })),
    );
  }

  /** The turn that is under way, whose inputs only its events have. */
  function openTurn({ snapshot, follower }, live) {
    const inputs = follower.events.filter(
      ({ type, payload }) =>
        type === "session.input.admitted" && snapshot.running.includes(payload.input_id),
    );
    const contents = inputs.map(({ payload }) => payload.content).filter((each) => each !== null);
    const title = h("div.controls", `Turn ${snapshot.turns}`, h("span.badge", "unfinished"));
    return h(
      "li",
      { key: "open" },
      title,
      contents.map((each) => bubble("Input", each)),
      live,
    );
  }

  function matches({ turns, isCut }) {
    const count = isCut ? `The latest ${number(MATCHES_MAX)} turns` : plural(turns.length, "turn");
    return [
      h("p.total", { role: "status" }, `${count} with these words`),
      scroller(true, h("ol.turns", turns.map(pastTurn))),
    ];
  }

  function turnsOfPage({ turns, hasEarlier }, live) {
    const [first, { snapshot }] = [place("turn"), latest()];
    const end = first ? first + PAGE : (place("before") ?? Infinity);
    const isOpen = snapshot.running.length > 0 && end > snapshot.turns && first <= snapshot.turns;
    const isMissing = first && turns[0]?.number !== first && !(isOpen && first === snapshot.turns);
    const done = turns.filter(({ number }) => !isOpen || number < snapshot.turns);
    return scroller(first, [
      hasEarlier && link("Earlier turns", { before: String(first ?? turns[0].number) }),
      isMissing && h("p.notice.warn", `The history has no turn ${first}.`),
      !turns.length && !isOpen && !first && empty("There are no messages."),
      h("ol.turns", done.map(pastTurn), isOpen && openTurn(latest(), live)),
      end <= snapshot.turns && link("Later turns", { turn: String(end) }),
    ]);
  }

  function scroller(fromTop, content) {
    const attributes = { key: json(scope.query), class: fromTop && "from-top", tabindex: 0 };
    return h("div.scroller", attributes, h("div", content));
  }

  function jump({ snapshot }) {
    const onsubmit = (event) => {
      event.preventDefault();
      go({ turn: event.target.elements.turn.value });
    };
    const box = { name: "turn", type: "number", min: 1, required: true, "aria-label": "Turn" };
    const input = h("input", { ...box, placeholder: `of ${snapshot.turns}` });
    const isAway = place("turn") || place("before");
    return h(
      "form.controls",
      { onsubmit },
      input,
      h("button", "Go to turn"),
      isAway && link("Latest", {}),
    );
  }

  return {
    show: () => reading.restart(),
    draw: (live) => [
      h(
        "div.controls.filters",
        searchBox("Search the messages", (find) => go({ find }, true), scope.query.find),
        jump(latest()),
      ),
      known(reading, (found) => {
        if (!found) return empty("Loading…");
        return wanted().length ? matches(found) : turnsOfPage(found, live);
      }),
    ],
  };
}
