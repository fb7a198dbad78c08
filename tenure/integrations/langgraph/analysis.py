"""Reads a graph before it runs: how each node is to be run, and what Tenure must refuse."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from langchain_core.runnables import RunnableBinding, RunnableLambda
from langchain_core.runnables.config import run_in_executor
from langchain_core.tools import BaseTool
from langgraph.channels import UntrackedValue
from langgraph.constants import START
from langgraph.func import _TaskFunction
from langgraph.graph._branch import BranchSpec
from langgraph.graph.state import CompiledStateGraph
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.pregel.protocol import PregelProtocol

from tenure.integrations.langgraph.calls import check_task
from tenure.integrations.langgraph.reachable import closed_over, is_frameworks, reachable
from tenure.integrations.models import hosted_among
from tenure.integrations.options import Options
from tenure.kernel.errors import InvalidArgument

Graph = CompiledStateGraph[Any, Any, Any, Any]

_AGENT_MAKERS = ("langchain.agents.factory", "langgraph.prebuilt.chat_agent_executor")
_TIME_NODES = "Give a timeout to each node that does the work."

copies: WeakSet[Graph] = WeakSet()
"""The graphs that are Tenure's own recorded copies."""

_facts: WeakKeyDictionary[Graph, dict[object, _Facts]] = WeakKeyDictionary()


@dataclass(frozen=True)
class _Facts:
    """What is known of a node or an edge."""

    is_sync: bool
    """Its code, or some middleware in it, has no async form."""
    is_ready_made: bool
    """It is the model call or a hook of a ready-made agent, and so safe to repeat."""
    hosted: Collection[str]
    untracked: Collection[str]


def facts_of(graph: Graph) -> dict[object, _Facts]:
    """The facts of each node by its name, and of each user's edge by its node and index."""
    if graph not in _facts:
        _check_graph(graph)
        _facts[graph] = dict(_survey(graph))
    return _facts[graph]


def _survey(graph: Graph) -> Iterator[tuple[object, _Facts]]:
    untracked = {key for key, each in graph.channels.items() if isinstance(each, UntrackedValue)}
    functions = (getattr(node.bound, "func", None) for node in graph.nodes.values())
    is_ready_made = any(getattr(fn, "__module__", "") in _AGENT_MAKERS for fn in functions)
    for name, node in graph.nodes.items():
        yield name, _Facts(_is_sync(node.bound), is_ready_made, _hosted(node.bound), untracked)
        for at, path in _edges(node):
            yield (name, at), _Facts(_is_sync(path), True, _hosted(path), ())


def _edges(node: Any) -> Iterator[tuple[int, Any]]:
    for at, writer in enumerate(node.writers):
        branch = getattr(getattr(writer, "afunc", None), "__self__", None)
        if isinstance(branch, BranchSpec) and not is_frameworks(getattr(branch.path, "func", None)):
            yield at, branch.path


def _is_sync(code: Any) -> bool:
    if isinstance(code, ToolNode):
        wrapper = code._awrap_tool_call
        return wrapper is None or _lacks(wrapper, "awrap_tool_call")
    if isinstance(code, RunnableLambda):
        return hasattr(code, "func") and not hasattr(code, "afunc")
    if getattr(code, "func", None) is None or not hasattr(code, "afunc"):
        return False
    if isinstance(code.afunc, partial):
        return code.afunc.func is run_in_executor
    return code.afunc is None or _lacks(code.afunc, "awrap_model_call")


def _lacks(code: object, hook: str) -> bool:
    """Whether some middleware in the code has left that hook to the base class, which raises."""
    methods = (each for each in reachable(code) if isinstance(each, MethodType))
    return any(each.__qualname__ == f"AgentMiddleware.{hook}" for each in methods)


def _hosted(code: object) -> set[str]:
    if isinstance(code, ToolNode | PregelProtocol):
        return set()
    tools: list[Any] = []
    for each in reachable(code):
        if isinstance(each, RunnableBinding):
            tools += each.kwargs.get("tools") or ()
        elif is_frameworks(each):
            tools += closed_over(each).get("default_tools", ())
    return set(hosted_among(tools))


def hides_output(graph: Graph) -> bool:
    """Whether middleware redacts what a model says, as `PIIMiddleware(apply_to_output=True)`."""
    for code in (node.bound for node in graph.nodes.values()):
        middleware = getattr(getattr(code, "func", None), "__self__", None)
        is_inside = isinstance(code, CompiledStateGraph) and hides_output(code)
        if is_inside or getattr(middleware, "apply_to_output", False):
            return True
    return False


# ---- What is refused ----


