"""The actor that prunes by the `retention` setting. Any number of hosts may do so at once."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

from tenure import logs
from tenure.actors.wiring import Ports
from tenure.journal.maintenance.pruning import Pruner
from tenure.kernel.errors import TenureError
from tenure.kernel.events import SessionKey
from tenure.ports.store import FIRST_KEY, StoreDown
from tenure.supervision.actor import Actor

PAGE = 64
_SWEEPS_PER_PERIOD = 20
_SHORTEST_PAUSE, _FIRST_PAUSE_MAX, _LONGEST_PAUSE = 1.0, 60.0, 24 * 3600.0


class Retention(Actor):
    """Sweeps all sessions a page at a time, twenty times in each retention period."""

    def __init__(self, ports: Ports, seconds: float, archives: Path | None) -> None:
        super().__init__(ports.scheduler)
        assert ports.maintenance
        self._ports, self._seconds = ports, seconds
        self._pruner = Pruner(ports.store, ports.blobs, ports.maintenance, archives)
        self._pause = min(max(seconds / _SWEEPS_PER_PERIOD, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        self._pruned = 0

    def on_start(self) -> None:
        self._sweep_in(min(self._pause, _FIRST_PAUSE_MAX), FIRST_KEY)

    def detail(self) -> dict[str, Any]:
        return {"events_pruned": self._pruned}

    def _sweep_in(self, seconds: float, after: SessionKey) -> None:
        work, then = partial(self._prune_page, after), partial(self._page_done, after)
        self.after(seconds, partial(self.offload, self._ports.threads, work, then))

    def _prune_page(self, after: SessionKey) -> SessionKey | None:
        keys = self._ports.store.keys(after, PAGE)
        for key in keys:
            if not self.alive:
                break
            try:
                self._pruned += self._pruner.prune(key, self._ports.clock.now() - self._seconds)
            except StoreDown:
                raise
            except TenureError as error:
                logs.warning("retention.skipped", session=key.id, reason=error.message)
        return keys[-1] if keys else None

    def _page_done(
        self, after: SessionKey, last: SessionKey | None, error: Exception | None
    ) -> None:
        if error:
            logs.warning("retention.failed", reason=error)
            self._sweep_in(min(self._pause, _FIRST_PAUSE_MAX), after)
        else:
            self._sweep_in(0 if last else self._pause, last or FIRST_KEY)
