"""Plugins are built and installed for real, each into a folder of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import tenure
from tenure.host.settings import load_settings
from tenure.host.storage import maintenance
from tenure.host.storage.stores import store_for_tokens
from tests.observability.support import APP, ask, becomes, command, host_log, host_of

ADAPTER = """
class Numbered:
    def __init__(self, settings, built_in):
        self.built_in = built_in

    def new(self):
        return __name__ + self.built_in.new()
"""
ELSEWHERE = """
from pathlib import Path
from tenure.adapters.files import FileBlobs
from tenure.adapters.sqlite.store import SqliteStore

def blobs(settings, built_in):
    return FileBlobs(Path("far").absolute())

def store(settings, built_in):
    return SqliteStore(Path("far.db").absolute())
"""
PROBES = """
from pathlib import Path
import tenure
from tenure.observability import lifecycle

lifecycle._LAST_WRITE_SECONDS = 60  # As `conftest.py` has it, for a host in a process of its own.

def check(name):
    if Path(name + ".down").exists():
        raise OSError("No route for key sk-" + "x" * 30)

search = tenure.Probe(lambda: check("search"), features=("fork", "step:look"))
licence = tenure.Probe(lambda: check("licence"), required=True)
"""
DISTRIBUTIONS = {
    "red": (ADAPTER, {"adapters": {"ids": "red:Numbered"}}),
    "blue": (ADAPTER, {"adapters": {"ids": "blue:Numbered"}}),
    "misfit": (ADAPTER, {"adapters": {"blobs": "misfit:Numbered"}}),
    "partial": (ADAPTER, {"adapters": {"store": "partial:Numbered"}}),
    "cellar": (ELSEWHERE, {"adapters": {"blobs": "cellar:blobs"}}),
    "vault": (ELSEWHERE, {"adapters": {"store": "vault:store"}}),
    "stray": ("", {"adapters": {"storage": "stray:make"}}),
    "broken": ("import not_installed", {"probes": {"gpu": "broken:check"}}),
    "hasty": ("async def check(): ...", {"probes": {"gpu": "hasty:check"}}),
    "watch": (PROBES, {"probes": {"search": "watch:search", "licence": "watch:licence"}}),
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return tmp_path_factory.mktemp("plugins")


@pytest.fixture
def install(site, monkeypatch):
    def install(*names):
        for name in names:
            if not (site / name).exists():
                _build(name, site / f"{name}-source", site / name)
            monkeypatch.syspath_prepend(site / name)
            monkeypatch.setenv("PYTHONPATH", str(site / name), prepend=os.pathsep)

    yield install
    for name in DISTRIBUTIONS:
        sys.modules.pop(name, None)


def _build(name, source, target):
    code, groups = DISTRIBUTIONS[name]
    lines = ["[build-system]", 'requires = ["hatchling"]', 'build-backend = "hatchling.build"']
    lines += ["[project]", f'name = "Tenure_{name}"', 'version = "1.2"']
    for group, entries in groups.items():
        lines += [f'[project.entry-points."tenure.{group}"]']
        lines += [f'{key} = "{value}"' for key, value in entries.items()]
    lines += ["[tool.hatch.build.targets.wheel]", f'include = ["{name}.py"]']
    source.mkdir()
    (source / "pyproject.toml").write_text("\n".join(lines))
    (source / f"{name}.py").write_text(code)
    offline = "--offline", "--no-cache", "--no-build-isolation", "--python", sys.executable
    uv = sys.executable, "-m", "uv", "pip", "install", "-q"
    subprocess.run([*uv, *offline, "--target", target, source], check=True)


async def test_an_installed_adapter_takes_its_port(home, install):
    install("red")
    async with host_of(home) as host:
        assert (await host.runtime().session("s").send("hi")).input_id.startswith("red")
        report = await host.diagnostics()
    assert report["plan"]["ports"]["ids"] == "Numbered"
    assert [(p["distribution"], p["version"]) for p in report["plugins"]] == [("tenure-red", "1.2")]


async def test_two_for_one_port_stop_the_start_until_the_setting_picks(home, install):
    install("red", "blue")
    done = command("serve", APP, "--home", home)
    assert (done.returncode, done.stdout) == (78, "")
    assert "tenure-blue and tenure-red both give the adapter for 'ids'" in done.stderr
    async with host_of(home, plugins="Tenure_Blue") as host:
        assert (await host.runtime().session("s").send("hi")).input_id.startswith("blue")
    async with host_of(home, plugins="none") as host:
        assert (await host.diagnostics())["plugins"] == []


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("misfit", "lacks put, get"),
        ("partial", "lacks close, row, .*unfinished, .*log_host, .*append, .*set_token"),
        ("stray", "no such port"),
        ("broken", "not_installed"),
        ("hasty", "a plain function"),
    ],
)
async def test_a_plugin_that_cannot_be_used_is_named(home, install, name, why):
    install(name)
    with pytest.raises(tenure.CannotStart, match=f"tenure-{name} .*{why}"):
        await host_of(home).__aenter__()
    async with host_of(home, plugins="none"):  # The home was let go.
        pass


async def echo(turn):
    return turn.text


async def test_a_backup_holds_what_a_plugin_keeps_and_needs_no_plugin(home, install):
    install("cellar")
    async with tenure.open(echo, home=home) as runtime:
        await runtime.session("s").send("x" * 200_000, input_id="m")
        await runtime.session("s").result("m")
    assert any(Path("far").iterdir())
    tally = maintenance.backup(load_settings({"home": home}), Path("copy"), lambda *_: None)
    assert (tally.sessions, tally.problems) == (1, [])
    async with tenure.open(echo, home="copy", plugins="none") as runtime:
        assert (await runtime.session("s").result("m")).output == "x" * 200_000


async def test_a_plugins_store_holds_the_tokens_and_is_never_backed_up_as_empty(home, install):
    install("vault")
    settings = load_settings({"home": home})
    with store_for_tokens(settings) as store:
        store.set_token("digest", b"entry")
    async with host_of(home) as host:
        assert host.system.ports.store.token("digest") == b"entry"
    with pytest.raises(tenure.CannotStart, match=r"tenure-vault .* 'keeping'"):
        maintenance.backup(settings, Path("copy"), lambda *_: None)
    assert not Path("copy").exists()
    with pytest.raises(tenure.CannotStart, match="retention"):
        await host_of(home, retention=60).__aenter__()


async def test_a_listed_plugin_must_be_installed(home):
    with pytest.raises(tenure.CannotStart, match="tenure-red, which is not an installed plugin"):
        await host_of(home, plugins="tenure-red").__aenter__()


def test_a_missing_required_capability_is_exit_78(home, install):
    install("watch")
    Path("licence.down").touch()
    done = command("serve", APP, "--home", home)
    assert (done.returncode, done.stdout) == (78, "")
    assert "required capability 'licence' is missing" in done.stderr
    assert host_log(home)[-1]["payload"] == {"state": "Failed", "error": "CannotStart"}


async def test_a_worker_refuses_a_step_whose_capability_is_down(home, install):
    install("watch")
    Path("search.down").touch()
    async with tenure.open(APP, home=home, workers=1) as runtime:
        assert "step:look is off" in (await ask(runtime, "say more")).error


async def test_features_are_refused_from_a_lost_capability_until_a_probe_passes(home, install):
    install("watch")
    async with host_of(home) as host:
        runtime = host.runtime()
        await ask(runtime, "say hi")
        Path("search.down").touch()
        await becomes(host, "Degraded")
        assert (await host.operations.readiness(False))[0]
        with pytest.raises(tenure.UnsupportedCapability, match="'search' is down"):
            await runtime.session("s").fork("copy")
        assert "step:look is off" in (await ask(runtime, "say more")).error
        assert b'tenure_feature_enabled{feature="fork"} 0.0' in await host.operations.metrics()
        Path("search.down").unlink()
        await becomes(host, "Ready")
        await runtime.session("s").fork("copy")
        assert (await ask(runtime, "say more")).output == "MORE"
    [lost] = (e["payload"] for e in host_log(home) if e["type"] == "system.capability.degraded")
    assert (lost["features"], lost["cause"]) == (["fork", "step:look"], "No route for key ***")
