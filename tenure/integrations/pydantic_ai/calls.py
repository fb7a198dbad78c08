"""Records one call of the user's code: a tool, an output function or a check of arguments.

The code gets pydantic-ai's guarded run context. What it enqueues, emits, edits in the messages or
writes to a capability's state is recorded with its result. What a replay could not repeat raises a
`UserError`.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import anyio
import pydantic_ai as ai
from pydantic_ai import _enqueue, _run_context
from pydantic_ai import durable_exec as engine
from pydantic_ai._cancel import RunCancellation
from pydantic_ai._compaction_requests import CompactionRequests, RequestedCompaction
from pydantic_ai.durable_exec import _toolset as results

from tenure.integrations import tokens
from tenure.integrations.conversation import Conversation
from tenure.integrations.failures import Failed, NotRun, ServerError
from tenure.integrations.options import Hints
from tenure.integrations.pydantic_ai import mcp, messages, outcomes, usage
from tenure.integrations.pydantic_ai.tool_edits import ToolEdits
from tenure.kernel.errors import EffectFailed, Uncertain
from tenure.kernel.events import Json

Body = Callable[[ai.RunContext[Any]], Awaitable[Any]]

_USAGE = "_tenure_usage"
"""The attribute of an exception that says what its call's sub-agents had used."""
_TOKENS = "_tenure_tokens"
"""The same for its direct requests, which are charged once the call has ended."""
_EDITS = "_tenure_edits"
"""The same for what it changed in `ctx.messages`."""


