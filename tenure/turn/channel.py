"""How an attempt sends commands to its session."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tenure.bridge import Reply
from tenure.kernel import commands as c
from tenure.kernel import events as e
from tenure.kernel.events import Payload
from tenure.kernel.transaction import AttemptSpec
from tenure.turn.environment import Environment
from tenure.turn.port import AttemptId, Message


@dataclass(eq=False)
class _Riders:
    """The commands that wait to go with the next one that needs a commit."""

    commands: list[Message] = field(default_factory=list)
    merged: dict[type[e.TurnReordered | e.ClockRead], Payload] = field(default_factory=dict)
    """The entries of one mark of each of these types."""
    timer: asyncio.TimerHandle | None = None


class AttemptChannel:
    """Sends commands in order, and keeps them back while the turn is suspended.

    What only a replay needs rides with the next command, and so costs no commit. That is safe,
    since nothing that depends on it can be committed first.
    """

    def __init__(self, env: Environment, spec: AttemptSpec) -> None:
        self._env = env
        self.sender = AttemptId(spec.key, spec.root, spec.turn, spec.attempt)
        self.suspended = False
        self._riders: _Riders | None = None
        self._kept: tuple[tuple[list[Message], Reply | None], ...] = ()

    def ask(self, command: c.AttemptCommand) -> asyncio.Future[Any]:
        """As `tell`, with a reply."""
        reply = Reply(self._env.bridge)
        self.tell(command, reply)
        return reply.future

    def tell(self, command: c.AttemptCommand | None, reply: Reply | None = None) -> None:
        """Sends the riders and then the command. A suspended turn first asks to be resumed."""
        if command and not (self._riders or self.suspended):
            self._env.host.send(self.sender, (command,), reply)
            return
        riders = self._take_riders()
        messages: list[Message] = [
            c.Mark(self.sender.attempt, kind(entries)) for kind, entries in riders.merged.items()
        ]
        messages += riders.commands
        if command:
            messages.append(command)
        if not messages:
            return
        if not self.suspended:
            self._env.host.send(self.sender, messages, reply)
            return
        if not self._kept:
            self.send(c.Resume())
        self._kept += ((messages, reply),)

    def send(self, message: Message) -> None:
        """Sends a message now, with no riders, even while suspended. Any thread may call this."""
        self._env.host.send(self.sender, (message,))

    def request(self, message: Message) -> asyncio.Future[Any]:
        """As `send`, with a reply."""
        reply = Reply(self._env.bridge)
        self._env.host.send(self.sender, (message,), reply)
        return reply.future

    def report(self, ended: c.EffectEnded) -> asyncio.Future[Any]:
        """Sends an effect's end, even while suspended, and else after the riders from inside it."""
        if not self.suspended:
            self.tell(None)
        return self.request(ended)

    def ride(self, command: c.AttemptCommand, *, urgent: bool = False) -> None:
        """Holds a command for the next commit. If `urgent`, it waits for only one loop pass."""
        self._waiting().commands.append(command)
        if urgent:
            self._env.hooks.soon(self._flush, self._riders)

    def flush_within(self, seconds: float) -> None:
        """Sends what is waiting to ride by itself, if no command has taken it along by then."""
        riders = self._waiting()
        riders.timer = riders.timer or self._env.hooks.later(seconds, partial(self._flush, riders))

    def mark(self, data: e.EventData, *, urgent: bool = False) -> None:
        self.ride(c.Mark(self.sender.attempt, data), urgent=urgent)

    def note_move(self, id: str, fact: Payload) -> None:
        moves = self._waiting().merged.setdefault(e.TurnReordered, {})
        moves[id] = moves.get(id, {}) | fact

    def note_time(self, read: str, time: float) -> None:
        self._waiting().merged.setdefault(e.ClockRead, {})[read] = time

    def drop_marks(self) -> None:
        """Drops what only a replay needs, for a turn that will have none."""
        if riders := self._riders:
            riders.merged.clear()
            riders.commands = [each for each in riders.commands if type(each) is not c.Mark]

    def resume(self) -> None:
        kept, self._kept, self.suspended = self._kept, (), False
        for messages, reply in kept:
            self._env.host.send(self.sender, messages, reply)

    def close(self) -> None:
        """The attempt is fenced, so what it has kept back gets the answer that the fenced get."""
        kept, self._kept, self.suspended = self._kept, (), False
        self._take_riders()
        for _, reply in kept:
            if reply:
                reply(None, None)

    def _waiting(self) -> _Riders:
        self._riders = self._riders or _Riders()
        return self._riders

    def _take_riders(self) -> _Riders:
        riders, self._riders = self._riders or _Riders(), None
        if riders.timer:
            riders.timer.cancel()
        return riders

    def _flush(self, riders: _Riders) -> None:
        if riders is self._riders:
            self.tell(None)
