"""Records the graphs and models that the user's code calls by itself.

Tenure copies the graph that it is given, but a tool holds the original of its sub-agent, and
LangChain has no hook that can stand in for a call. So these methods are wrapped on their classes,
once. Outside a durable turn, each wrapper only calls the method that it wraps.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial, wraps
from typing import Any

from langchain_core.decisions import BaseDecisionModel
from langchain_core.language_models import BaseChatModel
from langgraph._internal._config import ensure_config
from langgraph._internal._constants import CONFIG_KEY_TASK_ID
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.graph.state import CompiledStateGraph

from tenure.integrations.context import setting
from tenure.integrations.conversation import current_conversation
from tenure.integrations.langgraph import analysis, threads, values
from tenure.integrations.langgraph.analysis import Graph
from tenure.integrations.langgraph.nodes import is_outage
from tenure.integrations.langgraph.recorder import stream_called
from tenure.integrations.langgraph.scope import _CallRun, current, here
from tenure.kernel.events import Json
from tenure.kernel.identity import digest
from tenure.values.data import identity_of

Method = Callable[..., Any]


@cache
def install() -> None:
    _wrap(CompiledStateGraph, "astream", _is_called_graph, _astream)
    _wrap(CompiledStateGraph, "stream", _is_called_graph, _stream)
    for model in (BaseChatModel, BaseDecisionModel):
        _wrap(model, "invoke", _is_outside_calls, _invoke)
        _wrap(model, "ainvoke", _is_outside_calls, _ainvoke)


def _wrap(cls: type, name: str, applies: Callable[[Any, Any], bool], recorded: Method) -> None:
    original = getattr(cls, name)

    @wraps(original)
    def method(self: Any, input: Any, config: Any = None, **how: Any) -> Any:
        if current.get() and applies(self, config):
            return recorded(original, self, input, config, **how)
        return original(self, input, config, **how)

    @wraps(original)
    async def coroutine(self: Any, input: Any, config: Any = None, **how: Any) -> Any:
        return await method(self, input, config, **how)

    setattr(cls, name, coroutine if name == "ainvoke" else method)


def _is_called_graph(graph: Graph, config: Any) -> bool:
    """Whether to record this run. One with a thread of its own checkpointer is left alone."""
    if graph in analysis.copies:
        return False
    is_nested = CONFIG_KEY_TASK_ID in ensure_config(graph.config, config)["configurable"]
    return is_nested or not isinstance(graph.checkpointer, BaseCheckpointSaver)


def _astream(original: Method, graph: Graph, given: Any, config: Any, **how: Any) -> Any:
    return stream_called(graph, given, ensure_config(config), "called", **how)


def _stream(original: Method, graph: Graph, given: Any, config: Any, **how: Any) -> Any:
    """The sync form of `_astream`. The chunks all come when the graph has ended."""
    label = "called" if threads.is_own_thread() else digest(identity_of(given))

    async def collect() -> list[Any]:
        chunks = stream_called(graph, given, ensure_config(config), label, **how)
        return [chunk async for chunk in chunks]

    yield from threads.on_loop(collect, "A graph's invoke() or stream()")


def _is_outside_calls(model: object, config: Any) -> bool:
    """Whether no recorded call covers this model, as in a tool wrapper or a summariser."""
    return here().running is None


def _invoke(original: Method, *args: Any, **how: Any) -> Any:
    ask = partial(threads.in_thread, partial(original, *args, **how))
    return threads.on_loop(partial(_recorded, ask), "A model's invoke()")


def _ainvoke(original: Method, *args: Any, **how: Any) -> Any:
    return _recorded(partial(original, *args, **how))


async def _recorded(ask: Method) -> Any:
    scope = here()

    async def asking() -> Json:
        with setting(current, replace(scope, running=(running := _CallRun(may_act=False)))):
            answer = await ask()
        return {"answer": values.dump(answer), "tokens": running.tokens}

    done = await current_conversation().model(
        asking, is_outage, lambda done: (False, done["tokens"]), key=[scope.path], name="model call"
    )
    return values.load(done["answer"])
