"""A random workload: callers and an operator who use every method of a session."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from random import Random
from typing import Any, NamedTuple

from tenure.api.runtime import Runtime
from tenure.api.session import Session
from tenure.kernel.errors import Code, InternalError, TenureError
from tenure.kernel.events import Json
from tenure.kernel.results import Admission, Pending
from tenure.kernel.rules.budgets import SPENT
from tenure.kernel.states import State
from tenure.testing import programs, scripted
from tenure.testing.recorder import Recorder

_POLICIES = {"queue": 12, "coalesce": 3, "steer": 2, "reject": 1, "interrupt": 1}
_ACTS = {
    "send": 14,
    "resend": 2,
    "withdraw": 1,
    "interrupt": 1,
    "pause": 1,
    "retry": 2,
    "signal": 3,
}


class _Sent(NamedTuple):
    session: str
    id: str
    policy: Any
    delay: float | None


class Load:
    """Makes random calls. Each method takes a runtime, so the load outlives any one host."""

    def __init__(
        self,
        recorder: Recorder,
        random: Random,
        name: str,
        content: Callable[[str], Json] | None = None,
    ) -> None:
        """`name` starts each input's id. For a user's agent, `content` makes an id's input."""
        self._recorder, self._random, self._name, self._content = recorder, random, name, content
        self._sent: deque[_Sent] = deque(maxlen=64)
        self._count = 0

    async def act(self, runtime: Runtime, session_id: str) -> None:
        """Makes one call and, if it is for an input, waits for the result."""
        act = self._choose(_ACTS) if self._sent else "send"
        session = runtime.session(session_id)
        with self._tolerating_errors(session_id):
            if act == "send":
                await self._send(runtime, self._new_input(session_id))
            elif act == "resend":
                await self._send(runtime, self._random.choice(self._sent))
            elif act == "withdraw":
                await runtime.session(self._sent[-1].session).withdraw(self._sent[-1].id)
            elif act == "signal":
                await self._signal(session)
            elif act == "retry":
                await self._retry(session)
            else:
                await getattr(session, act)()

    async def close(self, runtime: Runtime, session_id: str) -> None:
        with self._tolerating_errors(session_id):
            await runtime.session(session_id).close()

    async def operate(self, runtime: Runtime) -> None:
        """Answers every open question that wants an answer, and sets every paused session going."""
        with self._tolerating_errors(""):
            for question in await runtime.pending():
                with self._tolerating_errors(question.session_id):
                    await self._answer(runtime.session(question.session_id), question)
            for paused in await runtime.sessions(state=State.PAUSED):
                with self._tolerating_errors(paused.id):
                    await self._resume(runtime.session(paused.id))

    def _new_input(self, session_id: str) -> _Sent:
        self._count += 1
        delay = self._random.choice([0.05, 1.0]) if self._random.random() < 0.1 else None
        sent = _Sent(session_id, f"{self._name}-{self._count}", self._choose(_POLICIES), delay)
        self._sent.append(sent)
        return sent

    async def _send(self, runtime: Runtime, sent: _Sent) -> None:
        budget = scripted.COIN if not self._content and sent.session.endswith("0") else None
        session = runtime.session(sent.session, budget=budget)
        content = (self._content or scripted.script)(sent.id)
        receipt = await session.send(
            content, input_id=sent.id, policy=sent.policy, delay=sent.delay
        )
        accepted = receipt.status is not Admission.REJECTED
        self._recorder.note("receipt", session.id, input=sent.id, accepted=accepted)
        if accepted and await self._outcome(session, sent.id) == "failed":
            await self._retry(session)

    async def _signal(self, session: Session) -> None:
        """Its id is that of a recent input, so it often repeats an earlier signal."""
        id = self._random.choice(self._sent).id
        await session.signal(scripted.PING, id, id=id)
        self._recorder.note("signalled", session.id, value=id)

    async def _retry(self, session: Session) -> None:
        receipt = await session.retry()
        self._recorder.note("receipt", session.id, input=receipt.input_id, accepted=True)
        await self._outcome(session, receipt.input_id)

    async def _outcome(self, session: Session, input_id: str) -> str:
        outcome = (await session.result(input_id)).outcome.value
        self._recorder.note("result", session.id, input=input_id, outcome=outcome)
        return outcome

    async def _answer(self, session: Session, question: Pending) -> None:
        if not self._content and programs.is_from_a_program(question):
            return await programs.answer(session, question, self._recorder, self._random)
        if question.kind == "approval":
            answer = session.approve if self._random.random() < 0.8 else session.deny
            await answer(question.id)
            return None
        if question.kind == "question":
            # The scripted agent asks for its own question. What a user's agent takes is not known.
            await (
                session.interrupt()
                if self._content
                else session.answer(question.id, question.preview)
            )
            return None
        # A user's effect is real and its result unknown here, so it is never run a second time.
        verdict = "fail" if self._content else self._choose({"done": 3, "retry": 1, "fail": 1})
        result = question.preview[0] if verdict == "done" else None
        return await self._recorder.resolve(session, question, verdict, result)

    async def _resume(self, session: Session) -> None:
        snapshot = await session.snapshot()
        if SPENT in snapshot.waiting_for and snapshot.budget:
            await session.top_up(**dict.fromkeys(snapshot.budget, 2))
        else:
            await session.resume()

    def _choose(self, weights: dict[str, int]) -> str:
        return self._random.choices(list(weights), list(weights.values()))[0]

    @contextmanager
    def _tolerating_errors(self, session_id: str) -> Iterator[None]:
        """Ignores the errors that faults may cause, and notes those that show a bug."""
        try:
            yield
        except TenureError as error:
            if isinstance(error, InternalError) or error.code is Code.INVALID_ARGUMENT:
                self._recorder.note("wrong", session_id, detail=f"A call failed: {error}")
