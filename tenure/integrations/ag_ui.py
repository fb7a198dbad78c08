"""Answers AG-UI's runs. A thread is a session, and a turn that asks a person spans several runs."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from datetime import UTC, datetime
from itertools import takewhile
from typing import Any, Literal
from urllib.parse import quote

from pydantic import BaseModel, StrictBool, ValidationError

from tenure.actors.transcript import Delta
from tenure.api.end_users import TURN_ERRORS, for_end_user, open_questions, refuse_sub_agent
from tenure.api.runtime import Runtime
from tenure.api.session import Session
from tenure.integrations import needs_extra
from tenure.integrations.chat import Chat, accepted, follow, is_for_next_message, worded
from tenure.integrations.content import caption_of, file_of
from tenure.kernel.errors import InvalidArgument, TenureError
from tenure.kernel.events import Json
from tenure.kernel.model import QUESTION
from tenure.kernel.results import USER, Outcome, Pending, Result, Snapshot
from tenure.kernel.states import PAUSED, WAITING_APPROVAL

with needs_extra("ag-ui"):
    from ag_ui import core as ui
    from ag_ui.encoder import EventEncoder
    from starlette.requests import Request
    from starlette.responses import JSONResponse, Response, StreamingResponse

BODY_MAX = 32 * 1024 * 1024
_HEARTBEAT = 15.0


# The forms of the answers. A docstring here would become part of the schema that clients get.
class _Approval(BaseModel, extra="forbid", title="Approval"):
    approved: StrictBool
    reason: str | None = None
    editedArgs: Any = None


class _Confirmation(BaseModel, extra="forbid", title="Confirmation"):
    verdict: Literal["done", "retry", "fail"]
    result: Any = None


_ANSWERS: dict[str, type[_Approval | _Confirmation]]
_ANSWERS = {"approval": _Approval, "confirmation": _Confirmation}


async def respond(
    request: Request, runtime: Runtime, *, user: str, staff: bool = False, **options: Any
) -> Response:
    """Answers one POST. `user` is who your app knows the caller to be, and owns the thread.

    The session's id is `user:threadId`. `options` go to `Runtime.session`. The caller is an end
    user, who gets only the questions that are put to the user, unless `staff`.
    """
    if not (isinstance(user, str) and user.strip()):
        raise InvalidArgument(
            f"user cannot be {user!r:.80}.",
            "Pass the caller's own id as text. Callers with the same id share their threads.",
        )
    if not isinstance(staff, bool):
        raise InvalidArgument(f"staff cannot be {staff!r:.80}.", "Pass True or False.")
    # A form on another site can post with the user's cookies, but not with this type.
    if request.headers.get("content-type", "").partition(";")[0].strip() != "application/json":
        return _refusal(415, "Send the run as application/json.")
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > BODY_MAX:
            return _refusal(413, f"A run may be at most {BODY_MAX:,} bytes. Send fewer messages.")
    try:
        run = ui.RunAgentInput.model_validate_json(body)
        session = runtime.session(f"{quote(user, safe='@')}:{run.thread_id}", **options)
    except ValidationError as error:
        return _refusal(400, f"This is not an AG-UI run: {_problem(error)}")
    except InvalidArgument as error:
        return _refusal(400, str(error))
    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    return StreamingResponse(
        _Run(runtime, session, run, staff).frames(), 200, headers, "text/event-stream"
    )


class _Run:
    """One AG-UI run: a request, and the stream of events that answers it."""

    def __init__(
        self, runtime: Runtime, session: Session, run: ui.RunAgentInput, staff: bool
    ) -> None:
        self._runtime, self._session, self._run, self._staff = runtime, session, run, staff
        self._ids: dict[str, Any] = {"thread_id": run.thread_id, "run_id": run.run_id}
        self._messages = {message.id: message for message in run.messages}
        self._answers = {entry.interrupt_id: entry for entry in run.resume or ()}
        self._open_message: str | None = None
        self._text_question: Pending | None = None
        """The question with which the run ends, for the user's next message to answer."""

    async def frames(self) -> AsyncIterator[str]:
        """The run's server-sent events. An error is one too: a silent end reads as success."""
        encode = EventEncoder().encode
        yield encode(ui.RunStartedEvent(**self._ids))
        try:
            async for event in self._events():
                yield ":\n\n" if event is None else encode(event)
        except TenureError as error:
            told = error if self._staff else for_end_user(error)
            yield encode(ui.RunErrorEvent(message=str(told), code=told.code))

    async def _events(self) -> AsyncIterator[ui.BaseEvent | None]:
        if not self._staff:
            await refuse_sub_agent(self._runtime.service, self._session.id)
        chat = await Chat.of(self._session)
        props = self._run.forwarded_props
        if isinstance(props, dict) and props.get("cancel") and chat.unfinished:
            await self._session.interrupt()
        sent = await self._send(chat)
        if sent and chat.unfinished:  # What was sent may have joined a turn, as an answer.
            chat = await Chat.of(self._session)
        input_ids = sent or chat.unfinished or self._cut_short(chat)
        for event in self._catch_up(chat, input_ids):
            yield event
        if not input_ids:
            yield self._finished(ui.RunFinishedSuccessOutcome())
        for input_id in input_ids:
            async with aclosing(self._follow(input_id, chat)) as following:
                async for update in following:
                    if isinstance(update, Delta):
                        for event in self._say(
                            _reply_id(input_id), self._own_part(update, input_id, chat)
                        ):
                            yield event
                    elif update is None:
                        yield None
                    elif ending := await self._ending(update, input_id == input_ids[-1]):
                        if sent and chat.unfinished:  # This run did not follow those.
                            chat = await Chat.of(self._session)
                        for event in (
                            *self._ask_in_words(),
                            *self._end_message(),
                            *self._catch_up(chat, input_ids),
                            ending,
                        ):
                            yield event
                        return

    def _catch_up(self, chat: Chat, followed: list[str]) -> Iterator[ui.BaseEvent]:
        """Sends the whole thread if the client lacks a message, or the end of an earlier reply."""
        stored = {message.id: message for message in _messages_of(chat)}
        missed = {
            _reply_id(id): stored[_reply_id(id)]
            for id, exchange in chat.exchanges.items()
            if exchange.reply and id not in followed and exchange.reply not in self._shown(chat, id)
        }
        if missed or any(v.said and id not in self._messages for id, v in chat.exchanges.items()):
            self._messages = stored | self._messages | missed
            yield ui.MessagesSnapshotEvent(messages=list(self._messages.values()))

    def _shown(self, chat: Chat, input_id: str) -> str:
        """What the client has of the text of the input's turn."""
        return self._shown_before(chat, input_id) + self._reply_to(input_id)

    def _shown_before(self, chat: Chat, input_id: str) -> str:
        exchange = chat.exchanges.get(input_id)
        return "".join(map(self._reply_to, exchange.continues)) if exchange else ""

    def _reply_to(self, input_id: str) -> str:
        reply = self._messages.get(_reply_id(input_id))
        return str(reply.content or "") if reply else ""

    def _own_part(self, update: Delta, input_id: str, chat: Chat) -> Delta:
        """A turn's text that starts over leaves out what stands above the user's answer."""
        if not update.discard:
            return update
        return Delta(update.text.removeprefix(self._shown_before(chat, input_id)), update.discard)

    def _ask_in_words(self) -> Iterator[ui.BaseEvent]:
        if (asked := self._text_question) and not self._reply_to(asked.id):
            text = worded(asked.preview, asked.reason, asked.schema)
            yield from self._say(_reply_id(asked.id), Delta(text))

    def _follow(self, input_id: str, chat: Chat) -> Any:
        shown = self._shown(chat, input_id)
        return follow(
            self._runtime, self._session, input_id, chat.turn_seq, shown=shown, heartbeat=_HEARTBEAT
        )

    async def _send(self, chat: Chat) -> list[str]:
        """Sends the new user messages. A client posts all of its messages with each run."""
        sent = []
        latest = takewhile(lambda message: message.role == "user", reversed(self._run.messages))
        for message in reversed(list(latest)):
            content = _content(message)
            known = chat.exchanges.get(message.id)
            if known is None or known.said != caption_of([content]):
                receipt = await self._session.send(content, input_id=message.id, as_answer=True)
                sent.append(accepted(receipt))
        return sent

    def _cut_short(self, chat: Chat) -> list[str]:
        """The user's last input, if it has ended. The client may have missed some of its reply."""
        users = [message.id for message in self._run.messages if message.role == "user"]
        return [id for id in users[-1:] if id in chat.exchanges]

    def _say(self, id: str, update: Delta) -> Iterator[ui.BaseEvent]:
        if update.discard or self._open_message != id:
            yield from self._end_message()
        if update.discard:
            self._messages[id] = ui.AssistantMessage(id=id, content=update.text)
            yield ui.MessagesSnapshotEvent(messages=list(self._messages.values()))
            return
        if not self._open_message:
            self._open_message = id
            yield ui.TextMessageStartEvent(message_id=id, role="assistant")
        before = self._messages[id].content if id in self._messages else ""
        self._messages[id] = ui.AssistantMessage(id=id, content=f"{before or ''}{update.text}")
        yield ui.TextMessageContentEvent(message_id=id, delta=update.text)

    def _end_message(self) -> Iterator[ui.BaseEvent]:
        if id := self._open_message:
            self._open_message = None
            yield ui.TextMessageEndEvent(message_id=id)

    async def _ending(self, update: Snapshot | Result, is_last: bool) -> ui.BaseEvent | None:
        if isinstance(update, Snapshot):
            return await self._interrupted(update)
        if not is_last:
            return None
        if update.outcome == "failed":
            return ui.RunErrorEvent(message=TURN_ERRORS[Outcome.FAILED], code="FAILED")
        if update.outcome == "succeeded":
            return self._finished(ui.RunFinishedSuccessOutcome(), update.output)
        return self._finished(ui.RunFinishedCancelledOutcome())

    async def _interrupted(self, waiting: Snapshot) -> ui.BaseEvent | None:
        """Applies the run's answers, and gives the event that ends it if the turn still waits."""
        for pending in await self._own_questions():
            if entry := self._answers.pop(pending.id, None):
                await _answer(self._runtime.session(pending.session_id), pending, entry)
        # `waiting` may be a sub-agent's, and may be out of date.
        now = await self._runtime.session(waiting.session_id).snapshot()
        if now.state == PAUSED:
            message = "The conversation is paused. Your message is kept, and goes on afterwards."
            return ui.RunErrorEvent(message=message, code="PAUSED")
        own, next_id = await self._own_questions(), (await self._session.snapshot()).text_question
        self._text_question = next((each for each in own if each.id == next_id), None)
        # A cancelled turn keeps that state until it has ended, but its questions are withdrawn.
        waits = now.state == WAITING_APPROVAL and not all(
            map(is_for_next_message, await open_questions(self._runtime.service, now))
        )
        if not (waits or self._text_question):
            return None
        if asked := [_interrupt(each) for each in own if not is_for_next_message(each)]:
            return self._finished(ui.RunFinishedInterruptOutcome(interrupts=asked))
        if self._text_question:
            return self._finished(ui.RunFinishedSuccessOutcome())
        message = "The conversation is waiting. Your message is kept, and goes on afterwards."
        return ui.RunErrorEvent(message=message, code="WAITING")

    async def _own_questions(self) -> list[Pending]:
        """The open questions for this caller. Staff get no consent that they asked for."""
        questions = await open_questions(self._runtime.service, await self._session.snapshot())
        return [each for each in questions if each.to == USER or (self._staff and not each.consent)]

    def _finished(self, outcome: Any, result: Json = None) -> ui.BaseEvent:
        return ui.RunFinishedEvent(**self._ids, outcome=outcome, result=result)


