"""Finds the record of a call whose models have gained fields since it was made.

A call's id covers all of its data, so a new field changes the id. While that field is at its
default, the call is still the same one. Ids are digests, so the fields are found by trying.
"""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, combinations, islice
from typing import Any, TypeAlias

from pydantic_core import to_json

from tenure.kernel.events import Json
from tenure.values.data import is_model

TRIES_MAX = 4096
_BYTES_TRIED_MAX = 64 * 1024 * 1024

_Field: TypeAlias = tuple[type, str]
_Places: TypeAlias = dict[_Field, list[dict[str, Json]]]
"""For each field, the objects in the data that have it at its default."""


def as_recorded(value: object, data: Json, is_on_record: Callable[[Json], bool]) -> Json | None:
    """`data`, the JSON of `value`, less the fewest such fields that make it a recorded call's."""
    places: _Places = {}
    _find_defaults(value, data, places)
    if not places:
        return None
    tries = max(2, min(TRIES_MAX, _BYTES_TRIED_MAX // len(to_json(data))))
    fewest_first = (combinations(places, count) for count in range(1, len(places)))
    for fields in chain(islice(chain.from_iterable(fewest_first), tries), [tuple(places)]):
        left_out = {(id(holder), name) for kind, name in fields for holder in places[kind, name]}
        if is_on_record(older := _without(data, left_out)):
            return older
    return None


def _find_defaults(value: Any, data: Json, places: _Places) -> None:
    """Goes through a value and its JSON side by side. The JSON is finite, so this ends."""
    if isinstance(data, list) and isinstance(value, list | tuple | deque):
        for part, its_data in zip(value, data, strict=False):
            _find_defaults(part, its_data, places)
    elif isinstance(data, dict) and isinstance(value, Mapping) and len(value) == len(data):
        _find_defaults([*value.values()], [*data.values()], places)
    elif isinstance(data, dict):
        for name, is_default in _fields(value):
            if name in data:
                if is_default:
                    places.setdefault((type(value), name), []).append(data)
                _find_defaults(getattr(value, name, None), data[name], places)


def _fields(value: Any) -> Iterator[tuple[str, bool]]:
    """Last first, since that is where fields are added. Each says if it is at its default."""
    if is_model(value):
        for name, about in reversed(type(value).model_fields.items()):
            is_unset = name not in value.model_fields_set
            yield name, is_unset or _is_same(getattr(value, name, None), about.default)
    elif dataclasses.is_dataclass(value):
        for field in reversed(dataclasses.fields(value)):
            factory: Any = field.default_factory
            default = factory() if factory in (list, dict, set, tuple) else field.default
            yield field.name, _is_same(getattr(value, field.name, None), default)


def _is_same(value: object, default: object) -> bool:
    return type(value) is type(default) and (value == default) is True


def _without(data: Json, left_out: set[tuple[int, str]]) -> Json:
    if isinstance(data, dict):
        return {k: _without(v, left_out) for k, v in data.items() if (id(data), k) not in left_out}
    return [_without(part, left_out) for part in data] if isinstance(data, list) else data
