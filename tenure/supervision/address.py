"""An actor's address: a name for it that outlives its restarts."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Generic, TypeVar

from pykka import ActorDeadError

from tenure.ports.runtime import Done
from tenure.supervision.actor import Actor

M = TypeVar("M")


class OpenRequest(Generic[M]):
    """A message that is delivered to each incarnation in turn, until one answers it."""

    __slots__ = ("_reply", "_unanswered", "crashes", "message", "open", "taken")

    def __init__(self, message: M, reply: Done, unanswered: dict[OpenRequest[M], None]) -> None:
        self.message, self._reply, self._unanswered = message, reply, unanswered
        self.open = True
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
    """Leads to whichever incarnation of an actor is running. Each binds itself as it starts."""

    def __init__(self) -> None:
        self.actor: Actor | None = None
        self.unanswered: dict[OpenRequest[M], None] = {}

    def tell(self, message: object) -> None:
        """Sends a message that is dropped if the actor is down. Any thread may call this."""
        if actor := self.actor:
            with suppress(ActorDeadError):
                actor.actor_ref.tell(message)

    def call(self, message: M, reply: Done) -> None:
        """Sends a request that is kept here until it is answered, so that no restart loses it."""
        request = OpenRequest(message, reply, self.unanswered)
        if self.actor and self.actor.alive:
            self.actor.deliver(request)

    def bind(self, actor: Actor) -> None:
        """A new incarnation gets all that the earlier ones left unanswered, in order."""
        self.actor = actor
        for request in self.unanswered:
            actor.deliver(request)
