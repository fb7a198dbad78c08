"""Where tokens and secrets are kept: the OS keyring, or the store that the policy names."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tenure.extensions.files import read_json, write_json
from tenure.kernel.errors import DependencyUnavailable
from tenure.keyrings import open_keyring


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
            if self._store == "file":
                yield _Files(self._home / "credentials")
            else:
                chosen = None if self._store == "keyring" else self._store
                yield open_keyring(chosen, interactive=self._interactive)
        except DependencyUnavailable:
            raise
        except Exception as error:  # keyring's backends share no family of errors
            raise DependencyUnavailable(
                f"The credential store ({self._store}) cannot be used: {type(error).__name__}.",
                'Unlock it or, on a machine with no keyring, put `store = "file"` under '
                "[credentials] in policy.toml.",
            ) from None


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
