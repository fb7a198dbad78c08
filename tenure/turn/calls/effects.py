"""Effects: commit the intent, run once, commit the result, and never guess in between."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import UNSET

from tenure.kernel import commands as c
from tenure.kernel.errors import Conflict, InvalidArgument, NotDone, Uncertain
from tenure.kernel.events import CallSpec, Json, Payload
from tenure.kernel.model import CLEARED, COMPLETED, EFFECT, Call
from tenure.kernel.rules.effects import Instruction, RecoveryClass, classify
from tenure.turn import subprocesses
from tenure.turn.attempt import Attempt
from tenure.turn.calls import tries
from tenure.turn.calls.open_call import OpenCall
from tenure.turn.frames import Frame, current, reconciling
from tenure.turn.jobs import Release, is_async
from tenure.turn.port import CheckRun, RunEnded
from tenure.turn.replay import divergence
from tenure.turn.replay.identity import (
    Ambiguous,
    CallKey,
    arguments_of,
    as_shown,
    check_placed,
    identified_by,
    may_own_a_borrowed_record,
)
from tenure.turn.replay.lookalikes import fingerprint, is_opaque, likeness
from tenure.values import exceptions
from tenure.values.data import identity_of
from tenure.values.returns import Returns, returns_of

if TYPE_CHECKING:
    from tenure.turn.calls.limits import Share

RECONCILE_TIMEOUT = 60.0
_TIME_TO_UNWIND = 1.0
_OVERLAPPED = (
    "It ran beside an effect that looks the same, under a release that did not record which was "
    "which. Check all of them."
)


@dataclass(frozen=True)
class Done:
    """What `reconcile` returns when it finds that the effect took place, and with what result."""

    result: Any = None


class Effect(NamedTuple):
    """What the agent has passed to `Turn.effect`."""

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
    by_arguments: bool = False
    """Its name and arguments say what it is, whatever `fn` closes over."""
    resumable: bool = False
    """While it only waits in a call inside it, it may be parked, and `fn` then runs again."""
    limit: str | None = None


async def effect(attempt: Attempt, wanted: Effect) -> Any:
    arguments, returns = arguments_of(wanted.fn, wanted.args), returns_of(wanted.fn)
    key = None if wanted.key is None else {"key": identity_of(wanted.key)}
    given = () if key or wanted.by_arguments else fingerprint(wanted.fn, wanted.args)
    with OpenCall(attempt, EFFECT, wanted.name, key or arguments, given) as call:
        _describe(call.spec, wanted, arguments, returns)
        call.spec.key = key["key"] if key else UNSET
        if attempt.delivery.replay:
            call.allow_for_added_fields(identified_by(wanted.fn, wanted.args, wanted.key))
        call.spec.fingerprint = likeness(
            call.name, arguments if isinstance(wanted.key, CallKey) else call.identity
        )
        await _claim(call)
        while True:
            was_finished = call.finished
            await _drive(call, wanted, returns)
            record = await call.result()
            if was_finished:
                attempt.emitter.reuse(call, record)
            try:
                return call.read(record, returns)
            except InvalidArgument as misfit:
                if record.status != COMPLETED or not record.outcome.answer:
                    raise
                await _doubt(call, f"It was resolved as done, but {misfit.message}")


def _describe(spec: CallSpec, wanted: Effect, arguments: Json, returns: Returns) -> None:
    """Fills in what a person, or a host without the agent's code, must know of the effect."""
    spec.arguments = as_shown(arguments)
    spec.idempotent, spec.reconcilable = bool(wanted.idempotent), wanted.reconcile is not None
    spec.returns, spec.cost = returns.shape, wanted.cost or None


async def _claim(call: OpenCall) -> None:
    attempt = call.attempt
    try:
        check_placed(call.ids, call)
    except Ambiguous:
        attempt.fail(divergence.cannot_tell(call))
    await call.claim()
    attempt.lookalikes.remember(call.target, call.given)
    record = call.record
    if record is None:
        if attempt.delivery.replay:
            if may_own_a_borrowed_record(call):
                attempt.fail(divergence.cannot_tell(call))
                await attempt.halt()
            await attempt.delivery.replay.hold_new(call, attempt.scope.refuse)
    elif divergence.overlapped(record, attempt.record) and is_opaque(call.given):
        await _doubt(call, _OVERLAPPED)
    elif classify(record) is RecoveryClass.REPLAYABLE:
        tries.prepare(call)  # The results inside it keep their places while it asks to run again.


