import asyncio
import getpass
import json
import tomllib
from pathlib import Path

import pytest

import tenure
from tenure.host.assembly import as_toml, settings_of
from tenure.host.settings import load_settings
from tests.observability.support import APP, QUICK, ask, command, get, host_log, host_of
from tests.protocol.hosts import environment, sidecar
from tests.support.servers import PASSWORD, free_port
from tests.support.waiting import eventually


def test_the_plan_pasted_back_gives_the_same_plan(tmp_path):
    settings = {"queue_max": 7, "listen": "127.0.0.1:0", "allowed_hosts": "a,b", "retention": 60}
    first = command("doctor", "--print-plan", "--home", 'ho"me é\\', env=environment(**settings))
    assert tomllib.loads(first.stdout).items() >= {"queue_max": 7, "retention": 60}.items()
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "tenure.toml").write_text(first.stdout)
    assert command("doctor", "--print-plan", cwd=elsewhere).stdout == first.stdout


def test_a_password_in_the_plan_becomes_a_reference():
    settings = load_settings({"store": "postgresql://u:hunter2@db/x", "redis": "redis://cache"})
    plan = tomllib.loads(as_toml({"ports": {}, "settings": settings_of(settings, [])}))
    assert (plan["store"], plan["redis"]) == ("env:TENURE_STORE", "redis://cache")


def test_the_exit_status_tells_what_is_down_from_what_cannot_start(home):
    closed = f"tcp://127.0.0.1:{free_port()}"
    down = command("doctor", "--home", home, env=environment(required_endpoints=closed))
    assert down.returncode == 1 and "DOWN" in down.stdout and "refused" in down.stdout
    bad = command("doctor", "--home", home, env=environment(probe_timeout="soon"))
    assert (bad.returncode, bad.stdout) == (78, "") and "probe_timeout" in bad.stderr


async def test_smoke_on_a_stopped_home_runs_none_of_the_users_turns(home):
    async with host_of(home) as host:
        await host.runtime().session("s").send("wait gate")
    Path("gate").touch()
    (home / "extensions").mkdir()
    done = command("doctor", "--smoke", "--json", "--home", home, env=environment(**QUICK))
    report = json.loads(done.stdout)
    assert [probe["status"] for probe in report["smoke"]] == ["passed"] * 4 and not done.returncode
    assert "system.probe.synthetic" in [event["type"] for event in host_log(home)]
    after = json.loads(command("doctor", "--json", "--home", home).stdout)["store"]["sessions"]
    assert sum(after.values()) == 1 and not after["FAILED"]
    assert "turn.ended" not in command("tail", "s", "--json", "--home", home).stdout


async def test_smoke_on_a_running_host_finds_what_readiness_does_not(home, tmp_path):
    async def is_ready():
        return (await get(f"{host.url}/readyz")).status_code == 200

    async with sidecar(APP, home, probe_smoke=True, **QUICK) as host:
        await eventually(is_ready)  # Its endpoint is published before its recovery ends.
        assert (await get(f"{host.url}/readyz?smoke=full", host.token)).status_code == 200
        (home / "blobs").rmdir()
        (home / "blobs").touch()
        assert (await get(f"{host.url}/readyz")).status_code == 200
        assert (await get(f"{host.url}/readyz?smoke=full", host.token)).status_code == 503
        done = await asyncio.to_thread(command, "doctor", "--smoke", "--home", home)
    rows = [line.split()[:2] for line in done.stdout.splitlines()]
    assert done.returncode == 1 and ["blobs", "failed"] in rows and ["agent", "passed"] in rows


async def test_smoke_is_off_by_default(home):
    async with host_of(home) as host:
        with pytest.raises(tenure.UnsupportedCapability, match="probe_smoke"):
            await host.operations.readiness(True)


async def test_no_planted_secret_is_in_the_bundle(tmp_path, postgres_url):
    home, out = tmp_path / "users" / "margaret" / "home", tmp_path / "bundle.json"
    home.parent.mkdir(parents=True)
    (blobs := home.parent / "a-file").touch()  # So that a probe's error names the path.
    settings = {
        "store": postgres_url,
        "blobs": blobs,
        "required_endpoints": f"http://127.0.0.1:{free_port()}/hooks/opensesame",
    }
    async with (
        sidecar(APP, home, **settings) as host,
        tenure.connect(host.url, token=host.token, tenant="acmecorp") as runtime,
    ):
        assert "swordfish" in (await ask(runtime, "fail swordfish", "+44 7700 900123")).error
        await runtime.session("+44 7700 900124").send("ask rosebud")
        await runtime.session("+44 7700 900125").send("wait xyzzy")
        await eventually(runtime.pending)
        assert "margaret" in json.dumps(await runtime.diagnostics())
        await asyncio.to_thread(command, "doctor", "--home", home, "--export", out)
    text = out.read_text()
    planted = PASSWORD, host.token, "opensesame", "swordfish", "rosebud", "xyzzy", "7700 900"
    for secret in (*planted, "margaret", "acmecorp", f"/{getpass.getuser()}/", str(tmp_path)):
        assert secret not in text
    bundle = json.loads(text)
    assert bundle["diagnostics"]["counters"]["turns"]["failed"] == 1
    assert "system.capability.degraded" in [event["type"] for event in bundle["host_log"]]
    sessions = next(node for node in bundle["tree"]["children"] if node["name"] == "sessions")
    assert sessions["children"][0]["children"] and bundle["threads"]


async def test_an_actors_error_reaches_the_bundle_as_its_class_alone(home):
    def crash():
        raise ValueError("swordfish")

    async with host_of(home) as host:
        host.system.ports.scheduler.soon(host.system.tree.root.child("timers").tell, crash)
        await eventually(lambda: host.meters.restarts["timers"])
        text = json.dumps(await host.operations.bundle())
    assert '"last_error": "ValueError"' in text and "swordfish" not in text
