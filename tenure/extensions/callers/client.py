"""The caller's side of a tool call: sends it to a session, and follows it to its outcome."""

import asyncio
import itertools
import socket
from collections.abc import Mapping, Sequence
from contextlib import aclosing, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tenure.api.runtime import Runtime
from tenure.api.session import Session
from tenure.extensions import AGENT
from tenure.extensions.callers.rendezvous import accept, listening
from tenure.extensions.outcomes import CallOutcome, ToolFailed, error_from, outcome_of
from tenure.extensions.run.pipe import Pipe
from tenure.extensions.run.slots import slot
from tenure.kernel import events as e
from tenure.kernel.errors import (
    ERROR_BY_CODE,
    Conflict,
    NotFound,
    PermissionDenied,
    RateLimited,
    TenureError,
)
from tenure.kernel.identity import digest
from tenure.kernel.results import Policy, Snapshot
from tenure.kernel.rules import budgets
from tenure.kernel.rules.questions import check_approver
from tenure.kernel.states import CLOSED, State
from tenure.values.data import to_data


@dataclass
class CallReport:
    """How a tool call ended, as its caller learns it."""

    value: Any = None
    error: TenureError | None = None
    exit_code: int | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def outcome(self) -> CallOutcome:
        return outcome_of(self.error)


