/** A JSON-RPC client that reconnects by itself, and sends its unanswered calls again. */

import type { Connection, Dial } from "./connection.js";
import {
  DependencyUnavailable,
  type ErrorObject,
  InDoubt,
  InvalidArgument,
  inDoubt,
  rebuild,
  TenureError,
  UnsupportedCapability,
} from "./errors.js";
import { parse, stringify } from "./json.js";
import { NEVER_RESENT, type Protocol, VERSION, type Welcome } from "./protocol.js";

export type Method = keyof Protocol["methods"];
export type Params<M extends Method> = Protocol["methods"][M]["params"];
export type Answer<M extends Method> = Protocol["methods"][M]["result"];

type Notifications = Protocol["notifications"];
export type Notification = {
  [Name in keyof Notifications]: { method: Name; params: Notifications[Name] };
}[keyof Notifications];

type Message = Notification | { id: number; result?: unknown; error?: ErrorObject };

/** What every call may have besides its own parameters. */
export interface Common {
  requestId?: string;
  forTenant?: string;
}

export interface ClientOptions {
  /** The tenant to act for, if the token is for every tenant. */
  tenant?: string;
  /** The person that such a token acts for, as the log is to name them. */
  user?: string;
  /** Calls fail once the host has been out of reach for this many seconds. The default is 60. */
  reconnectTimeout?: number;
}

const UNREAD_MAX = 2048;
const UNREAD_CHARACTERS_MAX = 16 * 1024 * 1024;
const HELLO = 0;

/** A call that cannot be resent lost its connection, or a subscription's reader fell behind. */
export class Interrupted extends Error {}

/** A call that is not answered yet, or a subscription. */
class OpenCall {
  timesSent = 0;
  outcome?: { value: unknown } | { error: unknown };
  readonly unread: [Notification, number][] = [];
  unreadCharacters = 0;
  wake = () => {};

  constructor(
    readonly id: number,
    readonly frame: string,
    readonly changes: boolean,
    readonly mayResend: boolean,
    readonly isSubscription: boolean,
  ) {}

  end(outcome: OpenCall["outcome"]): void {
    this.outcome ??= outcome;
    this.wake();
  }

  woken(): Promise<void> {
    return new Promise((resolve) => {
      this.wake = resolve;
    });
  }
}

export class Client {
  /** How many connections have ended. If it grew during a call, that may have been resent. */
  losses = 0;
  #welcome!: Welcome;
  #connection?: Connection;
  #connecting?: Promise<void>;
  #lastId = HELLO;
  readonly #open = new Map<number, OpenCall>();
  readonly #closing = new AbortController();

  /** Unless it is `eager`, a client with no open call stays disconnected until the next one. */
  private constructor(
    private readonly dial: Dial,
    private readonly options: ClientOptions,
    private readonly eager: boolean,
  ) {}

  /** The first connection gets one try, so that a wrong address is told at once. */
  static async start(dial: Dial, options: ClientOptions, eager = false): Promise<Client> {
    const client = new Client(dial, options, eager);
    await client.#connect();
    client.#stayConnected();
    return client;
  }

  get frameMaxBytes(): number {
    return this.#welcome.frameMaxBytes;
  }

  async close(): Promise<void> {
    for (const id of this.#open.keys()) this.#cancel(id); // Or a sidecar would stay to answer them.
    this.#closing.abort();
    this.#failAll(closed());
    await this.#connecting;
  }

  async call<M extends Method>(
    method: M,
    params: Params<M> & Common,
    signal?: AbortSignal,
  ): Promise<Answer<M>> {
    const call = this.#send(method, params, false, signal);
    const drop = this.#dropOnAbort(call, signal);
    while (!call.outcome) await call.woken();
    drop();
    if ("error" in call.outcome) throw call.outcome.error;
    return call.outcome.value as Answer<M>;
  }

  /** The notifications for a call. They end with its answer, unless that is a subscription. */
  async *listen<M extends Method>(
    method: M,
    params: Params<M> & Common,
    signal?: AbortSignal,
  ): AsyncGenerator<Notification, void> {
    const call = this.#send(method, params, true, signal);
    const drop = this.#dropOnAbort(call, signal);
    try {
      while (call.unread.length || !call.outcome) {
        signal?.throwIfAborted();
        const [notification, size] = call.unread.shift() ?? [undefined, 0];
        call.unreadCharacters -= size;
        if (notification) yield notification;
        else await call.woken();
      }
    } finally {
      drop();
    }
    if ("error" in call.outcome) throw call.outcome.error;
  }

  // ---- Sending ----

  #send(method: Method, params: Common, isSubscription: boolean, signal?: AbortSignal): OpenCall {
    signal?.throwIfAborted();
    if (this.#closing.signal.aborted) throw closed();
    if (!this.#welcome.methods.includes(method)) {
      throw new UnsupportedCapability(`The host has no method ${method}.`, "Upgrade it.");
    }
    const id = ++this.#lastId;
    const frame = stringify({ jsonrpc: "2.0", id, method, params });
    const limit = this.#welcome.frameMaxBytes;
    if (frame.length * 3 > limit && new TextEncoder().encode(frame).length > limit) {
      throw new InvalidArgument(
        `The request is larger than the limit of ${limit.toLocaleString("en")} bytes.`,
        "Send less, or raise the host's frame_max_bytes.",
      );
    }
    const mayResend = !isSubscription && !NEVER_RESENT.has(method);
    const call = new OpenCall(id, frame, "requestId" in params, mayResend, isSubscription);
    this.#open.set(id, call);
    if (this.#connection) this.#transmit(call);
    else this.#stayConnected();
    return call;
  }

  #transmit(call: OpenCall): void {
    call.timesSent++;
    this.#connection?.send(call.frame);
  }

  /** Returns the function that forgets the call, and tells the host so if it is still open. */
  #dropOnAbort(call: OpenCall, signal?: AbortSignal): () => void {
    const drop = () => {
      signal?.removeEventListener("abort", drop);
      if (this.#open.delete(call.id)) this.#cancel(call.id);
      if (signal?.aborted) call.end({ error: signal.reason });
    };
    signal?.addEventListener("abort", drop);
    return drop;
  }

  #cancel(id: number): void {
    this.#connection?.send(stringify({ jsonrpc: "2.0", method: "cancel", params: { id } }));
  }

