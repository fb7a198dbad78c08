"""Makes input ids for piped lines that have none, so that a cut-off run can be resumed.

A line is known by its number, its content and its run. A run's name is kept in the home until all
its lines are answered, filed under the first of them. So the same input takes up a run that was cut
off, while after one that finished it is new input, as a second "yes" in a conversation must be.

The file also lists the run's lines. Input that begins as they do and then differs may be an edit,
whose lines must not run again, or another file, whose lines must. Tenure refuses to guess which.
"""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from secrets import token_hex
from typing import BinaryIO

from tenure import disk
from tenure.cli.run.formats import InputLine
from tenure.kernel.errors import Conflict
from tenure.kernel.identity import digest

_DIGITS = 12


class LineIds:
    """Gives the ids for one run, and keeps that run's file under `runs/` in the home."""

    def __init__(self, home: Path) -> None:
        self._folder = home.absolute() / "runs"
        self._file: BinaryIO | None = None
        self._run = ""
        self._expected = b""
        """The next line of the run that is being taken up, as its file lists it."""

    @property
    def in_use(self) -> bool:
        return self._file is not None

    def id_for(self, line: InputLine) -> str:
        fingerprint = digest([line.session, line.content])
        file = self._file or self._open(self._folder / fingerprint)
        entry = f"{line.number:0{_DIGITS}} {fingerprint}\n".encode()
        if not self._expected:
            file.write(entry)
            file.flush()
        elif entry == self._expected:
            self._expected = _next_entry(file)
        elif entry[:_DIGITS] >= self._expected[:_DIGITS]:  # An earlier one was bad, and is fixed.
            raise _other_input(file, f"differs from it by line {line.number}")
        return f"{self._run}-{line.number}-{fingerprint[:8]}"

    def end_of_input(self) -> None:
        if self._file and self._expected:
            raise _other_input(self._file, "ends before it")

    def finish(self) -> None:
        if self._file:
            self._file.close()
            Path(self._file.name).unlink(missing_ok=True)

    def _open(self, path: Path) -> BinaryIO:
        if not (path.exists() and path.stat().st_size):
            _begin(path)
        file = self._file = path.open("r+b")
        self._run = file.readline().decode().strip()
        self._expected = _next_entry(file)
        return file


def _next_entry(file: BinaryIO) -> bytes:
    """The next listed line, or nothing at the end. It truncates what a crash left half written."""
    entry = file.readline()
    if entry.endswith(b"\n"):
        return entry
    file.truncate(file.seek(-len(entry), os.SEEK_CUR))
    return b""


def _other_input(file: BinaryIO, how: str) -> Conflict:
    return Conflict(
        f"This input begins as a run that did not finish, but {how}. "
        "It is not known which of its lines are new.",
        "Give that run its own input again first, or give these lines an input_id each. "
        f"To forget that run, so that every line is new: rm {shlex.quote(file.name)}",
    )


def _begin(file: Path) -> None:
    """Creates a run's file durably, as its name is in the ids of inputs that will be durable."""
    file.parent.mkdir(exist_ok=True)
    file.write_text(f"{token_hex(6)}\n")
    for path in (file, file.parent, file.parent.parent):
        disk.flush(path)
