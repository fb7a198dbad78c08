"""Opens a host for an app, as `tenure.open` does and the commands that run one."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

from tenure.api.runtime import Runtime
from tenure.host.apps import IMPORTING, App, load_app, open_app
from tenure.host.host import Host
from tenure.host.settings import Settings, load_settings
from tenure.kernel.errors import CannotStart

if TYPE_CHECKING:
    from tenure.host.setting_keywords import SettingKeywords


@asynccontextmanager
async def open(agent: App | str, **settings: Unpack[SettingKeywords]) -> AsyncIterator[Runtime]:
    """Runs an agent, or a mapping of names to agents, in this process and on this event loop.

    It may be named as `module:name`, or be yielded by an async context manager function. A named
    one can run in `workers` instead. Turns that were unfinished at the last stop or crash go on.
    """
    async with open_host(agent, partial(load_settings, settings)) as host:
        yield host.runtime()


def app_for(name: str, settings: Settings) -> App | str:
    """What a command gives `open_host`: the app, imported before any loop runs, or for workers its
    name."""
    return name if settings.workers else load_app(name)


@asynccontextmanager
async def open_host(
    app: App | str, read_settings: Callable[[], Settings], **options: Any
) -> AsyncIterator[Host]:
    """A host for an app, which is opened in this process, or else in each of its workers."""
    settings = read_settings()
    if not settings.workers:
        async with open_app(app) as agents, Host(agents, settings, **options) as host:
            yield host
    elif os.environ.get(IMPORTING):
        raise CannotStart(
            "The app opens a runtime with workers as it is imported, and each worker imports it.",
            'Put that code under `if __name__ == "__main__":`.',
        )
    elif isinstance(app, str):
        async with Host(app, settings, read_settings=read_settings, **options) as host:
            yield host
    else:
        raise CannotStart(
            "A worker imports its agent, so with workers the agent must be given by name.",
            'Write it as "module:name" or "path/to/file.py:name", or pass workers=0.',
        )
