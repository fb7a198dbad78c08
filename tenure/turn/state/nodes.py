"""A dict or list of the state, in the agent's version and in the version that calls see."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import compress, count, repeat
from typing import TYPE_CHECKING, Any, TypeAlias

from tenure.kernel.events import Json
from tenure.turn.state.containers import ABSENT, Container, _StateDict, _StateList
from tenure.turn.state.edits import _Edit, _Try, perform

if TYPE_CHECKING:
    from tenure.turn.state.aliases import _Alias
    from tenure.turn.state.tree import _Tree

Name: TypeAlias = tuple[str | int, ...]
"""What edits call a container, wherever it is moved to. It is the same on a replay.

A saved one is `("saved", *path)`. One that the agent made is `("agent", *parent, key, number)`.
One that a call made has a random name, which is recorded with its contents.
"""

_SMALL, _LEND_MAX = 200, 1000


class _Node:
    """One container. Its items are scalars, containers, or saved values that no one has opened."""

    def __init__(self, tree: _Tree, name: Name, kind: Any, parent: _Node | None, key: Any) -> None:
        self.tree, self.name, self.kind = tree, name, kind
        self.parent, self.key = parent, key
        self.depth: int = parent.depth + 1 if parent else 0
        self.view = self.held = self._empty()
        """The agent's version, and the object that the agent holds: the same, unless it is lent."""
        self.saved: Json = None
        self.opened: dict[str | int, _Node] = {}
        self.pending: dict[_Edit, None] = {}
        self.writes: dict[object, dict[_Try | None, int]] = {}
        """Who last wrote when, by key, for as long as that can matter to a running call."""
        self.defaults: dict[str, _Edit] = {}
        """The pending `default` that gives each key its value in the draft."""
        self.shifted = False
        """Whether items of the list have moved to other indexes."""
        self.creator: _Edit | None = None
        self.applied = True
        """False while it exists only in pending edits."""
        self.alias: _Alias | None = None
        self.source: object = None
        """The tuple, model or dataclass that it was made from."""
        self._draft: Any = None
        self._stale = True
        tree.nodes[name] = self

    @property
    def label(self) -> str:
        """Where it was first put, for messages."""
        if self.parent:
            return f"{self.parent.label}[{'...' if self.key is None else repr(self.key)}]"
        return "turn.state" if self is self.tree.root else "A value in turn.state"

    def version(self, draft: bool) -> Any:
        """The agent's view, or the draft: the view with the pending edits of all calls."""
        if not draft:
            return self.view
        if self._stale:
            items = self.items(self.view)
            for edit in self.pending:
                perform(edit, items, _drafted)
            self._stale = False
            self._draft = self._empty() if self._draft is None else self._draft
            self.fill(self._draft, items)
            if self.held is not self.view:
                self.fill(self.held, items)
        return self._draft

    def invalidate(self) -> None:
        """The draft is to be made again when it is next needed."""
        self._stale = True
        if self.alias and self.alias.follows_draft:
            self.alias.stale = True

    def change(self, edit: _Edit, draft: bool) -> None:
        perform(edit, self.version(draft), _drafted if draft else _viewed)
        if draft and self.held is not self.view:
            perform(edit, self.held, _viewed)
        self.shifted |= edit.verb == "splice" and edit.key[1] != len(edit.value)
        if self.alias and self.alias.follows_draft == draft:
            self.alias.mirror(edit)

    def change_both(self, edit: _Edit) -> None:
        """Makes an edit that is not pending, and so comes before those that are."""
        self.change(edit, draft=False)
        if self._stale or self.pending:
            self.invalidate()
        else:
            self.change(edit, draft=True)

    def lend(self) -> bool:
        """Shows the draft in the agent's object, for C code in a call that has it by a closure."""
        if self.held is not self.view or self.kind.__len__(self.view) > _LEND_MAX:
            return False
        draft, self.view = self.version(draft=True), self._empty()
        self.fill(self.view, self.items(self.held))
        self.fill(self.held, self.items(draft))
        return True

    def take_back(self) -> None:
        self.fill(self.held, self.items(self.view))
        self.view = self.held

    def start_with(self, items: Any) -> None:
        """Gives a new container its scalars and nodes."""
        values = map(_viewed, items.values() if self.kind is dict else items)
        self.fill(self.view, zip(items, values, strict=True) if self.kind is dict else values)
        self.invalidate()

    def placed_by(self, edit: _Edit) -> None:
        """Tells a container that was made from a record where it first went."""
        if self.parent is None:
            self.parent, self.depth, self.creator = edit.node, edit.node.depth + 1, edit
            self.key = edit.key if edit.value is self else None

    def restore(self, items: Any) -> None:
        self.fill(self.view, items)
        if self.alias:
            self.alias.stale = True

    def items(self, version: Any) -> Any:
        """A plain copy of what a version holds."""
        return dict(dict.items(version)) if self.kind is dict else list.copy(version)

    def fill(self, version: Any, items: Any) -> None:
        self.kind.clear(version)
        (dict.update if self.kind is dict else list.extend)(version, items)

    def get(self, version: Any, key: Any) -> Any:
        """A scalar, a node or `ABSENT`."""
        is_dict = self.kind is dict
        item = dict.get(version, key, ABSENT) if is_dict else list.__getitem__(version, key)
        if isinstance(item, Container):
            return item._node
        if type(item) not in (dict, list) or self.saved is None:
            return item
        if not is_dict and not (key < len(self.saved) and self.saved[key] is item):
            key = self._saved_indexes.get(id(item))
        return item if key is None else self.open(key)

    def open(self, key: Any, room: list[int] | None = None) -> _Node:
        """The node for a container in the saved value."""
        if key not in self.opened:
            saved = self.saved[key]
            self.opened[key] = node = _Node(self.tree, (*self.name, key), type(saved), self, key)
            node.load(saved, room or [_SMALL])
            if self.kind is dict:
                in_place = dict.get(self.view, key) is saved
            else:
                in_place = (
                    key < list.__len__(self.view) and list.__getitem__(self.view, key) is saved
                )
            if in_place:
                self.kind.__setitem__(self.view, key, node.held)
        return self.opened[key]

    def load(self, saved: Json, room: list[int] | None = None) -> None:
        """Copies one level, and small parts whole, since C code can read past our methods."""
        self.saved, room = saved, room or [_SMALL]
        self.fill(self.view, saved)
        if len(saved) <= room[0]:
            room[0] -= len(saved)
            for key, item in saved.items() if self.kind is dict else enumerate(saved):
                if type(item) in (dict, list) and len(item) <= room[0]:
                    self.open(key, room)

    def children(self, version: Any) -> Iterator[tuple[Any, _Node]]:
        """The items that have nodes, found without a Python loop over the others."""
        items = self.items(version)
        values = items.values() if self.kind is dict else items
        opened = {id(node.saved) for node in self.opened.values()}
        for found in (
            map(isinstance, values, repeat(Container)),
            map(opened.__contains__, map(id, values)) if opened else (),
        ):
            keys: Iterable[Any] = items if self.kind is dict else count()
            yield from ((key, self.get(version, key)) for key in compress(keys, found))

    def walk(self, draft: bool) -> Iterator[_Node]:
        """This node and each below it."""
        stack, seen = [self], {self}
        while stack:
            yield (node := stack.pop())
            below = {child for _, child in node.children(node.version(draft))} - seen
            seen |= below
            stack += below

    def export(self, draft: bool) -> Json:
        """The whole value as plain JSON, which shares the parts that were never opened."""
        version = self.version(draft)
        data = self.items(version)
        for key, child in self.children(version):
            data[key] = child.export(draft)
        return data

    @cached_property
    def _saved_indexes(self) -> dict[int, int]:
        return dict(zip(map(id, self.saved), count()))

    def _empty(self) -> Any:
        version = self.kind.__new__(_StateDict if self.kind is dict else _StateList)
        version._node = self
        return version


def _viewed(value: Any) -> Any:
    return value.held if isinstance(value, _Node) else value


def _drafted(value: Any) -> Any:
    return value.version(draft=True) if isinstance(value, _Node) else value
