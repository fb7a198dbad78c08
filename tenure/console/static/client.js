// A JSON-RPC client of the host, over a WebSocket. It reconnects for as long as the page is open.

import { now, parseExactly } from "./format.js";

const RETRY_MS = 1000;
const PING_MS = 5000;
const SILENCE_MS = 20_000;
const ROLES = ["reader", "client", "operator"];
/** Trying again would not help with these. */
const REFUSALS = ["PERMISSION_DENIED", "INVALID_ARGUMENT"];

class RpcError extends Error {
  constructor({ message, data }) {
    super([message, data?.suggestion].filter(Boolean).join(" "));
    this.code = data?.code;
  }
}

export class ConnectionLost extends Error {}

export class Client extends EventTarget {
  /** "connecting", "live", "lost" or "refused". A "change" event follows each change. */
  status = "connecting";
  reason = "";
  /** When `status` last changed. */
  since = 0;
  welcome = null;
  /** Whether the page comes from `tenure console`. It is known once the host has refused. */
  isRelayed = false;

  #credentials;
  #socket;
  #lastId = 0;
  #lastFrameAt = 0;
  #calls = new Map();
  #listeners = new Map();

  constructor(credentials) {
    super();
    this.#credentials = credentials;
    this.#connect();
    setInterval(() => this.#ping(), PING_MS);
  }

  /** Whether to offer an action. The host decides whether to allow it. */
  may(role) {
    return ROLES.indexOf(this.welcome?.role) >= ROLES.indexOf(role);
  }

  get mayReadHost() {
    return this.may("operator") && this.welcome.allTenants && this.welcome.running;
  }

  call(method, params = {}) {
    if (this.#socket?.readyState !== WebSocket.OPEN) {
      return Promise.reject(new ConnectionLost("There is no connection to the host."));
    }
    const id = ++this.#lastId;
    this.#socket.send(JSON.stringify({ jsonrpc: "2.0", id, method, params }));
    return new Promise((resolve, reject) => this.#calls.set(id, { resolve, reject }));
  }

  /** Passes each notification to `notify` until `signal` aborts. Any other end rejects. */
  subscribe(method, params, notify, signal) {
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
      this.#listeners.set(id, { notify, fail: (error) => end(reject, error) });
      signal.addEventListener("abort", cancel);
      this.call(method, params).catch((error) => end(reject, error));
    });
  }

  #connect() {
    const { token } = this.#credentials;
    const address = new URL("rpc", location.href).href.replace(/^http/, "ws");
    const socket = new WebSocket(address, token ? ["tenure", `bearer.${token}`] : ["tenure"]);
    socket.onopen = () => this.#initialize();
    socket.onclose = ({ reason }) => this.#drop(reason);
    socket.onmessage = ({ data }) => {
      this.#lastFrameAt = Date.now();
      for (const frame of [parseExactly(data)].flat()) this.#onFrame(frame);
    };
    this.#socket = socket;
    this.#lastFrameAt = Date.now();
  }

  async #initialize() {
    const { tenant, user } = this.#credentials;
    const hello = { protocolVersion: "1.1", capabilities: { batches: true }, tenant };
    try {
      this.welcome = await this.call("initialize", { ...hello, clientInfo: { user } });
      if (this.welcome.staff) this.#setStatus("live");
      else this.#refuse("The console is for staff, and you are signed in as an end user.");
    } catch (error) {
      if (REFUSALS.includes(error.code)) this.#refuse(error.message);
      else if (error instanceof RpcError) this.#drop(error.message);
    }
  }

  #refuse(reason) {
    this.#close();
    this.#setStatus("refused", reason);
  }

  #onFrame({ id, result, error, method, params }) {
    if (method) {
      const listener = this.#listeners.get(params.subscription);
      if (method === "error") listener?.fail(new RpcError(params));
      else listener?.notify(method, params);
    } else {
      const call = this.#calls.get(id);
      this.#calls.delete(id);
      if (error) call?.reject(new RpcError(error));
      else call?.resolve(result);
    }
  }

  /** Detects a dead network, which closes no socket. An empty `cancel` is the cheapest ping. */
  #ping() {
    if (!this.#socket || document.hidden) this.#lastFrameAt = Date.now();
    else if (Date.now() - this.#lastFrameAt > SILENCE_MS) this.#drop("The host does not answer.");
    else this.call("cancel", { id: 0 }).catch(() => {});
  }

  #close() {
    const socket = this.#socket;
    this.#socket = socket.onopen = socket.onclose = socket.onmessage = null;
    socket.close();
    const lost = new ConnectionLost("The connection was lost, so the outcome is not known.");
    for (const call of this.#calls.values()) call.reject(lost);
    for (const listener of this.#listeners.values()) listener.fail(lost);
    this.#calls.clear();
  }

  async #drop(reason) {
    this.#close();
    if (this.welcome) this.#setStatus("lost", reason);
    if (await this.#isUnauthorized()) return this.#setStatus("refused");
    this.#setStatus("lost", reason);
    setTimeout(() => this.#connect(), RETRY_MS);
  }

  /** A browser does not say why a WebSocket was refused, so this asks over HTTP. */
  async #isUnauthorized() {
    const { token } = this.#credentials;
    const headers = token ? { Authorization: `Bearer ${token}` } : {};
    const request = { method: "HEAD", headers, signal: AbortSignal.timeout(PING_MS) };
    const answer = await fetch("api/v1/diagnostics", request).catch(() => null);
    this.isRelayed = answer?.headers.has("Tenure-Relay");
    return answer?.status === 401;
  }

  #setStatus(status, reason = "") {
    Object.assign(this, { status, reason, since: now() });
    this.dispatchEvent(new Event("change"));
  }
}
