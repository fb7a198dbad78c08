// The class behind `useChat`, driven by lines on stdin. Each is answered by a line on stdout.
import { createRequire } from "node:module";
import { createInterface } from "node:readline";
import { pathToFileURL } from "node:url";

const sdk = await import(pathToFileURL(createRequire(`${process.argv[2]}/`).resolve("ai")));
const pages = new Map();

class Page extends sdk.AbstractChat {}

const SHORT = {
  prepareSendMessagesRequest: ({ id, trigger, body, messages }) => ({
    body: { ...body, id, trigger, messages: messages.slice(-2) },
  }),
};

async function load(api, id) {
  const [path, query] = api.split("?");
  const at = (rest) => `${path}/${id}${rest}?${query ?? ""}`;
  const stored = await (await fetch(at(""))).json();
  const state = {
    status: "ready",
    messages: stored.length ? await sdk.validateUIMessages({ messages: stored }) : [],
    pushMessage: (message) => state.replaceMessage(state.messages.length, message),
    replaceMessage(index, message) {
      state.messages = state.messages.toSpliced(index, 1, structuredClone(message));
      const { type, text } = message.parts.at(-1) ?? {};
      if (message.role === "assistant" && type === "text" && text) {
        console.log(JSON.stringify({ delta: text }));
      }
    },
    snapshot: (value) => structuredClone(value),
  };
  const page = new Page({
    id,
    state,
    transport: new sdk.DefaultChatTransport({ api, ...(query === "short" && SHORT) }),
    sendAutomaticallyWhen: (chat) =>
      sdk.lastAssistantMessageIsCompleteWithToolCalls(chat) ||
      sdk.lastAssistantMessageIsCompleteWithApprovalResponses(chat),
    onToolCall: ({ toolCall }) => void page.calls.push(toolCall),
    onData({ type, data }) {
      page.data[type] = data;
      if (type === "data-waiting") console.log(JSON.stringify({ delta: data.code }));
    },
    onFinish: () => page.finished?.(),
  });
  return Object.assign(page, { calls: [], data: {}, at });
}

/** Gives an answer, and waits for the request that the client then makes by itself. */
const answering = (page, answer) => new Promise((done) => ((page.finished = done), answer()));

const brief = (part) =>
  part.toolCallId
    ? [sdk.getToolName(part), part.input, part.state, part.output ?? part.errorText ?? null]
    : part.type === "text"
      ? part.text
      : [part.type, part.text ?? part.url];

for await (const line of createInterface({ input: process.stdin })) {
  const { page: name, url, say, files, edit, approve, output, ...rest } = JSON.parse(line);
  if (!pages.has(name)) pages.set(name, await load(url, "thread"));
  const page = pages.get(name);
  const options = { body: rest.body };
  const open = page.lastMessage?.parts.findLast((part) => part.toolCallId);
  if (say) await page.sendMessage({ text: say, files, messageId: page.messages[edit]?.id }, options);
  else if (approve !== undefined) {
    const decision = { id: open.approval.id, approved: approve };
    await answering(page, () => page.addToolApprovalResponse(decision));
  } else if (output !== undefined) {
    await answering(page, () => page.addToolOutput({ toolCallId: open.toolCallId, output }));
  } else if (rest.do === "cancel") await fetch(page.at("/stream"), { method: "DELETE" });
  else if (rest.do) await page[rest.do]();
  const shown = ({ parts }) => parts.filter(({ type }) => type !== "step-start").map(brief);
  console.log(
    JSON.stringify({
      error: page.error?.message ?? null,
      messages: page.messages.map(shown),
      calls: page.calls.splice(0).map((call) => call.toolName),
      data: page.data,
      marks: page.messages.map(({ metadata }) => metadata?.tenure ?? null),
    }),
  );
}
