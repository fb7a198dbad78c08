"""Schedules through the commands, and through backups, moves, pruning and repair."""

import asyncio

import tenure
from tests.maintenance.clerk import clerk, command, reported, stored_bytes
from tests.support.sessions import logged, output_of, question

YEARLY = "0 9 29 2 *"


async def test_the_commands_work_on_a_stopped_home_and_take_no_tick(store):
    async with tenure.open(clerk) as runtime:
        await runtime.session("s").create()
    await command("schedule", "set", "quick", "say", "--session", "s", "--every", 0.1)
    options = "--session", "s", "--cron", YEARLY, "--tz", "Asia/Tokyo", "--missed", "Skip", "--data"
    made = await reported("schedule", "set", "rare", '{"a": 1}', *options)
    assert (made["content"], made["missed"]) == ({"a": 1}, "skip")
    await asyncio.sleep(0.1)
    await command("schedule", "remove", "quick")
    await command("schedule", "remove", "quick", status=1)
    assert await reported("schedule", "list") == [made]
    assert "-02-29 09:00:00 JST" in await command("schedule", "list")
    assert "schedule.ticked" not in stored_bytes()


async def test_schedules_outlast_pruning_rebuilding_and_a_move_and_go_with_a_deletion(
    store, monkeypatch
):
    async with tenure.open(clerk) as runtime:
        for name in "kept", "gone":
            await runtime.schedule(name, "say a private word", session="s", cron=YEARLY)
            await runtime.unschedule(name)
        await output_of(runtime.session("s"), "say")
        kept = await runtime.schedule("kept", "say a private word", session="s", cron=YEARLY)
    await command("prune", "--older-than", "0s")
    assert "session.snapshot" in stored_bytes()
    for repair in "verify", "rebuild":
        await command(repair)
        assert await reported("schedule", "list") == [vars(kept)]
    await command("export", "out.jsonl")
    await command("delete", "s")
    assert "private word" not in stored_bytes()

    monkeypatch.delenv("TENURE_STORE", raising=False)
    await command("import", "out.jsonl", "--home", "new")
    assert await reported("schedule", "list", "--home", "new") == [vars(kept)]


async def test_a_restored_backup_asks_before_it_repeats_a_tick_that_may_have_run(
    world, monkeypatch
):
    monkeypatch.setattr("tenure.kernel.rules.schedules._ON_TIME", 0)

    async def pay(turn):
        await turn.effect("pay", world.write, "paid")

    async with tenure.open(pay) as runtime:
        await runtime.session("s").create()
    await command("schedule", "set", "n", "x", "--session", "s", "--every", 0.2)
    await command("backup", "copy")
    async with tenure.open(pay) as runtime:
        await logged(runtime.session("s"), "turn.ended")
    paid = world.lines()

    async with tenure.open(pay, home="copy") as runtime:
        unsure = await question(runtime.session("s"))
        assert (unsure.kind, world.lines()) == ("confirmation", paid)
        await runtime.session("s").resolve(unsure.id, "done")
        await logged(runtime.session("s"), "turn.ended", times=2)
    assert len(world.lines()) > len(paid)
