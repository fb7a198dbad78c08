"""Steps: calls that are safe to repeat. One costs a single commit, after it has run."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any, TypeAlias

from tenure.actors.scope.attempt import Attempt
from tenure.actors.scope.calls import OpenCall
from tenure.actors.scope.frames import arguments_of, current
from tenure.actors.scope.jobs import invoke
from tenure.actors.scope.record import read
from tenure.kernel import commands as c
from tenure.kernel.errors import InvalidArgument, Unavailable
from tenure.kernel.events import Payload
from tenure.kernel.model import STEP
from tenure.supervision.supervisor import backoff
from tenure.values import exceptions
from tenure.values.data import identity_of
from tenure.values.returns import returns_of

Failures: TypeAlias = type[Exception] | tuple[type[Exception], ...]

_FIRST_DELAY, _LONGEST_DELAY = 0.2, 30.0


async def step(
    attempt: Attempt,
    name: str,
    fn: Callable[..., Any],
    args: tuple[object, ...],
    key: object,
    retries: int,
    retry_on: Failures,
    timeout: float | None,
) -> Any:
    identity = arguments_of(fn, args) if key is None else {"key": identity_of(key)}
    returns = returns_of(fn)
    with OpenCall(attempt, STEP, name, identity) as call:
        if key is not None:
            call.about |= identity
        if (call.recorded or attempt.stopping) and (recorded := await call.reuse()):
            return read(recorded, returns)
        if attempt.plan.metered:
            await call.pay_for_time()
        value, error = await _run_with_retries(call, fn, args, retries, retry_on, timeout)
        outcome: Payload = {}
        if error is None:
            try:
                outcome["value"] = returns.record(value, f"The result of step {name!r}")
            except InvalidArgument as refusal:
                error = refusal
        if error is not None:
            outcome = {"error": exceptions.record(error)}
        elif attempt.voice.transcript:
            outcome |= attempt.voice.echo(call.frame, outcome["value"])
        recorded = await attempt.ask(c.RecordStep(attempt.plan.attempt, call.about, outcome))
        if recorded is None:
            await attempt.disowned()
        return read(call.keep(recorded), returns, error)


async def _run_with_retries(
    call: OpenCall,
    fn: Callable[..., Any],
    args: tuple[object, ...],
    retries: int,
    retry_on: Failures,
    timeout: float | None,
) -> tuple[object, Exception | None]:
    attempt, runner, failures = call.attempt, call.attempt.runner, 0
    frame = call.frame
    outcome: tuple[object, Exception | None]
    while True:
        if attempt.shut:
            await attempt.gate(call.frame)
        if runner.roster and not await attempt.still_owned():
            await attempt.disowned()
        attempt.voice.rerun(frame)
        token = current.set(frame)
        runner.step_began(call)
        try:
            with runner.observe(STEP, frame.name, attempt.plan):
                running = invoke(runner.threads, attempt.threads, fn, args)
                outcome = (await (running if timeout is None else _within(timeout, running))), None
        except Exception as error:
            outcome = None, error
        finally:
            runner.fresh_steps.pop(call, None)
            frame.over = True
            current.reset(token)
        if attempt.stopping:
            await attempt.halt()
        if outcome[1] is None:
            return outcome
        if failures < retries and isinstance(outcome[1], retry_on):
            await asyncio.sleep(backoff(failures, _FIRST_DELAY, _LONGEST_DELAY, runner.randomness))
            failures += 1
        elif isinstance(outcome[1], Unavailable):
            reason = f"step {frame.name!r} is down: {exceptions.describe(outcome[1])[:500]}"
            await attempt.ask(c.Hold(attempt.plan.attempt, reason))
            failures = 0
        else:
            return outcome
        frame = call.frame.again()
        frame.retrying = True


async def _within(timeout: float, running: Any) -> Any:
    try:
        async with asyncio.timeout(timeout) as limit:
            return await running
    except TimeoutError:
        if limit.expired():
            raise TimeoutError(f"The step took longer than its timeout of {timeout} s.") from None
        raise
