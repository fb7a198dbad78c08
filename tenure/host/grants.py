"""Opens the grants of extensions, for a process that has no store open."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tenure.extensions.broker.grants import Grants
from tenure.host.settings import Settings
from tenure.host.storage.maintenance import upgrade
from tenure.host.storage.stores import STORE_FILE, open_stores, store_for_tokens


@contextmanager
def opened_grants(settings: Settings, by: str, *, read_only: bool = False) -> Iterator[Grants]:
    """Yields the present grants. To change them, it sets up a new store, or migrates a home's."""
    with ExitStack() as resources:
        if read_only:
            store = open_stores(settings, resources, access="read").store
        else:
            if not settings.store and (settings.home / STORE_FILE).exists():
                upgrade(settings)
            store = resources.enter_context(store_for_tokens(settings))
        grants = Grants(store, settings.home.absolute(), by, read_only=read_only)
        grants.refresh()
        yield grants
