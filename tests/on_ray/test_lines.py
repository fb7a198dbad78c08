"""A line to a shard, with a stand-in for the actor's handle."""

import asyncio
from types import SimpleNamespace

import pytest

from tenure.adapters.ray import lines
from tests.support.waiting import eventually


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    monkeypatch.setattr(lines, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
async def line(clock):
    def remote(host, messages):
        line.calls.append((messages, asyncio.get_running_loop().create_future()))
        return line.calls[-1][1]

    line = lines.Line(SimpleNamespace(hear=SimpleNamespace(remote=remote)), "host")
    line.calls = []
    line.put(b"first")
    await eventually(lambda: line.calls)
    yield line
    line.close()


async def test_what_piles_up_behind_a_call_goes_in_one_call_and_in_order(line):
    assert line.put(b"second") and line.put(b"third")
    line.calls[0][1].set_result(None)
    await eventually(lambda: len(line.calls) == 2)
    assert line.calls[1][0] == [b"second", b"third"]


async def test_after_a_failed_call_it_takes_nothing_for_a_while(line, clock):
    line.calls[0][1].set_exception(ConnectionError())
    await eventually(lambda: not line.is_sound())
    assert not line.put(b"second")
    clock.now += lines.DOUBT_SECONDS + 1
    assert line.put(b"second")


async def test_while_a_call_is_overdue_it_takes_nothing(line, clock):
    clock.now += lines.DOUBT_SECONDS + 1
    assert not line.put(b"second")
    line.calls[0][1].set_result(None)
    await eventually(lambda: line.put(b"second"))


async def test_it_holds_only_so_much(line):
    largest = bytes(lines.MESSAGE_MAX)
    assert [line.put(largest) for _ in range(3)] == [True, True, False]


async def test_a_take_that_is_cancelled_while_it_gathers_loses_nothing():
    gathering, lull = asyncio.Event(), asyncio.Event()

    async def gather():
        gathering.set()
        await lull.wait()

    outbox = lines.Outbox(gather)
    outbox.put(b"first")
    taking = asyncio.create_task(outbox.take())
    await gathering.wait()
    outbox.put(b"second")
    taking.cancel()
    await asyncio.wait([taking])
    lull.set()
    assert await outbox.take() == [b"first", b"second"]
