"""What a worker's tools need of the store, which they reach through the host."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from tenure.kernel.events import Json, Payload, SessionKey
from tenure.kernel.views import Summary
from tenure.ports.runtime import Executor
from tenure.ports.store import Store
from tenure.workers.link import Link

_AS_TEXT = "latin-1"
"""It carries any bytes, so a damaged entry arrives as it is."""


class RemoteStore:
    """The access log and sessions' rows. A method blocks until the link's reader has the answer."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def log_access(self, seq: int, body: bytes) -> None:
        self._ask("access.log", {"seq": seq, "body": body.decode(_AS_TEXT)})

    def access_log(self, start: int) -> list[tuple[int, bytes]]:
        entries = self._ask("access.read", {"start": start})
        return [(seq, body.encode(_AS_TEXT)) for seq, body in entries]

    def summary(self, key: SessionKey) -> Summary | None:
        row = self._ask("session.summary", {"key": list(key)})
        return Summary(*row) if row else None

    def _ask(self, method: str, params: Payload) -> Json:
        def settle(value: Json, error: BaseException | None) -> None:
            return answer.set_exception(error) if error else answer.set_result(value)

        answer = Future[Json]()
        self._link.send(method, params, settle)
        self._link.flush()
        return answer.result()


def store_requests(store: Store, threads: Executor) -> dict[str, Callable[..., None]]:
    """The host's end: for each method, a function of a `Done` and the request's parameters."""

    def write(seq: int, body: str) -> None:
        store.log_access(seq, body.encode(_AS_TEXT))

    def read(start: int) -> Json:
        return [(seq, body.decode(_AS_TEXT)) for seq, body in store.access_log(start)]

    def summary(key: list[str]) -> Json:
        row = store.summary(SessionKey(*key))
        return row and list(row._replace(metadata=None))

    return {
        "session.summary": lambda done, **params: threads.submit(partial(summary, **params), done),
        "access.log": lambda done, **params: threads.submit(partial(write, **params), done),
        "access.read": lambda done, **params: threads.submit(partial(read, **params), done),
    }
