"""Keeps what tools changed in a turn that is stopped. `turn.state` is kept after a failure too.

Such a turn saves no state, but the model is told that its tools ran. So after each tool that
changed the state, the patch from the saved state is recorded, and the next turn applies it. The
tool's own record carries it, since no step can start after a Stop. A step follows if the agent
then sees another state than the tool did.

Changes to `deps` or the run context are in each call's result already. The record of a call that
failed carries them too. A call that edits older messages after the Stop carries the note of that,
whether it succeeds or fails.
"""

from __future__ import annotations

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import takewhile
from operator import itemgetter

from tenure.integrations.changes.tracker import CHANGES, PREFIX, _TrackedCall, has_changes
from tenure.integrations.transcript import NOTE
from tenure.kernel.events import Json, Payload
from tenure.kernel.model import STEP
from tenure.kernel.patch import diff, patched
from tenure.kernel.results import Outcome, PastCall, PastTurn
from tenure.turn.calls import tries
from tenure.turn.turn import Turn
from tenure.values.data import copy_of

_NAME = "state so far"
_CARRIED, _NOTE = "$state", "$note"


class StateKeeper:
    """Records `turn.state` with each tool's result, and restores it after a stopped turn."""

    def __init__(self, turn: Turn, unsaved: list[PastTurn]) -> None:
        self._turn, self._attempt = turn, turn._attempt
        self._order = 0
        self._carried: list[Json] | None = None
        patches = (_latest_patch(past) for past in reversed(unsaved) if not past.retried)
        self._patch: list[Json] = next((each for each in patches if each is not None), [])
        if self._patch:
            turn.state = _users_own(patched(self._attempt.spec.data, self._patch))
            self._attempt.write_client_state()

    @asynccontextmanager
    async def around(self) -> AsyncIterator[None]:
        """Goes around a tool's recorded call."""
        try:
            yield
        except Exception:
            await self._keep()
            raise
        await self._keep()

    async def _keep(self) -> None:
        state = self._attempt.state
        patch = state.conclude(self._turn.number) if state else []

        async def so_far() -> Json:
            if self._carried is None:
                return self._stamped(patch)
            self._carried = self._as_calls_see_it()
            return self._stamped(self._carried)

        if patch != self._patch:
            self._patch = patch
            await self._turn.step(_NAME, so_far)

    def add_to_error(self, error: Exception, call: _TrackedCall, note: Payload | None) -> None:
        """Attaches the state, the call's changes and a note to its error. Call it in the call."""
        record = copy_of(self._turn.state.get(call.key)) if self._attempt.state else None
        changes = {CHANGES: record, "result": None} if record and "given" in record else None
        value = self.wrap_result(self.with_note(changes, note), is_nested=False, is_alone=False)
        vars(error)[tries.VALUE] = value

    def wrap_result(self, result: Json, *, is_nested: bool, is_alone: bool) -> Json:
        """Wraps a result with the state's patch, if that changed. Call it inside the call."""
        if not self._attempt.state:
            return result
        is_due = is_nested or not is_alone or self._attempt.cancelling or self._carried is not None
        patch = self._as_calls_see_it()
        if patch == (self._patch if self._carried is None else self._carried):
            return result
        self._carried = patch if is_due else None
        return {_CARRIED: self._stamped(patch) | {"alone": not is_due}, "result": result}

    def with_note(self, result: Json, note: Payload | None) -> Json:
        return {_NOTE: note | {"order": self._next_order()}, "result": result} if note else result

    def result_of(self, recorded: Json) -> Json:
        if not _carries(recorded):
            return _without(_NOTE, recorded)
        if recorded[_CARRIED].get("alone"):
            self._patch = recorded[_CARRIED]["patch"]
        elif self._carried is None:
            self._carried = recorded[_CARRIED]["patch"]
        return _without(_NOTE, recorded["result"])

    def _as_calls_see_it(self) -> list[Json]:
        """The state's patch, with the writes of unfinished calls and of their sub-agents."""
        return diff(self._attempt.spec.data, _users_own(self._turn.state))

    def _stamped(self, patch: list[Json]) -> Json:
        return {"order": self._next_order(), "patch": patch}

    def _next_order(self) -> int:
        """It follows the clock, to come after those of an earlier attempt."""
        self._order = max(self._order + 1, time.time_ns() // 1000)
        return self._order


def left_by_stops(unsaved: list[PastTurn]) -> list[Payload]:
    """The records of changes that this turn starts from, if the last turn was stopped.

    A turn begins by making those changes its own, so of several stopped turns the latest has all.
    """
    turns = (turn for turn in reversed(unsaved) if not turn.retried)
    for turn in takewhile(lambda turn: turn.outcome != Outcome.FAILED, turns):
        values = (_without_state(call.value) for call in turn.calls)
        records = [value[CHANGES] for value in values if has_changes(value)]
        if records := [record for record in records if "given" in record]:
            return records
    return []


def _without_state(recorded: Json) -> Json:
    return _without(_NOTE, _without(_CARRIED, recorded))


def _without(what: str, recorded: Json) -> Json:
    return recorded["result"] if _carries(recorded, what) else recorded


def plain(recorded: Json) -> Json:
    """A call's result, without the state and the changes that are recorded with it."""
    return value["result"] if has_changes(value := _without_state(recorded)) else value


def with_plain_results(turns: list[PastTurn]) -> list[PastTurn]:
    """The turns, with the state and the changes taken out of their calls' results."""
    return [
        replace(
            turn,
            calls=plain_calls(turn.calls) + _carried_note(turn),
            kept_effects=plain_calls(turn.kept_effects),
        )
        if turn.kept_effects or any(plain(call.value) is not call.value for call in turn.calls)
        else turn
        for turn in turns
    ]


def _carried_note(turn: PastTurn) -> list[PastCall]:
    """The latest note that a call carries, as a step. It has all that the earlier ones do."""
    notes = [
        replace(call, kind=STEP, name=NOTE, key=None, status="done", value=value[_NOTE], error=None)
        for call in turn.calls
        if _carries(value := _without(_CARRIED, call.value), _NOTE)
    ]
    return sorted(notes, key=lambda note: note.value["order"])[-1:]


def plain_calls(calls: list[PastCall]) -> list[PastCall]:
    return [replace(call, value=plain(call.value)) for call in calls]


def _latest_patch(turn: PastTurn) -> Json:
    done = [call for call in turn.calls if call.status == "done"]
    kept = [call.value for call in done if (call.kind, call.name, call.key) == (STEP, _NAME, None)]
    carried = [call.value[_CARRIED] for call in turn.calls if _carries(call.value)]
    return max([*kept, *carried], key=itemgetter("order"), default={"patch": None})["patch"]


def _carries(recorded: Json, what: str = _CARRIED) -> bool:
    return isinstance(recorded, dict) and recorded.keys() == {what, "result"}


def _users_own(state: dict[str, Json]) -> dict[str, Json]:
    return {key: value for key, value in copy_of(state).items() if not key.startswith(PREFIX)}