async def _doubt(call: OpenCall, reason: str) -> None:
    attempt = call.attempt
    attempt.delivery.order.drop(call.id)
    attempt.record.keep(await attempt.ask(c.Doubt(attempt.spec.attempt, call.target, reason)))


async def _drive(call: OpenCall, wanted: Effect, returns: Returns) -> None:
    """Does as the session says until the effect is finished."""
    attempt = call.attempt
    doubt: str | None = None
    if call.record is None:
        call.spec.repeats, doubt = attempt.lookalikes.repeats(call.spec, call.family, call.given)
        if attempt.delivery.replay:
            doubt = doubt or attempt.delivery.replay.doubt_about(call)
    while not call.finished:
        if attempt.env.is_dry:
            await call.stay_unrun()
        if attempt.spec.metered:
            await call.pay_for_time()
        await attempt.gate(call)
        if call.finished:
            break
        passes_a_pause, releases = call.in_cleanup and attempt.is_ending, attempt.releases
        if wanted.limit is None:
            run = _EffectRun(call, wanted, returns, doubt, await _thread_for(attempt, wanted))
        elif call.record and call.record.blocks:
            await call.wait()  # It cannot run yet, so it has no use for a share.
            continue
        else:
            run = await _run_with_share(call, wanted, returns, doubt)
        attempt.activity.waiters.add(run.instruction)
        try:
            instruction, record = await run.instruction
        finally:
            attempt.activity.waiters.remove(run.instruction)
        if instruction is None or attempt.stopping:
            await (attempt.halt() if attempt.stopping else attempt.disowned())
        is_unstarted = record is None or record.status == CLEARED  # As of the reply.
        record = record and attempt.record.keep(record)
        if instruction is Instruction.RECONCILE:
            assert record
            await attempt.ask(await _reconcile(attempt, wanted, record, returns))
        elif instruction is Instruction.WAIT and record and record.blocks:
            await call.wait()
        elif instruction is Instruction.ASK_AGAIN and passes_a_pause and is_unstarted:
            await attempt.wait_for_release(call, releases)  # The budget cannot pay for it.


async def _run_with_share(
    call: OpenCall, wanted: Effect, returns: Returns, doubt: str | None
) -> _EffectRun:
    """The wait for a share comes before the intent, so that it leaves nothing in doubt."""
    from tenure.turn.calls.limits import take_share  # An agent that uses none starts sooner.

    assert wanted.limit
    share = await take_share(call, wanted.limit)
    try:
        thread = await _thread_for(call.attempt, wanted)
    except BaseException:
        share.give_back()
        raise
    return _EffectRun(call, wanted, returns, doubt, thread, share)


async def _thread_for(attempt: Attempt, wanted: Effect) -> Release | None:
    """The wait for a thread comes before the intent, so that it leaves nothing in doubt."""
    if wanted.admit or is_async(wanted.fn):  # Admission may need a thread of its own first.
        return None
    return await attempt.env.threads.reserve(attempt.spec)


