"""Gateways on a private Ray cluster, whose shards, nodes and head are broken too."""

from __future__ import annotations

import re
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress

import psutil

from tenure.host.ray.gateway import PrivateCluster
from tenure.testing.chaos.arena import Arena
from tenure.testing.chaos.servers import Postgres

_WORK_SECONDS = 30.0
_REFUSED = re.compile(
    r"^(No Ray cluster answers|Ray at \S+ cannot be joined|Ray's driver has ended"
    r"|The required capability 'ray')",
    re.MULTILINE,
)


class RayArena(Arena):
    """Each node, the head among them, has one shard."""

    postgres = Postgres
    nodes = 3

    def prepare(self, resources: ExitStack) -> None:
        if "store" not in self.settings:
            self.settings["store"] = resources.enter_context(self.postgres()).url
        self._cluster = resources.enter_context(closing(PrivateCluster(cpus=1)))
        self._nodes_made = self._excused = 0
        self._start_cluster()
        self.settings |= {"backend": "ray", "ray_address": self._cluster.address}
        self.job |= {"callers": min(6, self.job["callers"]), "kills_a_second": 1}
        self.patience = 300.0

    def environment(self) -> Mapping[str, str]:
        return self._cluster.environment()

    def faults(self) -> dict[Callable[[], object], float]:
        return {
            self.kill_shard: 4,
            self.freeze_shard: 4,
            self.kill_node: 1.5,
            self.kill_gateway: 1.5,
            self.kill_head: 0.7,
        }

    def kill_shard(self) -> bool:
        return bool(self._to_a_shard(lambda shard: shard.kill()))

    def freeze_shard(self) -> bool:
        """Half of the time, for longer than its lease."""

        def thaw() -> None:
            with suppress(psutil.NoSuchProcess):
                assert frozen
                frozen.resume()

        if frozen := self._to_a_shard(lambda shard: shard.suspend()):
            self.later(self.random.choice([0.3, 1.5 * self.settings["lease_ttl"]]), thaw)
        return bool(frozen)

    def kill_node(self) -> None:
        """A new one takes its place."""
        self._pull_plug(self.random.choice(list(self._cluster.nodes)[1:]))
        self._add_nodes(1)

    def kill_gateway(self) -> bool:
        return self.kill_process()

    def kill_head(self) -> None:
        """The other nodes are without one for a while, and then all start afresh."""
        head, *others = self._cluster.nodes
        self._pull_plug(head)
        time.sleep(self.random.choice([0, 3]))
        for name in others:
            self._pull_plug(name)
        self._start_cluster()

    def _make_a_fault(self) -> None:
        """Ray takes seconds to start a process. A fault must find work going on, not a ruin."""
        turns, give_up = self._turns_begun(), time.monotonic() + _WORK_SECONDS
        while time.monotonic() < give_up and self._turns_begun() == turns:
            self._undo_until(time.monotonic())
            time.sleep(0.25)
        super()._make_a_fault()

    def _turns_begun(self) -> int:
        return sum(note["saw"] == "turn" for note in self.witness.everything())

    def _died(self, process: subprocess.Popen[bytes]) -> None:
        """A gateway that finds the cluster broken at its start is right to exit."""
        # The whole log, since a driver that loses its head drowns the last words in a stack trace.
        refusals = _REFUSED.findall((self.folder / "hosts.log").read_text(errors="replace"))
        if process.pid in self._pids("ready") or len(refusals) <= self._excused:
            super()._died(process)
        elif process.stdin:
            self._excused += 1
            process.stdin.close()

    def _rest(self) -> None:
        give_up = time.monotonic() + self.patience
        self._undo_until(float("inf"))
        while time.monotonic() < give_up:
            self._replace_the_dead()
            if {process.pid for process in self.processes} <= self._pids("ready"):
                break
            time.sleep(0.25)
        super()._rest()

    def _start_cluster(self) -> None:
        self._cluster.start_head()
        self._add_nodes(self.nodes - 1)

    def _add_nodes(self, count: int) -> None:
        first, self._nodes_made = self._nodes_made, self._nodes_made + count
        self._cluster.add(*(f"node{number + 1}" for number in range(first, first + count)))

    def _pull_plug(self, node: str) -> None:
        for process in self._processes_of(node):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._cluster.kill(node)

    def _processes_of(self, node: str) -> list[psutil.Process]:
        return psutil.Process(self._cluster.nodes[node].pid).children(recursive=True)

    def _to_a_shard(self, act: Callable[[psutil.Process], None]) -> psutil.Process | None:
        pids = self._pids("shard")
        everyone = [each for node in self._cluster.nodes for each in self._processes_of(node)]
        with suppress(psutil.NoSuchProcess):
            if shards := [p for p in everyone if p.pid in pids and p.status() != "stopped"]:
                act(shard := self.random.choice(shards))
                return shard
        return None
