"""Tells cheaply that a message is as it was, so that a long conversation is not dumped again.

A *seal* holds each dict, list and set in a value beside a shallow copy of it. Comparing the two
runs in C, and passes over all that is still the same object. It takes 1, 1.0 and True for the same,
so a message in which one has taken another's place is loaded again for the next turn.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import is_dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from operator import getitem, is_, itemgetter
from typing import Any, TypeAlias

from pydantic import BaseModel

from tenure.kernel.events import Json
from tenure.values.data import SCALARS

_IMMUTABLE = SCALARS | {bytes, date, datetime, timedelta, Decimal}
_EMPTY: dict[type, Any] = {dict: {}, list: [], set: set()}
_PARTS_MAX = 100_000
"""A value with more is not sealed. This also ends the walk through one that contains itself."""

_Number: TypeAlias = tuple[Any, Any, float]
"""A dict or a list, a key in it, and the number that was there."""


class Seal:
    """A value as it was, with its JSON."""

    __slots__ = ("copies", "data", "numbers", "parts", "value")

    def __init__(self, value: object, data: Json, parts: list[Any]) -> None:
        self.value, self.data, self.parts = value, data, parts
        self.copies = [part.copy() if part else _EMPTY[type(part)] for part in parts]
        self.numbers: list[_Number] | None = None

    def is_intact(self) -> bool:
        return _are_equal(self.parts, self.copies)


class Seals:
    """The seals on a conversation's messages: those that were loaded, and those dumped last.

    The loaded ones may pass from a turn to the next, which then loads only what is new or changed.
    """

    def __init__(self) -> None:
        self._dumped: dict[int, Seal] = {}
        self._forget_loaded()

    def load(self, data: list[Json], load: Callable[[list[Json]], list[Any]]) -> list[Any]:
        """The messages that `data` stands for, sealed. `load` must share nothing with its input."""
        by_data: dict[int, Seal] = {}
        is_whole = _starts_with(data, self._data) and _are_equal(self._parts, self._copies)
        if not (is_whole and _are_in_place(self._numbers)):
            by_data = {
                id(seal.data): seal
                for seal in self._loaded.values()
                if seal.is_intact() and _are_in_place(seal.numbers or [])
            }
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
        self._numbers: list[_Number] = []

    def _hold(self, seal: Seal) -> None:
        self._loaded[id(seal.value)] = seal
        self._values.append(seal.value)
        self._data.append(seal.data)
        self._parts += seal.parts
        self._copies += seal.copies
        if seal.numbers is None:
            seal.numbers = _numbers_in(seal.parts)
        self._numbers += seal.numbers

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
        is_whole = _are_equal(self._parts, self._copies)
        count = len(self._values) if is_whole and _starts_with(values, self._values) else 0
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


def _starts_with(values: list[Any], first: list[Any]) -> bool:
    return len(values) >= len(first) and all(map(is_, values, first))


def _are_equal(parts: list[Any], copies: list[Any]) -> bool:
    try:
        return parts == copies
    except Exception:  # Something has been put in that does not compare, such as an array.
        return False


def _numbers_in(parts: list[Any]) -> list[_Number]:
    return [
        (part, key, each)
        for part in parts
        if type(part) in (dict, list)
        for key, each in (part.items() if type(part) is dict else enumerate(part))
        if type(each) in (int, float, bool)
    ]


def _are_in_place(numbers: list[_Number]) -> bool:
    parts, keys, values = (map(itemgetter(at), numbers) for at in range(3))
    try:
        return all(map(is_, map(getitem, parts, keys), values))
    except LookupError:
        return False


def sealed(value: object, data: Json) -> Seal | None:
    """A seal on the value, if it can have one."""
    classes: set[type] = set()
    if (parts := _parts_of(value, classes)) is None:
        return None
    if any(map(_is_validated, classes)):
        parts.append(_SameParts(value))
    return Seal(value, data, parts)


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
