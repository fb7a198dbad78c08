"""One change to one dict or list, and the try of a call that made it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from operator import is_
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from tenure.kernel.errors import Conflict
from tenure.kernel.events import Json
from tenure.turn.state.containers import ABSENT
from tenure.turn.state.numbers import _Number, is_number

if TYPE_CHECKING:
    from tenure.turn.state.nodes import _Node

Verb: TypeAlias = Literal["set", "remove", "default", "increase", "append", "splice"]


@dataclass(eq=False, slots=True)
class _Edit:
    """`value` is a scalar or a node, or a list of those for `append` and `splice`."""

    verb: Verb
    node: _Node
    key: Any = None
    """A dict's key, or the start and count of a splice."""
    value: Any = None
    expects: Json = None
    """The digest of what the edit overwrites, if that matters, or the number that it increases."""
    creates: list[Json] = field(default_factory=list)
    """The records of the containers that are new in `value`."""
    old_text: str = ""
    """The text that the edit expects, which need not be recorded again if `value` starts so."""
    fallback: float | None = None
    """What an increase starts from if its key has gone, as a retry of the turn can make it."""
    owner: _Try | None = None
    made_at: int = 0


@dataclass(eq=False)
class _Try:
    """What one try of a recorded call has read and written. Times are ticks of `Tree.clock`."""

    running: bool = True
    edits: list[_Edit] = field(default_factory=list)
    reads: dict[tuple[_Node, object], int] = field(default_factory=dict)
    read_at: int = 0
    writes: set[tuple[_Node, object]] = field(default_factory=set)
    creators: set[_Edit] = field(default_factory=set)
    """The edits whose new values it may build on: its own, and the defaults that it repeated."""
    mergeable: dict[tuple[_Node, object], _Edit] = field(default_factory=dict)
    called_at: int = 0
    """When it last started a nested call, which may build on what it had written by then."""
    extra_records: list[Json] = field(default_factory=list)
    """Stored before its edits: `maybe` records, and other calls' defaults that it builds on."""


def conflict(node: _Node, key: object = None) -> Conflict:
    return Conflict(
        f"{node.label}{f'[{key!r}]' if isinstance(key, str) else ''} was changed by other code "
        "while this call's write depended on it.",
        "Run such calls one after another, give each a key of its own, or return the value and "
        "store it in the agent's own code.",
    )


def perform(edit: _Edit, items: Any, convert: Callable[[Any], Any]) -> None:
    """Changes a dict or list, without calling any method that a subclass has replaced."""
    key, value = edit.key, edit.value
    if edit.verb == "append":
        list.extend(items, map(convert, value))
    elif edit.verb == "splice":
        list.__setitem__(items, slice(key[0], key[0] + key[1]), map(convert, value))
    elif edit.verb == "remove":
        dict.pop(items, key, None)
    elif edit.verb == "set":
        dict.__setitem__(items, key, convert(value))
    elif edit.verb == "default":
        dict.setdefault(items, key, convert(value))
    elif is_number(now := dict.get(items, key)):
        # Floats round, so a number that no one else has changed gets exactly what was written.
        exact = now == edit.expects and type(now) is type(edit.expects)
        dict.__setitem__(items, key, value if exact else now + (value - edit.expects))


def dict_changes(old: dict[str, Any], new: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The keys to set, or to remove (`ABSENT`), to get the same objects in the same order."""
    yield from ((key, ABSENT) for key in old if key not in new)
    kept = (key for key in old if key in new)
    for key, value in new.items():
        in_place = key in kept
        if key in old and not in_place:
            yield key, ABSENT
        if not (in_place and _same(old[key], value)):
            yield key, value


def list_change(old: list[Any], new: list[Any]) -> tuple[int, int, list[Any]]:
    """The start, count and items of the one splice that gives the same objects."""
    start = sum(takewhile(bool, map(is_, old, new)))
    tail = sum(takewhile(bool, map(is_, reversed(old[start:]), reversed(new[start:]))))
    return start, len(old) - tail - start, new[start : len(new) - tail]


def _same(old: object, new: object) -> bool:
    return old is new or (isinstance(new, _Number) and repr(old) == repr(new))
