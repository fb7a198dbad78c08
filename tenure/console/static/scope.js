// A view's scope: the client, the view's filter, and readings that end when the view is left.

import { readAddress, writeQuery } from "./address.js";
import { Reading } from "./reading.js";
import { toast } from "./widgets.js";

/** A reading pauses this many times as long as its answer took, so a slow host is asked less. */
const BACKOFF_FACTOR = 75;
const PAUSE_MAX_MS = 10_000;

/** The actions under way. They outlive the view that began them. */
const busy = new Set();

export class ViewScope {
  /** The view's filter, as the address has it. Each value is a string. */
  query = readAddress().query;

  #ending = new AbortController();
  #readings = new Set();

  constructor(client, redraw) {
    Object.assign(this, { client, redraw, signal: this.#ending.signal });
    client.addEventListener("change", () => this.refresh(), { signal: this.signal });
    document.addEventListener("visibilitychange", () => this.refresh(), { signal: this.signal });
  }

  end() {
    this.#ending.abort();
  }

  /** Ends the view and opens it afresh, with nothing kept of what it had read. */
  reopen() {
    if (!this.signal.aborted) dispatchEvent(new HashChangeEvent("hashchange"));
  }

  /** Changes the filter, and the address with it. With `push`, Back undoes the change. */
  setQuery(changes, { push = false } = {}) {
    this.query = { ...this.query, ...changes };
    writeQuery(this.query, push);
    this.redraw();
  }

  /**
   * A `Reading` of what `load` returns, asked for now and again while the page can be seen.
   * If it `isCostly`, its pauses grow with that cost, and have no limit.
   */
  read(milliseconds, load, { isCostly = false } = {}) {
    const reading = new Reading(this.client, load, this.redraw);
    const longest = isCostly ? Infinity : PAUSE_MAX_MS;
    this.#readings.add(reading);
    queueMicrotask(() => this.#keepFresh(reading, milliseconds, longest));
    return reading;
  }

  /** Updates every reading now. */
  async refresh() {
    if (this.#mayRead()) await Promise.all([...this.#readings].map((each) => each.update()));
  }

  isBusy(name) {
    return busy.has(name);
  }

  /** Runs `work`, and ignores any more of that name until it is done and the page shows so. */
  async once(name, work) {
    if (busy.has(name)) return;
    busy.add(name);
    this.redraw();
    try {
      await work();
    } catch (error) {
      toast(error.message, "bad");
    }
    await this.refresh();
    busy.delete(name);
    this.redraw();
  }

  /** Calls a method for the operator, inside `once`, and says how it went. A refusal is thrown. */
  async act(method, params, done) {
    const answer = await this.client.call(method, params);
    const outcome = typeof done === "function" ? done(answer) : done;
    toast(outcome.text ?? outcome, outcome.tone ?? "good");
  }

  #mayRead() {
    return !this.signal.aborted && this.client.status === "live" && !document.hidden;
  }

  async #keepFresh(reading, milliseconds, longest) {
    while (!this.signal.aborted) {
      const started = performance.now();
      if (this.#mayRead()) await reading.update();
      const pause = Math.min(longest, BACKOFF_FACTOR * (performance.now() - started));
      await new Promise((resolve) => setTimeout(resolve, Math.max(milliseconds, pause)));
    }
  }
}
