"""The version of the stored format: who changes it and when, and whom it keeps out."""

import gzip
import json
import zlib
from contextlib import closing
from pathlib import Path

import apsw
import psycopg
import pytest

import tenure
from tenure.adapters.home import HomeLock
from tenure.adapters.postgres import schema
from tenure.adapters.sqlite.store import SqliteStore
from tenure.host.settings import load_settings
from tenure.host.storage import maintenance, stores
from tenure.journal.maintenance import files
from tests.cli.commands import command, reported
from tests.maintenance.clerk import files_with, stored_bytes
from tests.support.servers import new_database, sql
from tests.support.waiting import eventually
from tests.upgrade.releases import FOLDER, RELEASES, load_dump, unpack_home

VERSION = 2
OF_VERSION_1 = FOLDER / "b6b46e2"
EVENTS = "SELECT * FROM {} ORDER BY tenant, session, seq"
POSTGRES_SCHEMA = """
    WITH ours AS (SELECT * FROM pg_class WHERE relnamespace = 'tenure'::regnamespace)
    SELECT concat_ws(' ', relname, relkind, relpersistence, reloptions, pg_get_viewdef(oid),
        pg_get_indexdef(oid), pg_get_expr(relpartbound, oid)) FROM ours
    UNION ALL SELECT concat_ws(' ', relname, attnum, attname, atttypid::regtype, attnotnull,
        attcollation::regcollation, attstorage, attidentity, atthasdef)
        FROM pg_attribute JOIN ours ON attrelid = oid
    UNION ALL SELECT relname || pg_get_constraintdef(c.oid)
        FROM pg_constraint AS c JOIN ours ON conrelid = ours.oid
    UNION ALL SELECT pg_get_triggerdef(t.oid)
        FROM pg_trigger AS t JOIN ours ON tgrelid = ours.oid WHERE NOT tgisinternal
    UNION ALL SELECT pg_get_functiondef(oid)
        FROM pg_proc WHERE pronamespace = 'tenure'::regnamespace
    UNION ALL SELECT version::text FROM tenure.migrations
    ORDER BY 1
"""

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def query(home, statement):
    with closing(apsw.Connection(str(Path(home, "tenure.db")))) as database:
        return database.execute(statement).fetchall()


def version_of(home):
    return query(home, "PRAGMA user_version")[0][0]


@pytest.fixture
def old_home():
    return unpack_home(OF_VERSION_1 / "sqlite-killed.tar.xz", Path(".tenure"))


@pytest.fixture
def old_database(postgres_url, monkeypatch):
    monkeypatch.setenv("TENURE_STORE", postgres_url)
    return load_dump(OF_VERSION_1 / "postgres-killed.sql.xz", postgres_url)


# ---- SQLite ----


@each_release
def test_a_migrated_home_equals_a_fresh_one_and_keeps_its_events(release):
    home = unpack_home(release / "sqlite-killed.tar.xz", Path(".tenure"))
    before, events = version_of(home), query(home, EVENTS.format("events"))
    assert reported("migrate") == {"from": before, "to": VERSION}
    assert reported("migrate") == {"from": VERSION, "to": VERSION}
    SqliteStore(Path("tenure.db")).close()
    tables = "SELECT type, name, sql FROM sqlite_schema ORDER BY name"
    assert query(home, tables) == query(".", tables)
    assert version_of(home) == version_of(".") == VERSION
    assert query(home, EVENTS.format("events")) == events


async def test_a_home_migrates_when_a_host_starts(old_home):
    async with tenure.open(lambda turn: None):
        assert version_of(old_home) == VERSION


@pytest.mark.parametrize(
    "line",
    [
        "verify",
        "backup copy",
        "export copy.jsonl",
        "import .tenure --home other",
        "prune --older-than 0 --dry-run",
        "token create",
    ],
)
def test_a_command_that_writes_no_event_leaves_a_home_to_the_old_release(old_home, line):
    events = query(old_home, EVENTS.format("events"))
    command(*line.split())
    assert version_of(old_home) == 1
    assert query(old_home, EVENTS.format("events")) == events


def test_pruning_migrates_first(old_home):
    assert reported("prune", "--older-than", "0")["events"] > 0
    assert version_of(old_home) == VERSION


def test_a_home_is_not_migrated_or_pruned_under_a_running_host(old_home):
    settings = load_settings({})
    with closing(HomeLock(old_home)):
        with pytest.raises(tenure.Conflict, match="schema version 1"):
            stores.migrate(settings)
        with pytest.raises(tenure.Conflict, match="schema version 1"):
            maintenance.prune(settings, 0, False, lambda done, total: None)
    assert version_of(old_home) == 1


