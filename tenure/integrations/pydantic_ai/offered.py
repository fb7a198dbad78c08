"""Tools that are not the agent's own: the extensions' commands, and a front end's tools."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import pydantic_ai as ai
from pydantic_ai.capabilities import AbstractCapability

from tenure.integrations.conversation import Conversation
from tenure.integrations.pydantic_ai import messages
from tenure.integrations.pydantic_ai.policies import Tools, Toolset
from tenure.kernel.events import Json


async def installed(conversation: Conversation, patterns: list[str]) -> Toolset:
    return _toolset(conversation, await conversation.installed_tools(patterns))


def by_client(conversation: Conversation) -> list[AbstractCapability[Any]]:
    tools = conversation.turn.client_tools
    return [_ClientTools(_toolset(conversation, tools))] if tools else []


@dataclass
class _ClientTools(AbstractCapability[Any]):
    """Adds a front end's tools to those of the run."""

    tools: Toolset

    def get_wrapper_toolset(self, toolset: Toolset) -> Toolset:
        return _OwnFirst([toolset, self.tools])

    @classmethod
    def get_serialization_name(cls) -> None:
        return None


class _OwnFirst(ai.CombinedToolset[Any]):
    """Two toolsets. Where both have a tool of one name, the first one's is offered."""

    async def get_tools(self, ctx: ai.RunContext[Any]) -> Tools:
        own, others = [await ai.CombinedToolset([each]).get_tools(ctx) for each in self.toolsets]
        return own | {name: tool for name, tool in others.items() if name not in own}


def _toolset(conversation: Conversation, tools: list[Json]) -> Toolset:
    def offered(tool: Json) -> ai.Tool[Any]:
        async def call(ctx: ai.RunContext[Any], /, **arguments: Json) -> Any:
            content = await conversation.installed_tool(tool, str(ctx.tool_call_id), arguments)
            return messages.prompt_of(content)

        about = tool["name"], tool["description"], tool["parameters"]
        made = ai.Tool[Any].from_schema(call, *about, takes_ctx=True)
        made.durable, made.function_schema.return_schema = False, tool.get("output", {})
        return made

    return ai.FunctionToolset(list(map(offered, tools)))
