"""The plain dicts and lists that user code put in the state and still holds.

After `state["x"] = xs`, the state has a container of its own. Changes to that are mirrored to
`xs`, and changes to `xs` are found by comparing it with a shallow copy. That cannot tell who made
them. While one call runs alone, they are that call's. While calls overlap, they enter the agent's
view at once, and the next call to finish records them as `maybe`. A replay makes those only if
the agent's own code has not made them again.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from operator import is_
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from tenure.kernel.errors import Conflict, InvalidArgument
from tenure.kernel.events import Json
from tenure.turn.state import records
from tenure.turn.state.access import _Access
from tenure.turn.state.containers import ABSENT, Container
from tenure.turn.state.edits import _Edit, _Try, list_change, perform
from tenure.turn.state.nodes import _Node
from tenure.turn.state.pending import _Part

if TYPE_CHECKING:
    from tenure.turn.state.tree import _Tree

_FEW, _SHORT = 16, 256


class _Alias:
    def __init__(self, node: _Node, plain: Any, owner: _Try | None) -> None:
        self.node, self.plain, self.owner = node, plain, owner
        self.shadow = node.kind(plain)
        self.follows_draft = owner is not None
        self.stale = False
        """Whether `plain` lacks changes of the node."""
        self.syncing = False

    def differs(self, key: Any) -> bool:
        """Compares one key, or the whole, or for None only the size."""
        plain, shadow = self.plain, self.shadow
        if len(plain) != len(shadow) or key is None:
            return len(plain) != len(shadow)
        if type(shadow) is list:
            if key is _Part.WHOLE:
                return not all(map(is_, plain, shadow))
            return key < len(plain) and plain[key] is not shadow[key]
        if key is _Part.WHOLE:
            return not (
                all(map(is_, plain, shadow)) and all(map(is_, plain.values(), shadow.values()))
            )
        return plain.get(key, ABSENT) is not shadow.get(key, ABSENT)

    def mirror(self, edit: _Edit) -> None:
        if self.syncing or self.stale:
            return
        perform(edit, self.shadow, self._outward)
        if type(self.shadow) is list:
            perform(edit, self.plain, self._outward)
        elif edit.key in self.shadow:
            self.plain[edit.key] = self.shadow[edit.key]
        else:
            self.plain.pop(edit.key, None)

    def refill(self) -> None:
        node, version = self.node, self.node.version(self.follows_draft)
        if node.kind is list:
            indexes = range(list.__len__(version))
            self.plain[:] = [self._outward(node.get(version, index)) for index in indexes]
        else:
            self.plain.clear()
            for key in dict.keys(version):
                self.plain[key] = self._outward(node.get(version, key))
        self.shadow, self.stale = node.kind(self.plain), False

    def follow(self, draft: bool) -> None:
        if draft != self.follows_draft:
            self.follows_draft = draft
            self.stale |= bool(self.node.pending)

    def references(self) -> int:
        return sys.getrefcount(self.plain)

    def _outward(self, value: Any) -> Any:
        if not isinstance(value, _Node):
            return value
        if value.alias and value.alias.owner in (None, self.owner):
            return value.alias.plain
        keeps_source = value.source is not None and value.parent is self.node
        return value.source if keeps_source else value.held


class _Aliases:
    def __init__(self, tree: _Tree) -> None:
        self.tree = tree
        self.unattributed: list[Json] = []
        self.syncing: _Access | None = None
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
        return self.syncing is not None and self.syncing.caller is None

    def add(self, node: _Node, plain: Any, owner: _Try | None) -> None:
        if id(plain) not in self._by_id and not isinstance(plain, Container):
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
        """The caller is about to start a call, or to get a result."""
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
        """Small aliases are all compared, for the sake of C code that reads nested values."""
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
        """While a call runs alone, the agent's objects show that call's edits even to C code."""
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
        access, now = _Access(alias.node, author), alias.node.kind(alias.plain)
        outer, self.syncing, alias.syncing = self.syncing, access, True
        try:
            if type(now) is dict:
                access.assign(alias.shadow, now)
            else:
                start, count, items = list_change(alias.shadow, now)
                if start == len(alias.shadow):
                    access.append(items, at=start if author else None)
                else:
                    access.splice(start, count, items)
            alias.shadow = now
        finally:
            self.syncing, alias.syncing = outer, False


def _signature(maybe: Json) -> bytes:
    """What a `maybe` record does and to what, without the value."""
    _, size, (*_, (verb, name, key, _, expects)) = maybe
    return to_json([size, verb, name, key, expects])


def _unshared(node: _Node) -> int:
    """The count of references to a value that only its alias holds."""
    return _Alias(node, node.kind(), None).references()
