"""Secrets from the environment and from files."""

from __future__ import annotations

import os
from pathlib import Path

from tenure.kernel.errors import CannotStart
from tenure.logs import register_secret


def reveal_secret(setting: str) -> str:
    """Reads the secret that a setting refers to, and has the logs mask it from then on."""
    source, _, name = setting.partition(":")
    try:
        if source == "env":
            secret = os.environ[name]
        elif source == "file":
            secret = Path(name).expanduser().read_text(encoding="utf-8-sig").strip()
        else:
            return setting
    except (KeyError, OSError, UnicodeError):
        raise CannotStart(
            f"The secret {setting} cannot be read.", "Provide it, or refer to another."
        ) from None
    register_secret(secret)
    return secret
