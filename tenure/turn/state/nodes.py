"""The state as a tree of nodes, and the edits that change them.

A node is one dict or list, in the agent's version and in the version that calls see.
"""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from itertools import compress, count, repeat
from operator import is_
from secrets import token_urlsafe
from threading import RLock
from typing import Any, Literal, TypeAlias

from tenure.kernel.errors import Conflict
from tenure.kernel.events import Json
from tenure.turn.state.numbers import is_number
from tenure.values.data import StandIn

Name: TypeAlias = tuple[str | int, ...]
"""What edits call a container, wherever it is moved to. It is the same on a replay.

A saved one is `("saved", *path)`. One that the agent made is `("agent", *parent, key, number)`.
One that a call made has a random name, which is recorded with its contents.
"""

Verb: TypeAlias = Literal["set", "remove", "default", "increase", "append", "splice"]


ABSENT: Any = object()

_SMALL, _LEND_MAX = 200, 1000


class _Part(Enum):
    """What can be read or written in a container, besides one key."""

    WHOLE = auto()
    POSITIONS = auto()
    """Which index each item of a list has."""
    VALUE = auto()
    """Paired with a key: its value was replaced, and not only increased."""


class StateVersion(StandIn):
    """One version of a node, as user code holds it."""

    __slots__ = ()
    _node: _Node


@dataclass(eq=False, slots=True)
class _Edit:
    """One change to a node. `value` is a scalar or a node, or a list of those for a list."""

    verb: Verb
    node: _Node
    key: Any = None
    """A dict's key, or the start and count of a splice."""
    value: Any = None
    expects: Json = None
    """The digest of what the edit overwrites, if that matters, or the number that it increases."""
    creates: list[Json] = field(default_factory=list)
    """The records of the containers that are new in `value`."""
    old_text: str = ""
    """The text that the edit expects, which need not be recorded again if `value` starts so."""
    fallback: float | None = None
    """What an increase starts from if its key has gone, as a retry of the turn can make it."""
    owner: _Try | None = None
    made_at: int = 0


@dataclass(eq=False)
class _Try:
    """What one try of a recorded call has read and written. Times are ticks of `Tree.clock`."""

    running: bool = True
    edits: list[_Edit] = field(default_factory=list)
    reads: dict[tuple[_Node, object], int] = field(default_factory=dict)
    read_at: int = 0
    writes: set[tuple[_Node, object]] = field(default_factory=set)
    creators: set[_Edit] = field(default_factory=set)
    """The edits whose new values it may build on: its own, and the defaults that it repeated."""
    mergeable: dict[tuple[_Node, object], _Edit] = field(default_factory=dict)
    called_at: int = 0
    """When it last started a nested call, which may build on what it had written by then."""
    extra_records: list[Json] = field(default_factory=list)
    """Stored before its edits: `maybe` records, and other calls' defaults that it builds on."""


def conflict(node: _Node, key: object = None) -> Conflict:
    return Conflict(
        f"{node.label}{f'[{key!r}]' if isinstance(key, str) else ''} was changed by other code "
        "while this call's write depended on it.",
        "Run such calls one after another, give each a key of its own, or return the value and "
        "store it in the agent's own code.",
    )


def perform(edit: _Edit, items: Any, convert: Callable[[Any], Any]) -> None:
    """Changes a dict or list, without calling any method that a subclass has replaced."""
    key, value = edit.key, edit.value
    if edit.verb == "append":
        list.extend(items, map(convert, value))
    elif edit.verb == "splice":
        list.__setitem__(items, slice(key[0], key[0] + key[1]), map(convert, value))
    elif edit.verb == "remove":
        dict.pop(items, key, None)
    elif edit.verb == "set":
        dict.__setitem__(items, key, convert(value))
    elif edit.verb == "default":
        dict.setdefault(items, key, convert(value))
    elif is_number(now := dict.get(items, key)):
        # Floats round, so a number that no one else has changed gets exactly what was written.
        exact = now == edit.expects and type(now) is type(edit.expects)
        dict.__setitem__(items, key, value if exact else now + (value - edit.expects))


class _Node:
    """One container. Its items are scalars, containers, or saved values that no one has opened."""

    def __init__(
        self, tree: _BaseTree, name: Name, kind: Any, parent: _Node | None, key: Any
    ) -> None:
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
        """Marks the draft to be rebuilt when it is next needed."""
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
        if isinstance(item, StateVersion):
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
            map(isinstance, values, repeat(StateVersion)),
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
        version = self.tree.new_version(self.kind)
        version._node = self
        return version


class _Alias:
    """A plain dict or list that user code has put in the state and still holds."""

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


class _BaseTree(ABC):
    """What all the nodes of one turn's state share."""

    def __init__(self, saved: Json) -> None:
        self.lock = RLock()
        self.clock = count(1)
        self.nodes: dict[Name, _Node] = {}
        self.stand_ins: dict[Name, _Node] = {}
        """The values that were there already, by the name of the default that was not needed."""
        self.running: set[_Try] = set()
        self._numbers: Counter[Name] = Counter()
        self._shared: dict[_Node, Name] = {}
        self.root = _Node(self, ("saved",), dict, None, None)
        self.root.load(saved)

    @abstractmethod
    def new_version(self, kind: Any) -> Any:
        """An empty dict or list for user code to hold."""

    @abstractmethod
    def access(self, node: _Node) -> Any:
        """The node as the code that is running now may see and change it."""

    @abstractmethod
    def lend(self, node: _Node) -> None:
        """Notes that a call is about to edit the node."""

    def find(self, name: Name) -> _Node | None:
        if name not in self.nodes and name[0] == "saved" and (parent := self.find(name[:-1])):
            try:
                if type(parent.saved[name[-1]]) in (dict, list):
                    return parent.open(name[-1])
            except (LookupError, TypeError):
                return None
        return self.nodes.get(name)

    def new_name(self, parent: _Node, key: str | None, author: _Try | None) -> Name:
        """A name for a new node. The agent's are counted by place, so replays repeat them."""
        if author:
            return (token_urlsafe(9),)
        above = self._shared.get(parent, parent.name)
        place = ("agent", *above[above[0] == "agent" :], key or "")
        while (name := (*place, self._numbers[place])) in self.nodes or name in self.stand_ins:
            self._numbers[place] += 1
        return name

    def share_name(self, parent: _Node, key: str) -> None:
        """Gives a call's default the name that the agent's would have had, had that won."""
        found = parent.get(parent.view, key)
        if isinstance(found, _Node) and found.creator and found not in self._shared:
            self._shared[found] = name = self.new_name(parent, key, None)
            self.stand_ins[name] = found


def _viewed(value: Any) -> Any:
    return value.held if isinstance(value, _Node) else value


def _drafted(value: Any) -> Any:
    return value.version(draft=True) if isinstance(value, _Node) else value
