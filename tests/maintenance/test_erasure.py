"""Deletion: what goes with a session, and what is left of it afterwards."""

import asyncio
import json
import random
import shutil
import signal
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import apsw
import pytest

import tenure
from tenure.adapters.sqlite.store import SqliteStore
from tenure.api.deletion import delete_session
from tenure.api.service import Caller
from tenure.host.host import Host
from tenure.host.settings import load_settings
from tenure.host.storage import erasure
from tenure.kernel.command_table import COMMANDS
from tests.maintenance.clerk import LARGE, clerk, command, files_with, reported, stored_bytes
from tests.support.sessions import output_of, question
from tests.support.waiting import eventually

ANN = "ann@example.com"


def traces(store, *words):
    return files_with(*words) if store == "sqlite" else [w for w in words if w in stored_bytes()]


async def ids(runtime):
    return [each.id for each in await runtime.sessions(archived=True)]


def damage(sql=""):
    """Without their checkpoints, sessions are loaded from their logs."""
    with closing(apsw.Connection(".tenure/tenure.db")) as database:
        database.execute(f"PRAGMA secure_delete = on; DELETE FROM checkpoints; {sql}").fetchall()


def zero_a_page(which):
    with closing(apsw.Connection(".tenure/tenure.db")) as database:
        start = database.execute(f"SELECT min(pgoffset) FROM dbstat WHERE {which}").get
    with Path(".tenure/tenure.db").open("r+b") as file:
        file.seek(start)
        file.write(bytes(4096))


@contextmanager
def reading():
    """Pins the write-ahead log, as a slow query or a copying tool does."""
    with closing(apsw.Connection(".tenure/tenure.db", apsw.SQLITE_OPEN_READONLY)) as reader:
        reader.execute("BEGIN; SELECT count(*) FROM events").fetchall()
        yield lambda: reader.execute("ROLLBACK")


@contextmanager
def blobs_down():
    def down(*arguments):
        raise tenure.DependencyUnavailable("The blobs are down.")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tenure.adapters.files.FileBlobs.delete", down)
        patch.setattr("tenure.adapters.postgres.store.PostgresBlobs.delete", down)
        yield


@pytest.mark.parametrize("id", [ANN, ANN + "x" * 230], ids=["short", "long"])
async def test_a_session_goes_with_its_sub_agents_and_leaves_no_trace(store, id):
    async with tenure.open(clerk) as runtime:
        session = runtime.session(id, metadata={"note": "private"})
        await output_of(session, f"delegate delegate say private {LARGE}")
        await output_of(session, "delegate say private")
        await command("token", "create", "--session", id)
        await command("token", "create", "--name", "staff")
        await output_of(runtime.session("bob"), "delegate say kept")
        assert traces(store, ANN) and traces(store, "private")

        assert await session.delete() == tenure.Deletion(sessions=4, pending=False)
        assert traces(store, ANN, "private") == []
        assert [id.partition("/")[0] for id in await ids(runtime)] == ["bob", "bob"]
        assert [token["name"] for token in await reported("token", "list")] == ["staff"]
        assert await output_of(session, "say") == 1


async def test_sessions_that_only_look_like_its_sub_agents_stay(store):
    long = "x" * 230
    async with tenure.open(clerk) as runtime:
        for id in ("s", "s/notes", f"s/{'0' * 24}", f"{long}1", f"{long}2"):
            await output_of(runtime.session(id), "delegate say")
        for id in ("s", f"{long}1"):
            assert (await runtime.session(id).delete()).sessions == 2
        assert len(await ids(runtime)) == 6


async def test_sub_agents_are_found_after_pruning(store):
    async with tenure.open(clerk) as runtime:
        await output_of(runtime.session(ANN), "delegate delegate say")
        await command("prune", "--older-than", "0")
        assert (await runtime.session(ANN).delete()).sessions == 3


