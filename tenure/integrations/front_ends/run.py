"""One request to a chat: it sends the messages, gives the answers, and follows the turn."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import NamedTuple

from tenure.actors.transcript import Delta, Phase
from tenure.api.end_users import TURN_ERRORS, for_end_user, open_questions, refuse_sub_agent
from tenure.api.runtime import Runtime
from tenure.api.session import Session
from tenure.integrations import chat
from tenure.integrations.front_ends import questions, recent, sending
from tenure.integrations.front_ends.reply import Change, ClientReply
from tenure.integrations.front_ends.sending import Posted
from tenure.integrations.front_ends.thread import Entry, Part, Thread, reasoning_after
from tenure.integrations.front_ends.view import View
from tenure.kernel.errors import Conflict, TenureError
from tenure.kernel.events import Event, Json, Payload
from tenure.kernel.results import CLIENT_TOOL, USER, Outcome, Pending, Result, Snapshot
from tenure.kernel.states import PAUSED, WAITING_APPROVAL

WAITS = {
    "PAUSED": "The conversation is paused. Your message is kept, and goes on afterwards.",
    "WAITING": "The conversation is waiting. Your message is kept, and goes on afterwards.",
}

_HEARTBEAT = 15.0
_NO_RESULT = {"error": "The user wrote another message instead."}


class Halt(NamedTuple):
    """Why a reply goes no further: it has its `result`, the user must answer, or it `waits`."""

    result: Result | None = None
    asked: tuple[Pending, ...] = ()
    """The open questions for this caller. That for the user's next message is not among them."""
    waits: str | None = None
    """A key of `WAITS`."""

    @property
    def error(self) -> str | None:
        is_failed = self.result and self.result.outcome == Outcome.FAILED
        return TURN_ERRORS[Outcome.FAILED] if is_failed else None


class ChatRun:
    """A request's work on one thread. `answers` are by the ids of their questions."""

    def __init__(self, runtime: Runtime, session: Session, view: View) -> None:
        self._runtime, self._session, self.view = runtime, session, view
        self.thread = Thread(session, view)
        self.answers: dict[str, Json] = {}
        self._written: Payload = {}
        self._has_sent = False

    async def open(self) -> None:
        if not self.view.staff:
            await refuse_sub_agent(self._runtime.service, self._session.id)
        self.thread = await recent.opened(self._runtime, self._session, self.view)

    async def cancel(self) -> None:
        if self.thread.unfinished:
            with suppress(Conflict):  # It has ended by itself.
                await self._session.interrupt()

    async def send(self, posted: Posted) -> list[Entry]:
        again = self.thread.of_message(next(reversed(posted.latest), ""))
        self._written = self.view.writable(posted.state or (again and again.state))
        allowed = replace(posted, tools=self.view.accepted(posted.tools), state=self._written)
        sent = await sending.send(self._session, self.thread, allowed)
        self._has_sent = bool(sent)
        return sent

    def state(self, halt: Halt) -> Payload | None:
        """The state for the client, which keeps its own writes until a turn has saved them."""
        is_saved = halt.result and halt.result.outcome == Outcome.SUCCEEDED
        return self.view.readable(self.thread.state, {} if is_saved else self._written)

    def told(self, error: TenureError) -> TenureError:
        return error if self.view.staff else for_end_user(error)

    async def follow(self, reply: ClientReply) -> AsyncGenerator[Change | Halt | None]:
        """The reply's changes, and a halt each time that it stops. None is a heartbeat."""
        entry = reply.entry
        if not entry.is_over:
            async with aclosing(_Live(self._runtime, self._session, self.thread, entry)) as live:
                while not entry.is_over:
                    if not await live.changed():
                        yield None
                        continue
                    halt = await self._halt(live.waiting.pop()) if live.waiting else None
                    if halt:
                        await self.thread.read()
                    text = live.text if halt else live.text_in_order
                    for change in list(reply.advance(text, live.reasoning)):
                        yield change
                    if halt and not entry.is_over:
                        for change in list(reply.add(self._asked_elsewhere(reply))):
                            yield change
                        yield halt
                text = await live.last_text()
        else:
            text = ""
        for change in list(reply.advance(text)):
            yield change
        yield Halt(entry.result)

    def _asked_elsewhere(self, reply: ClientReply) -> Iterable[Part]:
        """The open text question of the turn that this reply is waiting behind."""
        running = self.thread.running
        parts = running.parts if running and running is not reply.entry else []
        return [part for part in parts[-1:] if part.kind == "question"]

    async def _halt(self, waiting: Snapshot) -> Halt | None:
        """Gives the request's answers, and says whether the turn still waits."""
        for pending in await self._own_questions():
            if pending.name == CLIENT_TOOL and self._has_moved_on():
                self.answers.setdefault(pending.id, _NO_RESULT)
            if pending.id in self.answers:
                session = self._runtime.session(pending.session_id)
                await questions.answer(session, pending, self.answers.pop(pending.id))
        # `waiting` may be a sub-agent's, and may be out of date.
        now = await self._runtime.session(waiting.session_id).snapshot()
        if now.state == PAUSED:
            return Halt(waits="PAUSED")
        own, next_id = await self._own_questions(), (await self._session.snapshot()).text_question
        has_text_question = any(each.id == next_id for each in own)
        # A cancelled turn keeps that state until it has ended, but its questions are withdrawn.
        waits = now.state == WAITING_APPROVAL and not all(
            map(chat.is_for_next_message, await open_questions(self._runtime.service, now))
        )
        if not (waits or has_text_question):
            return None
        asked = tuple(each for each in own if not chat.is_for_next_message(each))
        return Halt(asked=asked) if asked or has_text_question else Halt(waits="WAITING")

    def _has_moved_on(self) -> bool:
        """Whether the user has gone on to another message, and so will not run the tool."""
        last = list(self.thread.entries.values())[-1]
        return self._has_sent and last.turn is None

    async def _own_questions(self) -> list[Pending]:
        """The open questions for this caller. Staff get no consent that they asked for."""
        found = await open_questions(self._runtime.service, await self._session.snapshot())
        return [each for each in found if each.to == USER or (self.view.staff and not each.consent)]


