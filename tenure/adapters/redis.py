"""The bus on Redis or Valkey, with another bus behind it for whatever Redis does not take.

A host has a channel, and a key of the same name that lasts only while its subscription works.
Redis may count a subscriber for minutes after losing it, so senders go by the key.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

import redis
from redis.exceptions import NoPermissionError

from tenure import logs
from tenure.adapters.bus import FastPathBus, keep_listening
from tenure.kernel.errors import CannotStart, TenureError
from tenure.ports.cluster import Bus

MESSAGE_MAX = 256 * 1024
"""Redis drops a subscriber that is 32 MB behind, so larger messages go the other way."""

_TIMEOUT_SECONDS = 1.0
_WAIT_SECONDS = 0.25
_WAITS_BEFORE_A_PING = 4
_PRESENCE_SECONDS = 3
_RIGHTS = "~tenure:host:* &tenure:host:* +ping +set +exists +publish +subscribe"


class RedisBus(FastPathBus):
    def __init__(self, url: Callable[[], str], fallback: Bus) -> None:
        super().__init__(fallback, self._publish, MESSAGE_MAX)
        self._url = url
        self._closed = threading.Event()
        self._threads: list[threading.Thread] = []
        self._publisher: redis.Redis | None = None
        """Set while this host's own subscription is sound, so that no send waits for a dead one."""
        self._warned = False
        self._check()

    def listen(self, host: str, on_message: Callable[[bytes], None]) -> None:
        super().listen(host, on_message)
        self._threads.append(keep_listening("redis", partial(self._listen, host), self._closed))

    def _publish(self, host: str, message: bytes) -> bool:
        if publisher := self._publisher:
            # An emptied Redis has no subscribers yet, and says so by counting none.
            with suppress(redis.RedisError), publisher.pipeline(transaction=False) as both:
                both.exists(_channel(host))
                both.publish(_channel(host), message)
                return all(both.execute())
        return False

    def probe(self) -> None:
        """Tries every command of the bus, as even a replica or a user with no rights can ping."""
        name = _channel("probe")
        with closing(self._client()) as client, closing(client.pubsub()) as subscription:
            client.ping()
            client.set(name, b"", ex=_PRESENCE_SECONDS)
            client.exists(name)
            client.publish(name, b"")
            subscription.subscribe(name)
            if not subscription.get_message(timeout=_TIMEOUT_SECONDS):
                raise redis.TimeoutError("Redis does not answer.")

    def close(self) -> None:
        self._closed.set()
        super().close()
        for thread in self._threads:
            thread.join(timeout=2 * _TIMEOUT_SECONDS)

    def _client(self) -> redis.Redis:
        """`from_url`, unlike the constructor, makes a client that never sends a command twice."""
        return redis.Redis.from_url(
            self._url(), socket_timeout=_TIMEOUT_SECONDS, socket_connect_timeout=_TIMEOUT_SECONDS
        )

    def _check(self) -> None:
        """Refuses a wrong URL, password or ACL. A Redis that is only down may come back."""
        try:
            self.probe()
        except (ValueError, TypeError):
            raise CannotStart(
                "The setting 'redis' is not a valid Redis URL.",
                "Write it as redis://:PASSWORD@HOST:PORT, with the password percent-encoded.",
            ) from None
        except redis.AuthenticationError:
            raise CannotStart(
                "Redis refuses the user or password in the setting 'redis'.", "Correct it."
            ) from None
        except NoPermissionError as error:
            raise CannotStart(
                f"Redis refuses the user in the setting 'redis': {str(error).rstrip('.')}.",
                f"Give it the rights `{_RIGHTS}` with ACL SETUSER.",
            ) from None
        except redis.RedisError as error:
            self._warn(error)

    def _warn(self, error: Exception) -> None:
        """Logs once for each outage."""
        if not self._warned:
            logs.warning("redis.down", reason=error)
        self._warned = True

    def _listen(self, host: str) -> None:
        try:
            self.probe()
            with closing(self._client()) as client:
                self._subscribe(client, host)
        except (redis.RedisError, TenureError, ValueError) as error:
            self._warn(error)
        self._publisher = None

    def _subscribe(self, client: redis.Redis, host: str) -> None:
        with closing(client.pubsub()) as subscription:
            subscription.subscribe(_channel(host))
            quiet = 0  # In waits, not seconds, lest this host's own pause pass for Redis's.
            renew_at = 0.0
            while not self._closed.is_set():
                if message := subscription.get_message(timeout=_WAIT_SECONDS):
                    quiet = 0
                    if message["type"] == "message":
                        self.receive([message["data"]])
                    if renew_at < time.monotonic():
                        client.set(_channel(host), b"", ex=_PRESENCE_SECONDS)
                        renew_at = time.monotonic() + _PRESENCE_SECONDS / 4
                    if not self._publisher:
                        logs.info("redis.up")
                        self._publisher, self._warned = client, False
                elif (quiet := quiet + 1) == _WAITS_BEFORE_A_PING:
                    subscription.ping()
                elif quiet > 3 * _WAITS_BEFORE_A_PING:
                    raise redis.TimeoutError("Redis does not answer.")


def _channel(host: str) -> str:
    return f"tenure:host:{host}"
