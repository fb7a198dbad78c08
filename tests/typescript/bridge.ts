// Serves the protocol on a Unix socket, and carries out each call with the client's public API. So
// the contract suite, which is written in Python, tests this client: node bridge.js SOCKET URL TOKEN

import { createServer, type Socket } from "node:net";
import {
  connect,
  type Delta,
  InDoubt,
  type Policy,
  type Protocol,
  parseJson,
  type Runtime,
  type Session,
  stringifyJson,
  TenureError,
} from "tenure-client";

type Methods = Protocol["methods"];
interface Call {
  runtime: Runtime;
  session: Session;
  signal: AbortSignal;
  notify(method: string, params: object): void;
}
// These have no method of their own in the Python client either.
type Unused = "session.attach" | "session.steer" | "audit.changes" | "diagnostics.export" | "diagnostics.smoke";
type Served = Exclude<keyof Methods, Unused | "initialize" | "cancel">;
type Narrower = { policy: Policy; order: "id" | "recent" };
type Given<T> = { [K in keyof T]: K extends keyof Narrower ? Narrower[K] : Exclude<T[K], null> };
type Handlers = {
  [M in Served]: (params: Given<Omit<Methods[M]["params"], "sessionId">>, call: Call) => unknown;
};

const [path, url, token] = process.argv.slice(2);
const host = await connect(url, { token });

/** The rows after a position, in the order of the protocol's pages. */
function page<Row>(rows: Row[], keyOf: (row: Row) => string[], after: unknown[], limit?: number) {
  const key = (parts: unknown[]) => Buffer.from(parts.map((part) => part ?? "").join("\0"));
  const later = rows.filter((row) => key(keyOf(row)).compare(key(after)) > 0);
  return later.sort((one, other) => key(keyOf(one)).compare(key(keyOf(other)))).slice(0, limit);
}

/** Passes deltas on with `discard` in code points, as the protocol has it. */
function deltas({ session, notify }: Call) {
  let text = "";
  return (delta: Delta) => {
    const discard = delta.discard && Array.from(text.slice(-delta.discard)).length;
    text = delta.apply(text);
    notify("delta", { sessionId: session.id, text: delta.text, discard, inputIds: delta.inputIds });
  };
}

