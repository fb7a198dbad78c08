"""Records an exception as data, and rebuilds one that the same `except` clause catches."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from pathlib import PurePath
from types import MemberDescriptorType, TracebackType
from typing import Any
from weakref import WeakValueDictionary

from pydantic_core import PydanticCustomError, ValidationError, to_json

from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Json, Payload
from tenure.values import http, tagged
from tenure.values.classes import descendants, in_module, name_of, siblings_of, successor
from tenure.values.credentials import mask, public_headers
from tenure.values.data import NotData, clean_text, copy_of
from tenure.values.registry import Codec

TEXT_MAX = 65_536
ATTRIBUTE_TEXT_MAX = 262_144
BYTES_MAX = 4 * 1024 * 1024
"""For the arguments and attributes of an exception, and of all those that it holds."""
_COUNT_MAX, _GROUP_MAX, _DEPTH_MAX, _NOTES_MAX = 128, 64, 8, 32
_NOTE_MAX, _TRACE_LINES_MAX = 2048, 2000
_CALLERS = "tenure.turn."
_CUT = "\n[...]\n"

_seen: WeakValueDictionary[str, type[BaseException]] = WeakValueDictionary()
"""The recorded classes that their modules do not list, such as a function's local ones."""


def describe(error: BaseException) -> str:
    message = _message(error, _masker(error))
    if isinstance(error, BaseExceptionGroup):
        message += f" [{'; '.join(map(describe, error.exceptions[:3]))[:TEXT_MAX]}]"
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def trace(error: BaseException) -> str:
    """The traceback as text. For a rebuilt exception, it starts with the one on record."""
    start = error.__traceback__
    while start and start.tb_next and _is_caller(start):
        start = start.tb_next
    try:
        whole = traceback.TracebackException(type(error), error, start, compact=True)
        lines = list(islice(whole.format(), _TRACE_LINES_MAX))
    except Exception:  # Formatting reads attributes, which an exception's class may get wrong.
        lines = [*traceback.format_tb(start), describe(error)]
    for each in _related(error):
        if recorded := vars(each).get("__recorded_traceback__"):
            lines[:0] = [recorded, "\nThe exception above was recorded, and raised again:\n\n"]
    return _masker(error)("".join(lines)[-2 * TEXT_MAX :])[-TEXT_MAX:]


def record(error: BaseException) -> Payload:
    return _Recorder(error).record(error) | {"traceback": trace(error)}


def rebuild(saved: Payload) -> Exception:
    """The recorded exception, as its nearest class that is loaded. Nothing is imported."""
    error = Exception(saved["message"])
    for at in range(len(saved["types"])):
        if kind := _find(saved["types"][at:], None if at else saved.get("siblings")):
            with suppress(Exception):
                error = _instance(kind, saved)
                break
    # A frozen dataclass refuses plain assignment.
    if "cause" in saved:
        object.__setattr__(error, "__cause__", rebuild(saved["cause"]))
    if "notes" in saved:
        vars(error)["__notes__"] = list(saved["notes"])
    if saved.get("traceback"):
        vars(error)["__recorded_traceback__"] = saved["traceback"]
    return error


