"""LangGraph's interrupts, as Tenure's approvals."""

from __future__ import annotations

import asyncio
from typing import Any

from langgraph.types import Interrupt

from tenure.integrations.conversation import refusal
from tenure.kernel.events import Json
from tenure.turn.turn import Turn


async def answer(turn: Turn, interrupt: Interrupt[Any]) -> tuple[str, Json]:
    """The interrupt's id, and the value to resume it with."""
    match interrupt.value:
        case {"action_requests": actions, "review_configs": reviews}:
            editable = ["edit" in review["allowed_decisions"] for review in reviews]
            asking = (_decide(turn, *each) for each in zip(actions, editable, strict=True))
            return interrupt.id, {"decisions": await asyncio.gather(*asking)}
        case {"type": "tool_approval"} as action:
            return interrupt.id, await _decide(turn, action, editable=False)
    decision = await turn.approve("interrupt", preview=interrupt.value, editable=True)
    return interrupt.id, decision.approved if decision.arguments is None else decision.arguments


async def _decide(turn: Turn, action: Json, editable: bool) -> Json:
    """An answer in the form that LangChain's `HumanInTheLoopMiddleware` reads."""
    decision = await turn.approve(action["name"], preview=action["args"], editable=editable)
    if not decision:
        return {"type": "reject", "message": refusal(decision)}
    if decision.arguments is None:
        return {"type": "approve"}
    return {"type": "edit", "edited_action": {"name": action["name"], "args": decision.arguments}}
