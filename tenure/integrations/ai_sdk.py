"""Answers the Vercel AI SDK's `useChat`. A chat is a session, and a reply is one UI message."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from itertools import takewhile
from typing import Any, Literal

from pydantic import BaseModel
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from tenure.api.runtime import Runtime
from tenure.integrations.chat import worded
from tenure.integrations.content import content_of, file_of
from tenure.integrations.front_ends import questions, web
from tenure.integrations.front_ends.reply import Change, ClientReply
from tenure.integrations.front_ends.run import WAITS, ChatRun, Halt
from tenure.integrations.front_ends.sending import Posted
from tenure.integrations.front_ends.thread import Entry, Part
from tenure.kernel.errors import Code, Conflict, TenureError
from tenure.kernel.events import Json, Payload
from tenure.kernel.model import QUESTION
from tenure.kernel.results import CLIENT_TOOL, Outcome, Pending

_HEADERS = {"X-Vercel-AI-UI-Message-Stream": "v1"}
_STATUSES = {Code.INVALID_ARGUMENT: 400, Code.PERMISSION_DENIED: 403}
_JOINED = {"joined": True}
"""Marks a message that joined a turn, and its reply. Neither can be replaced by itself."""
_ASKED = "asked:"
"""Begins the id of the tool part that stands for an approval, a confirmation or a form."""


class _Decision(BaseModel):
    approved: bool | None = None
    reason: str | None = None


class _UIPart(BaseModel):
    type: str
    id: str = ""
    text: str = ""
    state: str = ""
    url: str = ""
    mediaType: str | None = None
    filename: str | None = None
    toolCallId: str = ""
    output: Any = None
    errorText: str = ""
    approval: _Decision = _Decision()
    providerMetadata: dict[str, dict[str, Any]] = {}


class _UIMessage(BaseModel):
    id: str
    role: Literal["system", "user", "assistant"]
    parts: list[_UIPart]


class _Tool(BaseModel):
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}


class _Body(BaseModel):
    id: str
    messages: list[_UIMessage]
    trigger: str = "submit-message"
    tools: dict[str, _Tool] = {}
    state: Any = None


async def respond(request: Request, runtime: Runtime, *, user: str, **options: Any) -> Response:
    """Answers a chat's requests. `user` is who your app knows the caller to be, and owns the chat.

    It serves `POST /`, `GET /{id}`, and `GET` and `DELETE /{id}/stream`, where `id` is a path
    parameter of your routes. The session's id is `user:id`, and the options are those of
    `ag_ui.respond`.
    """
    run_on = web.runs_of(runtime, user, options)
    if request.method == "POST":
        body = await web.body_of(request, _Body, "a request of useChat")
        if isinstance(body, Response):
            return body
    else:
        body = None
    id = body.id if body else request.path_params.get("id")
    if id is None:
        return web.refusal(400, "The path names no chat. Give the route the parameter {id}.")
    try:
        run = run_on(str(id))
    except TenureError as error:
        return web.refusal(400, str(error))
    try:
        await run.open()
        if body:
            return await _post(run, body)
        if request.method == "DELETE":
            await run.cancel()
        elif not request.scope["path"].endswith(f"/{id}/stream"):
            return JSONResponse(list(_messages(run)), headers=web.NO_STORE)
        elif entries := list(run.thread.entries.values()):
            reply = ClientReply(entries[-1], [])
            reply.awaited = run.thread.open_calls
            return web.stream(_Writer(run, reply).frames(), _HEADERS)
        return Response(None, 204, web.NO_STORE)
    except TenureError as error:
        told = run.told(error)
        status = _STATUSES.get(told.code, 503 if told.retryable else 409)
        return web.refusal(status, str(told), told.code)


async def _post(run: ChatRun, body: _Body) -> Response:
    latest = list(takewhile(lambda message: message.role == "user", reversed(body.messages)))
    asked = [message.id for message in body.messages if message.role == "user"]
    posted = Posted(set(asked), {message.id: _content(message) for message in reversed(latest)})
    posted.tools = [{"name": name} | tool.model_dump() for name, tool in body.tools.items()]
    # `regenerate` also sends a message that never arrived, which is to replace nothing.
    is_known = bool(asked and run.thread.of_message(asked[-1]))
    posted.state, posted.rewind = body.state, is_known and body.trigger == "regenerate-message"
    awaited = run.thread.open_calls
    await run.send(posted)
    entry = run.thread.of_message(asked[-1]) if asked else None
    if entry is None and asked and asked[-1] in run.thread.gone:
        raise Conflict("This message is no longer in the chat.", "Load the chat again.")
    if entry is None:
        return web.refusal(400, "The request has no message of the user's to answer.")
    replies = {message.id: message for message in body.messages if message.role == "assistant"}
    run.answers = {id: given for each in replies.values() for id, given in _answers(each)}
    own = replies.get(entry.reply_id)
    before = (
        part
        for each in entry.earlier
        for part in (_parts_of(replies[each.reply_id]) if each.reply_id in replies else each.parts)
    )
    reply = ClientReply(entry, list(_parts_of(own)), before)
    is_over = {p.id: p.is_over for each in replies.values() for p in _parts_of(each)}
    # A stream cannot reach an earlier message, so a call that ends late is shown again.
    reply.awaited = awaited | {id for id in is_over if not is_over[id]}
    return web.stream(_Writer(run, reply, own).frames(), _HEADERS)


class _Writer:
    """Writes one reply's chunks. Its tail is a step of its own, since only a step can be reset."""

    def __init__(self, run: ChatRun, reply: ClientReply, shown: _UIMessage | None = None) -> None:
        self._run, self._reply = run, reply
        self._ahead = [each for each in run.thread.unfinished if each is not reply.entry]
        self._shown = shown.parts if shown else []
        self._open: Part | None = None
        self._step: str | None = "nothing yet"
        """What the client's last step holds, or None if it is empty."""
        if self._shown and self._shown[-1].type == "step-start":
            self._step = None
        elif self._shown:
            self._step = "prose" if reply.parts and reply.parts[-1].is_prose else "answered"

    async def frames(self) -> AsyncIterator[str]:
        try:
            async for chunk in self._chunks():
                yield web.HEARTBEAT if chunk is None else _frame(chunk)
        except TenureError as error:
            told = self._run.told(error)
            yield _frame({"type": "error", "errorText": f"{told.code}: {told}"})
        yield "data: [DONE]\n\n"

    async def _chunks(self) -> AsyncIterator[Payload | None]:
        yield {"type": "start", "messageId": self._reply.entry.reply_id}
        for chunk in self._go_on():
            yield chunk
        async with aclosing(self._run.follow(self._reply)) as updates:
            async for update in updates:
                if isinstance(update, Halt):
                    for chunk in self._halt(update):
                        yield chunk
                    if not update.waits:
                        return
                else:
                    for each in self._write(update) if update else [None]:
                        yield each

    def _go_on(self) -> Iterator[Payload]:
        """Closes the approvals that the client has answered, and takes back text that broke off."""
        for part in (part for part in self._shown if part.state == "approval-responded"):
            # Another tab may have answered first.
            id = part.toolCallId.rpartition(":")[2]
            if self._run.thread.approved.get(id, part.approval.approved):
                yield _output(part.toolCallId, {"approved": True})
            else:
                yield {"type": "tool-output-denied", "toolCallId": part.toolCallId}
        if self._step == "answered":  # Or the client would send the same answers for ever.
            yield from self._begin_step(None)
        elif self._step == "prose" and any(part.state == "streaming" for part in self._shown):
            parts = self._reply.parts
            while parts and parts[-1].is_prose:
                parts.pop()
            yield from self._reset()

    def _write(self, change: Change) -> Iterator[Payload]:
        verb, part, text = change
        if verb == "retract":
            yield from self._reset()
        elif verb == "end" and part.error:
            yield {"type": "tool-output-error", "toolCallId": part.id, "errorText": part.error}
        elif verb == "end":
            yield _output(part.id, part.result)
        elif part.kind in ("tool", "client"):
            yield from self._begin_step("calls")
            call = _input(part.id, part.name, part.arguments)
            yield call | {"providerExecuted": _is_served(part)}
        else:
            kind = "reasoning" if part.kind == "reasoning" else "text"
            if self._open is not part:
                yield from self._close()
                yield from self._begin_step("prose" if part.is_prose else "question")
                self._open = part
                yield {"type": f"{kind}-start", "id": part.id, **_marks(part)}
            if delta := text or part.text * (part.kind == "question"):
                yield {"type": f"{kind}-delta", "id": part.id, "delta": delta}

    def _begin_step(self, holding: str | None) -> Iterator[Payload]:
        if self._step != holding:
            yield from self._close()
            if self._step:
                yield {"type": "start-step"}
            self._step = holding

    def _reset(self) -> Iterator[Payload]:
        if self._step == "prose":
            self._open = self._step = None
            yield {"type": "reset-step"}

    def _close(self) -> Iterator[Payload]:
        if part := self._open:
            self._open = None
            yield {
                "type": "reasoning-end" if part.kind == "reasoning" else "text-end",
                "id": part.id,
            }

    def _halt(self, halt: Halt) -> Iterator[Payload]:
        if halt.waits:
            data = {"code": halt.waits, "message": WAITS[halt.waits]}
            yield {"type": "data-waiting", "data": data, "transient": True}
            return
        yield from self._close()
        has = {part.toolCallId for part in self._shown if not part.state.startswith("output-")}
        for pending in halt.asked:
            # A reply behind the asking turn repeats the question, under an id of its own.
            id = f"{_ASKED}{self._reply.entry.input_id}:{pending.id}"
            if pending.name != CLIENT_TOOL and id not in has:
                yield from self._begin_step("asked")
                yield from _ask(id, pending)
        entry = self._reply.entry
        marks = _JOINED if entry.earlier else {}
        if any(each.is_over and each not in entry.earlier for each in self._ahead):
            marks = marks | {"outdated": True}  # An earlier reply has gone on, out of reach.
        if marks:
            yield {"type": "message-metadata", "messageMetadata": {"tenure": marks}}
        if (state := self._run.state(halt)) is not None:
            yield {"type": "data-state", "data": state, "transient": True}
        if halt.error:
            yield {"type": "error", "errorText": f"FAILED: {halt.error}"}
        elif halt.result and halt.result.outcome != Outcome.SUCCEEDED:
            yield {"type": "abort"}
        else:
            yield {"type": "finish", "finishReason": "tool-calls" if halt.asked else "stop"}


