"""`tenure verify` and `tenure rebuild`, on a home that is damaged by hand."""

import json
import shutil
from contextlib import closing

import apsw
import pytest
from click.testing import CliRunner

import tenure
from tenure.cli.main import tenure as command
from tests.support.fixtures import world as world
from tests.support.sessions import output, output_of, question

DERIVED = ["sessions", "records"]


@pytest.fixture
def run(home):
    def run(*arguments):
        done = CliRunner().invoke(command, [*arguments, f"--home={home}"], catch_exceptions=False)
        return done.exit_code, json.loads(done.stdout) if "--json" in arguments else done.output

    return run


@pytest.fixture
def sql(home):
    def sql(statement):
        with closing(apsw.Connection(str(home / "tenure.db"))) as database:
            return database.execute(statement).fetchall()

    return sql


@pytest.fixture
async def reopen(home, world):
    """Session `a` has had three turns, and `b` waits for an approval with an input behind it."""

    async def agent(turn):
        if turn.text == "ask":
            await turn.approve("go on", timeout=3600)
        await turn.effect("pay", world.write, turn.text)
        turn.state["texts"] = [*turn.state.get("texts", []), turn.text]
        return turn.state["texts"]

    async with tenure.open(agent, home=home) as runtime:
        for text in ("one", "two", "three"):
            await output_of(runtime.session("a"), text, input_id=text)
        for text in ("ask", "later"):
            await runtime.session("b").send(text, input_id=text)
        await question(runtime.session("b"))
    return lambda: tenure.open(agent, home=home)


def damage(sql, type, nth):
    [seq] = sql(f"SELECT seq FROM events WHERE session = 'a' AND type = '{type}' ORDER BY 1")[nth]
    sql(f"UPDATE events SET body = x'00' WHERE session = 'a' AND seq = {seq}")
    return seq


async def test_a_sound_home_passes_also_while_its_host_runs_but_is_not_rebuilt_then(reopen, run):
    async with reopen():
        assert run("verify") == (0, "Sessions checked: 2. Problems: 0.\n")
        for writes in (["rebuild"], ["verify", "--repair"]):
            status, told = run(*writes)
            assert status == 1 and "in use" in told


@pytest.mark.parametrize("mend", [["rebuild"], ["verify", "--repair"]])
@pytest.mark.parametrize(
    "harm",
    [
        "DELETE FROM sessions; DELETE FROM records; DELETE FROM checkpoints",
        "UPDATE sessions SET wake_at = NULL",
        "UPDATE sessions SET metadata = x'7b'",
        "UPDATE records SET open = 0",
        "UPDATE records SET body = x'ff' WHERE id = 'two'",
        "INSERT INTO records VALUES ('default', 'a', 'inputs', 'ghost', x'7b7d', 0)",
        "UPDATE checkpoints SET body = x'00'",
    ],
)
async def test_what_is_derived_comes_back_with_every_field(reopen, run, sql, harm, mend):
    before = [sql(f"SELECT * FROM {table}") for table in DERIVED]
    sql(harm)
    status, found = run("verify", "--json")
    assert status == 1 and {problem["part"] for problem in found["problems"]} == {"derived"}
    assert run(*mend)[0] == run("verify")[0] == 0
    assert [sql(f"SELECT * FROM {table}") for table in DERIVED] == before
    async with reopen() as runtime:
        session = runtime.session("b")
        await session.approve((await runtime.pending())[0].id)
        assert await output(session, "later") == ["ask", "later"]


async def test_repair_releases_a_held_session_and_repeats_no_effect(reopen, run, sql, world):
    sql("DELETE FROM checkpoints")
    seq, events = damage(sql, "item.started", 1), sql("SELECT count(*) FROM events")
    async with reopen() as runtime:
        with pytest.raises(tenure.InternalError, match="verify --repair"):
            await runtime.session("a").send("four")
    status, told = run("verify")
    assert status == 1 and f"default/a: Event {seq} of" in told and "default/b" not in told
    assert run("rebuild")[0] == 1

    status, told = run("verify", "--repair")
    assert status == 0 and "Inputs dropped: three." in told
    assert sql("SELECT count(*) FROM events") < events
    assert sql("SELECT min(seq) FROM damaged_events") == [(seq,)]
    async with reopen() as runtime:
        session = runtime.session("a")
        await session.resolve((await question(session)).id, "done", "two")
        assert (await session.send("three", input_id="three")).duplicate
        assert "set aside" in (await session.result("three")).error
        assert await output_of(session, "four") == ["one", "two", "four"]
    assert world.lines() == ["one", "two", "three", "four"]
    assert run("verify")[0] == 0


