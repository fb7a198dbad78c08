"""A name for an actor that outlasts its restarts, so that a call is never lost with a mailbox."""

from __future__ import annotations

from typing import Any, Generic, TypeVar

from tenure.ports.world import Done
from tenure.supervision.actor import Actor

M = TypeVar("M")


class Request(Generic[M]):
    """A message that is delivered to each incarnation in turn, until one answers it."""

    __slots__ = ("_address", "_reply", "crashes", "deliveries", "message", "taken")

    def __init__(self, message: M, reply: Done) -> None:
        self.message = message
        self.deliveries = 0
        self.crashes = 0
        """How many incarnations died of this very message."""
        self.taken = False
        """An incarnation has acted on it, so it may take effect even if it gets no answer."""
        self._reply = reply
        self._address: Address[M] | None = None

    @property
    def open(self) -> bool:
        return self._address is not None

    def answer(self, value: Any = None, error: BaseException | None = None) -> None:
        """Only the first answer counts."""
        if self._address is not None:
            del self._address.unanswered[self]
            self._address = None
            self._reply(value, error)


class Address(Generic[M]):
    def __init__(self) -> None:
        self.actor: Actor | None = None
        self.unanswered: dict[Request[M], None] = {}

    def call(self, message: M, reply: Done) -> None:
        request = Request(message, reply)
        request._address = self
        self.unanswered[request] = None
        if self.actor and self.actor.alive:
            request.deliveries = 1
            self.actor.tell(request)

    def bind(self, actor: Actor) -> None:
        """A new incarnation gets all that its forerunners left unanswered, in order."""
        self.actor = actor
        for request in self.unanswered:
            request.deliveries += 1
            actor.tell(request)
