"""The parts of a turn that tool calls use and that `Turn` does not offer to agents."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tenure.api.service import DEFAULT_TENANT
from tenure.extensions.broker.admission import Broker
from tenure.extensions.broker.rules import Request
from tenure.extensions.outcomes import error_from, report_of
from tenure.kernel import commands as c
from tenure.kernel.errors import Conflict, NotDone, PermissionDenied, TenureError
from tenure.kernel.events import LOCAL, TYPES
from tenure.kernel.results import Decision
from tenure.logs import redact
from tenure.turn.calls import effects, waits
from tenure.turn.turn import Turn
from tenure.values.data import to_data


class ToolScope:
    """Records events, runs effects and asks for consent on behalf of a turn's tool calls."""

    def __init__(self, turn: Turn) -> None:
        self.turn, self._attempt = turn, turn._attempt

    @property
    def subject(self) -> str:
        tenant = self.turn.tenant
        return LOCAL if tenant == DEFAULT_TENANT else f"tenant:{tenant}"

    @property
    def session_identity(self) -> tuple[str, str]:
        """The session's id and nonce, so that it differs from a deleted one with the same id."""
        return self.turn.session_id, self._attempt.spec.root.partition(":")[0]

    @property
    def interruption(self) -> asyncio.Future[None]:
        return self._attempt.scope.interruption()

    async def record(self, type: str, payload: dict[str, Any]) -> None:
        """Commit an event that replay ignores."""
        if not await self._attempt.channel.request(_note(type, payload)):
            raise Conflict("The session is gone.")

    def record_nowait(self, type: str, payload: dict[str, Any]) -> None:
        """Like `record` with no wait: it is committed no later than the turn's next record."""
        self._attempt.channel.send(_note(type, payload))

    async def audit(self, type: str, payload: dict[str, Any]) -> None:
        """Like `record`, but it fails on a host that has lost the session while it was frozen."""
        await self.record(type, payload)
        if not await self._attempt.still_owned():
            raise Conflict("Another host has taken over the session.")

    async def effect(self, effect: effects.Effect) -> Any:
        try:
            return await effects.effect(self._attempt, effect)
        except NotSent as carrier:
            raise carrier.error() from None

    def give_up(self, reason: str) -> None:
        self._attempt.give_up(reason)

    async def invoke(self, fn: Callable[..., Any], *args: object) -> Any:
        return await self._attempt.invoke(fn, args, set())

    async def consent(
        self, broker: Broker, request: Request, seconds: float | None, can_wait: bool = True
    ) -> Request:
        """`request` with a person's consent, if its rule asks for one.

        The question is an approval for staff, bound to the target and payload that it shows.
        """
        if seconds is None:
            return request
        why = "There is no terminal to ask at."
        if can_wait:
            shown = ("resource", "target", "payload", "spend")
            preview = {name: getattr(request, name) for name in shown}
            terms = {"askers": [request.caller], "approvers": request.approvers}
            call = await waits.approval(self._attempt, request.command, preview, consent=terms)
            if decision := Decision(**call.outcome.value):
                by = call.outcome.subject
                return replace(request, consented_at=decision.at, consented_by=by)
            why = f"It was refused by {decision.by}. {decision.reason or ''}".strip()

        async def refuse() -> None:
            error = PermissionDenied(f"{request.command} needs consent. {why}", "Nothing was sent.")
            await broker.audit(request, self.audit, "consent", error)
            raise error

        await self.turn.step("refuse", refuse, key=[request.command, request.payload])
        raise AssertionError("the step always raises")


class NotSent(NotDone):
    """Wraps a refusal inside an effect as `NotDone`, so that the effect's cost is refunded."""

    def __init__(self, error: TenureError) -> None:
        super().__init__(error.message)
        self.report = report_of(error)

    def error(self) -> TenureError:
        return error_from(self.report)


def _note(type: str, payload: dict[str, Any]) -> c.Note:
    payload = {k: redact(v) if k == "reason" and v else v for k, v in payload.items()}
    return c.Note(TYPES[type].from_json(to_data(payload, "The record")))
