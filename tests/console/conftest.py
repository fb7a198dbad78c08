"""These tests share one browser, and so one event loop. Each has a profile of its own."""

from contextlib import AsyncExitStack

import pytest
import pytest_asyncio
from playwright.async_api import expect

from tenure.host.host import Host
from tenure.host.settings import load_settings
from tests.console.app import AGENTS
from tests.protocol.conftest import Served
from tests.support.browser import chromium
from tests.support.waiting import DEADLINE
from tests.support.world import World

expect.set_options(timeout=DEADLINE * 1000)

NO_BACKOFF = "performance.now = () => 0"
"""The page times its calls by this, and would ask a busy machine only every 10 s."""


@pytest_asyncio.fixture(scope="package", loop_scope="package")
async def browser():
    async with chromium() as browser:
        yield browser


@pytest_asyncio.fixture(loop_scope="package")
async def page(browser):
    """A test fails if its page throws, leaves loopback, or asks for what its own policy forbids."""
    faults = []

    def on_message(message):
        if "Content Security Policy" in message.text or "TrustedHTML" in message.text:
            faults.append(message.text)

    def on_navigation(frame):
        if not frame.url.startswith(("http://127.0.0.1:", "https://127.0.0.1:")):
            faults.append(frame.url)

    options = {"reduced_motion": "reduce", "ignore_https_errors": True}
    async with await browser.new_context(**options) as context:
        context.set_default_timeout(DEADLINE * 1000)
        context.on("weberror", lambda each: faults.append(each.error.stack))
        context.on("console", on_message)
        await context.add_init_script(NO_BACKOFF)
        page = await context.new_page()
        page.on("framenavigated", on_navigation)
        yield page
    assert not faults


@pytest_asyncio.fixture(loop_scope="package")
async def serve(home, tmp_path):
    async def serve(adapt=None, **given):
        # An idle actor stays in the tree for however long a test takes.
        usual = {"home": home, "listen": "127.0.0.1:0", "idle_timeout": 600}
        settings = load_settings(usual | {"probe_timeout": DEADLINE} | given)
        return Served(await stack.enter_async_context(Host(AGENTS, settings, adapt)), stack)

    async with AsyncExitStack() as stack:
        yield serve
        World(tmp_path).open_all()


@pytest_asyncio.fixture(loop_scope="package")
async def served(serve):
    return await serve()


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)
