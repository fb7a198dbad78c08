"""What a turn reads of earlier turns, while they are pruned or cannot be read."""

import asyncio
import shutil
from pathlib import Path

import pytest

import tenure
from tenure.journal.maintenance.pruning import Pruner
from tenure.kernel.errors import DependencyUnavailable
from tenure.turn.calls import history
from tests.maintenance.clerk import LARGE, command, reported, stored_bytes
from tests.support.sessions import output, output_of, payloads, question, questions, reaches


async def reader(turn):
    """`read N` reads that many turns, or all, and then waits."""
    verb, _, last = turn.text.partition(" ")
    if verb == "doubt":
        await turn.effect("pay", unsure)
    if verb == "read":
        past = await turn.history(int(last) if last else None, calls=True)
        await turn.approve("go on")
        return [[each.text[:10], *(call.status for call in each.calls)] for each in past]
    return None


def unsure():
    raise tenure.Uncertain


async def prune():
    return await reported("prune", "--older-than", "0")


@pytest.mark.parametrize("last, kept", [("", ["oldest", "older", "old"]), ("1", ["old"])])
async def test_the_turns_that_a_waiting_turn_has_read_stay_until_it_ends(store, last, kept):
    async with tenure.open(reader) as runtime:
        session = runtime.session("s")
        for text in ("oldest", "older", "old"):
            await output_of(session, text)
        await session.send(f"read {last}", input_id="m")
        asked = await question(session)
    assert (await prune())["deferred"] == 1
    assert ("oldest" in stored_bytes()) == ("oldest" in kept)
    async with tenure.open(reader) as runtime:
        await runtime.session("s").approve(asked.id)
        assert await output(runtime.session("s"), "m") == [[text] for text in kept]
    assert (await prune())["deferred"] == 0
    assert '"old"' not in stored_bytes()
    await command("verify")


@pytest.mark.parametrize("has_read_before", [False, True])
async def test_a_prune_gives_way_to_a_turn_that_reads_meanwhile(store, has_read_before):
    async with tenure.open(reader) as runtime:
        session = runtime.session("s")
        await output_of(session, "old")
        if has_read_before:
            await session.send("read", input_id="first")
            await session.approve((await question(session)).id)
            await output(session, "first")

        async def read():
            await session.send("read", input_id="m")
            await question(session)

        loop, cut = asyncio.get_running_loop(), Pruner._cut

        def overtaken(*arguments):
            asyncio.run_coroutine_threadsafe(read(), loop).result()
            return cut(*arguments)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Pruner, "_cut", overtaken)
            assert (await prune())["events"] == 0
    async with tenure.open(reader) as runtime:
        session = runtime.session("s")
        await session.approve((await question(session)).id)
        assert (await output(session, "m"))[0] == ["old"]
        assert len(await payloads(session, "session.history.read")) == 1


async def test_an_earlier_effect_that_is_settled_while_a_turn_waits_shows_in_the_next_turn():
    async with tenure.open(reader) as runtime:
        session = runtime.session("s")
        await session.send("doubt")
        doubt = await question(session)
        await session.send("read", input_id="m", policy="interrupt")
        [asked] = [each for each in await questions(session, 2) if each.kind == "approval"]
        await session.resolve(doubt.id, "done")
    async with tenure.open(reader) as runtime:
        session = runtime.session("s")
        await session.approve(asked.id)
        assert await output(session, "m") == [["doubt", "unknown"]]
        await session.send("read", input_id="next")
        await session.approve((await question(session)).id)
        assert (await output(session, "next"))[0] == ["doubt", "done"]


@pytest.mark.parametrize("harm", ["missing", "garbled", "outage"])
async def test_a_blob_that_cannot_be_read_pauses_the_turn_and_frees_its_slot(harm, monkeypatch):
    def down(*arguments):
        raise DependencyUnavailable("The blobs are down.")

    monkeypatch.setattr(history, "_RETRY_SECONDS", 0)
    async with tenure.open(reader, max_active=1) as runtime:
        session = runtime.session("s")
        await output_of(session, LARGE)
        shutil.copytree(".tenure/blobs", "saved")
        [blob] = Path(".tenure/blobs").glob("*/*")
        with pytest.MonkeyPatch.context() as patch:
            if harm == "outage":
                patch.setattr("tenure.adapters.files.FileBlobs.get", down)
            else:
                blob.unlink() if harm == "missing" else blob.write_text("garbled")
            await session.send("read", input_id="m")
            await reaches(session, "PAUSED")
            assert "blob" in (await session.snapshot()).waiting_for
            shown = await command("show", "s")
            assert "$ tenure resume s" in shown and "The timeline is incomplete." in shown
            await output_of(runtime.session("other"))
        shutil.copytree("saved", ".tenure/blobs", dirs_exist_ok=True)
        await session.resume()
        await session.approve((await question(session)).id)
        assert await output(session, "m") == [[LARGE[:10]]]
