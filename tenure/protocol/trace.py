"""The caller's W3C trace context, on its way across a connection."""

from __future__ import annotations

import re
import sys
from contextvars import ContextVar
from uuid import uuid4

traceparent: ContextVar[str | None] = ContextVar("traceparent", default=None)
"""That of the request which this task is serving."""

_FORM = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")


def join(header: object) -> None:
    """As the standard asks, a header that is not well formed is ignored."""
    if isinstance(header, str) and _FORM.fullmatch(header):
        traceparent.set(header)


def callers_trace_id() -> str | None:
    header = traceparent.get()
    return header and header[3:35]


def trace_id() -> str:
    return callers_trace_id() or uuid4().hex


def outgoing() -> str | None:
    """The header for the caller's current span, if the program uses OpenTelemetry."""
    if tracing := sys.modules.get("opentelemetry.trace"):
        span = tracing.get_current_span().get_span_context()
        if span.is_valid:
            return f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"
    return None
