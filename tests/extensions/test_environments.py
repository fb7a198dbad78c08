"""Python environments, built by uv from a package index on loopback."""

import asyncio
import io
import json
import tarfile
import threading
import zipfile
from functools import partial
from types import SimpleNamespace

import pytest

from tenure.extensions.install.collect import collect
from tenure.extensions.install.installer import Installer
from tenure.extensions.locking import LOCK
from tenure.extensions.manifest import MANIFEST
from tenure.kernel.errors import InvalidArgument
from tests.extensions.agents import bench_at, host_command
from tests.extensions.conftest import Files
from tests.extensions.support import (
    cli,
    edit,
    ext,
    grants_of,
    hello,
    install,
    running,
    serving,
    signed_archive,
)
from tests.support.waiting import eventually

GREET = "hello.greet", {"name": "Ada"}


def write_wheel(folder, version="1.0", word="Ahoy"):
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / f"greeting-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr("greeting.py", f"WORD = {word!r}")
        info = f"greeting-{version}.dist-info"
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: greeting\nVersion: {version}\n"
        )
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
    ext(other_home, "allow", "hello")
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
    grants_of(home).forget("hello")
    grants_of(home).allow("hello", ["run"], [], None)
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


@pytest.mark.parametrize(("version", "outcome"), [("2.0", "Ahoy, Ada!"), ("1.0", "Hash mismatch")])
async def test_a_signed_release_runs_only_the_wheels_that_it_was_packed_with(
    home, tmp_path, key, index, version, outcome
):
    index.open.set()
    ext(home, "remove", "hello")
    unlocked = signed_archive(tmp_path / "hello", key, tmp_path / "unlocked.tar.gz")
    with pytest.raises(InvalidArgument, match="not locked"):
        Installer(home).install(str(unlocked))
    ext(home, "pack", tmp_path / "hello", "-o", archive := tmp_path / "hello.tar.gz")
    ext(home, "sign", archive, "--key", key)
    write_wheel(index.folder / "greeting", version, "Swapped")

    ext(home, "install", archive)
    ext(home, "allow", "hello")

    async with bench_at(home) as bench:
        assert outcome in str(await bench.call(*GREET))


@pytest.mark.parametrize("line", ["-e ./planted", "a==1 ; --no-binary a", "a==1", "a @ file:///a"])
def test_a_lock_holds_nothing_but_pinned_packages(home, tmp_path, line):
    hashed = line if line == "a==1" else f"{line} --hash=sha256:{'0' * 64}"
    lock = {"requirements": ["a"], "packages": [hashed]}
    (needing(tmp_path / "hello", "a") / LOCK).write_text(json.dumps(lock))

    with pytest.raises(InvalidArgument, match="damaged"):
        Installer(home).install(str(tmp_path / "hello"))
