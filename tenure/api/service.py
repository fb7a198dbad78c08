"""What a `Runtime` needs from a host, in this process or across a connection: a `Service`."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, TypeVar

from msgspec.structs import astuple

from tenure.actors.hub import Hub, Notification
from tenure.actors.ingress import Ingress
from tenure.actors.journal_writer import Journal
from tenure.actors.registry import Registry
from tenure.actors.transcript import Delta
from tenure.actors.wiring import Ports
from tenure.journal.reading import Reader
from tenure.kernel.command_table import TABLE
from tenure.kernel.commands import CallerCommand, Create
from tenure.kernel.events import LOCAL, Event, Payload, SessionKey
from tenure.kernel.results import (
    Deletion,
    LimitUse,
    PastTurn,
    Pending,
    Receipt,
    Result,
    Schedule,
    SessionInfo,
    Snapshot,
    TenantInfo,
)
from tenure.ports.runtime import Done
from tenure.ports.store import AuditQuery, SessionQuery
from tenure.supervision.actor import Node
from tenure.supervision.tree import SupervisionTree
from tenure.values import validation
from tenure.values.files import File

if TYPE_CHECKING:
    from tenure.api.search import Indexer
    from tenure.cluster.peers import Peers

T = TypeVar("T")

DEFAULT_TENANT = "default"
PAGE_MAX = 1000
SCHEDULES_PAGE_MAX = 100

PendingCursor: TypeAlias = tuple[float | None, str, str]
"""The place of the last item of a page. A client that gives no time has it looked up."""


class Caller(NamedTuple):
    """Whose sessions these are, and whom the log is to name for what is done to them."""

    tenant: str = DEFAULT_TENANT
    name: str = "local"
    subject: str = LOCAL
    """What the access policy calls the caller."""
    staff: bool = True
    meant: tuple[str, Payload] | None = None
    """A session's id, and what they saw of it. If that has changed, it refuses their commands."""


class ServiceParts(NamedTuple):
    """The parts of a host that its `LocalService`s use."""

    ports: Ports
    ingress: Ingress
    registry: Registry
    journal: Journal
    hub: Hub
    reader: Reader
    tree: SupervisionTree
    peers: Peers | None
    stack: Callable[[SessionKey, Done], None]
    describe_limits: Callable[[], dict[str, Payload] | None]
    """This host's part in the shared limits. It is called on the scheduler."""
    cancel_timeout: float
    trace: Callable[[SessionKey, CallerCommand], AbstractContextManager[str | None]]
    """Wraps a command, and gives the trace id that its events are to carry."""
    indexer: Callable[[], Indexer]
    """Gives the host's one indexer, which the first call starts."""
    on_receipt: Callable[[Receipt], None]
    erase: Callable[[list[SessionKey]], Awaitable[bool]]
    """Removes what deleted sessions have left, and returns whether nothing remains."""
    erase_tenant: Callable[[str], Awaitable[None]]
    """Removes what a tenant has besides its sessions."""
    reload: Callable[[], Awaitable[str]]
    diagnostics: Callable[[], Awaitable[dict[str, Any]]]


class Service(Protocol):
    """One caller's view of a host. It checks arguments, since they may come off a wire.

    It also has a method for each query of the command table, which `submit` finds by its name.
    """

    def for_tenant(self, tenant: str) -> Service:
        """The same caller's view of another tenant."""

    async def command(
        self, session_id: str, command: CallerCommand, request: str | None = None
    ) -> Any:
        """Sends a command and returns its reply. A client that may resend it gives a `request`."""

    async def fork(
        self, session_id: str, new_id: str, after_turn: int | None, request: str | None = None
    ) -> None: ...

    async def rewind(
        self, session_id: str, after_turn: int, effects: str, request: str | None = None
    ) -> None: ...

    async def delete_tenant(self, tenant: str) -> Deletion: ...

    async def result(self, session_id: str, input_id: str) -> Result: ...

    async def snapshot(self, session_id: str) -> Snapshot: ...

    async def history(
        self, session_id: str, last: int | None, before: int | None, calls: bool, file_ids: bool
    ) -> list[PastTurn]:
        """At most `PAGE_MAX` turns."""

    async def upload(self, session_id: str, file: File) -> Payload: ...

    async def download(self, session_id: str, id: str) -> File: ...

    async def events(self, session_id: str, after: int) -> list[Event]:
        """The next page of events, which is empty at the tail."""

    def follow(self, session_id: str, after: int, live: bool) -> AsyncGenerator[Notification]:
        """Every later event once and in order, for good. With `live`, deltas and phases too."""

    def stream(self, session_id: str, input_id: str) -> AsyncGenerator[Delta]: ...

    async def sessions(self, query: SessionQuery, limit: int) -> list[SessionInfo]: ...

    async def count_sessions(self, query: SessionQuery) -> int: ...

    async def audit(self, query: AuditQuery, limit: int) -> list[Event]: ...

    async def pending(self, after: PendingCursor, limit: int) -> list[Pending]: ...

    async def app_versions(self) -> dict[str, int]: ...

    async def tenants(self, after: str, limit: int, waiting: bool) -> list[TenantInfo]: ...

    async def totals(self) -> TenantInfo: ...

    async def schedule(self, session_id: str, create: Create, command: CallerCommand) -> Schedule:
        """Takes a `set_schedule` command, and removes that name from any other session."""

    async def schedules(
        self, after: tuple[str, str], limit: int, name: str | None
    ) -> list[Schedule]: ...

    async def unschedule(self, name: str, expected: Payload | None = None) -> bool: ...

    async def tree(self, limit: int | None, path: str | None = None) -> Node: ...

    async def kill(self, path: str, incarnation: str | None = None) -> None: ...

    async def limits(self) -> list[LimitUse]: ...

    async def reload(self) -> str: ...

    async def diagnostics(self) -> dict[str, Any]: ...


Held: TypeAlias = dict[object, asyncio.Future[None]]
"""For each session with a command that is still being prepared, the last command in line."""


async def in_order(held: Held, key: object, prepare: Awaitable[T]) -> T:
    """Prepares a command once those before it are on their way, so that none overtakes another.

    The caller must queue the command before it next awaits.
    """
    loop = asyncio.get_running_loop()
    earlier, done = held.get(key), loop.create_future()
    held[key] = done
    preparing = asyncio.ensure_future(prepare)
    if earlier and earlier.get_loop() is not loop:
        earlier = None

    def leave(_: object = None) -> None:
        done.set_result(None)
        if held.get(key) is done:
            del held[key]

    try:
        if earlier:
            await asyncio.wait([earlier])
        return await preparing
    finally:
        preparing.cancel()
        if earlier and not earlier.done():  # Cancelled, it still holds its place.
            earlier.add_done_callback(leave)
        else:
            leave()


def submit(
    service: Service, session_id: str, command: CallerCommand, request: str | None = None
) -> Awaitable[Any]:
    """Hands any command or query of the table to the method of the service that takes it."""
    spec = TABLE[type(command)]
    if spec.rule:
        return service.command(session_id, command, request)
    query: Callable[..., Awaitable[Any]] = getattr(service, spec.name)
    return query(session_id, *astuple(validation.checked(command)))
