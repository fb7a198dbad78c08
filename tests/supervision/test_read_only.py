"""A store that takes no writes, and its return."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

import tenure
from tenure.host.host import Host
from tenure.host.settings import load_settings
from tenure.ports.store import StoreDown
from tests.support.sessions import log, output, output_of
from tests.support.waiting import eventually


class Unreliable:
    def __init__(self):
        self.down, self.answers_to_lose, self.batches = False, 0, []

    def adapt(self, ports):
        self._store = ports.store
        return replace(ports, store=self)

    def __getattr__(self, name):
        return getattr(self._store, name)

    def probe(self):
        self.append([])

    def append(self, appends):
        if self.down:
            raise StoreDown("The disk is full.", "Make room.")
        self.batches += [append.batch for append in appends]
        written = self._store.append(appends)
        if self.answers_to_lose and appends:
            self.answers_to_lose -= 1
            raise StoreDown("The connection broke.", maybe_written=True)
        return written


@pytest.fixture
def store():
    return Unreliable()


@pytest.fixture
async def runtime(home, world, store):
    async def pay(what):
        if what == "slowly":
            await world.wait()
        return world.write(what)

    async def agent(turn):
        paid = await turn.effect("pay", pay, turn.text)
        world.write(paid, "went on")
        return paid

    async with Host({"default": agent}, load_settings({"home": home}), store.adapt) as host:
        yield host.runtime()
        store.down = False


async def read_only(runtime, wanted=True):
    async def so():
        [journal] = [node for node in (await runtime.tree()).children if node.path == "/journal"]
        return bool(journal.detail.get("read_only")) == wanted

    await eventually(so)


async def test_inputs_are_refused_and_turns_wait_until_the_store_is_back(runtime, store, world):
    session = runtime.session("s")
    await session.send("slowly", input_id="m")
    await world.reached()
    before = await log(session)
    store.down = True
    world.open()
    await read_only(runtime)

    refused = await runtime.session("other").send("go", input_id="n")
    assert (refused.status, refused.code) == ("rejected", "DEPENDENCY_UNAVAILABLE")
    assert "disk is full" in refused.reason and refused.retry_after_ms
    with pytest.raises(tenure.DependencyUnavailable):
        await session.interrupt()
    assert (await session.snapshot()).state == "RUNNING"
    assert await log(session) == before and not world.lines("went on")

    store.down = False
    assert await output(session, "m") == "slowly"
    assert await output_of(runtime.session("other"), "go", input_id="n") == "go"
    assert world.lines() == ["slowly", "go"]


@pytest.mark.parametrize("path", ["/", "/journal", "/sessions/default/s"])
async def test_an_effects_unwritten_result_outlives_any_actor(runtime, store, world, path):
    session = runtime.session("s")
    await session.send("slowly", input_id="m")
    await world.reached()
    store.down = True
    world.open()
    await read_only(runtime)
    await runtime.kill(path)
    store.down = False
    assert await output(session, "m") == "slowly"
    assert world.lines() == ["slowly"]


async def test_read_only_ends_by_itself_with_nothing_waiting_to_be_written(runtime, store):
    store.down = True
    assert (await runtime.session("s").send("go")).code == "DEPENDENCY_UNAVAILABLE"
    await read_only(runtime)
    store.down = False
    await read_only(runtime, False)
    assert not await runtime.sessions()


async def test_a_commit_whose_answer_is_lost_is_sent_again_under_its_batch_id(
    runtime, store, world
):
    store.answers_to_lose = 2
    receipt = await runtime.session("s").send("go")
    assert (receipt.status, receipt.duplicate) == ("admitted", False)
    assert len(set(store.batches[:3])) == 1
    assert await output(runtime.session("s"), receipt.input_id) == "go"
    assert world.lines() == ["go"]


def can_mount():
    mount = ["unshare", "-rm", "mount", "-t", "tmpfs", "tmpfs", "."]
    try:
        return subprocess.run(mount, capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def test_a_really_full_disk_loses_nothing_and_heals(tmp_path):
    """On a small file system where one may be mounted, and always under a limit on file size."""
    script = [sys.executable, "-m", "tests.supervision.full_disk"]
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=8m x disk && exec "$@"', "-"]
    (tmp_path / "disk").mkdir()
    for command in [[*mounted, *script, "ballast"]] * can_mount() + [[*script, "limit"]]:
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        told = json.loads(done.stdout)
        assert told["violations"] == []
        assert told["acknowledged before"] > 0 and told["acknowledged after"] > 0
        assert told["effects"] == told["acknowledged before"] + told["acknowledged after"]
        assert told["outcomes"] == ["succeeded"]
