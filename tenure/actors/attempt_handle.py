"""A session's hold on the attempt of its turn that is in memory."""

from __future__ import annotations

from functools import partial
from weakref import proxy

from tenure.actors.registry import Ask, SessionAddress, ignore
from tenure.actors.session_parts import SessionParts
from tenure.kernel.commands import Overdue
from tenure.kernel.transaction import AttemptSpec, Directive, Transaction
from tenure.ports.runtime import Cancellable
from tenure.supervision.actor import Actor


class AttemptHandle:
    """Starts and directs one session's attempts, as its committed transactions say."""

    __slots__ = (
        "_actor", "_address", "_deadline", "_key", "_parts", "evicted", "number", "suspended",
    )  # fmt: skip

    def __init__(self, actor: Actor, parts: SessionParts, address: SessionAddress) -> None:
        self._actor: Actor = proxy(actor)
        """Its owner. A strong reference would keep a dead actor until a garbage collection."""
        self._parts, self._address, self._key = parts, address, address.key
        self.number = 0
        """The attempt that is in memory, running or suspended, or 0."""
        self.suspended = self.evicted = False
        """A suspended attempt holds no slot. Once evicted, it is to be dropped from memory."""
        self._deadline: Cancellable | None = None

    def follow(self, tx: Transaction) -> None:
        """Runs a committed transaction's actions, and notes if the attempt waits or is over."""
        for action in tx.actions:
            if isinstance(action, AttemptSpec):
                self._start(action)
            elif isinstance(action, Directive):
                self._direct(action)
            elif self.number:
                self._parts.runner.changed(self._key, action)
        if self.number:
            if not (turn := tx.session.turn):
                self._drop()
            elif not (turn.attempt or self.suspended):
                self.suspended = True
                # An answer in the queue would be decided before the host's word to leave.
                self.evicted = not self._parts.limits.max_waiting
                evict = partial(self._actor.tell, self._evict)
                self._parts.turn_host.keep_waiting(self._key, evict)

    def fence(self) -> None:
        """Stops the attempt, if there is one. A later attempt replays its turn."""
        self._direct(Directive("fence"))

    def _start(self, spec: AttemptSpec) -> None:
        if self.number:
            self.fence()
        self.number = spec.attempt
        self._parts.runner.start(spec, self._parts.turn_host.lease())
        if spec.cancelled:
            self._set_deadline()

    def _direct(self, directive: Directive) -> None:
        if not self.number:
            return
        self._parts.runner.direct(self._key, directive)
        if directive.verb in ("cancel", "drain"):
            self._set_deadline()
        elif directive.verb == "resume":
            self._stop_waiting()
        elif directive.verb == "fence":
            if self.suspended:
                self._parts.hub.park(self._key)
            self._drop()

    def _set_deadline(self) -> None:
        """Gives an attempt that has been asked to end `cancel_timeout` in which to do so."""
        if self._deadline:
            self._deadline.cancel()
        overdue = partial(self._address.call, Ask(Overdue(self.number)), ignore)
        self._deadline = self._actor.after(self._parts.limits.cancel_timeout, overdue)

    def _evict(self) -> None:
        """Leaves the fence to the actor, since a commit under way may be resuming the attempt."""
        self.evicted = self.suspended

    def _stop_waiting(self) -> None:
        if self.suspended:
            self._parts.turn_host.stop_waiting(self._key)
        self.suspended = self.evicted = False

    def _drop(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._stop_waiting()
        self._parts.runner.forget(self._key)
        self.number, self._deadline = 0, None
