"""Where tokens and secrets are kept: the OS keyring, or the store that the policy names."""

import hashlib
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from tenure.extensions.files import read_json, write_json
from tenure.kernel.errors import DependencyUnavailable


class CredentialStore:
    """A blocking store of secrets. Unless `interactive`, a locked keyring fails, never prompts."""

    def __init__(self, home: Path, store: str, *, interactive: bool = False) -> None:
        self._home, self._store, self._interactive = home, store, interactive
        self._service = f"tenure {home.resolve()}"

    def get(self, key: str) -> str | None:
        with self._backend() as backend:
            value: str | None = backend.get_password(self._service, key)
            return value

    def put(self, key: str, value: str) -> None:
        with self._backend() as backend:
            backend.set_password(self._service, key, value)

    def delete(self, key: str) -> None:
        with self._backend() as backend:
            if backend.get_password(self._service, key) is not None:
                backend.delete_password(self._service, key)

    @contextmanager
    def _backend(self) -> Iterator[Any]:
        try:
            yield _Files(self._home / "credentials") if self._store == "file" else self._keyring()
        except DependencyUnavailable:
            raise
        except Exception as error:  # keyring's backends share no family of errors
            raise DependencyUnavailable(
                f"The credential store ({self._store}) cannot be used: {type(error).__name__}.",
                'Unlock it or, on a machine with no keyring, put `store = "file"` under '
                "[credentials] in policy.toml.",
            ) from None

    def _keyring(self) -> Any:
        import keyring.core

        if self._store == "keyring":
            backend = keyring.core.get_keyring()
        else:
            backend = keyring.core.load_keyring(self._store)
        backend = next(iter(getattr(backend, "backends", ())), backend)  # a chain's first choice
        if not self._interactive:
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


class _Files:
    """Files that only their owner can read, behind keyring's interface."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get_password(self, _: str, key: str) -> Any:
        return read_json(self._path(key))

    def set_password(self, _: str, key: str, value: str) -> None:
        write_json(self._path(key), value)

    def delete_password(self, _: str, key: str) -> None:
        self._path(key).unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        return self._folder / hashlib.sha256(key.encode()).hexdigest()[:32]
