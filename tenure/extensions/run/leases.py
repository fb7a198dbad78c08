"""A lease is a file that stands for processes that may be alive, and keeps their files from `gc`.

Its reaper holds it locked, and removes it once it has seen every process end. One that is there
but not locked was abandoned: its processes are then found by a mark in their environment.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tenure import logs, processes
from tenure.extensions.files import try_lock

MARK = "TENUREX_CALL"


@contextmanager
def taken(path: Path, command: str, uses: list[str]) -> Iterator[int]:
    """Writes a lease, and yields the descriptor that holds its lock, to be sent to the reaper."""
    draft = path.with_name(f".{path.name}")  # so that no one sees it before it is locked
    lock = try_lock(draft)
    assert lock
    with lock:
        processes.write_note(lock, {"command": command, "uses": uses})
        draft.rename(path)
        yield lock.fileno()


def kill_orphans(path: Path) -> tuple[list[int], list[int]]:
    """Kills the processes of an abandoned lease. Returns those found, and those still alive."""
    found, alive = processes.end(path.name, variable=MARK)
    if not alive:
        path.unlink(missing_ok=True)
    return found, alive


def sweep(folder: Path) -> list[str]:
    """Kills the processes of every abandoned lease, and says what it found."""
    reports = []
    for path in folder.glob("[!.]*"):
        if (lock := try_lock(path)) is None:
            continue
        with lock:
            if (note := processes.read_note(path)) is None:
                continue
            command = note.get("command")
            found, alive = kill_orphans(path)
        if found:
            fate = f"{alive} could not be killed, so its files are kept" if alive else "now killed"
            reports.append(f"Orphaned processes {found} of {command}: {fate}.")
            logs.warning("tool.orphan.detected", command=command, pids=found, alive=alive)
    return reports
