"""Data as JSON that keeps its types: a scalar as it is, and all else as `[tag, ...]`."""

from __future__ import annotations

import math
from base64 import b64decode, b64encode
from collections import defaultdict, deque
from collections.abc import Callable, Sized
from datetime import date, datetime, time, timedelta
from enum import Enum
from typing import Any
from weakref import WeakValueDictionary
from zoneinfo import ZoneInfo

from tenure.integrations.changes.shapes import (
    CONTAINERS,
    DEPTH_MAX,
    Kind,
    Shape,
    kind_of,
    kind_of_class,
    shape_of,
)
from tenure.kernel.errors import Conflict, InvalidArgument
from tenure.kernel.events import Json
from tenure.values import classes
from tenure.values.data import SCALARS, NotData

_DATA = (Kind.LEAF, *CONTAINERS)

_classes: WeakValueDictionary[str, type] = WeakValueDictionary()
"""Settles which class is meant where two have one name, as a function's local classes do."""


def encode(
    shape: Shape,
    place_of: Callable[[object], Json],
    identified: Callable[[Shape, Json], Json] = lambda shape, copy: copy,
) -> Json:
    """A snapshot as JSON. A value that is not data is written as the path `place_of` gives.

    `identified` may add to the copy of a container what says which one it is.
    """
    kind, value = shape.kind, shape.value
    if kind is Kind.LEAF:
        return _leaf(value)
    if kind is Kind.UNSURE and isinstance(value, Sized) and not value:
        return encode(shape_of(value), place_of)
    if kind in (Kind.PRIVATE, Kind.FOREIGN, Kind.UNSURE) or shape.is_client:
        if place := place_of(value):
            return ["at", place]
        if kind is Kind.FOREIGN or kind is Kind.UNSURE:
            raise NotData(describe(shape))
        return None
    items = [encode(item, place_of, identified) for item in shape.items.values()]
    if kind is Kind.SEQUENCE:
        maxlen = getattr(value, "maxlen", None)
        return identified(shape, ["sequence", _name(type(value)), items, maxlen])
    pairs = [[encode_key(key), item] for key, item in zip(shape.items, items, strict=True)]
    factory = value.default_factory if isinstance(value, defaultdict) else None
    if factory and not (isinstance(factory, type) and kind_of_class(factory) in _DATA):
        raise NotData("defaultdict that has a function for its default")
    copy = [kind.name.lower(), _name(type(value)), pairs, factory and _name(factory)]
    return identified(shape, copy)


def is_container(data: Json) -> bool:
    return isinstance(data, list) and data[0] not in ("leaf", "enum")


def describe(shape: Shape) -> str:
    name = type(shape.value).__name__
    if shape.kind is Kind.FOREIGN and kind_of(shape.value) in CONTAINERS:
        return f"{name} that is inside itself, or more than {DEPTH_MAX} levels deep"
    return f"{name} that may be a client's secret" if shape.kind is Kind.UNSURE else name


def encode_key(key: object) -> Json:
    shape = shape_of(key)
    if shape.kind is Kind.PRIVATE:
        raise NotData(f"{type(key).__name__} as a key")
    return encode(shape, lambda value: None)


def decode(data: Json, value_at: Callable[[Json], object] = lambda reference: None) -> Any:
    """The value that `encode` wrote. `value_at` resolves a reference to another value."""
    match data:
        case ["at" | "same", *_]:
            return value_at(data)
        case ["leaf", name, form]:
            return _from_leaf(_class(name, Kind.LEAF), form)
        case ["enum", name, value]:
            return _class(name, Kind.LEAF)(decode(value, value_at))
        case ["sequence", name, items, maxlen]:
            cls, items = _class(name, Kind.SEQUENCE), [decode(item, value_at) for item in items]
            if issubclass(cls, tuple):
                return tuple.__new__(cls, items)
            return cls(items, maxlen) if issubclass(cls, deque) else cls(items)
        case [tag, name, pairs, factory]:
            items = {decode(key, value_at): decode(item, value_at) for key, item in pairs}
            cls = _class(name, *(kind for kind in CONTAINERS if kind.name.lower() == tag))
            return _filled(tag, cls, items, factory and _class(factory, *_DATA))
    return data


def _filled(tag: str, cls: Any, items: dict[Any, Any], factory: Any) -> Any:
    """Makes a set, mapping or object without `__init__`, whose parameters may be anything."""
    if tag == "set":
        return cls(items.keys())
    made = cls.__new__(cls)
    for key, item in items.items():
        if tag == "object":
            object.__setattr__(made, key, item)
        else:
            made[key] = item
    if factory:
        made.default_factory = factory
    return made


def _leaf(value: Any) -> Json:
    if type(value) in SCALARS and not (type(value) is float and not math.isfinite(value)):
        return value
    if isinstance(value, Enum):
        return ["enum", _name(type(value)), encode_key(value.value)]
    form: Json = str(value)
    if isinstance(value, bytes):
        form = b64encode(value).decode()
    elif isinstance(value, timedelta):
        form = [value.days, value.seconds, value.microseconds]
    elif isinstance(value, date | time):
        form = [value.isoformat(), getattr(getattr(value, "tzinfo", None), "key", None)]
    return ["leaf", _name(type(value)), form]


def _from_leaf(cls: Any, form: Json) -> Any:
    if issubclass(cls, bytes):
        return cls(b64decode(form))
    if issubclass(cls, timedelta):
        return cls(*form)
    if issubclass(cls, date | time):
        value, zone = cls.fromisoformat(form[0]), form[1]
        return value.astimezone(ZoneInfo(zone)) if zone and isinstance(value, datetime) else value
    return cls(form)


def _name(cls: type) -> str:
    _classes[name := classes.name_of(cls)] = cls
    return name


def _class(name: str, *kinds: Kind) -> Any:
    """The loaded class of this name, which must be one of data: a person can give a result."""
    if not (cls := _classes.get(name) or classes.find(name, [object])):
        module, _, path = name.partition(":")
        raise Conflict(
            f"The record holds a {path}, and {module} has no such class now.",
            "Define or import that class when the program starts.",
        )
    _classes[name] = cls
    if kind_of_class(cls) not in kinds:
        raise InvalidArgument(f"{name} is not a class of data.", "Give a plain JSON value.")
    return cls
