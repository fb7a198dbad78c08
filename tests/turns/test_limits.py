"""The rules of shared limits and of priorities, on one host."""

import asyncio
import threading
import tomllib
from contextlib import suppress

import httpx
import pytest

import tenure
from tenure.actors.turn_limiter import OVERTAKES_MAX, FairQueue
from tenure.host.assembly import as_toml
from tenure.host.host import host_of
from tenure.host.settings import load_settings
from tenure.testing import throwaway
from tenure.turn.calls.limits import Share
from tests.cli.commands import command
from tests.support.sessions import logged, outcome_of, output, output_of, question
from tests.support.waiting import eventually

ONE = {"api": {"concurrency": 1}}


class Provider:
    """A call whose name begins with `slow` lasts until the gate is opened."""

    def __init__(self):
        self.calls, self.gate = [], asyncio.Event()

    async def call(self, name):
        self.calls.append(name)
        if name.startswith("slow"):
            await self.gate.wait()
        return name

    async def agent(self, turn):
        if turn.text == "free":
            return "free"
        return await turn.step("call", self.call, turn.text, limit="api")


@pytest.fixture
def provider():
    return Provider()


async def reaches(runtime, **wanted):
    async def found():
        [use] = await runtime.limits()
        return use if all(getattr(use, key) == wanted[key] for key in wanted) else None

    return await eventually(found)


async def line_up(runtime, *names, **options):
    """Each in a session of its name, which has been suspended before the next is sent."""
    for name in names:
        await runtime.session(name).send(name, input_id="m", **options)
        await logged(runtime.session(name), "turn.suspended")


async def hold(runtime):
    await runtime.session("slow").send("slow", input_id="m")
    await reaches(runtime, in_use=1)


async def test_a_wait_holds_no_slot_and_is_not_part_of_the_timeout(provider):
    async def agent(turn):
        if turn.text != "timed":
            return await provider.agent(turn)
        return await turn.effect("call", provider.call, "timed", limit="api", timeout=0.5)

    async with throwaway(agent, limits=ONE, max_active=2) as runtime:
        await hold(runtime)
        await line_up(runtime, "timed", "b")
        assert await output_of(runtime.session(), "free") == "free"

        async def has_outwaited_its_timeout():
            return (await runtime.limits())[0].waiters[0].seconds > 0.6

        await eventually(has_outwaited_its_timeout)
        provider.gate.set()
        assert await output(runtime.session("timed"), "m") == "timed"


@pytest.mark.parametrize("settings", [{}, {"max_waiting": 0}, {"idle_timeout": 0}])
async def test_tenants_take_turns_and_a_parked_turn_keeps_its_place(provider, settings):
    async with tenure.open(provider.agent, limits=ONE, **settings) as runtime:
        await hold(runtime)
        big, small = runtime.tenant("big"), runtime.tenant("small")
        await line_up(big, "a1", "a2", "a3")
        await line_up(small, "b1", "b2")
        await line_up(big, "urgent", priority=1)
        provider.gate.set()
        await output(big.session("a3"), "m")
        assert provider.calls == ["slow", "urgent", "b1", "a1", "b2", "a2", "a3"]
        await reaches(runtime, in_use=0, waiting=0)


async def test_an_urgent_input_hurries_its_session_but_does_not_pass_its_earlier_inputs(provider):
    async with throwaway(provider.agent, limits=ONE) as runtime:
        await hold(runtime)
        await line_up(runtime, "a", "b")
        await runtime.session("b").send("b again", input_id="n", priority=1)
        provider.gate.set()
        await output(runtime.session("b"), "n")
        await output(runtime.session("a"), "m")
        assert provider.calls[1] == "b"


async def test_priority_orders_the_sessions_that_wait_for_a_slot_and_their_children(provider):
    async def parent(turn):
        return await turn.child("child", turn.text)

    async def child(turn):
        return await turn.step("call", provider.call, turn.text)

    async with throwaway({"child": child, "parent": parent}, max_active=1) as runtime:
        for name, priority in {"slow": 0, "low": -1, "usual": 0, "high": 2}.items():
            await runtime.session(name).send(name, input_id="m", priority=priority)
        provider.gate.set()
        await output(runtime.session("low"), "m")
        assert provider.calls == ["slow", "high", "usual", "low"]

        session = runtime.session(agent="parent")
        await output_of(session, "x", priority=7)
        [made] = [each for each in await runtime.sessions() if "/" in each.id]
        [admitted] = await logged(runtime.session(made.id), "session.input.admitted")
        assert admitted["priority"] == 7


