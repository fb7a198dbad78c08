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
        self._postgres = self.servers[0]().__enter__()
        resources.callback(lambda: self._postgres.__exit__())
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
            self.lock_a_session: 1.5,
            self.fail_over_to_a_standby: 0.3,
        }

    def restart_postgres(self) -> None:
        """After a crash, or after a fast shutdown."""
        self._postgres.stop(self.random.choice([signal.SIGQUIT, signal.SIGINT]))
        time.sleep(self.random.choice([0, 0.5]))
        self._postgres.start()

    def fail_over_to_a_standby(self) -> None:
        """To a synchronous one. Sometimes it has gone first, so that commits are waiting for it."""
        with ExitStack() as on_failure:
            standby = on_failure.enter_context(self.servers[0](self._postgres))
            self._postgres.replicate_synchronously()
            on_failure.pop_all()
        primary, self._postgres = self._postgres, standby
        if away := self.random.random() < 0.5:
            standby.stop(signal.SIGINT)
            time.sleep(0.5)
        primary.__exit__()
        if away:
            standby.start()
        standby.promote()
        self.settings["store"] = standby.url
        for relay in self._relays:
            relay.lead_to(standby.url)

    def lock_a_session(self) -> None:
        """As another client's open transaction does, to the session that was written last."""
        import psycopg

        client = psycopg.connect(self._postgres.url)
        self.later(self.random.choice([0.3, 2, 6]), client.close)
        table = self.random.choice(["heads", "sessions"])
        client.execute(
            f"SELECT FROM tenure.{table} AS locked JOIN tenure.sessions USING (tenant, session) "
            "ORDER BY sessions.updated_at DESC LIMIT 1 FOR UPDATE OF locked SKIP LOCKED"
        )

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
