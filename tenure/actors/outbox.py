"""Carries a session's letters to its parent and children, until each is known to be committed."""

from __future__ import annotations

from functools import partial

from tenure.actors.registry import Ask, Registry, SessionAddress, ignore
from tenure.kernel import commands as c
from tenure.kernel.events import LetterPosted, Origin, SessionKey
from tenure.supervision.actor import Actor

_RETRY_SECONDS = 1.0


class OutboxSender:
    def __init__(self, actor: Actor, address: SessionAddress, directory: Registry) -> None:
        self._actor, self._address, self._directory = actor, address, directory
        self.writing_to: set[str] = set()

    def deliver(self, letters: dict[str, LetterPosted]) -> None:
        """One at a time to each recipient, so that they arrive in order."""
        tenant, sender = self._address.key
        for id, letter in letters.items():
            if (to := letter.to) not in self.writing_to:
                self.writing_to.add(to)
                ask = Ask(c.Letter(sender, letter.kind, letter.body), Origin("agent", id))
                self._directory.ask(SessionKey(tenant, to), ask, partial(self._answered, id, to))

    def _answered(self, id: str, to: str, _: object, error: BaseException | None) -> None:
        def free() -> None:
            self.writing_to.discard(to)
            self._address.call(Ask(c.Wake()), ignore)

        if error:
            self._actor.after(_RETRY_SECONDS, free)
        elif self._actor.alive:
            self._address.call(Ask(c.Delivered(id)), lambda *_: self._actor.tell(free))
