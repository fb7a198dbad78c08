"""One session's dealings with the turn limiter: asking for a slot, and starting a turn in it."""

from __future__ import annotations

from functools import partial

from tenure.actors.session_parts import SessionParts
from tenure.kernel import commands as c
from tenure.kernel.decide import decide
from tenure.kernel.events import SessionKey, TurnReleased
from tenure.kernel.model import SessionState, TurnRecord
from tenure.kernel.rules import turns, versions
from tenure.kernel.transaction import Transaction


class TurnSlot:
    """Gets a session a slot to run in. Between two turns, it gives that back and lines up again."""

    __slots__ = ("_key", "_parts", "quarantined", "unheld_for", "wanted")

    def __init__(self, parts: SessionParts, key: SessionKey) -> None:
        self._parts, self._key = parts, key
        self.wanted = self.quarantined = False
        """The session is in line for a slot. Its turn may run only in quarantine."""
        self.unheld_for: str | None = None
        """The version of the app for which a held turn was last let go."""

    def reconsider(self, tx: Transaction) -> None:
        """Makes a turn ready if it is held and a new version has come, or if it `needs_replay`."""
        turn = tx.session.turn
        assert turn
        if turn.held:
            self._try_next_version(tx, turn)
        if turn.limits and not tx.in_memory and self.needs_replay(tx.session):
            decide(tx, c.Resume())

    def fill(self, tx: Transaction, has_work: bool) -> None:
        """Starts or resumes a turn if there is a slot for it, and otherwise lines up for one."""
        turn, limiter = tx.session.turn, self._parts.limiter
        self.quarantined = turns.in_quarantine(tx.session)
        if not has_work:
            self.wanted = False
            limiter.give_back(self._key)
            return
        # A cancelled turn has only to clean up, which must not wait behind other turns.
        exempt = turn and turn.cancelling and not (self.quarantined or limiter.closed)
        if exempt or not self.wanted:
            limiter.give_back(self._key)
        deaths, priority = turn.deaths if turn else 0, partial(self._priority, tx.session)
        self.wanted = not (exempt or limiter.take(self._key, deaths, priority))
        if not self.wanted:
            alone = self.quarantined and limiter.quarantine.is_alone(self._key)
            decide(tx, c.Run(alone, versions.choose(turn, self._parts.app_versions)))

    def review_quarantine(self, tx: Transaction, turn: TurnRecord) -> None:
        """A turn that runs in quarantine leaves it with a result, or is released by it."""
        limiter, quarantine = self._parts.limiter, self._parts.limiter.quarantine
        if quarantine.take_release(self._key) and turn.deaths and not limiter.held_by_released:
            forgiven = TurnReleased(turn.number, turn.deaths - 1)
            decide(tx, c.Mark(turn.attempt, forgiven))
        self.quarantined = turns.in_quarantine(tx.session)
        if not self.quarantined:
            quarantine.leave(self._key)

    def needs_replay(self, session: SessionState) -> bool:
        """Whether a turn that is out of memory must replay, to use its share or to line up."""
        shares = self._parts.shares
        waits = turns.awaited_limits(session)
        return bool(waits and not (shares and shares.will_wake(self._key)))

    def _try_next_version(self, tx: Transaction, turn: TurnRecord) -> None:
        """It asks for each only once, since a worker of another version may take the turn."""
        version = versions.choose(turn, self._parts.app_versions)
        if version and version not in turn.misfits and version != self.unheld_for:
            decide(tx, c.Unhold())
            self.unheld_for = version

    def _priority(self, session: SessionState) -> int:
        """One that has been granted a share goes first, since others are waiting for that share."""
        if self._parts.shares and self._parts.shares.has_grant(self._key):
            return c.PRIORITY_MAX + 1
        return turns.priority(session)
