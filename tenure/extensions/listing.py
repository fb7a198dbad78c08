"""The list of a release's files, which gives its digest and tells whether they are intact."""

import hashlib
import json
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, TypeAlias

from tenure.extensions.files import read_json
from tenure.kernel.errors import Conflict

SIGNATURE = "tenure-extension.sig"
KEPT = ".listing.json"
"""In an installed release, its listing. That tells which file has changed."""

Listing: TypeAlias = list[list[Any]]
"""Each file's name, whether it is executable, and the hash of its bytes."""

_CLUTTER = {"__pycache__", "venv"}
_NAMES_SHOWN = 10

_intact: dict[Path, int] = {}
"""The folders that have passed the check, each with a stamp of its files."""


def is_left_out(path: PurePosixPath) -> bool:
    """Hidden files (`.env`, `.git`) and Python's clutter are never part of a release."""
    return any(part.startswith(".") or part in _CLUTTER for part in path.parts)


def entries_of(folder: Path) -> Iterator[tuple[str, os.stat_result]]:
    """All that is in a release's folder but folders, in a fixed order. No link is followed."""
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        folders[:] = sorted(name for name in folders if not is_left_out(PurePosixPath(name)))
        for name in sorted((*links, *files)):
            if not is_left_out(PurePosixPath(name)):
                path = os.path.join(parent, name)
                yield path[len(str(folder)) + 1 :], os.lstat(path)


def listing_of(folder: Path) -> Listing:
    """Only the signature is left out."""
    listing = []
    for name, found in entries_of(folder):
        content = ""
        if stat.S_ISREG(found.st_mode):
            with (folder / name).open("rb") as file:
                content = hashlib.file_digest(file, "sha256").hexdigest()
        if name != SIGNATURE:
            listing.append([name, bool(found.st_mode & stat.S_IXUSR), content])
    return sorted(listing)


def digest_of_listing(listing: Listing) -> str:
    return "sha256:" + hashlib.sha256(json.dumps(listing).encode()).hexdigest()


def differences(expected: Listing, found: Listing) -> str:
    """Names the files that differ."""
    before, after = ({name: rest for name, *rest in each} for each in (expected, found))
    said = [
        f"{name} is {'new' if name not in before else 'changed' if name in after else 'missing'}"
        for name in sorted(before | after)
        if before.get(name) != after.get(name)
    ]
    more = f", and {len(said) - _NAMES_SHOWN} more" if len(said) > _NAMES_SHOWN else ""
    return ", ".join(said[:_NAMES_SHOWN]) + more


def check_intact(name: str, folder: Path, digest: str) -> None:
    """Raises `Conflict` unless the folder holds exactly the release. It blocks.

    It hashes a folder again only if a file's size or times differ.
    """
    which = ""
    with suppress(OSError, ValueError, TypeError):
        stamps = ((path, s.st_ino, s.st_size, s.st_ctime_ns) for path, s in entries_of(folder))
        if _intact.get(folder) == (stamp := hash(tuple(stamps))):
            return
        if digest_of_listing(found := listing_of(folder)) == digest:
            _intact[folder] = stamp
            return
        if digest_of_listing(expected := read_json(folder / KEPT, [])) == digest:
            which = f": {differences(expected, found)}"
    raise Conflict(
        f"The installed files of {name} in {folder} are gone or changed{which}.",
        "Delete that folder, then install the release again.",
    )
