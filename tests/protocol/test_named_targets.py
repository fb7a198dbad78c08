"""A call that names its session, turn or actor's incarnation acts on that one, or on none."""

import pytest

import tenure
from tests.protocol.app import AGENTS
from tests.support.sessions import nodes, outcome_of, output_of, question
from tests.support.waiting import eventually


async def actor_at(runtime, path):
    async def running():
        found = [node for node in nodes(await runtime.tree(path=path)) if node.path.endswith(path)]
        return [node for node in found if node.incarnation and "owner" not in node.detail]

    return (await eventually(running))[0]


async def test_a_turn_that_is_not_the_latest_is_not_interrupted_retried_or_failed(served):
    async with tenure.connect(home=served.home) as runtime:
        busy, broken = runtime.session("busy", agent="ask"), runtime.session("b", agent="count")
        for content in "one", "two":
            await busy.send(content, input_id=content)
        assert await busy.interrupt(turn=1)
        await busy.result("one")
        asked = await question(busy)
        await outcome_of(broken, "no number")
        await broken.result((await broken.retry(turn=1)).input_id)

        for stale in busy.interrupt, busy.fail, broken.retry:
            with pytest.raises(tenure.Conflict, match=r"meant for turn 1, but .* is turn 2"):
                await stale(turn=1)

        assert (await busy.snapshot()).pending == [asked]
        assert (await broken.snapshot()).turns == 2


async def test_no_change_reaches_a_session_that_has_taken_a_deleted_one_s_id(served):
    wire, session = await served.wire(), served.runtime.session("s", agent="ask")
    await session.send("old")
    old = {"sessionId": "s", "ifSession": {"createdAt": (await session.snapshot()).created_at}}
    await wire.call("session.pause", **old)
    await session.delete()
    changes = {
        "session.sendMessage": {"content": "late"},
        "session.signal": {"name": "paid"},
        "session.interrupt": {"turn": 1},
        "session.topUp": {"amounts": {"usd": 1}},
        "session.delete": {},
    }

    async def assert_refused():
        for method, params in changes.items():
            assert await wire.refusal(method, **old, **params) in ("CONFLICT", "NOT_FOUND")

    await assert_refused()
    assert not await served.runtime.sessions()
    await session.send("new")
    asked = await question(session)
    await assert_refused()
    now = await session.snapshot()
    assert (now.pending, now.queue, now.unread_signals, now.budget) == ([asked], [], {}, {})


async def test_a_change_is_refused_if_what_it_expects_has_changed_unless_it_is_a_repeat(served):
    wire, session = await served.wire(), served.runtime.session("s")
    await session.create()
    first = {"sessionId": "s", "ifSession": {"turns": 0}, "content": "hi", "requestId": "r"}
    await wire.call("session.sendMessage", **first, inputId="a")
    await session.result("a")
    assert (await wire.call("session.sendMessage", **first, inputId="a"))["status"] == "admitted"
    assert await wire.refusal("session.sendMessage", **first, inputId="b") == "CONFLICT"

    await session.pause()
    seen = {"sessionId": "s", "ifSession": {"updatedAt": (await session.snapshot()).updated_at}}
    await wire.call("session.resumeRun", **seen)
    await session.pause()
    assert await wire.refusal("session.resumeRun", **seen) == "CONFLICT"
    for wrong in 7, {"state": 1}, {"turns": "1"}:
        code = await wire.refusal("session.resumeRun", sessionId="s", ifSession=wrong)
        assert code == "INVALID_ARGUMENT"


async def test_each_incarnation_is_killed_once_and_every_restart_is_counted(served, world):
    """The turn is at a gate, since a restarted session that only waits soon leaves memory."""
    runtime = served.runtime
    await runtime.session("a/b", agent="talk").send(str(world.folder))
    paths = "/sessions/default/a/b", "/sessions/default", "/sessions", "/transports/http", "/"
    for path in paths:
        seen = await actor_at(runtime, path)
        await runtime.kill(path, incarnation=seen.incarnation)
        restarted = await actor_at(runtime, path)
        with pytest.raises(tenure.Conflict, match="has restarted or ended"):
            await runtime.kill(path, incarnation=seen.incarnation)
        assert (await actor_at(runtime, path)).incarnation == restarted.incarnation

    counted = (await runtime.diagnostics())["counters"]["restarts"]
    kinds = "session", "tenant", "sessions", "transports/http", "root"
    assert counted == {"journal": 0} | dict.fromkeys(kinds, 1)


async def test_a_session_s_actor_is_found_and_named_from_another_host(postgres_url, tmp_path):
    async with (
        tenure.open(AGENTS, home=tmp_path / "a", store=postgres_url, idle_timeout=600) as here,
        tenure.open(AGENTS, home=tmp_path / "b", store=postgres_url, idle_timeout=600) as there,
    ):
        for id in "s", "other":
            await output_of(there.session(id))
        seen = await actor_at(here, "/sessions/default/s")
        way = await here.tree(path=seen.path)
        assert seen.path.startswith("/hosts/")
        assert not [node for node in nodes(way) if "other" in node.path]

        await here.kill("/sessions/default/s", incarnation=seen.incarnation)
        with pytest.raises(tenure.Conflict):
            await here.kill(seen.path, incarnation=seen.incarnation)


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
async def test_totals_agree_with_the_listings_of_each_tenant(store, request, home):
    settings = {"store": request.getfixturevalue("postgres_url")} if store == "postgres" else {}
    async with tenure.open(AGENTS, home=home, **settings) as runtime:
        acme, calm = runtime.tenant("acme"), runtime.tenant("calm")
        await output_of(calm.session("s"))
        await output_of(old := acme.session("old"))
        await old.close()
        await old.archive()
        await outcome_of(acme.session("broken", agent="count"), "no number")
        for content in "one", "two":
            await acme.session("asking", agent="ask").send(content)
        await question(acme.session("asking"))

        busy = tenure.TenantInfo("acme", running=0, paused=0, failed=1, queued=1, pending=1)
        assert (len(await acme.sessions()), len(await acme.pending())) == (2, 1)
        assert await acme.totals() == busy
        assert await runtime.tenants() == [busy, await calm.totals()]
        assert await runtime.tenants(waiting=True) == [busy]
        assert await runtime.service.tenants("acme", 1, False) == [await calm.totals()]
        await calm.session("s").pause()
        await calm.session("s").send("later")
        assert await calm.totals() == tenure.TenantInfo("calm", 0, 1, 0, queued=1, pending=0)
        assert await calm.count_sessions(state="HELD") == 0
        assert await runtime.tenant("acm").totals() == tenure.TenantInfo("acm", 0, 0, 0, 0, 0)