# ---- From the AI SDK ----


def _content(message: _UIMessage) -> Json:
    parts = [
        {"type": "text", "text": part.text} if part.type == "text" else _file(part)
        for part in message.parts
        if part.type in ("text", "file")
    ]
    return parts[0]["text"] if [part["type"] for part in parts] == ["text"] else parts or ""


def _file(part: _UIPart) -> Json:
    if id := part.providerMetadata.get("tenure", {}).get("id"):
        return {"type": "file", "id": str(id)}
    source = {"type": "url", "value": part.url, "mimeType": part.mediaType}
    return file_of({"type": "document", "source": source, "metadata": {"filename": part.filename}})


def _answers(message: _UIMessage) -> Iterator[tuple[str, Json]]:
    for part in message.parts:
        id = part.toolCallId.rpartition(":")[2]
        is_asked = part.toolCallId.startswith(_ASKED)
        if not (is_asked or ":client:" in part.toolCallId):
            continue
        if part.approval.approved is not None:
            yield id, part.approval.model_dump()
        elif part.state == "output-available":
            yield id, part.output if is_asked else {"result": part.output}
        elif part.state == "output-error":
            yield id, questions.CANCELLED if is_asked else {"error": part.errorText}


def _parts_of(message: _UIMessage | None) -> Iterator[Part]:
    """The parts of a reply that a client has. Reasoning that was resumed is in several pieces."""
    thoughts: dict[str, Part] = {}
    for part in message.parts if message else ():
        if part.type == "reasoning" and part.id in thoughts:
            thoughts[part.id].text += part.text
        elif part.type == "reasoning":
            yield thoughts.setdefault(part.id, Part("reasoning", part.id, part.text))
        elif id := part.providerMetadata.get("tenure", {}).get("question"):
            yield Part("question", str(id), part.text)
        elif part.type == "text":
            yield Part("text", "", part.text)
        elif part.toolCallId:
            yield Part("tool", part.toolCallId, is_over=part.state.startswith("output-"))


