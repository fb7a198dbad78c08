"""An attempt's line to its session."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Any

from tenure.bridge import Reply
from tenure.kernel import commands as c
from tenure.kernel import events as e
from tenure.kernel.change import AttemptSpec
from tenure.kernel.events import Json, Payload
from tenure.turn.port import Message, Sender

if TYPE_CHECKING:
    from tenure.turn.runner import Runner


class Channel:
    """Sends commands in order, and keeps them back while the turn is suspended.

    What only a replay needs rides with the next command, and so costs no commit. That is safe,
    since nothing that depends on it can be committed first.
    """

    def __init__(self, runner: Runner, spec: AttemptSpec) -> None:
        self._runner = runner
        self.sender = Sender(spec.key, spec.root, spec.turn, spec.attempt)
        self.suspended = False
        self._riders: list[Message] = []
        self._merged: dict[tuple[str, str], Payload] = {}
        self._kept: list[tuple[list[Message], Reply | None]] = []

    def ask(self, command: c.AttemptCommand) -> asyncio.Future[Any]:
        reply = Reply(self._runner.bridge)
        self.tell(command, reply)
        return reply.future

    def tell(self, command: c.AttemptCommand | None, reply: Reply | None = None) -> None:
        messages, self._riders = self._riders, []
        while self._merged:
            (type, field), entries = self._merged.popitem()
            messages.insert(0, c.Mark(self.sender.attempt, type, {field: entries}))
        if command:
            messages.append(command)
        if not messages:
            return
        if not self.suspended:
            self._runner.host.send(self.sender, messages, reply)
            return
        if not self._kept:
            self.send(c.Resume())
        self._kept.append((messages, reply))

    def send(self, message: Message) -> None:
        """For what the host takes from any attempt, at any time and from any thread."""
        self._runner.host.send(self.sender, (message,))

    def request(self, message: Message) -> asyncio.Future[Any]:
        """As `send`, with a reply."""
        reply = Reply(self._runner.bridge)
        self._runner.host.send(self.sender, (message,), reply)
        return reply.future

    def report(self, ended: c.EffectEnded) -> asyncio.Future[Any]:
        """An effect's end is wanted from any attempt, but goes after what was done inside it."""
        if not self.suspended:
            self.tell(None)
        return self.request(ended)

    def ride(self, command: c.AttemptCommand, *, urgent: bool = False) -> None:
        """An `urgent` command goes by itself if no other follows at once."""
        self._riders.append(command)
        if urgent:
            self._runner.hooks.soon(self._flush, command)

    def mark(self, type: str, payload: Payload, *, urgent: bool = False) -> None:
        self.ride(c.Mark(self.sender.attempt, type, payload), urgent=urgent)

    def note_place(self, id: str, place: Json) -> None:
        self._merged.setdefault((e.TURN_REORDERED, "places"), {})[id] = place

    def note_time(self, read: str, time: float) -> None:
        self._merged.setdefault((e.TURN_CLOCK_READ, "reads"), {})[read] = time

    def drop_riders(self) -> None:
        self._riders, self._merged = [], {}

    def resume(self) -> None:
        kept, self._kept, self.suspended = self._kept, [], False
        for messages, reply in kept:
            self._runner.host.send(self.sender, messages, reply)

    def close(self) -> None:
        """The attempt is fenced, so what it has kept back gets the answer that the fenced get."""
        kept, self._kept, self.suspended = self._kept, [], False
        self.drop_riders()
        for _, reply in kept:
            if reply:
                reply(None, None)

    def _flush(self, command: c.AttemptCommand) -> None:
        if any(rider is command for rider in self._riders):
            self.tell(None)