# ---- PostgreSQL ----


@each_release
def test_a_migrated_database_equals_a_fresh_one_and_keeps_its_events(
    release, postgres_url, postgres_server
):
    url = load_dump(release / "postgres-killed.sql.xz", postgres_url)
    events = sql(url, EVENTS.format("tenure.events"))
    assert schema.migrate(url)[1] == VERSION
    with new_database(postgres_server) as fresh:
        schema.prepare(fresh)
        assert sql(url, POSTGRES_SCHEMA) == sql(fresh, POSTGRES_SCHEMA)
    assert sql(url, EVENTS.format("tenure.events")) == events


async def test_an_old_database_is_refused_until_it_is_migrated(old_database):
    with pytest.raises(tenure.CannotStart, match="tenure migrate"):
        async with tenure.open(lambda turn: None):
            pass
    assert reported("migrate") == {"from": 1, "to": VERSION}


def test_a_database_is_not_migrated_under_a_running_host(old_database):
    sql(old_database, "UPDATE tenure.hosts SET expires_at = now() + interval '1 hour'")
    with pytest.raises(tenure.Conflict, match="still running"):
        schema.migrate(old_database)
    sql(old_database, "UPDATE tenure.hosts SET dead = true")
    assert schema.migrate(old_database) == (1, VERSION)


@pytest.mark.parametrize(
    "statement, refusal",
    [
        (
            "INSERT INTO tenure.hosts VALUES ('old', '', now(), NULL, NULL, NULL, 1, false) "
            "ON CONFLICT (host) DO UPDATE SET dead = false",
            "no unique or exclusion constraint",
        ),
        ("INSERT INTO tenure.probes VALUES (1, 1) ON CONFLICT DO NOTHING", "must be stopped"),
        ("SELECT * FROM tenure.heads LEFT JOIN tenure.members ON host = owner", "does not exist"),
        ("SELECT tenure.prune('t', 's', 0, 1, 'type', '', 0, '{}', '{}')", "does not exist"),
    ],
    ids=["renew its lease", "be ready", "load a session", "prune"],
)
def test_a_host_that_slept_through_the_migration_is_shut_out(old_database, statement, refusal):
    sql(old_database, statement)
    schema.migrate(old_database)
    with pytest.raises(psycopg.Error, match=refusal):
        sql(old_database, statement)


# ---- Sessions that version 1 deleted ----


async def test_a_home_forgets_the_ids_of_deleted_sessions_when_it_migrates(old_home):
    query(old_home, "INSERT INTO heads VALUES ('default', 'ann@example.com', 7, 0, 'old', 'old.1')")
    async with tenure.open(lambda turn: None) as runtime:
        await eventually(lambda: not files_with("ann@example.com"))
        await runtime.session("ann@example.com").create()
        assert (await runtime.session("ann@example.com").snapshot()).epoch == 8


def test_a_database_forgets_the_ids_of_deleted_sessions_when_it_migrates(old_database):
    sql(old_database, "INSERT INTO tenure.heads VALUES ('default', 'ann@', 7, 0, 'old', 'old.1')")
    command("migrate")
    assert "ann@" not in stored_bytes()
    assert sql(old_database, "SELECT epoch FROM tenure.tombstone('default', 'ann@')") == [(7,)]


# ---- Files ----


def test_backups_exports_and_archives_have_the_newest_version(old_home):
    command("backup", "copy")
    command("export", "copy.jsonl.gz")
    command("prune", "--older-than", "0", "--archives", "archives")
    assert version_of("copy") == VERSION
    for file in (Path("copy.jsonl.gz"), next(Path("archives").iterdir())):
        with gzip.open(file) as lines:
            assert json.loads(next(lines))["version"] == VERSION


def test_a_newer_export_is_refused():
    header = {"format": "tenure.export", "version": VERSION + 1}
    checksum = zlib.crc32(json.dumps(header, separators=(",", ":")).encode())
    Path("new.jsonl").write_text(json.dumps(header | {"checksum": checksum}))
    with pytest.raises(tenure.InvalidArgument, match=f"version {VERSION + 1}, from a newer"):
        next(files.read(Path("new.jsonl")))


@each_release
def test_an_old_archive_can_be_read(release):
    [copy] = files.read(release / "archive.jsonl.gz")
    ends = [event.payload["outcome"] for event in copy.events if event.type == "turn.ended"]
    assert ends == ["succeeded", "failed"]
