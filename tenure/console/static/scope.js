// A view's scope: the client, and polls and subscriptions that end when the view is left.

import { toast } from "./widgets.js";

/** A poll pauses this many times as long as its answer took, so a slow host is asked less. */
const BACKOFF_FACTOR = 75;
const PAUSE_MAX_MS = 10_000;

export class ViewScope {
  #ending = new AbortController();
  #errors = new Map();
  #sleepers = new Set();

  constructor(client, redraw) {
    Object.assign(this, { client, redraw, signal: this.#ending.signal });
    client.addEventListener("change", () => this.refresh(), { signal: this.signal });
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

  /** Runs `load` now, and again for as long as the page can be seen. */
  async poll(milliseconds, load) {
    while (!this.signal.aborted) {
      const started = performance.now();
      const { promise: woken, resolve: wake } = Promise.withResolvers();
      this.#sleepers.add(wake);
      if (this.client.status === "live" && !document.hidden) await this.#try(load);
      const pause = Math.min(PAUSE_MAX_MS, BACKOFF_FACTOR * (performance.now() - started));
      setTimeout(wake, Math.max(milliseconds, pause));
      await woken;
      this.#sleepers.delete(wake);
    }
  }

  /** Runs every poll again now. */
  refresh() {
    for (const wake of this.#sleepers) wake();
  }

  /** Calls a method for the operator, and shows the outcome. Returns whether it succeeded. */
  async act(method, params, done) {
    try {
      await this.client.call(method, params);
      toast(done, "good");
      return true;
    } catch (error) {
      toast(error.message, "bad");
      return false;
    } finally {
      this.refresh();
    }
  }

  async #try(load) {
    try {
      await load();
      this.#errors.delete(load);
    } catch (error) {
      if (this.client.status === "live") this.#errors.set(load, error.message);
    }
    this.redraw();
  }
}
