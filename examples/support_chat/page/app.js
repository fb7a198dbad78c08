import { replies } from "./stream.js";

const $ = (id) => document.getElementById(id);
let thread;
let messages = [];
let editing = null;
let following = new AbortController();

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

async function request(method, path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  const response = await fetch(path, { method, headers, body: JSON.stringify(body), signal });
  if (!response.ok) throw new Error((await response.json()).message);
  return response;
}

// ---- Threads ----

async function listThreads() {
  const query = $("search").value;
  const found = await (await request("GET", `/threads?q=${encodeURIComponent(query)}`)).json();
  if (query !== $("search").value) return;
  const link = ({ id, title }) =>
    element("a", { href: `#${id}`, ariaCurrent: String(id === thread) }, title ?? "New chat");
  $("threads").replaceChildren(...found.map(link));
  $("title").value ||= found.find(({ id }) => id === thread)?.title ?? "";
}

async function rename(title) {
  $("title").value = title;
  if (messages.length) await request("PUT", `/threads/${thread}/title`, title).then(listThreads);
}

const textOf = (message) => message.parts.map(({ text }) => text ?? "").join("");
const titleOf = (message) => textOf(message).slice(0, 60);

function openThread() {
  if (!/^#[\w-]+$/.test(location.hash)) history.replaceState(null, "", `#${crypto.randomUUID()}`);
  [thread, messages, editing, $("title").value] = [location.hash.slice(1), [], null, ""];
  draw();
  follow(async (signal) => {
    messages = await (await request("GET", `/chat/${thread}`, undefined, signal)).json();
    await listThreads();
    draw();
    return request("GET", `/chat/${thread}/stream`, undefined, signal);
  });
}

// ---- Messages ----

/** Shows the reply that `connect` streams. If the connection is lost, it connects again. */
async function follow(connect) {
  following.abort();
  const { signal } = (following = new AbortController());
  const show = (notice, isBusy) => {
    $("status").textContent = notice;
    [$("stop").hidden, $("send").disabled] = [!isBusy, isBusy];
  };
  show("", true);
  while (!signal.aborted) {
    try {
      const response = await connect(signal);
      for await (const { reply, notice } of response.status === 204 ? [] : replies(response)) {
        if (signal.aborted) return;
        if (reply.parts.length) messages = [...messages.filter(({ id }) => id !== reply.id), reply];
        show(notice, true);
        draw();
      }
      return show("", false);
    } catch (error) {
      if (signal.aborted) return;
      if (!(error instanceof TypeError)) return show(error.message, false);
      show("Reconnecting…", true);
      await new Promise((again) => setTimeout(again, 500));
    }
  }
}

async function send(event) {
  event.preventDefault();
  const [text, [image]] = [$("text").value.trim(), $("image").files];
  const parts = image ? [await filePart(image)] : (editing?.parts.filter(({ url }) => url) ?? []);
  if (text) parts.push({ type: "text", text });
  if (!parts.length) return;
  // A message that is sent under an earlier one's id replaces that one, and all that followed it.
  const message = { id: editing?.id ?? crypto.randomUUID(), role: "user", parts };
  const replaced = messages.findIndex(({ id }) => id === message.id);
  const earlier = replaced < 0 ? messages : messages.slice(0, replaced);
  const isUnchanged = JSON.stringify(editing?.parts) === JSON.stringify(parts);
  const body = { id: thread, messages: [message] };
  if (replaced === 0 && !isUnchanged && $("title").value === titleOf(editing)) $("title").value = "";
  editing = null;
  event.target.reset();
  if (isUnchanged) return;
  // The host knows the message by its id, so it is safe to post again after a lost connection.
  follow(async (signal) => {
    const response = await request("POST", "/chat", body, signal).catch((error) => {
      $("text").value ||= error instanceof TypeError ? "" : text;
      throw error;
    });
    if (!messages.includes(message)) messages = [...earlier, message];
    draw();
    await (earlier.length ? listThreads() : rename($("title").value || titleOf(message)));
    return response;
  });
}

function filePart(file) {
  return new Promise((resolve) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ type: "file", mediaType: file.type, url: reader.result });
    reader.readAsDataURL(file);
  });
}

function edit(message) {
  editing = message;
  $("text").value = textOf(message);
  $("text").focus();
}

function draw() {
  const bubble = (message) => {
    const made = element("div", { className: message.role }, ...message.parts.flatMap(drawPart));
    // The answer to a question cannot be edited by itself.
    const asked = messages[messages.indexOf(message) - 1]?.parts.at(-1)?.providerMetadata;
    if (message.role === "user" && !asked?.tenure.question) {
      made.append(element("button", { onclick: () => edit(message) }, "Edit"));
    }
    return made;
  };
  $("messages").replaceChildren(...messages.map(bubble));
  $("messages").scrollTop = $("messages").scrollHeight;
}

function drawPart(part) {
  if (part.type === "file") return element("img", { src: part.url, alt: "Your image" });
  if (part.text) return element("p", { className: part.type }, part.text);
  if (!part.toolCallId) return [];
  const call = `${part.type.slice("tool-".length)}(${JSON.stringify(part.input)})`;
  return element("p", { className: "tool" }, `${call} → ${part.errorText ?? part.output ?? "…"}`);
}

document.querySelector("form").onsubmit = send;
$("stop").onclick = () => request("DELETE", `/chat/${thread}/stream`);
$("new").onclick = () => (location.hash = crypto.randomUUID());
$("title").onchange = () => rename($("title").value);
$("search").oninput = listThreads;
onhashchange = openThread;
openThread();
