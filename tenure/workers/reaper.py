"""A worker's parent, which sees that none of the worker's processes outlives it or its host.

This script starts the worker, and waits until that exits or the host lets go of its lifeline, as it
also does when it is killed. It then kills all that is left. On Linux it adopts orphans, so it finds
those that have left the worker's group too. It writes two lines to the lifeline: the worker's pid,
and, once it has seen every process end, the worker's exit status.
"""

import os
import select
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress

_PR_SET_CHILD_SUBREAPER = 36


def _supervise(lifeline: int, link: int, command: list[str]) -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    host, (woken, wake) = os.getppid(), os.pipe()
    os.set_inheritable(lifeline, False)
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    # A service manager signals every process, and the reaper must go last.
    for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    worker = os.posix_spawn(command[0], command, os.environ, setsid=True)
    os.close(link)
    _say(lifeline, worker)
    ended: dict[int, int] = {}
    # A fork of the host keeps the lifeline open, so a change of parent counts too.
    while _reap(worker, ended) and worker not in ended and os.getppid() == host:
        ready, _, _ = select.select([lifeline, woken], [], [], 1.0)
        if lifeline in ready:
            break
        if ready:
            os.read(woken, 4096)
    while _kill_group(worker) | _reap(worker, ended):
        for child in _children():
            with suppress(OSError):
                os.kill(child, signal.SIGKILL)
        time.sleep(0.002)
    _say(lifeline, os.waitstatus_to_exitcode(ended[worker]))


def _reap(worker: int, ended: dict[int, int]) -> bool:
    """Collects the children that have ended, and says whether any is left."""
    try:
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            if child[0] == worker:
                ended.setdefault(*child)
    except ChildProcessError:
        return False
    return True


def _children() -> Iterator[int]:
    """Only on Linux can it have others than the worker."""
    for pid in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                yield int(pid)


def _kill_group(group: int) -> bool:
    try:
        os.killpg(group, signal.SIGKILL)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def _say(lifeline: int, number: int) -> None:
    with suppress(OSError):
        os.write(lifeline, b"%d\n" % number)


if __name__ == "__main__":
    _supervise(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
