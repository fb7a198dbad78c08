"""What a session's actor is given by its host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import TYPE_CHECKING, Protocol

from tenure.actors.hub import Hub
from tenure.actors.journal_writer import Journal
from tenure.actors.registry import Registry, SessionAddress
from tenure.actors.turn_host import TurnHost
from tenure.actors.turn_limiter import TurnLimiter
from tenure.actors.wiring import Limits
from tenure.journal.reading import Reader
from tenure.kernel.model import SessionState
from tenure.kernel.transaction import Rules
from tenure.ports.runtime import Clock, Executor, Scheduler
from tenure.ports.store import Head
from tenure.turn.port import AttemptRunner

if TYPE_CHECKING:
    from tenure.actors.shares import Shares


class SessionPlacement(Protocol):
    """Says on which of several hosts one session belongs."""

    def better_host(self, session: SessionState) -> str | None:
        """The other host that should have the session, if there is one."""

    def may_move(self, session: SessionState, head: Head) -> bool:
        """Whether there is a better host, and the session can safely go there now."""


@dataclass(slots=True)
class SessionParts:
    """What a session's actor works with. All the sessions of a host share one."""

    host: str
    """This run of this process, as the owner of sessions."""
    rules: Rules
    limits: Limits
    scheduler: Scheduler
    clock: Clock
    randomness: Random
    readers: Executor
    reader: Reader
    journal: Journal
    hub: Hub
    limiter: TurnLimiter
    registry: Registry
    runner: AttemptRunner
    turn_host: TurnHost
    app_versions: Sequence[str]
    """The versions of the app that this host can run, newest first. They change with a reload."""
    note_timer: Callable[[float], None]
    """Tells the timers of a time at which some session is to be woken."""
    placement: Callable[[SessionAddress], SessionPlacement] | None = None
    """Only a host whose store has room for other hosts has one."""
    shares: Shares | None = None
    """Only a host with the setting `limits` has these."""
