"""The store's access log for a worker's tools, which reach it through the host."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from tenure.kernel.events import Json, Payload
from tenure.ports.runtime import Executor
from tenure.ports.store import AccessLog
from tenure.workers.link import Link

_AS_TEXT = "latin-1"
"""It carries any bytes, so a damaged entry arrives as it is."""


class RemoteAccessLog:
    """The `AccessLog` in a worker. Its methods block until the link's reader has the answer."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def log_access(self, seq: int, body: bytes) -> None:
        self._ask("access.log", {"seq": seq, "body": body.decode(_AS_TEXT)})

    def access_log(self, start: int) -> list[tuple[int, bytes]]:
        entries = self._ask("access.read", {"start": start})
        return [(seq, body.encode(_AS_TEXT)) for seq, body in entries]

    def _ask(self, method: str, params: Payload) -> Json:
        def settle(value: Json, error: BaseException | None) -> None:
            return answer.set_exception(error) if error else answer.set_result(value)

        answer = Future[Json]()
        self._link.send(method, params, settle)
        self._link.flush()
        return answer.result()


def access_requests(log: AccessLog, threads: Executor) -> dict[str, Callable[..., None]]:
    """The host's end: for each method, a function of a `Done` and the request's parameters."""

    def write(seq: int, body: str) -> None:
        log.log_access(seq, body.encode(_AS_TEXT))

    def read(start: int) -> Json:
        return [(seq, body.decode(_AS_TEXT)) for seq, body in log.access_log(start)]

    return {
        "access.log": lambda done, **params: threads.submit(partial(write, **params), done),
        "access.read": lambda done, **params: threads.submit(partial(read, **params), done),
    }
