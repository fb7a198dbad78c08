"""What a model's error means, whichever client raised it, and how long a model may be silent."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from contextvars import Context, ContextVar

from tenure.integrations.context import setting
from tenure.kernel.errors import Unavailable

_CAUSES_MAX = 8
_TRANSPORT_ERRORS = {
    "APIConnectionError",
    "ClientConnectionError",
    "ClientPayloadError",
    "ConnectionError",
    "NetworkError",
    "RemoteProtocolError",
    "TimeoutException",
}
_PASSING = re.compile(r"server_error|api_error|overloaded|rate_limit|unavailable|timeout")
_TOO_LONG = re.compile(
    r"context.?(length|window|size|limit|overflow)"
    r"|(prompt|input|request|conversation) (is )?too (long|large)"
    r"|too many (input |total )?tokens|maximum (number of tokens|prompt length)"
    r"|reduce the length of the (messages|prompt)|request_too_large",
    re.IGNORECASE,
)

_watchdog: ContextVar[_Watchdog | None] = ContextVar("tenure_watchdog", default=None)


class Outage(Unavailable):
    """A try of a model call failed, and the next may not."""


class BrokenStream(Outage):
    """A stream ended with no finish reason, or carried an error."""


class TooLong(Exception):
    """The model refused a request for its length, and there are older turns to leave out."""


def is_outage_status(status: object) -> bool:
    return isinstance(status, int) and (status in (408, 429) or status >= 500)


def is_outage(error: BaseException) -> bool:
    """Whether a retry may help: no connection, a status that says so, or a stream's error."""
    if is_too_long(error):
        return False
    for cause in _causes(error):
        kinds, status = {kind.__name__ for kind in type(cause).__mro__}, _status(cause)
        if status is not None and status >= 400:
            return is_outage_status(status)
        if isinstance(cause, Unavailable) or kinds & _TRANSPORT_ERRORS:
            return True
        # OpenAI's and Anthropic's clients raise this for an error event in a stream.
        if "APIError" in kinds and (body := getattr(cause, "body", None)):
            return bool(_PASSING.search(str(body))) or "invalid" not in str(body)
    return False


def is_refusal(error: BaseException) -> bool:
    """Whether the provider turned the request down before it began on it."""
    statuses = (status for status in map(_status, _causes(error)) if status and status >= 400)
    return next(statuses, 408) in {*range(400, 500), 503, 529} - {408}


def is_too_long(error: BaseException) -> bool:
    """Whether the model refused a request for its length. Providers say so only in words."""
    causes = list(_causes(error))
    if any(is_outage_status(_status(cause)) for cause in causes):
        return False
    return any(
        _status(cause) == 413 or _TOO_LONG.search(f"{type(cause).__name__} {cause}")
        for cause in causes
    )


def says_too_long(error: str) -> bool:
    """Like `is_too_long`, for an error of which only the text is kept."""
    return bool(_TOO_LONG.search(error) or re.search(r"(code|status)\W+413\b", error))


class _Watchdog:
    """Ends a model call that has been silent for too long. Any thread may reset it."""

    def __init__(self, seconds: float, limit: asyncio.Timeout) -> None:
        self._seconds, self._limit = seconds, limit
        self.heard_at: float | None = None
        """When the model last gave a sign of life. It is None while no model is being asked."""
        self._check()

    def stop(self) -> None:
        self._timer.cancel()

    def _check(self) -> None:
        heard_at = self.heard_at
        left = self._seconds - (0 if heard_at is None else time.monotonic() - heard_at)
        if left <= 0:
            return self._limit.reschedule(0)
        # In a context of its own, so that the turn does not take it for one of its timers.
        self._timer = asyncio.get_running_loop().call_later(left, self._check, context=Context())
        return None


@asynccontextmanager
async def watched(seconds: float | None) -> AsyncIterator[None]:
    """Raises `Outage` once `seconds` have passed since the last `alive`."""
    if seconds is None:
        yield
        return
    try:
        async with asyncio.timeout(None) as limit:
            with setting(_watchdog, watchdog := _Watchdog(seconds, limit)):
                try:
                    yield
                finally:
                    watchdog.stop()
    except TimeoutError:
        if limit.expired():
            raise Outage(f"The model was silent for its model_timeout of {seconds} s.") from None
        raise


def alive() -> None:
    """The model has given a sign of life, so `model_timeout` starts afresh."""
    if watchdog := _watchdog.get():
        watchdog.heard_at = time.monotonic()


def answered() -> None:
    """Stops the clock of `model_timeout` until the next `alive`, as no model is being asked."""
    if watchdog := _watchdog.get():
        watchdog.heard_at = None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(_CAUSES_MAX):
        if error is not None:
            yield error
            error = error.__cause__


def _status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    status = getattr(error, "status_code", None) or getattr(response, "status_code", None)
    return status if isinstance(status, int) else None
