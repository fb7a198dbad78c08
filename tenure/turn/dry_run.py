"""Replays a turn to see whether some code fits it, with no step or effect run and nothing stored.

The kernel is pure, so the attempt's commands are decided on a copy of its session in memory.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal, TypeAlias, get_args

from tenure.kernel import commands as c
from tenure.kernel.command_table import COMMANDS
from tenure.kernel.decide import decide
from tenure.kernel.errors import TenureError
from tenure.kernel.events import SessionKey
from tenure.kernel.model import QUESTION, SLEEP, STEP, Call, SessionState
from tenure.kernel.rules import turns
from tenure.kernel.transaction import AttemptSpec, Directive, Rules, Transaction
from tenure.ports.runtime import Done
from tenure.turn.attempt import Attempt
from tenure.turn.port import AttemptId, Message, ReadHistory
from tenure.turn.replay import divergence
from tenure.turn.runner import Runner

SECONDS_MAX = 60.0

Verdict: TypeAlias = Literal["fits", "misfit", "unknown"]
ReadsHistory: TypeAlias = Callable[[AttemptId, ReadHistory, Done], None]

_DECIDED = get_args(c.AttemptCommand)


class _Runner(Runner):
    is_dry = True


class DryRun:
    """Stands in for the host of the attempts that it checks. Make it on the agents' event loop."""

    def __init__(self, rules: Rules, now: float, /, **runner: Any) -> None:
        """`runner` has the arguments of a `Runner`, but for its host."""
        self._rules, self._now, self._runner = rules, now, _Runner(self, **runner)
        self._open: dict[SessionKey, _Replayed] = {}

    async def check(self, session: SessionState, history: ReadsHistory) -> tuple[Verdict, str]:
        """Whether the session's unfinished turn fits, and if not, why. It changes `session`."""
        key, runner = session.key, self._runner
        replayed = self._open[key] = _Replayed(session, history)
        tx = Transaction(session, self._rules, self._now, {})
        session.state = turns.working_state(session)  # A pause would only hold the replay up.
        assert session.turn
        session.turn.deaths = 0
        decide(tx, c.Recover(frozenset(), blame=False, may_still_land=False))
        decide(tx, c.Run(False, runner.app_version))
        [spec] = (each for each in tx.actions if isinstance(each, AttemptSpec))
        replayed.attempt = spec.attempt
        runner.start(spec, None)
        try:
            async with asyncio.timeout(SECONDS_MAX):
                return await replayed.verdict
        except TimeoutError:
            return "unknown", f"Its replay took more than {SECONDS_MAX:g} s."
        finally:
            del self._open[key]
            runner.direct(key, Directive("fence"))
            runner.forget(key)

    def lease_holds(self, lease: int) -> bool:
        return True

    def approve_all(self, session: SessionState) -> bool:
        """Grants the open approvals in this copy of a session, and says whether there were any."""
        tx = Transaction(session, self._rules, self._now, {})
        for id in [id for id, row in session.questions.items() if row["kind"] == "approval"]:
            with suppress(TenureError):
                decide(tx, COMMANDS["respond"](id, "approve"))
        return bool(tx.events)

    async def close(self) -> None:
        await self._runner.drain(self._runner.cancel_timeout)
        await self._runner.close()

    def send(
        self, sender: AttemptId, messages: Sequence[Message], reply: Done | None = None
    ) -> None:
        take = partial(self._take, sender, messages, reply or (lambda value, error: None))
        self._runner.bridge.call(take)

    def _take(self, sender: AttemptId, messages: Sequence[Message], reply: Done) -> None:
        replayed, answer = self._open.get(sender.key), None
        for message in messages:
            if replayed is None or replayed.attempt != sender.attempt or replayed.verdict.done():
                break
            if isinstance(message, ReadHistory):
                return replayed.history(sender, message, reply)
            if isinstance(message, c.Misfit):
                replayed.verdict.set_result(("misfit", message.reason))
            elif isinstance(message, c.End | c.Cancel):
                replayed.verdict.set_result(("fits", ""))
            elif isinstance(message, c.Hold):
                replayed.verdict.set_result(("unknown", f"It pauses, since {message.reason}."))
            elif isinstance(message, c.Suspend):
                replayed.verdict.set_result(_at_rest(self._runner.attempt_of(sender.key)))
            elif isinstance(message, _DECIDED):
                try:
                    answer = self._decide(replayed, message)
                except TenureError as refusal:
                    return reply(None, refusal)
        return reply(answer, None)

    def _decide(self, replayed: _Replayed, command: Any) -> Any:
        tx = Transaction(replayed.session, self._rules, self._now, {}, replayed.attempt)
        answer = decide(tx, command)
        if isinstance(command, c.Begin) and command.spec.kind == SLEEP:
            decide(tx, c.Wake())  # It may take no time.
        for action in tx.actions:
            if isinstance(action, Call):
                self._runner.changed(replayed.session.key, action)
            elif isinstance(action, Directive):
                self._runner.direct(replayed.session.key, action)
        if tx.session.turn is None or not tx.in_memory:
            replayed.verdict.set_result(("fits", ""))  # A rule has ended it, on new ground.
        return answer


class _Replayed:
    def __init__(self, session: SessionState, history: ReadsHistory) -> None:
        self.session, self.history, self.attempt = session, history, 0
        self.verdict = asyncio.Future[tuple[Verdict, str]]()


def _at_rest(attempt: Attempt) -> tuple[Verdict, str]:
    """The verdict on a replay that can go no further without a function's result or an answer."""
    if attempt.root is None:
        return "unknown", "Its task was cancelled."
    replay, calls = attempt.delivery.replaying(), attempt.activity.calls
    asked_again = {id for call in calls for id in call.spec.replaces or ()}
    unasked = [each for each in replay.unasked() if each.id in replay.binding.keys() - asked_again]
    if not unasked:
        return "fits", ""
    rest = divergence.listed(unasked, attempt.record)
    for call in calls:
        if any(call.target in each.spec.inside for each in unasked):
            return "unknown", f"Only running {call.kind} {call.name!r} would lead to {rest}."
        if call.kind == STEP and call.record is None:
            return "unknown", f"It would run a new step, {call.name!r}, before it asks for {rest}."
    if difference := replay.off_path():
        return "misfit", difference
    if any(call.kind == QUESTION for call in calls):
        return "unknown", f"It would put a new or reworded question before it asks for {rest}."
    return "unknown", f"It would wait for something new before it asks for {rest}."
