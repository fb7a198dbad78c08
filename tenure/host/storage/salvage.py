"""Opens a store for the commands that must work on a damaged one."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from tenure import disk
from tenure.adapters.home import HomeLock, folder_for_copy
from tenure.adapters.sqlite import salvage, watermark
from tenure.host.settings import Settings
from tenure.host.storage.stores import STORE_FILE, Access, Stores, open_stores, require_home
from tenure.kernel.errors import CannotStart

_DERIVED = {"sessions", "records", "checkpoints", "probes"}


class _Salvage(NamedTuple):
    """A sound copy of what could be read of a SQLite file."""

    file: Path
    copy: Path
    faults: list[str]
    """What is wrong with the file, in sentences."""
    is_corrupt: bool
    is_behind: bool
    """Events may be gone with no gap to show it, from any session."""
    lacks_grants: bool
    """Some of the access log could not be read."""

    def install(self, keep_in: Path | None) -> str:
        """Puts the copy in the file's place, and says what became of the file.

        A damaged file is kept outside the home, which must hold no trace of a deleted session.
        """
        report = "The store was made anew from what could be read."
        if self.is_corrupt:
            home = self.file.parent.resolve()
            kept = (keep_in or home.parent) / f"{home.name}-damaged-{time.time_ns()}.db"
            try:
                salvage.overwrite(self.file, kept)
            except CannotStart as error:
                kept.unlink(missing_ok=True)
                raise CannotStart(
                    f"The damaged file cannot be kept, so nothing was repaired. {error.message}",
                    "Name a folder outside the home that has room for it, with --keep-damaged-in.",
                ) from None
            report += f" The damaged file is kept as a backup, {kept}."
        salvage.install(self.copy, self.file)
        return report


@contextmanager
def salvaged(settings: Settings, *, lock: bool = False) -> Iterator[tuple[Stores, _Salvage | None]]:
    """The store, or a salvaged copy if it is unsound. Without the `lock`, one may only read."""
    with ExitStack() as resources:
        found = None
        if not settings.store:
            require_home(settings.home)
            if lock:
                resources.enter_context(closing(HomeLock(settings.home)))
            found = _salvage_if_unsound(settings.home.absolute() / STORE_FILE, resources, lock)
        access: Access = "own" if lock else "read"
        yield open_stores(settings, resources, access=access, file=found and found.copy), found


def _salvage_if_unsound(file: Path, resources: ExitStack, writing: bool) -> _Salvage | None:
    loss, is_corrupt = salvage.loss(file), salvage.is_corrupt(file)
    if writing and not loss and watermark.moved_mark(file).exists():
        loss = f"The store {file} was imported into another, where its turns may have gone on."
    if not (loss or is_corrupt):
        return None
    try:
        copy = resources.enter_context(folder_for_copy(file.parent)) / STORE_FILE
    except OSError as error:
        raise disk.unwritable(file.parent, error) from None
    partial = set(salvage.salvage(file, copy))
    faults = [loss] if loss else []
    if is_corrupt:
        tables = ", ".join(sorted(partial - _DERIVED))
        unread = f" Some rows cannot be read, of: {tables}." if tables else ""
        if {"events", "records"} <= partial:
            unread += " A damaged session may have forgotten inputs, and would run them again."
        faults.append(f"The store {file} has damaged pages.{unread}")
    is_behind = bool(loss) or {"heads", "events"} <= partial
    return _Salvage(file, copy, faults, is_corrupt, is_behind, "access_log" in partial)
