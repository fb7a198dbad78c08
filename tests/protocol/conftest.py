import asyncio
import socket
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

import httpx
import pytest

import tenure
from tenure.host.endpoint import find_endpoint
from tenure.host.host import Host
from tenure.host.settings import load_settings
from tenure.protocol.grants import Grant
from tenure.protocol.server import tokens
from tenure.protocol.server.transports import http_server
from tests.protocol.app import AGENTS
from tests.protocol.wire import bearer, over_unix, over_websocket
from tests.support.fixtures import world  # noqa: F401
from tests.support.waiting import DEADLINE


class Served:
    """A listening host in the test's own process, and clients of it that close with the test."""

    def __init__(self, host, stack):
        self.host, self.runtime, self._stack = host, host.runtime(), stack
        self.home, self.socket = host.settings.home, host.settings.socket
        self.url, self.token, *_ = find_endpoint(self.home)

    def new_token(self, **grant):
        token = tokens.new_token()
        digest = tokens.digest_of(token)
        self.host.system.ports.store.set_token(
            digest, tokens.entry(digest, Grant(**grant)).encode()
        )
        return token

    def mount(self, grant):
        """Serves the mounted routes, which give everyone `grant`, and returns their URL."""
        app, stop = tenure.routes(self.runtime, authorize=lambda request: grant), asyncio.Event()
        listener = self._stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        serving = asyncio.create_task(http_server(app, listener, None, 0)(stop))
        self._stack.push_async_callback(lambda: serving)
        self._stack.callback(stop.set)
        return f"http://127.0.0.1:{listener.getsockname()[1]}"

    async def dial(self, way="websocket", token=None, url=None):
        opened = (
            over_unix(self.socket)
            if way == "unix"
            else over_websocket(url or self.url, token or self.token, subprotocols=["tenure"])
        )
        return await self._stack.enter_async_context(opened)

    async def wire(self, way="websocket", token=None, url=None):
        wire = await self.dial(way, token, url)
        await wire.initialize()
        return wire

    def http(self, token, url=None):
        client = httpx.AsyncClient(
            base_url=url or self.url,
            headers=bearer(token),
            timeout=DEADLINE,
            trust_env=False,
            verify=False,
        )
        self._stack.push_async_callback(client.aclose)
        return client


@pytest.fixture
def short_folder():
    """tmp_path leaves no room for a Unix socket's name."""
    with tempfile.TemporaryDirectory(prefix="tenure-") as folder:
        yield Path(folder)


@pytest.fixture
async def serve(home, short_folder):
    async def serve(adapt=None, agents=AGENTS, **given):
        given = {"home": home, "listen": "127.0.0.1:0", "socket": short_folder / "s"} | given
        return Served(
            await stack.enter_async_context(Host(agents, load_settings(given), adapt)), stack
        )

    async with AsyncExitStack() as stack:
        yield serve


@pytest.fixture
async def served(serve):
    return await serve()


@pytest.fixture(params=["unix", "websocket"])
def way(request):
    return request.param
