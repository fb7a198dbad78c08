"""A `Send`'s timeout. LangGraph would time the whole task, with its waits, on every replay."""

from __future__ import annotations

from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph._internal._constants import CONFIG_KEY_READ, PUSH, TASKS
from langgraph.types import Send, TimeoutPolicy


class _Timed(Send):
    """A `Send` that keeps its timeout where only the recorded call finds it."""

    limit: TimeoutPolicy | None = None


def sending(node: str, arg: Any, limit: dict[str, Any] | None = None) -> Send:
    if limit is None:
        return Send(node, arg)
    send = _Timed(node, arg)
    send.limit = TimeoutPolicy(**limit)
    return send


def timeout_of(send: Send) -> TimeoutPolicy | None:
    return send.limit if isinstance(send, _Timed) else send.timeout


def timeout_sent(config: RunnableConfig) -> TimeoutPolicy | None:
    """The timeout of the `Send` that began this task, if one did."""
    how, place, *_ = config["metadata"]["langgraph_path"]
    if how != PUSH or not isinstance(place, int):
        return None
    send = config["configurable"][CONFIG_KEY_READ](TASKS)[place]
    # A node's error handler has the node's place, but not its timeout.
    is_own = isinstance(send, _Timed) and send.node == config["metadata"]["langgraph_node"]
    return send.limit if is_own else None
