"""What a turn that was stopped, or failed, leaves in the state of its graphs.

A step records a graph's changes after each superstep. The calls that finished since then count
too, as the model is told of them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from operator import itemgetter
from typing import Any

from langgraph._internal._typing import MISSING
from langgraph.channels import BaseChannel

from tenure.integrations.conversation import current_conversation
from tenure.integrations.langgraph import values
from tenure.integrations.langgraph.edits import _Edits
from tenure.integrations.langgraph.scope import OUTERMOST
from tenure.integrations.message_edits import begins_with
from tenure.kernel.events import Json, Payload
from tenure.kernel.identity import digest
from tenure.kernel.model import EFFECT, STEP
from tenure.kernel.results import PastCall, PastTurn
from tenure.turn.turn import Turn
from tenure.values.data import copy_of

PROGRESS = "graph state"
"""The name of the step that records a superstep's changes."""


class _Progress:
    """One graph's channels as they are on record, and the calls that have finished since."""

    def __init__(self, name: str, channels: Payload, calls: Iterable[Payload] = ()) -> None:
        self._name, self.channels, self.calls = name, copy_of(channels), list(calls)

    async def record(self, turn: Turn, new: Payload) -> None:
        old, self.channels = self.channels, new
        changed = (key for key in new if key not in old or digest(new[key]) != digest(old[key]))
        changes = {key: _change(old.get(key), new[key]) for key in changed}

        async def progress() -> Json:
            return changes

        if changes:
            key = None if self._name == OUTERMOST else [self._name]
            step = partial(turn.step, PROGRESS, progress, key=key)
            if not await current_conversation().realignment.in_its_place(STEP, PROGRESS, step):
                self.channels = old  # The next step on new ground has these changes too.

    def follow(self, changes: Payload) -> None:
        for key, change in changes.items():
            kept = self.channels.get(key, [])[: change.get("from")] if "add" in change else None
            self.channels[key] = change["set"] if kept is None else kept + change["add"]
        self.calls.clear()

    def state(self, specs: Mapping[str, Any]) -> dict[str, Any]:
        """The channels' values, with what the calls did to those that `specs` names."""
        state = {key: values.load(value) for key, value in self.channels.items()}
        for call in sorted(self.calls, key=itemgetter("ended")):
            edits = [edit for edit in call["edits"] if _Edits.channel_of(edit) in specs]
            _Edits.apply(state, (), edits)
        for call in self.calls:
            for key, update in values.updates_in(values.load(call["output"]), call["is_node"]):
                is_reached = call["keys"] is None or key in call["keys"]
                if is_reached and isinstance(spec := specs.get(key), BaseChannel):
                    channel = spec.from_checkpoint(state.get(key, MISSING))
                    channel.update([update])
                    state[key] = channel.get()
        return state


def counts(turn: PastTurn) -> bool:
    """Whether a turn's progress is kept: it was not retried, and acted if it failed."""
    has_acted = any(call.kind == EFFECT for call in turn.calls)
    return not turn.retried and (turn.outcome != "failed" or has_acted)


def read(turn: PastTurn) -> Iterator[tuple[str, Payload, bool]]:
    """Yields a graph's name, a superstep's changes or a finished call, and if it is a call."""
    for call in turn.calls:
        if call.status != "done" or call.kind not in (STEP, EFFECT):
            continue
        if (call.kind, call.name) == (STEP, PROGRESS) and not isinstance(call.key, str):
            yield call.key[0] if call.key else OUTERMOST, call.value, False
            continue
        is_node, outcome = isinstance(call.key, list), call.value
        if is_node and isinstance(outcome, dict) and outcome.keys() >= {"spoke", "output"}:
            outcome = outcome["output"]
        if isinstance(outcome, dict) and values.KEPT in outcome:
            graphs = outcome[values.KEPT]
        else:
            graphs = {OUTERMOST: {"keys": None, "edits": [], "ended": 0}} if _is_outer(call) else {}
        for name, kept in graphs.items():
            yield name, kept | {"output": values.output_of(outcome), "is_node": is_node}, True


def _change(old: Json, new: Json) -> Payload:
    grew = isinstance(old, list) and isinstance(new, list) and begins_with(new, old)
    return {"from": len(old), "add": new[len(old) :]} if grew else {"set": new}


def _is_outer(call: PastCall) -> bool:
    """Whether it is a tool call or an effect node that is not inside another call's graph."""
    if isinstance(call.key, str):
        return call.key[8:9] != "/"
    return call.kind == EFFECT and isinstance(call.key, list) and isinstance(call.key[0], list)
