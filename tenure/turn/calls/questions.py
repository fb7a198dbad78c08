"""`turn.ask`: a question for a person, whose answer has a type."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Json, Payload
from tenure.kernel.model import QUESTION
from tenure.kernel.results import CLIENT_TOOL, USER, Audience
from tenure.turn.attempt import Attempt
from tenure.turn.calls import waits
from tenure.turn.calls.open_call import OpenCall
from tenure.values.data import copy_of, to_data
from tenure.values.returns import ANYTHING


async def ask(
    attempt: Attempt,
    question: object,
    schema: Payload,
    read: Callable[[Json], Any],
    timeout: float | None,
    to: Audience,
    name: str = QUESTION,
    misfit: str | None = None,
) -> Any:
    """Returns what `read` makes of the answer.

    A schema cannot say all that a type checks. If `read` refuses an answer with `InvalidArgument`,
    the question is asked again with that reason, and keeps its deadline.
    """
    shown = to_data(question, "The question", "rich", waits.PREVIEW_BYTES_MAX)
    schema = to_data(schema, "The answer's schema", limit=waits.PREVIEW_BYTES_MAX)
    while True:
        with OpenCall(attempt, QUESTION, name, shown) as call:
            call.spec.preview, call.spec.schema, call.spec.misfit = shown, schema, misfit
            call.spec.to = USER if to == USER else None
            await call.claim()
            await waits.replace_outdated(call)
            await call.settle(call.spec, timeout)
            record = await call.result()
            answer = call.read(record, ANYTHING)
        try:
            return read(answer)
        except InvalidArgument as refusal:
            misfit = refusal.message
        if record.spec.due is not None:
            timeout = max(0.0, record.spec.due - record.at)


async def call_client(
    attempt: Attempt, name: str, arguments: object, timeout: float | None
) -> Json:
    """A call of a front end's tool is a question for the user, which their front end answers."""
    asked = {"name": name, "arguments": arguments}
    schema = {"type": "object", "properties": {"result": {}, "error": {"type": "string"}}}
    answer = await ask(attempt, asked, schema, copy_of, timeout, USER, CLIENT_TOOL)
    if "error" in answer:
        raise RuntimeError(f"The client's tool {name!r} failed: {answer['error']}")
    return answer.get("result")
