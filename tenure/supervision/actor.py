"""A pykka actor type that runs on a shared scheduler, and whose death can be monitored.

An actor is started with `start`, on the scheduler. Any thread may then use the `ActorRef` that it
returns. Everything else here runs on the scheduler, one call at a time, so actors need no locks.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, ParamSpec, TypeAlias, TypeVar, cast

import pykka
from pykka._envelope import Envelope
from pykka.messages import _ActorStop

from tenure.ports.runtime import Cancellable, Done, Executor, Scheduler

T = TypeVar("T")
P = ParamSpec("P")
Ref: TypeAlias = pykka.ActorRef[Any]
OnExit: TypeAlias = Callable[[BaseException | None], None]
"""Takes the cause of an actor's death, or None if it had finished."""


class Killed(Exception):
    """The actor was ended from outside, by an operator or a supervisor. It is not to blame."""


@dataclass
class Node:
    """An actor as the tree shows it. It is `running`, `restarting`, `stopping` or `stopped`."""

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
    incarnation: str | None = None
    """It changes at each restart. A node that is down, or only groups others, has none."""


class _Mailbox(deque[object]):
    """pykka's inbox. It holds the `Envelope`s of an `ActorRef`, and the bare messages of `tell`.

    It lets go of its actor at death, so that a reference that is kept holds no dead actor's state.
    """

    __slots__ = ("actor", "cause")
    actor: Actor | None
    cause: BaseException | None

    def put(self, envelope: Envelope[Any], /) -> None:
        """Any thread may call this. If the actor dies meanwhile, the sender is still refused."""
        if actor := self.actor:
            self.append(envelope)
            actor.wake()
        elif envelope.reply_to:
            dead = pykka.ActorDeadError("The actor has stopped.")
            envelope.reply_to.set_exception((type(dead), dead, None))

    def get(self) -> Envelope[Any]:
        message = self.popleft()
        return message if isinstance(message, Envelope) else Envelope(message)

    def empty(self) -> bool:
        return not self


