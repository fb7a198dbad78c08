"""Answers the calls that a run has deferred: those to approve, and those carried out elsewhere."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import pydantic_ai as ai
from pydantic_ai import durable_exec as engine

from tenure.integrations.context import setting
from tenure.integrations.conversation import Conversation, recording, refusal
from tenure.integrations.failures import Failed
from tenure.integrations.options import RESULT_OF
from tenure.integrations.pydantic_ai.policies import first_answer, has_hook
from tenure.kernel.events import Json
from tenure.kernel.identity import digest

_APPROVALS = dict[str, bool | ai.ToolApproved | ai.ToolDenied]
_RESULT_SCHEMA = {
    "type": "object",
    "properties": {
        "result": {"title": "Result", "description": "What the call gave."},
        "error": {"title": "Error", "description": "Why it failed, if it did.", "type": "string"},
    },
    "additionalProperties": False,
}
_NO_RESULT = "A person said that this call was done, and gave no result."
_offered: ContextVar[object] = ContextVar("tenure_deferred_calls", default=None)


async def answer(
    ctx: ai.RunContext[Any], requests: ai.DeferredToolRequests
) -> ai.DeferredToolResults | None:
    """Answers deferred calls: by the agent's own handlers first, and then by the session."""
    conversation = recording()
    if conversation is None or _offered.get() is requests:
        return None
    results = await _own_answers(ctx, requests)
    if left := requests.remaining(results):
        asked = [_approval(conversation, call) for call in left.approvals]
        awaited = [_result(conversation, call, left.metadata) for call in left.calls]
        answers = await asyncio.gather(*asked, *awaited)
        approvals, calls = dict(answers[: len(asked)]), dict(answers[len(asked) :])
        results.update(left.build_results(approvals=approvals, calls=calls))
    failed = {
        digest([call.tool_name, call.args_as_dict()]): (call, error.message)
        for call in requests.calls
        if isinstance(error := results.calls[call.tool_call_id], ai.ToolFailed | ai.ModelRetry)
    }
    for call, reason in failed.values():
        await _record_failure(conversation, ctx, call, reason)
    return results


async def _own_answers(
    ctx: ai.RunContext[Any], requests: ai.DeferredToolRequests
) -> ai.DeferredToolResults:
    """What the agent's handlers answer. On a replay their first word on approvals holds."""
    if not (has_hook(ctx, "handle_deferred_tool_calls") and ctx.root_capability):
        return ai.DeferredToolResults()
    with setting(_offered, requests):
        results = await ctx.root_capability.handle_deferred_tool_calls(ctx, requests=requests)
    results = results or ai.DeferredToolResults()
    now = engine.JSON_CODEC.dump(_APPROVALS, results.approvals)
    if (first := await first_answer("approval handler", [ctx.run_step], now)) != now:
        results.approvals = engine.JSON_CODEC.load(_APPROVALS, first)
    return results


async def _record_failure(
    conversation: Conversation, ctx: Any, call: ai.ToolCallPart, reason: str
) -> None:
    """Records a failed job as a failed effect, so that a repeat of it asks a person first."""

    async def fail() -> Json:
        raise Failed(reason)

    tool = ctx.tool_manager.get_tool_def(call.tool_name)
    if tool is None or tool.kind == "external" or tool.durable is False:
        return
    if not (tool.annotations and (tool.annotations.read_only or tool.annotations.idempotent)):
        with suppress(Failed):
            await conversation.tool(call.tool_name, call.tool_call_id, call.args_as_dict(), fail)


async def _approval(conversation: Conversation, call: ai.ToolCallPart) -> tuple[str, Any]:
    if asked := await conversation.approve(call.tool_name, call.args_as_dict()):
        return call.tool_call_id, ai.ToolApproved(override_args=asked.arguments)
    return call.tool_call_id, ai.ToolDenied(refusal(asked))


async def _result(
    conversation: Conversation, call: ai.ToolCallPart, metadata: dict[str, Json]
) -> tuple[str, Any]:
    """Waits for the result of a call that is carried out elsewhere, from a person or a signal."""
    id, name = call.tool_call_id, f"{RESULT_OF}{call.tool_name}"
    about = {"arguments": call.args_as_dict(), "metadata": metadata.get(id)}
    signal = f"result:{id}"
    asked = {"tool": call.tool_name} | about | {"signal": signal}
    given = await _first_of(
        conversation.turn.receive(signal), conversation.question(name, asked, _RESULT_SCHEMA)
    )
    if not (isinstance(given, dict) and given.keys() <= {"result", "error"}):
        return id, ai.ToolReturn(given)
    if given.get("error") is not None:
        return id, ai.ToolFailed(str(given["error"]) or "This call failed.")
    return id, ai.ToolReturn(given["result"]) if "result" in given else _NO_RESULT


async def _first_of(*waits: Coroutine[Any, Any, Json]) -> Json:
    tasks = [asyncio.create_task(each) for each in waits]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
