import pytest

import tenure
from tenure.testing import throwaway
from tests.support.sessions import outcome_of, output_of, question


@pytest.fixture
def actions():
    return []


@pytest.fixture
async def runtime(actions):
    async def agent(turn):
        await turn.effect("act", lambda: actions.append(tenure.action_id()))
        turn.state.setdefault("seen", []).append(turn.text[:9])
        if turn.text == "wait":
            await turn.approve("go on")
        assert turn.text != "fail"
        return [turn.state["seen"], [len(past.text) for past in await turn.history()]]

    async with throwaway(agent) as runtime:
        yield runtime


async def test_a_fork_starts_after_any_turn_and_repeats_no_effect(runtime, actions):
    source = runtime.session()
    for text in ("a", "bb", "ccc"):
        await output_of(source, text)
    early, last = await source.fork(after_turn=1), await source.fork()
    assert len(actions) == 3
    assert await output_of(early, "bb") == [["a", "bb"], [1]]
    assert await output_of(last, "x") == [["a", "bb", "ccc", "x"], [1, 2, 3]]
    assert await output_of(source, "y") == [["a", "bb", "ccc", "y"], [1, 2, 3]]
    assert len(set(actions)) == len(actions) == 6


async def test_a_fork_of_a_fork_outlives_both_sources_and_their_large_values(runtime):
    source = runtime.session()
    await output_of(source, "x" * 2_000_000)
    first = await source.fork()
    await output_of(first, "b")
    second = await first.fork()
    await source.delete()
    await first.delete()
    await runtime.crash()
    assert await output_of(second, "c") == [["x" * 9, "b", "c"], [2_000_000, 1]]


async def test_a_fork_leaves_out_the_running_turn_and_a_failed_turns_state(runtime):
    source = runtime.session()
    await output_of(source, "a")
    await outcome_of(source, "fail")
    await source.send("wait")
    await question(source)
    fork = await source.fork()
    assert (await fork.snapshot()).pending == []
    with pytest.raises(tenure.Conflict):
        await fork.retry()
    assert await output_of(fork, "b") == [["a", "b"], [1, 4]]


async def test_a_fork_that_cannot_be_made_says_why_and_changes_nothing(runtime):
    source = runtime.session("source")
    with pytest.raises(tenure.NotFound, match="no session"):
        await source.fork()
    await output_of(source, "a")
    with pytest.raises(tenure.NotFound, match="no finished turn"):
        await source.fork(after_turn=2)
    with pytest.raises(tenure.InvalidArgument):
        await source.fork(after_turn=0.5)
    with pytest.raises(tenure.Conflict, match="exists"):
        await source.fork("source")
    assert [each.id for each in await runtime.sessions()] == ["source"]
