import asyncio
from collections import Counter
from dataclasses import dataclass

import pytest

import tenure
from tenure.actors import outbox
from tenure.testing import crash_at_every_call, throwaway
from tests.support.sessions import logged, nodes, outcome_of, output, output_of, question, reaches
from tests.support.waiting import eventually


@dataclass
class Quote:
    price: int


async def quoter(turn) -> Quote:
    return Quote(await turn.effect("quote", len, turn.text))


async def asker(turn):
    return (await turn.approve("pay", timeout=turn.inputs[0])).by


def delegating(**children):
    async def parent(turn):
        return await turn.child(next(iter(children)), turn.inputs[0])

    return {"parent": parent, **children}


@pytest.mark.timeout(600)
async def test_children_start_once_wherever_a_crash_falls():
    async def parent(turn):
        quotes = await asyncio.gather(*(turn.child(quoter, text) for text in ("aa", "aa")))
        return [quote.price for quote in quotes]

    def check(trial):
        assert (trial.result.output, trial.effects) == ([2, 2], Counter(quote=2))

    await crash_at_every_call({"parent": parent, "quoter": quoter}, "go", check=check)


async def test_a_child_is_a_supervised_session_that_can_be_killed():
    runs = []

    async def worker(turn):
        runs.append(turn.metadata)
        if len(runs) == 1:
            await asyncio.Event().wait()
        return "done"

    async with throwaway(delegating(worker=worker)) as runtime:
        session = runtime.session("p", metadata={"user": 7})
        await session.send("go", input_id="m")
        await eventually(lambda: runs)
        [path] = [node.path for node in nodes(await runtime.tree()) if "/default/p" in node.path][
            1:
        ]
        await runtime.kill(path)
        assert await output(session, "m") == "done"
    assert runs == [{"user": 7}] * 2


async def test_waiting_parents_leave_their_slots_to_their_children():
    async def nest(turn):
        depth = turn.inputs[0]
        return depth and 1 + sum(await asyncio.gather(*(turn.child(nest, depth - 1) for _ in "ab")))

    async with throwaway(nest, max_active=1) as runtime:
        sums = await asyncio.gather(*(output_of(runtime.session(), 3) for _ in range(2)))
    assert sums == [7, 7]


async def test_an_agent_that_calls_itself_is_stopped():
    async def forever(turn):
        return await turn.child(forever, "again")

    async with throwaway(forever) as runtime:
        result = await outcome_of(runtime.session("x" * 256))
        assert "nest at most 8 deep" in result.error
        assert len(await runtime.sessions()) == 9


@pytest.mark.parametrize("verb", ["interrupt", "close"])
@pytest.mark.parametrize("parked", [False, True])
async def test_cancel_reaches_a_grandchild(verb, parked):
    async def middle(turn):
        return await turn.child(asker, None)

    agents, idle = delegating(middle=middle, asker=asker), 0.01 if parked else 60
    async with throwaway(agents, idle_timeout=idle, cancel_timeout=0.5) as runtime:
        session = runtime.session()
        await session.send("go", input_id="m")
        [asked] = await eventually(runtime.pending)
        if parked:
            await logged(session, "turn.suspended")
        await getattr(session, verb)()
        [ended] = await logged(runtime.session(asked.session_id), "turn.ended")
        assert ended["outcome"] == (await session.result("m")).outcome == "cancelled"
        assert await runtime.pending() == []


async def test_a_retry_runs_a_failed_child_on_from_its_record():
    paid, failures = [], [OSError("No disk.")]

    async def worker(turn):
        await turn.effect("pay", paid.append, 1)
        if failures:
            raise failures.pop()
        return "done"

    async with throwaway(delegating(worker=worker)) as runtime:
        session = runtime.session()
        assert (
            "ChildFailed: Sub-agent 'worker' failed: OSError" in (await outcome_of(session)).error
        )
        assert await output(session, (await session.retry()).input_id) == "done"
    assert paid == [1]


@pytest.mark.parametrize("ending", ["fails", "is given up on"])
async def test_a_childs_old_result_that_arrives_again_does_not_end_its_next_run(
    monkeypatch, ending
):
    answered, resent, runs = outbox.OutboxSender._answered, [], []

    def lose_the_parents_answers(sender, id, to, reply, error):
        if to == "p":
            resent.append(id)
            error = ConnectionError()
        answered(sender, id, to, reply, error)

    async def worker(turn):
        runs.append(turn.number)
        if turn.number == 1 and ending == "fails":
            raise OSError("No disk.")
        await turn.approve("go on", preview=turn.number)
        return "done"

    async def parent(turn):
        if ending == "is given up on":
            first = asyncio.create_task(turn.child("worker", None))
            await turn.approve("give up")
            first.cancel()
            await asyncio.wait([first])
        return await turn.child("worker", None)

    monkeypatch.setattr(outbox, "_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(outbox.OutboxSender, "_answered", lose_the_parents_answers)
    async with throwaway({"parent": parent, "worker": worker}) as runtime:
        session, input_id = runtime.session("p"), "m"
        await session.send("go", input_id=input_id)
        await eventually(lambda: runs)
        if ending == "fails":
            await session.result(input_id)
            input_id = (await session.retry()).input_id
        else:
            await session.approve((await question(session)).id)
        await eventually(lambda: 2 in runs)
        so_far = len(resent)
        await eventually(lambda: len(resent) > so_far + 1)
        monkeypatch.setattr(outbox.OutboxSender, "_answered", answered)
        [asked] = await eventually(runtime.pending)
        await runtime.session(asked.session_id).approve(asked.id)
        assert await output(session, input_id) == "done"


async def test_a_parent_is_told_when_its_child_is_interrupted_or_closed():
    async with throwaway(delegating(asker=asker)) as runtime:
        for verb in ("interrupt", "close"):
            session = runtime.session()
            await session.send(None, input_id="m")
            [asked] = await eventually(runtime.pending)
            await getattr(runtime.session(asked.session_id), verb)()
            assert "Sub-agent 'asker' cancelled" in (await session.result("m")).error


async def test_deleting_a_child_that_a_parent_waits_for_is_refused():
    async with throwaway(delegating(asker=asker)) as runtime:
        await runtime.session().send(None)
        [asked] = await eventually(runtime.pending)
        with pytest.raises(tenure.Conflict):
            await runtime.session(asked.session_id).delete()


async def test_a_turn_that_ends_cancels_the_child_that_it_gave_up_on():
    async def parent(turn):
        waiting = asyncio.ensure_future(turn.child(asker, None))
        await eventually(runtime.pending)
        waiting.cancel()

    async with throwaway({"parent": parent, "asker": asker}) as runtime:
        await output_of(runtime.session("p"))
        _, child = await runtime.sessions()
        await reaches(runtime.session(child.id), "IDLE")
        assert await runtime.pending() == []


async def test_an_agent_that_the_host_does_not_name_is_refused_with_the_way_out():
    async def parent(turn):
        await turn.child(quoter, "a")

    async with throwaway(parent) as runtime:
        assert "a mapping that names it" in (await outcome_of(runtime.session())).error


@dataclass
class Payment:
    cents: int


@dataclass
class Refund(Payment):
    orders: dict


async def test_a_childs_output_comes_back_whole():
    async def decide(turn) -> Payment:
        return Refund(500, {7: (1, 2)})

    async def agent(turn):
        return repr(await turn.child(decide, ""))

    async with throwaway({"agent": agent, "decide": decide}) as runtime:
        assert await output_of(runtime.session()) == repr(Refund(500, {7: (1, 2)}))
