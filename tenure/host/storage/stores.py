"""Chooses where data is kept, from the settings `store`, `blobs` and `redis`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, NoReturn, cast

from tenure import extras
from tenure.adapters.files import FileBlobs
from tenure.adapters.home import HomeLock, make_home
from tenure.adapters.secrets import reveal_setting
from tenure.host.plugins import Plugin, adapter_for, find_plugins, open_secrets, plugged
from tenure.host.settings import Settings
from tenure.kernel.errors import CannotStart, Conflict, NotFound
from tenure.ports.blobs import Blobs
from tenure.ports.cluster import Bus, Leases
from tenure.ports.maintenance import Maintenance
from tenure.ports.secrets import Secrets
from tenure.ports.store import Store

STORE_FILE = "tenure.db"

Access = Literal["own", "write", "read"]
"""To `own` a home migrates it, so hold its lock. To `read` it changes none of its files."""


class Stores(NamedTuple):
    """The open adapters that hold data."""

    store: Store
    blobs: Blobs
    maintenance: Maintenance
    leases: Leases | None = None
    """With `bus`, only on a store that several hosts can share."""
    bus: Bus | None = None


def open_stores(
    settings: Settings,
    resources: ExitStack,
    *,
    access: Access = "own",
    plugins: Sequence[Plugin] | None = None,
    file: Path | None = None,
) -> Stores:
    """Opens everything, to be closed by `resources`.

    For SQLite, a `file` takes the place of the home's own.
    """
    chosen = find_plugins(settings) if plugins is None else plugins
    bound = partial(plugged, chosen, settings, resources)
    store, blobs, maintenance, leases, bus = _built_in(settings, resources, access, file, chosen)
    if (plugin := adapter_for("store", chosen)) and not adapter_for("keeping", chosen):
        missing = _NoMaintenance(plugin)
        if settings.retention:
            missing.refuse()
        maintenance = cast(Maintenance, missing)
    return Stores(
        bound("store", store),
        bound("blobs", blobs),
        bound("keeping", maintenance),
        leases,
        bus and bound("bus", bus),
    )


class _NoMaintenance:
    """Refuses every call. The built-in adapter would back up nothing of a plugin's store."""

    def __init__(self, plugin: Plugin) -> None:
        self._plugin = plugin

    def __getattr__(self, name: str) -> object:
        return self.refuse

    def refuse(self, *arguments: object) -> NoReturn:
        raise CannotStart(
            f"The plugin {self._plugin.distribution} gives the store but no adapter for 'keeping', "
            "which backups, exports, pruning, retention and projections need.",
            "Add one to the plugin. If it only wraps the built-in store, it can return `built_in`.",
        )


def _built_in(
    settings: Settings,
    resources: ExitStack,
    access: Access,
    file: Path | None,
    plugins: Sequence[Plugin],
) -> Stores:
    if settings.store:
        secrets = open_secrets(settings, resources, plugins)
        return _on_postgres(settings, secrets, resources, access == "own")
    if settings.redis:
        raise CannotStart(
            "The setting 'redis' is for several hosts, and SQLite serves only one.",
            "Set 'store' to a postgresql:// URL, or leave 'redis' out.",
        )
    from tenure.adapters.sqlite.store import SqliteStore

    home = settings.home.absolute()
    store = SqliteStore(
        file or home / STORE_FILE, migrate=access == "own", read_only=access == "read"
    )
    resources.callback(store.close)
    if access != "write":
        store.check_schedule()
    blobs = _blobs_elsewhere(settings) or FileBlobs(home / "blobs")
    return Stores(store, blobs, store)


@contextmanager
def opened(settings: Settings, access: Access = "write") -> Iterator[Stores]:
    """Opens a store that exists already, without a lock, beside any host that runs on it."""
    if not settings.store:
        require_home(settings.home)
    with ExitStack() as resources:
        yield open_stores(settings, resources, access=access)


