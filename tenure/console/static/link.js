// The connection to the host. It comes back by itself, for as long as the page is open.

import { parseExactly } from "./format.js";

const RETRY_MS = 1000;
const PING_MS = 5000;
const SILENCE_MS = 20_000;
const ROLES = ["reader", "client", "operator"];

export class Refusal extends Error {
  constructor({ message, data }) {
    super([message, data?.suggestion].filter(Boolean).join(" "));
    this.code = data?.code;
  }
}

export class Link extends EventTarget {
  /** "connecting", "live", "lost" or "refused". A "change" event follows each move. */
  status = "connecting";
  reason = "";
  welcome = null;

  #credentials;
  #socket;
  #lastId = 0;
  #heardAt = 0;
  #calls = new Map();
  #listeners = new Map();

  constructor(credentials) {
    super();
    this.#credentials = credentials;
    this.#dial();
    setInterval(() => this.#ping(), PING_MS);
  }

  /** Whether to offer an action. The host decides whether to allow it. */
  may(role) {
    return ROLES.indexOf(this.welcome?.role) >= ROLES.indexOf(role);
  }

  call(method, params = {}) {
    if (this.#socket?.readyState !== WebSocket.OPEN) {
      return Promise.reject(new Error("There is no connection to the host."));
    }
    const id = ++this.#lastId;
    this.#socket.send(JSON.stringify({ jsonrpc: "2.0", id, method, params }));
    return new Promise((resolve, reject) => this.#calls.set(id, { resolve, reject }));
  }

  /** Passes each notification to `hear`, until `signal`. It rejects if it ends for another cause. */
  subscribe(method, params, hear, signal) {
    return new Promise((resolve, reject) => {
      const id = this.#lastId + 1;
      const cancel = () => {
        this.call("cancel", { id }).catch(() => {});
        end(resolve);
      };
      const end = (settle, error) => {
        this.#listeners.delete(id);
        signal.removeEventListener("abort", cancel);
        settle(error);
      };
      this.#listeners.set(id, { hear, fail: (error) => end(reject, error) });
      signal.addEventListener("abort", cancel);
      this.call(method, params).catch((error) => end(reject, error));
    });
  }

  #dial() {
    const { token } = this.#credentials;
    const address = new URL("rpc", location.href).href.replace(/^http/, "ws");
    const socket = new WebSocket(address, token ? ["tenure", `bearer.${token}`] : ["tenure"]);
    socket.onopen = () => this.#greet();
    socket.onclose = ({ reason }) => this.#drop(reason);
    socket.onmessage = ({ data }) => {
      this.#heardAt = Date.now();
      for (const frame of [parseExactly(data)].flat()) this.#take(frame);
    };
    this.#socket = socket;
    this.#heardAt = Date.now();
  }

  async #greet() {
    const { tenant, user } = this.#credentials;
    const hello = { protocolVersion: "1.0", capabilities: { batches: true }, tenant };
    try {
      this.welcome = await this.call("initialize", { ...hello, clientInfo: { user } });
      this.#move("live");
    } catch (error) {
      if (error instanceof Refusal) this.#drop(error.message);
    }
  }

  #take({ id, result, error, method, params }) {
    if (method) {
      const listener = this.#listeners.get(params.subscription);
      if (method === "error") listener?.fail(new Refusal(params));
      else listener?.hear(method, params);
    } else {
      const call = this.#calls.get(id);
      this.#calls.delete(id);
      if (error) call?.reject(new Refusal(error));
      else call?.resolve(result);
    }
  }

  /** A network that has gone closes nothing. Cancelling no call is the cheapest thing to ask. */
  #ping() {
    if (!this.#socket || document.hidden) this.#heardAt = Date.now();
    else if (Date.now() - this.#heardAt > SILENCE_MS) this.#drop("The host does not answer.");
    else this.call("cancel", { id: 0 }).catch(() => {});
  }

  async #drop(reason) {
    const socket = this.#socket;
    this.#socket = socket.onopen = socket.onclose = socket.onmessage = null;
    socket.close();
    const lost = new Error("The connection was lost, so it is not known if this took effect.");
    for (const call of this.#calls.values()) call.reject(lost);
    for (const listener of this.#listeners.values()) listener.fail(lost);
    this.#calls.clear();
    if (this.welcome) this.#move("lost", reason);
    if (await this.#isUnknown()) return this.#move("refused");
    this.#move("lost", reason);
    setTimeout(() => this.#dial(), RETRY_MS);
  }

  /** A browser does not say why a WebSocket was refused, so this asks over HTTP. */
  async #isUnknown() {
    const { token } = this.#credentials;
    const headers = token ? { Authorization: `Bearer ${token}` } : {};
    const request = { method: "HEAD", headers, signal: AbortSignal.timeout(PING_MS) };
    const answer = await fetch("api/v1/diagnostics", request).catch(() => null);
    return answer?.status === 401;
  }

  #move(status, reason = "") {
    Object.assign(this, { status, reason });
    this.dispatchEvent(new Event("change"));
  }
}
