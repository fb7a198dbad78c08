"""Runs an agent alone and under Tenure, and compares all that can be seen of it from outside.

Under Tenure it runs in memory, with a replay after every call, and with a Stop.
"""

import asyncio
import json
import os
import re
from collections import Counter
from collections.abc import Callable
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import pytest
from pydantic_core import to_jsonable_python

import tenure
from tenure.integrations.transcript import NOTE
from tenure.testing import throwaway
from tenure.turn.calls import effects, steps
from tenure.turn.replay import delivery
from tests.support.waiting import DEADLINE

HOW_TO = Path(__file__).parents[2] / "docs" / "how-to" / "integrations"

_REPLAY, _STOP = "Replay after", "Stop here"


class Agents(NamedTuple):
    alone: Callable
    """Takes one user message, runs the framework by itself, and returns the output."""
    durable: Callable
    """Returns the Tenure agent."""


@dataclass
class Case:
    """One use of a feature. `build(world)` gives its `Agents`, and is called afresh for each run.

    An answer is True, False, the reason for a denial, or edited arguments. `refused` is a pattern
    for the error that `durable` must raise. `differs(world)` edits what the agent did alone, where
    Tenure differs on purpose.
    """

    feature: str
    build: Callable
    inputs: list = field(default_factory=lambda: ["go"])
    answers: dict | Callable = field(default_factory=dict)
    expect: list | None = None
    refused: str | None = None
    differs: Callable | None = None
    fails: bool = False
    ordered: bool = True

    def __str__(self):
        return getattr(self.build, "__name__", self.feature)


class World:
    """What one run did."""

    def __init__(self, answers=()):
        self._answers = answers or {}
        self.requests, self.questions, self.runs, self.outputs = [], [], [], []
        self.attempts = 0
        self._first_read = {}

    def outside(self, what, now, later):
        """A fact that is `now` when it is first read, and `later` on each replay from then on."""
        return now if self._first_read.setdefault(what, self.attempts) == self.attempts else later

    def request(self, sent):
        self.requests.append(_plain(sent))

    def ran(self, name, /, *args, **keywords):
        self.runs.append(_plain([name, *args, keywords] if keywords else [name, *args]))

    async def ask(self, name, preview=None):
        preview = _plain(preview)
        self.questions.append([name, preview])
        answers = self._answers
        answer = answers(name, preview) if callable(answers) else answers.get(name, True)
        if isinstance(answer, dict):
            return tenure.Decision(True, "test", arguments=answer)
        return tenure.Decision(answer is True, "test", answer if isinstance(answer, str) else None)


async def compare(case):
    """Returns the world of the agent alone."""
    alone = World(case.answers)
    if case.refused:
        with pytest.raises(tenure.TenureError, match=case.refused):
            case.build(alone).durable()
        assert alone.requests == alone.runs == []
        return alone
    run = case.build(alone).alone
    for content in case.inputs:
        try:
            alone.outputs.append(_plain(await run(content)))
        except Exception as error:
            if not case.fails:
                raise
            alone.outputs.append({"raised": type(error).__name__})
    assert not case.fails or any("raised" in str(output) for output in alone.outputs)
    if case.differs:
        case.differs(alone)
    assert case.expect in (None, alone.outputs), alone.outputs
    _assert_same(case, await _under_tenure(case), alone, "in memory")
    with replaying_after_every_call() as stops:
        replayed = await _under_tenure(case, max_waiting=0)
    _assert_same(case, replayed, alone, "with replays")
    assert not stops or replayed.attempts > len(case.inputs), "It was never replayed."
    for after in _stop_points(case, alone, stops):
        await _check_a_stop(case, alone, after)
    return alone


def _stop_points(case, alone, calls):
    """After the first tool, or with TENURE_TEST_EVERY_STOP=1 after each recorded call in turn."""
    if os.environ.get("TENURE_TEST_EVERY_STOP"):
        return range(len(calls))
    return [None] if alone.runs else []


async def _check_a_stop(case, alone, after):
    """A Stop ends the turn with no one asked and nothing more done, and the session goes on."""
    world = World(case.answers)
    ran_at_the_stop = None

    def is_time():
        nonlocal ran_at_the_stop
        is_due = world.runs if after is None else len(calls) > after
        if is_due and ran_at_the_stop is None:
            ran_at_the_stop = world.runs[:]
            return True
        return False

    with replaying_after_every_call(stop=is_time) as calls:
        async with throwaway(case.build(world).durable(), max_waiting=0) as runtime:
            session = runtime.session("s")
            for content in case.inputs:
                if (await see_through(session, content, world)).outcome == "cancelled":
                    break
            else:
                assert after is not None or ran_at_the_stop is None, "The Stop was ignored."
                return
            assert not Counter(map(_text, world.runs)) - Counter(map(_text, alone.runs))
            assert (await session.snapshot()).state == "IDLE"
            result = await see_through(session, content, world)
    assert result.outcome == "succeeded" or case.fails, result.error


