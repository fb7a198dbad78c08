"""The operator's commands on a stopped home."""

import asyncio
import logging
from pathlib import Path

import pytest

import tenure
from tests.cli.app import agent
from tests.cli.commands import command, parsed, reported
from tests.support.waiting import eventually

HOSTILE = "[bold]x[/bold] \x1b[2J\x07"


def leave(agents=agent, **inputs):
    """Leaves a home whose sessions have each gone as far with their inputs as they can."""

    async def settled(session):
        snapshot = await session.snapshot()
        return snapshot.state == "WAITING_APPROVAL" or not (snapshot.running or snapshot.queue)

    async def host():
        async with tenure.open(agents) as runtime:
            for id, contents in inputs.items():
                session = runtime.session(id)
                for number, content in enumerate(contents):
                    await session.send(content, input_id=f"m{number}")
                await eventually(lambda session=session: settled(session))

    asyncio.run(host())


def result(session):
    async def host():
        async with tenure.open(agent) as runtime:
            return await runtime.session(session).result("m0")

    return asyncio.run(host())


def listed(*flags):
    return [session["id"] for session in reported("sessions", *flags)]


def test_sessions_filter_by_state_agent_and_prefix():
    leave(a=["hi"], ab=["ask 1"], abc=["fail"], b=["hi"])
    leave({"other": agent}, c=["hi"])
    assert listed() == ["a", "ab", "abc", "b", "c"]
    assert listed("--state", "waiting_approval") == ["ab"]
    assert listed("--agent", "other", "--limit", "1") == ["c"]
    assert listed("--prefix", "ab") == ["ab", "abc"]
    assert listed("--prefix", "a", "--after", "a", "--state", "FAILED") == ["abc"]
    assert "No session matches." in command("sessions", "--prefix", "z")


def test_a_page_of_sessions_says_how_to_get_the_next():
    leave(a=["hi"], b=["hi"], c=["hi"])
    assert "--after=b" in command("sessions", "--limit", "2")
    heading, only = command("sessions", "--limit", "2", "--after=b").splitlines()
    assert (heading.split()[0], only.split()[:2]) == ("SESSION", ["c", "IDLE"])


def test_show_gives_the_wait_the_commands_that_end_it_the_queue_and_the_traceback():
    leave(s=["fail 1", "doubt 2", "later"])
    (question,) = reported("pending")
    shown = command("show", "s", "--home", ".tenure")
    assert shown.splitlines()[1].startswith("Waiting for: A person to say whether effect 'pay'")
    for expected in (
        f"tenure resolve {question['id']} done --home .tenure",
        question["action_id"],
        'm2  "later"',
        "turn 1 failed: ValueError: no such order 1",
        'raise ValueError(f"no such order {rest}")',
        "effect 'pay' is uncertain: It raised Uncertain: the bank hung up.",
    ):
        assert expected in shown
    assert len(reported("show", "s", "--events", "3")["events"]) == 3


def test_tail_prints_every_event_or_the_later_ones():
    leave(s=["hi"])
    events = parsed(command("tail", "s", "--json"))
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
    assert parsed(command("tail", "s", "--json", "--after", "2")) == events[2:]
    assert parsed(command("tail", "s", "--json", "-n", "2")) == events[-2:]
    assert 'turn 1 succeeded: "1: hi"' in command("tail", "s")


def test_users_text_reaches_the_terminal_as_text():
    leave(**{HOSTILE: [f"fail {HOSTILE}", f"ask {HOSTILE}", HOSTILE]})
    for arguments in (["sessions"], ["pending"], ["show", HOSTILE], ["tail", HOSTILE]):
        printed = command(*arguments)
        assert "[bold]x[/bold]" in printed and "[2J" in printed
        assert "\x1b" not in printed and "\x07" not in printed


@pytest.mark.parametrize(
    ("content", "answer", "output"),
    [
        ("ask 7", "approve ID", "refunded 7"),
        ("ask 7", "approve s ID --arguments 8", "refunded 8"),
        ("ask 7", "deny ID --reason dear", "refused: dear"),
        ("doubt 7", 'resolve ID done --result "R-9"', "paid R-9"),
        ("doubt 7", "resolve s ID fail", None),
    ],
)
def test_an_answer_runs_nothing_and_holds_at_the_next_start(content, answer, output):
    leave(s=[content])
    (question,) = reported("pending")
    assert reported(*answer.replace("ID", question["id"]).split())["session_id"] == "s"
    assert reported("pending") == []
    assert reported("show", "s")["running"] == ["m0"]
    assert result("s").output == output


def test_resolving_with_retry_runs_the_effect_once_more():
    leave(s=["doubt 7"])
    command("resolve", reported("pending", "s")[0]["id"], "retry")
    leave(s=[])
    assert Path("ledger").read_text() == "7\n7\n"


def test_a_reason_is_on_record_and_a_second_answer_is_told_whose_counted():
    leave(s=["doubt 7"])
    id = reported("pending")[0]["id"]
    first = reported("resolve", id, "retry", "--reason", "No trace.")
    assert first["counted"]
    assert f"already resolved as retry by {first['by']}" in command("resolve", "s", id, "retry")
    assert f"by {first['by']}" in command("resolve", "s", id, "fail", status=1)
    assert f"by {first['by']} (No trace.)" in command("show", "s")


def test_a_wrong_answer_says_why_and_changes_nothing():
    leave(s=["doubt 7"])
    (question,) = before = reported("pending")
    id = question["id"]
    assert "NOT_FOUND" in command("approve", "nothing", status=1)
    assert "Use resolve" in command("approve", id, status=1)
    assert "returns a JSON string" in command("resolve", id, "done", status=1)
    assert "needs its quotes" in command("resolve", id, "done", "--result", "R-1", status=2)
    assert reported("pending") == before


async def test_a_kill_is_logged_even_if_its_caller_leaves_at_once(caplog):
    caplog.set_level(logging.INFO, "tenure")
    async with tenure.open(agent) as runtime:
        killing = asyncio.create_task(runtime.kill("/timers"))
        await asyncio.sleep(0)
        killing.cancel()
        await eventually(lambda: "actor.killed" in caplog.text)


def test_a_missing_home_session_or_host_is_named():
    assert "no home" in command("sessions", status=1)
    assert not Path(".tenure").exists()
    leave(s=["hi"])
    assert "no session 'other'" in command("show", "other", status=1)
    assert "no session 'other'" in command("tail", "other", status=1)
    assert "No host is listening" in command("kill", "/journal", status=1)
    assert "no actors to show" in command("tree")
    assert "setting listen" in command("limits")
