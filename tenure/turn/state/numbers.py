"""Numbers that remember where a call read them, so that `n + 1` is recorded as an increase."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tenure.values.data import StandIn


@dataclass(slots=True)
class _Reading:
    """One read of a number by one try."""

    place: tuple[object, object, object]
    """The try, the node and the key."""
    value: float
    last_write: int
    """When the try had last written there. A later write of its own makes the reading void."""
    fallback: float | None = None
    """What the try would have read if the key had been missing."""


class _Number(StandIn):
    """An int or float from a `_Reading`. Adding and subtracting keep the link, and all else not."""

    reading: _Reading
    is_sum: bool

    def __add__(self, other: Any) -> Any:
        return self._sum(plain(self) + plain(other), other)

    def __radd__(self, other: Any) -> Any:
        return self._sum(plain(other) + plain(self), other)

    def __sub__(self, other: Any) -> Any:
        return self._sum(plain(self) - plain(other), other)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(plain(self)), (plain(self),)

    def _sum(self, total: Any, other: object) -> Any:
        if isinstance(other, _Number) and other.reading.place == self.reading.place:
            return total
        return linked(total, self.reading, is_sum=True) if is_number(total) else total


class _Int(_Number, int):
    """An int that remembers its reading."""


class _Float(_Number, float):
    """A float that remembers its reading."""


def is_number(value: object) -> bool:
    return type(value) in (int, float)


def linked(value: float, reading: _Reading, *, is_sum: bool = False) -> _Number:
    number = _Int(value) if type(value) is int else _Float(value)
    number.reading, number.is_sum = reading, is_sum
    return number


def plain(value: Any) -> Any:
    if isinstance(value, _Number):
        return int(value) if isinstance(value, _Int) else float.__float__(value)  # type: ignore[arg-type]
    return value
