"""Finding the turn that takes its host down, without holding up those that ran beside it."""

import asyncio
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tenure.actors import turn_limiter
from tenure.kernel.events import SessionKey
from tenure.kernel.rules.turns import DEATHS_MAX, DEATHS_TO_FAIL
from tenure.testing import throwaway
from tests.simulation.timeline import Timeline
from tests.support.sessions import logged, output
from tests.support.waiting import DEADLINE, eventually


@pytest.fixture
def endless_rounds(monkeypatch):
    """Only `time_is_up` ends a wait. The tests on virtual time have the real timers."""
    monkeypatch.setattr(turn_limiter, "ROUND_SECONDS", 3600)
    monkeypatch.setattr(turn_limiter, "_GATHER_SECONDS", 3600)


async def time_is_up(runtime, waiting):
    """Has the next round begin, once so many turns are waiting for it."""
    system = runtime._current.host.system
    await eventually(lambda: len(system.limiter.quarantine._waiting) == waiting)
    system.ports.scheduler.soon(system.limiter.quarantine._next_round)


async def innocents_after_two_crashes(runtime, running, count):
    sessions = [runtime.session(str(number)) for number in range(count)]
    for session in sessions:
        await session.send("go", input_id="m")
    for _ in range(2):
        await eventually(lambda: len(running) == count)
        await runtime.crash()
    await time_is_up(runtime, waiting=count)
    return sessions


def waiting_agent(world, running):
    async def wait(id):
        running.add(id)
        try:
            await world.wait(f"gate {id}")
        finally:
            running.discard(id)

    async def agent(turn):
        await turn.step("model", wait, turn.session_id)

    return agent


async def test_suspects_resume_in_halves_and_the_rest_say_why_they_wait(world, endless_rounds):
    running = set()
    async with throwaway(waiting_agent(world, running)) as runtime:
        sessions = await innocents_after_two_crashes(runtime, running, 12)
        await eventually(lambda: len(running) == 6)
        first = set(running)
        for session in sessions:
            reason = (await session.snapshot()).waiting_for
            assert ("quarantine" in reason and "2 crashes" in reason) == (session.id not in first)
        for id in first:
            world.open(f"gate {id}")
        await eventually(lambda: len(running - first) == 6)
        world.open_all()
        for session in sessions:
            await output(session, "m")


async def test_a_long_step_holds_the_others_up_for_one_round_at_most(world, endless_rounds):
    running = set()
    async with throwaway(waiting_agent(world, running)) as runtime:
        sessions = await innocents_after_two_crashes(runtime, running, 2)
        [first] = await eventually(lambda: running)
        await time_is_up(runtime, waiting=1)
        await eventually(lambda: len(running) == 2)
        assert await logged(runtime.session(first), "turn.released") == [{"turn": 1, "deaths": 1}]
        world.open_all()
        for session in sessions:
            await output(session, "m")
    assert [len(world.lines(f"gate {id}")) for id in "01"] == [3, 3]


POISONED_APP = """
import asyncio, os, tenure

async def parse():
    await asyncio.sleep(0.06)
    os._exit(9)

async def main():
    async with tenure.open(lambda turn: turn.step("parse", parse), home="home") as runtime:
        session = runtime.session("s", budget={"seconds": 600})
        await session.send("go", input_id="m")
        print((await session.result("m")).error)

asyncio.run(main())
"""


def test_paying_for_its_time_does_not_keep_a_poison_turn_alive():
    command, statuses = [sys.executable, "-c", POISONED_APP], []
    while 0 not in statuses and len(statuses) < 7:
        ended = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE)
        statuses.append(ended.returncode)
    assert statuses == [9, 9, 9, 9, 9, 0] and "5 times" in ended.stdout


class Crowd:
    """Turns that need so many seconds for a result, on virtual time, with the real quarantine."""

    def __init__(self, seconds, poison):
        self.seconds, self.poison = seconds, poison
        self.deaths = dict.fromkeys(range(len(seconds)), 2)
        self.crashes, self.longest_wait, self.failed = 2, 0.0, []

    def run(self):
        while self.deaths:
            assert self.crashes < 100
            self._start_host()
        return self

    def _start_host(self):
        timeline, alone = Timeline(), {}
        loop = timeline.new_loop()
        scheduler = SimpleNamespace(later=loop.call_later, monotonic=loop.time)
        limiter = turn_limiter.TurnLimiter(10_000, scheduler, lambda key: loop.call_soon(wake, key))

        def wake(key):
            if key.id in alone and limiter.quarantine.take_release(key):
                alone[key.id] = False
                self.deaths[key.id] -= 1
                if self.deaths[key.id] < 2:
                    limiter.quarantine.leave(key)
            elif (
                key.id not in alone
                and key.id in self.deaths
                and limiter.take(key, self.deaths[key.id])
            ):
                alone[key.id] = limiter.quarantine.is_alone(key)
                self.longest_wait = max(self.longest_wait, loop.time())
                loop.call_later(self.seconds[key.id], end, key)

        def end(key):
            if key.id != self.poison:
                del self.deaths[key.id], alone[key.id]
                return limiter.give_back(key)
            loop.killed, self.crashes = True, self.crashes + 1
            for id in alone:
                self.deaths[id] += 1
                if self.deaths[id] >= (DEATHS_TO_FAIL if alone[id] else DEATHS_MAX):
                    self.failed.append(id)
                    del self.deaths[id]
            return None

        for id in self.deaths:
            loop.call_soon(wake, SessionKey("default", id))
        while timeline.step():
            pass
        asyncio._set_running_loop(None)
        assert not timeline.errors


def crowds(count, step, fuse):
    for poison in (0, count // 3, count - 1):
        yield Crowd([fuse if number == poison else step for number in range(count)], poison).run()


@pytest.mark.parametrize("count", [2, 12, 500])
@pytest.mark.parametrize("step", [2, 60, 3600])
@pytest.mark.parametrize(("fuse", "crashes"), [(0.1, 7), (20, 12)])
def test_only_the_culprit_fails_and_no_one_waits_past_the_limit(count, step, fuse, crashes):
    for crowd in crowds(count, step, fuse):
        assert crowd.failed == [crowd.poison] and crowd.crashes <= crashes
        assert crowd.longest_wait < turn_limiter.WAIT_MAX + 0.001


def test_the_crashes_end_even_if_no_round_is_long_enough_to_tell():
    for crowd in crowds(12, 3600, 2 * turn_limiter.WAIT_MAX):
        assert crowd.poison in crowd.failed and crowd.crashes < 3 * DEATHS_MAX
