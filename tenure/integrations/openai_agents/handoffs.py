"""Handoffs: their callbacks as effects, and which agent has the conversation."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

import agents as sdk
from agents.handoffs import _invoke_handoff_with_redaction

from tenure.integrations.conversation import current_conversation
from tenure.integrations.openai_agents import decisions
from tenure.integrations.openai_agents.items import arguments_of
from tenure.integrations.openai_agents.run import Agent, current
from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Json
from tenure.turn.turn import Turn

Handoff = sdk.Handoff[Any, Any]

_STEP, _START, _MOVE = "agent", ["start"], ["handoff"]
_TURNS_SEARCHED = 32


def parts_of(handoff: Agent | Handoff) -> tuple[Agent | None, bool]:
    """The agent that it leads to, if that is fixed, and whether it runs code of the user's."""
    if isinstance(handoff, sdk.Agent):
        return handoff, False
    invoke = handoff.on_invoke_handoff
    if isinstance(invoke, partial) and invoke.func is _invoke_handoff_with_redaction:
        given = inspect.getclosurevars(invoke.args[0]).nonlocals
        return given["agent"], given["on_handoff"] is not None
    return None, True


def unrecordable(handoff: Handoff) -> InvalidArgument:
    return InvalidArgument(
        f"Tenure cannot record Handoff {handoff.tool_name!r}, whose own on_invoke_handoff picks "
        "the agent, so a replay would run that again.",
        f"Make it with handoff(), or if that is harmless add read_only=[{handoff.tool_name!r}].",
    )


def recorded(handoff: Handoff, copy_of: Callable[[Agent], Agent]) -> Handoff:
    """A copy of a handoff whose callback is an effect, and that leads to a recorded agent."""
    target, has_callback = parts_of(handoff)

    async def hand_over(context: Any, arguments: str) -> Agent:
        conversation = current_conversation()
        if target is None and not conversation.is_repeatable(handoff.tool_name):
            raise unrecordable(handoff)
        if target is None or not has_callback or conversation.is_format_1:
            return copy_of(await handoff.on_invoke_handoff(context, arguments))

        async def callback() -> str:
            return handoff.get_transfer_message(await handoff.on_invoke_handoff(context, arguments))

        calls = (each for each in current.get().answer if each.get("name") == handoff.tool_name)
        await conversation.tool(
            handoff.tool_name, next(calls)["call_id"], arguments_of(arguments), callback
        )
        return copy_of(target)

    twin = copy(handoff)
    twin.on_invoke_handoff = hand_over
    decisions.record_policies(twin, handoff.tool_name)
    return twin


def team_of(top: Agent) -> dict[str, Agent]:
    """The agents that handoffs lead to, by name. A second one of a name is `name#2`."""
    agents, names, team = [top], Counter[str](), {}
    for agent in agents:
        names[agent.name] += 1
        team[f"{agent.name}#{names[agent.name]}".removesuffix("#1")] = agent
        for target, _ in map(parts_of, agent.handoffs):
            if target and not any(target is each for each in agents):
                agents.append(target)
    return team


async def last_agent(turn: Turn, top: Agent) -> Agent:
    """The agent that answered last. A turn that failed leaves the conversation where it was."""

    async def find() -> Json:
        for last in (1, _TURNS_SEARCHED):
            for past in reversed(await turn.history(last, calls=True)):
                keys = [_START] if past.outcome == "failed" else [_START, _MOVE]
                steps = [each for each in past.calls if each.name == _STEP and each.key in keys]
                if names := [each.value for each in steps if each.status == "done"]:
                    return names[-1]
        return None

    return team_of(top).get(await turn.step(_STEP, find, key=_START), top)


async def note_move(turn: Turn, top: Agent, agent: Agent) -> None:
    async def name() -> Json:
        return next((name for name, each in team_of(top).items() if each is agent), None)

    await turn.step(_STEP, name, key=_MOVE)
