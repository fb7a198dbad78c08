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
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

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

    A file in `folder` stands for them, and stays locked until `release`. If this process dies
    first, `sweep` finds the file, and ends them. `about` is what the log then says of them.
    """

    def __init__(self, folder: Path | None, about: Mapping[str, Any]) -> None:
        self.mark, self._about = f"{os.getpid()}.{os.urandom(8).hex()}", about
        self._path = folder and folder / self.mark
        if self._path:
            self._path.parent.mkdir(mode=0o700, exist_ok=True)
            draft = self._path.with_name(f".{self.mark}")  # No one sees it before it is locked.
            self._file = draft.open("xb", buffering=0)
            fcntl.flock(self._file, fcntl.LOCK_EX)
            self._file.write(json.dumps(about).encode())
            draft.rename(self._path)

    def marked(self, env: Mapping[Any, Any] | None = None) -> dict[Any, Any]:
        """The environment for a new member: `env`, or else this process's, with the mark."""
        env = dict(os.environ if env is None else env)
        return env | {MARKS: f"{env.get(MARKS, os.environ.get(MARKS, ''))} {self.mark}".lstrip()}

    def marked_command(self, command: str) -> str:
        """A line for the shell that runs `command` as a new member."""
        return f"{MARKS}={shlex.quote(self.marked()[MARKS])} exec sh -c {shlex.quote(command)}"

    def end(self, roots: Collection[int] = (), grace: float = 0) -> tuple[list[int], list[int]]:
        """Ends the members, as `end` does, and reports those that survive. It blocks."""
        found, alive = end(self.mark, roots, grace)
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


def sweep(folder: Path) -> list[int]:
    """Ends the groups whose owners have died, and returns the processes that survive. It blocks."""
    survivors = []
    for path in folder.glob("[!.]*"):
        with suppress(FileNotFoundError, BlockingIOError), path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            found, alive = end(path.name)
            if found:
                about = json.load(file)
                logs.warning("process.orphan.detected", pids=found, alive=alive, **about)
            if not alive:
                path.unlink()
            survivors += alive
    return survivors


def outlive(pid: int) -> bool:
    """Whether a process that the process `pid` marked is still there. It blocks."""
    return bool(_members(MARKS, lambda mark: mark.startswith(f"{pid}."), ()))


def end(
    mark: str, roots: Collection[int] = (), grace: float = 0, variable: str = MARKS
) -> tuple[list[int], list[int]]:
    """Ends the processes with a mark, the `roots`, and their descendants. It blocks.

    They get SIGTERM, and SIGKILL after `grace` seconds. It returns all that it has found, and those
    of them that are still alive.
    """
    import psutil

    found: dict[Process, None] = {}
    kill_at, known = time.monotonic() + grace, roots
    while alive := _members(variable, mark.__eq__, known):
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
        known = [process.pid for process in found if process.is_running()]
    return sorted(process.pid for process in found), [process.pid for process in alive]


def _members(variable: str, wanted: Callable[[str], bool], roots: Collection[int]) -> list[Process]:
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
            if pid in roots or any(map(wanted, (facts["environ"] or {}).get(variable, "").split())):
                first[pid] = process
    members = [process for pid, process in first.items() if parents[pid] not in first]
    for process in members:
        members += children.pop(process.pid, ())
    return list(dict.fromkeys(members))
