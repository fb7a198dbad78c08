"""Takes models and dataclasses apart, puts them together, and compares values part by part."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from tenure.kernel.events import Payload
from tenure.values.classes import unparametrised
from tenure.values.data import SCALARS, NotData, clean_text, encoded_by, is_model
from tenure.values.registry import REGISTERED, STANDARD


class _Absent:
    """Marks a missing value. It is a class of its own, so `is_same` takes nothing for it."""


ABSENT: Any = _Absent()


def has_fields(value: object) -> bool:
    return is_model(value) or (dataclasses.is_dataclass(value) and not isinstance(value, type))


def fields_of(value: Any) -> dict[str, Any]:
    """The fields of a model or a dataclass, with a model's extra ones."""
    if is_model(value):
        declared = type(value).model_fields
        return {k: v for k, v in vars(value).items() if k in declared} | (value.model_extra or {})
    names = (field.name for field in dataclasses.fields(value))
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def attributes_of(value: Any) -> dict[str, Any]:
    """What a model or a dataclass holds besides its fields, other than cached properties."""
    kind, fields = type(value), fields_of(value)
    held = getattr(value, "__dict__", {}) | (getattr(value, "__pydantic_private__", None) or {})
    return {
        name: item
        for name, item in held.items()
        if name not in fields
        and not name.startswith("__")
        and not any(isinstance(vars(base).get(name), cached_property) for base in kind.__mro__)
    }


def assemble(kind: Any, fields: Payload, attributes: Payload) -> Any:
    """An instance with just these values. Validators do not run, as they ran the first time."""
    if dataclasses.is_dataclass(kind):
        made = object.__new__(kind)  # type: ignore[arg-type]
        for name, item in (_defaults(kind, fields) | fields | attributes).items():
            object.__setattr__(made, name, item)
        return made
    from pydantic import BaseModel

    # BaseModel's own, since the model clients replace it with one that converts the fields.
    model = vars(BaseModel)["model_construct"].__func__(kind, **fields)
    vars(model).update({name: fields[name] for name in kind.model_fields if name in fields})
    for name, item in attributes.items():
        is_private = name in kind.__private_attributes__
        (model.__pydantic_private__ if is_private else vars(model))[name] = item
    return model


def _defaults(kind: Any, fields: Payload) -> Payload:
    """Values from the default factories of fields that the class gained since the record."""
    return {
        field.name: field.default_factory()
        for field in dataclasses.fields(kind)
        if field.name not in fields and field.default_factory is not dataclasses.MISSING
    }


def is_same(one: Any, other: Any, above: tuple[int, ...] = ()) -> bool:
    """Whether two values are equal, and of the same classes all the way down.

    Two objects that cannot be compared, such as locks, are the same if their class is.
    """
    kind: Any = type(one)
    if kind is not type(other) and unparametrised(kind) is not unparametrised(type(other)):
        return False
    if kind in SCALARS:
        return bool(one == other or (kind is str and clean_text(one) == other))
    if id(one) in above:
        return True
    inside = (*above, id(one))
    if isinstance(one, set | frozenset):
        twins = {item: item for item in other}
        return len(one) == len(twins) and all(
            is_same(item, twins.get(item, ABSENT), inside) for item in one
        )
    if codec := REGISTERED.get(kind) or STANDARD.get(kind):
        try:
            simpler = encoded_by(codec, one), encoded_by(codec, other)
        except NotData:
            return False
        details = codec.details or type
        return details(one) == details(other) and is_same(*simpler, inside)
    if has_fields(one):
        one, other = (fields_of(each) | attributes_of(each) for each in (one, other))
    if isinstance(one, Mapping):
        has_text_keys = {*map(type, one), *map(type, other)} <= {str} and len(one) == len(other)
        return (has_text_keys or is_same(set(one), set(other), inside)) and all(
            is_same(item, other.get(key, ABSENT), inside) for key, item in one.items()
        )
    if isinstance(one, list | tuple):
        pairs = zip(one, other, strict=True)
        return len(one) == len(other) and all(is_same(*pair, inside) for pair in pairs)
    return kind.__eq__ is object.__eq__ or (one == other) is not False


def unset_fields(value: object) -> dict[str, list[str]]:
    """The fields that were left at their defaults, by the path of each model in the value.

    JSON does not show this, and `model_dump(exclude_unset=True)` depends on it.
    """
    return {
        path: unset
        for path, model in _models(value)
        if (unset := sorted(type(model).model_fields.keys() - model.model_fields_set))
    }


def mark_unset(value: object, unset: Mapping[str, list[str]]) -> None:
    for path, model in _models(value):
        model.model_fields_set.difference_update(unset.get(path, ()))


def _models(value: Any, path: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    if id(value) in above or type(value) in REGISTERED:
        return
    if is_model(value):
        yield path, value
    parts = fields_of(value) if has_fields(value) else value
    if isinstance(parts, Mapping | list | tuple | deque):
        steps = parts.items() if isinstance(parts, Mapping) else enumerate(parts)
        for at, (step, part) in enumerate(steps):
            if type(part) not in SCALARS:
                name = clean_text(step) if isinstance(step, str) else at
                yield from _models(part, f"{path}/{name}", (*above, id(value)))
