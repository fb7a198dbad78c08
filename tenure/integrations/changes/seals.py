"""Tells cheaply that a message is as it was, so that a long conversation is not dumped again.

A *seal* holds each dict, list and set in a value beside a shallow copy of it. Comparing the two
runs in C, and passes over all that is still the same object. It takes 1, 1.0 and True for the same,
so each number, and whatever holds one, must also be the very object that it was.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from operator import getitem, is_
from typing import Any

from pydantic import BaseModel

from tenure.kernel.events import Json
from tenure.values.data import SCALARS
from tenure.values.objects import is_same

_IMMUTABLE = SCALARS | {bytes, date, datetime, timedelta, Decimal}
_EMPTY: dict[type, Any] = {dict: {}, list: [], set: set()}
_PARTS_MAX = 100_000
"""A value with more is not sealed. This also ends the walk through one that contains itself."""


class _Numbers:
    """The places of some values' numbers, and of all that holds one, with what was there."""

    __slots__ = ("_items", "_keys", "_parts")

    def __init__(self) -> None:
        self._parts: list[Any] = []
        self._keys: list[Any] = []
        self._items: list[Any] = []

    def __bool__(self) -> bool:
        return bool(self._items)

    def add(self, value: Any) -> bool:
        """Adds the places in a value that can be sealed, and says whether it has any number."""
        cls: Any = type(value)
        if cls in _IMMUTABLE:
            return cls in (int, float, bool)
        count = len(self._items)
        if cls is dict or cls is list:
            for key, item in list(value.items() if cls is dict else enumerate(value)):
                if item is not None and type(item) is not str and self.add(item):
                    self._parts.append(value)
                    self._keys.append(key)
                    self._items.append(item)
            return len(self._items) > count
        holders = _holders_of(cls)
        inside = value if holders is None else [getattr(value, name) for name in holders]
        return sum(map(self.add, inside)) > 0

    def extend(self, other: _Numbers) -> None:
        self._parts += other._parts
        self._keys += other._keys
        self._items += other._items

    def are_in_place(self) -> bool:
        try:
            return all(map(is_, map(getitem, self._parts, self._keys), self._items))
        except LookupError:
            return False


class Seal:
    """A value as it was, with its JSON."""

    __slots__ = ("copies", "data", "numbers", "parts", "value")

    def __init__(self, value: object, data: Json, parts: list[Any]) -> None:
        self.value, self.data, self.parts = value, data, parts
        self.copies = [part.copy() if part else _EMPTY[type(part)] for part in parts]
        self.numbers = _Numbers()

    def is_intact(self) -> bool:
        return _are_equal(self.parts, self.copies) and self.numbers.are_in_place()


class Seals:
    """The seals on a conversation's messages: those that were loaded, and those dumped last.

    The loaded ones may pass from a turn to the next, which then loads only what is new or changed.
    """

    def __init__(self) -> None:
        self._dumped: dict[int, Seal] = {}
        self._forget_loaded()
        self._exposures, self._is_known_whole = 1, False

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """In here, messages change only while `exposed`, so a check holds until they next are."""
        self._expose(-1)
        try:
            yield
        finally:
            self._expose(1)

    @contextmanager
    def exposed(self) -> Iterator[None]:
        """Goes around any code that may change a message."""
        self._expose(1)
        try:
            yield
        finally:
            self._expose(-1)

    def _expose(self, more: int) -> None:
        self._exposures, self._is_known_whole = self._exposures + more, False

    def load(self, data: list[Json], load: Callable[[list[Json]], list[Any]]) -> list[Any]:
        """The messages that `data` stands for, sealed. `load` must share nothing with its input."""
        by_data: dict[int, Seal] = {}
        if not (starts_with(data, self._data) and self._is_whole()):
            by_data = {id(seal.data): seal for seal in self._loaded.values() if seal.is_intact()}
            self._forget_loaded()
        values, rest = self._values[:], data[len(self._data) :]
        found = [by_data.pop(id(each), None) for each in rest]
        new = iter(load([each for each, seal in zip(rest, found, strict=True) if not seal]))
        for each, seal in zip(rest, found, strict=True):
            values.append(seal.value if seal else next(new))
            if seal := seal or sealed(values[-1], each):
                self._hold(seal)
        return values

    def _forget_loaded(self) -> None:
        self._loaded: dict[int, Seal] = {}
        # The fields of those seals, in order, so that builtins can compare them all at once.
        self._values: list[Any] = []
        self._data: list[Json] = []
        self._parts: list[Any] = []
        self._copies: list[Any] = []
        self._numbers = _Numbers()
        self._with_numbers: list[int] = []

    def _is_whole(self) -> bool:
        if self._is_known_whole:
            return True
        is_whole = _are_equal(self._parts, self._copies) and self._numbers.are_in_place()
        self._is_known_whole = is_whole and not self._exposures
        return is_whole

    def _hold(self, seal: Seal) -> None:
        self._loaded[id(seal.value)] = seal
        self._values.append(seal.value)
        self._data.append(seal.data)
        self._parts += seal.parts
        self._copies += seal.copies
        self._numbers.extend(seal.numbers)
        if seal.numbers:
            self._with_numbers.append(len(self._data) - 1)

    def is_start_of(self, messages: list[Json], data: list[Json]) -> bool:
        """Whether the messages begin with `data`, as JSON has it. It is quick if that is loaded."""
        count = len(self._data) if starts_with(data, self._data) else 0
        places = [*(self._with_numbers if count else ()), *range(count, len(data))]
        is_equal = messages[: len(data)] == data
        return is_equal and all(is_same(data[at], messages[at]) for at in places)

    def forget_dumped(self) -> None:
        self._dumped = {}

    def intact(self, values: list[Any]) -> dict[int, Seal]:
        """The seals of those values that have not changed, by the values' ids."""
        count, seals = self._check(values)
        return self._loaded | seals if count else seals

    def dump(self, values: list[Any], dump: Callable[[Any], Json]) -> list[Json]:
        """The values as JSON, which the caller must not change. Only what is new is dumped."""
        count, seals = self._check(values)
        self._dumped = {key: seals[key] for key in self._dumped if key in seals}
        return self._data[:count] + [
            seal.data if (seal := seals.get(id(value))) else self._dump(value, dump)
            for value in values[count:]
        ]

    def _check(self, values: list[Any]) -> tuple[int, dict[int, Seal]]:
        """Counts the loaded values if they all come first, unchanged. It gives the rest's seals."""
        loaded, dumped = self._loaded, self._dumped
        is_whole = self._is_whole()
        count = len(self._values) if is_whole and starts_with(values, self._values) else 0
        return count, {
            key: seal
            for key in map(id, values[count:])
            if (is_whole and (seal := loaded.get(key)))
            or ((seal := dumped.get(key) or loaded.get(key)) and seal.is_intact())
        }

    def _dump(self, value: object, dump: Callable[[Any], Json]) -> Json:
        if seal := sealed(value, data := dump(value)):
            self._dumped[id(value)] = seal
        return data


