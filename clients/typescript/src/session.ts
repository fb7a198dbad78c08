/** `Session`: a handle on one conversation or task. */

import type { Params } from "./client.js";
import { InvalidArgument } from "./errors.js";
import type { FilePart } from "./files.js";
import { newId } from "./ids.js";
import { PAGE_MAX } from "./paging.js";
import type { Answered, Deletion, PastTurn, Receipt, Result, Snapshot } from "./protocol.js";
import type { Phase, Service, SessionEvent } from "./service.js";
import type { Delta } from "./text.js";

/** What a session is made with, by its first input. */
export type SessionOptions = Omit<Params<"session.create">, "sessionId">;

/** What happens to an input that finds its session busy. */
export type Policy = "queue" | "reject" | "interrupt" | "coalesce" | "steer";

export type SendOptions = { policy?: Policy } & Omit<
  Params<"session.sendMessage">,
  "sessionId" | "content" | "policy" | "agent" | "metadata" | "sessionBudget"
>;

/** `signal` ends the wait. It cancels no turn. */
export interface Abortable {
  signal?: AbortSignal;
}

/** A handle on one session. A caller that stops waiting, or goes away, cancels nothing. */
export class Session {
  readonly #service: Service;
  readonly #options: SessionOptions;

  constructor(
    service: Service,
    readonly id: string,
    options: SessionOptions = {},
  ) {
    const { agent, metadata, budget, ...others } = options;
    for (const name of Object.keys(others satisfies Record<string, never>)) {
      throw new InvalidArgument(
        `A session has no option ${name}.`,
        "Use agent, metadata or budget.",
      );
    }
    [this.#service, this.#options] = [service, { agent, metadata, budget }];
  }

  // ---- Inputs ----

  /**
   * Returns once the input is committed or rejected. It does not wait for the turn.
   *
   * Sending an `inputId` again is safe. `policy` says what happens if the session is busy.
   */
  send(content: unknown, options: SendOptions = {}): Promise<Receipt> {
    const { agent, metadata, budget: sessionBudget } = this.#options;
    const first = { agent, metadata, sessionBudget };
    return this.#service.send({ ...options, ...first, sessionId: this.id, content });
  }

  /** Sends an input that the running turn may read. If it does not, the input runs next. */
  steer(text: unknown, options: { inputId?: string } = {}): Promise<Receipt> {
    return this.send(text, { ...options, policy: "steer" });
  }

  /** Sends a signal for `turn.receive`. The same `name` and `id` again count once. */
  async signal(name: string, value?: unknown, { id }: { id?: string } = {}): Promise<void> {
    const signal = { ...this.#options, sessionId: this.id, name, value, id };
    await this.#service.change("session.signal", signal);
  }

  /** Stores a file for a day, and returns a small part that stands for it in an input. */
  upload(file: FilePart): Promise<FilePart> {
    return this.#service.upload(this.id, file);
  }

  /** The file with an id that `upload`, or `history` with `fileIds`, has given. */
  async download(id: string): Promise<FilePart> {
    const part: unknown = await this.#service.read("file.download", { sessionId: this.id, id });
    return part as FilePart;
  }

  /** Drops a waiting input. It throws `Conflict` if the agent has it already. */
  async withdraw(inputId: string): Promise<void> {
    await this.#service.change("session.withdraw", { sessionId: this.id, inputId });
  }

  /** Waits for the input's outcome. */
  result(inputId: string, { signal }: Abortable = {}): Promise<Result> {
    return this.#service.read("session.result", { sessionId: this.id, inputId }, signal);
  }

  // ---- Control ----

  /** Makes the session now rather than with its first input. Doing so twice is fine. */
  async create(): Promise<void> {
    await this.#service.change("session.create", { ...this.#options, sessionId: this.id });
  }

  /** Cancels the current turn, and says whether there was one. Waiting inputs stay. */
  interrupt({ turn }: { turn?: number } = {}): Promise<boolean> {
    return this.#service.change("session.interrupt", { sessionId: this.id, turn });
  }

  /** Holds the turn at its next recorded call, and starts no other. */
  async pause(): Promise<void> {
    await this.#service.change("session.pause", { sessionId: this.id });
  }

  /** Ends a pause. */
  async resume(): Promise<void> {
    await this.#service.change("session.resumeRun", { sessionId: this.id });
  }

  /** Runs the failed turn again. What it had finished is not done a second time. */
  retry({ turn }: { turn?: number } = {}): Promise<Receipt> {
    return this.#service.change("session.retry", { sessionId: this.id, turn });
  }

  /** Ends a held turn as failed, and runs none of its code. It can still be retried. */
  async fail(reason?: string, { turn }: { turn?: number } = {}): Promise<void> {
    await this.#service.change("session.fail", { sessionId: this.id, reason, turn });
  }

  /** Adds to the budget, and resumes a session that was paused for the lack of it. */
  async topUp(amounts: Record<string, number>): Promise<void> {
    await this.#service.change("session.topUp", { sessionId: this.id, amounts });
  }

  /** Changes the title, the metadata or both. A running turn goes on seeing what it began with. */
  async update(changes: Omit<Params<"session.update">, "sessionId">): Promise<void> {
    await this.#service.change("session.update", { ...changes, sessionId: this.id });
  }

  /** A new session with this one's state and history as of a turn, the last by default. */
  async fork(id = newId(), { afterTurn }: { afterTurn?: number } = {}): Promise<Session> {
    await this.#service.change("session.fork", { sessionId: this.id, newId: id, afterTurn });
    return new Session(this.#service, id);
  }

  /**
   * Takes the later turns out of the history, and puts the state back. The log keeps them.
   *
   * If they ran effects it throws `Conflict`, unless `effects` is `"keep"`.
   */
  async rewind(afterTurn: number, options: { effects?: "refuse" | "keep" } = {}): Promise<void> {
    await this.#service.change("session.rewind", { ...options, sessionId: this.id, afterTurn });
  }

  /** Drops waiting inputs, and completes the session once its turn has ended. */
  async close(): Promise<void> {
    await this.#service.change("session.close", { sessionId: this.id });
  }

  /** Hides a completed session from listings. */
  async archive(): Promise<void> {
    await this.#service.change("session.archive", { sessionId: this.id });
  }

  /** Erases the session and its sub-agents for good. Its forks stay. */
  delete(): Promise<Deletion> {
    return this.#service.delete(this.id);
  }

  // ---- Decisions ----

  /** Grants an approval. `arguments` changes a request that was marked editable. */
  approve(id: string, options: { reason?: string; arguments?: unknown } = {}): Promise<Answered> {
    const answer = { ...options, id, decision: "approve" } as const;
    return this.#service.change("approval.respond", { ...answer, sessionId: this.id });
  }

  /** Refuses an approval. The agent is told the `reason`. */
  deny(id: string, options: { reason?: string } = {}): Promise<Answered> {
    const answer = { ...options, id, decision: "deny" } as const;
    return this.#service.change("approval.respond", { ...answer, sessionId: this.id });
  }

  /** Answers a question. A value that does not fit is refused, and the question stays open. */
  answer(id: string, value: unknown): Promise<Answered> {
    return this.#service.change("question.answer", { sessionId: this.id, id, value });
  }

  /** Settles an uncertain effect: it took place, it may run again, or it is to fail. */
  resolve(
    id: string,
    verdict: Params<"effect.resolve">["verdict"],
    result?: unknown,
    { reason }: { reason?: string } = {},
  ): Promise<Answered> {
    return this.#service.change("effect.resolve", {
      sessionId: this.id,
      id,
      verdict,
      result,
      reason,
    });
  }

  /** How an approval, a question or a confirmation was closed. It is null while it is open. */
  answerTo(id: string): Promise<Answered | null> {
    return this.#service.read("session.answerTo", { sessionId: this.id, id });
  }

  // ---- Watching ----

  /** The session as of its last event, archived or not. */
  snapshot(): Promise<Snapshot> {
    return this.#service.read("session.snapshot", { sessionId: this.id });
  }

  /**
   * The finished turns, oldest first, or only the `last` so many.
   *
   * To page backwards, pass the first turn's number as `before`.
   */
  async history(
    last?: number,
    options: Omit<Params<"session.history">, "sessionId" | "last"> = {},
  ): Promise<PastTurn[]> {
    if (!(last === undefined || Number.isInteger(last))) {
      throw new InvalidArgument("last must be a whole number.", "Write history(20, { before }).");
    }
    let turns: PastTurn[] = [];
    while (true) {
      const rest = {
        last: last && last - turns.length,
        before: turns[0]?.number ?? options.before,
      };
      const page = await this.#service.read("session.history", {
        ...options,
        ...rest,
        sessionId: this.id,
      });
      turns = [...page, ...turns];
      if (page.length < PAGE_MAX || turns.length === last) return turns;
    }
  }

  /** The ids of the session's forks, its sub-agents' forks, and the forks of those. */
  forks(): Promise<string[]> {
    return this.#service.read("session.forks", { sessionId: this.id });
  }

  /** Where the agent's code is just now, as the lines of a traceback. */
  stack(): Promise<string[]> {
    return this.#service.read("session.stack", { sessionId: this.id });
  }

  /** The events after a seq, up to the tail or, with `follow`, for good. */
  async *events(
    after = 0,
    { follow, signal }: { follow?: boolean } & Abortable = {},
  ): AsyncGenerator<SessionEvent, void> {
    if (follow) {
      return yield* this.#service.follow(
        this.id,
        after,
        false,
        signal,
      ) as AsyncGenerator<SessionEvent>;
    }
    for (let fromSeq: number | undefined = after; fromSeq !== undefined; ) {
      const position: Params<"session.events"> = { sessionId: this.id, fromSeq };
      const page = await this.#service.read("session.events", position, signal);
      for (const event of page) yield { kind: "event", ...event };
      fromSeq = page.at(-1)?.seq;
    }
  }

  /** The text of the input's turn, from its start until it ends. */
  stream(inputId: string, { signal }: Abortable = {}): AsyncGenerator<Delta, void> {
    return this.#service.stream(this.id, inputId, signal);
  }

  /** The events after a seq for good, with live deltas and phases in between. */
  watch(after = 0, { signal }: Abortable = {}): AsyncGenerator<SessionEvent | Delta | Phase, void> {
    return this.#service.follow(this.id, after, true, signal);
  }
}
