"""The example chat app in Chromium, started as its README says."""

import base64
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.async_api import expect

from tests.conftest import ROOT
from tests.console.support import button, go, push
from tests.support.browser import chromium
from tests.support.fixtures import world as world

SERVER = ROOT / "examples" / "support_chat" / "server.py"
GIF = base64.b64decode("R0lGODlhAQABAAAAACH5BAEKAAEALAAAAAABAAEAAAICTAEAOw==")
PATIENCE = 60_000
HOLD_THE_STORY = """
from tests.support.world import World

async def held(messages, info):
    async for piece in stream(messages, info):
        if piece == "The ":
            await World(".").wait()
        yield piece

scripted = FunctionModel(stream_function=held)
"""


@pytest.fixture
def server(tmp_path):
    """A copy of the example, whose story does not end until the world's gate is open."""
    copy = shutil.copytree(SERVER.parent, tmp_path / "example")
    with open(copy / "scripted.py", "a") as model:
        model.write(HOLD_THE_STORY)
    return copy / SERVER.name


@pytest.fixture
def port():
    """It stays bound, so that the system gives it to no one else while the server is down."""
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        yield str(reserved.getsockname()[1])


@contextmanager
def running(*command, until):
    """Gives the line with which the program says that it is ready, and at the end kills it."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, "-u", *command], **pipes) as process:
        try:
            yield next(line for line in process.stdout if until in line)
        finally:
            process.kill()


def test_the_servers_own_code_is_under_60_lines():
    assert len(SERVER.read_text().splitlines()) < 60


async def test_the_chat_goes_on_through_a_reload_and_a_kill(server, port, world, monkeypatch):
    monkeypatch.delenv("CHAT_MODEL", raising=False)
    async with chromium() as browser:
        page, errors = await browser.new_page(), []
        page.set_default_timeout(PATIENCE)
        page.on("pageerror", lambda error: errors.append(error))
        log, replies = page.get_by_role("log"), page.locator(".assistant")
        send, threads = page.get_by_role("button", name="Send"), page.get_by_role("link")

        async def say(text):
            await page.get_by_label("Message").fill(text)
            await send.click()

        async def sees(text, where=log):
            await expect(where).to_contain_text(text, timeout=PATIENCE)

        with running(server, port, until="Uvicorn running"):
            await page.goto(f"http://127.0.0.1:{port}")
            await say("Tell me a story")
            await sees("Once upon")
            await page.reload()
            await sees("a kettle")
        await sees("Reconnecting", page.get_by_role("status"))
        assert "The end." not in await log.inner_text()

        world.open()
        with running(server, port, until="Uvicorn running"):
            await sees("The end.")
            assert (await log.inner_text()).count("Once upon") == 1

            Path("gate.open").unlink()
            await say("Another story")
            await sees("Once upon", replies.nth(1))
            await page.get_by_role("button", name="Stop").click()
            await expect(send).to_be_enabled(timeout=PATIENCE)
            assert "The end." not in await replies.nth(1).inner_text()

            await page.get_by_role("button", name="Edit").nth(1).click()
            await say("<b>Hello</b>")
            await sees("You said: <b>Hello</b>.")
            await page.get_by_label("Image").set_input_files(
                {"name": "dot.gif", "mimeType": "image/gif", "buffer": GIF}
            )
            await say("Look")
            await sees(f"image/gif file of {len(GIF)} bytes.")
            await page.reload()
            await expect(page.get_by_alt_text("Your image")).to_have_js_property("naturalWidth", 1)
            await expect(replies).to_have_count(3)
            assert "Another story" not in await log.inner_text()

            await page.get_by_role("button", name="New chat").click()
            await expect(replies).to_have_count(0)
            await say("A refund, please")
            await sees("What is the order's number?")
            await say("7")
            await sees("one kettle, 30 USD")
            await sees("waiting", page.get_by_role("status"))
            assert not Path("chat-data/refunds.txt").exists()

            command = "-m", "tenure", "console", "--home", "chat-data", "--print"
            with running(*command, until="#ticket=") as line:
                console = await browser.new_page()
                await console.goto(next(word for word in line.split() if "#ticket=" in word))
                await go(console, "Inbox")
                await push(button(console, "Approve"))
                await sees("Approved", console.locator("body"))
                await sees("Order 7 is refunded.", replies.last.locator(".text"))
            assert Path("chat-data/refunds.txt").read_text() == "7\n"

            await page.get_by_label("Title").fill("My kettle")
            await page.get_by_label("Title").press("Enter")
            await expect(threads).to_have_text(["My kettle", "Tell me a story"])
            await page.get_by_label("Search").fill("neighbours")
            await expect(threads).to_have_text(["Tell me a story"], timeout=PATIENCE)
            await threads.click()
            await sees("The end.")
        assert errors == []
