"""Answers AG-UI's runs. A thread is a session, and a turn that asks a person spans several runs."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from datetime import UTC, datetime
from itertools import takewhile
from typing import Any

from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response

from tenure.api.runtime import Runtime
from tenure.integrations import needs_extra
from tenure.integrations.chat import worded
from tenure.integrations.content import as_text, content_of, file_of
from tenure.integrations.front_ends import questions, web
from tenure.integrations.front_ends.reply import Change, ClientReply
from tenure.integrations.front_ends.run import WAITS, ChatRun, Halt
from tenure.integrations.front_ends.sending import Posted
from tenure.integrations.front_ends.thread import REPLY, Entry, Part
from tenure.kernel.errors import InvalidArgument, TenureError
from tenure.kernel.events import Json
from tenure.kernel.model import QUESTION
from tenure.kernel.results import CLIENT_TOOL, Outcome, Pending
from tenure.values.files import File

with needs_extra("ag-ui"):
    from ag_ui import core as ui
    from ag_ui.encoder import EventEncoder


async def respond(request: Request, runtime: Runtime, *, user: str, **options: Any) -> Response:
    """Answers one POST. `user` is who your app knows the caller to be, and owns the thread.

    The session's id is `user:threadId`. The caller is an end user, who gets only the questions that
    are put to the user, unless `staff`. They see the names of the tools that are called, but for
    `hide_tools`, and more only by `show_tools`, `show_reasoning` and `show_state`. `client_state`
    and `client_tools` name what a client may write and offer. The rest go to `Runtime.session`.
    """
    run_on = web.runs_of(runtime, user, options)
    given = await web.body_of(request, ui.RunAgentInput, "an AG-UI run")
    if isinstance(given, Response):
        return given
    try:
        return web.stream(_Writer(run_on(given.thread_id), given).frames())
    except InvalidArgument as error:
        return web.refusal(400, str(error))


class _Writer:
    """Writes one run's events, and keeps the messages as the client has them after each."""

    def __init__(self, run: ChatRun, given: ui.RunAgentInput) -> None:
        self._run, self._given = run, given
        self._ids: dict[str, Any] = {"thread_id": given.thread_id, "run_id": given.run_id}
        self._props = given.forwarded_props if isinstance(given.forwarded_props, dict) else {}
        self._messages = {message.id: message for message in given.messages}
        self._replies: dict[str, list[Part]] = {}
        for part in _parts_of(given.messages):
            self._replies.setdefault(_reply_of(part.id), []).append(part)
        self._open: dict[str, Part] = {}
        """The text and reasoning whose start has been sent, and whose end has not."""
        self._is_stale = False
        """The client's messages differ from these in a way that only a snapshot can mend."""

    async def frames(self) -> AsyncIterator[str]:
        """The run's server-sent events. An error is one too: a silent end reads as success."""
        encode = EventEncoder().encode
        yield encode(ui.RunStartedEvent(**self._ids))
        try:
            async for event in self._events():
                yield web.HEARTBEAT if event is None else encode(event)
        except TenureError as error:
            told = self._run.told(error)
            yield encode(ui.RunErrorEvent(message=str(told), code=told.code))

    async def _events(self) -> AsyncIterator[ui.BaseEvent | None]:
        run = self._run
        await run.open()
        if self._props.get("cancel"):
            await run.cancel()
        run.answers = dict(_answers(self._given))
        unfinished, posted = run.thread.unfinished, self._posted()
        queue = await run.send(posted) or unfinished or self._last_asked()
        for event in self._catch_up(queue if self._given.messages else []):
            yield event
        halt = Halt()
        while queue and not (halt.asked or halt.waits):
            entry = queue.pop(0)
            async with aclosing(run.follow(self._reply(entry))) as updates:
                async for update in updates:
                    if isinstance(update, Halt):
                        halt = update
                        break
                    for each in self._write(update) if update else [None]:
                        yield each
            if not entry.is_over:
                break
            if entry.successor and entry.successor not in queue:
                queue.insert(0, entry.successor)
            for event in self._catch_up([entry, *queue]):
                yield event
        for event in (*self._close(), *self._catch_up([]), *self._ending(halt)):
            yield event

    # ---- The request ----

    def _posted(self) -> Posted:
        messages, rewind = self._given.messages, self._props.get("rewind")
        latest = list(takewhile(lambda message: message.role == "user", reversed(messages)))
        is_sent_on = self._props.get("cancel") or self._given.resume
        return Posted(
            {message.id for message in messages},
            {message.id: _content(message) for message in reversed(latest)},
            [
                {"name": tool.name, "description": tool.description}
                | {"parameters": tool.parameters or {"type": "object", "properties": {}}}
                for tool in self._given.tools or ()
            ],
            self._given.state,
            rewind if isinstance(rewind, bool) else False if is_sent_on else None,
        )

    def _last_asked(self) -> list[Entry]:
        """The user's last input, which has ended. The client may have missed some of its reply."""
        ids = [message.id for message in self._given.messages if message.role == "user"]
        return list(filter(None, map(self._run.thread.of_message, ids[-1:])))

    def _reply(self, entry: Entry) -> ClientReply:
        before = (part for each in entry.earlier for part in self._replies.get(each.reply_id, ()))
        return ClientReply(entry, self._replies.setdefault(entry.reply_id, []), before)

    # ---- The events ----

    def _catch_up(self, followed: list[Entry]) -> Iterator[ui.BaseEvent]:
        """Sends the whole thread if the client lacks a message or a part, or has one too many."""
        for id in list(self._messages):
            if self._run.thread.gone & {id, _reply_of(id)}:
                del self._messages[id]
                self._is_stale = True
        entries = list(self._run.thread.entries.values())
        for entry in entries:
            if entry.content is not None and self._lacks_message(entry):
                self._messages[entry.message_id] = _user_message(entry)
                self._is_stale = True
            is_streamed = entry in followed and (entry is entries[-1] or not entry.is_over)
            if not is_streamed and (entry.is_over or not followed):
                for change in self._reply(entry).advance():
                    self._keep(change)
                    self._is_stale = True
        yield from self._snapshot()

    def _lacks_message(self, entry: Entry) -> bool:
        """Whether the client lacks a user's message, or has it as it was before an edit."""
        has, was_replaced = self._messages.get(entry.message_id), entry.input_id != entry.message_id
        return has is None or (was_replaced and has.content != _user_message(entry).content)

    def _snapshot(self) -> Iterator[ui.BaseEvent]:
        if self._is_stale:
            self._is_stale = False
            yield from self._close()
            yield ui.MessagesSnapshotEvent(messages=list(self._messages.values()))

    def _keep(self, change: Change) -> None:
        verb, part, _ = change
        if verb == "retract":
            self._messages.pop(part.id, None)
        else:
            message = _result_message(part) if verb == "end" else _message(part)
            self._messages[message.id] = message

    def _write(self, change: Change) -> Iterator[ui.BaseEvent]:
        verb, part, text = change
        if verb == "retract":
            self._is_stale = True
        elif verb == "end":
            result = _result_message(part)
            yield ui.ToolCallResultEvent(
                message_id=result.id, tool_call_id=part.id, content=result.content, role="tool"
            )
        else:
            yield from self._snapshot()
            if part.id not in self._open:
                yield from self._close()
                yield from self._begin(part)
            if text and part.kind == "reasoning":
                yield ui.ReasoningMessageContentEvent(message_id=part.id, delta=text)
            elif text:
                yield ui.TextMessageContentEvent(message_id=part.id, delta=text)
        self._keep(change)

    def _begin(self, part: Part) -> Iterator[ui.BaseEvent]:
        id = part.id
        if part.kind in ("tool", "client"):
            yield ui.ToolCallStartEvent(
                tool_call_id=id, tool_call_name=part.name, parent_message_id=id
            )
            yield ui.ToolCallArgsEvent(tool_call_id=id, delta=to_json(part.arguments).decode())
            yield ui.ToolCallEndEvent(tool_call_id=id)
            return
        self._open[id] = part
        if part.kind == "reasoning":
            yield ui.ReasoningStartEvent(message_id=id)
            yield ui.ReasoningMessageStartEvent(message_id=id, role="reasoning")
        else:
            yield ui.TextMessageStartEvent(message_id=id, role="assistant")
            if part.kind == "question":
                yield ui.TextMessageContentEvent(message_id=id, delta=part.text)

    def _close(self) -> Iterator[ui.BaseEvent]:
        while self._open:
            id, part = self._open.popitem()
            if part.kind == "reasoning":
                yield ui.ReasoningMessageEndEvent(message_id=id)
                yield ui.ReasoningEndEvent(message_id=id)
            else:
                yield ui.TextMessageEndEvent(message_id=id)

    def _ending(self, halt: Halt) -> Iterator[ui.BaseEvent]:
        if (state := self._run.state(halt)) is not None:
            yield ui.StateSnapshotEvent(snapshot=state)
        if message := halt.error or WAITS.get(halt.waits or ""):
            yield ui.RunErrorEvent(message=message, code=halt.waits or "FAILED")
            return
        outcome: Any = ui.RunFinishedSuccessOutcome()
        if asked := [_interrupt(each) for each in halt.asked if each.name != CLIENT_TOOL]:
            outcome = ui.RunFinishedInterruptOutcome(interrupts=asked)
        elif halt.asked:
            ends = tuple(f":client:{each.id}" for each in halt.asked)
            outcome.pending_tool_call_ids = [id for id in self._messages if id.endswith(ends)]
        elif halt.result and halt.result.outcome != Outcome.SUCCEEDED:
            outcome = ui.RunFinishedCancelledOutcome()
        output = halt.result and halt.result.output
        yield ui.RunFinishedEvent(**self._ids, outcome=outcome, result=output)


