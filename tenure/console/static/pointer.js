// Keeps the page still under the pointer, so that a click lands on what it was aimed at.

import { now } from "./format.js";

/** How long a person needs to notice that another button has come under the pointer. */
const NOTICE_SECONDS = 1;
/** A pointer that has been still for this long is not on its way to anything. */
const AIM_SECONDS = 3;
const PRESS_MAX_MS = 1000;
const GONE_MAX = 200;

let position = null;
let press = null;
let arrival = null;

const underPointer = () => position && document.elementFromPoint(position.x, position.y);
const actionUnderPointer = () => underPointer()?.closest("[data-action]")?.dataset.action;

function track({ clientX: x, clientY: y }) {
  position = { x, y, at: now() };
}

/** The click comes after this event, so a redraw waits a little longer. */
function release() {
  if (press) setTimeout(press.resolve);
  press = null;
}

addEventListener("pointermove", track);
addEventListener("pointerdown", (event) => {
  track(event);
  release();
  press = Promise.withResolvers();
  setTimeout(press.resolve, PRESS_MAX_MS);
});
addEventListener("pointerup", release);
addEventListener("pointercancel", release);

/** Settles once no press is under way. A redraw in the middle of one would lose or divert it. */
export const released = () => press?.promise ?? Promise.resolve();

/** Whether the pointer is moving about in an element that matches `selector`. */
export const isMovingIn = (selector) =>
  now() - position?.at < AIM_SECONDS && Boolean(underPointer()?.closest(selector));

/** Runs `redraw`, and notes any action that it brings under the pointer. */
export function watchingPointer(redraw) {
  const before = actionUnderPointer();
  redraw();
  const action = actionUnderPointer();
  if (action && action !== before) arrival = { action, at: now() };
}

/** Whether this action came under the pointer too late for a click to have been meant for it. */
export const hasJustArrived = (action) =>
  arrival?.action === action && now() - arrival.at < NOTICE_SECONDS;

/** The order of a list that has buttons. An item keeps its place, even when it has gone. */
export class Places {
  #entries = new Map();
  #keyOf;
  #linger;

  /** What has gone stays for `linger` seconds, and then until the pointer is away from buttons. */
  constructor(keyOf, linger = Infinity) {
    [this.#keyOf, this.#linger] = [keyOf, linger];
  }

  /** Gives `{item, gone}` for each of `items` and each that was there before. New ones go last. */
  of(items) {
    const present = new Map(items.map((item) => [this.#keyOf(item), item]));
    for (const [key, item] of present) this.#entries.set(key, { item, gone: false });
    const absent = [...this.#entries].filter(([key]) => !present.has(key));
    const isAiming = underPointer()?.closest(".card")?.querySelector("[data-action]");
    for (const [at, [key, entry]] of absent.entries()) {
      Object.assign(entry, { gone: true, since: entry.since ?? now() });
      const isOver = !isAiming && now() - entry.since > this.#linger;
      if (isOver || absent.length - at > GONE_MAX) this.#entries.delete(key);
    }
    return [...this.#entries.values()];
  }

  clear() {
    this.#entries.clear();
  }
}
