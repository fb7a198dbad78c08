"""`turn.effect(..., action=)`: the same admission, for an agent's own function."""

import threading

import pytest

import tenure
from tenure.adapters.threads import ThreadPool
from tests.extensions.agents import attempt, bench_at
from tests.extensions.support import grants_of, lines, set_policy
from tests.extensions.test_admission import BANK, BUDGET, RULE, assert_nothing_sent
from tests.support.waiting import eventually


async def test_a_plain_effect_can_ask_for_admission(home, log, monkeypatch):
    monkeypatch.setenv("BANK_KEY", "hunter-two")
    in_stock = True

    def refund(order: int) -> int:
        log.write_text(f"{tenure.access().url} {tenure.access().credential}")
        return order

    async def agent(turn):
        action = tenure.Action("bank", precondition=lambda: in_stock)
        return await attempt(turn.effect("refund", refund, 7, cost={"cents": 4}, action=action))

    rule = BANK + 'secret = "env:BANK_KEY"\n' + RULE.replace("*", "effect:refund")
    async with bench_at(home, agent) as bench:
        error = await bench.call("", **BUDGET)
        await assert_nothing_sent(bench, log, error, "PERMISSION_DENIED", "Nothing allows")

        set_policy(home, rule + "consent = 600")
        result = await bench.start("")
        (pending,) = await eventually(bench.runtime.pending)
        in_stock = False
        await bench.runtime.session("s").approve(pending.id)
        error = (await result).output
        await assert_nothing_sent(bench, log, error, "PERMISSION_DENIED", "precondition")

        in_stock = True
        set_policy(home, rule)
        assert await bench.call("") == 7
        assert lines(log) == ["https://bank.test hunter-two"]
        assert await bench.budget() == {"cents": 6}


@pytest.mark.parametrize("may_reconcile", [True, False])
async def test_a_plain_effects_reconcile_read_needs_its_own_permission(home, may_reconcile):
    reads = []

    def lose_the_reply():
        raise tenure.Uncertain

    def find(action_id):
        reads.append(tenure.access().url)
        return tenure.Done("found")

    async def agent(turn):
        return await turn.effect(
            "pay", lose_the_reply, reconcile=find, action=tenure.Action("bank")
        )

    set_policy(home, BANK + RULE + 'operation = ["run", "reconcile"]' * may_reconcile)
    async with bench_at(home, agent) as bench:
        result = await bench.start("")
        if may_reconcile:
            assert (await result).output == "found" and reads == ["https://bank.test"]
        else:
            (pending,) = await eventually(bench.runtime.pending)
            assert "Nothing allows local to reconcile" in pending.reason and not reads
            result.cancel()


def refunding(log, amount=lambda: 4, **conditions):
    def refund(cents):
        log.write_text(str(cents))

    async def agent(turn):
        action, cost = tenure.Action("bank", **conditions), {"cents": amount()}
        return await attempt(
            turn.effect("refund", refund, amount(), key="order 7", cost=cost, action=action)
        )

    return agent


async def test_a_replay_cannot_send_other_terms_than_were_consented_to(home, log):
    set_policy(home, BANK + RULE + "consent = 600\nlimit.cents = 5")
    async with bench_at(home, refunding(log)) as bench:
        (await bench.start("", **BUDGET)).cancel()
        (pending,) = await eventually(bench.runtime.pending)

    async with bench_at(home, refunding(log, lambda: 9)) as bench:
        await bench.runtime.session("s").approve(pending.id)
        (ended,) = await eventually(lambda: bench.events("turn.ended"))

        await assert_nothing_sent(bench, log, ended["output"], "CONFLICT", "changed after")


async def test_a_precondition_that_fails_decides_nothing_and_costs_nothing(home, log):
    set_policy(home, BANK + RULE)
    async with bench_at(home, refunding(log, precondition=lambda: 1 / 0)) as bench:
        error = await bench.call("", **BUDGET)

        await assert_nothing_sent(bench, log, error, "DEPENDENCY_UNAVAILABLE", "ZeroDivisionError")
        assert await bench.decisions() == [("action", "undecided")]


async def test_a_revocation_stops_an_effect_that_still_waits_for_a_thread(home, log, monkeypatch):
    submit, waiting, has_thread = ThreadPool.submit, [], threading.Event()

    def submit_to_a_busy_pool(pool, work, done):
        def late():
            waiting.append(work)
            has_thread.wait(120)
            return work()

        submit(pool, late if pool._name == "tenure-agent" else work, done)

    monkeypatch.setattr(ThreadPool, "submit", submit_to_a_busy_pool)
    set_policy(home, BANK + RULE)
    async with bench_at(home, refunding(log)) as bench:
        result = await bench.start("", **BUDGET)
        await eventually(lambda: waiting)
        grants_of(home).revoke("effect:refund")
        has_thread.set()

        await assert_nothing_sent(bench, log, (await result).output, "PERMISSION_DENIED", "revoked")
        assert await bench.decisions() == [("action", "allow"), ("action", "deny")]
