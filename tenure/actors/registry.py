"""The way to a session's actor, which is started on demand under `/sessions/<tenant>`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from tenure.actors.wiring import Notice, Ports
from tenure.kernel.commands import CallerCommand, Command, Wake
from tenure.kernel.errors import DependencyUnavailable, RateLimited, TenureError
from tenure.kernel.events import RUNTIME, Origin, SessionKey
from tenure.ports.runtime import Done
from tenure.supervision.actor import Ref
from tenure.supervision.address import Address, Request
from tenure.supervision.supervisor import Child, Intensity, Restart, Supervisor, supervisor_of

MAILBOX_MAX = 10_000


class Ask(NamedTuple):
    command: Command
    origin: Origin = RUNTIME
    resent: bool = False
    """It may have been heard before, by another host or through another connection."""
    forwarded: bool = False
    """Another host's relay sent it."""
    root: str = ""
    """Of the plan whose attempt sent it. A session made after a deletion repeats its numbers."""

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
    def __init__(self, key: SessionKey) -> None:
        super().__init__()
        self.key = key
        self.owner: str | None = None
        """The other host that has the session, if one does. The actor is then a relay."""
        self.misses = 0

    def refuse_callers(self, error: TenureError) -> None:
        for request in list(self.unanswered):
            if request.message.from_caller:
                refuse(request, error)


def refuse(request: Request[Ask], error: TenureError) -> None:
    """Says plainly whether the refusal is sure: a request that was taken may have been stored."""
    if (request.taken or request.message.resent) and not isinstance(error, InDoubt):
        error = in_doubt(error.message)
    else:
        error = type(error)(error.message, error.suggestion)
    request.answer(error=error)


def ignore(value: object, error: BaseException | None) -> None:
    """A `Done` for those who want no answer."""


class Registry:
    """Holds an address for each session in memory. It is no actor, so it survives them all.

    An actor leaves only when its address has no unanswered request, and both that check and every
    arrival happen on the scheduler. So no message can slip in between and be lost.
    """

    def __init__(
        self, ports: Ports, make: Callable[[SessionAddress, BaseException | None], Ref]
    ) -> None:
        self._ports, self._make = ports, make
        self._addresses: dict[str, dict[str, SessionAddress]] = {}
        self._top: Supervisor | None = None
        self.size = 0

    def ask(self, key: SessionKey, ask: Ask, reply: Done) -> None:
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
        self.size -= 1
        if not self._addresses[tenant]:
            self._ports.scheduler.soon(self._drop_if_empty, tenant)

    def hand_over(self, address: SessionAddress, owner: str | None) -> None:
        """Replaces the address's actor: with a relay to `owner`, or with one that looks again."""
        assert address.actor
        address.owner = owner
        address.actor.exit()
        self._start(address)

    def supervisor(self, cause: BaseException | None) -> Ref:
        top = self._supervising(lambda: map(self._tenant, self._addresses))
        self._top = supervisor_of(top)
        return top

    def _start(self, address: SessionAddress) -> None:
        """A supervisor that is down just now starts every address as it comes back."""
        if self._top:
            self._top.add(self._tenant(address.key.tenant))
            if isinstance(tenant := self._top.child(address.key.tenant), Supervisor):
                tenant.add(self._session(address))

    def _tenant(self, tenant: str) -> Child:
        def sessions() -> Iterator[Child]:
            if not (addresses := self._addresses.get(tenant, {})):
                self._ports.scheduler.soon(self._drop_if_empty, tenant)
            return map(self._session, addresses.values())

        return Child(tenant, lambda cause: self._supervising(sessions), Restart.TRANSIENT)

    def _drop_if_empty(self, tenant: str) -> None:
        if not self._addresses.get(tenant):
            self._addresses.pop(tenant, None)
            if supervisor := self._top and self._top.child(tenant):
                supervisor.exit()

    def _session(self, address: SessionAddress) -> Child:
        return Child(address.key.id, partial(self._make, address), Restart.TRANSIENT)

    def _supervising(self, children: Callable[[], Iterator[Child]]) -> Ref:
        ports = self._ports
        intensity = Intensity(per_child=True)
        return Supervisor.start(ports.scheduler, ports.randomness, children, intensity=intensity)
