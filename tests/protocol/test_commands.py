"""The talk commands and `tenure token`, on a host, on a stopped home and on a held one."""

import asyncio
import json
import re

import pytest
from click.testing import CliRunner

import tenure
from tenure.cli.main import tenure as cli
from tenure.cli.options import open_runtime
from tenure.host import attach
from tests.protocol.app import AGENTS
from tests.protocol.hosts import APP, sidecar
from tests.support.sessions import log, nodes, output, output_of, question, reaches
from tests.support.waiting import eventually


async def run(*words, status=0, **options):
    done = await asyncio.to_thread(CliRunner().invoke, cli, list(map(str, words)), **options)
    assert done.exit_code == status, (done.output, done.exception)
    return done.output


async def test_the_talk_commands_find_the_host_through_its_home(served):
    home, session = f"--home={served.home}", served.runtime.session("s")
    assert await run("send", "e", "hi \x1b[2J", "--wait", home) == "hi \\x1b[2J\n"
    assert (
        await run("send", "e", "-", "--data", "--wait", home, input='{"a": 1}\r\n') == '{"a":1}\n'
    )
    assert "is admitted" in await run("send", "s", "?", "--agent=ask", "--input-id=m", home)
    await question(session)
    assert json.loads(await run("send", "s", "2", "--input-id=n", "--json", home))["position"] == 1
    assert "CONFLICT" in await run("send", "s", "3", "--policy=reject", home, status=1)
    assert await run("withdraw", "s", "n", home) == "Withdrew n.\n"
    assert await run("pause", "s", home) == "Session s is PAUSED.\n"
    assert "PAUSED" not in await run("resume", "s", home)
    assert await run("interrupt", "s", home) == "Interrupted the turn.\n"
    assert (await session.result("m")).outcome == "cancelled"
    assert await run("steer", "e", "left", "--wait", home) == "left\n"
    assert "TypeError" in await run("send", "f", "x", "--agent=count", "--wait", home, status=1)
    assert "TypeError" in await run("retry", "f", "--wait", home, status=1)
    await run("close", "s", home)
    await reaches(session, "COMPLETED")
    assert (await log(session))[0].actor.startswith("owner:")


async def test_a_token_works_by_url_from_its_making_until_it_is_revoked(served):
    home = f"--home={served.home}"
    token = (
        await run("token", "create", "--tenant=acme", "--name=shop", "--ttl=600", home)
    ).strip()
    remote = {"TENURE_URL": served.url, "TENURE_TOKEN": token}
    assert await run("send", "s", "hi", "--wait", env=remote) == "hi\n"
    assert json.loads(await run("sessions", "--json", home)) == []
    assert "IDLE" in await run("sessions", "--tenant=acme", home)

    (listed,) = json.loads(await run("token", "list", "--json", home))
    assert (listed["tenant"], listed["role"], listed["name"]) == ("acme", "client", "shop")
    assert listed["id"] in await run("token", "list", home)
    wire = await served.wire(token=token)
    await run("token", "revoke", listed["id"], home)
    await wire.socket.wait_closed()
    assert "UNAUTHENTICATED" in await run("send", "s", "hi", env=remote, status=1)


async def test_a_command_with_a_token_never_acts_as_the_owner(served, tmp_path):
    home = f"--home={served.home}"
    token = (await run("token", "create", "--name=clerk", home)).strip()
    await run("send", "s", "hi", "--wait", "--token", token, home)
    assert (await log(served.runtime.session("s")))[0].actor == "clerk"
    for words in (["delete", "s"], ["doctor"]):
        assert "PERMISSION_DENIED" in await run(*words, home, env={"TENURE_TOKEN": token}, status=1)
    assert "empty" in await run("delete", "s", "--token=", home, status=2)
    assert "Only a host" in await run("pending", "--token", token, "--home", tmp_path, status=1)
    elsewhere = {"TENURE_URL": "http://127.0.0.1:1", "TENURE_TOKEN": "of another host"}
    assert "IDLE" in await run("sessions", home, env=elsewhere)


async def test_deleting_a_tenant_asks_about_it_by_name(served):
    await output_of(served.runtime.session("s"), "hi")
    delete = "delete-tenant", f"--home={served.home}", "default"
    assert "tenant 'default' for good?" in await run(*delete, input="n\n", status=1)
    assert "1 session" in await run(*delete, input="y\n")


async def test_a_token_for_one_session_is_an_end_users_and_says_what_it_is_made_with(served):
    create = "token", "create", f"--home={served.home}", "--session=s"
    making = "--agent=ask", '--metadata={"user": "a, b"}', "--budget=usd=2"
    user = await served.wire(token=(await run(*create, *making, "--allow=session.pause")).strip())
    staff = await served.wire(token=(await run(*create, "--staff")).strip())

    await user.call("session.sendMessage", sessionId="s", content="hi")
    await user.call("session.pause", sessionId="s")
    assert await user.refusal("session.resumeRun", sessionId="s") == "PERMISSION_DENIED"
    seen = await staff.call("session.snapshot", sessionId="s")
    made = seen["agent"], seen["metadata"], seen["budget"]
    assert made == ("ask", {"user": "a, b"}, {"usd": 2})
    assert "no method 'close'" in await run(*create, "--allow=close", status=2)
    assert "not JSON" in await run(*create, "--metadata=ann", status=2)


