"""The bus on Redis or Valkey, with another bus behind it for whatever Redis does not take.

A host has a channel, and a key of the same name that lasts only while it is hearing from Redis.
Redis may count a subscriber for minutes after the way to it is lost, so the key has the last word.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress

import redis
from redis.exceptions import NoPermissionError

from tenure import logs
from tenure.adapters.bus import deliver
from tenure.kernel.errors import CannotStart, TenureError
from tenure.ports.cluster import Bus

MESSAGE_MAX = 256 * 1024
"""Redis drops a subscriber that is 32 MB behind, so larger messages go the other way."""

_TIMEOUT_SECONDS = 1.0
_RECONNECT_SECONDS = 0.25
_WAITS_BEFORE_A_PING = 4
_HEARING_SECONDS = 3
_RIGHTS = "~tenure:host:* &tenure:host:* +ping +set +exists +publish +subscribe"


class RedisBus:
    def __init__(self, url: Callable[[], str], fallback: Bus) -> None:
        self._url, self._fallback = url, fallback
        self._closed = threading.Event()
        self._threads: list[threading.Thread] = []
        self._publisher: redis.Redis | None = None
        """Set while this host's own subscription is sound, so that no send waits for a dead one."""
        self._warned = False
        self._check()

    def listen(self, host: str, hear: Callable[[bytes], None]) -> None:
        self._fallback.listen(host, hear)
        thread = threading.Thread(
            target=self._listen, args=(host, hear), name="tenure-redis-bus", daemon=True
        )
        self._threads.append(thread)
        thread.start()

    def send(self, host: str, message: bytes) -> None:
        if (publisher := self._publisher) and len(message) <= MESSAGE_MAX:
            # An emptied Redis has no subscribers yet, and says so by counting none.
            with suppress(redis.RedisError), publisher.pipeline(transaction=False) as both:
                both.exists(_channel(host))
                both.publish(_channel(host), message)
                if all(both.execute()):
                    return
        self._fallback.send(host, message)

    def probe(self) -> None:
        """Uses every command that the bus does. A replica, or a user with no rights, can ping."""
        name = _channel("probe")
        with closing(self._client()) as client, closing(client.pubsub()) as subscription:
            client.ping()
            client.set(name, b"", ex=_HEARING_SECONDS)
            client.exists(name)
            client.publish(name, b"")
            subscription.subscribe(name)
            if not subscription.get_message(timeout=_TIMEOUT_SECONDS):
                raise redis.TimeoutError("Redis does not answer.")

    def close(self) -> None:
        self._closed.set()
        self._fallback.close()
        for thread in self._threads:
            thread.join(timeout=2 * _TIMEOUT_SECONDS)

    def _client(self) -> redis.Redis:
        """`from_url`, unlike the constructor, makes a client that never sends a command twice."""
        return redis.Redis.from_url(
            self._url(), socket_timeout=_TIMEOUT_SECONDS, socket_connect_timeout=_TIMEOUT_SECONDS
        )

    def _check(self) -> None:
        """A Redis that is down may come back. A wrong URL, password or ACL will not mend itself."""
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
        """Once for each outage."""
        if not self._warned:
            logs.warning("redis.down", reason=error)
        self._warned = True

    def _listen(self, host: str, hear: Callable[[bytes], None]) -> None:
        while not self._closed.is_set():
            try:
                self.probe()
                with closing(self._client()) as client:
                    self._receive(client, host, hear)
            except (redis.RedisError, TenureError, ValueError) as error:
                self._warn(error)
            self._publisher = None
            self._closed.wait(_RECONNECT_SECONDS)

    def _receive(self, client: redis.Redis, host: str, hear: Callable[[bytes], None]) -> None:
        with closing(client.pubsub()) as subscription:
            subscription.subscribe(_channel(host))
            quiet = 0  # In waits, not seconds, lest this host's own pause pass for Redis's.
            renew_at = 0.0
            while not self._closed.is_set():
                if message := subscription.get_message(timeout=_RECONNECT_SECONDS):
                    quiet = 0
                    if message["type"] == "message":
                        deliver(hear, message["data"])
                    if renew_at < time.monotonic():
                        client.set(_channel(host), b"", ex=_HEARING_SECONDS)
                        renew_at = time.monotonic() + _HEARING_SECONDS / 4
                    if not self._publisher:
                        logs.info("redis.up")
                        self._publisher, self._warned = client, False
                elif (quiet := quiet + 1) == _WAITS_BEFORE_A_PING:
                    subscription.ping()
                elif quiet > 3 * _WAITS_BEFORE_A_PING:
                    raise redis.TimeoutError("Redis does not answer.")


def _channel(host: str) -> str:
    return f"tenure:host:{host}"
