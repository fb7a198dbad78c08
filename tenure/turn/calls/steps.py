"""Steps: calls that are safe to repeat. One costs a single commit, after it has run."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from msgspec import Struct

from tenure.kernel import commands as c
from tenure.kernel import events as e
from tenure.kernel import reopening
from tenure.kernel.errors import Conflict, InvalidArgument, Unavailable
from tenure.kernel.events import Payload
from tenure.kernel.model import STEP, Call
from tenure.supervision.supervisor import backoff
from tenure.turn import internals, subprocesses
from tenure.turn.attempt import Attempt
from tenure.turn.calls import tries
from tenure.turn.calls.open_call import OpenCall
from tenure.turn.frames import Frame, current
from tenure.turn.replay.causes import causes_of
from tenure.turn.replay.identity import CallKey, arguments_of, as_shown, identified_by
from tenure.turn.replay.lookalikes import fingerprint
from tenure.values import exceptions
from tenure.values.data import identity_of
from tenure.values.returns import Returns, returns_of

if TYPE_CHECKING:
    from tenure.turn.calls.limits import Share

Failures: TypeAlias = type[Exception] | tuple[type[Exception], ...]

_PAUSE_MAX = 24 * 3600
_FIRST_DELAY, _LONGEST_DELAY = 0.2, 30.0


class Step(Struct):
    """What the agent has passed to `Turn.step`."""

    name: str
    fn: Callable[..., Any]
    args: tuple[object, ...]
    key: object
    retries: int
    retry_on: Failures
    timeout: float | None
    limit: str | None


async def step(attempt: Attempt, wanted: Step) -> Any:
    """Returns a step's recorded result, or runs it and waits for the commit of its result."""
    fn, args, key = wanted.fn, wanted.args, wanted.key
    if key is None:
        identity, given = arguments_of(fn, args), fingerprint(fn, args)
    else:
        identity, given = {"key": identity_of(key)}, ()
    returns = returns_of(fn)
    with OpenCall(attempt, STEP, wanted.name, identity, given) as call:
        if key is not None:
            call.spec.key = identity["key"]
            if isinstance(key, CallKey):
                call.spec.arguments = as_shown(arguments_of(fn, args))
        if attempt.delivery.replay:
            call.allow_for_added_fields(identified_by(fn, args, key))
        await call.claim()
        if call.finished or call.committing:
            record = await _reuse(call)
            attempt.emitter.reuse(call, record)
            return call.read(record, returns)
        if attempt.on_trial and (replay := attempt.delivery.replaying()).was_an_effect(call):
            await replay.hold_new(call, attempt.scope.refuse)
        outcome = await _run_with_retries(call, wanted, returns)
        call.committing = True
        kind = e.ItemFailed if "error" in outcome else e.ItemCompleted
        ended = kind(*call.spec.values(), **outcome)
        attempt.channel.tell(c.RecordStep(attempt.spec.attempt, ended))
        return call.read(await call.result(), returns)


async def _reuse(call: OpenCall) -> Call:
    """Waits for the recorded result. A step that caught a cancel does so on a replay too."""
    if call.record and call.record.outcome.absorbed:
        try:
            return await call.result()
        except asyncio.CancelledError:
            if call.attempt.stopping or call.attempt.cancelled:
                raise
    return await call.result()


async def _run_with_retries(call: OpenCall, wanted: Step, returns: Returns) -> Payload:
    attempt, failures = call.attempt, 0
    if attempt.env.is_dry:
        await call.stay_unrun()
    frame = tries.prepare(call)
    task = frame.task = call.branch.task
    assert task
    cancels = task.cancelling() - internals.cancel_is_pending(task)
    while True:
        if attempt.spec.metered:
            await call.pay_for_time()
        if attempt.shut:
            await attempt.gate(call)
        if attempt.channel.suspended:
            await attempt.ask(c.CheckOwner(attempt.spec.attempt))  # The answer comes with a slot.
        if wanted.limit:
            value, error = await _try_with_share(call, frame, wanted, cancels)
        else:
            value, error = await _try(attempt, frame, wanted, cancels)
        if error and failures < wanted.retries and isinstance(error, wanted.retry_on):
            tries.discard(attempt, frame)
            delay = backoff(failures, _FIRST_DELAY, _LONGEST_DELAY, attempt.env.randomness)
            await asyncio.sleep(delay)
            failures += 1
        elif isinstance(error, Unavailable):
            tries.discard(attempt, frame)
            reason = f"step {call.name!r} is down: {exceptions.describe(error)[:500]}"
            await attempt.ask(c.Hold(attempt.spec.attempt, reason, _least_pause(error)))
            failures = 0
        else:
            if attempt.on_trial and call.target in attempt.record.children:
                attempt.delivery.replaying().check_end(call, error)
                if attempt.stopping:
                    await attempt.halt()
            outcome = _outcome(attempt, frame, returns, value, error)
            return outcome | {"absorbed": True} if task.cancelling() > cancels else outcome
        _reopen(call, error)
        frame = tries.prepare(call, retrying=True)
        frame.task = task


