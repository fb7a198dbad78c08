"""Starts extension processes, and sees that none outlives its call or its host.

A host runs this module once, as a fork server. For each call it forks a *reaper*, which
starts the child and then waits for one of two things: the child exits, or the host's end of the
control socket closes, as it also does when the host is killed. Either way it then kills whatever
is left. On Linux the reaper adopts orphans, so it finds descendants that left the process group.

The host sends a JSON line (`argv`, `env`, `cwd`, `lease`, `sandbox`), and later a byte to ask for
SIGTERM. The reaper answers `{"pid"}` or `{"error"}`, and at the end `{"status", "clean"}`, with a
`breach` if it killed the child for its sandbox's sake, or an `error` if it could not make that.
"""

import contextlib
import json
import os
import select
import signal
import socket
from typing import Any, NoReturn

from tenure.extensions.sandbox.confinement import Unconfined, confinement_for, spare
from tenure.reaper import adopt_orphans, kill_all, reap

SWEEP_ROUNDS = 50
"""It is not a deadline, which a busy machine would use up."""
_NEVER_STARTED = "its sandbox could not be made, or lacks its program"


def main() -> None:
    requests = socket.socket(fileno=os.dup(0))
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
    adopts = adopt_orphans()
    exited, wake = socket.socketpair()
    wake.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wake.fileno())
    confinement, child = confinement_for(spec["sandbox"]), 0
    ending: dict[str, Any]
    with confinement.held:
        try:
            confinement.prepare()
            child = _spawn(spec, streams, confinement)
            group = confinement.release(child)
        except OSError as error:
            ending = {"error": str(error)}
        else:
            _report(control, pid=child)
            ending = _watch(child, group, control, exited, confinement)
        clean = kill_all(child, {}, range(SWEEP_ROUNDS)) and (adopts or not child)
        if leftover := confinement.tidy():
            ending.setdefault("breach", leftover)
    if clean:
        os.unlink(spec["lease"])
    os.close(lease)
    _report(control, **ending, clean=clean)


def _spawn(spec: dict[str, Any], streams: tuple[int, ...], confinement: Unconfined) -> int:
    """Returns once the child runs its program. Raises OSError if it cannot."""
    failure, failing = os.pipe()
    if (child := os.fork()) == 0:
        failing = spare(failing)
        try:
            _become(spec, streams, confinement)
        except Exception as error:
            os.write(failing, str(error).encode(errors="replace"))
        finally:
            os._exit(1)
    for descriptor in (failing, *streams):
        os.close(descriptor)
    with open(failure, "rb") as file:
        if problem := file.read():
            raise OSError(problem.decode())
    return child


def _become(spec: dict[str, Any], streams: tuple[int, ...], confinement: Unconfined) -> NoReturn:
    """The streams become descriptors 0, 1, 2 and so on; the child gets no others."""
    os.setsid()
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    for place, stream in enumerate([spare(stream) for stream in streams]):
        os.dup2(stream, place)
    confinement.become(spec["argv"], spec["env"], spec["cwd"])


def _watch(
    child: int, group: int, control: socket.socket, exited: socket.socket, confinement: Unconfined
) -> dict[str, Any]:
    """How the child ended. Its `status` is its exit code, or minus the signal that ended it."""
    statuses: dict[int, int | None] = {child: None}
    while True:
        readable, _, _ = select.select([control, exited], [], [], confinement.check_seconds)
        if exited in readable:
            exited.recv(4096)
            reap(statuses)
            if (ended := statuses[child]) is not None:
                status = confinement.exit_status(ended)
                return {"error": _NEVER_STARTED} if status is None else {"status": status}
        if control in readable:
            try:
                wants_sigterm = control.recv(1)
            except OSError:
                wants_sigterm = b""
            if not wants_sigterm:
                return {"status": -signal.SIGKILL}
            with contextlib.suppress(OSError):
                os.killpg(group, signal.SIGTERM)
        if breach := confinement.breach():
            return {"status": -signal.SIGKILL, "breach": breach}


def _report(control: socket.socket, **facts: object) -> None:
    with contextlib.suppress(OSError):
        control.sendall(json.dumps(facts).encode() + b"\n")
