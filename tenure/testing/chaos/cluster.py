"""Several hosts on a private PostgreSQL and Redis, which are broken too."""

from __future__ import annotations

import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack

from tenure.testing.chaos.arena import Arena
from tenure.testing.chaos.relay import Relay
from tenure.testing.chaos.servers import Postgres, Redis


class ClusterArena(Arena):
    """Each host reaches the database through a relay of its own."""

    servers: tuple[type[Postgres], type[Redis]] = Postgres, Redis

    def prepare(self, resources: ExitStack) -> None:
        self._postgres = resources.enter_context(self.servers[0]())
        self._redis = resources.enter_context(self.servers[1]())
        url = self._postgres.url
        self._relays = [resources.enter_context(Relay(url)) for _ in range(self._hosts)]
        self.settings |= {"store": url, "redis": self._redis.url}

    def faults(self) -> dict[Callable[[], object], float]:
        return {
            self.kill_process: 2,
            self.stop_process: 2,
            self.restart_postgres: 0.7,
            self.restart_redis_empty: 1.5,
            self.cut_off_from_postgres: 1.5,
            self.drop_commit_reply: 3,
        }

    def restart_postgres(self) -> None:
        """After a crash, or after a fast shutdown."""
        self._postgres.stop(self.random.choice([signal.SIGQUIT, signal.SIGINT]))
        time.sleep(self.random.choice([0, 0.5]))
        self._postgres.start()

    def restart_redis_empty(self) -> bool:
        if not self._redis.answers():
            return False
        self._redis.stop()
        self.later(self.random.choice([0, 2]), self._redis.start)
        return True

    def cut_off_from_postgres(self) -> None:
        """The server may or may not see the connections go, and the lease may or may not last."""
        relay = self.random.choice(self._relays)
        relay.go_silent()
        if self.random.random() < 0.5:
            relay.hang_up()
        self.later(self.random.choice([0.3, 0.3, 1.5 * self.settings["lease_ttl"]]), relay.heal)

    def drop_commit_reply(self) -> bool:
        return self.random.choice(self._relays).drop_a_commit_reply(within=1)

    def _launch(self, slot: int) -> subprocess.Popen[bytes]:
        self.settings["store"] = self._relays[slot].url
        try:
            return super()._launch(slot)
        finally:
            self.settings["store"] = self._postgres.url

    def _died(self, process: subprocess.Popen[bytes]) -> None:
        """A host that cannot reach the database at its start is right to exit."""
        if process.pid in self._pids("ready") or "PostgreSQL cannot" not in self._last_words():
            super()._died(process)
        elif process.stdin:
            process.stdin.close()
