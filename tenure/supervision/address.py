"""A name for an actor that outlasts its restarts, so that a call is never lost with a mailbox."""

from __future__ import annotations

from typing import Any, Generic, TypeVar

from tenure.ports.runtime import Done
from tenure.supervision.actor import Actor

M = TypeVar("M")


class Request(Generic[M]):
    """A message that is delivered to each incarnation in turn, until one answers it."""

    __slots__ = ("_reply", "_unanswered", "crashes", "deliveries", "message", "open", "taken")

    def __init__(self, message: M, reply: Done, unanswered: dict[Request[M], None]) -> None:
        self.message, self._reply, self._unanswered = message, reply, unanswered
        self.open = True
        self.deliveries = 0
        self.crashes = 0
        """How many incarnations died of this very message."""
        self.taken = 0
        """How many times it was acted on in a way that may take effect, answer or no answer."""
        unanswered[self] = None

    def answer(self, value: Any = None, error: BaseException | None = None) -> None:
        """Only the first answer counts."""
        if self.open:
            self.open = False
            del self._unanswered[self]
            self._reply(value, error)


class Address(Generic[M]):
    def __init__(self) -> None:
        self.actor: Actor | None = None
        self.unanswered: dict[Request[M], None] = {}

    def call(self, message: M, reply: Done) -> None:
        request = Request(message, reply, self.unanswered)
        if self.actor and self.actor.alive:
            request.deliveries = 1
            self.actor.tell(request)

    def bind(self, actor: Actor) -> None:
        """A new incarnation gets all that its forerunners left unanswered, in order."""
        self.actor = actor
        for request in self.unanswered:
            request.deliveries += 1
            actor.tell(request)
