"""Remote servers, over streamable HTTP."""

import asyncio

import pytest

import tenure
from tenure.cli.extensions import login
from tenure.cli.extensions import mcp_servers as add_mcp
from tenure.extensions.broker.oauth import discover
from tests.extensions.agents import Bench, bench_at
from tests.extensions.servers.remote import remote_server
from tests.extensions.servers.support import add_server
from tests.extensions.support import cli, current, ext, printed, set_policy
from tests.extensions.test_login import browse
from tests.support.waiting import eventually

KEY = {"Authorization": "Bearer env:NOTES_KEY"}
FILES = 'credentials.store = "file"\n'


def note(text):
    return "notes.note", {"text": text}


@pytest.fixture(autouse=True)
def _key_and_browser(monkeypatch):
    monkeypatch.setenv("NOTES_KEY", "hunter-two")
    monkeypatch.setattr(login, "show_login_url", browse)
    monkeypatch.setattr(add_mcp, "show_login_url", browse)


async def test_a_header_comes_from_a_secret_and_a_refused_call_is_known_not_to_have_run(
    home, monkeypatch
):
    async with bench_at(home, listen="127.0.0.1:0") as bench:
        with remote_server() as remote:
            header = "--header", "Authorization: Bearer env:NOTES_KEY"
            await asyncio.to_thread(
                cli, home, "ext", "add-mcp", "notes", "--url", remote.url, *header
            )
            ext(home, "allow", "notes")
            assert await bench.call(*note("one")) == {"result": 1}
            remote.fault = 429, "before"
            assert (await bench.call(*note("two")))["code"] == "RATE_LIMITED"
            monkeypatch.setenv("NOTES_KEY", "another")
            assert (await bench.call(*note("two")))["code"] == "UNAUTHENTICATED"
            monkeypatch.setenv("NOTES_KEY", "hunter-two")
            assert await bench.call(*note("two")) == {"result": 2}

        assert "cannot be reached" in (await bench.call(*note("three")))["message"]
        assert not await bench.runtime.pending()


@pytest.mark.parametrize("legacy", [True, False])
async def test_a_lost_answer_is_uncertain_and_the_call_is_not_sent_again(home, legacy):
    with remote_server(legacy=legacy) as remote:
        await add_server(home, "notes", url=remote.url, headers=KEY)
        async with bench_at(home) as bench:
            remote.fault = 504, "after"
            (await bench.start(*note("one"))).cancel()
            (pending,) = await eventually(bench.runtime.pending)
            assert pending.kind == "confirmation" and remote.notes == ["one"]


async def test_a_call_that_meets_an_ended_session_is_made_in_a_new_one(home):
    with remote_server(legacy=True) as remote:
        await add_server(home, "notes", url=remote.url, headers=KEY)
        async with bench_at(home) as bench:
            await bench.call(*note("one"))
            remote.fault = 404, "before"
            assert await bench.call(*note("two")) == {"result": 2}


@pytest.fixture
def add_with_oauth(home, monkeypatch):
    """Runs `add-mcp` in this process, with a made-up listing in place of its first run."""
    monkeypatch.setattr(add_mcp, "_tools", lambda *_: [{"name": "note", "inputSchema": {}}])
    set_policy(home, FILES + '[[allow]]\nsubject = "*"\ncommand = "notes.*"')
    return lambda remote, *more: ext(home, "add-mcp", "notes", "--url", remote.url, *more)


async def test_oauth_names_the_resource_at_login_and_at_refresh_and_ends_at_logout(
    home, add_with_oauth
):
    with remote_server(oauth=True, legacy=True) as remote:
        add_with_oauth(remote)
        async with bench_at(home) as bench:
            await bench.call(*note("one"))
            await bench.call(*note("two"))
            assert remote.resources == [[remote.url]] * 4
            assert len(remote.sessions) == 1, "a refreshed token keeps the session"
            stranger = await Bench(bench.runtime.tenant("acme")).call(*note("theirs"))
            assert "is not lent" in stranger["message"]

            printed(home, "logout", "notes")
            assert (await bench.call(*note("three")))["code"] == "UNAUTHENTICATED"
            printed(home, "login", "notes")
            await bench.call(*note("four"))
    assert remote.notes == ["one", "two", "four"] and len(remote.sessions) == 2
    ext(home, "remove", "notes")
    assert not list(home.glob("credentials/*"))


async def test_a_provider_that_refuses_the_resource_is_sent_none_with_the_switch(
    home, add_with_oauth
):
    with remote_server(oauth=True) as remote:
        remote.takes_resource = False
        with pytest.raises(AssertionError, match="--no-resource"):
            add_with_oauth(remote)
        assert not current(home).extensions

        remote.resources.clear()
        add_with_oauth(remote, "--no-resource")
        async with bench_at(home) as bench:
            assert await bench.call(*note("one")) == {"result": 1}
    assert remote.resources == [None] * 3


def test_a_server_that_wants_a_key_says_how_to_give_one(home):
    with remote_server() as remote, pytest.raises(tenure.Unauthenticated, match="--header"):
        discover(remote.url)
