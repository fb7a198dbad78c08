// Every open approval, question and uncertain effect, the oldest first.

import { h, prose } from "../dom.js";
import { asText, number, plural } from "../format.js";
import { Places } from "../pointer.js";
import { known } from "../reading.js";
import { empty, heading, sessionLink } from "../widgets.js";
import { outcomeOf } from "./answered.js";
import { Selection, bulk } from "./bulk.js";
import { Listing } from "./listing.js";
import { question, typedReason } from "./question.js";

const POLL_MS = 1000;
const TOTALS_MS = 2000;
const PAGE = 100;
const SESSIONS_A_CALL = 1000;
const KINDS = {
  "": "Any kind",
  approval: "Approvals",
  question: "Questions",
  confirmation: "Uncertain effects",
};
const VERBS = { approve: "Approve", deny: "Deny" };

export function inbox(scope) {
  const { client } = scope;
  const places = new Places(({ id }) => id);
  const selection = new Selection(scope, ({ id }) => id);
  let preview = null;

  const listing = new Listing(scope, {
    milliseconds: POLL_MS,
    size: PAGE,
    cursorOf: (item) => ({
      afterRequestedAt: item.requestedAt,
      afterSession: item.sessionId,
      afterId: item.id,
    }),
    onChange() {
      places.clear();
      selection.clear();
    },
    async load(page) {
      const rows = await client.call("pending.list", { ...page, kind: listing.text("kind") });
      return { rows, paused: await pausedAmong(client, rows) };
    },
  });
  const totals = scope.read(TOTALS_MS, () => client.call("tenant.totals"));
  const reload = () => listing.change({ pages: scope.query.pages }, true);

  function offer(decision, items) {
    const entry = (item) => {
      const { id, sessionId, name, preview: request } = item;
      const reason = typedReason(item);
      return {
        params: { sessionId, id, decision, ...(reason && { reason }) },
        about: () => [
          h("p", h("b", `“${name}”`), " in ", sessionLink(sessionId)),
          request !== null && h("pre", { tabindex: 0 }, asText(request)),
          reason && h("div", h("span.quiet", "With the reason from its card:"), prose(reason)),
        ],
      };
    };
    preview = bulk(scope, {
      label: `${VERBS[decision]} ${plural(items.length, "request")}`,
      note: "Each is answered as it was asked, and as it stands below. No change to one is sent.",
      entries: items.map(entry),
      method: "approval.respond",
      hasReason: true,
      outcome: outcomeOf,
      close() {
        preview = null;
        reload();
      },
    });
  }

  function manyAtOnce(approvals) {
    const ticked = selection.among(approvals);
    const button = ([decision, verb]) => {
      const items = ticked.filter(({ consent }) => decision === "deny" || !consent?.refusal);
      const attributes = { disabled: !items.length, onclick: () => offer(decision, items) };
      return h("button.small", attributes, `${verb} the ticked…`);
    };
    return [
      selection.box("Tick all approvals on this page", approvals),
      h("span.quiet", `${number(ticked.length)} ticked`),
      Object.entries(VERBS).map(button),
    ];
  }

  function cards({ rows, paused }) {
    const mayTick = (item) => item.kind === "approval" && client.may("client");
    const card = ({ item, gone }) => {
      const tick = mayTick(item) && selection.box(`Tick “${item.name}”`, gone ? [] : [item]);
      return question(scope, item, gone, { tick, isPaused: paused.has(item.sessionId) });
    };
    const entries = places.of(rows);
    const nothing = listing.isFirstPage
      ? `Nothing${listing.text("kind") ? " of this kind" : ""} is waiting for a person.`
      : "This page is empty.";
    if (!entries.length) return h("section.card", empty(nothing));
    const clear = { disabled: entries.length === rows.length, onclick: reload };
    return [
      h(
        "div.controls",
        { key: "many" },
        client.may("client") && manyAtOnce(rows.filter(mayTick)),
        h("button.small", clear, "Clear settled"),
      ),
      h("div.questions", entries.map(card)),
    ];
  }

  return () => {
    const open = listing.text("kind") ? "open of all kinds" : "open";
    const total =
      totals.state === "current" && `${number(totals.value.pending)} ${open}, oldest first`;
    const kinds = !preview && listing.choice("Kind", "kind", KINDS);
    const isPaged = !listing.isFirstPage || listing.reading.value?.next;
    return [
      heading("Inbox", total && h("p.total", total), kinds),
      preview ? preview() : [known(listing.reading, cards), Boolean(isPaged) && listing.pager()],
    ];
  };
}

/** The ids of paused sessions, with all of these items' that are. */
async function pausedAmong(client, items) {
  const ids = [];
  for (let isMore = items.length > 0; isMore; ) {
    const wanted = { state: "PAUSED", after: ids.at(-1), limit: SESSIONS_A_CALL };
    const page = await client.call("session.list", wanted);
    ids.push(...page.map(({ id }) => id));
    isMore = page.length === SESSIONS_A_CALL;
  }
  return new Set(ids);
}
