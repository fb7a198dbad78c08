"""Shows workers' tool calls under the host's `/extensions`, where they can be killed."""

from __future__ import annotations

from functools import partial
from typing import Any

from tenure.supervision.actor import Actor
from tenure.supervision.supervisor import Child, Restart
from tenure.supervision.tree import SupervisionTree
from tenure.workers.worker import Worker

BRANCH = "extensions"


def show_tool_calls(tree: SupervisionTree, worker: Worker, calls: dict[str, Any]) -> None:
    """Takes the details of the calls that a worker is running, by the names of their nodes."""
    before, worker.tool_calls = worker.tool_calls, calls
    for name in before.keys() - calls.keys():
        tree.remove(BRANCH, name)
    for name in calls.keys() - before.keys():
        start = partial(_ToolCallActor.start, tree, worker, name)
        tree.add(BRANCH, Child(name, start, Restart.TEMPORARY))


class _ToolCallActor(Actor):
    def __init__(self, tree: SupervisionTree, worker: Worker, name: str, _: object) -> None:
        super().__init__(tree.scheduler)
        self._worker, self._name = worker, name

    def detail(self) -> dict[str, Any]:
        return {**self._worker.tool_calls.get(self._name, {}), "worker": self._worker.name}

    def on_stop(self) -> None:
        if self._name in self._worker.tool_calls:
            self._worker.link.send("tools.cancel", {"name": self._name})
