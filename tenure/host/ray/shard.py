"""What runs in a shard: an ordinary host, among which sessions are spread."""

from __future__ import annotations

import logging
import os
import pickle
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from tenure.actors.wiring import Observer, Ports
from tenure.adapters.ray.sources import Sources, import_from
from tenure.host.apps import App, open_app
from tenure.host.gc_tuning import tune_gc
from tenure.host.settings import Settings
from tenure.kernel.errors import CannotStart
from tenure.ports.cluster import Bus


class ShardPlan(NamedTuple):
    """All that a shard needs to start its host. The gateway pickles it."""

    code: bytes
    """The pickled app, and the function that makes its observer, if any."""
    path: list[str]
    sources: Sources
    settings: Settings
    takes_tool_calls: bool
    make_host: Callable[..., Any]
    """The class of the gateway's host, which a shard runs too."""

    @asynccontextmanager
    async def open(
        self, name: str, wrap_bus: Callable[[Bus], Bus]
    ) -> AsyncIterator[Callable[[float], None]]:
        def adapt(ports: Ports) -> Ports:
            assert ports.cluster
            bus = wrap_bus(ports.cluster.bus)
            return replace(ports, cluster=ports.cluster._replace(name=name, spread=True, bus=bus))

        def set_timeout(seconds: float) -> None:
            host.shutdown_timeout = seconds

        logging.getLogger("tenure").addHandler(logging.StreamHandler(sys.stderr))
        app, observer = self._load()
        tune_gc()
        observers = [Observer(on_failure=lambda cause: os._exit(1))]  # Ray starts it again.
        observers += [observer(self.settings)] if observer else []
        options = {"takes_tool_calls": self.takes_tool_calls, "observers": observers}
        async with (
            open_app(app) as agents,
            self.make_host(agents, self.settings, adapt, **options) as host,
        ):
            yield set_timeout

    def _load(self) -> tuple[App, Callable[[Settings], Observer] | None]:
        sys.path[:0] = map(os.path.abspath, self.path)
        import_from(self.sources)
        try:
            app, observer = pickle.loads(self.code)
        except Exception as error:
            raise CannotStart(
                f"The agent cannot be imported there: {type(error).__name__}: {error}.",
                "Only the gateway's current folder is sent along. Start in the folder of the "
                "agent's code, and install the packages that it needs on every node.",
            ) from error
        return app, observer
