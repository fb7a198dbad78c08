"""The TypeScript client in Node and in Chromium. The contract suite also runs through it."""

import asyncio
import re
import shutil
import sys
from contextlib import asynccontextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from urllib.parse import urlsplit

import pytest

from tests.conftest import ROOT
from tests.protocol.hosts import configured_token, sidecar
from tests.support import npm
from tests.support.browser import chromium
from tests.support.waiting import eventually
from tests.typescript.package import checkout, project

APP = "tests.typescript.app:AGENTS"
TOKEN, ENTRY = configured_token(role="operator", staff=True)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def scenario(*arguments):
    program = project() / "scenarios.js"
    return asyncio.to_thread(npm.run, "node", program, *arguments, cwd=Path.cwd())


@asynccontextmanager
async def restarting_host(**settings):
    """A host that is started again, at the same address, once its agent has killed it."""

    async def restart():
        await eventually(lambda: host.process.poll() is not None)
        host.settings["listen"] = urlsplit(host.url).netloc
        await host.start()

    async with sidecar(APP, Path("home").absolute(), tokens=ENTRY, **settings) as host:
        restarting = asyncio.create_task(restart())
        try:
            yield host
        finally:
            restarting.cancel()


def test_its_types_are_current_and_it_passes_strict_tsc_and_its_linter(tmp_path):
    (tmp_path / "docs" / "reference").mkdir(parents=True)
    shutil.copy(ROOT / "docs" / "reference" / "protocol.json", tmp_path / "docs" / "reference")
    assert re.search(r"Checked \d\d files", npm.run("npm", "run", "check", cwd=checkout(tmp_path)))


async def test_calls_streams_and_events_go_on_through_a_kill_of_the_host():
    async with restarting_host() as host:
        await scenario("crash", host.url, TOKEN)
    assert Path("died").exists()


async def test_a_sidecar_that_dies_is_started_again():
    await scenario("sidecar", sys.executable)
    assert Path("died").exists()


async def test_values_come_back_exactly_and_what_cannot_work_says_why():
    async with sidecar(APP, Path("home").absolute()) as host:
        await scenario("values", host.url, host.token)
        await scenario("refusals", host.url, host.token, sys.executable)
        assert host.process.wait() == -9


PAGE = """<!doctype html><meta charset="utf-8"><script type="importmap">{"imports": {
    "tenure-client": "/node_modules/tenure-client/dist/index.js",
    "lossless-json": "/node_modules/lossless-json/lib/esm/index.js"}}</script>"""

IN_THE_PAGE = """async ([url, token]) => {
    const { connect } = await import("tenure-client");
    const refused = await connect(url, { token: "wrong" }).catch((error) => error.suggestion);
    const runtime = await connect(url, { token });
    const session = runtime.session("s", { agent: "dies_once" });
    let text = "";
    for await (const delta of session.stream((await session.send("go")).inputId)) {
        text = delta.apply(text);
        if (text.endsWith("wrong 😀")) await touch("heard");
        if (text.endsWith("right 😁")) await touch("heard again");
    }
    const other = runtime.session();
    const { output } = await other.result((await other.send(2n ** 64n + 1n)).inputId);
    await runtime.close();
    return [refused, text, `${typeof output} ${output}`];
}"""


async def test_it_works_in_a_browser(tmp_path):
    Path("index.html").write_text(PAGE)
    Path("node_modules").symlink_to(project() / "node_modules")
    files = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), files) as site:
        Thread(target=site.serve_forever, daemon=True).start()
        origin = f"http://127.0.0.1:{site.server_port}"
        async with restarting_host(allowed_origins=origin) as host, chromium() as browser:
            page = await browser.new_page()
            await page.expose_function("touch", lambda name: Path(name).touch())
            await page.goto(origin)
            refused, text, number = await page.evaluate(IN_THE_PAGE, [host.url, TOKEN])
        site.shutdown()
    assert "token" in refused
    assert (text, number) == ("Hello 😀, right 😁.", f"bigint {2**64 + 1}")
