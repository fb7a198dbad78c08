"""A scripted model, and the same agent alone and under Tenure."""

import json

import pydantic_ai as ai
from pydantic_ai.capabilities import HandleDeferredToolCalls
from pydantic_ai.models.function import DeltaThinkingPart, DeltaToolCall, FunctionModel
from pydantic_ai.usage import RequestUsage
from pydantic_core import to_jsonable_python

from tenure.integrations.conversation import recording, refusal
from tenure.integrations.pydantic_ai import durable
from tenure.integrations.transcript import edit_notice
from tests.integrations.differential import Agents, Case

_SHOWN = ("part_kind", "tool_name", "tool_call_id", "content", "outcome", "metadata")
_VARYING = ("content_file_digests", "identifier")


def scripted(world, *replies, name="scripted"):
    """Gives the replies in order over a conversation, and then repeats the last.

    A reply is text, `(tool, arguments)`, a part, a list of those, an error, or a function of the
    messages that gives one.
    """

    async def respond(messages, info):
        tools = [tool.name for tool in (*info.function_tools, *info.output_tools)]
        sent = {"model": name, "tools": tools, "instructions": info.instructions}
        world.request(sent | {"settings": info.model_settings, "parts": heard(messages)})
        step = sum(isinstance(message, ai.ModelResponse) for message in messages)
        reply = replies[min(step, len(replies) - 1)]
        reply = reply(messages) if callable(reply) else reply
        if isinstance(reply, Exception):
            raise reply
        parts = reply if isinstance(reply, list) else [reply]
        parts = [_part(each, f"call_{step}_{at}") for at, each in enumerate(parts)]
        return ai.ModelResponse(parts, usage=RequestUsage(input_tokens=7, output_tokens=3))

    async def stream(messages, info):
        for at, part in enumerate((await respond(messages, info)).parts):
            if isinstance(part, ai.TextPart):
                yield part.content
            elif isinstance(part, ai.ThinkingPart):
                yield {at: DeltaThinkingPart(content=part.content)}
            else:
                arguments = json.dumps(part.args)
                yield {at: DeltaToolCall(part.tool_name, arguments, tool_call_id=part.tool_call_id)}

    return FunctionModel(respond, stream_function=stream, model_name=name)


def _part(reply, id):
    if isinstance(reply, tuple):
        return ai.ToolCallPart(*reply, tool_call_id=id)
    return ai.TextPart(reply) if isinstance(reply, str) else reply


def heard(messages):
    dumped = ai.ModelMessagesTypeAdapter.dump_python(messages, mode="json")
    parts = (part for message in dumped for part in message["parts"])
    return [{key: _steady(part[key]) for key in _SHOWN if part.get(key)} for part in parts]


def _steady(value):
    if isinstance(value, dict):
        return {key: _steady(each) for key, each in value.items() if key not in _VARYING}
    return list(map(_steady, value)) if isinstance(value, list) else value


def last_result(messages):
    """A reply that repeats the last thing that the model was told."""
    content = messages[-1].parts[-1].content
    return content if isinstance(content, str) else json.dumps(to_jsonable_python(content))


def asking(world):
    """What an application adds to ask a person. Under Tenure it leaves that to Tenure."""

    async def handle(ctx, requests):
        if recording():
            return None
        approvals, calls = {}, {}
        for call in requests.approvals:
            answer = await world.ask(call.tool_name, call.args_as_dict())
            approved = ai.ToolApproved(override_args=answer.arguments)
            approvals[call.tool_call_id] = approved if answer else ai.ToolDenied(refusal(answer))
        for call in requests.calls:
            metadata = requests.metadata.get(call.tool_call_id)
            preview = {"arguments": call.args_as_dict(), "metadata": metadata}
            answer = await world.ask(f"result of {call.tool_name}", preview)
            result = answer.arguments["result"] if answer else ai.ToolFailed(answer.reason)
            calls[call.tool_call_id] = result
        return requests.build_results(approvals=approvals, calls=calls)

    return HandleDeferredToolCalls(handle)


def both(world, agent, *, deps=None, tenure=None, prompt=lambda content: content, **run):
    """`run` goes to `agent.run` both times, and `tenure` only to `durable`."""
    history = []

    async def alone(content):
        capabilities = [*run.get("capabilities", ()), asking(world)]
        options = run | {"capabilities": capabilities, "deps": deps and deps(None)}
        result = await agent.run(prompt(content), message_history=history, **options)
        history[:] = result.all_messages()
        return result.output

    return Agents(alone, lambda: durable(agent, deps=deps, **(tenure or {}), **run))


def tool(world, name, result="ok", **options):
    """A tool that takes `x`, and returns or raises `result`."""

    async def run(x: int = 0):
        world.ran(name, x)
        if isinstance(result, Exception):
            raise result
        return result

    return ai.Tool(run, name=name, **options)


def hears_of_edit(name, arguments):
    """Under Tenure the model is also told that a person edited its call."""

    def add(world):
        notice = {"part_kind": "user-prompt", "content": edit_notice(name, arguments)}
        world.requests[-1]["parts"].append(notice)

    return add


class Cases(list):
    def __call__(self, feature, *expect, **options):
        """Decorates a function that builds a case. `expect` are its outputs."""

        def add(build):
            self.append(Case(feature, build, expect=list(expect) or None, **options))
            return build

        return add