# ---- To the AI SDK ----


def _frame(chunk: Payload) -> str:
    return f"data: {to_json(chunk).decode()}\n\n"


def _input(id: str, name: str, arguments: Json) -> Payload:
    return {"type": "tool-input-available", "toolCallId": id, "toolName": name, "input": arguments}


def _output(id: str, output: Json) -> Payload:
    return {"type": "tool-output-available", "toolCallId": id, "output": output}


def _is_served(call: Part) -> bool:
    """Whether the client is to leave a call alone. It runs any other that it is sent."""
    return call.kind == "tool" or call.is_over


def _marks(part: Part) -> Payload:
    """A text part keeps no id, so a question has its id in its metadata."""
    return (
        {"providerMetadata": {"tenure": {"question": part.id}}} if part.kind == "question" else {}
    )


def _ask(id: str, pending: Pending) -> Iterator[Payload]:
    about = {"name": pending.name, "preview": pending.preview}
    if pending.kind == "approval":
        yield _input(id, "approval", about) | {"providerExecuted": True}
        yield {"type": "tool-approval-request", "approvalId": id, "toolCallId": id}
        return
    if pending.kind == QUESTION:
        about = {"question": worded(pending.preview, pending.reason)}
    yield _input(id, pending.kind, about | {"schema": questions.schema_of(pending)})


