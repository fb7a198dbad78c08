"""What can befall a home: rivals for it, another program's lock, and damage to its file."""

import asyncio
from contextlib import closing

import apsw
import pytest

import tenure
from tenure.adapters.sqlite import connections
from tenure.adapters.sqlite.store import SqliteStore
from tests.store.appends import A, B, append, event
from tests.support.sessions import log, output, output_of, payloads, question
from tests.support.waiting import eventually


@pytest.fixture
def settings(home):
    return {"home": str(home)}


@pytest.fixture
def sql(home):
    def sql(statement, *parameters):
        with closing(apsw.Connection(str(home / "tenure.db"))) as database:
            return database.execute(statement, parameters).fetchall()

    return sql


def test_of_eight_processes_on_a_new_home_one_starts_and_seven_name_its_pid(launch):
    apps = [launch(wait=False) for _ in range(8)]
    said = {app: app.hear() for app in apps}
    [winner] = [app for app in apps if said[app] == "ready"]
    for app in set(apps) - {winner}:
        assert said[app].startswith("CONFLICT") and f"pid {winner.process.pid})" in said[app]
    winner.end()
    launch()


async def test_while_another_program_holds_the_write_lock_an_effects_result_is_kept(
    reopen, home, world, monkeypatch
):
    monkeypatch.setattr(connections, "BUSY_MILLISECONDS", 50)
    async with reopen() as runtime:

        async def read_only():
            return (await runtime.diagnostics())["read_only"]

        session = runtime.session("payer", agent="payer")
        await session.send("go", input_id="m")
        await world.reached()
        with closing(apsw.Connection(str(home / "tenure.db"))) as other:
            other.set_busy_timeout(60_000)
            other.execute("BEGIN IMMEDIATE")
            world.open()
            await eventually(read_only)
        assert await output(session, "m") == "paid"
    assert len(world.lines()) == 1


DAMAGE = {
    "garbled": "UPDATE events SET body = zeroblob(40) WHERE session = ? AND seq >= ?",
    "missing": "DELETE FROM events WHERE session = ? AND seq >= ?",
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_tail_is_set_aside_and_the_effect_lost_with_it_needs_confirmation(
    launch, reopen, world, sql, damage
):
    app = launch()
    app.send("payer", "idempotent")
    await world.reached()
    app.end()
    [(first, last)] = sql("SELECT min(seq), max(seq) FROM events WHERE type = 'item.started'")
    sql(DAMAGE[damage], "payer", first)
    world.open()
    async with reopen() as runtime:
        session = runtime.session("payer")
        doubt = await question(session)
        assert await payloads(session, "session.truncated") == [{"from": first, "to": last}]
        assert not [event for event in await log(session) if first <= event.seq <= last]
        await session.resolve(doubt.id, "done", result="confirmed")
        assert await output(session, "m") == "confirmed"
    assert world.lines() == [doubt.action_id]
    assert sql("SELECT seq FROM damaged_events") == ([(first,)] if damage == "garbled" else [])


async def two_sessions_at_rest(reopen):
    async with reopen() as runtime:
        for id in ("hurt", "sound"):
            await output_of(runtime.session(id, agent="echo"), id, input_id="m")


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("read", ["result", "snapshot", "events"])
async def test_reading_an_idle_session_sets_its_damaged_tail_aside(reopen, sql, damage, read):
    await two_sessions_at_rest(reopen)
    [(ended,)] = sql("SELECT max(seq) FROM events WHERE type = 'turn.ended'")
    sql(DAMAGE[damage], "hurt", ended)
    async with reopen() as runtime, asyncio.timeout(30):
        session = runtime.session("hurt")
        if read == "result":
            assert await output(session, "m") == "hurt"
        elif read == "snapshot":
            assert (await session.snapshot()).last_seq > ended
        assert len(await payloads(session, "session.truncated")) == 1


async def test_damage_before_the_tail_holds_that_session_alone(reopen, sql):
    await two_sessions_at_rest(reopen)
    sql("UPDATE events SET body = zeroblob(40) WHERE session = 'hurt' AND seq = 2")
    sql("DELETE FROM checkpoints")
    before = sql("SELECT * FROM events WHERE session = 'hurt'")
    async with reopen() as runtime:
        with pytest.raises(tenure.TenureError, match=r"Event 2 .*tenure verify"):
            await runtime.session("hurt").send("more")
        assert await output_of(runtime.session("sound"), "more") == "more"
    assert sql("SELECT * FROM events WHERE session = 'hurt'") == before


async def test_a_damaged_checkpoint_is_rebuilt(reopen, sql):
    await two_sessions_at_rest(reopen)
    assert sql("UPDATE checkpoints SET body = zeroblob(40) WHERE session = 'hurt' RETURNING seq")
    async with reopen() as runtime:
        assert await output_of(runtime.session("hurt"), "more") == "more"
        assert (await runtime.session("hurt").snapshot()).turns == 2
    assert sql("SELECT * FROM checkpoints WHERE body = zeroblob(40)") == []


@pytest.mark.parametrize("damage", DAMAGE)
async def test_recovery_strict_refuses_to_start_on_damage(reopen, sql, damage):
    await two_sessions_at_rest(reopen)
    async with reopen(recovery_strict=True):
        pass
    sql(DAMAGE[damage], "hurt", 5)
    with pytest.raises(tenure.CannotStart, match=r"'hurt'.*seq 5"):
        async with reopen(recovery_strict=True):
            pass


def test_a_commit_that_is_too_large_is_refused_whole(tmp_path):
    with closing(SqliteStore(tmp_path / "tenure.db")) as store:
        with store.connections.writing() as writer:
            writer.limit(apsw.SQLITE_LIMIT_LENGTH, 10_000)
        with pytest.raises(tenure.InvalidArgument, match="at most 1 GB"):
            store.append([append(A), append(B, events=[event(1, b"x" * 10_000)])])
        assert store.head(A).last_seq == store.head(B).last_seq == 0
