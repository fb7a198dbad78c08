"""The calls that run no function, such as approvals, sleeps and children."""

from __future__ import annotations

import linecache
import sys
import traceback
from itertools import islice, takewhile
from types import FrameType
from typing import Any

from msgspec.structs import replace

from tenure.kernel import commands as c
from tenure.kernel import events as e
from tenure.kernel.events import Json
from tenure.kernel.identity import call_family, digest
from tenure.kernel.model import APPROVAL, CHILD, CLEANUP, QUESTION, SLEEP, STEERING, Call
from tenure.kernel.rules.children import child_id
from tenure.turn.attempt import Attempt
from tenure.turn.calls.open_call import OpenCall
from tenure.values.data import copy_of, to_data
from tenure.values.returns import Returns

PREVIEW_BYTES_MAX = 1024 * 1024

_NOT_THE_AGENT = ("asyncio.", "anyio.", "tenure.turn.")


async def plain(attempt: Attempt, kind: str, identity: Json, **fields: Json) -> Call:
    """A call that needs nothing but these `fields` of its `CallSpec`."""
    with OpenCall(attempt, kind, kind, identity) as call:
        call.spec = replace(call.spec, **fields)
        await call.claim()
        await call.settle(call.spec)
        return await call.result()


async def steering(attempt: Attempt, key: Json = None) -> list[Json]:
    """Takes the steering that is waiting."""
    call = await plain(attempt, STEERING, key, **({} if key is None else {"key": key}))
    attempt.emitter.steered(call.outcome.input_ids or [])
    return list(copy_of(call.outcome.value))


async def sleep(attempt: Attempt, seconds: float, caller: FrameType) -> None:
    """One that other code has put where the turn has already been takes no time."""
    with OpenCall(attempt, SLEEP, SLEEP, seconds) as call:
        call.spec = replace(call.spec, seconds=seconds, site=_site(caller))
        await call.claim()
        if call.record is None and attempt.on_trial and attempt.delivery.replaying().passes(call):
            call.spec.seconds = 0
        await call.settle(call.spec)
        await call.result()


def _site(caller: FrameType) -> str:
    """The text of the lines that led to a sleep tells one whose length varies from a new one."""
    stack = (frame for frame, _ in traceback.walk_stack(caller))
    own = takewhile(lambda f: not f.f_globals.get("__name__", "").startswith(_NOT_THE_AGENT), stack)
    lines = [linecache.getline(f.f_code.co_filename, f.f_lineno).strip() for f in islice(own, 4)]
    return digest(lines)[:8]


async def approval(
    attempt: Attempt, name: str, preview: object, timeout: float | None = None, **terms: Json
) -> Call:
    """The name and the preview identify the call, and its `terms` do not."""
    shown = to_data(preview, "The preview", "rich", PREVIEW_BYTES_MAX)
    with OpenCall(attempt, APPROVAL, name, shown) as call:
        call.spec = replace(call.spec, preview=shown, **{"editable": False} | terms)
        if attempt.delivery.replay:
            call.allow_for_added_fields(preview)
        await call.claim()
        if call.record is None and (replay := attempt.delivery.replay):
            # One of this name that the replay never asks for showed a preview that is outdated.
            while replay.approvals.get(call.name) and call.spec.replaces is None:
                await replay.hold_undecided(call, call.name)
            if attempt.on_trial and not call.spec.replaces:  # No one is asked on a wrong path.
                await replay.hold_new(call, attempt.scope.refuse)
            elif not attempt.delivery.caught_up:
                await replay.hold_early(call)
        await call.settle(call.spec, timeout)
        return await call.result()


async def replace_outdated(call: OpenCall) -> None:
    """Has a new question or `receive` close those that its task had open under earlier code.

    They would otherwise take the answer or the signal that this one waits for. On trial, only a
    question that is worded anew may take another's place.
    """
    attempt, replay = call.attempt, call.attempt.delivery.replay
    if call.record or not replay:
        return

    def unasked() -> list[Call]:
        place = call.kind, call.task, call.spec.inside
        return [
            each for each in replay.unasked() if (each.kind, each.task, each.spec.inside) == place
        ]

    if attempt.on_trial and not (call.kind == QUESTION and unasked()):
        await replay.hold_new(call, attempt.scope.refuse)
        return
    await replay.hold_early(call)
    outdated = unasked()
    call.spec.replaces = [each.id for each in outdated if each.blocks] or None
    if call.kind == QUESTION and outdated:
        replay.pass_over(outdated[0].id)


async def child(attempt: Attempt, name: str, given: object, key: object, returns: Returns) -> Any:
    content = to_data(given, "The content")
    identity = content if key is None else {"key": to_data(key, "The key", "rich")}
    with OpenCall(attempt, CHILD, _name_on_record(attempt, name, identity), identity) as call:
        call.content = content
        if attempt.delivery.replay:
            call.allow_for_added_fields(given if key is None else {"key": key})
        await call.claim()
        if call.record is None and attempt.delivery.replay:
            await attempt.delivery.replay.hold_new(call, attempt.scope.refuse)
        if call.parent.call or attempt.spec.limits:
            from tenure.turn.calls.limits import limits_around, shares_around  # Few agents need it.

            call.limits = limits_around(call)
            for share in shares_around(call):
                share.lend(child_id(attempt.spec.key.id, call.target))
        await call.settle(call.spec)
        return call.read(await call.result(), returns)


def _name_on_record(attempt: Attempt, name: str, identity: Json) -> str:
    """An agent that has been renamed goes by its old name where an earlier attempt called it so."""
    agents, parent = attempt.env.agents, attempt.frame().id
    for each in (name, *(other for other in agents if agents[other] is agents[name])):
        first = attempt.record.calls.get(f"{call_family(parent, CHILD, each, identity)}.0")
        if first and first.seq < attempt.spec.attempt:
            return each
    return name


async def running_effects(attempt: Attempt) -> None:
    """Waits for the effects that are running to end. That moment has a place in the order."""
    with OpenCall(attempt, CLEANUP, CLEANUP, None) as call:
        await call.claim()
        if call.record is None and attempt.on_trial and sys.exception():
            await attempt.delivery.replaying().hold_new(call, attempt.scope.refuse)
        if not call.finished:
            # An effect that is itself waiting here would wait for the one around this call.
            entering = (each for each in attempt.activity.calls if each.kind == CLEANUP)
            calls, around = (
                attempt.record.calls,
                {id for each in entering for id in each.parent.path},
            )
            starting = [run for run in attempt.effects if run.call not in around]
            for run in starting:
                await run.started()
            for id in [id for id, each in calls.items() if each.running and id not in around]:
                with attempt.activity.watching(id, call):
                    while calls[id].running:
                        await call.wait()
            done = c.RecordStep(
                attempt.spec.attempt, e.ItemCompleted(*call.spec.values(), value=None)
            )
            attempt.channel.tell(done)
        await call.result()