@dataclass
class _Call:
    """One call of the user's code, which runs as a step or an effect."""

    conversation: Conversation
    ctx: ai.RunContext[Any]
    body: Body
    server: Any = None
    """The MCP server whose tool it is."""
    timeout: float | None = None
    sees_context: bool = True

    _edits: ToolEdits | None = None
    _is_repeatable = True
    _is_server_error = _has_counted = False

    async def as_tool(
        self, name: str, id: str, arguments: Json, marks: ai.tools.ToolAnnotations | None = None
    ) -> Any:
        said = Hints(bool(marks and marks.read_only), bool(marks and marks.idempotent))
        own, hints = (Hints(), said) if self.server else (said, None)
        self._is_repeatable = any(own) or self.conversation.is_repeatable(name, hints)
        return await self._replay(
            self.conversation.tool(
                name,
                id,
                arguments,
                self._run,
                read_only=own.read_only,
                idempotent=own.idempotent,
                hints=hints,
            )
        )

    async def as_step(self, name: str) -> Any:
        key: list[Json] = [self.ctx.run_step, self.ctx.tool_call_id]
        return await self._replay(self.conversation.call(name[:256], self._run, key=key))

    async def _replay(self, recorded: Awaitable[Json]) -> Any:
        """Returns or raises what the code did, and repeats what it did to the run."""
        watching = ToolEdits.of(self.conversation, self.ctx.messages) if self.sees_context else None
        with _enqueue.unit_bodies_run_here() as run_here, watching or nullcontext() as self._edits:
            try:
                outcome = outcomes.from_record(await recorded)
            except outcomes._ToolFailed as failure:
                outcome = failure.result
            except Exception as error:
                if not (isinstance(error, Failed) and error.value):
                    await self._after_error(error, run_here)
                    raise self._as_framework_error(error) from error.__cause__
                outcome = error.value
            self._repeat_edits(outcome.get("edits"))
        result = outcomes.load(outcome)
        if result.usage_delta and not self._has_counted:
            self.ctx.usage.incr(result.usage_delta)
        await tokens.spend(self.conversation.turn, outcome.get("tokens"))
        if "compaction" in outcome:
            self.ctx.request_compaction(**outcome["compaction"])
        await results.apply_unit_side_effects(self.ctx, result.side_effects, run_here=run_here)
        if "cancel" in outcome:
            self.ctx.cancel()
        return results.unwrap_tool_call_result(result)

    async def _take_edits(self) -> Json:
        """The call's edits, if any. It notes them, as the turn may end before the next note."""
        edits = self._edits.take() if self._edits else None
        if edits is not None and not self.conversation.is_format_1:
            await messages.note(self.conversation, self.ctx.messages)
        return edits

    def _repeat_edits(self, edits: Json) -> None:
        if edits is not None and self._edits and not self._has_counted:
            self._edits.repeat(edits)

    async def _after_error(self, error: Exception, run_here: set[str]) -> None:
        self._repeat_edits(vars(error).pop(_EDITS, None))
        if (used := vars(error).pop(_USAGE, None)) and not self._has_counted:
            self.ctx.usage.incr(engine.JSON_CODEC.load(ai.RunUsage, used))
        await tokens.spend(self.conversation.turn, vars(error).pop(_TOKENS, None))
        if recorded := results.failed_unit_side_effects(error):
            effects = results.load_failed_unit_side_effects(recorded)
            await results.apply_unit_side_effects(self.ctx, effects, run_here=run_here)

    def _as_framework_error(self, error: Exception) -> Exception:
        """The error that pydantic-ai would have seen without Tenure."""
        if isinstance(error, ServerError) and self.server:
            return mcp.tool_error(self.server, str(error))
        if isinstance(error, EffectFailed) and self.timeout:
            return ai.ModelRetry(f"Timed out after {self.timeout} seconds. {error}")
        return ai.ModelRetry(str(error)) if isinstance(error, Failed | EffectFailed) else error

    async def _run(self) -> Json:
        self._has_counted = True
        ctx = results.guard_run_context(replace(self.ctx), unit_noun="call", container_noun="turn")
        compaction = ctx._compaction_requests = _Compaction()
        cancellation = ctx._cancellation = _Cancellation()
        self._is_server_error = False
        if self._edits:
            self._edits.begin()
        try:
            with (
                usage.tally(ctx.usage) as used,
                usage.direct_tokens() as costs,
                _run_context.durable_unit_scope(),
                _run_context.set_current_run_context(ctx),
                _run_context.guarding_tool_call(replace(ctx)),
            ):
                result = await results.record_tool_call_result(self._watched(ctx, cancellation))
        except Exception as error:
            if self._is_server_error:
                raise ServerError(str(error)) from error
            if used.has_values():
                vars(error)[_USAGE] = engine.JSON_CODEC.dump(ai.RunUsage, used)
            if costs:
                vars(error)[_TOKENS] = costs
            if (edits := await self._take_edits()) is not None:
                vars(error)[_EDITS] = edits
            raise
        if used.has_values():
            result = replace(result, usage_delta=used)
        outcome = outcomes.dump(result)
        if asked := compaction.requested:
            outcome["compaction"] = {"reason": asked.reason, "focus": asked.focus}
        if costs:
            outcome["tokens"] = costs
        if (edits := await self._take_edits()) is not None:
            outcome["edits"] = edits
        if cancellation.is_asked:
            outcome["cancel"] = True
        return self._record_of(outcome)

    async def _watched(self, ctx: ai.RunContext[Any], cancellation: _Cancellation) -> Any:
        """Runs the body, and classifies its error while that still has its cause."""
        try:
            with cancellation.scope:
                return await self.body(ctx)
            raise ai.ToolFailed("The tool cancelled the run, and was cut off.")
        except Exception as error:
            if not self._is_repeatable and (_is_timeout(error) or mcp.is_unanswered(error)):
                raise Uncertain(str(error)) from error
            self._is_server_error = bool(self.server) and mcp.is_tool_error(error)
            raise

    def _record_of(self, outcome: Json) -> Json:
        """What to record. It raises for a failure, which pydantic-ai hands over as a value."""
        kind = outcome["kind"]
        if kind in outcomes.RETURNS or kind == outcomes.DEFERRED:
            return outcomes.to_record(outcome)
        failure = ServerError if self._is_server_error else Failed
        raise (NotRun if kind == "approval_required" else failure)(
            outcome.get("message", kind), outcome
        )


class _Cancellation(RunCancellation):
    """Receives a call's `ctx.cancel()`. As without Tenure, async code ends at its next await."""

    def __init__(self) -> None:
        super().__init__()
        self.is_asked, self.scope = False, anyio.CancelScope()
        self._own_loop = asyncio.get_running_loop()

    def cancel(self) -> None:
        self.is_asked = True
        if asyncio._get_running_loop() is self._own_loop:
            self.scope.cancel()


class _Compaction(CompactionRequests):
    """What one call has asked for with `request_compaction`."""

    def request(self, requested: RequestedCompaction) -> None:
        if requested.capabilities:
            raise ai.UserError(
                "`request_compaction(capability=...)` cannot be recorded with a tool's call. Leave "
                "out `capability`, or ask from a hook."
            )
        super().request(requested)


def _is_timeout(error: Exception) -> bool:
    """Whether it is pydantic-ai's `ModelRetry` for a timeout, after which a thread runs on."""
    is_retry = isinstance(error, ai.ModelRetry) and error.message.startswith("Timed out after")
    return is_retry and isinstance(error.__context__, TimeoutError)