# ---- From AG-UI ----


def _content(message: ui.Message) -> Json:
    content = message.model_dump(mode="json", by_alias=True)["content"]
    if isinstance(content, str):
        return content
    return list(map(_part, content))


def _part(part: Json) -> Json:
    match part:
        case {"type": "text"}:
            return {"type": "text", "text": part["text"]}
        case {"source": {"type": "file", "provider": "tenure", "value": id}}:
            return {"type": "file", "id": id}
    return file_of(part)


def _answers(given: ui.RunAgentInput) -> Iterator[tuple[str, Json]]:
    for entry in given.resume or ():
        is_cancelled = entry.status == "cancelled"
        yield entry.interrupt_id, questions.CANCELLED if is_cancelled else entry.payload
    for message in given.messages:
        if message.role == "tool" and ":client:" in message.tool_call_id:
            content = message.model_dump(mode="json", by_alias=True)["content"]
            answer = {"error": message.error} if message.error else {"result": content}
            yield message.tool_call_id.rpartition(":")[2], answer


def _parts_of(messages: list[ui.Message]) -> Iterator[Part]:
    """The parts of replies that a client has."""
    answered = {message.tool_call_id for message in messages if message.role == "tool"}
    for message in messages:
        if message.role == "reasoning":
            yield Part("reasoning", message.id, message.content)
        elif message.role == "assistant":
            if message.content:
                is_question = f"{REPLY}:question:" in message.id
                yield Part("question" if is_question else "text", message.id, message.content)
            for call in message.tool_calls or ():
                yield Part("tool", call.id, is_over=call.id in answered)


