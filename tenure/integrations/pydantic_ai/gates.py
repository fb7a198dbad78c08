"""Records whether the hooks around a tool let its call through.

Hooks run again on a replay, and one that looks something up may then decide otherwise. The first
decision holds: a call that was refused never runs, and one that ran gives its result.
"""

from __future__ import annotations

from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import pydantic_ai as ai
from pydantic import ValidationError
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.durable_exec import _toolset as results
from pydantic_ai.exceptions import SkipToolExecution
from pydantic_ai.tool_manager import ValidatedToolCall, _copy_args, _ValidationDeferral

from tenure.integrations.context import setting
from tenure.integrations.conversation import recording
from tenure.integrations.pydantic_ai import outcomes
from tenure.integrations.pydantic_ai.listings import has_dynamic
from tenure.integrations.pydantic_ai.policies import first_answer, has_hook, lists_as_wrapped
from tenure.kernel.errors import Conflict
from tenure.kernel.events import Json

_VALIDATING = ("before_tool_validate", "after_tool_validate", "wrap_tool_validate")
_EXECUTING = ("before_tool_execute", "wrap_tool_execute")
_DEFERRALS = (ai.ApprovalRequired, ai.CallDeferred)
_REFUSALS = (*_DEFERRALS, ai.ModelRetry, ai.ToolFailed, ValidationError)

_gate: ContextVar[_Gate | None] = ContextVar("tenure_gate", default=None)


class _RecordHooks(AbstractCapability[Any]):
    """The capability that records what tool hooks decide. It must be the outermost."""

    async def wrap_tool_validate(
        self, ctx: ai.RunContext[Any], *, call: Any, tool_def: Any, args: Any, handler: Any
    ) -> Any:
        # A replay may lack the validator of a dynamic toolset's tool.
        may_vary = ctx.tool_manager and has_dynamic(ctx.tool_manager.toolset)
        if not (recording() and (may_vary or has_hook(ctx, *_VALIDATING))):
            return await handler(args)
        gate, valid = _Gate("validation hooks", ctx, call), None
        refusal: Exception | None = None
        try:
            valid = await handler(args)
        except _ValidationDeferral as held:
            refusal, valid = held.deferral, held.validated_args
        except _DEFERRALS:
            raise  # pydantic-ai knows whether this hook may defer.
        except _REFUSALS as error:
            refusal = error
        now = {"refusal": await _outcome(refusal)} if refusal else {}
        now["edited"] = valid is not None and valid != gate.own_arguments()
        first = await gate.decide(now)
        try:
            if "refusal" in first:
                raise refusal if refusal and first == now else _as_error(first)
        except _DEFERRALS as deferral:
            raise _ValidationDeferral(deferral, gate.arguments(valid)) from deferral
        return gate.arguments(valid)

    async def wrap_tool_execute(
        self, ctx: ai.RunContext[Any], *, call: Any, tool_def: Any, args: Any, handler: Any
    ) -> Any:
        if not (recording() and has_hook(ctx, *_EXECUTING)):
            return await handler(args)
        gate = _Gate("tool hooks", ctx, call, _copy_args(args))
        result = None
        refusal: Exception | None = None
        with setting(_gate, gate):
            try:
                result = await handler(args)
            except (*_REFUSALS, SkipToolExecution) as error:
                if gate.has_let_through:
                    raise
                refusal = error
        if gate.has_let_through:
            return await gate.rewritten(result)
        now = {"refusal": await _outcome(refusal or result)}
        first = gate.first or await gate.decide(now)
        if "refusal" not in first:
            return await gate.rewritten(await gate.run_anyway(tool_def))
        if first != now:
            refusal = _as_error(first)
        if refusal:
            raise refusal
        return result


@dataclass
class _Gated(ai.WrapperToolset[Any]):
    """The outermost toolset. A call that gets here has passed the hooks."""

    _lists_without_user_functions = lists_as_wrapped

    async def call_tool(self, name: str, tool_args: Any, ctx: Any, tool: Any) -> Any:
        gate = _gate.get()
        if gate is None or gate.call.tool_call_id != ctx.tool_call_id:
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)
        if gate.first is None:
            await gate.decide({"edited": tool_args != gate.given})
        if not gate.has_let_through:
            raise SkipToolExecution(None)
        with setting(_gate, None):
            gate.result = await self.wrapped.call_tool(name, tool_args, ctx, tool)
        return gate.result


@dataclass
class _Gate:
    """The hooks of one stage of one call."""

    name: str
    ctx: Any
    call: ai.ToolCallPart
    given: Any = None
    """The arguments, before these hooks had them."""
    first: Json = None
    """The decision on record. Edited arguments are not in it, since a hook may add a secret."""
    result: Any = None

    @property
    def has_let_through(self) -> bool:
        return self.first is not None and "refusal" not in self.first

    @property
    def _key(self) -> list[Json]:
        return [self.ctx.run_step, self.call.tool_call_id, self.ctx.tool_call_approved]

    @property
    def _tool(self) -> Any:
        return self.ctx.tool_manager.tools[self.call.tool_name]

    async def decide(self, now: Json) -> Json:
        self.first = await first_answer(self.name, self._key, now)
        return self.first

    def own_arguments(self) -> Any:
        """The model's arguments as the tool's schema reads them, or None if it cannot."""
        validator, raw = self._tool.args_validator, _copy_args(self.call.args or {})
        validate = validator.validate_json if isinstance(raw, str) else validator.validate_python
        with suppress(ValidationError, ai.ModelRetry):
            return validate(raw, context=self.ctx.validation_context)
        return None

    def arguments(self, now: Any) -> Any:
        """The arguments of a call that passed at first. `now` is None if hooks refuse it."""
        if now is None and not self.first["edited"]:
            now = self.own_arguments() if self.given is None else self.given
        if now is None:
            raise Conflict(
                f"A hook edited a call of {self.call.tool_name!r}, and refuses it on a replay.",
                "Put what the hook looks up in current_turn().step(...).",
            )
        return now

    async def run_anyway(self, tool_def: ai.ToolDefinition) -> Any:
        manager, args = self.ctx.tool_manager, self.arguments(None)
        passed = ValidatedToolCall(self.call, self._tool, self.ctx, True, validated_args=args)
        self.result = await manager._raw_execute(passed, usage=self.ctx.usage)
        return await manager.root_capability.after_tool_execute(
            self.ctx, call=self.call, tool_def=tool_def, args=args, result=self.result
        )

    async def rewritten(self, result: Any) -> Any:
        """The result as the hooks rewrote it at first, which a replay's hooks may not do."""
        now = None if result is self.result else await _outcome(result)
        first = await first_answer("result after hooks", self._key, now)
        if first in (None, now):
            return result
        return results.unwrap_tool_call_result(outcomes.load(first))


async def _outcome(given: object) -> Json:
    """What a hook raised, or what it returned in the tool's place, as a tool's outcome."""

    async def give() -> Any:
        if isinstance(given, SkipToolExecution):
            return given.result
        if isinstance(given, Exception):
            raise given
        return given

    return outcomes.dump(await results.wrap_tool_call_result(give()))


def _as_error(decision: Json) -> Exception:
    try:
        result = results.unwrap_tool_call_result(outcomes.load(decision["refusal"]))
    except _REFUSALS as error:
        return error
    return SkipToolExecution(result)
