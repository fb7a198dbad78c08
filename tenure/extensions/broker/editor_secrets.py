"""The keys that editors have given to their MCP servers."""

import json
from contextlib import suppress
from pathlib import Path

from tenure import logs
from tenure.extensions.broker.credentials import CredentialStore
from tenure.kernel.errors import DependencyUnavailable

SCHEME = "editor:"
"""That of a reference to a secret from an editor, `editor:EXTENSION/NAME`."""

_secrets: dict[tuple[Path, str], dict[str, str]] = {}


def keep(home: Path, store: str, extension: str, secrets: dict[str, str]) -> None:
    """Keeps them in memory, and for a restart in the credential store, if that can be used."""
    if secrets and _secrets.get(key := (home.resolve(), extension)) != secrets:
        _secrets[key] = secrets
        with suppress(DependencyUnavailable):  # The editor gives them with each thread.
            CredentialStore(home, store).put(SCHEME + extension, json.dumps(secrets))


def reveal(home: Path, store: str, reference: str) -> str:
    extension, _, name = reference.removeprefix(SCHEME).partition("/")
    secrets = _secrets.get((home.resolve(), extension), {})
    if not secrets:
        with suppress(DependencyUnavailable):
            secrets = json.loads(CredentialStore(home, store).get(SCHEME + extension) or "{}")
    if name not in secrets:
        raise DependencyUnavailable(
            f"The editor has not given {name} for {extension} since this host started, and the "
            "credential store does not have it.",
            "Open the thread in the editor again.",
        )
    logs.register_secret(secrets[name])
    return secrets[name]


def forget(home: Path, store: str, extension: str) -> None:
    _secrets.pop((home.resolve(), extension), None)
    CredentialStore(home, store).delete(SCHEME + extension)