def check_table(page, cases):
    """The page's table of features must say what the cases show."""
    section = (HOW_TO / page).read_text().split("\n## Features\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| *(.+?) *\| *(.+?) *\|", section, re.MULTILINE)
    listed = [row for row in rows if row[0] != "Feature" and row[0].strip("-|: ")]
    shown = {(case.feature, "Refused" if case.refused else "Works") for case in cases}
    assert sorted(listed) == sorted(shown), f"They differ in {set(listed) ^ shown}."


@contextmanager
def replaying_after_every_call(stop=None):
    """After each step or effect, the turn waits. With `max_waiting=0` that makes it replay.

    With `stop`, it waits only once, when that returns True, and is then stopped.
    """
    stops = []

    async def wait(attempt, name):
        if name != NOTE:
            stops.append(name)
            if stop is None:
                await tenure.Turn(attempt, None).approve(f"{_REPLAY} {name}"[:256])
            elif stop():
                await tenure.Turn(attempt, None).approve(_STOP)

    def then_waiting(record):
        async def call(attempt, wanted):
            try:
                value = await record(attempt, wanted)
            except Exception:
                await wait(attempt, wanted.name)
                raise
            await wait(attempt, wanted.name)
            return value

        return call

    with (
        patch.object(steps, "step", then_waiting(steps.step)),
        patch.object(effects, "effect", then_waiting(effects.effect)),
    ):
        yield stops


async def _under_tenure(case, **settings):
    world = World(case.answers)
    agent = case.build(world).durable()

    async def counted(turn):
        world.attempts += 1
        return await agent(turn)

    async with throwaway(counted, **settings) as runtime:
        session = runtime.session("s")
        for content in case.inputs:
            result = await see_through(session, content, world)
            assert result.outcome == "succeeded" or case.fails, result.error
            raised = {"raised": re.match(r"\w*", result.error or "")[0]}
            world.outputs.append(result.output if result.outcome == "succeeded" else raised)
    return world


async def see_through(session, content, world):
    """Sends an input, and each time that its turn is suspended, answers one question."""
    receipt = await session.send(content)
    tasks = [
        asyncio.ensure_future(session.result(receipt.input_id)),
        asyncio.ensure_future(_answer_all(session, world)),
    ]
    try:
        with patch.multiple(delivery, SUSPEND_AFTER=0.002, SUSPEND_OWN_CODE_AFTER=0.05):
            done, _ = await asyncio.wait(tasks, timeout=DEADLINE, return_when="FIRST_COMPLETED")
        assert done, f"It still waits for: {(await session.snapshot()).waiting_for}"
        return done.pop().result()
    finally:
        for task in tasks:
            task.cancel()


async def _answer_all(session, world):
    async with aclosing(session.events(follow=True)) as events:
        suspended = False
        async for event in events:
            if event.type in ("turn.suspended", "turn.resumed", "turn.ended"):
                suspended = event.type == "turn.suspended"
            if suspended and (snapshot := await session.snapshot()).last_seq == event.seq:
                await _answer(session, snapshot, world)


async def _answer(session, snapshot, world):
    assert snapshot.state != "PAUSED", snapshot.waiting_for
    for asked in snapshot.pending:
        assert asked.kind != "confirmation", f"{asked.name} needs a confirmation: {asked.reason}"
    if not snapshot.pending:
        return
    asked = snapshot.pending[0]
    if any(each.name == _STOP for each in snapshot.pending):
        await session.interrupt()
    elif asked.name.startswith(_REPLAY):
        # A framework may cancel the call that waits, which withdraws its question.
        with suppress(tenure.Conflict):
            await session.approve(asked.id)
    elif asked.kind == "question":
        preview = asked.preview
        if asked.name != "interrupt":  # A deferred call's signal is named anew in each run.
            preview = {key: preview[key] for key in ("arguments", "metadata")}
        decision = await world.ask(asked.name, preview)
        await session.answer(asked.id, decision.arguments or {"error": decision.reason})
    elif decision := await world.ask(asked.name, asked.preview):
        await session.approve(asked.id, arguments=decision.arguments)
    else:
        await session.deny(asked.id, reason=decision.reason)


def _assert_same(case, world, alone, how):
    __tracebackhide__ = True
    for name in ("questions", "runs", "requests", "outputs"):
        ours, theirs = getattr(world, name), getattr(alone, name)
        if name in ("questions", "runs") or (name == "requests" and not case.ordered):
            ours, theirs = (sorted(each, key=_text) for each in (ours, theirs))
        assert ours == theirs, f"Under Tenure, {how}, the {name} differ."


def _plain(value):
    return to_jsonable_python(value, bytes_mode="base64", fallback=repr)


def _text(value):
    return json.dumps(value, sort_keys=True)
