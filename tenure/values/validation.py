"""Checks what callers send, and makes it into data that can always be read back.

The type of each field of a command says how it is checked, so few new commands need anything here.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import cache, partial
from itertools import compress
from operator import is_not
from types import NoneType, UnionType
from typing import Any, Literal, TypeAlias, TypeVar, Union, get_args, get_origin

from msgspec.structs import astuple, fields, replace

from tenure.kernel import commands as c
from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Json
from tenure.kernel.results import Policy
from tenure.kernel.states import HELD, State
from tenure.ports.store import AuditQuery, SessionQuery
from tenure.values import checks
from tenure.values.data import to_data

C = TypeVar("C", bound=c.CallerCommand)

METADATA_BYTES_MAX = 64 * 1024
REASON_BYTES_MAX = 16 * 1024
TITLE_MAX = 1024
"""The most characters of a title, and of the text of a search."""
FILTER_KEYS_MAX = 64
TICK_BYTES_MAX = 64 * 1024
GIVEN_BYTES_MAX = 1024 * 1024
CLIENT_TOOLS_MAX = 128

_Check: TypeAlias = Callable[[Any, str], Any]
"""Takes a value and what to call it in an error. It gives the value to store, or raises."""

DECISIONS = "allow", "deny", "undecided", "login_required"
_TURN_OUTCOMES = ("succeeded", "failed", "cancelled")
_POLICIES = tuple(policy.value for policy in Policy)


def checked(command: C) -> C:
    """The command as it is fit to be stored. It raises `InvalidArgument` if it cannot be."""
    every_check, defaults = _checks_of(type(command))
    for name, check, what in compress(every_check, map(is_not, astuple(command), defaults)):
        given = getattr(command, name)
        if (fit := check(given, what)) is not given:
            command = replace(command, **{name: fit})
    return command


@cache
def _checks_of(kind: type[c.CallerCommand]) -> tuple[list[tuple[str, _Check, str]], list[object]]:
    """Each field's name, its check and what an error calls it; and each field's default."""
    if kind in (c.Fork, c.Rewind):  # The host makes these, of what is stored already.
        return [], []
    every_check = [
        (f.name, _check_for(f.type), f.name if "_" in f.name else f"The {f.name}")
        for f in fields(kind)
    ]
    return every_check, [f.default for f in fields(kind)]


def _check_for(hint: Any) -> _Check:
    if get_origin(hint) is Literal:
        return partial(_one_of, get_args(hint))
    if get_origin(hint) in (Union, UnionType) and NoneType in get_args(hint):
        (required,) = set(get_args(hint)) - {NoneType}
        check = _check_for(required)
        return lambda value, what: None if value is None else check(value, what)
    if hint not in _CHECKS:
        raise TypeError(f"A command cannot take {hint}. Use Json, or add a check to {__name__}.")
    return _CHECKS[hint]


def _one_of(choices: tuple[str, ...], value: Any, what: str) -> str:
    if value not in choices:
        raise InvalidArgument(
            f"There is no {what.removeprefix('The ')} {value!r:.80}.",
            f"Use one of: {', '.join(choices)}.",
        )
    return choices[choices.index(value)]  # A plain str, where the caller gave an enum's member.


def _flag(value: object, what: str) -> bool:
    if not isinstance(value, bool):
        raise InvalidArgument(f"{what} cannot be {value!r:.80}.", "Pass True or False.")
    return value


def _priority(value: object, what: str) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or abs(value) > c.PRIORITY_MAX:
        raise InvalidArgument(
            f"{what} must be a whole number from -{c.PRIORITY_MAX} to {c.PRIORITY_MAX}, "
            f"not {value!r:.80}.",
            "The default is 0, and a higher one goes first.",
        )
    return int(value)


def _not_none(check: _Check, value: object, what: str) -> Any:
    if value is None:
        raise InvalidArgument(f"{what} cannot be None.", "Give a value.")
    return check(value, what)


def _title(value: object, what: str) -> str:
    if len(title := checks.text(value, what)) > TITLE_MAX:
        raise InvalidArgument(f"{what} has more than {TITLE_MAX:,} characters.", "Shorten it.")
    return title


def _client(value: object, what: str) -> Json:
    client = to_data(value, what, limit=GIVEN_BYTES_MAX)
    kinds = {"message_id": str, "state": dict, "tools": list}
    if not (
        isinstance(client, dict)
        and all(isinstance(each, kinds.get(key, ())) for key, each in client.items())
    ):
        raise InvalidArgument(
            f"{what} cannot be {value!r:.80}.",
            'Pass a mapping with any of "tools" (a list), "state" (a mapping) and "message_id".',
        )
    tools = client.get("tools", [])
    names = {_tool_name(tool) for tool in tools}
    if not len(names) == len(tools) <= CLIENT_TOOLS_MAX:
        raise InvalidArgument(
            f"A client may offer up to {CLIENT_TOOLS_MAX} tools, each with a name of its own.",
            "Offer fewer, or rename them.",
        )
    return client


def _tool_name(tool: Json) -> str:
    match tool:
        case {"name": str(name), "description": str(), "parameters": {"type": "object"}}:
            if re.fullmatch(r"[\w-]{1,64}", name, re.ASCII) and len(tool) == 3:
                return name
    raise InvalidArgument(
        f"A client's tool cannot be {tool!r:.80}.",
        "Give it a name of up to 64 letters, digits, _ and -, a description, and as its "
        "parameters the JSON Schema of an object.",
    )


def checked_query(query: SessionQuery) -> SessionQuery:
    """The query of a listing as plain data. Blank text and empty metadata filter nothing out."""
    state, outcome, metadata, text = query.state, query.outcome, query.metadata, query.text
    if state is not None and state not in (states := [*State, HELD]):
        raise InvalidArgument(f"There is no state {state!r}.", f"Use: {', '.join(states)}.")
    if not (
        metadata is None or (isinstance(metadata, Mapping) and len(metadata) <= FILTER_KEYS_MAX)
    ):
        raise InvalidArgument(
            f"The metadata to look for must be a mapping of at most {FILTER_KEYS_MAX} keys.",
            'For example: metadata={"user": "ann"}.',
        )
    return query._replace(
        state=state and str(state),
        archived=bool(query.archived),
        top_level=bool(query.top_level),
        prefix=checks.text(query.prefix, "prefix"),
        agent=checks.optional_name(query.agent, "agent"),
        metadata=_CHECKS[c.Metadata](dict(metadata), "The metadata") if metadata else None,
        text=None if text is None else _title(text, "The text").strip() or None,
        since=_moment(query.since, "since"),
        until=_moment(query.until, "until"),
        outcome=None if outcome is None else _one_of(_TURN_OUTCOMES, outcome, "turn outcome"),
        order=_one_of(("id", "recent"), query.order, "order"),
        after=checks.text(query.after, "after"),
        after_updated_at=_moment(query.after_updated_at, "afterUpdatedAt"),
    )


def checked_audit(query: AuditQuery) -> AuditQuery:
    """The same for a search of the broker's decisions."""
    decision, text, after = query.decision, query.text, query.after
    return AuditQuery(
        checks.optional_name(query.session, "A session's id"),
        None if decision is None else _one_of(DECISIONS, decision, "decision"),
        None if text is None else _title(text, "The text"),
        _moment(query.since, "since"),
        _moment(query.until, "until"),
        after and (_moment(after[0], "afterTime") or 0.0, checks.text(after[1], "after"), after[2]),
    )


