"""Commands, answers and events as JSON, on their way between hosts."""

from __future__ import annotations

from typing import Any, get_args

from tenure.actors.registry import Ask, InDoubt
from tenure.kernel import commands as c
from tenure.kernel.errors import ERROR_BY_CODE, Code, InternalError, TenureError
from tenure.kernel.events import Event, Json, Origin
from tenure.kernel.results import Admission, Receipt
from tenure.supervision.actor import Node

TRAVELLING = {
    kind.__name__: kind for kind in (*get_args(c.CallerCommand), c.EffectEnded, c.Letter, c.Wake)
}
"""The commands that follow a session to its owner. The others mean nothing on another host."""


class Moved(Exception):
    """The session is not this host's. Whoever sent the call must look for its owner again."""

    def __init__(self, taken: bool) -> None:
        self.taken = taken
        """The call may have taken effect here first."""


def pack_ask(ask: Ask, *, resent: bool) -> Json:
    return [type(ask.command).__name__, ask.command, ask.origin, ask.resent or resent]


def unpack_ask(packed: Json) -> Ask:
    name, fields, origin, resent = packed
    command = TRAVELLING[name](*fields)
    if isinstance(command, c.Send | c.Fork):
        command = command._replace(create=c.Create(*command.create))
    return Ask(command, Origin(*origin), resent, forwarded=True)


def pack_answer(value: object, error: BaseException | None) -> Json:
    if isinstance(error, Moved):
        return {"moved": error.taken}
    if error:
        error = error if isinstance(error, TenureError) else InternalError(repr(error))
        kind = "in doubt" if isinstance(error, InDoubt) else error.code
        return {"error": [kind, error.message, error.suggestion]}
    if isinstance(value, Receipt):
        return {"receipt": value}
    return {"value": value if isinstance(value, bool) else None}


def unpack_answer(packed: Json) -> tuple[Any, BaseException | None]:
    if "moved" in packed:
        return None, Moved(packed["moved"])
    if "error" in packed:
        kind, message, suggestion = packed["error"]
        return None, ERROR_BY_CODE.get(kind, InDoubt)(message, suggestion)
    if receipt := packed.get("receipt"):
        code = receipt["code"] and Code(receipt["code"])
        return Receipt(**receipt | {"status": Admission(receipt["status"]), "code": code}), None
    return packed["value"], None


def unpack_event(packed: Json) -> Event:
    return Event(**packed)


def unpack_node(packed: Json, prefix: str) -> Node:
    children = [unpack_node(child, prefix) for child in packed["children"]]
    return Node(**packed | {"path": prefix + packed["path"].rstrip("/"), "children": children})
