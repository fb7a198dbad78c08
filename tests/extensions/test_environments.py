"""Python environments, built by uv from a package index on loopback."""

import asyncio
import io
import tarfile
import threading
import zipfile
from functools import partial
from types import SimpleNamespace

import pytest

from tenure.extensions.broker.grants import Grants
from tenure.extensions.install.collect import collect
from tenure.extensions.manifest import MANIFEST
from tests.extensions.agents import bench_at, host_command
from tests.extensions.conftest import Files
from tests.extensions.support import cli, edit, hello, install, running, serving
from tests.support.waiting import eventually

GREET = "hello.greet", {"name": "Ada"}


def write_wheel(folder):
    folder.mkdir(parents=True)
    with zipfile.ZipFile(folder / "greeting-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("greeting.py", 'WORD = "Ahoy"')
        info = "greeting-1.0.dist-info"
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")


def needing(folder, requirement):
    edit(hello(folder, greeting="{WORD}") / MANIFEST, "= []", f'= ["{requirement}"]')
    edit(folder / "main.py", "from tenure", "from greeting import WORD\nfrom tenure")
    return folder


@pytest.fixture
def index(home, tmp_path, monkeypatch):
    """Has one wheel, and answers only while `open` is set. `hello` is installed, and needs it."""
    write_wheel(tmp_path / "index" / "greeting")
    index = SimpleNamespace(open=threading.Event(), builds=0, folder=tmp_path / "index")

    def before(request):
        index.builds += request.path == "/greeting/"
        index.open.wait(120)

    with serving(partial(Files, directory=index.folder)) as server:
        server.before = before
        monkeypatch.setenv("UV_DEFAULT_INDEX", server.url)
        monkeypatch.setenv("UV_NO_CACHE", "1")
        install(home, needing(tmp_path / "hello", "greeting"), "describe")
        yield index
        index.open.set()


def built(home):
    return [path for path in home.glob("extensions/environments/*") if path.is_dir()]


async def test_two_callers_share_a_build_that_outlives_the_one_who_began_it(home, index):
    async with bench_at(home) as bench:
        first = await bench.start(*GREET, session="first")
        await eventually(lambda: index.builds)
        second = await bench.start(*GREET, session="second")
        await eventually(lambda: bench.decisions("second"))
        assert [node.detail["phase"] for node in await bench.nodes()] == ["Preparing"] * 2
        third = await bench.call(*GREET, {"timeout": 0.2}, session="third")
        await bench.runtime.session("first").interrupt()
        assert (await first).outcome == "cancelled"
        index.open.set()

        assert (await second).output == "Ahoy, Ada!"
        assert "out of time" in third["message"]
        assert await bench.call(*GREET) == "Ahoy, Ada!"
    assert index.builds == 1


async def test_a_build_that_no_one_waits_for_stops_and_leaves_nothing(home, index):
    async with bench_at(home) as bench:
        result = await bench.start(*GREET)
        await eventually(lambda: index.builds)
        await bench.runtime.session("s").interrupt()
        await result
        await eventually(lambda: not built(home) and not list(home.glob("extensions/leases/*")))

        index.open.set()
        assert await bench.call(*GREET) == "Ahoy, Ada!"


async def test_another_process_joins_a_build(home, tmp_path, index):
    (other_home := tmp_path / "other").mkdir()
    (other_home / "extensions").symlink_to(home / "extensions")
    with running(host_command(other_home, GREET)) as other:
        await eventually(lambda: index.builds)
        async with bench_at(home) as bench:
            result = await bench.start(*GREET)
            await eventually(bench.decisions)
            assert collect(home, keep=0).removed == [], "a build under way is not a leftover"
            index.open.set()

            assert (await result).output == "Ahoy, Ada!"
        assert await asyncio.to_thread(other.wait) == 0
    assert index.builds == 1


async def test_what_a_killed_build_leaves_is_neither_used_nor_rebuilt_unasked(home, index):
    with running(host_command(home, GREET)):
        await eventually(lambda: index.builds)
    await eventually(lambda: not list(home.glob("extensions/leases/*")))
    index.open.set()

    async with bench_at(home) as bench:
        (ended,) = await eventually(lambda: bench.events("turn.ended"))
        assert "never finished" in ended["output"]["message"] and index.builds == 1
        collect(home, keep=0)
        assert await bench.call(*GREET) == "Ahoy, Ada!"


async def test_a_build_needs_its_own_permission(home, index):
    Grants(home / "extensions").forget("hello")
    Grants(home / "extensions").allow("hello", ["run"], [], None)
    async with bench_at(home) as bench:
        assert "build the environment" in (await bench.call(*GREET))["message"]
    assert not built(home)


def test_describe_builds_nothing(home, index):
    assert "describe builds none" in cli(home, "ext", "describe", "hello", check=False).stderr
    assert not built(home)


async def test_a_package_with_no_wheel_is_refused_and_its_build_script_never_runs(
    home, tmp_path, index
):
    script = f"open({str(tmp_path / 'ran')!r}, 'w')".encode()
    (index.folder / "planted").mkdir()
    with tarfile.open(index.folder / "planted" / "planted-1.0.tar.gz", "w:gz") as sdist:
        member = tarfile.TarInfo("planted-1.0/setup.py")
        member.size = len(script)
        sdist.addfile(member, io.BytesIO(script))
    install(home, needing(tmp_path / "hello", "planted"))
    index.open.set()

    async with bench_at(home) as bench:
        error = await bench.call(*GREET)

    assert error["outcome"] == "rejected" and "no usable wheels" in error["message"]
    assert not (tmp_path / "ran").exists() and not built(home)


async def test_a_release_can_carry_its_own_wheels(home, tmp_path):
    write_wheel(needing(tmp_path / "hello", "greeting") / "wheels")
    edit(tmp_path / "hello" / MANIFEST, "[environment]", "[environment]\nindex = false")
    install(home, tmp_path / "hello")

    async with bench_at(home) as bench:
        assert await bench.call(*GREET) == "Ahoy, Ada!"
