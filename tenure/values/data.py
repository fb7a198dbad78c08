"""Turns values into JSON that Tenure can always read back, or refuses them."""

from __future__ import annotations

import dataclasses
import math
import sys
from base64 import urlsafe_b64encode
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeGuard
from uuid import UUID

from pydantic_core import PydanticSerializationError, from_json, to_json, to_jsonable_python

from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Json
from tenure.values.registry import REGISTERED, Codec

if TYPE_CHECKING:
    from pydantic import BaseModel

DEPTH_MAX = 128
BYTES_MAX = 32 * 1024 * 1024
ARGUMENTS_BYTES_MAX = 128 * 1024 * 1024
SCALARS: frozenset[type] = frozenset({str, int, float, bool, type(None)})
_INT_BITS_MAX = 13_000
_SMALL_TEXT = 2048

Path: TypeAlias = tuple[str | int, ...]

_Mode: TypeAlias = Literal["plain", "json", "rich", "typed", "identity"]
"""How much besides plain JSON is taken.

`plain` adds nothing. `json` adds tuples, models and dataclasses. `rich` adds registered types and
what has an evident JSON form, such as dates and sets. `typed` adds bytes, which need a type to come
back as bytes. `identity` takes anything, and stands None in for what is not data.
"""

_LEAVES = (date, time, timedelta, Decimal, UUID, PurePath)


class StandIn:
    """A subclass of dict, list, int or float that is recorded as if it were the plain one."""

    __slots__ = ()

    def as_plain(self: Any) -> object:
        return next(kind for kind in (dict, list, int, float) if isinstance(self, kind))(self)


class NotData(Exception):
    """A value cannot be stored. The text is a fragment, from which the catcher makes an error."""


class _TooLarge(Exception):
    """A value is over the size limit. It is raised early, before the JSON is written."""


class _Room:
    """The size budget left for a value. A part counts each time that it is held, as in JSON."""

    __slots__ = ("text", "values")

    def __init__(self, values: int, text: int) -> None:
        self.values, self.text = values, text

    def take(self, size: int) -> None:
        self.text -= size
        if self.text < 0:
            raise _TooLarge


def to_data(
    value: object, what: str, mode: _Mode = "json", limit: int = BYTES_MAX, depth: int = 0
) -> Json:
    """A copy of `value` as JSON. `what` names it in the error, and it stands `depth` deep."""
    if _is_small(value):
        return value
    try:
        data = _walk(value, mode, max(0, DEPTH_MAX - depth), _Room(limit, limit))
        if not (type(data) is str and len(data) * 6 < limit) and len(to_json(data)) > limit:
            raise _TooLarge
    except NotData as cause:
        raise InvalidArgument(
            f"{what} cannot be stored: {cause}.",
            "Use JSON values, pydantic models or dataclasses, and keep large data outside.",
        ) from None
    except _TooLarge:
        raise too_large(what, limit) from None
    return data


def too_large(what: str, limit: int) -> InvalidArgument:
    return InvalidArgument(
        f"{what} is larger than the limit of {limit:,} bytes.",
        "Keep large data outside, and pass a reference to it.",
    )


def walk(value: object, mode: _Mode) -> Json:
    """Like `to_data` for a part of a larger value. It raises NotData, and writes no JSON."""
    try:
        return _walk(value, mode, DEPTH_MAX, _Room(BYTES_MAX, BYTES_MAX))
    except _TooLarge:
        raise NotData(f"it is larger than the limit of {BYTES_MAX:,} bytes") from None


def identity_of(value: object) -> Json:
    """The data in a call's arguments, leaving out clients, secrets and the like."""
    if type(value) is list and all(map(_is_small, value)):
        return value[:]
    try:
        return _walk(value, "identity", DEPTH_MAX, _Room(BYTES_MAX, ARGUMENTS_BYTES_MAX))
    except _TooLarge:
        raise too_large("The data in a call's arguments", ARGUMENTS_BYTES_MAX) from None


def copy_of(data: Json) -> Json:
    """A copy that its receiver may change without touching the record."""
    return from_json(to_json(data)) if isinstance(data, (dict, list)) else data


def parts_of(data: Json, path: Path = ()) -> Iterator[tuple[Path, Json]]:
    """The value and every value in it, each with the keys and indexes that lead to it."""
    yield path, data
    if isinstance(data, dict | list):
        for step, part in data.items() if isinstance(data, dict) else enumerate(data):
            yield from parts_of(part, (*path, step))


def clean_text(text: str) -> str:
    """Replaces each lone surrogate with U+FFFD."""
    if type(text) is not str:
        text = str.__str__(text)
    if text.isascii():
        return text
    cleaned = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text if cleaned == text else cleaned  # Text that is held many times stays shared.


def append_text(chunks: list[str], text: str) -> None:
    """Adds to a list of text chunks. Small ones merge, since each costs fifty bytes."""
    if chunks and len(chunks[-1]) < _SMALL_TEXT:
        chunks[-1] += text
    else:
        chunks.append(text)


def is_model(value: object) -> TypeGuard[BaseModel]:
    """Whether it is a pydantic model. This does not import pydantic, which is slow to load."""
    return isinstance(value, getattr(sys.modules.get("pydantic.main"), "BaseModel", ()))


