// What a view has read from the host, and how far it can be trusted. Unknown never looks empty.

import { ConnectionLost } from "./client.js";
import { h } from "./dom.js";
import { clock, now } from "./format.js";

/** An answer that takes longer than this leaves the one before it stale. */
const OVERDUE_SECONDS = 5;
/** No reading pauses for so long, unless its page was hidden. */
const OLD_SECONDS = 20;

/** The latest answer of a function that asks the host. `scope.read` makes and updates one. */
export class Reading {
  /** Undefined until there is an answer. */
  value;
  /** When `value` came. */
  at = null;
  /** Why the latest request failed, if it did. */
  error = null;

  #client;
  #load;
  #changed;
  #request = null;
  #next = null;

  constructor(client, load, changed) {
    [this.#client, this.#load, this.#changed] = [client, load, changed];
  }

  /** With no value, "loading" or "refused". With one, "stale" or "current". */
  get state() {
    if (this.at === null) return this.problem ? "refused" : "loading";
    return this.problem ? "stale" : "current";
  }

  get isOverdue() {
    return now() - this.#request?.at > OVERDUE_SECONDS;
  }

  /** Why it is refused or stale, as a sentence. */
  get problem() {
    const { status, since } = this.#client;
    if (status === "lost") return "There is no connection to the host.";
    if (this.at !== null && this.#request) {
      if (this.isOverdue) return "The host is slow to answer.";
      if (this.at < Math.max(since, now() - OLD_SECONDS)) return "It is being read again.";
    }
    return this.error?.message ?? null;
  }

  /** Asks again, after any request that is under way. It settles once the answer is in. */
  update() {
    if (!this.#request) return this.#begin();
    return (this.#next ??= this.#request.answered.then(() => {
      this.#next = null;
      return this.#request?.answered ?? this.#begin();
    }));
  }

  /** Forgets the value and any answer on its way. Call it when the question changes. */
  restart() {
    Object.assign(this, { value: undefined, at: null, error: null });
    this.#changed();
    return this.#begin();
  }

  #begin() {
    const request = (this.#request = { at: now() });
    request.answered = this.#ask().then((outcome) => {
      if (request !== this.#request) return;
      this.#request = null;
      Object.assign(this, outcome);
      this.#changed();
    });
    return request.answered;
  }

  async #ask() {
    try {
      return { value: await this.#load(), at: now(), error: null };
    } catch (error) {
      if (error instanceof ConnectionLost) return {};
      // What has been deleted is not merely out of date.
      return error.code === "NOT_FOUND" ? { value: undefined, at: null, error } : { error };
    }
  }
}

/** Draws the values of one or more readings with `draw`, or says why there is nothing to draw. */
export function known(readings, draw) {
  const all = [readings].flat();
  const first = (state) => all.find((each) => each.state === state);
  const [refused, stale] = [first("refused"), first("stale")];
  if (refused) return h("p.unknown.bad", h("b", "This could not be read. "), refused.problem);
  if (first("loading")) return h("p.unknown", { "aria-busy": "true" }, "Loading…");
  // The note comes last, so that it moves nothing in what it is about.
  return [
    draw(...all.map((each) => each.value)),
    stale && h("p.stale.warn", `This is as it was at ${clock(stale.at)}. ${stale.problem}`),
  ];
}
