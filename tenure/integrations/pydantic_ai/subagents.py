"""Records an agent that a tool, a hook or a summariser runs inside a turn.

pydantic-ai has no way to give a capability to runs that someone else starts. So `Agent.iter`, which
every way of running an agent goes through, is wrapped. So is `run`, which hands a run on a thread's
own loop to the turn's. Outside a turn the wrappers do nothing.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any

import pydantic_ai as ai
from pydantic_ai._run_context import _IN_DURABLE_UNIT
from pydantic_ai.agent import AbstractAgent

from tenure.integrations.context import setting
from tenure.integrations.conversation import current_conversation, recording
from tenure.integrations.pydantic_ai import usage
from tenure.integrations.pydantic_ai.capability import with_durability
from tenure.integrations.pydantic_ai.renames import SUB_AGENT
from tenure.kernel.errors import InvalidArgument


@dataclass(frozen=True)
class _TopRun:
    """The turn's own run, as opposed to a sub-agent's."""

    loop: asyncio.AbstractEventLoop
    capabilities: list[Any]
    deps: object

    def is_it(self, capabilities: list[Any]) -> bool:
        return any(each is own for each in capabilities for own in self.capabilities[-1:])


_top: ContextVar[_TopRun | None] = ContextVar("tenure_top_run", default=None)


@contextmanager
def recorded(*, beside: list[Any] | None = None, deps: object = None) -> Iterator[None]:
    """Every run in this block is a sub-agent's, but for the one with the capabilities `beside`."""
    with setting(_top, _TopRun(asyncio.get_running_loop(), beside or [], deps)):
        yield


@cache
def install() -> None:
    original: Any = ai.Agent.iter
    original_run: Any = AbstractAgent.run

    @wraps(original_run)
    async def run(self: Any, /, *args: Any, **keywords: Any) -> Any:
        # pydantic-ai names an agent by its caller's variable, and looks past frames with a `self`.
        running, top = original_run(self, *args, **keywords), _top.get()
        if top and recording() and top.loop is not asyncio.get_running_loop():
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(running, top.loop))
        return await running

    @wraps(original)
    def iterate(agent: ai.Agent[Any, Any], /, *args: Any, **keywords: Any) -> Any:
        top = _top.get()
        if not (top and recording()) or top.is_it(keywords.get("capabilities") or []):
            return original(agent, *args, **keywords)
        if top.loop is not asyncio._get_running_loop():
            raise InvalidArgument(
                "Tenure cannot record agent.iter or a streamed run on a thread's own event loop.",
                "Make the tool async, or use agent.run.",
            )
        return _nested(top, original, agent, args, keywords)

    AbstractAgent.run = run  # type: ignore[method-assign,assignment]
    ai.Agent.iter = iterate  # type: ignore[method-assign,assignment]


@asynccontextmanager
async def _nested(
    top: _TopRun, original: Any, agent: ai.Agent[Any, Any], args: Any, keywords: dict[str, Any]
) -> AsyncIterator[Any]:
    outer = current_conversation()
    given = keywords.get("capabilities") or []
    keywords["capabilities"] = with_durability(agent, given, stream=False, name=SUB_AGENT)
    if (deps := keywords.get("deps")) is not None and deps is not top.deps:
        outer.track(**{f"deps of sub-agent {outer.turn.uuid().hex[:8]}": deps})
    with outer.nested("sub-agent"), setting(_IN_DURABLE_UNIT, False):
        async with original(agent, *args, **keywords) as run:
            with usage.of_sub_agent(outer, run.usage):
                yield run
