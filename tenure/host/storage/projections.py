"""Runs a user's projection on the store that the settings name."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from typing import TYPE_CHECKING, NoReturn, Unpack

from tenure.host.settings import Settings, load_settings
from tenure.host.storage.stores import opened

if TYPE_CHECKING:
    from tenure.host.setting_keywords import SettingKeywords
    from tenure.journal.maintenance.projections import Handler, Projector


async def project(name: str, handler: Handler, **settings: Unpack[SettingKeywords]) -> NoReturn:
    """Calls `handler(tenant, event)` for every committed event, until it is cancelled.

    It goes on from where the projection of this name last stopped. Delivery is at least once, and
    in order within a session. An event that keeps failing becomes a dead letter.
    """
    async with projector(load_settings(settings), name, handler) as running:
        await running.follow()


@asynccontextmanager
async def projector(settings: Settings, name: str, handler: Handler) -> AsyncIterator[Projector]:
    from tenure.journal.maintenance.projections import Projector, checked_name

    with ExitStack() as resources:
        stores = await asyncio.to_thread(resources.enter_context, opened(settings))
        yield Projector(stores.store, stores.blobs, stores.maintenance, checked_name(name), handler)
