"""Reads and writes of one container, by the agent or by one try of a call."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import takewhile
from operator import is_
from typing import Any

from tenure.kernel.errors import Conflict
from tenure.turn.state import numbers, records
from tenure.turn.state.aliases import _Aliases
from tenure.turn.state.nodes import ABSENT, StateVersion, _Edit, _Node, _Part, _Try, conflict
from tenure.turn.state.numbers import _Number, _Reading, is_number
from tenure.turn.state.pending import add, is_unsure, last_write, refuse_overlap, stamp
from tenure.turn.state.saving import contains_itself, state_data
from tenure.values.data import clean_text, to_data

_DEFAULT_ITEMS_MAX = 16


class _Access:
    """A node as one caller sees it. The agent's writes change its view; a call's are pending."""

    __slots__ = ("aliases", "caller", "draft", "node")

    def __init__(self, node: _Node, caller: _Try | None, aliases: _Aliases) -> None:
        self.node, self.caller, self.aliases = node, caller, aliases
        self.draft = caller is not None

    def size(self) -> int:
        return int(self.node.kind.__len__(self._version()))

    def locate(self, index: Any) -> Any:
        """The position in a list that an index means, or the range that a slice means."""
        try:
            return range(self.size())[index]
        except IndexError:
            raise IndexError("list index out of range") from None

    def has(self, key: Any) -> bool:
        self._read(key := _as_stored(key))
        return dict.__contains__(self._version(), key)

    def get(self, key: Any, default: Any = ABSENT) -> Any:
        self._read(key := _as_stored(key))
        value = self.node.get(version := self._version(), key)
        if isinstance(value, _Node):
            self.aliases.sync(value, None)
            self.node.kind.__setitem__(version, key, value.version(self.draft))
            return value.version(self.draft)
        value = default if value is ABSENT else value
        if self.caller and self.node.kind is dict and is_number(value):
            place = self.caller, self.node, key
            fallback = numbers.plain(default) if is_number(default) else None
            return numbers.linked(value, _Reading(place, value, last_write(*place), fallback))
        return value

    def keys(self) -> Any:
        """A dict's keys. A draft's are copied, since another thread may rebuild the draft."""
        self._read(_Part.WHOLE)
        keys = dict.keys(self._version())
        return dict.fromkeys(keys).keys() if self.draft else keys

    def peek(self) -> Any:
        """A plain copy to compare or print. It holds saved values, so user code may not keep it."""
        self._read(_Part.WHOLE)
        items = self.node.items(version := self._version())
        for key, child in self.node.children(version):
            items[key] = child.version(self.draft)
        return items

    def copy(self) -> Any:
        items = self.peek()
        for key, item in list(items.items() if self.node.kind is dict else enumerate(items)):
            if type(item) in (dict, list):
                items[key] = self.get(key)
        return items

    def set(self, key: Any, value: Any) -> None:
        key = _checked_key(key)
        self._sync(key)
        old = self.node.get(self._version(), key)
        if self._is(old, value) or self._increase(key, value):
            return
        edit = _Edit("set", self.node, key)
        if (read_at := self._read_at(key, old)) and self._starts_empty(key, old, value):
            edit.verb = "default"
        elif read_at:
            self._expect(edit, old, read_at)
        edit.value = self._adopt(edit, [value], old if edit.expects else None)[0]
        self._write(edit)

    def setdefault(self, key: Any, value: Any) -> Any:
        if not self.has(key := _checked_key(key)):
            edit = _Edit("default", self.node, key)
            edit.value = self._adopt(edit, [value])[0]
            self._write(edit)
        else:
            self._share_default(key)
            if not self.caller:
                self.node.tree.share_name(self.node, key)
        return self.get(key)

    def remove(self, key: Any) -> None:
        self._sync(key := _as_stored(key))
        if (old := self.node.get(self._version(), key)) is ABSENT:
            raise KeyError(key)
        edit = _Edit("remove", self.node, key)
        if read_at := self._read_at(key, old):
            self._expect(edit, old, read_at)
        self._write(edit)

    def append(self, values: list[Any], at: int | None = None) -> None:
        if values:
            edit = _Edit("append", self.node, at)
            edit.value = self._adopt(edit, values)
            self._write(edit)

    def splice(self, start: int, count: int, values: list[Any]) -> None:
        for index in range(start, start + count):
            self._sync(index)
        edit = _Edit("splice", self.node, [start, count])
        if count == len(values) == 1 and self._is(self.node.get(self._version(), start), values[0]):
            return
        if self.caller and count == len(values):
            for index in range(start, start + count):
                refuse_overlap(self.caller, self.node, index, self._read_at(index))
            refuse_overlap(self.caller, self.node, _Part.POSITIONS, self._read_at(start))
            if start + count > list.__len__(self.node.view):
                refuse_overlap(self.caller, self.node, _Part.WHOLE)
        elif self.caller:
            refuse_overlap(self.caller, self.node, _Part.WHOLE, self._read_at(start))
        if self.caller:
            edit.expects = records.digest_at(edit, draft=True)
        edit.value = self._adopt(edit, values)
        if count or values:
            self._write(edit)

    def clear(self) -> None:
        if self.node.kind is list:
            self.splice(0, self.size(), [])
        else:
            self.aliases.sync(self.node)
            for key in list(dict.keys(self._version())):
                self.remove(key)

    def rearrange(self, change: Callable[[Any], object]) -> None:
        old = self.copy()
        change(new := old.copy())
        self.splice(*_list_change(old, new))

    def assign(self, old: dict[str, Any], new: dict[str, Any]) -> None:
        """Makes the changes that turn one dict into another."""
        for key, value in _dict_changes(old, new):
            if value is not ABSENT:
                self.set(key, value)
            elif dict.__contains__(self._version(), key := _checked_key(key)):
                self.remove(key)

    def follow(self, old: Any, new: Any) -> None:
        """Makes the changes that user code has made to an alias."""
        if type(new) is dict:
            return self.assign(old, new)
        start, count, items = _list_change(old, new)
        if start == len(old):
            return self.append(items, at=start if self.caller else None)
        return self.splice(start, count, items)

    def _version(self) -> Any:
        return self.node.version(self.draft)

    def _sync(self, key: object) -> None:
        if self.node.alias:
            self.aliases.sync(self.node, key)

    def _read(self, key: object) -> None:
        self._sync(key)
        if self.caller:
            self.caller.reads[self.node, key] = self.caller.read_at = next(self.node.tree.clock)

    def _read_at(self, key: object, old: object = None) -> int:
        """When the call last read what it now overwrites, or 0 if the write is blind."""
        if not self.caller:
            return 0
        places = [(self.node, key), (self.node, _Part.WHOLE)]
        if isinstance(old, _Node):
            places += [(old, _Part.WHOLE), (old, 0)]
        read_at = max(self.caller.reads.get(place, 0) for place in places)
        return read_at if read_at > last_write(self.caller, self.node, key) else 0

    def _expect(self, edit: _Edit, old: object, read_at: int) -> None:
        """Makes the edit hold only if the value that the call read is still there."""
        assert self.caller
        refuse_overlap(self.caller, self.node, edit.key, read_at)
        for node in old.walk(draft=True) if isinstance(old, _Node) else ():
            self.aliases.sync(node)
            refuse_overlap(self.caller, node, _Part.WHOLE, read_at)
            self.caller.mergeable.clear()
        edit.expects = records.digest_at(edit, draft=True)
        edit.old_text = old if isinstance(old, str) else ""

    def _is(self, old: object, value: object) -> bool:
        """Whether the container is put back where it is, as `state["log"] += [1]` does."""
        return isinstance(old, _Node) and old is self._node_of(value)

    def _starts_empty(self, key: str, old: object, value: Any) -> bool:
        """Whether the write is `if key not in state: state[key] = []`, a `setdefault`."""
        is_empty = type(value) in (dict, list, int, float) and not value
        return is_empty and old is ABSENT and not dict.__contains__(self.node.view, key)

    def _increase(self, key: str, value: object) -> bool:
        """Writes a sum as an increase, if it was made from the number that it overwrites."""
        place = self.caller, self.node, key
        if not (self.caller and isinstance(value, _Number) and value.is_sum):
            return False
        reading, total = value.reading, to_data(numbers.plain(value), "turn.state")
        if reading.place != place or reading.last_write != last_write(self.caller, self.node, key):
            return False
        refuse_overlap(self.caller, self.node, (_Part.VALUE, key))
        if (old := self.node.get(self._version(), key)) is ABSENT:
            self._write(_Edit("default", self.node, key, reading.value))
        elif is_number(old):
            self._share_default(key)
        else:
            raise conflict(self.node, key)
        self._write(
            _Edit("increase", self.node, key, total, reading.value, fallback=reading.fallback)
        )
        reading.value, reading.last_write = total, last_write(self.caller, self.node, key)
        return True

    def _share_default(self, key: str) -> None:
        """Repeats another call's pending default, in case that call is applied later or never."""
        if self.caller and not dict.__contains__(self.node.view, key):
            default = self.node.defaults.get(key)
            if default and not last_write(self.caller, self.node, key):
                self._repeat(default)

    def _repeat(self, default: _Edit) -> None:
        assert self.caller
        if default not in self.caller.creators:
            _Access(default.node, self.caller, self.aliases)._write(replace(default))
            self.caller.creators.add(default)

    def _build_on(self, node: _Node) -> None:
        """Makes sure that a container will exist by the time this call's edits are applied."""
        creator = node.creator
        if not self.caller or not creator or creator in self.caller.creators:
            return
        parent, is_pending = creator.node, creator in creator.node.pending
        if node.applied:
            # A retry of the turn takes back what a failed call made.
            if creator.verb == "default" and parent.applied and _is_small(creator):
                self._build_on(parent)
                self.caller.extra_records += records.record(creator)
                self.caller.creators.add(creator)
        elif creator.verb == "default" and (
            not is_pending or parent.get(parent.version(draft=True), creator.key) is creator.value
        ):
            self._repeat(creator)
        elif not is_pending or is_unsure(creator.owner, creator.made_at):
            raise conflict(parent, creator.key)

    def _write(self, edit: _Edit) -> None:
        if not self.caller:
            self.aliases.note(edit)
            self.node.change_both(edit)
            stamp(edit, None)
        elif self.caller.running:
            self._build_on(self.node)
            add(edit, self.caller)
        else:
            raise Conflict(
                "turn.state was written by code that outlived its step or effect.",
                "Wait for the threads and tasks that a call starts before it returns.",
            )

    def _node_of(self, value: object) -> _Node | None:
        tree = self.node.tree
        if isinstance(value, StateVersion):
            return value._node if value._node.tree is tree else None
        return self.aliases.node_of(value, self.caller)

    def _adopt(self, edit: _Edit, values: list[Any], base: object = None) -> list[Any]:
        """The values as scalars and nodes. `base` is what a new container may be made from."""
        depth, key = self.node.depth + 1, edit.key if self.node.kind is dict else None
        data = [state_data(values[0], depth)] if len(values) == 1 else state_data(values, depth - 1)
        with self.aliases.all_or_none():
            return [
                self._convert(edit, value, checked, self.node, key, base)
                for value, checked in zip(values, data, strict=True)
            ]

    def _convert(
        self, edit: _Edit, value: Any, data: Any, parent: _Node, key: Any, base: object = None
    ) -> Any:
        if type(data) not in (dict, list):
            return data
        tree = self.node.tree
        if node := self._node_of(value):
            if self.node in node.walk(self.draft):
                raise contains_itself()
            self._build_on(node)
            return node
        node = _Node(tree, tree.new_name(parent, key, self.caller), type(data), parent, key)
        if self.caller:
            node.creator, node.applied = edit, False
        if isinstance(value, dict | list):
            self.aliases.add(node, value, self.caller)
        else:
            node.source, value = value, value if type(value) is tuple else data
        if node.kind is dict:
            parts = zip(data.items(), value.values(), strict=True)
            items: Any = {k: self._convert(edit, v, checked, node, k) for (k, checked), v in parts}
        else:
            pairs = zip(value, data, strict=True)
            items = [self._convert(edit, item, checked, node, None) for item, checked in pairs]
        node.start_with(items)
        if node.alias:
            node.alias.stale = False
        if self.caller or self.aliases.noting:
            edit.creates.append(records.creation(node, base))
        return node