async def test_damage_behind_a_checkpoint_costs_history_and_no_state(reopen, run, sql, world):
    damage(sql, "turn.ended", 1)
    status, told = run("verify", "--repair")
    assert status == 0 and "Its state was kept" in told
    async with reopen() as runtime:
        session = runtime.session("a")
        assert (await session.send("three", input_id="three")).duplicate
        assert (await session.result("three")).outcome == "succeeded"
        assert await output_of(session, "four") == ["one", "two", "three", "four"]
    assert world.lines() == ["one", "two", "three", "four"]
    assert run("verify")[0] == 0


@pytest.mark.parametrize("checkpoint", ["kept", "lost"])
async def test_an_input_that_any_event_names_does_not_run_again(
    reopen, run, sql, world, checkpoint
):
    sql("DELETE FROM records" + "; DELETE FROM checkpoints" * (checkpoint == "lost"))
    damage(sql, "session.input.admitted", 1)
    assert run("verify", "--repair")[0] == run("verify")[0] == 0
    async with reopen() as runtime:
        session = runtime.session("a")
        assert (await session.send("two", input_id="two")).code == "CONFLICT"
        assert (await session.send("three", input_id="three")).duplicate
        outcome = (await session.result("three")).outcome
        assert outcome == {"kept": "succeeded", "lost": "dropped"}[checkpoint]
    assert world.lines() == ["one", "two", "three"]


async def test_a_session_whose_first_event_is_damaged_can_start_afresh(reopen, run, sql):
    sql("DELETE FROM checkpoints")
    sql("UPDATE events SET body = x'00' WHERE seq = 1")
    status, told = run("verify", "--repair")
    assert status == 0 and "Inputs dropped: ask, later." in told
    assert run("backup", "copy")[0] == run("prune", "--older-than=0")[0] == 0
    async with reopen() as runtime:
        for id, text, outcome in [("a", "two", "succeeded"), ("b", "later", "dropped")]:
            assert (await runtime.session(id).send(text, input_id=text)).duplicate
            assert (await runtime.session(id).result(text)).outcome == outcome
        assert await output_of(runtime.session("a"), "four") == ["four"]
    assert run("verify")[0] == 0


async def test_a_missing_blob_is_reported_and_costs_no_event(home, run, sql):
    async with tenure.open(lambda turn: "ok", home=home) as runtime:
        await output_of(runtime.session("a"), "x" * 100_000)
    (home / "blobs").rename(home / "unmounted")
    status, found = run("verify", "--repair", "--json")
    assert (status, found["problems"][0]["part"], found["repairs"]) == (1, "blob", [])
    (home / "unmounted").rename(home / "blobs")
    assert run("verify")[0] == 0


async def test_a_session_whose_blob_is_gone_for_good_can_be_released(home, run):
    async def agent(turn):
        turn.state["turns"] = turn.state.get("turns", 0) + 1
        return [turn.state["turns"], len(await turn.history())]

    async with tenure.open(agent, home=home) as runtime:
        await output_of(runtime.session("a"), "x" * 100_000)
    shutil.rmtree(home / "blobs")
    assert "--blobs-are-lost" in run("verify")[1]
    assert run("verify", "--repair", "--blobs-are-lost")[0] == run("verify")[0] == 0
    async with tenure.open(agent, home=home) as runtime:
        assert await output_of(runtime.session("a")) == [2, 0]


async def test_an_input_whose_admission_is_damaged_keeps_its_id(reopen, run, sql, world):
    sql("DELETE FROM checkpoints")
    damage(sql, "session.input.admitted", 2)
    assert "Inputs dropped: three." in run("verify", "--repair")[1]
    async with reopen() as runtime:
        assert (await runtime.session("a").send("three", input_id="three")).duplicate
    assert world.lines() == ["one", "two", "three"]


@pytest.mark.parametrize("name", ["verify", "rebuild"])
def test_a_home_that_is_not_there_is_not_made(run, home, name):
    status, told = run(name)
    assert status == 1 and "There is no home" in told and not home.exists()
