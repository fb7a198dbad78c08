"""Tells cheaply that a message is as it was, so that a long conversation is not dumped again.

A *seal* holds each dict, list and set in a value beside a shallow copy of it. Comparing the two
runs in C, and passes over all that is still the same object.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import is_dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from operator import is_
from typing import Any

from pydantic import BaseModel

from tenure.kernel.events import Json
from tenure.values.data import SCALARS

_IMMUTABLE = SCALARS | {bytes, date, datetime, timedelta, Decimal}
_EMPTY: dict[type, Any] = {dict: {}, list: [], set: set()}
_PARTS_MAX = 100_000
"""A value with more is not sealed. This also ends the walk through one that contains itself."""


class Seal:
    """A value as it was, with its JSON."""

    __slots__ = ("copies", "data", "parts", "value")

    def __init__(self, value: object, data: Json, parts: list[Any]) -> None:
        self.value, self.data, self.parts = value, data, parts
        self.copies = [part.copy() if part else _EMPTY[type(part)] for part in parts]

    def is_intact(self) -> bool:
        return _are_equal(self.parts, self.copies)


class Seals:
    """The seals on a conversation's messages: those that were loaded, and those dumped last.

    The loaded ones may pass from a turn to the next, which then loads only what is new or changed.
    """

    def __init__(self) -> None:
        self._dumped: dict[int, Seal] = {}
        self._hold([])

    def load(self, data: list[Json], load: Callable[[list[Json]], list[Any]]) -> list[Any]:
        """The messages that `data` stands for, sealed. `load` must share nothing with its input."""
        seals: Iterable[Seal] = self._loaded.values()
        if not _are_equal(self._parts, self._copies):
            seals = filter(Seal.is_intact, seals)
        by_data = {id(seal.data): seal for seal in seals}
        found = [by_data.pop(id(each), None) for each in data]
        values = [seal and seal.value for seal in found]
        missing = [at for at, seal in enumerate(found) if seal is None]
        for at, value in zip(missing, load([data[at] for at in missing]), strict=True):
            values[at], found[at] = value, _sealed(value, data[at])
        self._hold(list(filter(None, found)))
        return values

    def _hold(self, seals: list[Seal]) -> None:
        self._loaded = {id(seal.value): seal for seal in seals}
        self._parts, self._copies = [each.parts for each in seals], [each.copies for each in seals]

    def forget_dumped(self) -> None:
        self._dumped = {}

    def intact(self, values: Iterable[object]) -> dict[int, Seal]:
        """The seals of those values that have not changed, by the values' ids."""
        ids, loaded, dumped = list(map(id, values)), self._loaded, self._dumped
        if _are_equal(self._parts, self._copies):
            found = {key: seal for key in ids if (seal := loaded.get(key))}
            seals = [dumped.get(key) for key in dumped.keys() & ids]
        else:
            found, seals = {}, [dumped.get(key) or loaded.get(key) for key in ids]
        return found | {id(seal.value): seal for seal in seals if seal and seal.is_intact()}

    def dump(self, values: list[Any], dump: Callable[[Any], Json]) -> list[Json]:
        """The values as JSON, which the caller must not change. Only what is new is dumped."""
        seals = self.intact(values)
        self._dumped = {key: seals[key] for key in self._dumped if key in seals}
        return [
            seal.data if (seal := seals.get(id(value))) else self._dump(value, dump)
            for value in values
        ]

    def _dump(self, value: object, dump: Callable[[Any], Json]) -> Json:
        if seal := _sealed(value, data := dump(value)):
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


def _are_equal(parts: list[Any], copies: list[Any]) -> bool:
    try:
        return parts == copies
    except Exception:  # Something has been put in that does not compare, such as an array.
        return False


def _sealed(value: object, data: Json) -> Seal | None:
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
        return (
            None if is_replaced else ("__dict__", "__pydantic_extra__", "__pydantic_fields_set__")
        )
    is_checked = getattr(cls, "__pydantic_config__", {}).get("validate_assignment")
    has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)
    is_plain = cls.__new__ is object.__new__ and not (has_slots or is_checked)
    return ("__dict__",) if is_plain and is_dataclass(cls) and cls.__dictoffset__ else None
