"""Tells data from clients and secrets, and takes snapshots of it."""

from __future__ import annotations

import dataclasses
import inspect
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum, auto
from fractions import Fraction
from functools import cached_property, lru_cache
from pathlib import PurePath
from traceback import walk_stack
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple
from uuid import UUID
from zlib import crc32

from pydantic import AnyUrl, BaseModel

from tenure.kernel.errors import InvalidArgument
from tenure.turn.state.containers import Container

VALUES_MAX = 1_000_000
DEPTH_MAX = 32

SCALARS: frozenset[type] = frozenset({str, int, float, bool, type(None)})
_LEAVES: tuple[type, ...] = (
    *SCALARS,
    bytes,
    date,
    time,
    timedelta,
    Decimal,
    Fraction,
    UUID,
    PurePath,
    Enum,
    AnyUrl,
)
_CLIENT_METHODS = ("close", "aclose", "dispose", "__enter__", "__aenter__")
_CLIENT_NAMES = ("Client", "Pool", "Connection")
_CLIENT_PACKAGES = {"_asyncio", "asyncio", "concurrent", "logging", "queue", "ssl", "threading"}
_CREDENTIAL = re.compile(
    r"(token|secret|password|(api|access|secret|private)_?key|credentials?|auth|authorization"
    r"|bearer|jwt|headers|cookies?|dsn)$",
    re.IGNORECASE,
)

_own_packages: set[str] = set()


class Kind(Enum):
    LEAF = auto()
    MAPPING = auto()
    SEQUENCE = auto()
    SET = auto()
    OBJECT = auto()
    PRIVATE = auto()
    """A client, a pool or a secret. It is never stored, and may change."""
    FOREIGN = auto()
    """Anything else. It cannot be stored, so a tool may use it but not put it there."""


class Shape(NamedTuple):
    """A value as it was at one moment. `items` has the shapes of its contents, by key."""

    kind: Kind
    value: Any
    items: dict[Any, Shape]
    checksum: int = 0
    is_client: bool = False
    """It looks like a client and holds one, or a credential. So it is never stored whole."""


_NO_ITEMS: dict[Any, Shape] = {}


def snapshot(roots: dict[str, object]) -> Shape:
    room = [VALUES_MAX]
    items = {name: _shape(root, _kind_of_root(root), (), room) for name, root in roots.items()}
    return Shape(Kind.MAPPING, roots, items)


def shapes_in(shape: Shape, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Shape]]:
    """All but the leaves, each with the keys that lead to it."""
    yield path, shape
    for key, item in shape.items.items():
        if item.kind is not Kind.LEAF:
            yield from shapes_in(item, (*path, key))


def _shape(
    value: Any, kind: Kind, above: tuple[int, ...], room: list[int], wary: bool = False
) -> Shape:
    """It is `wary` inside an object that may be a client."""
    if kind is Kind.LEAF or kind is Kind.PRIVATE:
        return Shape(kind, value, _NO_ITEMS)
    if kind is Kind.FOREIGN or id(value) in above or len(above) >= DEPTH_MAX:
        return Shape(Kind.FOREIGN, value, _NO_ITEMS, _checksum(value))
    contents, inside = list(_contents(value, kind)), (*above, id(value))
    room[0] -= len(contents)
    if room[0] < 0:
        raise InvalidArgument(
            f"The data that tools are given has more than {VALUES_MAX:,} values to watch.",
            "Keep large data in a plain class whose name ends in Client.",
        )
    may_be_client = kind is Kind.OBJECT and _may_be_client(value.__class__, not above)
    wary |= may_be_client
    items = {
        key: _shape(item, _wary_kind(key, item) if wary else kind_of(item), inside, room, wary)
        for key, item in contents
    }
    is_client = may_be_client and any(item.kind is Kind.PRIVATE for item in items.values())
    return Shape(kind, value, items, 0, is_client)


def _wary_kind(key: object, value: object) -> Kind:
    kind = kind_of(value)
    is_credential = isinstance(key, str) and _CREDENTIAL.search(key)
    is_harmless = value is None or isinstance(value, int | float)
    return Kind.PRIVATE if kind is Kind.FOREIGN or (is_credential and not is_harmless) else kind


