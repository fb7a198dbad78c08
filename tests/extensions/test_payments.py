"""`examples/payments`, against its own bank."""

import asyncio
import json
import threading

import pytest

from examples.payments.agent import cashier
from examples.payments.bank import Bank
from tenure.extensions.install.installer import Installer
from tests.extensions.agents import bench_at, host_command
from tests.extensions.support import REPOSITORY, cli, ext, running, serving, set_policy
from tests.support.waiting import eventually

EXAMPLE = REPOSITORY / "examples" / "payments"
FIFTY = [["payments.charge", {"customer": f"c{n}", "cents": 100}] for n in range(50)]
FOR_TEN = {"budget": {"cents": 1000}}


@pytest.fixture
def bank(home, monkeypatch):
    monkeypatch.setenv("BANK_KEY", "example-key")
    with serving(Bank(0, "example-key")) as bank:
        policy = (EXAMPLE / "policy.toml").read_text()
        set_policy(home, policy.replace("http://127.0.0.1:8742", bank.url))
        Installer(home).install(str(EXAMPLE / "extension"))
        yield bank


async def say(bench, text):
    session = bench.runtime.session("s", **FOR_TEN)
    return await session.result((await session.send(text)).input_id)


async def is_out_of_money(bench):
    completed = [each for each in await bench.events("item.completed") if each["kind"] == "effect"]
    return len(completed) >= 10 and (await bench.runtime.session("s").snapshot()).state == "PAUSED"


async def test_the_cashier_charges_within_the_limit_and_a_decline_costs_nothing(home, bank):
    async with bench_at(home, cashier) as bench:
        assert (await say(bench, "ada 300")).output == "Charged ada 300 cents. Receipt 1."
        assert "permits 5000 at a time" in (await say(bench, "ada 5001")).output
        assert "no funds" in (await say(bench, "broke 100")).output

        assert await bench.budget() == {"cents": 700} and len(bank.charges) == 1


async def test_fifty_concurrent_actions_against_a_budget_for_ten_send_exactly_ten(home, bank):
    async with bench_at(home) as bench:
        (await bench.start(*FIFTY, **FOR_TEN)).cancel()
        await eventually(lambda: is_out_of_money(bench))
        await eventually(lambda: bench.events("turn.suspended"))

        assert len(bank.charges) == 10 and await bench.budget() == {"cents": 0}


class HoldingLock:
    """Stands in for the bank's lock, and holds every request after the first few."""

    def __init__(self, free):
        self.free, self.arrived = free, 0
        self.opened, self._lock = threading.Event(), threading.Lock()

    def __enter__(self):
        with self._lock:
            self.arrived += 1
            is_held = self.arrived > self.free
        if is_held:
            self.opened.wait(120)
        self._lock.acquire()

    def __exit__(self, *_):
        self._lock.release()


async def test_the_budget_for_ten_holds_across_a_kill(home, bank):
    ext(home, "allow", "payments", "--for", "reconcile")
    bank.lock = HoldingLock(free=4)
    with running(host_command(home, FIFTY, **FOR_TEN)):
        await eventually(lambda: bank.lock.arrived == 10)
    bank.lock.opened.set()
    await eventually(lambda: len(bank.charges) == 10)

    async with bench_at(home) as bench:
        session = bench.runtime.session("s")
        await session.resume()  # This replays the turn, and gives it no more money.
        await eventually(lambda: bench.events("turn.suspended"))
        assert len(bank.charges) == 10 and await bench.budget() == {"cents": 0}

        await session.top_up(cents=4000)
        (ended,) = await eventually(lambda: bench.events("turn.ended"))

    assert sorted(charge["receipt"] for charge in ended["output"]) == list(range(1, 51))
    assert len({charge["customer"] for charge in bank.charges}) == len(bank.charges) == 50


async def test_a_lost_reply_is_settled_by_a_read_inside_the_turn(home, bank):
    ext(home, "allow", "payments", "--for", "reconcile")
    async with bench_at(home, cashier) as bench:
        assert (await say(bench, "unlucky 300")).output == "Charged unlucky 300 cents. Receipt 1."

        assert len(bank.charges) == 1 and await bench.budget() == {"cents": 700}
        assert await bench.outcomes() == ["command_failed"]


def test_a_lost_reply_leaves_one_uncertain_charge_and_its_reservation_until_a_read(home, bank):
    async def look():
        async with bench_at(home) as bench:
            shell = "shell"
            return (
                await bench.runtime.pending(),
                await bench.budget(shell),
                await bench.outcomes(shell),
            )

    charge = "payments", "charge", "--customer", "unlucky", "--cents", 300
    done = cli(home, "x", "--budget", "cents=1000", *charge, check=False)
    assert done.returncode == 1 and "not known whether" in done.stderr
    (pending,), budget, outcomes = asyncio.run(look())
    assert [charge["action"] for charge in bank.charges] == [pending.action_id]
    assert (budget, outcomes) == ({"cents": 700}, ["command_failed"])

    assert "--for reconcile" in cli(home, "ext", "reconcile", check=False).stdout
    ext(home, "allow", "payments", "--for", "reconcile")
    (finding,) = json.loads(cli(home, "ext", "reconcile", "--json").stdout)

    assert finding["settled"] and len(bank.charges) == 1
    assert asyncio.run(look()) == ([], budget, outcomes)


async def test_a_read_that_finds_nothing_sends_nothing_again(home, bank):
    ext(home, "allow", "payments", "--for", "reconcile")
    bank.lock = HoldingLock(free=0)
    with running(host_command(home, FIFTY[0])):
        await eventually(lambda: bank.lock.arrived)

    async with bench_at(home) as bench:
        await eventually(bench.runtime.pending)
    bank.lock.opened.set()

    await eventually(lambda: bank.charges)
    assert bank.lock.arrived == 1
