"""A host at its limit of open files goes on serving the clients that it has."""

import asyncio
import resource
import socket
from contextlib import ExitStack
from urllib.parse import urlsplit

import psutil
import pytest

import tenure
from tests.protocol.hosts import sidecar
from tests.support.sessions import output_of
from tests.support.waiting import DEADLINE, eventually

LIMIT = 96
APP = "tests.faults.isolation.test_open_files:agent"


async def agent(turn):
    return turn.text


def allow_files(host, count):
    psutil.Process(host.process.pid).rlimit(resource.RLIMIT_NOFILE, (count, LIMIT))


@pytest.fixture
async def host(home, tmp_path):
    async with sidecar(APP, home, socket=tmp_path / "s") as host:
        allow_files(host, LIMIT)
        host.addresses = {
            "tcp": (socket.AF_INET, ("127.0.0.1", urlsplit(host.url).port)),
            "unix": (socket.AF_UNIX, str(tmp_path / "s")),
        }
        yield host


def crowd(host, transport, count, sockets):
    family, address = host.addresses[transport]
    for _ in range(count):
        client = sockets.enter_context(socket.socket(family))
        client.settimeout(DEADLINE)
        client.connect(address)
    return client


@pytest.mark.parametrize("transport", ["tcp", "unix"])
async def test_a_crowd_of_connections_leaves_files_for_the_store(host, transport):
    large = "x" * 100_000  # It goes to the blob store, which opens a file.
    async with tenure.connect(host.url, token=host.token) as runtime:
        with ExitStack() as sockets:
            await asyncio.to_thread(crowd, host, transport, 10 * LIMIT, sockets)
            for number in range(20):
                assert await output_of(runtime.session(str(number)), large) == large
            assert len([event async for event in runtime.session("0").events()]) > 3
            assert psutil.Process(host.process.pid).num_fds() < LIMIT
    async with tenure.connect(host.url, token=host.token) as runtime:
        assert await output_of(runtime.session("new")) == "go"
    assert host.log.read_text().count("connection.refused") <= 1


async def test_a_newcomer_waits_quietly_while_no_file_can_be_opened(host):
    """The limit changes at once. Files that an agent closes come free one by one."""
    async with tenure.connect(host.url, token=host.token) as runtime:
        session = runtime.session("s")
        await output_of(session)
        allow_files(host, 0)
        with ExitStack() as sockets:
            newcomer = crowd(host, "tcp", 1, sockets)
            await eventually(lambda: "connection.refused" in host.log.read_text())
            for _ in range(20):
                assert await output_of(session) == "go"
            allow_files(host, LIMIT)
            newcomer.sendall(b"GET /healthz HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")
            assert (await asyncio.to_thread(newcomer.recv, 12)) == b"HTTP/1.1 200"
    assert host.log.read_text().count("connection.refused") == 1