async def _try_with_share(
    call: OpenCall, frame: Frame, wanted: Step, cancels: int
) -> tuple[object, BaseException | None]:
    from tenure.turn.calls.limits import take_share  # An agent that uses none starts sooner.

    assert wanted.limit
    share = await take_share(call, wanted.limit)
    try:
        value, error = await _try(call.attempt, frame, wanted, cancels, share)
        share.note_failure(error)
        return value, error
    finally:
        share.give_back()


def _least_pause(error: Unavailable) -> float:
    from tenure.values.retry_after import retry_after

    return min(retry_after(error), _PAUSE_MAX)


async def _try(
    attempt: Attempt, frame: Frame, wanted: Step, cancels: int, share: Share | None = None
) -> tuple[object, BaseException | None]:
    """Runs the function once. `cancels` is how often the task was cancelled before the step."""
    env, call = attempt.env, frame.call
    assert call and frame.task
    if attempt.lease is not None and not await attempt.still_owned():
        await attempt.disowned()
    if share:
        share.start()
    tries.begin(attempt, frame)
    token = current.set(frame)
    env.step_began(call)
    outcome: tuple[object, BaseException | None]
    try:
        with env.observe(STEP, call.name, attempt.spec):
            threads = share.threads if share else attempt.threads
            running = attempt.invoke(wanted.fn, wanted.args, threads)
            if wanted.timeout is not None:
                running = _within(wanted.timeout, running, frame)
            outcome = await running, None
    except Exception as error:
        outcome = None, error
    except BaseException as error:
        ended = attempt.stopping or attempt.cancelled or frame.task.cancelling() > cancels
        if isinstance(error, KeyboardInterrupt | GeneratorExit) or (
            ended and isinstance(error, asyncio.CancelledError)
        ):
            tries.discard(attempt, frame)
            if ending := subprocesses.end(frame):
                attempt.threads.add(ending)  # The next turn waits for it.
                env.hooks.when_done(ending, attempt.threads.discard)
            raise
        outcome = None, _as_failure(error)
    finally:
        env.fresh_steps.pop(call, None)
        frame.over = True
        current.reset(token)
        if frame.processes:
            subprocesses.release(frame)
    if attempt.stopping:
        await attempt.halt()
    return outcome


def _as_failure(cause: BaseException) -> Exception:
    """`SystemExit`, or a cancel that no one asked for, ends only the step."""
    failure = RuntimeError(f"The step was ended by {exceptions.describe(cause)}.")
    failure.__cause__ = cause
    return failure


def _outcome(
    attempt: Attempt, frame: Frame, returns: Returns, value: object, error: BaseException | None
) -> Payload:
    edits = {}
    assert frame.call
    try:
        edits = tries.finish(attempt, frame)
        if error is None:
            outcome = returns.outcome(value, f"The result of step {frame.call.name!r}")
            if frame.said:
                outcome |= attempt.emitter.echo(frame, outcome["value"])
            if frame.reasoning:
                outcome |= attempt.emitter.reasoning(frame, outcome["value"])
            return outcome | edits if edits else outcome
    except (InvalidArgument, Conflict) as refusal:
        error = error or refusal
    return tries.failure(attempt, frame, error) | edits


def _reopen(call: OpenCall, error: BaseException) -> None:
    """Reopens the calls that failed inside this try. The next try reuses those that finished."""
    attempt, record = call.attempt, call.attempt.record
    inside = list(record.inside(call.target))
    causes = [*causes_of(error, attempt.timers.fired_in), *reopening.late_failures(inside)]
    own = {each.id for each in inside}
    if failed := [id for id in dict.fromkeys(causes) if id in own and not record.superseded(id)]:
        attempt.lookalikes.committing.difference_update(failed)
        reopening.reopen(record.calls, record.marks, failed)
        attempt.channel.mark(e.ItemReopened(failed))


async def _within(timeout: float, running: Any, frame: Frame) -> Any:
    try:
        async with asyncio.timeout(timeout) as limit:
            return await running
    except TimeoutError:
        if limit.expired():
            if ending := subprocesses.end(frame):
                await asyncio.shield(ending)  # The next try must not run beside them.
            raise TimeoutError(f"The step took longer than its timeout of {timeout} s.") from None
        raise