def _as_stored(key: Any) -> Any:
    return clean_text(key) if type(key) is str else key


def _checked_key(key: object) -> str:
    if type(key) is str and key.isascii():
        return key
    return str(next(iter(to_data({key: None}, "turn.state"))))


def _is_small(default: _Edit) -> bool:
    """Whether a default is cheap enough to be recorded with each call that builds on it."""
    return (
        0 < sum(1 + len(contents) for _, _, contents, *_ in default.creates) <= _DEFAULT_ITEMS_MAX
    )


def _dict_changes(old: dict[str, Any], new: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The keys to set, or to remove (`ABSENT`), to get the same objects in the same order."""
    yield from ((key, ABSENT) for key in old if key not in new)
    kept = (key for key in old if key in new)
    for key, value in new.items():
        in_place = key in kept
        if key in old and not in_place:
            yield key, ABSENT
        if not (in_place and _same(old[key], value)):
            yield key, value


def _list_change(old: list[Any], new: list[Any]) -> tuple[int, int, list[Any]]:
    """The start, count and items of the one splice that gives the same objects."""
    start = sum(takewhile(bool, map(is_, old, new)))
    tail = sum(takewhile(bool, map(is_, reversed(old[start:]), reversed(new[start:]))))
    return start, len(old) - tail - start, new[start : len(new) - tail]


def _same(old: object, new: object) -> bool:
    return old is new or (isinstance(new, _Number) and repr(old) == repr(new))
