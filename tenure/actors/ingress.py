"""Where callers' commands come in, on their way to a session."""

from __future__ import annotations

from tenure.actors.journal_writer import Journal
from tenure.actors.registry import Ask, Registry
from tenure.actors.turn_limiter import TurnLimiter
from tenure.kernel.commands import Send
from tenure.kernel.errors import RateLimited, TenureError
from tenure.kernel.events import SessionKey
from tenure.kernel.rules.admission import overloaded
from tenure.ports.runtime import Done

CALLS_MAX = 100_000
"""How many callers' calls may be unanswered at once, over all sessions."""


class Ingress:
    """Passes a call to its session, or refuses it at once if it could only be kept waiting."""

    def __init__(
        self, registry: Registry, limiter: TurnLimiter, journal: Journal, backlog_max: int
    ) -> None:
        self._registry, self._limiter, self._journal = registry, limiter, journal
        self._backlog_max = backlog_max
        self._calls = 0
        self.refusal: TenureError | None = None
        """Why callers are turned away, once the host is stopping or has failed."""
        self.stopped = False

    def call(self, key: SessionKey, ask: Ask, reply: Done) -> None:
        # While it stops, a host still serves others for the sessions that it cannot give up yet.
        refusal = self._journal.down if ask.forwarded else self.refusal or self._journal.down
        if ask.forwarded and self.stopped:
            return None
        if refusal and ask.from_caller:
            return reply(None, type(refusal)(refusal.message, refusal.suggestion))
        if self._limiter.contended and self._beyond_backlog(key, ask):
            return reply(None, overloaded())
        if self._calls >= CALLS_MAX:
            full = f"{CALLS_MAX:,} calls are not answered yet."
            return reply(None, RateLimited(full, "Wait for their answers before you send more."))

        def answered(value: object, error: BaseException | None) -> None:
            self._calls -= 1
            reply(value, error)

        self._calls += 1
        return self._registry.ask(key, ask, answered)

    def close(self, refusal: TenureError) -> None:
        """Turns new callers away. The first reason that is given stays."""
        self.refusal = self.refusal or refusal

    def stop(self) -> None:
        """After `close`, refuses the calls that wait, since no actor is left to answer them."""
        assert self.refusal
        self.stopped = True
        for address in self._registry.addresses():
            address.refuse_callers(self.refusal)

    def _beyond_backlog(self, key: SessionKey, ask: Ask) -> bool:
        """Whether a full backlog refuses this input. One that may be a duplicate needs an actor."""
        new = isinstance(ask.command, Send) and ask.command.input_id is None and not ask.resent
        full = self._limiter.backlog(key.tenant) >= self._backlog_max
        return new and full and self._registry.address(key) is None
