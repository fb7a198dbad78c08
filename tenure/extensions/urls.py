"""Checks that a URL is safe to contact, and strips its secrets before it is shown."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator


def is_loopback(url: str) -> bool:
    return urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")


def secure(url: str) -> str:
    parts = urlsplit(url)
    if not parts.hostname or not (
        parts.scheme == "https" or (parts.scheme == "http" and is_loopback(url))
    ):
        raise ValueError("an address must start with https:// (http:// only for this machine)")
    return url


def shown(url: str) -> str:
    """`url` without the parts where secrets travel: its user, password and query."""
    parts = urlsplit(url)
    if not parts.netloc:
        return url
    user = f"{parts.username}@" if parts.username and parts.scheme.endswith("ssh") else ""
    return parts._replace(netloc=user + parts.netloc.rpartition("@")[2], query="").geturl()


SecureUrl = Annotated[str, AfterValidator(secure)]
