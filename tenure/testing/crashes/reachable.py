"""The variables that a call's function can reach, and which of them its code reads.

It follows arguments, closures, containers and the user's own objects. It does not look inside a
library's objects, so clients, locks and mocks hold nothing here. None of the user's code is run.
"""

from __future__ import annotations

import dis
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cached_property, lru_cache, partial
from itertools import islice
from pathlib import PurePath
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple, TypeAlias
from uuid import UUID

DEPTH_MAX, VALUES_MAX = 12, 10_000

_DATA = (str, bytes, int, float, type(None), date, time, timedelta, Decimal, UUID, PurePath, Enum)
_CALLABLES = (FunctionType, MethodType, BuiltinMethodType, partial)
_READ_EVERY_ATTRIBUTE = {"vars", "__dict__", "asdict", "astuple", "model_dump", "model_dump_json"}


class _Slot(NamedTuple):
    """Where a value is in its holder."""

    kind: str
    """`variable`, `cell`, `attribute`, `key` or `item`."""
    name: Any = None


Path: TypeAlias = tuple[_Slot, ...]


class _Opaque(NamedTuple):
    """Stands for a value that is not plain data. What it holds has paths of its own."""

    text: str

    def __repr__(self) -> str:
        return self.text


UNSET = _Opaque("not set")


class _Holder(NamedTuple):
    """An object, and what it held at one moment."""

    owner: object
    values: dict[_Slot, object]


class Reachable:
    """A snapshot of what `fn(*args)` can reach. `packages` are the user's even if installed."""

    def __init__(
        self, fn: Callable[..., object], args: tuple[object, ...], packages: frozenset[str]
    ) -> None:
        self.holders: dict[Path, _Holder] = {}
        self._packages = packages
        self._functions: list[FunctionType] = []
        self._methods = {"__call__"}
        left: deque[tuple[Path, object]] = deque([((), partial(fn, *args))])
        seen: dict[int, object] = {}
        room = VALUES_MAX
        while left and room:
            path, owner = left.popleft()
            if id(owner) in seen or len(path) > DEPTH_MAX:
                continue
            seen[id(owner)] = owner
            if (contents := self._contents(owner)) is not None:
                held = dict(islice(contents, room))
                room -= len(held)
                self.holders[path] = _Holder(owner, {s: _shallow(v) for s, v in held.items()})
                left += (((*path, s), v) for s, v in held.items() if not _is(v, _DATA))

    def value(self, path: Path) -> object:
        holder = self.holders.get(path[:-1])
        return holder.values.get(path[-1], UNSET) if holder else UNSET

    def changes(self, later: Reachable) -> Iterator[Path]:
        for path in self.holders.keys() & later.holders.keys():
            slots = self.holders[path].values | later.holders[path].values
            paths = ((*path, slot) for slot in slots)
            yield from (each for each in paths if differ(self.value(each), later.value(each)))

    def reads(self, path: Path) -> bool:
        """Whether the code names each attribute and key on the way, or takes its holder whole."""
        return all(
            slot.name in self._names or self.takes_whole(path[:depth])
            for depth, slot in enumerate(path)
            if slot.kind in ("attribute", "key")
        )

    def names(self, slot: _Slot) -> bool:
        return slot.kind == "cell" or (slot.kind != "item" and slot.name in self._names)

    def takes_whole(self, path: Path) -> bool:
        """Whether the code passes a holder on or iterates it, since it names no part of it."""
        owner, values = self.holders[path]
        parts = {slot.name for slot in values}
        if _is(owner, dict):
            return not parts & self._names
        parts |= {name for each in type(owner).__mro__ for name in vars(each)}
        return not parts & self._names or bool(_READ_EVERY_ATTRIBUTE & self._names)

    @cached_property
    def _names(self) -> set[str]:
        """What the function loads by name, with the user's functions and methods that it names."""
        names, seen = set(self._methods), set[int]()
        scopes: dict[int, Any] = {id(type(o)): type(o) for o, _ in self.holders.values()}
        left: list[object] = [*self._functions]
        while True:
            for scope in list(scopes.values()):
                for each in scope.__mro__ if _is(scope, type) else (scope,):
                    left += (value for name, value in vars(each).copy().items() if name in names)
            left = [each for each in left if id(each) not in seen]
            if not left:
                return names
            found, left = left, []
            for each in found:
                seen.add(id(each))
                if type(each) is FunctionType:
                    left += [each.__wrapped__] if hasattr(each, "__wrapped__") else []
                    if self._is_users(each.__globals__.get("__name__")):
                        loaded, global_names = _loads(each.__code__)
                        names |= loaded | (global_names & _READ_EVERY_ATTRIBUTE)
                        left += map(each.__globals__.get, global_names)
                elif type(each) in (staticmethod, classmethod, MethodType):
                    left.append(each.__func__)  # type: ignore[attr-defined]
                elif type(each) is property:
                    left.append(each.fget)
                elif _is(each, (type, ModuleType)):
                    if self._is_users(getattr(each, "__module__", None) or vars(each)["__name__"]):
                        scopes[id(each)] = each
                elif self._is_users(type(each).__module__):
                    scopes[id(type(each))] = type(each)

    def _contents(self, owner: Any) -> Iterable[tuple[_Slot, object]] | None:
        kind = type(owner)
        if issubclass(kind, _CALLABLES):
            return [(_Slot("variable", name), value) for name, value in self._bound(owner)]
        if kind is CellType:
            with suppress(ValueError):
                return [(_Slot("cell"), owner.cell_contents)]
            return []
        is_users = self._is_users(kind.__module__)
        if is_users or kind.__module__ in ("builtins", "collections"):
            if issubclass(kind, dict):
                items = list(dict.items(owner))
                return ((_Slot("key", key), value) for key, value in items if _is(key, _DATA))
            if issubclass(kind, set | frozenset):
                return ((_Slot("item", each), True) for each in list(owner) if _is(each, _DATA))
            if issubclass(kind, list | tuple | deque | bytearray):
                return ((_Slot("item", index), each) for index, each in enumerate(list(owner)))
        if is_users or kind is SimpleNamespace:
            return ((_Slot("attribute", name), value) for name, value in _attributes(owner))
        return None

    def _bound(self, fn: Any) -> Iterator[tuple[str, object]]:
        """What a callable carries with it, by the names that its code uses."""
        args: tuple[object, ...] = ()
        while _is(fn, _CALLABLES):
            if _is(fn, partial):
                yield from fn.keywords.items()
                fn, args = fn.func, (*fn.args, *args)
            elif type(fn) is not FunctionType:
                self._methods.add(getattr(fn, "__name__", ""))
                fn, args = getattr(fn, "__func__", None), (fn.__self__, *args)
            elif self._is_users(fn.__globals__.get("__name__")):
                break
            else:
                fn = getattr(fn, "__wrapped__", None)
        parameters: tuple[str, ...] = ()
        if type(fn) is FunctionType:
            self._functions.append(fn)
            code = fn.__code__
            parameters = code.co_varnames[: code.co_argcount]
            yield from zip(code.co_freevars, fn.__closure__ or (), strict=True)
            yield from zip(parameters[::-1], (fn.__defaults__ or ())[::-1], strict=False)
            yield from (fn.__kwdefaults__ or {}).items()
        elif fn is not None:
            yield "self", fn
        for index, value in enumerate(args):
            yield parameters[index] if index < len(parameters) else f"args[{index}]", value

    def _is_users(self, module: object) -> bool:
        package = str(module).partition(".")[0]
        if package == "tenure" or package in sys.stdlib_module_names:
            return False
        file = getattr(sys.modules.get(str(module)), "__file__", None) or ""
        return package in self._packages or not ("site-packages" in file or "dist-packages" in file)


