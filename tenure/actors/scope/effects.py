"""Effects: commit the intent, run once, commit the result, and never guess in between."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tenure.actors.scope.attempt import Attempt
from tenure.actors.scope.calls import OpenCall
from tenure.actors.scope.frames import arguments_of, current
from tenure.actors.scope.jobs import invoke
from tenure.actors.scope.record import read
from tenure.kernel import commands as c
from tenure.kernel.effects import Verdict
from tenure.kernel.errors import InvalidArgument, NotDone, Uncertain
from tenure.kernel.events import Json, Payload
from tenure.kernel.identity import digest
from tenure.kernel.model import COMPLETED, EFFECT, Call
from tenure.values import exceptions
from tenure.values.data import identity_of
from tenure.values.returns import Returns, returns_of

ARGUMENTS_SHOWN_MAX = 16 * 1024
RECONCILE_TIMEOUT = 60.0
_TIME_TO_UNWIND = 1.0


@dataclass(frozen=True)
class Done:
    """What `reconcile` returns when it finds that the effect took place, and with what result."""

    result: Any = None


class Effect(NamedTuple):
    name: str
    fn: Callable[..., Any]
    args: tuple[object, ...]
    key: object
    idempotent: bool
    reconcile: Callable[[str], Any] | None
    timeout: float | None
    cost: Payload | None
    admit: Callable[[], Awaitable[Callable[..., Any]]] | None = None
    """Runs after the intent is committed. It raises, or gives what to run in place of `fn`."""


async def effect(attempt: Attempt, wanted: Effect) -> Any:
    arguments, returns = arguments_of(wanted.fn, wanted.args), returns_of(wanted.fn)
    key = None if wanted.key is None else {"key": identity_of(wanted.key)}
    with OpenCall(attempt, EFFECT, wanted.name, key or arguments) as call:
        call.about |= (key or {}) | _intent(wanted, call.frame.name, arguments, returns)
        record, cause = await call.reuse(), None
        await call.keep_to_path()
        while True:
            if record is None:
                record, cause = await _drive(call, wanted, returns)
            try:
                return read(call.keep(record), returns, cause)
            except InvalidArgument as misfit:
                if record.status != COMPLETED or "answer" not in record.outcome:
                    raise
                await attempt.ask(c.RefuseResult(attempt.plan.attempt, record.id, misfit.message))
                record = None


def _intent(wanted: Effect, name: str, arguments: Json, returns: Returns) -> Payload:
    shown = repr(arguments)
    intent = {
        "arguments": arguments if len(shown) <= ARGUMENTS_SHOWN_MAX else f"{shown[:2000]} …",
        "same": digest([name, arguments]),
        "idempotent": bool(wanted.idempotent),
        "reconcilable": wanted.reconcile is not None,
        "returns": returns.shape,
    }
    return intent | {"cost": wanted.cost} if wanted.cost else intent


async def _drive(
    call: OpenCall, wanted: Effect, returns: Returns
) -> tuple[Call, BaseException | None]:
    """Does as the session says until the effect is finished."""
    attempt, id = call.attempt, call.frame.id
    while True:
        if attempt.plan.metered:
            await call.pay_for_time()
        await attempt.gate(call.frame)
        attempt.expect(id)
        run = EffectRun(call, wanted, returns)
        verdict, record = await asyncio.shield(run.verdict)
        if verdict is None or attempt.stopping:
            await (attempt.halt() if attempt.stopping else attempt.disowned())
        if record and record.finished:
            return record, run.error
        if verdict is Verdict.WAIT:
            await attempt.wait(id, call.frame)
        elif verdict is Verdict.RECONCILE:
            assert record
            finding = await _reconcile(attempt, wanted, record, returns)
            await attempt.ask(finding)


class EffectRun:
    """Asks to run an effect and, if it may, sees it through, whatever becomes of its attempt.

    It is on the runner's list from before the intent is sent until the result is committed. So a
    session that restarts meanwhile knows to wait for it.
    """

    def __init__(self, call: OpenCall, wanted: Effect, returns: Returns) -> None:
        attempt = self._attempt = call.attempt
        self._call, self._wanted, self._returns = call, wanted, returns
        self._runner, self.key = attempt.runner, attempt.plan.key
        attempt.serial += 1
        self.id = f"{attempt.plan.attempt}.{attempt.serial}"
        self.error: BaseException | None = None
        self.verdict: asyncio.Future[tuple[Verdict | None, Call | None]]
        self.verdict = self._runner.loop.create_future()
        self._cut: asyncio.Future[str] = self._runner.loop.create_future()
        self.threads: set[asyncio.Future[Any]] = set()
        self.work: asyncio.Task[tuple[str, Payload]] | None = None
        self.reported_cut = self._runner.loop.create_future()
        attempt.effects[self] = None
        self._runner.run_began(self)
        self.task = self._runner.loop.create_task(self._see_through())

    def cut(self, reason: str) -> None:
        """Stops waiting for the effect. One in a thread goes on, and its result still counts."""
        if not self._cut.done():
            self._cut.set_result(reason)

    async def _see_through(self) -> None:
        attempt = self._attempt
        try:
            begin = c.Begin(attempt.plan.attempt, self._call.about, self.id)
            verdict, record = await self._runner.ask(attempt.plan, begin) or (None, None)
            if verdict is Verdict.RUN and not await attempt.still_owned():
                verdict = None
            if verdict is None or (verdict is Verdict.RUN and attempt.stopping):
                # The intent may be on record even if this attempt never heard so.
                record = await self._report("unstarted", {})
            elif verdict is Verdict.RUN and record:
                record = await self._run(record)
            self._answer(verdict, record)
        except Exception as error:
            if not self.verdict.done():
                self.verdict.set_exception(error)
        finally:
            self._answer(None, None)
            attempt.effects.pop(self, None)
            self._runner.run_ended(self)

    async def _run(self, record: Call) -> Call | None:
        work = self.work = self._runner.loop.create_task(self._work(record))
        timeout = self._wanted.timeout
        either: list[asyncio.Future[Any]] = [work, self._cut]
        await asyncio.wait(either, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            self.cut(f"It took longer than its timeout of {timeout} s.")
            if not self.threads:
                work.cancel()
                await asyncio.wait([work], timeout=_TIME_TO_UNWIND)
        if not work.done():
            lasting = await self._report("uncertain", self._cut_off(running=True))
            self._attempt.effects.pop(self, None)
            self._answer(Verdict.ASK_AGAIN, lasting)
            self.reported_cut.set_result(None)
            await asyncio.wait([work])
        if work.cancelled():
            return await self._report("uncertain", self._cut_off(running=False))
        return await self._report(*work.result())

    async def _work(self, record: Call) -> tuple[Any, Payload]:
        wanted, frame = self._wanted, self._call.frame.again()
        frame.action_id = record.about["action_id"]
        current.set(frame)
        self._attempt.voice.rerun(frame)
        try:
            fn = await wanted.admit() if wanted.admit else wanted.fn
            with self._runner.observe(EFFECT, frame.name, self._attempt.plan):
                value = await invoke(self._runner.threads, self.threads, fn, wanted.args)
        except Uncertain as doubt:
            self.cut(f"It raised {exceptions.describe(doubt)}".rstrip(".") + ".")
            return "uncertain", self._cut_off(running=False)
        except Exception as error:
            self.error, not_done = error, isinstance(error, NotDone)
            safety = {"safe": not_done or wanted.idempotent, "not_done": not_done}
            return "failed", {"error": exceptions.record(error)} | safety
        except (SystemExit, BaseExceptionGroup) as error:
            self.cut(f"It was ended by {exceptions.describe(error)}.")
            return "uncertain", self._cut_off(running=False)
        finally:
            frame.over = True
        try:
            what = f"Effect {frame.name!r} has run, but its result"
            return "completed", {"value": self._returns.record(value, what)}
        except InvalidArgument as refusal:
            return "failed", {"error": exceptions.record(refusal), "took_place": True}

    def _cut_off(self, *, running: bool) -> Payload:
        reason = self._cut.result() if self._cut.done() else "It was cancelled while it ran."
        first = not self.reported_cut.done()
        return {"reason": reason, "running": running, "lingers": True, "cut_off": first}

    def _report(self, how: Any, outcome: Payload) -> Awaitable[Call | None]:
        ended = c.EffectEnded(self._call.frame.id, self.id, how, outcome)
        return self._runner.ask(self._attempt.plan, ended)

    def _answer(self, verdict: Verdict | None, record: Call | None) -> None:
        if not self.verdict.done():
            self.verdict.set_result((verdict, record))


async def _reconcile(
    attempt: Attempt, wanted: Effect, record: Call, returns: Returns
) -> c.Reconciled:
    def finding(word: Any, outcome: Payload) -> c.Reconciled:
        return c.Reconciled(attempt.plan.attempt, record.id, word, outcome)

    if wanted.reconcile is None:
        return finding("unknown", {"reason": "is no longer in the code."})
    try:
        async with asyncio.timeout(RECONCILE_TIMEOUT):
            arguments = (record.about["action_id"],)
            found = await invoke(attempt.runner.threads, set(), wanted.reconcile, arguments)
        if isinstance(found, Done):
            return finding("done", {"value": returns.record(found.result, "Its result")})
    except Exception as error:
        return finding("unknown", {"reason": f"failed with {exceptions.describe(error)}"})
    if found is NotDone or isinstance(found, NotDone):
        return finding("not_done", {})
    return finding("unknown", {"reason": "could not tell."})
