import time
from pathlib import Path

import pytest

import tenure
from tenure.journal.maintenance import files, pruning
from tenure.kernel.errors import DependencyUnavailable
from tests.maintenance.clerk import LARGE, clerk, command, reported, stored_bytes
from tests.support.sessions import log, output, output_of, question
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("store")


def prune_before(moment):
    """`tenure prune`, with its cut-off at this very moment."""

    async def prune(*flags):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                "tenure.host.storage.maintenance.time", type("Clock", (), {"time": lambda: moment})
            )
            return await reported("prune", "--older-than", "0", *flags)

    return prune


async def test_after_a_prune_and_a_rebuild_the_session_goes_on_as_it_was(world):
    async with tenure.open(clerk) as runtime:
        session = runtime.session("s")
        first = await session.send(f"say old secret {LARGE}", input_id="first")
        await output(session, "first")
        await session.send("ask open", input_id="asked")
        await session.send("say waiting", input_id="waiting")
        asked = await question(session)
        assert (await reported("prune", "--older-than", "0"))["sessions"] == 1
        assert "old secret" not in stored_bytes()
    await command("verify")
    await command("rebuild")
    async with tenure.open(clerk) as runtime:
        session = runtime.session("s")
        again = await session.send(f"say old secret {LARGE}", input_id="first")
        assert again.duplicate and again.status == first.status
        assert (await session.result("first")).outcome == "succeeded"
        assert await runtime.pending() == [asked]
        await session.approve(asked.id)
        assert await output(session, "waiting") == 3
    assert world.lines() == ["open"]


async def test_only_what_is_older_goes_and_a_reader_below_the_window_gets_a_snapshot():
    async with tenure.open(clerk) as runtime:
        session = runtime.session("s")
        await output_of(session, "say old")
        prune, cut = prune_before(time.time()), len(await log(session))
        await output_of(session, "say new")
        whole = await log(session)
        assert (await prune("--dry-run"))["events"] == cut
        assert await log(session) == whole
        assert (await prune())["events"] == cut
        for after in (0, cut - 1):
            snapshot, *rest = [event async for event in session.events(after=after)]
            assert (snapshot.type, snapshot.seq) == ("session.snapshot", cut)
            assert snapshot.payload["session"]["data"] == {"turns": 1}
            assert rest == whole[cut:]
        assert (await prune())["events"] == 0
        assert await output_of(session, "recall") == [["say new"]]


async def test_an_input_that_waited_through_a_prune_is_whole_in_the_history():
    async with tenure.open(clerk) as runtime:
        session = runtime.session("s")
        await session.send("ask old", input_id="old")
        await session.send("ask patient", input_id="patient")
        await session.deny((await question(session)).id)
        await output(session, "old")
        asked = await question(session)
        await command("prune", "--older-than", "0")
        await session.deny(asked.id)
        assert await output_of(session, "recall") == [["ask patient"]]


async def test_a_pruned_session_can_be_forked_and_forgets_answered_previews():
    async with tenure.open(clerk) as runtime:
        session = runtime.session("s")
        await session.send("ask private", input_id="m")
        await session.approve((await question(session)).id)
        await output(session, "m")
        await command("prune", "--older-than", "0")
        assert "private" not in stored_bytes()
        await session.fork("fork")
        assert await output_of(runtime.session("fork"), "say") == 2
    await command("verify")


async def test_the_archives_hold_every_pruned_event(monkeypatch):
    monkeypatch.setattr(pruning, "CUT_BYTES", 1)
    async with tenure.open(clerk) as runtime:
        session = runtime.session("s")
        for text in ("one", LARGE, "three\0"):
            await output_of(session, text)
        whole = await log(session)
    await command("prune", "--older-than", "0d", "--archives", "cold")
    archives = sorted(Path("cold").iterdir())
    assert len(archives) == 3
    assert [e for path in archives for copy in files.read(path) for e in copy.events] == whole
    await command("verify")


async def test_nothing_is_pruned_that_could_not_be_archived():
    async with tenure.open(clerk) as runtime:
        await output_of(runtime.session("s"), "say kept")
    Path("cold").touch()
    said = await command("prune", "--older-than", "0", "--archives", "cold/below", status=1)
    assert "cannot be written" in said
    assert "say kept" in stored_bytes()


async def test_a_host_prunes_by_its_retention_and_never_without_one():
    async with tenure.open(clerk) as runtime:
        await output_of(runtime.session("s"), "say")
        assert "retention" in await command("prune", status=2)
        assert "/retention" not in [node.path for node in (await runtime.tree()).children]
    async with tenure.open(clerk, retention=0.01) as runtime:
        session = runtime.session("s")

        async def pruned():
            return (await log(session))[0].type == "session.snapshot"

        await eventually(pruned)
        assert await output_of(session, "say") == 2


async def test_a_deleted_sessions_text_is_in_no_table_or_blob_and_its_fork_is_whole():
    async with tenure.open(clerk) as runtime:
        session = runtime.session("s", metadata={"note": "doomed"})
        await output_of(session, f"say doomed {LARGE}")
        await session.send("ask doomed")
        await question(session)
        source = runtime.session("source")
        await output_of(source, f"say inherited {LARGE}")
        await source.fork("fork")
    Path("failing.py").write_text("def handle(tenant, event): raise ValueError(event.payload)")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tenure.journal.maintenance.projections.RETRY_PAUSES", ())
        await command("projection", "run", "p", "failing.py:handle", "--once")
    assert "doomed" in stored_bytes()
    await command("delete", "s")
    await command("delete", "source")
    assert "doomed" not in stored_bytes()
    assert "NOT_FOUND" in await command("delete", "s", status=1)
    async with tenure.open(clerk) as runtime:
        assert await output_of(runtime.session("fork"), "recall") == [[f"say inherited {LARGE}"]]


async def test_blobs_that_one_prune_could_not_delete_go_with_the_next():
    def down(*arguments):
        raise DependencyUnavailable("The blobs are down.")

    async with tenure.open(clerk) as runtime:
        await output_of(runtime.session("s"), f"say old secret {LARGE}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tenure.adapters.files.FileBlobs.delete", down)
        patch.setattr("tenure.adapters.postgres.store.PostgresBlobs.delete", down)
        await command("prune", "--older-than", "0", status=1)
    await command("prune", "--older-than", "0", "--dry-run")
    assert "old secret" in stored_bytes()
    await command("prune", "--older-than", "90d")
    assert "old secret" not in stored_bytes()


async def test_unread_signals_and_the_ids_of_spent_ones_outlast_a_prune_and_a_rebuild():
    async def agent(turn):
        return await turn.receive("paid", timeout=0)

    async with tenure.open(agent):
        pass
    await command("signal", "s", "paid", '"old secret"', "--id", "1")
    await command("signal", "s", "paid", "2", "--id", "2")
    async with tenure.open(agent) as runtime:
        assert await output_of(runtime.session("s")) == "old secret"
        assert (await reported("prune", "--older-than", "0"))["sessions"] == 1
    await command("verify")
    await command("rebuild")
    async with tenure.open(agent) as runtime:
        await runtime.session("s").signal("paid", "old secret", id="1")
        assert (await runtime.session("s").snapshot()).unread_signals == {"paid": 1}
        assert await output_of(runtime.session("s")) == 2
