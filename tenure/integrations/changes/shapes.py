"""Tells data from all else, and takes snapshots of it."""

from __future__ import annotations

import dataclasses
import sys
from collections import deque
from collections.abc import Container, Iterable, Iterator, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum, auto
from fractions import Fraction
from functools import cached_property, lru_cache
from hashlib import blake2b
from pathlib import PurePath
from traceback import walk_stack
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple
from uuid import UUID
from zlib import crc32

from pydantic import AnyUrl, BaseModel

from tenure.integrations.changes import clients
from tenure.kernel.errors import InvalidArgument
from tenure.turn.state.nodes import StateVersion
from tenure.values.data import SCALARS

VALUES_MAX = 1_000_000
DEPTH_MAX = 32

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


class Kind(Enum):
    """What a value is, as far as recording it goes."""

    LEAF = auto()
    MAPPING = auto()
    SEQUENCE = auto()
    SET = auto()
    OBJECT = auto()
    PRIVATE = auto()
    """A client, a pool or a secret. It is never stored, and may change."""
    FOREIGN = auto()
    """Anything else. It cannot be stored, so a tool may use it but not put it there."""
    UNSURE = auto()
    """It may be data or a secret. So it can be neither stored nor left out, if it changes."""


CONTAINERS = (Kind.MAPPING, Kind.SEQUENCE, Kind.SET, Kind.OBJECT)


class _Holder(Enum):
    """What the object around a value is."""

    DATA = auto()
    LOOKALIKE = auto()
    """It has a name or methods like a client's, and nothing else of one."""
    CLIENT = auto()


class Shape(NamedTuple):
    """A snapshot of a value. `items` has the snapshots of its contents, by key."""

    kind: Kind
    value: Any
    items: dict[Any, Shape]
    checksum: int = 0
    is_client: bool = False
    """It is a client of the user's own, so it is never stored whole."""


_NO_ITEMS: dict[Any, Shape] = {}
_SKIPPED: dict[Any, Shape] = {}


@dataclasses.dataclass
class _Walk:
    """What one snapshot has room for, and the objects that it treats specially, by their ids."""

    room: int
    skipped: Container[int] = ()
    copies: Mapping[int, Any] = dataclasses.field(default_factory=dict)
    """Earlier copies of containers, to read in their place."""


def snapshot(roots: dict[str, object], skipped: Container[int] = ()) -> Shape:
    """It does not look into the objects whose ids are `skipped`."""
    walk = _Walk(VALUES_MAX, skipped)
    items = {name: _shape(root, _kind_of_root(root), (), walk) for name, root in roots.items()}
    return Shape(Kind.MAPPING, roots, items)


def completed(taken: Shape, copies: Mapping[int, Any]) -> Shape:
    """A snapshot with what it skipped filled in, from copies of those objects' containers."""
    walk = _Walk(VALUES_MAX, copies=copies)

    def complete(shape: Shape, above: tuple[int, ...]) -> Shape:
        if shape.items is _SKIPPED:
            return _shape(shape.value, shape.kind, above, walk)
        items = {
            key: complete(each, (*above, id(shape.value))) for key, each in shape.items.items()
        }
        return shape._replace(items=items) if items else shape

    return taken._replace(items={name: complete(root, ()) for name, root in taken.items.items()})


def shape_of(root: object) -> Shape:
    """A snapshot of one value."""
    return snapshot({"": root}).items[""]


def shapes_in(shape: Shape, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Shape]]:
    """The snapshot and all in it but the leaves, each with the keys that lead to it."""
    yield path, shape
    for key, item in shape.items.items():
        if item.kind is not Kind.LEAF:
            yield from shapes_in(item, (*path, key))


def fingerprint(shape: Shape, label: str = "") -> int:
    """A hash of the data that any process repeats, and that is too short to leak a secret."""
    return int.from_bytes(blake2b((label + _text(shape)).encode(), digest_size=4).digest())


def _text(shape: Shape) -> str:
    if shape.kind is Kind.LEAF:
        return ascii(shape.value)
    if shape.kind is Kind.PRIVATE or shape.is_client:
        return ""
    items = sorted(f"{key!a}:{_text(item)}" for key, item in shape.items.items())
    return f"{type(shape.value).__name__!a}{shape.checksum}({','.join(items)})"


