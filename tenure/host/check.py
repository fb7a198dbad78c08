"""Checks an app against the unfinished turns of a store or an export, before it is deployed."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from tenure.actors.registry import ignore
from tenure.actors.turn_host import history_for
from tenure.adapters.dispatcher import Dispatcher
from tenure.bridge import in_worker
from tenure.host.agent_names import BUILT_IN, aliases_for
from tenure.host.app_version import app_version_of
from tenure.host.apps import App, open_app
from tenure.host.assembly import pool
from tenure.host.settings import Settings
from tenure.host.storage.stores import Stores, open_stores, opened
from tenure.host.tools import Tools
from tenure.journal import loading
from tenure.journal.maintenance import copying, files
from tenure.journal.reading import Reader
from tenure.kernel.errors import TenureError
from tenure.kernel.events import SessionKey
from tenure.kernel.states import CLOSED
from tenure.kernel.transaction import Rules
from tenure.kernel.views import first_version
from tenure.ports.runtime import Done, Executor
from tenure.ports.store import FIRST_KEY, StoreDown
from tenure.supervision.tree import SupervisionTree
from tenure.turn.dry_run import DryRun, Verdict
from tenure.turn.port import Agents, AttemptId, ReadHistory

AT_ONCE = 32


@dataclass(frozen=True)
class TurnCheck:
    """Whether an app `fits` an unfinished turn, is a `misfit`, or that is `unknown`, and why."""

    tenant: str
    session_id: str
    turn: int
    app_version: str | None
    """The version that began the turn."""
    verdict: Verdict
    reason: str = ""

    def __str__(self) -> str:
        tenant = "" if self.tenant == "default" else f" of tenant {self.tenant!r}"
        version = f", begun by {self.app_version}" if self.app_version else ""
        return f"Session {self.session_id!r}{tenant}, turn {self.turn}{version}: {self.reason}"


async def check(app: str | App, settings: Settings, export: Path | None = None) -> list[TurnCheck]:
    """Replays each unfinished turn against the app. It runs no step or effect, and only reads."""
    with ExitStack() as resources:
        readers = pool("reader", 4, resources)
        stores = await in_worker(readers, partial(_open, settings, export, resources))
        scheduler, tools = resources.enter_context(closing(Dispatcher())), Tools(settings)
        await tools.start(
            SupervisionTree(scheduler, Random(), ignore, lambda _: None),
            sweep=False,
            store=stores.store,
            read_only=True,
        )
        async with open_app(app) as own:
            aliases = aliases_for(own, settings)
            agents = own | {old: own[new] for old, new in aliases.items()}
            dry_run = DryRun(
                Rules(tuple(agents), aliases=aliases),
                time.time(),
                agents=agents,
                threads=pool("agent", None, resources),
                randomness=Random(),
                now=scheduler.monotonic,
                cancel_timeout=settings.cancel_timeout,
                max_active=AT_ONCE,
                toolbox=tools.toolbox,
                app_version=settings.app_version or app_version_of(own),
            )
            try:
                return await _Check(dry_run, agents, stores, readers).every_turn()
            finally:
                await dry_run.close()
                await tools.stop()


def _open(settings: Settings, export: Path | None, resources: ExitStack) -> Stores:
    """The store to read. An export's unfinished sessions and grants go into a temporary one."""
    if export is None:
        return resources.enter_context(opened(settings, "read"))
    home = Path(resources.enter_context(TemporaryDirectory(prefix="tenure-")))
    stores = open_stores(Settings(home=home, plugins=("none",)), resources)
    needed = (
        item
        for item in files.read(export)
        if isinstance(item, bytes)
        or (isinstance(item, files.SessionCopy) and copying.fold(item).turn)
    )
    copying.copy_in(stores.store, stores.blobs, needed, lambda key, outcome: None)
    return stores


class _Check:
    def __init__(self, dry_run: DryRun, agents: Agents, stores: Stores, readers: Executor) -> None:
        self._dry_run, self._agents, self._readers = dry_run, agents, readers
        self._store, self._reader = stores.store, Reader(stores.store, stores.blobs)

    async def every_turn(self) -> list[TurnCheck]:
        async def work() -> None:
            for key in keys:
                if result := await self._one(key):
                    found.append(result)

        keys, found = (
            iter(await in_worker(self._readers, lambda: [*self._keys()])),
            list[TurnCheck](),
        )
        workers = [asyncio.create_task(work()) for _ in range(AT_ONCE)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.wait(workers)
        return sorted(found, key=lambda each: (each.tenant, each.session_id))

    def _keys(self) -> Iterator[SessionKey]:
        after = FIRST_KEY
        while page := self._store.at_work(after, loading.PAGE):
            yield from page
            after = page[-1]

    async def _one(self, key: SessionKey) -> TurnCheck | None:
        """None for a turn that has ended meanwhile, is being stopped, or is not the app's."""
        try:
            loaded = await in_worker(self._readers, partial(self._reader.load, key))
        except StoreDown:
            raise
        except TenureError as error:
            return TurnCheck(*key, 0, None, "unknown", error.message)
        session, turn = loaded.session, loaded.session.turn
        if loaded.damaged:
            return TurnCheck(*key, session.turns, None, "unknown", "Its log is damaged.")
        if not turn or turn.cancelling or session.state in CLOSED or session.agent in BUILT_IN:
            return None
        result = partial(TurnCheck, *key, turn.number, first_version(turn))
        if session.agent not in self._agents:
            way_out = f"If it is renamed, set renamed_agents={session.agent}=NEW."
            return result("misfit", f"The app has no agent {session.agent!r}. {way_out}")
        verdict, reason = await self._dry_run.check(session, self._read_history)
        if verdict == "unknown" and (misfit := await self._once_approved(key)):
            return result("misfit", misfit)
        return result(verdict, reason)

    async def _once_approved(self, key: SessionKey) -> str | None:
        """How the replay would differ after the approvals that it stops at, if it would."""
        session = (await in_worker(self._readers, partial(self._reader.load, key))).session
        if not session.turn or session.turn.cancelling or not self._dry_run.approve_all(session):
            return None
        verdict, reason = await self._dry_run.check(session, self._read_history)
        return f"Once it is approved: {reason}" if verdict == "misfit" else None

    def _read_history(self, sender: AttemptId, wanted: ReadHistory, reply: Done) -> None:
        self._readers.submit(partial(history_for, self._reader, sender, wanted), reply)
