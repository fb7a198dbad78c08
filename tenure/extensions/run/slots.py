"""A home runs a limited number of calls at once, counted across all its processes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tenure.extensions.files import try_lock
from tenure.kernel.errors import RateLimited


@contextmanager
def slot(home: Path, slots: int) -> Iterator[None]:
    locks = (try_lock(home / "extensions" / "slots" / str(number)) for number in range(slots))
    if (lock := next((lock for lock in locks if lock is not None), None)) is None:
        raise RateLimited(
            f"All {slots} slots for extension calls are taken.",
            "Try again shortly, or raise `slots` under [limits] in policy.toml.",
        )
    try:
        yield
    finally:
        os.close(lock)
