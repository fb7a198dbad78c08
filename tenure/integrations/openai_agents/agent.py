"""`durable`: one turn of an agent, from the conversation so far to the output."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

import agents as sdk

from tenure.integrations.conversation import Conversation
from tenure.integrations.openai_agents import checks, copies, guardrails, handoffs, runner, tools
from tenure.integrations.openai_agents.items import _Items, without_open_approvals
from tenure.integrations.openai_agents.run import Agent, _Run
from tenure.integrations.options import Options, check_keywords, made_by
from tenure.turn.turn import Turn


def durable(
    agent: sdk.Agent[Any],
    *,
    context: Callable[[Turn], object] | None = None,
    start_from_top: bool = False,
    stream: bool = True,
    installed_tools: bool = False,
    run_config: sdk.RunConfig | dict[str, Any] | None = None,
    **keywords: Any,
) -> Callable[[Turn], Awaitable[Any]]:
    """A Tenure agent that runs `agent`.

    `keywords` are the options that every framework takes, and those of `Runner.run`. After a
    handoff the next message goes to the agent that answered last, unless `start_from_top`.
    """
    checks.check_arguments(agent, context)
    if isinstance(summariser := keywords.get("summarize"), sdk.Agent | sdk.Model):
        keywords["summarize"] = _summarize_with(summariser)
    options, config = Options.take(keywords), runner.config_of(run_config)
    checks.check_run(keywords | {"run_config": config})
    keywords = {name: value for name, value in keywords.items() if name not in checks.MEMORY}
    check_keywords(keywords, durable, sdk.Runner.run, but=["input", *checks.MEMORY])
    names = checks.check_agents(agent, options)

    def check_marks(listed: list[sdk.Tool]) -> None:
        if names is not None:
            options.check_tools([*names, *(tool.name for tool in listed)])

    if not (agent.mcp_servers or installed_tools):
        check_marks([])

    async def answer(turn: Turn) -> Any:
        run, driver = _Run(stream, config, agent, check_marks), runner.install()
        with run.entered():
            talk = await Conversation.open(turn, options, _Items())
            if installed_tools:
                run.installed = list(map(tools.offered, await talk.installed_tools()))
            stays = start_from_top or not agent.handoffs
            start = agent if stays else await handoffs.last_agent(turn, agent)
            with talk.entered():
                await talk.track_given("context", given := await made_by(context, turn))
                first = _first(start, agent)
                result = await driver.to_the_end(first, _input(talk), context=given, **keywords)
                _release_checked(run, result)
                await talk.note(lambda: run.steered(result.to_input_list(mode="normalized")))
        return result.final_output

    return answer


def _first(start: Agent, top: Agent) -> Agent:
    """The copy that starts the run. The top agent's input guardrails check every message."""
    first = copies.of_agent(start)
    if start is not top:
        own = [each for each in start.input_guardrails if each not in top.input_guardrails]
        first.input_guardrails = guardrails.recorded([*top.input_guardrails, *own], "input")
    return first


def _input(talk: Conversation) -> Any:
    if isinstance(talk.prompt, str) and not talk.past:
        return talk.prompt
    return [*without_open_approvals(talk.past), _Items().user(talk.prompt, "")]


def _release_checked(run: _Run, result: sdk.RunResult) -> None:
    """Where an error handler gave the output, the guardrails never saw the model's last answer."""
    messages = [each for each in result.new_items if isinstance(each, sdk.MessageOutputItem)]
    if run.held and not run.held[-1].endswith(sdk.ItemHelpers.text_message_output(messages[-1])):
        run.held.pop()
    run.release_text()


def _summarize_with(summariser: Agent | sdk.Model) -> Callable[[str], Awaitable[str]]:
    if isinstance(summariser, sdk.Model):
        task = "Summarise this conversation. Keep every fact that is needed to go on with it."
        summariser = sdk.Agent("summariser", instructions=task, model=summariser)

    async def summarize(text: str) -> str:
        return str((await sdk.Runner.run(summariser, text)).final_output)

    return summarize
