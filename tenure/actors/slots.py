"""Who may run now: at most `max_active` turns, shared fairly, and one suspect at a time."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable

from tenure.kernel.events import SessionKey


class Slots:
    """Tenants take turns, and within a tenant the session that has waited longest goes first."""

    def __init__(self, size: int, wake: Callable[[SessionKey], None]) -> None:
        self._size, self._wake = size, wake
        self._holders: set[SessionKey] = set()
        self._waiting: OrderedDict[str, OrderedDict[SessionKey, None]] = OrderedDict()
        self._suspects: OrderedDict[SessionKey, None] = OrderedDict()
        self.closed = False

    @property
    def active(self) -> int:
        return len(self._holders)

    @property
    def contended(self) -> bool:
        return bool(self._waiting)

    def backlog(self, tenant: str | None = None) -> int:
        if tenant is None:
            return sum(map(len, self._waiting.values()))
        return len(self._waiting.get(tenant, ()))

    def take(self, key: SessionKey, *, alone: bool) -> bool:
        """If this says no, the session is woken once it would say yes."""
        if self.closed:
            return False
        if alone:
            self._suspects[key] = None
            if next(iter(self._suspects)) != key:
                return False
        if key in self._holders:
            return True
        if len(self._holders) < self._size:
            self._holders.add(key)
            return True
        self._waiting.setdefault(key.tenant, OrderedDict())[key] = None
        return False

    def give_back(self, key: SessionKey) -> None:
        """Also gives up a place in line."""
        if key in self._holders:
            self._holders.remove(key)
            if self._waiting:
                self._grant()
        elif line := self._waiting.get(key.tenant):
            line.pop(key, None)
            if not line:
                del self._waiting[key.tenant]
        self.acquit(key)

    def acquit(self, key: SessionKey) -> None:
        """The session's turn is no longer under suspicion, so the next suspect may run."""
        if key in self._suspects:
            was_first = next(iter(self._suspects)) == key
            del self._suspects[key]
            if was_first and self._suspects:
                self._wake(next(iter(self._suspects)))

    def _grant(self) -> None:
        tenant, line = self._waiting.popitem(last=False)
        key, _ = line.popitem(last=False)
        if line:
            self._waiting[tenant] = line
        self._holders.add(key)
        self._wake(key)