def _shape(
    value: Any, kind: Kind, above: tuple[int, ...], walk: _Walk, holder: _Holder = _Holder.DATA
) -> Shape:
    if kind is Kind.LEAF or kind is Kind.PRIVATE:
        return Shape(kind, value, _NO_ITEMS)
    if kind is Kind.UNSURE:
        checksum = fingerprint(_shape(value, kind_of(value), above, walk))
        return Shape(kind, value, _NO_ITEMS, checksum)
    if kind is Kind.FOREIGN or id(value) in above:
        return Shape(Kind.FOREIGN, value, _NO_ITEMS, buffer_checksum(value))
    if len(above) >= DEPTH_MAX:
        return Shape(Kind.FOREIGN, value, _NO_ITEMS, _deep_checksum(value, above, walk))
    if id(value) in walk.skipped and holder is _Holder.DATA:
        return Shape(kind, value, _SKIPPED)
    contents, inside = dict(_contents(value, kind, walk.copies)), (*above, id(value))
    _take_room(walk, len(contents))
    own = _holder(value, contents, not above) if kind is Kind.OBJECT else _Holder.DATA
    holder = holder if own is _Holder.DATA or holder is _Holder.CLIENT else own
    if holder is _Holder.DATA:
        items = {key: _shape(item, kind_of(item), inside, walk) for key, item in contents.items()}
        return Shape(kind, value, items)
    items = {
        key: _shape(item, _kind_in(holder, own, value, key, item), inside, walk, holder)
        for key, item in contents.items()
    }
    return Shape(kind, value, items, 0, own is _Holder.CLIENT)


def _take_room(walk: _Walk, values: int) -> None:
    walk.room -= values
    if walk.room < 0:
        raise InvalidArgument(
            f"The data that tools are given has more than {VALUES_MAX:,} values to watch. "
            "One that several paths lead to counts once for each.",
            "Link objects to each other by their ids, and keep large data in a plain class that "
            "has close() and a name that ends in Client.",
        )


def _deep_checksum(value: Any, above: tuple[int, ...], walk: _Walk) -> int:
    """A checksum of what is too deep to record, so that a change to it is at least noticed."""
    checksum, unvisited, visited = 0, [value], set(above)
    while unvisited:
        if (kind := kind_of(value := unvisited.pop())) is Kind.LEAF:
            checksum = crc32(ascii(value).encode(), checksum)
        elif kind in CONTAINERS and id(value) not in visited:
            visited.add(id(value))
            contents = dict(_contents(value, kind, walk.copies))
            _take_room(walk, len(contents))
            checksum = crc32(ascii([*contents]).encode(), checksum)
            unvisited += contents.values()
    return checksum


def _holder(value: Any, contents: dict[str, Any], is_root: bool) -> _Holder:
    """Whether an object is a client. A root's methods do not count: it often holds clients."""
    cls = value.__class__
    is_named, acts = clients.is_named_as_client(cls), clients.acts_as_client(cls)
    if not (is_named or (acts and not is_root)):
        return _Holder.DATA
    is_plain = not _is_declared_as_data(cls)
    has_credential = any(
        clients.CREDENTIAL.search(name) or clients.CLIENTS_CREDENTIAL.search(name)
        for name in (*contents, *vars(cls))
    ) or any(hasattr(type(item), "get_secret_value") for item in contents.values())
    is_client = (
        (is_plain and is_named and acts)
        or ((is_plain or is_named) and has_credential)
        or any(map(_is_connection, contents.values()))
    )
    return _Holder.CLIENT if is_client else _Holder.LOOKALIKE


def _is_connection(value: object) -> bool:
    is_other = hasattr(cls := type(value), "get_secret_value") or clients.is_plumbing(cls)
    return kind_of(value) is Kind.PRIVATE and not is_other


