/** Connections over a WebSocket, which may be a browser's or Node's. */

import type { Connection, Dial } from "./connection.js";
import { DependencyUnavailable, InvalidArgument, type TenureError } from "./errors.js";

/** A token, or a function that gives one for each connection, for tokens that expire. */
export type Token = string | (() => string | Promise<string>);

/** Starts a socket. If it learns why the host has refused it, it says so before it closes. */
export type OpenSocket = (
  address: string,
  token: string | undefined,
  refused: (why: TenureError) => void,
) => { socket: WebSocket; drop: () => void };

const QUIET_SECONDS = 20;
// A browser cannot send a ping, so this is a call that does nothing.
const PING = '{"jsonrpc":"2.0","id":-1,"method":"cancel","params":{"id":-2}}';

export function dialWebSocket(url: string, token: Token | undefined, open: OpenSocket): Dial {
  const address = rpcAddress(url);
  return async (receive, signal) => {
    let refusal: TenureError = new DependencyUnavailable(
      `${url} cannot be reached, or has refused the connection.`,
      "Check its address, the token, and that the host allows this page's origin.",
    );
    const secret = await tokenOf(token);
    signal.throwIfAborted();
    const { socket, drop } = open(address, secret, (why) => {
      refusal = why;
    });
    const connection = watch(socket, drop, receive, signal);
    const opened = new Promise((resolve) => socket.addEventListener("open", resolve));
    if (await Promise.race([opened, connection.closed])) return connection;
    throw refusal;
  };
}

/** Ends a socket that has gone silent, as after a laptop's sleep or a change of network. */
function watch(
  socket: WebSocket,
  drop: () => void,
  receive: (frame: string) => void,
  signal: AbortSignal,
): Connection {
  let [quietSpells, unsent] = [0, 0];
  let ended = () => {};
  const closed = new Promise<void>((resolve) => {
    ended = resolve;
  });
  const close = () => {
    clearInterval(timer);
    signal.removeEventListener("abort", close);
    socket.onmessage = socket.onclose = null;
    drop();
    ended();
  };
  const timer = setInterval(() => {
    quietSpells = socket.bufferedAmount < unsent ? 0 : quietSpells + 1;
    unsent = socket.bufferedAmount;
    if (quietSpells > 2 || (quietSpells > 1 && socket.readyState !== socket.OPEN)) close();
    else if (quietSpells > 1) socket.send(PING);
  }, QUIET_SECONDS * 500);
  socket.onmessage = ({ data }) => {
    quietSpells = 0;
    receive(data);
  };
  socket.onerror = () => {}; // A close follows.
  socket.onclose = close;
  signal.addEventListener("abort", close);
  return { send: (frame) => socket.send(frame), close, closed };
}

export async function tokenOf(token: Token | undefined): Promise<string | undefined> {
  const text = (typeof token === "function" ? await token() : token)?.trim();
  if (text && !/^[!-~]+$/.test(text)) {
    throw new InvalidArgument("That is not a token.", "Copy it again: it is one word, in ASCII.");
  }
  return text || undefined;
}

/** The host's address, with no `/rpc` or `/` at its end. On a page, `url` may be relative. */
export function baseAddress(url: string): string {
  const page = globalThis.location?.href;
  const parsed = URL.canParse(url, page) ? new URL(url, page) : undefined;
  if (!parsed || !/^(http|ws)s?:$/.test(parsed.protocol) || parsed.username) {
    throw new InvalidArgument(
      `${JSON.stringify(url)} is not a host's address.`,
      "Write it as https://HOST:PORT.",
    );
  }
  const path = parsed.pathname.replace(/(\/rpc)?\/*$/, "");
  return `${parsed.protocol.replace("ws", "http")}//${parsed.host}${path}`;
}

function rpcAddress(url: string): string {
  return `${baseAddress(url).replace("http", "ws")}/rpc`;
}
