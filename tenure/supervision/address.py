"""An actor's address: a name for it that outlives its restarts."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Generic, TypeVar

from msgspec import Struct
from pykka import ActorDeadError

from tenure.ports.runtime import Done
from tenure.supervision.actor import Actor

M = TypeVar("M")


class OpenRequest(Struct, Generic[M], eq=False):
    """A message that is delivered to each incarnation in turn, until one answers it."""

    message: M
    _reply: Done
    _unanswered: dict[OpenRequest[M], None]
    open: bool = True
    crashes: int = 0
    """How many incarnations died of this very message."""
    taken: int = 0
    """How many times it was acted on in a way that may take effect, answer or no answer."""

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
        self.unanswered[request] = None
        if self.actor:
            self.actor.deliver(request)

    def bind(self, actor: Actor) -> None:
        """A new incarnation gets all that the earlier ones left unanswered, in order."""
        self.actor = actor
        for request in self.unanswered:
            actor.deliver(request)
