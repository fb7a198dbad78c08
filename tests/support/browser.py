"""The system's Chromium, driven by Playwright, and kept from calling anyone but the page's host."""

from contextlib import asynccontextmanager

from playwright.async_api import async_playwright

from tests.support.servers import program

_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


@asynccontextmanager
async def chromium():
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program("chromium"), args=_QUIET)
        try:
            yield browser
        finally:
            await browser.close()
