"""What several hosts on one store need, to find each other and to pass work on.

None of it bears on safety, which rests on the store's conditional append. It decides only how
soon, and where, work runs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol


class Member(NamedTuple):
    """A host as the leases show it. `info` is what it gave at its last renewal."""

    host: str
    status: Literal["alive", "dead", "silent"]
    """As `Head.owner_is`. `dead` is certain: the host has left, or its process is known gone."""
    info: bytes


class Leases(Protocol):
    """Records which hosts are alive, by leases that each must renew.

    Every method blocks, and raises `StoreDown`. Time is the store's, never a host's.
    """

    def renew(self, host: str, ttl: float, info: bytes) -> None:
        """Takes or extends the host's lease. It never queues behind other users of the store."""

    def leave(self, host: str) -> None:
        """Marks the host dead at once."""

    def members(self) -> list[Member]:
        """Every live host, and perhaps some that are gone."""


class Bus(Protocol):
    """Carries messages between hosts. It may lose, repeat or reorder them."""

    def listen(self, host: str, on_message: Callable[[bytes], None]) -> None:
        """Does not block. `on_message` may be called from any thread."""

    def send(self, host: str, message: bytes) -> None:
        """May block briefly, and raise `DependencyUnavailable`. A message may be 200 MB."""

    def close(self) -> None: ...