class Actor(pykka.Actor):
    """The base of Tenure's actors. It has no thread: its mailbox is run by the scheduler.

    A message that is callable is the actor's own continuation, and is called. Any other goes to
    `on_receive`. An exception ends the actor, unless the message came by `ActorRef.ask`.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__()
        self.scheduler = scheduler
        self.alive = False
        self._mailbox = cast(_Mailbox, self.actor_inbox)
        self._scheduled = False
        self._monitors: tuple[OnExit, ...] = ()

    if TYPE_CHECKING:

        @classmethod
        def start(cls: Callable[P, Any], *args: P.args, **kwargs: P.kwargs) -> Ref:
            """pykka's own, with its arguments checked against the constructor's."""

    @property
    def incarnation(self) -> str:
        """What tells this actor from all others that have had its path."""
        return self.actor_urn[-12:]

    def tell(self, message: object) -> None:
        """`ActorRef.tell` for use on the scheduler: no envelope, and the dead drop their mail."""
        if self.alive:
            self._mailbox.append(message)
            self.wake()

    def deliver(self, request: Any) -> None:
        """Takes a request from its address. An actor may read the address's queue instead."""
        self.tell(request)

    def wake(self) -> None:
        """Has the scheduler run the mailbox soon, even if it is empty, and then call `on_idle`."""
        if not self._scheduled:
            self._scheduled = True
            self.scheduler.soon(self._run_mailbox)

    def handle(self, message: Callable[..., object], *args: object) -> None:
        """Runs a continuation now, ahead of the mailbox. Never call it from this actor's code."""
        if self.alive:
            try:
                message(*args)
                if self.alive:
                    self.on_idle()
            except BaseException as error:
                self._die(error)

    def after(self, delay: float, then: Callable[[], object]) -> Cancellable:
        """Sends the actor a continuation later. A restart drops it."""
        return self.scheduler.later(delay, self.tell, then)

    def as_message(self, then: Done) -> Done:
        """A callback for another actor to answer with. `then` comes as a message to this one."""
        return lambda value, error: self.tell(partial(then, value, error))

    def offload(self, workers: Executor, work: Callable[[], T], then: Done) -> None:
        """Runs blocking work on a worker, and then has this actor `handle` its result."""

        def done(value: T, error: BaseException | None) -> None:
            self.scheduler.soon(self.handle, then, value, error)

        workers.submit(work, done)

    def shut_down(self) -> None:
        """What `ActorRef.stop` leads to. An actor with work to finish exits later."""
        self.exit()

    def exit(self, cause: BaseException | None = None) -> None:
        """Ends the actor at once, whatever is in its mailbox, and tells its monitors."""
        if not self.alive:
            return
        self.alive, self._mailbox.actor = False, None
        self.actor_stopped.set()
        self._actor_loop_teardown()
        try:
            if cause:
                self.on_failure(type(cause), cause, cause.__traceback__)
            else:
                self.on_stop()
        except Exception as error:
            cause = cause or error
        monitors, self._monitors, self._mailbox.cause = self._monitors, (), cause
        for on_exit in monitors:
            on_exit(cause)

    def on_failure(
        self,
        exception_type: type[BaseException] | None,
        exception_value: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """pykka calls this in place of `on_stop`. Here an actor cleans up however it ends."""
        self.on_stop()

    def on_idle(self) -> None:
        """Called after a run of messages, so that an actor can act on them together."""

    def backlog(self) -> int:
        """How much work is waiting, for the tree to show."""
        return len(self._mailbox)

    def detail(self) -> dict[str, Any]:
        """What an operator would want to see beside this actor in the tree."""
        return {}

    # ---- pykka's hooks for a new actor type ----

    @staticmethod
    def _create_actor_inbox() -> _Mailbox:
        return _Mailbox()

    @staticmethod
    def _create_future() -> pykka.Future[Any]:
        return pykka.ThreadingFuture()

    def _start_actor_loop(self) -> None:
        """Runs `on_start` before `start` returns, so that a supervisor's children start in order.

        pykka's registry is one list for the process. An actor that stayed in it would be slow to
        remove, and would be stopped by an application's `ActorRegistry.stop_all()`.
        """
        pykka.ActorRegistry.unregister(self.actor_ref)
        self.alive, self._mailbox.actor = True, self
        try:
            self.on_start()
        except Exception as error:
            self.exit(error)

    def _stop(self) -> None:
        self.shut_down()

    def _run_mailbox(self) -> None:
        """Takes only the messages that are there now, so that no actor can starve the others."""
        self._scheduled = False  # Before the mailbox is counted, since `put` takes no lock.
        mailbox = self._mailbox
        count = len(mailbox)
        try:
            while count and self.alive:
                count -= 1
                message = mailbox.popleft()
                if callable(message):
                    message()
                elif type(message) is Envelope:
                    self._open(message)
                else:
                    self.on_receive(message)
            if self.alive:
                self.on_idle()
        except BaseException as error:
            self._die(error)
        if mailbox and not self.alive:
            self._actor_loop_teardown()

    def _open(self, envelope: Envelope[Any]) -> None:
        """Handles a message from an `ActorRef`. A `stop` is answered once the actor has ended."""
        message, reply = envelope.message, envelope.reply_to
        if reply is None:
            self._handle_receive(message)
        elif isinstance(message, _ActorStop):
            self._monitors += (lambda cause: reply.set(None),)
            self._handle_receive(message)
        else:
            try:
                reply.set(self._handle_receive(message))
            except BaseException as error:
                reply.set_exception()
                if not isinstance(error, Exception):
                    raise

    def _die(self, error: BaseException) -> None:
        self.exit(error)
        if isinstance(error, KeyboardInterrupt):
            raise error


def actor_of(ref: Ref) -> Actor | None:
    """The living actor behind a reference. Supervision needs it, since pykka cannot kill one."""
    return cast(_Mailbox, ref.actor_inbox).actor


def monitor(ref: Ref, on_exit: OnExit) -> None:
    """Calls `on_exit` once, when the actor ends. If it has ended already, that is now."""
    if actor := actor_of(ref):
        actor._monitors += (on_exit,)
    else:
        on_exit(cast(_Mailbox, ref.actor_inbox).cause)
