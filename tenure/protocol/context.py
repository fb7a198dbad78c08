"""What all of a host's connections share: the way to its service, and the limits on them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from tenure.api.service import Caller, Service
from tenure.kernel.errors import RateLimited
from tenure.kernel.events import Payload
from tenure.protocol.grants import OWNER, Grant
from tenure.protocol.rate_limit import NotificationPacer, RateLimiter


class Operations(Protocol):
    """A host's reports on its own health. Any thread's event loop may ask."""

    async def health(self) -> tuple[bool, Payload]: ...

    async def readiness(self, smoke: bool) -> tuple[bool, Payload]: ...

    async def metrics(self) -> bytes: ...

    async def bundle(self) -> Payload: ...

    async def changes(self) -> list[Payload]: ...


class _Limits(Protocol):
    """The settings that bound a server."""

    @property
    def frame_max_bytes(self) -> int: ...
    @property
    def max_connections(self) -> int: ...
    @property
    def rate_limit(self) -> int: ...


class ServerContext:
    """The service and the limits that a server's connections share, on one event loop.

    No limit applies to the home's owner, who must be able to see what is wrong.
    """

    def __init__(
        self,
        service: Callable[[Caller], Service],
        operations: Operations,
        limits: _Limits,
        on_served: Callable[[float], None] = lambda seconds: None,
    ) -> None:
        """`on_served` is told how long each call took, except for those that wait by design."""
        self.service, self.operations, self.limits = service, operations, limits
        self.on_served, self.connections = on_served, 0
        self.running = True
        """Whether a host runs behind the service, which may also read a stopped home."""
        self.kills: deque[tuple[str, str]] = deque(maxlen=1024)
        """The latest by tenant and request id. A kill can cut off its own answer, and be resent."""
        self.pacer = NotificationPacer()
        self._rate_limiter = RateLimiter(limits.rate_limit)

    @contextmanager
    def connection(self, grant: Grant) -> Iterator[None]:
        """Counts a connection while it is open, or refuses it at the limit."""
        if self.connections >= self.limits.max_connections and grant is not OWNER:
            raise RateLimited(
                f"The host has {self.connections:,} connections open, which is its limit.",
                "Try again later, or raise max_connections.",
            )
        self.connections += 1
        try:
            yield
        finally:
            self.connections -= 1

    def charge(self, grant: Grant) -> None:
        """Counts a request against the caller's rate limit."""
        caller = grant.tenant, grant.name, grant.session
        if grant is not OWNER and not self._rate_limiter.admits(caller):
            raise RateLimited(
                f"The caller has sent more than {self._rate_limiter.rate:,} requests a second.",
                "Slow down, or raise rate_limit.",
            )
