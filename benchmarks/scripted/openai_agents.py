"""Workload R in the OpenAI Agents SDK."""

from collections.abc import AsyncIterator
from functools import cache
from typing import Any

import agents as sdk
from agents.testing import assistant_message, function_call
from openai.types import responses

from benchmarks.scripted import Script, look_up, new_id
from tenure.integrations.openai_agents import durable

_CONFIG = sdk.RunConfig(tracing_disabled=True)
_USAGE = responses.ResponseUsage.construct(
    input_tokens=50,
    input_tokens_details={"cached_tokens": 0},
    output_tokens=100,
    output_tokens_details={"reasoning_tokens": 0},
    total_tokens=150,
)


class _Model(sdk.Model):
    def __init__(self, script: Script) -> None:
        self._script = script

    async def get_response(self, *args: Any, **request: Any) -> sdk.ModelResponse:
        raise NotImplementedError("This model only streams.")

    async def stream_response(self, *args: Any, **request: Any) -> AsyncIterator[Any]:
        item: Any = function_call("look_up", {"order": 7}, call_id=new_id())
        if args[1][-1].get("type") == "function_call_output":
            chunks = []
            async for chunk in self._script.answer():
                chunks.append(chunk)
                yield responses.ResponseTextDeltaEvent(
                    type="response.output_text.delta",
                    delta=chunk,
                    item_id="answer",
                    output_index=0,
                    content_index=0,
                    sequence_number=len(chunks),
                    logprobs=[],
                )
            item = assistant_message("".join(chunks), item_id=new_id())
        whole = responses.Response.model_construct(id=new_id(), output=[], usage=_USAGE)
        whole.output = [item]
        yield responses.ResponseCompletedEvent(
            type="response.completed", response=whole, sequence_number=0
        )


@cache
def _agent(script: Script) -> sdk.Agent[None]:
    tools: list[sdk.Tool] = [sdk.function_tool(look_up)]
    return sdk.Agent("support", instructions="Be brief.", model=_Model(script), tools=tools)


def tenure_agent(script: Script, **options: Any) -> Any:
    return durable(_agent(script), run_config=_CONFIG, **options)


async def alone(script: Script, history: list[Any], text: str) -> list[Any]:
    input = [*history, {"role": "user", "content": text}]
    result = sdk.Runner.run_streamed(_agent(script), input, run_config=_CONFIG)
    async for _ in result.stream_events():
        pass
    return result.to_input_list()
