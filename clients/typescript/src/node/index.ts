/** Tenure's client in Node, which can also reach a Unix socket and start a sidecar. */

import { text } from "node:stream/consumers";
import { WebSocket as NodeSocket } from "ws";
import { Client, type ClientOptions, unreachable } from "../client.js";
import { DependencyUnavailable, InvalidArgument, rebuild, type TenureError } from "../errors.js";
import type { ConnectOptions as WebOptions } from "../index.js";
import { Runtime } from "../runtime.js";
import { Service } from "../service.js";
import { dialWebSocket, type OpenSocket } from "../websocket.js";
import { dialUnix } from "./lines.js";
import { dialSidecar, type SidecarOptions } from "./sidecar.js";

export * from "../index.js";

export interface ConnectOptions extends WebOptions {
  /** The certificates to trust, in PEM, in place of the system's. */
  ca?: string;
}

export type SpawnOptions = SidecarOptions & ClientOptions;

/** Reaches a running host at `https://HOST:PORT` or `unix:PATH`, and reconnects by itself. */
export async function connect(url: string, options: ConnectOptions = {}): Promise<Runtime> {
  const [, path] = url.match(/^unix:(.*)/s) ?? [];
  if (path !== undefined && options.token) {
    throw new InvalidArgument("A Unix socket takes no token.", "Its owner has every right.");
  }
  const dial =
    path === undefined ? dialWebSocket(url, options.token, opener(options.ca)) : dialUnix(path);
  return new Runtime(new Service(await Client.start(dial, options)));
}

/**
 * Runs `module:name` or `path/to/file.py:name` in a child process, and talks over its stdio.
 *
 * A child that dies is started again, and calls and streams go on where they were.
 */
export async function spawn(app: string, options: SpawnOptions = {}): Promise<Runtime> {
  return new Runtime(new Service(await Client.start(dialSidecar(app, options), options, true)));
}

function opener(ca: string | undefined): OpenSocket {
  return (address, token, refused) => {
    const headers = token ? { Authorization: `Bearer ${token}` } : {};
    const socket = new NodeSocket(address, {
      headers,
      ca,
      maxPayload: 0,
      perMessageDeflate: false,
    });
    const explain = (error: NodeJS.ErrnoException) => refused(failure(address, error));
    socket.on("error", explain);
    socket.on("unexpected-response", async (_, response) => {
      socket.off("error", explain);
      refused(refusal(address, response.statusCode ?? 0, await text(response).catch(() => "")));
      socket.terminate();
    });
    return { socket: socket as unknown as WebSocket, drop: () => socket.terminate() };
  };
}

function failure(address: string, error: NodeJS.ErrnoException): TenureError {
  if (!/CERT|SIGNATURE/.test(error.code ?? "")) return unreachable(error);
  return new InvalidArgument(
    `The certificate of ${address} is not trusted: ${error.message}.`,
    "Pass its authority's certificate as `ca`.",
  );
}

function refusal(address: string, status: number, body: string): TenureError {
  try {
    return rebuild(JSON.parse(body).error);
  } catch {
    return new (status >= 500 ? DependencyUnavailable : InvalidArgument)(
      `${address} answered with HTTP ${status}, and not as Tenure does.`,
      "Check the address, and that any proxy passes WebSockets on.",
    );
  }
}
