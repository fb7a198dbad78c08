"""Stored sessions go on when agents are added or renamed, and the host says when they cannot."""

import asyncio
import json
import threading

import pytest

import tenure
from tenure.adapters.sqlite.store import SqliteStore
from tenure.host import host
from tests.cli.commands import command, reported, run
from tests.support.sessions import outcome_of, output, output_of, question
from tests.support.waiting import eventually


async def support(turn):
    return "support" if turn.text != "ask" or await turn.approve("refund") else "denied"


async def billing(turn):
    return "billing"


async def store_sessions(agents):
    async with tenure.open(agents) as runtime:
        await output_of(runtime.session("idle"))
        await runtime.session("waiting").send("ask", input_id="m")
        return await question(runtime.session("waiting"))


def warnings(caplog, event):
    ours = (each for each in caplog.records if (each.name, each.levelname) == ("tenure", "WARNING"))
    lines = (json.loads(each.getMessage()) for each in ours)
    return [line for line in lines if line["event"] == event]


@pytest.mark.parametrize(
    ("before", "after", "renamed"),
    [
        (support, {"desk": support, "billing": billing}, None),
        (support, {"billing": billing, "default": support}, None),
        (support, {"billing": billing, "desk": support}, "default=desk"),
        ({"help": support}, {"billing": billing, "desk": support}, "help=desk, other=billing"),
        ({"help": support}, support, ["help=default"]),
    ],
)
async def test_stored_sessions_go_on_under_the_agents_new_name(before, after, renamed, caplog):
    asked = await store_sessions(before)
    name = "desk" if after is not support and "desk" in after else "default"
    async with tenure.open(after, renamed_agents=renamed) as runtime:
        assert await output_of(runtime.session("idle")) == "support"
        assert await output_of(runtime.session("idle", agent=name)) == "support"
        await runtime.session("waiting").approve(asked.id)
        assert await output(runtime.session("waiting"), "m") == "support"
        assert (await runtime.session("idle", agent="billing").send("")).code == "CONFLICT"
        assert (await runtime.diagnostics())["store"]["missing_agents"] == {}
    assert warnings(caplog, "agent.missing") == []


async def test_a_new_session_that_asks_for_an_old_name_is_stored_under_the_new_one():
    async with tenure.open({"desk": support}, renamed_agents="help=desk") as runtime:
        session = runtime.session(agent="help")
        assert [await output_of(session), await output_of(session)] == ["support"] * 2
        assert (await session.snapshot()).agent == "desk"


async def test_a_pipe_goes_on_with_a_session_of_a_renamed_agent():
    async with tenure.open({"help": support}) as runtime:
        await output_of(runtime.session("s"))
    done = await asyncio.to_thread(run, "hello\n", "--session", "s", renamed_agents="help=default")
    assert done.returncode == 0, done.stderr


async def test_a_host_with_the_real_name_comes_before_one_that_stands_in(postgres_url):
    async with (
        tenure.open(support, store=postgres_url) as real,
        tenure.open({"billing": billing}, store=postgres_url) as other,
    ):
        await output_of(real.session("old"))
        assert await output_of(other.session("old")) == "support"
        assert await output_of(other.session("new", agent="default")) == "support"
        assert (await other.diagnostics())["store"]["missing_agents"] == {}


async def test_the_start_and_the_doctor_name_the_agents_that_no_host_has(caplog, monkeypatch):
    await store_sessions({"help": support})
    assert (await asyncio.to_thread(reported, "doctor"))["store"]["missing_agents"] == {}
    async with tenure.open({"desk": support}):
        [warning] = await eventually(lambda: warnings(caplog, "agent.missing"))
    assert (warning["agent"], warning["sessions"]) == ("help", 2)
    said = await asyncio.to_thread(command, "doctor", "--smoke")
    assert "No host has agent 'help' (sessions: 2)" in said and "renamed_agents=help=NEW" in said
    monkeypatch.setenv("TENURE_RENAMED_AGENTS", "help=desk")
    assert "No host has" not in await asyncio.to_thread(command, "doctor")


async def test_a_large_store_is_looked_through_after_the_start(caplog, monkeypatch):
    await store_sessions({"help": support})
    started, deleted = threading.Event(), SqliteStore.deleted
    monkeypatch.setattr(host, "_LARGE_STORE", 2)
    monkeypatch.setattr(host, "_SCANS_SECONDS", 3600)
    monkeypatch.setattr(SqliteStore, "deleted", lambda *args: started.wait() and deleted(*args))
    async with tenure.open({"desk": support}) as runtime:
        assert await output_of(runtime.session("new")) == "support"
        started.set()
        [warning] = await eventually(lambda: warnings(caplog, "agent.missing"))
    assert (warning["agent"], warning["sessions"]) == ("help", 2)


@pytest.mark.parametrize("renamed", ["help", "help=", "a = b", "a=b a=c", "a=b b=c", "a=a"])
async def test_a_rename_that_is_not_clear_stops_the_start(renamed):
    with pytest.raises(tenure.CannotStart, match="renamed_agents"):
        async with tenure.open(support, renamed_agents=renamed):
            pass


async def test_a_failed_turn_logs_a_warning_without_the_users_text(caplog):
    async def failing(turn):
        if turn.text != "fine":
            raise LookupError(turn.text)

    async with tenure.open(failing) as runtime:
        await output_of(runtime.session("s"), "fine")
        await outcome_of(runtime.session("s"), "my diagnosis")
    [warning] = warnings(caplog, "turn.failed")
    assert warning.items() >= {"session": "s", "turn": 2, "error": "LookupError"}.items()
    assert "diagnosis" not in caplog.text


@pytest.mark.parametrize("by_function", [False, True])
async def test_a_sub_agent_that_was_called_by_its_old_name_is_not_started_again(by_function):
    paid = []

    async def payer(turn):
        await turn.effect("pay", paid.append, turn.text)

    def boss(name):
        async def agent(turn):
            await turn.child(payer if by_function else name, "500")
            return bool(await turn.approve("tell"))

        return agent

    async with tenure.open({"boss": boss("old"), "old": payer}) as runtime:
        await runtime.session("s").send("", input_id="m")
        asked = await question(runtime.session("s"))
    agents = {"boss": boss("new"), "new": payer}
    async with tenure.open(agents, renamed_agents="old=new") as runtime:
        await runtime.session("s").approve(asked.id)
        assert await output(runtime.session("s"), "m") is True
    assert paid == ["500"]
