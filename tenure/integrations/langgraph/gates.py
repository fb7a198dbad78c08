"""What a tool wrapper decided about a call. A replay runs the wrapper again, but keeps to that."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from langchain_core.messages import ToolMessage

from tenure.integrations.langgraph import values
from tenure.integrations.langgraph.interrupts import _Questions
from tenure.integrations.langgraph.scope import _Scope, conversation
from tenure.kernel.events import Json, Payload

_PASSED = {"passed": True}
_DENIED = "This call was denied, and did not run."


class _Overruled(BaseException):
    """Ends a wrapper that would run a call which it held back before. No retry may catch it."""

    def __init__(self, decision: Payload | Exception) -> None:
        self.decision = decision


class _Gate:
    """One run of a wrapper. A step records whether it passed the call on, or what it did instead.

    A decision has the wrapper's `question`, or its `output`.
    """

    def __init__(self, scope: _Scope, questions: _Questions) -> None:
        self._scope, self._questions, self._turn = scope, questions, conversation().turn
        self._slot, self._asked = f"{scope.path} held back", f"{scope.path} asked first"
        self._decision: Payload | Exception | None = None
        self._lock = asyncio.Lock()

    async def let_through(self, call: Json) -> None:
        """Call it each time that the wrapper calls its handler."""
        async with self._lock:
            if self._decision is None:
                try:
                    self._decision = await self._record(lambda: self._unless_denied(call))
                except Exception as error:
                    self._decision = error
        if self._decision != _PASSED:
            raise _Overruled(self._decision)

    def _unless_denied(self, call: Json) -> Json:
        """A wrapper whose policy changed during the wait no longer asks, but the answer holds."""
        if not self._questions.skips_a_denial(self._scope.finished.get(self._asked, 0)):
            return _PASSED
        denial = ToolMessage(_DENIED, tool_call_id=call["id"], name=call["name"], status="error")
        return {"output": values.dump(denial)}

    async def run(self, wrapper: Callable[[], Awaitable[Any]]) -> Payload:
        if self._slot in self._scope.finished:
            return {"output": values.load(self._scope.finished[self._slot])}
        try:
            fresh = await self._outcome(wrapper)
        except _Overruled as overruled:
            return self._keep_to(overruled.decision)
        if self._decision is None:
            self._decision = await self._record(lambda: values.dump(_unless_raised(fresh)))
        return _unless_raised(fresh) if self._decision == _PASSED else self._keep_to(self._decision)

    async def _outcome(self, wrapper: Callable[[], Awaitable[Any]]) -> Payload | Exception:
        try:
            return {"output": await wrapper()}
        except Exception as error:
            question = self._questions.raised_by(error)
            return {"question": question} if question else error

    async def _record(self, decide: Callable[[], Json]) -> Payload:
        async def deciding() -> Json:
            return decide()

        decision: Payload = await self._turn.step("tool wrapper", deciding, key=[self._scope.path])
        return decision

    def _keep_to(self, decision: Payload | Exception) -> Payload:
        recorded = _unless_raised(decision)
        if "output" in recorded:
            self._scope.finished[self._slot] = recorded["output"]
        else:
            self._scope.finished[self._asked] = len(self._questions) + 1
        loaded: Payload = values.load(recorded)
        return loaded


def _unless_raised(decision: Payload | Exception) -> Payload:
    if isinstance(decision, Exception):
        raise decision
    return decision
