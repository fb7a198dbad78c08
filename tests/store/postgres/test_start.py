import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tenure.adapters.postgres import schema
from tenure.host.settings import load_settings
from tenure.host.storage.stores import migrate
from tenure.kernel.errors import CannotStart
from tests.support.servers import PASSWORD, at_port, free_port, new_database, sql

COLUMNS = """SELECT table_name, column_name, data_type FROM information_schema.columns
             WHERE table_schema = 'tenure' ORDER BY 1, 2"""


def refusal(stores, url, **more):
    with pytest.raises(CannotStart) as caught:
        stores(url, **more)
    assert PASSWORD not in str(caught.value)
    return str(caught.value)


@pytest.fixture
def next_version(tmp_path, monkeypatch):
    def upgrade():
        step = tmp_path / "next.sql"
        step.write_text("ALTER TABLE tenure.probes ADD note text;")
        monkeypatch.setattr(schema, "STEPS", [*schema.STEPS, step])

    return upgrade


@pytest.mark.parametrize("way", ["postgres_url", "pgbouncer_url"])
def test_hosts_that_start_together_set_up_an_empty_database_once(request, way):
    url = request.getfixturevalue(way)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(schema.prepare, [url] * 8))
    assert sql(url, "SELECT count(*) FROM tenure.migrations") == [(len(schema.STEPS),)]
    assert not sql(url, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'")


def test_a_set_up_that_breaks_off_leaves_no_older_schema(postgres_url, tmp_path, monkeypatch):
    (broken := tmp_path / "broken.sql").write_text("SELECT 1 / 0;")
    with monkeypatch.context() as patch, pytest.raises(CannotStart, match="division by zero"):
        patch.setattr(schema, "STEPS", [schema.STEPS[0], broken])
        schema.prepare(postgres_url)
    schema.prepare(postgres_url)
    assert sql(postgres_url, "SELECT count(*) FROM tenure.migrations") == [(len(schema.STEPS),)]


def test_an_older_schema_is_refused_until_migrated_and_then_equals_a_fresh_one(
    stores, postgres_url, postgres_server, next_version
):
    stores(postgres_url).store.log_host(b"kept")
    before = len(schema.STEPS)
    next_version()
    assert "tenure migrate" in refusal(stores, postgres_url)
    assert migrate(load_settings({"store": postgres_url})) == (before, before + 1)
    assert stores(postgres_url).store.host_log(1) == [(1, b"kept")]
    with new_database(postgres_server) as fresh:
        schema.prepare(fresh)
        assert sql(fresh, COLUMNS) == sql(postgres_url, COLUMNS)


def test_a_newer_schema_is_refused(stores, postgres_url):
    stores(postgres_url)
    sql(postgres_url, "INSERT INTO tenure.migrations VALUES (99)")
    assert "newer Tenure" in refusal(stores, postgres_url)


def test_a_read_only_database_is_refused(stores, postgres_url):
    name = postgres_url.rpartition("/")[2]
    sql(postgres_url, f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    assert "read-only" in refusal(stores, postgres_url)


def test_a_wrong_password_port_or_database_is_named(stores, own_postgres):
    url = own_postgres.url
    assert "password authentication" in refusal(stores, url.replace(PASSWORD, PASSWORD + "x"))
    assert "Connection refused" in refusal(stores, at_port(url, free_port()))
    assert '"postgres_typo" does not exist' in refusal(stores, url + "_typo")


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:a@{}@127.0.0.1/db",
        "postgresql://me:a/{}@127.0.0.1/db",
        "postgresql://me:{}%zz@127.0.0.1/db",
        "postgresql://me:{}@127.0.0.1/db?no_such_option=1",
        "postgresql+asyncpg://me:{}@127.0.0.1/db",
        "mysql://me:{}@127.0.0.1/db",
    ],
)
def test_a_malformed_url_is_refused_with_its_form_and_no_piece_of_it(stores, url):
    said = refusal(stores, url.format(PASSWORD))
    assert "postgresql://USER:PASSWORD@HOST:PORT/DATABASE" in said


def test_the_url_may_be_held_by_reference(stores, postgres_url, tmp_path):
    (tmp_path / "url").write_text(postgres_url + "\n")
    stores(f"file:{tmp_path / 'url'}").store.probe()
    assert "env:NO_SUCH_VARIABLE" in refusal(stores, "env:NO_SUCH_VARIABLE")


def test_a_missing_extra_gives_the_command_that_installs_it(stores, postgres_url, monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    monkeypatch.delitem(sys.modules, "tenure.adapters.redis", raising=False)
    assert 'pip install ".[redis]"' in refusal(stores, postgres_url, redis="redis://127.0.0.1:1")


def test_a_wrong_redis_url_or_password_is_refused(stores, postgres_url, redis_url):
    wrong = redis_url.replace("@", "x@")
    assert "password" in refusal(stores, postgres_url, redis=wrong)
    assert "not a valid Redis URL" in refusal(stores, postgres_url, redis=f"http://:{PASSWORD}@x")
    assert "SQLite" in refusal(stores, None, redis=redis_url)