def in_order(items: Iterable[object]) -> list[object]:
    """A set's items, in an order that is the same in every process."""
    items = list(items)
    keys = list(map(to_json, walk(items, "identity")))
    return [items[at] for at in sorted(range(len(items)), key=keys.__getitem__)]


def encoded_by(codec: Codec, value: object) -> object:
    """What a codec makes of a value. Its error's text is left out, as it may quote a secret."""
    try:
        simpler = codec.encode(value)
    except NotData:
        raise
    except Exception as error:
        raise NotData(f"the encoder of {codec.name} raised {type(error).__name__}") from error
    if type(simpler) is type(value):
        raise NotData(f"the encoder of {codec.name} gave a {type(value).__name__} again")
    return simpler


def _is_small(value: object) -> bool:
    """Whether it is a short scalar, which is JSON as it stands and needs no walk."""
    if type(value) is str:
        return len(value) <= _SMALL_TEXT and value.isascii()
    if type(value) is int:
        return value.bit_length() <= 64
    return value is None or type(value) is bool


def _walk(value: Any, mode: _Mode, depth: int, room: _Room, above: tuple[int, ...] = ()) -> Json:
    kind = type(value)
    room.values -= 2
    if kind is str:
        room.text -= len(value)
        if room.text < 0:
            raise _TooLarge
        return clean_text(value)
    if value is None or kind is bool:
        return value
    if kind is int and (bits := value.bit_length()) <= _INT_BITS_MAX:
        if bits > 64:
            room.take(bits // 4)
        return value
    if kind is float and math.isfinite(value):
        return value
    try:
        if room.values < 0:
            raise NotData("it has too many values")
        if id(value) in above:
            raise NotData("it contains itself")
        if not depth:
            raise NotData(f"it is nested more than {DEPTH_MAX} deep")
        inside = (*above, id(value))
        if mode == "json" and hasattr(kind, "__dataclass_fields__"):
            mode = "rich"  # Like a model, it may hold dates and the like.
        value = value if kind is dict or kind is list else _plainer(value, mode)
        if type(value) is dict:
            data = {
                _key(key, mode): _walk(item, mode, depth - 1, room, inside)
                for key, item in value.items()
            }
            if len(data) < len(value):
                raise NotData("two of its keys are the same as text")
            room.take(sum(map(len, data)))
            return data
        if type(value) is list:
            return [_walk(item, mode, depth - 1, room, inside) for item in value]
        return _walk(value, mode, depth, room, inside)
    except NotData:
        if mode == "identity":
            return None
        raise


def _plainer(value: Any, mode: _Mode) -> object:
    """One step closer to JSON."""
    if isinstance(value, StandIn):
        return value.as_plain()
    if mode == "plain":
        raise NotData("it is not plain JSON")
    if mode in ("rich", "typed") and (codec := REGISTERED.get(type(value))):
        return encoded_by(codec, value)
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, str):
        return clean_text(value)
    if isinstance(value, int | float):
        return _number(value, mode)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple | deque):
        return list(value)
    if is_model(value):
        return dict(value) if mode == "identity" else _model(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    if mode != "json":
        if isinstance(value, _LEAVES):
            return to_jsonable_python(value)
        if isinstance(value, set | frozenset):
            return in_order(value)
        if isinstance(value, bytes | bytearray):
            if mode == "rich":
                raise NotData("it holds bytes, which need a return annotation to be read back")
            return urlsafe_b64encode(value).decode()
    raise NotData(f"JSON cannot hold a {type(value).__name__}")


def _number(value: float, mode: _Mode) -> object:
    if isinstance(value, int):
        if value.bit_length() > _INT_BITS_MAX:
            raise NotData(f"it holds an integer of more than {_INT_BITS_MAX} bits")
        return int(value)
    if math.isfinite(value):
        return float(value)
    if mode == "identity":
        return repr(value)
    raise NotData(f"JSON cannot hold {value!r}, as it has no NaN or infinity")


def _model(model: BaseModel) -> object:
    try:
        dumped = model.model_dump(round_trip=True, warnings=False)
        _check_dump(dumped, _Room(BYTES_MAX, ARGUMENTS_BYTES_MAX))
        return model.model_dump(mode="json", round_trip=True, by_alias=False, warnings=False)
    except (PydanticSerializationError, ValueError) as cause:
        raise NotData(f"its {type(model).__name__} has no JSON form ({cause})") from None


def _check_dump(value: object, room: _Room) -> None:
    """Refuses NaN and secrets. pydantic writes them as null and stars, which loses them."""
    if isinstance(value, str | bytes):
        room.take(len(value))  # Its JSON form would hold a copy of each.
    elif isinstance(value, float):
        _number(value, "json")
    elif isinstance(value, dict | list | tuple | set | frozenset):
        for item in value.values() if isinstance(value, dict) else value:
            _check_dump(item, room)
    elif hasattr(value, "get_secret_value"):
        raise NotData("it holds a secret, and secrets are never recorded")


def _key(key: object, mode: _Mode) -> str:
    if type(key) is str or (isinstance(key, str) and mode != "plain"):
        return clean_text(key)
    if mode == "identity":
        return to_json(identity_of(key)).decode()
    if mode in ("rich", "typed") and isinstance(key, (int, float, Enum, *_LEAVES)):
        return str(next(iter(to_jsonable_python({key: None}))))
    raise NotData(f"it has the key {key!r}, and JSON's keys are strings")
