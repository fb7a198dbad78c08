"""Records what a graph finds in its cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from langgraph.cache.base import BaseCache, FullKey

from tenure.integrations.conversation import current_conversation
from tenure.integrations.langgraph import threads, values
from tenure.kernel.events import Json


class _RecordedCache(BaseCache[Any]):
    """Wraps a graph's cache, so that a replay takes the same nodes from it as the first run."""

    def __init__(self, cache: BaseCache[Any]) -> None:
        self._cache = cache

    async def aget(self, keys: Sequence[FullKey]) -> dict[FullKey, Any]:
        async def looking() -> Json:
            found = await self._cache.aget(keys)
            return [values.dump(list(found[key])) if key in found else None for key in keys]

        nodes: list[Json] = [namespace[-1] for namespace, _ in keys]
        hits = await current_conversation().turn.step("cache", looking, key=nodes)
        return {k: values.load(hit) for k, hit in zip(keys, hits, strict=True) if hit is not None}

    def get(self, keys: Sequence[FullKey]) -> dict[FullKey, Any]:
        return threads.on_loop(partial(self.aget, keys), "The cache")

    def set(self, pairs: Mapping[FullKey, Any]) -> None:
        self._cache.set(pairs)

    async def aset(self, pairs: Mapping[FullKey, Any]) -> None:
        await self._cache.aset(pairs)

    def clear(self, namespaces: Any = None) -> None:
        self._cache.clear(namespaces)

    async def aclear(self, namespaces: Any = None) -> None:
        await self._cache.aclear(namespaces)