  // ---- Connecting ----

  #stayConnected(): void {
    this.#connecting ??= this.#reconnectWhileNeeded();
  }

  async #reconnectWhileNeeded(): Promise<void> {
    const { signal } = this.#closing;
    const timeout = (this.options.reconnectTimeout ?? 60) * 1000;
    let failures = 0;
    let reachedAt = performance.now();
    do {
      const losses = this.losses;
      const error = await this.#runConnection();
      if (this.losses > losses) [failures, reachedAt] = [0, performance.now()];
      if (!error.retryable || performance.now() - reachedAt > timeout) {
        this.#failAll(error);
        break;
      }
      await pause(Math.min(1000, 20 * 2 ** failures++) * (0.5 + Math.random() / 2), signal);
    } while (!signal.aborted && (this.#open.size || this.eager));
    this.#connecting = undefined;
  }

  /** Connects if need be, and returns why there is no connection once there is none. */
  async #runConnection(): Promise<TenureError> {
    try {
      await (this.#connection ?? (await this.#connect())).closed;
      return hungUp();
    } catch (error) {
      return error instanceof TenureError ? error : unreachable(error);
    } finally {
      if (this.#connection) this.#lose();
    }
  }

  async #connect(): Promise<Connection> {
    const { tenant, user } = this.options;
    const hello = new OpenCall(HELLO, "", false, false, false);
    const receive = (frame: string) => {
      try {
        this.#receive(frame, hello);
      } catch {
        connection.close(); // It has ended in the middle of a frame.
      }
    };
    const connection = await this.dial(receive, this.#closing.signal);
    connection.closed.then(
      () => hello.end({ error: hungUp() }),
      (error) => hello.end({ error }),
    );
    const params: Params<"initialize"> = {
      protocolVersion: VERSION,
      capabilities: { batches: true },
      tenant,
      clientInfo: user ? { user } : undefined,
    };
    connection.send(stringify({ jsonrpc: "2.0", id: HELLO, method: "initialize", params }));
    while (!hello.outcome) await hello.woken();
    if ("error" in hello.outcome) {
      connection.close();
      throw hello.outcome.error;
    }
    [this.#welcome, this.#connection] = [hello.outcome.value as Welcome, connection];
    for (const call of this.#open.values()) this.#transmit(call);
    return connection;
  }

  #lose(): void {
    this.#connection = undefined;
    this.losses++;
    for (const call of this.#open.values()) {
      if (!call.mayResend) this.#end(call, { error: new Interrupted() });
    }
  }

  #failAll(error: TenureError): void {
    for (const call of this.#open.values()) {
      this.#end(call, { error: call.timesSent && call.changes ? inDoubt(error.message) : error });
    }
  }

  #end(call: OpenCall, outcome: OpenCall["outcome"]): void {
    this.#open.delete(call.id);
    call.end(outcome);
  }

  // ---- Receiving ----

  #receive(frame: string, hello: OpenCall): void {
    const messages = [parse(frame)].flat() as Message[];
    for (const message of messages) {
      if ("method" in message) {
        this.#notify(message, frame.length / messages.length);
        continue;
      }
      const call = message.id === HELLO ? hello : this.#open.get(message.id);
      if (call && message.error) {
        const error = rebuild(message.error);
        // A second attempt that is turned away says nothing of the first.
        const isOpen = call.changes && call.timesSent > 1 && error.retryable;
        const doubt = isOpen && !(error instanceof InDoubt) && inDoubt(error.message);
        this.#end(call, { error: doubt || error });
      } else if (call && !(call.isSubscription && message.result)) {
        this.#end(call, { value: message.result });
      }
    }
  }

  #notify(notification: Notification, size: number): void {
    const call = this.#open.get(notification.params.subscription as number);
    if (!call) return;
    if (notification.method === "error") {
      this.#end(call, { error: rebuild(notification.params) });
    } else if (call.unread.length >= UNREAD_MAX || call.unreadCharacters >= UNREAD_CHARACTERS_MAX) {
      this.#cancel(call.id);
      this.#end(call, { error: new Interrupted() });
    } else {
      call.unread.push([notification, size]);
      call.unreadCharacters += size;
      call.wake();
    }
  }
}

function pause(milliseconds: number, signal: AbortSignal): Promise<void> {
  return new Promise((resolve) => {
    const done = () => {
      clearTimeout(timer);
      signal.removeEventListener("abort", done);
      resolve();
    };
    const timer = setTimeout(done, signal.aborted ? 0 : milliseconds);
    signal.addEventListener("abort", done);
  });
}

function closed(): TenureError {
  return new DependencyUnavailable("The runtime has been closed.", "Connect again.");
}

function hungUp(): TenureError {
  return new DependencyUnavailable("The host closed the connection.", "Check that it is running.");
}

export function unreachable(cause: unknown): TenureError {
  const why = cause instanceof Error ? cause.message || cause.name : cause;
  return new DependencyUnavailable(
    `The host cannot be reached: ${why}.`,
    "Check that it is running, and its address.",
  );
}
