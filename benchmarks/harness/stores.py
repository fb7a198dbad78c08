"""Tenure's store without a runtime: to time it alone, or to fill it faster than turns could."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tenure.actors.wiring import Ports
from tenure.host.assembly import assemble
from tenure.host.settings import load_settings
from tenure.kernel.events import SessionKey
from tenure.kernel.model import ABOUT, INPUTS, ITEMS, TURNS
from tenure.ports.store import Append, Head

_SESSIONS_A_COMMIT = 5000


@contextlib.contextmanager
def open_ports(**settings: Any) -> Iterator[Ports]:
    with contextlib.ExitStack() as resources:
        yield assemble(load_settings(settings), resources)


def key_of(session_id: str) -> SessionKey:
    return SessionKey("default", session_id)


def copy_session(session_id: str, copies: int, **settings: Any) -> None:
    """Stores a stopped home's session, log and all, as "copy-0000000", "copy-0000001" and so on."""
    key = key_of(session_id)
    with open_ports(**settings) as ports:
        store = ports.store
        head = store.head(key)
        stored = (
            store.events(key, 0, head.last_seq),
            [row for table in (ABOUT, INPUTS, TURNS, ITEMS) for row in store.rows(key, table)],
            store.summary(key),
            store.checkpoint(key),
        )
        for first in range(0, copies, _SESSIONS_A_COMMIT):
            numbers = range(first, min(copies, first + _SESSIONS_A_COMMIT))
            keys = [key_of(f"copy-{number:07}") for number in numbers]
            assert all(store.append([Append(key, "copy", Head(), head, *stored) for key in keys]))
