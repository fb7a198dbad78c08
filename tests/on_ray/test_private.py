"""The cluster that Tenure starts when it is given no address."""

import ipaddress
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.on_ray.rig import rig
from tests.protocol.hosts import environment
from tests.support.isolation import beside
from tests.support.waiting import until

pytestmark = [pytest.mark.xdist_group("ray"), pytest.mark.timeout(600)]

SCRIPT = """
import asyncio, os, sys, tenure

async def agent(turn):
    return os.getpid()

async def main():
    async with tenure.open(agent, backend="ray", ray_shards=1) as runtime:
        session = runtime.session("s")
        print((await session.result((await session.send("Hello")).input_id)).output, flush=True)
        await asyncio.to_thread(sys.stdin.read)

asyncio.run(main())
"""
SLOW_IMPORT = """
import os, sys, threading, time

if shard := sys.modules.get("tenure.adapters.ray.shard"):
    usual, shard.ABANDONED_SECONDS = shard.ABANDONED_SECONDS, 0.5
    time.sleep(2.5 * shard._POLL_SECONDS)
    shard.ABANDONED_SECONDS = usual

async def agent():
    opened_by, lock = os.getpid(), threading.Lock()  # A lock cannot be pickled.
    yield lambda turn: "at last" if lock and opened_by == os.getpid() else "opened elsewhere"
"""
EDITED = """
import asyncio, os, pathlib, tenure
from shop.front import agent

async def main():
    async with tenure.open(agent, backend="ray", ray_shards=1) as runtime:
        session = runtime.session("s")
        pid, *_ = (await session.result((await session.send("Hello")).input_id)).output
        pathlib.Path("shop/__init__.py").write_text("VERSION = 'edited'")
        pathlib.Path("shop/front.py").write_text("async def agent(turn): half a thought")
        pathlib.Path("shop/prices.txt").write_text("new prices")
        os.kill(pid, 9)
        new_pid, *found = (await session.result((await session.send("Hello")).input_id)).output
        print(new_pid != pid, *found)

asyncio.run(main())
"""
FRONT = """
import os, pathlib, shop

async def agent(turn):
    return [os.getpid(), shop.VERSION, pathlib.Path(__file__).with_name("prices.txt").read_text()]
"""
ASK_THE_HEAD = """
import sys
from ray._raylet import GcsClient
print(len(GcsClient(address=sys.argv[1]).get_all_node_info(timeout=30)))
"""


@pytest.fixture(scope="module")
def running():
    with rig() as namespace:
        with subprocess.Popen(
            beside(namespace.pid, sys.executable, "-c", SCRIPT),
            env=environment(store=namespace.store),
            cwd=namespace.folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as script:
            shard = psutil.Process(int(script.stdout.readline()))
            everyone = psutil.Process(script.pid).children(recursive=True)
            assert shard in everyone
            yield namespace, everyone
        assert script.returncode == 0
        until(lambda: not any(map(is_alive, everyone)))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def is_gcs(process):
    """Some of Ray's processes, such as its idle workers, end by themselves."""
    try:
        return process.name() == "gcs_server"
    except psutil.NoSuchProcess:
        return False


def test_it_listens_on_loopback_only(running):
    namespace, _ = running
    listing = "import psutil; print(*(c.laddr.ip for c in psutil.net_connections() if not c.raddr))"
    addresses = namespace.run(sys.executable, "-c", listing).stdout.split()
    assert len(addresses) >= 5  # PostgreSQL, the head, the node, the driver and the shard.
    for address in addresses:
        assert ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


def test_it_tries_to_reach_nothing_outside(running):
    """The kernel counts every attempt for which the namespace has no route."""
    net = Path(f"/proc/{running[0].pid}/net")
    names, values = (line.split() for line in (net / "snmp").read_text().splitlines()[:2])
    assert values[names.index("OutNoRoutes")] == "0"


def test_it_needs_its_token(running):
    namespace, everyone = running
    [head] = filter(is_gcs, everyone)
    [port] = [word.partition("=")[2] for word in head.cmdline() if "gcs_server_port" in word]
    token = Path(head.environ()["RAY_AUTH_TOKEN_PATH"])
    assert token.parent.stat().st_mode & 0o077 == 0

    def ask(**variables):
        env = environment() | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"} | variables
        return namespace.run(sys.executable, "-c", ASK_THE_HEAD, f"127.0.0.1:{port}", env=env)

    assert ask(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=token.read_text()).stdout == "1\n"
    for refused in ask(RAY_AUTH_MODE="disabled"), ask(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN="0"):
        assert refused.returncode != 0
        assert "authenticat" in refused.stderr.lower()


def test_a_new_head_ends_what_a_killed_one_left_running():
    with rig() as cluster:
        cluster.tell("start_head")
        everyone = psutil.Process(cluster.pid).children(recursive=True)
        [head] = [process.parent() for process in everyone if is_gcs(process)]
        left = head.children(recursive=True)
        try:
            head.kill()
            until(lambda: not cluster.tell("is_up"))
            cluster.tell("start_head")
            until(lambda: not any(map(is_alive, left)))
        finally:
            for process in filter(is_alive, left):
                process.kill()


def test_a_shard_that_is_slow_to_import_its_app_is_not_abandoned_and_opens_the_lifespan():
    script = SCRIPT.replace("async def main", "from slow import agent\n\nasync def main")
    with rig() as namespace:
        (namespace.folder / "slow.py").write_text(SLOW_IMPORT)
        ran = subprocess.run(
            beside(namespace.pid, sys.executable, "-c", script),
            env=environment(store=namespace.store),
            cwd=namespace.folder,
            input=b"",
            stdout=subprocess.PIPE,
        )
    assert (ran.returncode, ran.stdout) == (0, b"at last\n")


def test_a_shard_that_restarts_runs_the_gateways_code_on_the_files_as_they_are():
    with rig() as namespace:
        (shop := namespace.folder / "shop").mkdir()
        (shop / "__init__.py").write_text("VERSION = 1")
        (shop / "front.py").write_text(FRONT)
        (shop / "prices.txt").write_text("old prices")
        ran = namespace.run(sys.executable, "-c", EDITED, env=environment(store=namespace.store))
    assert ran.stdout == "True 1 new prices\n", ran.stderr
