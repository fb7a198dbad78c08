"""Codecs, which turn one class into simpler values and back: the standard ones, and the user's."""

from __future__ import annotations

from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import PosixPath, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple, TypeVar
from uuid import UUID

from pydantic_core import SchemaValidator, to_jsonable_python

from tenure.kernel.errors import InvalidArgument
from tenure.values.classes import name_of

T = TypeVar("T")

_NAME_MAX = 256
_JSON = (dict, list, str, int, float, bool, type(None))


class Codec(NamedTuple):
    """How the values of one class are recorded, and made again."""

    kind: type
    name: str
    encode: Callable[[Any], Any]
    decode: Callable[..., Any]
    details: Callable[[Any], Any] | None = None
    """What the usual JSON form has no place for. `decode` gets it too, unless it is None."""


def register_type(
    cls: type[T], encode: Callable[[T], Any], decode: Callable[[Any], T], *, name: str | None = None
) -> None:
    """Lets instances of `cls` be recorded, in results and in the attributes of exceptions.

    `encode` gives a value that can be recorded, and `decode` makes an instance of it again. Records
    know the class by `name`, which is its module and name by default. A subclass is not covered.
    """
    if not isinstance(cls, type) or cls in _JSON or not (callable(encode) and callable(decode)):
        raise InvalidArgument(
            "register_type takes a class that JSON does not have, and two functions.",
            "For example: tenure.register_type(Fraction, str, Fraction).",
        )
    name = name_of(cls) if name is None else name
    if not isinstance(name, str) or not 0 < len(name) <= _NAME_MAX:
        raise InvalidArgument(
            f"A type's name must be text of 1 to {_NAME_MAX} characters.", "Pass a str as name=."
        )
    if (taken := BY_NAME.get(name)) and (
        taken in STANDARD.values() or name_of(taken.kind) != name_of(cls)
    ):
        raise InvalidArgument(
            f"The name {name!r} stands for {name_of(taken.kind)} already.", "Pass another name=."
        )
    REGISTERED[cls] = BY_NAME[name] = Codec(cls, name, encode, decode)


def _base64(data: bytes) -> str:
    return urlsafe_b64encode(data).decode()


def _zone(moment: datetime) -> str | None:
    return getattr(moment.tzinfo, "key", None)


def _datetime(text: str, zone: str | None = None) -> datetime:
    moment = datetime.fromisoformat(text)
    if zone is None:
        return moment
    from zoneinfo import ZoneInfo

    there = moment.replace(tzinfo=ZoneInfo(zone))
    return there if there.utcoffset() == moment.utcoffset() else there.replace(fold=1)


_FACTORIES: dict[str | None, type] = {
    kind.__name__: kind
    for kind in (list, dict, set, tuple, int, float, str, bool, Decimal, Counter, deque)
}


def _factory(mapping: defaultdict[Any, Any]) -> str | None:
    return next((k for k, kind in _FACTORIES.items() if kind is mapping.default_factory), None)


def _defaultdict(items: dict[Any, Any], factory: str | None = None) -> defaultdict[Any, Any]:
    return defaultdict(_FACTORIES.get(factory), items)


_ISO = to_jsonable_python

STANDARD = {
    codec.kind: codec
    for codec in (
        Codec(tuple, "tuple", list, tuple),
        Codec(set, "set", list, set),
        Codec(frozenset, "frozenset", list, frozenset),
        Codec(deque, "deque", list, deque, lambda queue: queue.maxlen),
        Codec(OrderedDict, "OrderedDict", dict, OrderedDict),
        Codec(Counter, "Counter", dict, Counter),
        Codec(defaultdict, "defaultdict", dict, _defaultdict, _factory),
        Codec(bytes, "bytes", _base64, urlsafe_b64decode),
        Codec(bytearray, "bytearray", _base64, lambda text: bytearray(urlsafe_b64decode(text))),
        Codec(datetime, "datetime", _ISO, _datetime, _zone),
        Codec(date, "date", _ISO, date.fromisoformat),
        Codec(time, "time", _ISO, time.fromisoformat),
        Codec(timedelta, "timedelta", _ISO, SchemaValidator({"type": "timedelta"}).validate_python),
        Codec(Decimal, "Decimal", str, Decimal),
        Codec(UUID, "UUID", str, UUID),
        Codec(PosixPath, "Path", str, PosixPath),
        Codec(PurePosixPath, "PurePosixPath", str, PurePosixPath),
        Codec(PureWindowsPath, "PureWindowsPath", str, PureWindowsPath),
    )
}
REGISTERED: dict[type, Codec] = {}
BY_NAME = {codec.name: codec for codec in STANDARD.values()}