async def test_a_refused_deletion_takes_no_sub_agent():
    async with tenure.open(clerk) as runtime:
        session = runtime.session(ANN)
        await output_of(session, "delegate say")
        await session.send("delegate ask")
        await eventually(runtime.pending)
        with pytest.raises(tenure.Conflict):
            await session.delete()
        assert len(await ids(runtime)) == 3


async def test_a_second_deletion_takes_the_sub_agent_whose_effect_outlasted_the_first():
    async def agent(turn):
        if turn.text == "delegate":
            return await turn.child("default", "")
        return await turn.effect("slow", may_end.wait) if turn.text else None

    may_end = asyncio.Event()
    async with tenure.open(agent, cancel_timeout=600) as runtime:
        # The deletion gives up, and the turn's own deadline cannot end the effect before that.
        runtime.service.parts = runtime.service.parts._replace(cancel_timeout=0.1)
        await output_of(runtime.session(ANN), "delegate")
        child = runtime.session((await ids(runtime))[1])
        await child.send("work")

        async def under_way():
            return "effect 'slow'" in (await child.snapshot()).waiting_for

        await eventually(under_way)
        with pytest.raises(tenure.Conflict, match="not complete"):
            await runtime.session(ANN).delete()
        assert await ids(runtime) == [child.id]
        may_end.set()
        await eventually(lambda: runtime.sessions(state="COMPLETED"))
        assert await runtime.session(ANN).delete() == tenure.Deletion(1)
        assert files_with(ANN) == []


async def test_the_sub_agents_of_a_new_session_with_the_same_id_stay(monkeypatch):
    async def late(*arguments):
        await arguments[-1]
        await output_of(runtime.session(ANN), "delegate say new")
        return await delete_session(*arguments)

    monkeypatch.setattr("tenure.api.deletion.delete_session", late)
    async with tenure.open(clerk) as runtime:
        await output_of(runtime.session(ANN), "delegate say earlier")
        assert (await runtime.session(ANN).delete()).sessions == 2
        assert len(await ids(runtime)) == 2
        assert files_with("say earlier") == []


async def test_a_caller_that_stops_waiting_does_not_stop_the_deletion():
    async with tenure.open(clerk) as runtime:
        await output_of(runtime.session(ANN), "delegate say")
        deleting = asyncio.create_task(runtime.session(ANN).delete())
        await asyncio.sleep(0)
        deleting.cancel()
        await eventually(lambda: not files_with(ANN))


async def test_no_trace_stays_in_pages_that_many_sessions_have_shared():
    """SQLite moves rows between pages as they fill, and must leave no copy behind."""
    luck, users = random.Random(1), [f"<user {n}>" for n in range(150)]
    async with tenure.open(clerk) as runtime:
        for _ in range(3):
            luck.shuffle(users)
            sessions = [runtime.session(user, metadata=user * luck.randrange(60)) for user in users]
            await asyncio.gather(*(output_of(s, s.id * luck.randrange(90)) for s in sessions))
        await asyncio.gather(*(runtime.session(user).delete() for user in users[:100]))
        assert files_with(*users[:100]) == []
        assert all(map(files_with, users[100:]))


async def test_the_log_and_the_host_log_do_not_name_a_deleted_session(caplog):
    async with Host({"default": clerk}, load_settings({})) as host:
        runtime = host.runtime()
        await runtime.session(ANN).send("doubt")
        await question(runtime.session(ANN))
        await runtime.kill(f"/sessions/default/{ANN}")
        await eventually(lambda: host.system.ports.store.host_log(1))
        caplog.set_level("INFO", "tenure")
        caplog.clear()
        await runtime.session(ANN).delete()
    assert "session.deleted" in caplog.text and ANN not in caplog.text
    assert files_with(ANN) == []


async def test_the_pin_of_an_unfinished_tool_call_goes_with_its_session():
    async with tenure.open(clerk) as runtime:
        (pins := Path(".tenure/extensions/pins")).mkdir(parents=True)
        for name, id in (("1", ANN), ("2", "bob")):
            await runtime.session(id).create()
            (pins / name).write_text(json.dumps({"tenant": "default", "session": id}))
        await runtime.session(ANN).delete()
    assert [pin.name for pin in pins.iterdir()] == ["2"]


