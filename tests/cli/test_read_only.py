"""A command that only reads leaves a stopped home as it was: every file, byte and time."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pexpect
import pytest
from click.testing import CliRunner

import tenure
from tenure.cli.main import tenure as cli
from tenure.cli.options import open_runtime
from tests.cli.app import agent
from tests.cli.commands import TENURE, command, jsonl, parsed, reported, run
from tests.protocol.hosts import environment
from tests.support.sessions import output_of, question
from tests.support.waiting import DEADLINE
from tests.upgrade.releases import RELEASES, unpack_home

HOME = Path(".tenure")
READS = [
    *("sessions", "sessions --state RUNNING", "pending", "pending SESSION", "show SESSION"),
    *("tail SESSION", "tree", "audit", "verify", "token list", "projection list"),
    *("backup copy", "export copy.jsonl", "prune --older-than 0 --dry-run"),
    *("ext list", "ext trust", "sessions --agent default"),
    *("schedule list", "history SESSION", "limits", "sessions --count", "sessions --order recent"),
]
DOCTOR = ["doctor", "doctor --print-plan", "doctor --export bundle.json"]


def stopped():
    run(jsonl(("s", "hi"), ("t", "doubt 1")), "--jsonl")


def crashed():
    """The last commits are only in the write-ahead log, and an effect seems to be running."""
    assert run("die 7\n", "--session=s").returncode == -9
    assert (HOME / "tenure.db-wal").stat().st_size


def copied_after_a_crash():
    crashed()
    for name in "tenure.db-shm", "lock":
        (HOME / name).unlink()


def of_the_old_release():
    unpack_home(RELEASES[0] / "sqlite-stopped.tar.xz", HOME)


def crashed_in_the_old_release():
    unpack_home(RELEASES[0] / "sqlite-killed.tar.xz", HOME)


def files(home=HOME):
    return {
        str(path): (path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in (home, *home.rglob("*"))
    }


def read_everything(lines):
    """Runs in a process of its own, so that it can do without root's rights."""
    before = files()
    if not os.access(HOME, os.W_OK):
        assert "not a writable folder" in command("doctor", status=78)
    session = reported("sessions")[0]["id"]
    for line in lines:
        done = CliRunner().invoke(cli, line.replace("SESSION", session).split())
        assert done.exit_code == 0, (line, done.output, done.exception)
        assert files() == before, line


@pytest.mark.parametrize("writable", [True, False], ids=["writable", "read-only"])
@pytest.mark.parametrize(
    "leave",
    [stopped, crashed, copied_after_a_crash, of_the_old_release, crashed_in_the_old_release],
)
def test_no_reading_command_changes_the_home(leave, writable):
    leave()
    child = [sys.executable, "-m", __name__, json.dumps(READS + DOCTOR * writable)]
    if not writable:
        subprocess.run(["chmod", "-R", "a-w", HOME], check=True)
        if os.geteuid() == 0:
            child[:0] = shutil.which("setpriv"), "--bounding-set=-dac_override"
    before = files()
    done = subprocess.run(child, env=environment(), capture_output=True, timeout=4 * DEADLINE)
    assert done.returncode == 0, done.stderr.decode()
    assert files() == before


def test_looking_at_extensions_and_projections_changes_nothing():
    crashed()
    command("ext", "init", "hello")
    command("ext", "install", "./hello")
    before = files()
    assert "hello" in command("ext", "list")
    assert "hello" in command("ext", "explain", "hello")
    assert "NOT_FOUND" in command("projection", "dead-letters", "none", status=1)
    assert files() == before


def test_top_changes_nothing(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    crashed()
    before = files()
    with pexpect.spawn(TENURE[0], [*TENURE[1:], "top"], timeout=DEADLINE) as terminal:
        terminal.expect_exact("WAITING_APPROVAL")
        terminal.send("q")
        terminal.expect(pexpect.EOF)
    assert files() == before


def test_an_empty_folder_stays_empty_and_the_doctor_makes_no_home():
    command("doctor")
    assert not HOME.exists()
    HOME.mkdir()
    assert reported("sessions") == reported("pending") == []
    assert not list(HOME.iterdir())


def test_a_crashed_home_lists_the_question_that_its_next_start_commits():
    crashed()
    events = parsed(command("tail", "s", "--json"))
    assert events[-1]["type"] == "item.started"
    (listed,) = reported("pending")
    assert reported("pending", "s")[0]["id"] == listed["id"]
    (session,) = reported("sessions", "--state", "WAITING_APPROVAL")
    assert session["pending"] == 1 and reported("sessions", "--state", "RUNNING") == []

    async def start():
        async with tenure.open(agent) as runtime:
            return await question(runtime.session("s"))

    assert asyncio.run(start()).id == listed["id"]


CLOSES_AND_DIES = """
import asyncio, os, tenure

async def main():
    running = asyncio.Event()

    async def hang():
        running.set()
        await asyncio.Event().wait()

    async def support(turn):
        await turn.effect("notify", hang, idempotent=True)

    async with tenure.open({"support": support}) as runtime:
        await runtime.session("s").send("hi")
        await running.wait()
        await runtime.session("s").close()
        os._exit(0)

asyncio.run(main())
"""


def test_a_turn_that_has_yet_to_clean_up_is_not_shown_as_ended():
    child = [sys.executable, "-c", CLOSES_AND_DIES]
    subprocess.run(child, env=environment(), check=True, timeout=DEADLINE)
    assert [session["state"] for session in reported("sessions")] == ["DRAINING"]
    assert reported("pending") == []


async def test_a_reader_of_a_crashed_home_follows_a_host_that_starts_later():
    await asyncio.to_thread(crashed)
    async with open_runtime(HOME) as reader:
        (listed,) = await reader.pending()
        async with tenure.open(agent) as runtime:
            await runtime.session("s").resolve(listed.id, "fail")
            await output_of(runtime.session("new"), "hi")
            assert await reader.pending() == []
        assert [session.id for session in await reader.sessions()] == ["new", "s"]


async def test_reads_are_sound_while_other_processes_start_write_and_stop():
    await asyncio.to_thread(stopped)
    for turns in range(2, 5):
        async with open_runtime(HOME) as reader:
            writing = asyncio.create_task(asyncio.to_thread(run, "again\n", "--session=s"))
            while not writing.done():
                assert (await reader.session("s").snapshot()).turns in (turns - 1, turns)
            assert writing.result().returncode == 0, writing.result().stderr
            assert (await reader.session("s").snapshot()).turns == turns


async def test_an_effect_that_a_silent_host_is_running_is_not_taken_for_lost():
    async with tenure.open(agent) as runtime:
        await runtime.session("s").send("slow 7")
        async for event in runtime.session("s").events(follow=True):
            if event.type == "item.started":
                break
        assert await asyncio.to_thread(reported, "pending") == []
        Path("open").touch()


if __name__ == "__main__":
    read_everything(json.loads(sys.argv[1]))
