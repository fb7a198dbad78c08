"""Keeps what tools wrote to `turn.state` through a turn that is stopped or fails.

Such a turn saves no state, but the model will hear that its tools ran. So after each tool that
changed the state, a step records the patch from the saved state, and the next turn applies it.
"""

from __future__ import annotations

from tenure.integrations.changes.tracker import PREFIX
from tenure.kernel.answers import PastTurn
from tenure.kernel.events import Json
from tenure.kernel.model import STEP
from tenure.kernel.patch import patched
from tenure.turn.turn import Turn
from tenure.values.data import copy_of

_NAME = "state so far"


class StateKeeper:
    def __init__(self, turn: Turn, unsaved: list[PastTurn]) -> None:
        self._turn = turn
        patches = (
            call.value
            for past in reversed(unsaved)
            if not past.retried
            for call in reversed(past.calls)
            if (call.kind, call.name, call.key, call.status) == (STEP, _NAME, None, "done")
        )
        self._patch: list[Json] = next(patches, [])
        if self._patch:
            state = copy_of(patched(turn._attempt.spec.data, self._patch))
            turn.state = {key: state[key] for key in state if not key.startswith(PREFIX)}

    async def keep(self) -> None:
        state = self._turn._attempt.state
        patch = state.conclude(self._turn.number) if state else []
        if patch != self._patch:
            self._patch = patch

            async def so_far() -> Json:
                return patch

            await self._turn.step(_NAME, so_far)
