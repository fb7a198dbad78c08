import asyncio
import stat
from pathlib import Path

import pytest

import tenure
from tenure.adapters.s3 import S3Blobs
from tenure.kernel.events import SessionKey
from tests.maintenance.clerk import LARGE, clerk, command, reported
from tests.support.sessions import log, output, output_of, question, questions


async def exported(file="out.jsonl", sessions=("a", "b")):
    async with tenure.open(clerk) as runtime:
        for id in sessions:
            await output_of(runtime.session(id), "say é\0\u2028😀")
    await command("export", file)
    return Path(file)


async def ids_in(home):
    async with tenure.open(clerk, home=home) as runtime:
        return [each.id for each in await runtime.sessions()]


@pytest.mark.parametrize("way", ["out.jsonl", "out.jsonl.gz", ".tenure"])
async def test_a_home_with_unfinished_work_moves_to_postgres_and_carries_on(
    way, world, postgres_url, monkeypatch
):
    async with tenure.open(clerk) as runtime:
        asking, unsure = runtime.session("asking"), runtime.session("unsure\0")
        await output_of(asking, f"say {LARGE}", input_id="done")
        await asking.send("ask approved")
        await asking.send("say", input_id="waiting")
        await unsure.send("doubt once", input_id="m")
        approval, confirmation = await question(asking), await question(unsure)
    async with tenure.open({}) as runtime:
        before = await log(runtime.session("asking"))
    if way != ".tenure":
        await command("export", way, "--move")
    monkeypatch.setenv("TENURE_STORE", postgres_url)
    assert (await reported("import", way))["sessions"] == 2
    await command("verify")
    async with tenure.open(clerk, home="new") as runtime:
        asking, unsure = runtime.session("asking"), runtime.session("unsure\0")
        assert (await log(asking))[: len(before)] == before
        assert await runtime.pending() == [approval, confirmation]
        assert (await asking.send(f"say {LARGE}", input_id="done")).duplicate
        await asking.approve(approval.id)
        await unsure.resolve(confirmation.id, "done")
        assert (await output(asking, "waiting"), await output(unsure, "m")) == (3, 1)
    assert world.lines() == ["once", "approved"]
    again = await reported("import", way)
    assert (again["sessions"], again["there_already"]) == (0, 2)


async def test_a_home_that_was_imported_runs_no_unfinished_effect_again(world):
    async with tenure.open(clerk) as runtime:
        await runtime.session("s").send("ask approved", input_id="m")
        approval = await question(runtime.session("s"))
    await command("import", ".tenure", "--home", "new")
    async with tenure.open(clerk, home="new") as runtime:
        await runtime.session("s").approve(approval.id)
        await output(runtime.session("s"), "m")
    with pytest.raises(tenure.CannotStart, match="imported into another"):
        await ids_in(".tenure")
    await command("verify", "--repair")
    async with tenure.open(clerk) as runtime:
        await runtime.session("s").approve(approval.id)
        assert (await question(runtime.session("s"))).kind == "confirmation"
    assert world.lines() == ["approved"]


async def test_a_backup_and_a_home_at_rest_still_start_after_an_import():
    async with tenure.open(clerk) as runtime:
        await output_of(runtime.session("s"), "say")
    await command("import", ".tenure", "--home", "one")
    async with tenure.open(clerk) as runtime:
        await runtime.session("s").send("ask approved")
        await question(runtime.session("s"))
    await command("backup", "copy")
    await command("import", "copy", "--home", "other")
    assert await ids_in("copy") == ["s"]


async def test_a_backup_under_load_is_a_whole_home_of_one_instant(store, monkeypatch):
    async def take_turns(runtime):
        while True:
            for id in "abc":
                await output_of(runtime.session(id), f"say {LARGE}")
            started.set()

    started = asyncio.Event()
    async with tenure.open(clerk) as runtime:
        load = asyncio.create_task(take_turns(runtime))
        await started.wait()
        assert (await reported("backup", "safe"))["sessions"] == 3
        load.cancel()
    assert stat.S_IMODE(Path("safe").stat().st_mode) == 0o700
    monkeypatch.delenv("TENURE_STORE", raising=False)
    await command("verify", "--home", "safe")
    async with tenure.open({}, home="safe") as copy:
        a, b, c = (each.turns for each in await copy.sessions())
    assert c + 1 >= a >= b >= c >= 1


