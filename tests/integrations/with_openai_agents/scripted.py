"""A scripted model, and an agent as its users run it with the SDK alone."""

import asyncio
from dataclasses import replace

from agents import Model, Runner, Usage
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from openai.types.responses import Response, ResponseCompletedEvent

from tenure.integrations.conversation import refusal
from tenure.integrations.openai_agents import durable
from tenure.integrations.openai_agents.items import arguments_of
from tests.integrations.differential import Agents, World

_STREAMED = ("message", "function_call", "reasoning")
"""The items that the SDK's own scripted model can stream."""


def call(name, id=None, /, **arguments):
    return function_call(name, arguments, call_id=id or name)


class Scripted(Model):
    """Gives its replies in order, and the last one from then on.

    A reply is text, an item, a list of these, a `ModelStep`, or a function of the request's items.
    """

    def __init__(self, world, *replies):
        self.world, self.replies = world or World(), list(replies)

    def get_response(self, *args, **request):
        return self._next(*args, **request).get_response(*args, **request)

    def stream_response(self, *args, **request):
        return self._next(*args, **request).stream_response(*args, **request)

    def _next(
        self, system_instructions, input, model_settings, tools, output_schema, handoffs, *_, **how
    ):
        self.world.request(
            {
                "instructions": system_instructions,
                "input": input,
                "settings": model_settings.to_json_dict(),
                "tools": [[each.name, getattr(each, "params_json_schema", 0)] for each in tools],
                "output": output_schema and output_schema.json_schema(),
                "handoffs": [each.tool_name for each in handoffs],
                "prompt": how["prompt"],
            }
        )
        reply = self.replies.pop(0) if self.replies[1:] else self.replies[0]
        reply = reply(input) if callable(reply) else reply
        if isinstance(reply, Exception):
            return ScriptedModel([reply])
        if not isinstance(reply, ModelStep):
            parts = reply if isinstance(reply, list) else [reply]
            reply = ModelStep([assistant_message(p) if isinstance(p, str) else p for p in parts])
        usage = Usage(requests=1, input_tokens=7, output_tokens=3, total_tokens=10)
        if any(each.type not in _STREAMED for each in reply.output):
            whole = Response.construct(id="whole", output=[], usage=None)
            whole.output = reply.output
            event = ResponseCompletedEvent.construct(type="response.completed", response=None)
            event.response = whole
            reply = replace(reply, stream_events=[event])
        return ScriptedModel([replace(reply, usage=usage)])


class Hanging(Scripted):
    """The reply None never comes."""

    async def stream_response(self, *args, **request):
        hangs, self.replies[0] = self.replies[0] is None, self.replies[0] or ""
        events = super().stream_response(*args, **request)
        if hangs:
            await asyncio.Event().wait()
        async for event in events:
            yield event


def echo(items):
    """A reply that repeats the latest tool result."""
    return next((str(each["output"]) for each in items[::-1] if "output" in each), "No result.")


async def run_alone(world, agent, input, **options):
    result = await Runner.run(agent, input, **options)
    while result.interruptions or result.checkpoint_reason:
        state = result.to_state()
        for item in result.interruptions:
            if decision := await world.ask(item.name, arguments_of(item.arguments)):
                state.approve(item)
            else:
                state.reject(item, rejection_message=refusal(decision))
        result = await Runner.run(agent, state, **options | {"context": None})
    return result


def both(world, agent, context=None, tenure=(), as_items=None, **options):
    """`options` go to the SDK's runner, and `tenure` only to `durable`."""
    history, current, tenure = [], agent, dict(tenure)

    async def alone(content):
        nonlocal history, current
        content = as_items(content) if as_items else content
        is_bare = isinstance(content, str) and not history
        input = content if is_bare else [*history, {"role": "user", "content": content}]
        result = await run_alone(world, current, input, context=context and context(), **options)
        history = result.to_input_list(mode="normalized")
        current = agent if tenure.get("start_from_top") else result.last_agent
        return result.final_output

    given = context and (lambda turn: context())
    return Agents(alone, lambda: durable(agent, context=given, **tenure, **options))
