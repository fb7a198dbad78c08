"""The outside world of a test's agent: a folder, which any process can see."""

import asyncio
import json
import time
from pathlib import Path

from tests.support.waiting import eventually


class World:
    """Books that an agent writes lines in, and gates that hold it until the test opens them."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def write(self, line, book="ledger"):
        with open(self.folder / f"{book}.book", "a") as file:
            file.write(json.dumps(line) + "\n")
        return line

    def lines(self, book="ledger"):
        path = self.folder / f"{book}.book"
        whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in whole_lines]

    def count(self, book):
        """Counts the calls with this name, from 1."""
        self.write(None, book)
        return len(self.lines(book))

    async def wait(self, gate="gate"):
        self.count(gate)
        while not self._is_open(gate):
            await asyncio.sleep(0.005)

    def block(self, gate="gate"):
        """`wait`, in a way that cannot be cancelled."""
        self.count(gate)
        while not self._is_open(gate):
            time.sleep(0.005)

    async def reached(self, gate="gate", times=1):
        await eventually(lambda: len(self.lines(gate)) >= times)

    def open(self, gate="gate"):
        (self.folder / f"{gate}.open").touch()

    def open_all(self):
        self.open("every gate")

    def _is_open(self, gate):
        return any((self.folder / f"{name}.open").exists() for name in (gate, "every gate"))
