"""What a method is given while it serves one request."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeVar, cast

from tenure.api.end_users import EndUserService
from tenure.api.service import Caller, Service
from tenure.protocol import frames
from tenure.protocol.grants import Grant
from tenure.protocol.registry import NotificationType
from tenure.protocol.server.context import ServerContext

if TYPE_CHECKING:
    from tenure.protocol.server.connection import Connection

T = TypeVar("T")


class _Subscription(Protocol):
    """What goes on after a call's answer, until the client cancels it or leaves."""

    async def follow(self) -> None: ...

    async def catch_up(self) -> None:
        """Sends what is already there, for a client that has said its last."""


class Peer:
    """A caller, for one HTTP request or for the length of a connection."""

    service: Service
    tenant: str

    def __init__(self, gateway: ServerContext, grant: Grant) -> None:
        self.gateway, self.grant = gateway, grant

    def act_for(self, tenant: str | None, user: str | None = None) -> None:
        grant = self.grant
        self.tenant = grant.acting_for(tenant)
        name = f"{grant.name}:{user}" if user else grant.name
        service = self.gateway.service(Caller(self.tenant, name, grant.subject, bool(grant.staff)))
        self.service = service if grant.staff else EndUserService(service, name)


@dataclass(slots=True, eq=False)
class RpcCall:
    peer: Peer
    id: frames.Id = None
    request: str | None = None
    """The client's `requestId`, which is the same each time that it sends this call."""
    subscription: _Subscription | None = None

    @property
    def service(self) -> Service:
        return self.peer.service

    @property
    def grant(self) -> Grant:
        return self.peer.grant

    @property
    def tenant(self) -> str:
        return self.peer.tenant

    @property
    def gateway(self) -> ServerContext:
        return self.peer.gateway

    @property
    def connection(self) -> Connection:
        """Only for methods that no HTTP route calls."""
        return cast("Connection", self.peer)

    async def notify(self, kind: NotificationType[T], value: T) -> None:
        """Waits while the client is behind with its reading."""
        outbox = self.connection.outbox
        await self.gateway.turnstile.enter()
        await outbox.room()
        outbox.put(frames.notification(kind.name, self.id, kind.dump(value)))