async def test_sessions_that_another_host_owns_are_deleted_through_it(postgres_url, monkeypatch):
    monkeypatch.setenv("TENURE_STORE", postgres_url)
    async with tenure.open(clerk) as owner, Host({}, load_settings({})) as gateway:
        await output_of(owner.session(ANN), "delegate delegate say private")
        assert await gateway.runtime().session(ANN).delete() == tenure.Deletion(3)
        assert traces("postgres", ANN, "private") == []
        assert await output_of(owner.session(ANN), "say") == 1


async def test_sub_agents_are_found_below_one_that_went_in_a_deletion_that_was_cut_off():
    async with Host({"default": clerk}, load_settings({})) as host:
        runtime = host.runtime()
        await output_of(runtime.session(ANN), "delegate delegate say private")
        middle = (await ids(runtime))[1]
        await host.runtime().service.command(middle, COMMANDS["cascade"]())
    async with tenure.open(clerk) as runtime:
        assert await runtime.session(ANN).delete() == tenure.Deletion(2)
        assert files_with(ANN, "private") == []


KILLED_AFTER = """
import os, signal, sys
from tenure.adapters.sqlite.store import SqliteStore
from tenure.cli.main import tenure
from tenure.api.deletion import delete_session

def fatal(*arguments, method=getattr(SqliteStore, sys.argv[1])):
    method(*arguments)
    os.kill(os.getpid(), signal.SIGKILL)

setattr(SqliteStore, sys.argv[1], fatal)
tenure(sys.argv[2:])
"""


@pytest.mark.parametrize("method", ["append", "anonymize"])
async def test_a_deletion_that_is_killed_is_finished_by_a_second(method):
    async with tenure.open(clerk) as runtime:
        await output_of(runtime.session(ANN), f"delegate delegate say private {LARGE}")
    killed = [sys.executable, "-c", KILLED_AFTER, method, "delete", ANN]
    assert (await asyncio.to_thread(subprocess.run, killed)).returncode == -signal.SIGKILL
    assert files_with(ANN)
    async with tenure.open(clerk) as runtime:
        with suppress(tenure.NotFound):
            await runtime.session(ANN).delete()
        assert files_with(ANN, "private") == []


# ---- Damage ----


@pytest.mark.parametrize("events", ["true", "seq = 1", "seq = 3"], ids=["all", "first", "middle"])
async def test_a_damaged_session_goes_with_its_damaged_sub_agents(events):
    async with tenure.open(clerk) as runtime:
        await output_of(runtime.session(ANN), f"delegate delegate say private {LARGE}")
    damage(f"UPDATE events SET checksum = 0 WHERE {events}")
    async with tenure.open(clerk) as runtime:
        assert await runtime.session(ANN).delete() == tenure.Deletion(3)
        assert files_with(ANN, "private") == []
        assert await output_of(runtime.session(ANN), "say") == 1


async def test_a_damaged_sub_agent_does_not_go_alone_since_its_parent_may_be_waiting():
    async with tenure.open(clerk) as runtime:
        await output_of(runtime.session(ANN), "delegate say")
    damage("UPDATE events SET checksum = 0 WHERE seq = 3 AND session LIKE '%/%'")
    async with tenure.open(clerk) as runtime:
        with pytest.raises(tenure.InternalError, match="damaged"):
            await runtime.session((await ids(runtime))[1]).delete()


async def test_the_damaged_page_of_another_session_does_not_keep_one_from_being_deleted():
    async with tenure.open(clerk) as runtime:
        await output_of(runtime.session("bob", metadata="b" * 20_000), "say")
        await output_of(runtime.session(ANN), "say private")
    damage()
    zero_a_page("name = 'events' AND pagetype = 'overflow'")
    assert "forks stay, and cannot be listed" in await command("delete", ANN)
    assert files_with(ANN, "private") == []