def _content(message: ui.Message) -> Json:
    content = message.model_dump(mode="json", by_alias=True)["content"]
    if isinstance(content, str):
        return content
    return [part if part["type"] == "text" else file_of(part) for part in content]


async def _answer(session: Session, pending: Pending, entry: ui.ResumeEntry) -> None:
    if entry.status == "cancelled":
        # No answer or verdict is made up: the turn is cancelled, and an effect stays listed.
        await (session.deny(pending.id) if pending.kind == "approval" else session.interrupt())
        return
    if pending.kind == QUESTION:
        await session.answer(pending.id, entry.payload)
        return
    try:
        answer = _ANSWERS[pending.kind].model_validate(entry.payload)
    except ValidationError as error:
        raise InvalidArgument(
            f"The answer to interrupt {pending.id} does not fit: {_problem(error)}",
            "Follow its responseSchema.",
        ) from None
    if isinstance(answer, _Confirmation):
        await session.resolve(pending.id, answer.verdict, answer.result)
    elif answer.approved:
        await session.approve(pending.id, reason=answer.reason, arguments=answer.editedArgs)
    else:
        await session.deny(pending.id, reason=answer.reason)


def _interrupt(pending: Pending) -> ui.Interrupt:
    if pending.kind == QUESTION:
        message, schema = worded(pending.preview, pending.reason), pending.schema
    else:
        message = f"{'Approve' if pending.kind == 'approval' else 'What became of'} {pending.name}?"
        schema = _ANSWERS[pending.kind].model_json_schema()
    expiry = pending.expires_at
    return ui.Interrupt(
        id=pending.id,
        reason=pending.kind,
        message=message,
        response_schema=schema,
        expires_at=datetime.fromtimestamp(expiry, UTC).isoformat() if expiry else None,
        metadata={"name": pending.name, "preview": pending.preview, "editable": pending.editable},
    )


def _messages_of(chat: Chat) -> Iterator[ui.Message]:
    for id, exchange in chat.exchanges.items():
        if exchange.said is not None:
            yield ui.UserMessage(id=id, content=exchange.said)
        if exchange.reply:
            yield ui.AssistantMessage(id=_reply_id(id), content=exchange.reply)


def _reply_id(input_id: str) -> str:
    return f"{input_id}:reply"


def _problem(error: ValidationError) -> str:
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc'])) or 'the value'}: {first['msg']}."


def _refusal(status: int, message: str) -> Response:
    return JSONResponse({"code": InvalidArgument.code, "message": message}, status)
