"""Secrets from the environment, from files and from the OS keyring."""

from __future__ import annotations

import os
from pathlib import Path

from tenure import extras
from tenure.kernel.errors import CannotStart, TenureError
from tenure.logs import register_secret
from tenure.ports.secrets import Secrets, is_reference

_FIX = "Provide it, or refer to another."


class LocalSecrets:
    """Knows `env:NAME`, `file:PATH` and `keyring:SERVICE/USER`."""

    def reveal(self, reference: str) -> str | None:
        kind, _, name = reference.partition(":")
        if kind == "env":
            return os.environ[name]
        if kind == "file":
            return Path(name).expanduser().read_text(encoding="utf-8-sig").strip()
        return _from_keyring(name) if kind == "keyring" else None


def reveal_secret(secrets: Secrets, reference: str) -> str:
    """Reads the secret that a reference names, and has the logs mask it from then on."""
    if (secret := _look_up(secrets, reference)) is None:
        # Only its kind is shown, since the rest may be a secret that was written in its place.
        raise CannotStart(
            f"Nothing here knows secrets of the kind {reference.partition(':')[0]}:.",
            "Write env:NAME, file:PATH or keyring:SERVICE/USER, or install the plugin for it.",
        )
    return secret


def reveal_setting(secrets: Secrets, setting: str) -> str:
    """The value of a setting that is either a reference or the value itself."""
    secret = _look_up(secrets, setting) if is_reference(setting) else None
    return setting if secret is None else secret


def _look_up(secrets: Secrets, reference: str) -> str | None:
    try:
        secret = secrets.reveal(reference)
    except TenureError as error:
        message = f"The secret {reference} cannot be read. {error.message}"
        raise CannotStart(message, error.suggestion) from None
    except Exception as error:  # Its text is left out, as it may quote the secret.
        message = f"The secret {reference} cannot be read ({type(error).__name__})."
        raise CannotStart(message, _FIX) from None
    if secret:
        register_secret(secret)
    return secret


def _from_keyring(name: str) -> str:
    from tenure.keyrings import open_keyring

    service, _, user = name.rpartition("/")
    if not (service and user):
        raise CannotStart("It names no service and user.", "Write keyring:SERVICE/USER.")
    with extras.importing("extensions", "The keyring needs"):
        secret: str | None = open_keyring().get_password(service, user)
    if secret is None:
        raise CannotStart("The keyring lacks it.", f"Run `keyring set {service} {user}`.")
    return secret