async def test_a_missing_blob_keeps_only_its_own_session_in_a_tenant(monkeypatch):
    monkeypatch.setattr("tenure.api.deletion.BATCH_MAX", 1)
    async with tenure.open(clerk) as runtime:
        await output_of(runtime.session("a"), LARGE)
        await output_of(runtime.session("b"), "say")
    damage()
    shutil.rmtree(".tenure/blobs")
    async with tenure.open(clerk) as runtime:
        with pytest.raises(tenure.DependencyUnavailable, match="blob"):
            await runtime.delete_tenant("default")
        assert await ids(runtime) == ["a"]


async def test_blobs_from_the_lost_part_of_a_log_go_with_their_session():
    async with tenure.open(clerk) as runtime:
        await output_of(runtime.session(ANN), "say")
    shutil.copy(".tenure/tenure.db", "older")
    for _ in range(3):
        async with tenure.open(clerk) as runtime:
            await output_of(runtime.session(ANN), f"say private {LARGE}")
    shutil.copy("older", ".tenure/tenure.db")
    await command("verify", "--repair")
    await command("delete", ANN)
    assert files_with(ANN, "private") == []


async def test_a_repair_keeps_the_damaged_file_outside_the_home():
    async with tenure.open(clerk) as runtime:
        await output_of(runtime.session(ANN), "say private")
    zero_a_page("name = 'projections'")
    Path("kept").mkdir()
    told = await command("verify", "--repair", "--keep-damaged-in", "kept")
    [kept] = Path("kept").iterdir()
    assert kept.name in told and ANN.encode() in kept.read_bytes()
    await command("delete", ANN)
    assert files_with(ANN, "private") == []


