"""What a tool wrapper decided about a call. A replay runs the wrapper again, but keeps to that."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

from langchain_core.messages import ToolMessage
from langgraph.prebuilt.tool_node import ToolCallRequest

from tenure.integrations.conversation import current_conversation
from tenure.integrations.langgraph import values
from tenure.integrations.langgraph.interrupts import _Questions
from tenure.integrations.langgraph.scope import _Scope
from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Json, Payload
from tenure.values import exceptions

_DENIED = "This call was denied, and did not run."

Handler = Callable[[ToolCallRequest], Awaitable[Any]]


class _Overruled(BaseException):
    """Ends a wrapper that would run a call which it held back before. No retry may catch it."""

    def __init__(self, decision: Payload | Exception) -> None:
        self.decision = decision


class _Gate:
    """One run of a wrapper. A step records each time that it passes the call on, and how it ends.

    A decision has the tool and the id that it `passed` on, or the wrapper's `question` or `output`.
    One that follows a pass has the `error` that it raised, or is empty if it changed nothing.
    """

    def __init__(self, scope: _Scope, questions: _Questions, handler: Handler) -> None:
        self._scope, self._questions, self._handler = scope, questions, handler
        self._slot, self._asked = f"{scope.path} held back", f"{scope.path} asked first"
        self._numbers = count()
        self._held_back: Payload | Exception | None = None
        self._has_passed = False
        self._handled: Json | Exception = None
        """What the handler gave last, as it was before the wrapper could change it."""
        self._lock = asyncio.Lock()

    async def let_through(self, request: ToolCallRequest) -> Any:
        """The handler that the wrapper is given."""
        async with self._lock:
            if self._held_back is None:
                await self._pass(request)
        if self._held_back is not None:
            raise _Overruled(self._held_back)
        try:
            output = await self._handler(request)
        except Exception as error:
            self._handled = error
            raise
        self._handled = values.dump(output)
        return output

    async def _pass(self, request: ToolCallRequest) -> None:
        try:
            decision = await self._record(lambda: self._unless_denied(request))
        except Exception as error:
            self._held_back = error
            return
        self._has_passed |= "passed" in decision
        self._held_back = None if self._has_passed else decision

    def _unless_denied(self, request: ToolCallRequest) -> Json:
        """The decision to pass a call on, unless a person denied it and is not asked again."""
        call, asked = request.tool_call, self._scope.finished.get(self._asked, 0)
        if self._has_passed or not self._questions.skips_a_denial(asked):
            return {"passed": [request.tool and request.tool.name, call["id"]]}
        denial = ToolMessage(_DENIED, tool_call_id=call["id"], name=call["name"], status="error")
        return {"output": values.dump(denial)}

    async def run(
        self, wrapper: Callable[[], Awaitable[Any]], recall: Callable[..., Awaitable[Any]]
    ) -> Payload:
        """Runs the wrapper. `recall(tool, id)` gives the record of a call that it now skips."""
        if self._slot in self._scope.finished:
            return {"output": values.load(self._scope.finished[self._slot])}
        try:
            fresh = await self._outcome(wrapper)
        except _Overruled as overruled:
            return self._keep_to(overruled.decision)
        if self._held_back is not None:
            return self._keep_to(self._held_back)
        decision = await self._record(lambda: self._ending(fresh))
        if "passed" not in decision:
            return _unless_raised(fresh) if self._has_passed else self._keep_to(decision)
        while "passed" in decision:
            fresh = await self._outcome(partial(recall, *decision["passed"]))
            decision = await self._record(dict)
        if "error" in decision:
            raise exceptions.rebuild(decision["error"])
        return values.load(decision) if decision else _unless_raised(fresh)

    def _ending(self, fresh: Payload | Exception) -> Json:
        if not self._has_passed:
            return values.dump(_unless_raised(fresh))
        if isinstance(fresh, Exception):
            return {} if fresh is self._handled else {"error": exceptions.record(fresh)}
        with suppress(InvalidArgument):  # Only a replay that refuses the call would read it.
            if (ending := values.dump(fresh)) != {"output": self._handled}:
                return ending
        return {}

    async def _outcome(self, wrapper: Callable[[], Awaitable[Any]]) -> Payload | Exception:
        try:
            return {"output": await wrapper()}
        except Exception as error:
            question = self._questions.raised_by(error)
            return {"question": question} if question else error

    async def _record(self, decide: Callable[[], Payload]) -> Payload:
        async def deciding() -> Json:
            return decide()

        if (conversation := current_conversation()).is_format_1:
            return decide()
        key = [self._scope.path, next(self._numbers)]
        decision: Payload = await conversation.turn.step("tool wrapper", deciding, key=key)
        return decision

    def _keep_to(self, decision: Payload | Exception) -> Payload:
        """Follows the recorded decision, whatever the wrapper would decide on this run."""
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
