"""Runs an extension's command as recorded calls of a turn, whoever the caller is:

    step      prepare: bind a release, check the input, pin the files, build the environment
    approval  consent, if the policy asks for it
    step or   run it: the effect's intent holds the budget, the broker admits, the child sends
    effect

So replay, recovery, cancelling, draining and budgets are the runtime's own.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tenure.bridge import to_host_thread
from tenure.extensions import require_extra
from tenure.extensions.broker.admission import Broker
from tenure.extensions.broker.grants import Grants
from tenure.extensions.calls import Plan, ToolCall, ToolContext
from tenure.extensions.guard import guarded_effect
from tenure.extensions.profile import ExtensionProfile
from tenure.extensions.run import leases
from tenure.extensions.run.caller import ToolCaller
from tenure.extensions.run.environments import Environments
from tenure.extensions.run.process import Spawner
from tenure.extensions.sandbox.sandboxes import OffLimits, Sandboxes
from tenure.extensions.scope import NotSent, ToolScope
from tenure.extensions.server_settings import header_parts
from tenure.extensions.servers import editors, results
from tenure.extensions.servers.pool import ServerPool
from tenure.extensions.tools import Tool, offered_tools
from tenure.kernel.errors import TenureError, Uncertain
from tenure.kernel.events import SessionKey, ToolPlanned
from tenure.kernel.views import Summary
from tenure.ports.secrets import RevealSecret
from tenure.supervision.tree import SupervisionTree
from tenure.turn.calls.effects import Done, Effect
from tenure.turn.frames import action_id
from tenure.turn.tools import Action
from tenure.turn.turn import Turn


class Toolbox:
    """A host's extensions, behind `turn.tool`, `turn.tools` and `turn.effect(action=)`."""

    def __init__(
        self,
        home: Path,
        tree: SupervisionTree,
        grants: Grants,
        reveal: RevealSecret,
        off_limits: Callable[[], OffLimits],
        summary: Callable[[SessionKey], Summary | None],
    ) -> None:
        root = home / "extensions"
        profile = ExtensionProfile(root)
        spawner = Spawner(root / "leases", Sandboxes(home, self._off_limits))
        broker, environments = Broker(home, grants, reveal), Environments(profile, spawner)
        servers = ServerPool(profile, broker, spawner, tree, summary)
        self.context = ToolContext(home, tree, profile, broker, spawner, environments, servers)
        self._hosts_own, self._has_extra = off_limits, False

    def offered_to(self, turn: Turn) -> list[Tool]:
        context = self.context
        given = editors.given_to(context.home, turn.tenant, turn.session_id)
        return offered_tools(context.profile, context.broker, ToolScope(turn).subject, given)

    async def call(
        self,
        turn: Turn,
        name: str,
        arguments: Any,
        *,
        key: object = None,
        timeout: float | None = None,
        whole: bool = False,
        caller: ToolCaller | None = None,
    ) -> Any:
        if not self._has_extra:
            require_extra()
            self._has_extra = True
        scope = ToolScope(turn)
        if caller is None:
            caller = ToolCaller(scope.subject)
            caller.timeout = timeout
        call = ToolCall(self.context, scope, caller)
        identity = None if key is None else [name, key]
        plan = await turn.step("prepare", call.prepare, name, arguments, key=identity)
        # A cancel passes through with the pin in place: the turn may be parked, or in doubt.
        try:
            request = await scope.consent(
                self.context.broker, plan.request, plan.consent, caller.can_wait_for_consent
            )
            plan = replace(plan, request=request)
            value = await _run(scope, call, plan, key, caller.waits_in_doubt)
        except Exception:
            call.unpin(plan)
            raise
        call.unpin(plan)
        if whole:
            return results.whole(value, is_mcp=plan.is_mcp)
        return results.plain(value) if plan.is_mcp else value

    async def guard(self, turn: Turn, effect: Effect, action: Action) -> Any:
        """Runs an agent's own effect through the same consent and admission as a command."""
        return await guarded_effect(ToolScope(turn), self.context.broker, effect, action)

    def _off_limits(self) -> OffLimits:
        """The host's own, and the files from which the broker reads secrets."""
        policy, profile, own = (
            self.context.broker.policy.current(),
            self.context.profile,
            self._hosts_own(),
        )
        references = [each.secret for each in policy.resources.values()]
        references.append(policy.service.token if policy.service else None)
        for extension in profile.current().extensions.values():
            with suppress(TenureError):
                server = profile.manifest(extension.digest).server
                references += server.secrets.values()
                references += (header_parts(value)[1] for value in server.headers.values())
        files = (each[len("file:") :] for each in references if each and each.startswith("file:"))
        return own._replace(hidden=[*own.hidden, *map(os.path.expanduser, files)])

    async def sweep(self) -> None:
        await to_host_thread(leases.sweep, self.context.profile.root / "leases")

    async def close(self) -> None:
        await self.context.servers.close()
        await self.context.environments.close()
        await self.context.spawner.close()


async def _run(
    scope: ToolScope, call: ToolCall, plan: Plan, key: object, waits_in_doubt: bool
) -> Any:
    name, payload = plan.request.command, plan.request.payload

    async def read(_: object) -> Any:
        ending = await call.perform(plan, None)
        if ending.error:
            raise ending.error
        return ending.value

    async def act(_: object) -> Any:
        if plan.has_reconcile:  # so that `tenure ext reconcile` can do it after the turn has ended
            await scope.record(ToolPlanned.TYPE, {"action_id": action_id(), "plan": asdict(plan)})
        ending = await call.perform(plan, action_id())
        if ending.error is None:
            return ending.value
        if ending.certainty == "not_done":
            raise NotSent(ending.error)
        # An idempotent effect that raised `Uncertain` would be run again, and no command is.
        if ending.certainty == "cut_off" and plan.kind == "effect":
            raise Uncertain(ending.error.message)
        raise ending.error

    async def reconcile(id: str) -> Done | None:
        found = None
        try:
            found = await call.reconcile(plan, id) if plan.has_reconcile else None
            return found
        finally:
            if found is None and not waits_in_doubt:  # It stays pending after the turn ends.
                scope.give_up(f"It is not known whether {name} took place.")

    if plan.kind == "read":
        return await scope.turn.step(name, read, payload, key=key)
    resolver = reconcile if plan.has_reconcile or not waits_in_doubt else None
    is_idempotent, cost = plan.kind == "idempotent", plan.request.spend
    effect = Effect(
        name, act, (payload,), key, is_idempotent, resolver, None, cost, by_arguments=True
    )
    return await scope.effect(effect)
