"""The way to a session's actor, which is started on demand under `/sessions/<tenant>`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from random import Random

from msgspec import Struct

from tenure.actors.wiring import Notice
from tenure.kernel.commands import CallerCommand, Command, Wake
from tenure.kernel.errors import DependencyUnavailable, RateLimited, TenureError
from tenure.kernel.events import RUNTIME, Origin, SessionKey
from tenure.ports.runtime import Done, Scheduler
from tenure.supervision.actor import Ref
from tenure.supervision.address import Address, OpenRequest
from tenure.supervision.supervisor import Child, Intensity, Restart, Supervisor, supervisor_of

MAILBOX_MAX = 10_000


class Ask(Struct, frozen=True, gc=False):
    """A command on its way to a session, with who sent it and how."""

    command: Command
    origin: Origin = RUNTIME
    resent: bool = False
    """It may have been received before, by another host or through another connection."""
    forwarded: bool = False
    """Another host's proxy sent it."""
    root: str = ""
    """The `root` of the attempt that sent it, which tells a deleted session from its successor."""

    @property
    def from_caller(self) -> bool:
        return isinstance(self.command, CallerCommand)


class InDoubt(DependencyUnavailable):
    """The call got no answer, and may yet take effect."""


def in_doubt(cause: str) -> InDoubt:
    return InDoubt(
        f"{cause} It is not known whether this call took effect.",
        "Send an input again with the same input_id; look at the session for anything else.",
    )


class SessionAddress(Address[Ask]):
    """One session's queue of unanswered requests, and the actor that serves it for now."""

    def __init__(self, key: SessionKey) -> None:
        super().__init__()
        self.key = key
        self.owner: str | None = None
        """The other host that has the session, if one does. The actor is then a proxy."""
        self.misses = 0
        """How many times in a row a proxy has failed to reach the owner."""

    def refuse_callers(self, error: TenureError) -> None:
        for request in list(self.unanswered):
            if request.message.from_caller:
                refuse(request, error)


def refuse(request: OpenRequest[Ask], error: TenureError) -> None:
    """Answers with an error, which is `InDoubt` if the request may have been stored already."""
    if (request.taken or request.message.resent) and not isinstance(error, InDoubt):
        error = in_doubt(error.message)
    else:
        error = type(error)(error.message, error.suggestion)
    request.answer(error=error)


def ignore(value: object, error: BaseException | None) -> None:
    """A `Done` for those who want no answer."""


class Registry:
    """Holds an address for each session in memory. It outlives every actor.

    An actor leaves only when its address has no unanswered request, and both that check and every
    arrival happen on the scheduler. So no message can slip in between and be lost.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        randomness: Random,
        start_actor: Callable[[SessionAddress, BaseException | None], Ref],
    ) -> None:
        self._scheduler, self._randomness, self._start_actor = scheduler, randomness, start_actor
        self._addresses: dict[str, dict[str, SessionAddress]] = {}
        self._supervisor: Supervisor | None = None
        self.size = 0

    def ask(self, key: SessionKey, ask: Ask, reply: Done) -> None:
        """Queues a command at the session's address, and starts its actor if it has none."""
        try:
            address = self._addresses[key.tenant][key.id]
        except KeyError:
            address = self._addresses.setdefault(key.tenant, {})[key.id] = SessionAddress(key)
            self.size += 1
            address.call(ask, reply)
            return self._start(address)
        if len(address.unanswered) >= MAILBOX_MAX and ask.from_caller:
            full = f"Session {key.id!r} has {MAILBOX_MAX:,} calls that are not answered yet."
            return reply(None, RateLimited(full, "Wait for their answers before you send more."))
        return address.call(ask, reply)

    def wake(self, key: SessionKey, reply: Done = ignore) -> None:
        """Has a session load, if need be, and look for work that is due."""
        self.ask(key, Ask(Wake()), reply)

    def address(self, key: SessionKey) -> SessionAddress | None:
        return self._addresses.get(key.tenant, {}).get(key.id)

    def addresses(self) -> list[SessionAddress]:
        return [address for tenant in self._addresses.values() for address in tenant.values()]

    def notify(self, notice: Notice) -> None:
        """Tells the actor of every session that this host has in memory, but no proxy."""
        for address in self.addresses():
            if not address.owner:
                address.tell(notice)

    def leave(self, address: SessionAddress) -> None:
        tenant = address.key.tenant
        del self._addresses[tenant][address.key.id]
        address.actor = None  # The actor refers to its address, and the cycle would outlive them.
        self.size -= 1
        if not self._addresses[tenant]:
            self._scheduler.soon(self._drop_if_empty, tenant)

    def hand_over(self, address: SessionAddress, owner: str | None) -> None:
        """Replaces the address's actor: with a proxy to `owner`, or with one that looks again."""
        assert address.actor
        address.owner = owner
        address.actor.exit()
        self._start(address)

    def start_branch(self, cause: BaseException | None) -> Ref:
        """Starts `/sessions`, and an actor for every address that there is."""
        top = self._start_supervisor(lambda: map(self._tenant, self._addresses))
        self._supervisor = supervisor_of(top)
        return top

    def _start(self, address: SessionAddress) -> None:
        """Starts the address's actor. A supervisor that is down does so when it comes back."""
        if self._supervisor:
            self._supervisor.add(self._tenant(address.key.tenant))
            if isinstance(tenant := self._supervisor.child(address.key.tenant), Supervisor):
                tenant.add(self._session(address))

    def _tenant(self, tenant: str) -> Child:
        def sessions() -> Iterator[Child]:
            if not (addresses := self._addresses.get(tenant, {})):
                self._scheduler.soon(self._drop_if_empty, tenant)
            return map(self._session, addresses.values())

        return Child(tenant, lambda cause: self._start_supervisor(sessions), Restart.TRANSIENT)

    def _drop_if_empty(self, tenant: str) -> None:
        if not self._addresses.get(tenant):
            self._addresses.pop(tenant, None)
            if supervisor := self._supervisor and self._supervisor.child(tenant):
                supervisor.exit()

    def _session(self, address: SessionAddress) -> Child:
        return Child(address.key.id, partial(self._start_actor, address), Restart.TRANSIENT)

    def _start_supervisor(self, children: Callable[[], Iterator[Child]]) -> Ref:
        intensity = Intensity(per_child=True)
        return Supervisor.start(self._scheduler, self._randomness, children, intensity=intensity)
