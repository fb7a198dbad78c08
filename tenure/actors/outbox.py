"""Delivers a session's outbox: the stored messages for other sessions."""

from __future__ import annotations

from functools import partial
from typing import Any

from tenure.actors.registry import Ask, Registry, SessionAddress, ignore
from tenure.kernel import commands as c
from tenure.kernel.events import LetterPosted, Origin, SessionKey
from tenure.supervision.actor import Actor

_RETRY_SECONDS = 1.0


class OutboxSender:
    """Sends each message until its recipient has committed it. Its session's actor owns it."""

    def __init__(self, actor: Actor, address: SessionAddress, registry: Registry) -> None:
        self._actor, self._address, self._registry = actor, address, registry
        self.sending_to: set[str] = set()
        """The recipients that have a message under way."""

    def deliver(self, outbox: dict[str, LetterPosted]) -> None:
        """One at a time to each recipient, so that they arrive in order."""
        tenant, sender = self._address.key
        for id, message in outbox.items():
            if (to := message.to) not in self.sending_to:
                self.sending_to.add(to)
                ask = Ask(c.OutboxMessage(sender, message.kind, message.body), Origin("agent", id))
                self._registry.ask(SessionKey(tenant, to), ask, partial(self._answered, id, to))

    def _answered(self, id: str, to: str, reply: Any, error: BaseException | None) -> None:
        def free() -> None:
            self.sending_to.discard(to)
            self._address.call(Ask(c.Wake()), ignore)

        if error:
            self._actor.after(_RETRY_SECONDS, free)
        elif self._actor.alive:
            self._address.call(Ask(c.Delivered(id, reply)), lambda *_: self._actor.tell(free))
