/** A turn's live text, put together across connections. */

/** A piece of a turn's text, to be added after taking back the last `discard` characters. */
export class Delta {
  readonly kind = "delta";

  /** `discard` counts as `length` does. It is 0 unless a step runs again and says something else. */
  constructor(
    readonly text: string,
    readonly discard: number,
    readonly inputIds: string[],
  ) {}

  /** The whole text after this delta. */
  apply(soFar: string): string {
    return (this.discard ? soFar.slice(0, -this.discard) : soFar) + this.text;
  }

  toString(): string {
    return this.text;
  }
}

/** Each subscription sends a turn's text from its start. This gives the reader only what is new. */
export class StreamedText {
  #inputIds: string[] = [];
  /** What this subscription has sent. */
  #received = "";
  /** What the reader has beyond that, from an earlier subscription. */
  #ahead = "";

  isOf(inputIds: string[]): boolean {
    return inputIds.some((id) => this.#inputIds.includes(id));
  }

  startOver(): void {
    [this.#received, this.#ahead] = ["", this.#received + this.#ahead];
  }

  /** `discard` is in code points, as the host counts. */
  receive(text: string, discard: number, inputIds: string[]): Delta | undefined {
    if (!this.isOf(inputIds)) this.#received = this.#ahead = "";
    this.#inputIds = inputIds;
    if (discard) {
      const kept = Array.from(this.#received).slice(0, -discard).join("");
      [this.#received, this.#ahead] = [kept, this.#received.slice(kept.length) + this.#ahead];
    }
    const agreed = commonPrefix(text, this.#ahead);
    this.#received += text;
    this.#ahead = this.#ahead.slice(agreed);
    return agreed < text.length || discard ? this.#diverge(text.slice(agreed)) : undefined;
  }

  /** Takes back what the latest subscription, if it sent any text, stopped short of. */
  finish(): Delta | undefined {
    const last = this.#received ? this.#diverge("") : undefined;
    this.#inputIds = [];
    return last;
  }

  #diverge(text: string): Delta | undefined {
    const discard = this.#ahead.length;
    this.#ahead = "";
    return text || discard ? new Delta(text, discard, this.#inputIds) : undefined;
  }
}

/** The length of the start that two texts share. It never ends inside a character. */
function commonPrefix(text: string, other: string): number {
  let length = 0;
  for (const character of other && text) {
    if (!other.startsWith(character, length)) break;
    length += character.length;
  }
  return length;
}