@pytest.mark.parametrize("how", ["backup", "export"])
async def test_a_copy_asks_before_an_effect_that_its_original_may_have_run(
    store, how, world, monkeypatch
):
    async with tenure.open(clerk) as runtime:
        session = runtime.session("s")
        await session.send("ask once", input_id="m")
        approval = await question(session)
        assert (await reported(how, "copy"))["in_doubt"] == 1
        await session.approve(approval.id)
        await output(session, "m")
    monkeypatch.delenv("TENURE_STORE", raising=False)
    await command("import", "copy", "--home", "restored")
    async with tenure.open(clerk, home="restored") as runtime:
        session = runtime.session("s")
        await session.approve(approval.id)
        [confirmation] = await questions(session, 1)
        assert confirmation.kind == "confirmation"
    assert world.lines() == ["once"]


@pytest.mark.parametrize("move", [False, True])
async def test_only_one_side_of_an_export_at_rest_runs_an_effect_unasked(
    store, move, world, monkeypatch
):
    async with tenure.open(clerk) as runtime:
        await runtime.session("s").send("ask once", input_id="m")
        approval = await question(runtime.session("s"))
        assert "CONFLICT" in await command("export", "copy", "--move", status=1)
    tally = await reported("export", "copy", *["--move"] * move)
    assert (tally["moved"], tally["in_doubt"]) == (move, not move)
    await command("verify")

    async def approve(home, *, is_asked):
        async with tenure.open(clerk, home=home) as runtime:
            session = runtime.session("s")
            await session.approve(approval.id)
            if is_asked:
                assert (await question(session)).kind == "confirmation"
            else:
                await output(session, "m")

    await approve(".tenure", is_asked=move)
    monkeypatch.delenv("TENURE_STORE", raising=False)
    await command("import", "copy", "--home", "new")
    await approve("new", is_asked=not move)
    assert world.lines() == ["once"]


async def test_a_home_is_not_imported_into_itself():
    await exported()
    assert "into itself" in await command("import", ".tenure", status=1)


async def test_a_named_session_takes_its_sub_agents_along_and_no_others():
    async with tenure.open(clerk) as runtime:
        await output_of(runtime.session("parent"), "delegate say")
        await output_of(runtime.session("other"), "say")
    assert (await reported("export", "out", "--session", "parent"))["sessions"] == 2
    assert "NOT_FOUND" in await command("export", "none", "--session", "typo", status=1)
    assert not Path("none").exists()


async def test_nothing_that_exists_is_overwritten():
    file = await exported()
    assert "exists" in await command("export", file, status=1)
    assert "exists" in await command("backup", ".tenure", status=1)
    async with tenure.open(clerk, home="other") as runtime:
        await output_of(runtime.session("a"), "say mine")
        assert "pid" in await command("import", file, "--home", "other", status=1)
    assert "there already" in await command("import", file, "--home", "other", status=1)
    async with tenure.open(clerk, home="other") as runtime:
        assert await output_of(runtime.session("a"), "recall") == [["say mine"]]
        assert await output_of(runtime.session("b"), "say") == 2


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: data[:-9],
        lambda data: b"".join(data.splitlines(True)[:-1]),
        lambda data: b"".join(data.splitlines(True)[:-3] + data.splitlines(True)[-2:]),
        lambda data: b"SAY".join(data.rsplit(b"say", 1)),
        lambda data: data + data,
        lambda data: data.decode().encode("utf-16"),
        lambda data: b"",
    ],
    ids=["torn", "no end", "line lost", "altered", "doubled", "utf-16", "empty"],
)
async def test_a_spoilt_export_imports_nothing(spoil):
    file = await exported()
    file.write_bytes(spoil(file.read_bytes()))
    assert "INVALID_ARGUMENT" in await command("import", file, "--home", "other", status=1)
    assert await ids_in("other") == []


async def test_an_export_that_an_editor_has_saved_imports_the_same():
    file = await exported()
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    await command("import", file, "--home", "other")
    assert await ids_in("other") == ["a", "b"]


async def test_a_session_that_cannot_be_read_is_named_and_the_others_are_copied():
    async with tenure.open(clerk) as runtime:
        await output_of(runtime.session("broken"), LARGE)
        await output_of(runtime.session("sound"), "say")
    for blob in Path(".tenure/blobs").glob("*/*"):
        blob.unlink()
    assert "Left out default/broken" in await command("backup", "safe", status=1)
    assert await ids_in("safe") == ["sound"]


async def test_large_values_go_to_a_bucket_and_leave_it_with_their_session(s3_server, monkeypatch):
    for name, value in (s3_server.env | {"TENURE_BLOBS": "s3://tenure/keeping"}).items():
        monkeypatch.setenv(name, value)
    bucket, key = S3Blobs("s3://tenure/keeping"), SessionKey("default", "s")
    async with tenure.open(clerk) as runtime:
        await output_of(runtime.session("s"), LARGE)
        assert await output_of(runtime.session("s"), "recall") == [[LARGE]]
        assert bucket.names(key) and not Path(".tenure/blobs").exists()
        await runtime.session("s").delete()
    assert bucket.names(key) == []
