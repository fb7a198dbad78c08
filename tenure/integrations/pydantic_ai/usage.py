"""What a call's sub-agents and direct requests use, which a replay must count without them.

Concurrent calls share the run's own object, since pydantic-ai holds the requests that are under way
against its limits by that object. So it is made to tell each call's part from the others'.
"""

from __future__ import annotations

import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from copy import copy
from functools import cache
from typing import Any

import pydantic_ai as ai
from pydantic_ai import direct
from pydantic_ai import durable_exec as engine
from pydantic_ai.models.wrapper import WrapperModel

from tenure.integrations import tokens
from tenure.integrations.context import setting
from tenure.integrations.conversation import Conversation
from tenure.integrations.history import CUT
from tenure.integrations.pydantic_ai.policies import first_answer
from tenure.kernel.events import Amounts

_tallies: ContextVar[tuple[tuple[ai.RunUsage, ai.RunUsage], ...]]
_tallies = ContextVar("tenure_usage_tallies", default=())
_costs: ContextVar[Amounts | None] = ContextVar("tenure_direct_tokens", default=None)
_counting = threading.Lock()
summaries: ContextVar[list[ai.RunUsage]] = ContextVar("tenure_usage_of_summaries")
"""What the turn's summarisers have used, until `add_summaries` takes it."""


@contextmanager
def tally(usage: ai.RunUsage) -> Iterator[ai.RunUsage]:
    """Gives the count of what this block, and the tasks that it starts, add to `usage`."""
    kind: type = type(usage)
    usage.__class__, part = _tallied(kind), ai.RunUsage()
    with setting(_tallies, (*_tallies.get(), (usage, part))):
        yield part


@contextmanager
def of_sub_agent(caller: Conversation, usage: ai.RunUsage) -> Iterator[None]:
    """Goes around a sub-agent's run. If it is a summariser's, its use is kept for the turn's."""
    is_summarizer = caller._prefix == f"{CUT}/"
    before = copy(usage)
    try:
        yield
    finally:
        if is_summarizer:
            summaries.get().append(usage - before)


async def add_summaries(usage: ai.RunUsage) -> None:
    """Adds what summarisers have used since the last time. It is a step."""
    unadded = summaries.get([])
    now = engine.JSON_CODEC.dump(ai.RunUsage, sum(unadded, ai.RunUsage()))
    unadded.clear()
    usage.incr(engine.JSON_CODEC.load(ai.RunUsage, await first_answer("summary usage", [], now)))


@cache
def _tallied(kind: type) -> type:
    return kind if issubclass(kind, _Tallied) else type(kind.__name__, (_Tallied, kind), {})


class _Tallied(ai.RunUsage):
    """A run's usage that also adds each change to the tally of the call that made it."""

    def __setattr__(self, name: str, value: Any) -> None:
        parts = _parts_of(self)
        before = copy(self) if parts else self
        super().__setattr__(name, value)
        for part in parts:
            part.incr(self - before)

    def incr(self, incr_usage: Any) -> None:
        """Tallies the details, which change in place where `__setattr__` cannot see it."""
        super().incr(incr_usage)
        for part in _parts_of(self):
            part.incr(ai.RunUsage(details=incr_usage.details))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ai.RunUsage) and vars(self) == vars(other)


def _parts_of(usage: ai.RunUsage) -> list[ai.RunUsage]:
    return [part for whole, part in _tallies.get() if whole is usage]


@contextmanager
def direct_tokens() -> Iterator[Amounts]:
    """Gives the tokens of the `pydantic_ai.direct` requests in this block, on any thread."""
    _install()
    with setting(_costs, costs := Amounts()):
        yield costs


@cache
def _install() -> None:
    """`direct` has no hook, so this wraps the function by which its requests find their model."""
    original = direct._prepare_model

    def prepare(*given: Any) -> Any:
        model, costs = original(*given), _costs.get()
        return model if costs is None else _Counted(model, costs)

    direct._prepare_model = prepare  # type: ignore[assignment]


class _Counted(WrapperModel):
    """Wraps a model, and adds the tokens of each request to a total."""

    def __init__(self, wrapped: Any, costs: Amounts) -> None:
        super().__init__(wrapped)
        self._costs = costs

    async def request(self, *args: Any, **how: Any) -> ai.ModelResponse:
        response = await super().request(*args, **how)
        self._count(response)
        return response

    @asynccontextmanager
    async def request_stream(self, *args: Any, **how: Any) -> AsyncIterator[Any]:
        async with super().request_stream(*args, **how) as streamed:
            try:
                yield streamed
            finally:
                self._count(streamed.get())

    def _count(self, response: ai.ModelResponse) -> None:
        usage = response.usage
        counts = usage.input_tokens, usage.output_tokens, usage.total_tokens
        with _counting:
            tokens.add(self._costs, tokens.used(response.model_name, *counts))
