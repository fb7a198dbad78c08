/** Connections that carry a frame on each line: a Unix socket, or a sidecar's standard streams. */

import { once } from "node:events";
import { connect } from "node:net";
import type { Readable } from "node:stream";
import { unreachable } from "../client.js";
import type { Dial } from "../connection.js";

/** Unlike `readline`, this ends a line only at a line feed. */
export function readLines(stream: Readable, receive: (frame: string) => void): void {
  let begun = "";
  stream.setEncoding("utf8").on("data", (chunk: string) => {
    const lines = chunk.split("\n");
    lines[0] = begun + lines[0];
    begun = lines.pop() ?? "";
    for (const line of lines) receive(line);
  });
}

export function dialUnix(path: string): Dial {
  return async (receive, signal) => {
    const socket = connect({ path });
    const close = () => socket.destroy();
    const closed = new Promise<void>((resolve) => socket.on("close", () => resolve()));
    signal.addEventListener("abort", close);
    closed.then(() => signal.removeEventListener("abort", close));
    await once(socket, "connect", { signal }).catch((error) => Promise.reject(unreachable(error)));
    socket.on("error", () => {}); // A close follows.
    readLines(socket, receive);
    return { send: (frame) => socket.write(`${frame}\n`), close, closed };
  };
}
