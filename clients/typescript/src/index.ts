/** Tenure's client: a `Runtime` for a host, and a `Session` for each conversation. */

import { Client, type ClientOptions } from "./client.js";
import { Runtime } from "./runtime.js";
import { Service } from "./service.js";
import { dialWebSocket, type OpenSocket, type Token } from "./websocket.js";

export {
  Conflict,
  DependencyUnavailable,
  InDoubt,
  InternalError,
  InvalidArgument,
  NotFound,
  PermissionDenied,
  RateLimited,
  TenureError,
  Unauthenticated,
  UnsupportedCapability,
} from "./errors.js";
export { type FilePart, file } from "./files.js";
export { parse as parseJson, stringify as stringifyJson } from "./json.js";
export type * from "./protocol.js";
export type {
  AuditQuery,
  Runtime,
  ScheduleOptions,
  SessionFilters,
  SessionQuery,
} from "./runtime.js";
export type { Phase, SessionEvent } from "./service.js";
export type { Policy, SendOptions, Session, SessionOptions } from "./session.js";
export { Delta } from "./text.js";

export interface ConnectOptions extends ClientOptions {
  token?: Token;
}

/**
 * Reaches a running host, or the routes that an app has mounted, such as `/tenure`.
 *
 * A lost connection is made again, and calls and streams go on where they were.
 */
export async function connect(url: string, options: ConnectOptions = {}): Promise<Runtime> {
  const dial = dialWebSocket(url, options.token, openSocket);
  return new Runtime(new Service(await Client.start(dial, options)));
}

const openSocket: OpenSocket = (address, token) => {
  const socket = new WebSocket(address, token ? ["tenure", `bearer.${token}`] : ["tenure"]);
  return { socket, drop: () => socket.close() };
};
