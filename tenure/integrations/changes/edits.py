"""The difference between two snapshots, as edits that a replay applies.

An edit is `{"verb", "in": the keys that lead to a container, "key", "value", "old", "tick"}`.
Ticks give the order in which edits were made, which for concurrent calls is not that of their
results.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, MutableSequence, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from functools import cached_property, partial, reduce
from itertools import dropwhile, groupby
from operator import is_
from typing import Any

from tenure.integrations.changes import ordering, sharing
from tenure.integrations.changes.encoding import decode, describe, encode, encode_key
from tenure.integrations.changes.shapes import Kind, Shape, kind_of, shapes_in, snapshot
from tenure.kernel.events import Json, Payload
from tenure.values.data import NotData

Keys = tuple[Any, ...]

_MISSING = (LookupError, AttributeError, TypeError)
_ABSENT = Shape(Kind.PRIVATE, object(), {})


class Difference:
    """The edits that turn one snapshot into another."""

    def __init__(
        self, old: Shape, new: Shape, shared: Collection[int] = (), *, with_shared: bool = True
    ) -> None:
        """Compares them. `shared` has the ids of containers that other sessions have too."""
        self._old, self._new, self._shared, self._with_shared = old, new, shared, with_shared
        self._in_shared = False
        self._compared: set[int] = set()
        self.edits: list[tuple[Payload, object]] = []
        """Each with the container that it changed."""
        self.problems: list[str] = []
        self.left_out = ""
        """The name of a shared container whose changes are not among them."""
        if old is not new:
            self._compare(old, new, ())

    def _compare(self, old: Shape, new: Shape, path: Keys) -> None:
        """Finds the edits between two snapshots of one container, and marks shared ones."""
        self._compared.add(id(new.value))
        if self._in_shared or id(new.value) not in self._shared:
            return self._compare_items(old, new, path)
        edits, problems, self._in_shared = len(self.edits), len(self.problems), True
        self._compare_items(old, new, path)
        found, self._in_shared = self.edits[edits:], False
        # An edit that moves the items of a list holds them, and they may be other sessions'.
        moved = {id(v) for e, v in found if e["verb"] != "insert" and isinstance(v, Sequence)}
        own = [
            (e, v) for e, v in found if self._with_shared and not (id(v) in moved or "keeps" in e)
        ]
        self.edits[edits:] = [(edit | {"shared": True}, container) for edit, container in own]
        if not self._with_shared:
            del self.problems[problems:]
        if len(own) < len(found):
            self.left_out = ".".join(map(str, path[:2]))
        return None

    def _compare_items(self, old: Shape, new: Shape, path: Keys) -> None:
        if new.kind is Kind.SEQUENCE and len(new.items) < len(old.items):
            return self._add("refill", new, path, None, None)
        before = len(self.edits)
        for key in old.items:
            if key not in new.items:
                self._add("remove", new, path, key, None)
        for key, now in new.items.items():
            was = old.items.get(key, _ABSENT)
            if was.value is now.value or was.kind is now.kind is Kind.UNSURE:
                if was.kind is now.kind and was.checksum != now.checksum:
                    self._refuse((*path, key), describe(now))
                elif was.kind is now.kind and (was.items or now.items):
                    self._compare(was, now, (*path, key))
            elif was is _ABSENT and new.kind is Kind.SEQUENCE:
                self._add("insert", new, path, key, now)
            elif not (now.kind is Kind.PRIVATE or self._is_new_client(now) or _same_leaf(was, now)):
                self._add("set", new, path, key, now, 0 if was is _ABSENT else was.value)
        if new.kind is Kind.SEQUENCE:
            own = [edit for edit, container in self.edits[before:] if container is new.value]
            if len(own) > 1 and own[0]["verb"] == "set":
                own[0]["moves"] = True
        if new.kind is Kind.MAPPING and not self._in_shared:
            for key in _moved_to_end(old, new):
                self._add("move", new, path, key, None)
        return None

    def _is_new_client(self, shape: Shape) -> bool:
        return shape.is_client and id(shape.value) not in self._places

    def _add(
        self, verb: str, container: Shape, path: Keys, key: Any, now: Shape | None, old: Any = None
    ) -> None:
        try:
            edit = {"verb": verb, "in": list(map(encode_key, path)), "key": encode_key(key)}
            if verb == "refill":
                items = container.items.values()
                values = [encode(item, self._place_of, self._identified) for item in items]
                edit["value"] = ["sequence", "builtins:list", values, None]
            else:
                edit["value"] = now and encode(now, self._place_of, self._identified)
        except NotData as cause:
            return self._refuse(path if verb == "refill" else (*path, key), str(cause))
        if now and _are_numbers(old, now.value):
            edit["old"] = encode_key(old)
        elif now and _grows(old, now.value):
            edit["grows"] = True
        if now and _has_items_of(old, now):
            edit["keeps"] = True
        return self.edits.append((edit, container.value))

    def _refuse(self, path: Keys, what: str) -> None:
        steps = (f".{key}" if isinstance(key, str) else f"[{key!r}]" for key in path[1:])
        self.problems.append(f"{path[0]}{''.join(steps)}, which holds a {what}")

    def _place_of(self, value: object) -> Json:
        path, _ = self._places.get(id(value), ((), None))
        return list(map(encode_key, path))

    def _identified(self, shape: Shape, copy: Json) -> Json:
        """Wraps a container's copy as `"same"` if it was there before, or is in two places."""
        label = id(shape.value)
        if isinstance(shape.value, tuple | frozenset):
            return copy
        if label not in self._places:
            return ["same", label, None, None, copy] if self._counts[label] > 1 else copy
        path, was = self._places[label]
        if label not in self._compared and was.kind is shape.kind:
            self._compare(was, shape, path)
        holder = reduce(lambda at, key: at.items[key], path[:-1], self._old)
        size = len(holder.items) if holder.kind is Kind.SEQUENCE else None
        return ["same", label, self._place_of(shape.value), size, copy]

    @cached_property
    def _places(self) -> dict[int, tuple[Keys, Shape]]:
        found = reversed(list(shapes_in(self._old)))
        return {id(shape.value): (path, shape) for path, shape in found}

    @cached_property
    def _counts(self) -> Counter[int]:
        return Counter(id(shape.value) for _, shape in shapes_in(self._new))


