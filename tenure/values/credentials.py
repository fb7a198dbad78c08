"""Takes credentials out of the URLs, headers and text that an exception holds."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any

from tenure.logs import redact

_MASK = "***"
_SHORTEST_SECRET = 8
_SECRET_NAME = re.compile(
    r"(?:(?<!idempotency[-_])key|token|secret|password|passwd|pwd|signature|credentials?|jwt"
    r"|cookie2?|authorization|authentication|session(?:[-_]?id)?"
    r"|(?:^|[-_.])(?:auth|sig|pass)|^code|^appid)$",
    re.IGNORECASE,
)
_USERINFO = re.compile(r"(\b(?:https?|wss?)://)[^\s/?#'\"]{1,1024}@", re.IGNORECASE)
_SECRET_PATH = re.compile(
    r"(/bot\d+(?::|%3A)|/services/T\w+/B\w+/|/api(?:/v\d+)?/webhooks/\d+/)[\w-]{16,}"
)
"""Telegram's bot tokens, and Slack's and Discord's webhooks."""
_PARAMETER = re.compile(r"(?<=[?&#])([\w.%-]{1,64})=[^\s&#'\"<>)\\]+")


def mask(text: str, secrets: Iterable[str] = ()) -> str:
    """Masks these secrets, a URL's user and secret parameters, and all that logs mask."""
    for secret in secrets:
        text = text.replace(secret, _MASK)
    text = _SECRET_PATH.sub(rf"\1{_MASK}", _USERINFO.sub(r"\1", text))
    return redact(_PARAMETER.sub(_masked_parameter, text))


def public_headers(headers: Any) -> list[list[str]]:
    """The headers as pairs, less those that carry credentials."""
    return [[name, value] for name, value in _pairs(headers) if not _SECRET_NAME.search(name)]


def secrets_in(headers: Any) -> Iterator[str]:
    """The credentials in a request's headers, which a server may quote in its answer."""
    for name, value in _pairs(headers):
        if _SECRET_NAME.search(name):
            words = (value, value.rpartition(" ")[2])
            yield from (word for word in words if len(word) >= _SHORTEST_SECRET)


def _masked_parameter(found: re.Match[str]) -> str:
    return f"{found[1]}={_MASK}" if _SECRET_NAME.search(found[1]) else found[0]


def _pairs(headers: Any) -> Iterator[tuple[str, str]]:
    items = getattr(headers, "multi_items", None) or getattr(headers, "items", tuple)
    for name, value in items():
        yield _text(name), _text(value)


def _text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)
