"""Keeps what tools wrote to `turn.state` through a turn that is stopped or fails.

Such a turn saves no state, but the model will hear that its tools ran. So after each tool that
changed the state, a step records the patch from the saved state, and the next turn applies it. No
step can start after a Stop, so a tool that ends then carries the patch in its own result.
"""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import count
from operator import itemgetter

from tenure.integrations.changes.tracker import PREFIX
from tenure.kernel.answers import PastTurn
from tenure.kernel.events import Json
from tenure.kernel.model import STEP
from tenure.kernel.patch import diff, patched
from tenure.turn.turn import Turn
from tenure.values.data import copy_of

_NAME = "state so far"
_CARRIED = "$state"


class StateKeeper:
    def __init__(self, turn: Turn, unsaved: list[PastTurn]) -> None:
        self._turn, self._attempt = turn, turn._attempt
        self._order = count()
        patches = (_latest_patch(past) for past in reversed(unsaved) if not past.retried)
        self._patch: list[Json] = next((each for each in patches if each is not None), [])
        if self._patch:
            turn.state = _users_own(patched(self._attempt.spec.data, self._patch))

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
            return patch

        if patch != self._patch:
            self._patch = patch
            await self._turn.step(_NAME, so_far)

    def carrying(self, result: Json) -> Json:
        """Call it inside a tool's call, on what is to be recorded."""
        if not (self._attempt.cancelling and self._attempt.state):
            return result
        patch = diff(self._attempt.spec.data, _users_own(self._turn.state))
        if not (patch or self._patch):
            return result
        return {_CARRIED: {"order": next(self._order), "patch": patch}, "result": result}


def result_of(recorded: Json) -> Json:
    return recorded["result"] if _carries(recorded) else recorded


def with_plain_results(turns: list[PastTurn]) -> list[PastTurn]:
    return [
        replace(turn, calls=[replace(call, value=result_of(call.value)) for call in turn.calls])
        if turn.outcome != "succeeded"
        else turn
        for turn in turns
    ]


def _latest_patch(turn: PastTurn) -> Json:
    done = [call for call in turn.calls if call.status == "done"]
    kept = [call.value for call in done if (call.kind, call.name, call.key) == (STEP, _NAME, None)]
    carried = [call.value[_CARRIED] for call in done if _carries(call.value)]
    return max(carried, key=itemgetter("order"))["patch"] if carried else [None, *kept][-1]


def _carries(recorded: Json) -> bool:
    return isinstance(recorded, dict) and recorded.keys() == {_CARRIED, "result"}


def _users_own(state: dict[str, Json]) -> dict[str, Json]:
    return {key: value for key, value in copy_of(state).items() if not key.startswith(PREFIX)}
