"""Structured logs on the standard `tenure` logger, and the redaction that they share."""

from __future__ import annotations

import logging
import re
from collections.abc import MutableMapping
from functools import cache, partial
from typing import Any

_logger = logging.getLogger("tenure")
_logger.addHandler(logging.NullHandler())

_MASK = "***"
_SHORTEST_SECRET = 6
_CREDENTIALS = re.compile(
    r"(?P<lead>://[^\s:/@]{0,256}:)[^\s/]{1,512}(?=@)"
    r"|(?P<label>\bBearer |\b(?i:password|api_?key|access_token|client_secret)=)[^\s'\"&]{8,}"
    r"|\bsk-[\w-]{20,}"
)
_secrets: set[str] = set()


def register_secret(secret: str) -> None:
    """From now on, `redact` masks this value wherever it stands."""
    if len(secret) >= _SHORTEST_SECRET:
        _secrets.add(secret)


def redact(text: str) -> str:
    """Masks known secrets, and whatever has the shape of a credential."""
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, _MASK)
    return _CREDENTIALS.sub(lambda found: (found["lead"] or found["label"] or "") + _MASK, text)


def _log(level: int, event: str, /, **fields: object) -> None:
    if _logger.isEnabledFor(level):
        _structured().log(level, event, **fields)


debug = partial(_log, logging.DEBUG)
info = partial(_log, logging.INFO)
warning = partial(_log, logging.WARNING)
error = partial(_log, logging.ERROR)


def relay(level: int, line: str) -> None:
    """Writes a line that another process has made."""
    _logger.log(level, "%s", redact(line))


def enabled(level: int) -> bool:
    return _logger.isEnabledFor(level)


@cache
def _structured() -> Any:
    """The structlog logger, made at the first line: the import is a quarter of a cold start."""
    import structlog

    return structlog.wrap_logger(
        _logger,
        wrapper_class=structlog.stdlib.BoundLogger,
        processors=[
            structlog.processors.format_exc_info,
            _redacted,
            structlog.processors.JSONRenderer(),
        ],
    )


def _redacted(logger: object, method: str, fields: MutableMapping[str, Any]) -> dict[str, Any]:
    plain = (bool, int, float, type(None))
    return {k: v if isinstance(v, plain) else redact(str(v)) for k, v in fields.items()}
