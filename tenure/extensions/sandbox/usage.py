"""Counts the processes below this one, and their memory.

Resource limits would not do: they hold for each process alone, and that on processes spares root.
"""

import os
from contextlib import suppress

_RESIDENT = (b"RssAnon:", b"RssShmem:", b"VmSwap:")


class Usage:
    def __init__(self) -> None:
        self._ours, self._others = {os.getpid()}, _pids()

    def measure(self) -> tuple[int, int]:
        """The number of descendants, and the MiB that they hold, apart from mapped files."""
        alive = _pids()
        self._ours &= alive
        self._others &= alive
        parents = {pid: _status(pid).get(b"PPid:") for pid in alive - self._ours - self._others}
        while born := [pid for pid, parent in parents.items() if parent in self._ours]:
            self._ours.update(born)
            parents = {pid: parents[pid] for pid in parents.keys() - self._ours}
        # One whose parent has just ended is adopted, and is looked at again.
        self._others |= {pid for pid, up in parents.items() if up == 0 or up in self._others}
        statuses = [_status(pid) for pid in self._ours - {os.getpid()}]
        return len(statuses), sum(each.get(key, 0) for each in statuses for key in _RESIDENT) >> 10


def _pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


def _status(pid: int) -> dict[bytes, int]:
    with suppress(OSError), open(f"/proc/{pid}/status", "rb") as file:
        lines = (line.split() for line in file if line.startswith((b"PPid:", *_RESIDENT)))
        return {words[0]: int(words[1]) for words in lines}
    return {}
