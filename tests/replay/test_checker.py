"""The checker of random programs blames Tenure for what it did wrong, and for nothing else."""

from random import Random

import pytest

from tenure.testing import programs, throwaway
from tenure.testing.programs.tree import AstNode
from tenure.testing.recorder import Recorder
from tests.replay.people import Deploys, asked, started
from tests.support.sessions import log

ASKS = AstNode("approval", "9", {"says": "yes"})


def program(*body):
    return AstNode("program", "0", {}, list(body))


def playing(recorder, version, **trees):
    async def agent(turn):
        for name, tree in trees.items():
            await programs.play(turn, recorder, Random(0), version, name, tree)

    return agent


async def violations(session, recorder):
    ended = [event.payload for event in await log(session) if event.type == "turn.ended"]
    return programs.check(recorder.notes, {(session.id, each["turn"]): each for each in ended})


async def refused_after_a_deploy(old, new):
    """The turn waits in its last program, and is then replayed by the new code."""
    recorder = Recorder()
    agent = Deploys(playing(recorder, 0, **old))
    async with throwaway(agent, max_waiting=0) as runtime:
        session = await started(runtime)
        question = await asked(session)
        agent.code = playing(recorder, 1, **new)
        await programs.answer(session, question, recorder, Random(0))
        assert "left the recorded path" in (await session.result("m")).error
        return await violations(session, recorder)


async def test_a_planned_drift_may_end_the_other_programs_of_its_turn():
    trees = {"drifts": program(AstNode("drift", "1", {"how": "renamed"})), "next": program(ASKS)}
    assert await refused_after_a_deploy(trees, trees) == []


@pytest.mark.parametrize("finished", [False, True])
async def test_a_refusal_that_no_program_plans_is_a_violation(finished):
    def trees(name):
        effect = AstNode("effect", "1", {"name": name})
        if finished:
            return {"first": program(effect), "next": program(ASKS)}
        return {"first": program(effect, ASKS)}

    found = await refused_after_a_deploy(trees("pay"), trees("ship"))
    assert any(each.detail.startswith("In first: Turn 1 was refused") for each in found)


async def test_an_answer_that_only_repeats_an_earlier_one_is_not_noted():
    recorder = Recorder()
    async with throwaway(playing(recorder, 0, only=program(ASKS))) as runtime:
        session = await started(runtime)
        question = await asked(session)
        for _ in range(2):
            await programs.answer(session, question, recorder, Random(0))
        assert [note["times"] for note in recorder.seen("shown", session.id)] == [0, 1]
        assert [note["times"] for note in recorder.seen("answered", session.id)] == [0]
