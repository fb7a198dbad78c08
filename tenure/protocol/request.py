"""What a method is given while it serves one request."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from tenure.api.end_users import EndUserService
from tenure.api.service import Caller, Service
from tenure.kernel.events import Payload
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

    def initialize(
        self, call: RpcCall, version: str, tenant: str | None, user: str | None, batches: bool
    ) -> None: ...

    def cancel(self, id: frames.Id) -> None: ...


@dataclass(slots=True, eq=False)
class RpcCall:
    """One request, while it is being served."""

    context: ServerContext
    grant: Grant
    id: frames.Id = None
    request: str | None = None
    """The client's `requestId`, which is the same each time that it sends this call."""
    subscription: Subscription | None = None
    """What goes on after the answer, until the client cancels it or leaves."""
    user: str | None = None
    """Whom a token for every tenant says that it acts for."""
    tenant: str = field(init=False)
    service: Service = field(init=False)
    connection: _Connection = field(init=False)
    """Only for methods that no HTTP route calls."""

    def act_for(
        self, tenant: str | None, user: str | None = None, meant: tuple[str, Payload] | None = None
    ) -> None:
        """Chooses the tenant, and with it the service. An end user gets the filtered one."""
        grant = self.grant
        self.tenant, self.user = grant.acting_for(tenant), user
        name = f"{grant.name}:{user}" if user else grant.name
        caller = Caller(self.tenant, name, grant.subject, bool(grant.staff), meant)
        service = self.context.service(caller)
        self.service = service if grant.staff else EndUserService(service, name)

    async def notify(self, kind: NotificationType[T], value: T) -> None:
        """Waits while the client is behind with its reading."""
        outbox = self.connection.outbox
        await self.context.pacer.enter()
        await outbox.room()
        outbox.put(frames.notification(kind.name, self.id, kind.dump(value)))
