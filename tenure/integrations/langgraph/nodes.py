"""A node or a conditional edge as a recorded call."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.types import Command

from tenure.integrations import outages
from tenure.integrations.langgraph import threads, values
from tenure.integrations.langgraph.analysis import _Facts
from tenure.integrations.langgraph.calls import _Call
from tenure.integrations.langgraph.edits import messages_in, with_messages
from tenure.integrations.langgraph.scope import _CallRun, _Scope, here
from tenure.integrations.models import Work
from tenure.kernel.events import Json

_UNSTORED = "$untracked"


class _NodeCall(_Call):
    """A call of a node or an edge. It is a step, unless `is_effect` is set."""

    handles_errors = False
    """LangGraph is to deal with its failures, outages included."""
    streams = True

    def __init__(
        self, name: str, scope: _Scope, state: Any, config: Any, code: Any, facts: _Facts
    ) -> None:
        super().__init__(name, scope, state, config)
        self._code, self._facts, self.untracked = code, facts, facts.untracked
        self._unstored: dict[str, Any] | None = None

    async def output(self) -> Any:
        """What the node returned, with the untracked values that no record has."""
        output = await self.result()
        marks = output.pop(_UNSTORED, None) if isinstance(output, dict) else None
        if marks is None:
            return output
        if self._unstored is None and marks["can_repeat"]:
            with self.conversation.seals.exposed():
                await self.run(self.given(), self.config)
        return [Command(update=self._unstored or {}), *_as_list(marks["rest"])]

    def begin(self) -> _CallRun:
        outer, acts = self.scope.enclosing, self.is_effect
        speaker = outer.speaker if outer else self.conversation
        streams = self.streams and not acts
        return _CallRun(acts, speaker if streams else None, outer, self._facts.hosted)

    def given(self) -> Any:
        """The state, less the messages that no longer fit in the model's context."""
        messages = messages_in(self._state)
        if not (messages and self.conversation.is_cut):
            return self._state
        dumped = values.dump(messages)
        same = {id(data): message for data, message in zip(dumped, messages, strict=True)}
        kept = [same.get(id(each)) or values.load(each) for each in self.conversation.fit(dumped)]
        return with_messages(self._state, kept)

    async def record(self, work: Work) -> Json:
        key = list(self.scope.place)
        if self.is_effect:
            return await self.conversation.call(self.name, work, key=key, effect=True)

        async def tallied() -> Json:
            output = await work()
            return {"spoke": self.running.spoke, "tokens": self.running.tokens, "output": output}

        done = await self.conversation.model(
            tallied,
            lambda error: not self.handles_errors and is_outage(error),
            lambda done: (done["spoke"], done["tokens"]),
            key=key,
            name=self.name,
            watch=False,
            hosted=self._facts.hosted,
        )
        return done["output"]

    async def run(self, state: Any, config: RunnableConfig) -> Any:
        if self._facts.is_sync:
            output = await threads.in_thread(self._code.invoke, state, config)
        else:
            output = await self._code.ainvoke(state, config)
        unstored: dict[str, Any] = {}
        rest = [_without(each, self.untracked, unstored) for each in _as_list(output)]
        if not unstored:
            return output
        self._unstored = unstored
        is_plain = not (self.is_effect or self.running.has_asked_a_model or here().finished)
        return {_UNSTORED: {"rest": rest, "can_repeat": is_plain}}


def _as_list(output: Any) -> list[Any]:
    return output if isinstance(output, list) else [output]


def _without(output: Any, keys: Any, taken: dict[str, Any]) -> Any:
    if isinstance(output, Command):
        return replace(output, update=_without(output.update, keys, taken))
    if not isinstance(output, dict):
        return output
    taken |= {key: value for key, value in output.items() if key in keys}
    return {key: value for key, value in output.items() if key not in keys}


def is_outage(error: Exception) -> bool:
    return bool(getattr(error, "is_retryable", False)) or outages.is_outage(error)
