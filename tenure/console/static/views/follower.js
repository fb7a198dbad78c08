// Follows one session's events and live text. After a disconnect it resumes from the last seq.

const WINDOW = 300;
const RETRY_MS = 500;

export class Follower {
  events = [];
  /** The latest turn's `text` and `phase`, and the `input` that began it. */
  live = null;

  #scope;
  #sessionId;
  #onEvent;
  #kept = WINDOW;
  #after;
  #textComesAgain = false;

  constructor(scope, sessionId, lastSeq, onEvent) {
    this.#scope = scope;
    this.#sessionId = sessionId;
    this.#onEvent = onEvent;
    this.#after = Math.max(0, lastSeq - WINDOW);
    this.#follow();
  }

  get hasEarlier() {
    const [first] = this.events;
    return first?.seq > 1 && first.type !== "session.snapshot";
  }

  async loadEarlier() {
    const end = this.events[0].seq;
    const earlier = [];
    for (let fromSeq = Math.max(0, end - 1 - WINDOW); fromSeq < end - 1; ) {
      const sessionId = this.#sessionId;
      const page = await this.#scope.client.call("session.events", { sessionId, fromSeq });
      earlier.push(...page.filter(({ seq }) => seq < end));
      fromSeq = page.at(-1)?.seq ?? end;
    }
    if (this.events[0].seq !== end) return;
    this.#kept += 2 * WINDOW;
    this.events.unshift(...earlier);
    this.#scope.redraw();
  }

  async #follow() {
    const { client, signal } = this.#scope;
    while (!signal.aborted) {
      if (client.status === "live") {
        this.#textComesAgain = true;
        const params = { sessionId: this.#sessionId, fromSeq: this.#after };
        // The view's own poll says what is wrong.
        const ended = client.subscribe("session.resume", params, this.#onNotification, signal);
        await ended.catch(() => {});
      }
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
  }

  #onNotification = (kind, params) => {
    if (kind === "event") this.#addEvent(params);
    else if (kind === "delta") this.#addText(params);
    else if (kind === "agent.phase") this.#liveFor(params).phase = params;
    this.#scope.redraw();
  };

  #addEvent(event) {
    this.#after = event.seq;
    if (this.events.push(event) > this.#kept) this.events.shift();
    this.#onEvent();
  }

  /** A new subscription gets the turn's text from its start. */
  #addText(delta) {
    const live = this.#liveFor(delta);
    if (this.#textComesAgain) live.text = "";
    this.#textComesAgain = false;
    if (delta.discard) live.text = [...live.text].slice(0, -delta.discard).join("");
    live.text += delta.text;
  }

  #liveFor({ inputIds: [input] }) {
    if (this.live?.input !== input) this.live = { input, text: "", phase: null };
    return this.live;
  }
}
