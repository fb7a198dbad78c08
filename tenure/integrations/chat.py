"""A session as a chat front end sees it, through the public API alone."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tenure.actors.transcript import Delta
from tenure.api.runtime import Runtime
from tenure.api.session import Session
from tenure.integrations.content import as_text, caption_of
from tenure.kernel import events as e
from tenure.kernel.errors import ERROR_BY_CODE
from tenure.kernel.events import Event, Json, Payload
from tenure.kernel.model import CHILD
from tenure.kernel.results import USER, Pending, Receipt, Result, Snapshot, takes_text
from tenure.kernel.states import PAUSED, WAITING_APPROVAL
from tenure.values import answers

_MAY_NEED_A_PERSON = (
    e.ApprovalRequested.TYPE,
    e.ApprovalGranted.TYPE,
    e.ApprovalDenied.TYPE,
    e.ItemNeedsConfirmation.TYPE,
    e.QuestionAsked.TYPE,
    e.QuestionAnswered.TYPE,
    e.ApprovalRelayed.TYPE,
    e.StateChanged.TYPE,
)


@dataclass
class _Exchange:
    """An input, and its reply once it has ended. Only the last input of a turn has any text."""

    said: str | None
    reply: str | None = None


@dataclass
class Chat:
    """A session's inputs and replies, in order."""

    exchanges: dict[str, _Exchange] = field(default_factory=dict)
    """By input id. A text question for the user is a reply to nothing, under its own id."""
    turn_seq: int = 0
    """Where the latest turn began."""

    @classmethod
    async def of(cls, session: Session) -> Chat:
        chat = cls()
        exchanges, in_turn = chat.exchanges, list[str]()
        turns: dict[int, list[str]] = {}
        async for event in session.events():
            about = event.payload
            if event.type == e.InputAdmitted.TYPE and "due" not in about:
                said = None if about["policy"] == "retry" else caption_of([about["content"]])
                exchanges[about["input_id"]] = _Exchange(said)
            elif event.type == e.InputDropped.TYPE:
                exchanges.setdefault(about["input_id"], _Exchange(None)).reply = ""
            elif event.type == e.InputPromoted.TYPE:
                if about.get("steering"):
                    chat._continue(in_turn, about["input_id"])
                in_turn.append(about["input_id"])
            elif asked := text_question_in(event):
                exchanges[asked["id"]] = _Exchange(
                    None, worded(asked["preview"], asked.get("misfit"), asked["schema"])
                )
            elif event.type == e.TurnStarted.TYPE:
                chat.turn_seq = event.seq
            elif event.type == e.TurnEnded.TYPE:
                for id in about["input_ids"]:
                    exchanges.setdefault(id, _Exchange(None)).reply = ""
                exchanges[id].reply, in_turn = _reply(about), []
                turns[about["turn"]] = about["input_ids"]
            elif event.type == e.TurnInherited.TYPE:
                inherited = _Exchange(caption_of(about["inputs"]), _reply(about))
                exchanges[f"turn-{about['turn']}"] = inherited
                turns[about["turn"]] = [f"turn-{about['turn']}"]
            elif event.type == e.SessionRewound.TYPE:
                for number in range(about["after_turn"] + 1, about["last_turn"] + 1):
                    for id in turns.pop(number, ()):
                        del exchanges[id]
        return chat

    def _continue(self, earlier: list[str], input_id: str) -> None:
        """Gives the rest of a turn's reply to an input that has joined it."""
        for id in earlier:
            self.exchanges.setdefault(id, _Exchange(None)).reply = ""
        self.exchanges[input_id] = self.exchanges.pop(input_id, _Exchange(None))

    @property
    def unfinished(self) -> list[str]:
        return [id for id, exchange in self.exchanges.items() if exchange.reply is None]


_Update: TypeAlias = Delta | Snapshot | Result


def accepted(receipt: Receipt) -> str:
    """The id of the input, or the reason for its rejection as an error."""
    if receipt.code:
        raise ERROR_BY_CODE[receipt.code](receipt.reason or "", receipt.suggestion or "")
    return receipt.input_id


