// The official client, driven by lines on stdin. Each is a run, answered by a line on stdout.
import { createRequire } from "node:module";
import { createInterface } from "node:readline";

const { HttpAgent } = createRequire(`${process.argv[2]}/`)("@ag-ui/client");
const pages = new Map();

const isText = ({ role, toolCalls }) => ["user", "assistant"].includes(role) && !toolCalls;
const brief = ({ role, content, toolCalls: [call] = [] }) =>
  call ? [call.function.name, JSON.parse(call.function.arguments)] : [role, content];

for await (const line of createInterface({ input: process.stdin })) {
  const { page, url, say, keep, edit, result, state, ...parameters } = JSON.parse(line);
  if (!pages.has(page)) pages.set(page, new HttpAgent({ url, threadId: "thread" }));
  const agent = pages.get(page);
  const id = crypto.randomUUID();
  if (keep !== undefined) agent.setMessages(agent.messages.slice(0, keep));
  if (edit) agent.messages.at(-1).content = edit;
  if (say) agent.addMessage({ id, role: "user", content: say });
  if (result) agent.addMessage({ id, role: "tool", content: "", ...result });
  if (state) agent.setState(state);
  const events = [];
  const onEvent = ({ event }) => {
    events.push(event);
    if (event.type === "TEXT_MESSAGE_CONTENT") console.log(JSON.stringify({ delta: event.delta }));
  };
  const error = await agent.runAgent(parameters, { onEvent }).then(() => null, String);
  console.log(
    JSON.stringify({
      error,
      last: events.at(-1),
      messages: agent.messages.filter(isText).map((message) => message.content),
      all: agent.messages.map(brief),
      asks: agent.pendingInterrupts,
      state: agent.state,
    }),
  );
}
