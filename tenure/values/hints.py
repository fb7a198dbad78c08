"""Finds a function's return annotation, and the classes that it leads to."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from typing_extensions import Format, get_annotations

from tenure.values.classes import unparametrised
from tenure.values.registry import REGISTERED

_GENERAL = ("builtins", "collections.abc", "typing")
"""Modules of classes that say nothing of which of their subclasses is meant."""


def return_annotation(fn: Callable[..., object]) -> tuple[Any, str]:
    """The annotation as it is written, or None, and the module whose names it uses."""
    while isinstance(fn, partial):
        fn = fn.func
    if isinstance(fn, type):
        return fn, ""
    if not inspect.isroutine(fn) and not hasattr(fn, "__wrapped__"):
        fn = type(fn).__call__
    if hasattr(fn, "__wrapped__"):
        fn = inspect.unwrap(fn, stop=lambda wrapper: _written(wrapper) is not None)
    return _written(fn), getattr(fn, "__module__", "")


def turn_annotation(agent: Callable[..., object]) -> tuple[Any, str]:
    """As `return_annotation`, for the first parameter that is left for the caller to fill."""
    given = 0
    while isinstance(agent, partial):
        given += len(agent.args)
        agent = agent.func
    if not inspect.isroutine(agent) and not hasattr(agent, "__wrapped__"):
        agent, given = type(agent).__call__, given + 1
    given += inspect.ismethod(agent)
    agent = inspect.unwrap(getattr(agent, "__func__", agent))
    if not inspect.isfunction(agent) or given >= agent.__code__.co_argcount:
        return None, ""
    written = get_annotations(agent, format=Format.FORWARDREF)
    return written.get(agent.__code__.co_varnames[given]), agent.__module__


def _written(fn: Callable[..., object]) -> Any:
    """The raw return annotation. From 3.14, `__annotations__` fails on an unimported name."""
    return get_annotations(fn, format=Format.FORWARDREF).get("return")


def resolve(annotation: Any, module: str, **fallbacks: object) -> Any:
    """The type of the result, once it is awaited. It is Any if the annotation cannot be read."""
    names = vars(sys.modules[module]) if module in sys.modules else {}
    holder = SimpleNamespace(__annotations__={"return": annotation})
    try:
        resolved = get_type_hints(
            holder, fallbacks | names if fallbacks else names, include_extras=True
        )["return"]
    except (NameError, AttributeError, SyntaxError, TypeError):
        return Any
    if get_origin(resolved) in (Awaitable, Coroutine):
        resolved = get_args(resolved)[-1]
    return Any if resolved is type(None) else resolved


def classes_in(annotation: Any) -> list[type]:
    """The classes that the annotation names, and those that their fields name in turn."""
    found: list[type] = []
    unvisited = [annotation]
    while unvisited:
        each = unvisited.pop()
        unvisited += get_args(each)
        kind = get_origin(each) or each
        if not isinstance(kind, type) or kind.__module__ in _GENERAL or kind in found:
            continue
        found.append(kind)
        unvisited.append(unparametrised(kind))
        unvisited += [f.annotation for f in getattr(kind, "__pydantic_fields__", {}).values()]
        if dataclasses.is_dataclass(kind):
            unvisited += [field.type for field in dataclasses.fields(kind)]
    return found


def with_decoders(annotation: Any) -> Any:
    """The annotation, with pydantic told how to read each registered type that it names."""
    if isinstance(annotation, type) and (codec := REGISTERED.get(annotation)):
        from pydantic import PlainValidator

        def read(given: object) -> object:
            try:
                return given if isinstance(given, codec.kind) else codec.decode(given)
            except Exception as error:
                raise ValueError(f"its decoder raised {type(error).__name__}") from error

        return Annotated[Any, PlainValidator(read)]
    old, origin = get_args(annotation), get_origin(annotation)
    new = tuple(map(with_decoders, old))
    if all(one is other for one, other in zip(old, new, strict=True)):
        return annotation
    generic: Any = Union if origin is UnionType else origin
    return generic[new]
