"""Records what guardrails, policies and approval callbacks decide, so that a replay agrees."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from copy import copy
from typing import Any

import agents as sdk

from tenure.integrations.conversation import current_conversation
from tenure.integrations.openai_agents.run import current
from tenure.integrations.packing import pack, unpack
from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Json


def guardrails(given: Sequence[Any] | None, kind: str) -> list[Any]:
    """Copies of an agent's, a run's or a tool's guardrails."""
    copies = list(map(copy, given or ()))
    for place, each in enumerate(copies):
        check = each.guardrail_function
        own = check.function if isinstance(check, _Check) else check
        each.name = each.get_name()
        each.guardrail_function = _Check(own, each.name, kind, place)
    return copies


async def check_steering(items: list[Json]) -> None:
    """The input guardrails check a message that steers the turn, as they check its first."""
    run = current.get()
    if run.top is None:
        return
    checks = [*run.top.input_guardrails, *(run.config.input_guardrails or ())]
    for guardrail in guardrails(checks, "steering"):
        result = await guardrail.run(run.top, items, run.context)
        if result.output.tripwire_triggered:
            raise sdk.InputGuardrailTripwireTriggered(result)


class _Check:
    """A guardrail's function, called as a step."""

    def __init__(self, function: Any, name: str, kind: str, place: int) -> None:
        self.function, self._name, self._kind, self._place = function, name, kind, place

    async def __call__(self, *given: Any) -> Any:
        async def check() -> Json:
            verdict = await settled(self.function(*given))
            info = _info(verdict.output_info)
            if isinstance(verdict, sdk.ToolGuardrailFunctionOutput):
                return {"info": info, "behavior": dict(verdict.behavior)}
            return {"info": info, "tripped": bool(verdict.tripwire_triggered)}

        key = [self._kind, self._place, getattr(given[0].context, "tool_call_id", None)]
        verdict = await current_conversation().call(f"guardrail {self._name}", check, key=key)
        info = unpack(verdict["info"])
        if "behavior" in verdict:
            return sdk.ToolGuardrailFunctionOutput(info, verdict["behavior"])
        if self._kind.endswith("input") and not verdict["tripped"]:
            run = current.get()
            run.unchecked = max(0, run.unchecked - 1)
            if not run.holds_text:
                run.release_text()
        return sdk.GuardrailFunctionOutput(info, verdict["tripped"])


def _info(info: object) -> Json:
    """A verdict's `output_info` as JSON, or its text if the value cannot be recorded."""
    try:
        return pack(info)
    except InvalidArgument:
        return pack(str(info))


async def settled(value: Any) -> Any:
    """The result of a function of the user's, which may be sync or async."""
    return await value if inspect.isawaitable(value) else value


def record_policies(twin: Any, name: str) -> None:
    """Makes a step of the `needs_approval` and `is_enabled` functions of a tool or handoff."""
    for setting in ("needs_approval", "is_enabled"):
        function = getattr(twin, setting, None)
        if callable(function) and not isinstance(function, _Policy):
            setattr(twin, setting, _Policy(function, setting, name))


class _Policy:
    """A `needs_approval` or `is_enabled` function, called as a step."""

    def __init__(self, function: Any, setting: str, name: str) -> None:
        self._function, self._setting, self._name = function, setting, name

    async def __call__(self, *given: Any) -> Json:
        async def decide() -> bool:
            return bool(await settled(self._function(*given)))

        if (conversation := current_conversation()).is_format_1:
            return await decide()
        call_id = given[-1] if self._setting == "needs_approval" else None
        return await conversation.call(self._setting, decide, key=[self._name, call_id])


async def approval_by(callback: Any, *given: Any) -> Json:
    """Calls, as a step, a callback that answers an approval in a person's place."""

    async def decide() -> Json:
        return dict(await settled(callback(*given)))

    request = given[-1]
    id = request.data.id if isinstance(request, sdk.MCPToolApprovalRequest) else request.call_id
    return await current_conversation().call("approval callback", decide, key=[id])
