"""Numbers a graph's supersteps as its turn's record does, when middleware has come or gone.

A node's call is known by its superstep, and each hook of a middleware takes a superstep of its own.
So a hook that is added where the turn has already been is not counted, and is marked as added.
"""

from __future__ import annotations

from collections.abc import Collection

from langchain_core.runnables import RunnableConfig

from tenure.integrations.conversation import Conversation, current_conversation
from tenure.integrations.langgraph.progress import PROGRESS
from tenure.integrations.realignment import Realignment
from tenure.integrations.transcript import NOTE
from tenure.kernel.events import Json
from tenure.kernel.identity import digest
from tenure.kernel.model import STEERING, STEP, Call

_HOOKS = (".before_agent", ".before_model", ".after_model", ".after_agent")
_ADDED = "added"


class Supersteps:
    """Of one run of one graph, whose calls' keys begin with `place`."""

    def __init__(self, nodes: Collection[str], place: tuple[Json, ...]) -> None:
        self._nodes, self._place = nodes, place
        self._uncounted = 0
        self._added: dict[int, list[Json]] = {}
        """The tasks of added hooks, by LangGraph's own number for their supersteps."""
        self._on_record: set[str] | None = None

    def task_of(self, config: RunnableConfig) -> list[Json]:
        """A task's superstep and path, which name it. LangGraph's ids are random."""
        step, path = config["metadata"]["langgraph_step"], config["metadata"]["langgraph_path"]
        return self._added.get(step) or [step - self._uncounted, path]

    async def begin(self, node: str, config: RunnableConfig) -> list[Json]:
        """As `task_of`, for a node that is about to run."""
        conversation = current_conversation()
        realignment = conversation.realignment
        if self._on_record is None:
            self._on_record = self._read_record(realignment)
        if not self._on_record:
            return self.task_of(config)
        await self._pass_removed_hooks(conversation, config)
        task = self.task_of(config)
        added = [*task, _ADDED]
        if node.endswith(_HOOKS) and added not in self._added.values():
            # Beside other graphs, what is left of the record may be theirs.
            may_be_new = realignment.next_call() and (realignment.is_other_code or not self._place)
            if digest(added) in self._on_record or (
                may_be_new and digest(task) not in self._on_record
            ):
                realignment.turn_on()
                self._added[config["metadata"]["langgraph_step"]] = added
                self._uncounted += 1
                return added
        return task

    def _read_record(self, realignment: Realignment) -> set[str]:
        """The digests of the tasks on record. It passes over hooks that came and went again."""
        tasks = set()
        for call in list(realignment.unasked(ahead_too=True)):
            if task := self._task_in(call):
                tasks.add(digest(task))
                if task[-1] == _ADDED and call.name not in self._nodes:
                    realignment.pass_over(call)
        return tasks

    async def _pass_removed_hooks(self, conversation: Conversation, config: RunnableConfig) -> None:
        realignment = conversation.realignment
        while hook := self._removed_hook(realignment, self.task_of(config)[0]):
            realignment.turn_on()
            realignment.pass_over(hook)
            self._uncounted -= 1
            while (call := realignment.next_call()) and call.name == PROGRESS:
                realignment.pass_over(call)
            if call and call.name == NOTE:
                await conversation.note(list)

    def _removed_hook(self, realignment: Realignment, step: int) -> Call | None:
        """The call that the record has for this superstep, if it is a hook that is gone."""
        call = next((each for each in realignment.unasked() if each.kind != STEERING), None)
        if call and call.name.endswith(_HOOKS) and call.name not in self._nodes:
            return call if (task := self._task_in(call)) and task[0] == step else None
        return None

    def _task_in(self, call: Call) -> list[Json] | None:
        """The task that a call's key names, if it is a node of this graph."""
        key = call.spec.key
        if not (call.kind == STEP and isinstance(key, list) and key and isinstance(key[-1], list)):
            return None
        return key[-1] if digest(key[:-1]) == digest(self._place) else None
