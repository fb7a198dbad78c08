/** The protocol's methods for one tenant, with what a lost connection means for each. */

import { type Answer, type Client, Interrupted, type Method, type Params } from "./client.js";
import { inDoubt, NotFound, RateLimited } from "./errors.js";
import { newId } from "./ids.js";
import type { Deletion, Envelope, Receipt } from "./protocol.js";
import { type Delta, StreamedText } from "./text.js";

/** A committed event. The keys of its payload are as the log has them. */
export type SessionEvent = Envelope & { kind: "event" };

/** What a turn says it is doing. `progress` runs from 0 to 1. */
export interface Phase {
  kind: "phase";
  name: string;
  progress: number | null;
  inputIds: string[];
}

export class Service {
  constructor(
    readonly client: Client,
    private readonly forTenant?: string,
  ) {}

  /** Calls a method that changes nothing. */
  read<M extends Method>(method: M, params: Params<M>, signal?: AbortSignal): Promise<Answer<M>> {
    return this.client.call(method, { ...params, forTenant: this.forTenant }, signal);
  }

  /** Calls a method that is to act once, however often it has to be sent. */
  async change<M extends Method>(
    method: M,
    params: Params<M>,
    requestId = newId(),
  ): Promise<Answer<M>> {
    try {
      return await this.read(method, { ...params, requestId });
    } catch (error) {
      throw error instanceof Interrupted ? inDoubt("The connection was lost.") : error;
    }
  }

  async send(params: Params<"session.sendMessage">): Promise<Receipt> {
    const [losses, requestId] = [this.client.losses, newId()];
    const receipt = await this.change("session.sendMessage", params, requestId).catch((error) => {
      if (!(error instanceof RateLimited)) throw error;
      return rejection(params.inputId ?? requestId, error);
    });
    if (this.client.losses === losses) return receipt;
    // A second attempt that is turned away says nothing of the first.
    if (receipt.code === "DEPENDENCY_UNAVAILABLE") throw inDoubt(receipt.reason ?? "");
    return params.inputId ? receipt : { ...receipt, duplicate: false };
  }

  /** It is sent again only if the session is gone, lest it delete a new one of the same id. */
  async delete(sessionId: string): Promise<Deletion> {
    try {
      return await this.read("session.delete", { sessionId, requestId: newId() } as never);
    } catch (error) {
      if (!(error instanceof Interrupted)) throw error;
    }
    if (await unlessNotFound(this.read("session.snapshot", { sessionId }))) {
      throw inDoubt("The connection was lost, and a session has that id.");
    }
    const rest = await unlessNotFound(this.delete(sessionId)); // Its sub-agents may be left.
    return { pending: false, ...rest, sessions: (rest?.sessions ?? 0) + 1 };
  }

  async *follow(
    sessionId: string,
    fromSeq: number,
    live: boolean,
    signal?: AbortSignal,
  ): AsyncGenerator<SessionEvent | Delta | Phase, void> {
    const text = new StreamedText();
    const position = { sessionId, fromSeq, live };
    for await (const { method, params } of this.#listen("session.resume", position, text, signal)) {
      if (method === "delta") {
        yield* some(text.receive(params.text, params.discard, params.inputIds));
      } else if (method === "agent.phase") {
        const { name, progress, inputIds } = params;
        yield { kind: "phase", name, progress, inputIds };
      } else if (method === "event") {
        const { subscription: _, ...event } = params;
        position.fromSeq = event.seq;
        const ended = event.type === "turn.ended" && (event.payload.input_ids as string[]);
        if (ended && text.isOf(ended)) yield* some(text.finish());
        yield { kind: "event", ...event };
      }
    }
  }

  async *stream(
    sessionId: string,
    inputId: string,
    signal?: AbortSignal,
  ): AsyncGenerator<Delta, void> {
    const text = new StreamedText();
    const input = { sessionId, inputId };
    for await (const { method, params } of this.#listen("session.stream", input, text, signal)) {
      if (method === "delta")
        yield* some(text.receive(params.text, params.discard, params.inputIds));
    }
    yield* some(text.finish());
  }

  /** Subscribes again after each interruption, with `params` as they are by then. */
  async *#listen<M extends Method>(
    method: M,
    params: Params<M>,
    text: StreamedText,
    signal?: AbortSignal,
  ) {
    while (true) {
      try {
        return yield* this.client.listen(method, { ...params, forTenant: this.forTenant }, signal);
      } catch (error) {
        if (!(error instanceof Interrupted)) throw error;
        text.startOver();
      }
    }
  }
}

function some<T>(value: T | undefined): T[] {
  return value === undefined ? [] : [value];
}

async function unlessNotFound<T>(answer: Promise<T>): Promise<T | undefined> {
  try {
    return await answer;
  } catch (error) {
    if (error instanceof NotFound) return undefined;
    throw error;
  }
}

function rejection(inputId: string, { code, message, suggestion }: RateLimited): Receipt {
  const unplaced = { duplicate: false, position: null, mergedInto: null };
  const why = { code, reason: message, suggestion, retryAfterMs: 1000 } as const;
  return { status: "rejected", inputId, ...unplaced, ...why };
}
