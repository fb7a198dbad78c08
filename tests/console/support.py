"""Helpers that sign in to the console, find its parts and press its controls."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress
from functools import partial
from urllib.parse import quote

from playwright.async_api import expect

from tests.protocol.hosts import TENURE, environment
from tests.support.waiting import DEADLINE, eventually

APP = "tests.console.app:AGENTS"


async def start(served, id, agent, content):
    session = served.runtime.session(id, agent=agent)
    await session.send(content, input_id="first")
    return session


async def sign_in(page, served, view, token=None):
    """Opens a view in a tab that has a token already, which saves loading the page twice."""
    await page.goto(f"{served.url}/console/logo.svg")
    kept = json.dumps({"token": token or served.token})
    await page.evaluate("(kept) => sessionStorage.setItem('tenure /', kept)", kept)
    await page.goto(f"{served.url}/#/{quote(view)}")
    await expect(page.get_by_text("Live", exact=True)).to_be_visible()


async def paste(page, token):
    """Signs in as a person does."""
    await page.get_by_label("Token").fill(token)
    await page.keyboard.press("Enter")
    await expect(page.get_by_text("Live", exact=True)).to_be_visible()


async def go(page, tab):
    await page.get_by_role("navigation").get_by_role("link", name=tab).click()


async def push(control):
    """Checks that a pointer could reach it, and uses the keyboard.

    The page ignores a click on a button that has only just come under the pointer.
    """
    await control.click(trial=True)
    await control.press("Enter")


class Line:
    """The page's connection to its host. A test can hold back the calls of a method, or cut it."""

    def __init__(self):
        self._held, self._waiting, self._sockets, self.is_cut = set(), [], [], False

    async def attach(self, page):
        await page.route_web_socket("**/rpc", self._connect)
        return self

    def hold(self, *methods):
        self._held = set(methods)

    async def holds(self, method, readings=1):
        """Waits until each reading that calls the method is held, so that none is on its way."""
        await eventually(lambda: [name for name, _ in self._waiting].count(method) >= readings)

    def release(self):
        self._held, waiting, self._waiting = set(), self._waiting, []
        for _, send in waiting:
            send()

    async def cut(self):
        self.is_cut = True
        await self._sockets.pop().close()

    async def _connect(self, socket):
        if self.is_cut:
            return await socket.close()
        host = socket.connect_to_server()

        def on_message(frame):
            if (method := json.loads(frame)["method"]) in self._held:
                self._waiting.append((method, partial(host.send, frame)))
            else:
                host.send(frame)

        socket.on_message(on_message)
        return self._sockets.append(socket)


def toast(page):
    return page.locator(".toast")


def alert(page, text):
    return page.get_by_role("alert").filter(has_text=text)


def button(place, name):
    return place.get_by_role("button", name=name, exact=True)


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def actor(page, path):
    return page.get_by_title(path, exact=True)


@asynccontextmanager
async def command(*arguments, **variables):
    """Runs `tenure`, and gives the link that it prints. It must stop cleanly when told to."""
    process = await asyncio.create_subprocess_exec(
        *TENURE, *arguments, stdout=asyncio.subprocess.PIPE, env=environment() | variables
    )
    try:
        link = await asyncio.wait_for(process.stdout.readline(), DEADLINE)
        assert link, "The command ended without a link."
        yield link.decode().strip()
        process.terminate()
        assert await asyncio.wait_for(process.wait(), DEADLINE) == 0
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
