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
        try:
            return self.parts == self.copies
        except Exception:  # Something has been put in it that does not compare, such as an array.
            return False


class Seals:
    """The seals on the messages that a turn loaded or dumped last."""

    def __init__(self) -> None:
        self._by_id: dict[int, Seal] = {}

    def add(self, values: Iterable[object], data: Iterable[Json]) -> None:
        """Seals values that have just been loaded from `data`, and that share nothing with it."""
        for value, each in zip(values, data, strict=True):
            if (parts := _parts_of(value)) is not None:
                self._by_id[id(value)] = Seal(value, each, parts)

    def intact(self, values: Iterable[object]) -> dict[int, Seal]:
        """The seals of those values that have not changed, by the values' ids."""
        seals = map(self._by_id.get, map(id, values))
        return {id(seal.value): seal for seal in seals if seal and seal.is_intact()}

    def dump(self, values: list[Any], dump: Callable[[Any], Json]) -> list[Json]:
        """The values as JSON, which the caller must not change. Only what is new is dumped."""
        self._by_id = seals = self.intact(values)
        return [
            seal.data if (seal := seals.get(id(value))) else self._dump(value, dump)
            for value in values
        ]

    def _dump(self, value: object, dump: Callable[[Any], Json]) -> Json:
        self.add([value], [data := dump(value)])
        return data


def _parts_of(value: object) -> list[Any] | None:
    """The dicts, lists and sets in a value, or None if it could change while they do not."""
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
        else:
            return None
        if inside:
            unvisited += [item for item in [*inside] if type(item) not in _IMMUTABLE]
            if len(unvisited) > _PARTS_MAX:
                return None
    return parts


@lru_cache(maxsize=4096)
def _holders_of(cls: type) -> tuple[str, ...] | None:
    """The attributes that hold all of an instance's state, if they are never replaced.

    That rules out pydantic's dataclasses, such as pydantic-ai's files, which may also compare as
    equal when they differ.
    """
    if issubclass(cls, BaseModel):
        is_replaced = cls.model_config.get("validate_assignment") or cls.__private_attributes__
        return (
            None if is_replaced else ("__dict__", "__pydantic_extra__", "__pydantic_fields_set__")
        )
    is_validated = hasattr(cls, "__pydantic_validator__")
    has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)
    is_plain = cls.__new__ is object.__new__ and not (has_slots or is_validated)
    return ("__dict__",) if is_plain and is_dataclass(cls) and cls.__dictoffset__ else None
