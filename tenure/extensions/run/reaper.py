"""Starts extension processes, and sees that none outlives its call or its host.

A host runs this file once, as a fork server. For each call it forks a *reaper*, which
starts the child and then waits for one of two things: the child exits, or the host's end of the
control socket closes, as it also does when the host is killed. Either way it then kills whatever
is left. On Linux the reaper adopts orphans, so it finds descendants that left the process group.

The host sends a JSON line (`argv`, `env`, `cwd`, `lease`), and later a byte to ask for SIGTERM.
The reaper answers `{"pid"}` or `{"error"}`, and at the end `{"status", "clean"}`.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import select
import signal
import socket
import time

SWEEP_ROUNDS = 50
_PR_SET_CHILD_SUBREAPER = 36
_prctl = getattr(ctypes.CDLL(None), "prctl", None)


def main(requests: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the reapers
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # a service manager signals all; reapers go last
    while True:
        message, descriptors, _, _ = socket.recv_fds(requests, 1, 8)
        if not message:
            return
        with contextlib.suppress(OSError):  # with no fork, the host sees its socket close
            if os.fork() == 0:
                try:
                    requests.close()
                    _supervise(*descriptors)
                finally:
                    os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)


def _supervise(control_descriptor: int, lease: int, *streams: int) -> None:
    control = socket.socket(fileno=control_descriptor)
    for descriptor in (control_descriptor, lease):
        os.set_inheritable(descriptor, False)
    request = b""
    while not request.endswith(b"\n"):
        if not (chunk := control.recv(1 << 16)):
            return
        request += chunk
    spec = json.loads(request)
    adopts = _prctl is not None and _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    exited, wake = socket.socketpair()
    wake.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wake.fileno())
    try:
        os.chdir(spec["cwd"])
        child = _spawn(spec["argv"], spec["env"], streams)
    except (OSError, ValueError) as error:
        os.unlink(spec["lease"])
        _report(control, error=str(error))
        return
    _report(control, pid=child)
    status = _watch(child, control, exited)
    _signal_group(child, signal.SIGKILL)
    clean = _sweep() and adopts
    if clean:
        os.unlink(spec["lease"])
    os.close(lease)
    _report(control, status=status, clean=clean)


def _spawn(argv: list[str], env: dict[str, str], streams: tuple[int, ...]) -> int:
    """The streams become descriptors 0, 1, 2 and so on; the child gets no others."""
    copies = [fcntl.fcntl(stream, fcntl.F_DUPFD_CLOEXEC, 32) for stream in streams]
    for stream in streams:
        os.close(stream)
    try:
        return os.posix_spawn(
            argv[0],
            argv,
            env,
            file_actions=[(os.POSIX_SPAWN_DUP2, copy, n) for n, copy in enumerate(copies)],
            setsid=True,
            setsigdef=(signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGPIPE),
        )
    finally:
        for copy in copies:
            os.close(copy)


def _watch(child: int, control: socket.socket, exited: socket.socket) -> int:
    """The child's exit status, or minus the signal that ended it."""
    while True:
        readable, _, _ = select.select([control, exited], [], [])
        if exited in readable:
            exited.recv(4096)
            while pid_and_status := _reap():
                if pid_and_status[0] == child:
                    return os.waitstatus_to_exitcode(pid_and_status[1])
        if control in readable:
            try:
                wants_sigterm = control.recv(1)
            except OSError:
                wants_sigterm = b""
            if not wants_sigterm:
                return -signal.SIGKILL
            _signal_group(child, signal.SIGTERM)


def _reap() -> tuple[int, int] | None:
    pid, status = os.waitpid(-1, os.WNOHANG)
    return (pid, status) if pid else None


def _sweep() -> bool:
    """Kill children until there are none. Each one's own children then become ours."""
    for attempt in range(SWEEP_ROUNDS):  # not a deadline, which a busy machine would use up
        try:
            while _reap():
                pass
        except ChildProcessError:
            return True
        for pid in _children():
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.002 * attempt)
    return False


def _children() -> list[int]:
    found = []
    for name in os.listdir("/proc") if os.path.isdir("/proc") else ():
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{int(name)}/stat", "rb") as f:
            if int(f.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found


def _signal_group(leader: int, number: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(leader, number)


def _report(control: socket.socket, **facts: object) -> None:
    with contextlib.suppress(OSError):
        control.sendall(json.dumps(facts).encode() + b"\n")


if __name__ == "__main__":
    main(socket.socket(fileno=os.dup(0)))
