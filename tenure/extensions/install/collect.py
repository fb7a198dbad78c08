"""`tenure ext gc`: removes what no kept revision, unfinished call or live process can need."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tenure.extensions.files import private_folder, read_json, try_lock
from tenure.extensions.profile import ExtensionProfile
from tenure.extensions.run import environments, leases
from tenure.extensions.sandbox.confinement import remove_folder


class _Collected(NamedTuple):
    removed: list[str]
    kept: list[str]
    """What stays only because it is pinned or in doubt, and why."""


def collect(home: Path, *, keep: int) -> _Collected:
    """Keep the current revision, `keep` earlier ones, and all that they or anything else use."""
    root = home / "extensions"
    profile = ExtensionProfile(root)
    report = _Collected([], leases.sweep(root / "leases"))
    with profile.write_lock():
        history = profile.history()
        cut = max(len(history) - keep - 1, 0)
        for revision in history[:cut]:
            (root / "revisions" / f"{revision.number}.json").unlink()
            report.removed.append(f"revision {revision.number}")
        digests = {entry.digest for kept in history[cut:] for entry in kept.extensions.values()}
        needed = {name for digest in digests for name in _folders_of(profile, digest)}
        in_use = dict(_in_use(root))
        for folder in (*root.glob("releases/*"), *root.glob("environments/*/")):
            if not folder.is_dir() or folder.name in needed:
                continue
            name = f"{folder.parent.name}/{folder.name}"
            is_leftover = folder.parent.name == "environments" and not environments.is_ready(folder)
            holder = in_use.get(folder.name)
            if holder and not (is_leftover and holder.startswith("pinned")):
                report.kept.append(f"{name} is {holder}.")
            elif _remove(folder, root):
                report.removed.append(name)
        for folder in root.glob("staging/*"):
            if lock := try_lock(folder / "lock"):
                with lock:
                    shutil.rmtree(folder)
    for folder in root.glob("tmp/*"):  # A killed reaper's. Each is named after its lease.
        if not any(root.glob(f"leases/{folder.name}*")):
            remove_folder(str(folder))
    return report


def pinning_sessions(home: Path) -> dict[Path, tuple[str, str]]:
    """Each pin, with its tenant and session."""
    pins = {path: read_json(path) for path in (home / "extensions").glob("pins/[!.]*")}
    return {path: (pin["tenant"], pin["session"]) for path, pin in pins.items() if pin}


def _folders_of(profile: ExtensionProfile, digest: str) -> Iterator[str]:
    if (release := profile.folder(digest)).is_dir():
        yield release.name
        built = environments.folder_for(profile, digest)
        if built and environments.is_ready(built):
            yield built.name


def _in_use(root: Path) -> Iterator[tuple[str, str]]:
    # Pins first: a call is pinned from before its lease is taken until after that has ended.
    for kind, why in (("pins", "pinned by an unfinished call"), ("leases", "in use by a process")):
        for path in root.glob(f"{kind}/[!.]*"):
            if holder := read_json(path):
                yield from ((name, f"{why} of {holder['command']}") for name in holder["uses"])


def _remove(folder: Path, root: Path) -> bool:
    """Moves it aside in one step, so that a crash never leaves half a release in place."""
    is_environment = folder.parent.name == "environments"
    lock = try_lock(folder.with_suffix(".lock") if is_environment else root / "gc.lock")
    if lock is None:
        return False  # being built
    with lock:
        folder.rename(private_folder(root / "staging") / f"{folder.name}.{os.getpid()}")
        folder.with_suffix(".log").unlink(missing_ok=True)
    return True
