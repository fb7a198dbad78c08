"""Makes the copy of a graph that a turn runs, whose nodes, edges, tools and cache are recorded."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph._internal._constants import CONFIG_KEY_READ
from langgraph.cache.base import BaseCache, FullKey
from langgraph.constants import START
from langgraph.errors import ParentCommand
from langgraph.graph.state import CompiledStateGraph
from langgraph.prebuilt import ToolNode
from langgraph.pregel._call import identifier
from langgraph.pregel._read import PregelNode

from tenure.integrations.context import setting
from tenure.integrations.conversation import current_conversation
from tenure.integrations.langgraph import analysis, memory, sends, threads, values
from tenure.integrations.langgraph.analysis import Graph
from tenure.integrations.langgraph.calls import cancelling, is_for
from tenure.integrations.langgraph.messages import with_ids
from tenure.integrations.langgraph.nodes import _NodeCall
from tenure.integrations.langgraph.scope import _PersistentGraph, _Scope, current, here
from tenure.integrations.langgraph.supersteps import Supersteps
from tenure.integrations.langgraph.tools import run_tool_node
from tenure.kernel.events import Json
from tenure.values.data import copy_of

Run = Callable[[Any, RunnableConfig], Awaitable[Any]]


class _Recorded(Runnable[Any, Any]):
    """Stands for a node's or an edge's own runnable."""

    def __init__(self, original: Any, run: Run) -> None:
        self._run, self.name = run, original.get_name()
        # The cache knows a node by this name.
        module, _, self.__qualname__ = (identifier(original) or "").rpartition(".")
        self.__module__ = module

    def invoke(self, input: Any, config: Any = None, **kwargs: Any) -> Any:
        return threads.on_loop(partial(self.ainvoke, input, config), "A node")

    async def ainvoke(self, input: Any, config: Any = None, **kwargs: Any) -> Any:
        return await self._run(input, config)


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


class _Recorder:
    """One run of one graph.

    `seed` makes the ids of its messages. `name` is what its state is kept under, if it lasts.
    """

    def __init__(self, graph: Graph, scope: _Scope, seed: str, name: str | None) -> None:
        self._name, self._was_cancelled = name, False
        self.graph, self._scope, self._seed = graph, scope, seed
        self._facts = analysis.facts_of(graph)
        self._supersteps = Supersteps(graph.nodes, scope.place)

    def copy(self, around: Callable[[Run], Run] = lambda run: run) -> Graph:
        """The recorded graph. `around` wraps each node but a `ToolNode` and a subgraph."""
        nodes = {name: self._node(name, node, around) for name, node in self.graph.nodes.items()}
        cache = self.graph.cache
        if cache is not None and not isinstance(cache, _RecordedCache):
            cache = _RecordedCache(cache)
        twin = self.graph.copy({"nodes": nodes, "cache": cache, "checkpointer": False})
        analysis.copies.add(twin)
        return twin

    def _node(self, name: str, node: PregelNode, around: Callable[[Run], Run]) -> PregelNode:
        writers = [self._edge(name, at, writer) for at, writer in enumerate(node.writers)]
        run: Run
        if name == START:
            return node.copy({"writers": writers})
        if isinstance(node.bound, ToolNode):
            run = partial(_exposed, partial(run_tool_node, node, self._facts[name]))
        elif isinstance(node.bound, CompiledStateGraph):
            run = partial(_exposed, partial(_subgraph, name, node.bound))
        else:
            run = around(partial(self._own_node, name, node))
        bound = _Recorded(node.bound, partial(self._task, name, run))
        return node.copy({"bound": bound, "writers": writers, "timeout": None})

    async def _task(self, name: str, run: Run, state: Any, config: RunnableConfig) -> Any:
        scope = self._scope.at_task(await self._supersteps.begin(name, config))
        if self._name:
            read = partial(config["configurable"][CONFIG_KEY_READ], list(self.graph.channels))
            own = _PersistentGraph(self._name, read)
            scope = replace(scope, persistent=(*scope.persistent, own))
        try:
            with setting(current, scope):
                output = await run(state, config)
        except asyncio.CancelledError:
            self._was_cancelled = True
            raise
        except ParentCommand as signal:
            if not is_for(signal.args[0], config):
                raise
            # LangGraph would follow this node's edges on the loop's thread, unrecorded.
            output = replace(signal.args[0], graph=None)
        return with_ids(output, self.graph.channels, f"{self._seed}/{scope.path}")

    @contextmanager
    def running(self) -> Iterator[None]:
        """Cancels a run in which a node was cancelled. LangGraph would fail or finish it."""
        with cancelling():
            yield
        if self._was_cancelled:
            raise asyncio.CancelledError

    def input(self, given: Any) -> Any:
        return with_ids(given, self.graph.channels, self._seed)

    async def _own_node(self, name: str, node: PregelNode, state: Any, config: Any) -> Any:
        scope, facts = here(), self._facts[name]
        call = _NodeCall(name, scope, state, config, node.bound, facts)
        is_step = name in scope.step_nodes or facts.is_ready_made
        call.is_effect = name in scope.effect_nodes or not is_step
        call.updates_state = call.is_effect
        call.counts_tokens = not call.is_effect
        call.timeout = sends.timeout_sent(config) or node.timeout
        call.handles_errors = bool(node.retry_policy or node.error_handler_node)
        return await call.output()

    def _edge(self, node: str, at: int, writer: Any) -> Any:
        """Records a user's edge, which may call a model. A framework's only reads the state."""
        if (facts := self._facts.get((node, at))) is None:
            return writer
        branch = writer.afunc.__self__

        async def route(state: Any, config: RunnableConfig) -> Any:
            scope = self._scope.at_task(self._supersteps.task_of(config))
            scope = replace(scope.at(at), place=(*scope.place, at))
            call = _NodeCall(f"edge from {node}", scope, state, config, branch.path, facts)
            call.counts_tokens, call.streams = True, False
            return await call.result()

        return branch._replace(path=_Recorded(branch.path, route)).run(**writer.kwargs)


async def _exposed(run: Run, state: Any, config: RunnableConfig) -> Any:
    """Runs a node that has code outside recorded calls, such as a wrapper or a reducer."""
    with current_conversation().seals.exposed():
        return await run(state, config)


async def _subgraph(name: str, graph: Graph, state: Any, config: RunnableConfig) -> Any:
    analysis.check_subgraph_timeout(name, sends.timeout_sent(config))
    keys, scope = graph.output_channels, here()
    outputs = [keys] if isinstance(keys, str) else keys
    scope = replace(scope, persistent=tuple(each.through(outputs) for each in scope.persistent))
    with _subgraph_run(graph, scope, state, config, 0) as (twin, state, own):
        return await twin.ainvoke(state, own)


async def stream_called(
    graph: Graph, given: Any, config: RunnableConfig, label: Json, **how: Any
) -> AsyncIterator[Any]:
    """Runs a graph that a node or a tool calls. Its calls are recorded inside the caller's."""
    outer = here()
    number = outer.next_number()
    scope = replace(outer.at(["graph", number]), place=(label,), persistent=())
    scope = replace(scope, running=None, enclosing=outer.running or outer.enclosing)
    with _subgraph_run(graph, scope, given, config, number) as (twin, given, own):
        chunks: Any = twin.astream(given, own, **how)
        async with aclosing(chunks):
            async for chunk in chunks:
                yield chunk


@contextmanager
def _subgraph_run(
    graph: Graph, scope: _Scope, given: Any, config: RunnableConfig, number: int
) -> Iterator[tuple[Graph, Any, RunnableConfig]]:
    """A subgraph's recorded copy, input and config. A second run begins as the first did."""
    turn, name = current_conversation().turn, memory.name_of(config, number)
    remembers = graph.checkpointer is True
    saved = copy_of(turn.state.get(name, {})) if remembers else None
    fresh = {"seed": turn.uuid().hex, "memory": saved}
    start = scope.finished.setdefault(f"{scope.path} start", fresh)
    recorder = _Recorder(graph, scope, start["seed"], name if remembers else None)
    twin, given = recorder.copy(), recorder.input(given)
    with recorder.running():
        if not remembers:
            yield twin, given, config
            return
        with memory.remembering(twin, config, name, start["memory"]) as (twin, config):
            yield twin, given, config
