// Reads the AI SDK's UI message stream. In an app with a build step, `useChat` does this.

const FOR_STAFF = "We are waiting for our staff to approve. To write something else, press Stop.";

/** Yields the reply each time that it changes, with a `notice` while it waits for someone. */
export async function* replies(response) {
  const reply = { role: "assistant", parts: [] };
  const part = (id) => reply.parts.findLast((each) => (each.toolCallId ?? each.id) === id);
  for await (const chunk of chunks(response)) {
    const { type } = chunk;
    if (type === "start") reply.id = chunk.messageId;
    else if (type === "start-step") reply.parts.push({ type: "step-start" });
    else if (type === "reset-step") {
      reply.parts.splice(reply.parts.findLastIndex((each) => each.type === "step-start") + 1);
    } else if (type === "text-start" || type === "reasoning-start") {
      reply.parts.push({ ...chunk, type: type.split("-")[0], text: "" });
    } else if (type.endsWith("-delta")) part(chunk.id).text += chunk.delta;
    else if (type === "tool-input-available") {
      reply.parts.push({ ...chunk, type: `tool-${chunk.toolName}` });
    } else if (type.startsWith("tool-output-")) {
      Object.assign(part(chunk.toolCallId), { output: chunk.output, errorText: chunk.errorText });
    } else if (type === "error") throw new Error(chunk.errorText);
    const { code, message } = type === "data-waiting" ? chunk.data : {};
    yield { reply, notice: code === "WAITING" ? FOR_STAFF : (message ?? "") };
  }
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const frames = (rest + read.value).split("\n\n");
    rest = frames.pop();
    for (const frame of frames) {
      if (frame === "data: [DONE]") return;
      if (frame.startsWith("data:")) yield JSON.parse(frame.slice(5));
    }
  }
  throw new TypeError("The stream broke off.");
}
