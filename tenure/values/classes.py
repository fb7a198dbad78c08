"""Names classes in records, and finds them again among those loaded. Nothing is imported."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence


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
        or _in_module(name)
        or _first(name, descendants(annotated))
        or next((kind for kind in annotated if kind.__qualname__ == qualified), None)
    )


def can_be_found(kind: type, annotated: Sequence[type]) -> bool:
    return _in_module(name_of(kind)) is kind or any(base in annotated for base in kind.__mro__)


def descendants(kinds: Iterable[type]) -> Iterator[type]:
    """The classes and their subclasses, with the newest of any siblings first."""
    unvisited = list(kinds)
    while unvisited:
        yield (kind := unvisited.pop())
        unvisited += type.__subclasses__(kind)


def _first(name: str, kinds: Iterable[type]) -> type | None:
    return next((kind for kind in kinds if name_of(kind) == name), None)


def _in_module(name: str) -> type | None:
    """Looks the class up in namespaces, and not by `getattr`, which may import a module."""
    module, _, qualified = name.partition(":")
    found: object = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None
