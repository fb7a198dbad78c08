"""Tells clients and their credentials from the data that looks like them."""

from __future__ import annotations

import inspect
import re
import sys
from functools import lru_cache

_METHODS = ("close", "aclose", "dispose", "__enter__", "__aenter__")
_NAMES = ("Client", "Pool", "Connection")
_PLUMBING = {
    "_asyncio",
    "_thread",
    "asyncio",
    "concurrent",
    "logging",
    "queue",
    "ssl",
    "tenure",
    "threading",
}


CURSOR = re.compile(r"(?i)((page|next|continuation|pagination|resume|sync)[_-]?token|cursor)$")
"""Names of a place in a listing, which is data."""
CREDENTIAL = re.compile(
    r"(?i)((access|refresh|(?<![a-z])id|auth|api|bearer|session|csrf)[_-]?token"
    r"|(api|access|secret|private)[_-]?key"
    r"|(client|api|app)[_-]?secret|password|credentials?|authorization|bearer|jwt|dsn)$"
)
CLIENTS_CREDENTIAL = re.compile(r"(?i)^_*(default_)?(token|secret|auth|headers|cookies?)$")
"""Names of a credential in a client, which other objects may use for data."""
MAYBE_CREDENTIAL = re.compile(r"(?i)(token|secret|auth|headers|cookies?)$")

own_packages: set[str] = set()
"""Those that are the user's although they are installed."""


def is_users(cls: type) -> bool:
    """Whether the user wrote the class. What a library's objects hold is not the turn's data."""
    return is_users_module(cls.__module__)


def is_users_module(name: str) -> bool:
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names or package == "tenure":
        return False
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return package in own_packages or not ("site-packages" in file or "dist-packages" in file)


def is_plumbing(cls: type) -> bool:
    """Whether it is a lock, a queue, a logger or the like, which data may hold too."""
    return cls.__module__.partition(".")[0] in _PLUMBING


@lru_cache(maxsize=4096)
def is_named_as_client(cls: type) -> bool:
    return any(base.__name__.endswith(_NAMES) for base in cls.__mro__)


@lru_cache(maxsize=4096)
def acts_as_client(cls: type) -> bool:
    """Whether the user gave it a client's methods. That is no proof: a `Ticket` closes too."""
    return any(closes(base) or has_async_method(base) for base in filter(is_users, cls.__mro__))


def closes(cls: type) -> bool:
    return any(callable(vars(cls).get(name)) for name in _METHODS)


def has_async_method(cls: type) -> bool:
    return any(map(inspect.iscoroutinefunction, vars(cls).values()))
