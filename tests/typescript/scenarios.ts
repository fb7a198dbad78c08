// What the contract suite cannot ask of the client: node scenarios.js NAME ARGUMENT...

import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { connect, file, InvalidArgument, type Runtime, spawn } from "tenure-client";

const [name, ...given] = process.argv.slice(2);
const APP = "tests.typescript.app:AGENTS";

async function hearsOutACrash(runtime: Runtime) {
  const session = runtime.session("s", { agent: "dies_once" });
  const { inputId } = await session.send("go");
  const result = session.result(inputId);
  const seen = { text: "", seqs: [] as number[] };
  let [text, said] = ["", ""];
  // Text is not stored, so the turn must not end until both followers are back.
  const goOnIfBothHeard = () => {
    if ([text, seen.text].every((each) => each.endsWith("right 😁"))) {
      writeFileSync("heard again", "");
    }
  };
  const watching = (async () => {
    for await (const item of session.watch()) {
      if (item.kind === "delta") seen.text = item.apply(seen.text);
      if (item.kind === "event") seen.seqs.push(item.seq);
      if (item.kind === "event" && item.type === "turn.ended") return;
      goOnIfBothHeard();
    }
  })();
  const sends = [];
  for await (const delta of session.stream(inputId)) {
    [text, said] = [delta.apply(text), said + delta.text];
    if (text.endsWith("wrong 😀")) {
      writeFileSync("heard", "");
      for (let n = 0; n < 200; n++) sends.push(runtime.session(`e${n}`).send(n));
    }
    goOnIfBothHeard();
  }
  assert.equal(text, "Hello 😀, right 😁.");
  assert.equal(said, "Hello 😀, wrong 😀right 😁.");
  assert.equal((await result).output, "done");
  await watching;
  assert.deepEqual(seen.seqs, Array.from(seen.seqs, (_, index) => index + 1));
  assert.equal(seen.text, text);
  for (const [n, receipt] of (await Promise.all(sends)).entries()) {
    assert.equal(receipt.duplicate, false);
    assert.equal((await runtime.session(`e${n}`).result(receipt.inputId)).output, n);
    assert.equal((await runtime.session(`e${n}`).snapshot()).turns, 1);
  }
  await runtime.close();
}

const scenarios: Record<string, (...given: string[]) => Promise<void>> = {
  crash: async (url, token) => hearsOutACrash(await connect(url, { token: () => token })),

  sidecar: async (python) => hearsOutACrash(await spawn(APP, { command: [python, "-m", "tenure"] })),

  async values(url, token) {
    await using runtime = await connect(url, { token });
    const session = runtime.session();
    const echo = async (content: unknown) =>
      (await session.result((await session.send(content)).inputId)).output;
    const exact = JSON.parse('{"__proto__": {"a": 1}, "text": ": 9007199254740993", "f": 1e300}');
    Object.assign(exact, { big: [2n ** 53n + 1n, -(2n ** 80n)], safe: 2 ** 53 - 1 });
    assert.deepEqual(await echo(exact), exact);
    const image = file(Uint8Array.from({ length: 1_500_000 }, (_, at) => at), "image/png", "a.png");
    const both = await Promise.all([echo(["Look", image]), echo("after it")]);
    assert.deepEqual(both, [["Look", image], "after it"]);
    assert.equal((await session.history(1))[0].output, "after it");
    const circle: unknown[] = [];
    circle.push(circle);
    for (const bad of [NaN, [Infinity], new Map(), new Uint8Array(1), () => 1, circle, undefined]) {
      await assert.rejects(session.send(bad), InvalidArgument);
    }
    const nobody = { metadata: { user: undefined } };
    await assert.rejects(runtime.sessions(nobody), /metadata.user/);
    await assert.rejects(runtime.countSessions(nobody), /metadata.user/);
    await assert.rejects(runtime.sessions({ until: Date.now() }), /until/);
    await assert.rejects(runtime.sessions({ since: new Date("x") }), /since/);
    await assert.rejects(session.history({ last: 1 } as never), /last/);
    assert.throws(() => runtime.session("s", { budgets: {} } as never), /budgets/);
    await assert.rejects(session.send("é".repeat(20_000_000)), /frame_max_bytes/);
    assert.equal((await session.snapshot()).turns, 3);

    const asking = runtime.session("asking", { agent: "asks" });
    const { inputId } = await asking.send("refund");
    const signal = AbortSignal.timeout(50);
    await assert.rejects(asking.result(inputId, { signal }), { name: "TimeoutError" });
    for await (const { type, payload } of asking.events(0, { follow: true })) {
      if (type === "approval.requested") await asking.approve(payload.id as string);
      if (type === "turn.ended") break;
    }
    assert.equal((await asking.result(inputId)).output, true);
  },

  async refusals(url, token, python) {
    await assert.rejects(connect(url, { token: "wrong" }), { code: "UNAUTHENTICATED" });
    await assert.rejects(connect("localhost:8700"), /not a host's address/);
    await assert.rejects(connect("unix:nowhere"), { code: "DEPENDENCY_UNAVAILABLE" });
    await assert.rejects(spawn("nowhere:app", { command: [python, "-m", "tenure"] }), /no module/);
    await assert.rejects(spawn(APP, { command: ["no-such-program"] }), /`command`|cannot be run/);
    const runtime = await connect(url, { token, reconnectTimeout: 0.2 });
    const asking = runtime.session("waiting", { agent: "asks" });
    const result = asking.result((await asking.send("refund")).inputId);
    process.kill(JSON.parse(readFileSync("home/endpoint.json", "utf8")).pid, "SIGKILL");
    await assert.rejects(result, { name: "DependencyUnavailable" });
    await runtime.close();
    await assert.rejects(asking.snapshot(), /closed/);
  },
};

await scenarios[name](...given);
