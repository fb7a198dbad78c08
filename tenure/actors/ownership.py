"""One owner's hold on a session: its state in memory, and what the next commit must contain."""

from __future__ import annotations

from tenure.journal.loading import Loaded
from tenure.journal.writing import Write
from tenure.kernel import events as e
from tenure.kernel import views
from tenure.kernel.events import Payload
from tenure.kernel.model import RowKey, dump
from tenure.kernel.transaction import Rules, Transaction
from tenure.ports.store import Head

CHECKPOINT_WEIGHT = 64 * 1024
ROWS_REMEMBERED = 64


class Ownership:
    """Ownership is taken by the first commit, which raises the epoch and so fences the last owner.

    Until that commit is through, the holder has only read, and must not act or answer.
    """

    def __init__(self, loaded: Loaded, host: str, rules: Rules) -> None:
        self.session, self.head = loaded.session, loaded.head
        self.known: dict[RowKey, Payload | None] = {}
        """Rows that were looked up or written of late. Any other row is as the store has it."""
        self._host, self._rules = host, rules
        self._epoch = loaded.head.epoch + 1
        self._lost = loaded.damaged
        self.summary = views.summary(self.session) if self.session.about else None
        self._checkpoint_size, self._tail_weight = loaded.checkpoint_size, loaded.tail_weight

    def change(self, now: float) -> Transaction:
        change = Transaction(self.session, self._rules, now, self.known)
        if not self.session.about:
            change.owner = f"{self._host}.{self._epoch}"
        if self._lost:
            self.session.seq = self._lost[1]
            change.emit(e.TRUNCATED, {"from": self._lost[0], "to": self._lost[1]})
        return change

    def write(
        self, change: Transaction, confirm: bool = False, leaving: bool = False
    ) -> Write | None:
        """What to commit, if anything. To `confirm`, an empty change meets the head's check too."""
        session, events, after = change.session, change.events, self.head
        if change.erased:
            self.session = change.session
            return self.erase()
        checkpoint = (leaving or self._tail_weight > CHECKPOINT_WEIGHT) and self._worth_checkpoint()
        if not (
            events or checkpoint or (after.last_seq and (confirm or after.owner != self._host))
        ):
            return None
        write = Write(session.key, "", after, Head(self._epoch, session.seq, self._host), events)
        if session.rows:
            write.rows = session.take_rows()
            self.known.update(write.rows)
        if self._lost:
            write.clear, write.set_aside = "derived", self._lost
            self._lost = self.summary = None
        stirred = len(events) > change.steps or self.summary is None
        if stirred and session.about and (summary := views.summary(session)) != self.summary:
            write.summary = self.summary = summary
        if checkpoint:
            write.checkpoint = dump(session)
        return write

    def release(self) -> Write:
        """A commit that leaves the session to whoever takes it next."""
        return Write(self.session.key, "", self.head, self.head._replace(owner=None))

    def written(self, write: Write) -> None:
        self.head = write.head
        if write.checkpoint is None:
            self._tail_weight += write.weight
        else:
            self._checkpoint_size, self._tail_weight = write.checkpoint_size, 0
        if len(self.known) > ROWS_REMEMBERED:
            self.known.clear()

    def erase(self) -> Write:
        """The commit that deletes the session."""
        self.summary = None
        self.known.clear()
        self._epoch += 1
        self._checkpoint_size = self._tail_weight = 0
        return Write(self.session.key, "", self.head, Head(self._epoch, 0, self._host), clear="all")

    def _worth_checkpoint(self) -> bool:
        """Only once the tail outweighs the last checkpoint, so that their cost stays linear."""
        turn = self.session.turn
        return self._tail_weight > self._checkpoint_size and not (turn and turn.attempt)