def check(
    graph: object,
    steps: Collection[str],
    effects: Collection[str],
    options: Options,
    uses: Iterable[object],
) -> None:
    if not isinstance(graph, CompiledStateGraph):
        _check_kind(graph)
        kind = f"{type(graph).__module__}.{type(graph).__name__}"
        raise InvalidArgument(
            f"This {kind} is not a compiled StateGraph.", "Pass builder.compile()."
        )
    found = _Inventory()
    for each in (graph, *uses):
        found.add(each)
    if unknown := {*steps, *effects} - found.nodes:
        raise InvalidArgument(
            f"The graph has no node {min(unknown)!r} to mark.",
            f"Give step_nodes and effect_nodes lists of these: {', '.join(sorted(found.nodes))}.",
        )
    if unmarked := sorted(set(_own_nodes(graph)) - {*steps, *effects}):
        raise InvalidArgument(
            f"Tenure cannot tell whether these nodes may run again after a crash: {unmarked}.",
            "Name in step_nodes those that only read, compute or call a model, and in "
            "effect_nodes those that change the world.",
        )
    if not found.may_add_tools:
        options.check_tools(found.tools)


def tool_names(*parts: object) -> set[str]:
    """The names of the tools that can be found in these graphs and tools."""
    found = _Inventory()
    for each in parts:
        found.add(each)
    return found.tools


def _own_nodes(graph: Graph) -> Iterator[str]:
    for name, node in graph.nodes.items():
        if isinstance(node.bound, CompiledStateGraph):
            yield from _own_nodes(node.bound)
        elif name != START and not isinstance(node.bound, ToolNode):
            yield from () if facts_of(graph)[name].is_ready_made else [name]


def _check_graph(graph: Graph) -> None:
    if graph.interrupt_before_nodes or graph.interrupt_after_nodes:
        raise InvalidArgument(
            "The graph has breakpoints (interrupt_before or interrupt_after).",
            "Call interrupt() in a node, which becomes an approval.",
        )
    if graph.step_timeout:
        raise InvalidArgument(
            "The graph has a step_timeout, which a wait would use up.", _TIME_NODES
        )
    for name, node in graph.nodes.items():
        if isinstance(node.bound, PregelProtocol):
            _check_kind(node.bound)
            check_subgraph_timeout(name, node.timeout)


def check_subgraph_timeout(name: str, timeout: object) -> None:
    if timeout:
        raise InvalidArgument(
            f"The subgraph {name!r} has a timeout, which a wait would use up.", _TIME_NODES
        )


def _check_kind(graph: object) -> None:
    if isinstance(graph, CompiledStateGraph):
        return
    if isinstance(graph, Pregel):
        raise InvalidArgument(
            "The functional API (@entrypoint) is not supported, and nor is a bare Pregel.",
            "Build a StateGraph, or write a Tenure agent with turn.step and turn.effect.",
        )
    if isinstance(graph, PregelProtocol):
        raise InvalidArgument(
            "A RemoteGraph keeps its state on its own server, where Tenure cannot record it.",
            "Call it from a node that effect_nodes names.",
        )


class _Inventory:
    """The names that a mark may have, from a graph and from all that its code can reach."""

    def __init__(self) -> None:
        self.nodes: set[str] = set()
        self.tools: set[str] = set()
        self.may_add_tools = False
        self._seen: dict[int, object] = {}

    def add(self, part: Any) -> None:
        if id(part) in self._seen:
            return None
        self._seen[id(part)] = part
        if isinstance(part, CompiledStateGraph):
            return self._add_graph(part)
        if isinstance(part, BaseTool):
            self.tools.add(part.name)
        for each in reachable(part):
            if isinstance(each, CompiledStateGraph | BaseTool | ToolNode):
                self.add(each)
            elif isinstance(each, Pregel):
                _check_kind(each)
            elif isinstance(each, _TaskFunction):
                self.nodes.add(each.func.__name__)
                check_task(each.func.__name__, vars(each))
            elif isinstance(each, MethodType) and each.__name__.endswith("wrap_model_call"):
                self.may_add_tools |= _may_add_tools(each.__self__)
        return None

    def _add_graph(self, graph: Graph) -> None:
        for facts in facts_of(graph).values():
            self.tools.update(facts.hosted)
        for name, node in graph.nodes.items():
            if not (name == START or isinstance(node.bound, ToolNode | CompiledStateGraph)):
                self.nodes.add(name)
            for code in (node.bound, *(path for _, path in _edges(node))):
                self.add(code)


def _may_add_tools(middleware: object) -> bool:
    """Whether middleware may add tools. Of LangChain's, only tool search and decorators do."""
    package, _, module = type(middleware).__module__.rpartition(".")
    # The classes that the decorators make are in `types`.
    return package != "langchain.agents.middleware" or module in ("types", "tool_search")
