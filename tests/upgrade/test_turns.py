"""Turns that a release left unfinished end rightly in this one, and nothing runs twice."""

import asyncio
import os
import shutil
from collections import Counter
from contextlib import ExitStack, suppress
from typing import NamedTuple

import pytest

import tenure
from tests.cli.commands import command, reported
from tests.support.servers import new_database
from tests.support.waiting import DEADLINE
from tests.upgrade.case import Ledger
from tests.upgrade.hosting import CASES, hosted
from tests.upgrade.releases import RELEASES, load_dump, unpack_home


class Route(NamedTuple):
    """One way for stored data to reach the present release."""

    file: str
    store: str
    ledger: str
    imported: bool = False


ROUTES = {
    "sqlite-stopped": Route("sqlite-stopped.tar.xz", "sqlite", "sqlite-stopped"),
    "sqlite-killed": Route("sqlite-killed.tar.xz", "sqlite", "sqlite-killed"),
    "postgres-stopped": Route("postgres-stopped.sql.xz", "postgres", "postgres-stopped"),
    "postgres-killed": Route("postgres-killed.sql.xz", "postgres", "postgres-killed"),
    "export-to-sqlite": Route("export.jsonl.gz", "sqlite", "sqlite-killed", imported=True),
    "home-to-postgres": Route("sqlite-killed.tar.xz", "postgres", "sqlite-killed", imported=True),
    "backup-to-postgres": Route("backup.tar.xz", "postgres", "postgres-stopped", imported=True),
}
SETTINGS = {"default": {}, "max_waiting=0": {"max_waiting": 0}}


class Upgrade(NamedTuple):
    """What came of all the cases, which run side by side in one host."""

    route: Route
    ledger: Ledger
    errors: dict
    confirmations: Counter
    problems: dict


def pytest_generate_tests(metafunc):
    """Each release is run along each route, under each of the settings."""
    runs = {
        f"{release.name}-{route}-{settings}": (release, ROUTES[route], SETTINGS[settings])
        for release in RELEASES
        for route in ROUTES
        for settings in SETTINGS
    }
    metafunc.parametrize("upgrade", runs.values(), ids=runs, indirect=True, scope="module")


@pytest.fixture(scope="module")
def upgrade(request, tmp_path_factory, postgres_server):
    release, route, settings = request.param
    folder = tmp_path_factory.mktemp("upgrade")
    with pytest.MonkeyPatch.context() as patch, ExitStack() as resources:
        patch.chdir(folder)
        for name in [name for name in os.environ if name.startswith("TENURE_")]:
            patch.delenv(name)
        if route.store == "postgres":
            patch.setenv("TENURE_STORE", resources.enter_context(new_database(postgres_server)))
        put_in_place(release / route.file, route, folder)
        ledger = Ledger(shutil.copy(release / f"{route.ledger}.ledger.jsonl", folder / "ledger"))
        names = (release / "cases.txt").read_text().split()
        problems = {"before": reported("verify")["problems"]}
        errors, confirmations = asyncio.run(finish(names, ledger, settings))
        problems["after"] = reported("verify")["problems"]
    return Upgrade(route, ledger, errors, confirmations, problems)


def put_in_place(file, route, folder):
    """Does what the docs ask of an operator. A SQLite home needs no command."""
    if route.imported:
        source = unpack_home(file, folder / "source") if ".tar" in file.suffixes else file
        command("import", str(source))
    elif route.store == "postgres":
        load_dump(file, os.environ["TENURE_STORE"])
        command("migrate")
    else:
        unpack_home(file, folder / ".tenure")


async def finish(names, ledger, settings):
    """Gives each case's error or None, and how many confirmations each session asked for."""
    confirmations = Counter()
    async with (
        hosted(names, ledger, upgraded=True, shutdown_timeout=1, **settings) as (runtime, cases),
        asyncio.TaskGroup() as tasks,
    ):
        person = tasks.create_task(answer_questions(runtime, ledger, confirmations))
        ends = [asyncio.wait_for(see_through(each, runtime), DEADLINE) for each in cases.values()]
        errors = await asyncio.gather(*ends, return_exceptions=True)
        person.cancel()
    return dict(zip(cases, errors, strict=True)), confirmations


async def see_through(case, runtime):
    session = case.session(runtime)
    await case.after(session)
    for input_id, output in case.outputs.items():
        result = await session.result(input_id)
        assert (result.outcome, result.output) == ("succeeded", output), result
    for input_id, outcome in case.outcomes.items():
        assert (await session.result(input_id)).outcome == outcome
    assert (await session.snapshot()).pending == []


async def answer_questions(runtime, ledger, confirmations):
    """A person who approves whatever has no deadline, and looks each uncertain effect up."""
    while True:
        for asked in await runtime.pending():
            session = runtime.session(asked.session_id)
            with suppress(tenure.Conflict):  # It was withdrawn meanwhile.
                if asked.kind == "confirmation":
                    found = ledger.find(asked.action_id)
                    await session.resolve(asked.id, "done" if found else "retry", found)
                    confirmations[asked.session_id] += 1
                elif asked.expires_at is None:
                    await session.approve(asked.id)
        await asyncio.sleep(0.02)


def test_verify_finds_no_problem_before_or_after(upgrade):
    assert upgrade.problems == {"before": [], "after": []}


def test_each_turn_ends_rightly_with_nothing_done_twice(upgrade, subtests):
    assert upgrade.errors
    for name, error in upgrade.errors.items():
        with subtests.test(name):
            case = CASES[name]
            if error:
                raise error
            assert sorted(upgrade.ledger.of(name)) == sorted(case.done)
            if upgrade.route.file.startswith("backup"):  # After a restore, each new effect asks.
                assert upgrade.confirmations[name] >= min(case.confirmations)
            else:
                assert upgrade.confirmations[name] in case.confirmations