def test_no_priority_starves_another():
    queue = FairQueue()
    for name in ("low 1", "low 2"):
        queue.put("tenant", name, -100)
    served = []
    for number in range(2 * (OVERTAKES_MAX + 1)):
        queue.put("tenant", number, 100)
        served.append(queue.pop())
    assert (served[OVERTAKES_MAX], served[-1]) == ("low 1", "low 2")


async def test_no_minute_has_more_starts_than_per_minute_and_a_replay_takes_none(provider):
    async def agent(turn):
        calls = (turn.step("call", provider.call, str(n), limit="api") for n in range(5))
        return await asyncio.gather(*calls)

    async with throwaway(agent, limits={"api": {"per_minute": 2}}, max_waiting=0) as runtime:
        await runtime.session("s").send("go", input_id="m")
        for started in (2, 4):
            await reaches(runtime, in_use=0, last_minute=2, waiting=5 - started)
            await runtime.advance(30)
            assert len(provider.calls) == started
            await runtime.advance(30)
        assert await output(runtime.session("s"), "m") == [*"01234"]
        assert sorted(provider.calls) == [*"01234"]
        await reaches(runtime, last_minute=1)


@pytest.mark.parametrize("how", ["crash", "restart"])
async def test_per_minute_holds_across_restarts(provider, how):
    async with throwaway(provider.agent, limits={"api": {"per_minute": 3}}) as runtime:
        for name in "abc":
            assert await output_of(runtime.session(), name) == name
            await getattr(runtime, how)()
        await line_up(runtime, "d")
        await getattr(runtime, how)()
        await reaches(runtime, last_minute=3, waiting=1)
        await runtime.advance(30)
        assert provider.calls == [*"abc"]
        await runtime.advance(30)
        assert await output(runtime.session("d"), "m") == "d"


async def test_a_call_that_begins_as_its_actor_is_killed_counts(provider, monkeypatch):
    """The kill comes before the attempt's word that the call has begun."""
    async with throwaway(provider.agent, limits={"api": {"per_minute": 1}}) as runtime:
        with monkeypatch.context() as patch:
            patch.setattr(Share, "start", lambda self: None)
            await runtime.session("s").send("slow", input_id="m")
            await eventually(lambda: provider.calls)
        await runtime.kill("/sessions/default/s")
        await reaches(runtime, last_minute=1, waiting=1)
        assert provider.calls == ["slow"]
        provider.gate.set()
        await runtime.advance(60)
        assert await output(runtime.session("s"), "m") == "slow"


async def test_a_restart_counts_at_most_a_tenth_of_per_minute_too_many_and_not_for_long(provider):
    async with throwaway(provider.agent, limits={"api": {"per_minute": 100}}) as runtime:
        for name in range(12):
            await output_of(runtime.session(), str(name))
        await runtime.crash()
        await output_of(runtime.session(), "next")
        await reaches(runtime, last_minute=20 + 1)
        await runtime.advance(90)
        await runtime.crash()
        await output_of(runtime.session(), "last")
        await reaches(runtime, last_minute=1)


@pytest.mark.parametrize("kind", ["step", "effect"])
async def test_limits_nest_only_in_the_order_of_the_setting(provider, kind):
    async def agent(turn):
        outer, inner = turn.input

        async def call():
            return await turn.step("inner", provider.call, inner, limit=inner)

        return await getattr(turn, kind)("outer", call, limit=outer)

    limits = {"rate": {"per_minute": 99}, "web": {"concurrency": 1}, **ONE}
    async with throwaway(agent, limits=limits) as runtime:
        fits, refused = await asyncio.gather(
            outcome_of(runtime.session(), ["web", "api"]),
            outcome_of(runtime.session(), ["api", "web"]),
        )
        assert fits.output == "api" and "lists 'web' first" in refused.error
        assert await output_of(runtime.session(), ["api", "rate"]) == "rate"
        assert await output_of(runtime.session(), ["web", "api"]) == "api"


