"""Ids for piped lines that bring none.

A line is known by its number, its content and its run. A run's name is kept in the home until all
its lines are answered, filed under the first of them. So the same input takes up a run that was cut
off, while after one that finished it is new input, as a second "yes" in a conversation must be.
"""

from __future__ import annotations

import os
from pathlib import Path
from secrets import token_hex

from tenure.cli.filter_formats import Line
from tenure.kernel.identity import digest


class LineIds:
    def __init__(self, home: Path) -> None:
        self._folder = home.absolute() / "runs"
        self._file: Path | None = None
        self._run = ""

    def id_for(self, line: Line) -> str:
        fingerprint = digest([line.session, line.content])
        if self._file is None:
            self._file = self._folder / fingerprint
            self._run = (self._file.exists() and self._file.read_text()) or _begin(self._file)
        return f"{self._run}-{line.number}-{fingerprint[:8]}"

    def finish(self) -> None:
        if self._file:
            self._file.unlink(missing_ok=True)


def _begin(file: Path) -> str:
    """The name must outlast a power cut, as the inputs that bear it will."""
    name = token_hex(6)
    file.parent.mkdir(exist_ok=True)
    file.write_text(name)
    for path in (file, file.parent, file.parent.parent):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    return name
