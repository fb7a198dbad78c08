"""What a method is given while it serves one request."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol, TypeVar, cast

from tenure.api.end_users import EndUserService
from tenure.api.service import Caller, Service
from tenure.protocol import frames
from tenure.protocol.channel import FrameWriter
from tenure.protocol.context import ServerContext
from tenure.protocol.grants import Grant
from tenure.protocol.notifications import Subscription
from tenure.protocol.registry import NotificationType

T = TypeVar("T")


class _Connection(Protocol):
    """What a method may ask of the connection that its request came by."""

    outbox: FrameWriter

    def initialize(self, tenant: str | None, user: str | None, batches: bool) -> None: ...

    def cancel(self, id: frames.Id) -> None: ...


class Peer:
    """A caller, for one HTTP request or for the length of a connection."""

    service: Service
    tenant: str

    def __init__(self, context: ServerContext, grant: Grant) -> None:
        self.context, self.grant = context, grant

    def act_for(self, tenant: str | None, user: str | None = None) -> None:
        """Chooses the tenant, and with it the service. An end user gets the filtered one."""
        grant = self.grant
        self.tenant = grant.acting_for(tenant)
        name = f"{grant.name}:{user}" if user else grant.name
        service = self.context.service(Caller(self.tenant, name, grant.subject, bool(grant.staff)))
        self.service = service if grant.staff else EndUserService(service, name)


@dataclass(slots=True, eq=False)
class RpcCall:
    """One request, while it is being served."""

    peer: Peer
    id: frames.Id = None
    request: str | None = None
    """The client's `requestId`, which is the same each time that it sends this call."""
    subscription: Subscription | None = None
    """What goes on after the answer, until the client cancels it or leaves."""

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
    def context(self) -> ServerContext:
        return self.peer.context

    @property
    def connection(self) -> _Connection:
        """Only for methods that no HTTP route calls."""
        return cast(_Connection, self.peer)

    async def notify(self, kind: NotificationType[T], value: T) -> None:
        """Waits while the client is behind with its reading."""
        outbox = self.connection.outbox
        await self.context.pacer.enter()
        await outbox.room()
        outbox.put(frames.notification(kind.name, self.id, kind.dump(value)))
