import inspect
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import tenure
from tests.protocol.app import AGENTS
from tests.protocol.hosts import APP
from tests.support.waiting import DEADLINE, until


@pytest.fixture(params=["open", "spawn", "connect"])
def runtime(request, home):
    if request.param == "spawn":
        with tenure.sync.spawn(APP, home=home) as runtime:
            yield runtime
    else:
        with (
            tenure.sync.open(AGENTS, home=home, listen="127.0.0.1:0") as embedded,
            tenure.sync.connect(home=home) as connected,
        ):
            yield embedded if request.param == "open" else connected


def test_every_member_of_the_async_api_has_its_blocking_twin():
    for theirs, ours in (
        (tenure.Runtime, tenure.sync.Runtime),
        (tenure.Session, tenure.sync.Session),
    ):
        for name, member in vars(theirs).items():
            if not name.startswith("_"):
                twin = inspect.signature(getattr(ours, name)).parameters
                assert list(twin) == list(inspect.signature(member).parameters)


def test_many_threads_send_stream_and_approve(runtime, world):
    def echo(number):
        session = runtime.session()
        return session.result(session.send(number).input_id).output

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(echo, range(40))) == list(range(40))

    world.open_all()
    session = runtime.session("s", agent="talk")
    session.send(str(world.folder), input_id="m")
    asked = next(e for e in session.events(follow=True) if e.type == "approval.requested")
    session.approve(asked.payload["id"])
    assert "".join(session.stream("m")) == "One 😀 two three."
    with pytest.raises(tenure.NotFound):
        session.fork().deny("made up")


def test_a_tenants_runtime_blocks_too_and_closes_nothing(runtime):
    with runtime.tenant("acme") as acme:
        acme.session("s").create()
        assert [session.id for session in acme.sessions()] == ["s"]
    assert runtime.sessions() == []


def test_closing_frees_a_waiting_thread_and_leaves_none_behind(home):
    before = set(threading.enumerate())
    runtime = tenure.sync.open(AGENTS, home=home)
    session = runtime.session("s", agent="ask")
    session.send("?", input_id="m")
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(session.result, "m")
        until(runtime._inner.service.parts.hub.followed)
        runtime.close()
        assert isinstance(waiting.exception(DEADLINE), tenure.DependencyUnavailable)
    with pytest.raises(tenure.DependencyUnavailable):
        session.snapshot()
    until(lambda: set(threading.enumerate()) <= before)


@pytest.mark.parametrize("entry", [f"spawn({APP!r})", "open(lambda turn: turn.text)"])
def test_a_script_that_never_closes_its_runtime_ends_cleanly(entry):
    script = f"""
import tenure
session = tenure.sync.{entry}.session("s")
print(session.result(session.send("hi").input_id).output)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=DEADLINE)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"hi\n", b"")
