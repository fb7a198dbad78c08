"""What all of a host's connections share: the way to its service, and the limits on them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from tenure.api.service import Caller, Service
from tenure.kernel.errors import RateLimited
from tenure.kernel.events import Payload
from tenure.protocol.grants import OWNER, Grant
from tenure.protocol.server.rate_limit import Throttle, Turnstile


class Operations(Protocol):
    """What a host says of itself. Any thread's event loop may ask."""

    async def health(self) -> tuple[bool, Payload]: ...

    async def readiness(self, smoke: bool) -> tuple[bool, Payload]: ...

    async def metrics(self) -> bytes: ...

    async def bundle(self) -> Payload: ...


class Bounds(NamedTuple):
    frame_max_bytes: int
    max_connections: int
    rate_limit: int


class ServerContext:
    """It belongs to one event loop. The home's owner is always let in, to see what is wrong."""

    def __init__(
        self,
        service: Callable[[Caller], Service],
        operations: Operations,
        bounds: Bounds,
        on_served: Callable[[float], None] = lambda seconds: None,
    ) -> None:
        self.service, self.operations, self.bounds = service, operations, bounds
        self.connections = 0
        self.on_served = on_served
        """Told how long each call took, bar those that wait by design."""
        self.kills: deque[tuple[str, str]] = deque(maxlen=1024)
        """The latest by tenant and request id. A kill can cut off its own answer, and be resent."""
        self.turnstile = Turnstile()
        self._throttle = Throttle(bounds.rate_limit)

    @contextmanager
    def connection(self, grant: Grant) -> Iterator[None]:
        if self.connections >= self.bounds.max_connections and grant is not OWNER:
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
        caller = grant.tenant, grant.name, grant.session
        if grant is not OWNER and not self._throttle.admits(caller):
            raise RateLimited(
                f"The caller has sent more than {self._throttle.rate:,} requests a second.",
                "Slow down, or raise rate_limit.",
            )