def _kind_in(holder: _Holder, own: _Holder, container: Any, key: object, value: object) -> Kind:
    """The kind of a value inside a client or a lookalike. `own` is its container's own sort."""
    kind, name = kind_of(value), key if isinstance(key, str) else ""
    cls, in_client = container.__class__, holder is _Holder.CLIENT
    if kind is Kind.PRIVATE or (kind is Kind.FOREIGN and in_client):
        return Kind.PRIVATE
    if clients.CURSOR.search(name):
        return kind
    is_named_and_plain = own is not _Holder.DATA and not _is_declared_as_data(cls)
    is_named_and_plain = is_named_and_plain and clients.is_named_as_client(cls)
    if is_named_and_plain and own is _Holder.CLIENT:
        return Kind.PRIVATE
    if value is None or isinstance(value, int | float):
        return kind
    if clients.CREDENTIAL.search(name) or (in_client and clients.CLIENTS_CREDENTIAL.search(name)):
        return Kind.PRIVATE
    is_text = isinstance(value, str | bytes)
    is_unsure = clients.MAYBE_CREDENTIAL.search(name) or (is_named_and_plain and is_text)
    return Kind.UNSURE if is_unsure else kind


def _contents(value: Any, kind: Kind, copies: Mapping[int, Any]) -> Iterable[tuple[Any, Any]]:
    """A container's keys and values, copied in one go, as a thread may be changing them."""
    value = copies.get(id(value), value)
    if kind is Kind.MAPPING:
        return list(value.items())
    if kind is Kind.SEQUENCE:
        return enumerate(list(value))
    if kind is Kind.SET:
        return dict.fromkeys(list(value), True).items()
    slots, cached = layout_of(value.__class__)
    fields = getattr(value, "__dict__", ())
    found = dict(copies.get(id(fields), fields))
    found |= {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return (each for each in found.items() if each[0] not in cached)


@lru_cache(maxsize=4096)
def layout_of(cls: type) -> tuple[list[str], set[str]]:
    """The names of a class's slots, and of the attributes that only cache something."""
    members = [each for base in cls.__mro__ for each in vars(base).items()]
    slots = [name for name, member in members if isinstance(member, MemberDescriptorType)]
    cached = {name for name, member in members if isinstance(member, cached_property)}
    return [name for name in slots if name != "__dict__"], cached | {"__orig_class__"}


def buffer_checksum(value: Any) -> int:
    """A checksum of an array's bytes, which can change in place. It is 0 for all else."""
    try:
        return crc32(memoryview(value).tobytes())
    except (TypeError, ValueError):
        return 0


def kind_of(value: Any) -> Kind:
    cls: Any = type(value)
    return Kind.LEAF if cls in SCALARS else kind_of_class(cls)


def _kind_of_root(value: Any) -> Kind:
    """Like `kind_of`, but a root that is the user's subclass of a client counts as data."""
    cls, kind = value.__class__, kind_of(value)
    is_holder = kind is Kind.PRIVATE and clients.is_users(cls)
    is_kept_out = clients.is_named_as_client(cls) or hasattr(cls, "get_secret_value")
    return Kind.OBJECT if is_holder and not is_kept_out else kind


@lru_cache(maxsize=4096)
def kind_of_class(cls: type) -> Kind:
    # `turn.state` records its own changes.
    if issubclass(cls, StateVersion) or hasattr(cls, "get_secret_value"):
        return Kind.PRIVATE
    if issubclass(cls, _LEAVES):
        return Kind.LEAF
    if issubclass(cls, dict):
        return Kind.MAPPING
    if issubclass(cls, list | tuple | deque | bytearray):
        return Kind.SEQUENCE
    if issubclass(cls, set | frozenset):
        return Kind.SET
    libraries = [base for base in cls.__mro__ if not clients.is_users(base)]
    if any(clients.is_named_as_client(base) or clients.closes(base) for base in libraries):
        return Kind.PRIVATE
    if _is_declared_as_data(cls):
        return Kind.OBJECT
    if clients.is_plumbing(cls) or any(map(clients.has_async_method, libraries)):
        return Kind.PRIVATE
    is_own = clients.is_users(cls) and not issubclass(cls, BaseException)
    return Kind.OBJECT if is_own else Kind.FOREIGN


def _is_declared_as_data(cls: type) -> bool:
    return dataclasses.is_dataclass(cls) or issubclass(cls, BaseModel | SimpleNamespace)


def adopt_caller() -> None:
    """Counts the package that is calling Tenure as the user's own, also if it is installed."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe()))
    packages = (name.partition(".")[0] for name in names)
    package = next((each for each in packages if each != "tenure"), "")
    if package not in clients.own_packages:
        clients.own_packages.add(package)
        kind_of_class.cache_clear()
        clients.acts_as_client.cache_clear()
