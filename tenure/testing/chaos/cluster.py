"""A chaos test of several hosts on a private PostgreSQL and Redis, with faults in both."""

from __future__ import annotations

import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack

from tenure.testing.chaos.harness import ChaosHarness
from tenure.testing.chaos.proxy import FaultProxy
from tenure.testing.chaos.servers import Postgres, Redis


class ClusterHarness(ChaosHarness):
    """Adds faults of servers and networks. Each host reaches PostgreSQL by its own proxy."""

    servers: tuple[type[Postgres], type[Redis]] = Postgres, Redis

    def prepare(self, resources: ExitStack) -> None:
        self._postgres = self.servers[0]().__enter__()
        resources.callback(lambda: self._postgres.__exit__())
        self._redis = resources.enter_context(self.servers[1]())
        url = self._postgres.url
        self._proxies = [resources.enter_context(FaultProxy(url)) for _ in range(self._hosts)]
        self.settings |= {"store": url, "redis": self._redis.url}

    def faults(self) -> dict[Callable[[], object], float]:
        return self.worker_faults() | {
            self.kill_process: 2,
            self.stop_process: 2,
            self.restart_postgres: 0.7,
            self.restart_redis_empty: 1.5,
            self.cut_off_from_postgres: 1.5,
            self.drop_commit_reply: 3,
            self.lock_a_session: 1.5,
            self.fail_over_to_a_standby: 0.3,
        }

    def restart_postgres(self) -> None:
        """Restarts PostgreSQL, by a crash or by a fast shutdown, which ends as one if it drags."""
        if self.random.random() < 0.5:
            self._postgres.shut_down()
        self._postgres.stop()
        time.sleep(self.random.choice([0, 0.5]))
        self._postgres.start()

    def fail_over_to_a_standby(self) -> None:
        """Promotes a synchronous standby. Sometimes it is stopped first, so that commits wait."""
        with ExitStack() as on_failure:
            standby = on_failure.enter_context(self.servers[0](self._postgres))
            self._postgres.replicate_synchronously()
            on_failure.pop_all()
        primary, self._postgres = self._postgres, standby
        if away := self.random.random() < 0.5:
            standby.shut_down()
            standby.stop()
            time.sleep(0.5)
        primary.__exit__()
        if away:
            standby.start()
        standby.promote()
        self.settings["store"] = standby.url
        for proxy in self._proxies:
            proxy.redirect(standby.url)

    def lock_a_session(self) -> None:
        """Locks the row of the session written last, as another client's transaction might."""
        import psycopg

        client = psycopg.connect(self._postgres.url)
        self.later(self.random.choice([0.3, 2, 6]), client.close)
        table = self.random.choice(["heads", "sessions"])
        client.execute(
            f"SELECT FROM tenure.{table} AS locked JOIN tenure.sessions USING (tenant, session) "
            "ORDER BY sessions.updated_at DESC LIMIT 1 FOR UPDATE OF locked SKIP LOCKED"
        )

    def restart_redis_empty(self) -> bool:
        if not self._redis.is_up():
            return False
        self._redis.stop()
        self.later(self.random.choice([0, 2]), self._redis.start)
        return True

    def cut_off_from_postgres(self) -> None:
        """Partitions one host. The server may not notice, and the lease may or may not last."""
        proxy = self.random.choice(self._proxies)
        proxy.go_silent()
        if self.random.random() < 0.5:
            proxy.hang_up()
        self.later(self.random.choice([0.3, 0.3, 1.5 * self.settings["lease_ttl"]]), proxy.heal)

    def drop_commit_reply(self) -> bool:
        return self.random.choice(self._proxies).drop_a_commit_reply(within=1)

    def _launch(self, slot: int) -> subprocess.Popen[bytes]:
        self.settings["store"] = self._proxies[slot].url
        try:
            return super()._launch(slot)
        finally:
            self.settings["store"] = self._postgres.url

    def _start_was_refused(self) -> bool:
        return "PostgreSQL cannot" in self._log_tail()
