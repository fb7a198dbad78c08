"""Records an exception as data, and rebuilds one that the same `except` clause catches."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import PurePath
from types import MemberDescriptorType
from typing import Any, NoReturn
from weakref import WeakValueDictionary

from pydantic_core import PydanticCustomError, ValidationError

from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Json, Payload
from tenure.logs import redact
from tenure.values.data import clean_text, copy_of, to_data

TEXT_MAX = 65_536
_CALLERS = "tenure.actors.scope"
_GROUP_MAX, _GROUP_DEPTH_MAX = 64, 8

_seen: WeakValueDictionary[str, type[BaseException]] = WeakValueDictionary()
"""Settles which class is meant where two have one name, as a function's local classes do."""


def describe(error: BaseException) -> str:
    message = _message(error)
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def trace(error: BaseException) -> str:
    start = error.__traceback__
    while start and start.tb_next and start.tb_frame.f_globals.get("__package__") == _CALLERS:
        start = start.tb_next
    try:
        lines = traceback.format_exception(type(error), error, start)
    except Exception:  # Formatting reads attributes, which an exception's class may get wrong.
        lines = [*traceback.format_tb(start), describe(error)]
    return _text("".join(lines)[-TEXT_MAX:])


def record(error: BaseException, depth: int = 0) -> Payload:
    kind = type(error)
    _seen[_name(kind)] = kind
    attributes = dict(_slots(error)) | vars(error)
    kept = {name: data for name, value in attributes.items() for data in _data(value)}
    saved = {
        "types": [_name(base) for base in kind.__mro__ if issubclass(base, Exception)],
        "message": _message(error),
        "args": [next(_data(arg), None) for arg in error.args],
        "attributes": kept,
        "lost": [name for name in attributes if name not in kept],
        "traceback": trace(error) if depth == 0 else "",
    }
    if isinstance(error, ExceptionGroup) and depth < _GROUP_DEPTH_MAX:
        saved["members"] = [record(each, depth + 1) for each in error.exceptions[:_GROUP_MAX]]
    elif isinstance(error, ValidationError):
        lines = error.errors(include_url=False, include_context=False, include_input=False)
        saved["attributes"] = {"title": error.title, "lines": next(_data(lines), [])}
    return saved


def rebuild(saved: Payload) -> Exception:
    """Falls back on the nearest base class that is loaded. No module is imported for this."""
    for name in saved["types"]:
        if kind := _find(name):
            with suppress(Exception):
                return _instance(kind, saved)
    return Exception(saved["message"])


def _instance(kind: Any, saved: Payload) -> Exception:
    args, attributes = copy_of(saved["args"]), copy_of(saved["attributes"])
    if kind is ValidationError:
        lines: list[Any] = [
            {"type": PydanticCustomError(line["type"], line["msg"]), "loc": tuple(line["loc"])}
            for line in attributes["lines"]
        ]
        return ValidationError.from_exception_data(attributes["title"], lines)
    if "members" in saved:
        args = [args[0], [rebuild(member) for member in saved["members"]]]
    error = _bare(kind, args, attributes)
    if saved["lost"] or (_message(error) != saved["message"] and "members" not in saved):
        recorded = {"_recorded_message": saved["message"], "_lost": saved["lost"]}
        error = _bare(_stand_in(kind), args, attributes | recorded)
    return error


def _slots(error: BaseException) -> Iterator[tuple[str, object]]:
    """Fields that are not in `vars`, such as an OSError's errno and an ImportError's name."""
    for base in type(error).__mro__:
        for name, slot in vars(base).items():
            is_field = isinstance(slot, MemberDescriptorType) and not name.startswith("__")
            if is_field and isinstance(value := getattr(error, name, None), str | int | PurePath):
                yield name, value


def _bare(kind: Any, args: list[Json], attributes: Payload) -> Exception:
    """Skips the class's own `__init__`, whose parameters are often not its `args`."""
    error: Exception = kind.__new__(kind, *args)
    error.args = tuple(args)
    for name, value in attributes.items():
        with suppress(AttributeError):
            object.__setattr__(error, name, value)
    return error


@lru_cache(maxsize=1024)
def _stand_in(kind: type) -> type:
    """For an exception that held more than data, which its own methods may count on."""
    namespace = {
        "__str__": lambda self: self._recorded_message,
        "__getattr__": _no_attribute,
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "_stands_in": True,
    }
    return type(kind.__name__, (kind,), namespace)


def _no_attribute(error: Exception, name: str) -> NoReturn:
    message = f"{type(error).__name__!r} object has no attribute {name!r}"
    if name in vars(error).get("_lost", ()):
        message += (
            ": it is not data, so the exception was recorded without it. Read it inside the step "
            "or effect, and return or raise what the agent needs."
        )
    raise AttributeError(message)


def _find(name: str) -> type[BaseException] | None:
    if name in _seen:
        return _seen[name]
    unvisited: list[type[BaseException]] = [Exception]
    while unvisited:
        kind = unvisited.pop()
        if _name(kind) == name and "_stands_in" not in vars(kind):
            _seen[name] = kind
            return kind
        unvisited += type.__subclasses__(kind)
    return None


def _name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _message(error: BaseException) -> str:
    try:
        return _text(str(error)[:TEXT_MAX])
    except Exception:
        return "(it has no text)"


def _text(text: str) -> str:
    return redact(clean_text(text))


def _data(value: object) -> Iterator[Json]:
    """The value as redacted data, or nothing if it is not data."""
    with suppress(InvalidArgument):
        yield _redacted(to_data([[value]], "It", "rich", TEXT_MAX * 4)[0][0])


def _redacted(data: Json) -> Json:
    if isinstance(data, dict):
        return {key: _redacted(item) for key, item in data.items()}
    if isinstance(data, list):
        return [_redacted(item) for item in data]
    return redact(data) if isinstance(data, str) else data
