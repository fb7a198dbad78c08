"""Counts the tokens of the requests that a tool makes with `pydantic_ai.direct`.

That module has no hook, so the function by which each of its requests finds its model is wrapped.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import pydantic_ai as ai
from pydantic_ai import direct
from pydantic_ai.models.wrapper import WrapperModel

from tenure.integrations.context import setting

_costs: ContextVar[list[int] | None] = ContextVar("tenure_direct_tokens", default=None)


@contextmanager
def counted() -> Iterator[list[int]]:
    """Gives the tokens of each request that is made in this block, on any thread."""
    _install()
    with setting(_costs, costs := list[int]()):
        yield costs


@cache
def _install() -> None:
    original = direct._prepare_model

    def prepare(*given: Any) -> Any:
        model, costs = original(*given), _costs.get()
        return model if costs is None else _Counted(model, costs)

    direct._prepare_model = prepare  # type: ignore[assignment]


class _Counted(WrapperModel):
    """Wraps a model, and adds the tokens of each request to a list."""

    def __init__(self, wrapped: Any, costs: list[int]) -> None:
        super().__init__(wrapped)
        self._costs = costs

    async def request(self, *args: Any, **how: Any) -> ai.ModelResponse:
        response = await super().request(*args, **how)
        self._costs.append(response.usage.total_tokens)
        return response

    @asynccontextmanager
    async def request_stream(self, *args: Any, **how: Any) -> AsyncIterator[Any]:
        async with super().request_stream(*args, **how) as streamed:
            try:
                yield streamed
            finally:
                self._costs.append(streamed.get().usage.total_tokens)
