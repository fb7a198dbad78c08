"""Guards on speed that count, and do not time: commits, reads, calls and imports."""

import asyncio
import dataclasses
import subprocess
import sys
import threading
from collections import Counter
from contextlib import asynccontextmanager, closing
from pathlib import Path

import pytest

import tenure
from tenure.adapters.sqlite.store import SqliteStore
from tenure.host.host import Host
from tenure.host.settings import load_settings
from tenure.journal.loading import load
from tenure.kernel.events import SessionKey
from tenure.ports.store import Row
from tenure.turn.calls.open_call import OpenCall
from tests.store.appends import append, event, summary
from tests.support.sessions import nodes, output_of
from tests.support.waiting import DEADLINE, eventually

READS = "head", "checkpoint", "events", "events_at", "row", "rows", "summary"
"""The store's ways to read one session."""


class CountedStore:
    def __init__(self):
        self.commits, self.reads = [], Counter()
        self.writable = threading.Event()
        self.writable.set()

    def adapt(self, ports):
        self._store, self.blobs = ports.store, ports.blobs
        return dataclasses.replace(ports, store=self)

    def append(self, appends):
        self.commits.append(appends)
        assert self.writable.wait(DEADLINE)
        return self._store.append(appends)

    def __getattr__(self, name):
        method = getattr(self._store, name)

        def read(*arguments):
            found = method(*arguments)
            self.reads[name] += len(found) if isinstance(found, list) else 1
            return found

        return read if name in READS else method


@asynccontextmanager
async def counting(agent, home):
    store = CountedStore()
    async with Host({"default": agent}, load_settings({"home": home}), store.adapt) as host:
        yield host.runtime(), store


async def add_one(number: int) -> int:
    return number + 1


async def calls(turn):
    kind, count = turn.inputs[0]
    number = 0
    for _ in range(count):
        number = await getattr(turn, kind)("add", add_one, number)
    return number


@pytest.mark.parametrize(
    ("kind", "count", "commits"), [("step", 0, 2), ("step", 3, 5), ("effect", 3, 8)]
)
async def test_a_turn_is_two_commits_a_step_one_more_and_an_effect_two(home, kind, count, commits):
    async with counting(calls, home) as (runtime, store):
        assert await output_of(runtime.session("s"), [kind, count]) == count
        assert len(store.commits) == commits


async def test_the_start_of_a_slow_step_takes_no_commit_of_its_own(home, monkeypatch):
    async def slow():
        await eventually(lambda: announced)

    async def agent(turn):
        await turn.step("slow", slow)

    announced, announce = [], OpenCall.announce
    monkeypatch.setattr(OpenCall, "announce", lambda call: announced.append(announce(call)))
    async with counting(agent, home) as (runtime, store):
        await output_of(runtime.session("s"))
        _, [step], _ = store.commits
        assert [event.type for event in step.events] == ["item.started", "item.completed"]


async def test_a_session_in_memory_takes_a_turn_without_a_read(home):
    async with counting(calls, home) as (runtime, store):
        session = runtime.session("s")
        await output_of(session, ["step", 3])
        store.reads.clear()
        assert await output_of(session, ["step", 3]) == 3
        assert not store.reads


async def test_an_input_id_of_the_callers_own_takes_no_read(home):
    async with counting(calls, home) as (runtime, store):
        session = runtime.session("s")
        await output_of(session, ["step", 0])
        store.reads.clear()
        for number in range(100):
            await session.result((await session.send(["step", 0], input_id=f"m{number}")).input_id)
        assert not store.reads


async def test_a_run_of_duplicates_costs_one_refused_commit(home):
    async with counting(calls, home) as (runtime, store):
        session = runtime.session("s")
        for number in range(200):
            await session.result((await session.send(["step", 0], input_id=f"m{number}")).input_id)
        store.commits.clear()
        for number in range(200):
            assert (await session.send(["step", 0], input_id=f"m{number}")).duplicate
        assert len(store.commits) == 1


