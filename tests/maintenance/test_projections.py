import asyncio
from pathlib import Path

import pytest

import tenure
from tenure.host.settings import load_settings
from tenure.host.storage import projections
from tests.maintenance.clerk import LARGE, clerk, command, reported
from tests.support.sessions import log, output_of
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("store")

HANDLER = """
from pathlib import Path
from tests.support.world import World

def handle(tenant, event):
    if event.payload.get("content") == "poison" and not Path("mended").exists():
        World(".").count("tries")
        raise ValueError("no\\0 good")
    World(".").write([event.session_id, event.seq])
"""


@pytest.fixture
def project(monkeypatch):
    monkeypatch.setattr("tenure.journal.maintenance.projections.RETRY_PAUSES", (0, 0))
    Path("handler.py").write_text(HANDLER)
    return lambda: command("projection", "run", "books", "handler.py:handle", "--once")


async def test_a_projection_follows_every_session_in_order():
    seen = []

    async def handle(tenant, event):
        seen.append((tenant, event))

    async with tenure.open(clerk) as runtime:
        sessions = [runtime.session(id) for id in "ab"]
        await output_of(sessions[0], LARGE)
        following = asyncio.create_task(tenure.project("live", handle))
        for session in sessions * 3:
            await output_of(session, "say")
        logs = [("default", event) for session in sessions for event in await log(session)]
        await eventually(lambda: len(seen) >= len(logs))
        following.cancel()
        await asyncio.wait([following])
    assert sorted(seen, key=lambda each: each[1].session_id) == logs


async def test_it_goes_on_from_its_offset_and_starts_over_on_a_session_made_anew(project, world):
    async with tenure.open(clerk) as runtime:
        session = runtime.session("s")
        await output_of(session, "say")
        await project()
        await output_of(session, "say")
        first = [["s", event.seq] for event in await log(session)]
        assert (await reported("projection", "list"))[0]["behind"] == len(first) - len(
            world.lines()
        )
        await project()
        await session.delete()
        await output_of(session, "say")
        await project()
        assert world.lines() == first + [["s", event.seq] for event in await log(session)]


async def test_an_event_that_keeps_failing_is_a_dead_letter_until_it_is_replayed(project, world):
    async with tenure.open(clerk) as runtime:
        await output_of(runtime.session("s"), "poison")
        events = len(await log(runtime.session("s")))
    await project()
    [letter] = await reported("projection", "dead-letters", "books")
    assert (letter["session"], letter["error"]) == ("s", "ValueError: no\0 good")
    assert (len(world.lines("tries")), len(world.lines())) == (3, events - 1)
    assert (await reported("prune", "--older-than", "0"))["events"] == 0
    await command("projection", "replay", "books", "handler.py:handle", status=1)
    Path("mended").touch()
    await command("projection", "replay", "books", "handler.py:handle")
    assert world.lines()[-1] == ["s", letter["seq"]]
    assert await reported("projection", "dead-letters", "books") == []
    assert (await reported("prune", "--older-than", "0"))["events"] == events


async def test_pruning_waits_for_a_projection_until_that_is_forgotten(project):
    async with tenure.open(clerk) as runtime:
        await project()
        await output_of(runtime.session("s"), "say")
    assert (await reported("prune", "--older-than", "0"))["sessions"] == 0
    assert "books" in await command("projection", "forget", "typo", status=1)
    await command("projection", "forget", "books")
    assert (await reported("prune", "--older-than", "0"))["sessions"] == 1


async def test_a_session_that_is_made_anew_during_a_round_is_read_from_its_start(monkeypatch):
    monkeypatch.setattr("tenure.journal.maintenance.projections.PAGE", 2)
    seen = []

    async def handle(tenant, event):
        if not seen:
            await session.delete()
            await output_of(session, "say new")
        seen.append(event)

    async with tenure.open(clerk) as runtime:
        session = runtime.session("s")
        await output_of(session, "say old")
        async with projections.projector(load_settings({}), "books", handle) as projector:
            await projector.catch_up()
            await projector.catch_up()
        assert seen[2:] == await log(session)
