"""What crosses `turn/port.py`, as JSON. Each form follows from the type's annotations.

A struct or a named tuple is an object, less the fields that are at their defaults. An event's
payload is as it is stored, and has its `type` beside it where the field could hold several kinds.
A reply has the type that its command's rule returns.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass
from enum import Enum
from functools import cache, partial
from types import NoneType, UnionType
from typing import Any, NamedTuple, Union, get_args, get_origin, get_type_hints

from msgspec import UNSET, Struct, convert

from tenure.kernel import events as e
from tenure.kernel.decide import RULES
from tenure.kernel.events import EventData, Json, JsonStruct, Payload, SessionKey
from tenure.kernel.model import STEP, Call
from tenure.kernel.transaction import AttemptSpec, Directive
from tenure.turn import port
from tenure.turn.port import AttemptId, Message


class _Codec(NamedTuple):
    pack: Callable[[Any], Json]
    unpack: Callable[[Json], Any]


def _same(value: Any) -> Any:
    return value


_PLAIN = _Codec(_same, _same)
_TAGGED_EVENT = _Codec(
    lambda data: {"type": data.TYPE, "payload": data.to_json()},
    lambda packed: e.TYPES[packed["type"]].from_json(packed["payload"]),
)


@cache
def _codec(hint: Any) -> _Codec:
    origin, members = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return _union([each for each in members if each is not NoneType])
    if origin is tuple and ... not in members:
        return _tuple([*map(_codec, members)])
    if origin in (dict, Mapping):
        return _values(_codec(members[1]))
    if origin in (list, tuple, set, frozenset, Sequence):
        return _items(_codec(members[0]), list if origin is Sequence else origin)
    if origin or not isinstance(hint, type):
        return _PLAIN
    if hint is EventData:
        return _TAGGED_EVENT
    if issubclass(hint, JsonStruct):
        return _Codec(lambda data: data.to_json(), hint.from_json)
    if hint is SessionKey:
        return _Codec(_same, SessionKey._make)
    if hint is Call:
        return _call(_record(Call))
    if issubclass(hint, Struct | tuple):
        return _record(hint)
    if issubclass(hint, Enum) and not issubclass(hint, str):
        return _Codec(lambda member: member.name.lower(), lambda name: hint[name.upper()])
    if is_dataclass(hint) or issubclass(hint, Enum):
        return _Codec(_same, partial(convert, type=hint))
    return _PLAIN


def _union(members: list[Any]) -> _Codec:
    if len(members) > 1 and all(inspect.isclass(m) and issubclass(m, EventData) for m in members):
        pack, unpack = _TAGGED_EVENT
    elif all(_codec(each) is _PLAIN for each in members):
        return _PLAIN
    else:
        (only,) = members
        pack, unpack = _codec(only)
    return _Codec(
        lambda value: None if value is None else pack(value),
        lambda packed: None if packed is None else unpack(packed),
    )


def _tuple(codecs: list[_Codec]) -> _Codec:
    return _Codec(
        lambda values: [codec.pack(each) for codec, each in zip(codecs, values, strict=True)],
        lambda packed: tuple(c.unpack(each) for c, each in zip(codecs, packed, strict=True)),
    )


def _values(codec: _Codec) -> _Codec:
    if codec is _PLAIN:
        return _PLAIN
    return _Codec(
        lambda values: {key: codec.pack(each) for key, each in values.items()},
        lambda packed: {key: codec.unpack(each) for key, each in packed.items()},
    )


def _items(codec: _Codec, kind: type[Any]) -> _Codec:
    if codec is _PLAIN:
        return _PLAIN if kind is list else _Codec(_same, kind)
    return _Codec(
        lambda values: [*map(codec.pack, values)], lambda packed: kind(map(codec.unpack, packed))
    )


def _record(kind: type[Any]) -> _Codec:
    hints, fields = get_type_hints(kind), inspect.signature(kind).parameters
    defaults = [(name, field.default) for name, field in fields.items()]
    typed = [(name, codec) for name in fields if (codec := _codec(hints[name])) is not _PLAIN]

    def pack(record: Any) -> Payload:
        packed = {
            name: value
            for name, default in defaults
            if (value := getattr(record, name)) is not default and value is not UNSET
        }
        for name, codec in typed:
            if name in packed:
                packed[name] = codec.pack(packed[name])
        return packed

    def unpack(packed: Payload) -> Any:
        for name, codec in typed:
            if name in packed:
                packed[name] = codec.unpack(packed[name])
        return kind(**packed)

    return _Codec(pack, unpack)


def _call(whole: _Codec) -> _Codec:
    """Most steps have one event, which is both `spec` and `outcome`, and it is sent only once."""

    def pack(call: Call) -> Json:
        if call.spec is not call.outcome or call.kind != STEP or call.changed != call.seq:
            return whole.pack(call)
        _, _, status, scope, seq, _, outcome, *_ = call
        event = outcome.to_json()
        return {"status": status, "scope": scope, "seq": seq, "at": call.at, "event": event}

    def unpack(packed: Payload) -> Any:
        if "event" not in packed:
            return whole.unpack(packed)
        event, seq, at = e.CallOutcome.from_json(packed["event"]), packed["seq"], packed["at"]
        status, scope = packed["status"], packed["scope"]
        return Call(event.call, STEP, status, scope, seq, event, event, seq, at=at)

    return _Codec(pack, unpack)


pack_spec, unpack_spec = _codec(AttemptSpec)
pack_call, unpack_call = _codec(Call)
pack_directive, unpack_directive = _codec(Directive)

MESSAGES: dict[str, type] = {kind.__name__: kind for kind in get_args(Message)}


def pack_message(message: Message) -> Payload:
    kind: Any = type(message)
    return {"type": kind.__name__, "fields": _codec(kind).pack(message)}


def unpack_message(packed: Payload) -> Any:
    return _codec(MESSAGES[packed["type"]]).unpack(packed["fields"])


def unpack_attempt(packed: Json) -> AttemptId:
    key, root, turn, attempt = packed
    return AttemptId(SessionKey(*key), root, turn, attempt)


def pack_reply(kind: type, value: object) -> Json:
    """The reply to a message of this kind."""
    return None if value is None else _reply(kind).pack(value)


def unpack_reply(kind: type, packed: Json) -> Any:
    return None if packed is None else _reply(kind).unpack(packed)


@cache
def _reply(kind: type) -> _Codec:
    if kind in RULES:
        return _codec(get_type_hints(RULES[kind]).get("return", Any))
    return _codec(port.REPLIES.get(kind, Any))
