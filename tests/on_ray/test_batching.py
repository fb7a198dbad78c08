"""Sending to a shard, with a stand-in for the actor's handle."""

import asyncio
from types import SimpleNamespace

import pytest

from tenure.adapters.ray import batching
from tests.support.waiting import eventually


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    monkeypatch.setattr(batching, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
async def sender(clock):
    def remote(host, messages):
        sender.calls.append((messages, asyncio.get_running_loop().create_future()))
        return sender.calls[-1][1]

    sender = batching.ShardSender(SimpleNamespace(deliver=SimpleNamespace(remote=remote)), "host")
    sender.calls = []
    sender.put(b"first")
    await eventually(lambda: sender.calls)
    yield sender
    sender.close()


async def test_what_piles_up_behind_a_call_goes_in_one_call_and_in_order(sender):
    assert sender.put(b"second") and sender.put(b"third")
    sender.calls[0][1].set_result(None)
    await eventually(lambda: len(sender.calls) == 2)
    assert sender.calls[1][0] == [b"second", b"third"]


async def test_after_a_failed_call_it_takes_nothing_for_a_while(sender, clock):
    sender.calls[0][1].set_exception(ConnectionError())
    await eventually(lambda: not sender.is_healthy())
    assert not sender.put(b"second")
    clock.now += batching.SUSPECT_SECONDS + 1
    assert sender.put(b"second")


async def test_while_a_call_is_overdue_it_takes_nothing(sender, clock):
    clock.now += batching.SUSPECT_SECONDS + 1
    assert not sender.put(b"second")
    sender.calls[0][1].set_result(None)
    await eventually(lambda: sender.put(b"second"))


async def test_it_holds_only_so_much(sender):
    largest = bytes(batching.MESSAGE_MAX)
    assert [sender.put(largest) for _ in range(3)] == [True, True, False]


async def test_a_take_that_is_cancelled_while_it_gathers_loses_nothing():
    gathering, lull = asyncio.Event(), asyncio.Event()

    async def gather():
        gathering.set()
        await lull.wait()

    outbox = batching.MessageBatcher(gather)
    outbox.put(b"first")
    taking = asyncio.create_task(outbox.take())
    await gathering.wait()
    outbox.put(b"second")
    taking.cancel()
    await asyncio.wait([taking])
    lull.set()
    assert await outbox.take() == [b"first", b"second"]