class Replayer:
    """Applies recorded edits to the data of a replay."""

    def __init__(self, roots: dict[str, object]) -> None:
        self._roots = roots
        self.start = snapshot({})
        """The data as it was given, where that is known."""
        self._latest: dict[tuple[int, object], Payload] = {}
        self._inserted: dict[int, list[int]] = {}
        self._undos: list[tuple[Payload, list[object], Callable[[], None]]] = []
        """The concurrent edits that have been applied, each with what takes it back."""
        self._done: dict[tuple[int, object, int, str], object] = {}
        """Two paths may lead to one container. It is held here, so that its id stays its own."""
        self.early: list[tuple[Payload, list[object]]] = []
        """Edits to a container that a concurrent call, whose result is yet to come, has made."""

    def apply(self, edits: list[Payload], changed: list[object]) -> list[object]:
        """Applies edits, except to those in `changed`, which kept them from the first run.

        Gives the containers that have them now.
        """
        waiting = [
            *((edit, changed) for edit in edits),
            *self._undo_those_after(edits),
            *self.early,
        ]
        reached = self._apply_all(sorted(waiting, key=lambda each: each[0]["tick"]))
        # A call that ran again has made its containers later than the edits that wait for them.
        return [*reached, *self._apply_all(self.early)]

    def _apply_all(self, waiting: list[tuple[Payload, list[object]]]) -> list[object]:
        reached, self.early = [], []
        for _, batch in groupby(waiting, key=lambda each: each[0]["tick"]):
            # The paths of one tick all lead through the data as it was before that tick.
            ready, made = [], dict[int, object]()
            for edit, outlived in batch:
                with self._or_later(edit, outlived):
                    reached.append(container := self._value_at(edit["in"]))
                    if not any(container is each for each in outlived):
                        value = self._value_of(edit["value"], made, "concurrent" in edit)
                        ready.append((edit, outlived, container, value))
            for edit, outlived, container, value in ready:
                with self._or_later(edit, outlived):
                    self._apply_undoably(edit, outlived, container, value)
        return reached

    def _undo_those_after(self, edits: list[Payload]) -> list[tuple[Payload, list[object]]]:
        """Undoes the edits made later than these, if order matters, and gives them to redo."""
        first = min((edit["tick"] for edit in edits if "concurrent" in edit), default=math.inf)
        later = [each for each in self._undos if each[0]["tick"] > first]
        if not (later and any(map(ordering.matters, [*edits, *(edit for edit, _, _ in later)]))):
            return []
        self._undos = [each for each in self._undos if each[0]["tick"] <= first]
        for _, _, undo in reversed(later):
            undo()
        return [(edit, outlived) for edit, outlived, _ in later]

    def _apply_undoably(
        self, edit: Payload, outlived: list[object], container: Any, value: object
    ) -> None:
        key = decode(edit["key"])
        place, mark = (id(container), key), (id(container), key, edit["tick"], edit["verb"])
        if mark in self._done:
            return
        if "concurrent" not in edit or "shared" in edit or sharing.is_known(container):
            self._apply(edit, container, key, value)
            self._done[mark] = container
            return
        latest, inserted = self._latest.get(place), self._inserted.get(id(container), [])[:]
        read = partial(_part_of, container, key)
        before = read()
        self._apply(edit, container, key, value)
        self._done[mark], after = container, read()

        def undo() -> None:
            if _put_back(container, key, before, after):
                del self._done[mark]
                self._inserted[id(container)] = inserted
                self._latest.pop(place, None)
                self._latest |= {place: latest} if latest else {}

        self._undos.append((edit, outlived, undo))

    def start_of(self, edit: Payload) -> Json:
        """The number that an edit changes, or the length of its list, as the data was given."""
        if edit["verb"] != "insert" and "old" not in edit:
            return None
        shape = self.start
        for key in edit["in"]:
            shape = shape.items.get(decode(key), _ABSENT)
        if shape is _ABSENT or edit["verb"] == "insert":
            return None if shape is _ABSENT else len(shape.items)
        number = shape.items[key].value if (key := decode(edit["key"])) in shape.items else 0
        return encode_key(number) if _is_number(number) else None

    @contextmanager
    def _or_later(self, edit: Payload, outlived: list[object]) -> Iterator[None]:
        """Puts an edit aside if the container that it changes does not exist yet."""
        try:
            yield
        except _MISSING:
            self.early.append((edit, outlived))

    def _head_start(self, edit: Payload) -> Any:
        """How far the data is ahead of the first run's, as it is if a database kept it."""
        if edit.get("start") is None or (start := self.start_of(edit)) is None:
            return 0
        return decode(start) - decode(edit["start"])

    def _apply(self, edit: Payload, container: Any, key: Any, value: Any) -> None:
        if (verb := edit["verb"]) == "move":
            container.update({key: container.pop(key)} if key in container else {})
            return
        latest = self._latest.get((id(container), key), edit)
        is_stale = "concurrent" in edit and latest["tick"] > edit["tick"]
        if verb != "refill" and ("shared" in edit or sharing.is_known(container)):
            if sharing.is_latest(edit, container):
                _apply_shared(edit, container, key, value)
        elif verb == "insert":
            self._insert(edit, container, key, value)
        elif "concurrent" in edit and "old" in edit and _is_number(now := _get(container, key, 0)):
            if not ("unsure" in edit and latest is edit and now == value):
                now -= self._head_start(edit) if latest is edit else 0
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
        self._latest[id(container), key] = latest if is_stale else edit

    def _insert(self, edit: Payload, items: Any, index: int, value: object) -> None:
        if "concurrent" not in edit:
            items.append(value) if index >= len(items) else _set(items, index, value)
            return
        may_be_there = "unsure" in edit or self._head_start(edit) > 0
        if not (may_be_there and index < len(items) and items[index] == value):
            ticks = self._inserted.setdefault(id(items), [])
            at = bisect_left(ticks, order := (edit["tick"] << 32) + index)
            items.insert(min(index, len(items) - (len(ticks) - at)), value)
            ticks.insert(at, order)

    def _value_of(self, data: Json, made: dict[int, object], is_concurrent: bool) -> Any:
        def referred_to(reference: Json) -> object:
            if reference[0] == "at":
                return self._value_at(reference[1])
            _, label, place, size, copy = reference
            with suppress(*_MISSING):
                # In a list of another length, the index may be that of another item.
                if place and (is_concurrent or not size or len(self._value_at(place[:-1])) == size):
                    made.setdefault(label, self._value_at(place))
            if label not in made:
                made[label] = decode(copy, referred_to)
            return made[label]

        return decode(data, referred_to)

    def _value_at(self, path: Json) -> Any:
        return reduce(_get, map(decode, path), self._roots)


