"""Backups, exports, imports and pruning, on the store that the settings name.

They go to the store itself, so all but an import into SQLite can run beside a host.
"""

from __future__ import annotations

import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from tenure import disk
from tenure.adapters.home import HomeLock, make_home
from tenure.adapters.sqlite.watermark import moved_mark
from tenure.host.settings import Settings
from tenure.host.storage import erasure
from tenure.host.storage.salvage import salvaged
from tenure.host.storage.stores import STORE_FILE, Stores, migrate, open_stores, opened
from tenure.journal import access
from tenure.journal.maintenance import copying, files, repair
from tenure.journal.maintenance.files import Item, SessionCopy
from tenure.journal.maintenance.pruning import Pruner
from tenure.kernel.errors import Conflict, Damaged, InvalidArgument, TenureError
from tenure.kernel.events import SessionKey
from tenure.kernel.rules.lifecycle import unknown_session
from tenure.ports.store import FIRST_KEY, StoreDown

Progress: TypeAlias = Callable[[int, int], None]
"""Told how many sessions are done, of how many."""


@dataclass
class Tally:
    """What a backup, export, import or prune did."""

    sessions: int = 0
    events: int = 0
    in_doubt: int = 0
    """Copied sessions whose unfinished inputs will ask before any effect."""
    moved: int = 0
    """Original sessions that will ask instead, because their copies go on."""
    there_already: int = 0
    deferred: int = 0
    """Sessions whose old turns were not all pruned, because an open turn reads them."""
    problems: list[dict[str, str]] = field(default_factory=list)
    """A problem of the whole store names no tenant and no session."""

    def fail(self, key: SessionKey, error: TenureError) -> None:
        self.problems.append({"tenant": key.tenant, "session": key.id, "error": str(error)})


def upgrade(settings: Settings) -> tuple[int, int]:
    """Migrates the schema, and then erases what an older release left of its deleted sessions."""
    before, after = migrate(settings)
    if before < after:
        with opened(settings) as stores:
            erasure.erase_all(stores.store, stores.blobs, settings.home)
            stores.store.scrub()
    return before, after


def export(
    settings: Settings,
    path: Path,
    tenant: str | None,
    ids: Collection[str],
    progress: Progress,
    *,
    move: bool = False,
) -> Tally:
    """Writes sessions to a file.

    Only one side may run an unfinished effect unasked: the original, or with `move` the copy.
    """
    tally = Tally()
    if path.exists():
        raise Conflict(f"{path} exists.", "Name a new file.")
    with _source(settings, tally, lock=move) as (stores, is_sound):
        if move and stores.leases and any(m.status != "dead" for m in stores.leases.members()):
            raise Conflict("A host is running on the store.", "Stop every host first.")
        moving = move and is_sound
        items = _contents(stores, tally, progress, not moving, tenant, ids)
        files.write(path, _marking_originals(stores, items, tally) if moving else items)
    return tally


def backup(settings: Settings, folder: Path, progress: Progress) -> Tally:
    """Copies every session to a new folder, which is a SQLite home whatever the store."""
    tally = Tally()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise Conflict(f"{folder} exists, and is not an empty folder.", "Name a new folder.")
    with _source(settings, tally) as (stores, _), _new_folder(folder.resolve()) as draft:
        contents = _contents(stores, tally, progress, original_runs=True)
        with ExitStack() as resources:
            copy = open_stores(Settings(home=draft), resources, plugins=())
            copying.copy_in(copy.store, copy.blobs, contents, lambda key, outcome: None)
    return tally


def import_(settings: Settings, source: Path, progress: Progress) -> Tally:
    """Adds the sessions of an export, which is checked to its end first, or of another home."""
    tally, sizes, unfinished = Tally(), dict[SessionKey, int](), set[SessionKey]()

    def measured(items: Iterator[Item]) -> Iterator[Item]:
        for item in items:
            if isinstance(item, SessionCopy):
                sizes[item.key] = len(item.events)
                if source.is_dir() and copying.would_run_effects(item):
                    unfinished.add(item.key)
            yield item

    def report(key: SessionKey, outcome: bool | TenureError) -> None:
        if isinstance(outcome, TenureError):
            tally.fail(key, outcome)
        elif outcome:
            tally.sessions, tally.events = tally.sessions + 1, tally.events + sizes[key]
            if key in unfinished:
                _mark_moved(source)
        else:
            tally.there_already += 1
        if not source.is_dir():
            progress(tally.sessions + tally.there_already + len(tally.problems), len(sizes))

    with ExitStack() as resources:
        if source.is_dir():
            if not settings.store and source.resolve() == settings.home.resolve():
                raise InvalidArgument(
                    f"The home {source} cannot be imported into itself.",
                    "Name the new home with --home, or the database with TENURE_STORE.",
                )
            home = Settings(home=source, plugins=("none",))
            origin, is_sound = resources.enter_context(_source(home, tally))
            try:
                resources.enter_context(closing(HomeLock(source)))
            except Conflict:
                raise Conflict(f"The home {source} is in use.", "Stop its runtime first.") from None
            items = measured(
                _contents(origin, Tally(problems=tally.problems), progress, not is_sound)
            )
        else:
            for item in measured(files.read(source)):
                if isinstance(item, SessionCopy):
                    copying.check(item)
            items = files.read(source)
        if not settings.store:
            make_home(settings.home)
            resources.enter_context(closing(HomeLock(settings.home)))
        stores = open_stores(settings, resources)
        copying.copy_in(stores.store, stores.blobs, items, report)
    return tally


