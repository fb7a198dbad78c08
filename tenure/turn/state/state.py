"""One turn's state, and the life of each call's edits from its start to its hand-over."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

from tenure.kernel.errors import Conflict, InvalidArgument
from tenure.kernel.events import Json
from tenure.turn.state import pending as pending_edits
from tenure.turn.state.access import _Access
from tenure.turn.state.aliases import _Aliases
from tenure.turn.state.containers import _StateDict, _StateList
from tenure.turn.state.nodes import _Alias, _BaseTree, _Node, _Try
from tenure.turn.state.records import _Transaction, as_stored, record
from tenure.turn.state.saving import patch_of, state_data


class _Tree(_BaseTree):
    """The tree with its tries and aliases, which the nodes know only as `_BaseTree`."""

    def __init__(self, saved: Json, writer: Callable[[], Hashable | None]) -> None:
        self.writer = writer
        self.tries: dict[Hashable, _Try] = {}
        self.aliases = _Aliases(self, self._take_changes)
        super().__init__(saved)

    def try_of(self, token: Hashable | None) -> _Try | None:
        """The try of a token. It is made on first use, as a try may be older than the state."""
        if token is None:
            return None
        if token not in self.tries:
            self.tries[token] = _Try()
            self.running.add(self.tries[token])
            self.aliases.began(self.tries[token])
        return self.tries[token]

    def access(self, node: _Node) -> _Access:
        if self.aliases.syncing:
            self.aliases.sync(node, None)
            return _Access(node, self.aliases.author, self.aliases)
        caller = self.try_of(self.writer())
        self.aliases.before_access(node, caller)
        return _Access(node, caller, self.aliases)

    def new_version(self, kind: Any) -> Any:
        return kind.__new__(_StateDict if kind is dict else _StateList)

    def lend(self, node: _Node) -> None:
        self.aliases.lend(node)

    def _take_changes(self, alias: _Alias, now: Any) -> None:
        _Access(alias.node, self.aliases.author, self.aliases).follow(alias.shadow, now)


class TurnState:
    """The session's state for one run of a turn. `saved` is shared, and is never changed.

    `writer()` says who is running: None for the agent's own code, or a token for one try of one
    recorded call. What a try writes is hidden from the agent until `apply`.
    """

    def __init__(self, saved: Json, writer: Callable[[], Hashable | None]) -> None:
        self._tree = _Tree(saved, writer)
        self._aliases, self._lock = self._tree.aliases, self._tree.lock

    @property
    def mapping(self) -> dict[str, Json]:
        """What `turn.state` gives."""
        with self._lock:
            root = self._tree.root
            version: dict[str, Json] = root.version(self._tree.access(root).draft)
            return version

    def replace(self, value: object) -> None:
        """Gives the mapping the contents of another."""
        if not isinstance(value, dict):
            raise InvalidArgument("turn.state must stay a mapping.", "Keep values under keys.")
        with self._lock:
            if value is self.mapping:
                return
            access, new = self._tree.access(self._tree.root), dict(value)
            old = access.peek()
            state_data({k: v for k, v in new.items() if k not in old or old[k] is not v})
            self._aliases.release(access.node)
            access.assign(old, new)
            if not access.caller:
                self._aliases.add(access.node, value, None)

    def check(self) -> None:
        """Picks up changes made through plain aliases, before the running code starts a call."""
        with self._lock:
            caller = self._tree.try_of(self._tree.writer())
            self._aliases.calling(caller)
            self._aliases.sweep(caller)
            if caller:
                caller.called_at = next(self._tree.clock)
                caller.mergeable.clear()

    def begin(self, writer: Hashable) -> None:
        """Registers a try whose function is about to run."""
        with self._lock:
            self._aliases.sweep(None, quiet=True)
            self._tree.try_of(writer)
            self._aliases.sweep(None, quiet=True)

    def finish(self, writer: Hashable) -> list[Json]:
        """The edits of a try that has ended, which stay pending. If this raises, it has none."""
        with self._lock:
            ended = self._try(writer)
            try:
                self._aliases.sweep(ended)
            except (InvalidArgument, Conflict):
                self.discard(writer)
                raise
            ended.extra_records += self._aliases.unattributed
            self._aliases.unattributed = []
            self._end(ended)
            pending_edits.move_last(ended)
            self._aliases.sweep(None, quiet=True)
            records = [each for edit in ended.edits for each in record(edit)]
            try:
                return as_stored([*ended.extra_records, *records])
            except InvalidArgument:
                self.discard(writer)
                raise

    def discard(self, writer: Hashable) -> None:
        """Drops the edits of a try. Any later write of that try raises `Conflict`."""
        with self._lock:
            ended = self._try(writer)
            self._aliases.sweep(ended, quiet=True)
            self._aliases.reset(ended)
            self._aliases.unattributed[:0] = [r for r in ended.extra_records if r[0] == "maybe"]
            pending_edits.drop(ended, applied=False)
            self._end(ended)
            self._aliases.sweep(None, quiet=True)

    def apply(self, edits: list[Json], *, pending: Hashable | None, into: Hashable | None) -> None:
        """Gives a call's edits to the agent, or to the try `into`, or raises `Conflict`.

        `pending` is the try that made them in this run. Its pending edits end either way.
        """
        with self._lock:
            made_by = None if pending is None else self._try(pending)
            outer = self._tree.try_of(into)
            self._aliases.calling(outer)
            self._aliases.sweep(None, quiet=True)
            try:
                if outer and not outer.running:
                    if made_by:
                        self.discard(pending)
                elif made_by and outer:
                    pending_edits.hand_over(made_by, outer)
                elif made_by:
                    self._apply_first(edits, made_by)
                else:
                    self._apply_again(edits, outer)
            finally:
                self._aliases.sweep(None, quiet=True)

    def conclude(self, turn: int) -> list[Json]:
        """The patch from the saved state to what the agent sees."""
        with self._lock:
            self._aliases.calling(None)
            self._aliases.sweep(None)
            return patch_of(self._tree.root, turn)

    def _try(self, token: Hashable) -> _Try:
        found = self._tree.try_of(token)
        assert found
        return found

    def _end(self, ended: _Try) -> None:
        if ended.running:
            ended.running = False
            self._tree.running.remove(ended)
            self._aliases.ended(ended)

    def _apply_first(self, edits: list[Json], made_by: _Try) -> None:
        """Applies this run's own edits. It uses their record, to do just what a replay does."""
        transaction, as_drafted = _Transaction(self._tree, None), False
        try:
            transaction.run([edit for edit in edits if edit[0] != "maybe"])
            as_drafted = not transaction.diverged
        finally:
            pending_edits.drop(made_by, applied=as_drafted)
        if not as_drafted:
            transaction.announce()

    def _apply_again(self, edits: list[Json], outer: _Try | None) -> None:
        for maybe in (edit for edit in edits if edit[0] == "maybe"):
            if not self._aliases.has_made(maybe):
                with suppress(Conflict):
                    _Transaction(self._tree, None).run_if_missing(*maybe[1:])
            if outer:
                outer.extra_records.append(maybe)
        transaction = _Transaction(self._tree, outer)
        transaction.run([edit for edit in edits if edit[0] != "maybe"])
        transaction.announce()
