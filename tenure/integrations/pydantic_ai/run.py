"""`durable`: one turn is one run of the agent."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection
from functools import partial
from typing import Any

import pydantic_ai as ai
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import ReinjectSystemPrompt
from pydantic_ai.models import Model

from tenure.integrations.context import setting
from tenure.integrations.conversation import Conversation
from tenure.integrations.installed import patterns_of
from tenure.integrations.options import Options, check_keywords, made_by
from tenure.integrations.pydantic_ai import (
    checks,
    idle,
    messages,
    offered,
    renames,
    subagents,
    usage,
)
from tenure.integrations.pydantic_ai.capability import TenureDurability, with_durability
from tenure.turn.turn import Turn

_SUMMARIZE = "Sum up this conversation. Keep every fact that is needed to go on with it."


def durable(
    agent: AbstractAgent[Any, Any],
    *,
    deps: Callable[[Turn], object] | None = None,
    stream: bool = True,
    installed_tools: bool | Collection[str] = False,
    **keywords: Any,
) -> Callable[[Turn], Awaitable[Any]]:
    """A Tenure agent that runs `agent`.

    `keywords` are the options that every framework takes, and those of `agent.run`.
    """
    if isinstance(summarizer := keywords.get("summarize"), AbstractAgent | Model):
        keywords["summarize"] = partial(_summarize, summarizer)
    options = Options.take(keywords)
    checks.check_agent(agent, deps, keywords)
    check_keywords(keywords, durable, agent.run, but=checks.REFUSED)
    patterns = patterns_of(installed_tools)
    late_checks = checks.check_marks(agent, options, keywords, bool(patterns))
    toolsets = keywords.pop("toolsets", None) or ()
    # The system prompt lives in the first message, which may be out of the history by now.
    given = [*(keywords.pop("capabilities", None) or ()), ReinjectSystemPrompt(), *late_checks]
    capabilities = with_durability(agent, given, stream=stream)
    own = TenureDurability.from_agent(agent)
    name = (own or next(c for c in capabilities if isinstance(c, TenureDurability))).name
    subagents.install()

    async def run(turn: Turn) -> Any:
        turn._attempt.activity.count_as_idle(idle.is_idle)
        with setting(usage.summaries, []):
            return await answer(turn)

    async def answer(turn: Turn) -> Any:
        with subagents.recorded():
            conversation = await Conversation.open(turn, options, messages.DIALECT)
        installed = [await offered.installed(conversation, patterns)] if patterns else []
        with conversation.entered(), renames.following(conversation, name, stream=stream):
            used = ai.RunUsage()
            if options.summarize and options.max_history_tokens is not None:
                await usage.add_summaries(used)
            own_deps = await made_by(deps, turn)
            await conversation.track_given("deps", own_deps)
            with subagents.recorded(beside=capabilities, deps=own_deps):
                result = await agent.run(
                    messages.prompt_of(conversation.prompt),
                    message_history=messages.history(conversation),
                    deps=own_deps,
                    usage=used,
                    toolsets=[*toolsets, *installed],
                    capabilities=[*capabilities, *offered.by_client(conversation)],
                    **keywords,
                )
            await messages.note(conversation, result.all_messages())
        return result.output

    return run


async def _summarize(summarizer: AbstractAgent[Any, Any] | Model[Any], text: str) -> Any:
    if isinstance(summarizer, Model):
        summarizer = ai.Agent(summarizer, name="summarizer", instructions=_SUMMARIZE)
    return (await summarizer.run(text)).output