def prune(settings: Settings, seconds: float, dry_run: bool, progress: Progress) -> Tally:
    tally, before = Tally(), time.time() - seconds
    if not (settings.store or dry_run):
        upgrade(settings)  # The snapshots that it writes are in the newest format.
    with opened(settings, "read" if dry_run else "write") as stores:
        pruner = Pruner(stores.store, stores.blobs, stores.maintenance, settings.archives)
        tails = stores.maintenance.tails()
        for done, key in enumerate(tails, 1):
            with _tallying_failure(key, tally):
                if pruned := pruner.prune(key, before, dry_run=dry_run):
                    tally.sessions, tally.events = tally.sessions + 1, tally.events + pruned
            progress(done, len(tails))
        tally.deferred = pruner.deferred
    return tally


def _marking_originals(stores: Stores, items: Iterator[Item], tally: Tally) -> Iterator[Item]:
    """Marks the originals once all are read, and so before the file of their copies appears."""
    unfinished = []
    for item in items:
        if isinstance(item, SessionCopy) and copying.would_run_effects(item):
            unfinished.append(item.key)
        yield item
    for key in unfinished:
        tally.moved += repair.mark_lost_tail(stores.store, stores.blobs, key, "moved", time.time())


def _mark_moved(home: Path) -> None:
    """Keeps a runtime from starting on the home, and running the same effects a second time."""
    if not (mark := moved_mark(home / STORE_FILE)).exists():
        with disk.replacing(mark):
            pass


@contextmanager
def _source(
    settings: Settings, tally: Tally, *, lock: bool = False
) -> Iterator[tuple[Stores, bool]]:
    """The store to copy from, and whether it is sound. If not, it is what could be salvaged."""
    with salvaged(settings, lock=lock) as (stores, salvage):
        for fault in salvage.faults if salvage else ():
            error = Damaged(fault, "`tenure verify` says more.")
            if not stores.store.keys(FIRST_KEY, 1):
                raise error  # An empty copy must not pass for a backup.
            tally.fail(FIRST_KEY, error)
        yield stores, salvage is None


def _contents(
    stores: Stores,
    tally: Tally,
    progress: Progress,
    original_runs: bool,
    tenant: str | None = None,
    ids: Collection[str] = (),
) -> Iterator[Item]:
    """The sessions as they stood at one instant. A named one brings its sub-agents and parent."""
    tails = stores.maintenance.tails()
    tails = {key: tail for key, tail in tails.items() if tenant in (None, key.tenant)}
    keys = [SessionKey(tenant or "", id) for id in dict.fromkeys(ids)] or list(tails)
    if missing := [key for key in keys if key not in tails]:
        raise unknown_session(missing[0].id)
    listed = set(keys)
    for done, key in enumerate(keys, 1):
        with _tallying_failure(key, tally):
            copy = copying.copy_out(stores.store, stores.blobs, key, tails[key])
            if ids:
                keys += sorted(copying.relatives(copy) & tails.keys() - listed)
                listed.update(keys)
            if original_runs and (marked := copying.mark_in_doubt(copy, time.time())) is not copy:
                copy, tally.in_doubt = marked, tally.in_doubt + 1
            if copy.events:
                tally.sessions, tally.events = tally.sessions + 1, tally.events + len(copy.events)
                yield copy
        progress(done, len(keys))
    if tenant is None:
        yield from stores.store.tokens()
        yield from access.bodies(stores.store)


@contextmanager
def _tallying_failure(key: SessionKey, tally: Tally) -> Iterator[None]:
    """Counts a session's error as a problem, so that the work on the others goes on."""
    try:
        yield
    except StoreDown:
        raise
    except TenureError as error:
        tally.fail(key, error)


@contextmanager
def _new_folder(folder: Path) -> Iterator[Path]:
    """Yields a draft, which takes the folder's name only once it is whole."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder.parent, prefix=f".{folder.name}."))
        try:
            yield draft
            disk.publish(draft, folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        raise disk.unwritable(folder, error) from None