def _messages(run: ChatRun) -> Iterator[Payload]:
    """The chat's messages, for `useChat` to begin with."""
    replies: dict[str, list[Part]] = {}
    for entry in run.thread.entries.values():
        marks: Payload = _JOINED if entry.earlier else {}
        if entry.content is not None:
            ended = entry.result.outcome if entry.result else Outcome.SUCCEEDED
            outcome = {} if ended == Outcome.SUCCEEDED else {"outcome": ended}
            yield _message(entry.message_id, "user", _user_parts(entry), marks | outcome)
        before = (part for each in entry.earlier for part in replies.get(each.input_id, ()))
        reply = ClientReply(entry, replies.setdefault(entry.input_id, []), before)
        if list(reply.advance()):
            yield _message(entry.reply_id, "assistant", _stored(reply.parts), marks)


def _message(id: str, role: str, parts: Iterator[Payload], marks: Payload) -> Payload:
    metadata = {"metadata": {"tenure": marks}} if marks else {}
    return {"id": id, "role": role, "parts": list(parts), **metadata}


def _user_parts(entry: Entry) -> Iterator[Payload]:
    content = content_of([entry.content], strict=False)
    for part in [content] if isinstance(content, str) else content:
        if isinstance(part, str):
            yield {"type": "text", "text": part}
        else:
            file = {"type": "file", "mediaType": part.media_type, "url": part.url or part.data_url}
            yield file | ({"filename": part.name} if part.name else {})


def _stored(parts: list[Part]) -> Iterator[Payload]:
    for at, part in enumerate(parts):
        if not (at and part.is_prose == parts[at - 1].is_prose):
            yield {"type": "step-start"}
        if part.kind == "reasoning":
            yield {"type": "reasoning", "id": part.id, "text": part.text, "state": "done"}
        elif part.kind in ("text", "question"):
            yield {"type": "text", "text": part.text, "state": "done", **_marks(part)}
        else:
            call: Payload = {"type": f"tool-{part.name}", "toolCallId": part.id}
            call |= {"input": part.arguments, "providerExecuted": _is_served(part)}
            if not part.is_over:
                yield call | {"state": "input-available"}
            elif part.error:
                yield call | {"state": "output-error", "errorText": part.error}
            else:
                yield call | {"state": "output-available", "output": part.result}
