"""`durable`: one turn of an agent, from the conversation so far to the output."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection
from copy import copy
from functools import partial
from typing import Any, cast

import agents as sdk

from tenure.integrations.conversation import Conversation
from tenure.integrations.installed import patterns_of
from tenure.integrations.openai_agents import checks, copies, decisions, handoffs, runner, tools
from tenure.integrations.openai_agents.items import DIALECT, without_open_approvals
from tenure.integrations.openai_agents.run import Agent, _Run
from tenure.integrations.options import Options, check_keywords, made_by
from tenure.kernel.events import Json
from tenure.turn.turn import Turn


def durable(
    agent: sdk.Agent[Any],
    *,
    context: Callable[[Turn], object] | None = None,
    start_from_top: bool = False,
    stream: bool = True,
    installed_tools: bool | Collection[str] = False,
    run_config: sdk.RunConfig | dict[str, Any] | None = None,
    **keywords: Any,
) -> Callable[[Turn], Awaitable[Any]]:
    """A Tenure agent that runs `agent`.

    `keywords` are the options that every framework takes, and those of `Runner.run`. After a
    handoff the next message goes to the agent that answered last, unless `start_from_top`.
    """
    checks.check_arguments(agent, context)
    if isinstance(summarizer := keywords.get("summarize"), sdk.Agent | sdk.Model):
        keywords["summarize"] = partial(_summarize, summarizer)
    options, config = Options.take(keywords), runner.config_of(run_config)
    checks.check_run(keywords | {"run_config": config})
    keywords = {name: value for name, value in keywords.items() if name not in checks.MEMORY}
    check_keywords(keywords, durable, sdk.Runner.run, but=["input", *checks.MEMORY])
    names = checks.check_agents(agent, options)

    def check_marks(listed: list[sdk.Tool]) -> None:
        if names is not None:
            options.check_tools([*names, *(tool.name for tool in listed)])

    patterns = patterns_of(installed_tools)
    if not (agent.mcp_servers or patterns):
        check_marks([])

    async def answer(turn: Turn) -> Any:
        run, driver = _Run(stream, config, agent, check_marks), runner.install()
        with run.entered():
            conversation = await Conversation.open(turn, options, DIALECT)
            if patterns:
                run.installed = list(
                    map(tools.offered, await conversation.installed_tools(patterns))
                )
            run.client_tools = list(map(tools.offered, turn.client_tools))
            stays = start_from_top or not agent.handoffs
            start = agent if stays else await handoffs.last_agent(turn, agent)
            with conversation.entered():
                await conversation.track_given("context", given := await made_by(context, turn))
                first, input = _first(start, agent), _input(conversation)
                result = await driver.to_the_end(first, input, context=given, **keywords)
                _release_checked(run, result)
                await conversation.note(lambda: run.steered(_items(result, conversation)))
        return result.final_output

    return answer


def _first(start: Agent, top: Agent) -> Agent:
    """The copy that starts the run. The top agent's input guardrails check every message."""
    first = copies.of_agent(start)
    if start is not top:
        own = [each for each in start.input_guardrails if each not in top.input_guardrails]
        first.input_guardrails = decisions.guardrails([*top.input_guardrails, *own], "input")
    return first


def _input(conversation: Conversation) -> Any:
    if isinstance(conversation.prompt, str) and not conversation.past:
        return conversation.prompt
    past = conversation.seals.load(conversation.past, _copied)
    return [*without_open_approvals(past), DIALECT.user(conversation.prompt, "")]


def _copied(data: Json) -> Json:
    """A copy that shares its strings, and so is quick to compare with the original."""
    if isinstance(data, dict):
        return {key: _copied(each) for key, each in data.items()}
    return list(map(_copied, data)) if isinstance(data, list) else data


def _items(result: sdk.RunResult, conversation: Conversation) -> list[Json]:
    """The conversation after the run. The SDK would copy the past, although it is unchanged."""
    past, given = conversation.past, cast(list[Json], result.input)
    if not (past and conversation.seals.is_start_of(given, past)):
        return result.to_input_list(mode="normalized")
    rest = copy(result)
    rest.input = result.input[len(past) :]
    return [*past, *rest.to_input_list(mode="normalized")]


def _release_checked(run: _Run, result: sdk.RunResult) -> None:
    """Emits the held answers, but not one that an error handler kept from the guardrails."""
    messages = [each for each in result.new_items if isinstance(each, sdk.MessageOutputItem)]
    if run.held and not run.held[-1].endswith(sdk.ItemHelpers.text_message_output(messages[-1])):
        run.held.pop()
    run.release_text()


async def _summarize(summarizer: Agent | sdk.Model, text: str) -> str:
    if isinstance(summarizer, sdk.Model):
        task = "Summarise this conversation. Keep every fact that is needed to go on with it."
        summarizer = sdk.Agent("summariser", instructions=task, model=summarizer)
    return str((await sdk.Runner.run(summarizer, text)).final_output)
