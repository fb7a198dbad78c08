"""What stops a start before Ray is as much as imported."""

import asyncio
import socket
import sys
import threading

import pytest

import tenure
from tenure.kernel.errors import CannotStart
from tests.support import isolation


async def agent(turn):
    return None


@pytest.fixture
def nowhere():
    """An address that is taken, and where no one listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


async def refusal(agent, **settings):
    with pytest.raises(CannotStart) as caught:
        async with tenure.open(agent, backend="ray", **settings):
            pass
    assert sys.modules.get("ray") is None
    return str(caught.value)


async def test_sqlite_is_refused(nowhere):
    assert "needs PostgreSQL" in await refusal(agent, ray_address=nowhere)


async def test_a_missing_extra_gives_the_command_that_installs_it(nowhere, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    said = await refusal(agent, store="postgresql://", ray_address=nowhere)
    assert 'pip install ".[ray]"' in said


async def test_a_cluster_that_is_not_there_is_named(postgres_url, nowhere):
    said = await refusal(agent, store=postgres_url, ray_address=nowhere)
    assert f"No Ray cluster answers at {nowhere}" in said


@pytest.mark.parametrize("answer", [b"-ERR unknown command 'PRI'\r\n", b""])
async def test_another_kind_of_server_is_not_taken_for_a_head(postgres_url, answer):
    async def serve(reader, writer):
        await reader.readuntil(b"SM\r\n\r\n")
        writer.write(answer)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        assert "not Ray's head" in await refusal(agent, store=postgres_url, ray_address=address)


async def test_a_cluster_that_opens_no_shard_in_time_is_named(postgres_url, nowhere, monkeypatch):
    monkeypatch.setattr("tenure.host.ray.gateway.START_SECONDS", 0)
    monkeypatch.setattr("tenure.host.ray.gateway.DriverProcess.ensure_running", lambda *_: None)
    said = await refusal(agent, store=postgres_url, ray_address=nowhere)
    assert f"Ray at {nowhere} cannot be joined: no shard opened" in said


async def test_an_agent_that_cannot_travel_is_refused(postgres_url, nowhere):
    lock = threading.Lock()

    async def holding(turn):
        return lock.locked()

    assert "cannot be sent" in await refusal(holding, store=postgres_url, ray_address=nowhere)


async def test_a_user_s_whole_home_is_not_sent(postgres_url, nowhere, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert "far more than an agent" in await refusal(agent, store=postgres_url, ray_address=nowhere)


@pytest.mark.parametrize("address", ["auto", "ray://127.0.0.1:10001", "127.0.0.1:port"])
async def test_an_address_is_a_host_and_a_port(address):
    assert "HOST:PORT" in await refusal(agent, ray_address=address)


def test_the_tests_start_no_ray_where_there_is_a_way_out(monkeypatch):
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    monkeypatch.setattr(isolation, "_is_up", lambda name: True)
    with pytest.raises(SystemExit, match="here is eth0"):
        isolation.require_isolation()
