"""`needs_approval` and `is_enabled` functions, whose answers a replay must get again."""

from __future__ import annotations

from typing import Any

from tenure.integrations.openai_agents.guardrails import settled
from tenure.integrations.openai_agents.run import conversation
from tenure.kernel.events import Json


def record(twin: Any, name: str) -> None:
    """Makes a step of each such function on the copy of a tool or a handoff."""
    for setting in ("needs_approval", "is_enabled"):
        function = getattr(twin, setting, None)
        if callable(function) and not isinstance(function, _Policy):
            setattr(twin, setting, _Policy(function, setting, name))


class _Policy:
    def __init__(self, function: Any, setting: str, name: str) -> None:
        self._function, self._setting, self._name = function, setting, name

    async def __call__(self, *given: Any) -> Json:
        async def decide() -> bool:
            return bool(await settled(self._function(*given)))

        if (talk := conversation()).is_from_first_release:
            return await decide()
        call_id = given[-1] if self._setting == "needs_approval" else None
        return await talk.call(self._setting, decide, key=[self._name, call_id])
