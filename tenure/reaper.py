"""A reaper is a parent that sees that none of its child's processes outlives the child or the host.

On Linux it adopts orphans, so it finds those that have left the child's group too. As a script,
this is a worker's reaper. It starts the worker, and waits until that exits or the host lets go of
its lifeline, as it also does when it is killed. It writes two lines to the lifeline: the worker's
pid, and, once it has seen every process end, the worker's exit status.

It imports only the standard library, so that a reaper starts at once and stays small.
"""

import os
import select
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count

_PR_SET_CHILD_SUBREAPER = 36
_PAUSE_SECONDS_MAX = 0.5


def adopt_orphans() -> bool:
    """Makes this process the parent of its orphaned descendants, and says whether it could."""
    if sys.platform != "linux":
        return False
    import ctypes

    return bool(ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0)


def reap(statuses: dict[int, int | None]) -> bool:
    """Collects the children that have ended, and says whether any is left.

    Each of those in `statuses` gets its exit code there, or minus the signal that ended it.
    """
    try:
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            if statuses.get(child[0], 0) is None:
                statuses[child[0]] = os.waitstatus_to_exitcode(child[1])
    except ChildProcessError:
        return False
    return True


def kill_all(leader: int, statuses: dict[int, int | None], rounds: Iterable[int]) -> bool:
    """Kills a child's group and all children, whose own then become ours. Says whether all went.

    A child keeps its pid until it is reaped, and a group its id until it is empty. After that
    either may be a stranger's, and is never signalled again. `leader` is 0 if there is no group.
    """
    for round in rounds:
        leader = leader if leader and _kill_group(leader) else 0
        if not reap(statuses) and not leader:
            return True
        for child in _children():
            with suppress(OSError):
                os.kill(child, signal.SIGKILL)
        time.sleep(min(0.002 * round, _PAUSE_SECONDS_MAX))
    return False


def _children() -> Iterator[int]:
    """Only on Linux can it have others than the one that it started."""
    for pid in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                yield int(pid)


def _kill_group(leader: int) -> bool:
    try:
        os.killpg(leader, signal.SIGKILL)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def _supervise_worker(lifeline: int, link: int, command: list[str]) -> None:
    adopt_orphans()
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
    statuses: dict[int, int | None] = {worker: None}
    # A fork of the host keeps the lifeline open, so a change of parent counts too.
    while reap(statuses) and statuses[worker] is None and os.getppid() == host:
        ready, _, _ = select.select([lifeline, woken], [], [], 1.0)
        if lifeline in ready:
            break
        if ready:
            os.read(woken, 4096)
    kill_all(worker, statuses, count())
    _say(lifeline, statuses[worker] or 0)


def _say(lifeline: int, number: int) -> None:
    with suppress(OSError):
        os.write(lifeline, b"%d\n" % number)


if __name__ == "__main__":
    _supervise_worker(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
