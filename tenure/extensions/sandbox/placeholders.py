"""Empty folders that stand where a sandbox must not make a file, since a mount needs a place.

Sandboxes share one under a lock, and the last to end removes it. Git does not see an empty folder.
"""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_MARK = stat.S_IFDIR | stat.S_ISVTX | stat.S_IRUSR | stat.S_IXUSR


@contextmanager
def occupied(path: str) -> Iterator[None]:
    """Sees that something is at `path` during the block, if the sandbox could put it there."""
    if (held := _hold(path)) is None:
        yield
        return
    try:
        yield
    finally:
        os.close(held)
        with suppress(OSError):
            last = os.open(path, os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                fcntl.flock(last, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if _is_placeholder(last, path):
                    os.rmdir(path)
            finally:
                os.close(last)


def _hold(path: str) -> int | None:
    while True:
        try:
            os.mkdir(path, stat.S_IMODE(_MARK))
        except FileExistsError:
            pass
        except OSError:
            folder = os.path.dirname(path)
            is_read_only = os.statvfs(folder).f_flag & os.ST_RDONLY
            could_change_mode = os.stat(folder).st_uid == os.getuid() and not is_read_only
            if could_change_mode or os.access(folder, os.W_OK):
                raise
            return None
        with suppress(FileNotFoundError):  # The last holder has just removed it.
            if os.lstat(path).st_mode & ~stat.S_ISGID != _MARK:
                return None
            held = os.open(path, os.O_DIRECTORY | os.O_NOFOLLOW)
            fcntl.flock(held, fcntl.LOCK_SH)
            if _is_placeholder(held, path):
                return held
            os.close(held)


def _is_placeholder(descriptor: int, path: str) -> bool:
    with suppress(FileNotFoundError):
        found = os.lstat(path)
        is_marked = found.st_mode & ~stat.S_ISGID == _MARK
        return is_marked and os.path.samestat(found, os.fstat(descriptor))
    return False
