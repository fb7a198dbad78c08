"""Schedules on a clock that jumps: missed ticks, busy sessions, clock changes and limits."""

import asyncio
from contextlib import suppress
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

import tenure
from tenure.actors.outbox import OutboxSender
from tenure.api.local import LocalService
from tenure.testing import throwaway
from tenure.values import cron
from tests.support.sessions import logged, output, output_of, payloads, question
from tests.support.waiting import eventually

HOUR = 3600
NEW_YORK = ZoneInfo("America/New_York")


async def agent(turn):
    if turn.text == "ask":
        await turn.approve("go on")
    if turn.text == "fail once" and turn.number == 1:
        raise ValueError("Not this time.")
    return turn.text


@pytest.fixture
async def runtime():
    async with throwaway(agent) as runtime:
        yield runtime


async def caught_up(runtime):
    """Waits until the one schedule has nothing due, and its session nothing to do."""

    async def listed():
        (schedule,) = await runtime.schedules()
        snapshot = await runtime.session(schedule.session_id).snapshot()
        if schedule.next_at > runtime.now() and not (snapshot.running or snapshot.queue):
            return await runtime.schedules()
        return None

    return (await eventually(listed))[0]


async def times_run(runtime):
    ticks = await payloads(runtime.session("s"), "schedule.ticked")
    return [tick["at"] for tick in ticks if "input_id" in tick]


@pytest.mark.parametrize(
    ("missed", "hours", "outcome"),
    [("latest", [39], "succeeded"), ("all", range(40), "succeeded"), ("skip", [], "missed")],
)
async def test_missed_says_which_ticks_are_made_up_for(runtime, missed, hours, outcome):
    first = (await runtime.schedule("n", "x", session="s", every=HOUR, missed=missed)).next_at
    await runtime.advance(40.5 * HOUR)
    await runtime.crash()
    listed = await caught_up(runtime)
    assert [round((at - first) / HOUR, 3) for at in await times_run(runtime)] == list(hours)
    assert (listed.last_outcome, round((listed.next_at - first) / HOUR, 3)) == (outcome, 40)

    await runtime.advance(HOUR / 2)
    assert (await caught_up(runtime)).last_outcome == "succeeded"
    assert (await runtime.session("s").snapshot()).turns == len(hours) + 1


async def test_years_of_missed_minutes_end_in_the_latest(runtime):
    await runtime.schedule("n", "x", session="s", cron="* * * 1 *", tz="Asia/Kolkata")
    july = datetime(datetime.now().year + 9, 7, 1, tzinfo=ZoneInfo("Asia/Kolkata"))
    await runtime.advance(july.timestamp() - runtime.now())
    latest = july.replace(month=1, day=31, hour=23, minute=59)
    assert (await caught_up(runtime)).last_at == latest.timestamp()


@pytest.mark.parametrize(("missed", "turns"), [("latest", 2), ("all", 5), ("skip", 1)])
async def test_a_paused_session_holds_one_tick_and_misses_the_rest(runtime, missed, turns):
    session = runtime.session("s")
    await runtime.schedule("n", "x", session="s", every=HOUR, missed=missed)
    await session.pause()
    await runtime.advance(HOUR)
    await logged(session, "schedule.ticked")
    await runtime.advance(4 * HOUR)
    await runtime.restart()
    assert len((await session.snapshot()).queue) == 1
    await session.resume()
    await caught_up(runtime)
    assert (await session.snapshot()).turns == turns


@pytest.mark.parametrize(
    ("policy", "outcome"), [("reject", "rejected"), ("interrupt", "succeeded")]
)
async def test_a_tick_that_finds_its_session_busy_follows_its_policy(runtime, policy, outcome):
    await runtime.session("s").send("ask")
    await question(runtime.session("s"))
    await runtime.schedule("n", "x", session="s", every=HOUR, policy=policy)
    await runtime.advance(HOUR)

    async def last_outcome():
        return (await runtime.schedules())[0].last_outcome

    assert await eventually(last_outcome) == outcome


async def test_the_last_outcome_follows_a_retry_and_no_other_input(runtime):
    session = runtime.session("s")
    await runtime.schedule("n", "fail once", session="s", every=HOUR)
    await runtime.advance(HOUR)
    assert (await caught_up(runtime)).last_outcome == "failed"
    await session.result((await session.retry()).input_id)
    await session.send("ask", input_id="other")
    await session.interrupt()
    await session.result("other")
    assert (await caught_up(runtime)).last_outcome == "succeeded"


async def test_two_hosts_set_it_at_their_start_and_one_goes_on_with_each_tick(postgres_url):
    async def start_up(runtime):
        await runtime.schedule("n", "x", session="s", every=0.1, missed="all")

    async with tenure.open(agent, home="a", store=postgres_url) as staying:
        session = staying.session("s")
        async with tenure.open(agent, home="b", store=postgres_url) as leaving:
            await start_up(leaving)
            await start_up(staying)
            await logged(session, "turn.ended", times=3)
        await logged(session, "turn.ended", times=(await session.snapshot()).turns + 3)
        await staying.unschedule("n")
        (first,) = await payloads(session, "schedule.set")
        times = await times_run(staying)
    assert [round((at - first["next_at"]) * 10) for at in times] == list(range(len(times)))