class _SameParts:
    """A part of a seal that is equal to its copy while the value consists of the same objects.

    Two of pydantic's dataclasses, such as pydantic-ai's files, may be equal although they differ.
    """

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, value: object) -> None:
        self._value = value

    def copy(self) -> list[Any]:
        return _parts_of(self._value, set()) or []

    def __eq__(self, copy: Any) -> bool:
        return len(parts := self.copy()) == len(copy) and all(map(is_, parts, copy))


def starts_with(values: list[Any], first: list[Any]) -> bool:
    """Whether the values begin with those very objects."""
    return len(values) >= len(first) and all(map(is_, values, first))


def _are_equal(parts: list[Any], copies: list[Any]) -> bool:
    try:
        return parts == copies
    except Exception:  # Something has been put in that does not compare, such as an array.
        return False


def sealed(value: object, data: Json) -> Seal | None:
    """A seal on the value, if it can have one."""
    classes: set[type] = set()
    if (parts := _parts_of(value, classes)) is None:
        return None
    if any(map(_is_validated, classes)):
        parts.append(_SameParts(value))
    seal = Seal(value, data, parts)
    seal.numbers.add(value)
    return seal


@lru_cache(maxsize=4096)
def _is_validated(cls: type) -> bool:
    return is_dataclass(cls) and hasattr(cls, "__pydantic_validator__")


def _parts_of(value: object, classes: set[type]) -> list[Any] | None:
    """The dicts, lists and sets in a value, or None if it could change while they do not.

    It adds the classes of the objects in the value to `classes`.
    """
    parts: list[Any] = []
    unvisited: list[Any] = [value]
    for each in unvisited:
        cls: Any = type(each)
        if cls is dict:
            parts.append(each)
            inside = each.values()
        elif cls is list or cls is set:
            parts.append(inside := each)
        elif cls is tuple:
            inside = each
        elif (holders := _holders_of(cls)) is not None:
            inside = [getattr(each, name) for name in holders]
            classes.add(cls)
        else:
            return None
        if inside:
            unvisited += [item for item in [*inside] if type(item) not in _IMMUTABLE]
            if len(unvisited) > _PARTS_MAX:
                return None
    return parts


@lru_cache(maxsize=4096)
def _holders_of(cls: type) -> tuple[str, ...] | None:
    """The attributes that hold all of an instance's state, if they are never replaced."""
    if issubclass(cls, BaseModel):
        is_replaced = cls.model_config.get("validate_assignment") or cls.__private_attributes__
        return None if is_replaced else ("__dict__", "__pydantic_extra__")
    is_checked = getattr(cls, "__pydantic_config__", {}).get("validate_assignment")
    has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)
    is_plain = cls.__new__ is object.__new__ and not (has_slots or is_checked)
    return ("__dict__",) if is_plain and is_dataclass(cls) and cls.__dictoffset__ else None
