"""Reads from a failed request's exception how long the server has asked to be left alone."""

from __future__ import annotations

import math
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime

RETRY_AFTER_MAX = 300.0
"""The longest wait that is kept to. A model that asks for a longer one pauses its session."""

_CAUSES_MAX = 8


def retry_after(error: BaseException) -> float:
    """The seconds that the response asked to wait, or 0. It looks in the error's causes too."""
    cause: BaseException | None = error
    for _ in range(_CAUSES_MAX):
        if cause is None:
            break
        with suppress(Exception):  # Any exception may have a `response`, and anything in it.
            if math.isfinite(seconds := _seconds(cause)):
                return max(0.0, seconds)
        cause = cause.__cause__ or cause.__context__
    return 0.0


def _seconds(error: BaseException) -> float:
    response = getattr(error, "response", None)
    given = getattr(error, "headers", None) or getattr(response, "headers", None)
    headers = {str(name).lower(): value for name, value in dict(given or {}).items()}
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(ValueError):
        return float(headers["retry-after"])
    return parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
