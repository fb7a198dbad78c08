"""Carries a graph's state from turn to turn. No checkpoint is stored: a replay makes them again."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph._internal._config import patch_configurable, recast_checkpoint_ns
from langgraph._internal._constants import (
    CONFIG_KEY_CHECKPOINTER,
    CONFIG_KEY_DURABILITY,
    CONFIG_KEY_RESUMING,
)
from langgraph.channels import BaseChannel, DeltaChannel, EphemeralValue, UntrackedValue
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple, empty_checkpoint
from langgraph.errors import ParentCommand

from tenure.integrations.conversation import Conversation, current_turn
from tenure.integrations.langgraph import analysis, progress, values
from tenure.integrations.langgraph.analysis import Graph
from tenure.integrations.langgraph.messages import with_every_result
from tenure.integrations.langgraph.progress import _Progress
from tenure.integrations.langgraph.scope import OUTERMOST
from tenure.kernel.events import Json, Payload
from tenure.kernel.results import PastTurn
from tenure.values.data import copy_of

OnChange = Callable[[dict[str, Any]], Awaitable[None]]
FIRST_STEP, SUBGRAPH_STEP = -1, -2
"""What a run's count of supersteps starts from. The keys of recorded nodes have that count."""

_CALLS = "$calls"
"""In the memory of a subgraph that was cut off, the calls that it has yet to take in."""


class _GraphState:
    """The outermost graph's channels, but for its messages, which are the conversation.

    A turn that succeeds saves them in `turn.state`. In case it is stopped or fails, a step records
    their changes after each superstep, and the next turn goes on from there.
    """

    def __init__(self, graph: Graph, conversation: Conversation, apart: Iterable[str]) -> None:
        self._turn, self._channels = conversation.turn, graph.channels
        passing = (UntrackedValue, EphemeralValue)
        self._apart = {*apart, *(k for k, v in graph.channels.items() if isinstance(v, passing))}
        self._progress = _Progress(OUTERMOST, self._saved())
        self._resume_from(filter(progress.counts, conversation.unsaved))

    def load(self) -> dict[str, Any]:
        specs = {key: spec for key, spec in self._channels.items() if key not in self._apart}
        return self._progress.state(specs)

    def written_by_client(self) -> Payload:
        """The values that a front end has sent for the graph's channels."""
        written = (self._turn._attempt.spec.client or {}).get("state", {})
        own = self._channels.keys() - self._apart
        return {key: copy_of(value) for key, value in written.items() if key in own}

    async def record(self, state: dict[str, Any]) -> None:
        await self._progress.record(self._turn, self._dump(state))

    def save(self, state: dict[str, Any]) -> None:
        if (channels := self._dump(state)) or self._saved():
            self._turn.state[OUTERMOST] = channels

    def _saved(self) -> Json:
        """It leaves `turn.state` unopened, since a graph that has only messages needs none."""
        attempt = self._turn._attempt
        return (self._turn.state if attempt.state else attempt.spec.data).get(OUTERMOST, {})

    def _dump(self, state: dict[str, Any]) -> Payload:
        return {key: values.dump(value) for key, value in state.items() if key not in self._apart}

    def _resume_from(self, turns: Iterable[PastTurn]) -> None:
        """Takes in what stopped turns left. A subgraph takes in its calls when it next runs."""
        graphs, saved = {OUTERMOST: self._progress}, self._turn._attempt.spec.data
        for turn in turns:
            for name, update, is_call in progress.read(turn):
                if name not in graphs:
                    graphs[name] = _progress_in(name, saved.get(name, {}))
                if is_call:
                    graphs[name].calls.append(update)
                else:
                    graphs[name].follow(update)
            self._progress.channels, self._progress.calls = self._dump(self.load()), []
        for name, graph in graphs.items():
            if name != OUTERMOST:
                self._turn.state[name] = graph.channels | {_CALLS: graph.calls}


def _progress_in(name: str, memory: Payload) -> _Progress:
    channels = {key: value for key, value in copy_of(memory).items() if key != _CALLS}
    return _Progress(name, channels, copy_of(memory).get(_CALLS, ()))


def name_of(config: RunnableConfig, number: int) -> str:
    """The key of a subgraph's memory: the nodes that lead to it, as in LangGraph."""
    namespace = recast_checkpoint_ns(config.get("configurable", {}).get("checkpoint_ns", ""))
    return f"{OUTERMOST} {namespace} {number}"


@contextmanager
def remembering(
    graph: Graph, config: RunnableConfig, name: str, memory: Json
) -> Iterator[tuple[Graph, RunnableConfig]]:
    """Runs a subgraph with `checkpointer=True` from its memory, and then saves that."""
    so_far = _progress_in(name, memory)
    state = so_far.state(graph.channels)
    if _CALLS in memory and isinstance(state.get("messages"), list):
        state["messages"] = with_every_result(state["messages"], graph)

    def dump(channels: dict[str, Any]) -> Json:
        return values.dump({k: v for k, v in channels.items() if k in graph.builder.channels})

    saver = _Saver(state, SUBGRAPH_STEP, lambda now: so_far.record(current_turn(), dump(now)))
    try:
        yield _with_saver(graph, config, saver)
    except ParentCommand:
        current_turn().state[name] = dump(saver.channel_values)
        raise
    current_turn().state[name] = dump(saver.channel_values)


def starting_from(graph: Graph, config: RunnableConfig, state: dict[str, Any]) -> tuple[Graph, Any]:
    """The outermost graph and its config, for a run that begins with this state."""
    return _with_saver(graph, config, _Saver(state, FIRST_STEP))


def _with_saver(graph: Graph, config: RunnableConfig, saver: _Saver) -> tuple[Graph, Any]:
    """A graph and a config for a run that begins with the saver's values in its channels."""
    in_parts = DeltaChannel, TranscriptChannel
    channels = {k: _Whole(v) if isinstance(v, in_parts) else v for k, v in graph.channels.items()}
    twin = graph.copy({"channels": channels, "checkpointer": saver})
    analysis.copies.add(twin)
    own = {
        CONFIG_KEY_CHECKPOINTER: saver,
        # At its exit, only an outermost graph makes a checkpoint.
        CONFIG_KEY_DURABILITY: "sync" if saver.step == SUBGRAPH_STEP else "exit",
        CONFIG_KEY_RESUMING: False,
    }
    return twin, patch_configurable(config, own)


class _Saver(BaseCheckpointSaver[int]):
    """A checkpointer for one run, which holds the channels' values and nothing else."""

    def __init__(self, start: dict[str, Any], step: int, on_change: OnChange | None = None) -> None:
        super().__init__()
        self.channel_values, self.step, self._on_change = start, step, on_change

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple:
        checkpoint = empty_checkpoint()
        checkpoint["channel_values"] = dict(self.channel_values)
        checkpoint["channel_versions"] = dict.fromkeys(self.channel_values, 1)
        return CheckpointTuple(config, checkpoint, {"source": "update", "step": self.step})

    async def aput(self, config: RunnableConfig, checkpoint: Any, *_: Any) -> RunnableConfig:
        self.channel_values = checkpoint["channel_values"]
        if self._on_change:
            await self._on_change(self.channel_values)
        return config

    async def aput_writes(self, *_: Any, **__: Any) -> None:
        """Stores nothing, since the calls' records have the writes."""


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
