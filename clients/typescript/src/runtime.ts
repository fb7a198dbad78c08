/** `Runtime`: the way to a host's sessions, and to the host itself. */

import type { Answer, Params } from "./client.js";
import { InvalidArgument } from "./errors.js";
import { newId } from "./ids.js";
import { allPages } from "./paging.js";
import type {
  Deletion,
  Envelope,
  LimitUse,
  Node,
  Pending,
  Schedule,
  SessionInfo,
} from "./protocol.js";
import { Service } from "./service.js";
import { Session, type SessionOptions } from "./session.js";

const SCHEDULES_PAGE_MAX = 100;

/** A time is a `Date`, or seconds since 1970. */
export interface SessionFilters extends Omit<Params<"session.count">, "since" | "until"> {
  since?: Date | number;
  until?: Date | number;
}

export interface SessionQuery extends SessionFilters {
  order?: "id" | "recent";
  /** The last session of the page before. */
  after?: Pick<SessionInfo, "id" | "updatedAt"> | string;
  limit?: number;
}

export interface AuditQuery extends Pick<SessionFilters, "text" | "since" | "until"> {
  session?: string;
  decision?: string;
  /** The last event of the page before. */
  after?: Pick<Envelope, "time" | "sessionId" | "seq">;
  limit?: number;
}

export interface ScheduleOptions
  extends Omit<Params<"schedule.set">, "sessionId" | "name" | "content"> {
  session: string;
}

/** A handle on a host, as `connect` and `spawn` give it. */
export class Runtime {
  readonly #service: Service;

  constructor(service: Service) {
    this.#service = service;
  }

  /** Ends the connection, and any sidecar that `spawn` has started. It closes no session. */
  close(): Promise<void> {
    return this.#service.client.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /** This runtime for another tenant's sessions. The two share a connection. */
  tenant(name: string): Runtime {
    return new Runtime(new Service(this.#service.client, name));
  }

  /** A handle on a session. Nothing is stored until its first input, with these options. */
  session(id = newId(), options: SessionOptions = {}): Session {
    return new Session(this.#service, id, options);
  }

  /** The sessions that match every filter. To page, pass the last one as `after`. */
  sessions({ after, limit, ...query }: SessionQuery = {}): Promise<SessionInfo[]> {
    return allPages<SessionInfo>((last, limit) => {
      const from = last ?? after;
      const [id, updatedAt] = typeof from === "object" ? [from.id, from.updatedAt] : [from];
      const afterUpdatedAt = query.order === "recent" ? updatedAt : undefined;
      const page = { after: id, afterUpdatedAt, limit };
      return this.#service.read("session.list", { ...inSeconds(whole(query)), ...page });
    }, limit);
  }

  /** How many sessions `sessions` would give for these filters. */
  async countSessions(filters: SessionFilters = {}): Promise<number> {
    return this.#service.read("session.count", inSeconds(whole(filters)));
  }

  /** What waits for a person, oldest first. */
  pending({ limit }: { limit?: number } = {}): Promise<Pending[]> {
    return allPages<Pending>((last, limit) => {
      const page = { afterSession: last?.sessionId, afterId: last?.id, limit };
      return this.#service.read("pending.list", { ...page, afterRequestedAt: last?.requestedAt });
    }, limit);
  }

  /** The `broker.decided` events of all sessions, newest first. To page, pass `after`. */
  audit({ after, limit, ...filters }: AuditQuery = {}): Promise<Envelope[]> {
    return allPages<Envelope>((last, limit) => {
      const from = last ?? after;
      const page = { afterTime: from?.time, afterSession: from?.sessionId, afterSeq: from?.seq };
      return this.#service.read("audit.list", { ...inSeconds(filters), ...page, limit });
    }, limit);
  }

  /**
   * Sends `content` to a session at each time that `cron` names, or `every` so many seconds.
   *
   * It replaces any schedule of that name, and the same settings change nothing.
   */
  schedule(name: string, content: unknown, options: ScheduleOptions): Promise<Schedule> {
    const { session: sessionId, ...when } = options;
    return this.#service.change("schedule.set", { ...when, sessionId, name, content });
  }

  /** The schedules in order of name, each with its next time and its last outcome. */
  schedules(): Promise<Schedule[]> {
    const read = (last: Schedule | undefined, limit: number) => {
      const page = { afterName: last?.name, afterSession: last?.sessionId, limit };
      return this.#service.read("schedule.list", page);
    };
    return allPages(read, undefined, SCHEDULES_PAGE_MAX);
  }

  /** Removes a schedule, and says whether there was one. Inputs that it has sent stay. */
  unschedule(name: string): Promise<boolean> {
    return this.#service.change("schedule.remove", { name });
  }

  /** How many unfinished turns each version of the app began. */
  appVersions(): Promise<Answer<"appVersion.list">> {
    return this.#service.read("appVersion.list", {});
  }

  /** Each shared limit's use over all hosts, and the calls that have waited longest. */
  limits(): Promise<LimitUse[]> {
    return this.#service.read("limits.list", {});
  }

  /** How many sessions this tenant has, and how much waits in them. */
  totals(): Promise<Answer<"tenant.totals">> {
    return this.#service.read("tenant.totals", {});
  }

  /** A page of tenants' totals, in order of name. With `waiting`, only where something waits. */
  tenants(
    options: { after?: string; limit?: number; waiting?: boolean } = {},
  ): Promise<Answer<"tenant.list">> {
    return this.#service.read("tenant.list", options);
  }

  /** Erases all of a tenant's sessions for good, and revokes its stored tokens. */
  deleteTenant(tenant: string): Promise<Deletion> {
    return this.#service.change("tenant.delete", { tenant });
  }

  /** The live supervision tree, with at most `limit` children to a branch. */
  tree({ limit, path }: { limit?: number; path?: string } = {}): Promise<Node> {
    return this.#service.read("supervision.tree", { limit, path });
  }

  /** Ends the actor at a path of the tree. Its supervisor restarts it. */
  async kill(path: string, { incarnation }: { incarnation?: string } = {}): Promise<void> {
    await this.#service.change("supervision.kill", { path, incarnation });
  }

  /** Switches the host's workers to the app's present code, and gives that code's version. */
  reload(): Promise<string> {
    return this.#service.change("workers.reload", {});
  }

  /** The host's plan, capabilities, store, last recovery and queue levels. */
  diagnostics(): Promise<Answer<"diagnostics.get">> {
    return this.#service.read("diagnostics.get", {});
  }
}

/** JSON leaves out a key whose value is undefined, and the filter would then match everyone. */
function whole<T extends SessionFilters>(filters: T): T {
  for (const [key, value] of Object.entries(filters.metadata ?? {})) {
    if (value === undefined) {
      throw new InvalidArgument(`metadata.${key} is undefined.`, "Give it a value, or null.");
    }
  }
  return filters;
}

function inSeconds<T extends Pick<SessionFilters, "since" | "until">>({
  since,
  until,
  ...rest
}: T) {
  const seconds = (time?: Date | number) => (time instanceof Date ? time.getTime() / 1000 : time);
  return { ...rest, since: seconds(since), until: seconds(until) };
}