def shown(path: Path) -> str:
    """The path as code would write it, such as `order.lines[0]`."""
    text = ""
    for kind, name in path:
        if kind == "variable":
            text = name
        elif kind != "cell":
            text += f".{name}" if kind == "attribute" else f"[{name!r}]"
    return text


def differ(one: object, other: object) -> bool:
    return one is not other and one != other


def _is(value: object, kinds: Any) -> bool:
    """`isinstance` by the real type, since a mock can fake its `__class__`."""
    return issubclass(type(value), kinds)


def _shallow(value: object) -> object:
    return value if _is(value, _DATA) else _Opaque(f"a {type(value).__name__}")


def _attributes(owner: object) -> Iterator[tuple[str, object]]:
    with suppress(AttributeError):
        yield from list(object.__getattribute__(owner, "__dict__").items())
    for kind in type(owner).__mro__:
        for name, member in vars(kind).items():
            if type(member) is MemberDescriptorType and not name.endswith("__"):
                with suppress(AttributeError):
                    yield name, member.__get__(owner)


@lru_cache(maxsize=1024)
def _loads(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The attributes and the text constants that some code loads, and then the globals."""
    names, global_names = set[str](), set[str]()
    for instruction in dis.get_instructions(code):
        operation, value = instruction.opname, instruction.argval
        if isinstance(value, CodeType):
            inner = _loads(value)
            names, global_names = names | inner[0], global_names | inner[1]
        elif operation == "LOAD_GLOBAL":
            global_names.add(value)
        elif operation in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "LOAD_CONST"):
            names |= {value} if isinstance(value, str) else set()
    return frozenset(names), frozenset(global_names)