class _Recorder:
    """Records one exception, with its cause, its members and those that its attributes hold."""

    def __init__(self, error: BaseException) -> None:
        self._mask = _masker(error)
        self._codecs = _codecs(self._held)
        self._room, self._count = BYTES_MAX, 0
        self._above: list[BaseException] = []

    def record(self, error: BaseException) -> Payload:
        self._count += 1
        self._above.append(error)
        try:
            saved = self._own(error if isinstance(error, Exception) else _ordinary(error))
            if isinstance(error, ExceptionGroup):
                members = error.exceptions[:_GROUP_MAX]
                if kept := [self.record(each) for each in members if self._has_room_for(each)]:
                    saved["members"] = kept
            if error.__cause__ is not None and self._has_room_for(error.__cause__):
                saved["cause"] = self.record(error.__cause__)
        finally:
            self._above.pop()
        if isinstance(notes := vars(error).get("__notes__"), list):
            texts = [note for note in notes[:_NOTES_MAX] if isinstance(note, str)]
            saved["notes"] = [self._text(note, _NOTE_MAX) for note in texts]
        return saved

    def _own(self, error: Exception) -> Payload:
        kind = vars(type(error)).get("_stands_for", type(error))
        if not (is_listed := in_module(name_of(kind)) is kind):
            _seen[name_of(kind)] = kind
        attributes = _attributes(error)
        kept = {name: data for name, value in attributes.items() if (data := self._data(value))}
        args = [self._data(arg) or {"value": None, "types": []} for arg in _args(error)]
        saved = {
            "types": [name_of(base) for base in kind.__mro__ if issubclass(base, Exception)],
            "message": _message(error, self._mask),
            "args": [arg["value"] for arg in args],
            "attributes": {name: data["value"] for name, data in kept.items()},
            "lost": [*vars(error).get("__lost__", ()), *(n for n in attributes if n not in kept)],
        }
        if is_listed and kind.__module__ != "builtins":
            saved["siblings"] = siblings_of(kind)
        parts = {str(at): arg for at, arg in enumerate(args)} | kept
        if tags := {name: data["types"] for name, data in parts.items() if data["types"]}:
            saved["tags"] = tags
        return saved

    def _data(self, value: object) -> Payload | None:
        """The value with its types and less its credentials, if it is data and there is room."""
        room = self._room
        try:
            data = tagged.encode(value, "It", (), self._codecs, self._text, room)
        except Exception:  # Whatever an attribute does, the exception must be recorded.
            return None
        self._room = room - len(to_json(data))
        return data

    def _held(self, error: BaseException) -> Payload:
        if not self._has_room_for(error):
            raise NotData("it holds too many exceptions")
        return self.record(error)

    def _has_room_for(self, error: BaseException) -> bool:
        is_new = all(error is not each for each in self._above)
        return is_new and len(self._above) <= _DEPTH_MAX and self._count < _COUNT_MAX

    def _text(self, text: str, limit: int = ATTRIBUTE_TEXT_MAX) -> str:
        """Masks text. Long text keeps its start and its end, where the reason often is."""
        if len(text) <= limit:
            return self._mask(text)
        half = (limit - len(_CUT)) // 2
        return self._mask(text[:limit])[:half] + _CUT + self._mask(text[-limit:])[-half:]


def _codecs(record_held: Callable[[BaseException], Payload] = record) -> list[Codec]:
    """The codecs for attributes. Bytes become text, in which credentials can be masked."""
    return [
        Codec(bytes, "latin-1", lambda data: data.decode("latin-1"), lambda t: t.encode("latin-1")),
        Codec(BaseException, "exception", record_held, rebuild),
        *http.codecs(),
    ]


def _ordinary(error: BaseException) -> Exception:
    """Stands for a SystemExit or the like, so that `except Exception` handles its failed call."""
    members = error.exceptions[:_GROUP_MAX] if isinstance(error, BaseExceptionGroup) else ()
    return RuntimeError("; ".join(map(describe, (error, *members))))


def _args(error: Exception) -> Sequence[object]:
    """The exception's `args`, less a group's members, which are recorded apart."""
    return [error.message] if isinstance(error, ExceptionGroup) else error.args


def _attributes(error: Exception) -> dict[str, object]:
    if isinstance(error, ValidationError):
        lines = error.errors(include_url=False, include_context=False, include_input=False)
        return {"title": error.title, "lines": lines}
    held = dict(_slots(error)) | vars(error)
    if http.is_urllib_error(error):
        held = {k: v for k, v in held.items() if k not in ("file", "_closer") and not callable(v)}
    for name, value in held.items():
        if name.endswith(("headers", "hdrs")) and isinstance(value, dict):
            public = {key for key, _ in public_headers(value)}
            held[name] = {key: item for key, item in value.items() if key in public}
    return {k: v for k, v in held.items() if not (k.startswith("__") and k.endswith("__"))}


def _slots(error: BaseException) -> Iterator[tuple[str, object]]:
    """Fields that are not in `vars`, such as an OSError's errno and an ImportError's name."""
    for base in type(error).__mro__:
        for name, slot in vars(base).items():
            if isinstance(slot, MemberDescriptorType) and not name.startswith("__"):
                value = getattr(error, name, None)
                is_own = base.__module__ != "builtins" and value is not None
                if is_own or isinstance(value, str | bytes | int | PurePath):
                    yield name, value