@pytest.mark.parametrize("crash", [False, True])
async def test_a_schedule_that_moves_keeps_its_next_tick_and_outlives_a_crash(
    runtime, monkeypatch, crash
):
    async def cut_off(service, session_id, command, request=None):
        if request:
            raise ConnectionError
        return await send(service, session_id, command)

    first, send = await runtime.schedule("n", "old", session="a", every=HOUR), LocalService.command
    await runtime.advance(HOUR / 2)
    with monkeypatch.context() as patch, suppress(ConnectionError):
        if crash:  # The host dies after the old session's commit, and before any delivery.
            patch.setattr(LocalService, "command", cut_off)
            patch.setattr(OutboxSender, "deliver", lambda *_: None)
        await runtime.schedule("n", "new", session="s", every=HOUR)
    await runtime.crash()
    await logged(runtime.session("a"), "session.letter.delivered")
    await runtime.advance(HOUR / 2)
    listed = await caught_up(runtime)
    assert (listed.session_id, listed.last_at) == ("s", first.next_at)
    assert await output(runtime.session("s"), listed.last_input_id) == "new"
    assert len(await payloads(runtime.session("s"), "schedule.set")) == 1


async def test_a_fork_has_none_of_its_sources_schedules(runtime):
    await runtime.schedule("n", "x", session="s", every=HOUR)
    await output_of(runtime.session("s"))
    await runtime.session("s").fork("copy")
    assert [each.session_id for each in await runtime.schedules()] == ["s"]


@pytest.mark.parametrize(
    ("expression", "start", "expected"),
    [
        # In spring there is no 02:30. The job runs once, as soon as the clock has jumped.
        ("30 2 * * *", "03-10T12", ["03-11 03:00 EDT", "03-12 02:30 EDT"]),
        ("0,30 2 * * *", "03-10T12", ["03-11 03:00 EDT", "03-12 02:00 EDT"]),
        ("30 * * * *", "03-11T01", ["03-11 01:30 EST", "03-11 03:30 EDT"]),
        # In autumn there are two 01:30s. A daily job runs at the first, and an hourly one at both.
        ("30 1 * * *", "11-03T12", ["11-04 01:30 EDT", "11-05 01:30 EST"]),
        ("30 * * * *", "11-04T01", ["11-04 01:30 EDT", "11-04 01:30 EST", "11-04 02:30 EST"]),
    ],
)
async def test_both_clock_changes(runtime, expression, start, expected):
    begin = datetime.fromisoformat(f"2040-{start}").replace(tzinfo=NEW_YORK)
    await runtime.advance(begin.timestamp() - runtime.now())
    listed = await runtime.schedule("n", "x", session="s", cron=expression, tz=NEW_YORK.key)
    for _ in expected:
        await runtime.advance(listed.next_at - runtime.now())
        listed = await caught_up(runtime)
    ran = [datetime.fromtimestamp(at, NEW_YORK) for at in await times_run(runtime)]
    assert [f"{at:%m-%d %H:%M %Z}" for at in ran] == expected


def test_the_second_pass_of_a_repeated_hour_does_not_go_back_to_the_first():
    second_pass = datetime(2040, 11, 4, 1, 10, fold=1, tzinfo=NEW_YORK).timestamp()
    next_day = datetime(2040, 11, 5, 1, 30, tzinfo=NEW_YORK).timestamp()
    assert cron.next_time("30 1 * * *", NEW_YORK.key, second_pass) == next_day


async def test_bad_settings_are_refused_and_leave_the_schedule_as_it_was(runtime):
    good = await runtime.schedule("n", "x", session="s", cron=" @Daily ")
    crons = "", "* * * *", "0 0 9 * * *", "0 0 30 2 *", "*/0 * * * *", "0 0 */31 2 1#2", "é * * * *"
    for bad in [
        *({"cron": each} for each in (*crons, "0 0 * * 1#2/2", "0 0 * * 5L-1", "@reboot", 5)),
        *({"every": each} for each in (0, 0.01, -1, "60", True, float("nan"), 1e12)),
        *({"every": 1, "tz": each} for each in ("", "Europe", "../x", "a\0", "localtime", None)),
        {},
        {"cron": "* * * * *", "every": 60},
        {"every": 1, "missed": "first"},
        {"every": 1, "policy": "steer"},
        {"every": 1, "session": runtime.session("s")},
        {"every": 1, "content": "x" * 70_000},
        {"every": 1, "content": object()},
    ]:
        with pytest.raises(tenure.InvalidArgument):
            await runtime.schedule(**{"name": "n", "content": "y", "session": "s"} | bad)
    assert await runtime.schedules() == [good]


async def test_a_session_takes_256_schedules_and_all_are_listed(runtime):
    names = [f"{number:03}" for number in range(256)]
    await asyncio.gather(*(runtime.schedule(name, "x", session="s", every=HOUR) for name in names))
    with pytest.raises(tenure.Conflict, match="256 schedules"):
        await runtime.schedule("one more", "x", session="s", every=HOUR)
    await runtime.schedule("000", "y", session="s", every=HOUR)
    assert [each.name for each in await runtime.schedules()] == names
