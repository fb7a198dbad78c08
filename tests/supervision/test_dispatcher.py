"""Work that an event loop defers keeps its place in the queue, and is never left there."""

import asyncio
import threading
from contextlib import closing

import pytest

from tenure.adapters.dispatcher import Dispatcher
from tests.support.waiting import DEADLINE


@pytest.fixture
def dispatcher():
    with closing(Dispatcher()) as dispatcher:
        yield dispatcher


async def test_deferred_work_runs_by_the_loops_next_pass(dispatcher):
    ran = []
    for number in range(3):
        dispatcher.defer(ran.append, number)
        await asyncio.sleep(0)
        assert ran[-1] == number


async def test_later_work_does_not_overtake_deferred_work(dispatcher):
    ran = []
    dispatcher.defer(ran.append, "first")
    dispatcher.soon(ran.append, "second")
    assert ran == ["first", "second"]


def test_a_thread_with_no_loop_defers_nothing(dispatcher):
    ran = []
    dispatcher.defer(ran.append, "now")
    assert ran == ["now"]


async def test_a_blocked_loop_does_not_hold_up_what_another_defers(dispatcher):
    ran = threading.Event()

    async def other():
        dispatcher.defer(ran.set)

    dispatcher.defer(lambda: None)
    thread = threading.Thread(target=lambda: asyncio.run(other()))
    thread.start()
    assert ran.wait(DEADLINE)
    thread.join()
