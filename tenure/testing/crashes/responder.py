"""Answers a run's questions and moves its clock, one thing at a time, once every turn waits."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from tenure.kernel import views
from tenure.kernel.errors import Conflict
from tenure.kernel.events import Json, SessionKey
from tenure.kernel.model import TIMER, SessionState
from tenure.kernel.results import Pending
from tenure.testing.crashes.history import as_text
from tenure.testing.crashes.tracer import SUSPEND_TIMEOUT, CallTracer
from tenure.testing.runtime import ThrowawayRuntime

_QUIET = 0.05


class Script(NamedTuple):
    """What the people and the world of a run do. `crash_at_every_call` describes each."""

    approve: Callable[[Pending], bool]
    answer: Callable[[Pending], object] | None
    ignore: Callable[[Pending], bool]
    signals: Sequence[tuple[str, object]]


@dataclass
class _Responder:
    """Plays the person in a run. `order` picks among open approvals; past its end, the first.

    A turn with a task in its own code, as a framework's has, takes a second to be suspended. A
    `prompt` responder answers it as soon as all its calls wait.
    """

    runtime: ThrowawayRuntime
    tracer: CallTracer
    order: Sequence[int]
    script: Script
    lost_results: Callable[[], dict[str, Json]]
    prompt: bool

    def __post_init__(self) -> None:
        self.answers: list[str] = []
        self.choices: list[int] = []
        """How many approvals were open, each time that there was a choice."""
        self._sessions: dict[SessionKey, SessionState] = {}
        self._changed_at = time.monotonic()
        self._noticed: dict[object, float] = {}
        self._unsent = dict(enumerate(self.script.signals))

    async def poll(self) -> None:
        """Does the next thing, if it is time to. Questions come first, and deadlines last."""
        reader, now = self.runtime._current.host.system.reader, time.monotonic()
        for key in reader.every_key():
            known = self._sessions.get(key)
            if known is None or known.seq != reader.store.head(key).last_seq:
                self._sessions[key], self._changed_at = reader.load(key).session, now
        sessions = list(self._sessions.values())
        questions = self._questions(sessions)
        prompt = self.prompt and bool(questions)
        # Sessions are read one by one, so only a poll that finds nothing new sees them all at once.
        idle = self._changed_at < now and all(self._is_idle(s, prompt) for s in sessions)
        if questions:
            if idle or self._waited_too_long(questions[0].id):
                await self._answer(questions)
                self._noticed.clear()
        elif awaited := [
            (place, session.key.id)
            for place, (name, _) in self._unsent.items()
            for session in sessions
            if name in session.receivers.values()
        ]:
            if idle or self._waited_too_long(awaited[0]):
                place, id = awaited[0]
                await self.runtime.session(id).signal(*self._unsent.pop(place), id=str(place))
                self._noticed.clear()
        elif deadlines := [
            (*earliest, session.calls[earliest[1]].kind)
            for session in sessions
            if (earliest := session.timers.earliest())
        ]:
            due, call, kind = min(deadlines)
            # A timeout around work that is under way is left to the real clock.
            if idle or (kind != TIMER and self._waited_too_long(call)):
                await self.runtime.advance(max(0, due - self.runtime.now()))
                self._noticed.clear()

    def _is_idle(self, session: SessionState, prompt: bool) -> bool:
        turn, tracer = session.turn, self.tracer
        if session.outbox or turn is None:
            return not (session.outbox or session.waiting)
        if turn.idle:
            return not (tracer.replays and tracer.holds(session.key.id))
        # A turn that waits inside an effect is never suspended.
        return time.monotonic() - self._changed_at > _QUIET and any(
            (prompt or attempt.effects) and attempt.activity.calls and not attempt.activity.busy
            for attempt in tracer.in_memory
            if attempt.spec.key == session.key
        )

    def _waited_too_long(self, waiting: object) -> bool:
        now = time.monotonic()
        return now - self._noticed.setdefault(waiting, now) > SUSPEND_TIMEOUT

    def _questions(self, sessions: list[SessionState]) -> list[Pending]:
        """Confirmations come first, so that the approvals open are those of a run with no crash."""
        found = []
        for session in sessions:
            for id, row in session.questions.items():
                question = views.pending(session.key.id, id, row)
                is_asked = question.kind != "confirmation"
                place = self.tracer.asked[row["call"]].place
                if not (is_asked and self.script.ignore(question)):
                    found.append(((is_asked, _title(question), place, id), question))
        return [question for _, question in sorted(found)]

    async def _answer(self, questions: list[Pending]) -> None:
        question = questions[0]
        if question.kind == "confirmation":
            return await self._resolve(question)
        if len(questions) > 1:
            made = len(self.choices)
            self.choices.append(len(questions))
            question = questions[self.order[made] % len(questions) if self.order[made:] else 0]
        session = self.runtime.session(question.session_id)
        with suppress(Conflict):  # A short timeout has come first.
            if question.kind == "approval":
                await (session.approve if self.script.approve(question) else session.deny)(
                    question.id
                )
            elif self.script.answer:
                await session.answer(question.id, self.script.answer(question))
            else:
                raise AssertionError(
                    f"the agent asks {question.preview!r:.200}, and no answer= is given"
                )
            self.answers.append(_title(question))
        return None

    async def _resolve(self, question: Pending) -> None:
        """Settles an uncertain effect by what really became of it."""
        session, results = self.runtime.session(question.session_id), self.lost_results()
        verdict = "done" if question.action_id in results else "retry"
        result = results.get(str(question.action_id))
        await self.runtime.recorder.resolve(session, question, verdict, result)


def _title(question: Pending) -> str:
    preview = question.preview
    return question.name if preview is None else f"{question.name} {as_text(preview):.200}"