async def test_only_a_tokens_hash_is_stored(home):
    token = (await run("token", "create", "--home", home)).strip()
    kept = b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())
    assert token.encode() not in kept and b"role=client" in kept


async def test_the_line_printed_for_settings_works_in_a_dotenv_file(serve, tmp_path):
    token, line = (await run("token", "create", "--for-settings", "--name=a b")).splitlines()
    (tmp_path / ".env").write_text(line)
    assert (await (await (await serve()).dial(token=token)).initialize())["name"] == "a b"
    assert "settings" in await run("token", "revoke", token, status=1)


async def test_a_home_that_a_crash_left_can_be_read_and_answered(home, world):
    async with sidecar(APP, home), tenure.connect(home=home) as runtime:
        await runtime.session("s", agent="pay").send(str(world.folder), input_id="m")
        await world.reached()
    (doubt,) = json.loads(await run("pending", "--json", "--home", home))
    await run("resolve", doubt["id"], "fail", "--home", home)
    assert "queued" in await run("send", "s", "next", "--home", home)
    async with tenure.open(AGENTS, home=home) as runtime:
        assert "EffectFailed" in (await runtime.session("s").result("m")).error
        world.open_all()
    assert world.lines() == ["charged"]


async def test_a_home_held_without_listening_can_be_read_and_says_how_to_do_more(home, monkeypatch):
    monkeypatch.setattr(attach, "_LOCK_SECONDS", 0)
    async with tenure.open(AGENTS, home=home) as runtime:
        await output_of(runtime.session("customer"))
        assert "customer" in await run("sessions", "--home", home)
        assert "TENURE_LISTEN" in await run("pause", "customer", "--home", home, status=1)


async def test_a_reader_keeps_no_host_out_and_sees_what_it_commits(home):
    home.mkdir()
    async with open_runtime(home) as reader:
        events = reader.session("s").events(follow=True)
        first = asyncio.ensure_future(anext(events))
        async with tenure.open(AGENTS, home=home) as runtime:
            await runtime.session("s").send("hi", input_id="m")
            assert (await first).type == "session.created"
            assert await output(reader.session("s"), "m") == "hi"
        await events.aclose()


@pytest.mark.parametrize("words", [["--home=nowhere"], ["--url=localhost:80"]])
async def test_a_wrong_home_or_url_is_named(words):
    assert words[0].partition("=")[2] in await run("pause", "s", *words, status=1)


async def test_an_empty_home_is_not_taken_for_the_current_folder():
    assert "empty" in await run("token", "create", "--home=", status=2)


async def test_hosts_that_share_only_a_database_share_tokens_and_keep_tenants_apart(
    postgres_url, tmp_path, monkeypatch
):
    monkeypatch.setenv("TENURE_STORE", postgres_url)
    acme, rival = [
        (await run("token", "create", "--role=operator", f"--tenant={name}")).strip()
        for name in ("acme", "rival")
    ]
    async with (
        tenure.open(AGENTS, home=tmp_path / "a", listen="0"),
        tenure.open(AGENTS, home=tmp_path / "b", listen="0"),
        tenure.connect(home=tmp_path / "a", token=acme) as acme_at_a,
        tenure.connect(home=tmp_path / "b", token=acme) as acme_at_b,
        tenure.connect(home=tmp_path / "b", token=rival) as rival_at_b,
    ):
        assert await output_of(acme_at_a.session("secret"), "hi") == "hi"

        async def elsewhere():
            paths = [node.path for node in nodes(await acme_at_b.tree(limit=1))]
            return [path for path in paths if re.fullmatch("/hosts/.*/acme/secret", path)]

        (path,) = await eventually(elsewhere)
        assert (await rival_at_b.tree()).children == []
        with pytest.raises(tenure.PermissionDenied):
            await rival_at_b.kill(path)
        await acme_at_b.kill(path)
        assert await run("send", "secret", "again", "--wait", "--tenant=acme") == "again\n"


@pytest.mark.parametrize("option", ["--home", "--url", "--tenant"])
async def test_an_empty_option_is_refused_and_not_taken_for_the_default(option):
    assert "It is empty" in await run("close", "s", option, "", status=2)
    assert "It is empty" in await run("console", "--print", option, "", status=2)


async def test_a_session_is_topped_up_forked_and_archived(served):
    home = f"--home={served.home}"
    await output_of(served.runtime.session("s", budget={"usd": 1, "tokens": 10}))
    said = json.loads(await run("top-up", "s", "usd=2.5", "tokens=5", "--json", home))
    assert said["budget"] == {"usd": 3.5, "tokens": 15}
    for words in ["5"], ["usd=$5"], ["usd=1,000"], ["usd=1", "usd=2"]:
        assert "usd=2.50" in await run("top-up", "s", *words, home, status=2)
    assert "INVALID_ARGUMENT" in await run("top-up", "s", "usd=nan", home, status=1)
    assert await run("fork", "s", "t", "--after-turn=1", home) == "Forked s as t.\n"
    await run("close", "s", home)
    assert await run("archive", "s", home) == "Archived s.\n"
    assert [session.id for session in await served.runtime.sessions()] == ["t"]
