"""Stands in for a session that another host owns, and passes its calls on in order."""

from __future__ import annotations

from collections import deque
from functools import partial
from random import Random
from typing import Any

from tenure.actors.registry import Ask, Registry, SessionAddress, refuse
from tenure.actors.wiring import Notice
from tenure.cluster import wire
from tenure.cluster.membership import Membership
from tenure.cluster.rpc import RemoteCall
from tenure.kernel.command_table import TABLE
from tenure.kernel.errors import DependencyUnavailable, RateLimited, UnsupportedCapability
from tenure.kernel.events import Json
from tenure.ports.runtime import Scheduler
from tenure.supervision.actor import Actor
from tenure.supervision.address import Address, OpenRequest
from tenure.supervision.supervisor import backoff

BATCH_MAX = 256
_IDLE_SECONDS_MAX = 5.0
_REFUSALS = DependencyUnavailable, RateLimited, UnsupportedCapability


class SessionProxy(Actor):
    """The actor at a session's address while another host owns the session.

    One batch is out at a time, so that what must be sent again is never overtaken.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        randomness: Random,
        registry: Registry,
        rpc: Address[RemoteCall],
        lease_keeper: Address[None],
        membership: Membership,
        address: SessionAddress,
        idle_timeout: float,
    ) -> None:
        super().__init__(scheduler)
        assert address.owner
        self._randomness, self._address, self._registry = randomness, address, registry
        self._rpc, self._lease_keeper, self._membership = rpc, lease_keeper, membership
        self._owner = address.owner
        self._idle_seconds = min(_IDLE_SECONDS_MAX, max(idle_timeout, 0.05))
        self._held: deque[OpenRequest[Ask]] = deque()
        self._busy = self._used = self._leaving = False

    def on_start(self) -> None:
        self._address.bind(self)
        self.tell(self._check_idle)

    def on_stop(self) -> None:
        """A deletion leaves no trace of its request, so a second could erase a new session."""
        for request in list(self._address.unanswered):
            if request.taken and _never_resent(request.message):
                refuse(request, DependencyUnavailable("The session's host did not answer."))

    def on_receive(self, request: OpenRequest[Ask]) -> None:
        self._used = True
        if type(request.message.command).__name__ not in wire.FORWARDED:
            request.answer()
        elif request.message.forwarded:
            # It is never passed on twice. Its sender may know better, so this host looks again too.
            self._lease_keeper.tell(Notice.HOSTS_CHANGED)
            for each in list(self._address.unanswered):
                if each.message.forwarded:
                    each.answer(error=wire.Moved(each.taken > 0))
            self._leaving = True
        else:
            while self._held and not self._held[0].open:
                self._held.popleft()
            self._held.append(request)

    def on_idle(self) -> None:
        if self._busy:
            return
        batch = [self._held.popleft() for _ in range(min(len(self._held), BATCH_MAX))]
        if batch := [request for request in batch if request.open]:
            self._send(batch)
        elif self._held:
            self.tell(self.on_idle)
        elif self._leaving and not self._address.unanswered:
            self._registry.leave(self._address)
            self.exit()

    def shut_down(self) -> None:
        self._leaving = True

    def backlog(self) -> int:
        return len(self._address.unanswered)

    def detail(self) -> dict[str, Any]:
        return {"owner": self._membership.name_of(self._owner)}

    def _send(self, batch: list[OpenRequest[Ask]]) -> None:
        asks = [wire.pack_ask(request.message, resent=request.taken > 0) for request in batch]
        for request in batch:
            request.taken += 1
        self._busy = True
        call = ["asks", self._address.key, asks]
        self._rpc.call((self._owner, call), self.as_message(partial(self._answered, batch)))

    def _answered(self, batch: list[OpenRequest[Ask]], answers: Json, _: object) -> None:
        for request, answer in zip(batch, answers or (), strict=False):
            value, error = wire.unpack_answer(answer, request.message.command)
            if isinstance(error, wire.Moved):
                request.taken -= not error.taken
            elif request.taken > 1 and isinstance(error, _REFUSALS):
                # This owner's refusal says nothing of what an earlier one did with it.
                refuse(request, error)
            else:
                request.answer(value, error)
        if any(request.open for request in batch):
            self._lease_keeper.tell(Notice.HOSTS_CHANGED)
            pause = backoff(self._address.misses, 0.005, 0.25, self._randomness)
            self._address.misses += 1
            self.after(pause, partial(self._registry.hand_over, self._address, None))
        else:
            self._busy, self._address.misses = False, 0

    def _check_idle(self) -> None:
        self._leaving |= not self._used
        self._used = False
        self.after(self._idle_seconds, self._check_idle)


def _never_resent(ask: Ask) -> bool:
    spec = TABLE.get(type(ask.command))
    return spec is not None and spec.once == "never_resent"
