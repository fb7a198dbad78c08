// A list whose filter and page are in the address, so that Back and a pasted link bring them back.

import { h } from "../dom.js";
import { json, now, number } from "../format.js";
import { isMovingIn } from "../pointer.js";
import { choice, searchBox } from "../widgets.js";

const TYPING_MS = 200;
const PERIODS = {
  "": "Any time",
  hour: "Last hour",
  day: "Last day",
  week: "Last week",
  month: "Last 30 days",
  between: "Between…",
};
const SECONDS = { hour: 3600, day: 86400, week: 7 * 86400, month: 30 * 86400 };

export class Listing {
  /** The page's `rows`, the cursor of the `next` if there is one, and whatever else `load` gave. */
  reading;

  #scope;
  #size;
  #onChange;
  #typing = null;

  /**
   * `load(page)` asks for `rows`. Its `page` is a cursor from `cursorOf`, with a `limit`.
   * A view that keeps its rows in their places itself turns `holdsStill` off.
   */
  constructor(scope, options) {
    const { milliseconds, size, cursorOf, load, onChange = () => {}, holdsStill = true } = options;
    [this.#scope, this.#size, this.#onChange] = [scope, size, onChange];
    this.reading = scope.read(milliseconds, async () => {
      const { query } = scope;
      await this.#typing;
      if (query !== scope.query) return; // The reading has been restarted, and wants no answer.
      const { rows, ...rest } = await load({ ...this.#cursors.at(-1), limit: size + 1 });
      // New rows would push those under the pointer away.
      if (holdsStill && this.reading.value && isMovingIn("tbody")) return this.reading.value;
      const next = rows.length > size && cursorOf(rows[size - 1]);
      return { ...rest, rows: rows.slice(0, size), next };
    });
  }

  /** What has been typed for a field, or null if that is blank. */
  text(field) {
    return this.#scope.query[field]?.trim() || null;
  }

  /** The `since` and `until` that the period stands for. */
  get times() {
    const { period, since, until } = this.#scope.query;
    if (period === "between") return { since: Number(since) || null, until: Number(until) || null };
    return Object.hasOwn(SECONDS, period) ? { since: now() - SECONDS[period] } : {};
  }

  /** Changes the filter, and goes to the first page. Back skips what was changed by `typing`. */
  change(changes, typing = false) {
    this.#scope.setQuery({ pages: "", ...changes }, { push: !typing });
    this.#typing = typing && new Promise((resolve) => setTimeout(resolve, TYPING_MS));
    this.#onChange();
    this.reading.restart();
  }

  box(label, field) {
    const change = (text) => this.change({ [field]: text }, true);
    return searchBox(label, change, this.#scope.query[field]);
  }

  choice(label, field, options) {
    const onchange = ({ target }) => this.change({ [field]: target.value });
    return choice(label, options, { value: this.#scope.query[field], onchange });
  }

  period(label) {
    const bounds = this.#scope.query.period === "between" && { since: "From", until: "Until" };
    return [
      this.choice(label, "period", PERIODS),
      Object.entries(bounds).map(([field, title]) => this.#time(title, field)),
    ];
  }

  /** Such as "51 to 100", for a page with so many rows. */
  range(rows) {
    const before = this.#cursors.length * this.#size;
    return `${number(before + 1)} to ${number(before + rows)}`;
  }

  get isFirstPage() {
    return this.#cursors.length === 0;
  }

  pager() {
    const [cursors, next] = [this.#cursors, this.reading.value?.next];
    const button = (label, isOffered, pages) => {
      const onclick = () => {
        if (!isOffered) return;
        this.change({ pages: pages.length ? json(pages) : "" });
        scrollTo(0, 0);
      };
      return h("button", { key: label, "aria-disabled": !isOffered && "true", onclick }, label);
    };
    return h(
      "div.controls.pager",
      button("Previous", cursors.length > 0, cursors.slice(0, -1)),
      h("span.quiet", `Page ${cursors.length + 1}`),
      button("Next", next, [...cursors, next]),
    );
  }

  /** The cursor of each page after the first, up to this one. */
  get #cursors() {
    try {
      return [JSON.parse(this.#scope.query.pages)].flat();
    } catch {
      return [];
    }
  }

  /** The address has seconds since 1970, so that a link means the same in any time zone. */
  #time(title, field) {
    const date = new Date(this.#scope.query[field] * 1000 || NaN);
    const value = new Date(date - date.getTimezoneOffset() * 60_000).toJSON()?.slice(0, 16);
    const onchange = ({ target }) =>
      this.change({ [field]: String(new Date(target.value) / 1000 || "") }, true);
    const input = h("input", { type: "datetime-local", value, onchange });
    return h("label.check", { key: field }, title, input);
  }
}
