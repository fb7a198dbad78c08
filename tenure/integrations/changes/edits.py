"""The difference between two snapshots, as edits that a replay applies.

An edit is `{"verb", "in": the keys that lead to a container, "key", "value", "old", "tick"}`.
Ticks give the order in which edits were made, which for concurrent calls is not that of their
results.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, reduce
from typing import Any

from tenure.integrations.changes.encoding import NotData, decode, encode, encode_key
from tenure.integrations.changes.shapes import Kind, Shape
from tenure.kernel.events import Json, Payload

Keys = tuple[Any, ...]

_OPAQUE = (Kind.PRIVATE, Kind.FOREIGN)
_ABSENT = Shape(Kind.PRIVATE, object(), {})


class Difference:
    def __init__(self, old: Shape, new: Shape) -> None:
        self._old = old
        self.edits: list[tuple[Payload, object]] = []
        """Each with the container that it changed."""
        self.problems: list[str] = []
        self._compare(old, new, ())

    def _compare(self, old: Shape, new: Shape, path: Keys) -> None:
        """Two snapshots of one container."""
        if new.kind is Kind.SEQUENCE and len(new.items) < len(old.items):
            return self._add("refill", new, path, None, new)
        for key in old.items:
            if key not in new.items:
                self._add("remove", new, path, key, None)
        for key, now in new.items.items():
            was = old.items.get(key, _ABSENT)
            if was.value is now.value:
                if was.checksum != now.checksum:
                    self._refuse((*path, key), type(now.value).__name__)
                elif was.items or now.items:
                    self._compare(was, now, (*path, key))
            elif was is _ABSENT and new.kind is Kind.SEQUENCE:
                self._add("insert", new, path, key, now)
            elif now.kind is not Kind.PRIVATE and not _same_leaf(was, now):
                self._add("set", new, path, key, now, 0 if was is _ABSENT else was.value)
        return None

    def _add(
        self, verb: str, container: Shape, path: Keys, key: Any, now: Shape | None, old: Any = None
    ) -> None:
        try:
            edit = {"verb": verb, "in": list(map(encode_key, path)), "key": encode_key(key)}
            edit["value"] = now and encode(now, self._place_of)
        except NotData as cause:
            return self._refuse(path if verb == "refill" else (*path, key), str(cause))
        if _is_number(old) and _is_number(edit["value"]):
            edit["old"] = old
        return self.edits.append((edit, container.value))

    def _refuse(self, path: Keys, what: str) -> None:
        steps = (f".{key}" if isinstance(key, str) else f"[{key!r}]" for key in path[1:])
        self.problems.append(f"{path[0]}{''.join(steps)}, which holds a {what}")

    def _place_of(self, value: object) -> Json:
        path = self._places.get(id(value))
        return path and list(map(encode_key, path))

    @cached_property
    def _places(self) -> dict[int, Keys]:
        return dict(_opaque_in(self._old, ()))


class Replayer:
    """Applies recorded edits to the data of a replay."""

    def __init__(self, roots: dict[str, object]) -> None:
        self._roots = roots
        self._latest: dict[tuple[int, object], Payload] = {}
        self._inserted: dict[int, list[int]] = {}
        self._done: dict[tuple[int, object, int], object] = {}
        """Two paths may lead to one container. It is held here, so that its id stays its own."""
        self.early: list[tuple[Payload, list[object]]] = []
        """Edits to a container that a concurrent call, whose result is yet to come, has made."""

    def apply(self, edits: list[Payload], changed: list[object]) -> None:
        """`changed` has the containers that outlived the first run, and so have the edits."""
        waiting, self.early = [*((edit, changed) for edit in edits), *self.early], []
        for edit, outlived in waiting:
            try:
                container = self._value_at(edit["in"])
                if not any(container is each for each in outlived):
                    self._apply(edit, container)
            except (LookupError, AttributeError, TypeError):
                self.early.append((edit, outlived))

    def _apply(self, edit: Payload, container: Any) -> None:
        verb, key = edit["verb"], self._decode(edit["key"])
        if (mark := (id(container), key, edit["tick"])) in self._done:
            return
        value, latest = self._decode(edit["value"]), self._latest.get((id(container), key), edit)
        is_stale = "concurrent" in edit and latest["tick"] > edit["tick"]
        if verb == "insert":
            self._insert(edit, container, key, value)
        elif "concurrent" in edit and "old" in edit and _is_number(now := _get(container, key, 0)):
            if not ("unsure" in edit and latest is edit and now == value):
                _set(container, key, _increased(now, edit, latest if is_stale else edit))
        elif is_stale:
            pass
        elif verb == "refill":
            container.clear()
            container.extend(value)
        elif verb == "remove":
            _remove(container, key)
        else:
            _set(container, key, value)
        self._done[mark] = container
        self._latest[id(container), key] = latest if is_stale else edit

    def _insert(self, edit: Payload, items: Any, index: int, value: object) -> None:
        if "concurrent" not in edit:
            items.append(value) if index >= len(items) else _set(items, index, value)
        elif not ("unsure" in edit and index < len(items) and items[index] == value):
            ticks = self._inserted.setdefault(id(items), [])
            at = bisect_left(ticks, order := (edit["tick"] << 32) + index)
            items.insert(min(index, len(items) - (len(ticks) - at)), value)
            ticks.insert(at, order)

    def _decode(self, data: Json) -> Any:
        return decode(data, self._value_at)

    def _value_at(self, path: Json) -> Any:
        return reduce(_get, map(self._decode, path), self._roots)


def _opaque_in(shape: Shape, path: Keys) -> Iterator[tuple[int, Keys]]:
    if shape.kind in _OPAQUE:
        yield id(shape.value), path
    for key, item in shape.items.items():
        yield from _opaque_in(item, (*path, key))


def _same_leaf(old: Shape, new: Shape) -> bool:
    is_alike = new.kind is Kind.LEAF and type(old.value) is type(new.value)
    return is_alike and bool(old.value == new.value)


def _is_number(value: object) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _increased(now: float, edit: Payload, latest: Payload) -> Any:
    """Floats round by the order of their sums, so one that is near the last value becomes it."""
    total, last = now + (edit["value"] - edit["old"]), latest["value"]
    is_near = type(total) is float and _is_number(last) and math.isclose(total, last)
    return last if is_near else total


def _get(container: Any, key: Any, default: object = _ABSENT) -> Any:
    if isinstance(container, dict):
        found = container.get(key, default)
    elif isinstance(key, int):
        found = container[key]
    else:
        found = getattr(container, key, default)
    if found is _ABSENT:
        raise LookupError(key)
    return found


def _set(container: Any, key: Any, value: object) -> None:
    if isinstance(container, set):
        container.add(key)
    elif isinstance(container, dict) or isinstance(key, int):
        container[key] = value
    else:
        object.__setattr__(container, key, value)


def _remove(container: Any, key: Any) -> None:
    if isinstance(container, set):
        container.discard(key)
    elif isinstance(container, dict):
        container.pop(key, None)
    else:
        with suppress(AttributeError):
            object.__delattr__(container, key)
