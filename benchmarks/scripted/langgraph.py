"""Workload R in LangGraph. Alone, it has no checkpointer."""

from collections.abc import AsyncIterator
from functools import cache
from typing import Any

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGenerationChunk, ChatResult

from benchmarks.scripted import Script, look_up, new_id
from tenure.integrations.langgraph import durable


class _Model(BaseChatModel):
    script: Script

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, *args: Any, **how: Any) -> Any:
        return self

    def _generate(self, *args: Any, **how: Any) -> ChatResult:
        raise NotImplementedError("This model only streams.")

    async def _astream(self, messages: Any, *args: Any, **how: Any) -> AsyncIterator[Any]:
        if isinstance(messages[-1], ToolMessage):
            async for chunk in self.script.answer():
                yield ChatGenerationChunk(message=AIMessageChunk(chunk))
        else:
            call: Any = {"name": "look_up", "args": '{"order": 7}', "id": new_id(), "index": 0}
            yield ChatGenerationChunk(message=AIMessageChunk("", tool_call_chunks=[call]))


@cache
def _graph(script: Script) -> Any:
    return create_agent(_Model(script=script), [look_up], system_prompt="Be brief.")


def tenure_agent(script: Script, **options: Any) -> Any:
    return durable(_graph(script), **options)


async def alone(script: Script, history: list[Any], text: str) -> list[Any]:
    given = {"messages": [*history, HumanMessage(text)]}
    async for mode, chunk in _graph(script).astream(given, stream_mode=["values", "messages"]):
        if mode == "values":
            history = chunk["messages"]
    return history