async def test_the_copy_that_a_repair_works_on_is_a_trace_until_its_process_is_gone(impatient):
    async with tenure.open(clerk) as runtime:
        await output_of(runtime.session(ANN), "say private")
    zero_a_page("name = 'projections'")
    script = (
        "from tenure.host import settings\nfrom tenure.host.storage import salvage\n"
        "with salvage.salvaged(settings.load_settings({})): input('copied\\n')"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as reader:
        assert reader.stdout.readline() == b"copied\n"
        async with tenure.open(clerk) as runtime:
            assert await runtime.session(ANN).delete() == tenure.Deletion(1, pending=True)
            assert files_with(ANN)
            reader.kill()
            await eventually(lambda: not any(Path(".tenure").glob(".salvage*")))
    assert files_with(ANN, "private") == []


# ---- Erasure that is pending ----


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(erasure, "SCRUB_TIMEOUT", 0)
    monkeypatch.setattr(erasure, "RETRY_SECONDS", 0.05)


async def test_erasure_waits_for_a_reader_while_sessions_go_on(impatient):
    async with tenure.open(clerk) as runtime:
        await output_of(runtime.session(ANN), "say private")
        with reading() as finish:
            assert await runtime.session(ANN).delete() == tenure.Deletion(1, pending=True)
            assert await output_of(runtime.session("bob"), "say") == 1
            assert files_with(ANN)
            finish()
            await eventually(lambda: not files_with(ANN, "private"))


async def test_the_next_start_finishes_what_a_reader_held_up(impatient):
    async with tenure.open(clerk) as runtime:
        await output_of(runtime.session(ANN), "say private")
    with reading() as finish:
        assert "Erasure is pending" in await command("delete", ANN)
        finish()
        assert files_with(ANN)
        async with tenure.open(clerk):
            await eventually(lambda: not files_with(ANN, "private"))


async def test_a_start_does_not_call_erasure_pending_for_one_short_read(monkeypatch, caplog):
    scrub, tries = SqliteStore.scrub, []

    def held_up_once(store):
        tries.append(scrub(store) and bool(tries))
        return tries[-1]

    monkeypatch.setattr(SqliteStore, "scrub", held_up_once)
    monkeypatch.setattr(erasure, "SCRUB_TIMEOUT", 60)
    async with tenure.open(clerk):
        await eventually(lambda: any(tries))
    assert "erasure.pending" not in caplog.text


async def test_the_next_start_erases_the_blobs_that_could_not_be(store):
    with blobs_down():
        async with tenure.open(clerk) as runtime:
            await output_of(runtime.session(ANN), f"delegate say private {LARGE}")
            assert await runtime.session(ANN).delete() == tenure.Deletion(2, pending=True)
    assert traces(store, "private")
    async with tenure.open(clerk):
        await eventually(lambda: not traces(store, ANN, "private"))


# ---- Commands ----


@pytest.mark.parametrize("listen", [None, "127.0.0.1:0"], ids=["stopped", "serving"])
async def test_the_command_names_the_forks_that_stay(store, listen):
    async with tenure.open(clerk) as runtime:
        await output_of(runtime.session(ANN), "delegate say")
        await runtime.session((await ids(runtime))[1]).fork("of-child")
        await (await runtime.session(ANN).fork("copy")).fork("copy-of-copy")
        await output_of(runtime.session("bob"), "say")
        await runtime.session("bob").fork("bobs")
    async with tenure.open(clerk, listen=listen) if listen else asyncio.timeout(None):
        assert (await command("delete", ANN)).splitlines() == [
            f"Deleted {ANN}: 2 sessions, with its sub-agents.",
            "Its forks stay:",
            "  copy",
            "  copy-of-copy",
            "  of-child",
            "Backups, exports and archives stay as they are.",
        ]
        expected = {"deleted": "bob", "forks": ["bobs"], "sessions": 1, "pending": False}
        assert await reported("delete", "bob") == expected


async def test_a_backup_of_a_deleted_session_can_be_restored_over_its_tombstone(store):
    async with tenure.open(clerk) as runtime:
        await output_of(runtime.session(ANN), f"delegate say {LARGE}")
    await command("backup", "before")
    await command("delete", ANN)
    await command("export", "after.jsonl")
    assert ANN not in Path("after.jsonl").read_text()
    assert (await reported("import", "before"))["sessions"] == 2
    await command("verify")
    async with tenure.open(clerk) as runtime:
        assert await output_of(runtime.session(ANN), "recall") == [[f"delegate say {LARGE}"]]


@pytest.mark.parametrize("listen", [None, "127.0.0.1:0"], ids=["stopped", "serving"])
async def test_a_tenant_goes_whole_whatever_its_sessions_wait_for(store, listen, monkeypatch):
    monkeypatch.setattr("tenure.api.deletion.BATCH_MAX", 2)
    async with Host({"default": clerk}, load_settings({})) as host:
        leaving = host.runtime(Caller("leaving"))
        for tenant in ("leav", "leaving", "leavinh"):
            await output_of(host.runtime(Caller(tenant)).session("s"), "say")
        await leaving.session(ANN).send(f"delegate delegate ask private {LARGE}")
        await eventually(leaving.pending)
        await leaving.session("s").close()
        await leaving.session("s").archive()
    await command("token", "create", "--tenant", "leaving")
    await command("token", "create", "--tenant", "leav", "--name", "kept")
    async with tenure.open(clerk, listen=listen) if listen else asyncio.timeout(None):
        await command("delete-tenant", "leaving", status=1)
        said = await command("delete-tenant", "leaving", "--yes")
        assert said.startswith("Deleted tenant leaving: 4 sessions, forks included.\nBackups")
        assert traces(store, "leaving", ANN, "private") == []
    assert [token["name"] for token in await reported("token", "list")] == ["kept"]
    assert (await reported("verify"))["sessions"] == 2


async def test_a_tenants_busy_session_is_closed_so_that_it_can_go():
    async def restless(turn):
        while True:
            await turn.effect("work", work)

    async def work():
        begun.set()
        await asyncio.sleep(0.05)

    begun = asyncio.Event()
    async with tenure.open(restless) as runtime:
        await runtime.session(ANN).send("")
        await begun.wait()
        assert await runtime.delete_tenant("default") == tenure.Deletion(1)
        assert files_with(ANN) == []