def _same_leaf(old: Shape, new: Shape) -> bool:
    is_alike = new.kind is Kind.LEAF and type(old.value) is type(new.value)
    return is_alike and bool(old.value == new.value) and str(old.value) == str(new.value)


def _moved_to_end(old: Shape, new: Shape) -> Iterator[Any]:
    """The keys of a mapping that are not where its other edits leave them."""
    expected = iter(old.items | new.items)
    return dropwhile(lambda key: key in expected, new.items)


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) in (float, Decimal) and math.isfinite(value))


def _are_numbers(old: object, new: object) -> bool:
    return _is_number(old) and _is_number(new) and {type(old), type(new)} != {float, Decimal}


def _grows(old: Any, new: Any) -> bool:
    """Whether it may have been made as `old + more`."""
    is_joinable = type(old) is type(new) and isinstance(new, str | bytes | list | tuple)
    if not (is_joinable and len(new) > len(old)):
        return False
    return new.startswith(old) if isinstance(new, str | bytes) else all(map(is_, old, new))


def _has_items_of(old: object, new: Shape) -> bool:
    if not (new.kind is kind_of(old) is Kind.SEQUENCE and isinstance(old, Iterable)):
        return False
    return not set(map(id, old)).isdisjoint(id(item.value) for item in new.items.values())


