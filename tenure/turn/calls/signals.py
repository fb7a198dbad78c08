"""`turn.receive`, and the calls that send an input or a signal to another session."""

from __future__ import annotations

import asyncio
from typing import Any

from msgspec import convert, to_builtins

from tenure.kernel import commands as c
from tenure.kernel.errors import RateLimited
from tenure.kernel.events import Json
from tenure.kernel.model import CLEARED, RECEIVE, SEND, SIGNAL, SLEEP
from tenure.kernel.results import Receipt
from tenure.turn.attempt import Attempt
from tenure.turn.calls import waits
from tenure.turn.calls.open_call import OpenCall
from tenure.values import checks, validation
from tenure.values.data import to_data
from tenure.values.returns import ANYTHING, Returns

_PAUSES = (0.25, 0.5, 1, 2, 4, 8, 15, *[30] * 119)
"""The seconds between two offers to a session that has no room. They add up to an hour."""


async def receive(attempt: Attempt, name: str, returns: Returns, timeout: float | None) -> Any:
    with OpenCall(attempt, RECEIVE, name, None) as call:
        try:
            await call.claim()
            await waits.replace_outdated(call)
            await call.settle(call.spec, timeout)
            record = await call.result()
        except asyncio.CancelledError:
            _stop_receiving(call)
            raise
        value = call.read(record, ANYTHING)
    return returns.read_given(value, f"Signal {name!r}")


def _stop_receiving(call: OpenCall) -> None:
    """Tells the session that the agent never got this call's result.

    An interrupt needs no word: what came before it was handed over, and the rest is closed.
    """
    attempt, record = call.attempt, call.record
    interrupted = attempt.cancelled and attempt.cancelling and not call.in_cleanup
    if call.id and not (attempt.stopping or interrupted or (record and record.status == CLEARED)):
        attempt.channel.ride(c.StopReceiving(attempt.spec.attempt, call.id), urgent=True)


async def send(attempt: Attempt, to: str, command: c.Send, key: object) -> Receipt:
    given = [command.input_id, command.content]
    return convert(await _deliver(attempt, SEND, SEND, to, command, given, key), Receipt)


async def signal(attempt: Attempt, to: str, command: c.Signal, key: object) -> None:
    name = checks.name(command.name, "A signal's name")
    await _deliver(attempt, SIGNAL, name, to, command, [command.id, command.value], key)


async def _deliver(
    attempt: Attempt,
    kind: str,
    name: str,
    to: str,
    command: c.Send | c.Signal,
    data: object,
    key: object,
) -> Json:
    """Offers the command until there is room. A turn would wait in vain for its own session."""
    to, content = checks.name(to, "A session's id"), to_builtins(validation.checked(command))
    given = [to, data if key is None else {"key": key}]
    identity = to_data(given, "The message or its key", "rich")
    pauses = iter(() if to == attempt.spec.key.id else _PAUSES)
    while True:
        try:
            with OpenCall(attempt, kind, name, identity) as call:
                call.content, call.spec.session = content, to
                if attempt.delivery.replay:
                    call.allow_for_added_fields(given)
                await call.claim()
                if call.record is None and attempt.delivery.replay:
                    await attempt.delivery.replay.hold_new(call, attempt.scope.refuse)
                await call.settle(call.spec)
                return call.read(await call.result(), ANYTHING)
        except RateLimited:
            if (seconds := next(pauses, None)) is None:
                raise
        await waits.plain(attempt, SLEEP, [kind, seconds], seconds=seconds, site=kind)
