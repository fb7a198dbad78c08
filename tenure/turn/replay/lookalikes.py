"""Whether a call repeats an earlier one that looks like it.

Two calls can have one name and equal data, and still differ in what a lambda closes over or in a
plain object. None of that is stored, so it is compared in memory, and the decision is recorded.
"""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple, TypeAlias
from uuid import UUID

from msgspec import UNSET

from tenure.kernel.events import CallSpec
from tenure.kernel.identity import digest
from tenure.kernel.model import EFFECT, FAILED, Call
from tenure.turn.record import Record
from tenure.values.data import StandIn, is_model

_DEPTH_MAX = 16
_DATA = (
    str,
    bytes,
    bytearray,
    int,
    float,
    type(None),
    date,
    time,
    timedelta,
    Decimal,
    UUID,
    PurePath,
    Enum,
)
_UNSET = object()

_FAILED_BEFORE = (
    "A call like it failed earlier in this turn, and may have taken place all the same."
)
_GIVEN_UP_BEFORE = (
    "The agent gave up on a call like it, and the two cannot be told apart. Give them a key."
)


class _Repeat(NamedTuple):
    of: str | None
    """The failed effect whose action id it takes over."""
    doubt: str | None
    """Why a person must be asked before it runs."""


class _Function(NamedTuple):
    """A function as it was at one moment. The variables that it closes over can change later."""

    code: object
    bound: tuple[object, ...]


Fingerprint: TypeAlias = tuple[object, ...]
"""What a call was given. It is empty if the call's id says all, as it does with a key."""


def fingerprint(fn: Callable[..., object], args: tuple[object, ...]) -> Fingerprint:
    return _frozen(fn, 4), *args


def is_opaque(given: Fingerprint) -> bool:
    """Whether the call depends on something that is no part of its id."""
    if not given:
        return False
    fn, *args = given
    while isinstance(fn, _Function) and fn.code is partial:
        fn, *bound = fn.bound
        args += bound
    plain = isinstance(fn, type | CodeType) or (isinstance(fn, _Function) and not fn.bound)
    return not (plain and _is_data(args, _DEPTH_MAX))


def same(one: Any, other: Any, depth: int = _DEPTH_MAX) -> bool | None:
    """Whether two values are the same object, or are of one type and hold the same.

    None says that they differ only in objects that cannot be looked into, such as two clients.
    """
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, (*_DATA, set, frozenset, CodeType)):
        return bool(one == other)
    if isinstance(one, FunctionType | MethodType | BuiltinMethodType | partial) and depth:
        return same(_frozen(one, 1), _frozen(other, 1), depth - 1)
    ours, theirs = _contents(one), _contents(other)
    if ours is None or theirs is None or not depth:
        return None
    if ours.keys() != theirs.keys():
        return False
    verdict: bool | None = True
    for key, value in ours.items():
        if (part := same(value, theirs[key], depth - 1)) is False:
            return False
        verdict = verdict and part
    return verdict


