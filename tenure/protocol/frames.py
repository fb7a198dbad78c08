"""JSON-RPC 2.0 frames, and Tenure's errors inside them."""

from __future__ import annotations

import json
from typing import Any, NoReturn, TypeAlias

from pydantic_core import to_json

from tenure import logs
from tenure.actors.registry import InDoubt
from tenure.kernel.errors import ERROR_BY_CODE, Code, InternalError, InvalidArgument, TenureError
from tenure.kernel.events import Json, Payload
from tenure.protocol import trace
from tenure.values.data import clean_text

VERSION = "1.1"

Id: TypeAlias = str | int | float | None

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
NUMBERS = {
    Code.INVALID_ARGUMENT: -32602,
    Code.INTERNAL_ERROR: -32603,
    Code.UNAUTHENTICATED: -32001,
    Code.PERMISSION_DENIED: -32003,
    Code.NOT_FOUND: -32004,
    Code.CONFLICT: -32009,
    Code.UNSUPPORTED_CAPABILITY: -32015,
    Code.RATE_LIMITED: -32029,
    Code.DEPENDENCY_UNAVAILABLE: -32053,
}


def _not_json(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}")


# Unlike pydantic's, this parser takes the lone surrogates that JavaScript writes.
_decode = json.JSONDecoder(parse_constant=_not_json).decode


def parse(data: bytes) -> Json:
    try:
        return _decode(data.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(
            f"The request is not valid JSON: {error}.", "Send one JSON value, in UTF-8."
        ) from None


def too_large(limit: int) -> InvalidArgument:
    return InvalidArgument(
        f"The request is larger than the limit of {limit:,} bytes.",
        "Send less, or raise the host's frame_max_bytes.",
    )


def result(id: Id, value: bytes) -> bytes:
    return b'{"jsonrpc":"2.0","id":%b,"result":%b}' % (to_json(id), value)


def failure(id: Id, error: Exception, number: int | None = None) -> bytes:
    return to_json({"jsonrpc": "2.0", "id": id, "error": describe(error, number)})


def notification(name: str, subscription: Id, params: bytes) -> bytes:
    """A notification for a subscription. `params` is a JSON object with at least one member."""
    head = b'{"jsonrpc":"2.0","method":"%b","params":{"subscription":%b,%b}'
    return head % (name.encode(), to_json(subscription), params[1:])


def describe(error: Exception, number: int | None = None) -> Payload:
    """JSON-RPC's error object. What was not foreseen goes to the log, and not to the caller."""
    trace_id = trace.trace_id()
    if not isinstance(error, TenureError):
        logs.error("request.failed", trace_id=trace_id, exc_info=error)
        error = InternalError("The host failed.", f"Its log has the cause, under {trace_id}.")
    data = {
        "code": error.code,
        "retryable": error.retryable,
        "suggestion": clean_text(error.suggestion),
        "traceId": trace_id,
    }
    if isinstance(error, InDoubt):
        data["inDoubt"] = True
    message = clean_text(logs.redact(error.message))
    return {"code": number or NUMBERS[error.code], "message": message, "data": data}


def rebuild(described: dict[str, Any]) -> TenureError:
    """The exception for an error object that `describe` made."""
    data = described.get("data", {})
    kind = InDoubt if data.get("inDoubt") else ERROR_BY_CODE.get(data.get("code"), InternalError)
    return kind(described["message"], data.get("suggestion", ""))
