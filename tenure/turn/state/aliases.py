"""The plain dicts and lists that user code put in the state and still holds.

After `state["x"] = xs`, the state has a container of its own. Changes to that are mirrored to
`xs`, and changes to `xs` are found by comparing it with a shallow copy. That cannot tell who made
them. While one call runs alone, they are that call's. While calls overlap, they enter the agent's
view at once, and the next call to finish records them as `maybe`. A replay makes those only if
the agent's own code has not made them again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from pydantic_core import to_json

from tenure.kernel.errors import Conflict, InvalidArgument
from tenure.kernel.events import Json
from tenure.turn.state import records
from tenure.turn.state.nodes import StateVersion, _Alias, _BaseTree, _Edit, _Node, _Part, _Try

_FEW, _SHORT = 16, 256


class _Aliases:
    """Keeps each alias and its node alike. `write` gives a node what its alias now holds."""

    def __init__(self, tree: _BaseTree, write: Callable[[_Alias, Any], None]) -> None:
        self.tree, self._write = tree, write
        self.unattributed: list[Json] = []
        self.syncing = False
        self.author: _Try | None = None
        """Who the changes that are being picked up belong to, whoever is running."""
        self._by_id: dict[int, _Alias] = {}
        self._alone: list[_Try] = []
        """The running calls, if each is nested in the one before and the agent has been still."""
        self._last_caller: _Try | None = None
        self._lent: list[_Node] = []
        self._made: set[bytes] = set()
        """The changes that have entered the agent's view through an alias."""

    @property
    def noting(self) -> bool:
        """Whether a change is being picked up that may have to be recorded as `maybe`."""
        return self.syncing and self.author is None

    def add(self, node: _Node, plain: Any, owner: _Try | None) -> None:
        if id(plain) not in self._by_id and not isinstance(plain, StateVersion):
            node.alias = self._by_id[id(plain)] = _Alias(node, plain, owner)

    def release(self, node: _Node) -> None:
        if node.alias:
            self._remove(node.alias)

    def node_of(self, plain: object, caller: _Try | None) -> _Node | None:
        alias = self._by_id.get(id(plain))
        return alias.node if alias and alias.owner in (None, caller) else None

    @contextmanager
    def all_or_none(self) -> Iterator[None]:
        """Keeps none of the aliases of a value that is refused halfway."""
        before = len(self._by_id)
        try:
            yield
        except BaseException:
            for alias in list(self._by_id.values())[before:]:
                self._remove(alias)
            raise

    def calling(self, caller: _Try | None) -> None:
        """Notes that the caller is about to start a call, or to get a result."""
        self._last_caller = caller
        if self._alone and caller is not self._alone[-1]:
            self._set_alone([])

    def began(self, started: _Try) -> None:
        nested = self._alone and self._last_caller is self._alone[-1]
        self._set_alone([*self._alone, started] if nested or len(self.tree.running) == 1 else [])

    def ended(self, ended: _Try) -> None:
        self._set_alone(self._alone[:-1] if self._alone[-1:] == [ended] else [])
        for alias in [alias for alias in self._by_id.values() if alias.owner is ended]:
            self._remove(alias)
        # An alias that lives on must not hold the try's plain values, which are followed no more.
        for edit in ended.edits:
            if edit.creates and edit.node.alias:
                edit.node.alias.stale = True

    def before_access(self, node: _Node, caller: _Try | None) -> None:
        """Syncs the node's alias, and all small ones, as C code may read nested values."""
        if caller is None and self._alone:
            self._set_alone([])
        if node is self.tree.root and 0 < len(self._by_id) <= _FEW:
            for alias in list(self._by_id.values()):
                if len(alias.plain) <= _SHORT and alias.owner in (None, caller):
                    self._visit(alias, quiet=True)
        if node.alias:
            self.sync(node, None)

    def sweep(self, caller: _Try | None, *, quiet: bool = False) -> None:
        """Picks up every change. A bad value is an error only for code that can have put it in."""
        for alias in list(self._by_id.values()):
            self._visit(alias, quiet or self._author(alias) not in (None, caller))

    def reset(self, ended: _Try) -> None:
        """Takes back what a try put in an alias and the state could not hold."""
        for alias in self._by_id.values():
            if self._author(alias) is ended and alias.differs(_Part.WHOLE):
                alias.refill()

    def sync(self, node: _Node, key: Any = _Part.WHOLE) -> None:
        """Brings a node and its alias together, if they differ at the key."""
        if not (alias := node.alias) or alias.syncing:
            return
        author = self._author(alias)
        alias.follow(draft=author is not None)
        if alias.differs(_Part.WHOLE if alias.stale else key):
            self._take_changes(alias, author)
        if alias.stale:
            alias.refill()

    def note(self, edit: _Edit) -> None:
        """Keeps an edit from an alias that is about to be made as the agent's."""
        if self.noting:
            node = edit.node
            if edit.verb != "append":
                edit.expects = records.digest_at(edit, draft=False)
            size = list.__len__(node.view) if node.kind is list else None
            maybe = ["maybe", size, records.record(edit)]
            self._made.add(_signature(maybe))
            if self.tree.running:
                self.unattributed.append(maybe)

    def has_made(self, maybe: Json) -> bool:
        return _signature(maybe) in self._made

    def lend(self, node: _Node) -> None:
        """Shows a lone call's edits in the agent's own objects, where C code reads them."""
        if self._alone and node.lend():
            self._lent.append(node)

    def _set_alone(self, tries: list[_Try]) -> None:
        self._alone = tries
        while self._lent and not tries:
            self._lent.pop().take_back()

    def _author(self, alias: _Alias) -> _Try | None:
        if self._alone and (alias.owner is None or alias.owner in self._alone):
            return self._alone[-1]
        return alias.owner

    def _visit(self, alias: _Alias, quiet: bool) -> None:
        with suppress(*(InvalidArgument, Conflict) if quiet else ()):
            self.sync(alias.node)
            # Most values are literals that no one else holds, and those can change no more.
            if alias.node.alias is alias and alias.references() <= _unshared(alias.node):
                self._remove(alias)

    def _remove(self, alias: _Alias) -> None:
        del self._by_id[id(alias.plain)]
        alias.node.alias = alias.plain = alias.shadow = None

    def _take_changes(self, alias: _Alias, author: _Try | None) -> None:
        outer, now = (self.syncing, self.author), alias.node.kind(alias.plain)
        self.syncing, self.author, alias.syncing = True, author, True
        try:
            self._write(alias, now)
            alias.shadow = now
        finally:
            (self.syncing, self.author), alias.syncing = outer, False


def _signature(maybe: Json) -> bytes:
    """What a `maybe` record does and to what, without the value."""
    _, size, (*_, (verb, name, key, _, expects)) = maybe
    return to_json([size, verb, name, key, expects])


def _unshared(node: _Node) -> int:
    """The count of references to a value that only its alias holds."""
    return _Alias(node, node.kind(), None).references()