@dataclass(kw_only=True)
class ToolClient:
    """Makes one tool call. An interactive subclass overrides `ask`, `consent` and `progress`."""

    subject: str
    session_id: str
    """Calls that overlap go to numbered sessions beside it, unless `one_session` or a budget."""
    one_session: bool = False
    budget: Mapping[str, float] | None = None
    streams: Sequence[int] = ()
    cwd: str | None = None
    timeout: float | None = None
    binding: str | None = None
    describes: bool = False
    may_build: bool = False
    can_wait_for_consent: bool = True

    def __post_init__(self) -> None:
        self._cancelled = asyncio.Event()
        self._awaits_consent = asyncio.Event()
        self._report = CallReport()

    async def ask(self, question: str) -> str | None:
        return None

    async def consent(self, name: str, preview: Any) -> bool | None:
        """Whether the person consents. None leaves the approval to an operator."""
        return None

    async def progress(self, message: str, fraction: float | None) -> None:
        """Shows the command's progress. By default it is dropped."""

    def cancel(self) -> None:
        self._cancelled.set()

    async def call(self, runtime: Runtime, home: Path, slots: int, **content: Any) -> CallReport:
        """Calls. `content` has `tool`, `arguments`, and perhaps `whole` or `reconcile`."""
        try:
            return await self._call(runtime, home, slots, content)
        except TenureError as refusal:
            return CallReport(error=refusal)

    async def _call(
        self, runtime: Runtime, home: Path, slots: int, content: dict[str, Any]
    ) -> CallReport:
        with slot(home, slots), listening(home) as (ticket, listener):
            content = to_data(content | {"ticket": ticket}, "The input")
            session, after = await self._send(runtime, content)
            helpers = [
                asyncio.create_task(self._answer(listener, digest([session.id, content]))),
                asyncio.create_task(self._cancel_while_waiting(session, ticket)),
            ]
            try:
                await self._follow(session, after, ticket)
            finally:
                for helper in helpers:
                    helper.cancel()
                await asyncio.wait(helpers)
            result = await session.result(ticket)
        if result.outcome == "succeeded":
            self._report.value, self._report.error = result.output, None
        elif self._report.error is None:
            outcome: CallOutcome = "execution_failed" if result.outcome == "failed" else "cancelled"
            self._report.error = ToolFailed(str(result.error), outcome=outcome)
        return self._report

    async def _send(self, runtime: Runtime, content: dict[str, Any]) -> tuple[Session, int]:
        """Sends the input to the first free session: each runs only one turn at a time."""
        for lane in itertools.count(1):
            id = self.session_id if lane == 1 else f"{self.session_id}:{lane}"
            session = runtime.session(id, agent=AGENT, budget=self.budget)
            known = None
            with suppress(NotFound):
                known = await session.snapshot()
            must_queue = bool(self.one_session or self.budget or (known and known.budget))
            if known:
                self._check(known)
            policy = Policy.QUEUE if must_queue else Policy.REJECT
            receipt = await session.send(content, input_id=content["ticket"], policy=policy)
            if receipt.code is None:
                break
            if must_queue or receipt.code != Conflict.code or (known and known.state in CLOSED):
                raise ERROR_BY_CODE[receipt.code](str(receipt.reason), receipt.suggestion or "")
        return session, known.last_seq if known else 0

    def _check(self, session: Snapshot) -> None:
        id = session.session_id
        if session.agent != AGENT:
            raise Conflict(f"Session {id!r} belongs to an agent.", "Name another session.")
        if unknown := sorted((self.budget or {}).keys() - session.budget.keys()):
            raise Conflict(
                f"Session {id!r} was made with no budget of {unknown[0]}.",
                "A budget is given when a session is made, so name a new session.",
            )
        if session.state == State.PAUSED:
            raise Conflict(f"Session {id!r} is paused.", f"It waits for: {session.waiting_for}")

    async def _follow(self, session: Session, after: int, ticket: str) -> None:
        is_ours, asking = False, []
        try:
            async with aclosing(session.events(after, follow=True)) as events:
                async for event in events:
                    is_about_us = event.payload.get("input_id") == ticket
                    is_ours |= is_about_us and event.type == e.InputPromoted.TYPE
                    last = e.TurnEnded.TYPE if is_ours else is_about_us and e.InputDropped.TYPE
                    if event.type == last:
                        return
                    if is_ours and event.type == e.ApprovalRequested.TYPE:
                        asking.append(asyncio.create_task(self._consent(session, event.payload)))
                    elif is_ours:
                        await self._on_event(session, event.type, event.payload)
        finally:
            for task in asking:
                task.cancel()

    async def _on_event(self, session: Session, type: str, payload: dict[str, Any]) -> None:
        report = self._report
        if type == e.ToolFinished.TYPE and not payload["helper"]:
            report.exit_code = payload["exit_code"]
            report.error = error_from(payload) if "code" in payload else None
            if payload["survivors"]:
                report.warnings.append(f"Processes {payload['survivors']} may have survived.")
        elif type == e.ToolCallFailed.TYPE:
            report.error = error_from(payload)
        elif type in (e.ApprovalGranted.TYPE, e.ApprovalDenied.TYPE):
            self._awaits_consent.clear()
        elif type == e.ItemNeedsConfirmation.TYPE:
            report.warnings.append(
                f"It is not known whether {payload['name']} took place. Settle {payload['id']} "
                f"of session {session.id} with `tenure ext reconcile` or `tenure resolve`."
            )
        elif type == e.StateChanged.TYPE and str(payload["reason"]).startswith(budgets.SPENT):
            report.error = RateLimited(
                f"Session {session.id!r} cannot pay for this call ({payload['reason']}).",
                "Nothing was sent. Top up the session's budget.",
            )
            await session.interrupt()
            with suppress(Conflict):
                await session.resume()

    async def _consent(self, session: Session, request: dict[str, Any]) -> None:
        self._awaits_consent.set()
        try:
            check_approver(self.subject, **request["consent"])
        except PermissionDenied:
            waiting = f"Waiting for someone else's consent: tenure approve {request['id']}"
            return await self.progress(waiting, None)
        answer = await self.consent(request["name"], request["preview"])
        if answer is not None:
            with suppress(Conflict):  # An operator was quicker.
                await (session.approve if answer else session.deny)(request["id"])
        return None

    async def _cancel_while_waiting(self, session: Session, ticket: str) -> None:
        """Cancels a call that is queued or awaits consent. A running one is told directly."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._cancelled.wait(), self.timeout)
        with suppress(Conflict):
            await session.withdraw(ticket)
        await self._cancelled.wait()
        await self._awaits_consent.wait()
        await session.interrupt()

    async def _answer(self, listener: socket.socket, input_digest: str) -> None:
        facts = "subject session_id cwd timeout binding describes may_build can_wait_for_consent"
        hello = {name: getattr(self, name) for name in facts.split()}
        while True:  # A turn that was parked dials again.
            with closing(await accept(listener, self.streams)) as pipe:
                pipe.send(order=input_digest, cancelled=self._cancelled.is_set(), **hello)
                async with asyncio.TaskGroup() as tasks:
                    waiting = [tasks.create_task(self._pass_on_cancel(pipe))]
                    while message := await pipe.receive():
                        if "question" in message:
                            reply = self._reply(pipe, message["question"])
                            waiting.append(tasks.create_task(reply))
                        else:
                            await self.progress(message["progress"], message["fraction"])
                    for task in waiting:
                        task.cancel()

    async def _reply(self, pipe: Pipe, question: str) -> None:
        pipe.send(answer=await self.ask(question))

    async def _pass_on_cancel(self, pipe: Pipe) -> None:
        await self._cancelled.wait()
        pipe.send(cancel=True)
