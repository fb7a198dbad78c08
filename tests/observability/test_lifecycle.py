import asyncio
import dataclasses
import json
import logging
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import tenure
from tenure.ports.store import StoreDown
from tests.observability.support import (
    APP,
    ask,
    becomes,
    command,
    get,
    host_log,
    host_of,
    logged,
    web_service,
)
from tests.protocol.hosts import sidecar
from tests.support import servers
from tests.support.waiting import DEADLINE, eventually

STAGES = ["plan", "plugins", "ports", "probes", "listen", "recovery"]
LISTEN = "127.0.0.1:0"


class Faulty:
    """A store that calls `before[method]()` first."""

    def __init__(self, **before):
        self.before = before

    def adapt(self, ports):
        self._store = ports.store
        return dataclasses.replace(ports, store=self)

    def __getattr__(self, name):
        def call(*arguments):
            self.before.get(name, lambda: None)()
            return getattr(self._store, name)(*arguments)

        return call


def disk_full():
    raise StoreDown("The disk is full.")


async def readyz(host):
    return (await get(f"{host.serving.url}/readyz")).status_code


async def test_a_run_is_told_in_the_host_log_and_in_logs(home, caplog):
    caplog.set_level(logging.INFO, "tenure")
    async with host_of(home) as host:
        await eventually(lambda: len(host_log(home)) == 4)  # They do not wait for the stop.
        assert list((await host.runtime().diagnostics())["stages"]) == STAGES
    assert (await host.runtime().diagnostics())["state"] == "Stopped"
    assert [(event["seq"], event["type"]) for event in host_log(home)] == [
        (1, "system.started"),
        (2, "system.assembly.plan.created"),
        (3, "system.capability.probed"),
        (4, "system.ready"),
        (5, "system.stopped"),
    ]
    stages = logged(caplog, "host.stage")
    assert [line["stage"] for line in stages] == STAGES and stages[2]["seconds"] > 0
    moves = [line["target"] for line in logged(caplog, "host.state.changed")]
    assert moves == ["Ready", "Draining", "Stopped"]


async def test_neither_the_start_nor_a_turn_waits_for_the_host_log_or_a_probe(home):
    released = threading.Event()
    store = Faulty(log_host=released.wait, probe=released.wait)
    async with host_of(home, store.adapt) as host:
        assert (await ask(host.runtime(), "say hi")).output == "HI"
        released.set()


async def test_an_operators_command_adds_nothing_to_the_host_log(home):
    async with host_of(home):
        pass
    before = host_log(home)
    assert command("sessions", "--home", home).returncode == 0
    assert host_log(home) == before


async def test_it_is_alive_but_not_ready_until_it_has_recovered(home):
    released = threading.Event()
    host = host_of(home, Faulty(unfinished=released.wait).adapt, listen=LISTEN)
    starting = asyncio.create_task(host.__aenter__())
    try:
        await eventually(lambda: host.serving)
        assert await readyz(host) == 503
        assert (await get(f"{host.serving.url}/healthz")).json() == {"status": "alive"}
    finally:
        released.set()
        await starting
    assert await readyz(host) == 200
    await host.__aexit__()


async def test_a_full_disk_degrades_the_host_until_it_takes_writes_again(home):
    store = Faulty()
    async with host_of(home, store.adapt, listen=LISTEN) as host:
        store.before = dict.fromkeys(("append", "probe", "log_host"), disk_full)
        await becomes(host, "Degraded")  # With no input to find out by.
        assert await readyz(host) == 503
        assert (await get(f"{host.serving.url}/healthz")).status_code == 200
        assert (await host.runtime().session("s").send("hi")).code == "DEPENDENCY_UNAVAILABLE"
        store.before = {}
        await becomes(host, "Ready")
        assert await readyz(host) == 200
    lost = next(event for event in host_log(home) if event["type"] == "system.capability.degraded")
    assert (lost["payload"]["name"], lost["payload"]["cause"]) == ("store", "The disk is full.")


async def test_a_required_endpoint_decides_readiness_and_stops_no_turn(home):
    with web_service() as model:
        model.status = 503
        urls = f"{model.url}/health, tcp://127.0.0.1:{model.server_port}"
        async with host_of(home, listen=LISTEN, required_endpoints=urls) as host:
            assert host.lifecycle.state == "Degraded"
            assert (await get(f"{host.serving.url}/readyz")).json() == {"status": "not ready"}
            capabilities = (await host.diagnostics())["capabilities"]
            assert [each["up"] for each in capabilities] == [True, False, True]
            assert (await ask(host.runtime(), "say hi")).output == "HI"
            model.status = 401
            await becomes(host, "Ready")
            assert await readyz(host) == 200


@pytest.mark.parametrize(
    "url",
    [
        "model:80",
        "ftp://h",
        "tcp://h",
        "http://",
        "http://h:x",
        "http://u:hunter2@h",
        "http://h?k=hunter2",
    ],
)
async def test_a_bad_endpoint_stops_the_start_and_is_not_echoed(home, url):
    with pytest.raises(tenure.CannotStart, match="required_endpoints") as refusal:
        host_of(home, required_endpoints=url)
    assert "hunter2" not in str(refusal.value)


