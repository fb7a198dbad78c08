"""What `tenure.open` refuses, and what it leaves alone."""

import os
import subprocess
import sys
from contextlib import closing

import apsw
import pytest

import tenure
from tests.support.sessions import output, output_of


async def echo(turn):
    return turn.text


async def refusal(agent=echo, **settings):
    with pytest.raises(tenure.TenureError) as raised:
        async with tenure.open(agent, **settings):
            pass
    return raised.value


async def test_a_bad_setting_or_agent_stops_the_start_before_anything_is_made(home):
    assert "'policy'" in str(await refusal(home=home, policy="later"))
    assert "'policy'" in str(await refusal(home=home, polcy="queue"))
    assert "not a function" in str(await refusal(42, home=home))
    assert "no module 'app'" in str(await refusal("app:agent", home=home))
    assert not home.exists()


async def test_a_home_is_private_to_its_owner(home):
    async with tenure.open(echo, home=home) as runtime:
        await output_of(runtime.session(), "large enough for a blob" * 10_000)
        assert [path for path in [home, *home.rglob("*")] if path.stat().st_mode & 0o077] == []


async def test_a_second_runtime_on_a_home_is_a_conflict_and_does_not_free_its_lock(home, tmp_path):
    (tmp_path / "alias").symlink_to(home)
    rival = "import asyncio, tenure; asyncio.run(tenure.open(str, home='home').__aenter__())"
    async with tenure.open(echo, home=home) as runtime:
        error = await refusal(home=tmp_path / "alias")
        assert error.code == "CONFLICT" and f"pid {os.getpid()}" in error.message
        ran = subprocess.run([sys.executable, "-c", rival], capture_output=True, text=True)
        assert f"pid {os.getpid()}" in ran.stderr
        assert await output_of(runtime.session(), "still here") == "still here"


@pytest.mark.parametrize("place", ["file", "file/home"])
async def test_a_home_that_cannot_be_written_is_named(tmp_path, place):
    (tmp_path / "file").write_text("mine")
    error = await refusal(home=place)
    assert isinstance(error, tenure.CannotStart) and place in error.message
    assert (tmp_path / "file").read_text() == "mine"


async def test_a_store_from_a_newer_version_is_refused_untouched(home):
    def set_version(version):
        with closing(apsw.Connection(str(home / "tenure.db"))) as database:
            was = database.pragma("user_version")
            database.pragma("user_version", version)
        return was

    async with tenure.open(echo, home=home) as runtime:
        await output_of(runtime.session("s"), "kept", input_id="m")
    ours = set_version(999)
    saved = (home / "tenure.db").read_bytes()
    error = await refusal(home=home)
    assert isinstance(error, tenure.CannotStart) and "Upgrade" in error.suggestion
    assert (home / "tenure.db").read_bytes() == saved
    set_version(ours)
    async with tenure.open(echo, home=home) as runtime:
        assert await output(runtime.session("s"), "m") == "kept"


async def test_a_file_that_is_no_store_is_refused_untouched(home):
    home.mkdir()
    (home / "tenure.db").write_text("notes " * 1000)
    assert "tenure.db" in (await refusal(home=home)).message
    assert (home / "tenure.db").read_text() == "notes " * 1000


BAD_CALLS = {
    "events after a fraction": lambda runtime: anext(runtime.session("s").events(after=1.5)),
    "events after nothing": lambda runtime: anext(runtime.session("s").events(after=None)),
    "a negative page": lambda runtime: runtime.sessions(limit=-1),
    "a page as text": lambda runtime: runtime.pending(limit="10"),
    "an unknown state": lambda runtime: runtime.sessions(state="ASLEEP"),
    "a negative tree": lambda runtime: runtime.tree(limit=-1),
    "no path": lambda runtime: runtime.kill(None),
    "an unknown verdict": lambda runtime: runtime.session("s").resolve("id", "maybe"),
    "too much content": lambda runtime: runtime.session("s").send("x" * 2**25),
    "too much metadata": lambda runtime: runtime.session(metadata="x" * 2**16).send("hi"),
}


@pytest.mark.parametrize("call", BAD_CALLS)
async def test_a_bad_argument_is_refused_with_a_way_out(call):
    async with tenure.open(echo) as runtime:
        with pytest.raises(tenure.InvalidArgument) as raised:
            await BAD_CALLS[call](runtime)
        assert raised.value.suggestion
        assert await runtime.sessions() == []


PROGRAM = """
import asyncio, logging, signal, sys, threading, time

def surroundings():
    root = logging.getLogger()
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    return handlers, root.level, root.handlers[:], sys.excepthook, sys.getswitchinterval()

async def agent(turn):
    await turn.step("fail", lambda: 1 / 0)

async def main():
    before = surroundings()
    import tenure
    async with tenure.open(agent) as runtime:
        session = runtime.session("s")
        await session.send("go", input_id="m")
        assert (await session.result("m")).outcome == "failed"
        assert (await session.send("other", input_id="m")).status == "rejected"
        await runtime.kill("/journal")
        await session.result((await session.retry()).input_id)
        assert surroundings() == before
    while threading.active_count() > 1:
        await asyncio.sleep(0.01)

asyncio.run(main())
"""


def test_as_a_library_it_prints_nothing_changes_nothing_global_and_leaves_no_thread():
    command = [sys.executable, "-W", "default", "-c", PROGRAM]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, "", "")
