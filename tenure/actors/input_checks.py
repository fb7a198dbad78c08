"""Has a session's new inputs checked against its agent's input type, before they are decided.

The check runs the user's validators, so it runs where the agent's code is, and never in an actor.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

from tenure import logs
from tenure.actors.registry import Ask
from tenure.kernel import commands as c
from tenure.kernel.command_table import name_of
from tenure.kernel.errors import InvalidArgument, RateLimited, TenureError
from tenure.kernel.events import Json
from tenure.kernel.model import SessionState
from tenure.kernel.transaction import Rules
from tenure.supervision.actor import Actor
from tenure.supervision.address import OpenRequest
from tenure.turn.port import CHECK_TIMEOUT, AttemptRunner


class InputChecks:
    """The checks of the requests in one session's queue."""

    def __init__(self, actor: Actor, runner: AttemptRunner, rules: Rules) -> None:
        self._actor, self._runner, self._rules = actor, runner, rules
        self._checked: dict[OpenRequest[Ask], tuple[str, TenureError | None]] = {}
        """For each request, the agent that it was checked for, and any refusal."""

    def is_due(self, session: SessionState, request: OpenRequest[Ask]) -> bool:
        return self._unchecked(session, request) is not None

    def refusal(self, request: OpenRequest[Ask]) -> TenureError | None:
        return self._checked.get(request, ("", None))[1]

    def run(
        self, session: SessionState, requests: Iterable[OpenRequest[Ask]], then: Callable[[], None]
    ) -> bool:
        """Starts the checks that are due, if there are any. The actor gets `then` at their end."""
        self._checked = {request: found for request, found in self._checked.items() if request.open}
        due = {each: offer for each in requests if (offer := self._unchecked(session, each))}

        def checked(request: OpenRequest[Ask], misfit: str | None, error: object) -> None:
            if offer := due.pop(request, None):
                self._checked[request] = offer[0], _refusal(misfit, error)
                if error:
                    tenant, id = session.key
                    logs.warning("input.unchecked", tenant=tenant, session=id, cause=str(error))
                if not due:
                    timer.cancel()
                    then()

        def answered(request: OpenRequest[Ask], misfit: str | None, error: object) -> None:
            self._actor.scheduler.soon(self._actor.tell, partial(checked, request, misfit, error))

        def give_up() -> None:
            for request in list(due):
                checked(request, None, f"The check took longer than {CHECK_TIMEOUT:g} s.")

        if due:
            timer = self._actor.after(CHECK_TIMEOUT, give_up)
        for request, (agent, content) in due.items():
            self._runner.check_input(agent, content, partial(answered, request))
        return bool(due)

    def _unchecked(
        self, session: SessionState, request: OpenRequest[Ask]
    ) -> tuple[str, Json] | None:
        match request.message.command:
            case c.Send(content, create=c.Create(agent)):
                pass
            case c.OutboxMessage(kind="start", body=body):
                agent, content = body["agent"], body["content"]
            case c.OutboxMessage(kind="send", body={"command": sent}):
                agent, content = sent.get("create", {}).get("agent"), sent["content"]
            case command if name_of(command) in ("set_schedule", "check_room"):
                agent, content = None, command.content  # type: ignore[union-attr]
            case _:
                return None
        has_agent = session.exists and not session.created.provisional
        name = session.agent if has_agent else agent or next(iter(self._rules.agents), "")
        # An earlier request may have made the session since, with another agent.
        if request in self._checked and self._checked[request][0] != name:
            del self._checked[request]
        is_due = request not in self._checked and name in self._runner.typed_agents
        return (name, content) if is_due else None


def _refusal(misfit: str | None, error: object) -> TenureError | None:
    if misfit:
        return InvalidArgument(misfit, "Send content of the type that the agent takes.")
    if not error:
        return None
    return RateLimited(
        "The content could not be checked against the agent's input type in time.",
        "Send it again. If this goes on, look for a slow validator or for workers that are stuck.",
    )
