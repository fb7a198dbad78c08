"""Opens the OS keyring so that a locked one fails, and opens no prompt."""

import sys
from contextlib import closing
from typing import Any

from tenure.kernel.errors import DependencyUnavailable


def open_keyring(name: str | None = None, *, interactive: bool = False) -> Any:
    """The backend of the `keyring` library that has this name, or else the machine's own."""
    import keyring.core

    backend = keyring.core.load_keyring(name) if name else keyring.core.get_keyring()
    backend = next(iter(getattr(backend, "backends", ())), backend)  # a chain's first choice
    if not interactive:
        _forbid_prompts(type(backend).__module__)
    return backend


def _forbid_prompts(backend_module: str) -> None:
    if backend_module.endswith(("SecretService", "libsecret")):
        import secretstorage

        with closing(secretstorage.dbus_init()) as bus:
            if secretstorage.Collection(bus).is_locked():
                raise DependencyUnavailable("The keyring is locked.", "Unlock it, then try again.")
    elif sys.platform == "darwin":
        import ctypes

        security = ctypes.CDLL("/System/Library/Frameworks/Security.framework/Security")
        security.SecKeychainSetUserInteractionAllowed(False)
