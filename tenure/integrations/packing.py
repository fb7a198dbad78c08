"""A value as JSON that gives it back with its types. Plain JSON stays as it is."""

from __future__ import annotations

import math
from typing import Any, NoReturn

from tenure.integrations.changes.encoding import decode, encode
from tenure.integrations.changes.shapes import shape_of
from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Json
from tenure.values.data import DEPTH_MAX, SCALARS, NotData

_TYPED = "$typed"


def pack(value: Any, what: str = "The value", depth: int = 0) -> Json:
    """The value as JSON. Raises `InvalidArgument` for a client, a secret or other non-data."""
    kind = type(value)
    if kind in SCALARS and (kind is not float or math.isfinite(value)):
        return value
    if kind is list and depth < DEPTH_MAX:
        return [pack(item, what, depth + 1) for item in value]
    if kind is dict and depth < DEPTH_MAX and all(type(k) is str and k != _TYPED for k in value):
        return {key: pack(item, what, depth + 1) for key, item in value.items()}
    try:
        return {_TYPED: encode(shape_of([value]).items[0], _refuse)}
    except NotData as cause:
        raise InvalidArgument(
            f"{what} cannot be recorded: it holds a {cause}.",
            "Use JSON values, dates, bytes, sets, dataclasses and models.",
        ) from None


def unpack(data: Json) -> Any:
    if isinstance(data, list):
        return list(map(unpack, data))
    if not isinstance(data, dict):
        return data
    if _TYPED in data:
        return decode(data[_TYPED])
    return {key: unpack(item) for key, item in data.items()}


def _refuse(value: object) -> NoReturn:
    raise NotData(type(value).__name__)
