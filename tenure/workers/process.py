"""A worker's processes, as its host sees them: how they start, and when they count as gone."""

from __future__ import annotations

import os
import re
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import psutil

from tenure import logs, reaper, turn
from tenure.processes import ProcessGroup, identify

END_SECONDS = 5.0
"""How long `WorkerProcess.wait` may take."""
DUMP_SIGNAL = signal.SIGURG
"""Has a worker write its threads' stacks to its dump. A process that expects none ignores it."""

_REAPER_SECONDS = 1.0
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_TURN, _TENURE = (f"{folder}{os.sep}" for folder in Path(turn.__file__).parents[:2])
_STANDARD_LIBRARY = Path(os.__file__).parent


class _Exit(NamedTuple):
    status: int | None
    """The exit code, or minus the fatal signal, or None if the reaper was lost."""
    all_gone: bool


class WorkerProcess:
    """A worker under its reaper. `command` gets two descriptors appended: its link and its dump.

    All its processes have one mark, which is noted in `folder`. So they are found even if the
    reaper is lost or frozen, and by the next host if this one is killed.
    """

    def __init__(self, command: Sequence[str], folder: Path, name: str) -> None:
        self.pid = 0
        self._worker: psutil.Process | None = None
        self._group = ProcessGroup(folder, {"worker": name})
        self.connection, link = socket.socketpair()
        self._lifeline, lifeline = socket.socketpair()
        self._dump = TemporaryFile("a+b", buffering=0)  # noqa: SIM115 - `close` closes it
        with link, lifeline:
            shared = lifeline.fileno(), link.fileno()
            script = sys.executable, "-I", "-S", reaper.__file__
            self._reaper = subprocess.Popen(
                [
                    *script,
                    *map(str, shared),
                    *command,
                    str(link.fileno()),
                    str(self._dump.fileno()),
                ],
                stdin=subprocess.DEVNULL,
                pass_fds=[*shared, self._dump.fileno()],
                env=self._group.marked(),
                start_new_session=True,  # Ctrl-C is for the host, which then stops in good order.
            )
        self._group.add(self._reaper.pid)
        self._reports = self._lifeline.makefile("rb")

    def read_pid(self) -> None:
        """It blocks until the reaper has started the worker."""
        self.pid = self._report() or 0
        self._worker = identify(self.pid)

    def kill(self) -> None:
        """What the worker has written can still be read, and then its link ends."""
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RD)

    def ask_for_stacks(self) -> None:
        if self._worker and not self._dump.closed:
            os.ftruncate(self._dump.fileno(), 0)
            self._dump.seek(0)
            with suppress(psutil.Error):
                self._worker.send_signal(DUMP_SIGNAL)

    def stacks(self) -> list[str]:
        """The users' frames in the dump, outermost first, of each thread that a turn is on."""
        dump = b"" if self._dump.closed else os.pread(self._dump.fileno(), 1 << 20, 0)
        lines = []
        for thread in dump.decode(errors="replace").split("\n\n"):
            frames = dropwhile(lambda at: not at[0].startswith(_TURN), _FRAME.findall(thread)[::-1])
            own = [frame for frame in frames if not frame[0].startswith(_TENURE)]
            if any(Path(file).parent != _STANDARD_LIBRARY for file, _, _ in own):
                lines += [logs.redact('  File "{}", line {}, in {}'.format(*at)) for at in own]
        return lines

    def close(self) -> None:
        self._dump.close()

    def wait(self) -> _Exit:
        """Once the link has ended, blocks until all the processes are gone, or will not go."""
        self._lifeline.settimeout(_REAPER_SECONDS)
        with self._lifeline, self._reports:
            status = self._report()
        survivors = self._group.end()[1] if status is None else []
        self._group.release()
        with suppress(subprocess.TimeoutExpired):
            self._reaper.wait(_REAPER_SECONDS)
        return _Exit(status, all_gone=not survivors)

    def _report(self) -> int | None:
        try:
            return int(self._reports.readline())
        except (OSError, ValueError):
            return None
