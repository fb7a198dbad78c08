"""Calls that the agent does not wait for, and that ride with its next commit.

They have no place in the order of results, and a replay does not ask for them. Nothing that follows
one can be committed before it, so a crash that loses it also has the replay make it again.
"""

from __future__ import annotations

from tenure.kernel import commands as c
from tenure.kernel import events as e
from tenure.kernel.events import Amounts, CallSpec, Json
from tenure.kernel.identity import call_family
from tenure.kernel.model import SPEND, STEP, Call
from tenure.turn.attempt import Attempt
from tenure.turn.calls import waits
from tenure.turn.calls.open_call import SHOW_STEPS_AFTER
from tenure.values.data import to_data


def step(attempt: Attempt, name: str, number: int, value: Json) -> Json:
    """Records a step's result, and gives it as stored. `number` counts the attempt's such steps."""
    spec = attempt.spec
    id, data = f"{spec.root}:{spec.attempt}:{name}:{number}", to_data(value, f"The {name}", "typed")
    done = e.ItemCompleted(id, STEP, name, detached=True, value=data)
    _ride(attempt, c.RecordStep(spec.attempt, done))
    return data


def steps_on_record(attempt: Attempt, name: str) -> list[Call]:
    """Those that earlier attempts recorded, in order."""
    calls = attempt.record.calls.values()
    return [call for call in calls if call.spec.detached and (call.kind, call.name) == (STEP, name)]


async def spend(attempt: Attempt, identity: Json, amounts: Amounts) -> None:
    """Charges once for what has been used. It waits only if a budget could hold the turn up."""
    frame, calls = attempt.frame(), attempt.record.calls
    ids = frame.ids or attempt.delivery.enter(frame)
    id = ids.next_number(call_family(frame.id, SPEND, "used", identity))
    if id in calls:
        return
    if attempt.spec.budgeted or f"{call_family(frame.id, SPEND, SPEND, identity)}.0" in calls:
        await waits.plain(attempt, SPEND, identity, amounts=amounts)
    else:
        charge = CallSpec(id, SPEND, SPEND, amounts=amounts, used=True, detached=True)
        _ride(attempt, c.Begin(attempt.spec.attempt, charge))


def _ride(attempt: Attempt, command: c.AttemptCommand) -> None:
    if not attempt.stopping:
        attempt.channel.ride(command)
        attempt.channel.flush_within(SHOW_STEPS_AFTER)
