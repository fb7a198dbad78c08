"""A store's file that is damaged below its rows, or that has gone back in time."""

import asyncio
import json
import mmap
import os
import shutil
from contextlib import closing

import apsw
import pytest
from click.testing import CliRunner

import tenure
from tenure.adapters.sqlite import watermark
from tenure.adapters.sqlite.store import SqliteStore
from tenure.cli.main import tenure as command
from tenure.kernel.events import SessionKey
from tests.store.appends import append
from tests.support.sessions import output, output_of, payloads, question

PAGE = 4096
SESSIONS = [f"s{number:02}" for number in range(12)]


@pytest.fixture
def settings(home):
    return {"home": str(home)}


def run(home, *arguments):
    arguments = [*map(str, arguments), f"--home={home}"]
    done = CliRunner().invoke(command, arguments, catch_exceptions=False)
    return done.exit_code, json.loads(done.stdout) if "--json" in arguments else done.output


def rows(home, sql):
    with closing(apsw.Connection(str(home / "tenure.db"))) as database:
        return database.execute(sql).fetchall()


def zero(home, *pages):
    with (home / "tenure.db").open("r+b") as file:
        for page in pages:
            file.seek((page - 1) * PAGE)
            file.write(bytes(PAGE))


def named(report):
    return {problem["session"] for problem in report["problems"]} - {""}


# ---- Damaged pages ----


@pytest.fixture
async def shop(home, world):
    """Each session has paid once. Returns what opens the home again."""

    async def agent(turn):
        await turn.effect("pay", world.write, turn.text[:3])
        turn.state["paid"] = turn.state.get("paid", 0) + 1
        return turn.state["paid"]

    async with tenure.open(agent, home=home) as runtime:
        for id in SESSIONS:
            await output_of(runtime.session(id), id * 400, input_id="m")
    return lambda at=home: tenure.open(agent, home=at)


def leaves_of_events(home):
    sql = "SELECT pageno FROM dbstat WHERE name = 'events' AND pagetype = 'leaf' ORDER BY path"
    return [page for (page,) in rows(home, sql)]


async def test_whatever_page_is_zeroed_a_repair_keeps_every_state_and_repeats_nothing(
    shop, home, world, tmp_path
):
    one_of_each_kind = "SELECT max(pageno), name FROM dbstat GROUP BY name, pagetype"
    for page, name in rows(home, f"{one_of_each_kind} HAVING name != 'sqlite_schema'"):
        hurt = shutil.copytree(home, tmp_path / f"{name}-{page}")
        zero(hurt, page)
        before = (hurt / "tenure.db").read_bytes()
        status, told = run(hurt, "verify")
        assert status == 1 and "damaged pages" in told, name
        assert (hurt / "tenure.db").read_bytes() == before
        assert run(hurt, "verify", "--repair")[0] == run(hurt, "verify")[0] == 0, name
        [kept] = tmp_path.glob(f"{hurt.name}-damaged-*.db")
        assert kept.read_bytes()[PAGE:] == before[PAGE:]
        async with shop(hurt) as runtime:
            for id in SESSIONS:
                assert (await runtime.session(id).send(id * 400, input_id="m")).duplicate, name
            assert await output_of(runtime.session(SESSIONS[-1]), "new") == 2
    assert [line for line in world.lines() if line != "new"] == SESSIONS


@pytest.mark.parametrize("how, name", [("backup", "copy"), ("export", "copy.jsonl")])
async def test_a_copy_names_the_damaged_sessions_and_has_all_the_others(
    shop, home, tmp_path, how, name
):
    leaves = leaves_of_events(home)
    zero(home, leaves[1], leaves[-2])
    damaged = named(run(home, "verify", "--json")[1])
    assert 2 <= len(damaged) <= 4
    status, report = run(home, how, tmp_path / name, "--json")
    assert (status, named(report)) == (1, damaged)
    assert run(tmp_path / "new", "import", tmp_path / name)[0] == 0
    assert {id for (id,) in rows(tmp_path / "new", "SELECT session FROM heads")} == {
        *SESSIONS
    } - damaged
    assert not list(home.glob(".salvage*"))


async def test_a_host_refuses_only_the_sessions_on_a_damaged_page(shop, home):
    rows(home, "DELETE FROM checkpoints")
    zero(home, leaves_of_events(home)[0])
    async with shop() as runtime:
        with pytest.raises(tenure.InternalError, match=r"damaged page.*verify --repair"):
            await runtime.session(SESSIONS[0]).send("new")
        assert await output_of(runtime.session(SESSIONS[-1]), "new") == 2


@pytest.mark.parametrize(
    "name", ["sqlite_schema", "sessions_active", "sessions_by_wake", "position"]
)
async def test_a_host_that_could_not_find_its_work_refuses_to_start(shop, home, name):
    zero(home, *rows(home, f"SELECT min(pageno) FROM dbstat WHERE name = '{name}'")[0])
    with pytest.raises(tenure.CannotStart, match=r"damaged.*verify --repair"):
        async with shop():
            pass


