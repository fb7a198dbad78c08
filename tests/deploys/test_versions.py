"""The version of an app: how it is worked out, and where a waiting turn wakes."""

import asyncio
import subprocess
import sys
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import pytest

import tenure
from tenure.cluster.membership import HostProfile, Membership
from tenure.host.host import host_of
from tenure.kernel.events import SessionKey
from tenure.kernel.model import TurnRecord
from tests.deploys.shop import held
from tests.support.sessions import logged, output, question
from tests.support.waiting import eventually

FILES = {
    "app.py": "import contextlib, functools, json, pydantic\nfrom desk.agent import agent\n"
    "configured = functools.partial(agent, limit=1)\n"
    "@contextlib.asynccontextmanager\nasync def opened():\n    yield agent\n",
    "desk/__init__.py": "",
    "desk/agent.py": "async def agent(turn, limit=0):\n    import json, lazy as module\n",
    "desk/tools/bank.py": "",
    "lazy.py": "",
    "unrelated.py": "",
}
PRINT_VERSIONS = """
import asyncio, os, sys
from tenure.host.app_version import app_version_of
from tenure.host.apps import open_app

async def main():
    for folder in sys.argv[1:]:
        os.chdir(folder)
        for name in "agent", "configured", "opened":
            async with open_app(f"app:{name}") as agents:
                print(app_version_of(agents))
        for name in "app", "desk", "desk.agent":
            del sys.modules[name]

asyncio.run(main())
"""


def test_the_default_version_covers_the_apps_own_source_and_no_more(tmp_path):
    edits = {
        "same": {},
        "on windows": {name: text.replace("\n", "\r\n") for name, text in FILES.items()},
        "unrelated": {"unrelated.py": "x = 1", "desk/notes.txt": "x"},
        "in the package": {"desk/tools/bank.py": "x = 1"},
        "imported late": {"lazy.py": "x = 1"},
        "where it is put together": {"app.py": FILES["app.py"] + "x = 1"},
    }
    folders = [tmp_path / name for name in ("first", *edits)]
    for folder in folders:
        for name, text in (FILES | edits.get(folder.name, {})).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text.encode())
    found = subprocess.check_output([sys.executable, "-c", PRINT_VERSIONS, *folders]).split()
    changed = [now != found[at % 3] for at, now in enumerate(found)]
    assert {name: changed[3 * at :][:3] for at, name in enumerate(edits, 1)} == {
        "same": [False] * 3,
        "on windows": [False] * 3,
        "unrelated": [False] * 3,
        "in the package": [True] * 3,
        "imported late": [True] * 3,
        "where it is put together": [False, True, True],
    }


@pytest.mark.parametrize("version", [" ", "a\nb", "v" * 129])
async def test_a_version_must_be_a_short_line(version):
    with pytest.raises(tenure.CannotStart, match="printable"):
        async with tenure.open(print, app_version=version):
            pass


async def test_a_version_may_be_a_number_in_a_file():
    Path("tenure.toml").write_text("app_version = 7")
    async with tenure.open(partial(asks, "a")) as runtime:
        await (session := runtime.session()).send("go")
        await question(session)
        assert await runtime.app_versions() == {"7": 1}


async def asks(effect, turn, version=""):
    await turn.effect(effect, str)
    await turn.approve("ok?")
    return version


async def test_a_turn_wakes_on_its_own_version_and_else_on_the_newest_that_fits(postgres_url):
    async def start(version, effect):
        stack = await everything.enter_async_context(AsyncExitStack())
        agent = partial(asks, effect, version=version)
        settings = {"store": postgres_url, "home": version, "app_version": version}
        return stack, await stack.enter_async_context(tenure.open(agent, **settings))

    async def knows_of(count, *runtimes):
        views = [host_of(each).system.peers.membership for each in runtimes]
        await eventually(lambda: all(len(view.others) == count for view in views))

    async def finish(session):
        await session.approve((await question(session)).id)
        return await output(session, "1")

    async with AsyncExitStack() as everything:
        first, runtime = await start("1", "mail")
        for id in "ab":
            await runtime.session(id).send("go", input_id="1")
            await logged(runtime.session(id), "turn.suspended")
        twin, same = await start("1", "mail")
        _, other = await start("2", "notify")
        await knows_of(2, runtime, same, other)
        assert await other.app_versions() == {"1": 2}
        assert [each.app_version for each in await other.sessions()] == ["1", "1"]
        await first.aclose()
        assert await finish(other.session("a")) == "1"

        await twin.aclose()
        finishing = asyncio.create_task(finish(other.session("b")))
        await held(other.session("b"))
        await start("3", "mail")
        assert await finishing == "3"
        assert await other.app_versions() == {}


def test_shards_of_a_turns_own_version_share_it_and_then_those_of_the_newest():
    def shard(name, version, since):
        return HostProfile(name, ["a"], spread=True, app_versions={version: since})

    def places(**turn):
        record = TurnRecord(1, 1, [], [], [], {}, None, 0.0, **turn) if turn else None
        return {view.place(SessionKey("t", str(id)), "a", record) for id in range(50)}

    view = Membership("gateway", HostProfile("gateway", [], spread=False), 30)
    hosts = {"old": ("1", 1), "restarted": ("1", 9), "new": ("2", 5)}
    view.others = {name: shard(name, *about) for name, about in hosts.items()}
    assert places() == {*hosts}
    assert places(app_version="1") == {"old", "restarted"}
    assert places(app_version="0") == places(app_version=None) == {"new"}
    assert places(app_version="1", adopted_by="2") == {"new"}
    assert places(app_version="0", misfits=["2"]) == {"old", "restarted"}
