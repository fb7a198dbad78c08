"""Helpers that sign in to the console, find its parts and press its controls."""

import asyncio
from contextlib import asynccontextmanager, suppress
from urllib.parse import quote

from playwright.async_api import expect

from tests.protocol.hosts import TENURE, environment
from tests.support.waiting import DEADLINE

APP = "tests.console.app:AGENTS"


async def sign_in(page, served, view, token=None):
    await page.goto(f"{served.url}/#/{quote(view)}")
    await page.get_by_label("Token").fill(token or served.token)
    await page.keyboard.press("Enter")
    await expect(page.get_by_text("Live", exact=True)).to_be_visible()


async def go(page, tab):
    await page.get_by_role("navigation").get_by_role("link", name=tab).click()


async def push(control):
    """Checks that a pointer could reach it, and uses the keyboard.

    The page is live, and a click is lost if a redraw moves its target between down and up.
    """
    await control.click(trial=True)
    await control.press("Enter")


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
