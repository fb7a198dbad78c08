"""The commands of a deploy: check, sessions, show, fail and retry."""

import asyncio
import json
from functools import partial
from pathlib import Path

import pytest

import tenure
from tenure import testing
from tests.cli import commands
from tests.deploys import shop
from tests.deploys.shop import BEFORE_THE_QUESTION, V1, edited, held, ledger, running
from tests.support.sessions import outcome_of, output_of
from tests.support.waiting import eventually

RENAMED = edited('effect("mail"', 'effect("notify"')


async def command(*arguments, status=0):
    return await asyncio.to_thread(commands.command, *arguments, status=status)


def files():
    return {path: path.read_bytes() for path in Path(".tenure").rglob("*") if path.is_file()}


async def test_check_lists_the_misfits_of_a_home_or_an_export_and_writes_nothing():
    await shop.left_waiting(app_version="one")
    await command("export", "turns.jsonl")
    before = files()
    assert "Unfinished turns: 1. Fit: 1." in await command("check", shop.write(V1))
    for source in [], ["--export", "turns.jsonl", "--home", "nowhere"]:
        listing = await command("check", shop.write(RENAMED), *source, status=1)
        assert "Session 's', turn 1, begun by one: " in listing
        assert "effect 'notify'" in listing
    [turn] = json.loads(await command("check", "shop.py:agent", "--json", status=1))
    assert (turn["session_id"], turn["verdict"]) == ("s", "misfit")
    assert (files(), ledger()) == (before, BEFORE_THE_QUESTION)
    assert not Path("nowhere").exists()


async def test_check_works_beside_a_live_host_on_turns_at_any_point(postgres_url):
    ran, release = [], asyncio.Event()

    async def slow():
        ran.append(1)
        await release.wait()

    async def agent(turn):
        seen = [past.output for past in await turn.history()]
        await turn.effect("first", str, seen)
        if turn.text in ("step", "effect"):
            await getattr(turn, turn.text)("slow", slow)
        elif turn.text == "child":
            await turn.child("a", "ask")
        elif turn.text == "ask":
            await asyncio.wait_for(turn.approve("ok?"), 1000)
        return turn.text

    async def all_are_there(tenant):
        """The step and the effect are running, and both questions are open."""
        return len(ran) == len(await tenant.pending()) == 2

    for settings in {}, {"store": postgres_url}:
        ran.clear()
        release.clear()
        async with tenure.open({"a": agent}, **settings) as runtime:
            tenant = runtime.tenant("acme")
            for text in "step", "effect", "child", "ask":
                await output_of(tenant.session(text), "earlier")
                await tenant.session(text).send(text)
            await eventually(partial(all_are_there, tenant))
            await tenant.session("ask").pause()
            turns = await testing.check({"a": agent}, strict=True, **settings)
            assert [each.tenant for each in turns] == ["acme"] * 5
            assert len(ran) == 2
            with pytest.raises(AssertionError, match="set renamed_agents=a=NEW"):
                await testing.check({"b": agent}, **settings)
            release.set()


async def test_an_operator_sees_the_versions_and_fails_a_held_turn():
    asked = await shop.left_waiting(app_version="one")
    async with running(RENAMED, app_version="two") as session:
        await session.approve(asked.id)
        await held(session)
    shown, listed = await command("show", "s"), await command("sessions")
    for text in "version one", "effect 'notify'", "$ tenure fail s", "version two does not fit":
        assert text in shown
    assert "Unfinished turns by version: one (1)" in shown
    assert "Unfinished turns by version: one (1)" in listed
    assert {"HELD", "one"} <= {*listed.splitlines()[1].split()}
    assert json.loads(await command("verify", "--json"))["problems"] == []
    await command("fail", "s")
    [info] = json.loads(await command("sessions", "--json"))
    assert (info["state"], info["app_version"]) == ("FAILED", None)


async def test_retry_takes_all_failed_sessions_at_once():
    broken = {"a1", "a2", "a3", "b1"}

    def agent(turn):
        assert turn.session_id not in broken

    async with tenure.open(agent, listen="127.0.0.1:0") as runtime:
        for id in *broken, "a4":
            await outcome_of(runtime.session(id))
        broken &= {"a3"}
        said = await command("retry", "--failed", "--prefix", "a", "--wait", status=1)
        assert "Retried 3 of 3 failed sessions, and 2 succeeded." in said
        assert "Session 'a3': AssertionError" in said
        assert [each.id for each in await runtime.sessions(state="FAILED")] == ["a3", "b1"]
        await command("retry", status=2)
    assert "Retried 2 of 2 failed sessions." in await command("retry", "--failed")