class Lookalikes:
    """The calls that a later one may repeat: those given up on, and effects that have failed."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._abandoned: dict[str, dict[str, Fingerprint]] = {}
        self.committing: set[str] = set()
        """Abandoned steps that had sent their results, and so are not run again."""
        self._failed: dict[str, dict[str, None]] = {}
        self._given: dict[str, Fingerprint] = {}
        self._repeated_by: dict[str, str] = {}
        for call in record.calls.values():
            if call.kind == EFFECT:
                self.note(call)

    def abandon(self, family: str, spec: CallSpec, given: Fingerprint) -> None:
        self._abandoned.setdefault(family, {})[spec.call] = given
        # An effect that never began has repeated nothing, so the next like it takes its place.
        if spec.repeats and spec.call not in self._record.calls:
            self._repeated_by.pop(spec.repeats, None)

    def to_join(self, family: str, given: Fingerprint) -> str | None:
        """The abandoned call that is the same as this one."""
        abandoned = self._abandoned.get(family, {})
        return next((id for id, earlier in abandoned.items() if same(earlier, given)), None)

    def join(self, family: str, id: str) -> None:
        self._abandoned.get(family, {}).pop(id, None)

    def note(self, effect: Call) -> None:
        if earlier := effect.spec.repeats:
            self._repeated_by[earlier] = effect.id
        if effect.status == FAILED:
            self._failed.setdefault(effect.spec.fingerprint, {})[effect.id] = None
            if effect.task is None and effect.spec.key is not UNSET:  # Format 1 went by arguments.
                keyed = likeness(effect.name, {"key": effect.spec.key})
                self._failed.setdefault(keyed, {})[effect.id] = None
        elif effect.finished:
            self._given.pop(effect.id, None)

    def remember(self, id: str, given: Fingerprint) -> None:
        self._given[id] = given

    def repeats(self, spec: CallSpec, family: str, given: Fingerprint) -> _Repeat:
        """What a new effect that has joined no other may be repeating."""
        repeated = doubt = None
        if any(same(each, given) is None for each in self._abandoned.get(family, {}).values()):
            doubt = _GIVEN_UP_BEFORE
        for earlier in self._failures_like(spec.fingerprint):
            # One that was made inside a finished step was not seen by this replay.
            known = self._given.get(earlier.id)
            is_same = not is_opaque(given) if known is None else same(known, given)
            is_free = self._repeated_by.get(earlier.id, spec.call) == spec.call
            takes_over = is_same and not repeated and is_free
            did_nothing = earlier.outcome.not_done
            if takes_over and (spec.idempotent or not did_nothing):
                repeated = earlier.id
            if not did_nothing and not (is_same and spec.idempotent):
                doubt = _FAILED_BEFORE
        if repeated:
            self._repeated_by[repeated] = spec.call
        return _Repeat(repeated, doubt)

    def _failures_like(self, likeness: str) -> Iterator[Call]:
        """A failure is settled once the call that repeats it has finished."""
        calls, failed = self._record.calls, self._failed.get(likeness, {})
        for id in list(failed):
            repeat = calls.get(self._repeated_by.get(id, ""))
            if calls[id].status != FAILED or (repeat and repeat.finished):
                del failed[id]
            else:
                yield calls[id]


def likeness(name: str, identity: object) -> str:
    """What lookalike effects share, wherever in the turn they are made."""
    return digest([name, identity])


def _frozen(fn: object, depth: int) -> object:
    if not depth:
        return fn
    if type(fn) is FunctionType:
        if not (fn.__closure__ or fn.__defaults__ or fn.__kwdefaults__):
            return fn.__code__  # It holds nothing, so its code is all that there is to it.
        bound = [*map(_cell, fn.__closure__ or ()), *(fn.__defaults__ or ())]
        bound += (fn.__kwdefaults__ or {}).values()
        return _Function(fn.__code__, tuple(_frozen(each, depth - 1) for each in bound))
    if isinstance(fn, MethodType):
        return _Function(fn.__func__, (fn.__self__,))
    if isinstance(fn, BuiltinMethodType):
        is_function = fn.__self__ is None or isinstance(fn.__self__, ModuleType | type)
        return _Function(fn.__qualname__, () if is_function else (fn.__self__,))
    if isinstance(fn, partial):
        return _Function(partial, (_frozen(fn.func, depth), fn.args, fn.keywords))
    return fn


def _cell(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNSET


def _contents(value: object) -> dict[object, object] | None:
    """An object's items and attributes, or None if it shows neither."""
    if isinstance(value, type | ModuleType):
        return None
    attributes: dict[object, object] = {(".", k): v for k, v in _attributes(value).items()}
    if isinstance(value, Mapping):
        return attributes | dict(value)
    if isinstance(value, list | tuple | deque):
        return attributes | dict(enumerate(value))
    return attributes or ({} if _fields(value) is not None else None)


def _attributes(value: object) -> dict[str, object]:
    if isinstance(value, StandIn):
        return {}
    slots = (name for kind in type(value).__mro__ for name in _slots(kind))
    found = {name: getattr(value, name, None) for name in slots}
    found.pop("__pydantic_fields_set__", None)
    return {k: v for k, v in found.items() if v is not None} | getattr(value, "__dict__", {})


def _slots(kind: type) -> Iterator[str]:
    declared = "__slots__" in vars(kind)
    return (k for k, v in vars(kind).items() if declared and isinstance(v, MemberDescriptorType))


def _is_data(value: object, depth: int) -> bool:
    """Whether all that the value holds goes into a call's id."""
    if isinstance(value, _DATA):
        return True
    if isinstance(value, set | frozenset):
        value = list(value)
    fields = _fields(value)
    if not depth or (fields is None and not isinstance(value, Mapping | list | tuple | deque)):
        return False
    hidden = _attributes(value).keys() - (fields or ())
    return not hidden and all(_is_data(v, depth - 1) for v in (_contents(value) or {}).values())


def _fields(value: object) -> set[str] | None:
    if is_model(value):
        return {*type(value).model_fields, "__pydantic_extra__"}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name for field in dataclasses.fields(value)}
    return None
