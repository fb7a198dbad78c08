"""Drives a run through its approvals: the turn's own, and any that code inside it starts."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, contextmanager, nullcontext
from typing import Any

import agents as sdk
from agents import run as sdk_run
from agents.run_config import _coerce_run_config
from agents.tool_context import ToolContext

from tenure.integrations.conversation import current_conversation, recording, refusal
from tenure.integrations.openai_agents import checks, copies, mcp
from tenure.integrations.openai_agents.items import arguments_of
from tenure.integrations.openai_agents.run import Agent, _Run, current
from tenure.kernel.errors import InvalidArgument

_RESUMING: dict[str, Any] = {"context": None}
"""A run that goes on from its state takes the context from there, with the approvals in it."""


def install() -> _Runner:
    """Makes `_Runner` the SDK's default, which is how it learns of a run that a tool starts."""
    mcp.record_listings()
    runner = sdk_run.get_default_agent_runner()
    if not isinstance(runner, _Runner):
        sdk_run.set_default_agent_runner(runner := _Runner(runner))
    return runner


def config_of(given: Any) -> sdk.RunConfig:
    return sdk.RunConfig() if given is None else _coerce_run_config(given)


class _Runner(sdk_run.AgentRunner):
    """Records the runs inside a durable turn. Any other goes to the runner that it replaced."""

    def __init__(self, inner: sdk_run.AgentRunner) -> None:
        self._inner = inner

    async def to_the_end(self, first: Agent, input: Any, **options: Any) -> sdk.RunResult:
        """Runs the copy `first` in the current run."""
        options["run_config"] = _begin(first)
        result = await self._inner.run(first, input, **options)
        while state := await _continued(result):
            result = await self._inner.run(first, state, **options | _RESUMING)
        return result

    async def run(self, starting_agent: Agent, input: Any, **options: Any) -> sdk.RunResult:
        if recording() is None:
            return await self._inner.run(starting_agent, input, **options)
        if (loop := _loop_of_the_turn()) is not asyncio.get_running_loop():
            running = self.run(starting_agent, input, **options)
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(running, loop))
        with _sub_run(starting_agent, options):
            return await self.to_the_end(copies.of_agent(starting_agent), input, **options)

    def run_sync(self, starting_agent: Agent, input: Any, **options: Any) -> sdk.RunResult:
        if recording() is None:
            return self._inner.run_sync(starting_agent, input, **options)
        return asyncio.run(self.run(starting_agent, input, **options))

    def run_streamed(self, starting_agent: Agent, input: Any, **options: Any) -> Any:
        if recording() is None:
            return self._inner.run_streamed(starting_agent, input, **options)
        if _loop_of_the_turn() is not asyncio.get_running_loop():
            raise InvalidArgument(
                "Tenure cannot record Runner.run_streamed on a sync tool's own event loop.",
                "Make the tool async, or use Runner.run_sync.",
            )
        with _sub_run(starting_agent, options) as run:
            first, conversation = copies.of_agent(starting_agent), current_conversation()
            options["run_config"] = _begin(first)
            result = self._inner.run_streamed(first, input, **options)

        async def events() -> AsyncIterator[Any]:
            while True:
                stream: Any = sdk.RunResultStreaming.stream_events(result)
                async with aclosing(stream):
                    async for event in stream:
                        yield event
                with conversation.nested(first.name), run.entered():
                    if (state := await _continued(result)) is None:
                        return
                    rest = self._inner.run_streamed(first, state, **options | _RESUMING)
                result.__dict__ = vars(rest)  # The caller holds `result`, which now shows the rest.

        vars(result)["stream_events"] = events
        return result


def _loop_of_the_turn() -> asyncio.AbstractEventLoop:
    return current_conversation().turn._attempt.env.loop


@contextmanager
def _sub_run(agent: Agent, options: dict[str, Any]) -> Iterator[_Run]:
    config, outer = config_of(options.get("run_config")), current.get(None)
    conversation = current_conversation()
    checks.check_run(options | {"run_config": config})
    run = _Run(stream=bool(outer and outer.stream), config=config)
    given = options.get("context")
    if outer and isinstance(given, ToolContext):
        outer.delegated.add(given.tool_call_id)
    data = given.context if isinstance(given, sdk.RunContextWrapper) else given
    if not (outer and outer.context and data is outer.context.context):
        conversation.track(**{f"context {conversation.turn.uuid().hex[:8]}": data})
    nesting = nullcontext() if conversation.is_nested else conversation.nested(agent.name)
    with nesting, run.entered():
        yield run


def _begin(first: Agent) -> sdk.RunConfig:
    run = current.get()
    run.unchecked = len(first.input_guardrails) + len(run.config.input_guardrails or ())
    return copies.of_config(run.config)


async def _continued(result: Any) -> sdk.RunState[Any] | None:
    """The state to go on from, once people have answered, or None if the run has ended."""
    if not result.interruptions and not result.checkpoint_reason:
        return None
    state: sdk.RunState[Any] = result.to_state()
    assert state._context
    state._context.usage = result.context_wrapper.usage  # A sub-agent shares it with its caller.
    await asyncio.gather(*(_approve(state, item) for item in result.interruptions))
    return state


async def _approve(state: sdk.RunState[Any], item: sdk.ToolApprovalItem) -> None:
    run, name = current.get(), item.name or "tool"
    tools = [each for each in run.tools if isinstance(each, sdk.FunctionTool) and each.name == name]
    # A tool's input guardrails are shown the model's arguments, so an edit would get past them.
    editable = bool(tools) and not any(each.tool_input_guardrails for each in tools)
    editable &= getattr(item.raw_item, "type", None) == "function_call"
    preview = arguments_of(item.arguments or "")
    decision = await current_conversation().approve(name, preview, editable=editable)
    if not decision:
        return state.reject(item, rejection_message=refusal(decision))
    if decision.arguments is not None and item.call_id:
        run.edits[item.call_id] = decision.arguments
    return state.approve(item)