async def test_writes_that_wait_share_two_commits_so_that_half_can_work_meanwhile(home):
    async def waiting_writes():
        return next(node.mailbox for node in nodes(await runtime.tree()) if node.path == "/journal")

    async def all_wait():
        return await waiting_writes() == 100

    async def idle(turn):
        await asyncio.Event().wait()

    async with counting(idle, home) as (runtime, store):
        store.writable.clear()
        first = asyncio.create_task(runtime.session("first").send("go"))
        await eventually(lambda: store.commits)
        rest = asyncio.gather(*(runtime.session(str(n)).send("go") for n in range(99)))
        await eventually(all_wait)
        store.writable.set()
        await asyncio.gather(first, rest)
        assert list(map(len, store.commits)) == [1, 50, 49]


async def test_waking_reads_as_little_of_a_long_session_as_of_a_short_one(home):
    async with counting(calls, home) as (runtime, _):
        for name, turns in ("short", 10), ("long", 300):
            for _ in range(turns):
                await output_of(runtime.session(name), ["step", 3])
    async with counting(calls, home) as (runtime, store):
        read = {}
        for name in "short", "long":
            store.reads.clear()
            await runtime.session(name).send(["step", 0])
            read[name] = store.reads.total()
        assert 0 < read["long"] <= read["short"]


async def test_waking_after_a_crash_reads_only_the_end_of_a_long_session(home):
    async with counting(calls, home) as (runtime, store):
        for _ in range(100):
            await output_of(runtime.session("s"), ["step", 3])
        store.reads.clear()
        assert load(store, store.blobs, SessionKey("default", "s")).session.seq > 900
        assert store.reads.total() < 300


def test_a_commit_is_as_much_work_for_sqlite_in_a_full_store_as_in_a_small_one(tmp_path):
    def appends(tenant, count, **parts):
        parts |= {"rows": [Row("items", "i", b"{}")], "summary": summary(), "checkpoint": event(1)}
        return [append(SessionKey(tenant, str(n)), **parts) for n in range(count)]

    def instructions(tenant):
        ticks = []

        def tick():
            ticks.append(None)
            return False

        with store.connections.writing() as writer:
            writer.set_progress_handler(tick, 1)
        assert all(store.append(appends(tenant, 10, clear="all", set_aside=(1, 1))))
        writer.set_progress_handler(None)
        return len(ticks)

    with closing(SqliteStore(tmp_path / "tenure.db")) as store:
        small = instructions("small")
        store.append(appends("others", 2000))
        assert 0 < instructions("full") < 1.1 * small


async def test_a_turn_of_three_steps_takes_under_a_thousand_calls_of_tenures_own(home):
    package, made = str(Path(tenure.__file__).parent), [0]

    def profile(frame, event, _):
        made[0] += event == "call" and frame.f_code.co_filename.startswith(package)

    threading.setprofile(profile)
    sys.setprofile(profile)
    try:
        async with tenure.open(calls) as runtime:
            session = runtime.session("s")
            await output_of(session, ["step", 3])
            made[0] = 0
            for _ in range(100):
                await output_of(session, ["step", 3])
            each = made[0] / 100
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    assert 100 < each < 1000


FIRST_RESULT = """
import asyncio, sys
before = set(sys.modules)
import tenure

async def add_one(number: int) -> int:
    return number + 1

async def agent(turn):
    return await turn.step("add", add_one, 1)

async def main():
    async with tenure.open(agent) as runtime:
        session = runtime.session("s")
        assert (await session.result((await session.send("")).input_id)).output == 2

asyncio.run(main())
print(*set(sys.modules) - before)
"""


def test_the_first_result_imports_nothing_that_only_other_features_need():
    loaded = set(subprocess.check_output([sys.executable, "-c", FIRST_RESULT], text=True).split())
    assert "tenure.observability.monitor" in loaded
    assert 50 < sum(name.startswith("tenure.") for name in loaded) <= 170
    assert not loaded & {
        *("click", "httpx", "psycopg", "pydantic", "ray", "redis", "rich", "starlette"),
        *("http.client", "opentelemetry", "prometheus_client", "structlog", "tomllib"),
        *("tenure.observability.operations", "tenure.observability.smoke", "tenure.cluster.peers"),
    }
