"""A worker's link: its host takes each frame, or else ends the worker. Nothing else breaks."""

import socket
import threading
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from types import SimpleNamespace
from unittest.mock import patch

from pydantic_core import to_jsonable_python

from tenure import logs
from tenure.actors.turn_host import TurnHost
from tenure.actors.wiring import Limits
from tenure.kernel.errors import NotFound
from tenure.protocol import frames
from tenure.workers import wire
from tenure.workers.worker import Worker
from tests.fuzz.mutation import lines
from tests.simulation.world import World

_WORLDS = 20


def seeds():
    """Each kind of message that simulated turns send, and each of a worker's other frames."""

    def record(host, sender, messages, reply=None):
        params = {"attempt": sender, "messages": [*map(wire.pack_message, messages)]}
        sent.setdefault(type(messages[-1]), to_jsonable_python(params))
        send(host, sender, messages, reply)

    sent, send = {}, TurnHost.send
    with patch.object(TurnHost, "send", record):
        for seed in range(_WORLDS):
            World(seed).run()
    attempt = {"attempt": next(iter(sent.values()))["attempt"]}
    app = {"id": 1, "result": {"version": "1", "agents": ["a"], "memory": 1}}
    for params in sent.values():
        yield lines([app, [{"id": 1, "method": "attempt.send", "params": params}]])
    others = {
        "attempt.gone": attempt,
        "attempt.stuck": attempt | {"run": None},
        "worker.status": {"blocked": 0.2, "busy": True, "cpu": 0.1, "memory": 1},
        "worker.leave": {},
        "log": {"level": 0, "line": "A line."},
    }
    for method, params in others.items():
        yield lines([app, {"method": method, "params": params}])
    yield lines([{"id": 1, "error": frames.describe(NotFound("No app.", "Name one."))}])


@contextmanager
def fuzzing():
    yield _feed


def _feed(data):
    """Plays the scheduler until the worker has gone, with a tick after each batch."""

    def nothing(*args, **fields):
        pass

    def later(delay, fn, *args):
        timers.append((fn, args))
        return SimpleNamespace(cancel=timers.clear)

    def rethrow(failure):
        raise failure.exc_value

    work, timers, (ours, theirs) = SimpleQueue(), [], socket.socketpair()
    soon = lambda fn, *args: work.put((fn, args))  # noqa: E731
    pool = SimpleNamespace(
        **dict.fromkeys(["release", "on_tool_calls", "welcome", "review"], nothing),
        scheduler=SimpleNamespace(soon=soon, later=later, monotonic=float),
        limits=Limits(
            workers=1, worker_memory_max=1000, worker_block_timeout=30, reload_timeout=30
        ),
        host=SimpleNamespace(send=nothing),
        requests={},
        features_off=dict,
    )
    process = SimpleNamespace(
        **dict.fromkeys(["read_pid", "kill", "close"], nothing),
        connection=ours,
        pid=1,
        wait=lambda: (0, True),
    )
    with (
        ours,
        theirs,
        patch.multiple(logs, error=nothing, warning=nothing, relay=nothing),
        patch.object(threading, "excepthook", lambda failure: soon(rethrow, failure)),
    ):
        worker = Worker("1", pool, process, {})
        with suppress(OSError):
            theirs.sendall(data)
            theirs.shutdown(socket.SHUT_WR)
        while worker.status != "gone":
            due, timers[:] = [*timers, work.get()], []
            for fn, args in due:
                fn(*args)
            worker.detail()
