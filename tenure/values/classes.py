"""Names classes in records, and finds them again among those loaded. Nothing is imported."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from importlib.util import find_spec
from zlib import crc32

_SIBLINGS_MAX = 64


def name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def unparametrised(kind: type) -> type:
    """`Page` for `Page[int]`, which pydantic makes a class of its own."""
    return getattr(kind, "__pydantic_generic_metadata__", {}).get("origin") or kind


def find(name: str, annotated: Sequence[type]) -> type | None:
    """The class of this name. `annotated` holds the classes that the return annotation leads to.

    They settle which class is meant where a function defines its own, and stand for one that has
    moved to another module.
    """
    qualified = name.partition(":")[2]
    return (
        _first(name, annotated)
        or in_module(name)
        or _first(name, descendants(annotated))
        or next((kind for kind in annotated if kind.__qualname__ == qualified), None)
    )


def can_be_found(kind: type, annotated: Sequence[type]) -> bool:
    return in_module(name_of(kind)) is kind or any(base in annotated for base in kind.__mro__)


def descendants(kinds: Iterable[type]) -> Iterator[type]:
    """The classes and their subclasses, with the newest of any siblings first."""
    unvisited = list(kinds)
    while unvisited:
        yield (kind := unvisited.pop())
        unvisited += type.__subclasses__(kind)


def siblings_of(kind: type) -> list[str]:
    """Short digests of the names of its module's other exceptions that have the same bases.

    None of those can later be this one under a new name. `*` stands for too many to list.
    """
    alike = (each for each in _defined_in(kind.__module__) if each.__bases__ == kind.__bases__)
    digests = sorted(_digest(each) for each in alike if each is not kind)
    return digests if len(digests) <= _SIBLINGS_MAX else ["*"]


def successor(lineage: Sequence[str], siblings: Sequence[str] | None) -> type | None:
    """The exception class that has taken the place of one which its module has lost.

    `lineage` names the lost class and its bases. The successor has such bases, and has either its
    name in another module, or a name that its module did not have, as far as `siblings` tells. Of
    several, it is the one that the calling code mentions, as an `except` clause does. Where that
    leaves any doubt, there is none.
    """
    module, _, name = lineage[0].partition(":")
    if "<locals>" in name or not _is_loaded_or_gone(module):
        return None
    base = next(filter(None, map(in_module, lineage[1:])), Exception)

    def has_its_bases(kind: type) -> bool:
        depth = sum(issubclass(each, Exception) for each in kind.__mro__)
        return issubclass(kind, base) and depth == len(lineage)

    moved = (kind for kind in descendants([base]) if kind.__qualname__ == name)
    found = {kind for kind in moved if in_module(name_of(kind)) is kind}
    if siblings is not None and "*" not in siblings:
        found |= {kind for kind in _defined_in(module) if _digest(kind) not in siblings}
    found = set(filter(has_its_bases, found))
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    if len(found) > 1:
        found = {k for k in found if any(k.__name__ in each.f_code.co_names for each in frames)}
    if len(found) > 1:
        found = {k for k in found if any(each.f_globals.get(k.__name__) is k for each in frames)}
    return found.pop() if len(found) == 1 else None


def _is_loaded_or_gone(module: str) -> bool:
    """One that is there and not loaded may still have the class."""
    parent = module.rpartition(".")[0]
    if module in sys.modules:
        return True
    if parent and parent not in sys.modules:
        return _is_loaded_or_gone(parent)
    try:
        return find_spec(module) is None
    except (ImportError, ValueError):
        return True


def _defined_in(module: str) -> set[type]:
    values = list(getattr(sys.modules.get(module), "__dict__", {}).values())
    kinds = (each for each in values if issubclass(type(each), type))
    return {kind for kind in kinds if issubclass(kind, Exception) and kind.__module__ == module}


def _digest(kind: type) -> str:
    return f"{crc32(kind.__qualname__.encode()) & 0xFFFFFF:x}"


def _first(name: str, kinds: Iterable[type]) -> type | None:
    return next((kind for kind in kinds if name_of(kind) == name), None)


def in_module(name: str) -> type | None:
    """Looks the class up in namespaces, and not by `getattr`, which may import a module."""
    module, _, qualified = name.partition(":")
    found: object = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None