async def test_a_repair_says_when_inputs_may_be_forgotten(shop, home):
    [rows_of_inputs] = rows(home, "SELECT rootpage FROM sqlite_schema WHERE name = 'records'")[0]
    zero(home, leaves_of_events(home)[1])
    assert "forgotten" not in run(home, "verify")[1]
    zero(home, rows_of_inputs)
    assert "may have forgotten inputs" in run(home, "verify", "--repair")[1]


async def test_a_file_that_is_cut_short_keeps_the_sessions_that_are_still_in_it(shop, home):
    os.truncate(home / "tenure.db", max(leaves_of_events(home)) * PAGE - PAGE)
    damaged = named(run(home, "verify", "--json")[1])
    assert 1 <= len(damaged) < len(SESSIONS) / 2
    assert run(home, "verify", "--repair")[0] == run(home, "verify")[0] == 0
    async with shop() as runtime:
        for id in {*SESSIONS} - damaged:
            assert await output_of(runtime.session(id), "new") == 2


# ---- Going back in time ----


async def test_a_home_whose_watermark_was_emptied_with_its_store_is_refused(shop, home):
    for name in ("tenure.db", "tenure.watermark"):
        os.truncate(home / name, 0)
    with pytest.raises(tenure.CannotStart, match=r"watermark is damaged.*verify --repair"):
        async with shop():
            pass
    assert run(home, "verify")[0] == 1
    assert run(home, "verify", "--repair")[0] == run(home, "verify")[0] == 0


@pytest.mark.parametrize("harm", ["emptied", "removed", "replaced"])
async def test_a_home_without_its_store_is_refused_until_it_is_repaired(shop, home, tmp_path, harm):
    assert run(home, "backup", tmp_path / "backup")[0] == 0
    file = home / "tenure.db"
    saved = file.read_bytes()
    file.unlink()
    if harm != "removed":
        file.write_bytes(b"" if harm == "emptied" else (tmp_path / "backup/tenure.db").read_bytes())
    for _ in range(2):
        with pytest.raises(tenure.CannotStart, match="verify --repair"):
            async with shop():
                pass
        status, report = run(home, "verify", "--json")
        assert (status, [each["part"] for each in report["problems"]]) == (1, ["store"])
        assert run(home, "backup", tmp_path / f"again{_}")[0] != 0
    assert "verify --repair" in (await asyncio.to_thread(run, home, "sessions"))[1]

    mended = shutil.copytree(home, tmp_path / "mended")
    assert run(mended, "verify", "--repair")[0] == run(mended, "verify")[0] == 0
    if harm != "replaced":
        assert run(mended, "import", tmp_path / "backup")[0] == 0
    file.write_bytes(saved)
    for each in (home, mended):
        async with shop(each) as runtime:
            assert await output_of(runtime.session(SESSIONS[0]), "new") == 2


@pytest.mark.parametrize("way_on", ["repair", "export"])
async def test_after_a_kill_and_the_loss_of_the_wal_an_effect_needs_confirmation(
    launch, reopen, home, world, tmp_path, way_on
):
    async with reopen() as runtime:
        await output_of(runtime.session("echo", agent="echo"), "done")
        session = runtime.session("payer", agent="payer")
        await session.create()
        await session.pause()
        await session.send("idempotent", input_id="m")
    app = launch()
    app.call("payer", "resume")
    await world.reached()
    app.end()
    (home / "tenure.db-wal").unlink()
    world.open()
    with pytest.raises(tenure.CannotStart, match=r"gone back in time.*verify --repair"):
        async with reopen():
            pass
    if way_on == "repair":
        status, report = run(home, "verify", "--repair", "--json")
        assert (status, [each["session"] for each in report["repairs"]]) == (0, ["payer", ""])
    else:
        assert run(home, "export", tmp_path / "all.jsonl")[0] == 1
        home = tmp_path / "new"
        assert run(home, "import", tmp_path / "all.jsonl")[0] == 0
    async with reopen(home=str(home)) as runtime:
        session = runtime.session("payer")
        await session.resume()
        await session.resolve((await question(session)).id, "done", result="confirmed")
        assert await output(session, "m") == "confirmed"
        assert not await payloads(runtime.session("echo"), "session.truncated")
    assert len(world.lines()) == 1


def test_the_loss_of_one_commit_is_noticed_and_the_watermark_is_flushed_by_time(
    tmp_path, monkeypatch
):
    class Counted(mmap.mmap):
        flushes = 0

        def flush(self):
            Counted.flushes += 1

    monkeypatch.setattr(watermark.mmap, "mmap", Counted)
    file, older = tmp_path / "tenure.db", tmp_path / "older"
    with closing(SqliteStore(file)) as store:
        for seconds, id in [(3600, "a"), (3600, "b"), (-1, "c"), (3600, "d")]:
            store.scrub()
            shutil.copy(file, older)
            monkeypatch.setattr(watermark, "FLUSH_SECONDS", seconds)
            store.append([append(SessionKey("default", id))])
        assert Counted.flushes == 1
    older.replace(file)
    with pytest.raises(tenure.CannotStart, match="from commit 4 to 3"):
        SqliteStore(file)
