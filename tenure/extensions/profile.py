"""The extensions installed in a home, as numbered revisions, of which one is current.

    revisions/N.json   every extension's release and settings, and the operation that made it
    current            a link to one of them; replacing it is the moment of publication
    pending.json       the operation being published, if any
    operations/ID      what became of each operation
    releases/DIGEST/   files, never changed once there

Readers take no lock. Writers hold one, and first recover what a crashed writer left.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from tenure import disk
from tenure.extensions.files import locked, read_json, write_json
from tenure.extensions.listing import check_intact
from tenure.extensions.manifest import Manifest, read_manifest
from tenure.kernel.errors import Conflict, NotFound


@dataclass(frozen=True)
class Installed:
    """One installed extension: its release and its settings."""

    name: str
    version: str
    description: str
    digest: str
    source: str
    publisher: str | None
    settings: dict[str, Any] = field(default_factory=dict)
    trust_hints: bool = False
    new_commands: list[str] = field(default_factory=list)
    """Those that updates have added or changed. Each needs an `allow` that has seen its terms."""

    @property
    def binding(self) -> str:
        """A digest of release and settings, which changes whenever a call's meaning could."""
        bound = json.dumps([self.digest, self.settings, self.trust_hints], sort_keys=True)
        return hashlib.sha256(bound.encode()).hexdigest()


@dataclass(frozen=True)
class Revision:
    """The whole set of installed extensions after one change. It is immutable."""

    number: int = 0
    operation: str = ""
    summary: str = ""
    extensions: dict[str, Installed] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Installed:
        if name not in self.extensions:
            raise NotFound(
                f"No extension {name!r} is installed.",
                "See `tenure ext list`, or add it with `tenure ext install`.",
            )
        return self.extensions[name]


class ExtensionProfile:
    """Reads and publishes the revisions under `root`."""

    def __init__(self, root: Path) -> None:
        self.root, self.pins = root, root / "pins"
        self._link = root / "current"
        self._latest = Revision()
        self.folder = lru_cache(maxsize=1024)(self._folder)
        self.manifest = lru_cache(maxsize=1024)(self._read_manifest)

    def current(self) -> Revision:
        while (number := self._current_number()) != self._latest.number:
            try:
                self._latest = self.revision(number) if number else Revision()
            except NotFound:
                if number == self._current_number():  # else replaced and collected meanwhile
                    raise
        return self._latest

    def revision(self, number: int) -> Revision:
        stored = read_json(self.root / "revisions" / f"{number}.json")
        if stored is None or number > self._current_number():
            raise NotFound(f"There is no revision {number}.", "See `tenure ext list --revisions`.")
        extensions = {name: Installed(**entry) for name, entry in stored["extensions"].items()}
        return Revision(**(stored | {"extensions": extensions}))

    def history(self) -> list[Revision]:
        numbers = sorted(int(path.stem) for path in self.root.glob("revisions/*.json"))
        return [self.revision(n) for n in numbers if n <= self._current_number()]

    def check_files(self, extension: Installed) -> None:
        """Raises `Conflict` if an installed file has been edited, added or removed. It blocks."""
        name = f"{extension.name} {extension.version}"
        try:
            check_intact(name, self.folder(extension.digest), extension.digest)
        except Conflict:
            self.manifest.cache_clear()  # It may hold the edit, after the file has been restored.
            raise

    @contextmanager
    def write_lock(self) -> Iterator[None]:
        with locked(self.root / "profile.lock"):
            self._recover()
            yield

    def published_by(self, operation: str) -> int | None:
        """The revision that `operation` published, if it did."""
        with self.write_lock():
            number: int | None = read_json(self._operation_file(operation))
            return number

    def publish(self, revision: Revision) -> None:
        """Makes `revision` current, unless another came first. Hold the `write_lock`."""
        if (current := self._current_number()) != revision.number - 1:
            raise Conflict(
                f"This change started from revision {revision.number - 1}, "
                f"but revision {current} has been published since. Nothing was changed.",
                "Look at `tenure ext list`, then run the command again.",
            )
        write_json(self.root / "pending.json", revision.operation)
        write_json(self.root / "revisions" / f"{revision.number}.json", asdict(revision))
        link = self.root / "current.next"
        link.unlink(missing_ok=True)
        link.symlink_to(f"revisions/{revision.number}.json")
        disk.publish(link, self._link)

    def _recover(self) -> None:
        """Record what became of the last operation, before the next one hides the evidence."""
        operation = read_json(self.root / "pending.json")
        if operation is not None:
            if (current := self.current()).operation == operation:
                write_json(self._operation_file(operation), current.number)
            (self.root / "pending.json").unlink()

    def _folder(self, digest: str) -> Path:
        return self.root / "releases" / digest.removeprefix("sha256:")

    def _operation_file(self, operation: str) -> Path:
        return self.root / "operations" / hashlib.sha256(operation.encode()).hexdigest()[:32]

    def _current_number(self) -> int:
        try:
            return int(os.readlink(self._link).removeprefix("revisions/").removesuffix(".json"))
        except FileNotFoundError:
            return 0

    def _read_manifest(self, digest: str) -> Manifest:
        if not self.folder(digest).is_dir():
            raise NotFound(
                f"The files of release {digest} are not in this home.",
                "Install that release on this host.",
            )
        return read_manifest(self.folder(digest))
