"""Sets and removes schedules by name. A name is the tenant's, and a schedule is a session's.

So a name that is given another session moves through the old one's outbox. No tick reaches both,
and no crash leaves it with neither.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from msgspec.structs import asdict

from tenure.api.service import SCHEDULES_PAGE_MAX, Service
from tenure.kernel.command_table import COMMANDS
from tenure.kernel.commands import CallerCommand, Create
from tenure.kernel.errors import Conflict, InvalidArgument, NotFound
from tenure.kernel.events import Payload
from tenure.kernel.results import Schedule
from tenure.values import checks, cron, validation

EVERY_MIN, EVERY_MAX = 0.1, 10**9
_TRIES = 5


async def set_schedule(
    service: Service, session_id: str, create: Create, command: CallerCommand, now: float
) -> Schedule:
    """Makes the session if need be, and leaves it the only one that has the schedule."""
    wanted: Any = validation.checked(command)
    _check_timing(wanted.cron, wanted.every, wanted.tz, now)
    name, session_id = wanted.name, checks.name(session_id, "A session's id")
    await service.command(session_id, create)
    for _ in range(_TRIES):
        if others := [
            each for each in await _named(service, name) if each.session_id != session_id
        ]:
            await service.command(session_id, COMMANDS["check_room"](name, wanted.content))
            await _move(service, others[0].session_id, session_id, wanted)
            await _remove(service, others[1:])
        await service.command(session_id, wanted)
        # Callers who race to give it different sessions all keep the last in order of id.
        while len(found := await _named(service, name)) > 1:
            await _remove(service, found[:-1])
        if found:
            return found[0]
    raise Conflict(f"Others keep removing schedule {name!r}.", "Set it again when they have ended.")


async def unschedule(service: Service, name: str, expected: Payload | None) -> bool:
    return await _remove(service, await _named(service, checks.name(name, "The name")), expected)


def _check_timing(expression: str | None, every: float | None, tz: str, now: float) -> None:
    if (expression is None) == (every is None):
        raise InvalidArgument(
            "A schedule takes either cron or every.", 'Give one, as in cron="0 9 * * *".'
        )
    if expression is not None:
        cron.next_time(expression, tz, now)
    elif every is None or isinstance(every, bool) or not EVERY_MIN <= every <= EVERY_MAX:
        raise InvalidArgument(
            f"every must be from {EVERY_MIN} to {EVERY_MAX:,}, not {every!r}.",
            "Durations are in seconds.",
        )
    cron.zone(tz)


async def _named(service: Service, name: str) -> list[Schedule]:
    return await service.schedules(("", ""), SCHEDULES_PAGE_MAX, name)


async def _move(service: Service, source: str, to: str, wanted: Any) -> None:
    """It delivers the message too, so as not to wait for the outbox. The later copy is ignored."""
    with suppress(NotFound):  # One of the sessions has just been deleted.
        if message := await service.command(source, COMMANDS["move_schedule"](to, asdict(wanted))):
            id, moved = message
            await service.command(to, COMMANDS["take_over"](moved), id)


async def _remove(
    service: Service, schedules: Iterable[Schedule], expected: Payload | None = None
) -> bool:
    removed = False
    for each in schedules:
        with suppress(NotFound):  # Its session has just been deleted.
            command = COMMANDS["unschedule"](each.name, expected)
            removed |= await service.command(each.session_id, command)
    return removed