def _instance(kind: Any, saved: Payload) -> Exception:
    read = partial(_read, saved.get("tags", {}))
    args = [read(str(at), data) for at, data in enumerate(saved["args"])]
    attributes = {name: read(name, data) for name, data in saved["attributes"].items()}
    if kind is ValidationError:
        lines: list[Any] = [
            {"type": PydanticCustomError(line["type"], line["msg"]), "loc": tuple(line["loc"])}
            for line in attributes.get("lines", ())
        ]
        return ValidationError.from_exception_data(attributes["title"], lines)
    if "members" in saved:
        args = [args[0], [rebuild(member) for member in saved["members"]]]
    error = _bare(kind, args, attributes)
    is_changed = _message(error, mask) != saved["message"] and "members" not in saved
    if saved["lost"] or is_changed:
        recorded = {"__recorded_message__": saved["message"], "__lost__": saved["lost"]}
        error = _bare(_stand_in(kind), args, attributes | recorded)
    return error


def _read(tags: Mapping[str, Json], name: str, data: Json) -> Any:
    """An argument or an attribute. It stays plain JSON if its class is not loaded."""
    if name in tags:
        with suppress(InvalidArgument):
            return tagged.decode({"value": data, "types": tags[name]}, "It", (), _codecs())
    return copy_of(data)


def _bare(kind: Any, args: list[Any], attributes: Payload) -> Exception:
    """An instance made without its `__init__`, whose parameters are often not its `args`."""
    error: Exception = kind.__new__(kind, *args)
    for name, value in ({"args": tuple(args)} | attributes).items():
        with suppress(AttributeError):
            object.__setattr__(error, name, value)
    if http.is_urllib_error(error):
        http.reopen(error)
    return error


@lru_cache(maxsize=1024)
def _stand_in(kind: type) -> type:
    """A subclass that gives the recorded message, and explains each attribute that was lost."""

    def missing(error: Exception, name: str) -> object:
        message = f"{type(error).__name__!r} object has no attribute {name!r}"
        if name in vars(error).get("__lost__", ()):
            message += (
                ": it is not data, or too large, so the exception was recorded without it. Read it "
                "inside the step or effect, or give its class to tenure.register_type."
            )
        elif hasattr(kind, "__getattr__"):
            return kind.__getattr__(error, name)
        raise AttributeError(message)

    namespace = {
        "__str__": lambda self: self.__recorded_message__,
        "__getattr__": missing,
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "_stands_for": kind,
    }
    return type(kind.__name__, (kind,), namespace)


def _find(lineage: Sequence[str], siblings: Sequence[str] | None) -> type | None:
    """The class that `lineage` names first, before its bases, also if it was moved or renamed."""
    name = lineage[0]
    listed = in_module(name)
    listed = listed if listed and issubclass(listed, Exception) else None
    if siblings is not None:  # Its module had it, so any other class of its name is outdated.
        listed = listed or successor(lineage, siblings)
    elif name in _seen:
        return _seen[name]
    if listed:
        return listed
    for kind in descendants([Exception]):
        if name_of(kind) == name and "_stands_for" not in vars(kind):
            _seen[name] = kind
            return kind
    return successor(lineage, None) if siblings is None else None


def _is_caller(entry: TracebackType) -> bool:
    return f"{entry.tb_frame.f_globals.get('__package__')}.".startswith(_CALLERS)


def _related(error: BaseException) -> list[BaseException]:
    """The exception with its causes, contexts and members, the nearest first."""
    found = [error]
    for each in islice(found, _COUNT_MAX):
        members = each.exceptions[:_GROUP_MAX] if isinstance(each, BaseExceptionGroup) else ()
        for other in (each.__cause__, each.__context__, *members):
            if other is not None and all(other is not known for known in found):
                found.append(other)
        del found[_COUNT_MAX:]
    return found


def _masker(error: BaseException) -> Callable[[str], str]:
    """A function that masks credentials in text, with those that the failed request carried."""
    secrets = [secret for each in _related(error) for secret in http.secrets_of(each)]
    return lambda text: mask(clean_text(text), secrets)


def _message(error: BaseException, masked: Callable[[str], str]) -> str:
    try:
        return masked(str(error)[: 2 * TEXT_MAX])[:TEXT_MAX]
    except Exception:
        return "(it has no text)"
