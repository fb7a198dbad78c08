"""A chaos test of gateways on a private Ray cluster, with faults in shards, nodes and head."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress

import psutil

from tenure.host.ray.gateway import PrivateCluster
from tenure.testing.chaos.harness import ChaosHarness
from tenure.testing.chaos.servers import Postgres

_WORK_SECONDS = 30.0
_REFUSED = re.compile(
    r"^(No Ray cluster answers|Ray at \S+ cannot be joined|Ray's driver has ended"
    r"|The required capability 'ray')",
    re.MULTILINE,
)


class RayHarness(ChaosHarness):
    """Adds the faults of a Ray cluster. Each node, the head among them, has one shard."""

    postgres = Postgres
    nodes = 3

    def prepare(self, resources: ExitStack) -> None:
        if "store" not in self.settings:
            self.settings["store"] = resources.enter_context(self.postgres()).url
        self._cluster = resources.enter_context(closing(PrivateCluster(cpus=1)))
        self._nodes_made = self._refusals_seen = 0
        self._start_cluster()
        self.settings |= {"backend": "ray", "ray_address": self._cluster.address}
        self.job |= {"callers": min(6, self.job["callers"]), "kills_a_second": 1}
        self.drain_timeout = 300.0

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
        return bool(self._on_random_shard(lambda shard: shard.kill()))

    def freeze_shard(self) -> bool:
        """Suspends a shard's process, half of the time for longer than its lease."""

        def thaw() -> None:
            with suppress(psutil.NoSuchProcess):
                assert frozen
                frozen.resume()

        if frozen := self._on_random_shard(lambda shard: shard.suspend()):
            self.later(self.random.choice([0.3, 1.5 * self.settings["lease_ttl"]]), thaw)
        return bool(frozen)

    def kill_node(self) -> None:
        """Kills a worker node, and starts a new one."""
        self._power_off(self.random.choice(list(self._cluster.nodes)[1:]))
        self._add_nodes(1)

    def kill_gateway(self) -> bool:
        return self.kill_process()

    def kill_head(self) -> None:
        """Kills the head and, a little later, the other nodes. Then all start afresh."""
        head, *others = self._cluster.nodes
        self._power_off(head)
        time.sleep(self.random.choice([0, 3]))
        for name in others:
            self._power_off(name)
        self._start_cluster()

    def _inject_fault(self) -> None:
        """Waits for a turn to begin first, since Ray takes seconds to replace a process."""
        turns, deadline = self._turns_begun(), time.monotonic() + _WORK_SECONDS
        while time.monotonic() < deadline and self._turns_begun() == turns:
            self._undo_until(time.monotonic())
            time.sleep(0.25)
        super()._inject_fault()

    def _turns_begun(self) -> int:
        return sum(note["saw"] == "turn" for note in self.recorder.all_notes())

    def _start_was_refused(self) -> bool:
        # The whole log, since a driver that loses its head buries the cause under a stack trace.
        refusals = _REFUSED.findall((self.folder / "hosts.log").read_text(errors="replace"))
        if is_new := len(refusals) > self._refusals_seen:
            self._refusals_seen += 1
        return is_new

    def _drain(self) -> None:
        deadline = time.monotonic() + self.drain_timeout
        self._undo_until(float("inf"))
        while time.monotonic() < deadline:
            self._restart_exited()
            if {process.pid for process in self.processes} <= self._pids("ready"):
                break
            time.sleep(0.25)
        super()._drain()

    def _start_cluster(self) -> None:
        self._cluster.start_head()
        self._add_nodes(self.nodes - 1)

    def _add_nodes(self, count: int) -> None:
        first, self._nodes_made = self._nodes_made, self._nodes_made + count
        self._cluster.add(*(f"node{number + 1}" for number in range(first, first + count)))

    def _power_off(self, node: str) -> None:
        for process in self._processes_of(node):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._cluster.kill(node)

    def _processes_of(self, node: str) -> list[psutil.Process]:
        return psutil.Process(self._cluster.nodes[node].pid).children(recursive=True)

    def _on_random_shard(self, act: Callable[[psutil.Process], None]) -> psutil.Process | None:
        pids = self._pids("shard")
        everyone = [each for node in self._cluster.nodes for each in self._processes_of(node)]
        with suppress(psutil.NoSuchProcess):
            if shards := [p for p in everyone if p.pid in pids and p.status() != "stopped"]:
                act(shard := self.random.choice(shards))
                return shard
        return None