class _Live:
    """Keeps a thread current, with the live text and reasoning of one entry's turn.

    It queues nothing, so a slow client gets fewer and longer changes.
    """

    def __init__(self, runtime: Runtime, session: Session, thread: Thread, entry: Entry) -> None:
        self._runtime, self._session, self._thread, self._entry = runtime, session, thread, entry
        self.text = ""
        self.reasoning: Part | None = None
        self.waiting: list[Snapshot] = []
        """The latest snapshot of a session that has come to wait, until it is taken."""
        self._changed = asyncio.Event()
        self._opening: int | None = None
        """How much text the turn had when this began, once that is known."""
        self._watched = Delta("")
        """The text that came among the events, with the inputs of its turn."""
        self._tasks = [asyncio.create_task(each()) for each in (self._watch, self._listen)]
        for task in self._tasks:
            task.add_done_callback(lambda _: self._changed.set())

    @property
    def text_in_order(self) -> str:
        """The text as far as the thread has come. `text` may have overtaken a call."""
        own = (each.input_id for each in (*self._entry.earlier, self._entry))
        return "" if set(own).isdisjoint(self._watched.input_ids) else self._watched.text

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def changed(self) -> bool:
        """Waits for a change, or for as long as a connection may be silent."""
        try:
            async with asyncio.timeout(_HEARTBEAT):
                await self._changed.wait()
        except TimeoutError:
            return False
        self._changed.clear()
        for task in self._tasks:
            if task.done():
                task.result()
        return True

    async def last_text(self) -> str:
        """The text once the entry is over. The event that says so can overtake the last delta."""
        if self._entry.result:
            await self._tasks[1]
        return self.text

    def _wake(self) -> None:
        """Nothing is shown until the text has caught up, or a call could get ahead of it."""
        if self._opening is None:
            return
        has_caught_up = len(self.text_in_order) >= min(self._opening, len(self.text))
        if has_caught_up or self.waiting or self._entry.is_over:
            self._changed.set()

    async def _watch(self) -> None:
        entry, thread = self._entry, self._thread
        async with aclosing(self._session.watch(thread.seq)) as notifications:
            async for each in notifications:
                if isinstance(each, Event):
                    thread.add(each, len(self.text_in_order))
                elif isinstance(each, Delta):
                    is_new = set(each.input_ids).isdisjoint(self._watched.input_ids)
                    text = each.apply("" if is_new else self._watched.text)
                    self._watched = Delta(text, 0, each.input_ids)
                elif isinstance(each, Phase) and entry.input_id in each.input_ids:
                    self._think(each.reasoning)
                self._wake()

    def _think(self, text: str) -> None:
        recorded = [part for part in self._entry.parts if part.kind == "reasoning"]
        is_old = recorded and recorded[-1].text == text
        if text and self._thread.view.show_reasoning and not is_old:
            self.reasoning = reasoning_after(self._entry, text)

    async def _listen(self) -> None:
        entry, since = self._entry, self._thread.turn_seq
        updates = chat.follow(
            self._runtime, self._session, entry.input_id, since, with_opening=True
        )
        async with aclosing(updates):
            async for update in updates:
                if isinstance(update, Delta):
                    self.text = update.apply(self.text)
                elif isinstance(update, Snapshot):
                    self._opening = len(self.text) if self._opening is None else self._opening
                    if update.state in (WAITING_APPROVAL, PAUSED) or update.text_question:
                        self.waiting[:] = [update]
                else:
                    await self._thread.read()
                    if not entry.is_over:  # Its turn was pruned.
                        entry.result = update
                self._wake()