def _moment(value: Any, what: str) -> float | None:
    seconds = value.timestamp() if isinstance(value, datetime) else value
    if seconds is not None and not (isinstance(seconds, int | float) and abs(seconds) < 1e11):
        raise InvalidArgument(
            f"{what} cannot be {value!r:.80}.",
            "Pass a date, or seconds since 1970, not milliseconds.",
        )
    return None if seconds is None else float(seconds)


def rewind_arguments(after_turn: object, effects: object) -> tuple[int, Any]:
    return checks.count(after_turn, "after_turn"), _one_of(("refuse", "keep"), effects, "effects")


_CHECKS: dict[object, _Check] = {
    str: checks.name,
    int: checks.count,
    float: partial(_not_none, checks.amount),
    bool: _flag,
    Json: to_data,
    c.Amounts: partial(_not_none, checks.amounts),
    c.ClientData: _client,
    c.Create: lambda create, what: checked(create),
    c.GivenValue: partial(to_data, mode="typed", limit=GIVEN_BYTES_MAX),
    c.Metadata: partial(to_data, limit=METADATA_BYTES_MAX),
    c.PolicyName: lambda name, what: name if name == "steer" else _one_of(_POLICIES, name, what),
    c.Priority: _priority,
    c.Reason: lambda reason, what: to_data(str(reason), what, limit=REASON_BYTES_MAX),
    c.Title: _title,
    c.TickContent: partial(to_data, limit=TICK_BYTES_MAX),
    c.TickPolicy: partial(_one_of, _POLICIES),
    c.TypedValue: partial(to_data, mode="typed"),
}
