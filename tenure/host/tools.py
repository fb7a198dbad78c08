"""Binds extensions to a host. One that has none never imports them."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Protocol

from tenure.adapters.secrets import reveal_secret, reveal_setting
from tenure.bridge import to_host_thread
from tenure.extensions import AGENT, POLICY, require_extra
from tenure.host.plugins import open_secrets
from tenure.host.settings import Settings
from tenure.kernel.errors import TenureError
from tenure.kernel.events import Payload, SessionKey
from tenure.kernel.views import Summary
from tenure.ports.store import AccessLog
from tenure.supervision.tree import SupervisionTree
from tenure.turn.turn import Turn

if TYPE_CHECKING:
    from tenure.extensions.dispatcher import Toolbox


class _Store(AccessLog, Protocol):
    """What tools need of the store."""

    def summary(self, key: SessionKey) -> Summary | None: ...


class Tools:
    """Opens the toolbox at its first use, and has the agent that takes tool calls from outside."""

    _tree: SupervisionTree

    def __init__(self, settings: Settings) -> None:
        self.agents = {AGENT: self._take_call}
        self._settings, self._home = settings, settings.home.absolute()
        self._resources = ExitStack()
        self._toolbox: Toolbox | None = None

    async def start(
        self,
        tree: SupervisionTree,
        *,
        sweep: bool,
        store: _Store,
        read_only: bool = False,
    ) -> None:
        """A bad policy stops the start, and the last run's orphans go before anything recovers."""
        self._tree, self._store, self._read_only = tree, store, read_only
        has_leases = any(self._home.glob("extensions/leases/*"))
        if sweep and (has_leases or (self._home / POLICY).exists()):
            await self.toolbox().sweep()
        if sweep and (self._home / "extensions" / "current").exists():
            from tenure.host.off_limits import note_app

            await to_host_thread(note_app, self._home)

    async def stop(self) -> None:
        if self._toolbox:
            with self._resources:
                await self._toolbox.close()

    def toolbox(self) -> Toolbox:
        if self._toolbox is None:
            from tenure.extensions.broker.grants import Grants
            from tenure.extensions.dispatcher import Toolbox
            from tenure.host.off_limits import HostsOwn

            secrets = open_secrets(self._settings, self._resources)
            own = HostsOwn(self._settings, partial(reveal_setting, secrets))
            reveal = partial(reveal_secret, secrets)
            store = self._store
            grants = Grants(store, self._home, read_only=self._read_only)
            self._toolbox = Toolbox(
                self._home, self._tree, grants, reveal, own.off_limits, store.summary
            )
        return self._toolbox

    async def check_policy(self) -> Payload:
        """The policy's patterns that match no installed command, or why it cannot be read."""

        def find() -> list[str]:
            from tenure.extensions.broker.unmatched import unmatched_rules

            return list(unmatched_rules(self._home))

        try:
            unmatched = await to_host_thread(find) if (self._home / POLICY).exists() else []
        except TenureError as error:
            problem = f"{error.message.removesuffix('.')}. {error.suggestion}"
            return {"unmatched_rules": [], "policy_error": problem}
        return {"unmatched_rules": unmatched, "policy_error": None}

    def probe(self, subject: str) -> bool:
        """Reads the policy and each extension's manifest, and runs none. False if there is none."""
        if not (self._home / "extensions").is_dir():
            return False
        require_extra()
        from tenure.extensions.tools import offered_tools

        context = self.toolbox().context
        offered_tools(context.profile, context.broker, subject)
        return True

    async def _take_call(self, turn: Turn) -> object:
        from tenure.extensions.callers.agent import take_call

        return await take_call(self.toolbox(), turn)
