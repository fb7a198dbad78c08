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
from tenure.turn.frames import Frame
from tenure.values.data import to_data


def next_series(attempt: Attempt, name: str) -> str:
    """The id of the calling code's next series of steps. A replay gives out the same ones."""
    return _next_id(attempt, attempt.frame(), STEP, "series", name)


def step(attempt: Attempt, name: str, series: str, value: Json) -> Json:
    """Records the result of a series' next step, and gives it as stored."""
    number, data = attempt.spec.attempt, to_data(value, f"The {name}", "typed")
    if ids := attempt.root and attempt.root.ids:  # An attempt that has ended has none.
        id = ids.next_number(f"{series}:{number}")
        done = e.ItemCompleted(id, STEP, name, detached=True, value=data)
        _ride(attempt, c.RecordStep(number, done))
    return data


def steps_on_record(attempt: Attempt, name: str) -> list[Call]:
    """Those that are committed, in order."""
    calls = attempt.record.calls.values()
    return [call for call in calls if call.spec.detached and (call.kind, call.name) == (STEP, name)]


def is_in(series: str, step: Call) -> bool:
    return step.id.startswith(f"{series}:")


async def spend(attempt: Attempt, identity: Json, amounts: Amounts) -> None:
    """Charges once for what has been used. It waits only if a budget could hold the turn up."""
    frame, calls = attempt.frame(), attempt.record.calls
    id = _next_id(attempt, frame, SPEND, "used", identity)
    if id in calls:
        return
    may_have_budget = attempt.spec.budgeted or attempt.steered  # An input brings its own along.
    if may_have_budget or f"{call_family(frame.id, SPEND, SPEND, identity)}.0" in calls:
        await waits.plain(attempt, SPEND, identity, amounts=amounts)
    else:
        charge = CallSpec(id, SPEND, SPEND, amounts=amounts, used=True, detached=True)
        _ride(attempt, c.Begin(attempt.spec.attempt, charge))


def _next_id(attempt: Attempt, frame: Frame, kind: str, name: str, identity: Json) -> str:
    ids = frame.ids or attempt.delivery.enter(frame)
    return ids.next_number(call_family(frame.id, kind, name, identity))


def _ride(attempt: Attempt, command: c.AttemptCommand) -> None:
    if not attempt.stopping:
        attempt.channel.ride(command)
        attempt.channel.flush_within(SHOW_STEPS_AFTER)
