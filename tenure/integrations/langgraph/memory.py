"""Carries a graph's state from turn to turn. No checkpoint is stored: a replay makes them again."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph._internal._config import patch_configurable, recast_checkpoint_ns
from langgraph._internal._constants import (
    CONFIG_KEY_CHECKPOINTER,
    CONFIG_KEY_DURABILITY,
    CONFIG_KEY_RESUMING,
)
from langgraph._internal._typing import MISSING
from langgraph.channels import BaseChannel, DeltaChannel, EphemeralValue, UntrackedValue
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple, empty_checkpoint
from langgraph.errors import ParentCommand
from langgraph.types import Command

from tenure.integrations.conversation import Conversation, current_turn
from tenure.integrations.langgraph import survey, values
from tenure.integrations.langgraph.survey import Graph
from tenure.kernel.answers import PastCall, PastTurn
from tenure.kernel.events import Json, Payload
from tenure.kernel.model import EFFECT, STEP
from tenure.values.data import copy_of

FIRST_STEP, SUBGRAPH_STEP = -1, -2
"""What a run's count of supersteps starts from. The keys of recorded nodes have that count."""

_STATE_KEY = "langgraph"
_PROGRESS = "graph state"


class _GraphState:
    """The outermost graph's channels, but for its messages, which are the conversation.

    A turn that succeeds saves them in `turn.state`. In case it is stopped or fails, a step records
    their changes after each superstep, and the next turn goes on from there.
    """

    def __init__(self, graph: Graph, conversation: Conversation, apart: Iterable[str]) -> None:
        self._turn, self._channels = conversation.turn, graph.channels
        passing = (UntrackedValue, EphemeralValue)
        self._apart = {*apart, *(k for k, v in graph.channels.items() if isinstance(v, passing))}
        self._recorded: Payload = copy_of(self._turn.state.get(_STATE_KEY, {}))
        for turn in conversation.unsaved:
            has_acted = any(call.kind == EFFECT for call in turn.calls)
            if not turn.retried and (turn.outcome != "failed" or has_acted):
                self._go_on_from(turn)

    def load(self) -> dict[str, Any]:
        return {key: values.load(value) for key, value in self._recorded.items()}

    async def record(self, state: dict[str, Any]) -> None:
        old, new = self._recorded, self._dump(state)
        changes = {k: _change(old.get(k), v) for k, v in new.items() if k not in old or old[k] != v}
        self._recorded = new

        async def progress() -> Json:
            return changes

        if changes:
            await self._turn.step(_PROGRESS, progress)

    def save(self, state: dict[str, Any]) -> None:
        self._turn.state[_STATE_KEY] = self._dump(state)

    def _dump(self, state: dict[str, Any]) -> Payload:
        return {key: values.dump(value) for key, value in state.items() if key not in self._apart}

    def _go_on_from(self, turn: PastTurn) -> None:
        """The calls that finished in its last superstep count too, as the model hears of them."""
        pending: list[PastCall] = []
        for call in turn.calls:
            if (call.kind, call.name, call.key, call.status) == (STEP, _PROGRESS, None, "done"):
                for key, change in call.value.items():
                    kept = self._recorded.get(key, []) if "add" in change else None
                    self._recorded[key] = change["set"] if kept is None else kept + change["add"]
                pending.clear()
            elif call.status == "done" and _may_update(call):
                pending.append(call)
        for call in pending:
            for key, update in _updates(values.load(call.value), isinstance(call.key, list)):
                spec = self._channels.get(key)
                if key not in self._apart and isinstance(spec, BaseChannel):
                    old = values.load(self._recorded[key]) if key in self._recorded else MISSING
                    channel = spec.from_checkpoint(old)
                    channel.update([update])
                    self._recorded[key] = values.dump(channel.get())


def _change(old: Json, new: Json) -> Payload:
    grew = isinstance(old, list) and isinstance(new, list) and new[: len(old)] == old
    return {"add": new[len(old) :]} if grew else {"set": new}


