"""A home runs a limited number of calls at once, counted across all its processes."""

from pathlib import Path
from typing import IO

from tenure.extensions.files import try_lock
from tenure.kernel.errors import RateLimited


def slot(home: Path, slots: int) -> IO[bytes]:
    """Takes a free slot, which is held until the file is closed."""
    for number in range(slots):
        if lock := try_lock(home / "extensions" / "slots" / str(number)):
            return lock
    raise RateLimited(
        f"All {slots} slots for extension calls are taken.",
        "Try again shortly, or raise `slots` under [limits] in policy.toml.",
    )
