"""Who gets in and what they may do, and the commands that open the console."""

import asyncio
import getpass
import socket
import sys

import httpx
import pytest
from playwright.async_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount

import tenure
from tenure.api.service import Caller
from tenure.host.endpoint import find_endpoint
from tenure.protocol.server.tokens import digest_of
from tenure.protocol.server.transports import http_server
from tests.cli.test_read_only import files
from tests.console.app import AGENTS
from tests.console.support import APP, actor, alert, button, command, go, push, region, sign_in
from tests.protocol.hosts import sidecar
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="package")

NOTE_TOASTS = """() => new MutationObserver(() => { window.answered = true; })
    .observe(document.getElementById("toasts"), { childList: true })"""


async def test_the_files_need_no_token_and_forbid_all_that_is_not_theirs(served):
    async with httpx.AsyncClient(base_url=served.url, trust_env=False) as http:
        for path, kind in ("/", "text/html"), ("/console/main.js", "text/javascript"):
            answer = await http.get(path)
            assert answer.headers["content-type"].startswith(kind)
            assert "default-src 'none'" in answer.headers["content-security-policy"]
        assert (await http.get("/console/..%2Fpages.py")).status_code == 404


async def test_a_reader_sees_but_is_offered_no_action_and_is_out_once_revoked(page, served):
    await served.runtime.session("s", agent="ask").send("well?")
    token = served.new_token(role="reader")
    await sign_in(page, served, "sessions/s", token)

    await expect(page.get_by_text("Answering this needs the role client.")).to_be_visible()
    buttons = page.get_by_role("main").get_by_role("button")
    await expect(buttons).to_have_text(["Timeline", "Messages"])
    await go(page, "Tree")
    await push(actor(page, "/"))
    await expect(region(page, "Actor")).to_contain_text("only to lead to the actors below")
    await expect(button(page, "Kill")).to_have_count(0)

    served.host.system.ports.store.set_token(digest_of(token), None)
    await expect(page.get_by_text("That token is unknown, revoked or expired.")).to_be_visible()


async def test_a_tenant_s_operator_sees_that_tenant_alone_and_the_owner_any(page, served):
    for tenant in "acme", "rival":
        runtime = served.host.runtime(Caller(tenant))
        await runtime.session(f"{tenant}-chat").send("hi")
        await runtime.session(f"{tenant}-question", agent="ask").send("well?")
    await sign_in(page, served, "overview", served.new_token(role="operator", tenant="acme"))

    await expect(page.get_by_text("need an operator's token for all tenants")).to_be_visible()
    for view, sign in ("Tree", "acme-chat"), ("Inbox", "acme-question"), ("Sessions", "acme-chat"):
        await go(page, view)
        await expect(page.get_by_role("heading", level=1)).to_contain_text(view, ignore_case=True)
        await expect(page.get_by_role("main")).to_contain_text(sign)
        await expect(page.get_by_role("main")).not_to_contain_text("rival")
    await page.goto(f"{served.url}/?tenant=rival#/sessions")
    await expect(alert(page, "limited to tenant 'acme'")).to_be_visible()

    await push(page.get_by_role("link", name="Go to your own tenant"))
    await push(button(page, "Sign out"))
    await expect(page.get_by_label("Token")).to_be_visible()
    await sign_in(page, served, "tree")
    await push(actor(page, "/sessions/rival/rival-chat"))
    await push(page.get_by_role("link", name="Open session"))
    await expect(region(page, "Timeline")).to_contain_text("Turn 1 succeeded")


async def test_mounted_under_a_prefix_it_signs_in_with_the_application_s_cookie(page, served):
    def authorize(request):
        user = request.cookies.get("user")
        return tenure.Grant(role="reader", name=user, staff=user == "ann") if user else None

    app = Starlette(routes=[Mount("/agents", tenure.routes(served.runtime, authorize=authorize))])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        stop, url = asyncio.Event(), f"http://127.0.0.1:{listener.getsockname()[1]}"
        serving = asyncio.create_task(http_server(app, listener, None, 0)(stop))
        try:
            await page.context.add_cookies([{"name": "user", "value": "ann", "url": url}])
            await page.goto(f"{url}/agents")
            await expect(page.get_by_text("ann · reader")).to_be_visible()
            await expect(button(page, "Sign out")).to_have_count(0)
            await page.context.add_cookies([{"name": "user", "value": "bob", "url": url}])
            await page.reload()
            await expect(alert(page, "The console is for staff")).to_be_visible()
        finally:
            stop.set()
            await serving