def increase_of(edit: Payload) -> Any:
    return decode(edit["value"]) - decode(edit["old"])


def _apply_shared(edit: Payload, container: Any, key: Any, value: object) -> None:
    """Applies an edit to a container that other sessions may have added to since."""
    if edit["verb"] == "remove":
        _remove(container, key)
    elif edit["verb"] == "set":
        _set(container, key, value)
    elif not (key < len(container) and container[key] == value):
        at = min(key, max(0, len(container) - sharing.inserted_after(edit, container)))
        container.append(value) if at >= len(container) else container.insert(at, value)


def _increased(now: Any, edit: Payload, latest: Payload) -> Any:
    """`now` plus the increase. Floats round by their order, so a sum near the last value is it."""
    total, last = now + increase_of(edit), latest["value"]
    is_near = type(total) is float and _is_number(last) and math.isclose(total, last)
    return last if is_near else total


def _part_of(container: Any, key: Any) -> list[object]:
    """All that an edit at this key can change: a list's items, or else one value or none."""
    if isinstance(container, Sequence):
        return list(container)
    if isinstance(container, set):
        return [True] * (key in container)
    return [] if (value := _get(container, key, _ABSENT.value)) is _ABSENT.value else [value]


def _put_back(container: Any, key: Any, before: list[object], after: list[object]) -> bool:
    """Undoes an edit, but not what the agent's code did since. Says whether it was undone."""
    now = _part_of(container, key)
    if isinstance(container, MutableSequence):
        container.clear()
        container.extend([*before, *now[len(after) :]])
    elif len(now) != len(after) or not all(map(is_, now, after)):
        return False
    else:
        _set(container, key, before[0]) if before else _remove(container, key)
    return True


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