def _contents(value: Any, kind: Kind) -> Iterable[tuple[Any, Any]]:
    """Each is copied in one go, since a tool's thread may be changing it."""
    if kind is Kind.MAPPING:
        return list(value.items())
    if kind is Kind.SEQUENCE:
        return enumerate(list(value))
    if kind is Kind.SET:
        return dict.fromkeys(list(value), True).items()
    slots, cached = _layout(value.__class__)
    found = dict(getattr(value, "__dict__", ()))
    found |= {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return (each for each in found.items() if each[0] not in cached)


@lru_cache(maxsize=4096)
def _layout(cls: type) -> tuple[list[str], set[str]]:
    """The names of a class's slots, and of the attributes that only cache something."""
    members = [each for base in cls.__mro__ for each in vars(base).items()]
    slots = [name for name, member in members if isinstance(member, MemberDescriptorType)]
    cached = {name for name, member in members if isinstance(member, cached_property)}
    return [name for name in slots if name != "__dict__"], cached | {"__orig_class__"}


def _checksum(value: Any) -> int:
    """An array can change in place."""
    try:
        return crc32(memoryview(value).tobytes())
    except (TypeError, ValueError):
        return 0


def kind_of(value: Any) -> Kind:
    cls: Any = type(value)
    return Kind.LEAF if cls in SCALARS else kind_of_class(cls)


def _kind_of_root(value: Any) -> Kind:
    """What holds the clients often has methods like theirs."""
    cls, kind = type(value), kind_of(value)
    is_holder = kind is Kind.PRIVATE and _is_users(cls) and not _is_named_as_client(cls)
    return Kind.OBJECT if is_holder and not hasattr(cls, "get_secret_value") else kind


@lru_cache(maxsize=4096)
def kind_of_class(cls: type) -> Kind:
    # `turn.state` records its own changes.
    if issubclass(cls, Container) or hasattr(cls, "get_secret_value"):
        return Kind.PRIVATE
    if issubclass(cls, _LEAVES):
        return Kind.LEAF
    if issubclass(cls, dict):
        return Kind.MAPPING
    if issubclass(cls, list | tuple | deque | bytearray):
        return Kind.SEQUENCE
    if issubclass(cls, set | frozenset):
        return Kind.SET
    libraries = [base for base in cls.__mro__ if not _is_users(base)]
    if any(base.__name__.endswith(_CLIENT_NAMES) or _closes(base) for base in libraries):
        return Kind.PRIVATE
    if dataclasses.is_dataclass(cls) or issubclass(cls, BaseModel | SimpleNamespace):
        return Kind.OBJECT
    is_plumbing = cls.__module__.partition(".")[0] in (*_CLIENT_PACKAGES, "tenure")
    if is_plumbing or _is_named_as_client(cls) or any(map(_has_async_method, libraries)):
        return Kind.PRIVATE
    return Kind.OBJECT if _is_users(cls) and not issubclass(cls, BaseException) else Kind.FOREIGN


@lru_cache(maxsize=4096)
def _may_be_client(cls: type, is_root: bool) -> bool:
    """A `Ticket` has a `close` too, so the data in such an object of the user's is recorded."""
    own = [] if is_root else filter(_is_users, cls.__mro__)
    return _is_named_as_client(cls) or any(_closes(v) or _has_async_method(v) for v in own)


def _closes(cls: type) -> bool:
    return any(callable(vars(cls).get(name)) for name in _CLIENT_METHODS)


def _has_async_method(cls: type) -> bool:
    return any(map(inspect.iscoroutinefunction, vars(cls).values()))


def _is_named_as_client(cls: type) -> bool:
    return any(base.__name__.endswith(_CLIENT_NAMES) for base in cls.__mro__)


def adopt_caller() -> None:
    """Counts the package that is calling Tenure as the user's own, also if it is installed."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe()))
    packages = (name.partition(".")[0] for name in names)
    if (package := next((each for each in packages if each != "tenure"), "")) not in _own_packages:
        _own_packages.add(package)
        kind_of_class.cache_clear()
        _may_be_client.cache_clear()


def _is_users(cls: type) -> bool:
    """A library's plain objects keep their own affairs, which are not the turn's data."""
    package = cls.__module__.partition(".")[0]
    if package in sys.stdlib_module_names or package == "tenure":
        return False
    file = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
    is_installed = {"site-packages", "dist-packages"} & set(PurePath(file).parts)
    return package in _own_packages or not is_installed
