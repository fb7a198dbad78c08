"""The whole tree of a turn's state, which knows who is running and what that code may see."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from tenure.kernel.events import Json
from tenure.turn.state.access import _Access
from tenure.turn.state.aliases import _Aliases
from tenure.turn.state.containers import _StateDict, _StateList
from tenure.turn.state.nodes import _Alias, _BaseTree, _Node, _Try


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
