"""The schema's version. A fresh schema is made by the same steps that migrate an old one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import psycopg

from tenure.adapters.postgres.connection import SQL, PgConnection, reason
from tenure.kernel.errors import CannotStart, Conflict

STEPS = sorted(Path(__file__).with_name("migrations").glob("*.sql"))
OLDEST_SERVER = 14


def prepare(url: str, *, writable: bool = True) -> None:
    """Sets up an empty database, and refuses one that this Tenure cannot use as it is."""
    with _connected(url) as connection:
        version = _version(connection, writable)
        if version == 0:
            _apply_steps(connection, version)
        elif version < len(STEPS):
            raise CannotStart(
                f"The database has schema version {version}, and this Tenure needs {len(STEPS)}.",
                "Stop its hosts, back it up with the Tenure that they ran or with pg_dump, "
                "and run `tenure migrate`.",
            )


def migrate(url: str) -> tuple[int, int]:
    """Brings the schema up to date, and returns its versions before and after.

    It refuses while hosts run, since they could not record the effects that they have begun.
    """
    with _connected(url) as connection:
        version = _version(connection, writable=True)
        if 0 < version < len(STEPS) and (held := connection.run(SQL["leases_held"])[0][0]):
            raise Conflict(
                f"Hosts of schema version {version} are still running on the database: {held}.",
                "Stop them all, and run `tenure migrate` again. One that was killed counts until "
                "its lease runs out, after lease_ttl.",
            )
        _apply_steps(connection, version)
        return version, len(STEPS)


def _version(connection: PgConnection, writable: bool) -> int:
    if connection.info.server_version < OLDEST_SERVER * 10_000:
        raise CannotStart(
            f"The server is PostgreSQL {connection.info.server_version // 10_000}.",
            f"Use version {OLDEST_SERVER} or later.",
        )
    [(read_only, set_up)] = connection.run(SQL["server"])
    if read_only and writable:
        raise CannotStart(
            f"The database {connection.info.dbname!r} is read-only.",
            "Point 'store' at the primary, as a user whose transactions may write.",
        )
    version: int = connection.run(SQL["schema_version"])[0][0] if set_up else 0
    if version > len(STEPS):
        raise CannotStart(
            f"The database has schema version {version}, from a newer Tenure. "
            f"This one knows version {len(STEPS)}.",
            "Upgrade Tenure. The database has not been touched.",
        )
    return version


def _apply_steps(connection: PgConnection, after: int) -> None:
    """Migrates in one transaction, so that no other host sees a version in between.

    Each step takes a lock and checks again, so it runs once however many hosts start together.
    """
    connection.run("BEGIN ISOLATION LEVEL READ COMMITTED")
    for version, step in enumerate(STEPS[after:], after + 1):
        connection.run(SQL["migrate"].format(version=version, step=step.read_text("utf-8")))
    connection.run("COMMIT")


@contextmanager
def _connected(url: str) -> Iterator[PgConnection]:
    try:
        with closing(PgConnection.connect(url)) as connection:
            yield connection
    except psycopg.errors.InsufficientPrivilege as error:
        raise CannotStart(
            f"PostgreSQL refuses this user: {reason(error)}.",
            "Grant it CREATE on the database, or make it the owner of a schema named tenure.",
        ) from None
    except psycopg.Error as error:
        raise CannotStart(
            f"PostgreSQL cannot be used: {reason(error)}.",
            "Check that it is running, and the host, port, user, password and database in 'store'.",
        ) from None
