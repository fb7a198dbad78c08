// The class behind `useChat`, driven by lines on stdin. Each is answered by a line on stdout.
import { readFileSync } from "node:fs";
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

const HOW_TO = new URL("../../../docs/how-to/integrations/use-the-ai-sdk.md", import.meta.url);

/** The how-to's own `onFinish`, given what `useChat` would give it. */
function documented(page, state, id) {
  const [source] = readFileSync(HOW_TO, "utf8").match(/^ {2}async onFinish.*?^ {2}\},$/ms);
  const chat = {
    setMessages: (messages) => (state.messages = messages),
    resumeStream: () => (page.resumed = page.resumeStream()),
  };
  const fetching = (path) => fetch(page.at(path.replace(`/api/chat/${id}`, "")));
  return new Function("chat", "id", "fetch", `return { ${source} }.onFinish`)(chat, id, fetching);
}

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
    onFinish(ending) {
      if (query === "documented") page.finishing = documented(page, state, id)(ending);
      page.finished?.();
    },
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
  await page.finishing;
  await page.resumed;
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
