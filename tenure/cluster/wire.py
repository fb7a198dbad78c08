"""Commands, answers and events as JSON, on their way between hosts.

All goes by field name, so that hosts of two releases can work together in a rolling deploy. A field
that has its default is not sent, and one that is missing gets its default. A field that the
recipient does not know is ignored, except in a caller's command: that is refused, since to carry
it out without the field would be to do what the caller did not ask for.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Annotated, Any, TypeVar

from msgspec import Meta, ValidationError, convert

from tenure.actors.registry import Ask, InDoubt, in_doubt
from tenure.kernel import commands as c
from tenure.kernel.command_table import TABLE
from tenure.kernel.errors import ERROR_BY_CODE, InternalError, TenureError, UnsupportedCapability
from tenure.kernel.events import Event, Json, Origin, SessionKey
from tenure.supervision.actor import Node

T = TypeVar("T")

_FROM_CALLERS = [kind for kind, spec in TABLE.items() if spec.rule]
FORWARDED: dict[str, type] = {
    kind.__name__: kind for kind in (*_FROM_CALLERS, c.EffectEnded, c.OutboxMessage, c.Wake)
}
"""The commands that follow a session to its owner. The others mean nothing on another host."""

_Ticket = tuple[int, SessionKey, int, bool, str, list[str]]
_Starts = tuple[Annotated[int, Meta(ge=-(2**31), le=2**31)], Annotated[int, Meta(le=1_000_000)]]
_ABOUT_LIMITS: dict[str, Any] = {
    "report": tuple[str, int, list[_Ticket], list[_Starts], float],
    "ask": tuple[str, int, SessionKey, int, bool],
    "lend": tuple[str, int, str],
    "grant": tuple[str, int, int, bool],
    "start": tuple[str, int],
    "end": tuple[str, int],
    "hold": tuple[str, float],
}

_UPGRADE = "The hosts run different releases. Try again when all of them have been upgraded."


class Moved(Exception):
    """The session is not this host's. Whoever sent the call must look for its owner again."""

    def __init__(self, taken: bool) -> None:
        self.taken = taken
        """The call may have taken effect here first."""


def pack_ask(ask: Ask, *, resent: bool) -> Json:
    return {
        "command": type(ask.command).__name__,
        "fields": _pack(ask.command),
        "origin": _pack(ask.origin),
        "resent": ask.resent or resent,
    }


def unpack_ask(packed: Json) -> Ask:
    """Raises `UnsupportedCapability` for a command that this host cannot carry out as it is."""
    if (kind := FORWARDED.get(packed["command"])) is None:
        raise UnsupportedCapability(
            f"The session's host has no command {packed['command']!r}.", _UPGRADE
        )
    command, origin = _unpack(kind, packed["fields"]), _unpack(Origin, packed["origin"])
    return Ask(command, origin, packed["resent"], forwarded=True)


def pack_answer(value: object, error: BaseException | None) -> Json:
    if isinstance(error, Moved):
        return {"moved": error.taken}
    if error:
        error = error if isinstance(error, TenureError) else InternalError(repr(error))
        kind = "in doubt" if isinstance(error, InDoubt) else error.code
        return {"error": [kind, error.message, error.suggestion]}
    return {"value": value}


def unpack_answer(packed: Json, command: c.Command) -> tuple[Any, BaseException | None]:
    """The value has the type that the command's row gives."""
    if "moved" in packed:
        return None, Moved(packed["moved"])
    if "error" in packed:
        kind, message, suggestion = packed["error"]
        return None, ERROR_BY_CODE.get(kind, InDoubt)(message, suggestion)
    value, spec = packed["value"], TABLE.get(type(command))
    try:
        return convert(value, spec.returns) if spec and value is not None else value, None
    except ValidationError as error:
        return None, in_doubt(f"The answer of the session's host cannot be read: {error}.")


def unpack_limit(message: list[Json]) -> list[Json]:
    """A message about a shared limit. A value of the wrong type would stay in the limit's queue."""
    return list(convert(message, _ABOUT_LIMITS.get(message[0], list)))


def unpack_event(packed: Json) -> Event:
    return _unpack(Event, packed)


def unpack_node(packed: Json, prefix: str) -> Node:
    children = [unpack_node(child, prefix) for child in packed["children"]]
    path = prefix + packed["path"].rstrip("/")
    return _unpack(Node, packed | {"path": path, "children": children})


def _pack(record: Any) -> Json:
    return {
        name: _pack(value) if isinstance(value, c.CallerCommand) else value
        for name, field in _fields(record.__class__).items()
        if (value := getattr(record, name)) != field.default
    }


def _unpack(kind: Callable[..., T], packed: Json) -> T:
    fields = _fields(kind)
    if kind in TABLE and (unknown := packed.keys() - fields.keys()):
        raise UnsupportedCapability(
            f"The session's host does not know {min(unknown)!r} of {kind.__name__}.", _UPGRADE
        )
    known = {
        name: _unpack(c.Create, value) if kind in TABLE and name == "create" else value
        for name, value in packed.items()
        if name in fields
    }
    try:
        return kind(**known)
    except TypeError as missing:
        raise UnsupportedCapability(
            f"The session's host cannot read {kind.__name__}: {missing}.", _UPGRADE
        ) from None


@cache
def _fields(kind: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(kind).parameters
