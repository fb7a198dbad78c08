"""The publishers whom a home trusts. Each has a name, and may have several keys in its time."""

import re
from pathlib import Path
from typing import Any

from tenure.extensions.files import editing, read_json
from tenure.kernel.errors import InvalidArgument, NotFound, PermissionDenied

SCHEME = "ed25519:"

_FILE = "extensions/publishers.json"


def trusted(home: Path) -> dict[str, list[str]]:
    """The public keys that a home trusts, by their publisher's name."""
    keys = {name: [key for key in had if had[key]] for name, had in _read(home).items()}
    return {name: keys[name] for name in keys if keys[name]}


def trust(home: Path, name: str, key: str) -> None:
    """Adds a key to those of the publisher `name`."""
    key = _checked(key)
    with editing(home / _FILE, {}) as publishers:
        publishers[name] = _keys(publishers.get(name, {})) | {key: True}


def distrust(home: Path, name: str, key: str | None = None) -> None:
    """Forgets one key of a publisher, or all. It is still known whose each was."""
    key = key and _checked(key)
    with editing(home / _FILE, {}) as publishers:
        had = _keys(publishers.get(name, {}))
        if not (forgotten := [each for each in had if had[each] and key in (None, each)]):
            problem = f"{name!r} has no such key" if key else f"No publisher is called {name!r}"
            raise NotFound(f"{problem}.", "See `tenure ext trust`.")
        publishers[name] = had | dict.fromkeys(forgotten, False)


def require_trusted(home: Path, key: str, signed: str = "The release") -> None:
    if not any(had.get(key) for had in _read(home).values()):
        raise PermissionDenied(
            f"{signed} is signed by {key}, which this home does not trust.",
            "Get the key from the publisher, not from this message, "
            "then run `tenure ext trust NAME KEY`.",
        )


def is_same_publisher(home: Path, one: str | None, other: str | None) -> bool:
    """Whether two keys have been trusted under one name. None stands for a local folder."""
    return one == other or any(one in had and other in had for had in _read(home).values())


def _read(home: Path) -> dict[str, dict[str, bool]]:
    return {name: _keys(entry) for name, entry in read_json(home / _FILE, {}).items()}


def _keys(entry: Any) -> dict[str, bool]:
    """Each key that a publisher has had, and whether it is still trusted."""
    return {entry: True} if isinstance(entry, str) else dict(entry)


def _checked(key: str) -> str:
    digits = key.strip().lower().removeprefix(SCHEME)
    if not re.fullmatch("[0-9a-f]{64}", digits):
        raise InvalidArgument(
            f"{key!r} is not a public key.",
            "Give the `ed25519:...` line that `tenure ext sign` printed.",
        )
    return SCHEME + digits
