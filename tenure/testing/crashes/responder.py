"""Answers a run's questions and moves its clock, one thing at a time, once every turn waits."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from tenure.kernel import views
from tenure.kernel.errors import Conflict
from tenure.kernel.events import Json, SessionKey
from tenure.kernel.model import TIMER, SessionState
from tenure.kernel.results import Pending
from tenure.testing.crashes.history import as_text
from tenure.testing.crashes.tracer import SUSPEND_TIMEOUT, CallTracer
from tenure.testing.runtime import ThrowawayRuntime

_QUIET = 0.05


class _Responder:
    """Plays the person in a run. `order` picks among open approvals; past its end, the first.

    A turn with a task in its own code, as a framework's has, takes a second to be suspended. A
    `prompt` responder answers it as soon as all its calls wait.
    """

    def __init__(
        self,
        runtime: ThrowawayRuntime,
        tracer: CallTracer,
        order: Sequence[int],
        approve: Callable[[Pending], bool],
        ignore: Callable[[Pending], bool],
        lost_results: Callable[[], dict[str, Json]],
        *,
        prompt: bool,
    ) -> None:
        self._prompt = prompt
        self._runtime, self._tracer, self._order = runtime, tracer, order
        self._approve, self._ignore, self._lost_results = approve, ignore, lost_results
        self.answers: list[str] = []
        self.choices: list[int] = []
        """How many approvals were open, each time that there was a choice."""
        self._sessions: dict[SessionKey, SessionState] = {}
        self._changed_at = time.monotonic()
        self._noticed: dict[object, float] = {}

    async def poll(self) -> None:
        """Does the next thing, if it is time to. A question comes before any deadline."""
        reader, now = self._runtime._current.host.system.reader, time.monotonic()
        for key in reader.every_key():
            known = self._sessions.get(key)
            if known is None or known.seq != reader.store.head(key).last_seq:
                self._sessions[key], self._changed_at = reader.load(key).session, now
        sessions = list(self._sessions.values())
        questions = self._questions(sessions)
        prompt = self._prompt and bool(questions)
        # Sessions are read one by one, so only a poll that finds nothing new sees them all at once.
        idle = self._changed_at < now and all(self._is_idle(s, prompt) for s in sessions)
        if questions:
            if idle or self._waited_too_long(questions[0].id):
                await self._answer(questions)
                self._noticed.clear()
        elif deadlines := [
            (*earliest, session.calls[earliest[1]].kind)
            for session in sessions
            if (earliest := session.timers.earliest())
        ]:
            due, call, kind = min(deadlines)
            # A timeout around work that is under way is left to the real clock.
            if idle or (kind != TIMER and self._waited_too_long(call)):
                await self._runtime.advance(max(0, due - self._runtime.now()))
                self._noticed.clear()

    def _is_idle(self, session: SessionState, prompt: bool) -> bool:
        turn, tracer = session.turn, self._tracer
        if session.letters or turn is None:
            return not (session.letters or session.waiting)
        if turn.idle:
            return not (tracer.replays and tracer.holds(session.key.id))
        # A turn that waits inside an effect is never suspended.
        return time.monotonic() - self._changed_at > _QUIET and any(
            (prompt or attempt.effects) and attempt.activity.calls and not attempt.activity.busy
            for attempt in tracer.in_memory
            if attempt.spec.key == session.key
        )

    def _waited_too_long(self, waiting: str) -> bool:
        return (
            time.monotonic() - self._noticed.setdefault(waiting, time.monotonic()) > SUSPEND_TIMEOUT
        )

    def _questions(self, sessions: list[SessionState]) -> list[Pending]:
        """Confirmations come first, so that the approvals open are those of a run with no crash."""
        found = []
        for session in sessions:
            for id, row in session.questions.items():
                question = views.pending(session.key.id, id, row)
                is_approval, place = (
                    question.kind == "approval",
                    self._tracer.asked[row["call"]].place,
                )
                if not (is_approval and self._ignore(question)):
                    found.append(((is_approval, _title(question), place, id), question))
        return [question for _, question in sorted(found)]

    async def _answer(self, questions: list[Pending]) -> None:
        question = questions[0]
        if question.kind != "approval":
            return await self._resolve(question)
        if len(questions) > 1:
            made = len(self.choices)
            self.choices.append(len(questions))
            question = questions[self._order[made] % len(questions) if self._order[made:] else 0]
        session = self._runtime.session(question.session_id)
        with suppress(Conflict):  # A short timeout has come first.
            await (session.approve if self._approve(question) else session.deny)(question.id)
            self.answers.append(_title(question))
        return None

    async def _resolve(self, question: Pending) -> None:
        """Settles an uncertain effect by what really became of it."""
        session, results = self._runtime.session(question.session_id), self._lost_results()
        verdict: Any = "done" if question.action_id in results else "retry"
        about = {"id": question.id, "action": question.action_id, "verdict": verdict}
        self._runtime.recorder.note("verdict", session.id, **about)
        await session.resolve(question.id, verdict, results.get(str(question.action_id)))


def _title(question: Pending) -> str:
    preview = question.preview
    return question.name if preview is None else f"{question.name} {as_text(preview):.200}"
