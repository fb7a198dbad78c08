// A Tenure client in plain Node.js. It sends a message, prints the reply as it is written,
// approves what it is asked to, and carries on if the sidecar is killed and started again.
//
//   tenure serve examples/refunds.py:support --socket tenure.sock
//   node examples/node-client.mjs tenure.sock customer-42 "order 7"

import { randomUUID } from "node:crypto";
import { createConnection } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";

const [path, sessionId, content] = process.argv.slice(2);
const inputId = randomUUID(); // Made once, so that sending again is safe.
let fromSeq; // The last event seen.
let shown = ""; // The text printed so far.

class Refusal extends Error {}

async function connect(onNotification) {
  const socket = createConnection(path).setEncoding("utf8");
  const lost = new Promise((_, reject) => socket.on("error", reject).on("close", reject));
  const answers = [];
  let unfinished = "";
  socket.on("data", (data) => {
    const lines = (unfinished + data).split("\n");
    unfinished = lines.pop();
    for (const frame of lines.map((line) => JSON.parse(line))) {
      frame.method ? onNotification(frame.method, frame.params) : answers[frame.id](frame);
    }
  });

  return async (method, params) => {
    const answer = new Promise((resolve) => {
      const id = answers.push(resolve) - 1;
      socket.write(JSON.stringify({ jsonrpc: "2.0", id, method, params }) + "\n");
    });
    const { result, error } = await Promise.race([lost, answer]);
    if (error) throw new (error.data.retryable ? Error : Refusal)(error.message);
    return result;
  };
}

async function converse() {
  let text = []; // Each subscription tells the turn's text from its start, in code points.

  const approve = ({ id, name }) =>
    call("approval.respond", { sessionId, id, decision: "approve" }).then(
      () => console.error(`[approved ${name}]`),
      () => {}, // If it is still open, the next connection finds it in the snapshot.
    );

  const call = await connect((method, params) => {
    if (method === "event") fromSeq = params.seq;
    if (method === "approval.requested") approve(params);
    if (method === "delta" && params.inputIds.includes(inputId)) {
      text = [...text.slice(0, text.length - params.discard), ...params.text];
      show(text.join(""));
    }
  });
  await call("initialize", { protocolVersion: "1.1" });
  await call("session.create", { sessionId });
  const snapshot = await call("session.attach", { sessionId });
  await call("session.resume", { sessionId, fromSeq: (fromSeq ??= snapshot.lastSeq) });
  const receipt = await call("session.sendMessage", { sessionId, content, inputId });
  if (receipt.status === "rejected") throw new Refusal(receipt.reason);
  if (receipt.duplicate) snapshot.pending.filter(({ kind }) => kind === "approval").forEach(approve);
  return call("session.result", { sessionId, inputId });
}

function show(text) {
  if (shown.startsWith(text)) return;
  process.stdout.write(text.startsWith(shown) ? text.slice(shown.length) : `\n${text}`);
  shown = text;
}

for (let away = false; ; away = true) {
  try {
    const { outcome, output, error } = await converse();
    if (typeof output === "string") show(output);
    console.log(`\n[${outcome}${error ? `: ${error}` : ""}]`);
    process.exit(outcome === "succeeded" ? 0 : 1);
  } catch (error) {
    if (error instanceof Refusal) throw error;
    if (!away) console.error("[waiting for the sidecar]");
    await sleep(100);
  }
}