const handlers: Handlers = {
  "session.create": async (options, { runtime, session }) => {
    await runtime.session(session.id, options).create();
    return { sessionId: session.id };
  },
  "session.sendMessage": ({ content, agent, metadata, sessionBudget, ...options }, call) =>
    call.runtime
      .session(call.session.id, { agent, metadata, budget: sessionBudget })
      .send(content ?? null, options),
  "session.signal": ({ name, value, id, ...options }, { runtime, session }) =>
    runtime.session(session.id, options).signal(name, value, { id }),
  "question.answer": ({ id, value }, { session }) => session.answer(id, value ?? null),
  "file.upload": ({ mediaType, ...rest }, { session }) =>
    session.upload({ type: "file", media_type: mediaType, ...rest }),
  "file.download": ({ id }, { session }) => session.download(id),
  "workers.reload": (_, { runtime }) => runtime.reload(),
  "session.withdraw": ({ inputId }, { session }) => session.withdraw(inputId),
  "session.result": ({ inputId }, { session, signal }) => session.result(inputId, { signal }),
  "session.interrupt": ({ turn }, { session }) => session.interrupt({ turn }),
  "session.pause": (_, { session }) => session.pause(),
  "session.resumeRun": (_, { session }) => session.resume(),
  "session.retry": ({ turn }, { session }) => session.retry({ turn }),
  "session.fail": ({ reason, turn }, { session }) => session.fail(reason, { turn }),
  "session.topUp": ({ amounts }, { session }) => session.topUp(amounts),
  "session.update": (changes, { session }) => session.update(changes),
  "session.close": (_, { session }) => session.close(),
  "session.archive": (_, { session }) => session.archive(),
  "session.delete": (_, { session }) => session.delete(),
  "session.fork": async ({ newId, ...options }, { session }) => {
    await session.fork(newId, options);
  },
  "session.rewind": ({ afterTurn, ...options }, { session }) => session.rewind(afterTurn, options),
  "approval.respond": ({ id, decision, ...options }, { session }) => session[decision](id, options),
  "effect.resolve": ({ id, verdict, result, reason }, { session }) =>
    session.resolve(id, verdict, result, { reason }),
  "session.snapshot": (_, { session }) => session.snapshot(),
  "session.history": async ({ last, ...options }, { session }) =>
    (await session.history(last, options)).slice(-1000),
  "session.forks": (_, { session }) => session.forks(),
  "session.stack": (_, { session }) => session.stack(),
  "session.events": async ({ fromSeq }, { session }) => {
    const events = [];
    for await (const event of session.events(fromSeq)) events.push(event);
    return events;
  },
  "session.stream": async ({ inputId }, call) => {
    const pass = deltas(call);
    for await (const delta of call.session.stream(inputId, { signal: call.signal })) pass(delta);
  },
  "session.resume": async ({ fromSeq, live }, call) => {
    const [{ session, signal, notify }, pass] = [call, deltas(call)];
    const items = live
      ? session.watch(fromSeq, { signal })
      : session.events(fromSeq, { follow: true, signal });
    for await (const item of items) {
      if (item.kind === "delta") pass(item);
      else notify(item.kind === "event" ? "event" : "agent.phase", { sessionId: session.id, ...item });
    }
  },
  "session.list": ({ after, afterUpdatedAt: updatedAt, ...query }, { runtime }) =>
    runtime.sessions({ ...query, after: after && updatedAt ? { id: after, updatedAt } : after }),
  "session.count": (filters, { runtime }) => runtime.countSessions(filters),
  "session.answerTo": ({ id }, { session }) => session.answerTo(id),
  "pending.list": async ({ afterId, limit }, { runtime }) => {
    const all = await runtime.pending();
    return all.slice(all.findIndex(({ id }) => id === afterId) + 1).slice(0, limit);
  },
  "audit.list": ({ afterTime: time, afterSession = "", afterSeq = 0, ...query }, { runtime }) =>
    runtime.audit({ ...query, after: time ? { time, sessionId: afterSession, seq: afterSeq } : undefined }),
  "schedule.set": ({ name, content, ...options }, { runtime, session }) =>
    runtime.schedule(name, content ?? null, { ...options, session: session.id }),
  "schedule.list": async ({ afterName, afterSession, limit }, { runtime }) => {
    const after = [afterName, afterSession];
    return page(await runtime.schedules(), (row) => [row.name, row.sessionId], after, limit);
  },
  "schedule.remove": ({ name }, { runtime }) => runtime.unschedule(name),
  "appVersion.list": (_, { runtime }) => runtime.appVersions(),
  "limits.list": (_, { runtime }) => runtime.limits(),
  "tenant.totals": (_, { runtime }) => runtime.totals(),
  "tenant.list": (options, { runtime }) => runtime.tenants(options),
  "tenant.delete": ({ tenant }, { runtime }) => runtime.deleteTenant(tenant),
  "supervision.tree": (options, { runtime }) => runtime.tree(options),
  "supervision.kill": ({ path, incarnation }, { runtime }) => runtime.kill(path, { incarnation }),
  "diagnostics.get": (_, { runtime }) => runtime.diagnostics(),
};

const welcome = {
  ...{ protocolVersion: "1.1", capabilities: {}, methods: Object.keys(handlers) },
  ...{ frameMaxBytes: 64 * 1024 * 1024, tenant: "default", role: "operator", name: "owner" },
  ...{ sessionId: null, allTenants: true },
};

function serve(socket: Socket) {
  const open = new Map<unknown, AbortController>();
  const write = (message: object) => socket.write(`${stringifyJson(message)}\n`);

  async function handle(line: string) {
    // biome-ignore lint/suspicious/noExplicitAny: it is whatever the Python client has sent.
    const { id, method, params } = parseJson(line) as any;
    if (method === "initialize") return write({ id, result: welcome });
    if (method === "cancel") return open.get(params.id)?.abort();
    const given = Object.entries(params).filter(([, value]) => value !== null);
    const { sessionId, forTenant, requestId, traceparent, ...own } = Object.fromEntries(given);
    const runtime = forTenant === undefined ? host : host.tenant(forTenant as string);
    const waiting = new AbortController();
    open.set(id, waiting);
    const call: Call = {
      runtime,
      session: runtime.session(sessionId as string),
      signal: waiting.signal,
      notify: (method, params) => write({ method, params: { subscription: id, ...params } }),
    };
    try {
      write({ id, result: (await handlers[method as Served](own as never, call)) ?? null });
    } catch (error) {
      if (waiting.signal.aborted) return;
      if (!(error instanceof TenureError)) throw error;
      const { code, suggestion, message } = error;
      write({ id, error: { message, data: { code, suggestion, inDoubt: error instanceof InDoubt } } });
    } finally {
      open.delete(id);
    }
  }

  let begun = "";
  socket.setEncoding("utf8").on("data", (chunk: string) => {
    const lines = chunk.split("\n");
    lines[0] = begun + lines[0];
    begun = lines.pop() ?? "";
    lines.forEach(handle);
  });
  socket.on("error", () => {});
}

createServer(serve).listen(path, () => console.log("ready"));