async def test_a_stream_is_followed_across_a_sidecar_s_restart(page, home, world):
    async with (
        sidecar(APP, home) as host,
        tenure.connect(home=home) as runtime,
        command("console", "--home", home, "--print") as link,
    ):
        await runtime.session("s", agent="talk").send(str(world.folder))
        await page.goto(link)
        await go(page, "Sessions")
        await push(page.get_by_role("link", name="s", exact=True))
        world.open("start")
        await expect(page.get_by_label("Live text")).to_have_text("One 😀")

        host.kill()
        await expect(alert(page, "The connection is lost.")).to_be_visible()
        await host.start()
        await expect(region(page, "Timeline")).to_contain_text("Crash: turn 1 was cut off")
        world.open("middle")
        await expect(page.get_by_label("Live text")).to_have_text("One 😀 two")
        await push(button(page, "Approve"))
        world.open("end")

        await expect(page.locator(".timeline blockquote").last).to_have_text("One 😀 two three.")
        await expect(region(page, "Timeline")).to_contain_text(
            f"by owner:{getpass.getuser()}: “go on”"
        )
        await expect(page.get_by_text("Turn 1 started")).to_have_count(1)
        await expect(page.get_by_role("alert")).to_have_count(0)


async def test_the_browser_gets_a_link_that_works_once_and_never_the_token(
    page, browser, served, tmp_path
):
    opened = tmp_path / "opened"
    (opener := tmp_path / "opener.py").write_text(
        f"import pathlib, sys; pathlib.Path({str(opened)!r}).write_text(sys.argv[1])"
    )
    token = served.new_token(role="reader", name="ada")
    variables = {"TENURE_TOKEN": token, "BROWSER": f"{sys.executable} {opener} %s"}
    async with command("console", "--url", served.url, **variables) as link:
        assert await eventually(lambda: opened.exists() and opened.read_text()) == link
        await page.goto(link.partition("#")[0])
        await page.evaluate("""() => sessionStorage.setItem("tenure /", '{"token": "old"}')""")
        await page.goto(link)

        await expect(page.get_by_text("ada · reader")).to_be_visible()
        assert "ticket" not in page.url
        kept = await page.evaluate("() => JSON.stringify([localStorage, sessionStorage])")
        assert token not in link + kept
        async with await browser.new_context() as stranger:
            await (other := await stranger.new_page()).goto(link)
            await expect(alert(other, "This link has been used")).to_be_visible()
            await expect(other.get_by_text("This port takes no token.")).to_be_visible()
        async with httpx.AsyncClient(trust_env=False) as http:
            foreign = await http.get(link, headers={"Host": "elsewhere.example"})
        assert foreign.status_code == 403


async def test_a_stopped_home_takes_answers_and_the_page_moves_to_a_host_that_starts(
    page, home, serve
):
    async with tenure.open(AGENTS, home=home) as runtime:
        await runtime.session("s", agent="ask").send("well?", input_id="first")
        await eventually(runtime.pending)
    before = files(home)
    async with command("console", "--home", home, "--print") as link:
        await page.goto(link)
        await expect(alert(page, "No host is listening")).to_be_visible()
        await expect(page.locator(".connection")).to_have_text("No host")
        await go(page, "Inbox")
        await page.evaluate(NOTE_TOASTS)
        await expect(button(page, "Approve")).to_be_visible()
        assert files(home) == before
        await push(button(page, "Approve"))
        await expect(page.get_by_text("approved", exact=True)).to_be_visible()
        # The console holds the home while it answers, and the page may learn of the answer first.
        await eventually(lambda: page.evaluate("() => window.answered"))

        served = await serve()

        assert (await served.runtime.session("s").result("first")).output is True
        await go(page, "Tree")
        await expect(actor(page, "/journal")).to_be_visible()


async def test_the_demo_has_actors_at_work_and_questions_to_answer(page, home):
    async with command("demo", "--console", "--print", "--home", home) as link:
        await page.goto(link)
        await go(page, "Inbox")
        await expect(button(page, "Approve").first).to_be_visible()
        await expect(button(page, "It took place").first).to_be_visible()
        await go(page, "Tree")
        await expect(page.get_by_title("/sessions/default/customer-").first).to_be_visible()
    assert not find_endpoint(home)
