"""Finds and ends the processes that Tenure answers for, such as an effect's or a worker's.

Each has a *mark* in its environment, which its descendants inherit. So they are found even after
they have left their parent and their process group, or their host has been killed.
"""

from __future__ import annotations

import fcntl
import json
import os
import shlex
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from tenure import logs

if TYPE_CHECKING:
    from psutil import Process

MARKS = "TENUREX_MARKS"
"""The variable that holds a process's marks, with spaces between them."""

_KILL_SECONDS = 2.0
"""A process that is still there this long after SIGKILL is given up, as an orphan."""
_POLL_SECONDS = 0.01


class ProcessGroup:
    """The processes that have one mark.

    A note in `folder` stands for them, and stays locked until `release`. If this process dies
    first, `sweep` finds the note, and ends them. `about` is what the log then says of them.
    """

    def __init__(self, folder: Path | None, about: Mapping[str, Any]) -> None:
        self.mark, self._about = f"{os.getpid()}.{os.urandom(8).hex()}", about
        self._children: dict[Process, bool] = {}
        """Each with whether it is shared."""
        self._path = folder and folder / self.mark
        if self._path:
            self._file = hold_note(self._path, about)

    def marked(self, env: Mapping[Any, Any] | None = None) -> dict[Any, Any]:
        """The environment for a new member: `env`, or else this process's, with the mark."""
        env = dict(os.environ if env is None else env)
        marks = env.get(MARKS, os.environ.get(MARKS, "")).split()
        return env | {MARKS: " ".join(dict.fromkeys([*marks, self.mark]))}

    def marked_command(self, command: str) -> str:
        """A line for the shell that runs `command` as a new member."""
        return f"{MARKS}={shlex.quote(self.marked()[MARKS])} exec sh -c {shlex.quote(command)}"

    def add(self, pid: int, *, shared: bool = False) -> None:
        """Counts a child that has just started as a member, even if it lacks the mark.

        One that is `shared` may work for others too, so `end` only reports it.
        """
        known = {each: it for each, it in self._children.items() if each.is_running()}
        self._children = known | ({child: shared} if (child := identify(pid)) else {})

    def enter_fork(self, *, shared: bool) -> None:
        """Has a member that is a fork of this process pass the mark on, and let go of the file."""
        os.environ.update({} if shared else self.marked({}))
        self.release(keep_file=True)

    def end(self, grace: float = 0) -> tuple[list[int], list[int]]:
        """Ends the members, as `end` does, and reports those that survive. It blocks."""
        own = [each for each, shared in self._children.items() if not shared]
        if left := [each.pid for each in self._children if each not in own and each.is_running()]:
            logs.warning("process.orphan.detected", pids=left, alive=left, **self._about)
        found, alive = end(self.mark, own, grace)
        if alive:
            logs.warning("process.orphan.detected", pids=found, alive=alive, **self._about)
        self.release(keep_file=bool(alive))
        return found, alive

    def release(self, *, keep_file: bool = False) -> None:
        """Stops answering for the members. Any that still run are left alone."""
        path, self._path = self._path, None
        if path:
            with self._file:
                if not keep_file:
                    path.unlink(missing_ok=True)


def identify(pid: int) -> Process | None:
    """The process that has this pid just now. A later one that gets the pid is not equal to it."""
    import psutil

    with suppress(psutil.Error):
        return psutil.Process(pid) if pid > 0 else None
    return None


def hold_note(path: Path, about: Mapping[str, Any]) -> IO[bytes]:
    """Writes the *note* that stands for the processes with the mark `path.name`, and locks it.

    Once the returned file is closed in every process that has it, the note counts as abandoned.
    """
    path.parent.mkdir(mode=0o700, exist_ok=True)
    draft = path.with_name(f".{path.name}")  # No one sees it before it is locked.
    with ExitStack() as unless_done:
        file = unless_done.enter_context(draft.open("xb", buffering=0))
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(json.dumps({**about, "inode": os.fstat(file.fileno()).st_ino}).encode())
        draft.rename(path)
        unless_done.pop_all()
    return file


def _read_note(path: Path) -> dict[str, Any] | None:
    """What a note says. One in a copy of a home is removed, and gives None.

    A copy is never locked, though its processes belong to the original's host, which may be alive.
    """
    note: dict[str, Any] = {}
    with suppress(ValueError, TypeError):  # A power cut may have left it empty.
        note |= json.loads(path.read_bytes())
    inode = path.stat().st_ino
    if note.pop("inode", inode) == inode:
        return note
    path.unlink()
    return None


def abandoned(folder: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """The notes that no one holds, with what they say. Each is locked until the next is taken."""
    for path in folder.glob("[!.]*"):
        with suppress(FileNotFoundError, BlockingIOError), path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if (about := _read_note(path)) is not None:
                yield path, about


def end_noted(path: Path, variable: str = MARKS) -> tuple[list[int], list[int]]:
    """Kills a note's processes, as `end` does, and removes the note unless any survive."""
    found, alive = end(path.name, variable=variable)
    if not alive:
        path.unlink(missing_ok=True)
    return found, alive


def sweep(folder: Path) -> list[int]:
    """Ends the groups whose owners have died, and returns the processes that survive. It blocks."""
    survivors = []
    for path, about in abandoned(folder):
        found, alive = end_noted(path)
        if found:
            logs.warning("process.orphan.detected", pids=found, alive=alive, **about)
        survivors += alive
    return survivors


def outlive(pid: int) -> bool:
    """Whether a process that the process `pid` marked is still there. It blocks."""
    return bool(_members(MARKS, lambda mark: mark.startswith(f"{pid}."), ()))


def end(
    mark: str, roots: Collection[Process] = (), grace: float = 0, variable: str = MARKS
) -> tuple[list[int], list[int]]:
    """Ends the processes with a mark, the `roots`, and their descendants. It blocks.

    They get SIGTERM, and SIGKILL after `grace` seconds. It returns all that it has found, and those
    of them that are still alive.
    """
    import psutil

    found: dict[Process, None] = {}
    kill_at = time.monotonic() + grace
    while alive := _members(variable, mark.__eq__, {*roots, *found}):
        if (now := time.monotonic()) > kill_at + _KILL_SECONDS and found.keys() >= set(alive):
            break
        for process in alive:
            with suppress(psutil.Error):
                if now >= kill_at:
                    process.kill()
                elif process not in found:
                    process.terminate()
            found[process] = None
        time.sleep(_POLL_SECONDS)
    return sorted(process.pid for process in found), [process.pid for process in alive]


def _members(
    variable: str, wanted: Callable[[str], bool], roots: Collection[Process]
) -> list[Process]:
    """The living processes that have a wanted mark or are `roots`, each before its children.

    A parent that outlived its child could take the child's death for its cue to go on.
    """
    import psutil

    children: dict[int, list[Process]] = {}
    first: dict[int, Process] = {}
    parents: dict[int, int] = {}
    for pid in psutil.pids():
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            facts = process.as_dict(["environ", "status", "ppid"])
            if facts["status"] == psutil.STATUS_ZOMBIE or pid == os.getpid():
                continue
            children.setdefault(parents.setdefault(pid, facts["ppid"]), []).append(process)
            marks = (facts["environ"] or {}).get(variable, "").split()
            if process in roots or any(map(wanted, marks)):
                first[pid] = process
    members = [process for pid, process in first.items() if parents[pid] not in first]
    for process in members:
        members += children.pop(process.pid, ())
    return list(dict.fromkeys(members))
