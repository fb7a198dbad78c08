// The official client, driven by lines on stdin. Each is a run, answered by a line on stdout.
import { createRequire } from "node:module";
import { createInterface } from "node:readline";

const { HttpAgent } = createRequire(`${process.argv[2]}/`)("@ag-ui/client");
const pages = new Map();

for await (const line of createInterface({ input: process.stdin })) {
  const { page, url, say, ...parameters } = JSON.parse(line);
  if (!pages.has(page)) pages.set(page, new HttpAgent({ url, threadId: "thread" }));
  const agent = pages.get(page);
  if (say) agent.addMessage({ id: crypto.randomUUID(), role: "user", content: say });
  const events = [];
  const onEvent = ({ event }) => {
    events.push(event);
    if (event.delta) console.log(JSON.stringify({ delta: event.delta }));
  };
  const error = await agent.runAgent(parameters, { onEvent }).then(() => null, String);
  const messages = agent.messages.map((message) => message.content);
  console.log(JSON.stringify({ error, last: events.at(-1), messages, asks: agent.pendingInterrupts }));
}
