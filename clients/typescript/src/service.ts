/** The protocol's methods for one tenant, with what a lost connection means for each. */

import { type Answer, type Client, Interrupted, type Method, type Params } from "./client.js";
import { InvalidArgument, inDoubt, NotFound, RateLimited } from "./errors.js";
import { type FilePart, hasData } from "./files.js";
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
  /** In the phase `reasoning`, all of it so far. */
  reasoning?: string;
}

export class Service {
  /** For each session with an input whose files are on their way, the last change in line. */
  readonly #held = new Map<string, Promise<unknown>>();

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
      const ready = this.#inOrder(method, params);
      return await this.read(method, { ...(ready ? await ready : params), requestId });
    } catch (error) {
      throw error instanceof Interrupted ? inDoubt("The connection was lost.") : error;
    }
  }

  /** Sends a file in pieces that each fit in a frame. Its id is theirs, joined. */
  async upload(sessionId: string, { data, ...about }: FilePart): Promise<FilePart> {
    if (data === undefined) {
      throw new InvalidArgument("Only a file's bytes can be uploaded.", "Pass file(bytes, type).");
    }
    const [ids, size] = [[] as unknown[], this.#pieceSize];
    const { media_type: mediaType, name } = about;
    for (let at = 0; at < (data.length || 1); at += size) {
      const piece = { sessionId, data: data.slice(at, at + size), mediaType, name };
      ids.push((await this.read("file.upload", piece)).id);
    }
    return { ...about, id: ids.join("+") };
  }

  get #pieceSize(): number {
    return Math.floor(this.client.frameMaxBytes / 8) * 4;
  }

  /** Uploads the files that are too large for a frame. Later changes wait, so as not to overtake. */
  #inOrder<P>(method: Method, params: P): Promise<P> | undefined {
    const { sessionId = "", content } = params as { sessionId?: string; content?: unknown };
    const parts = method === "session.sendMessage" ? [content].flat() : [];
    const size = parts.filter(hasData).reduce((sum, part) => sum + part.data.length, 0);
    const earlier = this.#held.get(sessionId);
    if (size <= this.#pieceSize && !earlier) return undefined;
    const ready = (async () => {
      await earlier;
      if (size <= this.#pieceSize) return params;
      const sent = [];
      for (const part of parts)
        sent.push(hasData(part) ? await this.upload(sessionId, part) : part);
      return { ...params, content: Array.isArray(content) ? sent : sent[0] };
    })();
    const release = () => this.#held.get(sessionId) === done && this.#held.delete(sessionId);
    const done: Promise<unknown> = ready.then(release, release);
    this.#held.set(sessionId, done);
    return ready;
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
        const { name, progress, inputIds, reasoning } = params;
        yield { kind: "phase", name, progress, inputIds, ...(reasoning ? { reasoning } : {}) };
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
