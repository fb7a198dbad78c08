"""The notifications that a session's listeners get."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Literal, TypeAlias

from tenure.actors.hub import Notification
from tenure.actors.transcript import Delta, Phase
from tenure.api.service import Service
from tenure.kernel import events as e
from tenure.kernel.errors import DependencyUnavailable
from tenure.kernel.events import Event, Json, Payload
from tenure.protocol.registry import NotificationType

Notify: TypeAlias = Callable[[NotificationType[Any], Any], Awaitable[None]]

_OF_EVENT = attrgetter(*Event.__slots__)
_ENVELOPED = attrgetter(*Event.__slots__, "sensitivity")


@dataclass(slots=True)
class Envelope:
    """An event. The keys of its payload are as the log has them."""

    session_id: str
    seq: int
    type: str
    payload: Payload
    time: float
    actor: str
    trace_id: str | None
    request: str | None
    version: int
    sensitivity: str

    @classmethod
    def of(cls, event: Event) -> Envelope:
        return cls(*_ENVELOPED(event))

    def event(self) -> Event:
        return Event(*_OF_EVENT(self))


@dataclass(slots=True)
class _Delta:
    session_id: str
    text: str
    discard: int
    input_ids: tuple[str, ...]


@dataclass(slots=True)
class _Phase:
    session_id: str
    name: str
    progress: float | None
    input_ids: tuple[str, ...]
    reasoning: str = ""


@dataclass(slots=True)
class _Approval:
    session_id: str
    seq: int
    id: str
    name: str
    preview: Json
    editable: bool
    expires_at: float | None
    choices: tuple[Literal["approve", "deny"], ...] = ("approve", "deny")


@dataclass(slots=True)
class _Error:
    code: int
    message: str
    data: Payload


EVENT = NotificationType(
    "event", Envelope, "A committed event. Each comes once, in order of `seq`."
)
DELTA = NotificationType(
    "delta", _Delta, "Text from a turn, to add after taking back `discard` code points."
)
PHASE = NotificationType("agent.phase", _Phase, "What a turn says it is doing.")
APPROVAL = NotificationType("approval.requested", _Approval, "Follows the event of the same name.")
ERROR = NotificationType("error", _Error, "The subscription has ended, for this reason.")
NOTIFICATIONS: list[NotificationType[Any]] = [EVENT, DELTA, PHASE, APPROVAL, ERROR]


def _to_send(session_id: str, item: Notification) -> Iterator[tuple[NotificationType[Any], Any]]:
    if isinstance(item, Delta):
        yield DELTA, _Delta(session_id, item.text, item.discard, item.input_ids)
    elif isinstance(item, Phase):
        yield PHASE, _Phase(session_id, item.name, item.progress, item.input_ids, item.reasoning)
    else:
        yield EVENT, Envelope.of(item)
        if item.type == e.ApprovalRequested.TYPE:
            fields = map(item.payload.get, ("id", "name", "preview", "editable", "expires_at"))
            yield APPROVAL, _Approval(session_id, item.seq, *fields)  # type: ignore[arg-type]


def parse_notification(name: str, params: Json) -> Notification | None:
    """What a client received. None if it only repeats an event, or is newer than this code."""
    if name == EVENT.name:
        return EVENT.load(params).event()
    if name == DELTA.name:
        delta = DELTA.load(params)
        return Delta(delta.text, delta.discard, delta.input_ids)
    if name == PHASE.name:
        phase = PHASE.load(params)
        return Phase(phase.name, phase.progress, phase.input_ids, phase.reasoning)
    return None


class Subscription:
    """Sends a session's notifications to one client, and remembers the last seq that it sent."""

    def __init__(
        self, service: Service, session_id: str, after: int, live: bool, notify: Notify
    ) -> None:
        self._service, self._session_id, self._after = service, session_id, after
        self._live, self._notify = live, notify

    async def check(self) -> None:
        """Refuses a seq that is past the tail, while there is still an answer to say so in."""
        if self._after:
            with suppress(DependencyUnavailable):  # `follow` waits for the store, and checks then.
                await self._service.events(self._session_id, self._after)

    async def follow(self) -> None:
        async with aclosing(self._service.follow(self._session_id, self._after, self._live)) as all:
            async for notification in all:
                await self.send(notification)

    async def catch_up(self) -> None:
        """Sends the events that are stored already, and waits for no others."""
        while page := await self._service.events(self._session_id, self._after):
            for event in page:
                await self.send(event)

    async def send(self, notification: Notification) -> None:
        for kind, value in _to_send(self._session_id, notification):
            await self._notify(kind, value)
            if isinstance(notification, Event):
                self._after = notification.seq