@pytest.mark.parametrize("between", [[], [None]], ids=["child", "grandchild"])
async def test_the_order_of_limits_holds_for_sub_agents_too(provider, between):
    holding = []

    async def agent(turn):
        limit, *below = turn.input

        async def delegate():
            holding.append(limit)
            await provider.gate.wait()
            return await turn.child("default", below)

        if not below:
            return await turn.step("call", provider.call, limit, limit=limit)
        return await (turn.step("outer", delegate, limit=limit) if limit else delegate())

    async with throwaway(agent, limits={"web": {"concurrency": 1}, **ONE}) as runtime:
        fits, refused = runtime.session(), runtime.session()
        await fits.send(["web", *between, "api"], input_id="m")
        await refused.send(["api", *between, "web"], input_id="m")
        await eventually(lambda: len(holding) == 2)
        provider.gate.set()
        assert "lists 'web' first" in (await refused.result("m")).error
        assert await output(fits, "m") == "api"
        assert await output_of(runtime.session(), [None, "web"]) == "web"


@pytest.mark.parametrize("kind", ["step", "effect"])
async def test_a_retry_after_holds_the_other_calls_back(provider, kind):
    async def refused():
        request = httpx.Request("POST", "http://provider.invalid")
        httpx.Response(429, headers={"Retry-After": "120"}, request=request).raise_for_status()

    async def agent(turn):
        if turn.text == "refused":
            await getattr(turn, kind)("call", refused, limit="api")
        return await provider.agent(turn)

    async with throwaway(agent, limits={"api": {"concurrency": 5}}) as runtime:
        assert (await outcome_of(runtime.session(), "refused")).outcome == "failed"
        await line_up(runtime, "next")
        assert 60 < (await reaches(runtime, in_use=0, waiting=1)).held_for <= 120
        await runtime.advance(120)
        assert await output(runtime.session("next"), "m") == "next"


@pytest.mark.parametrize("how", ["crash", "restart"])
async def test_a_waiting_turn_goes_on_by_itself_after_a_stop(provider, how):
    async with throwaway(provider.agent, limits=ONE) as runtime:
        await hold(runtime)
        await line_up(runtime, "a")
        await getattr(runtime, how)()
        provider.gate.set()
        await eventually(lambda: "a" in provider.calls)


@pytest.mark.parametrize("max_waiting", [0, 10])
async def test_a_turn_that_is_paused_cancelled_or_deleted_keeps_no_share(provider, max_waiting):
    async with throwaway(provider.agent, limits=ONE, max_waiting=max_waiting) as runtime:
        await hold(runtime)
        await line_up(runtime, "pause", "interrupt", "close", "delete", "last")
        for verb in ("pause", "interrupt", "close", "delete"):
            await getattr(runtime.session(verb), verb)()
        provider.gate.set()
        await output(runtime.session("last"), "m")
        await reaches(runtime, in_use=0, waiting=0)
        assert provider.calls == ["slow", "last"]
        await runtime.session("pause").resume()
        assert await output(runtime.session("pause"), "m") == "pause"


async def test_a_timeout_around_the_wait_leaves_the_queue(provider):
    async def agent(turn):
        with suppress(TimeoutError):
            async with asyncio.timeout(3600 if turn.text == "slow" else 60):
                return await provider.agent(turn)
        return await turn.approve("go on")

    async with throwaway(agent, limits=ONE) as runtime:
        await hold(runtime)
        await line_up(runtime, "a")
        await runtime.advance(60)
        await question(runtime.session("a"))
        await reaches(runtime, in_use=1, waiting=0)


@pytest.mark.parametrize("then", ["turn.suspended", "turn.ended"])
async def test_a_thread_that_outlasts_its_timeout_keeps_its_share(provider, then):
    began, over = threading.Event(), threading.Event()

    def call():
        began.set()
        over.wait()

    async def agent(turn):
        if turn.text == "thread":
            while not began.is_set():  # On a slow machine the time can be up before it starts.
                with suppress(TimeoutError):
                    await turn.step("call", call, limit="api", timeout=0.3)
            return then == "turn.ended" or bool(await turn.approve("go on"))
        return await provider.agent(turn)

    async with throwaway(agent, limits=ONE) as runtime:
        try:
            await runtime.session("thread").send("thread")
            await logged(runtime.session("thread"), then)
            await line_up(runtime, "next")
            assert provider.calls == []
        finally:
            over.set()
        assert await output(runtime.session("next"), "m") == "next"