async def test_a_probe_that_hangs_is_down_and_is_not_run_again_meanwhile(home):
    released, calls = threading.Event(), []
    store = Faulty(probe=lambda: (calls.append(1), released.wait()))
    async with host_of(home, store.adapt, listen=LISTEN, probe_timeout=0.3) as host:
        await becomes(host, "Degraded")
        assert (await host.diagnostics())["capabilities"][0]["error"] == "TimeoutError"
        assert len(calls) == 1
        released.set()
        await becomes(host, "Ready")


async def test_without_redis_it_is_degraded_and_still_ready(home, postgres_url):
    with servers.Redis() as redis:
        async with host_of(home, listen=LISTEN, store=postgres_url, redis=redis.url) as host:
            assert host.lifecycle.state == "Ready"
            redis.stop()
            await becomes(host, "Degraded")
            assert await readyz(host) == 200
            assert (await ask(host.runtime(), "say hi")).output == "HI"
            report = await host.diagnostics()
            assert [each["name"] for each in report["capabilities"] if not each["up"]] == ["redis"]
            assert report["store"]["sessions"]["IDLE"] == 1
            await asyncio.to_thread(redis.start)
            await becomes(host, "Ready")


async def test_the_recovery_report_counts_by_class_and_orphans_are_logged(home, caplog):
    async with sidecar(APP, home) as dying:
        sending = ["send", "s", "die", "--home", home]
        sender = subprocess.Popen([sys.executable, "-m", "tenure", *sending])
        assert await asyncio.to_thread(dying.process.wait, DEADLINE) == 9
        sender.kill()
        sender.wait()
    async with host_of(home) as host:
        report = await host.diagnostics()
    found = {kind: count for kind, count in report["recovery"]["classes"].items() if count}
    assert found == {"reused": 1, "needs_confirmation": 1, "orphan": 1}
    assert (report["recovery"]["sessions"], report["store"]["pending"]) == (1, 1)
    assert [line["session"] for line in logged(caplog, "session.orphan.detected")] == ["s"]


async def test_rejections_and_failed_sessions_are_logged(home, caplog):
    caplog.set_level(logging.INFO, "tenure")
    async with host_of(home) as host:
        await ask(host.runtime(), "fail now")
        await host.runtime().session("p").send("wait never")
        await host.runtime().session("p").send("more", policy="reject")
    assert [line["code"] for line in logged(caplog, "input.rejected")] == ["CONFLICT"]
    assert [line["target"] for line in logged(caplog, "session.runner.state.changed")] == ["FAILED"]


def break_invariant(system, *path):
    def broken():
        raise AssertionError("call +1 555 0100")

    actor = system.tree.root
    for name in path:
        actor = actor.child(name)
    system.ports.scheduler.soon(actor.tell, broken)


async def test_a_broken_invariant_fails_the_host_with_an_event_and_a_bundle(home):
    async with host_of(home) as host:
        break_invariant(host.system, "journal")
        await becomes(host, "Failed")
        with pytest.raises(tenure.InternalError):
            await host.runtime().session("s").send("hi")
        assert not (await host.operations.health())[0]
        assert not (await host.operations.readiness(False))[0]
    violated, stopped = host_log(home)[-2:]
    assert (violated["type"], stopped["payload"]["state"]) == (
        "system.invariant.violated",
        "Failed",
    )
    assert violated["payload"]["at"][-1].endswith("in broken")
    text = (home / "failure.json").read_text()
    assert json.loads(text)["diagnostics"]["state"] == "Failed" and "555 0100" not in text


async def test_one_broken_in_a_session_restarts_that_session_alone(home):
    async with host_of(home) as host:
        await ask(host.runtime(), "say hi")
        break_invariant(host.system, "sessions", "default", "s")
        await eventually((home / "failure.json").exists)
        assert (await ask(host.runtime(), "say more")).output == "MORE"
        report = await host.diagnostics()
    assert (report["state"], report["counters"]["violations"]) == ("Ready", 1)


def test_serve_ends_with_an_error_when_its_root_supervisor_gives_up(home):
    Path("doomed.py").write_text("""
from tenure.actors.timers import TimerService
from tenure.observability import lifecycle
from tenure.supervision.supervisor import Supervisor

lifecycle._LAST_WRITE_SECONDS = 60
TimerService.on_start = lambda self: self.after(0.05, lambda: 1 / 0)
Supervisor._delay = lambda self, slot: 0

async def agent(turn): ...
""")
    done = command("serve", "doomed.py:agent", "--home", home)
    assert (done.returncode, done.stdout) == (1, "")
    assert "timers kept ending" in done.stderr
    assert host_log(home)[-1]["payload"]["state"] == "Failed"
    assert (home / "failure.json").exists()
