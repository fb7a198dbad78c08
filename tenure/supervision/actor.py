"""A pykka actor that shares a scheduler with its peers, and whose death is noticed.

pykka gives an actor a thread, a place in a global list and no supervisor. This one has none of
the first two: its mailbox asks the scheduler for a turn whenever it holds a message. Every method
here is called on the scheduler, so actors need no locks.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar, cast

import pykka
from pykka._envelope import Envelope

from tenure.ports.runtime import Cancellable, Done, Executor, Scheduler

T = TypeVar("T")


class Killed(Exception):
    """The actor was ended from outside, by an operator or a supervisor. It is not to blame."""


@dataclass
class Node:
    """An actor's place in the tree. It is `running`, `restarting`, `stopping` or `stopped`."""

    path: str
    status: str
    restarts: int = 0
    mailbox: int = 0
    last_error: str | None = None
    children: list[Node] = field(default_factory=list)
    strategy: str | None = None
    uptime: float = 0.0
    detail: dict[str, Any] = field(default_factory=dict)
    hidden: int = 0
    """How many more children it has than are listed."""


class _Mailbox(deque[object]):
    """Holds bare messages. pykka's own `tell` comes in through `put`, with an envelope."""

    __slots__ = ("deliver",)
    deliver: Callable[[object], None]

    def put(self, envelope: Envelope[Any], /) -> None:
        self.deliver(envelope.message)

    def get(self) -> Envelope[Any]:
        return Envelope(self.popleft())

    def empty(self) -> bool:
        return not self


class Actor(pykka.Actor):
    """A message that is callable is called. Any other goes to `on_receive`."""

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__()
        self.scheduler = scheduler
        self.alive = False
        self._mailbox = cast(_Mailbox, self.actor_inbox)
        self._scheduled = False
        self._on_exit: Callable[[BaseException | None], None] | None = None

    def launch(self, on_exit: Callable[[BaseException | None], None]) -> None:
        """`on_exit` is called once, with the cause of death, or None if the actor was done."""
        self._on_exit = on_exit
        self._start_actor_loop()

    def tell(self, message: object) -> None:
        """Mail for the dead is dropped. What must survive a restart goes to an `Address`."""
        if self.alive:
            self._mailbox.append(message)
            if not self._scheduled:
                self._scheduled = True
                self.scheduler.soon(self._take_turn)

    def handle(self, message: Callable[[], object]) -> None:
        """Gives the actor a message now, ahead of its mailbox. It must not be in a turn itself."""
        if self.alive:
            try:
                message()
                if self.alive:
                    self.on_idle()
            except BaseException as error:
                self._die(error)

    def after(self, delay: float, then: Callable[[], object]) -> Cancellable:
        return self.scheduler.later(delay, self.tell, then)

    def offload(self, workers: Executor, work: Callable[[], T], then: Done) -> None:
        """Does blocking work elsewhere, and takes its end as a message."""

        def done(value: T, error: BaseException | None) -> None:
            self.scheduler.soon(self.handle, partial(then, value, error))

        workers.submit(work, done)

    def shut_down(self) -> None:
        """Asks the actor to finish. One with work to wind up overrides this, and exits later."""
        self.exit()

    def exit(self, cause: BaseException | None = None) -> None:
        if not self.alive:
            return
        self.alive = False
        self.actor_stopped.set()
        self._mailbox.deliver = _drop
        self._mailbox.clear()
        try:
            self.on_stop()
        except Exception as error:
            cause = cause or error
        on_exit, self._on_exit = self._on_exit, None
        assert on_exit
        on_exit(cause)

    def on_idle(self) -> None:
        """Called after a run of messages, so that an actor can act on them together."""

    def backlog(self) -> int:
        return len(self._mailbox)

    def detail(self) -> dict[str, Any]:
        """What an operator would want to see beside this actor in the tree."""
        return {}

    @staticmethod
    def _create_actor_inbox() -> _Mailbox:
        return _Mailbox()

    @staticmethod
    def _create_future() -> pykka.Future[Any]:
        return pykka.ThreadingFuture()

    def _start_actor_loop(self) -> None:
        self.alive = True
        self._mailbox.deliver = self.tell
        try:
            self.on_start()
        except Exception as error:
            self.exit(error)

    def _take_turn(self) -> None:
        """Takes only the messages that are there now, so that no actor can starve the others."""
        mailbox = self._mailbox
        count = len(mailbox)
        try:
            while count and self.alive:
                count -= 1
                message = mailbox.popleft()
                if callable(message):
                    message()
                else:
                    self.on_receive(message)
            if self.alive:
                self.on_idle()
        except BaseException as error:
            self._die(error)
        if mailbox:
            self.scheduler.soon(self._take_turn)
        else:
            self._scheduled = False

    def _die(self, error: BaseException) -> None:
        self.exit(error)
        if isinstance(error, KeyboardInterrupt):
            raise error


def _drop(message: object) -> None:
    """What becomes of mail for the dead."""