@contextmanager
def store_for_tokens(settings: Settings) -> Iterator[Store]:
    """Opens the store, and sets up a new one, since a host may need a token before its start."""
    if not settings.store:
        make_home(settings.home)
    with ExitStack() as resources:
        # A token is the same in each schema version, so a home needs no lock and no migration.
        yield open_stores(settings, resources, access="own" if settings.store else "write").store


def migrate(settings: Settings) -> tuple[int, int]:
    """Brings the schema up to date, and returns its versions before and after."""
    if not settings.store:
        return _migrate_home(settings.home)
    with extras.importing("postgres"):
        from tenure.adapters.postgres import schema

    with ExitStack() as resources:
        return schema.migrate(_postgres_url(settings, open_secrets(settings, resources)))


def _migrate_home(home: Path) -> tuple[int, int]:
    """Migrates SQLite. It locks the home only if that is behind, to run beside a current host."""
    from tenure.adapters.sqlite.connections import STEPS, Connections

    require_home(home)
    with closing(Connections(home / STORE_FILE, migrate=False)) as connections:
        before = connections.version()
    if before < len(STEPS):
        try:
            with closing(HomeLock(home)):
                Connections(home / STORE_FILE, migrate=True).close()
        except Conflict as held:
            raise Conflict(
                f"{held.message} It has schema version {before}, and must be migrated first.",
                "Stop that runtime, which is of an older Tenure, and run this again.",
            ) from None
    return before, len(STEPS)


def require_home(home: Path) -> None:
    """Raises `NotFound` unless this is a home. One whose store has gone missing still is."""
    from tenure.adapters.sqlite.watermark import is_missing

    if not ((home / STORE_FILE).is_file() or is_missing(home / STORE_FILE)):
        raise NotFound(f"There is no home at {home}.", "Name yours with --home.")


def _on_postgres(
    settings: Settings, secrets: Secrets, resources: ExitStack, writable: bool
) -> Stores:
    url = partial(_postgres_url, settings, secrets)
    url()
    with extras.importing("postgres"):
        from tenure.adapters.postgres import schema
        from tenure.adapters.postgres.bus import PostgresBus
        from tenure.adapters.postgres.database import Database
        from tenure.adapters.postgres.leases import PostgresLeases
        from tenure.adapters.postgres.store import PostgresBlobs, PostgresStore

    schema.prepare(url(), writable=writable)
    database = resources.enter_context(closing(Database(url, settings.store_connections)))
    leases = resources.enter_context(closing(PostgresLeases(database)))
    bus: Bus = PostgresBus(database)
    if settings.redis:
        with extras.importing("redis"):
            from tenure.adapters.redis import RedisBus

        bus = RedisBus(partial(reveal_setting, secrets, settings.redis), fallback=bus)
    resources.callback(bus.close)
    blobs = _blobs_elsewhere(settings) or PostgresBlobs(database)
    store = PostgresStore(database)
    return Stores(store, blobs, store, leases, bus)


def _blobs_elsewhere(settings: Settings) -> Blobs | None:
    """The adapter that the setting `blobs` names, if it names one."""
    if not settings.blobs:
        return None
    if "://" not in settings.blobs:
        return FileBlobs(Path(settings.blobs).expanduser().absolute())
    with extras.importing("s3"):
        from tenure.adapters.s3 import S3Blobs

    return S3Blobs(settings.blobs)


def _postgres_url(settings: Settings, secrets: Secrets) -> str:
    url = reveal_setting(secrets, settings.store or "")
    if not url.startswith(("postgresql://", "postgres://")):
        raise CannotStart(
            "The setting 'store' does not start with postgresql://.",
            "Write it as postgresql://USER:PASSWORD@HOST:PORT/DATABASE, or as a reference to such "
            "a URL, like env:NAME or file:PATH. Leave it out for SQLite in the home.",
        )
    return url