def is_for_next_message(pending: Pending) -> bool:
    """Whether the user's next message answers it, once it is the session's `text_question`."""
    return pending.to == USER and takes_text(pending.schema)


def worded(question: Json, misfit: str | None, schema: Payload | None = None) -> str:
    """A question as a message: why it is asked again, what it asks, and how to answer it."""
    hint = None if schema is None else answers.hint(schema)
    return "\n\n".join(filter(None, (misfit, as_text(question), hint)))


async def follow(
    runtime: Runtime,
    session: Session,
    input_id: str,
    since: int,
    *,
    shown: str = "",
    with_opening: bool = False,
) -> AsyncGenerator[_Update]:
    """An input's reply, less what is `shown` already, and at last its result.

    A delta that discards anything discards all that was shown. A snapshot comes whenever the
    session or one of its sub-agents waits for a person or is paused. `since` is a `turn_seq`.
    `with_opening` gives a snapshot in any case, after the text that the turn has said so far.
    """
    follower = _Follower(runtime, shown)
    follower.start(follower.listen(session, input_id))
    follower.start(follower.watch(session, since, with_opening))
    try:
        while True:
            update = await follower.updates.get()
            if isinstance(update, BaseException):
                raise update
            yield update
            if isinstance(update, Result):
                return
    finally:
        for task in follower.tasks:
            task.cancel()


class _Follower:
    """Follows one input's turn, and queues its text, its questions and its result."""

    def __init__(self, runtime: Runtime, shown: str) -> None:
        self._runtime, self._shown = runtime, shown
        # With room for one, a slow reader leaves the rest with the runtime, which bounds it.
        self.updates: asyncio.Queue[_Update | Exception] = asyncio.Queue(1)
        self.tasks: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        async def reporting() -> None:
            try:
                await work
            except Exception as error:
                await self.updates.put(error)

        task = asyncio.create_task(reporting())
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        task.add_done_callback(lambda _: work.close())
        return task

    async def listen(self, session: Session, input_id: str) -> None:
        text = ""
        async with aclosing(session.stream(input_id)) as deltas:
            async for delta in deltas:
                text = delta.apply(text)
                if not self._shown.startswith(text):  # Else a replay is still catching up.
                    await self._show(text)
        result = await session.result(input_id)
        if (output := as_text(result.output)) not in text:
            text = f"{text}\n\n{output}" if text else output
        if text and not self._shown.endswith(text):
            await self._show(text)
        await self.updates.put(result)

    async def _show(self, text: str) -> None:
        shown, self._shown = self._shown, text
        more = text.startswith(shown)
        await self.updates.put(Delta(text[len(shown) :]) if more else Delta(text, len(shown)))

    async def watch(self, session: Session, since: int, with_opening: bool = False) -> None:
        children: dict[str, asyncio.Task[None]] = {}
        seen = await self._look(session, with_opening) if since or with_opening else 0
        async with aclosing(session.events(since, follow=True)) as events:
            async for event in events:
                about = event.payload
                if event.type in _MAY_NEED_A_PERSON and event.seq > seen:
                    seen = await self._look(session)
                elif event.type == e.ItemStarted.TYPE and about.get("kind") == CHILD:
                    child = self._runtime.session(about["session"])
                    children[about["call"]] = self.start(self.watch(child, 0))
                elif about.get("call") in children:
                    children.pop(about["call"]).cancel()

    async def _look(self, session: Session, always: bool = False) -> int:
        snapshot = await session.snapshot()
        if always or snapshot.state in (WAITING_APPROVAL, PAUSED) or snapshot.text_question:
            await self.updates.put(snapshot)
        return snapshot.last_seq


def text_question_in(event: Event) -> Payload | None:
    """The payload with which the session or a sub-agent has asked the user for text."""
    type, about = event.type, event.payload
    if type == e.ApprovalRelayed.TYPE:
        type, about = about["type"], about["payload"]
    is_asked = type == e.QuestionAsked.TYPE and about.get("to") == USER
    return about if is_asked and takes_text(about["schema"]) else None


def _reply(ended: Payload) -> str:
    return ended.get("said") or as_text(ended.get("output"))
