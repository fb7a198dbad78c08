"""Puts an agent's own effect through the broker's consent and admission."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any

from tenure.extensions.action import admitted
from tenure.extensions.broker.admission import Broker
from tenure.extensions.broker.rules import Request
from tenure.extensions.scope import NotSent, ToolScope
from tenure.kernel.errors import Conflict, TenureError
from tenure.kernel.identity import digest
from tenure.turn.calls.effects import Effect
from tenure.turn.frames import action_id
from tenure.turn.jobs import is_async
from tenure.turn.replay.identity import arguments_of, identified_by
from tenure.turn.tools import Action

_Check = Callable[[], Awaitable[None]]


async def guarded_effect(scope: ToolScope, broker: Broker, effect: Effect, action: Action) -> Any:
    payload = arguments_of(effect.fn, effect.args)
    command, spend, requires = f"effect:{effect.name}", effect.cost or {}, [*action.requires]
    asked = Request(scope.subject, command, "run", action.resource, None, payload, spend, requires)

    async def prepare() -> tuple[Request, float | None]:
        permit = await broker.prepare(asked, scope.audit)
        return permit.prepared(asked), permit.consent

    identity = [
        command,
        identified_by(effect.fn, effect.args, None) if effect.key is None else effect.key,
    ]
    prepared, seconds = await scope.turn.step("prepare", prepare, key=identity)
    request = await scope.consent(broker, prepared, seconds)

    async def admit(request: Request, id: str, precondition: Any = None) -> _Check:
        access, confirm = await broker.admit(
            request,
            scope.audit,
            action_id=id,
            with_credential=True,
            is_open=lambda: not scope.interruption.done(),
            precondition=precondition and partial(scope.invoke, precondition),
        )
        admitted.set(access)
        return confirm

    async def before_sending() -> Any:
        try:
            if _terms(asked) != _terms(prepared):  # A replay has computed them anew.
                changed = Conflict(
                    f"The arguments, cost or resource of {command} changed after it was prepared.",
                    "Nothing was sent. Compute them in a step, so that a replay gets the same.",
                )
                await broker.audit(request, scope.audit, "action", changed, action_id())
                raise changed
            confirm = await admit(request, action_id(), action.precondition)
        except TenureError as refusal:
            raise NotSent(refusal) from None
        return effect.fn if is_async(effect.fn) else _rechecking(confirm, effect.fn)

    async def reconcile(id: str) -> Any:
        assert effect.reconcile
        restore = admitted.set(None)  # This runs in the agent's own context.
        try:
            await admit(replace(request, operation="reconcile", reads_only=True), id)
            return await scope.invoke(effect.reconcile, id)
        finally:
            admitted.reset(restore)

    guarded = effect._replace(admit=before_sending, reconcile=effect.reconcile and reconcile)
    return await scope.effect(guarded)


def _terms(request: Request) -> str:
    """A digest of what admission depends on, to notice that a replay has changed it."""
    spend = {unit: float(amount) for unit, amount in request.spend.items()}
    return digest([request.resource, request.payload, spend, request.requires])


def _rechecking(confirm: _Check, fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a sync `fn` to repeat the last check, as it may wait long for a free thread."""
    loop = asyncio.get_running_loop()

    async def check() -> None:
        try:
            await confirm()
        except TenureError as refusal:
            raise NotSent(refusal) from None

    def send(*args: object) -> Any:
        asyncio.run_coroutine_threadsafe(check(), loop).result()
        return fn(*args)

    return send
