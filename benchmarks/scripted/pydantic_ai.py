"""Workload R in pydantic-ai."""

from collections.abc import AsyncIterable, AsyncIterator
from functools import cache
from typing import Any

import pydantic_ai as ai
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from benchmarks.scripted import Script, look_up, new_id
from tenure.integrations.pydantic_ai import durable


@cache
def _agent(script: Script) -> ai.Agent[None, str]:
    async def stream(messages: list[ai.ModelMessage], _: object) -> AsyncIterator[Any]:
        if isinstance(messages[-1].parts[-1], ai.ToolReturnPart):
            async for chunk in script.answer():
                yield chunk
        else:
            yield {0: DeltaToolCall("look_up", '{"order": 7}', tool_call_id=new_id())}

    model = FunctionModel(stream_function=stream)
    return ai.Agent(model, name="support", instructions="Be brief.", tools=[look_up])


def tenure_agent(script: Script, **options: Any) -> Any:
    return durable(_agent(script), **options)


async def alone(script: Script, history: list[Any], text: str) -> list[Any]:
    async def read(_: object, events: AsyncIterable[object]) -> None:
        async for _ in events:
            pass

    result = await _agent(script).run(text, message_history=history, event_stream_handler=read)
    return result.all_messages()