async def test_calls_inside_a_holder_run_on_its_share_and_count_toward_the_rate(provider):
    async def agent(turn):
        async def outer():
            inner = (turn.effect("call", provider.call, f"slow {n}", limit="api") for n in "ab")
            return await asyncio.gather(*inner)

        return await turn.step("outer", outer, limit="api")

    async with throwaway(agent, limits={"api": {"concurrency": 1, "per_minute": 9}}) as runtime:
        await runtime.session("s").send("go", input_id="m")
        await eventually(lambda: provider.calls)
        await reaches(runtime, in_use=1, last_minute=2)
        provider.gate.set()
        assert await output(runtime.session("s"), "m") == ["slow a", "slow b"]
        await reaches(runtime, in_use=0, last_minute=3)


@pytest.mark.parametrize("kind", ["step", "effect"])
async def test_sub_agents_borrow_the_share_of_the_call_that_waits_for_them(provider, kind):
    async def agent(turn):
        async def delegate():
            return await asyncio.gather(*(turn.child("default", each) for each in turn.input))

        if isinstance(turn.input, str):
            return await provider.agent(turn)
        return await getattr(turn, kind)("delegate", delegate, limit="api")

    async with throwaway(agent, limits=ONE) as runtime:
        tree = [["slow 1", "slow 2"], "slow 3"]
        await runtime.session("s").send(tree, input_id="m")
        await eventually(lambda: provider.calls)
        await line_up(runtime, "other")
        await reaches(runtime, in_use=1)
        assert len(provider.calls) == 1
        provider.gate.set()
        assert await output(runtime.session("s"), "m") == tree
        assert await output(runtime.session("other"), "m") == provider.calls[-1] == "other"
        await reaches(runtime, in_use=0, waiting=0)


async def test_sessions_that_wait_for_a_limit_count_toward_backlog_max(provider):
    async with throwaway(provider.agent, limits=ONE, backlog_max=2) as runtime:
        await hold(runtime)
        await line_up(runtime, "a", "b")
        assert (await runtime.session().send("c")).code == "RATE_LIMITED"


async def test_the_command_and_the_metrics_show_who_waits(provider):
    limits = {"api": {"concurrency": 1, "per_minute": 50}}
    async with tenure.open(provider.agent, limits=limits, listen="127.0.0.1:0") as runtime:
        await hold(runtime)
        await asyncio.to_thread(command, "send", "a", "hi", "--priority", "-3")
        await reaches(runtime, waiting=1)
        shown = [line.split() for line in (await asyncio.to_thread(command, "limits")).splitlines()]
        await logged(runtime.session("a"), "turn.suspended")
        assert "waiting for limit api" in await asyncio.to_thread(command, "show", "a")
        metrics = (await host_of(runtime).operations.metrics()).decode()
    assert shown[1] == ["api", "1", "of", "1", "1", "of", "50", "1", "-"]
    assert shown[4][:4] == ["api", "default", "a", "-3"]
    assert 'tenure_limit_waiting{limit="api"} 1.0' in metrics


async def test_a_host_with_no_limits_says_how_to_set_one(provider):
    async with throwaway(provider.agent) as runtime:
        assert "Set limits={'api'" in (await outcome_of(runtime.session())).error
        assert await runtime.limits() == []


@pytest.mark.parametrize(
    ("limits", "words"),
    [
        ("openai=20", "must be JSON"),
        (["openai"], "maps at most 64 names"),
        ({"open ai": {"concurrency": 1}}, "not a name"),
        ({"openai": 20}, "needs a concurrency"),
        ({"openai": {}}, "needs a concurrency"),
        ({"openai": {"per_second": 1}}, "has 'per_second'"),
        ({"openai": {"per_minute": 0}}, "from 1 to 1,000,000"),
        ({"openai": {"concurrency": True}}, "whole number"),
    ],
)
def test_a_bad_setting_is_refused(limits, words):
    with pytest.raises(tenure.CannotStart, match=words):
        load_settings({"limits": limits})


def test_a_number_may_be_written_as_text():
    assert load_settings({"limits": '{"api": {"concurrency": "1"}}'}).limits == ONE


def test_a_plan_has_the_limits_as_toml_reads_them():
    limits = {"openai/gpt-4.1": {"concurrency": 20, "per_minute": 500}}
    written = as_toml({"ports": {}, "settings": {"limits": limits}})
    assert load_settings(tomllib.loads(written)).limits == limits
