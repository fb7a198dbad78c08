"""What a tool returned or raised, as JSON.

An *outcome* is pydantic-ai's own record of a call, `{"kind": ..., "result": ...}`. Here it may also
have `"typed"`, the result with its types, `"compaction"`, which the call asked for, and its
`"edits"` of the messages. A plain result is recorded as it is, so that a person can give one with
`resolve`.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

import pydantic_ai as ai
from pydantic_ai import durable_exec as engine
from pydantic_ai.durable_exec import _toolset as results

from tenure.integrations.packing import pack, unpack
from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Json

RETURNS = frozenset({"tool_return", "tool_content_result", "tool_return_with_raw_content"})
DEFERRED = "call_deferred"

_PACKED = "$pydantic-ai"
_OWN = ("typed", "compaction", "tokens", "cancel", "edits")
"""What Tenure adds to an outcome."""
_FILES = "content_file_digests"
_NO_RESULT = "This call was started, but the turn ended before its result came."


class _ToolFailed(Exception):
    """A tool's failure, as a turn in stored format 1 has it on record."""

    __module__ = "tenure.integrations.pydantic_ai"
    result: Json


def dump(result: Any) -> Json:
    """A `CallToolResult` as an outcome, with its result's types if JSON would lose them."""
    outcome = engine.JSON_CODEC.dump(engine.CallToolResult, result)
    if outcome["kind"] == "tool_return" and not _is_same(load(outcome).result, result.result):
        # A value that holds a client or a secret comes back as the JSON that the model sees.
        with suppress(InvalidArgument):
            typed = outcome | {"typed": pack(result.result)}
            again = engine.JSON_CODEC.dump(engine.CallToolResult, load(typed))
            return typed if again["result"] == outcome["result"] else outcome
    return outcome


def load(outcome: Json) -> Any:
    own = {key: value for key, value in outcome.items() if key not in _OWN}
    result = engine.JSON_CODEC.load(engine.CallToolResult, own)
    return replace(result, result=unpack(outcome["typed"])) if "typed" in outcome else result


def _is_same(loaded: object, given: object) -> bool:
    if type(loaded) is not type(given):
        return False
    if isinstance(loaded, dict) and isinstance(given, dict):
        return list(loaded) == list(given) and _is_same([*loaded.values()], [*given.values()])
    if isinstance(loaded, list) and isinstance(given, list):
        return len(loaded) == len(given) and all(map(_is_same, loaded, given))
    if isinstance(loaded, ai.ToolReturn) and isinstance(given, ai.ToolReturn):
        return _is_same(vars(loaded), vars(given))
    return True


def to_record(outcome: Json) -> Json:
    said = {key: value for key, value in outcome.items() if key != _FILES or value}
    value = outcome.get("result")
    return value if said == from_record(value) else {_PACKED: outcome}


def from_record(value: Json) -> Json:
    if isinstance(value, dict) and _PACKED in value:
        return value[_PACKED]
    return {"result": value, "kind": "tool_return"}


def content_of(value: Json) -> tuple[object, bool]:
    """What the model is told of a call whose turn was stopped, and whether that is its result."""
    outcome = from_record(value)
    if outcome["kind"] not in RETURNS:
        return _NO_RESULT, False
    untyped = {key: outcome[key] for key in ("kind", "result", _FILES) if key in outcome}
    result = results.unwrap_tool_call_result(load(untyped))
    return result.return_value if isinstance(result, ai.ToolReturn) else result, True
