// What a view is given: the host, and ways to keep up with it that end when the view is left.

import { toast } from "./widgets.js";

/** A poll rests this many times as long as its answer took, so a slow host is asked less. */
const REST = 75;
const REST_MAX_MS = 10_000;

export class Scope {
  #ending = new AbortController();
  #errors = new Map();
  #sleepers = new Set();

  constructor(link, redraw) {
    Object.assign(this, { link, redraw, signal: this.#ending.signal });
    link.addEventListener("change", () => this.refresh(), { signal: this.signal });
    document.addEventListener("visibilitychange", () => this.refresh(), { signal: this.signal });
  }

  /** Why what is shown may be out of date. */
  get errors() {
    return [...new Set(this.#errors.values())];
  }

  end() {
    this.#ending.abort();
    this.refresh();
  }

  /** Runs `look` now, and again for as long as the page can be seen. */
  async poll(milliseconds, look) {
    while (!this.signal.aborted) {
      const started = performance.now();
      const { promise: woken, resolve: wake } = Promise.withResolvers();
      this.#sleepers.add(wake);
      if (this.link.status === "live" && !document.hidden) await this.#try(look);
      const rest = Math.min(REST_MAX_MS, REST * (performance.now() - started));
      setTimeout(wake, Math.max(milliseconds, rest));
      await woken;
      this.#sleepers.delete(wake);
    }
  }

  /** Every poll looks again now. */
  refresh() {
    for (const wake of this.#sleepers) wake();
  }

  /** Does what the operator asked for, and says how it went. Returns whether it was done. */
  async act(method, params, done) {
    try {
      await this.link.call(method, params);
      toast(done, "good");
      return true;
    } catch (error) {
      toast(error.message, "bad");
      return false;
    } finally {
      this.refresh();
    }
  }

  async #try(look) {
    try {
      await look();
      this.#errors.delete(look);
    } catch (error) {
      if (this.link.status === "live") this.#errors.set(look, error.message);
    }
    this.redraw();
  }
}
