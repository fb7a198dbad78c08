"""The same two programs, written for each system that is compared.

Each module has:

- `connect(server, **options)`, an async context manager that gives a `RunTurn`. The turn passes a
  number through three durable steps, and each adds one. With `input_ids`, where the system has
  that option, the caller gives each turn a random id that makes it safe to send twice.
- `async checkout(server, recovering, **options)`, which runs one turn around `charge`, or picks
  that turn up again after a crash, in the way that the system documents.

`server` is an address, or None for a SQLite file in the working directory. This package is part of
what the start-up benchmark times, so it imports next to nothing.
"""

import os
from collections.abc import Awaitable, Callable

RunTurn = Callable[[str, int], Awaitable[int]]
"""Takes a session's id and a number, and returns the turn's result."""

STEPS = ("first", "second", "third")
LEDGER = "ledger.txt"


def charge() -> str:
    """A side effect. The first time, its process is killed before it can return."""
    import signal

    first_time = not os.path.exists(LEDGER)
    with open(LEDGER, "a") as ledger:
        ledger.write("charged\n")
    if first_time:
        os.kill(os.getpid(), signal.SIGKILL)
    return "charged"
