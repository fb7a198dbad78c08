"""Only a node's author knows whether it is safe to repeat, so each node must be marked."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from langgraph.constants import START
from langgraph.graph.state import CompiledStateGraph
from langgraph.prebuilt import ToolNode

from tenure.kernel.errors import InvalidArgument

_AGENT_MAKERS = ("langchain.agents.factory", "langgraph.prebuilt.chat_agent_executor")


def check(graph: object, steps: Collection[str], effects: Collection[str]) -> None:
    if not isinstance(graph, CompiledStateGraph):
        raise InvalidArgument(
            f"A {type(graph).__name__} is not a compiled StateGraph.", "Pass builder.compile()."
        )
    nodes, marked = list(_nodes(graph)), {*steps, *effects}
    names = {name for name, _ in nodes}
    if unknown := marked - names:
        raise InvalidArgument(
            f"The graph has no node {min(unknown)!r} to mark.",
            f"Give step_nodes and effect_nodes lists of these: {', '.join(sorted(names))}.",
        )
    if unmarked := sorted({name for name, is_own in nodes if is_own} - marked):
        raise InvalidArgument(
            f"Tenure cannot tell whether these nodes may run again after a crash: {unmarked}.",
            "Name in step_nodes those that only read, compute or call a model, and in "
            "effect_nodes those that change the world.",
        )


def _nodes(graph: CompiledStateGraph[Any, Any, Any, Any]) -> Iterator[tuple[str, bool]]:
    """Each node that can be marked, and whether it is the user's own code.

    A ready-made agent's nodes are its model call and its hooks.
    """
    nodes = {name: node.bound for name, node in graph.nodes.items() if name != START}
    functions = (getattr(node, "func", None) for node in nodes.values())
    is_ready_made = any(getattr(fn, "__module__", "") in _AGENT_MAKERS for fn in functions)
    for name, node in nodes.items():
        if isinstance(node, CompiledStateGraph):
            yield from _nodes(node)
        elif not isinstance(node, ToolNode):
            yield name, not is_ready_made