def _may_update(call: PastCall) -> bool:
    """A tool call or an effect node, unless it is in a graph that some other call has started."""
    if isinstance(call.key, str):
        return call.kind in (STEP, EFFECT) and call.key[8:9] != "/"
    return call.kind == EFFECT and isinstance(call.key, list) and isinstance(call.key[0], list)


def _updates(output: Any, is_node: bool) -> Iterator[tuple[str, Any]]:
    for each in output if isinstance(output, list) else [output]:
        if isinstance(each, Command):
            yield from each._update_as_tuples()
        elif is_node and isinstance(each, dict):
            yield from each.items()


def name_of(config: RunnableConfig, number: int) -> str:
    """A subgraph's memory goes by the names of the nodes that lead to it, as in LangGraph."""
    namespace = recast_checkpoint_ns(config.get("configurable", {}).get("checkpoint_ns", ""))
    return f"{_STATE_KEY} {namespace} {number}"


def recalled(name: str) -> Json:
    return copy_of(current_turn().state.get(name, {}))


@contextmanager
def remembering(
    graph: Graph, config: RunnableConfig, name: str, memory: Json
) -> Iterator[tuple[Graph, RunnableConfig]]:
    """For a subgraph with `checkpointer=True`. Its state is recorded with the call around it."""
    twin, config, saver = starting_from(graph, config, values.load(memory), SUBGRAPH_STEP)

    def save() -> None:
        kept = {k: v for k, v in saver.channel_values.items() if k in graph.builder.channels}
        current_turn().state[name] = values.dump(kept)

    try:
        yield twin, config
    except ParentCommand:
        save()
        raise
    save()


def starting_from(
    graph: Graph, config: RunnableConfig, state: dict[str, Any], step: int
) -> tuple[Graph, RunnableConfig, _Saver]:
    """A graph and a config for a run that begins with these values in its channels."""
    saver, in_parts = _Saver(state, step), DeltaChannel | TranscriptChannel
    channels = {k: _Whole(v) if isinstance(v, in_parts) else v for k, v in graph.channels.items()}
    twin = graph.copy({"channels": channels, "checkpointer": saver})
    survey.copies.add(twin)
    own = {
        CONFIG_KEY_CHECKPOINTER: saver,
        # At its exit, only an outermost graph makes a checkpoint.
        CONFIG_KEY_DURABILITY: "sync" if step == SUBGRAPH_STEP else "exit",
        CONFIG_KEY_RESUMING: False,
    }
    return twin, patch_configurable(config, own), saver


class _Saver(BaseCheckpointSaver[int]):
    """A checkpointer for one run, which holds the channels' values and nothing else."""

    def __init__(self, channel_values: dict[str, Any], step: int) -> None:
        super().__init__()
        self.channel_values, self._step = channel_values, step

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple:
        checkpoint = empty_checkpoint()
        checkpoint["channel_values"] = dict(self.channel_values)
        checkpoint["channel_versions"] = dict.fromkeys(self.channel_values, 1)
        return CheckpointTuple(config, checkpoint, {"source": "update", "step": self._step})

    async def aput(self, config: RunnableConfig, checkpoint: Any, *_: Any) -> RunnableConfig:
        self.channel_values = checkpoint["channel_values"]
        return config

    async def aput_writes(self, *_: Any, **__: Any) -> None:
        """The record has the writes."""


class _Whole(BaseChannel[Any, Any, Any]):
    """Checkpoints the whole value of a channel that would leave its parts to the checkpointer."""

    def __init__(self, inner: BaseChannel[Any, Any, Any]) -> None:
        super().__init__(inner.typ, inner.key)
        self._inner = inner

    @property
    def ValueType(self) -> Any:
        return self._inner.ValueType

    @property
    def UpdateType(self) -> Any:
        return self._inner.UpdateType

    def copy(self) -> _Whole:
        return _Whole(self._inner.copy())

    def from_checkpoint(self, checkpoint: Any) -> _Whole:
        return _Whole(self._inner.from_checkpoint(checkpoint))

    def get(self) -> Any:
        return self._inner.get()

    def update(self, values: Sequence[Any]) -> bool:
        return self._inner.update(values)