class _EffectRun:
    """Asks to run an effect and, if it may, sees it through, whatever becomes of its attempt.

    The host knows of it from its `Begin` until its `RunEnded`. So a session that restarts
    meanwhile waits for it.
    """

    def __init__(
        self,
        call: OpenCall,
        wanted: Effect,
        returns: Returns,
        doubt: str | None,
        thread: Release | None,
        share: Share | None = None,
    ) -> None:
        attempt = self._attempt = call.attempt
        self._call, self._wanted, self._returns = call, wanted, returns
        self._env, self.call, self.sender = attempt.env, call.target, attempt.channel.sender
        attempt.runs += 1
        self.id = f"{attempt.spec.attempt}.{attempt.runs}"
        self.instruction: asyncio.Future[tuple[Instruction | None, Call | None]]
        self.instruction = self._env.loop.create_future()
        """The session's word on the effect, and its record."""
        self._thread, self._share = thread, share
        self._frame: Frame | None = None
        self._parked = self._cancelled_at_rest = self._unstarted = False
        self._cut: asyncio.Future[str] = self._env.loop.create_future()
        self.threads: set[asyncio.Future[Any]] = set()
        self.work: asyncio.Task[tuple[str, Payload]] | None = None
        self.reported_cut = self._env.loop.create_future()
        attempt.effects[self] = self._env.runs[self] = None
        self._begun = attempt.channel.ask(c.Begin(attempt.spec.attempt, call.spec, self.id, doubt))
        self.task = self._env.hooks.start(self._see_through())

    @property
    def may_park(self) -> bool:
        at_rest = self.work and not self.work.done() and not self.threads
        return bool(self._wanted.resumable and at_rest and self._call.waits)

    def park(self) -> None:
        """Its attempt is fenced. If it only waits, it is ended, to go on in the next."""
        if self.may_park and not self._attempt.cancelling:
            self._parked = True
            self.cut("Its turn left memory.")

    def note_cancel(self) -> None:
        """If it only waits and the cancel ends it, it is left as it would be out of memory."""
        self._cancelled_at_rest = self.may_park

    async def started(self) -> None:
        """Returns once the attempt's record shows whether the effect is running."""
        _, record = await asyncio.shield(self._begun) or (None, None)
        if record:
            self._attempt.record.keep(record)

    def cut(self, reason: str) -> None:
        """Stops waiting for the effect. One in a thread goes on, and its result still counts."""
        if not self._cut.done():
            self._cut.set_result(reason)

    def end_processes(self) -> subprocesses.Ending | None:
        return subprocesses.end(self._frame) if self._frame else None

    async def _see_through(self) -> None:
        attempt = self._attempt
        current.set(None)  # This task is not the agent's, and nor are its timeouts.
        try:
            instruction, record = await self._begun or (None, None)
            if record:
                attempt.lookalikes.note(attempt.record.keep(record))
            if instruction is Instruction.RUN and not await self._still_has_turn():
                instruction = None
            if instruction is None or (instruction is Instruction.RUN and self._called_off()):
                # The intent may be on record even if this attempt never heard so.
                record = await self._report("unstarted", {})
            elif instruction is Instruction.RUN and record:
                record = await self._run(record)
            self._answer(instruction, record)
        except Exception as error:
            if not self.instruction.done():
                self.instruction.set_exception(error)
        finally:
            if self._thread:
                self._thread()
            if self._share:
                self._share.give_back()
            self._answer(None, None)
            self._leave_attempt()
            del self._env.runs[self]
            attempt.channel.send(RunEnded(self.id))

    async def _still_has_turn(self) -> bool:
        if self._env.in_worker:
            if self._share:
                self._share.keep_for(self.id)
            if not await self._attempt.channel.request(CheckRun(self.id)):
                return False
        return await self._attempt.still_owned()

    def _called_off(self) -> bool:
        """Checks the fence. The last check is in the function's own thread, as it starts."""
        attempt = self._attempt
        cancelled = attempt.cancelling or attempt.cancelled
        self._unstarted = attempt.stopping or (cancelled and not self._call.in_cleanup)
        return self._unstarted

    def _leave_attempt(self) -> None:
        self._attempt.effects.pop(self, None)
        if not self._attempt.stopping and self._call not in self._attempt.activity.calls:
            self._attempt.delivery.reconsider()

    async def _run(self, record: Call) -> Call | None:
        if self._share:
            self._share.start(self.id)
        frame = self._frame = tries.prepare(self._call)
        frame.action_id, frame.cut = record.spec.action_id, self._cut
        work = self.work = self._env.hooks.start(self._work(frame))
        self._attempt.activity.track(work)
        timeout = self._wanted.timeout
        either: list[asyncio.Future[Any]] = [work, self._cut]
        await asyncio.wait(either, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            self.cut(f"It took longer than its timeout of {timeout} s.")
            if not self.threads:
                work.cancel()
                await asyncio.wait([work], timeout=_TIME_TO_UNWIND)
        ended = await self._settle_processes(frame, work)
        if not work.done():
            lasting = await self._report("uncertain", self._cut_off(running=True))
            self._leave_attempt()
            self._answer(Instruction.ASK_AGAIN, lasting)
            self.reported_cut.set_result(None)
            await asyncio.wait([work])
        if self._unstarted:
            tries.discard(self._attempt, frame)
            return await self._report("unstarted", {})
        if ended:  # Whatever the function made of their death, it is not the effect's outcome.
            tries.discard(self._attempt, frame)
            outcome = self._cut_off(running=False)
            return await self._report("uncertain", outcome | {"reason": outcome["reason"] + ended})
        parked = self._parked or (self._cancelled_at_rest and work.cancelled())
        if parked and not self.reported_cut.done():
            return await self._report("parked", {})
        if work.cancelled():
            tries.discard(self._attempt, frame)
            return await self._report("uncertain", self._cut_off(running=False))
        return await self._report(*work.result())

    async def _settle_processes(self, frame: Frame, work: asyncio.Task[Any]) -> str:
        """Ends the processes of a run that was cut off. If it had any, a sentence says so."""
        if work.done() and not work.cancelled() and not self._cut.done():
            subprocesses.release(frame)
            return ""
        ending = self.end_processes()
        found, alive = await asyncio.shield(ending) if ending else ([], [])
        if not found:
            return ""
        await asyncio.wait([work], timeout=_TIME_TO_UNWIND)
        if alive:
            return f" Its processes {alive} could not be ended."
        return " The processes that it had started were ended."

    async def _work(self, frame: Frame) -> tuple[Any, Payload]:
        wanted, name, error = self._wanted, self._call.name, None
        frame.task = asyncio.current_task()
        current.set(frame)
        tries.begin(self._attempt, frame)
        try:
            if self._called_off():  # Another agent may have blocked the loop since the last check.
                raise asyncio.CancelledError
            fn = await wanted.admit() if wanted.admit else wanted.fn
            with self._env.observe(EFFECT, name, self._attempt.spec):
                value = await self._attempt.invoke(
                    fn, wanted.args, self.threads, self._called_off, self._thread
                )
        except BaseException as raised:
            if isinstance(raised, KeyboardInterrupt | GeneratorExit | asyncio.CancelledError):
                raise
            if self._share:
                self._share.note_failure(raised)
            if isinstance(raised, Uncertain) or not isinstance(raised, Exception):
                tries.discard(self._attempt, frame)
                self.cut(f"It raised {exceptions.describe(raised)}".rstrip(".") + ".")
                return "uncertain", self._cut_off(running=False)
            error = raised
        finally:
            frame.over = True
        edits = {}
        try:
            edits = tries.finish(self._attempt, frame)
            if error is None:
                what = f"Effect {name!r} has run, but its result"
                return "completed", self._returns.outcome(value, what) | edits
        except (InvalidArgument, Conflict) as refusal:
            if error is None:
                return "failed", tries.failure(self._attempt, frame, refusal) | edits | {
                    "took_place": True
                }
        not_done = isinstance(error, NotDone)
        safety = {"safe": not_done or wanted.idempotent, "not_done": not_done}
        return "failed", tries.failure(self._attempt, frame, error) | edits | safety

    def _cut_off(self, *, running: bool) -> Payload:
        reason = self._cut.result() if self._cut.done() else "It was cancelled while it ran."
        first = not self.reported_cut.done()
        return {"reason": reason, "running": running, "lingers": True, "cut_off": first}

    def _report(self, how: Any, outcome: Payload) -> Awaitable[Call | None]:
        ended = c.EffectEnded(self.call, self.id, how, outcome)
        return self._attempt.channel.report(ended)

    def _answer(self, instruction: Instruction | None, record: Call | None) -> None:
        if not self.instruction.done():
            self.instruction.set_result((instruction, record))


async def _reconcile(
    attempt: Attempt, wanted: Effect, record: Call, returns: Returns
) -> c.Reconciled:
    def finding(word: Any, outcome: Payload) -> c.Reconciled:
        return c.Reconciled(attempt.spec.attempt, record.id, word, outcome)

    if wanted.reconcile is None:
        return finding("unknown", {"reason": "is no longer in the code."})
    token = reconciling.set(True)
    try:
        async with asyncio.timeout(RECONCILE_TIMEOUT):
            arguments = (record.spec.action_id,)
            found = await attempt.invoke(wanted.reconcile, arguments, set())
        if isinstance(found, Done):
            return finding("done", returns.outcome(found.result, "Its result"))
    except (Exception, SystemExit, BaseExceptionGroup) as error:
        return finding("unknown", {"reason": f"failed with {exceptions.describe(error)}"})
    finally:
        reconciling.reset(token)
    if found is NotDone or isinstance(found, NotDone):
        return finding("not_done", {})
    return finding("unknown", {"reason": "could not tell."})