def _reply_of(id: str) -> str:
    """The id of the reply that a message belongs to."""
    return id.rpartition(REPLY)[0] + REPLY


# ---- To AG-UI ----


def _user_message(entry: Entry) -> ui.Message:
    content: Json = content_of([entry.content], strict=False)
    if not isinstance(content, str):
        content = [
            _media(p) if isinstance(p, File) else {"type": "text", "text": p} for p in content
        ]
    return ui.UserMessage(id=entry.message_id, content=content)


def _media(file: File) -> Json:
    kind = file.media_type.partition("/")[0]
    source = {"type": "url" if file.url else "data", "value": file.url or file.base64}
    return {
        "type": kind if kind in ("image", "audio", "video") else "document",
        "source": source | {"mimeType": file.media_type},
    } | ({"metadata": {"filename": file.name}} if file.name else {})


def _message(part: Part) -> ui.Message:
    if part.kind == "reasoning":
        return ui.ReasoningMessage(id=part.id, content=part.text)
    if part.kind in ("text", "question"):
        return ui.AssistantMessage(id=part.id, content=part.text)
    function = ui.FunctionCall(name=part.name, arguments=to_json(part.arguments).decode())
    return ui.AssistantMessage(id=part.id, tool_calls=[ui.ToolCall(id=part.id, function=function)])


def _result_message(part: Part) -> ui.ToolMessage:
    content = part.error or as_text(part.result)
    return ui.ToolMessage(
        id=f"{part.id}:result", tool_call_id=part.id, content=content, error=part.error
    )


def _interrupt(pending: Pending) -> ui.Interrupt:
    if pending.kind == QUESTION:
        message = worded(pending.preview, pending.reason)
    else:
        message = f"{'Approve' if pending.kind == 'approval' else 'What became of'} {pending.name}?"
    expiry = pending.expires_at
    return ui.Interrupt(
        id=pending.id,
        reason=pending.kind,
        message=message,
        response_schema=questions.schema_of(pending),
        expires_at=datetime.fromtimestamp(expiry, UTC).isoformat() if expiry else None,
        metadata={"name": pending.name, "preview": pending.preview, "editable": pending.editable},
    )
