"""Frames between hosts, on a simulated host: each is taken, or else logged and dropped.

Commands are unpacked but not carried out, since the host that took the call has checked them.
"""

import json
from contextlib import contextmanager
from unittest.mock import patch

from tenure import logs
from tenure.adapters.bus import deliver
from tenure.cluster.channel import ReliableChannel
from tests.fuzz.mutation import lines
from tests.simulation.process import Process
from tests.simulation.world import World

_WORLDS = 12
_PEER, _KEY = "peer", ["default", "s0"]
_REFUSALS = ("bus.listener_failed", "cluster.unreadable")
_SELDOM_SENT = [
    ["call", 0, "tree", 10, "/sessions"],
    ["call", 0, "kill", "/timers", "1"],
    ["call", 0, "stack", _KEY],
    ["call", 0, "limits"],
    ["phase", _KEY, {"input_ids": ["a"], "name": "thinking", "progress": 0.5}],
    ["limit", "api", "ask", 1, _KEY, 0, False],
    ["limit", "api", "lend", 1, "child"],
    ["limit", "api", "hold", 0.5],
]


def seeds():
    """A frame for each kind of item that simulated hosts send each other."""

    def record(channel, host, item):
        send(channel, host, item)
        item = json.loads(channel.links[host].unacknowledged[-1])
        kind = item[4][0]["command"] if item[2:3] == ["asks"] else item[0]
        items.setdefault(item[2] if kind == "limit" else kind, item)

    items, send = {}, ReliableChannel.send
    with patch.object(ReliableChannel, "send", record):
        for seed in range(_WORLDS):
            World(seed, hosts=2).run()
    report = ["limit", "api", "report", 1, [[0, _KEY, 0, False, "waiting", []]], [[10, 1]], 0]
    for item in [*items.values(), *_SELDOM_SENT]:
        yield lines([[_PEER, 0, 0, 0, [report]], [_PEER, 0, 1, 1, [item]]])
    yield lines([[_PEER, 5, 5, 0, []], [_PEER, 0, 0, 0, None]])


@contextmanager
def fuzzing():
    yield _feed


def _feed(data):
    def logged(event, exc_info=None, **fields):
        if event not in _REFUSALS:
            timeline.errors.append(exc_info or event)

    def run(seconds):
        until = timeline.now + seconds
        while timeline.now < until and not timeline.errors and timeline.step():
            pass

    world = World(0, hosts=2)
    world.limits = world.limits._replace(limits={"api": {"concurrency": 1, "per_minute": 5}})
    world.chance = lambda of: False
    timeline, leases, host = world.timeline, world.database.leases, Process(world, "a")
    world.ears[_PEER] = world.outside, lambda frame: None
    with patch.multiple(logs, error=logged, warning=lambda event, **fields: None):
        try:
            host.loop.create_task(host.start())
            run(0.001)
            while not leases.members():
                timeline.step()
            leases.renew(_PEER, 60, leases.members()[0].info)
            run(0.1)
            host.system.ingress.call = lambda key, ask, done: done(None, None)
            host.loop.call_soon(deliver, world.ears[host.id][1], data.splitlines())
            run(1)
            for error in timeline.errors:
                raise error if isinstance(error, Exception) else AssertionError(error)
        finally:
            timeline.close()
