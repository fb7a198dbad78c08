"""A chaos target that prints, each second, what its resident memory is made of. It needs glibc."""

import ctypes
import json
import os
import re
import threading
import time
from functools import partial

import apsw
import psutil
import pydantic_core

_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in _FIELDS.split()]


_mallinfo2 = ctypes.CDLL(None).mallinfo2
_mallinfo2.restype = _MallocInfo


def gauges():
    """Splits resident memory in three, of which a leak in Python or in C raises `other MB`.

    SQLite's page caches fill up to their fixed size as the file grows. What malloc keeps free
    rises with the peak of each thread's arena, and would hide a leak that filled it.
    """
    sqlite, free = apsw.memory_used(), _mallinfo2().fordblks
    other = psutil.Process().memory_info().rss - sqlite - free
    return {"SQLite MB": sqlite / 1e6, "free MB": free / 1e6, "other MB": other / 1e6}


def last_told(log, pid):
    """The latest gauges that a process has printed, if any."""
    told = re.findall(rf"memory of {pid}: (\{{.*?\}})", log)
    return json.loads(told[-1]) if told else None


def turn_off_string_caches():
    """Keeps the JSON parser's caches out of the gauges. Call it before Tenure is imported.

    Each holds 16,384 strings, which is over 5% of a host's blocks. On Python 3.11 a garbage
    collection can make two parses overlap, and the parser then starts another cache, up to 8.
    """
    pydantic_core.from_json = partial(pydantic_core.from_json, cache_strings=False)


def _tell():
    while True:
        line = f"memory of {os.getpid()}: {json.dumps(gauges())}\n"
        os.write(1, line.encode())  # In one write, since other processes share the log.
        time.sleep(1)


if __name__ == "__main__":
    turn_off_string_caches()
    from tenure.testing.chaos import target

    threading.Thread(target=_tell, daemon=True).start()
    target.main()
